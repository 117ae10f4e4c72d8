"""Heavily tied event times, read as intervals: each event happened since the event time before."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from drift_formula.data.dataset import Dataset
from drift_formula.data.rounding import snap_to, tied_together
from drift_formula.engine.design.quantile_scale import tally
from drift_formula.engine.device import real
from drift_formula.flows.response_basis import Periods
from drift_formula.storage.forms import Fields, plain

# The probability that two events are tied, below which exact times move a survival curve by less
# than half a percentage point.
HEAVY = 0.01
_POINT_MASS, _POINT_EVENTS = 0.03, 10  # the share and number of events that make one time heavy
_LEAST_SHARE = 0.002  # of the events, at a time that is read as an interval


@dataclass(frozen=True)
class TiedTimes:
    """The intervals (``starts``, ``ends``] that the tied times ``ends`` stand for."""

    starts: np.ndarray
    ends: np.ndarray

    @classmethod
    def of(cls, rows: Dataset, sampled: bool) -> "TiedTimes | None":
        """Return the intervals, or None if ties are light. ``sampled`` rows count once each."""
        response = rows.outcomes
        if not (exact := response.exact).any():
            return None
        weights = np.ones(exact.sum()) if sampled else rows.weights[exact]
        times, counts = tally(tied_together(response.lower[exact]), weights)
        total, others = counts.sum(), counts @ (counts - 1) / counts.sum()
        heavy = others >= max(1, HEAVY * total)
        heaped = counts.max() >= max(_POINT_EVENTS, _POINT_MASS * total)
        # An interval that no row outlives says nothing of the hazard, and a line needs two others.
        if not (heavy or heaped) or len(times) + (response.lower[~exact] >= times[-1]).any() < 3:
            return None
        tied = counts >= max(2, _LEAST_SHARE * total)
        return cls(np.append(0.0, times[:-1])[tied], times[tied]) if tied.any() else None

    def as_intervals(self, rows: Dataset) -> tuple[Dataset, np.ndarray]:
        """Return the rows with their tied times as intervals, and each row's width, or else 1."""
        response = rows.outcomes
        times = snap_to(response.lower, self.ends)
        place = np.searchsorted(self.ends[:-1], times)
        tied = response.exact & (times == self.ends[place])
        starts = self.starts[place]
        starts = starts if response.entry is None else np.maximum(starts, response.entry)
        lower = np.where(tied, np.where(starts > 0, starts, -np.inf), response.lower)
        widths = np.where(tied, response.upper - starts, 1.0)
        return replace(rows, response=replace(response, lower=lower)), widths

    def aligned(self, periods: Periods) -> Periods:
        """Return periods that split no interval, and in which each event stays where it was."""
        cuts = periods.cuts.numpy()
        place = np.searchsorted(self.ends[:-1], cuts, "right")
        starts = self.starts[place]
        cuts = np.where((starts < cuts) & (cuts < self.ends[place]), starts, cuts)
        kept = np.diff(cuts, prepend=0, append=np.inf) > 0
        return replace(
            periods,
            table=periods.table[torch.as_tensor(kept)],
            cuts=real(cuts[kept[:-1]]),
            middles=periods.middles[torch.as_tensor(kept)],
            shown=max(int(kept[: periods.shown].sum()), 2),
        )


TIED_TIMES = Fields(TiedTimes, **plain("starts", "ends"))
