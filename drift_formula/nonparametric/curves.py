"""Kaplan and Meier's estimate, and Aalen and Johansen's for competing causes.

statsmodels' estimators are not used. With weights theirs is the error of the cumulative hazard,
their incidence takes no entry times, and their log-rank test no weights.
"""

import math
from dataclasses import dataclass

import numpy as np

from drift_formula.nonparametric.grouped_times import Times

LIMITS = ("log", "log-log", "plain")
_LEVEL = math.sqrt(np.finfo(float).eps)  # within this, a product of fractions is on a level


@dataclass(frozen=True)
class AtRisk:
    """Each row is at risk at the ``times`` from position ``first`` up to but not at ``stop``."""

    times: np.ndarray
    first: np.ndarray
    stop: np.ndarray

    @classmethod
    def of(cls, times: np.ndarray, entry: np.ndarray, time: np.ndarray) -> "AtRisk":
        return cls(times, times.searchsorted(entry, "right"), times.searchsorted(time, "right"))

    def _sums(self, places: np.ndarray, values: np.ndarray) -> np.ndarray:
        return np.bincount(places, values, len(self.times) + 1)[1:]

    def total(self, values: np.ndarray) -> np.ndarray:
        """At each time, the sum over the rows at risk."""
        net = self._sums(self.stop, values) - self._sums(self.first, values)
        return net[::-1].cumsum()[::-1]

    def leaving(self, values: np.ndarray) -> np.ndarray:
        """At each time, the sum over the rows that are at risk for the last time."""
        return self._sums(self.stop, values)

    def along(self, steps: np.ndarray) -> np.ndarray:
        """For each row, the sum of the steps at the times when it is at risk."""
        running = np.append(0.0, steps.cumsum())
        return running[self.stop] - running[self.first]


@dataclass(frozen=True)
class Curves:
    """One group's curves at each time that a row leaves. Matrices have a row per curve.

    That is one of survival, or one of incidence for each competing cause. The counts are of
    subjects, so they ignore sampling weights.
    """

    times: np.ndarray
    at_risk: np.ndarray
    events: np.ndarray
    censored: np.ndarray
    survival: np.ndarray
    values: np.ndarray
    errors: np.ndarray


def estimate(rows: Times, causes: int) -> Curves:
    """Survival if there are 0 ``causes``. Its error is Greenwood's, unless rows were sampled."""
    times, places = np.unique(rows.time, return_inverse=True)
    sets, weights = AtRisk(times, times.searchsorted(rows.entry, "right"), places + 1), rows.weights
    marks = [rows.cause == cause + 1 for cause in range(causes or 1)]
    exposed = sets.total(weights)
    hazards = np.array([sets.leaving(weights * marked) for marked in marks]) / exposed
    # Whether all at risk failed is decided on whole rows, as sums of weights are rounded.
    all_fail = sets.total(np.ones(len(weights))) == sets.leaving(1.0 * (rows.cause > 0))
    hazard = np.where(all_fail, 1.0, hazards.sum(0))
    survival = np.cumprod(1 - hazard)
    before, odds = (
        np.append(1.0, survival[:-1]),
        np.divide(1, 1 - hazard, where=~all_fail, out=0 * hazard),
    )
    if causes or rows.sampled:
        pairs = zip(marks, hazards, strict=True)
        variances = [_jackknife(rows, sets, *pair, hazard, before, odds) for pair in pairs]
    else:
        variances = [survival**2 * np.cumsum(hazard * odds / exposed)]
    values, errors = (before * hazards).cumsum(1).clip(0, 1), np.sqrt(np.maximum(variances, 0))
    if not causes:
        values, errors = survival[None], np.where(survival > 0, errors, np.nan)
    counts = rows.counts
    events = np.array([sets.leaving(counts * marked) for marked in marks])
    censored = sets.leaving(counts * (rows.cause == 0))
    return Curves(sets.times, sets.total(counts), events, censored, survival, values, errors)


def _jackknife(
    rows: Times,
    sets: AtRisk,
    marked: np.ndarray,
    own: np.ndarray,
    hazard: np.ndarray,
    before: np.ndarray,
    odds: np.ndarray,
) -> np.ndarray:
    """The variance of one cause's incidence F, as the sum of the squares of the rows' influences.

    With S the survival ``before`` each time, h the hazard and c the cause's ``own``, a row's
    influence at t is A - F(t) B, where A sums S dc + F dh / (1 - h) up to t and B sums
    dh / (1 - h). While it is at risk these are what running sums have lost since it entered, and
    after that they are constant. So sums over rows of their products give every time at once.
    """
    exposed, incidence = sets.total(rows.weights), np.cumsum(before * own)
    steps = np.array([before * own + incidence * odds * hazard, odds * hazard]) / exposed
    running, last, failed = steps.cumsum(1), sets.stop - 1, rows.cause > 0
    at_entry = np.pad(running, ((0, 0), (1, 0)))[:, sets.first]
    jump = [before[last] * marked + (incidence * odds)[last] * failed, odds[last] * failed]
    final = at_entry - running[:, last] + np.array(jump) / exposed[last]
    squares = rows.weights**2 if rows.sampled else rows.weights

    def staying(values: np.ndarray) -> np.ndarray:
        return sets.total(squares * values) - sets.leaving(squares * values)

    count, sums = staying(np.ones(len(squares))), [*map(staying, at_entry)]

    def products(i: int, j: int) -> np.ndarray:
        gone = sets.leaving(squares * final[i] * final[j]).cumsum()
        cross = running[i] * sums[j] + running[j] * sums[i]
        return gone + staying(at_entry[i] * at_entry[j]) - cross + count * running[i] * running[j]

    variance = products(0, 0) - 2 * incidence * products(0, 1) + incidence**2 * products(1, 1)
    return np.where(incidence > 0, variance, 0.0)  # and not what rounding leaves of the sums


def band(
    values: np.ndarray, errors: np.ndarray, kind: str, critical: float
) -> tuple[np.ndarray, np.ndarray]:
    """Pointwise limits, between 0 and 1."""
    margin = critical * errors
    with np.errstate(all="ignore"):
        if kind == "plain":
            ends = values - margin, values + margin
        elif kind == "log":
            ends = values * np.exp(-margin / values), values * np.exp(margin / values)
        else:
            power = np.exp(-margin / (values * np.log(values)))
            ends = values**power, values ** (1 / power)
    certain = (errors == 0) | ((values == 1) & (kind == "log-log"))
    lower, upper = (np.where(certain, values, end).clip(0, 1) for end in ends)
    return lower, upper


def crossing(times: np.ndarray, falling: np.ndarray, level: float) -> float:
    """When a curve first reaches a level. If it rests there and then falls, midway between."""
    reached, passed = times[falling <= level + _LEVEL], times[falling < level - _LEVEL]
    if not len(reached):
        return math.nan
    return float(reached[0] + passed[0]) / 2 if len(passed) else float(reached[0])
