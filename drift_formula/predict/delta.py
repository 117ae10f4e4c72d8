"""The delta method, for functions of the rows' distributions and for their weighted sums."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial, reduce
from typing import NamedTuple

import torch
from torch import Tensor

from drift_formula.data import Dataset
from drift_formula.engine.design.matrix import Columns
from drift_formula.engine.device import real
from drift_formula.families.distribution import PredictiveDistribution
from drift_formula.fitted.model import FittedModel
from drift_formula.predict import CHUNK_VALUES
from drift_formula.predict.lattice import (
    Lattice,
    Predictor,
    values_of,
)
from drift_formula.predict.quantities import Evaluate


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
        linear = partial(linear_in, {key: s.T for key, s in lattice.slopes(values, some).items()})
        own = RowGradients.of(self.fit, self.rows.take(some), copies, linear)

        def added(table: Tensor, start: Tensor) -> Tensor:
            if not table.numel():
                return start
            found = lattice.at_rows(table.flatten(1), some).unflatten(1, (copies, -1))
            return start + found.transpose(0, 1).flatten(0, 1)

        found = RowGradients(*map(added, self.tables, (real(0.0), *own[1:])))
        finite = (found.slopes.sum(1) + found.noise[:, 0]).isfinite().view(copies, -1).all(0)
        return found, sure & finite


def linear_in(slopes: dict[Predictor, Tensor], distribution: PredictiveDistribution) -> Tensor:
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
        distribution, tapes = fit.recorded_distribution(rows, summed=True)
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
