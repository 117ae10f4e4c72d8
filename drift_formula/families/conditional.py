"""The fitted distribution of each row: P(Y <= y) = F((h(y) - mu) / sigma)."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from drift_formula.engine.design import Rows
from drift_formula.engine.device import REAL
from drift_formula.families.censored_likelihood import EXACT, Bounds, log_likelihood
from drift_formula.flows.bases import Base
from drift_formula.flows.flow import Flow
from drift_formula.flows.support import Levels

_FARTHEST = 1e-24  # tail probability at which quadrature stops


def _mix(logs: Tensor) -> Tensor:
    return logs[0] if len(logs) == 1 else logs.logsumexp(0) - math.log(len(logs))


@dataclass(frozen=True)
class Conditional:
    """An equal mixture over draws of the parameters: one draw, unless uncertainty is included.

    ``location`` and ``log_scale`` are (draws, 1, rows). Arguments and results are (points, rows),
    and an argument that all rows share may have one row.
    """

    base: Base
    flow: Flow
    location: Tensor
    log_scale: Tensor
    weights: Tensor

    def __len__(self) -> int:
        return self.location.shape[-1]

    def take(self, rows: Rows) -> "Conditional":
        weights = self.weights if self.weights.shape[1] == 1 else self.weights[:, rows]
        location, log_scale = self.location[..., rows], self.log_scale[..., rows]
        return replace(self, location=location, log_scale=log_scale, weights=weights)

    def _latent(self, u: Tensor) -> tuple[Tensor, Tensor]:
        values, slopes = self.flow.evaluate(u, self.weights)
        finite = values.isfinite()  # infinities stay out of the product, whose gradient they spoil
        z = (values.where(finite, 0.0) - self.location) * (-self.log_scale).exp()
        return z.where(finite, values), slopes

    def latent(self, y: Tensor) -> Tensor:
        """z for each draw."""
        return self._latent(self.flow.standardise(y))[0]

    def logcdf(self, y: Tensor) -> Tensor:
        return _mix(self.base.logcdf(self.latent(y)))

    def logsf(self, y: Tensor) -> Tensor:
        return _mix(self.base.logsf(self.latent(y)))

    def logpdf(self, y: Tensor) -> Tensor:
        """The log density, or the log probability of a discrete value."""
        z, slopes = self._latent(self.flow.standardise(y))
        if self.flow.support.discrete:
            low, high = self.flow.support.limits
            impossible = (y > y.floor()) | (y < low) | (y > high)
            below = self.latent(y - 1).clamp(-1e100, 700)
            logs = self.base.log_between(below, z.clamp(-700, 1e100)).where(~z.isnan(), z)
            return _mix(logs).masked_fill(impossible, -math.inf)
        logs = self.base.logpdf(z) + slopes.log() - self.log_scale + self.flow.log_stretch(y)
        return _mix(logs.masked_fill(z.isinf(), -math.inf))

    def log_hazard(self, y: Tensor) -> Tensor:
        """Of a continuous response. Far out, log density less log survival loses all digits."""
        z, slopes = self._latent(self.flow.standardise(y))
        survival, far = self.base.logsf(z), self.base.logsf(z) < -1e8
        # There the base's hazard has become the size of its score.
        own = torch.where(
            far, self.base.score(z.where(far, 1.0)).abs().log(), self.base.logpdf(z) - survival
        )
        logs = own + slopes.log() - self.log_scale + self.flow.log_stretch(y)
        logs = logs.masked_fill(z == -math.inf, -math.inf)
        return logs[0] if len(logs) == 1 else (logs + survival.log_softmax(0)).logsumexp(0)

    def loglik(self, bounds: Bounds) -> Tensor:
        """The log-likelihood of each row's response. ``bounds`` are on the response's scale."""
        eta = {"location": self.location[:, 0], "scale": self.log_scale[:, 0]}
        for name, y in bounds.points.items():
            values, slopes = self.flow.evaluate(self.flow.standardise(y[None]), self.weights)
            eta[name] = values[:, 0]
            eta.setdefault("slope", slopes[:, 0])
        stretch = self.flow.log_stretch(bounds.points["first"]).where(bounds.kind == EXACT, 0.0)
        return _mix(log_likelihood(self.base, bounds.censoring(), eta)) + stretch

    def _standardised(self, z: Tensor, polish: int = 4) -> Tensor:
        return self.flow.invert(self.location + self.log_scale.exp() * z, self.weights, polish)

    def at_latent(self, z: Tensor) -> Tensor:
        """The quantile of order F(z)."""
        each = self._standardised(z)
        if len(each) == 1:
            return self.flow.restore(each[0])
        # A mixture's quantile lies among those of its parts.
        low, high = each.amin(0), each.amax(0)
        right = z > 0
        goal = torch.where(right, -self.base.logsf(z), self.base.logcdf(z))
        for _ in range(45):
            middle = (low + high) / 2
            u = (
                self.flow.standardise(self.flow.restore(middle))
                if self.flow.support.discrete
                else middle
            )
            latent = self._latent(u)[0]
            level = torch.where(
                right, -_mix(self.base.logsf(latent)), _mix(self.base.logcdf(latent))
            )
            reached = level >= goal - 1e-12
            low, high = low.where(reached, middle), middle.where(reached, high)
        return self.flow.restore(high)

    def moment(self, order: int, about: Tensor | float = 0.0) -> Tensor:
        """E (Y - about)^order, for order 1 or 2."""
        if self.flow.support.discrete:
            return self._discrete_moment(order, about)
        reach = torch.tensor(_FARTHEST, dtype=REAL)
        low, high = (float(end.asinh()) for end in (self.base.ppf(reach), self.base.isf(reach)))
        # The trapezoid rule in asinh(z), with added nodes wherever the flow bends.
        single = len(self.location) == 1
        t = torch.linspace(low, high, 200 if single else 60, dtype=REAL)[None, :, None]
        if single and self.flow.shape.size > 2:
            bends = self._latent(self.flow.nodes[::4, None])[0].detach().asinh().clamp(low, high)
            t = torch.cat([t.expand(1, -1, len(self)), bends], 1).sort(1).values
        z = t.sinh()
        y = self.flow.restore(self._standardised(z, polish=int(self.location.requires_grad)))
        density = self.base.logpdf(z).exp()
        integrand = (y - about) ** order * density
        total = torch.trapezoid(integrand * t.cosh(), t, dim=1)
        total = total / torch.trapezoid(density * t.cosh(), t, dim=1)
        if self.flow.support.exponential and math.isfinite(self.base.tail_rates[1]):
            # A power-law tail: the rest of the integral is closed, and may be infinite.
            slopes = self.flow.evaluate(self.flow.nodes[-1:, None], self.weights)[1]
            growth = order * self.flow.spacing.spread * self.log_scale.exp() / slopes
            decay = (self.base.tail_rates[1] - growth)[:, 0]
            total = (total + integrand[:, -1] / decay).masked_fill(decay <= 0, math.inf)
        return total.mean(0)

    def _discrete_moment(self, order: int, about: Tensor | float) -> Tensor:
        """g(0) + the sum of (g(k + 1) - g(k)) P(Y > k), with large k thinned geometrically."""
        if isinstance(self.flow.support, Levels):
            k = torch.arange(self.flow.support.count, dtype=REAL)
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
