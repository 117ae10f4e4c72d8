"""The distribution of the first of several competing events."""

import math
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from drift_formula.engine.design.matrix import Rows
from drift_formula.families.distribution import OfDraws, PredictiveDistribution
from drift_formula.families.hazards.distribution import DerivedDistribution, HazardDistribution
from drift_formula.families.quadrature import Piece, piecewise_integral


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

    def _at_edges(self, edges: Tensor) -> list[Tensor]:
        """Return each cause's cumulative hazard at the edges, as (draws, edges, points, rows)."""
        each = (cause.hazards(edges.flatten(0, 1)) for cause in self.causes)
        return [hazards.clamp(max=1e300).unflatten(1, edges.shape[:2]) for hazards in each]

    def incidence_piece(self, cause: int) -> Piece:
        """Divide the probability of failing in each interval among the causes.

        It is divided in proportion to their hazard increments, so the incidences and survival add
        up to 1. For step hazards this is the matrix exponential form of the Aalen-Johansen
        estimator. For smooth ones its error is of second order, and Richardson's extrapolation from
        the two halves of the interval removes that.
        """

        def piece(edges: Tensor) -> Tensor:
            if self.support.steps:
                failing, share = _failures(self._at_edges(edges), cause)
                return (failing * share).mean(0)
            roots = edges.clamp(min=0).sqrt()
            halved = torch.stack([edges[:-1], roots[:-1] * roots[1:]], 1).flatten(0, 1)
            hazards = self._at_edges(torch.cat([halved, edges[-1:]]))
            halves = torch.mul(*_failures(hazards, cause)).unflatten(1, (-1, 2)).sum(2)
            failing, share = _failures([each[:, ::2] for each in hazards], cause)
            return ((4 * halves - failing * share) / 3).clamp(0 * failing, failing).mean(0)

        return piece

    def incidence(self, y: Tensor, cause: int) -> Tensor:
        knots = self.knots()
        if not self.support.steps:
            knots = torch.cat([0 * knots[:1] - 1e-300, knots])
        return piecewise_integral(knots, y, self.incidence_piece(cause))


def _failures(hazards: list[Tensor], cause: int) -> tuple[Tensor, Tensor]:
    """Return the probability of failing between consecutive edges, and one cause's share of it."""
    increments = [each.diff(dim=1).clamp(min=0) for each in hazards]
    total = reduce(torch.add, increments).clamp(min=1e-100)
    survival = (-reduce(torch.add, hazards)[:, :-1]).exp()
    return survival * -(-total).expm1(), increments[cause] / total
