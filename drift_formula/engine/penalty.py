"""Diagonal Gaussian priors, and the choice of their strengths by marginal likelihood."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from drift_formula.records import record

SETTLED = 0.05  # slope of twice the log evidence, per unit of log strength
STIFFEST = 1e20
WIDEST = 400  # a penalty on more coefficients than this has a well-determined strength


def cholesky(matrix: Tensor) -> tuple[Tensor, bool]:
    """A Cholesky factor, damped if need be, and whether the matrix was positive definite."""
    factor, failed = torch.linalg.cholesky_ex(matrix)
    definite, damping = not failed, 1e-12
    size = matrix.diagonal().abs().clamp(min=1e-12)
    while failed and damping < 1e8:
        factor, failed = torch.linalg.cholesky_ex(matrix + torch.diag(damping * size))
        damping *= 30
    return (torch.diag(size.sqrt()) if failed else factor), definite


def solve(factor: Tensor, vector: Tensor) -> Tensor:
    half = torch.linalg.solve_triangular(factor, vector[:, None], upper=False)
    return torch.linalg.solve_triangular(factor.T, half, upper=True)[:, 0]


def inverse_root(factor: Tensor) -> Tensor:
    """The upper triangular R with R R' = (L L')^-1."""
    if len(factor) <= 256:
        identity = torch.eye(len(factor), dtype=factor.dtype, device=factor.device)
        return torch.linalg.solve_triangular(factor.T, identity, upper=True)
    # By halves, which skips the zeros and so does a third of the work.
    half = len(factor) // 2
    root = torch.block_diag(inverse_root(factor[:half, :half]), inverse_root(factor[half:, half:]))
    right = torch.linalg.solve_triangular(factor[half:, half:], factor[half:, :half], upper=False)
    root[:half, half:] = -torch.linalg.solve_triangular(factor[:half, :half].T, right.T, upper=True)
    return root


def freedom_left(factor: Tensor, precision: Tensor) -> Tensor:
    """Each coefficient's effective degrees of freedom, from the penalised information's factor."""
    own = precision.nonzero()[:, 0]
    if 4 * len(own) > len(factor):
        return (1 - inverse_root(factor).square().sum(1) * precision).clamp(min=0)
    chosen = (torch.arange(len(factor), device=own.device)[:, None] == own).to(factor.dtype)
    variances = torch.linalg.solve_triangular(factor, chosen, upper=False).square().sum(0)
    return (1 - chosen @ variances * precision).clamp(min=0)


@record("penalties")
@dataclass(frozen=True)
class Penalties:
    """The prior precision is ``strengths @ shapes``, a row of ``shapes`` per penalty.

    ``rates`` gives each prior sd, strength^(-1/2), an exponential prior. A rate of 0 leaves the
    choice to the evidence alone. No strength passes its entry in ``ceilings``.
    """

    shapes: Tensor
    rates: Tensor
    ceilings: Tensor

    def __len__(self) -> int:
        return len(self.rates)

    def to(self, device: torch.device) -> "Penalties":
        return Penalties(self.shapes.to(device), self.rates.to(device), self.ceilings.to(device))

    def initial(self, information: Tensor) -> Tensor:
        """Strengths that leave about a fifth of each penalty's coefficients free."""
        diagonal = information.diagonal().abs().clamp(min=1e-8)
        ratios = [diagonal[shape > 0] / shape[shape > 0] for shape in self.shapes]
        return diagonal.new_tensor([float(ratio.quantile(0.8)) for ratio in ratios]).minimum(
            self.ceilings
        )

    def tune(
        self, smoothing: Tensor, theta: Tensor, gradient: Tensor, information: Tensor, rounds: int
    ) -> tuple[Tensor, Tensor, float]:
        """MacKay's updates on the quadratic model about ``theta``.

        Returns the strengths, the Cholesky factor of the penalised information at them, and the
        steepest slope of the evidence before any update.
        """
        steepest = 0.0
        for done in range(rounds + 1):
            precision = smoothing @ self.shapes
            factor, _ = cholesky(information + torch.diag(precision))
            if done == rounds or not len(self):
                break
            mode = theta + solve(factor, gradient - precision * theta)
            explained = freedom_left(factor, precision) / precision.where(precision > 0, math.inf)
            freedom = smoothing * (self.shapes @ explained) + self.rates / smoothing.sqrt()
            size = smoothing * (self.shapes @ mode.square())
            rising = (freedom - size) / (1 + 0.02 * size)
            slopes = rising.abs() * ((rising < 0) | (smoothing < self.ceilings))
            slope = float(slopes.max())
            steepest = steepest if done else slope
            if slope < SETTLED:
                break
            # A penalty whose coefficients are already held at zero is left where it is.
            ratio = ((freedom + 1e-4) / (size + 1e-4)).clamp(0.05, 20)
            ratio[(slopes < SETTLED / 5) & (ratio > 1.1)] = 1
            smoothing = (smoothing * ratio).clamp(min=1e-12).minimum(self.ceilings)
        return smoothing, factor, steepest

    def widening(self, smoothing: Tensor, theta: Tensor, covariance: Tensor) -> Tensor:
        """What not knowing the strengths adds to the covariance.

        Each strength in turn is integrated out on a grid, under a wide exponential prior on its sd.
        Without this, a term that the evidence shrinks to a line gets the band of a line.
        """
        added = torch.zeros_like(covariance)
        precision = smoothing @ self.shapes
        for shape, strength, rate in zip(self.shapes, smoothing, self.rates, strict=True):
            own = shape.nonzero()[:, 0]
            if len(own) > WIDEST:
                continue
            weight = (strength * shape[own]).sqrt()
            scaled = weight[:, None] * covariance[own][:, own] * weight
            held, axes = torch.linalg.eigh(scaled)
            # Along an axis without information, or with less than none, the data pull nowhere.
            mode = axes.T @ (weight * theta[own]) * (held < 1 - 1e-12)
            held = held.clamp(1e-12, 1)
            # The strength times `factors` multiplies the precision along each axis by `gain`.
            factors = torch.linspace(-20, 6, 105, dtype=theta.dtype).exp()[:, None]
            gain = 1 + (factors - 1) * held
            prior = 1 + (factors - 1) * strength * shape[own] / precision[own]
            evidence = (mode.square() / held * (1 / gain - 1) - gain.log() + prior.log()).sum(1)
            sd = (strength * factors[:, 0]).rsqrt()
            decay = rate + 1 / (3 * strength.rsqrt() + 2)
            posterior = (0.5 * evidence + sd.log() - decay * sd).softmax(0)
            shifts = mode * (1 / gain - 1)
            spread = (posterior @ (held * (1 / gain - 1))).clamp(min=0)
            extra = shifts.T @ (posterior[:, None] * shifts) + torch.diag(spread)
            reach = covariance[:, own] @ (weight[:, None] * axes / held)
            added += reach @ extra @ reach.T
        return added
