"""Regressions of what happened on what was predicted: calibration slopes and curves."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import interpolate, special

from drift_formula.evaluation.scoring.event_status import EventStatus
from drift_formula.evaluation.scoring.follow_up import weighted_quantiles
from drift_formula.evaluation.scoring.measures import Measure

_KNOTS = (0.05, 0.35, 0.65, 0.95)  # Harrell's, for a restricted cubic spline
_NEAREST = 1e-12  # to 0 or 1 that a prediction is taken to be


@dataclass(frozen=True)
class Regression:
    """``influence`` has a row for each row and a column for each coefficient. NaN if no optimum."""

    coefficients: np.ndarray
    influence: np.ndarray

    def at(self, columns: np.ndarray) -> Measure:
        return Measure(float(columns @ self.coefficients), self.influence @ columns)

    @property
    def slope(self) -> Measure:
        """The last coefficient."""
        return Measure(float(self.coefficients[-1]), self.influence[:, -1])


def linked(values: np.ndarray, scale: str) -> np.ndarray:
    if scale == "logit":
        return special.logit(values.clip(_NEAREST, 1 - _NEAREST))
    return np.log(values.clip(_NEAREST)) if scale == "log" else values


def regress(
    design: np.ndarray, y: np.ndarray, size: np.ndarray, weights: np.ndarray, scale: str
) -> Regression:
    """The generalised linear model whose canonical link is ``scale``, of means of ``size``."""
    from statsmodels.genmod import families
    from statsmodels.genmod.generalized_linear_model import GLM

    family = {"logit": families.Binomial, "log": families.Poisson}.get(scale, families.Gaussian)()
    failed = Regression(np.full(design.shape[1], np.nan), np.full(design.shape, np.nan))
    used, mass = size > 0, size * weights
    if used.sum() <= design.shape[1] or np.linalg.matrix_rank(design[used]) < design.shape[1]:
        return failed
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        found = GLM(y[used], design[used], family, var_weights=mass[used] / mass.mean()).fit()
        mean = family.fitted(design @ found.params)
    information = design.T * (mass * family.variance(mean)) @ design
    influence = design * (size * (y - mean))[:, None] @ np.linalg.pinv(information, 1e-15)
    # Under separation the deviance settles, while each Newton step still moves some row by about 1.
    if scale != "plain" and not np.abs(design[used] @ (weights @ influence)).max() < 0.1:
        return failed
    return Regression(found.params, influence)


def regress_events(events: Sequence[EventStatus], designs: Sequence[np.ndarray]) -> Regression:
    """One logistic regression of several events of the same rows, each with its own design."""
    cases = np.concatenate([event.cases for event in events])
    size = cases + np.concatenate([event.controls for event in events])
    shares = np.divide(cases, size, out=np.zeros(len(size)), where=size > 0)
    weights = np.tile(events[0].weights, len(events))
    found = regress(np.vstack(designs), shares, size, weights, "logit")
    influence = sum(
        part + np.column_stack([event.through_censoring(column) for column in part.T])
        for event, part in zip(events, np.split(found.influence, len(events)), strict=True)
    )
    return Regression(found.coefficients, np.asarray(influence))


def line(x: np.ndarray, place: int = 0, intercepts: int = 1) -> np.ndarray:
    """The design of a slope in x, with one of several intercepts."""
    return np.column_stack([np.tile(np.eye(intercepts)[place], (len(x), 1)), x])


def spline_knots(x: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return np.unique(weighted_quantiles(x, weights, _KNOTS))


def spline(x: np.ndarray, knots: np.ndarray) -> np.ndarray:
    """A basis of natural cubic splines that holds the constant, straight beyond the outer knots."""
    basis = interpolate.CubicSpline(knots, np.eye(len(knots)), bc_type="natural")
    inside = x.clip(knots[0], knots[-1])
    return basis(inside) + (x - inside)[:, None] * basis(inside, 1)
