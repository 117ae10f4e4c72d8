"""The residuals of a mean, a survival probability or a restricted mean, with any right censoring.

A censored row's residual is a sum of the changes in its predicted quantity as it is followed up,
each divided by the probability of being still uncensored. This is the augmented inverse probability
of censoring weighted estimator. Its mean is 0 if the model is right, whatever the censoring depends
on, and it is the model's error if the censoring is independent of the covariates.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from drift_formula.data.dataset import Response
from drift_formula.engine.device import real, whole
from drift_formula.engine.survival.kaplan_meier import ProductLimit
from drift_formula.families.distribution import PredictiveDistribution

# The censoring weights are constant between knots, over which their log rises by about this much.
_WEIGHT_STEP = 0.1
_INTEGRATION_POINTS = 30  # few, as the rule's error enters only in a product with the model's
_LEAST_LOG = -300.0  # of a survival probability that is divided by


@dataclass(frozen=True)
class Residuals:
    """The residuals of rows whose responses are all observed, given their fitted values."""

    values: Tensor

    def survival(self, at: float, fitted: Tensor) -> Tensor:
        return (self.values > at).to(fitted) - fitted

    def restricted_mean(self, at: float, fitted: Tensor) -> Tensor:
        return self.values.clamp(max=at) - fitted


@dataclass(frozen=True)
class CensoredResiduals(Residuals):
    """The residuals of rows with the ``distribution``, whose ``values`` are their times of exit.

    ``weights[j]`` is the inverse probability of being uncensored after j of the ``knots``.
    """

    events: Tensor
    distribution: PredictiveDistribution
    knots: Tensor
    weights: Tensor

    @classmethod
    def of(
        cls,
        response: Response,
        frequencies: np.ndarray,
        distribution: PredictiveDistribution,
        end: float,
    ) -> "CensoredResiduals":
        """Return the residuals for times up to ``end``, with a Kaplan-Meier model of censoring."""
        times, events = response.value, response.observed
        # An event that is tied with a censoring came first, and was not at risk of it.
        exits = np.where(events, np.nextafter(times, -np.inf), times)
        censoring = ProductLimit.of(np.full(len(times), -np.inf), exits, ~events, frequencies)
        jumps = censoring.times[censoring.times < end]
        logs = np.append(0.0, -np.log(censoring.survival[: len(jumps)]))
        starts = np.flatnonzero(np.diff(np.ceil(logs / _WEIGHT_STEP), prepend=-1))
        weights = np.exp((logs[starts] + logs[np.append(starts[1:], len(logs)) - 1]) / 2)
        knots = real(jumps[starts[1:] - 1])
        return cls(real(times), torch.tensor(events), distribution, knots, real(weights))

    def _survival(self, times: Tensor) -> Tensor:
        return self.distribution.logsf(times).clamp(min=_LEAST_LOG).exp()

    @cached_property
    def _at_exit(self) -> Tensor:
        return self._survival(self.values[None])[0]

    @cached_property
    def _running(self) -> Tensor:
        """Each row's running sum of the weights' jumps over its survival probability at them."""
        terms = (
            jump / self._survival(knot.view(1, 1))[0]
            for knot, jump in zip(self.knots, self.weights.diff(), strict=True)
        )
        return torch.stack([torch.zeros_like(self.values), *terms]).cumsum(0)

    def _passed(self, at: float) -> Tensor:
        """Return how many knots each row passed before its exit or this time."""
        return torch.searchsorted(self.knots, self.values.clamp(max=at))

    def survival(self, at: float, fitted: Tensor) -> Tensor:
        passed = self._passed(at)
        last = (fitted / self._at_exit * ~self.events).where(self.values <= at, 1.0)
        earlier = fitted * (1 + self._running.gather(0, passed[None])[0])
        return self.weights[passed] * last - earlier

    def restricted_mean(self, at: float, fitted: Tensor) -> Tensor:
        exits, knots = self.values.clamp(max=at), self.knots[self.knots < at]
        if not len(knots):
            return exits - fitted
        even = torch.linspace(float(knots[0]), at, _INTEGRATION_POINTS, dtype=exits.dtype)
        ranked = real(np.quantile(exits.clamp(min=knots[0]), np.linspace(0, 1, len(even))))
        grid = torch.cat([knots, even[:-1], ranked, real([at])]).unique().tolist()
        jumps = dict(zip(knots.tolist(), self.weights.diff().tolist(), strict=False))

        # Backwards in time, ``area`` is that under each row's survival curve from ``end`` on.
        last, earlier, area = exits.clone(), fitted.clone(), torch.zeros_like(exits)
        end, at_end = grid.pop(), self._survival(real([[at]]))[0]
        for start in reversed(grid):
            lost = ~self.events & (start <= self.values) & (self.values < end)
            last += ((area + (end - exits) * (self._at_exit + at_end) / 2) / self._at_exit) * lost
            at_start = self._survival(real([[start]]))[0]
            area += (end - start) * (at_start + at_end) / 2
            if start in jumps:
                earlier += (jumps[start] * (start + area / at_start)).where(exits > start, 0.0)
            end, at_end = start, at_start
        return self.weights[whole(self._passed(at))] * last - earlier
