"""A table of class probabilities as a distribution on the levels' positions."""

from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Categorical:
    """``probabilities`` has a row per observation and a column per level, in order."""

    probabilities: np.ndarray
    discrete = True

    @classmethod
    def of(cls, distribution: Any) -> "Categorical":
        """A fitted ordinal or binary distribution, whose ``levels`` need not be 0, 1, 2, ..."""
        return cls(distribution.pmf(np.asarray(distribution.levels)[:, None]).T)

    def cdf(self, k: Any) -> np.ndarray:
        return self._total(np.less_equal, k)

    def logcdf(self, k: Any) -> np.ndarray:
        return np.log(self.cdf(k))

    def logsf(self, k: Any) -> np.ndarray:
        return np.log(self._total(np.greater, k))

    def logpmf(self, k: Any) -> np.ndarray:
        return np.log(self._total(np.equal, k))

    def ppf(self, level: Any) -> np.ndarray:
        below = np.cumsum(self.probabilities, axis=1)[:, :-1] < np.asarray(level)[..., None]
        return below.sum(axis=-1)

    def mean(self) -> np.ndarray:
        return self.probabilities @ np.arange(self.probabilities.shape[1])

    def _total(self, relation: np.ufunc, k: Any) -> np.ndarray:
        chosen = relation(np.arange(self.probabilities.shape[1]), np.asarray(k)[..., None])
        return np.sum(self.probabilities * chosen, axis=-1)
