"""Smoothing parameter selection for a quadratic log-likelihood.

Its marginal likelihood (the evidence) has a closed form, so it can be maximised without another
pass over the data.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from drift_formula.engine.optimise.linear_algebra import TINY, cholesky_in_place, solve, with_ridge
from drift_formula.engine.optimise.newton import MAX_LOG_STEP
from drift_formula.engine.optimise.penalty import Penalties

# The gradient of the log marginal likelihood counts as zero below this, per standard error of the
# log smoothing parameter, or per unit if that is shorter. It is half the slope of the prior, so a
# plateau is not mistaken for a maximum.
GRADIENT_TOLERANCE = 0.01


@dataclass(frozen=True)
class PosteriorFactor:
    """The Cholesky factor of the posterior precision at some smoothing parameters.

    It is the costly part of a `Solution`, so models with the same information share it. ``inverse``
    is the posterior covariance, if that is already known.
    """

    smoothing: Tensor
    diagonals: Tensor
    factor: Tensor
    definite: bool
    inverse: Tensor | None = None

    @classmethod
    def of(cls, information: Tensor, diagonals: Tensor, smoothing: Tensor) -> "PosteriorFactor":
        return cls(
            smoothing,
            diagonals,
            *cholesky_in_place(lambda: with_ridge(information, smoothing @ diagonals)),
        )

    @cached_property
    def moments(self) -> tuple[Tensor, Tensor]:
        """The diagonal of the covariance C, and tr(C S_j C S_k) for each pair of penalties."""
        covariance = torch.cholesky_inverse(self.factor) if self.inverse is None else self.inverse
        variances, parts = covariance.diagonal().clone(), self.smoothing[:, None] * self.diagonals
        return variances, parts @ covariance.square() @ parts.T


class Solution(NamedTuple):
    """The posterior mode and the log marginal likelihood at some smoothing parameters."""

    posterior: PosteriorFactor
    mode: Tensor
    evidence: float


def scaled_gradient(slopes: Tensor, curvatures: Tensor, at_ceiling: Tensor) -> float:
    """Return the largest gradient that no bound blocks, as a multiple of its tolerance."""
    steepness = slopes.abs() / curvatures.clamp(min=1).sqrt()
    return float(steepness.masked_fill(at_ceiling & (slopes > 0), 0.0).max()) / GRADIENT_TOLERANCE


def positive_curvature(slopes: Tensor, curvature: Tensor) -> Tensor:
    """Return a positive definite curvature whose Newton steps are at most about `MAX_LOG_STEP`."""
    values, axes = torch.linalg.eigh(curvature)
    return axes * values.abs() @ axes.T + torch.diag(slopes.abs() / MAX_LOG_STEP + 1e-6)


@dataclass(frozen=True)
class WorkingModel:
    """The quadratic log-likelihood ``gradient @ d - d @ information @ d / 2`` at ``centre + d``.

    When it approximates another log-likelihood, ``adjustment`` has three terms. The first two
    correct the gradient and the curvature of its log evidence at the smoothing parameters
    ``anchor``, and fade with the distance from there. The third is a curvature that keeps steps
    short.
    """

    centre: Tensor
    gradient: Tensor
    information: Tensor
    penalties: Penalties
    anchor: Tensor
    adjustment: tuple[Tensor, Tensor, Tensor] | None = None

    def _adjusted(self, smoothing: Tensor) -> tuple[Tensor | float, Tensor | float, Tensor | float]:
        """Return the adjustment's terms in the log evidence, its gradient and its curvature."""
        if self.adjustment is None:
            return 0.0, 0.0, 0.0
        (correction, secant, stiffness), away = self.adjustment, (smoothing / self.anchor).log()
        near, fading = 2 * (away / 2).tanh(), (away / 2).cosh() ** -2
        value = (correction - secant @ near / 2) @ near - away @ stiffness @ away / 2
        gradient = (correction - secant @ near) * fading - stiffness @ away
        return value, gradient, fading[:, None] * secant * fading + stiffness

    def solve(self, smoothing: Tensor) -> Solution:
        return self.solve_with(
            PosteriorFactor.of(self.information, self.penalties.diagonals, smoothing)
        )

    def solve_with(self, posterior: PosteriorFactor) -> Solution:
        """Return the solution from an existing factor of the posterior precision."""
        smoothing, factor = posterior.smoothing, posterior.factor
        precision = smoothing @ self.penalties.diagonals
        step = solve(factor, penalised_gradient := self.gradient - precision * self.centre)
        fit = (
            penalised_gradient @ step - precision @ self.centre.square()
        ) / 2 - factor.diagonal().log().sum()
        evidence = float(fit + self._adjusted(smoothing)[0]) + self.penalties.log_prior(smoothing)
        return Solution(
            posterior, self.centre + step, evidence if posterior.definite else -math.inf
        )

    def derivatives(self, at: Solution) -> tuple[Tensor, Tensor]:
        """Return the log evidence's gradient and negative Hessian in the log smoothing."""
        penalties, smoothing = self.penalties, at.posterior.smoothing
        parts, (variances, traces) = smoothing[:, None] * penalties.diagonals, at.posterior.moments
        shares, squares = parts / parts.sum(0).clamp(min=TINY), variances + at.mode.square()
        whitened = torch.linalg.solve_triangular(
            at.posterior.factor, (parts * at.mode).T, upper=False
        )
        diagonal = (parts @ squares - shares.sum(1)) / 2 + penalties.rates * smoothing.rsqrt() / 4
        curvature = torch.diag(diagonal) + (shares @ shares.T - traces) / 2 - whitened.T @ whitened
        _, added_gradient, added_curvature = self._adjusted(smoothing)
        return penalties.smoothing_gradient(
            smoothing, squares
        ) + added_gradient, curvature + added_curvature

    def maximise_evidence(self, at: Solution, rounds: int, radius: float = math.inf) -> Solution:
        """Maximise the evidence by Newton steps, within ``radius`` of the anchor on a log scale."""
        low = self.anchor * math.exp(-radius)
        high = (self.anchor * math.exp(radius)).minimum(self.penalties.max_smoothing)
        for _ in range(rounds if len(self.penalties) else 0):
            smoothing, (slopes, curvature) = at.posterior.smoothing, self.derivatives(at)
            free = torch.where(slopes > 0, smoothing < high, smoothing > low)
            if scaled_gradient(slopes * free, curvature.diagonal(), ~free) < 0.2:
                break
            step = torch.linalg.solve(
                positive_curvature(slopes, curvature * free * free[:, None]), slopes * free
            )
            for length in (1, 0.3, 0.1, 0.01):
                trial = self.solve((smoothing * (length * step).exp()).clamp(low, high))
                if trial.evidence > at.evidence:
                    break
            else:
                break
            at = trial
        return at
