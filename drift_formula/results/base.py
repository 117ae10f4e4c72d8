"""The base class of the results' mixins, and the decorator of their public methods."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from functools import wraps
from typing import Any, TypeVar, cast

from drift_formula.data import Dataset, Encoder
from drift_formula.engine.device import torch_defaults
from drift_formula.exceptions import DataError, MissingRowsError
from drift_formula.fitted.model import FittedModel
from drift_formula.results.disclosure import without_quantiles, without_rows
from drift_formula.results.saving import describe
from drift_formula.storage.pickling import CopiedWhole

Method = TypeVar("Method", bound=Callable[..., Any])


class ResultsBase(CopiedWhole):
    """An immutable holder of the ``model`` that was fitted and of its ``fitted_model``."""

    model: Any
    fitted_model: FittedModel

    def __init__(self, model: Any, fitted_model: FittedModel) -> None:
        vars(self).update(model=model, fitted_model=fitted_model)

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError("Results cannot be changed. Fit the model again.")

    @property
    def _fits(self) -> tuple[FittedModel, ...]:
        """The fitted models, of which pooled results have several."""
        return (self.fitted_model,)

    @property
    def _encoder(self) -> Encoder:
        return self.fitted_model.encoder

    def _rows(self, newdata: Any, response: bool = False) -> Dataset:
        if newdata is None:
            return self.fitted_model.sample.rows
        return self._encoder.encode(newdata, response)


def results_method(method: Method) -> Method:
    """Apply `torch_defaults`, and say what to do if the method needs rows that lie on Dask."""
    takes_rows = "newdata" in inspect.signature(method).parameters
    remedy = "Pass such rows as newdata" if takes_rows else "Fit such rows to use it"

    @wraps(method)
    def explained(self: ResultsBase, *arguments: Any, **options: Any) -> Any:
        try:
            return method(self, *arguments, **options)
        except MissingRowsError:
            if all(fit.partitions is None for fit in self._fits):
                raise
            raise DataError(
                f"{method.__name__}() needs the training rows in memory here, and those of a Dask "
                f"frame stay on the workers. data.sample(frac=0.01).compute() gives some. {remedy}."
            ) from None

    return cast(Method, torch_defaults(explained))


def fitted_model_of(results: object) -> FittedModel:
    """Return the fitted model of an argument that a user gave, which must be results of drift."""
    if not isinstance(results, ResultsBase):
        raise TypeError(f"Expected the results of drift, not {type(results).__name__}.")
    return results.fitted_model


def description_of(fitted: FittedModel, llf: float, data: bool) -> dict[str, Any]:
    """Return what ``save`` writes."""
    if data:
        frame = fitted.sample.read_columns(*fitted.design_columns)
        return describe(replace(fitted, llf=llf), frame)
    return without_quantiles(describe(replace(without_rows(fitted), llf=llf), None))
