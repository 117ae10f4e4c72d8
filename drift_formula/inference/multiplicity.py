"""Confidence intervals and p-values that hold for a whole family of estimates at once."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from scipy import special
from torch import Tensor

from drift_formula.engine.device import REAL
from drift_formula.inference.coefficients import critical_value, two_sided

_DRAWS = 10_000  # which give a critical value to about 0.02
_GRID = np.linspace(0, 12, 2401)  # of |z|, fine enough for six digits of an interpolated log
_SCORES = np.linspace(-8, 8, 161)  # the nodes of the trapezoid rule for a normal expectation
_SCORE_WEIGHTS = special.softmax(-(_SCORES**2) / 2)


def largest_deviates(design: Tensor, covariance: Tensor, se: Tensor) -> Tensor:
    """Return seeded draws of the largest |z| among linear functions of normal estimates."""
    values, vectors = torch.linalg.eigh(covariance)
    root = (design[se > 0] / se[se > 0, None]) @ (vectors * values.clamp(min=0).sqrt())
    noise = torch.randn(_DRAWS, len(values), generator=torch.Generator().manual_seed(0), dtype=REAL)
    return torch.cat([(some @ root.T).abs().amax(1) for some in noise.split(500)])


@dataclass(frozen=True)
class LargestDeviate:
    """The distribution of the largest |z| of ``count`` estimates. ``tail`` is P(max > z) on a grid.

    A t statistic is taken to share its estimated variance with the others.
    """

    count: int
    tail: np.ndarray

    @classmethod
    def of_pairs(cls, levels: int) -> "LargestDeviate":
        """Return Tukey's, for all differences between independent and equally precise means."""
        below = special.ndtr(_SCORES)
        outside = special.ndtr(_SCORES - math.sqrt(2) * _GRID[:, None]) / below
        with np.errstate(divide="ignore"):
            some_outside = -np.expm1((levels - 1) * np.log1p(-outside))
        tail = levels * (below ** (levels - 1) * some_outside) @ _SCORE_WEIGHTS
        return cls(math.comb(levels, 2), tail)

    @classmethod
    def of(cls, covariance: Tensor) -> "LargestDeviate":
        """Return that of estimates with this covariance, by simulation."""
        usable = covariance.diagonal() > 0
        covariance = covariance[usable][:, usable]
        sizes, count = covariance.diagonal().sqrt(), len(covariance)
        if count < 2:
            return cls(1, 0 * _GRID)
        identity = torch.eye(count, dtype=REAL)
        draws = largest_deviates(identity, covariance / sizes.outer(sizes), identity.diagonal())
        return cls(count, 1 - np.sort(draws.numpy()).searchsorted(_GRID) / len(draws))

    def pvalues(self, statistics: np.ndarray, df: np.ndarray) -> np.ndarray:
        """Return the adjusted p-values of t statistics with these degrees of freedom."""
        return self._pvalues(statistics, df, _sigmas(df))

    def _pvalues(self, statistics: np.ndarray, df: np.ndarray, sigmas: np.ndarray) -> np.ndarray:
        logs = np.log(self.tail.clip(1e-300))
        found = (
            np.exp(np.interp(np.abs(statistics)[:, None] * sigmas, _GRID, logs)) @ _SCORE_WEIGHTS
        )
        # The p-value of one test and Bonferroni's bound it, also where the table is too coarse.
        single = two_sided(statistics, df)
        return np.minimum(found.clip(single, self.count * single), 1.0)

    def critical_values(self, alpha: float, df: np.ndarray) -> np.ndarray:
        """Return the |t| whose adjusted p-value is ``alpha``, for each of these df."""
        distinct, places = np.unique(np.nan_to_num(df, nan=1.0, posinf=1e7), return_inverse=True)
        low, high = (critical_value(level, distinct) for level in (alpha, alpha / self.count))
        sigmas = _sigmas(distinct)
        for _ in range(30):
            middle = np.sqrt(low * high)
            beyond = self._pvalues(middle, distinct, sigmas) < alpha
            low, high = np.where(beyond, low, middle), np.where(beyond, middle, high)
        return high[places]


def _sigmas(df: np.ndarray) -> np.ndarray:
    """Return the quantiles of an estimated sd over the true one at the `_SCORES`, for each df."""
    distinct, places = np.unique(np.minimum(df, 1e7), return_inverse=True)
    squares = 2 * special.gammaincinv(distinct[:, None] / 2, special.ndtr(_SCORES))
    return np.sqrt(squares / distinct[:, None])[places]
