"""The predictive distribution of a transformation model."""

import math
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor

from drift_formula.data.dataset import Response
from drift_formula.distributions.standard import BASES, LONG_TAILED, BaseDistribution
from drift_formula.distributions.support import Bounded, Levels
from drift_formula.engine.design.matrix import Rows
from drift_formula.engine.device import REAL, real
from drift_formula.families.distribution import OfDraws, PredictiveDistribution, mix
from drift_formula.families.transformation.likelihood import EXACT, Bounds, Censored
from drift_formula.flows.flow import Flow

_MOST_STEPS = 120  # every other step of a search halves its bracket, which reaches the last digit
_INVERSION_TABLE = 515  # the most nodes at which a flow is tabulated in order to invert it
_FARTHEST = 1e-24  # the tail probability at which the integral for a moment stops


@dataclass(frozen=True)
class TransformationDistribution(PredictiveDistribution):
    """The distribution P(Y <= y) = F((h(y) - mu) / sigma), for the ``base`` F and the flow h.

    Attributes
    ----------
    weights : Tensor
        The weights of the flow's basis, with the shape (draws, rows or 1, functions).
    cdf_correction : Tensor, optional
        After `rising`, the largest change in each row's cdf that it had to make.
    """

    interpolates: ClassVar[bool] = True
    base: BaseDistribution
    flow: Flow
    weights: Tensor
    cdf_correction: Tensor | None = None

    @property
    def link(self) -> BaseDistribution:
        return self.base

    @property
    def log_scale(self) -> Tensor:
        return self.predictors["scale"]

    @property
    def width(self) -> int:
        return max(self.weights.shape[2], super().width)

    @property
    def inversion_effort(self) -> int:
        """If the rows have different flows, each needs a table of its own."""
        return _INVERSION_TABLE if self.weights.shape[1] > 1 else 0

    def take(self, rows: Rows) -> "TransformationDistribution":
        weights = self.weights if self.weights.shape[1] == 1 else self.weights[:, rows]
        return replace(super().take(rows), weights=weights)

    def map_draws(self, function: OfDraws) -> "TransformationDistribution":
        return replace(super().map_draws(function), weights=function(self.weights))

    def at_draws(self, draws: Tensor) -> "TransformationDistribution":
        weights = self.weights.expand(-1, len(self), -1)[draws, torch.arange(len(self))]
        return replace(super().at_draws(draws), weights=weights[None])

    def shape_parameters(self) -> list[Tensor]:
        return [self.weights[0]]

    @property
    def seen(self) -> Tensor:
        return self.flow.restore(real(self.flow.quantile_scale.ends))

    def _latent(self, u: Tensor) -> tuple[Tensor, Tensor]:
        """Return the latent value and the flow's slope at the standardised response u."""
        values, slopes = self.flow.evaluate(u, self.weights)
        finite = values.isfinite()  # an infinity in the product would make its gradient NaN
        z = (values.where(finite, 0.0) - self.location) * (-self.log_scale).exp()
        return z.where(finite, values), slopes

    def latent(self, y: Tensor) -> Tensor:
        return self._latent(self.flow.standardise(y))[0]

    def log_densities(self, y: Tensor) -> Tensor:
        z, slopes = self._latent(self.flow.standardise(y))
        if self.support.discrete:
            low, high = self.support.limits
            impossible = (y > y.floor()) | (y < low) | (y > high)
            below = self.latent(y - 1).clamp(-1e100, 700)
            logs = self.base.log_prob_between(below, z.clamp(-700, 1e100)).where(~z.isnan(), z)
            return logs.masked_fill(impossible, -math.inf)
        logs = self.base.logpdf(z) + slopes.log() - self.log_scale + self.flow.log_jacobian(y)
        logs = logs.masked_fill(z.isinf(), -math.inf)
        if (on_bound := self.support.has_mass(y)).any():
            ends = self._latent_bounds()
            lowest = y == self.support.limits[0]
            masses = self.base.logcdf(ends[:, :1]), self.base.logsf(ends[:, -1:])
            logs = torch.where(lowest, *masses).where(on_bound, logs)
        return logs

    def _latent_bounds(self) -> Tensor:
        """Return, for each finite bound, the latent value beyond which the response lies on it."""
        ends = real([self.support.limits[0], self.support.below_top])
        return self.latent(ends[real(self.support.limits).isfinite(), None])

    def log_hazards(self, y: Tensor) -> Tensor:
        z, slopes = self._latent(self.flow.standardise(y))
        survival = self.base.logsf(z)
        far = survival < -1e8
        # Far in the tail, log density minus log survival loses all precision. There the base's
        # hazard equals the absolute value of its score.
        base_hazard = torch.where(
            far, self.base.score(z.where(far, 1.0)).abs().log(), self.base.logpdf(z) - survival
        )
        logs = base_hazard + slopes.log() - self.log_scale + self.flow.log_jacobian(y)
        return logs.masked_fill(z == -math.inf, -math.inf)

    def log_hazard(self, y: Tensor) -> Tensor:
        logs = super().log_hazard(y)
        if not self.support.discrete and (on_bound := self.support.has_mass(y)).any():
            logs = self.logpdf(y).where(y == self.support.limits[0], 0.0).where(on_bound, logs)
        return logs

    def rising(self, weights: Tensor) -> "TransformationDistribution":
        """Return the distribution with these weights, corrected where a flow would decrease.

        In such a row the negative weights become almost 0, and the flow's constant is adjusted so
        that the bulk of the distribution stays in place.
        """
        table, slopes = self.flow.shape.basis(self.flow.nodes[::8])
        if isinstance(self.support, Levels):
            table = self.flow.shape.basis(self.support.cuts)[0]
            slopes = torch.eye(table.shape[1])[1:]
        falls = (weights[..., 1:] <= 0).any(2)
        falls[falls.clone()] = (weights[falls].detach() @ slopes.to(weights).T <= 0).any(1)
        if not falls.any():
            return replace(self, weights=weights)
        falling = weights[falls]
        mended = falling[:, 1:].maximum(1e-6 * falling[:, 1:].detach().abs().amax(1, True))
        location, log_scale = (
            t[:, 0].detach()[falls, None] for t in (self.location, self.log_scale)
        )
        z = (falling.detach() @ table.T - location) * (-log_scale).exp()
        bulk = self.base.logpdf(z.clamp(-30, 30)).softmax(1)
        constant = falling[:, 0] + (bulk @ table[:, 1:] * (falling[:, 1:] - mended)).sum(1)
        found = weights.index_put((falls,), torch.cat([constant[:, None], mended], 1))
        before, after = (
            self.base.logcdf((w.detach() @ table.T - location) * (-log_scale).exp()).exp()
            for w in (falling, found[falls])
        )
        moved = torch.zeros_like(falls, dtype=REAL).index_put(
            (falls,), (after - before).abs().amax(1)
        )
        return replace(self, weights=found, cdf_correction=moved.mean(0))

    def loglik(self, response: Response) -> Tensor:
        bounds = Bounds.of(response)
        eta = {"location": self.location[:, 0], "scale": self.log_scale[:, 0]}
        flow, weights = self.flow, self.weights
        eta |= bounds.predictors(
            lambda y: (each[:, 0] for each in flow.evaluate(flow.standardise(y[None]), weights))
        )
        stretch = flow.log_jacobian(bounds.points["first"]).where(bounds.kind == EXACT, 0.0)
        return mix(Censored(self.base, bounds.kind, bounds.truncated).log(eta)) + stretch

    def half_deviance(self, response: Response) -> Tensor:
        base = self.base
        lower, upper = (self.latent(real(y)[None])[0, 0] for y in (response.lower, response.upper))
        best = _likeliest_interval(base, (upper - lower).nan_to_num(0.0, 1e3).clamp(max=1e3))
        return torch.where(
            lower == upper,
            base.logpdf(0 * lower) - base.logpdf(lower),
            base.log_prob_between(*best)
            - base.log_prob_between(lower.clamp(-1e100, 700), upper.clamp(-700, 1e100)),
        )

    def _inverse_flow(self, z: Tensor, polish: int = 4) -> Tensor:
        """Return each draw's standardised quantile, refined by up to ``polish`` Newton steps."""
        if isinstance(self.support, Levels):
            z = z - 1e-10  # so that the quantile of P(Y <= k) is k, despite rounding
        return self.flow.invert(self.location + self.log_scale.exp() * z, self.weights, polish)

    def at_latent(self, z: Tensor) -> Tensor:
        if len(self.location) == 1:
            return self.flow.restore(self._inverse_flow(z)[0])
        return (
            self._discrete_mixture_quantile(z)
            if self.support.discrete
            else self._continuous_mixture_quantile(z)
        )

    def near_latent(self, z: Tensor) -> Tensor:
        if len(self.location) > 1:
            return self.at_latent(z)
        return self.flow.restore(self._inverse_flow(z, polish=0)[0])

    def _tail_error(self, latent: Tensor, z: Tensor) -> tuple[Tensor, Tensor]:
        """Return how far the mixture's cdf exceeds F(z), and the log of its smaller tail.

        The difference is measured on the log of that tail.
        """
        base, right = self.base, z > 0
        above = mix(base.logsf(latent)) if right.any() else z
        tail = above if right.all() else above.where(right, mix(base.logcdf(latent)))
        return torch.where(right, base.logsf(z) - tail, tail - base.logcdf(z)), tail

    def _discrete_mixture_quantile(self, z: Tensor) -> Tensor:
        """Find the quantile by bisection, between the smallest and largest of the draws' own."""
        each = self.flow.restore(self._inverse_flow(z))
        low, high = each.amin(0) - 1, each.amax(0)
        for _ in range(_MOST_STEPS):
            if not (high - low > 1).any():
                break
            middle = ((low + high) / 2).ceil()
            reached = self._tail_error(self.latent(middle), z)[0] >= -1e-12
            low, high = low.where(reached, middle), middle.where(reached, high)
        return high

    def _continuous_mixture_quantile(self, z: Tensor) -> Tensor:
        """Find the quantile by Newton's method, bracketed by the quantiles of the draws.

        The general `searched_quantile` would start from the moments, which here need numerical
        integration and may be infinite.
        """
        each, slack = self._inverse_flow(z, polish=0), self.flow.nodes[1:-1].diff().max()
        low, high, u = each.amin(0) - slack, each.amax(0) + slack, each.mean(0)
        done = ~u.isfinite()
        for step in range(_MOST_STEPS):
            if done.all():
                break
            latent, slopes = self._latent(u)
            error, tail = self._tail_error(latent, z)
            rate = ((self.base.logpdf(latent) - self.log_scale - tail).exp() * slopes).mean(0)
            low, high = low.where(error >= 0, u), u.where(error >= 0, high)
            ahead = u - error / rate
            # Newton's steps can cycle or crawl, so after a while every other step bisects.
            taken = (low <= ahead) & (ahead <= high) & (step < 8 or step % 2 == 0)
            u = u.where(done, ahead.where(taken, (low + high) / 2))
            done |= (taken & (error.abs() < 1e-7)) | (high - low < 1e-13 * (1 + u.abs()))
        return self.flow.restore(u)

    def moment(self, order: int, about: Tensor | float = 0.0) -> Tensor:
        if self.support.discrete:
            return self._discrete_moment(order, about)
        return super().moment(order, about)

    def moments(self, order: int, about: Tensor | float = 0.0) -> Tensor:
        reach = torch.tensor(_FARTHEST, dtype=REAL)
        bulk = BASES["normal"] if self.base is LONG_TAILED else self.base  # whose tails add 1e-8
        low, high = (float(end.asinh()) for end in (bulk.ppf(reach), bulk.isf(reach)))
        # The trapezoid rule in asinh(z), with added nodes wherever the flow bends.
        single = len(self.location) == 1
        t = torch.linspace(low, high, 200 if single else 60, dtype=REAL)[None, :, None]
        if single and self.flow.shape.size > 2:
            curved = self._latent(self.flow.nodes[::4, None])[0].detach().asinh().clamp(low, high)
            t = torch.cat([t.expand(1, -1, len(self)), curved], 1).sort(1).values
        if isinstance(self.support, Bounded):
            # The slope of y jumps at a bound, so there is a node on either side.
            ends = self._latent_bounds().detach().asinh()
            kinks = torch.cat([ends - 1e-5, ends + 1e-5], 1).clamp(low, high)
            t = torch.cat([t.expand(len(kinks), -1, len(self)), kinks], 1).sort(1).values
        z = t.sinh()
        y = self.flow.restore(self._inverse_flow(z, polish=int(self.location.requires_grad)))
        density = self.base.logpdf(z).exp()
        integrand = (y - about) ** order * density
        total = torch.trapezoid(integrand * t.cosh(), t, dim=1)
        total = total / torch.trapezoid(density * t.cosh(), t, dim=1)
        if self.support.exponential and math.isfinite(self.base.tail_rates[1]):
            # In a power-law tail the rest of the integral has a closed form, and may be infinite.
            slopes = self.flow.evaluate(self.flow.nodes[-1:, None], self.weights)[1]
            growth = order * self.flow.quantile_scale.spread * self.log_scale.exp() / slopes
            decay = (self.base.tail_rates[1] - growth)[:, 0]
            total = (total + integrand[:, -1] / decay).masked_fill(decay <= 0, math.inf)
        least, most = (end - about for end in real(self.support.limits))
        return total.clamp(least, most) if order == 1 else total

    def _discrete_moment(self, order: int, about: Tensor | float) -> Tensor:
        """Return E g(Y) = g(0) + sum (g(k + 1) - g(k)) P(Y > k), with large k thinned out."""
        if isinstance(self.support, Levels):
            k = torch.arange(self.support.count, dtype=REAL)
        else:
            far = self.flow.restore(
                self._inverse_flow(self.base.isf(torch.tensor([[1e-12]], dtype=REAL)))
            )
            last = min(float(far.detach().max()) + 2, 1e15)
            k = torch.logspace(0, math.log10(last), int(150 * math.log(last)), dtype=REAL)
            k = torch.cat([k.new_zeros(1), k.round().unique()])
        starts, ends = k[:-1, None], k[1:, None]
        middle = (starts + ends - 1) / 2
        survival = (self.logsf(middle.floor()).exp() + self.logsf(middle.ceil()).exp()) / 2
        rises = (ends - about) ** order - (starts - about) ** order
        return (-about) ** order + (rises * survival).sum(0)


def _likeliest_interval(base: BaseDistribution, width: Tensor) -> tuple[Tensor, Tensor]:
    """Return the most probable interval of this width, whose ends have the same density."""
    low, high = -width, torch.zeros_like(width)
    for _ in range(40):
        middle = (low + high) / 2
        rising = base.logpdf(middle + width) > base.logpdf(middle)
        low, high = middle.where(rising, low), high.where(rising, middle)
    return low, low + width
