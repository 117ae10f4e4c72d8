"""Curves, rugs and intervals: the marks that several plots are made of."""

import math
import textwrap
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from drift_formula.plots import style
from drift_formula.plots.style import GREY, PALETTE, RUG, Panel

# Beyond this many levels the names cannot be read, and the levels are ranked instead.
MOST_NAMES = 60
MOST_BANDS = 5
_NAMES_PER_ROW = 18

# Three columns: estimates, their lower limits and their upper limits.
Band = np.ndarray


def positions(values: pd.Series | pd.Index) -> np.ndarray:
    """Values that matplotlib can place: dates on their own clock, and durations in days."""
    index = pd.Index(values)
    if isinstance(index, pd.PeriodIndex):
        index = index.to_timestamp()
    if isinstance(index, pd.DatetimeIndex):
        return index.tz_localize(None).to_numpy()
    if isinstance(index, pd.TimedeltaIndex):
        return (index / pd.Timedelta(days=1)).to_numpy()
    return index.to_numpy(dtype=float)


def mark_axis(ax: Axes, which: str, values: pd.Series | pd.Index, log: bool = False) -> str:
    """Give the x or y axis ticks that suit the values, and return its label."""
    axis, name = getattr(ax, f"{which}axis"), "" if values.name is None else str(values.name)
    if positions(values[:1]).dtype.kind == "M":
        locator = AutoDateLocator(minticks=3, maxticks=7)
        axis.set_major_locator(locator)
        axis.set_major_formatter(ConciseDateFormatter(locator))
    elif log:
        getattr(ax, f"set_{which}scale")("log")
    elif which == "x":
        axis.set_major_locator(MaxNLocator(7, steps=[1, 2, 2.5, 5, 10]))
    return f"{name} (days)" if values.dtype.kind == "m" else name


def value_name(value: object) -> str:
    """A covariate's value, short enough for a legend."""
    if pd.isna(value) is True:  # type: ignore[call-overload]
        return "missing"
    if isinstance(value, pd.Timestamp):
        return f"{value:%Y-%m-%d %H:%M}".removesuffix(" 00:00")
    if isinstance(value, pd.Timedelta):
        return f"{value / pd.Timedelta(days=1):.4g} days"
    if isinstance(value, float | np.floating):
        return f"{value:.0f}" if 1e3 <= abs(float(value)) < 1e15 else f"{value:.4g}"
    return str(value)


def level_names(levels: pd.DataFrame) -> list[str]:
    """A name for each row's combination of levels."""
    columns = [[value_name(value) for value in column] for _, column in levels.items()]
    return [", ".join(row) for row in zip(*columns, strict=True)] or [""]


def zero_line(ax: Axes) -> None:
    ax.axhline(0, color=GREY, linewidth=0.6, zorder=1)


@dataclass(frozen=True)
class Scale:
    """What effects are measured in. A ``ratio`` is their exponential, on a logarithmic axis."""

    name: str
    ratio: bool = False

    def shown(self, effects: np.ndarray) -> np.ndarray:
        return np.exp(effects.clip(-30, 30)) if self.ratio else effects

    def mark(self, ax: Axes, which: str) -> None:
        """Make that axis one of effects, with a line where there is none."""
        line = ax.axhline if which == "y" else ax.axvline
        line(float(self.ratio), color=GREY, linewidth=0.6, zorder=1)
        if self.ratio:
            getattr(ax, f"set_{which}scale")("log")
            plain_ratios(getattr(ax, f"{which}axis"))


class _RatioTicks(LogLocator):
    """Round numbers over a narrow range, and 1, 2 and 5 or the powers of ten over wider ones."""

    def tick_values(self, vmin: float, vmax: float) -> Any:
        if 4 * vmin < vmax < 20 * vmin:
            return LogLocator(10, (1, 1.5, 2, 3, 5, 7)).tick_values(vmin, vmax)
        if vmax < 10 * vmin:
            ticks = np.asarray(MaxNLocator(6, steps=[1, 2, 5, 10]).tick_values(vmin, vmax))
            return ticks[ticks > 0]
        return LogLocator(10, (1, 2, 5) if vmax < 500 * vmin else (1,), numticks=8).tick_values(
            vmin, vmax
        )


def plain_ratios(axis: Axis) -> None:
    axis.set_major_locator(_RatioTicks())
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axis.set_minor_locator(NullLocator())


def band(estimate: np.ndarray, margin: np.ndarray) -> np.ndarray:
    return np.column_stack([estimate, estimate - margin, estimate + margin])


def curves(
    ax: Axes,
    x: np.ndarray,
    bands: Collection[Band],
    ordered: bool = False,
    shaded: Collection[int] | None = None,
) -> list[Line2D]:
    """A line for each band. ``shaded`` says which show their limits: by default all, if few."""
    if shaded is None:
        shaded = range(len(bands) if len(bands) <= MOST_BANDS else 0)
    looks = zip(
        style.colours(len(bands), ordered), cycle(style.LINES[:1] if ordered else style.LINES)
    )
    lines = []
    for rank, (band, (colour, dashes)) in enumerate(zip(bands, looks, strict=True)):
        estimate, lower, upper = band.T
        if rank in shaded:
            ax.fill_between(x, lower, upper, color=colour, alpha=0.18, linewidth=0)
        lines += ax.plot(x, estimate, color=colour, linestyle=dashes, linewidth=1.6)
    return lines


def _side_by_side(bands: Collection[Band], ordered: bool) -> Iterable[tuple]:
    """Each band's three columns, with a shift, a colour and a marker of its own."""
    count = len(bands)
    shifts = (np.arange(count) - (count - 1) / 2) * min(0.2, 0.7 / count)
    return zip(
        map(np.transpose, bands),
        shifts,
        style.colours(count, ordered),
        cycle(style.MARKERS[:1] if ordered else style.MARKERS),
    )


def dots(ax: Axes, x: np.ndarray, bands: Collection[Band], ordered: bool = False) -> list[Line2D]:
    """Estimates on upright intervals, side by side at each whole number x."""
    lines, size = [], 4.5 if len(x) < 25 else 2.5
    for (estimate, lower, upper), shift, colour, marker in _side_by_side(bands, ordered):
        ax.vlines(x + shift, lower, upper, color=colour, linewidth=1.2)
        lines += ax.plot(x + shift, estimate, marker, color=colour, markersize=size)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return lines


def cloud(ax: Axes, x: np.ndarray, y: np.ndarray) -> None:
    """Grey dots, fainter the more there are, which curves are drawn over."""
    opacity = float(np.clip(12 / np.sqrt(max(len(x), 1)), 0.2, 0.7))
    ax.plot(x, y, "o", color="0.45", markersize=3.5, mew=0, alpha=opacity, rasterized=True)


def keep_curves_legible(ax: Axes, bands: np.ndarray) -> None:
    """Let a band that flares where there are few rows leave the panel, not flatten the curves."""
    forward, back = _evenly(ax)
    estimate, lower, upper = forward(bands[~np.isnan(bands).any(axis=-1)]).T
    if len(estimate):
        reach = 1.5 * max(np.ptp(estimate), np.median(upper - lower))
        low, high = forward(ax.get_ylim())
        if reach > 0:
            ax.set_ylim(back([max(low, estimate.min() - reach), min(high, estimate.max() + reach)]))


def _evenly(ax: Axes) -> tuple[Any, Any]:
    """To and from the scale on which the y axis is even."""
    return (np.log, np.exp) if ax.get_yscale() == "log" else (np.asarray, np.asarray)


def rug(ax: Axes, x: np.ndarray, shares: np.ndarray) -> None:
    """A tick under the curve for each bin that held rows, taller where it held more."""
    held = shares > 0
    heights = RUG * (0.2 + 0.8 * shares[held] / shares.max())
    forward, back = _evenly(ax)
    low, high = forward(ax.get_ylim())
    ax.vlines(x[held], 0, heights, transform=ax.get_xaxis_transform(), color=GREY, linewidth=0.8)
    ax.set_ylim(back([low - RUG * (high - low), high]))


def with_missing(curve: Panel, band: Band, ax: Axes) -> None:
    """A curve's panel, and right of it the one interval of the rows that lack its variable."""
    curve.draw(ax)
    forward, back = _evenly(ax)
    low, high = forward(ax.get_ylim())
    ends, room = forward(band[np.isfinite(band)]), 0.05 * (high - low)
    ax.set_ylim(back([min([low, *(ends - room)]), max([high, *(ends + room)])]))
    side = ax.inset_axes((1.02, 0, 0.1, 1), sharey=ax)
    dots(side, np.zeros(1), [band])
    side.axhline(float(ax.get_yscale() == "log"), color=GREY, linewidth=0.6, zorder=1)
    side.set_xticks([])
    side.set_title("missing", fontsize="small", pad=2)
    side.tick_params(which="both", length=0, labelleft=False)
    side.spines[["top", "right", "left"]].set_visible(False)


def name_rows(ax: Axes, names: Sequence[str]) -> None:
    """Write names down the y axis, the first at the top."""
    lines = 2 if len(names) <= 8 else 1
    short = [name if len(name) <= 36 * lines else f"{name[:22]}…{name[-13:]}" for name in names]
    ax.set_yticks(range(len(names)), [style.plain(textwrap.fill(name, 36)) for name in short])
    margin = max(0.6, (5 - len(names)) / 2)
    ax.set_ylim(len(names) - 1 + margin, -margin)
    ax.tick_params(axis="y", length=0, labelsize="small" if len(names) <= 12 else 7.5)
    ax.grid(axis="y", color="0.92", linewidth=0.6)
    ax.set_axisbelow(True)
    ax.locator_params(axis="x", nbins=6)


def intervals(
    ax: Axes, names: Sequence[str], bands: Collection[Band], ordered: bool = False
) -> list[Line2D]:
    """A dot and a line for each name. A reference level, which has no interval, is hollow.

    ``ordered`` bands, such as centiles, share a line and have no reference.
    """
    lines = []
    for (estimate, lower, upper), shift, colour, marker in _side_by_side(bands, ordered):
        rows = np.arange(len(names)) + (0 if ordered else shift)
        fixed = (lower == upper) & (not ordered)
        ax.hlines(rows, lower, upper, color=colour, linewidth=1.3)
        lines += ax.plot(estimate, rows, marker, color=colour, markersize=4.5)
        ax.plot(estimate[fixed], rows[fixed], marker, color=colour, markersize=4.5, mfc="white")
        for row in rows[np.isnan(estimate)]:
            place = 0.02, row, "not estimable"
            across = ax.get_yaxis_transform()
            ax.text(*place, transform=across, va="center", fontsize="x-small", color=GREY)
    name_rows(ax, names)
    return lines


def levels_panel(
    names: Sequence[str], bands: dict[str, Band], scale: Scale | str, title: str
) -> Panel:
    """An interval for each level and band. Levels too many to name are ranked by the first."""
    axis = Scale(scale) if isinstance(scale, str) else scale
    bands = {name: axis.shown(band) for name, band in bands.items()}

    def named(ax: Axes) -> None:
        lines = intervals(ax, names, bands.values())
        axis.mark(ax, "x")
        style.legend(ax, lines, list(bands))
        style.label(ax, axis.name, "", title)

    def ranked(ax: Axes) -> None:
        band, rank = next(iter(bands.values())), np.arange(1, len(names) + 1)
        estimate, lower, upper = band[np.argsort(band[:, 0])].T
        axis.mark(ax, "y")
        ax.fill_between(rank, lower, upper, step="mid", color=PALETTE[0], alpha=0.25, linewidth=0)
        ax.plot(rank, estimate, ".", color=PALETTE[0], markersize=2, rasterized=True)
        style.label(ax, f"{len(names):,} levels, ranked", axis.name, title)

    if len(names) > MOST_NAMES:
        return Panel(ranked)
    return Panel(named, max(math.ceil(len(names) / _NAMES_PER_ROW), 1))
