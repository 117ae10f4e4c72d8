"""Model fitting: Newton's method for the coefficients, inside a search for the smoothing."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from drift_formula.engine.objective import Expansion, Objective
from drift_formula.engine.optimise.constraints import constrained_edf, project_onto_cone
from drift_formula.engine.optimise.linear_algebra import (
    cholesky,
    cholesky_in_place,
    inverse,
    restrict,
)
from drift_formula.engine.optimise.newton import Mode, Newton
from drift_formula.engine.optimise.outer_curvature import with_outer_curvature
from drift_formula.engine.optimise.penalty import Penalties
from drift_formula.engine.optimise.smoothing import (
    LOOSE_TOLERANCE,
    MAX_ROUNDS,
    TIGHT_TOLERANCE,
    Ascent,
    Laplace,
    select_smoothing,
)

# The longest last step of an unpenalised fit, so that its standard errors have six digits too.
MAX_LAST_STEP = 1e-6
# A penalty on more coefficients than this has a well-determined smoothing parameter.
MAX_INTEGRATED = 400
_HUGE = 1e3  # a standardised coefficient that only separation or an extreme outlier gives


@dataclass(frozen=True)
class Start:
    """Starting values of the coefficients and the smoothing parameters.

    A NaN smoothing parameter is chosen from the information at the start. ``active`` is False for
    aliased coefficients, which stay at 0.
    """

    theta: Tensor
    smoothing: Tensor
    active: Tensor

    def to(self, device: torch.device) -> "Start":
        return Start(self.theta.to(device), self.smoothing.to(device), self.active.to(device))


@dataclass(frozen=True)
class Estimate(Start):
    """The estimated coefficients and smoothing parameters, with their posterior covariance.

    Attributes
    ----------
    covariance
        The inverse of the observed information plus the prior precision.
    damped_covariance
        The same with the damped information, which is never indefinite.
    edf
        Each coefficient's effective degrees of freedom. Active constraints lower these, but not the
        covariance.
    separated
        A mask of the coefficients whose maximum likelihood estimate is infinite.
    failure
        Why the fit did not converge, or an empty string.
    gains
        The increase in the log marginal likelihood at each accepted step.
    unconstrained_step
        If any constraint is active, the Newton step that ignores the constraints.
    """

    penalties: Penalties
    information: Tensor
    covariance: Tensor
    damped_covariance: Tensor
    edf: Tensor
    separated: Tensor
    steps: int = 0
    failure: str = ""
    gains: tuple[float, ...] = ()
    unconstrained_step: Tensor | None = None

    @classmethod
    def at(cls, at: Expansion, start: Start, penalties: Penalties) -> "Estimate":
        """Return the values in ``start`` as an estimate, with the information ``at`` nearby."""
        precision, active = start.smoothing @ penalties.diagonals, start.active
        factor, definite = cholesky_in_place(lambda: restrict(at.matrix(precision, True), active))
        covariance = damped_covariance = inverse(factor, active)
        if len(at.hessian_correction) and (precision.any() or not definite):
            factor = cholesky_in_place(lambda: restrict(at.matrix(precision, False), active))[0]
            damped_covariance = inverse(factor, active)
        edf = (1 - damped_covariance.diagonal() * precision).clamp(0, 1) * active
        # Outer coefficients maximise the marginal likelihood, where this one need not be concave.
        flat = not definite and not (len(penalties) and penalties.outer.any())
        failure = "the observed information is not positive definite" if flat else ""
        known = (
            penalties,
            at.information,
            covariance if definite else damped_covariance,
            damped_covariance,
            edf,
        )
        separated = torch.zeros_like(active)
        return cls(start.theta, start.smoothing, active, *known, separated, failure=failure)

    @property
    def precision(self) -> Tensor:
        return self.smoothing @ self.penalties.diagonals

    def unconstrained(self) -> "Estimate":
        """Return the estimate without its constraints: the mean of its normal approximation."""
        return (
            self
            if self.unconstrained_step is None
            else replace(self, theta=self.theta + self.unconstrained_step)
        )

    def cpu(self) -> "Estimate":
        tensors = {name: v.cpu() for name, v in vars(self).items() if isinstance(v, Tensor)}
        return replace(self, penalties=self.penalties.to(torch.device("cpu")), **tensors)  # type: ignore[arg-type]


def maximise(
    objective: Objective,
    penalties: Penalties,
    start: Start,
    on_progress: Callable[[], object],
    selects: bool = True,
) -> Estimate:
    """Return the maximum likelihood estimate, or with penalties the posterior mode.

    The smoothing parameters maximise the Laplace approximation to the marginal likelihood.
    Unless it ``selects`` them, they and the outer coefficients stay as in ``start``.
    ``on_progress`` is called at each iteration.
    """
    newton, gains = Newton(objective, penalties, on_progress, start.theta), list[float]()
    at, smoothing = _first_expansion(newton, start)
    free = start.active & ~penalties.outer if len(penalties) else start.active
    selects = selects and bool(len(penalties))
    mode = newton.find_mode(
        at, smoothing @ penalties.diagonals, free, 1 if selects else TIGHT_TOLERANCE
    )
    point, last, failure = Laplace(penalties, smoothing, start.active, mode), mode, mode.failure
    if selects and not failure:
        ascent, failure = select_smoothing(newton, point, free, gains)
        point, last = ascent.point, ascent.newton

    smoothing, precision, improper = point.smoothing, point.precision, point.improper
    separated = last.diverging(objective) & improper
    del at, mode, point  # with thousands of coefficients, their matrices are most of the memory
    if separated.any() and not failure:
        inner = newton.find_mode(last.at, precision, free, TIGHT_TOLERANCE / 10)
        separated &= inner.diverging(objective).where(free, last.direction.abs() > 0.3)
        last, failure = inner, inner.failure
    elif not (failure or len(penalties)) and last.step.abs().gt(MAX_LAST_STEP).any():
        theta = objective.move(last.at.theta, last.step)
        del last
        last = newton.find_mode(newton.expand(theta), precision, free, TIGHT_TOLERANCE)
        # Under separation the gradient is mostly rounding error, so one step can be short by
        # chance.
        separated = last.diverging(objective) & improper
    at = last.at
    separated = separated if separated.any() else _run_away(objective, at, improper)
    theta = at.theta if failure else objective.move(at.theta, last.step)
    del last
    at = with_outer_curvature(objective.for_covariance(at), precision, start.active, penalties)
    found = Estimate.at(at, Start(theta, smoothing, start.active), penalties)
    separated &= not failure
    failure = failure or ("" if separated.any() else found.failure)
    found = replace(found, separated=separated, failure=failure)
    if len(penalties.constraints) and (penalties.constraints @ theta < 0).any():
        found = _constrained(newton, found, start)
    return replace(found, steps=newton.steps, gains=tuple(gains))


def _run_away(objective: Objective, at: Expansion, improper: Tensor) -> Tensor:
    """Return a mask of huge coefficients that can be doubled without lowering the likelihood.

    Their information may be all rounding error, so that no Newton step shows them to diverge.
    """
    huge = improper & (at.theta.abs() > _HUGE)
    if huge.any() and objective.value(at.theta + at.theta * huge) > at.value - LOOSE_TOLERANCE:
        return objective.diverging(at.theta, at.theta * huge)
    return torch.zeros_like(huge)


def _constrained(newton: Newton, found: Estimate, start: Start) -> Estimate:
    """Return the mode under the inequality constraints, keeping the unconstrained smoothing.

    The smoothing is not estimated again, as the criterion V would jump whenever a constraint became
    active. The outer coefficients are, with the log determinant of V replaced by a linear term.
    """
    objective, penalties, precision = newton.objective, found.penalties, found.precision
    constraints, active = penalties.constraints, found.active
    outer = penalties.outer & active & bool(len(penalties) and not found.failure)

    def log_det_slope(at: Expansion) -> Tensor:
        point = Laplace(penalties, found.smoothing, active, Mode(at, at.information, at.theta, 0))
        return -objective.trace_gradient(at, point.covariance) if outer.any() else 0 * at.theta

    # The determinant's effect through the inner coefficients is small, and is held fixed.
    at = newton.expand(found.theta)
    indirect = precision * at.theta - at.gradient - log_det_slope(at)
    newton.constrained, flat = True, ~constraints.any(0)
    nearest = project_onto_cone(constraints, found.damped_covariance, found.theta[None])[0][0]
    # The projection is a poor start under separation. A flat curve always meets the constraints.
    starts = start.theta * flat, objective.move(found.theta, nearest - found.theta)
    at = newton.expand(begun := max(starts, key=objective.value))
    for _ in range(MAX_ROUNDS):
        if outer.any():
            newton.linear_term = (log_det_slope(at) + indirect).where(outer, 0.0)
            at = newton.expand(at.theta)
        mode = newton.find_mode(at, precision, active, LOOSE_TOLERANCE / 10, 3)
        if mode.at is at:
            break
        at = mode.at
    if mode.binding is None:
        return replace(found, theta=begun, failure=mode.failure)
    at, theta = mode.at, mode.at.theta if mode.failure else objective.move(mode.at.theta, mode.step)
    # The gradient is not 0 here, so the observed information need not be positive.
    estimate = Estimate.at(
        replace(at, hessian_correction=at.damping), Start(theta, found.smoothing, active), penalties
    )
    factor = cholesky(restrict(at.matrix(precision, False), active))[0]
    return replace(
        estimate,
        edf=constrained_edf(constraints[mode.binding] * active, factor, precision) * active,
        separated=found.separated & mode.diverging(objective),
        failure=mode.failure or found.failure,
        unconstrained_step=estimate.damped_covariance @ (at.gradient - precision * at.theta)
        - mode.step,
    )


def warm_start(
    objective: Objective,
    penalties: Penalties,
    start: Start,
    on_progress: Callable[[], object],
    gain: float,
    ridge: float = 0.0,
) -> Start:
    """Return a cheap start for `maximise`, by steps in the smoothing that are not verified.

    It stops when the predicted gain is below ``gain``. ``ridge`` shrinks the coefficients weakly
    towards their starting values.
    """
    newton = Newton(objective, penalties, on_progress, start.theta, ridge)
    (at, smoothing), active, found = _first_expansion(newton, start), start.active, start
    for _ in range(6):
        mode = newton.find_mode(at, smoothing @ penalties.diagonals, active, 2 * gain, 30)
        if mode.failure:
            return found
        found = Start(objective.move(mode.at.theta, mode.step), smoothing, active)
        if not len(penalties):
            break
        joint = replace(penalties, outer=torch.zeros_like(active), fixed=penalties.fixed[:0, :0])
        ascent = Ascent(objective, Laplace(joint, smoothing, active, mode), 0 * mode.step)
        posterior, theta, predicted_gain = ascent.propose(1.0, np.zeros([len(smoothing)] * 2))
        smoothing = posterior.smoothing
        if predicted_gain < gain:
            return Start(theta, smoothing, active)
        at = newton.expand(theta)
    return found


def _first_expansion(newton: Newton, start: Start) -> tuple[Expansion, Tensor]:
    at = newton.expand(start.theta)
    guess = newton.penalties.initial(at.information.nan_to_num(1.0, 1.0, 1.0))
    return at, torch.where(start.smoothing.isnan(), guess, start.smoothing)


def smoothing_correction(estimate: Estimate, curved: Tensor) -> Tensor:
    """Return the correction to the posterior covariance for smoothing bias and uncertainty.

    ``curved`` is a mask of the coefficients of smooth terms. The posterior covariance is the
    sampling variance plus the squared bias that the prior expects. For the spectrum of a cubic
    spline, its 95% bands have a coverage of 95% for a curve as rough as the prior, and 97.6% for a
    smooth one. Keeping half of the squared bias gives 93.3% and 96.6%, and real curves lie between
    the two.
    """
    loadings = estimate.covariance[:, curved] * estimate.precision[curved].sqrt()
    total = loadings @ (loadings.T / -2)
    for j, shape in enumerate(estimate.penalties.diagonals):
        if len(indices := shape.nonzero()[:, 0]) <= MAX_INTEGRATED:
            total.addmm_(*_smoothing_uncertainty(estimate, j, indices))
    return total


def _smoothing_uncertainty(estimate: Estimate, j: int, indices: Tensor) -> tuple[Tensor, Tensor]:
    """Return two factors of the covariance that is due to estimating smoothing parameter j.

    The parameter is integrated out on a grid, under an exponential prior on the term's standard
    deviation. Otherwise a term that is shrunk to a line would get the confidence band of a line,
    which the usual Taylor expansion about the maximum does not correct. The damped information is
    used, because the observed one can vanish by chance in a direction where the score does not, and
    the evidence for less smoothing is then unbounded.
    """
    smoothing, covariance = estimate.smoothing[j], estimate.damped_covariance
    precision = smoothing * estimate.penalties.diagonals[j, indices]
    weight = precision.sqrt()
    shrinkage, axes = torch.linalg.eigh(weight[:, None] * covariance[indices][:, indices] * weight)
    # A direction with no information has no estimate to unshrink.
    mode = axes.T @ (weight * estimate.theta[indices]) * (shrinkage < 1 - 1e-12)
    shrinkage = shrinkage.clamp(1e-12, 1)
    # The smoothing parameter times `factors` multiplies the precision along each axis by `gain`.
    factors = torch.linspace(-20, 6, 105, dtype=mode.dtype).exp()[:, None]
    gain = 1 + (factors - 1) * shrinkage
    prior = 1 + (factors - 1) * precision / estimate.precision[indices]
    evidence = (mode.square() / shrinkage * (1 / gain - 1) - gain.log() + prior.log()).sum(1) / 2
    size = (smoothing * factors[:, 0]).rsqrt()
    rate = estimate.penalties.rates[j] + 1 / (3 * smoothing.rsqrt() + 2)
    posterior = (evidence + size.log() - rate * size).softmax(0)
    shifts = mode * (1 / gain - 1)
    added_variance = (posterior @ (shrinkage * (1 / gain - 1))).clamp(min=0)
    loadings = covariance[:, indices] @ (weight[:, None] * axes / shrinkage)
    return loadings @ (
        shifts.T @ (posterior[:, None] * shifts) + torch.diag(added_variance)
    ), loadings.T
