"""Weighted averages over rows of probabilities and integrals, with their gradients."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial

import torch
from torch import Tensor

from drift_formula.data import Dataset
from drift_formula.families.distribution import PredictiveDistribution
from drift_formula.families.quadrature import edges_between
from drift_formula.fitted.model import FittedModel
from drift_formula.limits import check_predictions
from drift_formula.predict.delta import linear_in, total_gradient
from drift_formula.predict.distribution import integral_points, row_chunks
from drift_formula.predict.lattice import (
    FEWEST_AVERAGED,
    Lattice,
    agree,
    by_lattice,
)
from drift_formula.predict.linearised import Linearised
from drift_formula.predict.quantities import Evaluate, Quantity

# The numbers in one chunk. Each chunk takes a backward pass for every point, with a cost that does
# not shrink with its rows, so chunks are larger than those of predictions.
_CELLS = 4_000_000
_SHORTER = 4  # times as many rows fit in a chunk if an integral is taken in many increments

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


def _rises(
    distribution: PredictiveDistribution, quantity: Quantity, points: Tensor
) -> Iterator[Tensor]:
    """Yield each row's integral up to the first of some increasing points, then each increment."""
    yield quantity.value(distribution, points[:1])[0]
    if len(points) == 1:
        return
    assert quantity.rule is not None
    knots, piece = quantity.rule(distribution)
    smooth = distribution.support.exponential and all(c.interpolates for c in distribution.by_cause)
    for edges in edges_between(knots, points, smooth):
        yield piece(edges[:, None]).sum(0)[0]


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
        # Predicted random effects follow all the coefficients, which makes their design dense.
        step = math.ceil(_CELLS / max(held, len(self.fit.covariance) if self.fit.groups else 0))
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

    def integral(self, quantity: Quantity, points: Tensor) -> Linearised:
        """Return the average of a quantity that is an integral up to each point."""
        rising, places = points[:, 0].unique(return_inverse=True)
        rises = partial(_rises, quantity=quantity, points=rising[:, None])
        # Only one increment is held at a time. A few of them may span most of the knots.
        effort = integral_points(self.distribution) // min(len(rising), _SHORTER)
        lattice = self.lattice
        found = None if lattice is None else self._on_lattice(lattice, rises, effort)
        if found is None:
            found = self._sum(
                self.rows, lambda c, some: (r @ self.shares[some] for r in rises(c)), effort
            )
        return Linearised(found.values.cumsum(0)[places], found.gradients.cumsum(0)[places])

    def _on_lattice(
        self,
        lattice: Lattice,
        rises: Callable[[PredictiveDistribution], Iterator[Tensor]],
        effort: int,
    ) -> Linearised | None:
        """Return the average by interpolation on a lattice, if that is accurate.

        The gradient has two parts: the family's own parameters change the values at the nodes, and
        the linear predictors change the nodes' weights.
        """
        masses, found = lattice.masses(self.shares), list[Tensor]()

        def at_nodes(sources: PredictiveDistribution, some: slice) -> Iterator[Tensor]:
            each = []
            for rise in rises(lattice.moved(sources, some)):
                each.append(rise.detach())
                yield rise @ masses[some]
            found.append(torch.stack(each, 1))

        def of_weights(distribution: PredictiveDistribution, some: slice) -> Iterator[Tensor]:
            slopes = lattice.slopes(values, some)
            for j in range(values.shape[1]):
                own = {key: each[:, j] for key, each in slopes.items()}
                yield linear_in(own, distribution) @ self.shares[some]

        over_nodes = self._sum(self.rows.take(lattice.sources), at_nodes, effort)
        values = torch.cat(found)
        rough = lattice.masses(self.shares, rough=True) @ values
        if not agree(over_nodes.values.cumsum(0), rough.cumsum(0), values.cumsum(1)).all():
            return None
        moved = self._sum(self.rows, of_weights, 1)
        return Linearised(over_nodes.values, over_nodes.gradients + moved.gradients)


def _of(sums: Sums, some: slice, distribution: PredictiveDistribution) -> Iterable[Tensor]:
    return sums(distribution, some)
