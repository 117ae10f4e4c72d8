"""A score as a sum over rows, from which its value and its standard error both follow."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np


@dataclass(frozen=True)
class RowScores:
    """The score is ``(sum(w * total) / sum(w * count)) ** power``, with w the rows' weights.

    ``count`` is 1 for a plain mean. A score of pairs has ``degree`` 2: a row's total and count are
    then sums over the pairs that it is in.
    """

    total: np.ndarray
    count: np.ndarray
    weights: np.ndarray
    degree: int = 1
    power: float = 1.0

    @classmethod
    def mean_of(cls, values: np.ndarray, weights: np.ndarray, power: float = 1.0) -> "RowScores":
        return cls(np.asarray(values, dtype=float), np.ones(len(weights)), weights, power=power)

    @classmethod
    def pooled(cls, parts: Sequence["RowScores"]) -> "RowScores":
        """The rows of several folds as one score. No pair spans two folds."""
        return replace(
            parts[0],
            total=np.concatenate([part.total for part in parts]),
            count=np.concatenate([part.count for part in parts]),
            weights=np.concatenate([part.weights for part in parts]),
        )

    @property
    def value(self) -> float:
        return float(self._ratio() ** self.power)

    def influence(self) -> np.ndarray:
        """The derivative of the value with respect to each row's weight."""
        ratio = self._ratio()
        with np.errstate(invalid="ignore", divide="ignore"):
            slope = self.degree * self.power * ratio ** (self.power - 1)
            return slope * (self.total - ratio * self.count) / (self.weights @ self.count)

    def _ratio(self) -> np.floating:
        with np.errstate(invalid="ignore"):
            return (self.weights @ self.total) / (self.weights @ self.count)


def standard_error(
    influence: np.ndarray, weights: np.ndarray, units: np.ndarray, clustered: bool = False
) -> float:
    """The delta-method standard error of a score, or of a difference of scores.

    ``units`` says which entries are the same row held out again, or the same cluster. A row of
    weight w is w independent rows, whereas a cluster is one unit whatever its weight.
    """
    _, first, codes = np.unique(units, return_index=True, return_inverse=True)
    copies = np.ones(len(first)) if clustered else weights[first]
    size = copies.sum()
    if size <= 1:
        return np.nan
    sums = np.bincount(codes, weights * influence)
    return float(np.sqrt(np.sum(sums**2 / copies) * size / (size - 1)))
