"""The search for the times at which a baseline hazard jumps."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.polynomial.legendre import legvander

from drift_formula.data.dataset import Dataset, Response
from drift_formula.engine.design.quantile_scale import tally
from drift_formula.engine.row_sum import BATCH
from drift_formula.families.transformation.tied_times import HEAVY
from drift_formula.flows.time_change import TimeChange

# Time is cut into cells with equal numbers of events. A jump is placed to within one cell.
_MOST_CELLS, _FEWEST_CELLS, _EVENTS_IN_A_CELL = 256, 10, 4
# The degrees of the smooth log hazard in log time. The first is a little more than a flow keeps of
# its own. It can mimic much of a jump, whose size is then better estimated beside a lower degree.
_DEGREES = 8, 4, 1
# What a step and an interval must add to the log-likelihood, where a degree must add 1. This allows
# for the search: about one smooth hazard in a hundred is given a jump.
_COSTS = {1: 8.0, 2: 13.0}
_LEAST_JUMP = np.log(1.25)  # in large samples, smaller ones only mend the polynomial's misfit
_MEDIAN_CHI_SQUARED = 0.455
_MOST_JUMPS, _FURTHER_JUMPS = 32, 3  # in all, and in place of higher degrees


class _Fit(NamedTuple):
    """A Poisson regression of the cells' events, with a step at each of ``changes``."""

    changes: np.ndarray
    sizes: np.ndarray
    means: np.ndarray
    value: float  # the log-likelihood less the costs


def find_jumps(rows: Dataset, location: np.ndarray, strata: np.ndarray) -> TimeChange | None:
    """Return the time change of the baseline hazard's jumps, or None if it is smooth.

    A row's relative risk is exp(-``location``). Steps are added one by one to a Poisson
    regression of the events in each cell on a polynomial.
    """
    # Unequal weights count for their effective sample size, as they may be sampling weights.
    unit = rows.weights.sum() / (rows.weights @ rows.weights)
    if (found := _cells(rows, unit)) is None:
        return None
    edges, events, heaped = found
    exposure = _exposure(rows, unit, location, strata, edges, events)
    if not heaped:  # otherwise the variation is real
        dispersion = _dispersion(events, exposure)
        events, exposure = events / dispersion, exposure / dispersion

    logs = np.log(edges[1:] + edges[:-1])
    low, centre, high = np.quantile(logs, [0.1, 0.5, 0.9])
    stretched = np.arcsinh((logs - centre) / (high - low))
    scaled = np.interp(stretched, stretched[[0, -1]], [-1, 1])
    fits, most = [], _MOST_JUMPS
    for degree in _DEGREES:
        design = legvander(scaled, min(degree, len(events) // 4))
        fits.append(_Search(design, events, np.log(exposure)).best(most))
        most = len(fits[0].changes) + _FURTHER_JUMPS
    changes, sizes, means, _ = max(fits, key=lambda fit: fit.value)
    if not len(changes):
        return None
    # Each jump moves within the cells beside it, until they expect as many events as they have.
    before, after, per_risk = changes - 1, changes, means / exposure
    excess = (events - means)[before] + (events - means)[after]
    moves = excess / (per_risk[before] - per_risk[after])  # in units of exposure
    moves /= exposure[np.where(moves > 0, after, before)]
    starts = np.interp(changes + moves.clip(-1, 1), np.arange(len(edges)), edges)
    rates = np.exp(np.append(0, sizes.cumsum()))
    return TimeChange((0.0, *np.sort(starts).tolist()), tuple(rates.tolist()))


def _cells(rows: Dataset, unit: float) -> tuple[np.ndarray, np.ndarray, bool] | None:
    """Return the cells' edges, their events, and whether ties are heavy. None means too few."""
    ended = np.isfinite(rows.outcomes.upper)
    cells = min(int(unit * rows.weights.sum(where=ended)) // _EVENTS_IN_A_CELL, _MOST_CELLS)
    if cells < _FEWEST_CELLS:
        return None
    times, counts = tally(rows.outcomes.upper[ended], unit * rows.weights[ended])
    places = np.searchsorted(np.cumsum(counts), counts.sum() * np.arange(cells) / cells)
    heaped = np.flatnonzero(counts[1:] > counts.sum() / cells)  # the times before heavy ties
    ends = np.unique([*places, *heaped, len(times) - 1])
    if len(ends) <= _FEWEST_CELLS:
        return None
    events = np.add.reduceat(counts, ends[:-1] + 1).astype(float)
    return times[ends], events, bool(counts @ (counts - 1) >= HEAVY * counts.sum() ** 2)


def _exposure(
    rows: Dataset,
    unit: float,
    location: np.ndarray,
    strata: np.ndarray,
    edges: np.ndarray,
    events: np.ndarray,
) -> np.ndarray:
    """Return each cell's total of risk times time. Each stratum has a level of its own."""
    middle = np.median(location)

    def at_risk(some: slice) -> tuple[np.ndarray, _AtRisk]:
        risks = unit * rows.weights[some] * np.exp((middle - location[some]).clip(-15, 15))
        return risks, _AtRisk(edges, rows.outcomes.take(some))

    if not strata.any():  # one pass is enough, and so can be made in batches
        batches = (at_risk(slice(at, at + BATCH)) for at in range(0, len(rows), BATCH))
        return np.sum([times.exposure(risks) for risks, times in batches], 0).clip(1e-300)
    risks, times = at_risk(slice(None))
    observed = np.bincount(strata, unit * rows.weights * np.isfinite(rows.outcomes.upper))
    for _ in range(3):
        hazards = times.hazard(events / times.exposure(risks).clip(1e-300))
        risks *= ((observed + 1) / (np.bincount(strata, risks * hazards) + 1))[strata]
    return times.exposure(risks).clip(1e-300)


def _dispersion(events: np.ndarray, exposure: np.ndarray) -> float:
    """Return how much more the rates vary than Poisson's, as they do if rows are resampled.

    It is a median of second differences, which neither a trend nor a few jumps move.
    """
    squares = np.diff(np.log(events / exposure), 2) ** 2 / np.convolve(
        1 / events, [1, 4, 1], "valid"
    )
    return max(float(np.median(squares)) / _MEDIAN_CHI_SQUARED, 1.0)


class _AtRisk:
    """The time that rows spend in each cell: that before their exit, less that before entry."""

    def __init__(self, edges: np.ndarray, response: Response) -> None:
        exits = np.where(np.isfinite(response.upper), response.upper, response.lower)
        self.widths, self.ends = np.diff(edges), []
        for sign, times in (1, exits), (-1, response.entry):
            if times is not None:
                cell = np.searchsorted(edges[1:-1], times := times.clip(edges[0], edges[-1]))
                self.ends.append((sign, cell, times - edges[cell]))

    def exposure(self, risks: np.ndarray) -> np.ndarray:
        """Return each cell's total of risk times time."""
        total = np.zeros(count := len(self.widths))
        for sign, cell, within in self.ends:
            later = np.cumsum(np.bincount(cell, risks, count + 1)[::-1])[-2::-1]
            total += sign * (later * self.widths + np.bincount(cell, risks * within, count))
        return total

    def hazard(self, rates: np.ndarray) -> np.ndarray:
        """Return each row's integral of these rates."""
        before = np.append(0, np.cumsum(rates * self.widths))
        each = (sign * (before[cell] + rates[cell] * within) for sign, cell, within in self.ends)
        return np.asarray(sum(each))


@dataclass(frozen=True)
class _Search:
    """The search for the steps that the cells' log rates need beside the ``smooth`` columns."""

    smooth: np.ndarray
    events: np.ndarray
    offset: np.ndarray

    def best(self, most: int) -> _Fit:
        """Return the fit to which no further step or interval adds as much as it costs."""
        cost = float(self.smooth.shape[1])
        fit = self._fit(np.zeros(0, dtype=int), cost)
        while len(fit.changes) < most:
            tried = []
            for added in self._candidates(fit):
                total, changes = cost + _COSTS[len(added)], np.union1d(fit.changes, added)
                found = self._fit(changes, total)
                if np.abs(found.sizes[np.isin(changes, added)]).min() > _LEAST_JUMP:
                    moved = self._moved(found)
                    same = np.array_equal(moved, changes)
                    tried.append((found if same else self._fit(moved, total), total))
            found, cost = max(tried, key=lambda each: each[0].value, default=(fit, cost))
            if not found.value > fit.value:
                break
            fit = found
        return fit

    def _design(self, changes: np.ndarray) -> np.ndarray:
        return np.column_stack([self.smooth, np.arange(len(self.events))[:, None] >= changes])

    def _fit(self, changes: np.ndarray, cost: float) -> _Fit:
        design, events, offset = self._design(changes), self.events, self.offset
        eta = np.log(events)
        for _ in range(50):
            root, before = np.exp(eta / 2), eta
            working = (eta - offset) * root + events / root - root
            coefficients = np.linalg.lstsq(design * root[:, None], working, rcond=None)[0]
            eta = (offset + design @ coefficients).clip(before - 3, before + 3)
            if np.abs(eta - before).max() < 1e-3:
                break
        value = float(events @ eta - np.exp(eta).sum()) - cost
        return _Fit(changes, coefficients[self.smooth.shape[1] :], np.exp(eta), value)

    def _candidates(self, fit: _Fit) -> tuple[list[int], list[int]]:
        """Return the step and the interval with the largest score statistics."""
        root = np.sqrt(fit.means)[:, None]
        spanned = np.linalg.qr(self._design(fit.changes) * root)[0] * root
        # An interval's sums are differences of cumulative sums. A step is an interval to the end.
        sums = np.column_stack([self.events - fit.means, fit.means, spanned]).cumsum(0)
        gram = sums[:, 2:] @ sums[:, 2:].T
        explained = gram.diagonal() + gram.diagonal()[:, None] - 2 * gram
        variance = (sums[:, 1] - sums[:, 1, None] - explained).clip(min=0) + 1
        statistic = np.triu((sums[:, 0] - sums[:, 0, None]) ** 2 / variance)[:-1]
        first, last = np.unravel_index(statistic[:, :-1].argmax(), statistic[:, :-1].shape)
        return [int(statistic[:, -1].argmax()) + 1], [int(first) + 1, int(last) + 1]

    def _moved(self, fit: _Fit) -> np.ndarray:
        """Return each step's likeliest place between its neighbours, given its size."""
        bounds = np.array([0, *fit.changes, len(self.events)])
        for j, size in enumerate(fit.sizes):
            cells = np.arange(bounds[j], bounds[j + 2])
            without = fit.means[cells] * np.exp(-size * (cells >= fit.changes[j]))
            gains = self.events[cells] * size - without * np.expm1(size)
            bounds[j + 1] = cells[1 + gains[:-1].cumsum().argmin()]
        return bounds[1:-1]
