"""Smoothing parameter selection for a quadratic log-likelihood.

Its marginal likelihood (the evidence) has a closed form, so it can be maximised without another
pass over the data. Matrices over the coefficients are tensors. Vectors are arrays, as numpy's
arithmetic on a few numbers is several times as fast as torch's.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from drift_formula.engine.device import plain
from drift_formula.engine.optimise.linear_algebra import TINY, cholesky_in_place, solve, with_ridge
from drift_formula.engine.optimise.newton import MAX_LOG_STEP
from drift_formula.engine.optimise.penalty import GAMMA_SHAPE, Penalties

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
    def parts(self) -> np.ndarray:
        """Each penalty's share of the diagonal prior precision, in a row."""
        return plain(self.smoothing[:, None] * self.diagonals)

    @cached_property
    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        """The diagonal of the covariance C, and tr(C S_j C S_k) for each pair of penalties."""
        covariance = torch.cholesky_inverse(self.factor) if self.inverse is None else self.inverse
        parts = self.tensor(self.parts)
        return plain(covariance.diagonal()).copy(), plain(parts @ covariance.square() @ parts.T)

    def tensor(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).to(self.factor.device)


class Solution(NamedTuple):
    """The posterior mode and the log marginal likelihood at some smoothing parameters."""

    posterior: PosteriorFactor
    mode: np.ndarray
    evidence: float


def scaled_gradient(slopes: np.ndarray, curvature: np.ndarray, at_ceiling: np.ndarray) -> float:
    """Return the largest gradient that no bound blocks, as a multiple of its tolerance."""
    steepness = abs(slopes) / np.sqrt(np.maximum(curvature.diagonal(), 1))
    return float(np.where(at_ceiling & (slopes > 0), 0.0, steepness).max()) / GRADIENT_TOLERANCE


def positive_curvature(slopes: np.ndarray, curvature: np.ndarray) -> np.ndarray:
    """Return a positive definite curvature whose Newton steps are at most about `MAX_LOG_STEP`."""
    values, axes = np.linalg.eigh(curvature)
    return axes * abs(values) @ axes.T + np.diag(abs(slopes) / MAX_LOG_STEP + 1e-6)


@dataclass(frozen=True)
class WorkingModel:
    """The quadratic log-likelihood ``gradient @ d - d @ information @ d / 2`` at ``centre + d``.

    When it approximates another log-likelihood, ``adjustment`` has three terms. The first two
    correct the gradient and the curvature of its log evidence at the smoothing parameters
    ``anchor``, and fade with the distance from there. The third is a curvature that keeps steps
    short.
    """

    centre: np.ndarray
    gradient: np.ndarray
    information: Tensor
    penalties: Penalties
    anchor: np.ndarray
    adjustment: tuple[np.ndarray, np.ndarray, np.ndarray] | None = None

    def _adjusted(self, smoothing: np.ndarray) -> tuple[Any, Any, Any]:
        """Return the adjustment's terms in the log evidence, its gradient and its curvature."""
        if self.adjustment is None:
            return 0.0, 0.0, 0.0
        (correction, secant, stiffness), away = self.adjustment, np.log(smoothing / self.anchor)
        near, fading = 2 * np.tanh(away / 2), np.cosh(away / 2) ** -2
        value = (correction - secant @ near / 2) @ near - away @ stiffness @ away / 2
        gradient = (correction - secant @ near) * fading - stiffness @ away
        return value, gradient, fading[:, None] * secant * fading + stiffness

    def solve(self, smoothing: Tensor) -> Solution:
        return self.solve_with(
            PosteriorFactor.of(self.information, self.penalties.diagonals, smoothing)
        )

    @np.errstate(all="ignore")
    def solve_with(self, posterior: PosteriorFactor) -> Solution:
        """Return the solution from an existing factor of the posterior precision."""
        smoothing, precision = plain(posterior.smoothing), posterior.parts.sum(0)
        gradient = self.gradient - precision * self.centre
        step = plain(solve(posterior.factor, posterior.tensor(gradient)))
        evidence = (gradient @ step - precision @ self.centre**2) / 2 + self._adjusted(smoothing)[0]
        evidence += self.penalties.log_prior(smoothing, precision)
        evidence -= np.log(plain(posterior.factor.diagonal())).sum()
        return Solution(
            posterior, self.centre + step, float(evidence) if posterior.definite else -math.inf
        )

    @np.errstate(all="ignore")
    def derivatives(self, at: Solution) -> tuple[np.ndarray, np.ndarray]:
        """Return the log evidence's gradient and negative Hessian in the log smoothing."""
        posterior, rates = at.posterior, plain(self.penalties.rates)
        smoothing, parts, (variances, traces) = (
            plain(posterior.smoothing),
            posterior.parts,
            posterior.moments,
        )
        shares, squares = parts / np.maximum(parts.sum(0), TINY), variances + at.mode**2
        pulls = posterior.tensor((parts * at.mode).T)
        whitened = plain(torch.linalg.solve_triangular(posterior.factor, pulls, upper=False))
        excess, priors = (parts @ squares - shares.sum(1)) / 2, rates / np.sqrt(smoothing) / 2
        curvature = (shares @ shares.T - traces) / 2 - whitened.T @ whitened
        curvature += np.diag(excess + priors / 2)
        _, added_gradient, added_curvature = self._adjusted(smoothing)
        return priors - GAMMA_SHAPE / 2 - excess + added_gradient, curvature + added_curvature

    @np.errstate(all="ignore")
    def maximise_evidence(self, at: Solution, rounds: int, radius: float = math.inf) -> Solution:
        """Maximise the evidence by Newton steps, within ``radius`` of the anchor on a log scale."""
        low = self.anchor * math.exp(-radius)
        high = np.minimum(self.anchor * math.exp(radius), plain(self.penalties.max_smoothing))
        for _ in range(rounds if len(self.penalties) else 0):
            smoothing, (slopes, curvature) = plain(at.posterior.smoothing), self.derivatives(at)
            free = np.where(slopes > 0, smoothing < high, smoothing > low)
            if scaled_gradient(slopes * free, curvature, ~free) < 0.2:
                break
            step = np.linalg.solve(
                positive_curvature(slopes, curvature * free * free[:, None]), slopes * free
            )
            for length in (1, 0.3, 0.1, 0.01):
                moved = np.minimum(np.maximum(smoothing * np.exp(length * step), low), high)
                trial = self.solve(at.posterior.tensor(moved))
                if trial.evidence > at.evidence:
                    break
            else:
                break
            at = trial
        return at
