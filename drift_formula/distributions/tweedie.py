"""Tweedie's compound Poisson-gamma distribution, with mean mu and variance phi mu^p, 1 < p < 2.

The response is the sum of a Poisson number of gamma amounts, and so is exactly 0 if there are none.
"""

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from torch import Tensor

from drift_formula.distributions.parameters import LOG, SHAPE, STRONG, Link, Parameter
from drift_formula.distributions.parametric import ParametricDistribution
from drift_formula.distributions.special_functions import log_shape_information
from drift_formula.distributions.support import NonNegative
from drift_formula.distributions.tweedie_series import log_series, summed_tails
from drift_formula.engine.row_sum import Pairs, Predictors

# The range of p. Towards 1 the density has unbounded spikes at the multiples of phi, and at 2 the
# number of amounts is infinite.
LEAST_POWER, MOST_POWER = 1.01, 1.9999
_RANGE = MOST_POWER - LEAST_POWER
_POWER = Link(
    "logit",
    lambda power: ((power - LEAST_POWER) / _RANGE).logit(),
    lambda eta: LEAST_POWER + _RANGE * eta.sigmoid(),
)
_SCALE_NOTE = "Coefficients named scale: are effects on log phi, where the variance is phi mu^p."
_POWER_NOTE = "Coefficients named power: are effects on the logit of p between 1.01 and 2."
_PARAMETERS = (
    Parameter("location", LOG, "log mean ratio", ratio="mean ratio"),
    Parameter("scale", LOG, "log dispersion", STRONG, note=_SCALE_NOTE, variance_power=1),
    Parameter("power", _POWER, "logit of the power", SHAPE, note=_POWER_NOTE, stated=True),
)


@dataclass(frozen=True)
class Tweedie(ParametricDistribution):
    """``power`` is p, or None if that is estimated."""

    outcome = "positive"
    support = NonNegative()
    range_problem = "is negative"
    range_advice = "For values of either sign use drift, normal or student."
    limiting_cases: ClassVar = {"gamma": "power"}
    pearson_dispersion = True
    width = 64
    power: float | None = None

    @property
    def description(self) -> str:  # type: ignore[override]
        return "Tweedie" + (f" with power {self.power:g}" if self.power else "") + ", log link"

    @property
    def parameters(self) -> tuple[Parameter, ...]:  # type: ignore[override]
        return _PARAMETERS[:2] if self.power else _PARAMETERS

    def _power(self, eta: Predictors) -> Tensor:
        return eta["scale"].new_tensor(self.power) if self.power else _POWER.inverse(eta["power"])

    def _log_rate(self, log_mean: Tensor, eta: Predictors) -> Tensor:
        """The log of the expected number of amounts, for this mean."""
        rest = 2 - self._power(eta)
        return rest * log_mean - eta["scale"] - rest.log()

    def log_density(self, y: Tensor, eta: Predictors) -> Tensor:
        power, positive = self._power(eta), y > 0
        shape, log_y = (2 - power) / (power - 1), y.where(positive, 1.0).log()
        rate = self._log_rate(eta["location"], eta).exp()
        series = log_series(self._log_rate(log_y, eta), shape, positive) - log_y
        amounts = series - rate * shape * (log_y - eta["location"]).exp()
        return amounts.where(positive, 0.0) - rate

    def tails(self, y: Tensor, eta: Predictors) -> tuple[np.ndarray, np.ndarray]:
        power, rate = self._power(eta), self._log_rate(eta["location"], eta).exp()
        shape, likeliest = (2 - power) / (power - 1), self._log_rate(y.log(), eta).exp()
        return summed_tails(y * (-eta["location"]).exp() * rate * shape, rate, shape, likeliest)

    def moments(self, eta: Predictors) -> tuple[Tensor, Tensor]:
        return eta["location"].exp(), (eta["scale"] + self._power(eta) * eta["location"]).exp()

    def information(self, eta: Predictors) -> Pairs:
        """Exact for the mean. For phi and p, the positive values are taken to be gamma."""
        rest, log_rate = 2 - self._power(eta), self._log_rate(eta["location"], eta)
        rate = log_rate.clamp(-20, 30).exp()
        positive, ratio = -(-rate).expm1(), 1 / (rest * rate)
        elasticity = rate * (-rate).exp() / positive  # of P(Y > 0) in the rate
        square_cv = positive * ratio - (-rate).exp()  # of the positive values
        # In the log rate, from the zeros and the positive values' mean. Then from their spread.
        of_rate = elasticity * (rate + elasticity * positive / square_cv)
        of_spread = positive * log_shape_information(1 / square_cv)
        in_rate = positive * ((1 + ratio) * elasticity - ratio) / square_cv
        pairs = {
            ("location", "location"): rest * log_rate.exp(),
            ("scale", "scale"): of_rate + of_spread * in_rate.square(),
        }
        if self.power:
            return pairs
        slope = _RANGE * eta["power"].sigmoid() * (-eta["power"]).sigmoid()
        rate_slope = slope * (1 / rest - eta["location"])
        in_power = in_rate * rate_slope + slope * positive * ratio / rest / square_cv
        # A sum of several amounts has the skewness p CV, which a gamma cannot follow.
        of_skewness = positive * (1 - elasticity) * square_cv.clamp(max=1) / 6 * slope.square()
        return pairs | {
            ("scale", "power"): -of_rate * rate_slope - of_spread * in_rate * in_power,
            ("power", "power"): (
                of_rate * rate_slope.square() + of_spread * in_power.square() + of_skewness
            ),
        }

    def pearson_spread(self, eta: Predictors) -> Tensor:
        power = self._power(eta)
        return 1 + power * (power - 1) / 2 * (eta["scale"] + (power - 2) * eta["location"]).exp()

    def start(self, mean: float, variance: float) -> dict[str, float]:
        return {"scale": math.log(variance) - (self.power or 1.5) * math.log(mean)}

    def boundaries(self, eta: Predictors) -> dict[str, str]:
        power = self._power(eta)
        if power.min() > MOST_POWER - 0.001:
            return {"power": "The power is at its limit of 2, so this is the fit of gamma."}
        if power.max() < LEAST_POWER + 0.001:
            note = (
                "The power is at its lower limit, so the variance is proportional to the mean, as "
                "in quasipoisson. For whole numbers use poisson or negbin."
            )
            return {"power": note}
        return {}
