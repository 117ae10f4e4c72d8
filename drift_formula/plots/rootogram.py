"""The hanging rootogram: how often each count was seen, against how often it was expected."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from scipy.special import ndtri

from drift_formula.plots import style

_MOST_BARS = 30


def rootogram(counts: np.ndarray, distribution: Any, rows: np.ndarray, name: str, ax: Axes) -> None:
    """``counts`` were seen in these ``rows`` of the distribution.

    The root of a frequency has a standard deviation of at most about 1/2, whatever its size.
    """
    starts = _bar_starts(counts.min(), counts.max())
    # The outer bars take the tails, so that both sets of frequencies add up to the rows.
    below = distribution.cdf(starts[1:, None] - 1)[:, rows].sum(axis=1)
    expected = np.sqrt(np.maximum(np.diff([0, *below, len(counts)]), 0))
    seen = np.sqrt(np.bincount(np.searchsorted(starts, counts, "right") - 1, minlength=len(starts)))
    bars, margin = np.arange(len(starts)), ndtri(0.975) / 2
    ax.axhspan(-margin, margin, color=style.BAND, linewidth=0)
    ax.bar(bars, seen, 0.85, expected - seen, color=style.PALETTE[0], alpha=0.5)
    ax.axhline(0, color=style.GREY, linewidth=0.6)
    ax.plot(bars, expected, "o-", color=style.PALETTE[1], markersize=3, linewidth=1.2)
    ax.use_sticky_edges = False
    ticks = bars[np.isin(bars, MaxNLocator(7, integer=True).tick_values(0, len(bars)))]
    ax.set_xticks(ticks, [f"{start:,.0f}" for start in starts[ticks]])
    widening = ", in widening classes" * bool(np.any(np.diff(starts) > 1))
    style.label(ax, name + widening, "square root of frequency", "Hanging rootogram")


def _bar_starts(low: float, high: float) -> np.ndarray:
    """A bar for each count, or else classes that widen with the counts, so that 0 keeps its own."""
    if high - low < _MOST_BARS:
        return np.arange(low, high + 1)
    edges = np.unique(np.rint(np.geomspace(low + 1, high + 2, _MOST_BARS + 1)))
    return low + np.cumsum([0, *np.sort(np.diff(edges))[:-1]])
