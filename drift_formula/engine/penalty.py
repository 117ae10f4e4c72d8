"""Gaussian priors on the coefficients, and the priors of their smoothing parameters."""

from dataclasses import dataclass

import torch
from torch import Tensor

STIFFEST = 1e20
WIDEST = 400  # a penalty on more coefficients than this has a well-determined smoothing parameter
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
    """

    shapes: Tensor
    rates: Tensor
    ceilings: Tensor
    outer: Tensor
    fixed: Tensor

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

    def widening(self, smoothing: Tensor, theta: Tensor, covariance: Tensor) -> Tensor:
        """What not knowing the smoothing parameters adds to the covariance.

        Each in turn is integrated out on a grid, under a wide exponential prior on its sd.
        Without this, a term that the evidence shrinks to a line gets the band of a line.
        """
        added = torch.zeros_like(covariance)
        precision = smoothing @ self.shapes
        for shape, amount, rate in zip(self.shapes, smoothing, self.rates, strict=True):
            own = shape.nonzero()[:, 0]
            if len(own) > WIDEST:
                continue
            weight = (amount * shape[own]).sqrt()
            scaled = weight[:, None] * covariance[own][:, own] * weight
            held, axes = torch.linalg.eigh(scaled)
            # Along an axis without information, or with less than none, the data pull nowhere.
            mode = axes.T @ (weight * theta[own]) * (held < 1 - 1e-12)
            held = held.clamp(1e-12, 1)
            # The amount times `factors` multiplies the precision along each axis by `gain`.
            factors = torch.linspace(-20, 6, 105, dtype=theta.dtype).exp()[:, None]
            gain = 1 + (factors - 1) * held
            prior = 1 + (factors - 1) * amount * shape[own] / precision[own]
            evidence = (mode.square() / held * (1 / gain - 1) - gain.log() + prior.log()).sum(1)
            sd = (amount * factors[:, 0]).rsqrt()
            decay = rate + 1 / (3 * amount.rsqrt() + 2)
            posterior = (0.5 * evidence + sd.log() - decay * sd).softmax(0)
            shifts = mode * (1 / gain - 1)
            spread = (posterior @ (held * (1 / gain - 1))).clamp(min=0)
            extra = shifts.T @ (posterior[:, None] * shifts) + torch.diag(spread)
            reach = covariance[:, own] @ (weight[:, None] * axes / held)
            added += reach @ extra @ reach.T
        return added
