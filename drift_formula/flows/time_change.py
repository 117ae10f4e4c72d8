"""A change of time scale that takes the jumps out of a hazard, and the search for those jumps.

A hazard c(t) g(t), with c a step function and g smooth, is smooth in the time that runs at the
rate c. So a smooth flow of that time follows steps and spikes.
"""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.polynomial.legendre import legvander
from torch import Tensor

from drift_formula.data.dataset import Dataset
from drift_formula.distributions.support import Positive
from drift_formula.engine.design.quantile_scale import tally

# Time is cut into cells with equal numbers of events. A jump is placed to within one cell.
_MOST_CELLS, _FEWEST_CELLS, _EVENTS_IN_A_CELL = 256, 10, 4
_DEGREE = 8  # of the smooth log hazard in log time: a little more than a flow keeps of its own
# The gain in log-likelihood at which an interval gets a rate of its own. It allows for the search:
# about one smooth hazard in a hundred reaches it.
_GAIN = 10.0
_LEAST_JUMP = np.log(1.25)  # in large samples, smaller ones only mend the polynomial's misfit
_MOST_INTERVALS = 16


@dataclass(frozen=True)
class TimeChange(Positive):
    """The positive numbers, with t the log of a time that runs at ``rates`` from ``starts`` on."""

    starts: tuple[float, ...]
    rates: tuple[float, ...]

    def _pieces(self, like: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        starts, rates = like.new_tensor(self.starts), like.new_tensor(self.rates)
        return starts, rates, torch.cat([starts[:1], (starts.diff() * rates[:-1]).cumsum(0)])

    def forward(self, y: Tensor) -> Tensor:
        starts, rates, elapsed = self._pieces(y)
        j = torch.bucketize(y.contiguous(), starts[1:])
        return super().forward(elapsed[j] + rates[j] * (y - starts[j]))

    def backward(self, t: Tensor) -> Tensor:
        (starts, rates, elapsed), time = self._pieces(t), t.exp()
        j = torch.bucketize(time.contiguous(), elapsed[1:])
        return starts[j] + (time - elapsed[j]) / rates[j]

    def log_jacobian(self, y: Tensor) -> Tensor:
        starts, rates, _ = self._pieces(y)
        logs = rates.log()[torch.bucketize(y.contiguous(), starts[1:])] - self.forward(y)
        return logs.masked_fill(y <= 0, -torch.inf)


def find_jumps(rows: Dataset, location: np.ndarray, strata: np.ndarray) -> TimeChange | None:
    """Return the time change of the baseline hazard's jumps, or None if it is smooth.

    A row's relative risk is exp(-``location``). Intervals are added one by one to a Poisson
    regression of the events in each cell on a polynomial.
    """
    response = rows.outcomes
    # Unequal weights count for their effective sample size, as they may be sampling weights.
    weights = rows.weights * rows.weights.sum() / (rows.weights @ rows.weights)
    ended = np.isfinite(response.upper)
    cells = min(int(weights @ ended) // _EVENTS_IN_A_CELL, _MOST_CELLS)
    if cells < _FEWEST_CELLS:
        return None
    times, counts = tally(response.upper[ended], weights[ended])
    places = np.searchsorted(np.cumsum(counts), counts.sum() * np.arange(cells) / cells)
    heaped = np.flatnonzero(counts[1:] > counts.sum() / cells)  # the times before heavy ties
    edges = times[np.unique([*places, *heaped, len(times) - 1])]
    if len(edges) <= _FEWEST_CELLS:
        return None
    events = np.bincount(np.searchsorted(edges, times), counts)[1:]
    exits = _AtRisk(edges, np.where(ended, response.upper, response.lower))
    entries = _AtRisk(edges, np.zeros(1) if response.entry is None else response.entry)
    risks = weights * np.exp((np.median(location) - location).clip(-15, 15))
    for _ in range(3 if strata.any() else 0):  # each stratum has a level of its own
        rates = events / (exits.exposure(risks) - entries.exposure(risks)).clip(1e-300)
        expected = np.bincount(strata, risks * (exits.hazard(rates) - entries.hazard(rates)))
        risks = risks * ((np.bincount(strata, weights * ended) + 1) / (expected + 1))[strata]
    exposure = (exits.exposure(risks) - entries.exposure(risks)).clip(1e-300)

    logs = np.log(edges[1:] + edges[:-1])
    low, centre, high = np.quantile(logs, [0.1, 0.5, 0.9])
    stretched = np.arcsinh((logs - centre) / (high - low))
    scaled = np.interp(stretched, stretched[[0, -1]], [-1, 1])
    levels = _jumps(legvander(scaled, min(_DEGREE, len(events) // 4)), events, np.log(exposure))
    if not len(changes := np.flatnonzero(np.diff(levels)) + 1):
        return None
    rates = np.exp(levels[[0, *changes]] - levels[0])
    return TimeChange((0.0, *edges[changes].tolist()), tuple(rates.tolist()))


class _AtRisk:
    """The time that rows spend in each cell before their ``ends``."""

    def __init__(self, edges: np.ndarray, ends: np.ndarray) -> None:
        ends, self.widths = ends.clip(edges[0], edges[-1]), np.diff(edges)
        self.cell = np.searchsorted(edges[1:-1], ends)
        self.within = ends - edges[self.cell]

    def exposure(self, risks: np.ndarray) -> np.ndarray:
        """Return each cell's total of risk times time."""
        cell, count = np.broadcast_to(self.cell, risks.shape), len(self.widths)
        later = np.cumsum(np.bincount(cell, risks, count + 1)[::-1])[-2::-1]
        return later * self.widths + np.bincount(cell, risks * self.within, count)

    def hazard(self, rates: np.ndarray) -> np.ndarray:
        """Return each row's integral of these rates."""
        before = np.append(0, np.cumsum(rates * self.widths))
        return before[self.cell] + rates[self.cell] * self.within


def _jumps(design: np.ndarray, events: np.ndarray, offset: np.ndarray) -> np.ndarray:
    """Return the step function that each cell's log rate needs beside the smooth ``design``."""
    smooth, cells = design.shape[1], np.arange(len(events))
    coefficients, mean, value = _poisson(design, events, offset)
    for _ in range(_MOST_INTERVALS):
        # The score test of each interval's indicator, from differences of cumulative sums.
        spanned = np.linalg.qr(design * np.sqrt(mean)[:, None])[0] * np.sqrt(mean)[:, None]
        sums = np.pad(np.column_stack([events - mean, mean, spanned]).cumsum(0), ((1, 0), (0, 0)))
        gram = sums[:, 2:] @ sums[:, 2:].T
        explained = gram.diagonal() + gram.diagonal()[:, None] - 2 * gram
        variance = (sums[:, 1] - sums[:, 1, None] - explained).clip(min=0) + 1
        statistic = np.triu((sums[:, 0] - sums[:, 0, None]) ** 2 / variance)
        first, after = np.unravel_index(statistic.argmax(), statistic.shape)
        wider = np.column_stack([design, (first <= cells) & (cells < after)])
        found = _poisson(wider, events, offset)
        if not (found[2] - value > _GAIN and abs(found[0][-1]) > _LEAST_JUMP):
            break
        design, (coefficients, mean, value) = wider, found
    return (design[:, smooth:] * coefficients[smooth:]).sum(1)


def _poisson(
    design: np.ndarray, events: np.ndarray, offset: np.ndarray
) -> tuple[np.ndarray, np.ndarray, float]:
    """Return the coefficients, means and log-likelihood of a Poisson regression."""
    eta = np.log(events)
    for _ in range(50):
        root, before = np.exp(eta / 2), eta
        working = (eta - offset) * root + events / root - root
        coefficients = np.linalg.lstsq(design * root[:, None], working, rcond=None)[0]
        eta = (offset + design @ coefficients).clip(before - 3, before + 3)
        if np.abs(eta - before).max() < 1e-4:
            break
    return coefficients, np.exp(eta), float(events @ eta - np.exp(eta).sum())
