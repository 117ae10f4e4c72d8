"""The look that all plots share. It is set on each artist, never in matplotlib's settings."""

import math
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass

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
GREY = "#666666"
SEQUENTIAL = "viridis"
DIVERGING = "RdBu_r"
PANEL = (4.2, 3.2)

AxesLike = Axes | Sequence[Axes] | np.ndarray | None


@dataclass(frozen=True)
class Panel:
    """How to draw one panel, and how many rows of the figure it takes."""

    draw: Callable[[Axes], None]
    height: int = 1


class _Figure(Figure):
    """A figure that a notebook shows once.

    The inline backend shows every open figure when a cell ends, and the cell's value as well. So
    the figure leaves pyplot's list when it is shown as a value. It can still be changed and saved.
    """

    def _repr_mimebundle_(self, **options: object) -> dict[str, object]:
        if "inline" in plt.get_backend():
            plt.close(self)
        return {}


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
    return [to_hex(colour) for colour in colormaps[SEQUENTIAL](np.linspace(0, 0.9, count))]


def new_figure(width: float, height: float) -> Figure:
    """An empty figure, in inches, that ``plt.show()`` knows of."""
    return plt.figure(figsize=(width, height), layout="constrained", FigureClass=_Figure)


def panels(
    count: int,
    ax: AxesLike = None,
    size: tuple[float, float] = PANEL,
    heights: Sequence[int] | None = None,
) -> tuple[Figure, list[Axes]]:
    """The caller's axes, or new ones. A panel may be several rows high."""
    if ax is not None:
        axes = list(np.ravel(np.asarray(ax, dtype=object)))
        if len(axes) < count:
            raise ValueError(
                f"This plot has {count} panels, but ax= holds {len(axes)}. "
                "Pass that many axes, or choose fewer panels."
            )
        return axes[0].figure.figure, [_tidy(one) for one in axes[:count]]
    heights = heights or [1] * count
    cells = sum(heights)
    columns = min(count, 2 if cells == 4 else 3 if cells <= 12 else 4)
    filled, places = [0] * columns, []
    for height in heights:
        # Short panels stack beside a tall one, rather than leaving a hole under each.
        fits = [c for c in range(columns) if filled[c] + height <= max(heights)]
        column = fits[0] if fits and cells <= 3 * max(heights) else filled.index(min(filled))
        places.append((slice(filled[column], filled[column] + height), column))
        filled[column] += height
    columns = sum(map(bool, filled))
    figure = new_figure(size[0] * columns, size[1] * max(filled))
    grid = figure.add_gridspec(max(filled), columns)
    return figure, [_tidy(figure.add_subplot(grid[place])) for place in places]


def draw(parts: Sequence[Panel], ax: AxesLike, size: tuple[float, float] = PANEL) -> Figure:
    """Draw each panel on its axes."""
    figure, axes = panels(len(parts), ax, size, [part.height for part in parts])
    try:
        for part, one in zip(parts, axes, strict=True):
            part.draw(one)
    except BaseException:
        # A notebook would show the empty figure under the error.
        if ax is None:
            plt.close(figure)
        raise
    return figure


def _tidy(ax: Axes) -> Axes:
    ax.spines[["top", "right"]].set_visible(False)
    ax.tick_params(labelsize="small")
    return ax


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
    beside = beside or len(names) > 7
    ax.legend(
        handles,
        [wrapped(name, 40) for name in names],
        title=wrapped(title, 30) or None,
        fontsize="x-small" if len(names) > 7 else "small",
        title_fontsize="small",
        frameon=False,
        loc="center left" if beside else "best",
        bbox_to_anchor=(1, 0.5) if beside else None,
        ncols=math.ceil(len(names) / 17),
    )
