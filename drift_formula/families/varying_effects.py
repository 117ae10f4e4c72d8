"""Effects that vary with time, or with the value of the response.

In a hazard model they are piecewise constant log hazard ratios, so every row's hazard stays
positive. In any other transformation model they are added to the location, which gives P(Y <= y) =
F((h(y) - mu - x g(y)) / sigma).
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from drift_formula.data.dataset import Dataset, Response
from drift_formula.data.rounding import tied_together, with_tied_times
from drift_formula.engine.design.layout import VARYING
from drift_formula.engine.design.matrix import Columns, DesignMatrix, Rows
from drift_formula.engine.design.quantile_scale import EXACT_ROWS
from drift_formula.engine.device import whole
from drift_formula.engine.objective import Objective
from drift_formula.engine.row_sum import Likelihood, Pairs, Predictors, RowDerivatives, RowSum
from drift_formula.engine.survival.kaplan_meier import episode_indices
from drift_formula.engine.survival.partial_likelihood import Episodes
from drift_formula.families.distribution import OfDraws, PredictiveDistribution
from drift_formula.families.family import Family
from drift_formula.families.hazards.distribution import QUANTILE_SLACK, DerivedDistribution
from drift_formula.families.quadrature import search_columns
from drift_formula.families.transformation.distribution import TransformationDistribution
from drift_formula.families.transformation.flow_design import row_products
from drift_formula.families.transformation.likelihood import Bounds
from drift_formula.flows.response_basis import FlowModes, Periods, ResponseBasis
from drift_formula.limits import check_cells
from drift_formula.terms.varying import Varying

# The average row is split into half as many episodes as there are periods, so large data get fewer.
# With 20, the steps stay within 2.5% of the range of an effect that changes linearly.
_MOST_PERIODS, _FEWEST_PERIODS = 50, 20


def periods_of(rows: Dataset) -> Periods:
    """Return the periods within which a time-varying hazard ratio is constant."""
    ended = np.isfinite(rows.outcomes.upper)
    count = np.clip(EXACT_ROWS * 2 // len(rows), _FEWEST_PERIODS, _MOST_PERIODS)
    return Periods.of(tied_together(rows.outcomes.upper[ended]), rows.weights[ended], int(count))


def objective_of(
    family: Family, rows: Dataset, independent: RowSum, terms: Sequence[Varying]
) -> Objective:
    """Return the family's objective with these varying terms, the last blocks of the location."""
    if not terms:
        return family.objective(rows, independent)
    if isinstance(basis := terms[0].basis, Periods):
        return _by_period(family, rows, independent, terms, basis)
    assert isinstance(basis, FlowModes)
    designs, zero = dict(independent.designs), torch.zeros(len(rows)).to(independent.weights)
    check_cells(len(rows), sum(term.width for term in terms), terms[0].label)
    flow = basis.flow
    tables = Bounds.of(rows.outcomes).predictors(lambda y: flow.shape.basis(flow.standardise(y)))
    for name in (name for name in tables if name in designs):
        columns = [row_products(-tables[name] @ basis.table, t.covariates(rows)) for t in terms]
        block = Columns.of(torch.cat(columns, 1)).to(zero.device)
        designs[VARYING + name] = DesignMatrix((block,), zero)
    return replace(
        independent, likelihood=SummedPredictors(independent.likelihood), designs=designs
    )


def _by_period(
    family: Family, rows: Dataset, independent: RowSum, terms: Sequence[Varying], basis: Periods
) -> Episodes:
    """Return the objective of the rows after splitting their follow-up at the periods' ends."""
    origin, period, response = _episodes(rows.outcomes, basis.cuts.numpy())
    check_cells(len(origin), sum(term.width for term in terms) + 20, terms[0].label)
    episodes, device = replace(rows.take(origin), response=response), independent.weights.device
    source_rows, functions = whole(origin).to(device), basis.table[whole(period)]
    location = independent.designs["location"].repeated(source_rows)
    added = (Columns.of(row_products(functions, t.covariates(episodes))).to(device) for t in terms)
    designs = {name: design.to(device) for name, design in family.designs(episodes).items()}
    designs["location"] = replace(location, blocks=(*location.blocks[: -len(terms)], *added))
    likelihood = family.likelihood(episodes).map(lambda values: values.to(device))
    split = replace(
        independent,
        likelihood=likelihood,
        designs=designs,
        weights=independent.weights[source_rows],
    )
    return Episodes(independent, family.objective(episodes, split), source_rows)


def _episodes(response: Response, cuts: np.ndarray) -> tuple[np.ndarray, np.ndarray, Response]:
    """Split follow-up at the cuts, as ``survSplit`` does in R.

    Returns each episode's original row, its period and its (start, stop] response.
    """
    response = with_tied_times(response, cuts)
    entry = np.full(len(response.lower), -np.inf) if response.entry is None else response.entry
    last = np.searchsorted(cuts, response.lower)
    first = np.minimum(np.searchsorted(cuts, entry, "right"), last)
    origin, period = episode_indices(first, last)
    unsplit, ends = response.take(origin), np.concatenate([[-np.inf], cuts, [np.inf]])
    final = period == last[origin]
    lower = np.where(final, unsplit.lower, ends[period + 1])
    upper, start = np.where(final, unsplit.upper, np.inf), np.maximum(entry[origin], ends[period])
    return origin, period, Response(lower, upper, start, lower, unsplit.observed & final)


@dataclass(frozen=True)
class SummedPredictors(Likelihood):
    """The ``inner`` likelihood, with the varying effects added to the predictors they modify."""

    in_sigmas: ClassVar[bool] = True
    inner: Likelihood

    def map(self, function: Callable[[Tensor], Tensor]) -> "SummedPredictors":
        return SummedPredictors(self.inner.map(function))

    def _sums(self, eta: Predictors) -> Predictors:
        plain = (name for name in eta if not name.startswith(VARYING))
        return {name: eta[name] + eta.get(VARYING + name, 0.0) for name in plain}

    def log(self, eta: Predictors) -> Tensor:
        return self.inner.log(self._sums(eta))

    def derivatives(self, eta: Predictors) -> RowDerivatives:
        values, gradient, information, correction = self.inner.derivatives(self._sums(eta))

        def spread(pairs: Pairs) -> Pairs:
            names = {a: [name for name in (a, VARYING + a) if name in eta] for a in gradient}
            return {
                (left, right): each
                for (a, b), each in pairs.items()
                for left in names[a]
                for right in names[b]
                if a != b or left == a or right != b
            }

        by_name = {name: gradient[name.removeprefix(VARYING)] for name in eta}
        return RowDerivatives(values, by_name, spread(information), spread(correction))


@dataclass(frozen=True)
class PiecewiseEffects(DerivedDistribution):
    """A hazard model whose log hazard ratios are piecewise constant in time.

    In each period, a row's location is shifted by its ``loadings`` times the basis there.
    """

    periods: Periods
    loadings: Tensor

    @property
    def effort(self) -> int:
        return self.inner.effort + len(self.periods.table)

    def take(self, rows: Rows) -> "PiecewiseEffects":
        return PiecewiseEffects.of(self.inner.take(rows), self.periods, self.loadings[:, rows])

    def map_draws(self, function: OfDraws) -> "PiecewiseEffects":
        return replace(super().map_draws(function), loadings=function(self.loadings))

    def at_draws(self, draws: Tensor) -> "PiecewiseEffects":
        loadings = self.loadings[draws, torch.arange(len(self))][None]
        return replace(super().at_draws(draws), loadings=loadings)

    def shape_parameters(self) -> list[Tensor]:
        return [self.loadings[0], *self.inner.shape_parameters()]

    def _pieces(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return each period's hazard ratio, and the cumulative hazards at its start.

        The first cumulative hazard is that of ``inner``, and the second includes the effects.
        """
        ratios = (-self.periods.table @ self.loadings.mT).clamp(-300, 300).exp()
        inner = self.inner.hazards(self.periods.cuts[:, None]).clamp(max=1e150)
        inner = torch.nn.functional.pad(inner, (0, 0, 1, 0))
        accrued = (ratios[:, :-1] * inner.diff(dim=1)).cumsum(1)
        return ratios, inner, torch.nn.functional.pad(accrued, (0, 0, 1, 0))

    def _period(self, y: Tensor) -> Tensor:
        periods = torch.bucketize(self.tied_to_observed(y).contiguous(), self.periods.cuts)
        return periods.expand(len(self.location), -1, len(self))

    def hazards(self, y: Tensor) -> Tensor:
        period = self._period(y)
        ratio, inner, accrued = (each.gather(1, period) for each in self._pieces())
        return accrued + ratio * (self.inner.hazards(y) - inner)

    def log_hazards(self, y: Tensor) -> Tensor:
        shifts = (self.periods.table @ self.loadings.mT).gather(1, self._period(y))
        return self.inner.log_hazards(y) - shifts

    def at_latent(self, z: Tensor) -> Tensor:
        if len(self.location) > 1:
            return super().at_latent(z)
        goal = z.exp().expand(-1, len(self)) * (1 - QUANTILE_SLACK)
        pieces = [each[0] for each in self._pieces()]
        period = search_columns(pieces[2][1:], goal)
        ratio, inner, accrued = (each.gather(0, period) for each in pieces)
        # With a huge hazard ratio the remainder would round away, but it must pass the cut point.
        rest = ((goal - accrued) / ratio).maximum(2 * QUANTILE_SLACK * inner)
        return self.inner.at_latent((inner + rest).log())

    def knots(self) -> Tensor:
        knots = self.inner.knots()
        cuts = self.periods.cuts[:, None].expand(-1, knots.shape[1])
        return knots if self.support.steps else torch.cat([knots, cuts]).sort(0).values


def with_varying_effects(
    distribution: PredictiveDistribution, basis: ResponseBasis, loadings: Tensor
) -> PredictiveDistribution:
    """Return the rows' distributions with their varying effects applied.

    ``loadings`` has each row's coefficients on the basis, as (draws, rows, functions).
    """
    if isinstance(basis, Periods):
        return PiecewiseEffects.of(distribution, basis, loadings)
    assert isinstance(distribution, TransformationDistribution)
    return distribution.rising(distribution.weights - loadings @ basis.table.T)
