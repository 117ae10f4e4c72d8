"""Calibration plots: what was observed against what was predicted."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from drift_formula.inference.calibration_curve import CalibrationCurve
from drift_formula.plots import style
from drift_formula.plots.style import GREY, PALETTE, RUG, AxesLike, Panel

_SIZE = (3.9, 3.9)


def plot_calibration(curves: Sequence[CalibrationCurve], ax: AxesLike) -> Figure:
    return style.draw([Panel(partial(_draw, curve)) for curve in curves], ax, _SIZE)


def _ends(shown: CalibrationCurve) -> tuple[float, float]:
    """One range for both axes, which holds the groups with their limits, and the curve."""
    values = shown.groups.to_numpy().ravel()
    if shown.curve is not None:
        values = np.append(values, shown.curve[["predicted", "observed"]])
    values = values[np.isfinite(values)]
    low, high = (values.min(), values.max()) if len(values) else (0.0, 1.0)
    margin = 0.04 * (high - low or abs(high) or 1)
    return (0.0 if shown.probability else low) - margin, high + margin


def _draw(shown: CalibrationCurve, ax: Axes) -> None:
    low, high = _ends(shown)
    marks: dict[str, Artist] = {}
    (marks["ideal"],) = ax.plot([low, high], [low, high], "--", color=GREY, linewidth=0.8)
    if (curve := shown.curve) is not None:
        x = curve["predicted"]
        ax.fill_between(x, curve["lower"], curve["upper"], color=PALETTE[0], alpha=0.18, lw=0)
        (marks["smooth"],) = ax.plot(x, curve["observed"], color=PALETTE[0], linewidth=1.6)
    groups = shown.groups
    ax.vlines(groups["predicted"], groups["lower"], groups["upper"], color="black", linewidth=0.9)
    (marks["observed" if shown.spread is None else "groups"],) = ax.plot(
        groups["predicted"], groups["observed"], "o", color="black", markersize=4
    )
    floor = low
    if shown.spread is not None:
        middles, shares = (values[shown.spread[1] > 0] for values in shown.spread)
        depth = RUG * (high - low)
        floor = low - depth
        ax.vlines(middles, floor, floor + depth * shares / shares.max(), color=GREY, linewidth=1)
    ax.set(xlim=(low, high), ylim=(floor, high))
    ax.locator_params(nbins=6, steps=[1, 2, 5, 10])
    ax.legend(marks.values(), marks, fontsize="small", frameon=False, loc="upper left")
    style.label(ax, *shown.axes, shown.of)
