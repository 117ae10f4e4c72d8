"""The package's errors and warnings."""

import inspect
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

Warned = tuple[type[Warning], str]

_recorded: ContextVar[list[Warned] | None] = ContextVar("recorded_warnings", default=None)


class FormulaError(ValueError):
    """The formula cannot be read, or asks for something the model does not have."""


class DataError(ValueError):
    """The data cannot be used as given. The message names the column and the cause."""


class MissingRowsError(DataError):
    """The training rows are needed, and are not in memory."""


class ConvergenceWarning(UserWarning):
    """The fit did not reach a finite optimum, so some of its numbers cannot be trusted."""


class DataWarning(UserWarning):
    """The result was computed, but something in the data may make it misleading."""


def warn(message: str, category: type[Warning]) -> None:
    """Issue a warning, attributed to the first calling line outside this package.

    Inside `recorded_warnings`, the warning is added to that list instead.
    """
    if (recorded := _recorded.get()) is not None:
        recorded.append((category, message))
        return
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] == __package__:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


@contextmanager
def recorded_warnings() -> Iterator[list[Warned]]:
    """Collect the package's warnings in a list instead of issuing them.

    Unlike ``warnings.catch_warnings``, this affects only the current thread.
    """
    recorded: list[Warned] = []
    token = _recorded.set(recorded)
    try:
        yield recorded
    finally:
        _recorded.reset(token)
