"""The fitted distribution of a transformation model: P(Y <= y) = F((h(y) - mu) / sigma)."""

import math
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor

from drift_formula.data.dataset import Response
from drift_formula.distributions.standard import Base
from drift_formula.distributions.support import Bounded, Levels
from drift_formula.engine.design.matrix import Rows
from drift_formula.engine.device import REAL, real
from drift_formula.families.distribution import PredictiveDistribution, mix
from drift_formula.families.transformation.likelihood import EXACT, Bounds, Censored
from drift_formula.flows.flow import Flow

_MOST_STEPS = 120  # for a quantile: every other one halves a range, down to the last digit
_FARTHEST = 1e-24  # tail probability at which quadrature stops


@dataclass(frozen=True)
class Transformed(PredictiveDistribution):
    """``weights`` are those of the flow's basis, as (draws, rows or 1, functions).

    ``mended`` is the most probability that had to be moved to make each row's flow rise.
    """

    interpolates: ClassVar[bool] = True
    base: Base
    flow: Flow
    weights: Tensor
    mended: Tensor | None = None

    @property
    def link(self) -> Base:
        return self.base

    @property
    def log_scale(self) -> Tensor:
        return self.predictors["scale"]

    @property
    def width(self) -> int:
        return max(self.weights.shape[2], super().width)

    @property
    def inversion_effort(self) -> int:
        """Rows with flows of their own each tabulate theirs."""
        return 515 * (self.weights.shape[1] > 1)

    def take(self, rows: Rows) -> "Transformed":
        weights = self.weights if self.weights.shape[1] == 1 else self.weights[:, rows]
        return replace(super().take(rows), weights=weights)

    def at_mean_draw(self) -> "Transformed":
        return replace(super().at_mean_draw(), weights=self.weights.mean(0, True))

    def at_draws(self, draws: Tensor) -> "Transformed":
        weights = self.weights.expand(-1, len(self), -1)[draws, torch.arange(len(self))]
        return replace(super().at_draws(draws), weights=weights[None])

    def shape_parameters(self) -> list[Tensor]:
        return [self.weights[0]]

    @property
    def seen(self) -> Tensor:
        return self.flow.restore(real(self.flow.spacing.ends))

    def _latent(self, u: Tensor) -> tuple[Tensor, Tensor]:
        values, slopes = self.flow.evaluate(u, self.weights)
        finite = values.isfinite()  # infinities stay out of the product, whose gradient they spoil
        z = (values.where(finite, 0.0) - self.location) * (-self.log_scale).exp()
        return z.where(finite, values), slopes

    def latent(self, y: Tensor) -> Tensor:
        return self._latent(self.flow.standardise(y))[0]

    def logpdf(self, y: Tensor) -> Tensor:
        z, slopes = self._latent(self.flow.standardise(y))
        if self.support.discrete:
            low, high = self.support.limits
            impossible = (y > y.floor()) | (y < low) | (y > high)
            below = self.latent(y - 1).clamp(-1e100, 700)
            logs = self.base.log_between(below, z.clamp(-700, 1e100)).where(~z.isnan(), z)
            return mix(logs).masked_fill(impossible, -math.inf)
        logs = self.base.logpdf(z) + slopes.log() - self.log_scale + self.flow.log_stretch(y)
        logs = logs.masked_fill(z.isinf(), -math.inf)
        if (on_bound := self.support.has_mass(y)).any():
            ends = self._latent_bounds()
            lowest = y == self.support.limits[0]
            masses = self.base.logcdf(ends[:, :1]), self.base.logsf(ends[:, -1:])
            logs = torch.where(lowest, *masses).where(on_bound, logs)
        return mix(logs)

    def _latent_bounds(self) -> Tensor:
        """The latent values beyond which a row is on a bound: one for each closed end."""
        ends = real([self.support.limits[0], self.support.below_top])
        return self.latent(ends[real(self.support.limits).isfinite(), None])

    def log_rates(self, y: Tensor) -> Tensor:
        # Far out, log density less log survival loses all digits.
        z, slopes = self._latent(self.flow.standardise(y))
        survival, far = self.base.logsf(z), self.base.logsf(z) < -1e8
        # There the base's hazard has become the size of its score.
        own = torch.where(
            far, self.base.score(z.where(far, 1.0)).abs().log(), self.base.logpdf(z) - survival
        )
        logs = own + slopes.log() - self.log_scale + self.flow.log_stretch(y)
        return logs.masked_fill(z == -math.inf, -math.inf)

    def log_hazard(self, y: Tensor) -> Tensor:
        if self.support.discrete:
            return super().log_hazard(y)
        logs = self.mixed_rate(y)
        if (on_bound := self.support.has_mass(y)).any():
            logs = self.logpdf(y).where(y == self.support.limits[0], 0.0).where(on_bound, logs)
        return logs

    def rising(self, weights: Tensor) -> "Transformed":
        """With these weights for each row, mended where its flow would fall.

        There negative weights become almost 0, and the constant keeps the row's bulk in place.
        """
        table, slopes = self.flow.shape.basis(self.flow.nodes[::8])
        if isinstance(self.support, Levels):
            table, slopes = (
                self.flow.shape.basis(self.support.cuts)[0],
                torch.eye(table.shape[1])[1:],
            )
        falls = (weights[..., 1:] <= 0).any(2)
        falls[falls.clone()] = (weights[falls].detach() @ slopes.to(weights).T <= 0).any(1)
        if not falls.any():
            return replace(self, weights=weights)
        wanted = weights[falls]
        mended = wanted[:, 1:].maximum(1e-6 * wanted[:, 1:].detach().abs().amax(1, True))
        location, log_scale = (
            t[:, 0].detach()[falls, None] for t in (self.location, self.log_scale)
        )
        z = (wanted.detach() @ table.T - location) * (-log_scale).exp()
        bulk = self.base.logpdf(z.clamp(-30, 30)).softmax(1)
        constant = wanted[:, 0] + (bulk @ table[:, 1:] * (wanted[:, 1:] - mended)).sum(1)
        found = weights.index_put((falls,), torch.cat([constant[:, None], mended], 1))
        before, after = (
            self.base.logcdf((w.detach() @ table.T - location) * (-log_scale).exp()).exp()
            for w in (wanted, found[falls])
        )
        moved = torch.zeros_like(falls, dtype=REAL).index_put(
            (falls,), (after - before).abs().amax(1)
        )
        return replace(self, weights=found, mended=moved.mean(0))

    def loglik(self, response: Response) -> Tensor:
        bounds = Bounds.of(response)
        eta = {"location": self.location[:, 0], "scale": self.log_scale[:, 0]}
        flow, weights = self.flow, self.weights
        eta |= bounds.predictors(
            lambda y: (each[:, 0] for each in flow.evaluate(flow.standardise(y[None]), weights))
        )
        stretch = flow.log_stretch(bounds.points["first"]).where(bounds.kind == EXACT, 0.0)
        return mix(Censored(self.base, bounds.kind, bounds.truncated).log(eta)) + stretch

    def shortfall(self, response: Response) -> Tensor:
        base = self.base
        lower, upper = (self.latent(real(y)[None])[0, 0] for y in (response.lower, response.upper))
        best = _likeliest(base, (upper - lower).nan_to_num(0.0, 1e3).clamp(max=1e3))
        return torch.where(
            lower == upper,
            base.logpdf(0 * lower) - base.logpdf(lower),
            base.log_between(*best)
            - base.log_between(lower.clamp(-1e100, 700), upper.clamp(-700, 1e100)),
        )

    def _standardised(self, z: Tensor, polish: int = 4) -> Tensor:
        if isinstance(self.support, Levels):
            z = z - 1e-10  # a level's own probability reaches it, in spite of rounding
        return self.flow.invert(self.location + self.log_scale.exp() * z, self.weights, polish)

    def at_latent(self, z: Tensor) -> Tensor:
        if len(self.location) == 1:
            return self.flow.restore(self._standardised(z)[0])
        return self._mixed_level(z) if self.support.discrete else self._mixed_quantile(z)

    def _excess(self, latent: Tensor, z: Tensor) -> tuple[Tensor, Tensor]:
        """How far the mixture is past the order F(z), in the log of the nearer tail; that log."""
        base, right = self.base, z > 0
        above = mix(base.logsf(latent)) if right.any() else z
        tail = above if right.all() else above.where(right, mix(base.logcdf(latent)))
        return torch.where(right, base.logsf(z) - tail, tail - base.logcdf(z)), tail

    def _mixed_level(self, z: Tensor) -> Tensor:
        """By bisection, as a mixture's quantile lies among those of its parts."""
        each = self.flow.restore(self._standardised(z))
        low, high = each.amin(0) - 1, each.amax(0)
        for _ in range(_MOST_STEPS):
            if not (high - low > 1).any():
                break
            middle = ((low + high) / 2).ceil()
            reached = self._excess(self.latent(middle), z)[0] >= -1e-12
            low, high = low.where(reached, middle), middle.where(reached, high)
        return high

    def _mixed_quantile(self, z: Tensor) -> Tensor:
        """By Newton steps, or bisection where one would leave what is known to hold the answer."""
        each, slack = self._standardised(z, polish=0), self.flow.nodes[1:-1].diff().max()
        low, high, u = each.amin(0) - slack, each.amax(0) + slack, each.mean(0)
        done = ~u.isfinite()
        for step in range(_MOST_STEPS):
            if done.all():
                break
            latent, slopes = self._latent(u)
            excess, tail = self._excess(latent, z)
            rate = ((self.base.logpdf(latent) - self.log_scale - tail).exp() * slopes).mean(0)
            low, high = low.where(excess >= 0, u), u.where(excess >= 0, high)
            ahead = u - excess / rate
            # Newton's steps can circle or crawl, so after a while every other step halves.
            taken = (low <= ahead) & (ahead <= high) & (step < 8 or step % 2 == 0)
            u = u.where(done, ahead.where(taken, (low + high) / 2))
            done |= (taken & (excess.abs() < 1e-7)) | (high - low < 1e-13 * (1 + u.abs()))
        return self.flow.restore(u)

    def moment(self, order: int, about: Tensor | float = 0.0) -> Tensor:
        if self.support.discrete:
            return self._discrete_moment(order, about)
        reach = torch.tensor(_FARTHEST, dtype=REAL)
        low, high = (float(end.asinh()) for end in (self.base.ppf(reach), self.base.isf(reach)))
        # The trapezoid rule in asinh(z), with added nodes wherever the flow bends.
        single = len(self.location) == 1
        t = torch.linspace(low, high, 200 if single else 60, dtype=REAL)[None, :, None]
        if single and self.flow.shape.size > 2:
            bends = self._latent(self.flow.nodes[::4, None])[0].detach().asinh().clamp(low, high)
            t = torch.cat([t.expand(1, -1, len(self)), bends], 1).sort(1).values
        if isinstance(self.support, Bounded):
            # The slope of y jumps at a bound, so there is a node on either side.
            ends = self._latent_bounds().detach().asinh()
            kinks = torch.cat([ends - 1e-5, ends + 1e-5], 1).clamp(low, high)
            t = torch.cat([t.expand(len(kinks), -1, len(self)), kinks], 1).sort(1).values
        z = t.sinh()
        y = self.flow.restore(self._standardised(z, polish=int(self.location.requires_grad)))
        density = self.base.logpdf(z).exp()
        integrand = (y - about) ** order * density
        total = torch.trapezoid(integrand * t.cosh(), t, dim=1)
        total = total / torch.trapezoid(density * t.cosh(), t, dim=1)
        if self.support.exponential and math.isfinite(self.base.tail_rates[1]):
            # A power-law tail: the rest of the integral is closed, and may be infinite.
            slopes = self.flow.evaluate(self.flow.nodes[-1:, None], self.weights)[1]
            growth = order * self.flow.spacing.spread * self.log_scale.exp() / slopes
            decay = (self.base.tail_rates[1] - growth)[:, 0]
            total = (total + integrand[:, -1] / decay).masked_fill(decay <= 0, math.inf)
        least, most = (end - about for end in real(self.support.limits))
        return total.mean(0).clamp(least, most) if order == 1 else total.mean(0)

    def _discrete_moment(self, order: int, about: Tensor | float) -> Tensor:
        """g(0) + the sum of (g(k + 1) - g(k)) P(Y > k), with large k thinned geometrically."""
        if isinstance(self.support, Levels):
            k = torch.arange(self.support.count, dtype=REAL)
        else:
            far = self.flow.restore(
                self._standardised(self.base.isf(torch.tensor([[1e-12]], dtype=REAL)))
            )
            last = min(float(far.detach().max()) + 2, 1e15)
            k = torch.logspace(0, math.log10(last), int(150 * math.log(last)), dtype=REAL)
            k = torch.cat([k.new_zeros(1), k.round().unique()])
        starts, ends = k[:-1, None], k[1:, None]
        middle = (starts + ends - 1) / 2
        survival = (self.logsf(middle.floor()).exp() + self.logsf(middle.ceil()).exp()) / 2
        rises = (ends - about) ** order - (starts - about) ** order
        return (-about) ** order + (rises * survival).sum(0)


def _likeliest(base: Base, width: Tensor) -> tuple[Tensor, Tensor]:
    """The interval of this width with most probability, whose ends have the same density."""
    low, high = -width, torch.zeros_like(width)
    for _ in range(40):
        middle = (low + high) / 2
        rising = base.logpdf(middle + width) > base.logpdf(middle)
        low, high = middle.where(rising, low), high.where(rising, middle)
    return low, low + width
