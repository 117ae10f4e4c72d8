"""Numbers at risk and the Kaplan-Meier estimator, with case weights and delayed entry.

The partial likelihood has its own sums over risk sets, in ``risk_sets.py``. Its relative risks can
differ by many orders of magnitude, so it cannot use the differences of running totals taken here.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np


@dataclass(frozen=True)
class AtRisk:
    """Which observations are at risk at each of some increasing times.

    An observation is at risk at ``times[first:stop]``: after its entry, up to and at its exit.
    """

    times: np.ndarray
    first: np.ndarray
    stop: np.ndarray

    @classmethod
    def of(cls, times: np.ndarray, entry: np.ndarray, time: np.ndarray) -> "AtRisk":
        return cls(times, times.searchsorted(entry, "right"), times.searchsorted(time, "right"))

    def _sums(self, positions: np.ndarray, values: np.ndarray) -> np.ndarray:
        return np.bincount(positions, values, len(self.times) + 1)[1:]

    def total(self, values: np.ndarray) -> np.ndarray:
        """Return, for each time, the sum of the values of the observations at risk."""
        net = self._sums(self.stop, values) - self._sums(self.first, values)
        return net[::-1].cumsum()[::-1]

    def leaving(self, values: np.ndarray) -> np.ndarray:
        """Return, for each time, the sum over the observations at risk for the last time."""
        return self._sums(self.stop, values)

    def accumulated(self, increments: np.ndarray) -> np.ndarray:
        """Return, for each observation, the sum of the increments at the times it is at risk."""
        running = np.append(0.0, increments.cumsum())
        return running[self.stop] - running[self.first]


@dataclass(frozen=True)
class ProductLimit:
    """The Kaplan-Meier (product-limit) estimate of a survival function.

    Attributes
    ----------
    times : ndarray
        Increasing times, which include every event time.
    at_risk : ndarray
        The total weight at risk just before each time.
    hazards : ndarray
        The proportion of that weight that has an event at each time.
    """

    times: np.ndarray
    at_risk: np.ndarray
    hazards: np.ndarray

    @classmethod
    def of(
        cls, entry: np.ndarray, time: np.ndarray, event: np.ndarray, weights: np.ndarray
    ) -> "ProductLimit":
        """Return the estimate at the distinct event times."""
        return cls.on(AtRisk.of(np.unique(time[event]), entry, time), event, weights)

    @classmethod
    def on(cls, sets: AtRisk, event: np.ndarray, weights: np.ndarray) -> "ProductLimit":
        """Return the estimate at the times of the given risk sets."""
        # Sums of weights are rounded, so counts decide whether a risk set is empty or exhausted.
        present = weights > 0
        count, failures = sets.total(present), sets.leaving(present & event)
        at_risk = np.where(count > 0, sets.total(weights), 0.0)
        hazards = np.where(failures > 0, 1.0, 0.0)
        np.divide(sets.leaving(weights * event), at_risk, out=hazards, where=failures < count)
        return cls(sets.times, at_risk, hazards.clip(max=1.0))

    @cached_property
    def survival(self) -> np.ndarray:
        """The survival probability just after each of the times."""
        return np.cumprod(1 - self.hazards)

    def before(self, times: np.ndarray) -> np.ndarray:
        """Return the survival probability just before each of the given times."""
        return np.append(1.0, self.survival)[self.times.searchsorted(times)]

    def log_survival(self, if_exhausted: float) -> np.ndarray:
        """Return the log survival probability after none, one, ..., all of the times.

        Where everyone at risk has an event, the curve is multiplied by ``if_exhausted`` and not
        by 0. Differences then still give the survival of those who enter later.
        """
        factors = np.where(self.hazards < 1, 1 - self.hazards, if_exhausted)
        return np.append(0.0, np.log(factors).cumsum())


def episode_indices(first: np.ndarray, last: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the row and period of each episode, for rows at risk in periods first to last."""
    counts = last - first + 1
    rows = np.repeat(np.arange(len(counts)), counts)
    return rows, np.arange(len(rows)) - (np.cumsum(counts) - counts - first)[rows]
