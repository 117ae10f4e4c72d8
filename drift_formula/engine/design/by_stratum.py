"""Columns of which each stratum has its own copy, and which are zero outside it."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from drift_formula.engine.design.matrix import Columns, Rows, scatter


@dataclass(frozen=True)
class ByStratum(Columns):
    """A row of the table fills the columns of its entry in ``strata``.

    A product costs a row the width of the table, however many strata there are.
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
    def _places(self) -> Tensor:
        """The column of each entry of the table."""
        own = torch.arange(self._size, device=self.strata.device)
        return torch.add(own, self.strata[:, None], alpha=self._size)

    @property
    def _bins(self) -> Tensor:
        """The row of each entry of the table."""
        return torch.arange(self.bins, device=self.strata.device).repeat_interleave(self._size)

    def _by_row(self, by_bin: Tensor) -> Tensor:
        return by_bin if self.index is None else by_bin.index_select(0, self.index)

    def dense(self) -> Tensor:
        spread = self.table.new_zeros(self.bins, self.width).scatter_(1, self._places, self.table)
        return self._by_row(spread)

    def times(self, coefficients: Tensor) -> Tensor:
        if coefficients.dim() == 1:
            own = coefficients.view(-1, self._size).index_select(0, self.strata)
            return self._by_row(torch.linalg.vecdot(own, self.table))
        entries = self._bins, self._places.flatten(), self.table.flatten()
        return self._by_row(scatter(*entries, self.bins, coefficients.contiguous()))

    def contract(self, by_bin: Tensor) -> Tensor:
        if by_bin.dim() == 1:
            each = torch.arange(self.bins, device=by_bin.device)
            return scatter(self.strata, each, by_bin, self.width // self._size, self.table).ravel()
        entries = self._places.flatten(), self._bins, self.table.flatten()
        return scatter(*entries, self.width, by_bin.contiguous())

    def _diagonal(self, matrix: Tensor) -> Tensor:
        """A view of each stratum's own block."""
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
            pairs = torch.add(other.index[:, None], self._by_row(self._places), alpha=other.bins)
            values = self._by_row(self.table) * weights[:, None]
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
            return self._by_row(torch.linalg.vecdot(left, right))
        return Columns(None, self.index, self.bins).row_forms(other, left)
