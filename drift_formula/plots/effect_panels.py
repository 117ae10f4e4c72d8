"""A panel for each term's partial effect."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from drift_formula.data import Encoder
from drift_formula.inference.fitted_model import FittedModel
from drift_formula.inference.views import (
    CURVE_POINTS,
    MASK_CELLS,
    ColumnView,
    TermView,
    within_rows,
)
from drift_formula.plots import maps, marks, style
from drift_formula.plots.covariates import Terms, chosen_views

_LIMITS = ["effect", "lower", "upper"]
_MOST_BANDS = 5


@dataclass(frozen=True)
class _Term:
    """A term's view, and how to get its effect at a frame of points."""

    view: TermView
    encoder: Encoder
    effect: Callable[..., pd.DataFrame]
    scale: str

    def at(self, points: pd.DataFrame, reference: pd.DataFrame | None = None) -> pd.DataFrame:
        return self.effect(at=points, reference=reference)[_LIMITS].reset_index(drop=True)


def plot_effects(
    fitted: FittedModel,
    terms: Terms = None,
    ax: style.AxesLike = None,
    alpha: float = 0.05,
    simultaneous: bool = False,
) -> Figure:
    """Draw each term over its training range, with limits at level ``1 - alpha``."""
    panels: list[style.Panel] = []
    for view in chosen_views(fitted, terms):
        effect = partial(
            fitted.results.partial_effect, view.label, alpha=alpha, simultaneous=simultaneous
        )
        panels += _panels(_Term(view, fitted.encoder, effect, fitted.scales[view.part]))
    if not panels:
        raise ValueError("There is no term to plot. plot_distribution() shows the fit itself.")
    return style.draw(panels, ax)


def _panels(term: _Term) -> Iterator[style.Panel]:
    view = term.view
    if view.stepwise:
        yield style.Panel(partial(_lags, term, term.effect()))
    elif view.mask is None:
        for column in view.columns:
            yield _profile(term, column)
    else:
        grid = view.grid(term.encoder)
        values, dimensions = term.at(grid), len(view.continuous)
        if view.wants_reference(values):
            values = term.at(grid, reference=grid[:1])
        step = (1, CURVE_POINTS, MASK_CELLS**2)[dimensions]
        names, masks = marks.level_names(grid.iloc[::step, dimensions:]), view.masks()
        if dimensions == 0:
            yield _levels(term, view.label, names, values)
        elif dimensions == 1:
            yield style.Panel(partial(_curves, term, names, masks, values))
        else:
            titles = [f"{view.label}: {name}" if name else view.label for name in names]
            yield from maps.maps(
                view, term.encoder, values["effect"].to_numpy(), masks, titles, term.scale
            )


def _levels(term: _Term, title: str, names: list[str], values: pd.DataFrame) -> style.Panel:
    def draw(ax: Axes) -> None:
        if len(names) > marks.MOST_NAMES:
            marks.ranked(ax, values)
            style.label(ax, f"{len(names):,} levels, ranked by effect", term.scale, title)
        else:
            order = values.sort_values("effect").index if term.view.traits.random else values.index
            marks.intervals(ax, [names[row] for row in order], values.loc[order])
            style.label(ax, term.scale, "", title)

    return style.Panel(draw, marks.rows_for(len(names)))


def _frame_curve(ax: Axes, term: _Term, column: ColumnView, title: str) -> None:
    nodes = column.restore(term.encoder, column.nodes())
    marks.zero_line(ax)
    style.label(ax, marks.mark_axis(ax, "x", nodes, column.logarithmic), term.scale, title)
    marks.rug(ax, marks.positions(nodes), column.shares)


def _curves(
    term: _Term, names: list[str], masks: list[np.ndarray], values: pd.DataFrame, ax: Axes
) -> None:
    column, *factors = term.view.columns
    x = marks.positions(column.restore(term.encoder, column.nodes(CURVE_POINTS)))
    lines, drawn = [], []
    for level, (mask, colour) in enumerate(zip(masks, style.colours(len(names)), strict=True)):
        shown = np.flatnonzero(within_rows(mask))
        limits = values.iloc[level * CURVE_POINTS + shown]
        drawn.append(limits)
        dashes = style.LINES[level % len(style.LINES)]
        lines.append(marks.curve(ax, x[shown], limits, colour, dashes, len(names) <= _MOST_BANDS))
    if factors and len(names) <= marks.MOST_NAMES:
        style.legend(ax, lines, names, ", ".join(factor.name for factor in factors))
    marks.keep_curves_legible(ax, pd.concat(drawn))
    _frame_curve(ax, term, column, term.view.label)


def _profile(term: _Term, column: ColumnView) -> style.Panel:
    points = term.view.profile(term.encoder, column)
    values = term.at(points)
    title = term.view.label if len(term.view.label) <= 40 else f"{term.view.label[:38]}…)"
    if len(term.view.columns) > 1:
        title += f" along {column.name}, others typical"
    if not column.continuous:
        return _levels(term, title, marks.level_names(points[[column.name]]), values)

    def draw(ax: Axes) -> None:
        marks.curve(ax, marks.positions(points[column.name]), values)
        _frame_curve(ax, term, column, title)

    return style.Panel(draw)


def _lags(term: _Term, values: pd.DataFrame, ax: Axes) -> None:
    marks.zero_line(ax)
    ax.vlines(values["lag"], values["lower"], values["upper"], color=style.PALETTE[0], alpha=0.5)
    ax.plot(values["lag"], values["effect"], "o", color=style.PALETTE[0], markersize=3)
    ax.set_xlim(0.3, len(values) + 0.7)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    style.label(ax, "lag", f"{term.scale}, per unit", term.view.label)
