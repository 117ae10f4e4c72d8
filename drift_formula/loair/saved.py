"""How a LoAIR fit is stored in a saved file, and what is rounded if it is saved without data."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from drift_formula.data.notes import without_row_labels
from drift_formula.data.saved_data import SECTIONS, Saved
from drift_formula.loair.fit import CoefficientSpread, HeldOutErrors, LoairFit
from drift_formula.loair.network import MetaLearner, Settings
from drift_formula.loair.regression import LeastSquares, VaryingCoefficients
from drift_formula.storage.forms import KNOWN, PLAIN, TENSOR, Each, Fields, plain
from drift_formula.storage.rounding import to_bits, to_multiple

# Rounding errors up to this many bits widens a prediction interval by under 0.8%.
_ERROR_BITS = 8
# The number of distinct feature values in a coefficient's plot, as in the mask of a surface.
_COLUMNS = 16
# Rounding steps, in standard deviations of the coefficient. A step of 1/2 gives a plot about the
# same resolution on both axes.
_QUANTILE_STEP, _POINT_STEP = 1 / 16, 1 / 2


@dataclass(frozen=True)
class SavedLoair(Saved):
    loair: LoairFit


_SETTINGS = Fields(
    Settings,
    **plain("architecture", "level", "units", "epochs", "batch_size", "learning_rate"),
    **plain("validation_split", "seed"),
)
_OLS = Fields(
    LeastSquares,
    **plain("estimable", "estimates"),
    errors=PLAIN.at("standard_errors"),
    **plain("nobs", "sigma", "rsquared"),
)
_NETWORK = Fields(
    MetaLearner,
    weights=Each(TENSOR),
    biases=Each(TENSOR),
    gains=TENSOR,
    **plain("lowest", "highest"),
)
_REGRESSION = Fields(
    VaryingCoefficients,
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
    """Return the contents of a saved file, with the training ``rows`` if they are given."""
    data = fit.encoder
    return LOAIR.write(SavedLoair(data.model, data.formula, data, rows, fit), {})


def without_rows(fit: LoairFit) -> LoairFit:
    """Round what could identify a training row. Predictions are unchanged.

    The network is in the file, so a row's exact error or local coefficient could be matched by
    trying covariate values. Errors are rounded up, so prediction intervals keep their coverage.
    Applying this twice changes nothing.
    """
    return replace(
        fit,
        encoder=without_row_labels(fit.encoder),
        held_out=replace(fit.held_out, sizes=to_bits(fit.held_out.sizes, _ERROR_BITS, np.ceil)),
        spreads=tuple(map(_coarse_spread, fit.spreads)),
    )


def _coarse_spread(spread: CoefficientSpread) -> CoefficientSpread:
    spread = replace(spread, quantiles=to_multiple(spread.quantiles, _QUANTILE_STEP * spread.sd))
    if not len(spread.points):
        return spread
    along, values = spread.points.T
    nodes = np.linspace(along.min(), along.max(), _COLUMNS)
    along = nodes[np.abs(along[:, None] - nodes).argmin(1)]
    rounded = np.column_stack([along, to_multiple(values, _POINT_STEP * spread.sd)])
    points, cells = np.unique(rounded, axis=0, return_inverse=True)
    return replace(spread, points=points, shares=np.bincount(cells.ravel(), spread.shares))
