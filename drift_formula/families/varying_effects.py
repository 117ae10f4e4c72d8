"""How a family applies effects that vary along the response.

In a hazard model they are log hazard ratios that change from period to period, so every row's
hazard stays positive. In any other they join the location: F((h(y) - mu - x g(y)) / sigma).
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
from drift_formula.engine.survival.partial_likelihood import Episodes
from drift_formula.families.distribution import PredictiveDistribution, search_columns
from drift_formula.families.family import Family
from drift_formula.families.hazards.distribution import QUANTILE_SLACK, Derived
from drift_formula.families.transformation.distribution import Transformed
from drift_formula.families.transformation.flow_design import row_products
from drift_formula.families.transformation.likelihood import Bounds
from drift_formula.flows.response_basis import FlowModes, Periods, ResponseBasis
from drift_formula.limits import check_cells
from drift_formula.terms.varying import Varying

# A row costs half as many episodes. With 20, an effect that crosses its whole range in a straight
# line is never further than 2.5% of that range from its steps.
PERIODS, FEWEST_PERIODS = 50, 20


def periods_of(rows: Dataset) -> Periods:
    ended = np.isfinite(rows.outcomes.upper)
    count = np.clip(EXACT_ROWS * 2 // len(rows), FEWEST_PERIODS, PERIODS)
    return Periods.of(tied_together(rows.outcomes.upper[ended]), rows.weights[ended], int(count))


def objective_of(
    family: Family, rows: Dataset, independent: RowSum, terms: Sequence[Varying]
) -> Objective:
    """The family's objective with these terms, which are the last blocks of the location."""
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
    return replace(independent, likelihood=Added(independent.likelihood), designs=designs)


def _by_period(
    family: Family, rows: Dataset, independent: RowSum, terms: Sequence[Varying], basis: Periods
) -> Episodes:
    origin, period, response = _episodes(rows.outcomes, basis.cuts.numpy())
    check_cells(len(origin), sum(term.width for term in terms) + 20, terms[0].label)
    episodes, device = replace(rows.take(origin), response=response), independent.weights.device
    origin_, functions = whole(origin).to(device), basis.table[whole(period)]
    location = independent.designs["location"].repeated(origin_)
    own = (Columns.of(row_products(functions, t.covariates(episodes))).to(device) for t in terms)
    designs = {name: design.to(device) for name, design in family.designs(episodes).items()}
    designs["location"] = replace(location, blocks=(*location.blocks[: -len(terms)], *own))
    likelihood = family.likelihood(episodes).map(lambda values: values.to(device))
    split = replace(
        independent, likelihood=likelihood, designs=designs, weights=independent.weights[origin_]
    )
    return Episodes(independent, family.objective(episodes, split), origin_)


def _episodes(response: Response, cuts: np.ndarray) -> tuple[np.ndarray, np.ndarray, Response]:
    """Each episode's row, period and response."""
    response = with_tied_times(response, cuts)
    entry = np.full(len(response.lower), -np.inf) if response.entry is None else response.entry
    last = np.searchsorted(cuts, response.lower)
    first = np.minimum(np.searchsorted(cuts, entry, "right"), last)
    origin = np.repeat(np.arange(len(last)), lengths := last - first + 1)
    period = np.arange(len(origin)) - (np.cumsum(lengths) - lengths - first)[origin]
    whole_row, ends = response.take(origin), np.concatenate([[-np.inf], cuts, [np.inf]])
    final = period == last[origin]
    lower = np.where(final, whole_row.lower, ends[period + 1])
    upper, begun = np.where(final, whole_row.upper, np.inf), np.maximum(entry[origin], ends[period])
    return origin, period, Response(lower, upper, begun, lower, whole_row.observed & final)


@dataclass(frozen=True)
class Added(Likelihood):
    """A likelihood, some of whose predictors are the sum of two."""

    in_sigmas: ClassVar[bool] = True
    inner: Likelihood

    def map(self, function: Callable[[Tensor], Tensor]) -> "Added":
        return Added(self.inner.map(function))

    def _sums(self, eta: Predictors) -> Predictors:
        plain = (name for name in eta if not name.startswith(VARYING))
        return {name: eta[name] + eta.get(VARYING + name, 0.0) for name in plain}

    def log(self, eta: Predictors) -> Tensor:
        return self.inner.log(self._sums(eta))

    def derivatives(self, eta: Predictors) -> RowDerivatives:
        values, gradient, information, excess = self.inner.derivatives(self._sums(eta))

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
        return RowDerivatives(values, by_name, spread(information), spread(excess))


@dataclass(frozen=True)
class Spliced(Derived):
    """In each period the location gains the row's ``loadings`` times the basis there."""

    interpolates: ClassVar[bool] = True
    periods: Periods
    loadings: Tensor

    @property
    def effort(self) -> int:
        return self.inner.effort + len(self.periods.table)

    def take(self, rows: Rows) -> "Spliced":
        return Spliced.of(self.inner.take(rows), self.periods, self.loadings[:, rows])

    def with_predictors(self, predictors: Predictors) -> "Spliced":
        return Spliced.of(self.inner.with_predictors(predictors), self.periods, self.loadings)

    def at_draws(self, draws: Tensor) -> "Spliced":
        loadings = self.loadings[draws, torch.arange(len(self))][None]
        return Spliced.of(self.inner.at_draws(draws), self.periods, loadings)

    def shape_parameters(self) -> list[Tensor]:
        return [self.loadings[0], *self.inner.shape_parameters()]

    def _pieces(self) -> tuple[Tensor, Tensor, Tensor]:
        """Each period's hazard ratio, and the inner and own cumulative hazards at its start."""
        ratios = (-self.periods.table @ self.loadings.mT).clamp(-300, 300).exp()
        inner = self.inner.hazards(self.periods.cuts[:, None]).clamp(max=1e150)
        inner = torch.nn.functional.pad(inner, (0, 0, 1, 0))
        own = (ratios[:, :-1] * inner.diff(dim=1)).cumsum(1)
        return ratios, inner, torch.nn.functional.pad(own, (0, 0, 1, 0))

    def _period(self, y: Tensor) -> Tensor:
        periods = torch.bucketize(self.snapped(y).contiguous(), self.periods.cuts)
        return periods.expand(len(self.location), -1, len(self))

    def hazards(self, y: Tensor) -> Tensor:
        period = self._period(y)
        ratio, inner, own = (each.gather(1, period) for each in self._pieces())
        return own + ratio * (self.inner.hazards(y) - inner)

    def log_rates(self, y: Tensor) -> Tensor:
        shifts = (self.periods.table @ self.loadings.mT).gather(1, self._period(y))
        return self.inner.log_rates(y) - shifts

    def at_latent(self, z: Tensor) -> Tensor:
        if len(self.location) > 1:
            return super().at_latent(z)
        goal = z.exp().expand(-1, len(self)) * (1 - QUANTILE_SLACK)
        pieces = [each[0] for each in self._pieces()]
        period = search_columns(pieces[2][1:], goal)
        ratio, inner, own = (each.gather(0, period) for each in pieces)
        # Under a huge ratio the rest is lost in the sum, yet it lies past the period's start.
        rest = ((goal - own) / ratio).maximum(2 * QUANTILE_SLACK * inner)
        return self.inner.at_latent((inner + rest).log())

    def knots(self) -> Tensor:
        knots = self.inner.knots()
        cuts = self.periods.cuts[:, None].expand(-1, knots.shape[1])
        return knots if self.support.steps else torch.cat([knots, cuts]).sort(0).values


def varied(
    conditional: PredictiveDistribution, basis: ResponseBasis, loadings: Tensor
) -> PredictiveDistribution:
    """The rows' distributions with their ``loadings``, (draws, rows, functions), on the basis."""
    if isinstance(basis, Periods):
        return Spliced.of(conditional, basis, loadings)
    assert isinstance(conditional, Transformed)
    return conditional.rising(conditional.weights - loadings @ basis.table.T)
