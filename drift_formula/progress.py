"""Progress bars that appear only once work has proved long."""

import warnings
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache
from typing import Any

QUIET_SECONDS = 3.0

# Whether whoever asked for this thread's work has stopped waiting for it.
abandoned: ContextVar[Callable[[], bool]] = ContextVar("abandoned", default=bool)


class AbandonedError(RuntimeError):
    """Ends a fit in a thread, which no interrupt reaches."""


@cache
def _bar_class() -> type:
    """Made once, as tqdm starts a thread for each class."""
    # Importing it probes for notebook widgets, and without them a text bar does as well.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "IProgress not found")
        from tqdm.auto import tqdm

    class Bar(tqdm):
        def update(self, n: float | None = 1) -> bool | None:
            if abandoned.get()():
                raise AbandonedError
            return super().update(n)

    return Bar


def progress_bar(
    description: str, total: int | None, progress: bool | None, unit: str = "it"
) -> Any:
    """A tqdm bar: at once if ``progress``, never if False, and after a wait if None.

    Shown or not, each step of it ends work that has been `abandoned`.
    """
    delay = QUIET_SECONDS if progress is None else 0
    return _bar_class()(
        desc=description,
        total=total,
        delay=delay,
        disable=progress is False,
        leave=False,
        unit=unit,
    )
