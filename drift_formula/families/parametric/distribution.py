"""The predictive distribution of a parametric family, from its density and its tails."""

import math
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from scipy import special
from torch import Tensor

from drift_formula.data.dataset import Response
from drift_formula.distributions.parametric import ParametricDistribution
from drift_formula.distributions.standard import BASES, BaseDistribution, log1mexp
from drift_formula.engine.design.matrix import Rows
from drift_formula.engine.device import real
from drift_formula.engine.row_sum import Predictors, with_numerical_gradient
from drift_formula.families.distribution import PredictiveDistribution
from drift_formula.families.quantile_search import searched_quantile

_UNDERFLOW = -600  # the log of a tail probability that is about to underflow


@dataclass(frozen=True)
class ParametricPredictive(PredictiveDistribution):
    """``trials`` are those of a binomial response, where they are known."""

    closed_moments: ClassVar[bool] = True
    formulas: ParametricDistribution
    trials: Tensor | None

    @property
    def link(self) -> BaseDistribution:
        """Confidence intervals of probabilities are computed on the probit scale."""
        return BASES["normal"]

    def take(self, rows: Rows) -> "ParametricPredictive":
        trials = None if self.trials is None else self.trials[rows]
        return replace(super().take(rows), trials=trials)

    @property
    def largest(self) -> Tensor:
        return self.formulas.largest(self.trials)

    @property
    def _parameter_eta(self) -> Predictors:
        """The predictors of the parameters that the formulas read."""
        return {each.name: self.predictors[each.name] for each in self.formulas.parameters}

    @property
    def _eta(self) -> Predictors:
        return self._parameter_eta | {"trials": self.largest}

    def resolution(self) -> Tensor:
        known = self.trials if self.trials is not None else torch.ones(())
        eta = self._parameter_eta | {"trials": self.formulas.largest(known)}
        # A probability is most sensitive to the location at one half, and a rate at its largest.
        eta["location"] = eta["location"] * eta["trials"].isinf()
        mean, variance = self.formulas.moments(eta)
        if self.formulas.outcome == "real":
            return variance.sqrt()
        return (variance.sqrt() / mean).clamp(max=1)

    def _log_density(self, y: Tensor, eta: Predictors) -> Tensor:
        least = self.support.limits[0]
        impossible = (y > y.floor()) | (y < least) if self.support.discrete else y <= least
        impossible = impossible | (y > eta["trials"]) | y.isinf()
        y = torch.where(impossible, float(not self.support.discrete), y)
        logs = self.formulas.log_density(y, eta) + self.formulas.log_constant(y, eta["trials"])
        return logs.masked_fill(impossible, -math.inf)

    def log_densities(self, y: Tensor) -> Tensor:
        return self._log_density(y, self._eta)

    def log_hazards(self, y: Tensor) -> Tensor:
        return self.log_densities(y) + self.hazards(y)

    def _probit(self, y: Tensor, eta: Predictors) -> Tensor:
        """The normal quantile of P(Y <= y), from the smaller of the two tails."""
        discrete, least = self.support.discrete, self.support.limits[0]
        below, above = y < least if discrete else y <= least, y >= eta["trials"]
        y = torch.where(below | above, float(not discrete), y.floor() if discrete else y)
        lower, upper = map(real, self.formulas.tails(y, eta))
        side = torch.where(lower < upper, -1.0, 1.0)
        logs = lower.minimum(upper).log()
        if (far := logs < _UNDERFLOW).any():
            logs = self._far_tail(y, side, eta).where(far, logs)
        scores = -side * real(special.ndtri_exp(logs.numpy()))
        return scores.masked_fill(above, math.inf).masked_fill(below, -math.inf)

    def _far_tail(self, y: Tensor, side: Tensor, eta: Predictors) -> Tensor:
        """The log of a tail that underflows, in which the density falls nearly geometrically."""
        discrete = self.support.discrete
        start, step = (y + (side > 0), real(1.0)) if discrete else (y, 1e-6 * y.abs())
        first, second = (self._log_density(start + j * side * step, eta) for j in (0, 1))
        return first + step.log() - log1mexp((second - first).nan_to_num(-1e9).clamp(max=-1e-9))

    def latent(self, y: Tensor) -> Tensor:
        return with_numerical_gradient(lambda eta: self._probit(y, eta), self._eta)

    def at_latent(self, z: Tensor) -> Tensor:
        return searched_quantile(self, z)

    def half_deviance(self, response: Response) -> Tensor:
        y, eta = real(response.value), self._eta
        best = eta | {"location": self.formulas.best_location(y, eta)}
        return (self.formulas.log_density(y, best) - self.formulas.log_density(y, eta))[0, 0]

    def moments(self, order: int, about: Tensor | float = 0.0) -> Tensor:
        mean, variance = (each[:, 0] for each in self.formulas.moments(self._eta))
        return (mean - about) ** order + (variance if order == 2 else 0)

    def proportion(self) -> Tensor:
        found = self.formulas.proportion(self._parameter_eta)
        return super().proportion() if found is None else found.mean(0)
