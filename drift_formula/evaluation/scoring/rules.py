"""Scoring rules for one predictive distribution a row.

A distribution is anything that broadcasts like a frozen scipy distribution with parameters of
shape (n,).
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from scipy import integrate
from scipy.special import ndtr

from drift_formula.data.dataset import Response

BLOCK_CELLS = 2_000_000
QUADRATURE_NODES = 12
CRPS_LEVELS = ndtr(np.array([-4.5, -3, -2, -1, 0, 1, 2, 3, 4.5]))
LONGEST_EXACT_SUM = 1000


def blocks(nodes: int, rows: int) -> Iterator[slice]:
    """Slices of a grid such that no grid-by-rows array is large."""
    step = max(1, BLOCK_CELLS // max(rows, 1))
    return (slice(start, start + step) for start in range(0, nodes, step))


def _log_tail(function: Callable[..., Any], bound: np.ndarray, certain_at: float) -> np.ndarray:
    """A ``logcdf`` or ``logsf``, which is never handed an open bound."""
    finite = np.isfinite(bound)
    inside = function(np.where(finite, bound, 1.0))
    return np.where(finite, inside, np.where(bound == certain_at, 0.0, -np.inf))


def log_survival(distribution: Any, bound: np.ndarray | None) -> Any:
    """``log P(Y > bound)``, where no bound is an open one below."""
    return 0.0 if bound is None else _log_tail(distribution.logsf, bound, -np.inf)


def log_likelihood(distribution: Any, response: Response, discrete: bool) -> np.ndarray:
    """The log density of exact values and the log probability of the others, given entry."""
    lower, upper = response.lower, response.upper
    exact = lower == upper
    with np.errstate(divide="ignore", invalid="ignore"):
        above = log_survival(distribution, lower)
        by_survival = _log_difference(above, log_survival(distribution, upper))
        below = _log_tail(distribution.logcdf, upper, np.inf)
        by_cdf = _log_difference(below, _log_tail(distribution.logcdf, lower, np.inf))
        # Subtract in the nearer tail, where the two probabilities keep their digits.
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
    """The ranked probability score, or its continuous form."""
    return (_discrete_ranked if discrete else _continuous_ranked)(distribution, y)


def _continuous_ranked(distribution: Any, y: np.ndarray) -> np.ndarray:
    """CRPS, the integral of ``(F(t) - [y <= t]) ** 2``.

    It is taken by Gauss-Legendre between y and a few of each row's own quantiles. They are few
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
    """The sum over k = 0, 1, ... of ``(F(k) - [y <= k]) ** 2``."""
    last = np.nanmax(np.maximum(y, distribution.ppf(np.full(len(y), 1 - 1e-6))), initial=0)
    if last > LONGEST_EXACT_SUM:
        return _ranked_between_quantiles(distribution, y)
    support = np.arange(last + 1)[:, None]
    total = np.zeros(len(y))
    for block in blocks(len(support), len(y)):
        total += np.sum((distribution.cdf(support[block]) - (y <= support[block])) ** 2, axis=0)
    return total


def _ranked_between_quantiles(distribution: Any, y: np.ndarray) -> np.ndarray:
    """The same sum for large counts, with F taken as linear between each row's own quantiles.

    A count that holds much of the probability is a knot, and so is the count below it.
    """
    levels = ndtr(np.linspace(-5, 5, 201))[:, None]
    counts = np.vstack([np.broadcast_to(distribution.ppf(levels), (len(levels), len(y))), y])
    knots = np.sort(np.maximum(np.vstack([counts - 1, counts]), 0), axis=0)
    terms = (distribution.cdf(knots) - (y <= knots)) ** 2
    return integrate.trapezoid(terms, knots, axis=0) + (terms[0] + terms[-1]) / 2


def covered(distribution: Any, y: np.ndarray, alpha: float) -> np.ndarray:
    """1 where y is inside the closed central interval, 0 where it is not, NaN without one."""
    lower, upper = distribution.ppf(np.array([[alpha / 2], [1 - alpha / 2]]))
    return np.where(np.isnan(lower) | np.isnan(upper), np.nan, (lower <= y) & (y <= upper))
