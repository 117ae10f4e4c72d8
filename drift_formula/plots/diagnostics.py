"""Diagnostic plots of quantile residuals and Schoenfeld residuals, and calibration plots.

The residual of a censored or discrete observation is drawn at random within its interval. If the
model is correct, they are then standard normal for every kind of response.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from scipy import special

from drift_formula.data import Factor, as_frame
from drift_formula.exceptions import DataError
from drift_formula.fitted.base import Results
from drift_formula.fitted.model import FittedModel
from drift_formula.fitted.views import ColumnView
from drift_formula.inference.calibration_curve import CalibrationCurve
from drift_formula.inference.proportionality import check_proportionality
from drift_formula.inference.schoenfeld import has_risk_sets, scaled_residuals, time_scale
from drift_formula.plots import classes, marks, style
from drift_formula.plots.covariates import Terms, by_cause, chosen_varying, chosen_views, covariates
from drift_formula.predict.residuals import residuals as row_residuals

_MOST_ROWS = 200_000  # beyond this many rows, a sample shows as much and is faster
_MOST_COVARIATES = 14  # with the worm plot and the histogram, four rows of four panels
_MOST_BARS = 30  # of a rootogram, so that each bar stays visible
_BAND: dict[str, Any] = {"color": style.BAND, "linewidth": 0}


def plot_diagnostics(
    results: Results,
    newdata: object = None,
    terms: Terms = None,
    ax: style.AxesLike = None,
    seed: int = 0,
    tests: dict[str, pd.DataFrame] | None = None,
) -> Figure:
    """Return a figure of the quantile residuals, and of a hazard model's Schoenfeld residuals.

    The rootogram and the Schoenfeld panels are left out if ``ax`` has too few axes for them.
    ``tests`` holds each cause's tests of proportionality, if they have already been computed.
    """
    panels, title, model = [], "", results.fitted_model.encoder.model
    causes = list(by_cause(results, terms))
    for prefix, part, names in causes:
        fitted, found = part.fitted_model, list[style.Panel]()
        varying, others = chosen_varying(fitted, names)
        names = None if others is None else [*others, *varying.values()]
        if fitted.family.has_full_distribution() or fitted.family.row_residuals:
            found, title = _residual_panels(part, newdata, names, seed)
        if newdata is None and len(found) * len(causes) < style.axes_count(ax):
            labels = None if names is None else [v.label for v in chosen_views(fitted, names)]
            found += schoenfeld_panels(part, labels, (tests or {}).get(prefix))
        panels += [style.of_cause(prefix, panel) for panel in found]
    if not panels:
        raise ValueError(
            f"{model.name} does not model a row's whole response, so there is nothing to plot "
            'here. See residuals("martingale").'
        )
    figure = style.draw(panels, ax)
    if title and ax is None:
        figure.suptitle(title, fontsize="medium")
    return figure


def _residual_panels(
    results: Results, newdata: object, terms: Terms, seed: int
) -> tuple[list[style.Panel], str]:
    """Return the panels of the default residuals, and a title if some covariates are left out."""
    fitted = results.fitted_model
    frame = fitted.sample.frame if newdata is None else as_frame(newdata)
    rows = fitted.encoder.encode(frame, response=True)
    chosen = rows.kept[_by_weight(rows.weights, np.random.default_rng(seed))]
    lag, model, picked = fitted.encoder.longest_lag, fitted.encoder.model, frame.iloc[chosen]
    # The copies of a weighted row are randomised separately, like separate observations.
    asked, places = (frame, chosen) if lag else (picked, np.arange(len(chosen)))
    columns = covariates(fitted)
    if terms is not None:
        read = (c.name for view in chosen_views(fitted, terms) for c in view.columns)
        columns = {name: columns[name] for name in read if name in columns}
    shown = list(columns.values())[: _MOST_COVARIATES if terms is None else None]
    title = f"The first {len(shown)} of {len(columns)} covariates. Choose others with terms=."
    title *= len(shown) < len(columns)
    if fitted.encoder.classes:
        return [*classes.residual_panels(results, asked, places, shown)], title
    kind = (*fitted.family.row_residuals, "quantile")[0]
    if kind == "quantile" and newdata is None and fitted.groups is not None:
        encoded = fitted.encoder.encode(asked, response=True)
        fit = fitted.with_drawn_groups(encoded, seed)
        series = encoded.spread(row_residuals(fit, encoded, "quantile", seed))
    else:
        series = results.residuals(kind, asked, seed=seed).to_numpy()
    # An observation with probability 0 must stay visible, at the edge of the plot.
    residuals = np.clip(series[places], -40, 40)
    size = f"{len(chosen):,} rows" if newdata is None else f"{len(chosen):,} new rows"
    if rows.weights.sum() > _MOST_ROWS or fitted.encoder.sampled:
        size = f"a sample of {size}"
    panels = [
        style.Panel(partial(_worm, residuals, size)),
        style.Panel(partial(_histogram, residuals)),
    ]
    if kind != "quantile":
        panels = [_against_mean(results.predict(asked).to_numpy()[places], residuals, kind)]
    elif model.outcome == "count":
        counts = rows.spread(rows.outcomes.value)[chosen]
        draw = partial(rootogram, counts, results.distribution(asked), places, fitted.measured)
        panels.append(style.Panel(draw, optional=True))
    if lag:
        panels.append(
            style.Panel(partial(_autocorrelation, series[fitted.encoder.time_order(frame)], lag))
        )
    panels += [_against_covariate(fitted, column, picked, residuals, kind) for column in shown]
    return panels, title


def _by_weight(weights: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Return each row's position as many times as its weight, or a sample if that is too many."""
    if not len(weights):
        raise DataError("No row is complete, so there are no residuals to plot.")
    total = weights.sum()
    count = min(round(max(total, total**2 / (weights**2).sum())), _MOST_ROWS)
    # Systematic sampling, of shuffled rows so that it cannot follow a cycle in the data.
    order = random.permutation(len(weights))
    steps = (np.arange(count) + 0.5) * total / count
    return order[np.searchsorted(np.cumsum(weights[order]), steps)]


def _worm(residuals: np.ndarray, rows: str, ax: Axes) -> None:
    """Draw a worm plot, which is a detrended normal Q-Q plot, with a pointwise band."""
    n = len(residuals)
    rank = np.arange(1, n + 1)
    if n > marks.MOST_POINTS:
        # Even steps in the normal quantile keep every point of the tails.
        edge = special.ndtri(1 - 0.5 / n)
        steps = special.ndtr(np.linspace(-edge, edge, marks.MOST_POINTS))
        rank = np.unique(np.rint(n * steps + 0.5).astype(int))
    expected = special.ndtri((rank - 0.5) / n)
    # The kth of n uniform values is Beta(k, n + 1 - k).
    lower, upper = special.ndtri(special.betaincinv(rank, n + 1 - rank, [[0.025], [0.975]]))
    ax.fill_between(expected, lower - expected, upper - expected, **_BAND)
    marks.zero_line(ax)
    worm = np.sort(residuals)[rank - 1] - expected
    ax.plot(expected, worm, ".", color=style.PALETTE[0], markersize=3, rasterized=True)
    style.label(ax, "normal quantile", "residual minus normal quantile", f"Worm plot, {rows}")


def _histogram(residuals: np.ndarray, ax: Axes) -> None:
    """Draw a histogram of the probability integral transform, which should be flat."""
    n = len(residuals)
    bins = int(np.clip(np.sqrt(n) / 2, 4, 20))
    heights, edges = np.histogram(special.ndtr(residuals), bins, (0, 1), density=True)
    margin = marks.Z_95 * np.sqrt((bins - 1) / n)
    ax.fill_between([0, 1], max(1 - margin, 0), 1 + margin, **_BAND)
    ax.bar(edges[:-1], heights, 1 / bins, align="edge", color=style.PALETTE[0], alpha=0.5, ec="w")
    ax.axhline(1, color=style.GREY, linewidth=0.6)
    ax.set_xlim(0, 1)
    style.label(ax, "probability integral transform", "density", "PIT histogram")


def _autocorrelation(series: np.ndarray, lag: int, ax: Axes) -> None:
    usable = np.isfinite(series)
    centred = np.where(usable, series - series[usable].mean(), 0)
    lags = np.arange(1, min(max(lag, 24), usable.sum() // 2) + 1)
    correlations = [centred[k:] @ centred[:-k] / (centred @ centred) for k in lags]
    margin = marks.Z_95 / np.sqrt(usable.sum())
    ax.fill_between([0, len(lags) + 1], -margin, margin, **_BAND)
    marks.zero_line(ax)
    ax.vlines(lags, 0, correlations, color=style.PALETTE[0])
    style.label(ax, "lag", "correlation", "Autocorrelation of residuals")


def _label(kind: str) -> str:
    return f"{kind.replace('pearson', 'Pearson')} residual"


def _against_mean(means: np.ndarray, residuals: np.ndarray, kind: str) -> style.Panel:
    """Return the panel that checks the link and the variance function."""
    column = ColumnView("fitted mean", np.empty(0), np.empty(0), continuous=True)
    return style.Panel(
        partial(_scatter, column, partial(pd.Series, name=column.name), means, residuals, kind)
    )


def _against_covariate(
    fitted: FittedModel, column: ColumnView, frame: pd.DataFrame, residuals: np.ndarray, kind: str
) -> style.Panel:
    """Return the panel of the residuals against one covariate."""
    values = fitted.encoder.column_values(frame, column.name)
    x = values.codes if isinstance(values, Factor) else values
    present = x >= 0 if isinstance(values, Factor) else np.isfinite(x)
    x, residuals = x[present], residuals[present]
    restore = partial(column.restore, fitted.encoder)
    if column.continuous:
        return style.Panel(partial(_scatter, column, restore, x, residuals, kind))
    levels, codes, counts = np.unique(x, return_inverse=True, return_counts=True)
    mean, margin = np.bincount(codes, residuals) / counts, marks.Z_95 / np.sqrt(counts)
    listed = pd.Index(column.values).get_indexer(levels) if isinstance(values, Factor) else levels
    order = np.argsort(listed)
    names = [marks.value_name(level) for level in restore(levels[order])]
    band, title = marks.band(mean[order], margin[order]), f"Residuals by {column.name}"
    return marks.levels_panel(names, {"": band}, f"mean {_label(kind)}", title)


def _scatter(
    column: ColumnView,
    restore: Callable[[np.ndarray], pd.Series],
    x: np.ndarray,
    residuals: np.ndarray,
    kind: str,
    ax: Axes,
) -> None:
    # The rows are shuffled, so the first are a random sample. The extremes are always drawn.
    points = (np.arange(len(x)) < marks.MOST_POINTS) | (np.abs(residuals) > 3.5)
    values = restore(x[points])
    marks.cloud(ax, marks.positions(values), residuals[points])
    centres, mean, se, sd = marks.running_mean(x, residuals, np.ones(len(x)))
    at = marks.positions(restore(centres))
    for level in (-1, 0, 1):
        ax.axhline(level, color="0.2", linewidth=0.5, linestyle=":" if level else "-")
    marks.curves(ax, at, [marks.band(mean, marks.Z_95 * se)])
    ax.plot(at, np.column_stack([mean - sd, mean + sd]), "--", color=style.PALETTE[1], lw=1.1)
    name = marks.mark_axis(ax, "x", values, column.logarithmic)
    style.label(ax, name, _label(kind), f"Residuals by {column.name}: mean ± sd")


def rootogram(counts: np.ndarray, distribution: Any, rows: np.ndarray, name: str, ax: Axes) -> None:
    """Draw a hanging rootogram of ``counts``, which belong to these ``rows`` of the distribution.

    The square root of a frequency has a standard deviation of at most about 1/2, which gives the
    band.
    """
    starts = _bar_starts(counts.min(), counts.max())
    # The outer bars take the tails, so that both sets of frequencies add up to the sample size.
    below = distribution.cdf(starts[1:, None] - 1)[:, rows].sum(axis=1)
    expected = np.sqrt(np.maximum(np.diff([0, *below, len(counts)]), 0))
    observed = np.sqrt(
        np.bincount(np.searchsorted(starts, counts, "right") - 1, minlength=len(starts))
    )
    bars, margin = np.arange(len(starts)), marks.Z_95 / 2
    ax.axhspan(-margin, margin, color=style.BAND, linewidth=0)
    ax.bar(bars, observed, 0.85, expected - observed, color=style.PALETTE[0], alpha=0.5)
    ax.axhline(0, color=style.GREY, linewidth=0.6)
    ax.plot(bars, expected, "o-", color=style.PALETTE[1], markersize=3, linewidth=1.2)
    ax.use_sticky_edges = False
    ticks = bars[np.isin(bars, MaxNLocator(7, integer=True).tick_values(0, len(bars)))]
    ax.set_xticks(ticks, [f"{start:,.0f}" for start in starts[ticks]])
    name = f"{name}, in bins of increasing width" if np.any(np.diff(starts) > 1) else name
    style.label(ax, name, "square root of frequency", "Hanging rootogram")


def _bar_starts(low: float, high: float) -> np.ndarray:
    """Return the first count of each bar. Bins widen with the counts, so 0 keeps its own bar."""
    if high - low < _MOST_BARS:
        return np.arange(low, high + 1)
    edges = np.unique(np.rint(np.geomspace(low + 1, high + 2, _MOST_BARS + 1)))
    return low + np.cumsum([0, *np.sort(np.diff(edges))[:-1]])


def plot_calibration(curves: Sequence[CalibrationCurve], ax: style.AxesLike) -> Figure:
    """Return a figure with a panel for each calibration curve."""
    return style.draw(
        [style.Panel(partial(_draw_calibration, curve)) for curve in curves], ax, size=(3.9, 3.9)
    )


def _calibration_range(shown: CalibrationCurve) -> tuple[float, float]:
    """Return one range for both axes, which holds the curve and the groups' intervals."""
    values = shown.groups.to_numpy().ravel()
    if shown.curve is not None:
        values = np.append(values, shown.curve[["predicted", "observed"]])
    values = values[np.isfinite(values)]
    low, high = (values.min(), values.max()) if len(values) else (0.0, 1.0)
    margin = 0.04 * (high - low or abs(high) or 1)
    return (0.0 if shown.probability else low) - margin, high + margin


def _draw_calibration(shown: CalibrationCurve, ax: Axes) -> None:
    low, high = _calibration_range(shown)
    handles: dict[str, Artist] = {}
    (handles["ideal"],) = ax.plot([low, high], [low, high], "--", color=style.GREY, linewidth=0.8)
    if (curve := shown.curve) is not None:
        x = curve["predicted"]
        ax.fill_between(x, curve["lower"], curve["upper"], color=style.PALETTE[0], alpha=0.18, lw=0)
        (handles["smooth"],) = ax.plot(x, curve["observed"], color=style.PALETTE[0], linewidth=1.6)
    groups = shown.groups
    ax.vlines(groups["predicted"], groups["lower"], groups["upper"], color="black", linewidth=0.9)
    (handles["observed" if shown.spread is None else "groups"],) = ax.plot(
        groups["predicted"], groups["observed"], "o", color="black", markersize=4
    )
    floor = low
    if shown.spread is not None:
        middles, shares = (values[shown.spread[1] > 0] for values in shown.spread)
        depth = style.RUG * (high - low)
        floor = low - depth
        ax.vlines(
            middles, floor, floor + depth * shares / shares.max(), color=style.GREY, linewidth=1
        )
    ax.set(xlim=(low, high), ylim=(floor, high))
    ax.locator_params(nbins=6, steps=[1, 2, 5, 10])
    ax.legend(handles.values(), handles, fontsize="small", frameon=False, loc="upper left")
    style.label(ax, *shown.axes, shown.of)


_MOST_PANELS = 12  # four rows of three


def schoenfeld_panels(
    results: Results, labels: list[str] | None, tests: pd.DataFrame | None
) -> list[style.Panel]:
    """Return a panel for each coefficient of these terms, for a proportional hazards model.

    If ``labels`` is None and the coefficients are many, only the terms with the smallest p-values
    are drawn, each by its coefficient with the strongest trend.
    """
    fitted = results.fitted_model
    rows = fitted.sample.rows
    if not has_risk_sets(fitted, rows):
        return []
    found = scaled_residuals(fitted, rows)
    varying = {term.main.label for term in fitted.predictors["location"].varying}
    tested = set(found.terms.values()) - varying
    if tests is None and tested:
        tests = check_proportionality(fitted)
    pvalues = pd.Series(dtype=float) if tests is None else tests["pvalue"]
    names = [name for name, term in found.terms.items() if labels is None or term in labels]
    times = found.table.index.to_numpy()
    km_times, params = time_scale(rows, times).numpy(), results.params
    if labels is None and len(names) > _MOST_PANELS:
        trends = ((km_times - km_times.mean()) @ found.table / found.table.std()).abs()
        each = {found.terms[name]: name for name in trends.sort_values(na_position="first").index}
        worst = sorted(each, key=lambda term: pvalues.get(term, 1.0))[:_MOST_PANELS]
        names = [name for name in names if name in map(each.get, worst)]
    panels = []
    for name in names:
        term, p = found.terms[name], pvalues.get(found.terms[name], np.nan)
        test = "varies" if np.isnan(p) else "p < 0.001" if p < 0.001 else f"p = {p:.2g}"
        title = f"Schoenfeld, {name}: {test}"
        if term != name and term in tested:
            title += f" for {term}"
        scale = (
            fitted.effect_scale("location") if name in params else "multiple of the fitted effect"
        )
        shown = times, km_times, found.table[name].to_numpy(), found.weights, params.get(name, 1.0)
        panels.append(
            style.Panel(partial(_draw, *shown, (fitted.measured, scale, title)), optional=True)
        )
    return panels


def _draw(
    times: np.ndarray,
    km_times: np.ndarray,
    residuals: np.ndarray,
    weights: np.ndarray,
    constant: float,
    words: tuple[str, str, str],
    ax: Axes,
) -> None:
    """Draw the residuals against the Kaplan-Meier transform of time, which the test also uses."""
    some = np.random.default_rng(0).permutation(len(times))[: marks.MOST_POINTS]
    marks.cloud(ax, km_times[some], residuals[some])
    centres, mean, se, sd = marks.running_mean(km_times, residuals, weights)
    band = marks.band(mean, marks.Z_95 * se * sd)
    marks.zero_line(ax)
    ax.axhline(constant, color=style.PALETTE[1], linestyle="--", linewidth=1.1)
    marks.curves(ax, centres, [band])
    # The residuals of a rare level lie far out, and must not flatten the curve.
    low, high = np.quantile(residuals, [0.02, 0.98])
    low, high = min(low, band.min(), 0), max(high, band.max(), 0)
    if low < high:
        ax.set_ylim(low - 0.1 * (high - low), high + 0.1 * (high - low))
    order = np.argsort(times)
    wanted = np.interp(np.linspace(0.02, 0.98, 5) * km_times.max(), km_times[order], times[order])
    ticks = np.unique([float(f"{time:.2g}") for time in wanted])
    ticks = ticks if len(ticks) > 3 else np.unique(wanted)
    ax.set_xticks(
        np.interp(ticks, times[order], km_times[order]), list(map(marks.value_name, ticks))
    )
    style.label(ax, *words)
