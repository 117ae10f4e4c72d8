"""The predictive distributions of zero inflation and of a hurdle.

Both multiply the probabilities of another distribution's positive values by a factor c, and put the
rest at 0. With pi = expit(zero), c is 1 - pi under inflation, and (1 - pi) / P(Y > 0) for a hurdle.
"""

import math
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from drift_formula.data.dataset import Response
from drift_formula.distributions.support import NonNegative
from drift_formula.engine.design.matrix import Rows
from drift_formula.engine.device import real
from drift_formula.families.distribution import PredictiveDistribution
from drift_formula.families.hazards.distribution import DerivedDistribution
from drift_formula.families.quantile_search import searched_quantile
from drift_formula.families.zeros.likelihood import hurdle_log_mass, inflated_log_mass, log_positive

Z = TypeVar("Z", bound="ZeroModified")
_NEVER = -200.0  # log odds at which there is no zero


@dataclass(frozen=True)
class ZeroModified(DerivedDistribution):
    """An ``inner`` distribution with another probability at 0., which is set by ``zero``."""

    # It is defined by its probabilities and moments, and not by its hazard.
    models_hazard = False
    logpdf = PredictiveDistribution.logpdf
    loglik = PredictiveDistribution.loglik
    score = PredictiveDistribution.score
    moment = PredictiveDistribution.moment

    @classmethod
    def around(cls: type[Z], inner: PredictiveDistribution) -> Z:
        support = inner.support if inner.support.discrete else NonNegative()
        return cls(support, inner.predictors, inner)

    @property
    def log_factor(self) -> Tensor:
        """The log of c, for each draw."""
        raise NotImplementedError

    @property
    def closed_moments(self) -> bool:  # type: ignore[override]
        return self.inner.closed_moments

    def take(self: Z, rows: Rows) -> Z:
        return self.around(self.inner.take(rows))

    def hazards(self, y: Tensor) -> Tensor:
        return (self.inner.hazards(y) - self.log_factor).masked_fill(y < 0, 0)

    def at_latent(self, z: Tensor) -> Tensor:
        return searched_quantile(self, z)

    def moments(self, order: int, about: Tensor | float = 0.0) -> Tensor:
        factor = self.log_factor[:, 0].exp()
        mean = factor * self.inner.moments(1)
        if order == 1:
            return mean - about
        found = factor * self.inner.moments(2) - about * (2 * mean - about)
        return found.clamp(min=0).masked_fill(mean.isinf(), math.inf)

    def half_deviance(self, response: Response) -> Tensor:
        """A zero would be certain under the parameters that suit it best."""
        is_zero = torch.from_numpy(response.value == 0)
        return (-self.loglik(response)).where(is_zero, self._positive_half_deviance(response))

    def _positive_half_deviance(self, response: Response) -> Tensor:
        return self.inner.half_deviance(response)


@dataclass(frozen=True)
class ZeroInflated(ZeroModified):
    """``inner`` is the distribution of the counts that are not extra zeros."""

    @property
    def log_factor(self) -> Tensor:
        return logsigmoid(-self.predictors["zero"])

    def log_densities(self, y: Tensor) -> Tensor:
        return inflated_log_mass(y == 0, self.inner.log_densities(y), self.predictors["zero"])


@dataclass(frozen=True)
class Hurdle(ZeroModified):
    """The positive values follow ``inner``, truncated at 0 if it is a distribution of counts."""

    @property
    def _log_positive(self) -> Tensor | float:
        """The log probability of a positive value under ``inner``."""
        if not self.support.discrete:
            return 0.0
        return log_positive(self.inner.log_densities(real([[0.0]])))

    @property
    def log_factor(self) -> Tensor:
        return logsigmoid(-self.predictors["zero"]) - self._log_positive

    def _past_zero(self, y: Tensor) -> tuple[Tensor, Tensor]:
        """Return where y is below every positive value, and y with 1 there for finite gradients."""
        low = y < 1 if self.support.discrete else y <= 0
        return low, y.masked_fill(low, 1.0)

    def hazards(self, y: Tensor) -> Tensor:
        low, inside = self._past_zero(y)
        at_zero = -logsigmoid(-self.predictors["zero"])
        return at_zero.where(low, super().hazards(inside)).masked_fill(y < 0, 0)

    def log_densities(self, y: Tensor) -> Tensor:
        low, inside = self._past_zero(y)
        logs = (self.inner.log_densities(inside) - self._log_positive).masked_fill(low, -math.inf)
        return hurdle_log_mass(y == 0, logs, self.predictors["zero"])

    def log_hazards(self, y: Tensor) -> Tensor:
        """At 0 it is the probability of a zero. Beyond, the factor c cancels."""
        low, inside = self._past_zero(y)
        return self.log_densities(y).where(low, self.inner.log_hazards(inside))

    def log_hazard(self, y: Tensor) -> Tensor:
        return self.logpdf(y).where(y == 0, super().log_hazard(y))

    def at_latent(self, z: Tensor) -> Tensor:
        """The quantile of a single continuous distribution is one of ``inner``."""
        if self.support.discrete or len(self.location) > 1:
            return super().at_latent(z)
        link, hazard = self.inner.link, (z.exp() + self.log_factor[0]).clamp(min=0)
        inner = link.ppf(-(-hazard).expm1()).where(hazard < 1, link.isf((-hazard).exp()))
        return self.inner.at_latent(inner).masked_fill(hazard == 0, 0.0)

    def knots(self) -> Tensor:
        if self.support.discrete:
            return super().knots()
        return torch.nn.functional.pad(self.inner.knots(), (0, 0, 1, 0))

    def given_positive(self) -> "Hurdle":
        """Return the distribution of the positive values."""
        return self.with_predictors({"zero": torch.full_like(self.location, _NEVER)})

    def _positive_half_deviance(self, response: Response) -> Tensor:
        """Both parts add to it. A truncated count is likeliest where it equals its mean."""
        y = real(response.value)
        if not self.support.discrete:
            inner = self.inner.half_deviance(Response.uncensored(y.where(y > 0, 1.0).numpy()))
            return inner - self.log_factor[0, 0]
        # Truncation raises the mean, so the best location lies below log y.
        positive, high = self.given_positive(), y.clamp(min=1).log()[None, None]
        low = high - 60
        for _ in range(32):
            best = positive.with_predictors({"location": (low + high) / 2})
            above = best.moment(1) >= y
            low, high = low.where(above, best.location), best.location.where(above, high)
        return best.loglik(response) - self.loglik(response)


def with_mean_share(distribution: PredictiveDistribution, sd: Tensor) -> PredictiveDistribution:
    """Return the distribution with pi averaged over a normal effect on its log odds."""
    # The trapezoid rule has eight digits at steps of one in the log odds, and of 0.8 sd.
    step = 0.8 / min(max(float(sd.detach().nan_to_num(0.0).max()), 1.0), 40.0)
    nodes = torch.arange(-math.ceil(8 / step), math.ceil(8 / step) + 1).to(sd)[:, None] * step
    odds, weights = distribution.predictors["zero"] + sd * nodes, -nodes.square() / 2
    zero, other = ((logsigmoid(side) + weights).logsumexp(1, True) for side in (odds, -odds))
    return distribution.with_predictors({"zero": zero - other})
