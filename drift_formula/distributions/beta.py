"""The beta distribution, with mean mu and variance mu (1 - mu) / (1 + phi)."""

import math

import numpy as np
from scipy import special
from torch import Tensor
from torch.nn.functional import logsigmoid

from drift_formula.distributions.parameters import LOG, LOGIT, STRONG, Parameter
from drift_formula.distributions.parametric import ParametricDistribution
from drift_formula.distributions.special_functions import (
    beta_tails,
    log_shape_information,
    stirling_remainder,
)
from drift_formula.distributions.support import UnitInterval
from drift_formula.engine.row_sum import Pairs, Predictors

ODDS = Parameter("location", LOGIT, "log odds ratio", ratio="odds ratio")
_NOTE = (
    "Coefficients named scale: are effects on log(1 / phi), where the variance is "
    "mu (1 - mu) / (1 + phi). The odds are those of the mean, mu / (1 - mu)."
)


def shapes(eta: Predictors) -> tuple[Tensor, Tensor, Tensor]:
    """The two shapes mu phi and (1 - mu) phi, and their sum, the precision phi."""
    precision = (-eta["scale"]).exp()
    return (
        precision * eta["location"].sigmoid(),
        precision * (-eta["location"]).sigmoid(),
        precision,
    )


class Beta(ParametricDistribution):
    description = "beta, logit link"
    parameters = ODDS, Parameter("scale", LOG, "log dispersion", STRONG, note=_NOTE)
    outcome = "positive"
    support = UnitInterval()
    range_problem = "is not strictly between 0 and 1"
    range_advice = (
        "For shares that include 0 or 1 use quasibinomial, or drift(support=(0, 1)) for their "
        "whole distribution. Divide percentages by 100."
    )

    def log_density(self, y: Tensor, eta: Predictors) -> Tensor:
        """Arranged by Stirling's formula, to stay accurate for a large precision."""
        (a, b, precision), location = shapes(eta), eta["location"]
        log_mean, log_rest = logsigmoid(location), logsigmoid(-location)
        divergence = a * (log_mean - y.log()) + b * (log_rest - (-y).log1p())
        remainder = stirling_remainder(precision) - stirling_remainder(a) - stirling_remainder(b)
        return (log_mean + log_rest - eta["scale"]) / 2 - divergence + remainder

    def log_constant(self, y: Tensor, trials: Tensor) -> Tensor:
        return -y.log() - (-y).log1p() - math.log(2 * math.pi) / 2

    def tails(self, y: Tensor, eta: Predictors) -> tuple[np.ndarray, np.ndarray]:
        eta = eta | {"scale": eta["scale"].clamp(min=-25)}  # past which betainc loses its digits
        a, b, _ = (each.numpy() for each in shapes(eta))
        return beta_tails(a, b, y.numpy(), 1 - y.numpy())

    def moments(self, eta: Predictors) -> tuple[Tensor, Tensor]:
        mean = eta["location"].sigmoid()
        return mean, mean * (-eta["location"]).sigmoid() * eta["scale"].sigmoid()

    def information(self, eta: Predictors) -> Pairs:
        a, b, precision = shapes(eta)
        first, second, both = map(log_shape_information, (a, b, precision))
        mean, rest = a / precision, b / precision
        return {
            ("location", "location"): a * rest + rest.square() * first + mean.square() * second,
            ("location", "scale"): mean * second - rest * first,
            ("scale", "scale"): first + second - both,
        }

    def start(self, mean: float, variance: float) -> dict[str, float]:
        return {"scale": float(special.logit(min(variance / (mean * (1 - mean)), 0.9)))}
