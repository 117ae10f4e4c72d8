"""Breaks: where a series stops or is launched, so that its past says nothing about its level."""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

# A break lasts for so many values, and changes their size so many times. A weekend or a lump of
# intermittent demand is shorter, and a series that doubles every other step grows more slowly.
_LASTING, _JUMP = 5, 20.0


class Breaks(NamedTuple):
    """The ``places`` on a grid of ``values`` at which a series starts anew."""

    values: np.ndarray
    places: np.ndarray
    window: int

    @classmethod
    def of(cls, values: np.ndarray, window: int, counts: bool) -> "Breaks":
        """Find the launches, the stops after a window without zeros, and the ends of those stops.

        Small ``counts`` are often 0, so for them a size is taken as at least 1.
        """
        sizes = np.append(np.abs(values), np.full(_LASTING - 1, np.nan))
        total, present, zeros = (
            np.convolve(each, np.append(0, np.ones(window)))[: len(values)]
            for each in (np.nan_to_num(sizes), ~np.isnan(sizes), sizes == 0)
        )
        level, ahead = total / present.clip(1), sliding_window_view(sizes, _LASTING)
        launched = (present > 0) & (ahead.min(1) > _JUMP * (level + counts))
        running = (present >= _LASTING) & (zeros == 0) & (level > _JUMP * counts)
        stopped = running & (ahead.max(1) == 0)
        stops, others = np.flatnonzero(stopped), np.flatnonzero(sizes != 0)
        ends = others[np.searchsorted(others, stops)]
        found = np.flatnonzero(launched & ~np.roll(launched, 1)), stops, ends[sizes[ends] > 0]
        return cls(values, np.unique(np.concatenate(found)), window)

    def _ages(self, places: np.ndarray) -> np.ndarray:
        """Return the number of steps since the last break, or infinity."""
        starts = np.append(-np.inf, self.places)
        return places - starts[np.searchsorted(starts, places, "right") - 1]

    def unfolding(self, places: np.ndarray) -> np.ndarray:
        """Mark the first steps of each break, which the earlier values cannot predict."""
        return self._ages(places) < _LASTING

    def windows(self, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Mark the places whose window holds a past break, and return those windows.

        They run from the oldest value to the newest, and what precedes the break is replaced by
        the median of its first steps.
        """
        ages = self._ages(places)
        marked = (ages >= _LASTING) & (ages < self.window)
        starts = (places[marked] - ages[marked]).astype(int)[:, None]
        level = np.nanmedian(self.values[starts + np.arange(_LASTING)], 1, keepdims=True)
        earlier = places[marked, None] + np.arange(-self.window, 0)
        return marked, np.where(earlier < starts, level, self.values[earlier])
