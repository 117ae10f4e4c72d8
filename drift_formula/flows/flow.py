"""The monotone transformation h of the response: its increasing bases and its inverse.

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

from drift_formula.distributions.support import Bounded, Counts, Levels, Positive, Support
from drift_formula.engine.design.quantile_scale import QuantileScale
from drift_formula.engine.device import REAL
from drift_formula.engine.optimise.constraints import WeightTransform
from drift_formula.engine.optimise.linear_algebra import TINY
from drift_formula.flows.time_change import TimeChange
from drift_formula.storage.forms import PLAIN, TENSOR, Each, Fields, OneOf, plain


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
    """A network of tanh units with positive weights, whose last hidden layer is the basis.

    Any ``origins`` are subtracted from the units, to make them 0 at the centre. Otherwise a steep
    tail adds a huge constant there, and the covariance loses the digits that predictions need.
    """

    weights: tuple[Tensor, ...]
    biases: tuple[Tensor, ...]
    heights: Tensor
    ends: tuple[float, float]
    origins: Tensor | None = None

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
        network = cls(tuple(weights), tuple(biases), mixing, quantile_scale.ends)
        network = network._straightened(quantile_scale.knots)
        return replace(network, origins=network.rising(mixing.new_zeros(()))[0])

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
        values = values * self.heights
        return values if self.origins is None else values - self.origins, slopes * self.heights


_MAX_BISECTIONS = 36  # bisections, which leave about 1e-11 of an interval


@dataclass(frozen=True)
class Flow:
    """The transformation h(y) = basis(u) @ weights, where u is the standardised response.

    The support maps y to the real line, the quantile scale standardises it, and the shape gives the
    basis. Values have the shape (points, rows), weights (draws, rows, basis functions), and results
    (draws, points, rows). Values and weights that all rows share have one row.
    """

    support: Support
    quantile_scale: QuantileScale
    shape: Shape

    def standardise(self, y: Tensor) -> Tensor:
        return self.quantile_scale.standardise(self.support.forward(y))

    def restore(self, u: Tensor) -> Tensor:
        """Return the response y at the standardised value u."""
        return self.support.backward(self.quantile_scale.centre + self.quantile_scale.spread * u)

    def log_jacobian(self, y: Tensor) -> Tensor:
        """Return the log Jacobian, log du/dy."""
        return self.support.log_jacobian(y) - math.log(self.quantile_scale.spread)

    def evaluate(self, u: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Return h and dh/du, for u with or without a leading axis of draws."""
        finite = u.nan_to_num(0.0, 0.0, 0.0)
        inside, rising = finite.clamp(*self.shape.ends), weights[..., 1:]
        values, slopes = (_combined(part, rising) for part in self.shape.rising(inside))
        values = torch.addcmul(values + weights[:, None, :, 0], finite - inside, slopes)
        return torch.where(u.isfinite(), values, u), slopes

    @cached_property
    def nodes(self) -> Tensor:
        """A grid of u on which h is nearly piecewise linear. The outer intervals are its tails."""
        low, high = self.quantile_scale.ends
        tail = max(high - low, 1.0)
        grid = self.quantile_scale.at(torch.linspace(0, 1, 513, dtype=REAL))
        return torch.cat([grid[:1] - tail, grid, grid[-1:] + tail]).unique()

    @cached_property
    def _at_nodes(self) -> tuple[Tensor, Tensor]:
        return self.shape.basis(self.nodes)

    def invert(self, target: Tensor, weights: Tensor, polish: int = 4) -> Tensor:
        """Return the u at which h equals ``target``.

        It is interpolated on the grid of `nodes`, and refined by up to ``polish`` Newton steps.
        """
        if isinstance(self.support, Levels):
            cuts = self.evaluate(self.support.cuts[:, None], weights)[0]
            return (cuts[:, None] < target[:, :, None]).sum(2).to(REAL)
        nodes, finite, flows = self.nodes, target.nan_to_num(0.0, 0.0, 0.0), weights.detach()
        flows = flows[:, :1] if (flows == flows[:, :1]).all() else flows
        table = flows @ self._at_nodes[0].T
        table = table if (flows[..., 1:] >= 0).all() else table.cummax(-1).values
        sought = finite.detach().mT.reshape(*table.shape[:2], -1).contiguous()
        upper = torch.searchsorted(table, sought).clamp(1, len(nodes) - 1)
        start, end = table.gather(-1, upper - 1), table.gather(-1, upper)
        fraction = (sought - start) / (end - start).clamp(min=TINY)
        if polish > 1 and flows.shape[1] == 1:
            # Cubic Hermite interpolation is so accurate that one Newton step is then enough.
            chords, slopes = table.diff() / nodes.diff(), flows @ self._at_nodes[1].T
            first, last = (
                ((chords / ends).nan_to_num(1.0).clamp(0, 3) - 1).gather(-1, upper - 1)
                for ends in (slopes[..., :-1], slopes[..., 1:])
            )
            t = fraction.clamp(0, 1)
            fraction = fraction + t * (1 - t) * (first - t * (first + last))
        fraction, upper = (t.reshape(finite.mT.shape).mT for t in (fraction, upper))
        low, high = nodes[upper - 1], nodes[upper]
        u = low + fraction * (high - low)
        low = low.masked_fill(upper == 1, -math.inf)
        high = high.masked_fill(upper == len(nodes) - 1, math.inf)
        for _ in range(polish):
            values, slopes = self.evaluate(u.detach(), weights)
            residual = values - finite
            change = residual / slopes.detach().clamp(min=TINY)
            # The last term is zero, and carries the implicit derivative past the clamp.
            u = (u - change).detach().clamp(low, high) + (change.detach() - change)
            if not residual.numel() or residual.abs().max() < 1e-7:
                break
        else:
            u = self._bisect(u, low, high, finite, weights) if polish > 1 else u
        return torch.where(target.isfinite(), u, target)

    def _bisect(
        self, u: Tensor, low: Tensor, high: Tensor, target: Tensor, weights: Tensor
    ) -> Tensor:
        """Refine u by bisection, for where h is nearly a step and Newton's method cycles."""
        for _ in range(_MAX_BISECTIONS):
            residual = self.evaluate(u.detach(), weights)[0] - target
            low, high = low.where(residual > 0, u.detach()), u.detach().where(residual > 0, high)
            unconverged = (residual.abs() > 1e-7 * (1 + target.abs())) & (high - low).isfinite()
            if not unconverged.any():
                break
            u = ((low + high) / 2).where(unconverged, u)
        return u


def _combined(basis: Tensor, weights: Tensor) -> Tensor:
    """Return basis @ weights, with the shape (draws, points, rows)."""
    if weights.shape[:2] == (1, 1):  # one flow, for which einsum's kernel is slow
        return (basis if basis.dim() == 4 else basis[None]) @ weights[0, 0]
    return torch.einsum("smnk,snk->smn" if basis.dim() == 4 else "mnk,snk->smn", basis, weights)


QUANTILE_SCALE = Fields(
    QuantileScale, **plain("centre", "spread", "period"), marks=TENSOR.at("knots")
)
MONOTONE = Fields(WeightTransform, rotation=TENSOR, positive=TENSOR)

_SUPPORT = OneOf(
    real_line=Fields(Support),
    positive_line=Fields(Positive),
    time_change=Fields(TimeChange, **plain("starts", "rates")),
    bounded=Fields(Bounded, **plain("low", "high", "margins", "reach")),
    counts=Fields(Counts, largest=PLAIN),
    levels=Fields(Levels, count=PLAIN),
)
_SHAPE = OneOf(
    line=Fields(Line, ends=PLAIN),
    thresholds=Fields(Thresholds, cuts=PLAIN, ends=PLAIN),
    bernstein=Fields(Bernstein, order=PLAIN, ends=PLAIN, warp=PLAIN),
    monotone_network=Fields(
        MonotoneNetwork,
        weights=Each(TENSOR),
        biases=Each(TENSOR),
        heights=TENSOR,
        ends=PLAIN,
        origins=TENSOR,
    ),
)
FLOW = Fields(Flow, support=_SUPPORT, spacing=QUANTILE_SCALE.at("quantile_scale"), shape=_SHAPE)
