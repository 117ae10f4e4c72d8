"""Cox's partial likelihood, and what it shares with other likelihoods that compare observations.

The relative risk is exp(-location), so a higher location means a later event.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

import torch
from torch import Tensor

from drift_formula.engine.design.matrix import Columns, DesignMatrix
from drift_formula.engine.objective import Expansion, Objective
from drift_formula.engine.optimise.linear_algebra import TINY
from drift_formula.engine.row_sum import Likelihood, Predictors, RowDerivatives, RowSum
from drift_formula.engine.survival.risk_sets import RiskSets
from drift_formula.limits import check_cells


@dataclass(frozen=True)
class PoissonLikelihood(Likelihood):
    """The Poisson log-likelihood of ``events`` with mean exp(``log_exposure`` - location)."""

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
class WithinSetLikelihood(Objective):
    """A likelihood of the location alone, which compares each observation with others in a set.

    Its information is the within-set covariance of the design: the mean squares minus their
    between-set part. ``rows`` supplies the design matrix and the weights.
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
        """Return the value, the gradient, the mean squares, and their between-set part."""
        raise NotImplementedError

    def expand(self, theta: Tensor) -> Expansion:
        value, gradient, squares, between = self.moments(theta)
        nothing = theta.new_zeros(0, 0)
        return Expansion(theta, value, gradient, squares - between, nothing, nothing)

    def aliasing_matrix(self, theta: Tensor) -> Tensor:
        _, _, squares, between = self.moments(theta)
        # For a column that is constant within every set, this difference is only rounding error.
        varies = (squares - between).diagonal() > 1e-11 * squares.diagonal()
        return (squares - between) * torch.outer(varies, varies)

    def diverging(self, theta: Tensor, step: Tensor) -> Tensor:
        return self.rows.diverging(theta, step)


@dataclass(frozen=True)
class Episodes(Objective):
    """A likelihood whose observations are split into episodes, for time-varying effects.

    ``split`` is the objective of the episodes, and ``origin`` has each episode's row in ``rows``.
    """

    rows: RowSum
    split: Objective
    origin: Tensor

    def by_episode(self) -> tuple[Objective, Tensor]:
        return self.split, self.origin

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

    def diverging(self, theta: Tensor, step: Tensor) -> Tensor:
        return self.split.diverging(theta, step)

    def aliasing_matrix(self, theta: Tensor) -> Tensor | None:
        return self.split.aliasing_matrix(theta)

    def independent(self, theta: Tensor) -> RowSum:
        found = [batch.by_row(theta) for batch in self.split.independent(theta).batches]
        residuals, expected = (
            torch.bincount(self.origin, torch.cat(values), len(self.rows))
            for values in (
                [each.gradient["location"] for each in found],
                [each.information["location", "location"] for each in found],
            )
        )
        rows = replace(self.rows, designs={"location": self.rows.designs["location"]})
        log_exposure = expected.clamp(min=0).log() + rows.eta(theta)["location"]
        return replace(rows, likelihood=PoissonLikelihood(expected - residuals, log_exposure))

    def score_totals(self, theta: Tensor, groups: Columns) -> Tensor:
        return self.split.score_totals(theta, groups.take(self.origin))


@dataclass(frozen=True)
class RiskSetSums:
    """The sums over the risk sets at one value of the linear predictor.

    To avoid overflow, the risks of each stratum are relative to its highest, which is at the
    location ``least``. A term is one term of the partial likelihood, as in `RiskSets`.
    """

    sets: RiskSets
    design: DesignMatrix
    weights: Tensor
    location: Tensor

    @cached_property
    def least(self) -> Tensor:
        if not self.sets.strata.any():
            return self.location.min()[None]
        start = self.location.new_full([int(self.sets.strata.max()) + 1], math.inf)
        return start.scatter_reduce_(0, self.sets.strata, self.location, "amin")

    @cached_property
    def log_risks(self) -> Tensor:
        return self.least.index_select(0, self.sets.strata) - self.location

    @cached_property
    def risks(self) -> Tensor:
        """The relative risks times the observations' weights."""
        return self.log_risks.exp() * self.weights

    @cached_property
    def sizes(self) -> Tensor:
        """The total risk in each term's risk set."""
        return self.sets.total(self.risks)

    @cached_property
    def events(self) -> Tensor:
        return self.weights * (self.sets.event_set >= 0)

    @cached_property
    def value(self) -> float:
        return float(self.events @ self.log_risks - self.sets.weights @ self.sizes.log())

    @cached_property
    def jumps(self) -> Tensor:
        """Each term's increment of the cumulative baseline hazard."""
        return self.sets.weights / self.sizes

    @cached_property
    def expected(self) -> Tensor:
        """Each observation's expected number of events, times its weight."""
        return self.risks * self.sets.exposure(self.jumps)

    @cached_property
    def means(self) -> Tensor:
        """The risk-weighted mean of the design in each term's risk set."""
        check_cells(len(self.sets.sets), self.design.width, "The table of the risk sets' means")
        totals = [self.sets.totals(block, self.risks).T for block in self.design.blocks]
        if len(totals) != 1:
            totals = [torch.cat([self.sizes.new_zeros(0, len(self.sizes)), *totals])]
        return totals[0].div_(self.sizes).T

    @property
    def centred(self) -> Tensor:
        """Each observation's columns, less their mean in the risk sets in which it is compared."""
        scale, found = 1 / self.sets.exposure(self.jumps).clamp(min=TINY), self.design.dense()
        for sums, share in self.sets.exposure_factors(self.means * self.jumps[:, None]):
            found.addcmul_(sums.dense(), (share * scale)[:, None], value=-1)
        return found

    def with_columns(self, table: Tensor) -> "RiskSetSums":
        """Return the sums of other columns, at the same relative risks."""
        return replace(self, design=DesignMatrix((Columns.of(table),), self.design.offset))

    @cached_property
    def gradient(self) -> Tensor:
        return self.design.transposed_times(self.expected - self.events)

    @cached_property
    def moments(self) -> tuple[float, Tensor, Tensor, Tensor]:
        return self.value, self.gradient, *self.spread()

    @cached_property
    def risk_set_means(self) -> Columns:
        """For each event, the mean of the design in its risk set, averaged over tied terms."""
        shares = self.sets.weights / self.sets.by_set(self.sets.weights)[self.sets.sets]
        table = self.sets.by_set(self.means * shares[:, None])
        return Columns.of(table, self.sets.event_set.clamp(min=0))

    def spread(self, factors: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return the sums over terms of the mean squares and squared means, times ``factors``."""
        expected, weights = self.expected, self.sets.weights
        if factors is not None:
            expected = self.risks * self.sets.exposure(self.jumps * factors)
            weights = weights * factors
        means = Columns.of(self.means)
        return self.design.cross(self.design, expected), means.cross(means, weights)

    def score_totals(self, groups: Columns, factors: Tensor) -> Tensor:
        """Return the groups' sums of Lin and Wei's score residuals, with a factor per risk set."""
        jumps = self.jumps * factors[self.sets.sets]
        events = self.events * factors[self.sets.event_set.clamp(min=0)]
        residuals = self.risks * self.sets.exposure(jumps) - events
        total = DesignMatrix((groups,), self.weights).cross(self.design, residuals)
        total += groups.cross(self.risk_set_means, events)
        for sums, share in self.sets.exposure_factors(self.means * jumps[:, None]):
            total -= groups.cross(sums, self.risks * share)
        return total


@dataclass(frozen=True)
class PartialLikelihood(WithinSetLikelihood):
    """Cox's log partial likelihood."""

    sets: RiskSets

    @cached_property
    def _last(self) -> list[tuple[Tensor, RiskSetSums]]:
        return []

    def at(self, theta: Tensor) -> RiskSetSums:
        """Return the sums at theta. They are cached, as the value and derivatives share them."""
        for seen, found in self._last:
            if torch.equal(seen, theta) and not theta.requires_grad:
                return found
        found = RiskSetSums(self.sets, self.design, self.weights, self.location(theta))
        self._last[:] = [] if theta.requires_grad else [(theta.clone(), found)]
        return found

    def value(self, theta: Tensor) -> float:
        return self.at(theta).value

    def gradient(self, theta: Tensor) -> Tensor:
        return self.at(theta).gradient

    def moments(self, theta: Tensor) -> tuple[float, Tensor, Tensor, Tensor]:
        return self.at(theta).moments

    def trace_gradient(self, at: Expansion, covariance: Tensor) -> Tensor:
        """Sum, over the terms, the risk-weighted covariance of x and (x - mean)' C (x - mean)."""
        now, design, sets = self.at(at.theta), self.design, self.sets
        squares = design.row_forms(design, covariance)
        scaled_means = now.means @ covariance
        level = 2 * torch.linalg.vecdot(scaled_means, now.means)
        level -= sets.total(now.risks * squares) / now.sizes
        by_row = now.expected * squares + now.risks * sets.exposure(now.jumps * level)
        identity = torch.diag(torch.ones_like(at.theta))
        for sums, share in sets.exposure_factors(scaled_means.mul_(now.jumps[:, None])):
            crossed = design.row_forms(DesignMatrix((sums,), design.offset), identity)
            by_row -= 2 * now.risks * share * crossed
        return -design.transposed_times(by_row) / 2

    def independent(self, theta: Tensor) -> RowSum:
        at = self.at(theta)
        log_exposure = (at.expected / self.weights).log() + at.location
        return replace(
            self.rows, likelihood=PoissonLikelihood(at.events / self.weights, log_exposure)
        )

    def score_totals(self, theta: Tensor, groups: Columns) -> Tensor:
        return self.at(theta).score_totals(groups, torch.ones_like(self.sets.times))
