"""Design columns interacted with strata, stored without their zeros."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from drift_formula.engine.design.matrix import Columns, Rows, scatter


@dataclass(frozen=True)
class ByStratum(Columns):
    """A block of columns for each stratum, which is zero outside that stratum.

    Row i of ``table`` fills the block of stratum ``strata[i]``. The cost of a product per row is
    the width of the table, however many strata there are.
    """

    table: Tensor
    strata: Tensor

    def take(self, rows: Rows) -> "ByStratum":
        if self.index is not None:
            return replace(self, index=self.index[rows])
        return replace(self, table=self.table[rows], strata=self.strata[rows])

    def to(self, device: torch.device) -> "ByStratum":
        index = None if self.index is None else self.index.to(device)
        return ByStratum(self.table.to(device), index, self.width, self.strata.to(device))

    @property
    def _size(self) -> int:
        return self.table.shape[1]

    @property
    def _entry_columns(self) -> Tensor:
        """The column of the full matrix that each entry of the table belongs to."""
        within = torch.arange(self._size, device=self.strata.device)
        return torch.add(within, self.strata[:, None], alpha=self._size)

    @property
    def _entry_rows(self) -> Tensor:
        """The row of each entry of the flattened table."""
        return torch.arange(self.bins, device=self.strata.device).repeat_interleave(self._size)

    def dense(self) -> Tensor:
        by_bin = self.table.new_zeros(self.bins, self.width).scatter_(
            1, self._entry_columns, self.table
        )
        return self.by_row(by_bin)

    def times(self, coefficients: Tensor) -> Tensor:
        if coefficients.dim() == 1:
            by_stratum = coefficients.view(-1, self._size).index_select(0, self.strata)
            return self.by_row(torch.linalg.vecdot(by_stratum, self.table))
        entries = self._entry_rows, self._entry_columns.flatten(), self.table.flatten()
        return self.by_row(scatter(*entries, self.bins, coefficients.contiguous()))

    def contract(self, by_bin: Tensor) -> Tensor:
        if by_bin.dim() == 1:
            each = torch.arange(self.bins, device=by_bin.device)
            return scatter(self.strata, each, by_bin, self.width // self._size, self.table).ravel()
        entries = self._entry_columns.flatten(), self._entry_rows, self.table.flatten()
        return scatter(*entries, self.width, by_bin.contiguous())

    def _diagonal(self, matrix: Tensor) -> Tensor:
        """Return a view of the matrix's diagonal blocks, one per stratum."""
        blocks = matrix.unflatten(1, (-1, self._size)).unflatten(0, (-1, self._size))
        return blocks.diagonal(dim1=0, dim2=2).permute(2, 0, 1)

    def cross(self, other: Columns, weights: Tensor) -> Tensor:
        if isinstance(other, ByStratum):
            total = weights.new_zeros(self.width, other.width)
            blocks = self.cross(Columns.of(other.table, other.index), weights)
            self._diagonal(total).copy_(blocks.unflatten(0, (-1, self._size)))
            return total
        if other.table is None and self.bins * other.bins > len(weights) * self._size:
            assert other.index is not None
            pairs = torch.add(
                other.index[:, None], self.by_row(self._entry_columns), alpha=other.bins
            )
            values = self.by_row(self.table) * weights[:, None]
            sums = torch.bincount(pairs.flatten(), values.flatten(), self.width * other.bins)
            return sums.view(self.width, -1)[:, :-1]
        if self.index is None:
            return self.contract(other.dense() * weights[:, None])
        if self.index is other.index and other.table is not None:
            return self.contract(other.table * self.by_bin(weights)[:, None])
        return self.contract(Columns(None, self.index, self.bins).cross(other, weights))

    def row_forms(self, other: Columns, matrix: Tensor) -> Tensor:
        if isinstance(other, ByStratum):
            other, matrix = (
                Columns.of(other.table, other.index),
                self._diagonal(matrix).flatten(0, 1),
            )
        left = replace(self, index=None).times(matrix)
        if self.index is None or (self.index is other.index and other.table is not None):
            right = other.dense() if self.index is None else other.table
            return self.by_row(torch.linalg.vecdot(left, right))
        return Columns(None, self.index, self.bins).row_forms(other, left)
