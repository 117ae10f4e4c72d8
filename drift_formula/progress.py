"""Progress bars that appear only once work has proved long."""

import warnings
from typing import Any

QUIET_SECONDS = 3.0


def progress_bar(
    description: str, total: int | None, progress: bool | None, unit: str = "it"
) -> Any:
    """A tqdm bar: at once if ``progress``, never if False, and after a wait if None."""
    # Importing it probes for notebook widgets, and without them a text bar does as well.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "IProgress not found")
        from tqdm.auto import tqdm

    delay = QUIET_SECONDS if progress is None else 0
    return tqdm(
        desc=description,
        total=total,
        delay=delay,
        disable=progress is False,
        leave=False,
        unit=unit,
    )
