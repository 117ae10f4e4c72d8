"""How a model file describes a `DriftResults`."""

from dataclasses import dataclass
from typing import Any

import pandas as pd
from torch import Tensor

from drift_formula.data import Encoder
from drift_formula.data.saved_data import SECTIONS, Saved
from drift_formula.engine.mixed.sparse_cholesky import Elimination
from drift_formula.families.catalogue import family_of
from drift_formula.families.family import Family
from drift_formula.fitting.aliasing import Alias
from drift_formula.fitting.fit import Fit
from drift_formula.fitting.group_effects import GroupEffects
from drift_formula.formula.models import ModelSpec
from drift_formula.inference.concurvity import Concurvity
from drift_formula.inference.significance import TermTest
from drift_formula.inference.state import CausesState, Contribution, State
from drift_formula.inference.views import ColumnView, TermView
from drift_formula.storage.forms import (
    KNOWN,
    PLAIN,
    TENSOR,
    AsParts,
    Derived,
    Each,
    Fields,
    Form,
    Known,
    plain,
    tensors,
)
from drift_formula.terms.predictor import Predictor
from drift_formula.terms.saved_terms import PREDICTOR


class OwnFields(Form):
    """The fields that the model's family says it has."""

    def form(self, model: ModelSpec) -> Fields:
        family = family_of(model)
        return Fields(family, model=KNOWN, **family.saved)

    def write(self, value: Family, known: Known) -> Any:
        return self.form(known["model"]).write(value, known)

    def read(self, stored: Any, known: Known) -> Family:
        return self.form(known["model"]).read(stored, known)


@dataclass(frozen=True)
class SavedDrift(Saved):
    family: Family
    predictors: dict[str, Predictor]
    estimates: Fit
    summary: State
    llf: float


_FACTOR = Fields(Elimination, roots=PLAIN, coupling=AsParts())
_FACTOR.forms["rest"] = _FACTOR
_ESTIMATES = Fields(
    Fit,
    family=KNOWN,
    predictors=KNOWN,
    coefficients=TENSOR.at("theta"),
    **tensors("covariance", "precision", "edf", "active", "separated"),
    **plain("ranges", "testing_df", "method", "steps", "failure"),
    **plain("draws_new_groups", "runaway", "boundaries"),
    groups=Fields(
        GroupEffects,
        **plain("modes", "slopes", "integration", "nodes", "shortfall", "pull"),
        **plain("coarse", "caution"),
        factor=_FACTOR,
    ),
    aliases=Each(Fields(Alias, **tensors("coefficients", "constants"), gap=PLAIN)),
)
_COLUMN = Fields(ColumnView, **plain("name", "values", "shares", "continuous", "logarithmic"))
_SEEN = {"label": KNOWN, **plain("part", "kind", "by", "mask"), "columns": Each(_COLUMN)}
_VIEW = Fields(TermView, **_SEEN, coefficient=Fields(TermView, **_SEEN, coefficient=PLAIN))
_CONCURVITY = Fields(Concurvity, **plain("worst", "observed", "adjusted", "closest"))
_SUMMARY = Fields(
    State,
    estimates=KNOWN.at("fit"),
    data=KNOWN.at("encoder"),
    tests=Each(Fields(TermTest, **plain("edf", "statistic", "df", "pvalue"))),
    views=Each(_VIEW, name="label"),
    contributions=Each(Fields(Contribution, **plain("part", "mean", "sd"), concurvity=_CONCURVITY)),
    **plain(
        "counts",
        "fingerprints",
        "options",
        "errors",
        "history",
        "cautions",
        "design_df",
        "clusters",
        "limit_cautions",
    ),
)
_FITTED = {
    "family": OwnFields(),
    "predictors": Each(PREDICTOR, name="part"),
    "estimates": _ESTIMATES,
    "summary": _SUMMARY,
}
DRIFT = Fields(SavedDrift, **SECTIONS, **_FITTED, llf=PLAIN)


@dataclass(frozen=True)
class SavedCause:
    data: Encoder
    model: ModelSpec
    family: Family
    predictors: dict[str, Predictor]
    estimates: Fit
    summary: State


@dataclass(frozen=True)
class SavedCauses(Saved):
    causes: dict[str, SavedCause]
    covariance: Tensor
    counts: dict[str, float]
    llf: float

    @property
    def summary(self) -> State:
        states = {cause: saved.summary for cause, saved in self.causes.items()}
        return CausesState.of(self.data, states, self.covariance, self.counts)


_CAUSE = Fields(
    SavedCause,
    data=Derived(lambda known: known["data"].of_cause(known["cause"])),
    model=Derived(lambda known: known["data"].model),
    **_FITTED,
)
CAUSES = Fields(
    SavedCauses,
    **SECTIONS,
    causes=Each(_CAUSE, name="cause"),
    covariance=TENSOR,
    **plain("counts", "llf"),
)


def _fitted(state: State) -> tuple[Family, dict[str, Predictor], Fit, State]:
    return state.fit.family, state.fit.predictors, state.fit, state


def describe(state: State, llf: float, rows: pd.DataFrame | None) -> dict[str, Any]:
    shared = state.encoder.model, state.encoder.formula, state.encoder, rows
    if not isinstance(state, CausesState):
        return DRIFT.write(SavedDrift(*shared, *_fitted(state), llf), {})
    causes = {
        cause: SavedCause(each.encoder, each.encoder.model, *_fitted(each))
        for cause, each in state.causes.items()
    }
    return CAUSES.write(SavedCauses(*shared, causes, state.covariance, state.counts, llf), {})
