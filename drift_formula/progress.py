"""Progress bars, and the cancellation of fits that run in threads."""

import warnings
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache
from typing import Any

QUIET_SECONDS = 3.0  # work that ends sooner needs no progress bar

# A function that says whether the caller has stopped waiting for this thread's work.
abandoned: ContextVar[Callable[[], bool]] = ContextVar("abandoned", default=bool)


class AbandonedError(RuntimeError):
    """Ends a fit in a worker thread, which KeyboardInterrupt does not reach."""


@cache
def _bar_class() -> type:
    """Return our subclass of tqdm. It is cached, as tqdm starts a monitor thread for each class."""
    # The import warns if notebook widgets are missing, though a text bar does as well.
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
    """Return a tqdm bar, shown at once if ``progress``, never if False, and after a delay if None.

    Even when the bar is hidden, updating it raises `AbandonedError` if the work has been
    `abandoned`.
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
