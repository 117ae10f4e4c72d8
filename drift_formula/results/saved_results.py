"""How a model file describes a `DriftResults`."""

from dataclasses import dataclass
from typing import Any

import pandas as pd

from drift_formula.data.saved_data import SECTIONS, Saved
from drift_formula.families.family import Family, family_of
from drift_formula.fitting.aliasing import Alias
from drift_formula.fitting.fit import Fit
from drift_formula.formula.models import ModelSpec
from drift_formula.inference.significance import TermTest
from drift_formula.inference.state import State
from drift_formula.inference.views import ColumnView, TermView
from drift_formula.storage.forms import (
    KNOWN,
    PLAIN,
    TENSOR,
    Each,
    Fields,
    Form,
    Known,
    UnknownContentError,
    plain,
    tensors,
)
from drift_formula.terms.predictor import Predictor
from drift_formula.terms.saved_terms import PREDICTOR


class OwnFields(Form):
    """The fields that the model's family says it has."""

    def form(self, model: ModelSpec) -> Fields:
        try:
            family = family_of(model)
        except ModuleNotFoundError:
            raise UnknownContentError(f"the family {model.family!r:.80}") from None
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


_ESTIMATES = Fields(
    Fit,
    family=KNOWN,
    predictors=KNOWN,
    coefficients=TENSOR.at("theta"),
    **tensors("covariance", "precision", "edf", "active", "separated"),
    **plain("scale_range", "testing_df", "method", "steps", "failure"),
    **plain("draws_new_groups", "runaway"),
    aliases=Each(Fields(Alias, **tensors("coefficients", "constants"), gap=PLAIN)),
)
_COLUMN = Fields(ColumnView, **plain("name", "values", "shares", "continuous", "logarithmic"))
_VIEW = Fields(TermView, label=KNOWN, **plain("part", "kind", "by", "mask"), columns=Each(_COLUMN))
_SUMMARY = Fields(
    State,
    estimates=KNOWN.at("fit"),
    data=KNOWN.at("encoder"),
    tests=Each(Fields(TermTest, **plain("edf", "statistic", "df", "pvalue"))),
    views=Each(_VIEW, name="label"),
    **plain("counts", "fingerprints", "options", "errors", "history", "cautions"),
)
DRIFT = Fields(
    SavedDrift,
    **SECTIONS,
    family=OwnFields(),
    predictors=Each(PREDICTOR, name="part"),
    estimates=_ESTIMATES,
    summary=_SUMMARY,
    llf=PLAIN,
)


def describe(state: State, llf: float, rows: pd.DataFrame | None) -> dict[str, Any]:
    data, fit = state.encoder, state.fit
    fitted = fit.family, fit.predictors, fit, state, llf
    return DRIFT.write(SavedDrift(data.model, data.formula, data, rows, *fitted), {})
