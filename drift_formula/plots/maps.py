"""Contour maps of the effect of two covariates."""

from functools import partial

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm, Normalize
from matplotlib.ticker import MaxNLocator
from scipy import ndimage

from drift_formula.data import Encoder
from drift_formula.fitted.views import MASK_CELLS, TermView, in_blocks
from drift_formula.plots.marks import Scale, mark_axis, plain_ratios, positions
from drift_formula.plots.style import DIVERGING, SEQUENTIAL, Panel, label, wrapped

_ZOOM = 4  # maps are interpolated to a grid this many times finer, so that their edges are smooth


def maps(
    view: TermView,
    encoder: Encoder,
    values: np.ndarray,
    masks: list[np.ndarray],
    titles: list[str],
    scale: Scale,
) -> list[Panel]:
    """Return a map for each copy of the view's grid in ``values``, on a common colour scale."""
    sheets = values.reshape(-1, MASK_CELLS, MASK_CELLS)
    effects = [_masked(sheet.T, mask) for sheet, mask in zip(sheets, masks, strict=True)]
    limit = max(np.abs(effect).filled(0).max() for effect in effects) or 1.0
    nodes = [c.restore(encoder, c.nodes(len(effects[0]))) for c in view.continuous]
    logarithmic = [column.logarithmic for column in view.continuous]
    return [
        Panel(partial(_draw_map, nodes, logarithmic, effect, limit, title, scale))
        for title, effect in zip(titles, effects, strict=True)
    ]


def _near_data(occupied: np.ndarray) -> np.ndarray:
    """Return which cells of the finer grid are near the data.

    These are the occupied cells, a margin around them, and any gaps that are due to sparseness.
    """
    reach = np.clip(1.6 * len(occupied) / np.sqrt(occupied.sum()), 3, 9)
    pad = int(reach) + 2
    widened = ndimage.distance_transform_edt(~np.pad(occupied, pad)) <= reach
    depth = ndimage.distance_transform_edt(widened)[pad:-pad, pad:-pad]
    return ndimage.zoom(ndimage.gaussian_filter(depth, 0.7), _ZOOM, order=1) > reach / 2


def _draw_map(
    nodes: list[pd.Series],
    logarithmic: list[bool],
    effect: np.ndarray,
    limit: float,
    title: str,
    scale: Scale,
    ax: Axes,
) -> None:
    """Draw a masked effect, whose axes follow ``nodes``, with colours from -limit to limit."""
    names = [str(values.name).lower() for values in nodes]
    if names[0].startswith("lat") and names[1].startswith(("lon", "lng")):
        nodes, logarithmic, names, effect = nodes[::-1], logarithmic[::-1], names[::-1], effect.T
    x, y = map(positions, nodes)
    colours = (LogNorm if scale.ratio else Normalize)(*scale.shown(np.array([-limit, limit])))
    colours, palette = (
        (Normalize(0, limit), SEQUENTIAL) if scale.probability else (colours, DIVERGING)
    )
    mesh = ax.pcolormesh(x, y, scale.shown(effect.T), cmap=palette, norm=colours, rasterized=True)
    levels = MaxNLocator(8 + 8 * scale.probability, symmetric=True).tick_values(-limit, limit)
    if ((effect.min() < levels) & (levels < effect.max())).any():
        ax.contour(x, y, effect.T, levels, colors="0.2", linewidths=0.35)
    # White means an effect of zero, so the area without data needs another colour.
    ax.set_facecolor("0.88")
    if names[0].startswith(("lon", "lng")) and names[1].startswith("lat") and abs(y).max() <= 90:
        ax.set_aspect(1 / np.cos(np.radians(y.mean())))
    sides = zip("xy", nodes, logarithmic, strict=True)
    across, up = (mark_axis(ax, *side) for side in sides)
    label(ax, across, up, title)
    bar = ax.figure.colorbar(mesh, cax=ax.inset_axes((1.03, 0, 0.04, 1)))
    bar.set_label(wrapped(scale.name, 36))
    if scale.ratio:
        plain_ratios(bar.ax.yaxis)
    bar.ax.tick_params(labelsize="small")
    bar.outline.set_visible(False)


def _masked(effect: np.ndarray, occupied: np.ndarray) -> np.ma.MaskedArray:
    """Return the effect on the finer grid, masked where it is far from the data."""
    fine = ndimage.zoom(effect, _ZOOM, order=1)
    return np.ma.masked_array(fine, ~_near_data(in_blocks(occupied)) | np.isnan(fine))
