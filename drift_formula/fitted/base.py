"""What the layers above need of any fitted model, and of the results that hold one."""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

import pandas as pd

from drift_formula.data import Encoder, Sample, require_rows
from drift_formula.fitted.lazy import Lazy
from drift_formula.fitted.views import TermView

if TYPE_CHECKING:
    from drift_formula.fitted.model import FittedModel


def cluster_columns(groups: Any) -> tuple[Any, ...]:
    """Return the option ``groups`` of ``fit`` as a tuple of column names."""
    if isinstance(groups, list | tuple):
        return tuple(groups)
    return () if groups is None else (groups,)


def only_columns(sample: Sample, *others: str | None) -> Sample:
    """Return the sample with only the model's columns and these others, and without ``attrs``."""
    frame = sample.read_columns(*others).copy(deep=False)
    frame.attrs = {}
    if isinstance(frame.index, pd.MultiIndex):  # a slice keeps the labels of the rows it lost
        frame.index = frame.index.remove_unused_levels()
    return replace(sample, frame=frame, rows=replace(sample.rows, index=frame.index))


@dataclass(frozen=True, eq=False, kw_only=True)
class BaseFittedModel:
    """What is needed to refit and evaluate a model. LoAIR's results have only this much.

    Attributes
    ----------
    encoder : Encoder
        The formula, and the coding of the data that was learnt from the training rows.
    options : dict
        The arguments of ``fit``.
    training : Sample, optional
        The training rows. They are absent after a fit on Dask, or loading a file without them.
    views : Lazy dict of TermView
        For each term that has an effect to show, where its covariates lay in training.
    """

    encoder: Encoder
    options: dict[str, Any]
    training: Sample | None = None
    views: Lazy[dict[str, TermView]] = field(default_factory=lambda: Lazy(dict))

    @property
    def sample(self) -> Sample:
        """The training rows. It is an error to ask for them when they are absent."""
        return require_rows(self.training)

    @property
    def measured(self) -> str:
        """The name of the measured response, for the label of an axis."""
        return self.encoder.formula.response.measured

    @property
    def cluster_columns(self) -> tuple[Any, ...]:
        """The columns of clusters that were given to ``fit``."""
        return cluster_columns(self.options.get("groups"))

    @property
    def design_columns(self) -> tuple[str | None, ...]:
        """The columns of clusters and of survey strata that were given to ``fit``."""
        return (*self.cluster_columns, self.options.get("strata"))


class Results(Protocol):
    """The part of `DriftResults` that plots and tables use. They lie below it in the imports."""

    model: Any
    fitted_model: "FittedModel"

    @property
    def params(self) -> pd.Series: ...

    def distribution(self, *arguments: Any, **options: Any) -> Any: ...
    def get_prediction(self, *arguments: Any, **options: Any) -> Any: ...
    def importance(self) -> Any: ...
    def partial_effect(self, *arguments: Any, **options: Any) -> pd.DataFrame: ...
    def predict(self, *arguments: Any, **options: Any) -> Any: ...
    def random_effects(self, *arguments: Any, **options: Any) -> pd.DataFrame: ...
    def residuals(self, *arguments: Any, **options: Any) -> Any: ...
    def summary(self) -> Any: ...
    def term_tests(self) -> Any: ...


R = TypeVar("R", bound=Results)


def results_by_cause(results: R) -> dict[str, R]:
    """Return the results of each competing cause under the prefix of its names, such as ``1:``.

    The results of any other model are returned themselves, under an empty prefix.
    """
    make: Any = type(results)
    parts = results.fitted_model.parts
    return {p: make(results.model, part) if p else results for p, part in parts.items()}
