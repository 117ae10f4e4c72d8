"""Smoothing parameter selection by the Laplace approximation to the marginal likelihood.

Let r be the log smoothing parameters, c the outer coefficients (see `Penalties`), and b the
posterior mode of the other, inner, coefficients. The criterion is

    V(r, c) = l(b, c) - (b, c)' S (b, c) / 2 + log|S| / 2 - log|H + S| / 2 + log p(r),

where S is the prior precision and H the information. Outer coefficients without a prior are left
out of the determinant, so for a normal response V is the restricted (REML) log-likelihood.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from drift_formula.engine.device import plain
from drift_formula.engine.objective import Expansion, Objective
from drift_formula.engine.optimise.linear_algebra import (
    cholesky_in_place,
    inverse,
    profiled,
    restrict,
    solve,
    with_ridge,
)
from drift_formula.engine.optimise.newton import HIDDEN_GAIN, Mode, Newton, newton_step, solve_step
from drift_formula.engine.optimise.outer_curvature import with_outer_curvature
from drift_formula.engine.optimise.penalty import Penalties
from drift_formula.engine.optimise.working_model import (
    PosteriorFactor,
    Solution,
    WorkingModel,
    positive_curvature,
    scaled_gradient,
)

# The prior precision that an unpenalised coefficient gets in the determinant only. An effect of 30
# on a standardised column is in effect infinite, so separation cannot raise V without bound.
VAGUE = 1e-3
MAX_RADIUS = 8.0  # the longest step in a log smoothing parameter
LONG_STEP = 1.0  # in a log smoothing parameter, over which the curvature changes by a factor e
MAX_SECANT_GAIN = 2.0  # a step that predicts a larger gain says little of the curvature at its end
MAX_ROUNDS = 200
PATIENCE = 30  # rounds without a new maximum, as an approximate gradient can make the steps cycle
# Tolerances for the squared Newton decrement of the last step, which is still taken.
TIGHT_TOLERANCE, LOOSE_TOLERANCE = 1e-8, 1e-3


@dataclass(frozen=True)
class Laplace:
    """The criterion V at one point. ``mode`` is that of the active inner coefficients."""

    penalties: Penalties
    smoothing: Tensor
    active: Tensor
    mode: Mode

    @cached_property
    def precision(self) -> Tensor:
        return self.smoothing @ self.penalties.diagonals

    @cached_property
    def floored(self) -> Tensor:
        """The prior precision, with `VAGUE` for unpenalised coefficients."""
        return self.precision.where(self.precision > 0, VAGUE)

    @cached_property
    def improper(self) -> Tensor:
        """A mask of the coefficients with a flat prior."""
        improper = self.precision == 0
        improper[self.penalties.outer] &= self.penalties.fixed.diagonal() == 0
        return improper

    @cached_property
    def integrated(self) -> Tensor:
        """A mask of the coefficients that are integrated out, and so enter the determinant."""
        return self.active & ~(self.improper & self.penalties.outer)

    @cached_property
    def factor(self) -> Tensor:
        information, floored = self.mode.at.information, self.floored
        return cholesky_in_place(
            lambda: restrict(with_ridge(information, floored), self.integrated)
        )[0]

    @cached_property
    def covariance(self) -> Tensor:
        return inverse(self.factor, self.integrated)

    def value(self, log_det_gradient: Tensor) -> float:
        """Return V, extrapolated over the mode's last step.

        ``log_det_gradient`` is the gradient of log|H + S| / 2 in the coefficients.
        """
        at, step = self.mode.at, self.mode.step
        rest = self.precision @ at.theta.square() / 2 + self.factor.diagonal().log().sum()
        prior = self.penalties.log_prior(plain(self.smoothing), plain(self.precision))
        return at.value + self.mode.decrement / 2 + prior - float(rest + log_det_gradient @ step)

    def extrapolated_value(self, other: "Laplace", log_det_gradient: Tensor) -> float:
        """Return `value` with the determinant extrapolated linearly from the other point."""
        at, before = self.mode.at, other.mode.at
        mode = replace(self.mode, at=replace(at, information=before.information))
        change = float(log_det_gradient @ (at.theta - before.theta))
        return replace(self, mode=mode).value(log_det_gradient) - change


class Proposal(NamedTuple):
    """A trial point, and the gain in V that the working model predicts for it."""

    posterior: PosteriorFactor
    theta: Tensor
    predicted_gain: float


@dataclass(frozen=True)
class Ascent:
    """The gradient of V at a point, and the steps that it proposes."""

    objective: Objective
    point: Laplace
    log_det_gradient: Tensor

    @cached_property
    def _adjoint(self) -> Tensor:
        """The derivative of log|H + S| / 2 in the inner score, through its effect on the mode."""
        point = self.point
        inner = point.active & ~point.penalties.outer
        return solve(point.mode.factor, self.log_det_gradient * inner)

    @cached_property
    def _outer_gradient(self) -> Tensor:
        """The gradient of V in the outer coefficients, with zeros for the inner ones."""
        point, at, outer = self.point, self.point.mode.at, self.point.penalties.outer
        direct = at.gradient - point.precision * at.theta - self.log_det_gradient
        return (direct + at.matrix(0 * direct, True) @ self._adjoint) * (outer & point.active)

    def _gradient(self, trust: float) -> Tensor:
        """Return the score, modified so that the outer coefficients take ``trust`` of a step."""
        point, at = self.point, self.point.mode.at
        # The inner coefficients always take their full step, which shifts the outer gradient.
        shift = at.matrix(0 * at.theta, True) @ point.mode.step if trust < 1 else 0
        outer_score = (
            point.precision * at.theta + trust * self._outer_gradient + (1 - trust) * shift
        )
        return outer_score.where(point.penalties.outer, at.gradient)

    @cached_property
    def newton(self) -> Mode:
        """The Newton step of all coefficients towards the maximum of V, for fixed smoothing."""
        point, at, outer = self.point, self.point.mode.at, self.point.penalties.outer
        if not outer.any():
            return point.mode
        gradient = (self._gradient(1.0) - point.precision * at.theta) * point.active
        at = with_outer_curvature(at, point.precision, point.active, point.penalties)
        return newton_step(
            at, point.precision, gradient, point.active, point.penalties.step_limited
        )

    def _step(self, precision: Tensor, trust: float) -> Tensor:
        """Return the step under a new penalty, by the same matrix as `newton` if possible.

        The gradient of V assumes that matrix.
        """
        point, at = self.point, self.newton.at
        given = at, precision, (self._gradient(trust) - precision * at.theta) * point.active
        mode, definite = solve_step(*given, point.active, self.newton.levenberg)
        if not definite:
            mode = newton_step(*given, point.active, point.penalties.step_limited)
        return mode.step

    @cached_property
    def _profiled(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        point = self.point
        kept, others = point.precision > 0, point.active & (point.precision == 0)
        return kept, others, *profiled(point.mode.at.information, kept, others, point.floored)

    @cached_property
    def _posterior(self) -> PosteriorFactor:
        point, (kept, others, information, _) = self.point, self._profiled
        posterior = PosteriorFactor.of(
            information, point.penalties.diagonals[:, kept], point.smoothing
        )
        if posterior.definite and torch.equal(kept | others, point.integrated):
            return replace(posterior, inverse=point.covariance[kept][:, kept])
        return posterior

    def _model(self, trust: float, secant: np.ndarray, stiffness: np.ndarray) -> WorkingModel:
        """Return a working model of the penalised coefficients that has V's gradient here."""
        point, theta, penalties = self.point, self.point.mode.at.theta, self.point.penalties
        (kept, others, information, regression), full = self._profiled, self._gradient(trust)
        gradient = full[kept] - full[others] @ regression
        reduced = replace(penalties, diagonals=self._posterior.diagonals)
        model = WorkingModel(
            plain(theta[kept]), plain(gradient), information, reduced, plain(point.smoothing)
        )
        mode, untaken = theta + self.newton.step, (1 - trust) * (self.newton.step - point.mode.step)
        squares = point.covariance.diagonal() + mode.square() - untaken.square()
        squares -= 2 * self._adjoint * (mode - untaken)
        posterior = self._posterior
        uncorrected = posterior.moments[0] + model.solve_with(posterior).mode ** 2
        correction = posterior.parts @ (uncorrected - plain(squares[kept])) / 2
        return replace(model, adjustment=(correction, secant, stiffness))

    @cached_property
    def _unadjusted(self) -> WorkingModel:
        nothing = np.zeros([len(self.point.smoothing)] * 2)
        return self._model(1.0, nothing, nothing)

    @cached_property
    def _solution(self) -> Solution:
        return self._unadjusted.solve_with(self._posterior)

    @cached_property
    def _derivatives(self) -> tuple[np.ndarray, np.ndarray]:
        return self._unadjusted.derivatives(self._solution)

    @cached_property
    def steepness(self) -> float:
        """The largest gradient of V in a log smoothing parameter, over its tolerance."""
        at_ceiling = self.point.smoothing >= self.point.penalties.max_smoothing
        return scaled_gradient(*self._derivatives, plain(at_ceiling))

    def propose(self, trust: float, secant: np.ndarray, radius: float = MAX_RADIUS) -> Proposal:
        """Return the maximum of the working model, with ``secant`` added to its curvature.

        A ``trust`` below 1 shortens the step in both the smoothing parameters and the outer
        coefficients. No log smoothing parameter moves by more than ``radius``.
        """
        point, (slopes, curvature) = self.point, self._derivatives
        if trust == 1 and not secant.any():
            model, start = self._unadjusted, self._solution
        else:
            stiffness = positive_curvature(slopes, curvature + secant) * (1 / trust - 1)
            model = self._model(trust, secant, stiffness)
            start = model.solve_with(self._posterior)
        # A round is cubic in the number of coefficients, and soon costs more than a data pass.
        rounds = 12 if len(model.centre) < 1000 else 2
        found = model.maximise_evidence(start, rounds, min(radius, MAX_RADIUS * trust**0.5))
        smoothing = found.posterior.smoothing
        step = self._step(smoothing @ point.penalties.diagonals, trust)
        outer_gain = trust * (2 - trust) * max(self.newton.decrement - point.mode.decrement, 0) / 2
        theta = self.objective.move(point.mode.at.theta, step)
        return Proposal(found.posterior, theta, found.evidence - start.evidence + outer_gain)

    @np.errstate(all="ignore")
    def secant_update(
        self, after: "Ascent", posterior: PosteriorFactor, secant: np.ndarray
    ) -> np.ndarray:
        """Return the curvature correction after a symmetric rank-one (SR1) secant update.

        The working model keeps the information constant, whereas in V it changes with the mode, and
        ``secant`` estimates the difference. ``posterior`` is from the step's proposal.
        """
        step = 2 * np.tanh(np.log(plain(after.point.smoothing / self.point.smoothing)) / 2)
        expected = self._unadjusted.derivatives(self._unadjusted.solve_with(posterior))[0]
        residual = expected - after._derivatives[0] - secant @ step
        sizes, along = positive_curvature(*after._derivatives).diagonal() ** 0.5, residual @ step
        if not abs(along) > 0.1 * np.linalg.norm(residual / sizes) * np.linalg.norm(step * sizes):
            return secant
        return secant + np.outer(residual, residual) / along


def _gain(objective: Objective, ascent: Ascent, trial: Laplace, predicted_gain: float) -> float:
    """Return the increase in V from the current point to the trial.

    If the objective's gradient is approximate, V is taken to be the function that has that
    gradient.
    """
    point, log_det_gradient = ascent.point, ascent.log_det_gradient
    if not objective.gradient_error:
        return trial.value(log_det_gradient) - point.value(log_det_gradient)
    gain = trial.extrapolated_value(point, log_det_gradient) - point.value(log_det_gradient)
    if abs(gain - predicted_gain) < objective.gradient_error * predicted_gain**0.5:
        return max(gain, predicted_gain / 2)
    return gain


def _is_hopeless(
    before: Expansion, at: Expansion, precision: Tensor, predicted_gain: float
) -> bool:
    """Return whether a proposal is so much worse than no move that its mode is not worth finding.

    An outer coefficient may rightly lose the log-likelihood that the determinant gains, which is
    below 1 per coefficient.
    """
    shrunk = float(precision @ (before.theta.square() - at.theta.square())) / 2
    return not at.value - before.value + shrunk > -len(precision) - predicted_gain


def select_smoothing(
    newton: Newton, point: Laplace, free: Tensor, gains: list[float]
) -> tuple[Ascent, str]:
    """Maximise V by trust-region steps. Return the last point, and the reason for any failure.

    Each mode is found only as precisely as is needed to accept or reject the step. The working
    model can have a false maximum far away, so a long step that fails shrinks the ``radius`` of
    later ones. The gain of each accepted step is appended to ``gains``.
    """
    objective, diagonals = newton.objective, point.penalties.diagonals

    def ascent_from(point: Laplace) -> Ascent:
        return Ascent(objective, point, objective.trace_gradient(point.mode.at, point.covariance))

    ascent, trust, radius = ascent_from(point), 1.0, MAX_RADIUS
    secant, best = np.zeros([len(point.smoothing)] * 2), (-math.inf, 0)
    for iteration in range(MAX_ROUNDS):
        point = ascent.point
        if ascent.steepness < 1 and ascent.newton.decrement < LOOSE_TOLERANCE:
            return ascent, ""
        best = max(best, (value := point.value(ascent.log_det_gradient), iteration))
        if iteration - best[1] > PATIENCE:
            return ascent, f"the marginal likelihood did not increase in {PATIENCE} steps"
        posterior, theta, predicted_gain = ascent.propose(trust, secant, radius)
        smoothing, gain = posterior.smoothing, 0.0
        length = float((smoothing / point.smoothing).log().abs().max())
        if predicted_gain > point.mode.decrement / 100:
            at, tolerance = newton.expand(theta), min(max(predicted_gain / 10, TIGHT_TOLERANCE), 1)
            gain, precision = -math.inf, smoothing @ diagonals
            if not _is_hopeless(point.mode.at, at, precision, predicted_gain):
                mode = newton.find_mode(at, precision, free, tolerance, 30)
                trial = replace(point, smoothing=smoothing, mode=mode)
                gain = gain if mode.failure else _gain(objective, ascent, trial, predicted_gain)
            if gain > 0:
                after = ascent_from(trial)
                # The gain took the determinant's slope from the old point. Where the information is
                # nearly singular, that slope can be so far off that the step is really a loss.
                change = trial.value(after.log_det_gradient) - value
                if not objective.gradient_error and change < -LOOSE_TOLERANCE:
                    gain = change
            if gain < -predicted_gain and length > LONG_STEP:
                radius = max(length / 4, LONG_STEP / 2)
            elif gain > predicted_gain / 2 and length > 0.99 * radius:
                radius *= 2
            if gain > 0:
                gains.append(gain)
                if predicted_gain < MAX_SECANT_GAIN:
                    secant = ascent.secant_update(after, posterior, secant)
                else:
                    secant = np.zeros_like(secant)
                ascent = after
                # The trust that would have been best, were V a parabola along the step.
                trust = min(trust / max(2 - (2 - trust) * gain / predicted_gain, 0.25), 1.0)
                continue
        tolerance = max(min(predicted_gain / 100, LOOSE_TOLERANCE / 10), TIGHT_TOLERANCE)
        if point.mode.decrement > max(tolerance, gain**2):
            mode = newton.find_mode(point.mode.at, point.precision, free, tolerance)
            if mode.failure:
                return ascent, mode.failure
            ascent = ascent_from(replace(point, mode=mode))
            if value == best[0]:  # a rough mode can overstate V
                best = -math.inf, iteration
        elif (trust := trust / 4) < 1e-5 and secant.any():
            trust, secant = (
                1.0,
                np.zeros_like(secant),
            )  # what it has learnt of the curvature may be wrong
        elif trust < 1e-5:
            if ascent.propose(1.0, secant).predicted_gain < HIDDEN_GAIN:
                return ascent, ""
            return ascent, "no step increases the marginal likelihood, though its gradient is not 0"
    return ascent, f"the smoothing parameters were still changing after {MAX_ROUNDS} steps"
