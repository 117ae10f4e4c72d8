"""Plot the local coefficients against the OLS estimates and their confidence intervals."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from drift_formula.loair.fit import CoefficientSpread, LoairFit
from drift_formula.plots import style
from drift_formula.plots.covariates import Terms, unknown

LOCAL, OLS = style.PALETTE[:2]
# The number of labelled rows that fit in a panel of the usual height.
LINES_PER_PANEL = 16


def plot_coefficients(fit: LoairFit, terms: Terms, ax: style.AxesLike) -> Figure:
    """Draw a panel for each numeric column, and one for all the indicators of each factor."""
    groups: dict[str, list[int]] = {}
    for position in _chosen(fit.spreads, terms):
        spread = fit.spreads[position]
        groups.setdefault(spread.name if spread.feature else spread.term, []).append(position)
    ranges = np.column_stack([fit.regression.ols.estimates, *fit.regression.bounds()])
    panels = []
    for group in groups.values():
        spreads = [fit.spreads[position] for position in group]
        draw = _draw_scatter if spreads[0].feature else _draw_levels
        height = min(4, math.ceil(len(group) / LINES_PER_PANEL))
        panels.append(style.Panel(partial(draw, spreads, ranges[group]), height))
    figure = style.draw(panels, ax)
    first = figure.axes[0] if ax is None else np.ravel(np.asarray(ax))[0]
    entries = first.get_legend_handles_labels()
    if ax is None:
        look: dict[str, Any] = {
            "loc": "outside lower center",
            "frameon": False,
            "fontsize": "small",
        }
        figure.legend(*entries, ncols=3 if figure.get_figwidth() > style.PANEL[0] else 2, **look)
    else:
        style.legend(first, *entries)
    return figure


def _chosen(spreads: Sequence[CoefficientSpread], terms: Terms) -> list[int]:
    if terms is None:
        return list(range(len(spreads)))
    chosen: list[int] = []
    for term in [terms] if isinstance(terms, str) else list(terms) or [""]:
        found = [at for at, spread in enumerate(spreads) if term in (spread.term, spread.name)]
        if not found:
            raise unknown("term", term, dict.fromkeys(spread.term for spread in spreads))
        chosen += found
    return list(dict.fromkeys(chosen))


def _draw_scatter(spreads: Sequence[CoefficientSpread], ranges: np.ndarray, ax: Axes) -> None:
    (spread,), ((estimate, lowest, highest),) = spreads, ranges
    opacity = 0.3 + 0.7 * np.sqrt(spread.shares / spread.shares.max())
    x, y = spread.points.T
    ax.scatter(x, y, s=7, color=LOCAL, alpha=opacity, linewidths=0, zorder=3)
    # A legend would take its opacity from the first point.
    ax.plot([], [], "o", color=LOCAL, markersize=4, label="local coefficient")
    ax.axhline(estimate, color=OLS, linestyle="--", linewidth=1.2, label="OLS estimate", zorder=4)
    ax.axhspan(lowest, highest, color=OLS, alpha=0.1, linewidth=0, label="confidence range")
    style.label(ax, spread.feature, "local coefficient", spread.name)


def _draw_levels(spreads: Sequence[CoefficientSpread], ranges: np.ndarray, ax: Axes) -> None:
    lines, (estimates, lowest, highest) = np.arange(len(spreads)), ranges.T
    low, median, high = np.transpose([spread.quantiles for spread in spreads])
    ax.hlines(lines, low, high, color=LOCAL)
    ax.plot(median, lines, "o", color=LOCAL, markersize=4, label="local coefficient")
    ax.vlines(estimates, lines - 0.3, lines + 0.3, OLS, "--", label="OLS estimate", linewidth=1.2)
    ax.barh(lines, highest - lowest, 0.6, lowest, color=OLS, alpha=0.1, label="confidence range")
    every = math.ceil(len(lines) / (5 * LINES_PER_PANEL))
    ax.set_yticks(lines[::every], [style.wrapped(spread.name, 36) for spread in spreads[::every]])
    ax.set_ylim(len(lines) - 0.4, -0.6)
    ax.use_sticky_edges = False
    style.label(ax, "local coefficient: median, 5% to 95%", "", spreads[0].term)
