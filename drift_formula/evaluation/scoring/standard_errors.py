"""Held-out statistics with their influence functions, standard errors and confidence intervals."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import special

INTERVAL_COLUMNS = ["estimate", "se", "lower", "upper"]


@dataclass(frozen=True)
class RowScores:
    """The observations' contributions to a score that is a ratio of weighted sums.

    The score is ``(sum(weights * total) / sum(weights * count)) ** power``, so ``count`` is 1 for a
    mean. A score of pairs, such as concordance, is a U-statistic of ``degree`` 2. An observation's
    total and count are then sums over the pairs that contain it.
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
        """Combine several folds into one score, without forming pairs across folds."""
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
        """Return the derivative of the score with respect to each row's weight."""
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
    """Return the delta-method standard error of a score, or of a difference of scores.

    ``units`` identifies the entries that are one row held out repeatedly, or one cluster. A row of
    weight w counts as w independent observations, but a cluster is one unit whatever its weight.
    """
    _, first, codes = np.unique(units, return_index=True, return_inverse=True)
    copies = np.ones(len(first)) if clustered else weights[first]
    size = copies.sum()
    if size <= 1:
        return np.nan
    sums = np.bincount(codes, weights * influence)
    return float(np.sqrt(np.sum(sums**2 / copies) * size / (size - 1)))


@dataclass(frozen=True)
class Measure:
    """A statistic, and its ``influence``: its derivative with respect to each row's weight."""

    value: float
    influence: np.ndarray

    @classmethod
    def of(cls, scores: RowScores) -> "Measure":
        return cls(scores.value, scores.influence())

    def __sub__(self, other: "Measure") -> "Measure":
        return Measure(self.value - other.value, self.influence - other.influence)

    def within(self, chosen: np.ndarray) -> "Measure":
        """Extend a statistic of the chosen rows to all rows, giving the others no influence."""
        influence = np.zeros(len(chosen))
        influence[chosen] = self.influence
        return Measure(self.value, influence)


@dataclass(frozen=True)
class Sampling:
    """The arguments of `standard_error`, and the critical value of confidence intervals."""

    weights: np.ndarray
    units: np.ndarray
    clustered: bool
    critical: float

    def error(self, measure: Measure) -> float:
        return standard_error(measure.influence, self.weights, self.units, self.clustered)

    def interval(self, measure: Measure, scale: str = "plain") -> list[float]:
        """Return the estimate, its standard error and its Wald confidence interval."""
        return wald_interval(measure.value, self.error(measure), self.critical, scale)

    def wilson_interval(
        self, measure: Measure, among: np.ndarray | None = None, trials: np.ndarray | float = 1.0
    ) -> list[float]:
        """Return a proportion, its standard error and its Wilson confidence interval.

        The interval uses the effective sample size that the standard error implies. A proportion
        of 0 or 1 implies none, so then the trials of the rows ``among`` are counted instead.
        """
        share, error, z = float(np.clip(measure.value, 0, 1)), self.error(measure), self.critical
        if error > 1e-12 and 0 < share < 1:
            size = share * (1 - share) / error**2
        else:
            chosen = slice(None) if among is None else among
            first = np.unique(self.units[chosen], return_index=True)[1]
            size = len(first) if self.clustered else (self.weights * trials)[chosen][first].sum()
        centre = (share * size + z**2 / 2) / (size + z**2)
        margin = z * math.sqrt(size * share * (1 - share) + z**2 / 4) / (size + z**2)
        lower, upper = np.clip([centre - margin, centre + margin], [0, share], [share, 1])
        return [share, error, float(lower), float(upper)]


def wald_interval(value: float, error: float, critical: float, scale: str) -> list[float]:
    """Return the `INTERVAL_COLUMNS` of a Wald interval on the plain, log or logit scale.

    A standard error of 0, as when all pairs are concordant, says nothing about other samples. The
    interval is then NaN.
    """
    steps = np.array([-critical, critical]) * (error if error > 1e-12 * abs(value) else np.nan)
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        if scale == "logit":
            ends = special.expit(special.logit(value) + steps / (value * (1 - value)))
        else:
            ends = value * np.exp(steps / value) if scale == "log" else value + steps
    return [value, error, *ends.tolist()]
