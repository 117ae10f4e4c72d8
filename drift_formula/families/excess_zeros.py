"""Zero inflation, applied to the likelihood and the predictive distribution of any count family.

A row is an extra zero with the probability pi = expit(zero), and otherwise follows the family.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import combinations_with_replacement
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from drift_formula.data import Encoder
from drift_formula.data.dataset import Response
from drift_formula.distributions.standard import BASES, BaseDistribution
from drift_formula.engine.design.matrix import Rows
from drift_formula.engine.row_sum import Likelihood, Pairs, Predictors, row_scores
from drift_formula.families.distribution import PredictiveDistribution
from drift_formula.families.parametric.likelihood import AutogradLikelihood
from drift_formula.families.quantile_search import searched_quantile

_NO_EXTRA_ZEROS = 1e-3  # the probability of an extra zero is below this in every row


def starting_probability(share_of_zeros: float) -> float:
    """Half of the zeros are taken to be extra ones, well inside the range on either side."""
    return max(share_of_zeros / 2, 0.01)


def zero_boundaries(eta: Predictors) -> dict[str, str]:
    """A note for the summary, if the probability of an extra zero has gone to 0 in all rows."""
    if eta["zero"].max().sigmoid() > _NO_EXTRA_ZEROS:
        return {}
    return {"zero": "The counts show no extra zeros, so this is the fit without zero inflation."}


def notes(encoder: Encoder) -> Iterator[str]:
    """Notes on formulas that may not say what was meant."""
    parts = encoder.formula.parts
    if "scale" in parts and "zero" not in parts:
        yield (
            "The second part of the formula models the dispersion, and the probability of an extra "
            "zero is constant. To give that probability terms, write them after zero =."
        )
    networks = [
        any(spec.traits.takes_arrays for spec in encoder.parts[name].special)
        for name in ("location", "zero")
    ]
    if any(networks) and not all(networks):
        yield (
            "A network adjusts only the terms of its own part. If its inputs affect both the "
            "counts and the extra zeros, write it in both the location and the zero part."
        )


def _log_mass(is_zero: Tensor, inner: Tensor, zero: Tensor) -> Tensor:
    """The log probability of a count, from its log probability in the ``inner`` family."""
    # log(exp(zero) + exp(inner)). The second derivative of torch.logaddexp overflows.
    at_zero = inner.where(is_zero, 0.0).clamp(min=-1e300)
    larger, smaller = zero.where(zero > at_zero, at_zero), at_zero.where(zero > at_zero, zero)
    either = larger - logsigmoid(larger - smaller)
    return logsigmoid(-zero) + either.where(is_zero, inner)


def _without_zero(eta: Predictors) -> Predictors:
    return {name: values for name, values in eta.items() if name != "zero"}


@dataclass(frozen=True)
class ZeroInflatedLikelihood(AutogradLikelihood):
    """``inner`` is the family's likelihood of the counts, and ``at_zero`` that of all zeros."""

    inner: Likelihood
    at_zero: Likelihood
    is_zero: Tensor

    def map(self, function: Callable[[Tensor], Tensor]) -> "ZeroInflatedLikelihood":
        inner, at_zero = self.inner.map(function), self.at_zero.map(function)
        return ZeroInflatedLikelihood(inner, at_zero, function(self.is_zero))

    def log(self, eta: Predictors) -> Tensor:
        return _log_mass(self.is_zero, self.inner.log(_without_zero(eta)), eta["zero"])

    def information(self, eta: Predictors) -> Pairs:
        """That of the complete data, less what is lost by not knowing which zeros are extra."""
        count_eta, zero = _without_zero(eta), eta["zero"]
        log_zero, scores = row_scores(self.at_zero.log, count_eta)
        extra, counted = zero.sigmoid(), (-zero).sigmoid()
        # P(Y = 0) times the posterior variance of being an extra zero, given Y = 0.
        lost = extra * (log_zero - zero).sigmoid()
        complete = {
            pair: counted * each for pair, each in self.inner.information(count_eta).items()
        }
        complete["zero", "zero"] = extra * counted
        scores["zero"] = -torch.ones_like(zero)
        return {
            (a, b): complete.get((a, b), 0.0) - lost * scores[a] * scores[b]
            for a, b in combinations_with_replacement(eta, 2)
        }


@dataclass(frozen=True)
class ZeroInflated(PredictiveDistribution):
    """``inner`` is the distribution of the counts that are not extra zeros."""

    closed_moments: ClassVar[bool] = True
    inner: PredictiveDistribution

    @classmethod
    def of(cls, inner: PredictiveDistribution) -> "ZeroInflated":
        return cls(inner.support, inner.predictors, inner)

    @property
    def link(self) -> BaseDistribution:
        return BASES["gumbel_min"]

    def take(self, rows: Rows) -> "ZeroInflated":
        return self.of(self.inner.take(rows))

    def with_predictors(self, predictors: Predictors) -> "ZeroInflated":
        return self.of(self.inner.with_predictors(predictors))

    def resolution(self) -> Tensor:
        return self.inner.resolution()

    def hazards(self, y: Tensor) -> Tensor:
        return (self.inner.hazards(y) - logsigmoid(-self.predictors["zero"])).masked_fill(y < 0, 0)

    def latent(self, y: Tensor) -> Tensor:
        hazards = self.hazards(y)
        return (
            hazards.clamp(1e-300, 1e300)
            .log()
            .masked_fill(hazards == 0, -math.inf)
            .masked_fill(hazards.isinf(), math.inf)
        )

    def at_latent(self, z: Tensor) -> Tensor:
        return searched_quantile(self, z)

    def log_densities(self, y: Tensor) -> Tensor:
        return _log_mass(y == 0, self.inner.log_densities(y), self.predictors["zero"])

    def half_deviance(self, response: Response) -> Tensor:
        """A zero would be certain at the location that suits it best."""
        is_zero = torch.from_numpy(response.value == 0)
        return (-self.loglik(response)).where(is_zero, self.inner.half_deviance(response))

    def moments(self, order: int, about: Tensor | float = 0.0) -> Tensor:
        zero = self.predictors["zero"][:, 0]
        counted = (-zero).sigmoid() * self.inner.moments(order, about)
        return counted + zero.sigmoid() * (-about) ** order
