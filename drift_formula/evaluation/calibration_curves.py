"""Observed against predicted: in tenths of the predictions, and as a smooth curve."""

from collections.abc import Callable

import numpy as np
import pandas as pd
from scipy import special

from drift_formula.evaluation.scoring import recalibration
from drift_formula.evaluation.scoring.centiles import LEVELS, Shares
from drift_formula.evaluation.scoring.recalibration import EventStatus, Regression
from drift_formula.evaluation.scoring.standard_errors import Measure, RowScores, Sampling
from drift_formula.evaluation.scoring.survival import weighted_quantiles
from drift_formula.inference.calibration_curve import CalibrationCurve

_COLUMNS = ["predicted", "observed", "se", "lower", "upper"]
_MOST_GROUPS = 10
_GROUP_ROWS = 20
_CURVE_ENDS = (0.01, 0.99)
_CURVE_POINTS = 60
_BINS = 80


def _table(rows: list[list[float]]) -> pd.DataFrame:
    return pd.DataFrame(rows, columns=_COLUMNS, dtype=float).drop(columns="se").dropna(how="all")


def _groups(
    predicted: np.ndarray, mass: np.ndarray, limits: Callable[[np.ndarray], list[float] | None]
) -> pd.DataFrame:
    """A group for each distinct prediction if they are few, and otherwise groups of equal size."""
    cuts = np.unique(predicted[mass > 0])
    if len(cuts) > _MOST_GROUPS:
        count = int(
            np.clip(max(np.count_nonzero(mass), mass.sum()) // _GROUP_ROWS, 2, _MOST_GROUPS)
        )
        cuts = weighted_quantiles(predicted, mass, np.arange(1, count) / count)
    codes = np.where(mass > 0, np.searchsorted(cuts, predicted), -1)
    rows = []
    for code in np.unique(codes[codes >= 0]):
        if found := limits(chosen := codes == code):
            rows.append([float(np.average(predicted[chosen], weights=mass[chosen])), *found])
    return _table(rows)


def _curve(
    predicted: np.ndarray,
    mass: np.ndarray,
    scale: str,
    regress: Callable[[np.ndarray], Regression],
    sampling: Sampling,
) -> pd.DataFrame | None:
    """A restricted cubic spline of the predictions, on the scale of the slope."""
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


def _spread(predicted: np.ndarray, mass: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    ends = weighted_quantiles(predicted, mass, (0.001, 0.999))
    shares, edges = np.histogram(predicted, _BINS, (ends[0], ends[1]), weights=mass)
    return (edges[1:] + edges[:-1]) / 2, shares


def of_risk(
    name: str, event: EventStatus, risk: np.ndarray, sampling: Sampling
) -> CalibrationCurve:
    def limits(chosen: np.ndarray) -> list[float] | None:
        group = event.take(chosen)
        # A group that was all lost before the time has no estimate.
        if not group.size.any():
            return None
        return sampling.wilson_interval(group.observed().within(chosen), chosen, event.size)

    def regress(design: np.ndarray) -> Regression:
        return recalibration.regress_events([event], [design])

    mass = event.weights * event.size
    return CalibrationCurve(
        name,
        ("predicted risk", "observed risk"),
        _groups(risk, mass, limits),
        _curve(risk, mass, "logit", regress, sampling),
        _spread(risk, mass),
    )


def of_mean(
    name: str, y: np.ndarray, mean: np.ndarray, scale: str, sampling: Sampling
) -> CalibrationCurve:
    weights = sampling.weights

    def limits(chosen: np.ndarray) -> list[float]:
        found = Measure.of(RowScores.mean_of(y[chosen], weights[chosen])).within(chosen)
        return sampling.interval(found, "log" if y.min() >= 0 else "plain")

    def regress(design: np.ndarray) -> Regression:
        return recalibration.regress(design, y, np.ones(len(y)), weights, scale)

    return CalibrationCurve(
        f"mean of {name}",
        ("predicted mean", "observed mean"),
        _groups(mean, weights, limits),
        _curve(mean, weights, scale, regress, sampling),
        _spread(mean, weights),
        probability=False,
    )


def of_quantiles(name: str, shares: Shares, sampling: Sampling) -> CalibrationCurve:
    pairs = zip(LEVELS, shares, strict=True)
    groups = _table([[level, *sampling.wilson_interval(share)] for level, share in pairs if share])
    axes = "order of the predicted quantile", "share of responses below it"
    return CalibrationCurve(f"quantiles of {name}", axes, groups)
