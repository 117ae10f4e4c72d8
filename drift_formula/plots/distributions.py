"""Plots of predictive distributions, for chosen rows or along a covariate."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from drift_formula.data import Encoder
from drift_formula.engine.device import real
from drift_formula.families.catalogue import family_of
from drift_formula.fitted.base import Results
from drift_formula.fitted.model import FittedModel
from drift_formula.fitted.views import CURVE_POINTS
from drift_formula.plots import marks, proportions, style
from drift_formula.plots.chosen_rows import Rows, chosen_rows, rows_along
from drift_formula.plots.covariates import unknown

EXCEEDANCE = "probability of a higher value"  # the survival function, if the response is not a time
_CURVES = {
    "density": "density",
    "cdf": "cumulative probability",
    "survival": "survival probability",
    "hazard": "hazard",
    "cumhazard": "cumulative hazard",
    "log_cumhazard": "log cumulative hazard",
}
# The plots of each kind of response. The first is the default for rows, and the last with `along`.
_CONTINUOUS = (*_CURVES, "ridgeline", "centiles")
_OFFERED = {
    "real": _CONTINUOUS,
    "positive": _CONTINUOUS,
    "count": ("probabilities", "cdf", "survival", "ridgeline", "centiles"),
    "ordinal": ("probabilities",),
    "binary": ("probabilities",),
}
_STEPWISE = ("survival", "cdf", "cumhazard", "log_cumhazard", "centiles")
_NEED_COVARIATE = ("centiles", "ridgeline", "proportion")
_CENTILES = (0.03, 0.1, 0.25, 0.5, 0.75, 0.9, 0.97)
_POINTS = 200  # along the response, which is enough for a smooth curve
# How many values of a continuous covariate each plot takes.
_STEPS = {
    "ridgeline": 18,
    **dict.fromkeys(("centiles", "probabilities", "proportion"), CURVE_POINTS),
}


def plot_distribution(
    results: Results,
    newdata: object = None,
    which: str | None = None,
    along: str | None = None,
    at: Sequence[object] | None = None,
    alpha: float = 0.05,
    ax: style.AxesLike = None,
    cause: object = None,
) -> Figure:
    """Draw ``which`` for each row of ``newdata``, or for one row as the column ``along`` varies."""
    fitted = results.fitted_model
    encoder = fitted.encoder
    if not (offered := _offered(encoder)):
        raise ValueError(f"{fitted.family.refusal('distribution to plot')} See plot_average().")
    if which is None and (encoder.causes or fitted.family.support.steps):
        which = offered[0]
    elif which is None and along is not None:
        which = offered[-1]
    elif which is None:
        which = "survival" if encoder.censored and "hazard" in offered else offered[0]
    if which not in offered:
        raise unknown(f"{encoder.model.name} plot", which, offered)
    if along is None and which in _NEED_COVARIATE:
        raise ValueError(f'which="{which}" needs a covariate: pass along="column".')
    classes = bool(encoder.response_levels)
    if along is None:
        rows = chosen_rows(results, newdata)
    else:
        steps = 6 if which == "probabilities" and not classes else _STEPS.get(which, 6)
        rows = rows_along(fitted, newdata, along, steps, counted=which != "proportion")
    observed = rows.continuous and (which == "proportion" or classes)
    observed = observed and proportions.has_observed_proportions(fitted, rows.title)

    def draw(cause: object, panel: Axes) -> None:
        if which == "centiles":
            _centiles(panel, results, rows, _CENTILES if at is None else at, alpha)
        elif which == "proportion":
            _proportion(panel, results, rows, alpha)
        elif classes:
            _classes(panel, results, rows, alpha)
        elif which == "ridgeline":
            _ridgeline(panel, results, rows, _inside(fitted, _response_grid(results, rows, at)))
        else:
            _curves(panel, results, rows, which, _response_grid(results, rows, at), alpha, cause)
        if which in ("density", "ridgeline"):
            _bound_masses(panel, results, rows)
        notes = [rows.note]
        if observed:
            levels = {n: rows.frame[n].iloc[0] for n in rows.held}
            proportions.draw_proportions(panel, fitted, rows.title, levels, panel.lines[-1])
            notes.append(proportions.NOTE)
        panel.set_title(style.wrapped("; ".join(filter(None, notes)), 70), fontsize="small")

    tall = which in _NEED_COVARIATE and len(rows.names) > 18 and not rows.continuous
    if cause is not None and which not in ("incidence", "hazard", "cumhazard", "log_cumhazard"):
        raise ValueError(f'A plot of the {which} takes no cause=. Ask for which="incidence".')
    causes = encoder.causes if which == "incidence" and cause is None else (cause,)
    panels = [style.Panel(partial(draw, each)) for each in causes]
    return style.draw(panels, ax, size=(6.0 if len(panels) == 1 else 5.0, 7.0 if tall else 4.0))


def is_survival_time(encoder: Encoder) -> bool:
    """Return whether the response is censored, or its model is one for times to an event."""
    model = encoder.model
    return encoder.censored or (model.outcome == "positive" and model.accepts.censoring)


def _offered(encoder: Encoder) -> list[str]:
    """Return the values of ``which`` that the model supports."""
    model, family = encoder.model, family_of(encoder.model)
    if not family.has_absolute_risk():
        raise ValueError(f"{model.name} gives no row a distribution. See plot_effects().")
    offered = ["incidence"] if encoder.causes else []
    if family.has_full_distribution():
        offered += _OFFERED[model.outcome] if family.has_row_likelihood() else _STEPWISE
    if encoder.classes:
        offered.append("probabilities")
    if encoder.formula.response.trials:
        offered.append("proportion")
    return offered


def _response_grid(results: Results, rows: Rows, at: Sequence[object] | None) -> np.ndarray:
    """Return response values that cover nearly all the probability, within the follow-up."""
    fitted = results.fitted_model
    encoder = fitted.encoder
    if at is not None:
        return encoder.response_values(at)
    if fitted.family.support.steps or encoder.causes:
        return _follow_up(fitted, rows)
    ends = results.distribution(rows.frame, marginal=rows.marginal).ppf(
        np.array([[0.002], [0.998]])
    )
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
        low = 0.0 if 0 in _masses(fitted) else low  # the density near it may be unbounded
    return np.linspace(low, high, _POINTS)


def _follow_up(fitted: FittedModel, rows: Rows) -> np.ndarray:
    """Return times up to the shortest follow-up of these rows' strata, including any jumps."""
    shown = fitted.encoder.encode(rows.frame)
    distributions = [part.distribution(shown, quiet=True) for part in fitted.parts.values()]
    assert distributions[0].follow_up is not None
    times = np.linspace(0, float(distributions[0].follow_up.min()), _POINTS)
    if not distributions[0].support.steps:
        return times[1:]
    jumps = np.unique(np.concatenate([each.knots().flatten() for each in distributions]))
    jumps = jumps[(jumps > 0) & (jumps < times[-1])]
    return np.concatenate([[0], jumps[:: 1 + len(jumps) // (2 * _POINTS)], times[-1:]])


def _masses(fitted: FittedModel) -> list[float]:
    """Return the bounds at which a continuous response has a point mass."""
    support = fitted.family.support
    return [y for y in support.limits if support.has_mass(real(y)) and not support.discrete]


def _inside(fitted: FittedModel, y: np.ndarray) -> np.ndarray:
    """Return the points that have a density. A bound may have a probability instead."""
    inside = y[~np.isin(y, _masses(fitted))]
    return inside if len(inside) else y


def _bound_masses(ax: Axes, results: Results, rows: Rows) -> None:
    """Add to the axis label the probability of each bound, which a density cannot show."""
    lines = []
    for bound in _masses(results.fitted_model):
        masses = results.distribution(rows.frame, marginal=rows.marginal).pdf(bound)[rows.shown]
        shown = masses if len(masses) <= marks.MOST_BANDS else masses[[0, -1]]
        values = (", " if shown is masses else " ... ").join(f"{mass:.0%}" for mass in shown)
        if masses.max() > 0.005:  # a smaller one would be printed as 0%
            lines.append(f"probability of {bound:g}: {values}")
    if lines:
        ax.set_xlabel("\n".join([ax.get_xlabel(), "; ".join(lines)]))


def _predictions(
    results: Results, rows: Rows, which: str, at: object, alpha: float, cause: object = None
) -> np.ndarray:
    """Return predictions with confidence intervals, in the shape (rows, points, 3)."""
    found = results.get_prediction(rows.frame, which, at, cause=cause, marginal=rows.marginal)
    long = found.summary_frame(alpha)
    return (
        long[marks.BAND_COLUMNS].to_numpy(dtype=float).reshape(len(rows.frame), -1, 3)[rows.shown]
    )


def _name_rows(ax: Axes, lines: list[Line2D], rows: Rows, beside: bool = False) -> None:
    if len(lines) > 1:
        style.legend(ax, lines, rows.names, rows.title, beside)


def _curves(
    ax: Axes,
    results: Results,
    rows: Rows,
    which: str,
    y: np.ndarray,
    alpha: float,
    cause: object,
) -> None:
    """Draw a function of the response, such as the density, for each row."""
    fitted = results.fitted_model
    asked = {"log_cumhazard": "cumhazard", "probabilities": "density"}.get(which, which)
    y = y if which in ("cdf", "survival") else _inside(fitted, y)
    values = _predictions(results, rows, asked, y, alpha, cause)
    if fitted.family.support.steps:
        y, values = y.repeat(2)[1:], values.repeat(2, axis=1)[:, :-1]
    if which == "log_cumhazard":
        # Hardly any sample has events below this, and the axis would show only the tail.
        values = np.log(np.where(values[..., :1] > 1e-4, np.maximum(values, 1e-300), np.nan))
    counts = fitted.encoder.model.outcome == "count"
    lines = (marks.dots if counts else marks.curves)(ax, y, values, rows.continuous)
    _name_rows(ax, lines, rows)
    if not counts:
        ax.margins(x=0)
    if which in ("cdf", "survival"):
        ax.set_ylim(0, 1.02)
    elif which != "log_cumhazard":
        # A band that is very wide where there are no data must not flatten the curves.
        ax.set_ylim(0, min(ax.get_ylim()[1], 1.6 * np.nanmax(values[..., 0])))
    name = "cumulative incidence" if which == "incidence" else _CURVES.get(which, "probability")
    if which == "survival" and not is_survival_time(fitted.encoder):
        name = EXCEEDANCE
    if cause is not None:
        name += f": cause {cause}" if str(cause).isdigit() else f": {cause}"
    style.label(ax, fitted.measured, name)


def _classes(ax: Axes, results: Results, rows: Rows, alpha: float) -> None:
    """Draw the probability of each level of a categorical response."""
    fitted = results.fitted_model
    levels, response = fitted.encoder.response_levels, fitted.measured
    values = _predictions(results, rows, "probabilities", None, alpha)
    if rows.continuous:
        x, every = marks.positions(rows.values), range(len(levels))
        lines = marks.curves(ax, x, values.swapaxes(0, 1), not fitted.encoder.classes, every)
        style.legend(ax, lines, levels, response, beside=True)
        style.label(ax, marks.mark_axis(ax, "x", rows.values, rows.logarithmic), "probability")
    else:
        _name_rows(ax, marks.dots(ax, np.arange(len(levels)), values), rows, beside=True)
        ax.set_xticks(range(len(levels)), [style.wrapped(level, 14) for level in levels])
        style.label(ax, response, "probability")
    ax.set_ylim(0, min(ax.get_ylim()[1], 1.02))


def _proportion(ax: Axes, results: Results, rows: Rows, alpha: float) -> None:
    """Draw the probability of a success along the covariate."""
    values = _predictions(results, rows, "proportion", None, alpha)
    _along(ax, rows, values, f"{results.fitted_model.measured} per trial")


def _centiles(ax: Axes, results: Results, rows: Rows, at: Sequence, alpha: float) -> None:
    fitted = results.fitted_model
    levels = np.sort(np.atleast_1d(at).astype(float))
    values = _predictions(results, rows, "quantile", levels, alpha)
    lines, names = _along(ax, rows, values, fitted.measured), [f"{100 * p:g}%" for p in levels]
    if rows.continuous:
        ax.locator_params(axis="y", integer=fitted.encoder.model.outcome == "count")
        lines, names = lines[::-1], names[::-1]
    style.legend(ax, lines, names, "centile", beside=True)


def _along(ax: Axes, rows: Rows, values: np.ndarray, name: str) -> list[Line2D]:
    """Draw predictions against the covariate, over the training data if they are known."""
    bands, count = values.swapaxes(0, 1), values.shape[1]
    if not rows.continuous:
        style.label(ax, name, rows.title)
        return marks.intervals(ax, rows.names, bands, ordered=count > 1)
    if rows.observed is not None:
        marks.cloud(ax, marks.positions(rows.observed.index), rows.observed.to_numpy())
    # The bands of neighbouring centiles overlap, so only the outer two and the middle have one.
    shaded = {0, count // 2, count - 1}
    lines = marks.curves(ax, marks.positions(rows.values), bands, count > 1, shaded)
    style.label(ax, marks.mark_axis(ax, "x", rows.values, rows.logarithmic), name)
    return lines


def _ridgeline(ax: Axes, results: Results, rows: Rows, y: np.ndarray) -> None:
    """Draw the rows' densities one above another. Probabilities of counts are drawn as bars."""
    densities = results.predict(rows.frame, "density", y, marginal=rows.marginal).to_numpy()
    # All rows are scaled alike, so that their heights can be compared.
    heights = 2.2 * densities / np.nanquantile(densities.max(axis=1), 0.75)
    if results.fitted_model.encoder.model.outcome == "count":
        # Bars must not reach the next row, where they would hide its bars.
        heights = 0.95 * densities / np.nanmax(densities)
        edges = np.concatenate([y[:1] - 0.5, (y[:-1] + y[1:]) / 2, y[-1:] + 0.5])
        y, heights = edges.repeat(2)[1:-1], heights.repeat(2, axis=1)
    colours = style.colours(len(heights), ordered=True)
    for row in reversed(range(len(heights))):
        depth, top = 3 - row / len(heights), row + heights[row]
        ax.fill_between(y, row, top, zorder=depth, facecolor=colours[row], alpha=0.75, lw=0)
        ax.plot(y, top, color="0.15", linewidth=0.6, zorder=depth)
    ticks = range(0, len(heights), 2 if rows.continuous else 1 + len(heights) // marks.MOST_NAMES)
    ax.set_yticks(ticks, [style.plain(rows.names[row]) for row in ticks])
    ax.margins(x=0, y=0.01)
    style.label(ax, results.fitted_model.measured, rows.title)
