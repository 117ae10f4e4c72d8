"""Drawing a comparison: effects overlaid, scores by fold, and residuals against each other."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from drift_formula.compare.overlay import Overlay, TermOverlay
from drift_formula.inference.views import MASK_CELLS
from drift_formula.plots import style

MOST_LEVELS = 45
LEVELS_A_ROW = 18
MARKERS = "osD^v"
SCORES_SHOWN = ("log_score", "ibs", "rps", "crps")

Looks = dict[str, dict[str, Any]]
Panel = tuple[Callable[[Axes], None], int]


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
    panels += [(partial(_scores, folds[name], looks), 1) for name in shown]
    if residuals is not None:
        panels += [(partial(_residuals, residuals, model, looks), 1) for model in models[1:]]
    figure, axes = style.panels(len(panels), ax, heights=[height for _, height in panels])
    for (draw, _), one in zip(panels, axes, strict=True):
        draw(one)
    return figure


def _term_panels(term: TermOverlay, overlay: Overlay, looks: Looks) -> list[Panel]:
    continuous, columns = len(term.view.continuous), len(term.view.columns)
    if term.view.kind == "lags" or continuous == 1:
        return [(partial(_curves, term, overlay, looks), 1)]
    if continuous == columns == 2:
        return [(partial(_surface, term, overlay, model), 1) for model in term.effects]
    if not continuous and len(term.grid) <= MOST_LEVELS:
        return [(partial(_levels, term, overlay, looks), 1 + (len(term.grid) > LEVELS_A_ROW))]
    return [(partial(_against, term, overlay, model, looks), 1) for model in list(term.effects)[1:]]


def _name(model: str, overlay: Overlay) -> str:
    rescaled = model == "drift" and overlay.factor != 1
    return f"{model} \N{MULTIPLICATION SIGN} {overlay.factor:.3g}" if rescaled else model


def _without(look: dict[str, Any], feature: str) -> dict[str, Any]:
    return look | {feature: ""}


def _legend(ax: Axes, term: TermOverlay, overlay: Overlay, looks: Looks, without: str) -> None:
    handles = [
        Line2D([], [], markersize=4, **_without(looks[model], without)) for model in term.effects
    ]
    style.legend(ax, handles, [_name(model, overlay) for model in term.effects])


def _along(column: pd.Series) -> np.ndarray:
    return (column.dt.total_seconds() / 86_400 if column.dtype.kind == "m" else column).to_numpy()


def _level_names(levels: pd.DataFrame) -> np.ndarray:
    return np.array([", ".join(map(str, row)) for row in levels.to_numpy(dtype=object)])


def _curves(term: TermOverlay, overlay: Overlay, looks: Looks, ax: Axes) -> None:
    """A curve per model, and per level of any factor in the term, which is named at its end."""
    x, levels = _along(term.grid.iloc[:, 0]), _level_names(term.grid.iloc[:, 1:])
    distinct = pd.unique(levels)
    for level in distinct:
        rows = levels == level
        for model, (effect, half) in term.effects.items():
            ax.plot(x[rows], effect[rows], label=model, **_without(looks[model], "marker"))
            if len(distinct) <= 3:
                band = (effect - half)[rows], (effect + half)[rows]
                ax.fill_between(x[rows], *band, color=looks[model]["color"], alpha=0.15, lw=0)
        if level and len(distinct) <= 12:
            end = x[rows][-1], term.effects["drift"][0][rows][-1]
            ax.annotate(style.wrapped(level, 20), end, ha="right", va="bottom", fontsize="x-small")
    if term.grid.dtypes.iloc[0].kind == "M":
        ax.tick_params(axis="x", labelrotation=30)
    style.label(ax, term.grid.columns[0], overlay.scale, term.view.label)
    _legend(ax, term, overlay, looks, without="marker")


def _surface(term: TermOverlay, overlay: Overlay, model: str, ax: Axes) -> None:
    """Blank where no training row lies in or beside a cell. All models share the colours."""
    from scipy.ndimage import binary_dilation

    shape = MASK_CELLS, MASK_CELLS
    near = binary_dilation(np.asarray(term.view.mask).T, np.ones((3, 3)))
    maps = {
        name: np.ma.masked_where(~near, effect.reshape(shape))
        for name, (effect, _) in term.effects.items()
    }
    # A few cells at the edge of the data should not wash out all the others.
    limit = np.nanquantile(np.abs(np.concatenate([m.compressed() for m in maps.values()])), 0.99)
    x, z = (_along(term.grid[name]).reshape(shape) for name in term.grid)
    mesh = ax.pcolormesh(x, z, maps[model], cmap=style.DIVERGING, vmin=-limit, vmax=limit)
    ax.figure.colorbar(mesh, ax=ax, label=overlay.scale, extend="both")
    style.label(
        ax,
        term.grid.columns[0],
        term.grid.columns[1],
        f"{term.view.label}: {_name(model, overlay)}",
    )


def _levels(term: TermOverlay, overlay: Overlay, looks: Looks, ax: Axes) -> None:
    places = np.arange(len(term.grid))
    for i, (model, (effect, half)) in enumerate(term.effects.items()):
        dodge = 0.28 * (i - (len(term.effects) - 1) / 2)
        look = _without(looks[model], "linestyle")
        ax.errorbar(effect, places + dodge, xerr=half, markersize=3, lw=0.9, label=model, **look)
    ax.axvline(0, color=style.GREY, lw=0.6)
    ax.set_yticks(places, [style.wrapped(name, 28) for name in _level_names(term.grid)])
    ax.set_ylim(len(places) - 0.5, -0.5)
    style.label(ax, overlay.scale, title=term.view.label)
    _legend(ax, term, overlay, looks, without="linestyle")


def _diagonal_scatter(ax: Axes, x: Any, y: Any, colour: str) -> None:
    ax.scatter(x, y, s=6, color=colour, alpha=0.4, lw=0, rasterized=True)
    ax.axline((0, 0), slope=1, color=style.GREY, lw=0.8)


def _against(term: TermOverlay, overlay: Overlay, model: str, looks: Looks, ax: Axes) -> None:
    """For a term with too many levels or variables to lay out."""
    _diagonal_scatter(ax, term.effects[model][0], term.effects["drift"][0], looks[model]["color"])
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
    better = "higher" if scores.name == "log_score" else "lower"
    title = "Held-out score" + " by fold" * (len(table) > 1)
    style.label(ax, y=f"{scores.name} ({better} is better)", title=title)


def _residuals(residuals: pd.DataFrame, model: str, looks: Looks, ax: Axes) -> None:
    _diagonal_scatter(ax, residuals[model], residuals.iloc[:, 0], looks[model]["color"])
    style.label(ax, model, residuals.columns[0], "Held-out martingale residuals")
