"""The gamma distribution, with mean mu and variance phi mu^2."""

import math

import numpy as np
from torch import Tensor

from drift_formula.distributions.parameters import LOG, STRONG, Parameter
from drift_formula.distributions.parametric import ParametricDistribution
from drift_formula.distributions.special_functions import (
    gamma_tails,
    log_shape_information,
    stirling_remainder,
)
from drift_formula.distributions.support import Positive
from drift_formula.engine.row_sum import Pairs, Predictors

_NOTE = (
    "Coefficients named scale: are effects on the log of the dispersion phi, where the variance is "
    "phi mu^2. The shape is 1 / phi."
)


class Gamma(ParametricDistribution):
    description = "gamma, log link"
    parameters = (
        Parameter("location", LOG, "log mean ratio", ratio="mean ratio"),
        Parameter("scale", LOG, "log dispersion", STRONG, note=_NOTE, variance_power=1),
    )
    outcome = "positive"
    support = Positive()
    range_problem = "is zero or negative"
    range_advice = (
        'For amounts with exact zeros use tweedie or gamma(zero="hurdle"), and for negative values '
        "use drift or normal."
    )
    pearson_dispersion = True

    def log_density(self, y: Tensor, eta: Predictors) -> Tensor:
        shape, log_ratio = (-eta["scale"]).exp(), y.log() - eta["location"]
        half_deviance = log_ratio.expm1() - log_ratio
        return -shape * half_deviance - eta["scale"] / 2 - stirling_remainder(shape)

    def log_constant(self, y: Tensor, trials: Tensor) -> Tensor:
        return -y.log() - math.log(2 * math.pi) / 2

    def tails(self, y: Tensor, eta: Predictors) -> tuple[np.ndarray, np.ndarray]:
        shape, rate = (-eta["scale"]).exp(), (-eta["scale"] - eta["location"]).exp()
        return gamma_tails(shape.numpy(), (rate * y).numpy())

    def moments(self, eta: Predictors) -> tuple[Tensor, Tensor]:
        return eta["location"].exp(), (2 * eta["location"] + eta["scale"]).exp()

    def information(self, eta: Predictors) -> Pairs:
        shape = (-eta["scale"]).exp()
        return {
            ("location", "location"): shape,
            ("scale", "scale"): log_shape_information(shape),
        }

    def pearson_spread(self, eta: Predictors) -> Tensor:
        return 1 + eta["scale"].exp()

    def start(self, mean: float, variance: float) -> dict[str, float]:
        return {"scale": math.log(variance) - 2 * math.log(mean)}
