"""The look that all plots share. It is set on each artist, never in matplotlib's settings."""

import math
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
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
PANEL = (4.2, 3.2)
# The share of a panel's height that is kept for a rug.
RUG = 0.06
_LEGEND_ROWS = 17

AxesLike = Axes | Sequence[Axes] | np.ndarray | None


@dataclass(frozen=True)
class Panel:
    """How to draw one panel, and how many rows of the figure it takes."""

    draw: Callable[[Axes], None]
    height: int = 1


def of_cause(prefix: str, panel: Panel) -> Panel:
    """The panel, with a cause's prefix before its title if there is one."""

    def draw(ax: Axes) -> None:
        panel.draw(ax)
        title = ax.get_title().replace("\n", " ").replace(r"\$", "$")
        ax.set_title(wrapped(f"Cause {prefix} {title}"), fontsize="medium")

    return Panel(draw, panel.height) if prefix else panel


def _close_if_inline(figure: Figure, **options: object) -> dict[str, object]:
    if "inline" in plt.get_backend():
        plt.close(figure)
    return {}


def _shown_once(figure: Figure) -> Figure:
    """The figure, which a notebook will now show once.

    The inline backend shows every open figure when a cell ends, and the cell's value as well. So
    the figure leaves pyplot's list when it is shown as a value. It can still be changed and saved.
    """
    vars(figure)["_repr_mimebundle_"] = partial(_close_if_inline, figure)
    return figure


def plain(text: object) -> str:
    """Text that matplotlib draws as it is: no mathematics, and no legend entry hidden."""
    escaped = str(text).replace("$", r"\$")
    return "\N{ZERO WIDTH SPACE}" + escaped if escaped.startswith("_") else escaped


def wrapped(text: object, width: int = 44) -> str:
    """Plain text on at most three lines."""
    lines = textwrap.wrap(str(text), width, max_lines=3, placeholder="…", break_on_hyphens=False)
    return plain("\n".join(lines))


def colours(count: int, ordered: bool = False) -> list[str]:
    """The palette while it lasts, and for ordered or many series a ramp from dark to light."""
    if count <= len(PALETTE) and not ordered:
        return list(PALETTE[:count])
    return [to_hex(colour) for colour in colormaps[SEQUENTIAL](np.linspace(0, 0.85, count))]


def _axes(
    heights: Sequence[int], ax: AxesLike, size: tuple[float, float]
) -> tuple[Figure, list[Axes]]:
    """The caller's axes, or new ones. A panel may be several rows high."""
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
    """Each panel's rows and column. Tall panels go to the right, and the others flow around."""
    cells, tallest = sum(heights), max(heights)
    columns = 2 if cells == 4 else 3 if cells <= 12 else 4
    filled, places = [0] * min(columns, math.ceil(cells / tallest)), {}
    for panel in sorted(range(len(heights)), key=lambda panel: heights[panel] == 1):
        shortest = [column for column, rows in enumerate(filled) if rows == min(filled)]
        column = shortest[0 if heights[panel] == min(heights) else -1]
        places[panel] = slice(filled[column], filled[column] + heights[panel]), column
        filled[column] += heights[panel]
    return [places[panel] for panel in range(len(heights))]


def draw(parts: Sequence[Panel], ax: AxesLike, size: tuple[float, float] = PANEL) -> Figure:
    """Draw each panel on its axes."""
    figure, axes = _axes([part.height for part in parts], ax, size)
    try:
        for part, one in zip(parts, axes, strict=False):
            one.spines[["top", "right"]].set_visible(False)
            one.tick_params(labelsize="small")
            part.draw(one)
    except BaseException:
        # A notebook would show the empty figure under the error.
        if ax is None:
            plt.close(figure)
        raise
    return _shown_once(figure)


def label(ax: Axes, x: object = "", y: object = "", title: object = "") -> None:
    """Name the axes and the panel."""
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
    """A legend inside the panel while it is short, and beside it otherwise."""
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
