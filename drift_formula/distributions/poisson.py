"""The Poisson distribution, with a log link."""

import numpy as np
from torch import Tensor

from drift_formula.distributions.parameters import LOG, Parameter, fixed_scale
from drift_formula.distributions.parametric import ParametricDistribution
from drift_formula.distributions.special_functions import gamma_tails
from drift_formula.engine.row_sum import Pairs, Predictors

RATE = Parameter("location", LOG, "log rate ratio", ratio="rate ratio")


class Poisson(ParametricDistribution):
    description = "Poisson, log link"
    parameters = (
        RATE,
        fixed_scale("its mean fixes its variance. Use negbin, whose dispersion may have terms"),
    )
    outcome = "count"
    canonical = True
    overdispersion_remedy = (
        "Use negbin, or quasipoisson if the variance is proportional to the mean."
    )

    def log_density(self, y: Tensor, eta: Predictors) -> Tensor:
        return y * eta["location"] - eta["location"].exp()

    def log_constant(self, y: Tensor, trials: Tensor) -> Tensor:
        return -(y + 1).lgamma()

    def tails(self, y: Tensor, eta: Predictors) -> tuple[np.ndarray, np.ndarray]:
        return gamma_tails(y.numpy() + 1, eta["location"].exp().numpy())[::-1]

    def moments(self, eta: Predictors) -> tuple[Tensor, Tensor]:
        return eta["location"].exp(), eta["location"].exp()

    def information(self, eta: Predictors) -> Pairs:
        return {("location", "location"): eta["location"].exp()}
