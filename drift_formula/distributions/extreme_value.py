"""The generalised extreme value distribution, P(Z <= z) = exp(-(1 + shape z)^(-1 / shape))."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from drift_formula.distributions.location_scale import LocationScale
from drift_formula.distributions.parameters import IDENTITY, LOCATION, SCALE, SHAPE, Parameter
from drift_formula.engine.row_sum import Pairs, Predictors

_EDGE = 1e-8  # the value of 1 + shape z at which the support is taken to end
_IRREGULAR = -0.5  # the shape below which the information is infinite
_GUMBEL = 1e-12  # a fixed shape of 0, which no starting value or estimate equals
_NOTE = (
    "Coefficients named shape: are effects on the shape xi. The upper tail is heavy if xi > 0, and "
    "ends at location - sigma / xi if xi < 0. The c of scipy's genextreme is -xi."
)


def _gumbel_variate(z: Tensor, shape: Tensor) -> Tensor:
    """log(1 + shape z) / shape, from its series near shape = 0 so that it stays differentiable."""
    product = (shape * z).clamp(min=_EDGE - 1)
    near = product.abs() < 1e-3
    series = z * (1 - product * (1 / 2 - product * (1 / 3 - product * (1 / 4 - product / 5))))
    return series.where(near, product.log1p() / shape.where(~near, 1.0))


def _across_zero(function: Callable[[Tensor], Tensor], shape: Tensor) -> Tensor:
    """Evaluate a smooth function that is 0 / 0 at shape = 0, by interpolating across that point."""
    width = 0.003  # dividing by its fourth power leaves five digits
    near = shape.abs() < width
    below, above = function(shape.new_tensor([[-width, width]]))[..., 0, :].unbind(-1)
    ends = (each.view(*each.shape, *[1] * shape.dim()) for each in (below, above))
    between = torch.lerp(*ends, (shape / width + 1) / 2)  # type: ignore[call-overload]
    return between.where(near, function(shape.where(~near, width)))


def _information(xi: Tensor) -> Tensor:
    """From "Maximum likelihood estimation of the parameters of the generalized extreme-value
    distribution", in the order of `_PAIRS`.
    """
    gamma, euler = (2 + xi).lgamma().exp(), 1 - np.euler_gamma
    p = (1 + xi).square() * (1 + 2 * xi).lgamma().exp()
    q = gamma * ((1 + xi).digamma() + (1 + xi) / xi)
    entries = [
        p,
        (gamma - p) / xi,
        (p / xi - q) / xi,
        (1 - 2 * gamma + p) / xi**2,
        (q - euler - (1 - gamma + p) / xi) / xi**2,
        (math.pi**2 / 6 + (euler + 1 / xi).square() - 2 * q / xi + p / xi**2) / xi**2,
    ]
    return torch.stack(entries)


def _moments(xi: Tensor) -> Tensor:
    first, second = ((1 - k * xi).clamp(min=1e-12).lgamma() for k in (1, 2))
    variance = (2 * first).exp() * (second - 2 * first).expm1() / xi**2
    return torch.stack([first.expm1() / xi, variance])


_NAMES = "location", "scale", "shape"
_PAIRS = [(a, b) for j, a in enumerate(_NAMES) for b in _NAMES[j:]]


class ExtremeValue(LocationScale):
    description = "generalised extreme value, identity link"
    parameters = (
        replace(LOCATION, effect="effect on the location"),
        replace(SCALE, variance_power=0),
        Parameter("shape", IDENTITY, "shape", SHAPE, note=_NOTE),
    )
    curved_quantiles = True

    def standard_log_density(self, z: Tensor, eta: Predictors) -> Tensor:
        """Outside the support it falls steeply but stays finite, which leads a fit back inside."""
        shape = eta["shape"]
        variate, outside = _gumbel_variate(z, shape), (_EDGE - 1 - shape * z).clamp(min=0)
        # exp(-variate) is continued by its Taylor series where it is already enormous.
        beyond = (-variate - 30).clamp(min=0)
        hazard = (-variate - beyond).exp() * (1 + beyond + beyond.square() / 2)
        return -(1 + shape) * variate - hazard - (outside / _EDGE).square()

    def excludes(self, y: Tensor, eta: Predictors) -> Tensor:
        return eta["shape"] * self.z(y, eta) < _EDGE - 1

    def ends_at(self, y: Tensor, eta: Callable[[], Predictors]) -> bool:
        found = eta()
        return bool((found["shape"] * self.z(y, found) < 100 * _EDGE - 1).any())

    def standard_tails(self, z: Tensor, eta: Predictors) -> tuple[np.ndarray, np.ndarray]:
        shape = eta["shape"]
        variate = _gumbel_variate(z, shape).where(shape * z >= _EDGE - 1, z * math.inf)
        log_cdf = -(-variate).exp()
        return log_cdf.exp().numpy(), -log_cdf.expm1().numpy()

    def standard_moments(self, eta: Predictors) -> tuple[Tensor, Tensor]:
        mean, variance = _across_zero(_moments, shape := eta["shape"])
        return mean.where(shape < 1, math.inf), variance.where(shape < 0.5, math.inf)

    def standard_information(self, eta: Predictors) -> Pairs:
        """It is infinite from a shape of -1/2 down, so it is held at its value at -0.4."""
        entries = _across_zero(_information, eta["shape"].clamp(-0.4, 3))
        return dict(zip(_PAIRS, entries, strict=True))

    def start(self, mean: float, variance: float) -> dict[str, float]:
        """A Gumbel distribution that is wide enough for any outlier."""
        return {"location": 0.0, "scale": math.log(variance) / 2 - math.log(self.spread)}

    def replacements(self, eta: Predictors) -> dict[str, float]:
        """The likelihood is unbounded where an end of the support passes through a few rows."""
        regular = (eta["shape"] > _IRREGULAR) & (eta["shape"] < 1)
        return {} if regular.all() else {"shape": _GUMBEL}

    def boundaries(self, eta: Predictors) -> dict[str, str]:
        if not (eta["shape"] == _GUMBEL).all():
            return {}
        return {
            "shape": "These rows cannot estimate the shape, since the likelihood has no "
            "maximum in it. So it is fixed at 0, which is the Gumbel distribution."
        }

    def warnings(self, fitted: Callable[[], Predictors]) -> Iterator[str]:
        if (least := float(fitted()["shape"].min())) < _IRREGULAR:
            yield (
                f"The shape falls to {least:.2f}: the response ends abruptly at an upper bound. "
                "Below -0.5 the usual standard errors do not hold, and below -1 the likelihood has "
                "no maximum. For minima, model their negatives. Otherwise use drift."
            )
