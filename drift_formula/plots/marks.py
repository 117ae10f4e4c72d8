"""Curves, confidence intervals, rugs and axes, which several plots are made of."""

import math
import textwrap
from collections.abc import Collection, Iterable, Iterator, Sequence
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
from scipy import special

from drift_formula.plots import style
from drift_formula.plots.style import GREY, PALETTE, RUG, Panel

# Beyond this many levels the names cannot be read, and the levels are ranked instead.
MOST_NAMES = 60
MOST_BANDS = 5  # more confidence bands than this would hide one another
MOST_POINTS = 2_000  # a scatter plot of more points is no clearer, and is slow to draw
_NAMES_PER_ROW = 18  # as many names as fit in the height of a panel
Z_95 = special.ndtri(0.975)  # diagnostic plots have 95% bands

# An array of three columns: the estimates, and the two ends of their confidence intervals.
Band = np.ndarray
BAND_COLUMNS = ["estimate", "lower", "upper"]


def positions(values: pd.Series | pd.Index) -> np.ndarray:
    """Return values that matplotlib can plot: dates in their local time, and durations in days."""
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
        plain_ratios(axis)
    elif which == "x":
        axis.set_major_locator(MaxNLocator(7, steps=[1, 2, 2.5, 5, 10]))
    return f"{name} (days)" if values.dtype.kind == "m" else name


def value_name(value: object) -> str:
    """Return a covariate's value as text that is short enough for a legend."""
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
    """Return a name for each row's combination of levels."""
    columns = [[value_name(value) for value in column] for _, column in levels.items()]
    return [", ".join(row) for row in zip(*columns, strict=True)] or [""]


def zero_line(ax: Axes) -> None:
    ax.axhline(0, color=GREY, linewidth=0.6, zorder=1)


@dataclass(frozen=True)
class Scale:
    """The scale of an effect axis. If ``ratio``, effects are exponentiated, on a log axis."""

    name: str
    ratio: bool = False
    probability: bool = False

    def shown(self, effects: np.ndarray) -> np.ndarray:
        return np.exp(effects.clip(-30, 30)) if self.ratio else effects

    def mark(self, ax: Axes, which: str) -> None:
        """Set up the x or y axis for these effects, with a line at the null value."""
        line = ax.axhline if which == "y" else ax.axvline
        line(float(self.ratio), color=GREY, linewidth=0.6, zorder=1)
        if self.ratio:
            getattr(ax, f"set_{which}scale")("log")
            plain_ratios(getattr(ax, f"{which}axis"))


class _RatioTicks(LogLocator):
    """Ticks at round numbers in a narrow range, and at 1, 2, 5 or powers of ten in wider ones."""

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
    """Label a logarithmic axis with ordinary numbers instead of powers."""
    axis.set_major_locator(_RatioTicks())
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axis.set_minor_locator(NullLocator())


def band(estimate: np.ndarray, margin: np.ndarray) -> Band:
    """Return the estimates with symmetric confidence intervals of this half-width."""
    return np.column_stack([estimate, estimate - margin, estimate + margin])


def curves(
    ax: Axes,
    x: np.ndarray,
    bands: Collection[Band],
    ordered: bool = False,
    shaded: Collection[int] | None = None,
) -> list[Line2D]:
    """Draw a curve for each band, and return the lines.

    The curves at the positions in ``shaded`` get confidence bands. By default all do, if few.
    """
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
    """Return each band's three columns, with its offset, colour and marker."""
    count = len(bands)
    shifts = (np.arange(count) - (count - 1) / 2) * min(0.2, 0.7 / count)
    return zip(
        map(np.transpose, bands),
        shifts,
        style.colours(count, ordered),
        cycle(style.MARKERS[:1] if ordered else style.MARKERS),
    )


def dots(ax: Axes, x: np.ndarray, bands: Collection[Band], ordered: bool = False) -> list[Line2D]:
    """Draw estimates with vertical confidence intervals, side by side at each integer x."""
    lines, size = [], 4.5 if len(x) < 25 else 2.5
    for (estimate, lower, upper), shift, colour, marker in _side_by_side(bands, ordered):
        ax.vlines(x + shift, lower, upper, color=colour, linewidth=1.2)
        lines += ax.plot(x + shift, estimate, marker, color=colour, markersize=size)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return lines


def cloud(ax: Axes, x: np.ndarray, y: np.ndarray) -> None:
    """Draw a scatter plot in grey, which is fainter the more points it has."""
    opacity = float(np.clip(12 / np.sqrt(max(len(x), 1)), 0.2, 0.7))
    ax.plot(x, y, "o", color="0.45", markersize=3.5, mew=0, alpha=opacity, rasterized=True)


def keep_curves_legible(ax: Axes, bands: np.ndarray) -> None:
    """Limit the y axis, so that a band that is very wide somewhere does not flatten the curves."""
    forward, back = _y_transforms(ax)
    estimate, lower, upper = forward(bands[~np.isnan(bands).any(axis=-1)]).T
    if len(estimate):
        reach = 1.5 * max(np.ptp(estimate), np.median(upper - lower))
        low, high = forward(ax.get_ylim())
        if reach > 0:
            ax.set_ylim(back([max(low, estimate.min() - reach), min(high, estimate.max() + reach)]))


def _y_transforms(ax: Axes) -> tuple[Any, Any]:
    """Return the functions to and from the scale on which the y axis is linear."""
    return (np.log, np.exp) if ax.get_yscale() == "log" else (np.asarray, np.asarray)


def rug(ax: Axes, x: np.ndarray, shares: np.ndarray) -> None:
    """Draw a tick for each bin that has observations, which is taller where there are more."""
    held = shares > 0
    heights = RUG * (0.2 + 0.8 * shares[held] / shares.max())
    forward, back = _y_transforms(ax)
    low, high = forward(ax.get_ylim())
    ax.vlines(x[held], 0, heights, transform=ax.get_xaxis_transform(), color=GREY, linewidth=0.8)
    ax.set_ylim(back([low - RUG * (high - low), high]))


def with_missing(curve: Panel, band: Band, ax: Axes) -> None:
    """Draw a curve's panel, and to its right the effect of a missing value."""
    curve.draw(ax)
    forward, back = _y_transforms(ax)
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


def _name_rows(ax: Axes, names: Sequence[str]) -> None:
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
    """Draw an estimate with a horizontal confidence interval for each name.

    A reference level has no interval, and is a hollow point. Bands that are ``ordered``, such as
    centiles, are drawn on the same line and have no reference level.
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
    _name_rows(ax, names)
    return lines


def levels_panel(
    names: Sequence[str], bands: dict[str, Band], scale: Scale | str, title: str
) -> Panel:
    """Return a panel with a confidence interval for each level in each band.

    If there are too many levels to name, only the first band is drawn, sorted by its estimates.
    """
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


def caterpillars(effects: pd.DataFrame, label: str, scale: Scale) -> Iterator[Panel]:
    """Yield a caterpillar plot of the sorted groups for each random effect of a term."""
    several = effects["effect"].nunique() > 1
    for name, of_effect in effects.groupby("effect", sort=False):
        ranked = of_effect.sort_values("estimate", ascending=False, kind="stable")
        band = ranked[BAND_COLUMNS].to_numpy()
        title = f"{label}: {name}" if several else label
        yield levels_panel(list(ranked.index), {"": band}, scale, title)


def running_mean(
    x: np.ndarray, residuals: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, ...]:
    """Return a running mean of the residuals, by a Gaussian kernel in the ranks of x.

    The four arrays are the values of x, the mean, its standard error if the residuals had unit
    variance, and the running standard deviation.
    """
    edges = np.unique(np.quantile(x, np.linspace(0, 1, 101)))
    _, bins = np.unique(np.searchsorted(edges, x), return_inverse=True)
    counts = np.bincount(bins, weights)
    rank = (np.cumsum(counts) - counts / 2) / counts.sum()
    kernel = np.exp(-0.5 * (np.subtract.outer(rank, rank) / (0.3 * len(x) ** -0.2)) ** 2)
    mass = kernel @ counts
    mean, square = (kernel @ np.bincount(bins, weights * residuals**k) / mass for k in (1, 2))
    sd = np.sqrt(np.maximum(square - mean**2, 0))
    return np.bincount(bins, weights * x) / counts, mean, np.sqrt(kernel**2 @ counts) / mass, sd
