"""Distributions on the real line whose response is location + sigma z, for a standard z."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from drift_formula.distributions.parametric import ParametricDistribution
from drift_formula.distributions.support import Support
from drift_formula.engine.row_sum import Pairs, Predictors


@dataclass(frozen=True)
class LocationScale(ParametricDistribution):
    """A subclass gives the formulas of z, which may depend on further parameters.

    The linear predictors describe (y - ``centre``) / ``spread``, so that neither the priors nor the
    tolerances of a fit depend on the unit of y.
    """

    outcome = "real"
    support = Support()
    centre: float = 0.0
    spread: float = 1.0

    def standard_log_density(self, z: Tensor, eta: Predictors) -> Tensor:
        raise NotImplementedError

    def standard_tails(self, z: Tensor, eta: Predictors) -> tuple[np.ndarray, np.ndarray]:
        raise NotImplementedError

    def standard_moments(self, eta: Predictors) -> tuple[Tensor, Tensor]:
        raise NotImplementedError

    def standard_information(self, eta: Predictors) -> Pairs | None:
        """The expected information where sigma is 1."""
        return None

    def in_units(self, centre: float, spread: float) -> "LocationScale":
        return replace(self, centre=centre, spread=spread)

    def z(self, y: Tensor, eta: Predictors) -> Tensor:
        return (self.best_location(y, eta) - eta["location"]) * (-eta["scale"]).exp()

    def log_density(self, y: Tensor, eta: Predictors) -> Tensor:
        logs = self.standard_log_density(self.z(y, eta), eta)
        return logs - eta["scale"] - math.log(self.spread)

    def tails(self, y: Tensor, eta: Predictors) -> tuple[np.ndarray, np.ndarray]:
        return self.standard_tails(self.z(y, eta), eta)

    def moments(self, eta: Predictors) -> tuple[Tensor, Tensor]:
        (location, square), (mean, variance) = self.rough_moments(eta), self.standard_moments(eta)
        # An infinite moment has no gradient.
        shift = self.spread * eta["scale"].exp() * mean.nan_to_num(0.0, 0.0, 0.0)
        return (
            (location + shift).where(mean.isfinite(), mean),
            (square * variance.nan_to_num(1.0, 1.0)).where(variance.isfinite(), variance),
        )

    def rough_moments(self, eta: Predictors) -> tuple[Tensor, Tensor]:
        sigma = self.spread * eta["scale"].exp()
        return self.centre + self.spread * eta["location"], sigma.square()

    def information(self, eta: Predictors) -> Pairs | None:
        if (pairs := self.standard_information(eta)) is None:
            return None
        return {
            pair: values * torch.exp(-pair.count("location") * eta["scale"])
            for pair, values in pairs.items()
        }

    def best_location(self, y: Tensor, eta: Predictors) -> Tensor:
        return (y - self.centre) / self.spread

    def resolution(self, eta: Predictors) -> Tensor:
        return eta["scale"].exp()
