"""The time to the first of several causes, each with a hazard of its own."""

import math
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from drift_formula.engine.design.matrix import Rows
from drift_formula.engine.device import REAL
from drift_formula.families.distribution import PredictiveDistribution
from drift_formula.families.hazards.distribution import Derived, Hazards
from drift_formula.families.integrals import accumulate

_SPLITS = 6  # of each stretch between the knots of smooth hazards


@dataclass(frozen=True)
class Competing(Derived):
    """``inner`` is the first of the ``causes``."""

    causes: tuple[PredictiveDistribution, ...]

    @classmethod
    def of(cls, inner: PredictiveDistribution, *own: Any) -> "Competing":
        """The support is the widest of the causes', of which only some may occur before 0."""
        found = super().of(inner, *own)
        supports = (cause.support for cause in (inner, *found.causes))
        return replace(found, support=min(supports, key=lambda support: support.limits[0]))

    @property
    def effort(self) -> int:
        return sum(cause.effort for cause in self.causes)

    def take(self, rows: Rows) -> "Competing":
        causes = tuple(cause.take(rows) for cause in self.causes)
        return Competing.of(causes[0], causes)

    def hazards(self, y: Tensor) -> Tensor:
        return reduce(torch.add, (cause.hazards(y) for cause in self.causes))

    def snapped(self, y: Tensor) -> Tensor:
        return reduce(lambda values, cause: cause.snapped(values), self.causes, y)

    def log_rates(self, y: Tensor) -> Tensor:
        return torch.stack([cause.log_rates(y) for cause in self.causes]).logsumexp(0)

    def knots(self) -> Tensor:
        each = [cause.knots() for cause in self.causes]
        width = max(knots.shape[1] for knots in each)
        return torch.cat([knots.expand(-1, width) for knots in each]).sort(0).values

    def moment(self, order: int, about: Tensor | float = 0.0) -> Tensor:
        found = Hazards.moment(self, order, about)
        with torch.no_grad():
            endless = torch.stack([c.moment(order, about).isinf() for c in self.causes]).all(0)
        return found.masked_fill(endless, math.inf)

    def incidence(self, y: Tensor, cause: int) -> Tensor:
        """The rows lost in a stretch are shared as the causes' hazards in it are.

        So all incidences and survival add up to 1, and for steps this is the matrix exponential.
        """

        def piece(start: Tensor, end: Tensor) -> Tensor:
            before, after = (
                torch.stack([each.hazards(t).clamp(max=1e300) for each in self.causes])
                for t in (start, end)
            )
            rises = (after - before).clamp(min=0)
            total = rises.sum(0).clamp(min=1e-100)
            return ((-before.sum(0)).exp() * -(-total).expm1() / total * rises[cause]).mean(0)

        knots = self.knots()
        if not self.support.steps:
            steps = torch.arange(_SPLITS, dtype=REAL)[:, None] / _SPLITS
            logs = knots.clamp(min=1e-300).log()
            finer = (logs[:-1, None] + steps * logs.diff(dim=0)[:, None]).flatten(0, 1).exp()
            knots = torch.cat([0 * knots[:1] - 1e-300, finer])
        return accumulate(knots, y, piece)
