"""The Laplace marginal likelihood that chooses all smoothing, and its gradient.

For the log smoothing parameters r and the outer coefficients c, with all others at their mode b,

    V(r, c) = l(b, c) - (b, c)' S (b, c) / 2 + log|S| / 2 - log|H + S| / 2 + log p(r),

where S is the prior precision and H the information. Outer coefficients without a prior are left
out of the determinant, so for a normal response V is the restricted likelihood.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from drift_formula.engine.objective import Objective
from drift_formula.engine.optimise.linear_algebra import (
    factored,
    inverse,
    profiled,
    restrict,
    ridged,
    solve,
)
from drift_formula.engine.optimise.newton import Mode, newton_step, step_by
from drift_formula.engine.optimise.penalty import Penalties
from drift_formula.engine.optimise.working_model import Spread, WorkingModel, metric, unsettled

# The precision, in the determinant alone, of a coefficient without a prior. An effect of 30 on a
# standardised column is as good as infinite, so separation cannot raise V without limit.
VAGUE = 1e-3
REACH = 8.0  # of one step in a log smoothing parameter, at full trust


@dataclass(frozen=True)
class Laplace:
    """V at one point. ``mode`` is that of the active coefficients that are not outer."""

    penalties: Penalties
    smoothing: Tensor
    active: Tensor
    mode: Mode

    @cached_property
    def precision(self) -> Tensor:
        return self.smoothing @ self.penalties.shapes

    @cached_property
    def floored(self) -> Tensor:
        return self.precision.where(self.precision > 0, VAGUE)

    @cached_property
    def improper(self) -> Tensor:
        """The coefficients without a prior."""
        improper = self.precision == 0
        improper[self.penalties.outer] &= self.penalties.fixed.diagonal() == 0
        return improper

    @cached_property
    def integrated(self) -> Tensor:
        """The coefficients in the determinant."""
        return self.active & ~(self.improper & self.penalties.outer)

    @cached_property
    def factor(self) -> Tensor:
        information, floored = self.mode.at.information, self.floored
        return factored(lambda: restrict(ridged(information, floored), self.integrated))[0]

    @cached_property
    def covariance(self) -> Tensor:
        return inverse(self.factor, self.integrated)

    def value(self, drift: Tensor) -> float:
        """``drift``, the gradient of log|H + S| / 2, carries the determinant over the last step."""
        at, step = self.mode.at, self.mode.step
        rest = self.precision @ at.theta.square() / 2 + self.factor.diagonal().log().sum()
        prior = self.penalties.log_prior(self.smoothing)
        return at.value + self.mode.decrement / 2 + prior - float(rest + drift @ step)

    def held_at(self, other: "Laplace", drift: Tensor) -> float:
        """`value` with the other point's information, which ``drift`` carries over to this one."""
        at, before = self.mode.at, other.mode.at
        mode = replace(self.mode, at=replace(at, information=before.information))
        return replace(self, mode=mode).value(drift) - float(drift @ (at.theta - before.theta))


class Proposal(NamedTuple):
    """``promise`` is the gain in V that the working model expects."""

    spread: Spread
    theta: Tensor
    promise: float


@dataclass(frozen=True)
class Ascent:
    """The gradient of V at a point, and the steps that follow from it."""

    objective: Objective
    point: Laplace
    drift: Tensor

    @cached_property
    def _response(self) -> Tensor:
        """How log|H + S| / 2 follows a force on the inner coefficients, through their mode."""
        point = self.point
        return solve(point.mode.factor, self.drift * (point.active & ~point.penalties.outer))

    @cached_property
    def _outward(self) -> Tensor:
        """The gradient of V by the outer coefficients, and zero for the others."""
        point, at, outer = self.point, self.point.mode.at, self.point.penalties.outer
        own = at.gradient - point.precision * at.theta - self.drift
        return (own + at.matrix(0 * own, True) @ self._response) * (outer & point.active)

    def _gradient(self, trust: float) -> Tensor:
        """The likelihood's, changed so that the outer coefficients go this share of their way."""
        point, at = self.point, self.point.mode.at
        # The inner coefficients always go all their way, and that shifts the outer gradient.
        pushed = at.matrix(0 * at.theta, True) @ point.mode.step if trust < 1 else 0
        resting = point.precision * at.theta + trust * self._outward + (1 - trust) * pushed
        return resting.where(point.penalties.outer, at.gradient)

    @cached_property
    def newton(self) -> Mode:
        """The step of all coefficients to the maximum of V, at these smoothing parameters."""
        point, at, outer = self.point, self.point.mode.at, self.point.penalties.outer
        if not outer.any():
            return point.mode
        gradient = (self._gradient(1.0) - point.precision * at.theta) * point.active
        return newton_step(at, point.precision, gradient, point.active, outer)

    def _step(self, precision: Tensor, trust: float) -> Tensor:
        """By the same matrix as `newton` where it can be, as the slopes of V assume."""
        point, at = self.point, self.point.mode.at
        given = at, precision, (self._gradient(trust) - precision * at.theta) * point.active
        mode, definite = step_by(*given, point.active, self.newton.damping)
        return (mode if definite else newton_step(*given, point.active, point.penalties.outer)).step

    @cached_property
    def _profiled(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        point = self.point
        kept, others = point.precision > 0, point.active & (point.precision == 0)
        return kept, others, *profiled(point.mode.at.information, kept, others, point.floored)

    @cached_property
    def _spread(self) -> Spread:
        point, (kept, others, information, _) = self.point, self._profiled
        spread = Spread.of(information, point.penalties.shapes[:, kept], point.smoothing)
        if spread.definite and torch.equal(kept | others, point.integrated):
            return replace(spread, inverse=point.covariance[kept][:, kept])
        return spread

    def _model(self, trust: float, missing: Tensor, stiffness: Tensor) -> WorkingModel:
        """The quadratic model in the penalised coefficients, with the slopes of V at the point."""
        point, theta, penalties = self.point, self.point.mode.at.theta, self.point.penalties
        (kept, others, information, regression), full = self._profiled, self._gradient(trust)
        gradient = full[kept] - full[others] @ regression
        reduced = replace(penalties, shapes=self._spread.shapes)
        model = WorkingModel(theta[kept], gradient, information, reduced, point.smoothing)
        mode, untaken = theta + self.newton.step, (1 - trust) * (self.newton.step - point.mode.step)
        squares = point.covariance.diagonal() + mode.square() - untaken.square()
        squares -= 2 * self._response * (mode - untaken)
        own = model.derivatives(model.solve_by(self._spread))[0]
        correction = penalties.slopes(point.smoothing, squares) - own
        return replace(model, adjustment=(correction, missing, stiffness))

    @cached_property
    def _plain(self) -> WorkingModel:
        nothing = torch.diag(0 * self.point.smoothing)
        return self._model(1.0, nothing, nothing)

    @cached_property
    def _derivatives(self) -> tuple[Tensor, Tensor]:
        return self._plain.derivatives(self._plain.solve_by(self._spread))

    @cached_property
    def steepness(self) -> float:
        """The largest slope of V by a log smoothing parameter, as a multiple of the tolerance."""
        at_ceiling = self.point.smoothing >= self.point.penalties.ceilings
        return unsettled(self._derivatives[0], self._derivatives[1].diagonal(), at_ceiling)

    def propose(self, trust: float, missing: Tensor, reach: float = REACH) -> Proposal:
        """The best step by the working model, with the curvature that it is ``missing`` added.

        A ``trust`` below 1 shortens the step, in the smoothing and in the outer coefficients.
        No log smoothing parameter moves by more than ``reach``.
        """
        point, (slopes, curvature) = self.point, self._derivatives
        model = self._model(trust, missing, metric(slopes, curvature + missing) * (1 / trust - 1))
        # A round costs the cube of the coefficients, and soon more than a pass over the rows.
        rounds = 12 if len(model.centre) < 1000 else 2
        start = model.solve_by(self._spread)
        found = model.climb(start, rounds, min(reach, REACH * trust**0.5))
        smoothing = found.spread.smoothing
        step = self._step(smoothing @ point.penalties.shapes, trust)
        outward = trust * (2 - trust) * max(self.newton.decrement - point.mode.decrement, 0) / 2
        theta = self.objective.move(point.mode.at.theta, step)
        return Proposal(found.spread, theta, found.evidence - start.evidence + outward)

    def learn(self, after: "Ascent", spread: Spread, missing: Tensor) -> Tensor:
        """The missing curvature, by the symmetric rank-one update from the slopes after a step.

        The working model holds the information constant, where V lets it follow the mode.
        ``spread`` is that of the step's proposal.
        """
        step = 2 * ((after.point.smoothing / self.point.smoothing).log() / 2).tanh()
        expected = self._plain.derivatives(self._plain.solve_by(spread))[0]
        surprise = expected - after._derivatives[0] - missing @ step
        sizes, along = metric(*after._derivatives).diagonal().sqrt(), surprise @ step
        if not abs(along) > 0.1 * (surprise / sizes).norm() * (step * sizes).norm():
            return missing
        return missing + torch.outer(surprise, surprise) / along
