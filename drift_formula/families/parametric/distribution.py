"""The fitted distribution of a parametric count, from its mass function and its tails."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy import special
from torch import Tensor

from drift_formula.data.dataset import Response
from drift_formula.distributions.standard import log1mexp
from drift_formula.engine.design.matrix import Rows
from drift_formula.engine.device import real
from drift_formula.engine.row_sum import Predictors
from drift_formula.families.distribution import PredictiveDistribution, mix

_STEP = 1e-6  # of a central difference in a predictor


class CountLaw:
    """A count's distribution, given its ``location``, ``scale`` and any ``trials``."""

    def kernel(self, k: Tensor, eta: Predictors) -> Tensor:
        """log P(Y = k), less `log_coefficient`."""
        raise NotImplementedError

    def log_coefficient(self, k: Tensor, trials: Tensor) -> Tensor:
        return -(k + 1).lgamma()

    def tails(self, k: Tensor, eta: Predictors) -> tuple[np.ndarray, np.ndarray]:
        """P(Y <= k) and P(Y > k), for a k that is possible and not the largest."""
        raise NotImplementedError

    def moments(self, eta: Predictors) -> tuple[Tensor, Tensor]:
        """The mean and the variance."""
        raise NotImplementedError

    def best_location(self, k: Tensor, eta: Predictors) -> Tensor:
        """Where the mean is k."""
        return k.clamp(min=1e-300).log()

    def most(self, trials: Tensor | None) -> Tensor:
        """The largest possible count."""
        return real(math.inf)

    def proportion(self, eta: Predictors) -> Tensor | None:
        """The probability of success, where there are trials."""
        return None


@dataclass(frozen=True)
class CountDistribution(PredictiveDistribution):
    """The latent value is the normal score of P(Y <= y)."""

    law: CountLaw
    trials: Tensor | None

    def take(self, rows: Rows) -> "CountDistribution":
        trials = None if self.trials is None else self.trials[rows]
        return replace(super().take(rows), trials=trials)

    @property
    def _eta(self) -> Predictors:
        trials = self.law.most(self.trials)
        return {"location": self.location, "scale": self.log_scale, "trials": trials}

    def resolution(self) -> Tensor:
        known = self.trials if self.trials is not None else torch.ones(())
        eta = {"location": self.location, "scale": self.log_scale, "trials": self.law.most(known)}
        # A probability is told most finely at one half, and a rate at its largest.
        eta["location"] = eta["location"] * eta["trials"].isinf()
        mean, variance = self.law.moments(eta)
        return (variance.sqrt() / mean).clamp(max=1)

    def _log_mass(self, k: Tensor, eta: Predictors) -> Tensor:
        impossible = (k > k.floor()) | (k < 0) | (k > eta["trials"]) | k.isinf()
        k = torch.where(impossible, 0.0, k)
        logs = self.law.kernel(k, eta) + self.law.log_coefficient(k, eta["trials"])
        return logs.masked_fill(impossible, -math.inf)

    def logpdf(self, y: Tensor) -> Tensor:
        return mix(self._log_mass(y, self._eta))

    def _normal_score(self, y: Tensor, eta: Predictors) -> Tensor:
        below, above = y < 0, y >= eta["trials"]
        k = torch.where(below | above, 0.0, y.floor())
        lower, upper = map(real, self.law.tails(k, eta))
        side = torch.where(lower < upper, -1.0, 1.0)
        logs = lower.minimum(upper).log()
        if (far := logs < -600).any():
            # Where a tail underflows, its terms fall off nearly geometrically.
            first, second = (self._log_mass(k + (side > 0) + j * side, eta) for j in (0, 1))
            logs = logs.where(
                ~far, first - log1mexp((second - first).nan_to_num(-1e9).clamp(max=-1e-9))
            )
        scores = -side * real(special.ndtri_exp(logs.numpy()))
        return scores.masked_fill(above, math.inf).masked_fill(below, -math.inf)

    def latent(self, y: Tensor) -> Tensor:
        return _with_slopes(lambda eta: self._normal_score(y, eta), self._eta)

    def at_latent(self, z: Tensor) -> Tensor:
        """By bisection between a count that is too low and one, found by doubling, that is not."""
        right, (mean, variance) = z > 0, self.law.moments(self._eta)
        goal = torch.where(right, -self.base.logsf(z), self.base.logcdf(z))
        # The slack makes the quantile of P(Y <= k) be k, despite rounding.
        goal = goal - 1e-10 * goal.abs()

        def short(k: Tensor) -> Tensor:
            latent = self.latent(k)
            level = torch.where(right, -mix(self.base.logsf(latent)), mix(self.base.logcdf(latent)))
            return (level < goal) & z.isfinite()

        high = (mean + variance.sqrt() * z.nan_to_num(0.0, 0.0, 0.0).clamp(min=0)).amax(0).ceil()
        low = torch.full_like(high, -1.0)
        while (more := short(high)).any():
            low, high = high.where(more, low), (2 * high + 1).where(more, high)
        while ((low < (middle := (low / 2 + high / 2).floor())) & (middle < high)).any():
            more = short(middle) | (middle <= low)
            low, high = middle.where(more, low), high.where(more | middle.isinf(), middle)
        return torch.where(z == math.inf, self._eta["trials"], high)

    def loglik(self, response: Response) -> Tensor:
        return self.logpdf(real(response.value)[None])[0]

    def shortfall(self, response: Response) -> Tensor:
        k, eta = real(response.value), self._eta
        best = eta | {"location": self.law.best_location(k, eta)}
        return (self.law.kernel(k, best) - self.law.kernel(k, eta))[0, 0]

    def moment(self, order: int, about: Tensor | float = 0.0) -> Tensor:
        mean, variance = self.law.moments(self._eta)
        return ((mean - about) ** order + (variance if order == 2 else 0))[:, 0].mean(0)

    def proportion(self) -> Tensor:
        found = self.law.proportion({"location": self.location, "scale": self.log_scale})
        return super().proportion() if found is None else found.mean(0)


def _with_slopes(function: Callable[[Predictors], Tensor], eta: Predictors) -> Tensor:
    """A function that scipy computes, with derivatives that autograd can follow."""
    fixed = {name: values.detach() for name, values in eta.items()}
    found = function(fixed)
    for name, values in eta.items():
        if values.requires_grad and torch.is_grad_enabled():
            up, down = (function(fixed | {name: fixed[name] + step}) for step in (_STEP, -_STEP))
            moving = (values - fixed[name]) * ((up - down) / (2 * _STEP)).nan_to_num(0, 0, 0)
            found = found + moving.where(found.isfinite(), 0.0)
    return found
