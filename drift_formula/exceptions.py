"""The package's errors and warnings."""

import inspect
import warnings


class FormulaError(ValueError):
    """The formula cannot be read, or asks for something the model does not have."""


class DataError(ValueError):
    """The data cannot be used as given. The message names the column and the cause."""


class MissingRowsError(DataError):
    """The training rows are needed, and are not in memory."""


class ConvergenceWarning(UserWarning):
    """The fit did not reach a finite optimum, so some of its numbers cannot be trusted."""


class DataWarning(UserWarning):
    """The result was computed, but something in the data may make it mislead."""


def warn(message: str, category: type[Warning]) -> None:
    """Warn at the first line outside this package, which is the one the user can change."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] == __package__:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
