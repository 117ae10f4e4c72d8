"""Predicted risks against observed events, and regressions of outcomes on their predictions."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy
from scipy import special

from drift_formula.engine.survival.kaplan_meier import AtRisk
from drift_formula.evaluation.scoring.rules import concordant_classes
from drift_formula.evaluation.scoring.standard_errors import Measure, RowScores
from drift_formula.evaluation.scoring.survival import Censoring, FollowUp, weighted_quantiles

_KNOTS = (0.05, 0.35, 0.65, 0.95)  # Harrell's quantiles for a restricted cubic spline
_NEAREST = 1e-12  # the least distance of a prediction from 0 or 1, which keeps its link finite


@dataclass(frozen=True)
class EventStatus:
    """A binary outcome, against which predicted risks are judged.

    Under censoring, observations whose status is known get inverse probability of censoring
    weights. The influence functions allow for the estimation of those weights.

    Attributes
    ----------
    cases, controls : ndarray
        How many cases and controls each row counts for, after any censoring weights.
    size : ndarray
        The number of trials in each row.
    weights : ndarray
    followed : FollowUp, optional
        The survival data, if the outcome is the status at ``time``.
    time : float
    counted : ndarray, optional
        With competing risks, the rows whose event is of the cause of interest.
    """

    cases: np.ndarray
    controls: np.ndarray
    size: np.ndarray
    weights: np.ndarray
    followed: FollowUp | None = None
    time: float = np.inf
    counted: np.ndarray | None = None

    @classmethod
    def known(
        cls, successes: np.ndarray, weights: np.ndarray, trials: np.ndarray | None = None
    ) -> "EventStatus":
        """Return an outcome that is observed in every row."""
        size = np.ones(len(weights)) if trials is None else trials
        return cls(successes.astype(float), size - successes, size, weights)

    @classmethod
    def by(cls, rows: FollowUp, time: float, counted: np.ndarray | None = None) -> "EventStatus":
        """Return the status at a time. A row with an event that is not ``counted`` is a control."""
        censoring = Censoring.of(rows)
        at_entry, failure, last = censoring.row_weights(rows)
        size = ((rows.entry < time) & (time <= last)).astype(float)
        failed = rows.event & (rows.time <= time)
        case = failed if counted is None else failed & counted
        alive = (~failed & (rows.time >= time)) * at_entry
        controls = (failed & ~case) * failure + alive / censoring.uncensored[censoring.step(time)]
        return cls(size * case * failure, size * controls, size, rows.weights, rows, time, counted)

    def take(self, chosen: np.ndarray) -> "EventStatus":
        """Return some of the rows, with censoring weights estimated from those rows alone."""
        if self.followed is None:
            return self.known(self.cases[chosen], self.weights[chosen], self.size[chosen])
        counted = None if self.counted is None else self.counted[chosen]
        return self.by(self.followed.take(chosen), self.time, counted)

    def observed(self) -> Measure:
        """Return the observed risk, which equals the Kaplan-Meier or Aalen-Johansen estimate."""
        return self._ratio(self.cases, self.size)

    def observed_expected(self, risk: np.ndarray) -> Measure:
        return self._ratio(self.cases, self.size * risk)

    def brier(self, risk: np.ndarray) -> Measure:
        return self._ratio(self.cases * (1 - risk) ** 2 + self.controls * risk**2, self.size)

    def auc(self, risk: np.ndarray, parts: list[slice]) -> Measure:
        """Return the area under the ROC curve, pairing cases and controls within each part."""
        columns = risk, self.cases, self.controls, self.weights
        pairs = [concordant_classes(*(column[part] for column in columns)) for part in parts]
        plain = Measure.of(RowScores.pooled(pairs))
        return Measure(plain.value, plain.influence + self.through_censoring(plain.influence))

    def _ratio(self, total: np.ndarray, count: np.ndarray) -> Measure:
        with np.errstate(divide="ignore", invalid="ignore"):
            plain = Measure.of(RowScores(total, count, self.weights))
            added = self.through_censoring(total / (self.weights @ count))
        return Measure(plain.value, plain.influence + added)

    def through_censoring(self, slopes: np.ndarray) -> np.ndarray:
        """Return each row's influence on a statistic through the estimated censoring weights.

        ``slopes`` are the statistic's derivatives with respect to each row's log censoring weight,
        per unit of case weight. That log is the sum of -log(1 - hazard) over the censoring times
        that the row has passed.
        """
        if (rows := self.followed) is None:
            return np.zeros(len(slopes))
        curve = rows.reverse_kaplan_meier()
        inside = (curve.hazards < 1) & (curve.times < self.time)
        times, hazards = curve.times[inside], curve.hazards[inside]
        passing = AtRisk.of(times, rows.entry, np.nextafter(rows.time, -np.inf))
        rates = passing.total(self.weights * slopes) / passing.total(self.weights)
        # A row that is censored at one of the times is at risk there, but does not pass it.
        censored_there = ~rows.event & (times.searchsorted(rows.time, "right") > passing.stop)
        jumps = np.append(rates * (1 - hazards), 0.0)[passing.stop]
        return censored_there * jumps - passing.accumulated(rates * hazards)


@dataclass(frozen=True)
class Regression:
    """A regression of outcomes on predictions. Its coefficients are NaN if it has no optimum.

    ``influence`` has a row for each observation and a column for each coefficient.
    """

    coefficients: np.ndarray
    influence: np.ndarray

    def at(self, columns: np.ndarray) -> Measure:
        """Return the linear predictor at one row of the design matrix."""
        return Measure(float(columns @ self.coefficients), self.influence @ columns)

    @property
    def slope(self) -> Measure:
        """The last coefficient."""
        return Measure(float(self.coefficients[-1]), self.influence[:, -1])


def linked(values: np.ndarray, scale: str) -> np.ndarray:
    """Return predictions on the ``logit``, ``log`` or ``plain`` scale."""
    if scale == "logit":
        return special.logit(values.clip(_NEAREST, 1 - _NEAREST))
    return np.log(values.clip(_NEAREST)) if scale == "log" else values


def regress(
    design: np.ndarray, y: np.ndarray, size: np.ndarray, weights: np.ndarray, scale: str
) -> Regression:
    """Fit the GLM whose canonical link is ``scale``. Each y is a mean of ``size`` trials."""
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
    """Fit one logistic regression to several outcomes of the same rows, each with its design."""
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
    """Return the design matrix of a slope in x, using one of several intercepts."""
    return np.column_stack([np.tile(np.eye(intercepts)[place], (len(x), 1)), x])


def spline_knots(x: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return np.unique(weighted_quantiles(x, weights, _KNOTS))


def spline(x: np.ndarray, knots: np.ndarray) -> np.ndarray:
    """Return a restricted cubic spline basis, which includes the constant."""
    basis = scipy.interpolate.CubicSpline(knots, np.eye(len(knots)), bc_type="natural")
    inside = x.clip(knots[0], knots[-1])
    return basis(inside) + (x - inside)[:, None] * basis(inside, 1)
