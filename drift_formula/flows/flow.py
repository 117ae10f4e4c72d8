"""The monotone transformation h of the response (the inverse reference flow), and its inverse."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from drift_formula.distributions.support import Bounded, Counts, Levels, Positive, Support
from drift_formula.engine.design.quantile_scale import QuantileScale
from drift_formula.engine.device import REAL
from drift_formula.engine.optimise.linear_algebra import TINY
from drift_formula.engine.optimise.monotone import WeightTransform
from drift_formula.flows.shapes import Bernstein, Line, MonotoneNetwork, Shape, Thresholds
from drift_formula.storage.forms import PLAIN, TENSOR, Each, Fields, OneOf, plain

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
    bounded=Fields(Bounded, **plain("low", "high", "margins", "reach")),
    counts=Fields(Counts, largest=PLAIN),
    levels=Fields(Levels, count=PLAIN),
)
_SHAPE = OneOf(
    line=Fields(Line, ends=PLAIN),
    thresholds=Fields(Thresholds, cuts=PLAIN, ends=PLAIN),
    bernstein=Fields(Bernstein, order=PLAIN, ends=PLAIN, warp=PLAIN),
    monotone_network=Fields(
        MonotoneNetwork, weights=Each(TENSOR), biases=Each(TENSOR), heights=TENSOR, ends=PLAIN
    ),
)
FLOW = Fields(Flow, support=_SUPPORT, spacing=QUANTILE_SCALE.at("quantile_scale"), shape=_SHAPE)
