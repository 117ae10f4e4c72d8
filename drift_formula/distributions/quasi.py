"""Quasi-likelihood: the mean of a Poisson or binomial GLM, and phi times its variance."""

from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor

from drift_formula.distributions.binomial import Binomial
from drift_formula.distributions.parameters import LOG, LOGIT, STRONG, Parameter
from drift_formula.distributions.parametric import ParametricDistribution
from drift_formula.distributions.poisson import RATE, Poisson
from drift_formula.distributions.support import NonNegative, UnitInterval
from drift_formula.engine.row_sum import Predictors

_DISPERSION = Parameter("scale", LOG, "log dispersion", STRONG, variance_power=1)
_NOTE = "Coefficients named scale: are effects on the log of the dispersion phi, where {}."


@dataclass(frozen=True)
class Quasi(ParametricDistribution):
    """Its `log_density` is the quasi-likelihood: minus the deviance of ``glm`` over 2 phi.

    Attributes
    ----------
    glm : ParametricDistribution
        The distribution with a canonical link whose mean and variance function it has.
    alternatives : str
        The models for the same responses that have a distribution.
    """

    glm: ClassVar[ParametricDistribution]
    alternatives: ClassVar[str]
    outcome = "positive"
    takes_fractions = True
    pearson_dispersion = True

    def unit_moments(self, eta: Predictors) -> tuple[Tensor, Tensor]:
        """The mean, and the variance at a dispersion of 1."""
        return self.glm.moments(_of_mean(eta))

    def saturated(self, y: Tensor, trials: Tensor) -> Tensor:
        """The largest `kernel` that any mean can give."""
        known = {"trials": trials}
        return self.kernel(y, known | {"location": self.best_location(y, known)})

    def kernel(self, y: Tensor, eta: Predictors) -> Tensor:
        """The quasi-likelihood at a dispersion of 1, up to a constant."""
        return self.glm.log_density(y, _of_mean(eta))

    def log_density(self, y: Tensor, eta: Predictors) -> Tensor:
        return (self.kernel(y, eta) - self.saturated(y, eta["trials"])) * (-eta["scale"]).exp()

    def moments(self, eta: Predictors) -> tuple[Tensor, Tensor]:
        mean, variance = self.unit_moments(eta)
        return mean, variance * eta["scale"].exp()

    def best_location(self, y: Tensor, eta: Predictors) -> Tensor:
        return self.glm.best_location(y, _of_mean(eta))


def _of_mean(eta: Predictors) -> Predictors:
    return {name: values for name, values in eta.items() if name != "scale"}


class QuasiPoisson(Quasi):
    description = "quasi-likelihood, log link"
    parameters = RATE, replace(_DISPERSION, note=_NOTE.format("the variance is phi mu"))
    support = NonNegative()
    range_problem = "is negative"
    range_advice = "For values of either sign use drift or normal."
    glm = Poisson()
    alternatives = "negbin for counts, or tweedie for amounts"


class _Shares(UnitInterval):
    """The unit interval with its ends."""

    def has_mass(self, y: Tensor) -> Tensor:
        return (y == 0) | (y == 1)


class QuasiBinomial(Quasi):
    """A plain share counts as the successes in one trial."""

    description = "quasi-likelihood, logit link"
    parameters = (
        Parameter("location", LOGIT, "log odds ratio", ratio="odds ratio"),
        replace(_DISPERSION, note=_NOTE.format("a share's variance is phi p (1 - p) / trials")),
    )
    support = _Shares()
    range_problem = "is not between 0 and 1"
    range_advice = "Divide percentages by 100, and write counts as Binomial(successes, trials)."
    takes_trials = True
    glm = Binomial("logistic")
    alternatives = "betabinomial for successes in trials, beta for shares, or logit for 0 and 1"

    def largest(self, trials: Tensor | None) -> Tensor:
        return self.glm.largest(trials)

    def proportion(self, eta: Predictors) -> Tensor:
        return torch.sigmoid(eta["location"])
