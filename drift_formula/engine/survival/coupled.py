"""Objectives in which a row's contribution depends on other rows."""

from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor

from drift_formula.engine.design.matrix import Columns, DesignMatrix
from drift_formula.engine.objective import Expansion, Objective
from drift_formula.engine.row_sum import Likelihood, Predictors, RowDerivatives, RowSum


@dataclass(frozen=True)
class Exposed(Likelihood):
    """Poisson's, for ``events`` whose mean is exp(``log_exposure`` - location)."""

    expected: ClassVar[bool] = True
    events: Tensor
    log_exposure: Tensor

    def log(self, eta: Predictors) -> Tensor:
        return -self.events * eta["location"] - (self.log_exposure - eta["location"]).exp()

    def derivatives(self, eta: Predictors) -> RowDerivatives:
        mean = (self.log_exposure - eta["location"]).exp()
        pairs = {("location", "location"): mean}
        return RowDerivatives(self.log(eta), {"location": mean - self.events}, pairs, {})


@dataclass(frozen=True)
class Comparisons(Objective):
    """A likelihood of the location alone, which compares each row with others in its set.

    Its information is the rows' mean squares less the part that lies between sets. ``rows`` has
    their design and weights.
    """

    rows: RowSum

    @property
    def design(self) -> DesignMatrix:
        return self.rows.designs["location"]

    @property
    def weights(self) -> Tensor:
        return self.rows.weights

    def location(self, theta: Tensor) -> Tensor:
        return self.design.times(theta).add_(self.design.offset)

    def moments(self, theta: Tensor) -> tuple[float, Tensor, Tensor, Tensor]:
        """The value, the gradient, the mean squares, and their part between sets."""
        raise NotImplementedError

    def expand(self, theta: Tensor) -> Expansion:
        value, gradient, squares, between = self.moments(theta)
        nothing = theta.new_zeros(0, 0)
        return Expansion(theta, value, gradient, squares - between, nothing, nothing)

    def variation(self, theta: Tensor) -> Tensor:
        _, _, squares, between = self.moments(theta)
        # What is left of a column that no set tells apart is the rounding of that difference.
        varies = (squares - between).diagonal() > 1e-11 * squares.diagonal()
        return (squares - between) * torch.outer(varies, varies)

    def drifting(self, theta: Tensor, step: Tensor) -> Tensor:
        return self.rows.drifting(theta, step)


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
