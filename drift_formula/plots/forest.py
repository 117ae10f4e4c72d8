"""A forest plot: ratios on a log axis, between their names and their numbers."""

import math
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path
from matplotlib.ticker import LogLocator

from drift_formula.plots import marks, style
from drift_formula.plots.style import GREY, PALETTE, AxesLike, Panel

_ROW_HEIGHT, _AXIS_WIDTH = 0.23, 3.0  # inches
_NOTE_WIDTH = 70  # characters
_GAP = 12.0  # points between columns
# Limits further than this factor beyond every estimate leave the axis, and end in an arrow.
_REACH = 8.0
INDENT = "    "


@dataclass(frozen=True)
class Row:
    """A heading has no ``limits``, and a reference level has limits of 1. A cause has a section."""

    name: str
    limits: tuple[float, ...] = ()
    numbers: str = ""
    pvalue: str = ""
    reference: bool = False
    section: bool = False

    @property
    def drawn(self) -> bool:
        return bool(self.limits) and all(0 < value < math.inf for value in self.limits)


def forest(rows: list[Row], ratio: str, note: str, alpha: float, ax: AxesLike) -> Figure:
    measure = ratio.capitalize()
    heading = measure if len(measure) < 16 else "Ratio"
    columns = {
        f"{heading} ({100 * (1 - alpha):g}% CI)": [row.numbers for row in rows],
        "p": [row.pvalue for row in rows],
    }
    text = sum(_width([name, *cells]) + _GAP for name, cells in columns.items())
    width = _AXIS_WIDTH + (text + _width([_short(row.name) for row in rows]) + _GAP) / 72
    size = width, 0.95 + 0.17 * math.ceil(len(note) / _NOTE_WIDTH) + _ROW_HEIGHT * len(rows)
    return style.draw([Panel(partial(_draw, rows, columns, measure, note))], ax, size)


def _short(name: str) -> str:
    name = name.replace("\n", " ")
    return name if len(name) <= 48 else f"{name[:28]}…{name[-19:]}"


def _width(texts: Sequence[str]) -> float:
    """Of the widest, in points, were it bold."""
    font = FontProperties(size="small", weight="bold")
    return max(text_to_path.get_text_width_height_descent(text, font, False)[0] for text in texts)


def _log_axis(ax: Axes, limits: np.ndarray) -> tuple[float, float]:
    """Lay out an axis for these estimates and limits, and return the ends of what it shows."""
    low = min(1.0, max(limits[:, 1].min(), min(limits[:, 0].min(), 1) / _REACH))
    high = max(1.0, min(limits[:, 2].max(), max(limits[:, 0].max(), 1) * _REACH))
    margin = (high / low) ** 0.05 if high > low else 2.0
    ends = low / margin, high * margin
    ax.set_xscale("log")
    ax.set_xlim(ends)
    marks.plain_ratios(ax.xaxis)
    if 3 < ends[1] / ends[0] < 12:
        # Within about a decade, 1, 2 and 5 alone would leave two ticks.
        ax.xaxis.set_major_locator(LogLocator(subs=(1, 1.5, 2, 3, 5, 7)))
    return low, high


def _draw(
    rows: list[Row], columns: dict[str, list[str]], measure: str, note: str, ax: Axes
) -> None:
    drawn = {place: row for place, row in enumerate(rows) if row.drawn}
    low, high = _log_axis(ax, np.array([(1, 1, 1), *(row.limits for row in drawn.values())]))
    ax.axvline(1, color=GREY, linewidth=0.7, zorder=1)
    for place, row in drawn.items():
        (ratio, lower, upper), colour = row.limits, PALETTE[0]
        ax.hlines(place, max(lower, low), min(upper, high), color=colour, linewidth=1.3)
        fill = "white" if row.reference else colour
        ax.plot(ratio, place, "s", color=colour, markersize=5, markerfacecolor=fill)
        for end, arrow, beyond in (low, "<", lower < low), (high, ">", upper > high):
            if beyond:
                ax.plot(end, place, arrow, color=colour, markersize=5)

    names = [_short(row.name) for row in rows]
    ax.set_yticks(range(len(rows)), map(style.plain, names), ha="left")
    ax.tick_params(axis="y", length=0, pad=_width(names) + _GAP / 2)
    for row, name in zip(rows, ax.get_yticklabels(), strict=True):
        name.set_fontweight("normal" if row.name.startswith(INDENT) else "bold")
        if row.section:
            name.set(fontstyle="italic", color=PALETTE[0])
            ax.axhspan(
                name.get_position()[1] - 0.45, name.get_position()[1] + 0.45, color="0.93", lw=0
            )
    ax.set_ylim(len(rows) - 0.4, -0.6)
    ax.spines["left"].set_visible(False)
    offset = _GAP
    for heading, cells in columns.items():
        for place, text in enumerate([heading, *cells], -1):
            ax.annotate(
                text,
                (1, max(place, -0.6)),
                (offset, 2 * (place < 0)),
                xycoords=("axes fraction", "data"),
                textcoords="offset points",
                va="bottom" if place < 0 else "center_baseline",
                fontsize="small",
                fontweight="bold" if place < 0 else "normal",
                annotation_clip=False,
            )
        offset += _width([heading, *cells]) + _GAP
    ax.set_xlabel(measure, fontsize="small")
    if note:
        under: dict[str, Any] = {
            "xycoords": ax.xaxis.label,
            "textcoords": "offset points",
            "color": GREY,
        }
        text = style.plain(textwrap.fill(note, _NOTE_WIDTH))
        ax.annotate(text, (0.5, 0), (0, -5), ha="center", va="top", fontsize="x-small", **under)
