"""Negative binomial counts of mean mu and variance mu + alpha mu^2. The scale is log alpha."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from scipy import special
from torch import Tensor
from torch.nn.functional import softplus

from drift_formula.data import Encoder
from drift_formula.engine.row_sum import Pairs, Predictors
from drift_formula.families.parametric.family import CountFamily

_NO_EXCESS = 0.01  # of Poisson's variance, in any row


def _stirling(x: Tensor) -> Tensor:
    """What Stirling's formula leaves of log gamma(x), without cancellation at large x."""
    small, inverse = x.clamp(max=31), 1 / x.clamp(min=29)
    exact = small.lgamma() - (small - 0.5) * small.log() + small - math.log(2 * math.pi) / 2
    series = inverse * (
        1 / 12 - inverse**2 * (1 / 360 - inverse**2 * (1 / 1260 - inverse**2 / 1680))
    )
    return torch.where(x < 30, exact, series)


@dataclass(frozen=True)
class NegativeBinomial(CountFamily):
    @classmethod
    def intercepts(cls, encoder: Encoder) -> dict[str, bool]:
        return super().intercepts(encoder) | {"scale": True}

    def kernel(self, k: Tensor, eta: Predictors) -> Tensor:
        """Arranged to keep its digits as alpha goes to 0, where it becomes Poisson's."""
        location, size = eta["location"], (-eta["scale"]).exp()
        rising = (k + size - 0.5) * (k / size).log1p() - k + _stirling(k + size) - _stirling(size)
        spread = softplus(location + eta["scale"], threshold=40)
        return rising + k * location - (k + size) * spread

    def fisher(self, eta: Predictors) -> Pairs:
        """That of the dispersion has no closed form, and is a normal's of the same variance."""
        extra = (eta["location"] + eta["scale"]).sigmoid()
        return {
            ("location", "location"): extra * (-eta["scale"]).exp(),
            ("scale", "scale"): extra.square() / 2,
        }

    def tails(self, k: Tensor, eta: Predictors) -> tuple[np.ndarray, np.ndarray]:
        size, odds = (-eta["scale"]).exp().numpy(), (eta["location"] + eta["scale"]).numpy()
        upper = special.betainc(k.numpy() + 1, size, special.expit(odds))
        lower = special.betainc(size, k.numpy() + 1, special.expit(-odds))
        return np.where(upper < 0.999, 1 - upper, lower), upper

    def moments(self, eta: Predictors) -> tuple[Tensor, Tensor]:
        mean = eta["location"].exp()
        return mean, mean + eta["scale"].exp() * mean.square()

    @property
    def description(self) -> str:
        return "negative binomial, log link"

    def notes(self, encoder: Encoder) -> Iterator[str]:
        yield (
            "Coefficients named scale: are effects on log alpha, where the variance is "
            "mu + alpha mu^2. The theta of R's glm.nb is 1 / alpha."
        )

    def limit(self, eta: Predictors) -> str:
        if (eta["location"] + eta["scale"]).max() > math.log(_NO_EXCESS):
            return ""
        return "The counts show no overdispersion, so alpha is 0 and this is the fit of poisson."


FAMILY = NegativeBinomial
