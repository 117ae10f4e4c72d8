"""Rows gathered into bins, so that the cost of a basis does not grow with their number."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from drift_formula.engine.design.quantile_scale import QuantileScale
from drift_formula.engine.device import REAL

EXACT_ROWS = 20_000  # up to this many, every row is its own bin


def bin_codes(
    u: Tensor, spacing: QuantileScale, count: int, distinct: Tensor | None = None
) -> Tensor:
    """Each value's bin among ``count`` along the ruler, or among the ``distinct`` if as few."""
    if distinct is not None and len(distinct) <= count:
        edges = (distinct[1:] + distinct[:-1]) / 2
    else:
        # The odd fraction keeps edges off regularly spaced values, where rounding would decide.
        edges = spacing.at((torch.arange(1, count, dtype=REAL) + 0.0137) / count)
    return torch.bucketize(u.contiguous(), edges)


@dataclass(frozen=True)
class Bins:
    """``points`` has each bin's weighted mean, and ``index`` each row's bin, if not its own."""

    points: Tensor
    weights: Tensor
    index: Tensor | None = None

    @classmethod
    def of(cls, values: Sequence[Tensor], weights: Tensor, codes: Sequence[Tensor]) -> "Bins":
        """A bin for each combination of codes that occurs."""
        index = occupied(codes)
        totals = torch.bincount(index, weights)
        means = [torch.bincount(index, weights * column) / totals for column in values]
        return cls(torch.stack(means, 1), totals, index)

    def total(self, values: Tensor) -> Tensor:
        """Sums by bin. A row whose index is past the last bin belongs to none."""
        count = len(self.weights)
        return values if self.index is None else torch.bincount(self.index, values, count)[:count]

    def coarser(self, spacings: Sequence[QuantileScale], count: int) -> "Bins":
        """These bins as the rows of others, at most ``count`` along each axis."""
        columns = self.points.unbind(1)
        codes = [bin_codes(u, a, count, u.unique()) for u, a in zip(columns, spacings, strict=True)]
        return Bins.of(columns, self.weights, codes)


def occupied(codes: Sequence[Tensor]) -> Tensor:
    """The combinations of codes, numbered in order without gaps."""
    index = torch.zeros((), dtype=torch.int64)
    for code in codes:
        combined = torch.add(code, index, alpha=int(code.max()) + 1)
        index = ((torch.bincount(combined) > 0).cumsum(0) - 1).index_select(0, combined)
    return index
