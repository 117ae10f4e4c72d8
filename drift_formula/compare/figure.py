"""Drawing a comparison: effects overlaid, scores by fold, and residuals against each other."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from drift_formula.compare.overlay import Overlay, TermOverlay
from drift_formula.inference.views import CURVE_POINTS, within_rows
from drift_formula.plots import maps, marks, style
from drift_formula.plots.style import Panel

MOST_CURVE_PANELS = 8
MARKERS = "osD^v"
SCORES_SHOWN = ("log_score", "ibs", "rps", "crps")

Looks = dict[str, dict[str, Any]]


def draw_comparison(
    overlay: Overlay, folds: pd.DataFrame, residuals: pd.DataFrame | None, ax: style.AxesLike
) -> Figure:
    models = list(folds.index.unique("model"))
    looks = {
        model: {
            "color": style.PALETTE[i],
            "linestyle": style.LINES[i % len(style.LINES)],
            "marker": MARKERS[i],
        }
        for i, model in enumerate(models)
    }
    panels = [panel for term in overlay.terms for panel in _term_panels(term, overlay, looks)]
    shown = [name for name in SCORES_SHOWN if name in folds][:2]
    panels += [Panel(partial(_scores, folds[name], looks)) for name in shown]
    if residuals is not None:
        panels += [Panel(partial(_residuals, residuals, model, looks)) for model in models[1:]]
    return style.draw(panels, ax)


def _term_panels(term: TermOverlay, overlay: Overlay, looks: Looks) -> list[Panel]:
    view, continuous = term.view, len(term.view.continuous)
    if view.stepwise:
        return [Panel(partial(_curves, term, overlay, looks, term.grid.index, view.label))]
    if continuous == 1 and len(masks := view.masks()) <= MOST_CURVE_PANELS:
        panels = []
        for level, name in enumerate(marks.level_names(term.grid.iloc[::CURVE_POINTS, 1:])):
            rows = level * CURVE_POINTS + np.flatnonzero(within_rows(masks[level]))
            title = f"{view.label}: {name}" if name else view.label
            panels.append(Panel(partial(_curves, term, overlay, looks, rows, title)))
        return panels
    if continuous == len(view.columns) == 2:
        values = np.concatenate([effect["effect"] for effect in term.effects.values()])
        titles = [f"{view.label}: {_name(model, overlay)}" for model in term.effects]
        masks = view.masks() * len(titles)
        return maps.maps(view, overlay.encoder, values, masks, titles, overlay.scale)
    if not continuous and len(term.grid) <= marks.MOST_NAMES:
        return [Panel(partial(_levels, term, overlay, looks), marks.rows_for(len(term.grid)))]
    return [Panel(partial(_against, term, overlay, m, looks)) for m in list(term.effects)[1:]]


def _name(model: str, overlay: Overlay) -> str:
    return f"{model}, converted" if model == "drift" and overlay.converted else model


def _without(look: dict[str, Any], feature: str) -> dict[str, Any]:
    return look | {feature: ""}


def _legend(ax: Axes, term: TermOverlay, overlay: Overlay, looks: Looks, without: str) -> None:
    handles = [
        Line2D([], [], markersize=4, **_without(looks[model], without)) for model in term.effects
    ]
    style.legend(ax, handles, [_name(model, overlay) for model in term.effects])


def _curves(
    term: TermOverlay, overlay: Overlay, looks: Looks, rows: Any, title: str, ax: Axes
) -> None:
    x = term.grid.iloc[rows, 0]
    marks.zero_line(ax)
    for model, values in term.effects.items():
        colour, dashes = looks[model]["color"], looks[model]["linestyle"]
        marks.curve(ax, marks.positions(x), values.iloc[rows], colour, dashes).set_label(model)
    marks.keep_curves_legible(ax, pd.concat(values.iloc[rows] for values in term.effects.values()))
    log = not term.view.stepwise and term.view.columns[0].logarithmic
    style.label(ax, marks.mark_axis(ax, "x", x, log), overlay.scale, title)
    if term.view.stepwise:
        ax.locator_params(axis="x", integer=True)
    _legend(ax, term, overlay, looks, without="marker")


def _levels(term: TermOverlay, overlay: Overlay, looks: Looks, ax: Axes) -> None:
    for i, (model, values) in enumerate(term.effects.items()):
        places = np.arange(len(term.grid)) + 0.26 * (i - (len(term.effects) - 1) / 2)
        ax.hlines(places, values["lower"], values["upper"], color=looks[model]["color"], lw=1)
        look = _without(looks[model], "linestyle")
        ax.plot(values["effect"], places, markersize=3.5, label=model, **look)
    ax.axvline(0, color=style.GREY, lw=0.6, zorder=1)
    marks.name_rows(ax, marks.level_names(term.grid))
    style.label(ax, overlay.scale, title=term.view.label)
    _legend(ax, term, overlay, looks, without="linestyle")


def _diagonal_scatter(ax: Axes, x: Any, y: Any, colour: str) -> None:
    ax.scatter(x, y, s=6, color=colour, alpha=0.4, lw=0, rasterized=True)
    ax.axline((0, 0), slope=1, color=style.GREY, lw=0.8)


def _against(term: TermOverlay, overlay: Overlay, model: str, looks: Looks, ax: Axes) -> None:
    """For a term with too many levels or variables to lay out."""
    theirs, own = (term.effects[name]["effect"] for name in (model, "drift"))
    _diagonal_scatter(ax, theirs, own, looks[model]["color"])
    style.label(ax, model, _name("drift", overlay), f"{term.view.label}: {overlay.scale}")


def _scores(scores: pd.Series, looks: Looks, ax: Axes) -> None:
    """A line joins the scores of one fold, so that the paired differences can be seen."""
    table = scores.unstack("model")[list(looks)].dropna(axis=1, how="all")
    places = np.arange(table.shape[1])
    ax.plot(places, table.T.to_numpy(), color=style.GREY, lw=0.6, alpha=0.5)
    for place, model in enumerate(table.columns):
        ax.plot(np.full(len(table), place), table[model], **_without(looks[model], "linestyle"))
    ax.set_xticks(places, table.columns)
    ax.set_xlim(-0.5, len(places) - 0.5)
    ax.ticklabel_format(axis="y", useOffset=False)
    better = "higher" if scores.name == "log_score" else "lower"
    title = "Held-out score" + " by fold" * (len(table) > 1)
    style.label(ax, y=f"{scores.name} ({better} is better)", title=title)


def _residuals(residuals: pd.DataFrame, model: str, looks: Looks, ax: Axes) -> None:
    _diagonal_scatter(ax, residuals[model], residuals.iloc[:, 0], looks[model]["color"])
    style.label(ax, model, residuals.columns[0], "Held-out martingale residuals")
