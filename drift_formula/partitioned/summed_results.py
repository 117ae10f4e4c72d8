"""Results whose training rows lie on workers."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any

from drift_formula.exceptions import DataError, MissingRowsError
from drift_formula.inference.state import State
from drift_formula.results import DriftResults


def _named(method: Callable[..., Any]) -> Callable[..., Any]:
    """A method that says what to do, if it turns out to need the rows."""
    takes_rows = "newdata" in inspect.signature(method).parameters
    remedy = "Pass such rows as newdata" if takes_rows else "Fit such rows to use it"

    @wraps(method)
    def named(*arguments: Any, **options: Any) -> Any:
        try:
            return method(*arguments, **options)
        except MissingRowsError:
            raise DataError(
                f"{method.__name__}() needs the training rows in memory here, and those of a Dask "
                f"frame stay on the workers. data.sample(frac=0.01).compute() gives some. {remedy}."
            ) from None

    return named


class SummedResults(DriftResults):
    """A `DriftResults` whose predictions of the training rows are lazy."""

    _frame: Any

    def __init__(self, model: Any, state: State, llf: float, frame: Any) -> None:
        super().__init__(model, state, None, llf)
        vars(self)["_frame"] = frame

    def _or_training(self, newdata: Any) -> Any:
        return self._frame if newdata is None else newdata


for _name, _method in inspect.getmembers(DriftResults, inspect.isfunction):
    if not _name.startswith("_"):
        setattr(SummedResults, _name, _named(_method))
