"""Fitted distributions, for chosen rows or along a covariate."""

import itertools
from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from drift_formula.inference.fitted_model import FittedModel
from drift_formula.inference.views import CURVE_POINTS
from drift_formula.plots import marks, style
from drift_formula.plots.chosen_rows import Rows, chosen_rows, rows_along
from drift_formula.plots.covariates import unknown

_LIMITS = ["estimate", "lower", "upper"]
_CURVES = {
    "density": "density",
    "cdf": "cumulative probability",
    "survival": "survival probability",
    "hazard": "hazard",
    "cumhazard": "cumulative hazard",
    "log_cumhazard": "log cumulative hazard",
}
# What each kind of outcome offers: first the default for rows, and last the default along.
_CONTINUOUS = (*_CURVES, "ridgeline", "centiles")
_OFFERED = {
    "real": _CONTINUOUS,
    "positive": _CONTINUOUS,
    "count": ("probabilities", "cdf", "survival", "ridgeline", "centiles"),
    "ordinal": ("probabilities",),
    "binary": ("probabilities",),
}
_NEED_COVARIATE = ("centiles", "ridgeline", "proportion")
_CENTILES = (0.03, 0.1, 0.25, 0.5, 0.75, 0.9, 0.97)
_POINTS = 200
# How many values of a continuous covariate each plot takes.
_STEPS = {
    "ridgeline": 18,
    **dict.fromkeys(("centiles", "probabilities", "proportion"), CURVE_POINTS),
}
_MOST_BANDS = 5


def plot_distribution(
    fitted: FittedModel,
    newdata: object = None,
    which: str | None = None,
    along: str | None = None,
    at: Sequence[object] | None = None,
    alpha: float = 0.05,
    ax: style.AxesLike = None,
) -> Figure:
    """Draw ``which`` for each row of ``newdata``, or for one row as the column ``along`` varies."""
    encoder = fitted.encoder
    offered = _OFFERED[encoder.model.outcome] + ("proportion",) * bool(
        encoder.formula.response.trials
    )
    if which is None and along is not None:
        which = offered[-1]
    elif which is None:
        which = "survival" if encoder.censored and "hazard" in offered else offered[0]
    if which not in offered:
        raise unknown(f"{encoder.model.name} plot", which, offered)
    if along is None and which in _NEED_COVARIATE:
        raise ValueError(f'which="{which}" needs a covariate: pass along="column".')
    classes = bool(encoder.response_levels)
    if along is None:
        rows = chosen_rows(fitted, newdata)
    else:
        steps = 6 if which == "probabilities" and not classes else _STEPS.get(which, 6)
        rows = rows_along(fitted, newdata, along, steps, counted=which != "proportion")

    def draw(panel: Axes) -> None:
        if which == "centiles":
            _centiles(panel, fitted, rows, _CENTILES if at is None else at, alpha)
        elif which == "proportion":
            _proportion(panel, fitted, rows, alpha)
        elif classes:
            _classes(panel, fitted, rows, alpha)
        elif which == "ridgeline":
            _ridgeline(panel, fitted, rows, _inside(fitted, _response_grid(fitted, rows, at)))
        else:
            _curves(panel, fitted, rows, which, _response_grid(fitted, rows, at), alpha)
        if which in ("density", "ridgeline"):
            _bound_masses(panel, fitted, rows)
        panel.set_title(style.wrapped(rows.note, 70), fontsize="small")

    tall = which in _NEED_COVARIATE and len(rows.names) > 18 and not rows.continuous
    return style.draw([style.Panel(draw)], ax, size=(6.0, 7.0 if tall else 4.0))


def _response_grid(fitted: FittedModel, rows: Rows, at: Sequence[object] | None) -> np.ndarray:
    """Where nearly all the probability lies, but not past the end of follow-up."""
    encoder = fitted.encoder
    if at is not None:
        return encoder.response_values(at)
    ends = fitted.results.distribution(rows.frame).ppf(np.array([[0.002], [0.998]]))
    low, high = np.nanmin(ends), np.nanmax(ends)
    if encoder.model.outcome == "count":
        return np.unique(np.rint(np.linspace(low, high, _POINTS)))
    if encoder.censored and fitted.training is not None:
        response = fitted.sample.rows.outcomes
        bounds = np.concatenate([response.lower, response.upper])
        last = bounds[np.isfinite(bounds)].max()
        low, high = (low, min(high, last)) if low < last else (low, high)
    if encoder.model.outcome == "positive":
        low = min(low, high / _POINTS) if encoder.censored else low
    return np.linspace(low, high, _POINTS)


def _inside(fitted: FittedModel, y: np.ndarray) -> np.ndarray:
    """The points that have a density, as a bound has a probability instead."""
    inside = y[~np.isin(y, fitted.encoder.model.support or ())]
    return inside if len(inside) else y


def _bound_masses(ax: Axes, fitted: FittedModel, rows: Rows) -> None:
    """Name the probabilities that a plot of densities cannot show."""
    bounds = [bound for bound in fitted.encoder.model.support or () if np.isfinite(bound)]
    lines = []
    for bound in bounds:
        masses = fitted.results.distribution(rows.frame).pdf(bound)[rows.shown]
        shown = masses if len(masses) <= _MOST_BANDS else masses[[0, -1]]
        values = (", " if shown is masses else " ... ").join(f"{mass:.0%}" for mass in shown)
        lines += [f"probability of {bound:g}: {values}"] * bool(masses.max() > 0.005)
    if lines:
        ax.set_xlabel("\n".join([ax.get_xlabel(), "; ".join(lines)]))


def _predictions(
    fitted: FittedModel, rows: Rows, which: str, at: object, alpha: float
) -> np.ndarray:
    """An array of rows by points by (estimate, lower, upper)."""
    long = fitted.results.get_prediction(rows.frame, which, at).summary_frame(alpha)
    return long[_LIMITS].to_numpy(dtype=float).reshape(len(rows.frame), -1, 3)[rows.shown]


def _lines(
    ax: Axes, x: np.ndarray, values: np.ndarray, names: Sequence[str], title: str, ordered: bool
) -> None:
    band = len(names) <= _MOST_BANDS
    lines = [
        marks.curve(ax, x, pd.DataFrame(limits), colour, "-" if ordered else dashes, band)
        for limits, colour, dashes in zip(
            values, style.colours(len(names), ordered), itertools.cycle(style.LINES)
        )
    ]
    if 1 < len(names) <= 34:
        style.legend(ax, lines, names, title)


def _dots(ax: Axes, x: np.ndarray, values: np.ndarray, rows: Rows) -> None:
    """Each row's estimates and intervals, side by side at each x."""
    count, dots = len(values), []
    shifts = (np.arange(count) - (count - 1) / 2) * min(0.15, 0.7 / count)
    series = zip(values, shifts, style.colours(count, rows.continuous), itertools.cycle("os^Dv"))
    for limits, shift, colour, marker in series:
        ax.vlines(x + shift, limits[:, 1], limits[:, 2], color=colour, linewidth=1.2)
        size = 4.5 if len(x) < 25 else 2.5
        dots += ax.plot(x + shift, limits[:, 0], marker, color=colour, markersize=size)
    if 1 < count <= 34:
        style.legend(ax, dots, rows.names, rows.title)


def _curves(
    ax: Axes, fitted: FittedModel, rows: Rows, which: str, y: np.ndarray, alpha: float
) -> None:
    asked = {"log_cumhazard": "cumhazard", "probabilities": "density"}.get(which, which)
    y = y if which in ("cdf", "survival") else _inside(fitted, y)
    values = _predictions(fitted, rows, asked, y, alpha)
    if which == "log_cumhazard":
        # Below this no sample has events to speak of, and the axis would show only the tail.
        values = np.log(np.where(values[..., :1] > 1e-4, np.maximum(values, 1e-300), np.nan))
    if fitted.encoder.model.outcome == "count":
        _dots(ax, y, values, rows)
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    else:
        _lines(ax, y, values, rows.names, rows.title, rows.continuous)
        ax.margins(x=0)
    if which in ("cdf", "survival"):
        ax.set_ylim(0, 1.02)
    elif which != "log_cumhazard":
        # A band that flares where there is no data must not flatten the curves.
        ax.set_ylim(0, min(ax.get_ylim()[1], 1.6 * np.nanmax(values[..., 0])))
    style.label(ax, fitted.measured, _CURVES.get(which, "probability"))


def _classes(ax: Axes, fitted: FittedModel, rows: Rows, alpha: float) -> None:
    levels, response = fitted.encoder.response_levels, fitted.measured
    values = _predictions(fitted, rows, "probabilities", None, alpha)
    if rows.continuous:
        x, colours = marks.positions(rows.values), style.colours(len(levels), ordered=True)
        lines = [
            marks.curve(ax, x, pd.DataFrame(limits), colour)
            for limits, colour in zip(values.swapaxes(0, 1), colours, strict=True)
        ]
        style.legend(ax, lines, levels, response, beside=True)
        style.label(ax, marks.mark_axis(ax, "x", rows.values, rows.logarithmic), "probability")
    else:
        _dots(ax, np.arange(len(levels)), values, rows)
        ax.set_xticks(range(len(levels)), [style.wrapped(level, 14) for level in levels])
        style.label(ax, response, "probability")
    ax.set_ylim(0, min(ax.get_ylim()[1], 1.02))


def _proportion(ax: Axes, fitted: FittedModel, rows: Rows, alpha: float) -> None:
    """The probability of a success."""
    limits = pd.DataFrame(_predictions(fitted, rows, "proportion", None, alpha)[:, 0])
    name = f"{fitted.measured} per trial"
    if not rows.continuous:
        marks.intervals(ax, rows.names, limits)
        style.label(ax, name, rows.title)
        return
    if rows.observed is not None:
        marks.cloud(ax, marks.positions(rows.observed.index), rows.observed.to_numpy())
    marks.curve(ax, marks.positions(rows.values), limits)
    style.label(ax, marks.mark_axis(ax, "x", rows.values, rows.logarithmic), name)


def _centiles(ax: Axes, fitted: FittedModel, rows: Rows, at: Sequence, alpha: float) -> None:
    levels = np.sort(np.atleast_1d(at).astype(float))
    values = _predictions(fitted, rows, "quantile", levels, alpha).swapaxes(0, 1)
    names = [f"{100 * level:g}%" for level in levels]
    colours = style.colours(len(levels), ordered=True)
    if not rows.continuous:
        y, dots = np.arange(len(rows.names)), []
        for limits, colour in zip(values, colours, strict=True):
            ax.hlines(y, limits[:, 1], limits[:, 2], color=colour, linewidth=1.2)
            dots += ax.plot(limits[:, 0], y, "o", color=colour, markersize=4)
        marks.name_rows(ax, rows.names)
        style.legend(ax, dots, names, "centile", beside=True)
        style.label(ax, fitted.measured, rows.title)
        return
    x = marks.positions(rows.values)
    if rows.observed is not None:
        marks.cloud(ax, marks.positions(rows.observed.index), rows.observed.to_numpy())
    # The bands of neighbouring centiles overlap, so only the outer two and the middle have one.
    banded = {0, len(levels) // 2, len(levels) - 1}
    lines = [
        marks.curve(ax, x, pd.DataFrame(limits), colour, band=rank in banded)
        for rank, (limits, colour) in enumerate(zip(values, colours, strict=True))
    ]
    ax.locator_params(axis="y", integer=fitted.encoder.model.outcome == "count")
    style.legend(ax, lines[::-1], names[::-1], "centile", beside=True)
    style.label(ax, marks.mark_axis(ax, "x", rows.values, rows.logarithmic), fitted.measured)


def _ridgeline(ax: Axes, fitted: FittedModel, rows: Rows, y: np.ndarray) -> None:
    densities = fitted.results.predict(rows.frame, "density", y).to_numpy()
    # One factor for all, so that heights can be compared.
    heights = 2.2 * densities / np.nanquantile(densities.max(axis=1), 0.75)
    colours = style.colours(len(heights), ordered=True)
    for row in reversed(range(len(heights))):
        depth, top = 3 - row / len(heights), row + heights[row]
        ax.fill_between(y, row, top, zorder=depth, facecolor=colours[row], alpha=0.75, lw=0)
        ax.plot(y, top, color="0.15", linewidth=0.6, zorder=depth)
    ticks = range(0, len(heights), 2 if rows.continuous else 1 + len(heights) // marks.MOST_NAMES)
    ax.set_yticks(ticks, [style.plain(rows.names[row]) for row in ticks])
    ax.margins(x=0, y=0.01)
    style.label(ax, fitted.measured, rows.title)
