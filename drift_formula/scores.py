"""Scores of predictions against observations.

A ``distribution`` is ``results.distribution(newdata)`` or a frozen scipy distribution, with one row
per observation. For ordered classes it may be a table of probabilities with a column per level.
Arguments are matched by position. ``weights`` are frequencies: a weight of 2 counts the row twice.
A prediction that is NaN makes the score NaN.
"""

from collections.abc import Callable
from typing import Any, Literal

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from drift_formula.data.rounding import with_tied_times
from drift_formula.evaluation.scoring import rules
from drift_formula.evaluation.scoring.arguments import (
    Observations,
    as_distribution,
    category_numbers,
    numbers,
)
from drift_formula.evaluation.scoring.rules import concordant_pairs
from drift_formula.evaluation.scoring.survival import (
    METHODS,
    Censoring,
    FollowUp,
    brier_rows,
    censored_coverage,
    integrated_brier_rows,
)
from drift_formula.exceptions import DataError
from drift_formula.limits import check_predictions

__all__ = ["brier", "concordance", "coverage", "crps", "ibs", "log_score", "rmse", "rps"]


def log_score(
    distribution: Any,
    y: ArrayLike,
    event: ArrayLike | None = None,
    *,
    entry: ArrayLike | None = None,
    weights: ArrayLike | None = None,
) -> float:
    """The mean log density, or log probability, of the observations. Higher is better.

    Parameters
    ----------
    distribution : distribution or table of class probabilities
    y : array_like
        The outcomes: numbers, durations or an ordered categorical.
    event : array_like, optional
        0 where ``y`` is right-censored. Such a row scores ``log P(Y > y)``.
    entry : array_like, optional
        Times of delayed entry, on which each row's score is conditional.
    weights : array_like, optional

    Examples
    --------
    >>> from scipy import stats
    >>> log_score(stats.expon(), [1.0, 3.0], event=[1, 0])
    -2.0
    """
    distribution, discrete, y = as_distribution(distribution, y)
    seen = Observations.of(y, weights, event, entry, discrete)
    return float(seen.mean(rules.log_likelihood(distribution, seen.response, discrete)))


def crps(distribution: Any, y: ArrayLike, *, weights: ArrayLike | None = None) -> float:
    """The mean continuous ranked probability score, in the units of ``y``. Lower is better.

    For a discrete distribution it is `rps`. For censored times use `ibs`, which is the same
    integral up to a horizon, divided by its length.

    Parameters
    ----------
    distribution : distribution
    y : array_like
        Uncensored outcomes.
    weights : array_like, optional

    Examples
    --------
    >>> from scipy import stats
    >>> round(crps(stats.norm(), [0.0]), 4)
    0.2337
    """
    distribution, discrete, y = as_distribution(distribution, y)
    seen = Observations.of(y, weights, discrete=discrete)
    return float(seen.mean(rules.ranked(distribution, seen.response.value, discrete)))


def rps(distribution: Any, y: ArrayLike, *, weights: ArrayLike | None = None) -> float:
    """The mean ranked probability score of classes or counts. Lower is better.

    It is the sum over levels k of ``(P(Y <= k) - [y <= k]) ** 2``, not divided by their number.
    With two classes it is the Brier score.

    Parameters
    ----------
    distribution : discrete distribution or table of class probabilities
    y : array_like
        An ordered categorical, or positions or counts 0, 1, 2, ...
    weights : array_like, optional

    Examples
    --------
    >>> rps([[0.5, 0.25, 0.25]], [1])
    0.3125
    """
    if not as_distribution(distribution, y)[1]:
        raise DataError("`rps` scores discrete distributions. For a continuous one use `crps`.")
    return crps(distribution, y, weights=weights)


def rmse(prediction: ArrayLike, y: ArrayLike, *, weights: ArrayLike | None = None) -> float:
    """The root mean squared error of point predictions. Lower is better.

    Parameters
    ----------
    prediction : array_like or distribution
        For a distribution the mean is used.
    y : array_like
        Uncensored outcomes.
    weights : array_like, optional

    Examples
    --------
    >>> rmse([1.0, 5.0], [3.0, 3.0])
    2.0
    """
    seen = Observations.of(category_numbers(y), weights)
    errors = _points(prediction, "mean", len(seen.weights)) - seen.response.value
    return float(np.sqrt(seen.mean(errors**2)))


def coverage(
    distribution: Any,
    y: ArrayLike,
    event: ArrayLike | None = None,
    *,
    alpha: float = 0.05,
    entry: ArrayLike | None = None,
    weights: ArrayLike | None = None,
) -> float:
    """The proportion of observations inside their central ``1 - alpha`` prediction interval.

    Intervals include their ends, so those of a discrete distribution cover more than ``1 - alpha``.

    Parameters
    ----------
    distribution : distribution or table of class probabilities
    y : array_like
    event : array_like, optional
        0 where ``y`` is right-censored. Coverage is then estimated from the Kaplan-Meier curve of
        the rows' ``P(Y <= y)``, which needs some follow-up beyond the upper end of the interval.
    alpha : float, default 0.05
    entry : array_like, optional
        Times of delayed entry, on which each row's interval is conditional.
    weights : array_like, optional

    Examples
    --------
    >>> from scipy import stats
    >>> coverage(stats.norm(), [-1.0, 0.0, 1.5, 2.5])
    0.75
    """
    if not 0 < alpha < 1:
        raise ValueError(f"`alpha` must be between 0 and 1, but is {alpha}.")
    distribution, discrete, y = as_distribution(distribution, y)
    seen = Observations.of(y, weights, event, entry, discrete)
    if entry is None and seen.response.observed.all():
        return float(seen.mean(rules.covered(distribution, seen.response.value, alpha)))
    if discrete:
        raise DataError(
            "Coverage under censoring or delayed entry needs a continuous distribution."
        )
    rows = FollowUp.of(with_tied_times(seen.response), seen.weights)
    return censored_coverage(distribution, rows, alpha)


def concordance(
    prediction: ArrayLike,
    y: ArrayLike,
    event: ArrayLike | None = None,
    *,
    entry: ArrayLike | None = None,
    weights: ArrayLike | None = None,
) -> float:
    """Harrell's C: the proportion of comparable pairs that the predictions order correctly.

    Higher is better, and 0.5 is chance. Tied predictions count half, and tied outcomes are not
    compared. For two classes it is the area under the ROC curve.

    Parameters
    ----------
    prediction : array_like or distribution
        Larger values predict a larger ``y``, so negate a log hazard. For a distribution the median
        is used, or the mean if it is discrete.
    y : array_like
    event : array_like, optional
        0 where ``y`` is right-censored.
    entry : array_like, optional
        Times of delayed entry. An event is compared only with rows that had entered.
    weights : array_like, optional

    Examples
    --------
    >>> concordance([1.0, 3.0, 2.0], [5.0, 6.0, 7.0], event=[1, 0, 1])
    1.0
    """
    seen = Observations.of(y, weights, event, entry)
    discrete = hasattr(prediction, "logcdf") and as_distribution(prediction, y)[1]
    points = _points(prediction, "mean" if discrete else "median", len(seen.weights))
    points = np.where(seen.weights > 0, points, 0)
    return concordant_pairs(points, with_tied_times(seen.response), seen.weights).value


def brier(
    distribution: Any,
    y: ArrayLike,
    event: ArrayLike | None = None,
    *,
    at: ArrayLike | None = None,
    method: Literal["graf", "reweighted"] = "graf",
    entry: ArrayLike | None = None,
    weights: ArrayLike | None = None,
) -> Any:
    """The Brier score of survival curves at given times. Lower is better.

    Censoring must be independent of the covariates. Its distribution is estimated from these rows.

    Parameters
    ----------
    distribution : distribution
    y : array_like
        Times of event or censoring.
    event : array_like, optional
        0 where ``y`` is right-censored.
    at : float or array_like, optional
        By default the quartiles of ``y``.
    method : {"graf", "reweighted"}
        Graf's score uses every row for as long as it is followed. The reweighted score uses only
        rows with an event, so it says nothing about those who survive beyond the study.
    entry : array_like, optional
        Times of delayed entry. A row is scored once it has entered, conditionally on its entry.
    weights : array_like, optional

    Returns
    -------
    float or Series
        A number if ``at`` is one, else a Series indexed by time.

    Examples
    --------
    >>> from scipy import stats
    >>> brier(stats.uniform(0, 8), [1.0, 3.0, 5.0, 7.0], [1, 0, 1, 1], at=4)
    0.25
    """
    seen = Observations.of(y, weights, event, entry)
    return _at_times(brier_rows, as_distribution(distribution, y)[0], seen, at, method)


def ibs(
    distribution: Any,
    y: ArrayLike,
    event: ArrayLike | None = None,
    *,
    at: ArrayLike | None = None,
    method: Literal["graf", "reweighted"] = "graf",
    entry: ArrayLike | None = None,
    weights: ArrayLike | None = None,
) -> Any:
    """The integrated Brier score: the average of `brier` from time 0 up to each of ``at``.

    Parameters
    ----------
    distribution, y, event, at, method, entry, weights
        As for `brier`. With delayed entry the average starts at the first entry.

    Returns
    -------
    float or Series
        A number if ``at`` is one, else a Series indexed by time.

    Examples
    --------
    >>> from scipy import stats
    >>> round(ibs(stats.uniform(0, 8), [1.0, 3.0, 5.0, 7.0], [1, 0, 1, 1], at=4), 3)
    0.154
    """
    seen = Observations.of(y, weights, event, entry)
    return _at_times(integrated_brier_rows, as_distribution(distribution, y)[0], seen, at, method)


def _at_times(
    losses: Callable[..., dict[str, np.ndarray]],
    distribution: Any,
    seen: Observations,
    at: Any,
    method: str,
) -> Any:
    if method not in METHODS:
        raise ValueError(f"`method` must be 'graf' or 'reweighted', but is {method!r}.")
    single = at is not None and np.ndim(at) == 0
    asked = None if at is None else numbers([at] if single else at, "at")
    rows = FollowUp.of(with_tied_times(seen.response, () if asked is None else asked), seen.weights)
    present = rows.take(seen.weights > 0)
    times = present.horizons(asked)
    check_predictions(len(seen.weights), len(METHODS) * len(times))
    values = seen.mean(losses(distribution, rows, Censoring.of(present), times)[method])
    return float(values[0]) if single else pd.Series(values, pd.Index(times, name="time"))


def _points(prediction: Any, summary: str, rows: int) -> np.ndarray:
    if hasattr(prediction, "logcdf"):
        prediction = getattr(prediction, summary)()
    return numbers(
        np.full(rows, prediction) if np.ndim(prediction) == 0 else prediction, "prediction", rows
    )
