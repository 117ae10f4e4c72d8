"""What results hand to the plots, the report and the comparison."""

from dataclasses import dataclass, field, replace
from typing import Any

import pandas as pd

from drift_formula.data import Encoder, Sample, require_rows
from drift_formula.fitting.fit import Fit
from drift_formula.inference.state import cluster_columns
from drift_formula.inference.views import TermView


def only_columns(sample: Sample, *others: str | None) -> Sample:
    """The sample without the frame's ``attrs``, or any column but the model's and these others."""
    frame = sample.read_columns(*others).copy(deep=False)
    frame.attrs = {}
    if isinstance(frame.index, pd.MultiIndex):  # a slice keeps the labels of the rows it lost
        frame.index = frame.index.remove_unused_levels()
    return replace(sample, frame=frame, rows=replace(sample.rows, index=frame.index))


@dataclass(frozen=True)
class FittedModel:
    """``results``, of which only public methods are called, and what those do not tell.

    ``training`` is None for a model that was saved without its rows. ``options`` are the arguments
    of its ``fit``, and ``scales`` says in words what each part's effects are measured in.
    Where there is no one ``fit``, as each cause has a hazard, ``causes`` has the same for each.
    """

    results: Any
    encoder: Encoder
    training: Sample | None
    options: dict[str, Any]
    views: dict[str, TermView] = field(default_factory=dict)
    scales: dict[str, str] = field(default_factory=dict)
    fit: Fit | None = None
    causes: dict[str, "FittedModel"] = field(default_factory=dict)

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds only the columns that the formula and the options name."""
        named = *cluster_columns(self.options.get("groups")), self.options.get("strata")
        return vars(self) | {"training": self.training and only_columns(self.training, *named)}

    @property
    def parts(self) -> dict[str, "FittedModel"]:
        """Each fit, under the prefix of its names."""
        return {f"{cause}:": each for cause, each in self.causes.items()} or {"": self}

    @property
    def sample(self) -> Sample:
        return require_rows(self.training)

    @property
    def groups(self) -> str | None:
        """The column of clusters, or the first of several."""
        return next(iter(cluster_columns(self.options.get("groups"))), None)

    @property
    def mixed(self) -> bool:
        """Whether random effects were integrated out."""
        return any(part.fit and part.fit.groups for part in self.parts.values())

    @property
    def measured(self) -> str:
        return self.encoder.formula.response.measured
