"""The delta method, for functions of the rows' distributions and for their weighted sums."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import pairwise

import torch
from torch import Tensor

from drift_formula.data import Dataset
from drift_formula.engine.design.matrix import Columns
from drift_formula.families.distribution import PredictiveDistribution
from drift_formula.families.hazards.distribution import DerivedDistribution
from drift_formula.fitted.model import FittedModel
from drift_formula.limits import check_predictions
from drift_formula.predict.distribution import integral_points, row_chunks
from drift_formula.predict.lattice import FEWEST_AVERAGED, Lattice, by_lattice
from drift_formula.predict.linearised import Linearised
from drift_formula.predict.quantities import Evaluate


def row_standard_errors(
    fit: FittedModel,
    rows: Dataset,
    copies: int,
    function: Callable[[PredictiveDistribution], Tensor],
    shift: Tensor | float = 0.0,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return a function of each copy of each row, its standard error and its df, as (copies, rows).

    Each copy of a row has its own copy of the parameters, so one backward pass gives all gradients.
    ``shift`` is added to every gradient.
    """
    with torch.enable_grad():
        distribution, tapes = fit.recorded_distribution(rows, copies)
        _backward((values := function(distribution)).sum())
    slopes, shared, noise = zip(*(tape.by_row() for tape in tapes), strict=True)
    table = (slopes[0] if len(slopes) == 1 else torch.cat(slopes, 1)).add_(shift)
    gradients, df = Columns.of(table), fit.df.of(table).view(copies, -1)
    variances = gradients.row_forms(gradients, fit.covariance) + sum(noise)
    variances += _added(shared).square().sum(1)
    return values.detach().view(copies, -1), variances.clamp(min=0).sqrt().view(copies, -1), df


def total_gradient(
    fit: FittedModel, rows: Dataset, function: Callable[[PredictiveDistribution], Iterable[Tensor]]
) -> tuple[Tensor, Tensor]:
    """Return the sums over rows that the function yields, and the gradient of each in a row.

    Gradients can be added over chunks of rows. Their columns are the coefficients, followed by the
    standardised errors of any step baseline or random effects. A function that yields its sums one
    at a time keeps each backward pass short.
    """
    values, gradients = [], []
    with torch.enable_grad():
        distribution, tapes = fit.recorded_distribution(rows)
        for total in function(distribution):
            _backward(total)
            slopes, shared, noise = zip(*(tape.in_total() for tape in tapes), strict=True)
            values.append(total.detach())
            gradients.append(torch.cat([*slopes, _added(shared), *noise]))
    return torch.stack(values), torch.stack(gradients)


def _added(gradients: tuple[Tensor, ...]) -> Tensor:
    """Return the sum of the tapes' gradients in the errors that they share, if any have some."""
    return torch.stack([each for each in gradients if each.shape[-1]] or gradients).sum(0)


def _backward(total: Tensor) -> None:
    if total.requires_grad:
        total.backward(retain_graph=True)


# The numbers in one chunk. Each chunk takes a backward pass for every point, with a cost that does
# not shrink with its rows, so chunks are larger than those of predictions.
_CELLS = 4_000_000

Sums = Callable[[PredictiveDistribution, slice], Iterable[Tensor]]


def row_values(
    distribution: PredictiveDistribution, value: Evaluate, points: Tensor, integral: bool = False
) -> Tensor:
    """Return a quantity of each row as (points, rows), without its gradient."""

    def of(rows: PredictiveDistribution) -> Tensor:
        chunks = row_chunks(rows, len(points) + integral * integral_points(rows), integral)
        found = (value(rows.take(some), points).expand(len(points), -1) for some in chunks)
        return torch.cat([points.new_zeros(len(points), 0), *found], 1).T

    return (by_lattice(distribution, of, FEWEST_AVERAGED) if integral else of(distribution)).T


@dataclass(frozen=True)
class _Stretch(DerivedDistribution):
    """A distribution with only the knots of one interval, so that an integral over it is cheap."""

    inside: Tensor

    def hazards(self, y: Tensor) -> Tensor:
        return self.inner.hazards(y)

    def knots(self) -> Tensor:
        return self.inside


def _rises(
    distribution: PredictiveDistribution, value: Evaluate, points: Tensor
) -> Iterator[Tensor]:
    """Yield each row's integral up to the first of some increasing points, then each increment."""
    yield value(distribution, points[:1])[0]
    causes = distribution.by_cause
    knots = [cause.knots() for cause in causes] if len(points) > 1 else []
    for start, end in pairwise(points[:, 0].tolist()):
        parts: list[PredictiveDistribution] = []
        for cause, cause_knots in zip(causes, knots, strict=True):
            inside = cause_knots[((start < cause_knots) & (cause_knots < end)).any(1)].clamp(
                start, end
            )
            ends = torch.full_like(cause_knots[:1], start), cause_knots[-1:].clamp(start, end)
            parts.append(_Stretch.of(cause, torch.cat([ends[0], inside, ends[1]])))
        before, after = value(distribution.with_causes(parts), points.new_tensor([[start], [end]]))
        yield after - before


@dataclass(frozen=True)
class RowAverages:
    """Weighted averages over rows, with their gradients. The ``shares`` are the weights.

    For `of`, each point may have its own row of shares.
    If there is a ``twin``, integrals are approximated in the same way as its own, so that the
    approximation errors cancel in a finite difference.
    """

    fit: FittedModel
    rows: Dataset
    shares: Tensor
    twin: "RowAverages | None" = field(default=None, kw_only=True)

    @cached_property
    def distribution(self) -> PredictiveDistribution:
        return self.fit.distribution(self.rows)

    @cached_property
    def lattice(self) -> Lattice | None:
        if self.twin and not self.twin.lattice:
            return None
        return Lattice.of(self.distribution, regardless=self.twin is not None)

    def _chunks(self, count: int, points: int) -> list[slice]:
        distribution = self.distribution
        held = (points + distribution.effort) * distribution.copies * distribution.width
        step = math.ceil(_CELLS / max(held, len(self.fit.covariance)))
        return [slice(start, start + step) for start in range(0, count, step)]

    def check_gradient_size(self, points: int) -> None:
        """Refuse too many points: each has a gradient as long as any step baseline."""
        if points > 1:
            probe = total_gradient(self.fit, self.rows.take(slice(1)), lambda c: [self.shares[0]])
            check_predictions(points, probe[1].shape[1])

    def _sum(self, rows: Dataset, sums: Sums, points: int) -> Linearised:
        parts = (
            Linearised(*total_gradient(self.fit, rows.take(some), partial(_of, sums, some)))
            for some in self._chunks(len(rows), points)
        )
        return sum(parts, next(parts))

    def of(self, value: Evaluate, points: Tensor) -> Linearised:
        """Return the average of a quantity of the rows, at each point."""

        def sums(distribution: PredictiveDistribution, some: slice) -> Iterator[Tensor]:
            pairs = zip(points, self.shares[..., some].expand(len(points), -1), strict=True)
            return (value(distribution, at[None])[0] @ shares for at, shares in pairs)

        return self._sum(self.rows, sums, 1)

    def integral(self, value: Evaluate, points: Tensor) -> Linearised:
        """Return the average of a quantity that is an integral up to each point."""
        rising, places = points[:, 0].unique(return_inverse=True)
        rises = partial(_rises, value=value, points=rising[:, None])
        effort, lattice = integral_points(self.distribution), self.lattice
        found = None if lattice is None else self._on_lattice(lattice, rises, effort)
        if found is None or not found.values.isfinite().all():
            found = self._sum(
                self.rows, lambda c, some: (r @ self.shares[some] for r in rises(c)), effort
            )
        return Linearised(found.values.cumsum(0)[places], found.gradients.cumsum(0)[places])

    def _on_lattice(
        self,
        lattice: Lattice,
        rises: Callable[[PredictiveDistribution], Iterator[Tensor]],
        effort: int,
    ) -> Linearised:
        """Return the average by interpolation on a lattice.

        The gradient has two parts: the family's own parameters change the values at the nodes, and
        the linear predictors change the nodes' weights.
        """
        width, values = lattice.around.shape[1], list[Tensor]()
        chunks = self._chunks(len(self.rows), width)
        masses = torch.stack(
            [lattice.masses(self.distribution.take(some), self.shares, some) for some in chunks]
        ).sum(0)

        def at_nodes(sources: PredictiveDistribution, some: slice) -> Iterator[Tensor]:
            found = []
            for rise in rises(lattice.moved(sources, some)):
                found.append(rise.detach())
                yield rise @ masses[some]
            values.append(torch.stack(found))

        def of_masses(distribution: PredictiveDistribution, some: slice) -> Iterator[Tensor]:
            moving = lattice.masses(distribution, self.shares, some)
            return (moving @ each for each in torch.cat(values, 1))

        over_nodes = self._sum(self.rows.take(lattice.sources), at_nodes, effort)
        moved = self._sum(self.rows, of_masses, width)
        return Linearised(over_nodes.values, over_nodes.gradients + moved.gradients)


def _of(sums: Sums, some: slice, distribution: PredictiveDistribution) -> Iterable[Tensor]:
    return sums(distribution, some)
