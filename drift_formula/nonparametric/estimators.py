"""Kaplan-Meier and Aalen-Johansen curves, and the log-rank and Gray tests that compare them.

statsmodels' estimators are not used. With weights their standard error is that of the cumulative
hazard, their cumulative incidence takes no entry times, and their log-rank test takes no weights.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy import special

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
    cause_hazard: np.ndarray,
    hazard: np.ndarray,
    before: np.ndarray,
    odds: np.ndarray,
) -> np.ndarray:
    """Return the infinitesimal jackknife variance of one cause's cumulative incidence F.

    It is the sum of the rows' squared influences. Let S be the survival ``before`` each time, h the
    all-cause ``hazard``, c the ``cause_hazard``, and d the derivative with respect to a row's
    weight. The row's influence at t is A - F(t) B, where A is the sum of S dc + F dh / (1 - h) up
    to t, and B is the sum of dh / (1 - h). While the row is at risk, A and B are differences of
    running sums that all rows share, and afterwards they are constant. Sums of their products over
    the rows therefore give the variance at every time in one pass.
    """
    exposed, incidence = sets.total(rows.weights), np.cumsum(before * cause_hazard)
    steps = np.array([before * cause_hazard + incidence * odds * hazard, odds * hazard]) / exposed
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


def first_time_at_level(times: np.ndarray, falling: np.ndarray, level: float) -> float:
    """Return when a curve first reaches a level, or the midpoint of a step that lies on it."""
    reached, passed = times[falling <= level + _LEVEL], times[falling < level - _LEVEL]
    if not len(reached):
        return math.nan
    return float(reached[0] + passed[0]) / 2 if len(passed) else float(reached[0])


@dataclass(frozen=True)
class LogRank:
    """The log-rank test: a chi-squared ``statistic``, its ``df`` and its ``pvalue``.

    ``observed`` and ``expected`` have the events of each group, in the order of the curves.
    """

    statistic: float
    df: int
    pvalue: float
    observed: tuple[float, ...]
    expected: tuple[float, ...]


def _chi_squared(score: np.ndarray, covariance: np.ndarray) -> tuple[float, int, float]:
    """Return the statistic, df and p-value. Only groups that were at risk together add df."""
    sizes = np.sqrt(covariance.diagonal().clip(0))
    kept = sizes > 1e-7 * max(sizes.max(), 1.0)
    scaled = covariance[kept][:, kept] / np.outer(sizes[kept], sizes[kept])
    values, vectors = np.linalg.eigh(scaled)
    df = int((informed := values > 1e-9).sum())
    if not df:
        return math.nan, 0, math.nan
    statistic = float(
        (((score[kept] / sizes[kept]) @ vectors[:, informed]) ** 2 / values[informed]).sum()
    )
    return statistic, df, float(special.chdtrc(df, statistic))


def _by_group(sets: AtRisk, rows: Times, weights: np.ndarray, groups: int) -> np.ndarray:
    """Return the weight at risk with a row per group. It is exactly 0 for an empty risk set."""
    members = (1.0 * (rows.group == group) for group in range(groups))
    return np.array([sets.total(weights * each) * (sets.total(each) > 0) for each in members])


def _stratum_after_stratum(rows: Times) -> tuple[np.ndarray, np.ndarray]:
    """Return the entry and exit times as ranks on one axis, on which no two strata overlap."""
    values, ranks = np.unique(np.append(rows.entry, rows.time), return_inverse=True)
    entry, time = ranks.reshape(2, -1) + rows.stratum * len(values)
    return entry, time


def log_rank(rows: Times, groups: int, cause: int) -> LogRank:
    """Test one cause, censoring the others. With sampling weights it is the robust score test."""
    (entry, time), failed = _stratum_after_stratum(rows), rows.cause == cause
    weights = rows.weights / rows.weights.mean() if rows.sampled else rows.weights
    sets = AtRisk.of(np.unique(time[failed]), entry, time)
    exposed, events = _by_group(sets, rows, weights, groups), sets.leaving(weights * failed)
    total = exposed.sum(0)
    shares, observed = exposed / total, np.bincount(rows.group, weights * failed, groups)
    if rows.sampled:
        residuals = np.empty((groups, len(time)))
        for group, share in enumerate(shares):
            member, share_at_exit = rows.group == group, np.append(0.0, share)[sets.stop]
            expected = member * sets.accumulated(events / total) - sets.accumulated(
                share * events / total
            )
            residuals[group] = weights * (failed * (member - share_at_exit) - expected)
        covariance = residuals @ residuals.T
    else:
        spread = events * _untied(events, total)
        covariance = np.diag(shares @ spread) - (shares * spread) @ shares.T
    expected = shares @ events
    test = _chi_squared(observed - expected, covariance)
    return LogRank(*test, tuple(observed.tolist()), tuple(expected.tolist()))


def _untied(events: np.ndarray, exposed: np.ndarray) -> np.ndarray:
    """Return the hypergeometric correction of the variance for tied events."""
    return 1 - _over((events - 1).clip(0), exposed - 1)


def gray(rows: Times, groups: int, cause: int) -> tuple[float, int, float]:
    """Return Gray's (1988) test that the groups have the same cumulative incidence of a cause."""
    score, covariance = np.zeros(groups), np.zeros((groups, groups))
    for stratum in rows.split(rows.stratum):
        if (stratum.cause == cause).any():
            stratum_score, spread = _gray_score(stratum, groups, cause)
            score, covariance = score + stratum_score, covariance + spread
    return _chi_squared(score, covariance)


def _over(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return a / b, or 0 where b is 0 because no one is at risk."""
    return np.divide(a, b, where=b > 0, out=np.zeros(np.broadcast(a, b).shape))


def _gray_score(rows: Times, groups: int, cause: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the score of Gray's test in one stratum, and its covariance.

    Matrices have a row per group and a column per time. ``reach`` is Gray's h: the number in a
    group that would be under observation if no event removed any.
    """
    sets = AtRisk.of(np.unique(rows.time[rows.cause > 0]), rows.entry, rows.time)
    exposed = _by_group(sets, rows, rows.weights, groups)
    of_cause, other = (
        np.array([sets.leaving(rows.weights * (marked & (rows.group == g))) for g in range(groups)])
        for marked in (rows.cause == cause, (rows.cause > 0) & (rows.cause != cause))
    )
    curves = zip(exposed, _over(of_cause + other, exposed), strict=True)
    survival = np.array([ProductLimit(sets.times, *curve).survival for curve in curves])
    before = np.pad(survival[:, :-1], ((0, 0), (1, 0)), constant_values=1.0)
    jumps, reach, events = (
        before * _over(of_cause, exposed),
        _over(exposed, before),
        of_cause.sum(0),
    )
    candidates = reach * (1 - jumps.cumsum(1) + jumps)
    score = (of_cause - events * _over(candidates, candidates.sum(0))).sum(1)

    # The incidence that all groups share under the null hypothesis, and its hazard.
    total = reach.sum(0)
    shared = events / total
    remaining = 1 - shared.cumsum()
    hazard, covariance = _over(shared, remaining + shared), np.zeros((groups, groups))
    for group in range(groups):
        now = reach[group] * ((np.arange(groups) == group)[:, None] - reach / total)
        later = (now * hazard).sum(1, keepdims=True) - (now * hazard).cumsum(1)
        ratio = _over(remaining, survival[group])
        by_cause, by_other = now + (1 - ratio) * later, ratio * later
        cause_variance = _over(shared, reach[group]) * _untied(events, total * before[group])
        other_variance = _over(other[group], reach[group] ** 2) * _untied(
            other[group], exposed[group]
        )
        covariance += (by_cause * cause_variance) @ by_cause.T + (
            by_other * other_variance
        ) @ by_other.T
    return score, covariance
