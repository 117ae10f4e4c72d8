"""Bases of increasing functions, whose positive combinations are the monotone transformations.

Each basis is a constant followed by increasing functions of the standardised response. Equal
weights on the increasing functions give a straight line. Beyond ``ends`` every function is
extrapolated linearly, so the transformation is unbounded and the density integrates to 1.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import ClassVar

import torch
from torch import Tensor

from drift_formula.engine.design.quantile_scale import QuantileScale
from drift_formula.engine.device import REAL
from drift_formula.engine.optimise.linear_algebra import TINY


def tanh(x: Tensor) -> Tensor:
    """Return tanh(x) through the logistic function, which torch computes in under half the time."""
    logistic = (2 * x).sigmoid_()
    return 2 * logistic - 1 if x.requires_grad else logistic.mul_(2).sub_(1)


class Shape:
    """A basis. If it is ``smooth``, differences between adjacent log weights are penalised."""

    smooth: ClassVar[bool] = True
    ends: tuple[float, float]

    @cached_property
    def size(self) -> int:
        """The number of basis functions, with the constant."""
        return self.basis(torch.zeros((), dtype=REAL))[0].shape[-1]

    def rising(self, u: Tensor) -> tuple[Tensor, Tensor]:
        """Return the values and derivatives of the increasing functions, for u within ``ends``."""
        raise NotImplementedError

    def basis(self, u: Tensor) -> tuple[Tensor, Tensor]:
        """Return the values and derivatives of all the basis functions, for any u."""
        inside = u.clamp(*self.ends)
        values, slopes = self.rising(inside)
        values = torch.addcmul(values, (u - inside)[..., None], slopes)
        ones = torch.ones_like(u)[..., None]
        return torch.cat([ones, values], -1), torch.cat([0 * ones, slopes], -1)


@dataclass(frozen=True)
class Line(Shape):
    ends: tuple[float, float] = (-1.0, 1.0)

    def rising(self, u: Tensor) -> tuple[Tensor, Tensor]:
        return u[..., None], torch.ones_like(u)[..., None]


@dataclass(frozen=True)
class Thresholds(Shape):
    """Step functions, which give a free threshold at each of u = 0, 1, ..., ``cuts`` - 1."""

    smooth: ClassVar[bool] = False
    cuts: int
    ends: tuple[float, float]

    def rising(self, u: Tensor) -> tuple[Tensor, Tensor]:
        values = (u[..., None] > torch.arange(self.cuts - 1, dtype=REAL) + 0.5).to(REAL)
        return values, torch.zeros_like(values)


@dataclass(frozen=True)
class Bernstein(Shape):
    """A Bernstein polynomial, parameterised by the increments of its coefficients.

    With ``warp`` = (c, s), it is a polynomial in asinh((u - c) / s), which is linear near c and
    logarithmic far from it. Equal weights then give only roughly a straight line.
    """

    order: int
    ends: tuple[float, float]
    warp: tuple[float, float] | None = None

    def rising(self, u: Tensor) -> tuple[Tensor, Tensor]:
        if self.warp is None:
            return self._polynomial(u, *self.ends)
        centre, width = self.warp
        low, high = (math.asinh((end - centre) / width) for end in self.ends)
        v = (u - centre) / width
        values, slopes = self._polynomial(v.asinh(), low, high)
        # Each function is scaled by du/dasinh at its peak.
        heights = torch.linspace(low, high, self.order, dtype=REAL).cosh()
        return values * width * heights, slopes * heights * (1 + v * v).rsqrt()[..., None]

    def _polynomial(self, u: Tensor, low: float, high: float) -> tuple[Tensor, Tensor]:
        length = high - low
        t = ((u - low) / length).clamp(1e-15, 1 - 1e-15)[..., None]
        k = torch.arange(self.order, dtype=REAL)
        binomial = torch.lgamma(k[-1] + 1) - torch.lgamma(k + 1) - torch.lgamma(k[-1] - k + 1)
        slopes = torch.exp(torch.addcmul(binomial + k[-1] * torch.log1p(-t), k, t.logit()))
        # The integral of polynomial k is t times itself plus all the later ones, over the order.
        later = slopes @ (k[:, None] > k).to(REAL)
        return torch.addcmul(later, t, slopes) * (length / self.order), slopes


@dataclass(frozen=True)
class MonotoneNetwork(Shape):
    """A network of tanh units with positive weights, whose last hidden layer is the basis."""

    weights: tuple[Tensor, ...]
    biases: tuple[Tensor, ...]
    heights: Tensor
    ends: tuple[float, float]

    @classmethod
    def along(cls, quantile_scale: QuantileScale, units: tuple[int, ...]) -> "MonotoneNetwork":
        """Return a network whose units are spread over the quantile scale of each layer's input."""
        weights, biases = [], []
        mixing, seen = torch.ones(1, dtype=REAL), quantile_scale
        for count in units:
            centres, widths = seen.place(count, beyond=1.0 if count > 5 else -0.5)
            weights.append(mixing[:, None] / widths)
            biases.append(-centres / widths)
            mixing = widths / 2
            seen = replace(seen, knots=tanh((seen.knots[:, None] - centres) / widths) @ mixing)
        return cls(tuple(weights), tuple(biases), mixing, quantile_scale.ends)._straightened(
            quantile_scale.knots
        )

    @classmethod
    def random(
        cls, quantile_scale: QuantileScale, units: tuple[int, ...], generator: torch.Generator
    ) -> "MonotoneNetwork":
        """Return weights uniform on (0, 3 / max(fan in, fan out)): the DRIFT paper's equation 3."""
        fans = pairwise((1, *units, 1))
        *weights, last = (
            torch.rand(fan, generator=generator, dtype=REAL) * 3 / max(fan) for fan in fans
        )
        biases = tuple(weight.new_zeros(weight.shape[1]) for weight in weights)
        return cls(tuple(weights), biases, last[:, 0], quantile_scale.ends)

    def _straightened(self, points: Tensor) -> "MonotoneNetwork":
        """Rescale the units to add up to a line at these points, by Richardson-Lucy iterations."""
        slopes = self.rising(points)[1]
        gains = torch.ones_like(self.heights)
        for _ in range(10):
            gains = gains * (slopes.T @ (1 / (slopes @ gains))) / slopes.sum(0).clamp(min=TINY)
        return replace(self, heights=self.heights * gains.clamp(min=1e-3))

    def rising(self, u: Tensor) -> tuple[Tensor, Tensor]:
        values, slopes, one = u[..., None], None, u.new_tensor(1 + 1e-15)
        for weight, bias in zip(self.weights, self.biases, strict=True):
            if slopes is None:  # a matrix product is slow where there is nothing to add up
                values, slopes = tanh(torch.addcmul(bias, values, weight[0])), weight[0]
            else:
                values, slopes = tanh(values @ weight + bias), slopes @ weight
            slopes = slopes * torch.addcmul(one, values, values, value=-1)
        assert slopes is not None
        return values * self.heights, slopes * self.heights
