"""The observed proportions of successes, which a dose-response curve is drawn over."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from drift_formula.data.columns import level_name
from drift_formula.data.table import raw_column
from drift_formula.fitted.model import FittedModel
from drift_formula.plots import marks
from drift_formula.plots.covariates import covariates

NOTE = "points: observed proportions"
_MOST_DOSES, _BINS = 25, 10  # more distinct values than that are grouped by their deciles


def has_observed_proportions(fitted: FittedModel, along: str) -> bool:
    """Return whether there are any that a curve along this covariate should pass through.

    It need not if it is adjusted for another continuous covariate.
    """
    encoder = fitted.encoder
    binary = len(encoder.response_levels) == 2 or bool(encoder.formula.response.trials)
    if not binary or fitted.training is None:
        return False
    return [name for name, column in covariates(fitted).items() if column.continuous] == [along]


def draw_proportions(
    ax: Axes, fitted: FittedModel, along: str, levels: Mapping[str, Any], curve: Line2D
) -> None:
    """Draw those of the training rows that have these ``levels``, in the colour of the curve."""
    rows, encoder = fitted.sample.rows, fitted.encoder
    frame, trials = fitted.sample.frame.iloc[rows.kept], 1 if rows.trials is None else rows.trials
    x, weights = np.asarray(encoder.column_values(frame, along)), rows.weights.copy()
    for name, level in levels.items():
        codes, values = pd.factorize(raw_column(frame, name))
        weights *= np.isin(codes, [j for j, v in enumerate(values) if _same(v, level)])
    sizes = weights * trials
    sums = pd.DataFrame({"x": x * sizes, "successes": rows.outcomes.value * weights, "n": sizes})
    if not (shown := (sizes > 0) & np.isfinite(x)).any():
        return
    x = x[shown]
    bins = x if len(np.unique(x)) <= _MOST_DOSES else pd.qcut(x, _BINS, False, duplicates="drop")
    sums = sums[shown].groupby(bins).sum()
    places = marks.positions(encoder.restore(along, (sums["x"] / sums["n"]).to_numpy()))
    areas = 8 + 24 * sums["n"] / sums["n"].max()
    shares, (low, high) = sums["successes"] / sums["n"], ax.get_ylim()
    ax.scatter(places, shares, areas, color=curve.get_color(), lw=0, clip_on=False, zorder=3)
    ax.set_ylim(min(low, shares.min()), max(high, shares.max()))


def _same(value: Any, level: Any) -> bool:
    return bool(value == level) or level_name(value) == level_name(level)
