"""Scoring rules and Harrell's concordance, and which of them apply to each kind of response.

A distribution is anything that broadcasts like a frozen scipy distribution with parameters of
shape (n,).
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy
from scipy.special import ndtr

from drift_formula.data.dataset import Response
from drift_formula.evaluation.scoring.standard_errors import RowScores

BLOCK_CELLS = 2_000_000  # in one array of grid points by rows, which bounds the memory
# The CRPS is integrated with so many nodes between consecutive quantiles of these levels.
QUADRATURE_NODES = 12
CRPS_LEVELS = ndtr(np.array([-4.5, -3, -2, -1, 0, 1, 2, 3, 4.5]))
LONGEST_EXACT_SUM = 1000  # beyond this count, interpolating the cdf is cheaper than summing it


@dataclass(frozen=True)
class Categorical:
    """Distributions on 0, 1, 2, ..., with a row of class ``probabilities`` per observation."""

    probabilities: np.ndarray
    discrete = True

    @classmethod
    def of(cls, distribution: Any) -> "Categorical":
        """Convert a fitted ordinal or binary distribution, whatever numbers its levels have."""
        return cls(distribution.pmf(np.asarray(distribution.levels)[:, None]).T)

    @classmethod
    def predicted(cls, results: Any, frame: Any, uncertainty: bool) -> "Categorical":
        """Return the predictions of a model whose response has levels."""
        return cls(results.predict(frame, "probabilities", uncertainty=uncertainty).to_numpy())

    def cdf(self, k: Any) -> np.ndarray:
        return self._total(np.less_equal, k)

    def logcdf(self, k: Any) -> np.ndarray:
        return np.log(self.cdf(k))

    def logsf(self, k: Any) -> np.ndarray:
        return np.log(self._total(np.greater, k))

    def pmf(self, k: Any) -> np.ndarray:
        return self._total(np.equal, k)

    def logpmf(self, k: Any) -> np.ndarray:
        return np.log(self.pmf(k))

    def ppf(self, level: Any) -> np.ndarray:
        below = np.cumsum(self.probabilities, axis=1)[:, :-1] < np.asarray(level)[..., None]
        return below.sum(axis=-1)

    def mean(self) -> np.ndarray:
        return self.probabilities @ np.arange(self.probabilities.shape[1])

    def brier(self, y: np.ndarray) -> np.ndarray:
        """Return each observation's squared error, summed over the indicators of the classes."""
        return 1 - 2 * self.pmf(y) + np.square(self.probabilities).sum(axis=1)

    def accuracy(self, y: np.ndarray) -> np.ndarray:
        """Return whether the most probable class was observed. Tied classes share the credit."""
        best = self.probabilities > self.probabilities.max(axis=1, keepdims=True) - 1e-9
        return Categorical(best / best.sum(axis=1, keepdims=True).clip(1)).pmf(y)

    def _total(self, relation: np.ufunc, k: Any) -> np.ndarray:
        chosen = relation(np.arange(self.probabilities.shape[1]), np.asarray(k)[..., None])
        return np.sum(self.probabilities * chosen, axis=-1)


def blocks(nodes: int, rows: int) -> Iterator[slice]:
    """Return slices of a grid that are small enough to evaluate for all rows at once."""
    step = max(1, BLOCK_CELLS // max(rows, 1))
    return (slice(start, start + step) for start in range(0, nodes, step))


def _log_tail(function: Callable[..., Any], bound: np.ndarray, certain_at: float) -> np.ndarray:
    """Evaluate a ``logcdf`` or ``logsf`` without passing it an infinite bound."""
    finite = np.isfinite(bound)
    inside = function(np.where(finite, bound, 1.0))
    return np.where(finite, inside, np.where(bound == certain_at, 0.0, -np.inf))


def log_survival(distribution: Any, bound: np.ndarray | None) -> Any:
    """Return ``log P(Y > bound)``, which is 0 if there is no bound."""
    return 0.0 if bound is None else _log_tail(distribution.logsf, bound, -np.inf)


def log_likelihood(distribution: Any, response: Response, discrete: bool) -> np.ndarray:
    """Return each observation's log-likelihood, allowing for censoring and delayed entry."""
    lower, upper = response.lower, response.upper
    exact = lower == upper
    with np.errstate(divide="ignore", invalid="ignore"):
        above = log_survival(distribution, lower)
        by_survival = _log_difference(above, log_survival(distribution, upper))
        below = _log_tail(distribution.logcdf, upper, np.inf)
        by_cdf = _log_difference(below, _log_tail(distribution.logcdf, lower, np.inf))
        # Subtracting in the nearer tail avoids cancellation.
        values = np.where(above < np.log(0.5), by_survival, by_cdf)
        if exact.any():
            values = np.where(exact, distribution.logpdf(np.where(exact, lower, 1.0)), values)
        if discrete:
            # Far in a tail scipy's logcdf and logsf underflow long before its logpmf does.
            seen = response.observed
            values = np.where(seen, distribution.logpmf(np.where(seen, response.value, 0)), values)
        return values - log_survival(distribution, response.entry)


def _log_difference(larger: np.ndarray, smaller: np.ndarray) -> np.ndarray:
    return np.where(np.isneginf(larger), larger, larger + np.log(-np.expm1(smaller - larger)))


def ranked(distribution: Any, y: np.ndarray, discrete: bool) -> np.ndarray:
    """Return each observation's ranked probability score, or its CRPS if it is continuous."""
    return (_discrete_ranked if discrete else _continuous_ranked)(distribution, y)


def _continuous_ranked(distribution: Any, y: np.ndarray) -> np.ndarray:
    """Return the CRPS, which is the integral of ``(F(t) - [y <= t]) ** 2``.

    It uses Gauss-Legendre quadrature between y and a few of each row's quantiles. They are few
    because a mixture's quantile costs as much as dozens of values of its cdf.
    """
    quantiles = np.broadcast_to(distribution.ppf(CRPS_LEVELS[:, None]), (len(CRPS_LEVELS), len(y)))
    knots = np.sort(np.vstack([quantiles, y]), axis=0)
    nodes, masses = np.polynomial.legendre.leggauss(QUADRATURE_NODES)
    total = np.zeros(len(y))
    for start, half in zip(knots, np.diff(knots, axis=0) / 2, strict=False):
        for block in blocks(QUADRATURE_NODES, len(y)):
            below = distribution.cdf(start + half * (nodes[block, None] + 1))
            total += half * (masses[block] @ (below - (y <= start)) ** 2)
    return total


def _discrete_ranked(distribution: Any, y: np.ndarray) -> np.ndarray:
    """Return the sum over k = 0, 1, ... of ``(F(k) - [y <= k]) ** 2``."""
    last = np.nanmax(np.maximum(y, distribution.ppf(np.full(len(y), 1 - 1e-6))), initial=0)
    if last > LONGEST_EXACT_SUM:
        return _ranked_between_quantiles(distribution, y)
    # Adding up probabilities is much cheaper than evaluating the cdf at every count.
    counts, below = np.arange(1, last + 1)[:, None], distribution.cdf(np.zeros((1, 1)))
    total = (below[0] - (y <= 0)) ** 2
    for block in blocks(len(counts), len(y)):
        below = below[-1] + np.cumsum(distribution.pmf(counts[block]), axis=0)
        total += np.sum((below - (y <= counts[block])) ** 2, axis=0)
    return total


def _ranked_between_quantiles(distribution: Any, y: np.ndarray) -> np.ndarray:
    """Return that sum for large counts, interpolating F linearly between each row's quantiles.

    A count that holds much of the probability is a knot, and so is the count below it.
    """
    levels = ndtr(np.linspace(-5, 5, 201))[:, None]
    counts = np.vstack([np.broadcast_to(distribution.ppf(levels), (len(levels), len(y))), y])
    knots = np.sort(np.maximum(np.vstack([counts - 1, counts]), 0), axis=0)
    terms = (distribution.cdf(knots) - (y <= knots)) ** 2
    return scipy.integrate.trapezoid(terms, knots, axis=0) + (terms[0] + terms[-1]) / 2


def covered(distribution: Any, y: np.ndarray, alpha: float) -> np.ndarray:
    """Return 1 where y is in the closed central interval, 0 where not, and NaN if there is none."""
    lower, upper = distribution.ppf(np.array([[alpha / 2], [1 - alpha / 2]]))
    return np.where(np.isnan(lower) | np.isnan(upper), np.nan, (lower <= y) & (y <= upper))


def concordant_pairs(prediction: np.ndarray, response: Response, weights: np.ndarray) -> RowScores:
    """Return, for each row, the weights of its concordant pairs and of its comparable pairs.

    Row i is known to be below row j if it ended before j's lower bound, or at that bound when j is
    censored there, and if j had entered by then. Tied predictions count as half concordant.
    """
    if np.isnan(prediction).any():
        return RowScores.mean_of(np.full(len(weights), np.nan), weights)
    entry = np.full(len(weights), -np.inf) if response.entry is None else response.entry
    bounds = np.stack([response.upper, response.lower, entry])
    # Doubled ranks leave an odd number for "just after", where censored rows and entries stand.
    end, reached, entered = 2 * np.unique(bounds, return_inverse=True)[1].reshape(bounds.shape)
    reached = reached + (response.lower < response.upper)
    entered = entered + 1
    rank = np.unique(prediction, return_inverse=True)[1]

    # Rows that have not entered are among those that have not ended, so they are subtracted.
    above = _later(reached, end, rank, weights)
    below = _later(-end, -reached, rank.max() - rank, weights)
    if response.entry is not None:
        above -= _later(entered, end, rank, weights)
        below -= _later(-end, -entered, rank.max() - rank, weights)
    total, count = above + below
    return RowScores(total, count, weights, degree=2)


def concordant_trials(
    mean: np.ndarray, successes: np.ndarray, trials: np.ndarray, weights: np.ndarray
) -> RowScores:
    """Return the area under the ROC curve of the individual trials of binomial observations."""
    # Single precision restores the ties that multiplying by unequal trials and dividing broke.
    probability = (mean / trials).astype(np.float32)
    return concordant_classes(probability, successes, trials - successes, weights)


def concordant_classes(
    risk: np.ndarray, cases: np.ndarray, controls: np.ndarray, weights: np.ndarray
) -> RowScores:
    """Return the area under the ROC curve, where each row counts for so many cases and controls."""
    y, counts = np.repeat([0.0, 1.0], len(risk)), np.stack([controls, cases])
    response = Response.uncensored(y)
    pairs = concordant_pairs(np.tile(risk, 2), response, (counts * weights).ravel())
    total, count = (np.sum(counts * v.reshape(2, -1), axis=0) for v in (pairs.total, pairs.count))
    return RowScores(total, count, weights, degree=2)


def _later(
    times: np.ndarray, cutoffs: np.ndarray, rank: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Return the weight with a time after each row's cutoff: that ranked above it, and all."""
    order = np.argsort(-times)
    stops = np.searchsorted(-times[order], -cutoffs)
    everything = np.concatenate([[0.0], np.cumsum(weights[order])])[stops]
    lower, tied = _weight_below_and_at(rank[order], weights[order], stops, rank)
    return np.stack([everything - lower - tied / 2, everything])


def _weight_below_and_at(
    ranks: np.ndarray, weights: np.ndarray, stops: np.ndarray, queries: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the weights of the first ``stop`` rows with a rank below and equal to each query.

    This uses a wavelet matrix. The rows are stably partitioned by each bit of their rank in turn,
    and every query follows the range of rows whose bits agree with its own so far.
    """
    below, starts = np.zeros(len(stops)), np.zeros_like(stops)
    for bit in reversed(range(int(ranks.max()).bit_length())):
        clear = (ranks >> bit) & 1 == 0
        count = np.concatenate([[0], np.cumsum(clear)])
        mass = np.concatenate([[0.0], np.cumsum(weights * clear)])
        higher = (queries >> bit) & 1 == 1
        below += higher * (mass[stops] - mass[starts])
        starts, stops = (
            np.where(higher, count[-1] + edge - count[edge], count[edge])
            for edge in (starts, stops)
        )
        order = np.concatenate([np.flatnonzero(clear), np.flatnonzero(~clear)])
        ranks, weights = ranks[order], weights[order]
    mass = np.concatenate([[0.0], np.cumsum(weights)])
    return below, mass[stops] - mass[starts]
