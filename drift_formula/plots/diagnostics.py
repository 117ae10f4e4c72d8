"""Checks of a fit through its quantile residuals.

Each is drawn at random within its row's interval of censoring or discreteness, so under the model
they are standard normal for every kind of response, and one set of plots serves all.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy import special

from drift_formula.data import Factor, as_frame
from drift_formula.exceptions import DataError
from drift_formula.families.catalogue import family_of
from drift_formula.fitted.base import Results
from drift_formula.fitted.model import FittedModel
from drift_formula.fitted.views import ColumnView
from drift_formula.plots import marks, style
from drift_formula.plots.covariates import Terms, by_cause, chosen_varying, chosen_views, covariates
from drift_formula.plots.rootogram import rootogram
from drift_formula.plots.running_mean import running_mean
from drift_formula.plots.schoenfeld_panels import schoenfeld_panels
from drift_formula.predict.residuals import has_row_residuals
from drift_formula.predict.residuals import residuals as row_residuals

_MOST_ROWS = 200_000
_MOST_POINTS = 2_000
_MOST_COVARIATES = 14
_BAND: dict[str, Any] = {"color": style.BAND, "linewidth": 0}
_Z = special.ndtri(0.975)


def plot_diagnostics(
    results: Results,
    newdata: object = None,
    terms: Terms = None,
    ax: style.AxesLike = None,
    seed: int = 0,
    tests: dict[str, pd.DataFrame] | None = None,
) -> Figure:
    """A worm plot, a PIT histogram, a rootogram of counts, the residuals by each covariate, and
    the Schoenfeld residuals of a hazard model's training rows.

    ``tests`` has each cause's tests of proportionality, if they are at hand.
    """
    panels, title, model = [], "", results.fitted_model.encoder.model
    for prefix, part, own in by_cause(results, terms):
        varying, others = chosen_varying(part.fitted_model, own)
        own = None if others is None else [*others, *varying.values()]
        found = list[style.Panel]()
        if has_row_residuals(part.fitted_model.encoder):
            found, title = _panels(part, newdata, own, ax is None, seed)
        # Callers lay out their own axes for `cox` without a place for these.
        if newdata is None and (ax is None or not family_of(model).predicts("density")):
            labels = (
                None
                if own is None
                else [view.label for view in chosen_views(part.fitted_model, own)]
            )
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


def _panels(
    results: Results, newdata: object, terms: Terms, free: bool, seed: int
) -> tuple[list[style.Panel], str]:
    """Those of quantile residuals, and a title if some covariates are left out."""
    fitted = results.fitted_model
    frame = fitted.sample.frame if newdata is None else as_frame(newdata)
    rows = fitted.encoder.encode(frame, response=True)
    chosen = rows.kept[_by_weight(rows.weights, np.random.default_rng(seed))]
    lag, model, picked = fitted.encoder.longest_lag, fitted.encoder.model, frame.iloc[chosen]
    # The copies of a weighted row are randomised separately, as the people in it would be.
    asked, places = (frame, chosen) if lag else (picked, np.arange(len(chosen)))
    if newdata is None and fitted.groups is not None:
        own = fitted.encoder.encode(asked, response=True)
        fit = fitted.with_drawn_groups(own, seed)
        series = own.spread(row_residuals(fit, own, "quantile", seed))
    else:
        series = results.residuals("quantile", asked, seed=seed).to_numpy()
    # A row the model calls impossible must stay in sight, at the edge of the plot.
    residuals = np.clip(series[places], -40, 40)
    drawn = rows.weights.sum() > _MOST_ROWS or fitted.encoder.sampled
    note = "a sample of " * drawn + f"{len(chosen):,}"
    panels = [
        style.Panel(partial(_worm, residuals, f"{note} {'' if newdata is None else 'new '}rows")),
        style.Panel(partial(_histogram, residuals)),
    ]
    # Callers lay out their own axes for `count` without a place for it.
    if model.outcome == "count" and (free or not model.penalised):
        counts, law = rows.spread(rows.outcomes.value)[chosen], results.distribution(asked)
        panels.append(style.Panel(partial(rootogram, counts, law, places, fitted.measured)))
    if lag:
        panels.append(
            style.Panel(partial(_autocorrelation, series[fitted.encoder.time_order(frame)], lag))
        )
    columns = covariates(fitted)
    if terms is not None:
        read = (c.name for view in chosen_views(fitted, terms) for c in view.columns)
        columns = {name: columns[name] for name in read if name in columns}
    shown = list(columns.values())[: _MOST_COVARIATES if terms is None else None]
    panels += [_against(fitted, column, picked, residuals) for column in shown]
    title = f"The first {len(shown)} of {len(columns)} covariates. Choose others with terms=."
    return panels, title * (len(shown) < len(columns))


def _by_weight(weights: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Each row's position as often as its weight says, thinned if that makes too many."""
    if not len(weights):
        raise DataError("No row is complete, so there are no residuals to plot.")
    total = weights.sum()
    count = min(round(max(total, total**2 / (weights**2).sum())), _MOST_ROWS)
    # A step through shuffled rows, since one through sorted rows could keep time with a cycle.
    order = random.permutation(len(weights))
    steps = (np.arange(count) + 0.5) * total / count
    return order[np.searchsorted(np.cumsum(weights[order]), steps)]


def _worm(residuals: np.ndarray, rows: str, ax: Axes) -> None:
    n = len(residuals)
    rank = np.arange(1, n + 1)
    if n > _MOST_POINTS:
        # Even steps in the normal quantile keep every point of the tails.
        edge = special.ndtri(1 - 0.5 / n)
        steps = special.ndtr(np.linspace(-edge, edge, _MOST_POINTS))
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
    n = len(residuals)
    bins = int(np.clip(np.sqrt(n) / 2, 4, 20))
    heights, edges = np.histogram(special.ndtr(residuals), bins, (0, 1), density=True)
    margin = _Z * np.sqrt((bins - 1) / n)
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
    margin = _Z / np.sqrt(usable.sum())
    ax.fill_between([0, len(lags) + 1], -margin, margin, **_BAND)
    marks.zero_line(ax)
    ax.vlines(lags, 0, correlations, color=style.PALETTE[0])
    style.label(ax, "lag", "correlation", "Autocorrelation of residuals")


def _against(
    fitted: FittedModel, column: ColumnView, frame: pd.DataFrame, residuals: np.ndarray
) -> style.Panel:
    values = fitted.encoder.column_values(frame, column.name)
    x = values.codes if isinstance(values, Factor) else values
    present = x >= 0 if isinstance(values, Factor) else np.isfinite(x)
    x, residuals = x[present], residuals[present]
    restore = partial(column.restore, fitted.encoder)
    if column.continuous:
        return style.Panel(partial(_scatter, column, restore, x, residuals))
    levels, codes, counts = np.unique(x, return_inverse=True, return_counts=True)
    mean, margin = np.bincount(codes, residuals) / counts, _Z / np.sqrt(counts)
    listed = pd.Index(column.values).get_indexer(levels) if isinstance(values, Factor) else levels
    order = np.argsort(listed)
    names = [marks.value_name(level) for level in restore(levels[order])]
    band, title = marks.band(mean[order], margin[order]), f"Residuals by {column.name}"
    return marks.levels_panel(names, {"": band}, "mean quantile residual", title)


def _scatter(
    column: ColumnView,
    restore: Callable[[np.ndarray], pd.Series],
    x: np.ndarray,
    residuals: np.ndarray,
    ax: Axes,
) -> None:
    # The rows come shuffled, so the first are a fair sample. The extremes are always drawn.
    points = (np.arange(len(x)) < _MOST_POINTS) | (np.abs(residuals) > 3.5)
    values = restore(x[points])
    marks.cloud(ax, marks.positions(values), residuals[points])
    centres, mean, se, sd = running_mean(x, residuals, np.ones(len(x)))
    at = marks.positions(restore(centres))
    for level in (-1, 0, 1):
        ax.axhline(level, color="0.2", linewidth=0.5, linestyle=":" if level else "-")
    marks.curves(ax, at, [marks.band(mean, _Z * se)])
    ax.plot(at, np.column_stack([mean - sd, mean + sd]), "--", color=style.PALETTE[1], lw=1.1)
    name = marks.mark_axis(ax, "x", values, column.logarithmic)
    style.label(ax, name, "quantile residual", f"Residuals by {column.name}: mean ± sd")
