"""The predictive distribution of a model with a ``joint`` term.

The rest of the model turns a response y into its normal score s, the standard normal quantile of
P(Y <= y). If that model were right, s would be standard normal in every row. Here s has a mixture
distribution G of its own in each row, so the cdf is G(s(y)).
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from scipy import special
from torch import Tensor

from drift_formula.data.dataset import Response
from drift_formula.distributions.normal_mixture import NormalMixture
from drift_formula.distributions.standard import BASES, LONG_TAILED, BaseDistribution
from drift_formula.engine.design.matrix import Rows
from drift_formula.engine.device import real
from drift_formula.families.distribution import PredictiveDistribution, mix
from drift_formula.families.hazards.distribution import DerivedDistribution
from drift_formula.families.quantile_search import searched_quantile
from drift_formula.families.zeros.distribution import Hurdle

_NORMAL = BASES["normal"]
# Links whose latent values serve as the scores. A wide component would make Pareto tails heavier.
_OWN_SCORES = (_NORMAL, LONG_TAILED)
_NARROW = 1e-6  # an interval of normal scores that is as good as a point
# Where each component gets a knot, in its own widths. Gauss-Legendre's rule is then good to 1e-5.
_COMPONENT_KNOTS = (-3.0, -1.0, 1.0, 3.0)
_REACH = 6.0  # the widths beyond which a component has no probability that matters to an integral
_LAST_SCORE = 30.0  # beyond which a normal tail is too small to be passed to another distribution


def normal_scores(distribution: PredictiveDistribution, y: Tensor) -> Tensor:
    """Return the standard normal quantile of P(Y <= y) for each draw, accurate in both tails."""
    link, z = distribution.link, distribution.latent(y)
    if link in _OWN_SCORES:
        return z
    inside = z.nan_to_num(0.0, 0.0, 0.0).clamp(-1e9, 1e9)
    # An extreme value's tail falls as exp(-exp(z)), and 20 is past any probability that matters.
    left, right = (20.0 if rate == math.inf else 1e9 for rate in link.tail_rates)
    inside = inside.clamp(-left, right)
    below, above = link.logcdf(inside), link.logsf(inside)
    tail = below.minimum(above)
    score = real(special.ndtri_exp(tail.detach().numpy()))
    score = score + (tail - tail.detach()) * (tail.detach() - _NORMAL.logpdf(score)).exp()
    return score.where(below < above, -score).where(z.isfinite(), z)


def log_slopes(distribution: PredictiveDistribution, y: Tensor, scores: Tensor) -> Tensor:
    """Return the log of the derivative in y of its `normal_scores`, for each draw."""
    link = distribution.link if distribution.link in _OWN_SCORES else _NORMAL
    return distribution.log_densities(y) - link.logpdf(scores.nan_to_num(0.0, 0.0, 0.0))


def _on_link(link: BaseDistribution, scores: Tensor) -> Tensor:
    """Return the quantiles of ``link`` that have these normal scores."""
    if link in _OWN_SCORES:
        return scores
    tail = _NORMAL.logcdf(-scores.abs().clamp(max=_LAST_SCORE)).exp()
    return torch.where(scores < 0, link.ppf(tail), link.isf(tail))


class ScoreBounds(NamedTuple):
    """The normal scores between which each row's lies, and that of any entry time.

    A row that is ``exact`` has the score ``lower``, and a harmless ``upper``.
    """

    lower: Tensor
    upper: Tensor
    exact: Tensor
    entry: Tensor | None = None

    @classmethod
    def of(
        cls, distribution: PredictiveDistribution, lower: Tensor, upper: Tensor
    ) -> "ScoreBounds":
        """Return the scores of intervals. A single value with a point mass counts as one."""
        support = distribution.support
        if support.discrete:
            lower = (lower - 1).where(lower == upper, lower)
        elif (heaped := (lower == upper) & support.has_mass(upper)).any():
            just_below = upper.clamp(max=support.below_top)
            lower = just_below.masked_fill(upper == support.limits[0], -math.inf).where(
                heaped, lower
            )
        start = normal_scores(distribution, lower)
        end = start if torch.equal(lower, upper) else normal_scores(distribution, upper)
        exact = ~(end - start > _NARROW)
        return cls(start, end.where(~exact, start.nan_to_num(0.0, 0.0, 0.0) + 1), exact)

    @classmethod
    def of_response(cls, distribution: PredictiveDistribution, response: Response) -> "ScoreBounds":
        found = cls.of(distribution, real(response.lower)[None], real(response.upper)[None])
        if response.entry is None:
            return found
        return cls(*found[:3], normal_scores(distribution, real(response.entry)[None]))

    def log_mass(self, mixture: NormalMixture, rounding: Tensor | None = None) -> Tensor:
        """Return the log density of each exact score, and the log probability of each interval."""
        if self.exact.all():
            return mixture.logpdf(self.lower, rounding)
        masses = mixture.log_prob_between(self.lower.where(~self.exact, self.upper - 1), self.upper)
        if not self.exact.any():
            return masses
        return mixture.logpdf(self.lower.where(self.exact, 0.0), rounding).where(self.exact, masses)

    def log_at_risk(self, mixture: NormalMixture) -> Tensor:
        """Return the log probability of surviving to the entry time."""
        return mixture.logsf(self.entry) if self.entry is not None else self.lower.new_zeros(())


@dataclass(frozen=True)
class Reshaped(DerivedDistribution):
    """The distribution in which the normal scores of ``inner`` follow a ``mixture``."""

    interpolates = False  # as each row has its own mixture
    mixture: NormalMixture

    @property
    def models_hazard(self) -> bool:
        return self.inner.models_hazard

    @property
    def cdf_correction(self) -> Tensor | None:
        return self.inner.cdf_correction

    @property
    def width(self) -> int:
        return self.inner.width + self.mixture.size

    def take(self, rows: Rows) -> "Reshaped":
        return Reshaped.of(self.inner.take(rows), self.mixture.take(rows))

    def resolution(self) -> Tensor:
        typical = (self.mixture.log_weights.exp() * self.mixture.log_widths).sum(-1)
        return self.inner.resolution() * typical.exp().clamp(max=1)

    def hazards(self, y: Tensor) -> Tensor:
        scores = normal_scores(self.inner, y)
        hazards = -self.mixture.logsf(scores)
        return hazards.masked_fill(scores == math.inf, math.inf).masked_fill(scores.isneginf(), 0)

    def _log_mass(self, bounds: ScoreBounds, y: Tensor) -> Tensor:
        """Return each draw's log probability of the interval, or its log density at an exact y."""
        logs = bounds.log_mass(self.mixture)
        if not bounds.exact.any():
            return logs
        density = (logs + log_slopes(self.inner, y, bounds.lower)).where(
            bounds.lower.isfinite(), -math.inf
        )
        return density.where(bounds.exact, logs)

    def log_densities(self, y: Tensor) -> Tensor:
        logs = self._log_mass(ScoreBounds.of(self.inner, y, y), y)
        return logs.masked_fill(self.support.excludes(y), -math.inf).where(~y.isnan(), y)

    def logpdf(self, y: Tensor) -> Tensor:
        return mix(self.log_densities(y))

    def log_hazards(self, y: Tensor) -> Tensor:
        logs = self.log_densities(y)
        return logs.where(self.support.has_mass(y) | logs.isneginf(), logs + self.hazards(y))

    def log_hazard(self, y: Tensor) -> Tensor:
        logs = super().log_hazard(y)
        if not self.support.discrete and (heaped := self.support.has_mass(y)).any():
            logs = self.logpdf(y).where(y == self.support.limits[0], 0.0).where(heaped, logs)
        return logs

    def loglik(self, response: Response) -> Tensor:
        bounds, upper = ScoreBounds.of_response(self.inner, response), real(response.upper)[None]
        y = upper.where(upper.isfinite(), real(response.lower).nan_to_num(1.0, 1.0, 1.0))
        return mix(self._log_mass(bounds, y) - bounds.log_at_risk(self.mixture))[0]

    def score(self, response: Response) -> Tensor:
        return self.inner.score(response)

    def half_deviance(self, response: Response) -> Tensor:
        return self.inner.half_deviance(response)

    def share(self, part: str) -> Tensor:
        """A hurdle's zeros are all the zeros, whose probability the mixture changes."""
        hurdle = isinstance(self.inner, Hurdle)
        return self.logcdf(real([[0.0]])).exp() if hurdle else self.inner.share(part)

    def proportion(self) -> Tensor:
        self.inner.proportion()  # which raises unless the response is binomial
        return self.moment(1)[None] / self.largest

    @torch.no_grad()
    def _at_scores(self, scores: Tensor) -> Tensor:
        """Return the responses that have these normal scores, at the mean of the draws."""
        return self.inner.at_mean_draw().near_latent(_on_link(self.inner.link, scores))

    def rough_moments(self) -> tuple[Tensor, Tensor]:
        mixture, weights = self.mixture, self.mixture.log_weights.exp()
        mean = (weights * mixture.centres).sum(-1)
        squares = (mixture.centres - mean[:, None]).square() + (2 * mixture.log_widths).exp()
        sd = (weights * squares).sum(-1).sqrt()
        low, middle, high = self._at_scores(torch.stack([mean - sd, mean, mean + sd]))
        inside = self.inner.rough_moments() if (high <= low).any() else (middle, middle)
        return middle.where(high > low, inside[0]), ((high - low) / 2).square().where(
            high > low, inside[1]
        )

    def moment(self, order: int, about: Tensor | float = 0.0) -> Tensor:
        if self.support.exponential or self.inner.closed_moments:  # where it may be infinite
            return super().moment(order, about)
        return self.restricted_moment(real([[math.inf]]), order, about)[0]

    def at_latent(self, z: Tensor) -> Tensor:
        return searched_quantile(self, z)

    @torch.no_grad()
    def knots(self) -> Tensor:
        if self.support.discrete:
            return super().knots()
        centres, widths = self.mixture.centres.T, self.mixture.log_widths.T.exp()
        # The members of an ensemble have nearly the same components, so half the knots will do.
        scores = [torch.cat([centres + x * widths for x in _COMPONENT_KNOTS]).sort(0).values[::2]]
        scores += [
            (centres - _REACH * widths).amin(0, True),
            (centres + _REACH * widths).amax(0, True),
        ]
        own, inner = self._at_scores(torch.cat(scores)), self.inner.knots()[::2]
        own = own.clamp(1e-300 if self.support.exponential else -1e300, 1e300)
        return torch.cat([own, inner.expand(-1, len(self))]).sort(0).values
