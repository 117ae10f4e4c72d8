"""Harrell's concordance in O(n log n), with censoring, delayed entry and weights."""

import numpy as np

from drift_formula.data.dataset import Response
from drift_formula.evaluation.scoring.standard_errors import RowScores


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
    response = Response(y, y, None, y, np.ones(len(y), dtype=bool))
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
