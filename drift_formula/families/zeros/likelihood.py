"""The likelihoods of zero inflation and of a hurdle, with pi = expit(zero).

Under inflation a row is an extra zero with the probability pi, and otherwise follows a count
family. Under a hurdle it is zero with the probability pi, and otherwise follows the family given
that it is positive. The hurdle's likelihood is then a product of two that share no parameter.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import combinations_with_replacement
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from drift_formula.distributions.parametric import ParametricDistribution
from drift_formula.distributions.standard import log1mexp
from drift_formula.engine.differentiation import row_scores
from drift_formula.engine.row_sum import Likelihood, Pairs, Predictors, RowDerivatives
from drift_formula.families.parametric.likelihood import AutogradLikelihood


def inflated_log_mass(is_zero: Tensor, inner: Tensor, zero: Tensor) -> Tensor:
    """Return the log probability of a count, from its log probability in the ``inner`` family."""
    # log(exp(zero) + exp(inner)). The second derivative of torch.logaddexp overflows.
    at_zero = inner.where(is_zero, 0.0).clamp(min=-1e300)
    larger, smaller = zero.where(zero > at_zero, at_zero), at_zero.where(zero > at_zero, zero)
    either = larger - logsigmoid(larger - smaller)
    return logsigmoid(-zero) + either.where(is_zero, inner)


def hurdle_log_mass(is_zero: Tensor, positive: Tensor, zero: Tensor) -> Tensor:
    """Return the log density of a value, from its log density given that it is ``positive``."""
    return logsigmoid(zero).where(is_zero, logsigmoid(-zero) + positive)


def log_positive(log_zero: Tensor) -> Tensor:
    """Return log P(Y > 0), given log P(Y = 0). It stays finite even if the mean underflows."""
    return log1mexp(log_zero.clamp(max=-1e-150))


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
        return inflated_log_mass(self.is_zero, self.inner.log(_without_zero(eta)), eta["zero"])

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
class ZeroTruncatedLikelihood(AutogradLikelihood):
    """The likelihood of counts given that they are positive, from that of the ``inner`` family."""

    formulas: ParametricDistribution
    inner: Likelihood

    def map(self, function: Callable[[Tensor], Tensor]) -> "ZeroTruncatedLikelihood":
        return replace(self, inner=self.inner.map(function))

    def is_canonical(self, eta: Predictors) -> bool:
        return self.formulas.canonical and len(eta) == 1

    def log(self, eta: Predictors) -> Tensor:
        return self.inner.log(eta) - log_positive(self.formulas.log_zero(eta))

    def information(self, eta: Predictors) -> Pairs:
        """That of the mean, and of the variance at a fixed mean as if the counts were normal.

        The location's score is linear in the count, so all its entries are exact. The rest is the
        approximation that the negative binomial uses, and keeps the matrix positive definite.
        """
        mean, slopes = row_scores(lambda at: self._moment(at, 1), eta)
        square, rises = row_scores(lambda at: self._moment(at, 2), eta)
        # Where nearly every count is 1, the variance is lost to rounding below this.
        variance = (square - mean.square()).clamp(min=1e-14)
        pairs = combinations_with_replacement(eta, 2)
        found = {(a, b): slopes[a] * slopes[b] / variance for a, b in pairs}
        for name in eta.keys() - {"location"}:
            along = slopes[name] / slopes["location"].clamp(min=1e-14)
            change = (rises[name] - along * rises["location"]) / variance
            found[name, name] = found[name, name] + change.square() / 2
        return found

    def _moment(self, eta: Predictors, order: int) -> Tensor:
        mean, variance = self.formulas.moments(eta)
        raw = mean if order == 1 else variance + mean.square()
        return raw * (-log_positive(self.formulas.log_zero(eta))).exp()


@dataclass(frozen=True)
class HurdleLikelihood(Likelihood):
    """``positive`` is the likelihood of a positive response, with any stand-in for the zeros.

    Its information is conditional on which rows are zero, as in two separate fits.
    """

    expected: ClassVar[bool] = True
    positive: Likelihood
    is_zero: Tensor

    def map(self, function: Callable[[Tensor], Tensor]) -> "HurdleLikelihood":
        return HurdleLikelihood(self.positive.map(function), function(self.is_zero))

    def log_unit(self, predictor: str) -> str | None:
        return self.positive.log_unit(predictor)

    def log(self, eta: Predictors) -> Tensor:
        return hurdle_log_mass(self.is_zero, self.positive.log(_without_zero(eta)), eta["zero"])

    def _of_positive_rows(self, values: dict[Any, Tensor]) -> dict[Any, Tensor]:
        return {key: torch.where(self.is_zero, 0.0, each) for key, each in values.items()}

    def _with_logistic(self, pairs: Pairs, zero: Tensor) -> Pairs:
        logistic = zero.sigmoid() * (-zero).sigmoid()
        return self._of_positive_rows(pairs) | {("zero", "zero"): logistic}

    def information(self, eta: Predictors) -> Pairs:
        return self._with_logistic(self.positive.information(_without_zero(eta)), eta["zero"])

    def derivatives(self, eta: Predictors) -> RowDerivatives:
        found, zero = self.positive.derivatives(_without_zero(eta)), eta["zero"]
        score = (-zero).sigmoid().where(self.is_zero, -zero.sigmoid())
        return RowDerivatives(
            hurdle_log_mass(self.is_zero, found.values, zero),
            self._of_positive_rows(found.gradient) | {"zero": score},
            self._with_logistic(found.information, zero),
            self._of_positive_rows(found.hessian_correction),
        )
