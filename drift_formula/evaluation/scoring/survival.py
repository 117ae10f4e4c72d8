"""Right-censored times, and the Brier score with inverse probability of censoring weights.

Let S be the predicted survival function and G the Kaplan-Meier estimate of the probability of
remaining uncensored. At time t, an observation with an event at T <= t has the loss
``S(t) ** 2 / G(T-)``. One that survives past t has ``(1 - S(t)) ** 2 / G(t-)`` in Graf's score. In
the reweighted score it has ``(1 - S(t)) ** 2 / G(T-)`` if it has an event later, and otherwise 0.
With delayed entry, S and G are conditional on entry, and the mean is over those who have entered.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from drift_formula.data.dataset import Response
from drift_formula.engine.survival.kaplan_meier import AtRisk, ProductLimit
from drift_formula.evaluation.scoring.rules import blocks, log_survival
from drift_formula.exceptions import DataError

METHODS = ("graf", "reweighted")
# The integrated score's grid has so many cells evenly spaced in time, and as many by quantile.
CELLS = 100


@dataclass(frozen=True)
class FollowUp:
    """Observations that are at risk on ``(entry, time]``, and then have an ``event`` or not."""

    entry: np.ndarray
    time: np.ndarray
    event: np.ndarray
    weights: np.ndarray

    @classmethod
    def of(cls, response: Response, weights: np.ndarray) -> "FollowUp":
        """An interval-censored event, such as one at time 0, counts at the end of its interval."""
        event = np.isfinite(response.upper)
        entry = np.full(len(event), -np.inf) if response.entry is None else response.entry
        return cls(entry, np.where(event, response.upper, response.lower), event, weights)

    def take(self, positions: np.ndarray) -> "FollowUp":
        columns = (self.entry, self.time, self.event, self.weights)
        return FollowUp(*(column[positions] for column in columns))

    def quantiles(self, levels: Any) -> np.ndarray:
        """Return quantiles of the times at which follow-up ended, by an event or by censoring."""
        return weighted_quantiles(self.time, self.weights, levels)

    def horizons(self, at: np.ndarray | None) -> np.ndarray:
        """Return the times to score at: those given, or else the quartiles of follow-up."""
        if at is None:
            return np.unique(self.quantiles([0.25, 0.5, 0.75]))
        start, end = self.start, self.time.max()
        if not len(at) or not np.all((start < at) & (at <= end)):
            raise DataError(
                f"`at` must hold times within follow-up, above {start:g} and up to {end:g}, "
                f"but is {at.tolist()}."
            )
        return at

    @property
    def start(self) -> float:
        """The first entry time. Without entry times it is 0, or the first time if that is less."""
        first = float(self.entry.min())
        return first if first > -np.inf else min(float(self.time.min()), 0.0)

    def kaplan_meier(self) -> ProductLimit:
        """Return the Kaplan-Meier estimate of the survival function."""
        return ProductLimit.of(self.entry, self.time, self.event, self.weights)

    def reverse_kaplan_meier(self) -> ProductLimit:
        """Return the Kaplan-Meier estimate of the censoring distribution.

        At tied times the events come first, so they are not at risk of being censored.
        """
        time = np.where(self.event, np.nextafter(self.time, -np.inf), self.time)
        return ProductLimit.of(self.entry, time, ~self.event, self.weights)


def weighted_quantiles(values: np.ndarray, weights: np.ndarray, levels: Any) -> np.ndarray:
    """Return the smallest values that have these proportions of the weight at or below them."""
    order = np.argsort(values)
    share = np.cumsum(weights[order]) / weights.sum()
    return values[order][np.searchsorted(share[:-1], np.asarray(levels) - 1e-12)]


def censored_coverage(distribution: Any, rows: FollowUp, alpha: float) -> float:
    """Return the coverage of central intervals, from the Kaplan-Meier curve of ``F(y | entry)``."""
    levels = -np.expm1(distribution.logsf(rows.time) - log_survival(distribution, rows.entry))
    rows = FollowUp(np.full(len(levels), -np.inf), levels, rows.event, rows.weights)
    rows = rows.take(rows.weights > 0)
    if np.isnan(rows.time).any():
        return np.nan
    lower, upper = rows.kaplan_meier().before(np.nextafter([alpha / 2, 1 - alpha / 2], np.inf))
    if upper > 0 and rows.time.max() < 1 - alpha / 2:
        raise DataError(
            "Coverage cannot be estimated: no row is followed to the upper end of its interval. "
            "A larger `alpha` gives shorter intervals."
        )
    return float(lower - upper)


@dataclass(frozen=True)
class Censoring:
    """The censoring weights, as step functions that are constant on ``(knots[i - 1], knots[i]]``.

    Attributes
    ----------
    knots : ndarray
    uncensored : ndarray
        G, the probability of remaining uncensored.
    scored : ndarray
        The proportion of the observations that can be scored.
    breaks : ndarray
        The times at which everyone at risk was censored, as when all start-stop rows are split at
        one visit, between -inf and inf. An observation is scored only up to the first break after
        its entry, because nothing is known of it afterwards.
    """

    knots: np.ndarray
    uncensored: np.ndarray
    scored: np.ndarray
    breaks: np.ndarray

    @classmethod
    def of(cls, rows: FollowUp) -> "Censoring":
        curve = rows.reverse_kaplan_meier()
        breaks = np.concatenate([[-np.inf], curve.times[curve.hazards == 1], [np.inf]])
        knots = np.unique(np.maximum(np.concatenate([rows.entry, rows.time]), rows.start))
        uncensored = np.exp(curve.log_survival(if_exhausted=1.0))[curve.times.searchsorted(knots)]
        sets = AtRisk.of(knots, rows.entry, breaks[np.searchsorted(breaks, rows.entry, "right")])
        scored = np.where(sets.total(rows.weights > 0) > 0, sets.total(rows.weights), 0.0)
        return cls(knots, uncensored, scored / rows.weights.sum(), breaks)

    def step(self, times: Any, side: Any = "left") -> np.ndarray:
        """Return the step that contains each time, or with ``right`` the step just after it."""
        return np.minimum(np.searchsorted(self.knots, times, side), len(self.knots) - 1)

    def integral(self, heights: np.ndarray, times: np.ndarray) -> np.ndarray:
        """Return the integral of a step function from the start of follow-up to each time."""
        areas = np.concatenate([[0.0], np.cumsum(heights[1:] * np.diff(self.knots))])
        return np.interp(times, self.knots, areas)

    @property
    def per_scored(self) -> np.ndarray:
        """The reciprocal of ``scored``, or 0 where no observation can be scored."""
        return np.divide(1, self.scored, out=np.zeros(len(self.knots)), where=self.scored > 0)

    def row_weights(self, rows: FollowUp) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each row's G at entry, the weight of its event, and its last time scored."""
        at_entry = self.uncensored[self.step(rows.entry, "right")]
        failure = rows.event * at_entry / self.uncensored[self.step(rows.time)]
        return at_entry, failure, self.breaks[np.searchsorted(self.breaks, rows.entry, "right")]


def _survival_given_entry(distribution: Any, times: np.ndarray, at_entry: Any) -> np.ndarray:
    with np.errstate(divide="ignore"):
        return np.exp(np.minimum(distribution.logsf(times) - at_entry, 0))


def brier_rows(
    distribution: Any, rows: FollowUp, censoring: Censoring, at: np.ndarray
) -> dict[str, np.ndarray]:
    """Return, for each method, the rows' Brier losses as an array of shape (times, rows)."""
    times = at[:, None]
    at_entry, failure, last = censoring.row_weights(rows)
    survival = _survival_given_entry(distribution, times, log_survival(distribution, rows.entry))
    failed = rows.event & (rows.time <= times)
    alive = ~failed & (rows.time >= times)
    step = censoring.step(times)
    scored = np.where(censoring.scored[step] > 0, censoring.per_scored[step], np.nan)
    scored = scored * ((rows.entry < times) & (times <= last))
    return {
        method: scored * (failed * failure * survival**2 + alive * weight * (1 - survival) ** 2)
        for method, weight in zip(
            METHODS, (at_entry / censoring.uncensored[step], failure), strict=True
        )
    }


def integrated_brier_rows(
    distribution: Any, rows: FollowUp, censoring: Censoring, at: np.ndarray
) -> dict[str, np.ndarray]:
    """Return the losses of `brier_rows`, averaged from the start of follow-up to each time.

    The weights are step functions, and are integrated exactly over each cell of a grid. Only the
    survival curve is approximated, by its value at the midpoint of the cell.
    """
    knots = censoring.knots[censoring.knots <= at.max()]
    even = np.linspace(knots[0], at.max(), CELLS + 1)
    dense = np.quantile(knots, np.linspace(0, 1, CELLS + 1))
    edges = np.unique(np.concatenate([even, dense, at]))[:, None]
    at_entry, failure, last = censoring.row_weights(rows)
    entry_survival = log_survival(distribution, rows.entry)
    plain = censoring.per_scored

    def overlap(heights: np.ndarray, begin: np.ndarray, end: np.ndarray, cells: slice) -> Any:
        area = censoring.integral(heights, edges)
        upper = np.minimum(area[1:][cells], censoring.integral(heights, end))
        lower = np.maximum(area[:-1][cells], censoring.integral(heights, begin))
        return np.maximum(upper - lower, 0)

    sums = {method: np.zeros((len(at), len(failure))) for method in METHODS}
    for cells in blocks(len(edges) - 1, len(failure)):
        middle = (edges[1:][cells] + edges[:-1][cells]) / 2
        survival = _survival_given_entry(distribution, middle, entry_survival)
        failed = failure * overlap(plain, rows.time, last, cells) * survival**2
        alive = (
            at_entry * overlap(plain / censoring.uncensored, rows.entry, rows.time, cells),
            failure * overlap(plain, rows.entry, rows.time, cells),
        )
        for method, weight in zip(METHODS, alive, strict=True):
            sums[method] += (at[:, None] > middle.T) @ (failed + weight * (1 - survival) ** 2)
    length = censoring.integral(censoring.scored > 0, at)[:, None]
    return {method: total / np.where(length > 0, length, np.nan) for method, total in sums.items()}
