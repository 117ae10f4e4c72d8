"""The distribution of the first of several competing events."""

import math
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from drift_formula.engine.design.matrix import Rows
from drift_formula.engine.device import REAL
from drift_formula.families.distribution import OfDraws, PredictiveDistribution
from drift_formula.families.hazards.distribution import DerivedDistribution, HazardDistribution
from drift_formula.families.quadrature import Rule, piecewise_integral

# Smooth cause-specific hazards are taken as proportional within each of this many parts of an
# interval between knots.
_SPLITS = 6


@dataclass(frozen=True)
class CompetingRisks(DerivedDistribution):
    """The time to the first of several competing events, from their cause-specific hazards.

    ``inner`` is the first of the ``causes``.
    """

    causes: tuple[PredictiveDistribution, ...]

    @classmethod
    def of(cls, inner: PredictiveDistribution, *fields: Any) -> "CompetingRisks":
        """Use the widest of the causes' supports, as only some may have events before time 0."""
        found = super().of(inner, *fields)
        supports = (cause.support for cause in (inner, *found.causes))
        return replace(found, support=min(supports, key=lambda support: support.limits[0]))

    @property
    def effort(self) -> int:
        return sum(cause.effort for cause in self.causes)

    @property
    def by_cause(self) -> tuple[PredictiveDistribution, ...]:
        return self.causes

    def with_causes(self, causes: list[PredictiveDistribution]) -> "CompetingRisks":
        return CompetingRisks.of(causes[0], tuple(causes))

    def take(self, rows: Rows) -> "CompetingRisks":
        return self.with_causes([cause.take(rows) for cause in self.causes])

    def map_draws(self, function: OfDraws) -> "CompetingRisks":
        return self.with_causes([cause.map_draws(function) for cause in self.causes])

    def hazards(self, y: Tensor) -> Tensor:
        return reduce(torch.add, (cause.hazards(y) for cause in self.causes))

    @cached_property
    def jump_times(self) -> np.ndarray:
        each = np.concatenate([cause.jump_times for cause in self.causes])
        return np.sort(each, kind="stable")  # which merges sorted runs in linear time

    def tied_to_observed(self, y: Tensor) -> Tensor:
        return reduce(lambda values, cause: cause.tied_to_observed(values), self.causes, y)

    def log_hazards(self, y: Tensor) -> Tensor:
        return torch.stack([cause.log_hazards(y) for cause in self.causes]).logsumexp(0)

    def knots(self) -> Tensor:
        each = [cause.knots() for cause in self.causes]
        width = max(knots.shape[1] for knots in each)
        return torch.cat([knots.expand(-1, width) for knots in each]).sort(0).values

    def moment(self, order: int, about: Tensor | float = 0.0) -> Tensor:
        found = HazardDistribution.moment(self, order, about)
        with torch.no_grad():
            infinite = torch.stack([c.moment(order, about).isinf() for c in self.causes]).all(0)
        return found.masked_fill(infinite, math.inf)

    def incidence_rule(self, cause: int) -> Rule:
        """Divide the probability of failing in each interval among the causes.

        It is divided in proportion to their hazard increments, so the incidences and survival add
        up to 1. For step hazards this is the matrix exponential form of the Aalen-Johansen
        estimator.
        """

        def piece(edges: Tensor) -> Tensor:
            each = [
                part.hazards(edges.flatten(0, 1)).clamp(max=1e300).unflatten(1, edges.shape[:2])
                for part in self.causes
            ]
            increments = [hazards.diff(dim=1).clamp(min=0) for hazards in each]
            total = reduce(torch.add, increments).clamp(min=1e-100)
            survival = (-reduce(torch.add, each)).exp()[:, :-1]
            return -(survival * (-total).expm1() / total * increments[cause]).mean(0)

        knots = self.knots()
        if not self.support.steps:
            steps = torch.arange(_SPLITS, dtype=REAL)[:, None] / _SPLITS
            logs = knots.clamp(min=1e-300).log()
            finer = (logs[:-1, None] + steps * logs.diff(dim=0)[:, None]).flatten(0, 1).exp()
            knots = torch.cat([0 * knots[:1] - 1e-300, finer])
        return knots, piece

    def incidence(self, y: Tensor, cause: int) -> Tensor:
        knots, piece = self.incidence_rule(cause)
        return piecewise_integral(knots, y, piece)
