"""Calibration of held-out predictions: quantiles, curves, and slopes for censored responses.

Quantiles are checked by the probability integral transform ``F_i(Y_i)``, which is uniform if the
model is right. It is known to lie in ``(lower[i], upper[i]]``, or to equal both bounds.
"""

import math
from collections.abc import Callable

import numpy as np
import pandas as pd
from scipy import special

from drift_formula.data import prepare
from drift_formula.evaluation.held_out import ModelOf
from drift_formula.evaluation.scoring import recalibration
from drift_formula.evaluation.scoring.recalibration import EventStatus, Regression
from drift_formula.evaluation.scoring.standard_errors import Measure, RowScores, Sampling
from drift_formula.evaluation.scoring.survival import Censoring, FollowUp, weighted_quantiles
from drift_formula.evaluation.validation_predictions import Predictions
from drift_formula.exceptions import DataError, recorded_warnings
from drift_formula.inference.calibration_curve import CalibrationCurve

LEVELS = np.array([0.025, *np.arange(1, 10) / 10, 0.975])
# As a fraction of the information without censoring. With less, an estimate depends on a few
# heavily weighted rows, and neither it nor its standard error can be trusted.
_LEAST_INFORMATION = 0.1
_MOST_STEPS = 5_000  # of the EM algorithm, which converges slowly under heavy censoring

_COLUMNS = ["predicted", "observed", "se", "lower", "upper"]
_MOST_GROUPS, _GROUP_ROWS = 10, 20  # deciles of the predictions, unless they would be too small
_CURVE_ENDS = (0.01, 0.99)  # the quantiles of the predictions beyond which a curve is too uncertain
_CURVE_POINTS, _BINS = 60, 80  # enough for a curve and a histogram to look smooth
_FARTHEST = 30.0  # the largest normal score, which keeps a response of probability 0 finite

# The proportion of responses below their predicted quantile for each of `LEVELS`, or None where
# censoring leaves too little information.
Proportions = list[Measure | None]


def _below(lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
    """Return the fraction of each row's interval that is below each level, as (levels, rows)."""
    with np.errstate(divide="ignore", invalid="ignore"):
        part = ((LEVELS[:, None] - lower) / (upper - lower)).clip(0, 1)
    return np.where(upper > lower, part, upper <= LEVELS[:, None])


def uncensored_proportions(
    lower: np.ndarray, upper: np.ndarray, weights: np.ndarray
) -> Proportions:
    """Return the proportions, spreading a discrete value evenly over its interval."""
    return [Measure.of(RowScores.mean_of(part, weights)) for part in _below(lower, upper)]


def right_censored_proportions(
    levels: np.ndarray, event: np.ndarray, weights: np.ndarray
) -> Proportions:
    """Return the proportions from the Kaplan-Meier curve of the transformed responses."""
    rows = FollowUp(np.full(len(levels), -np.inf), levels, event, weights)
    censoring = Censoring.of(rows)
    followed = censoring.uncensored[censoring.step(LEVELS)] * (censoring.breaks[1] >= LEVELS)
    return [
        EventStatus.by(rows, level).observed() if share >= _LEAST_INFORMATION else None
        for level, share in zip(LEVELS, followed, strict=True)
    ]


def interval_censored_proportions(
    lower: np.ndarray, upper: np.ndarray, weights: np.ndarray
) -> Proportions:
    """Return the maximum likelihood estimates for a density that is constant between levels."""
    widths, total = np.diff(LEVELS, prepend=0, append=1), weights.sum()
    cells = np.diff(_below(lower, upper), axis=0, prepend=0, append=1).T
    ratios, masses = cells / widths, widths
    for _ in range(_MOST_STEPS):
        masses, last = masses * ((weights / (ratios @ masses)) @ ratios) / total, masses
        if np.abs(masses - last).max() < 1e-9:
            break

    def linearised(masses: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows' influences on the proportions, and the variances from one row."""
        scores = ratios * masses / (ratios @ masses)[:, None] - masses
        # With the ridge, a proportion that is not identified gets a huge variance.
        information = scores.T * weights @ scores / total + 1e-10 * np.eye(len(masses))
        slopes = np.cumsum(np.diag(masses) - np.outer(masses, masses), axis=0)[:-1]
        solved = np.linalg.solve(information, slopes.T)
        return scores @ solved / total, (slopes.T * solved).sum(0)

    known = _LEAST_INFORMATION * linearised(widths)[1] <= LEVELS * (1 - LEVELS)
    found = map(Measure, np.cumsum(masses)[:-1].tolist(), linearised(masses)[0].T)
    return [measure if usable else None for measure, usable in zip(found, known, strict=True)]


def _table(rows: list[list[float]]) -> pd.DataFrame:
    return pd.DataFrame(rows, columns=_COLUMNS, dtype=float).drop(columns="se").dropna(how="all")


def _groups(
    predicted: np.ndarray, mass: np.ndarray, interval: Callable[[np.ndarray], list[float] | None]
) -> pd.DataFrame:
    """Return the observed values by quantile group, or by prediction if there are only a few."""
    cuts = np.unique(predicted[mass > 0])
    if len(cuts) > _MOST_GROUPS:
        count = int(
            np.clip(max(np.count_nonzero(mass), mass.sum()) // _GROUP_ROWS, 2, _MOST_GROUPS)
        )
        cuts = weighted_quantiles(predicted, mass, np.arange(1, count) / count)
    codes = np.where(mass > 0, np.searchsorted(cuts, predicted), -1)
    rows = []
    for code in np.unique(codes[codes >= 0]):
        if found := interval(chosen := codes == code):
            rows.append([float(np.average(predicted[chosen], weights=mass[chosen])), *found])
    return _table(rows)


def _curve(
    predicted: np.ndarray,
    mass: np.ndarray,
    scale: str,
    regress: Callable[[np.ndarray], Regression],
    sampling: Sampling,
) -> pd.DataFrame | None:
    """Return a restricted cubic spline of the outcome in the predictions, on the link scale."""
    x = recalibration.linked(predicted, scale)
    knots = recalibration.spline_knots(x, mass)
    if len(np.unique(x[mass > 0])) <= _MOST_GROUPS or len(knots) < 3:
        return None
    found = regress(recalibration.spline(x, knots))
    if np.isnan(found.coefficients).any():
        return None
    low, high = weighted_quantiles(x, mass, _CURVE_ENDS)
    grid = np.linspace(low, high, _CURVE_POINTS)
    basis = recalibration.spline(grid, knots)
    table = _table(
        [[at, *sampling.interval(found.at(row))] for at, row in zip(grid, basis, strict=True)]
    )
    return table.apply({"logit": special.expit, "log": np.exp}.get(scale, np.positive))


def _histogram(predicted: np.ndarray, mass: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    ends = weighted_quantiles(predicted, mass, (0.001, 0.999))
    shares, edges = np.histogram(predicted, _BINS, (ends[0], ends[1]), weights=mass)
    return (edges[1:] + edges[:-1]) / 2, shares


def of_risk(
    name: str, event: EventStatus, risk: np.ndarray, sampling: Sampling
) -> CalibrationCurve:
    """Return the calibration curve of predicted risks."""

    def interval(chosen: np.ndarray) -> list[float] | None:
        group = event.take(chosen)
        # A group that was all censored before the time has no estimate.
        if not group.size.any():
            return None
        return sampling.wilson_interval(group.observed().within(chosen), chosen, event.size)

    def regress(design: np.ndarray) -> Regression:
        return recalibration.regress_events([event], [design])

    mass = event.weights * event.size
    return CalibrationCurve(
        name,
        ("predicted risk", "observed risk"),
        _groups(risk, mass, interval),
        _curve(risk, mass, "logit", regress, sampling),
        _histogram(risk, mass),
    )


def of_mean(
    name: str, y: np.ndarray, mean: np.ndarray, scale: str, sampling: Sampling
) -> CalibrationCurve:
    """Return the calibration curve of predicted means."""
    weights = sampling.weights

    def interval(chosen: np.ndarray) -> list[float]:
        found = Measure.of(RowScores.mean_of(y[chosen], weights[chosen])).within(chosen)
        return sampling.interval(found, "log" if y.min() >= 0 else "plain")

    def regress(design: np.ndarray) -> Regression:
        return recalibration.regress(design, y, np.ones(len(y)), weights, scale)

    return CalibrationCurve(
        f"mean of {name}",
        ("predicted mean", "observed mean"),
        _groups(mean, weights, interval),
        _curve(mean, weights, scale, regress, sampling),
        _histogram(mean, weights),
        probability=False,
    )


def of_quantiles(name: str, shares: Proportions, sampling: Sampling) -> CalibrationCurve:
    """Return the calibration plot of predicted quantiles."""
    pairs = zip(LEVELS, shares, strict=True)
    groups = _table([[level, *sampling.wilson_interval(share)] for level, share in pairs if share])
    axes = "level of the predicted quantile", "proportion of responses below it"
    return CalibrationCurve(f"quantiles of {name}", axes, groups)


def _slope(
    model_of: ModelOf, formula: str, rows: pd.DataFrame, sampling: Sampling, cov_type: str
) -> tuple[float, float]:
    """Return the coefficient of ``index`` and its standard error, or NaN if the fit fails.

    The index of ``rows`` has positions among the held-out rows.
    """
    # A row that several folds hold out still counts once.
    codes = np.unique(sampling.units, return_inverse=True)[1]
    repeats = 1 if sampling.clustered else np.bincount(codes)[codes]
    rows = rows.assign(weight=(sampling.weights / repeats)[rows.index], unit=codes[rows.index])
    options = {"cov_type": cov_type}
    if sampling.clustered:
        options = {"cov_type": "cluster", "groups": "unit"}
    with recorded_warnings():  # and dropped, because they are about this auxiliary model
        try:
            found = model_of(prepare(formula, rows, weights="weight")).fit(
                **options, progress=False
            )
        except DataError:
            return math.nan, math.nan
    if not found.converged:
        return math.nan, math.nan
    return found.params["index"], found.bse["index"]


def hazard_slope(model_of: ModelOf, held: Predictions, sampling: Sampling) -> tuple[float, float]:
    """Return the Cox coefficient of the predicted log hazard, stratified by fold, and its SE.

    The hazard is a time-varying covariate that is constant within periods, so the slope is 1 for
    any true model. Under proportional hazards it is the coefficient of the prognostic index.
    """
    rows, pieces = FollowUp.of(held.rows.outcomes, held.rows.weights), []
    for fold, part in enumerate(held.folds):
        places = np.arange(part.start, part.stop)
        for start, end, hazard in _periods(
            held.targets.periods, held.columns["cumhazard"][:, part]
        ):
            piece = {
                "start": rows.entry[part].clip(start),
                "stop": rows.time[part].clip(max=end),
                "event": rows.event[part] & (rows.time[part] <= end),
                "index": hazard,
                "fold": fold,
            }
            pieces.append(pd.DataFrame(piece, places).query("start < stop"))
    frame = pd.concat(pieces)
    frame = frame[np.isfinite(frame["index"])]
    # The partial likelihood reads only the order of the times.
    times = frame[["start", "stop"]].to_numpy()
    frame[["start", "stop"]] = np.unique(times, return_inverse=True)[1].reshape(times.shape)
    strata = " + strata(fold)" if len(held.folds) > 1 else ""
    formula = f"Surv(start, stop, event) | index{strata} ~ coxph"
    return _slope(model_of, formula, frame, sampling, "nonrobust")


def _periods(ends: np.ndarray, cumhazard: np.ndarray) -> list[tuple[float, float, np.ndarray]]:
    """Return each period's start, its end, and the rows' centred log hazards in it.

    A period is merged with the next if a step baseline gives some row no hazard in it, or if the
    two have the same hazard ratios.
    """
    starts, logs = list[float](), list[np.ndarray]()
    start, passed = -math.inf, np.zeros(cumhazard.shape[1])
    # A row with no hazard in the whole of follow-up has no log hazard.
    usable = (cumhazard[-1] > 0) & np.isfinite(cumhazard[-1])
    for end, reached in zip(ends, cumhazard, strict=True):
        if usable.any() and (rises := reached[usable] - passed[usable]).min() > 0:
            centred = np.full(len(usable), np.nan)
            centred[usable] = np.log(rises) - np.log(rises).mean()
            if not (logs and np.allclose(centred, logs[-1], 0, 1e-7, equal_nan=True)):
                starts.append(start)
                logs.append(centred)
            start, passed = end, reached
    if not logs:
        return [(-math.inf, math.inf, np.zeros(len(usable)))]
    return list(zip(starts, [*starts[1:], math.inf], logs, strict=True))


def latent_slope(model_of: ModelOf, held: Predictions, sampling: Sampling) -> tuple[float, float]:
    """Return the interval regression slope of the response on its prediction, and its SE.

    Both are normal scores. The prediction is how far a row's distribution lies above the median of
    all responses, and the response is that plus the quantile residual. For a normal model they are
    the mean and the response, divided by sigma.
    """
    index = -held.normal_scores("order").clip(-_FARTHEST, _FARTHEST)
    response, frame = held.rows.outcomes, pd.DataFrame({"index": index})
    for name, bound in ("lower", response.lower), ("upper", response.upper):
        scores = held.normal_scores(name).clip(-_FARTHEST, _FARTHEST)
        frame[name] = np.where(np.isfinite(bound), index + scores, np.nan)
    return _slope(model_of, "Interval(lower, upper) | index ~ normal", frame, sampling, "HC0")
