"""The predictive distribution of a parametric family, from its density and its tails."""

import math
from collections.abc import Callable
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
from drift_formula.engine.differentiation import row_scores, with_numerical_gradient
from drift_formula.engine.row_sum import Predictors
from drift_formula.families.distribution import PredictiveDistribution
from drift_formula.families.quantile_search import searched_quantile

_MOST_STEPS = 50  # towards a row's best location. Few are needed unless that is infinite.


@dataclass(frozen=True)
class ParametricPredictive(PredictiveDistribution):
    """``trials`` are those of a binomial response, where they are known."""

    closed_moments: ClassVar[bool] = True
    interpolates: ClassVar[bool] = True
    formulas: ParametricDistribution
    trials: Tensor | None

    @property
    def link(self) -> BaseDistribution:
        """Confidence intervals of probabilities are computed on the probit scale."""
        return BASES["normal"]

    def take(self, rows: Rows) -> "ParametricPredictive":
        trials = None if self.trials is None else self.trials[rows]
        return replace(super().take(rows), trials=trials)

    def shape_parameters(self) -> list[Tensor]:
        return [] if self.trials is None else [self.trials[:, None]]

    @property
    def curved_quantiles(self) -> bool:
        return self.formulas.curved_quantiles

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
        trials = self.formulas.largest(known)
        return self.formulas.resolution(self._parameter_eta | {"trials": trials})

    @property
    def width(self) -> int:
        return self.formulas.width

    def _inside(self, y: Tensor, outside: Tensor) -> Tensor:
        """The values, with a harmless one in place of those that are ``outside`` the support."""
        return torch.where(outside, 0.0 if self.support.discrete else 0.5, y)

    def _log_density(self, y: Tensor, eta: Predictors) -> Tensor:
        impossible = self.support.excludes(y) | (y > eta["trials"])
        y = self._inside(y, impossible)
        logs = self.formulas.log_density(y, eta) + self.formulas.log_constant(y, eta["trials"])
        return logs.masked_fill(impossible | self.formulas.excludes(y, eta), -math.inf)

    def log_densities(self, y: Tensor) -> Tensor:
        return self._log_density(y, self._eta)

    def log_hazards(self, y: Tensor) -> Tensor:
        logs = self.log_densities(y)
        return logs.where(self.support.has_mass(y) | logs.isneginf(), logs + self.hazards(y))

    def _probit(self, y: Tensor, eta: Predictors) -> Tensor:
        """The normal quantile of P(Y <= y), from the smaller of the two tails."""
        least, most = self.support.limits
        below = (y < least) | ((y == least) & self.support.excludes(y))
        above = (y >= eta["trials"]) | (y >= most)
        y = self._inside(y.floor() if self.support.discrete else y, below | above)
        lower, upper = map(real, self.formulas.tails(y, eta))
        side = torch.where(lower < upper, -1.0, 1.0)
        logs, lost = lower.minimum(upper).log(), math.log(self.formulas.smallest_tail)
        if (far := logs < lost).any():
            # At huge values a log density is rounding error, which must not undo the underflow.
            logs = self._far_tail(y, side, eta).clamp(max=lost).where(far, logs)
        scores = -side * real(special.ndtri_exp(logs.numpy()))
        return scores.masked_fill(above, math.inf).masked_fill(below, -math.inf)

    def _far_tail(self, y: Tensor, side: Tensor, eta: Predictors) -> Tensor:
        """The log of a tail that underflows, in which the density falls nearly geometrically."""
        discrete = self.support.discrete
        reach = (y - self.formulas.rough_moments(eta)[0]).abs().minimum(y - self.support.limits[0])
        start, step = (y + (side > 0), real(1.0)) if discrete else (y, 1e-6 * reach)
        first, second = (self._log_density(start + j * side * step, eta) for j in (0, 1))
        logs = first + step.log() - log1mexp((second - first).nan_to_num(-1e9).clamp(max=-1e-9))
        return logs if discrete else first.where(self.support.has_mass(y), logs)

    def latent(self, y: Tensor) -> Tensor:
        return with_numerical_gradient(lambda eta: self._probit(y, eta), self._eta)

    def at_latent(self, z: Tensor) -> Tensor:
        return searched_quantile(self, z)

    def near_latent(self, z: Tensor) -> Tensor:
        return searched_quantile(self, z, rough=True)

    def half_deviance(self, response: Response) -> Tensor:
        """Search for each row's best location by secant steps, from the family's guess."""
        y, eta = real(response.value), self._eta

        def log(at: Predictors) -> Tensor:
            return self.formulas.log_density(y, eta | at)

        fitted = log({})
        guess = self.formulas.best_location(y, eta).expand_as(fitted)
        point = guess.where(log({"location": guess}) >= fitted, eta["location"])
        best, slope = _with_slope(log, point)
        step = slope.sign() * self.resolution() / 4
        for _ in range(_MOST_STEPS):
            if not (slope * step > 1e-10).any():
                break
            value, ahead = _with_slope(log, point + step)
            better = value > best
            secant = step * (ahead / (slope - ahead).where(ahead / slope < 0.5, ahead / 2))
            point, best = (point + step).where(better, point), value.where(better, best)
            step, slope = secant.nan_to_num(0.0).where(better, step / 4), ahead.where(better, slope)
        return (best - fitted)[0, 0]

    def rough_moments(self) -> tuple[Tensor, Tensor]:
        means, variances = (each[:, 0] for each in self.formulas.rough_moments(self._eta))
        return means.mean(0), (variances + (means - means.mean(0)).square()).mean(0)

    def moments(self, order: int, about: Tensor | float = 0.0) -> Tensor:
        mean, variance = (each[:, 0] for each in self.formulas.moments(self._eta))
        return (mean - about) ** order + (variance if order == 2 else 0)

    def proportion(self) -> Tensor:
        found = self.formulas.proportion(self._parameter_eta)
        return super().proportion() if found is None else found.mean(0)


def _with_slope(log: Callable[[Predictors], Tensor], location: Tensor) -> tuple[Tensor, Tensor]:
    values, slopes = row_scores(log, {"location": location.detach().contiguous()})
    return values, slopes["location"]
