"""Smoothing parameters for a quadratic log-likelihood, whose marginal likelihood is exact."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from drift_formula.engine.optimise.linear_algebra import factored, ridged, solve
from drift_formula.engine.optimise.penalty import Penalties

# A slope counts as zero below this, in nats for a standard error of the log smoothing parameter,
# or for one unit if that is less. It is half the prior's slope, so a flat stretch is no optimum.
SETTLED = 0.01
LONGEST = 3.0  # step in a log smoothing parameter: the curvature changes e-fold over about one


@dataclass(frozen=True)
class Spread:
    """The posterior precision's factor at some smoothing parameters, which is the costly part.

    Its ``inverse`` is given where that is known already.
    """

    smoothing: Tensor
    shapes: Tensor
    factor: Tensor
    definite: bool
    inverse: Tensor | None = None

    @classmethod
    def of(cls, information: Tensor, shapes: Tensor, smoothing: Tensor) -> "Spread":
        return cls(smoothing, shapes, *factored(lambda: ridged(information, smoothing @ shapes)))

    @cached_property
    def moments(self) -> tuple[Tensor, Tensor]:
        """The diagonal of the covariance C, and tr(C S_j C S_k) for each pair of penalties."""
        covariance = torch.cholesky_inverse(self.factor) if self.inverse is None else self.inverse
        variances, parts = covariance.diagonal().clone(), self.smoothing[:, None] * self.shapes
        return variances, parts @ covariance.square() @ parts.T


class Solution(NamedTuple):
    spread: Spread
    mode: Tensor
    evidence: float


def unsettled(slopes: Tensor, curvatures: Tensor, at_ceiling: Tensor) -> float:
    """The steepest slope that no bound stops, as a multiple of `SETTLED`."""
    steepness = slopes.abs() / curvatures.clamp(min=1).sqrt()
    return float(steepness.masked_fill(at_ceiling & (slopes > 0), 0.0).max()) / SETTLED


def metric(slopes: Tensor, curvature: Tensor) -> Tensor:
    """A positive curvature for Newton's step, under which no step is much over `LONGEST`."""
    values, axes = torch.linalg.eigh(curvature)
    return axes * values.abs() @ axes.T + torch.diag(slopes.abs() / LONGEST + 1e-6)


@dataclass(frozen=True)
class WorkingModel:
    """The log-likelihood ``gradient @ d - d @ information @ d / 2`` at ``centre + d``.

    It may stand for one that is not quadratic. Then ``adjustment`` has the slopes and the
    curvature that it lacks at the smoothing parameters ``anchor``, which both fade with the
    distance from there, and a further curvature that keeps steps short.
    """

    centre: Tensor
    gradient: Tensor
    information: Tensor
    penalties: Penalties
    anchor: Tensor
    adjustment: tuple[Tensor, Tensor, Tensor] | None = None

    def _adjusted(self, smoothing: Tensor) -> tuple[Tensor | float, Tensor | float, Tensor | float]:
        """What the adjustment adds to the log evidence, its gradient and its curvature."""
        if self.adjustment is None:
            return 0.0, 0.0, 0.0
        (correction, missing, stiffness), away = self.adjustment, (smoothing / self.anchor).log()
        near, fading = 2 * (away / 2).tanh(), (away / 2).cosh() ** -2
        value = (correction - missing @ near / 2) @ near - away @ stiffness @ away / 2
        gradient = (correction - missing @ near) * fading - stiffness @ away
        return value, gradient, fading[:, None] * missing * fading + stiffness

    def solve(self, smoothing: Tensor) -> Solution:
        return self.solve_by(Spread.of(self.information, self.penalties.shapes, smoothing))

    def solve_by(self, spread: Spread) -> Solution:
        """With the spread of any model that has this information."""
        smoothing, factor = spread.smoothing, spread.factor
        precision = smoothing @ self.penalties.shapes
        step = solve(factor, pull := self.gradient - precision * self.centre)
        fit = (pull @ step - precision @ self.centre.square()) / 2 - factor.diagonal().log().sum()
        evidence = float(fit + self._adjusted(smoothing)[0]) + self.penalties.log_prior(smoothing)
        return Solution(spread, self.centre + step, evidence if spread.definite else -math.inf)

    def derivatives(self, at: Solution) -> tuple[Tensor, Tensor]:
        """The gradient and the negative Hessian of the log evidence, by log smoothing."""
        penalties, smoothing = self.penalties, at.spread.smoothing
        parts, (variances, traces) = smoothing[:, None] * penalties.shapes, at.spread.moments
        shares, squares = parts / parts.sum(0).clamp(min=1e-300), variances + at.mode.square()
        pulls = torch.linalg.solve_triangular(at.spread.factor, (parts * at.mode).T, upper=False)
        own = (parts @ squares - shares.sum(1)) / 2 + penalties.rates * smoothing.rsqrt() / 4
        curvature = torch.diag(own) + (shares @ shares.T - traces) / 2 - pulls.T @ pulls
        _, steeper, stiffer = self._adjusted(smoothing)
        return penalties.slopes(smoothing, squares) + steeper, curvature + stiffer

    def climb(self, at: Solution, rounds: int, reach: float = math.inf) -> Solution:
        """Newton steps that raise the evidence, within a factor exp(reach) of the anchor."""
        low = self.anchor * math.exp(-reach)
        high = (self.anchor * math.exp(reach)).minimum(self.penalties.ceilings)
        for _ in range(rounds if len(self.penalties) else 0):
            smoothing, (slopes, curvature) = at.spread.smoothing, self.derivatives(at)
            free = torch.where(slopes > 0, smoothing < high, smoothing > low)
            if unsettled(slopes * free, curvature.diagonal(), ~free) < 0.2:
                break
            step = torch.linalg.solve(
                metric(slopes, curvature * free * free[:, None]), slopes * free
            )
            for length in (1, 0.3, 0.1, 0.01):
                trial = self.solve((smoothing * (length * step).exp()).clamp(low, high))
                if trial.evidence > at.evidence:
                    break
            else:
                break
            at = trial
        return at
