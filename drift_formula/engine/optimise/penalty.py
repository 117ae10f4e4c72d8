"""Gaussian priors on the coefficients, and the priors of their smoothing parameters."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

STIFFEST = 1e20
# The shape of the gamma prior on each term's size. Past the data's resolution the likelihood is
# flat in the smoothing parameter, and this slope leads back. It costs a term of no effect about
# as many degrees of freedom.
SHAPE = 0.04


@dataclass(frozen=True)
class Penalties:
    """The prior precision is ``smoothing @ shapes``, with a row of ``shapes`` per penalty.

    A penalty's size, smoothing^(-1/2), has a gamma prior of the rate in ``rates``. No smoothing
    parameter passes its entry in ``ceilings``. ``outer`` marks the coefficients that are chosen
    with them, as REML chooses variances, and ``fixed`` is a further prior precision of just those.
    The estimate keeps ``constraints @ theta`` from being negative.
    """

    shapes: Tensor
    rates: Tensor
    ceilings: Tensor
    outer: Tensor
    fixed: Tensor
    constraints: Tensor = field(default_factory=lambda: torch.zeros(0, 0))

    def __len__(self) -> int:
        return len(self.rates)

    def to(self, device: torch.device) -> "Penalties":
        return Penalties(*(tensor.to(device) for tensor in vars(self).values()))

    def add_fixed(self, matrix: Tensor) -> Tensor:
        """The matrix, with the fixed precision added in place."""
        index = self.outer.nonzero()
        matrix[index, index.T] += self.fixed
        return matrix

    def initial(self, information: Tensor) -> Tensor:
        """Smoothing parameters that leave about a fifth of each penalty's coefficients free."""
        diagonal = information.diagonal().abs().clamp(min=1e-8)
        ratios = [diagonal[shape > 0] / shape[shape > 0] for shape in self.shapes]
        found = diagonal.new_tensor([float(ratio.quantile(0.8)) for ratio in ratios])
        return found.minimum(self.ceilings)

    def log_prior(self, smoothing: Tensor) -> float:
        """The log density of the log smoothing parameters, and the coefficients' normaliser."""
        precision, size = smoothing @ self.shapes, smoothing.rsqrt()
        normaliser = precision[precision > 0].log().sum() / 2
        return float(normaliser + (SHAPE * size.log() - self.rates * size).sum())

    def slopes(self, smoothing: Tensor, squares: Tensor) -> Tensor:
        """The gradient by log smoothing of the marginal likelihood, where the information is
        constant. ``squares`` is each coefficient's posterior mean square."""
        precision = smoothing @ self.shapes
        surplus = (1 / precision - squares).where(precision > 0, 0.0)
        return (smoothing * (self.shapes @ surplus) + self.rates * smoothing.rsqrt() - SHAPE) / 2
