"""How a model file describes a `LoairResults`."""

from dataclasses import dataclass
from typing import Any

import pandas as pd

from drift_formula.data.saved_data import SECTIONS, Saved
from drift_formula.loair.estimate import LocalRegression
from drift_formula.loair.fit import LoairFit
from drift_formula.loair.intervals import HeldOutErrors
from drift_formula.loair.least_squares import LeastSquares
from drift_formula.loair.network import MetaLearner
from drift_formula.loair.spread import CoefficientSpread
from drift_formula.loair.training import Settings
from drift_formula.storage.forms import KNOWN, TENSOR, Each, Fields, plain


@dataclass(frozen=True)
class SavedLoair(Saved):
    loair: LoairFit


_SETTINGS = Fields(
    Settings,
    **plain("architecture", "level", "units", "epochs", "batch_size", "learning_rate"),
    **plain("validation_split", "seed"),
)
_OLS = Fields(
    LeastSquares, **plain("estimable", "estimates", "errors", "nobs", "sigma", "rsquared")
)
_NETWORK = Fields(
    MetaLearner,
    weights=Each(TENSOR),
    biases=Each(TENSOR),
    gains=TENSOR,
    **plain("lowest", "highest"),
)
_REGRESSION = Fields(
    LocalRegression,
    ols=_OLS,
    network=_NETWORK,
    **plain("centre", "spread", "history", "best_epoch"),
)
_SPREAD = Fields(
    CoefficientSpread,
    **plain("term", "name", "feature", "mean", "sd", "quantiles", "points", "shares"),
)
_FIT = Fields(
    LoairFit,
    data=KNOWN.at("encoder"),
    **plain("columns", "deviations"),
    settings=_SETTINGS,
    regression=_REGRESSION,
    held_out=Fields(HeldOutErrors, **plain("sizes", "ranks", "rmse")),
    spreads=Each(_SPREAD),
)
LOAIR = Fields(SavedLoair, **SECTIONS, loair=_FIT)


def describe(fit: LoairFit, rows: pd.DataFrame | None) -> dict[str, Any]:
    data = fit.encoder
    return LOAIR.write(SavedLoair(data.model, data.formula, data, rows, fit), {})
