"""A hazard model whose rows are cut into periods, each with a location of its own."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from drift_formula.engine.coupled import Exposed
from drift_formula.engine.design import Columns
from drift_formula.engine.objective import Expansion, Objective
from drift_formula.engine.row_sum import RowSum


@dataclass(frozen=True)
class Episodes(Objective):
    """``split`` is the objective of the episodes, and ``origin`` has each one's row of ``rows``."""

    rows: RowSum
    split: Objective
    origin: Tensor

    def value(self, theta: Tensor) -> float:
        return self.split.value(theta)

    def expand(self, theta: Tensor) -> Expansion:
        return self.split.expand(theta)

    def gradient(self, theta: Tensor) -> Tensor:
        return self.split.gradient(theta)

    def trace_gradient(self, at: Expansion, covariance: Tensor) -> Tensor:
        return self.split.trace_gradient(at, covariance)

    def move(self, theta: Tensor, step: Tensor) -> Tensor:
        return self.split.move(theta, step)

    def drifting(self, theta: Tensor, step: Tensor) -> Tensor:
        return self.split.drifting(theta, step)

    def variation(self, theta: Tensor) -> Tensor | None:
        return self.split.variation(theta)

    def independent(self, theta: Tensor) -> RowSum:
        found = [batch.by_row(theta) for batch in self.split.independent(theta).batches]
        surplus, expected = (
            torch.bincount(self.origin, torch.cat(values), len(self.rows))
            for values in (
                [each.gradient["location"] for each in found],
                [each.information["location", "location"] for each in found],
            )
        )
        rows = replace(self.rows, designs={"location": self.rows.designs["location"]})
        log_exposure = expected.clamp(min=0).log() + rows.eta(theta)["location"]
        return replace(rows, likelihood=Exposed(expected - surplus, log_exposure))

    def score_totals(self, theta: Tensor, groups: Columns) -> Tensor:
        return self.split.score_totals(theta, groups.take(self.origin))
