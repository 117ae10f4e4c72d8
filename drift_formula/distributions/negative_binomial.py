"""The negative binomial distribution, with mean mu and variance mu + alpha mu^2."""

import math
from typing import ClassVar

import numpy as np
from scipy import special
from torch import Tensor
from torch.nn.functional import softplus

from drift_formula.distributions.parameters import LOG, STRONG, Parameter
from drift_formula.distributions.parametric import ParametricDistribution
from drift_formula.distributions.poisson import RATE
from drift_formula.distributions.special_functions import beta_tails, log_rising_ratio
from drift_formula.engine.row_sum import Pairs, Predictors

_NO_OVERDISPERSION = 0.01  # the variance exceeds Poisson's by less than this share in every row
_NOTE = (
    "Coefficients named scale: are effects on log alpha, where the variance is mu + alpha mu^2. "
    "The theta of R's glm.nb is 1 / alpha."
)


class NegativeBinomial(ParametricDistribution):
    description = "negative binomial, log link"
    parameters = RATE, Parameter("scale", LOG, "log dispersion", STRONG, note=_NOTE)
    outcome = "count"
    limiting_cases: ClassVar = {"poisson": "scale"}

    def log_density(self, y: Tensor, eta: Predictors) -> Tensor:
        """Arranged to stay accurate as alpha goes to 0, where it becomes Poisson's."""
        location, size = eta["location"], (-eta["scale"]).exp()
        spread = softplus(location + eta["scale"], threshold=40)
        return log_rising_ratio(size, y) + y * location - (y + size) * spread

    def log_constant(self, y: Tensor, trials: Tensor) -> Tensor:
        return -(y + 1).lgamma()

    def log_zero(self, eta: Predictors) -> Tensor:
        """Its derivatives stay accurate as alpha grows, unlike those of `log_density` at 0."""
        return -(-eta["scale"]).exp() * softplus(eta["location"] + eta["scale"], threshold=40)

    def tails(self, y: Tensor, eta: Predictors) -> tuple[np.ndarray, np.ndarray]:
        size, odds = (-eta["scale"]).exp().numpy(), (eta["location"] + eta["scale"]).numpy()
        return beta_tails(size, y.numpy() + 1, special.expit(-odds), special.expit(odds))

    def moments(self, eta: Predictors) -> tuple[Tensor, Tensor]:
        mean = eta["location"].exp()
        return mean, mean + eta["scale"].exp() * mean.square()

    def information(self, eta: Predictors) -> Pairs:
        """The dispersion's has no closed form, so that of a normal with equal variance is used."""
        extra = (eta["location"] + eta["scale"]).sigmoid()
        return {
            ("location", "location"): extra * (-eta["scale"]).exp(),
            ("scale", "scale"): extra.square() / 2,
        }

    def boundaries(self, eta: Predictors) -> dict[str, str]:
        if (eta["location"] + eta["scale"]).max() > math.log(_NO_OVERDISPERSION):
            return {}
        note = "The counts show no overdispersion, so alpha is 0 and this is the fit of poisson."
        return {"scale": note}
