"""A statistic of held-out rows with each row's influence on it, and the limits that follow."""

import math
from dataclasses import dataclass

import numpy as np
from scipy import special

from drift_formula.evaluation.scoring.row_scores import RowScores, standard_error

LIMITS = ["estimate", "se", "lower", "upper"]


@dataclass(frozen=True)
class Measure:
    """``influence`` is the derivative of the value with respect to each row's weight."""

    value: float
    influence: np.ndarray

    @classmethod
    def of(cls, scores: RowScores) -> "Measure":
        return cls(scores.value, scores.influence())

    def __sub__(self, other: "Measure") -> "Measure":
        return Measure(self.value - other.value, self.influence - other.influence)

    def within(self, chosen: np.ndarray) -> "Measure":
        """A measure of the marked rows, as one of all rows."""
        influence = np.zeros(len(chosen))
        influence[chosen] = self.influence
        return Measure(self.value, influence)


@dataclass(frozen=True)
class Sampling:
    """How the rows were drawn, as `standard_error` takes it, and the limits' critical value."""

    weights: np.ndarray
    units: np.ndarray
    clustered: bool
    critical: float

    def error(self, measure: Measure) -> float:
        return standard_error(measure.influence, self.weights, self.units, self.clustered)

    def limits(self, measure: Measure, scale: str = "plain") -> list[float]:
        return normal_limits(measure.value, self.error(measure), self.critical, scale)

    def share_limits(
        self, measure: Measure, among: np.ndarray | None = None, trials: np.ndarray | float = 1.0
    ) -> list[float]:
        """Wilson's, at the number of rows that would give this error.

        A share of 0 or 1 has no error to go by, so there the rows ``among`` are counted,
        with their trials.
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


def normal_limits(value: float, error: float, critical: float, scale: str) -> list[float]:
    """The columns `LIMITS`, set on the ``plain``, ``log`` or ``logit`` scale.

    An error of 0, as when every pair is in order, says nothing of other samples: it has no limits.
    """
    steps = np.array([-critical, critical]) * (error if error > 1e-12 * abs(value) else np.nan)
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        if scale == "logit":
            ends = special.expit(special.logit(value) + steps / (value * (1 - value)))
        else:
            ends = value * np.exp(steps / value) if scale == "log" else value + steps
    return [value, error, *ends.tolist()]
