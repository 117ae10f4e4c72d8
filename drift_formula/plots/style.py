"""The colours, panel layout, labels and legends that all plots share.

They are set on each artist, and never in matplotlib's settings.
"""

import math
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import matplotlib.pyplot as plt
import numpy as np
from matplotlib import colormaps
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure

# Okabe and Ito's colours, which readers with any common colour blindness can tell apart.
PALETTE = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
LINES = ("-", "--", "-.", ":")
MARKERS = "os^Dv"
GREY = "#666666"
BAND = "0.87"
SEQUENTIAL = "viridis"
DIVERGING = "RdBu_r"
PANEL = (4.2, 3.2)  # the width and height of a panel, in inches
# The share of a panel's height that is kept for a rug.
RUG = 0.06
_LEGEND_ROWS = 17  # as many entries as fit in the height of a panel

AxesLike = Axes | Sequence[Axes] | np.ndarray | None


@dataclass(frozen=True)
class Panel:
    """One panel of a figure.

    Attributes
    ----------
    draw : callable
        Draws the panel on the axes that it is given.
    height : int
        The number of rows that it takes in the figure.
    optional : bool
        Whether it may be left out if the caller's axes are too few for all the panels.
    """

    draw: Callable[[Axes], None]
    height: int = 1
    optional: bool = False


def of_cause(prefix: str, panel: Panel, word: str = "Cause ") -> Panel:
    """Return the panel with the cause before its title, if there is a cause's prefix."""

    def draw(ax: Axes) -> None:
        panel.draw(ax)
        title = ax.get_title().replace("\n", " ").replace(r"\$", "$")
        ax.set_title(wrapped(f"{word}{prefix} {title}"), fontsize="medium")

    return replace(panel, draw=draw) if prefix else panel


def _close_if_inline(figure: Figure, **options: object) -> dict[str, object]:
    if "inline" in plt.get_backend():
        plt.close(figure)
    return {}


def _shown_once(figure: Figure) -> Figure:
    """Return the figure, changed so that a notebook shows it only once.

    The inline backend shows every open figure when a cell ends, and the cell's value as well. So
    the figure leaves pyplot's list when it is shown as a value. It can still be changed and saved.
    """
    vars(figure)["_repr_mimebundle_"] = partial(_close_if_inline, figure)
    return figure


def plain(text: object) -> str:
    """Return text that matplotlib draws literally, even with ``$`` or a leading underscore."""
    escaped = str(text).replace("$", r"\$")
    return "\N{ZERO WIDTH SPACE}" + escaped if escaped.startswith("_") else escaped


def wrapped(text: object, width: int = 44) -> str:
    """Return literal text, wrapped to at most three lines."""
    lines = textwrap.wrap(str(text), width, max_lines=3, placeholder="…", break_on_hyphens=False)
    return plain("\n".join(lines))


def colours(count: int, ordered: bool = False) -> list[str]:
    """Return colours from the palette, or from dark to light for ordered or many series."""
    if count <= len(PALETTE) and not ordered:
        return list(PALETTE[:count])
    return [to_hex(colour) for colour in colormaps[SEQUENTIAL](np.linspace(0, 0.85, count))]


def axes_count(ax: AxesLike) -> float:
    """Return the number of axes that the caller gave, or infinity if the plot makes its own."""
    return math.inf if ax is None else np.asarray(ax, dtype=object).size


def _axes(
    heights: Sequence[int], ax: AxesLike, size: tuple[float, float]
) -> tuple[Figure, list[Axes]]:
    """Return the figure and the caller's axes, or new axes for panels of these heights."""
    if ax is not None:
        axes = list(np.ravel(np.asarray(ax, dtype=object)))
        if len(axes) < len(heights):
            raise ValueError(
                f"This plot has {len(heights)} panels, but ax= holds {len(axes)}. "
                "Pass that many axes, or choose fewer panels."
            )
        return axes[0].figure.figure, axes
    places = _places(heights)
    rows, columns = max(span.stop for span, _ in places), 1 + max(column for _, column in places)
    figure = plt.figure(figsize=(size[0] * columns, size[1] * rows), layout="constrained")
    grid = figure.add_gridspec(rows, columns, hspace=0.07, wspace=0.04)
    return figure, [figure.add_subplot(grid[place]) for place in places]


def _places(heights: Sequence[int]) -> list[tuple[slice, int]]:
    """Return each panel's rows and column. Tall panels go on the right, and others fill in."""
    cells, tallest = sum(heights), max(heights)
    columns = 2 if cells == 4 else 3 if cells <= 12 else 4
    filled, places = [0] * min(columns, math.ceil(cells / tallest)), {}
    for panel in sorted(range(len(heights)), key=lambda panel: heights[panel] == 1):
        shortest = [column for column, rows in enumerate(filled) if rows == min(filled)]
        column = shortest[0 if heights[panel] == min(heights) else -1]
        places[panel] = slice(filled[column], filled[column] + heights[panel]), column
        filled[column] += heights[panel]
    return [places[panel] for panel in range(len(heights))]


def draw(panels: Sequence[Panel], ax: AxesLike, size: tuple[float, float] = PANEL) -> Figure:
    """Draw the panels on the caller's axes, or on new ones of this size, and return the figure."""
    if axes_count(ax) < len(panels):
        panels = [panel for panel in panels if not panel.optional] or panels
    figure, axes = _axes([panel.height for panel in panels], ax, size)
    try:
        for panel, one in zip(panels, axes, strict=False):
            one.spines[["top", "right"]].set_visible(False)
            one.tick_params(labelsize="small")
            panel.draw(one)
    except BaseException:
        # A notebook would show the empty figure under the error.
        if ax is None:
            plt.close(figure)
        raise
    return _shown_once(figure)


def label(ax: Axes, x: object = "", y: object = "", title: object = "") -> None:
    """Set the axis labels and the title."""
    ax.set_xlabel(wrapped(x))
    ax.set_ylabel(wrapped(y, 36))
    ax.set_title(wrapped(title), fontsize="medium")


def legend(
    ax: Axes,
    handles: Sequence[Artist],
    names: Sequence[object],
    title: str = "",
    beside: bool = False,
) -> None:
    """Add a legend, inside the panel if it is short and beside it otherwise."""
    if list(names) == [""] or len(names) > 2 * _LEGEND_ROWS:
        return
    beside = beside or len(names) > 7
    ax.legend(
        handles,
        [wrapped(name, 40) for name in names],
        title=wrapped(title, 30) or None,
        fontsize="x-small" if len(names) > 7 else "small",
        title_fontsize="small",
        frameon=False,
        loc="center left" if beside else "best",
        bbox_to_anchor=(1, 0.5) if beside else (0, RUG, 1, 1 - RUG),
        ncols=math.ceil(len(names) / _LEGEND_ROWS),
    )
