"""The Brier score of survival curves, weighted by the inverse probability of censoring.

With G the product-limit estimate of staying uncensored, a row that failed at T <= t has the loss
``S(t) ** 2 / G(T-)``. One that outlived t has ``(1 - S(t)) ** 2 / G(t-)`` in Graf's score, and in
the reweighted score ``(1 - S(t)) ** 2 / G(T-)`` if it ever fails and 0 if not. Under delayed entry
S and G are both conditional on entry, and the mean at t is over the rows that have entered.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from drift_formula.evaluation.scoring.follow_up import FollowUp
from drift_formula.evaluation.scoring.rules import blocks, log_survival

METHODS = ("graf", "reweighted")
CELLS = 100


@dataclass(frozen=True)
class Censoring:
    """Step functions of time, constant on each ``(knots[i - 1], knots[i]]``.

    ``uncensored`` is G and ``scored`` the share of rows that can be scored. At each of ``breaks``
    everyone at risk was censored, as where all start-stop rows are cut at one visit. Nothing is
    known after a break of the rows that entered before it, so they are scored only up to it.
    """

    knots: np.ndarray
    uncensored: np.ndarray
    scored: np.ndarray
    breaks: np.ndarray

    @classmethod
    def of(cls, rows: FollowUp) -> "Censoring":
        times, hazards = rows.hazards(of_events=False)
        breaks = np.concatenate([[-np.inf], times[hazards == 1], [np.inf]])
        knots = np.unique(np.maximum(np.concatenate([rows.entry, rows.time]), rows.start))
        product = np.cumprod(np.concatenate([[1.0], np.where(hazards == 1, 1, 1 - hazards)]))
        last_break = breaks[np.searchsorted(breaks, knots) - 1]
        scored = rows.entered_before(knots) - rows.entered_before(last_break)
        uncensored = product[np.searchsorted(times, knots)]
        return cls(knots, uncensored, scored / rows.weights.sum(), breaks)

    def step(self, times: Any, side: Any = "left") -> np.ndarray:
        """The position of the step that holds each time, or with ``right`` the one after it."""
        return np.minimum(np.searchsorted(self.knots, times, side), len(self.knots) - 1)

    def integral(self, heights: np.ndarray, times: np.ndarray) -> np.ndarray:
        """Of a step function, from the start of follow-up to each time."""
        areas = np.concatenate([[0.0], np.cumsum(heights[1:] * np.diff(self.knots))])
        return np.interp(times, self.knots, areas)

    @property
    def per_scored(self) -> np.ndarray:
        return np.divide(1, self.scored, out=np.zeros(len(self.knots)), where=self.scored > 0)

    def row_weights(self, rows: FollowUp) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """G at entry, the weight of the row's event, and the last time at which it is scored."""
        at_entry = self.uncensored[self.step(rows.entry, "right")]
        failure = rows.event * at_entry / self.uncensored[self.step(rows.time)]
        return at_entry, failure, self.breaks[np.searchsorted(self.breaks, rows.entry, "right")]


def _survival_given_entry(distribution: Any, times: np.ndarray, at_entry: Any) -> np.ndarray:
    with np.errstate(divide="ignore"):
        return np.exp(np.minimum(distribution.logsf(times) - at_entry, 0))


def brier_rows(
    distribution: Any, rows: FollowUp, censoring: Censoring, at: np.ndarray
) -> dict[str, np.ndarray]:
    """For each method, the rows' losses at each time, of shape (times, rows)."""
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
    """The same losses, averaged from the start of follow-up to each time.

    The weights, which jump, are integrated exactly over each cell of a grid. Only the survival
    curve is approximated, by its value at the cell's middle.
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
