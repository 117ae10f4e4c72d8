"""Progress bars that appear only once work has proved long."""

from typing import Any

QUIET_SECONDS = 3.0


def progress_bar(description: str, total: int | None, progress: bool | None) -> Any:
    """A tqdm bar: at once if ``progress``, never if False, and after a wait if None."""
    from tqdm.auto import tqdm  # importing it probes for notebook widgets

    delay = QUIET_SECONDS if progress is None else 0
    return tqdm(desc=description, total=total, delay=delay, disable=progress is False, leave=False)
