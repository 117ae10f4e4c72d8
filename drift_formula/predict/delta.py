"""The delta method, for functions of the rows' distributions and for their weighted sums."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial, reduce
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from drift_formula.data import Dataset
from drift_formula.engine.design.matrix import Columns
from drift_formula.engine.device import real
from drift_formula.families.distribution import PredictiveDistribution
from drift_formula.families.quadrature import search_columns
from drift_formula.fitted.model import FittedModel
from drift_formula.limits import check_predictions
from drift_formula.predict import CHUNK_VALUES
from drift_formula.predict.distribution import integral_points, row_chunks
from drift_formula.predict.lattice import (
    FEWEST_AVERAGED,
    Lattice,
    Predictor,
    agree,
    by_lattice,
    values_of,
)
from drift_formula.predict.linearised import Linearised
from drift_formula.predict.quantities import Evaluate, Quantity


class RowGradients(NamedTuple):
    """Values for each copy of each row, each in a row of these tables, and their errors.

    ``slopes`` and ``shared`` are the gradients in the coefficients and in the errors that causes
    share, and ``noise`` is the variance from independent errors.
    """

    values: Tensor
    slopes: Tensor
    shared: Tensor
    noise: Tensor

    @classmethod
    def of(
        cls,
        fit: FittedModel,
        rows: Dataset,
        copies: int,
        function: Callable[[PredictiveDistribution], Tensor],
    ) -> "RowGradients":
        """Each copy of a row has its own copy of the parameters, so one backward pass gives all."""
        with torch.enable_grad():
            distribution, tapes = fit.recorded_distribution(rows, copies)
            _backward((values := function(distribution)).sum())
        slopes, shared, noise = zip(*(tape.by_row() for tape in tapes), strict=True)
        table = slopes[0] if len(slopes) == 1 else torch.cat(slopes, 1)
        noises = torch.stack(noise, 1).sum(1, True)
        return cls(values.detach().reshape(-1, 1), table, _added(shared), noises)

    def summary(self, fit: FittedModel, copies: int) -> tuple[Tensor, Tensor, Tensor]:
        """Return the values, their standard errors and the df of those, as (copies, rows)."""
        gradients = Columns.of(self.slopes)
        variances = gradients.row_forms(gradients, fit.covariance) + self.noise[:, 0]
        errors = (variances + self.shared.square().sum(1)).clamp(min=0).sqrt()
        df = fit.df.of(self.slopes)
        return self.values.view(copies, -1), errors.view(copies, -1), df.view(copies, -1)


def gradient_chunks(
    fit: FittedModel, distribution: PredictiveDistribution, count: int, points: int, knots: int
) -> list[slice]:
    """Split ``count`` rows into chunks for `RowGradients`, whose integrals have these knots."""
    effort = 20 * (1 + knots + distribution.effort) * distribution.copies
    size = CHUNK_VALUES // (max(len(fit.covariance), effort) * points) + 1
    return [slice(start, start + size) for start in range(0, count, size)]


@dataclass(frozen=True)
class NodeGradients:
    """An integral and its errors at the nodes of a lattice, from which those of the rows follow.

    The tables are those of `RowGradients` with the linear predictors held fixed, and have the shape
    (nodes, points, columns). The gradient in those predictors is the slope of the interpolation.
    """

    fit: FittedModel
    rows: Dataset
    lattice: Lattice
    tables: RowGradients

    @classmethod
    def of(
        cls,
        fit: FittedModel,
        rows: Dataset,
        lattice: Lattice,
        value: Evaluate,
        points: Tensor,
        chunks: list[slice],
    ) -> "NodeGradients":
        def at(some: slice) -> list[Tensor]:
            nodes, copies = torch.arange(len(lattice.sources))[some], len(points)
            each = points.expand(-1, len(nodes)).reshape(1, -1)
            found = RowGradients.of(
                fit,
                rows.take(lattice.sources[some]),
                copies,
                lambda sources: value(lattice.moved(sources, nodes.repeat(copies)), each),
            )
            return [table.unflatten(0, (copies, -1)).transpose(0, 1) for table in found]

        tables = map(torch.cat, zip(*map(at, chunks), strict=True))
        return cls(fit, rows, lattice, RowGradients(*(table.contiguous() for table in tables)))

    def at_rows(self, some: slice) -> tuple[RowGradients, Tensor]:
        """Return the gradients of some rows, and which rows' can be trusted."""
        lattice, values = self.lattice, self.tables.values[..., 0]
        copies, sure = values.shape[1], lattice.checked(values, some)[1]
        linear = partial(_linear, {key: s.T for key, s in _slopes(lattice, values, some).items()})
        own = RowGradients.of(self.fit, self.rows.take(some), copies, linear)

        def added(table: Tensor, start: Tensor) -> Tensor:
            if not table.numel():
                return start
            found = lattice.at_rows(table.flatten(1), some).unflatten(1, (copies, -1))
            return start + found.transpose(0, 1).flatten(0, 1)

        found = RowGradients(*map(added, self.tables, (real(0.0), *own[1:])))
        finite = (found.slopes.sum(1) + found.noise[:, 0]).isfinite().view(copies, -1).all(0)
        return found, sure & finite


def _slopes(lattice: Lattice, values: Tensor, some: slice) -> dict[Predictor, Tensor]:
    """Return the slopes of the interpolated values along each axis, as (rows, points)."""
    return {key: lattice.at_rows(values, some, along=key) for key in lattice.steps}


def _linear(slopes: dict[Predictor, Tensor], distribution: PredictiveDistribution) -> Tensor:
    """Return a function of each row that has these slopes in its linear predictors."""
    terms = (values_of(distribution, key) * each.flatten() for key, each in slopes.items())
    return reduce(torch.add, terms)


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
    places = search_columns(knots, points.expand(-1, knots.shape[1]))
    knots = pad(pad(knots, (0, 0, 1, 0), value=-math.inf), (0, 0, 0, 1), value=math.inf)
    for j, (start, end) in enumerate(pairwise(points[:, 0].tolist())):
        # Each row's knots in the interval, and those on either side of it, which become its ends.
        around = places[j] + torch.arange(int((places[j + 1] - places[j]).max()) + 2)[:, None]
        edges = knots.gather(0, around.clamp(max=len(knots) - 1)).clamp(start, end)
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
            slopes = _slopes(lattice, values, some)
            for j in range(values.shape[1]):
                own = {key: each[:, j] for key, each in slopes.items()}
                yield _linear(own, distribution) @ self.shares[some]

        over_nodes = self._sum(self.rows.take(lattice.sources), at_nodes, effort)
        values = torch.cat(found)
        rough = lattice.masses(self.shares, rough=True) @ values
        if not agree(over_nodes.values.cumsum(0), rough.cumsum(0), values.cumsum(1)).all():
            return None
        moved = self._sum(self.rows, of_weights, 1)
        return Linearised(over_nodes.values, over_nodes.gradients + moved.gradients)


def _of(sums: Sums, some: slice, distribution: PredictiveDistribution) -> Iterable[Tensor]:
    return sums(distribution, some)
