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

from drift_formula.engine.linear_algebra import cholesky, inverse, profiled, restrict, solve
from drift_formula.engine.newton import Mode, newton_step
from drift_formula.engine.objective import Objective
from drift_formula.engine.penalty import Penalties
from drift_formula.engine.working_model import WorkingModel, metric, unsettled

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
        matrix = self.mode.at.information + torch.diag(self.floored)
        return cholesky(restrict(matrix, self.integrated))[0]

    @cached_property
    def covariance(self) -> Tensor:
        return inverse(self.factor, self.integrated)

    def value(self, drift: Tensor) -> float:
        """``drift``, the gradient of log|H + S| / 2, carries the determinant over the last step."""
        at, step = self.mode.at, self.mode.step
        rest = self.precision @ at.theta.square() / 2 + self.factor.diagonal().log().sum()
        prior = self.penalties.log_prior(self.smoothing)
        return at.value + self.mode.decrement / 2 + prior - float(rest + drift @ step)


class Proposal(NamedTuple):
    """``promise`` is the gain in V that the working model expects."""

    smoothing: Tensor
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
    def _gradient(self) -> Tensor:
        """The likelihood's, and for the outer coefficients also the determinant's."""
        at, outer = self.point.mode.at, self.point.penalties.outer
        if not outer.any():
            return at.gradient
        return at.gradient + outer * (at.matrix(0 * self.drift, True) @ self._response - self.drift)

    def _working(self, damping: Tensor | float) -> WorkingModel:
        """The quadratic model in the penalised coefficients, with the slopes of V at the point."""
        point, at, penalties = self.point, self.point.mode.at, self.point.penalties
        kept, others = point.precision > 0, point.active & (point.precision == 0)
        information, regression = profiled(at.information + damping, kept, others, point.floored)
        gradient = self._gradient[kept] - self._gradient[others] @ regression
        reduced = replace(penalties, shapes=penalties.shapes[:, kept])
        model = WorkingModel(at.theta[kept], gradient, information, reduced, point.smoothing)
        # The model has the right slopes if its mode and its covariance are those of V.
        near = model.solve(point.smoothing)
        squares = torch.cholesky_inverse(near.factor).diagonal() + near.mode.square()
        shifted = at.theta + self._step(point.precision, damping).step
        exact = point.covariance.diagonal() + shifted.square() - 2 * self._response * shifted
        correction = penalties.slopes(point.smoothing, exact) - reduced.slopes(
            point.smoothing, squares
        )
        return replace(model, correction=correction)

    def _step(self, precision: Tensor, damping: Tensor | float) -> Mode:
        at, active = self.point.mode.at, self.point.active
        if precision is self.point.precision and not self.point.penalties.outer.any():
            return self.point.mode
        gradient = (self._gradient - precision * at.theta) * active
        return newton_step(at, precision, gradient, active, self.point.penalties.outer, damping)

    @cached_property
    def newton(self) -> Mode:
        """The step of all coefficients to the maximum of V, at these smoothing parameters."""
        return self._step(self.point.precision, 0.0)

    @cached_property
    def _undamped(self) -> WorkingModel:
        return self._working(0.0)

    @cached_property
    def _derivatives(self) -> tuple[Tensor, Tensor]:
        return self._undamped.derivatives(self._undamped.solve(self.point.smoothing))

    @cached_property
    def steepness(self) -> float:
        """The largest slope of V by a log smoothing parameter, as a multiple of the tolerance."""
        at_ceiling = self.point.smoothing >= self.point.penalties.ceilings
        return unsettled(self._derivatives[0], self._derivatives[1].diagonal(), at_ceiling)

    def propose(self, trust: float, missing: Tensor) -> Proposal:
        """The best step by the working model, with the curvature that it is ``missing`` added.

        A ``trust`` below 1 shortens the step, in the smoothing and in the outer coefficients.
        """
        point, at, outer = self.point, self.point.mode.at, self.point.penalties.outer
        damping: Tensor | float = 0.0
        model, (slopes, curvature) = self._undamped, self._derivatives
        if trust < 1 and outer.any():
            matrix = at.information + torch.diag(point.precision)
            model = self._working(damping := matrix * (outer & outer[:, None]) * (1 / trust - 1))
        stiffness = missing + metric(slopes, curvature + missing) * (1 / trust - 1)
        model = replace(model, stiffness=stiffness)
        # A round costs the cube of the coefficients, and soon more than a pass over the rows.
        rounds = 12 if len(model.centre) < 1000 else 2
        found = model.climb(start := model.solve(point.smoothing), rounds, REACH * trust**0.5)
        step = self._step(found.smoothing @ point.penalties.shapes, damping).step
        outward = self._step(point.precision, damping).decrement - point.mode.decrement
        promise = found.evidence - start.evidence + max(outward, 0) / 2
        return Proposal(found.smoothing, self.objective.move(at.theta, step), promise)

    def learn(self, after: "Ascent", missing: Tensor) -> Tensor:
        """The missing curvature, by the symmetric rank-one update from the slopes after a step.

        The working model holds the information constant, where V lets it follow the mode.
        """
        model, smoothing = self._undamped, after.point.smoothing
        step = (smoothing / self.point.smoothing).log()
        surprise = model.derivatives(model.solve(smoothing))[0] - after._derivatives[0] - missing @ step
        sizes = metric(*after._derivatives).diagonal().sqrt()
        if not abs(along := surprise @ step) > 0.1 * (surprise / sizes).norm() * (step * sizes).norm():
            return missing
        return missing + torch.outer(surprise, surprise) / along
