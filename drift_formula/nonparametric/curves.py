"""Kaplan-Meier and Aalen-Johansen curves, with their standard errors and confidence intervals.

statsmodels' estimators are not used. With weights their standard error is that of the cumulative
hazard, their cumulative incidence takes no entry times, and their log-rank test takes no weights.
"""

import math
from dataclasses import dataclass

import numpy as np

from drift_formula.engine.survival.kaplan_meier import AtRisk, ProductLimit
from drift_formula.nonparametric.grouped_times import Times

INTERVAL_SCALES = ("log", "log-log", "plain")
_LEVEL = math.sqrt(np.finfo(float).eps)  # a curve this close to a level is at it, up to rounding


@dataclass(frozen=True)
class Curves:
    """One group's estimates at each time of an event or of censoring.

    There is one curve of survival, or one of cumulative incidence for each competing cause.

    Attributes
    ----------
    times : ndarray
    at_risk, censored : ndarray
        Numbers of subjects, which ignore any sampling weights.
    events : ndarray
        The same, with a row per curve.
    survival : ndarray
        The probability of being free of all events.
    values, standard_errors : ndarray
        With a row per curve.
    """

    times: np.ndarray
    at_risk: np.ndarray
    events: np.ndarray
    censored: np.ndarray
    survival: np.ndarray
    values: np.ndarray
    standard_errors: np.ndarray


def estimate(rows: Times, causes: int) -> Curves:
    """Return the cumulative incidence of each cause, or survival if there are 0 ``causes``.

    The variance of survival is Greenwood's. For incidences, and with sampling weights, it is the
    infinitesimal jackknife's.
    """
    times, places = np.unique(rows.time, return_inverse=True)
    sets = AtRisk(times, times.searchsorted(rows.entry, "right"), places + 1)
    curve = ProductLimit.on(sets, rows.cause > 0, rows.weights)
    survival, hazard = curve.survival, curve.hazards
    marks = [rows.cause == cause + 1 for cause in range(causes or 1)]
    hazards = np.array([sets.leaving(rows.weights * marked) for marked in marks]) / curve.at_risk
    before = np.append(1.0, survival[:-1])
    odds = np.divide(1, 1 - hazard, where=hazard < 1, out=0 * hazard)
    if causes or rows.sampled:
        pairs = zip(marks, hazards, strict=True)
        variances = [_jackknife(rows, sets, *pair, hazard, before, odds) for pair in pairs]
    else:
        variances = [survival**2 * np.cumsum(hazard * odds / curve.at_risk)]
    values, errors = (before * hazards).cumsum(1).clip(0, 1), np.sqrt(np.maximum(variances, 0))
    if not causes:
        values, errors = survival[None], np.where(survival > 0, errors, np.nan)
    counts = rows.counts
    events = np.array([sets.leaving(counts * marked) for marked in marks])
    censored = sets.leaving(counts * (rows.cause == 0))
    return Curves(times, sets.total(counts), events, censored, survival, values, errors)


def _jackknife(
    rows: Times,
    sets: AtRisk,
    marked: np.ndarray,
    own: np.ndarray,
    hazard: np.ndarray,
    before: np.ndarray,
    odds: np.ndarray,
) -> np.ndarray:
    """Return the infinitesimal jackknife variance of one cause's cumulative incidence F.

    It is the sum of the rows' squared influences. Let S be the survival ``before`` each time, h the
    all-cause ``hazard``, c the cause's ``own`` hazard, and d the derivative with respect to a row's
    weight. The row's influence at t is A - F(t) B, where A is the sum of S dc + F dh / (1 - h) up
    to t, and B is the sum of dh / (1 - h). While the row is at risk, A and B are differences of
    running sums that all rows share, and afterwards they are constant. Sums of their products over
    the rows therefore give the variance at every time in one pass.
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
    return np.where(incidence > 0, variance, 0.0)  # exactly 0 before the first event


def confidence_interval(
    values: np.ndarray, errors: np.ndarray, kind: str, critical: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return pointwise confidence intervals, symmetric on one of the `INTERVAL_SCALES`."""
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
    """Return when a curve first reaches a level, or the midpoint of a step that lies on it."""
    reached, passed = times[falling <= level + _LEVEL], times[falling < level - _LEVEL]
    if not len(reached):
        return math.nan
    return float(reached[0] + passed[0]) / 2 if len(passed) else float(reached[0])
