"""Curves, rugs and intervals: the marks that several plots are made of."""

import textwrap
from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from drift_formula.plots.style import GREY, PALETTE, RUG, plain

# Beyond this many levels the names cannot be read, and the levels are ranked instead.
MOST_NAMES = 60
_NAMES_PER_ROW = 18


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


def curve(
    ax: Axes,
    x: np.ndarray,
    values: pd.DataFrame,
    colour: str = PALETTE[0],
    linestyle: str = "-",
    band: bool = True,
) -> Line2D:
    """A line and its band, from three columns: the estimate, the lower limit and the upper."""
    estimate, lower, upper = values.to_numpy(dtype=float).T
    if band:
        ax.fill_between(x, lower, upper, color=colour, alpha=0.18, linewidth=0)
    return ax.plot(x, estimate, color=colour, linestyle=linestyle, linewidth=1.6)[0]


def cloud(ax: Axes, x: np.ndarray, y: np.ndarray) -> None:
    """Grey dots, fainter the more there are, which curves are drawn over."""
    opacity = float(np.clip(12 / np.sqrt(max(len(x), 1)), 0.2, 0.7))
    ax.plot(x, y, "o", color="0.45", markersize=3.5, mew=0, alpha=opacity, rasterized=True)


def keep_curves_legible(ax: Axes, values: pd.DataFrame) -> None:
    """Let a band that flares where there are few rows leave the panel, not flatten the curves."""
    estimate, lower, upper = values.dropna().to_numpy(dtype=float).T
    if len(estimate):
        reach = 1.5 * max(np.ptp(estimate), np.median(upper - lower))
        low, high = ax.get_ylim()
        if reach > 0:
            ax.set_ylim(max(low, estimate.min() - reach), min(high, estimate.max() + reach))


def rug(ax: Axes, x: np.ndarray, shares: np.ndarray) -> None:
    """A tick under the curve for each bin that held rows, taller where it held more."""
    held = shares > 0
    heights = RUG * (0.2 + 0.8 * shares[held] / shares.max())
    low, high = ax.get_ylim()
    ax.vlines(x[held], 0, heights, transform=ax.get_xaxis_transform(), color=GREY, linewidth=0.8)
    ax.set_ylim(low - RUG * (high - low), high)


def rows_for(names: int) -> int:
    """How many rows of panels it takes to show this many names legibly."""
    return 1 if names > MOST_NAMES else -(-names // _NAMES_PER_ROW)


def name_rows(ax: Axes, names: Sequence[str]) -> None:
    """Write names down the y axis, the first at the top."""
    lines = 2 if len(names) <= 8 else 1
    short = [name if len(name) <= 36 * lines else f"{name[:22]}…{name[-13:]}" for name in names]
    ax.set_yticks(range(len(names)), [plain(textwrap.fill(name, 36)) for name in short])
    margin = max(0.6, (5 - len(names)) / 2)
    ax.set_ylim(len(names) - 1 + margin, -margin)
    ax.tick_params(axis="y", length=0, labelsize="small" if len(names) <= 12 else 7.5)
    ax.grid(axis="y", color="0.92", linewidth=0.6)
    ax.set_axisbelow(True)
    ax.locator_params(axis="x", nbins=6)


def intervals(ax: Axes, names: Sequence[str], values: pd.DataFrame) -> None:
    """A dot and a line for each name. A reference level, which has no interval, is hollow."""
    estimate, lower, upper = values.to_numpy(dtype=float).T
    rows, fixed = np.arange(len(names)), lower == upper
    ax.axvline(0, color=GREY, linewidth=0.6, zorder=1)
    ax.hlines(rows, lower, upper, color=PALETTE[0], linewidth=1.3)
    for chosen, face in ((~fixed, PALETTE[0]), (fixed, "white")):
        ax.plot(estimate[chosen], rows[chosen], "o", color=PALETTE[0], markersize=4.5, mfc=face)
    for row in rows[np.isnan(estimate)]:
        ax.text(0, row, " not estimable", va="center", fontsize="x-small", color=GREY)
    name_rows(ax, names)


def ranked(ax: Axes, values: pd.DataFrame) -> None:
    """Many estimates in rising order, each on its interval."""
    estimate, lower, upper = values.sort_values(values.columns[0]).to_numpy(dtype=float).T
    rank = np.arange(1, len(values) + 1)
    zero_line(ax)
    ax.fill_between(rank, lower, upper, step="mid", color=PALETTE[0], alpha=0.25, linewidth=0)
    ax.plot(rank, estimate, ".", color=PALETTE[0], markersize=2, rasterized=True)
