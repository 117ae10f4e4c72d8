"""Poisson counts with a log link."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from scipy import special
from torch import Tensor

from drift_formula.engine.row_sum import Pairs, Predictors
from drift_formula.families.parametric.family import CountFamily


@dataclass(frozen=True)
class Poisson(CountFamily):
    canonical: ClassVar[bool] = True
    remedy: ClassVar[str] = "Use negbin, which estimates the dispersion."

    def kernel(self, k: Tensor, eta: Predictors) -> Tensor:
        return k * eta["location"] - eta["location"].exp()

    def fisher(self, eta: Predictors) -> Pairs:
        return {("location", "location"): eta["location"].exp()}

    def tails(self, k: Tensor, eta: Predictors) -> tuple[np.ndarray, np.ndarray]:
        given = k.numpy(), eta["location"].exp().numpy()
        return special.pdtr(*given), special.pdtrc(*given)

    def moments(self, eta: Predictors) -> tuple[Tensor, Tensor]:
        return eta["location"].exp(), eta["location"].exp()

    @property
    def description(self) -> str:
        return "Poisson, log link"


FAMILY = Poisson
