"""Design matrices stored as blocks of distinct rows with an index, and their products.

Discretised covariates and factors have few distinct rows, so X' W X is computed from sums of
weights per bin, and the full matrix is formed only when it is small.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

Rows = Tensor | slice

CACHE_CELLS = 2**19  # numbers in one chunk of a dense product (4 MB), so that it stays in cache
CHUNK = 4096  # the fewest rows in such a chunk, however wide the matrix
_PANEL = 96  # columns of a symmetric product that are taken together: fewer slow down BLAS
_MAX_DENSE_LEVELS = 48  # from this many dummies, products by index are faster for any sample size


@dataclass(frozen=True)
class Columns:
    """A block of design columns whose row i is ``table[index[i]]``.

    The rows of the table are called bins. Without an index, the table has every row. Without a
    table, the columns are dummies, and the index ``width`` stands for a row of zeros.
    """

    table: Tensor | None
    index: Tensor | None
    width: int

    @classmethod
    def of(cls, table: Tensor, index: Tensor | None = None) -> "Columns":
        return cls(table, index, table.shape[1])

    @classmethod
    def dummies(cls, codes: Tensor, width: int) -> "Columns":
        """Return the indicator columns of the codes. A negative code gives a row of zeros."""
        return cls(None, codes.masked_fill(codes < 0, width), width)

    @classmethod
    def zeros(cls, rows: int, width: int) -> "Columns":
        first = torch.zeros(rows, dtype=torch.int64)
        return cls.of(torch.zeros(1, width, dtype=torch.float64), first)

    @property
    def bins(self) -> int:
        return self.width + 1 if self.table is None else len(self.table)

    def take(self, rows: Rows) -> "Columns":
        if self.index is not None:
            return replace(self, index=self.index[rows])
        return self if self.table is None else replace(self, table=self.table[rows])

    def select(self, mask: Tensor) -> "Columns":
        """Return the columns where ``mask`` is True. For dummies, that must be all or none."""
        if self.table is None or mask.all():
            return replace(self, width=int(mask.sum()))
        return Columns.of(self.table[:, mask], self.index)

    def to(self, device: torch.device) -> "Columns":
        table, index = (None if t is None else t.to(device) for t in (self.table, self.index))
        return Columns(table, index, self.width)

    def dense(self) -> Tensor:
        if self.table is None:
            assert self.index is not None
            levels = torch.arange(self.width, device=self.index.device)
            return (self.index[:, None] == levels).double()
        return self.by_row(self.table)

    def times(self, coefficients: Tensor) -> Tensor:
        """Return X b, for a vector b or a matrix with a column per draw."""
        if self.table is None:
            by_bin = torch.cat([coefficients, coefficients.new_zeros(1, *coefficients.shape[1:])])
        else:
            by_bin = self.table @ coefficients
        return self.by_row(by_bin)

    def by_row(self, by_bin: Tensor) -> Tensor:
        """Return the value of each row's bin."""
        return by_bin if self.index is None else by_bin.index_select(0, self.index)

    def by_bin(self, values: Tensor) -> Tensor:
        """Return the sum of the values in each bin."""
        if self.index is None:
            return values
        return values.new_zeros(self.bins).scatter_add_(0, self.index, values)

    def contract(self, by_bin: Tensor) -> Tensor:
        """Return table' v, where v has a row per bin."""
        return by_bin[: self.width] if self.table is None else self.table.T @ by_bin

    def _pairs(self, other: "Columns") -> Tensor | None:
        """Return each row's cell in the two-way table of bins, or None if that table is too big.

        Going row by row costs the width of the narrower table per row, and a cell of the two-way
        table costs about as much as 8 such columns.
        """
        if self.index is None or other.index is None:
            return None
        widths = [side.width for side in (self, other) if side.table is not None]
        if widths and self.bins * other.bins > max(3, min(widths) / 8) * len(self.index):
            return None
        return torch.add(other.index, self.index, alpha=other.bins)

    @cached_property
    def _gram(self) -> Tensor:
        assert self.table is not None
        return _dense_cross(self.table, self.table, self.table.new_ones(len(self.table)))

    def cross(self, other: "Columns", weights: Tensor) -> Tensor:
        """Return X' diag(weights) Z, where Z is ``other``."""
        if type(other) is not Columns:  # a subclass implements its own products
            return other.cross(self, weights).T
        # With normal errors of constant variance the weights are equal, so X'X can be reused.
        dense = self is other and self.index is None and 0 < self.width <= len(weights)
        if dense and weights[0] == weights[-1] and weights.min() == weights.max():
            return self._gram * weights[0]
        if self.index is other.index and self.table is not None and other.table is not None:
            return _dense_cross(self.table, other.table, self.by_bin(weights))
        if self is other:
            return torch.diag(self.contract(self.by_bin(weights)))
        if (pairs := self._pairs(other)) is not None:
            sums = weights.new_zeros(self.bins, other.bins)
            sums.view(-1).scatter_add_(0, pairs, weights)
            if self.width < other.width:
                return other.contract(self.contract(sums).T).T
            return self.contract(other.contract(sums.T).T)
        # The rows of the narrower table are summed into the bins of the other side.
        if self.index is None or other.table is None:
            return other.cross(self, weights).T
        if self.table is not None and other.index is not None and self.width < other.width:
            return other.cross(self, weights).T
        source = other.index
        if source is None and other.table.stride(0) == 1:
            return self.contract(_sums_by_bin(self.index, self.bins, other.table, weights))
        if source is None:
            source = torch.arange(len(weights), device=weights.device)
        return self.contract(scatter(self.index, source, weights, self.bins, other.table))

    def row_forms(self, other: "Columns", matrix: Tensor) -> Tensor:
        """Return the bilinear form x' M z of each row, which is the diagonal of X M Z'."""
        if type(other) is not Columns:
            return other.row_forms(self, matrix.T)
        if self.table is None and other.table is None:
            return torch.nn.functional.pad(matrix, (0, 1, 0, 1))[self.index, other.index]
        if other.table is None or (self.table is not None and self.width < other.width):
            return other.row_forms(self, matrix.T)
        if self.index is other.index and self.table is not None:
            return self.by_row(_dense_forms(self.table, other.table, matrix))
        left = replace(self, index=None).times(matrix)
        if (pairs := self._pairs(other)) is not None:
            return (left @ other.table.T).flatten().index_select(0, pairs)
        mixed, count = Columns.of(left, self.index), len(left if self.index is None else self.index)
        spans = [slice(at, at + CHUNK) for at in range(0, max(count, 1), CHUNK)]
        ones = left.new_ones(other.width)
        return torch.cat([(mixed.take(c).dense() * other.take(c).dense()) @ ones for c in spans])


def scatter(
    target: Tensor, source: Tensor, weights: Tensor | None, bins: int, table: Tensor
) -> Tensor:
    """Return, for each bin, the sum of ``weights * table[source]`` where ``target`` is that bin."""
    shape = bins, len(table)
    weights = table.new_ones(len(source)) if weights is None else weights
    if weights.is_cpu:  # where scipy's sparse product is three times as fast as torch's
        links = sparse.coo_array((weights.numpy(), (target.numpy(), source.numpy())), shape)
        return torch.from_numpy((links @ table.numpy()).reshape(bins, table.shape[1]))
    places = torch.stack([target, source])
    return torch.sparse_coo_tensor(places, weights, shape, check_invariants=False) @ table


def _sums_by_bin(index: Tensor, bins: int, table: Tensor, weights: Tensor) -> Tensor:
    """Return `scatter` for a column-major table that has every row."""
    total, step = table.new_zeros(table.shape[1], bins), CACHE_CELLS // max(len(table), 1) + 1
    for sums, columns in zip(total.split(step), table.T.split(step), strict=True):
        sums.scatter_add_(1, index.expand(len(sums), -1), columns * weights)
    return total.T


def _stacked(tables: list[Tensor]) -> Tensor:
    """Concatenate the tables in an array from numpy, whose huge pages are quicker to fill."""
    if not tables[0].is_cpu or any(table.requires_grad for table in tables):
        return torch.cat(tables)
    found = torch.from_numpy(np.empty((sum(map(len, tables)), tables[0].shape[1])))
    return torch.cat(tables, out=found)


def _chunks(*tables: Tensor) -> Iterator[tuple[Tensor, ...]]:
    size = max(CHUNK, CACHE_CELLS // max(tables[0].shape[1], 8))
    if len(tables[0]) <= size:
        return iter([tables])
    return zip(*(table.split(size) for table in tables), strict=True)


def _panels(width: int, symmetric: bool) -> list[slice]:
    """Return panels of the left columns, by which a symmetric product skips its lower triangle."""
    count = max(round(width / _PANEL + 0.4), 1) if symmetric else 1
    return [slice(width * j // count, width * (j + 1) // count) for j in range(count)]


def _dense_cross(left: Tensor, right: Tensor, weights: Tensor) -> Tensor:
    if left.shape[1] > right.shape[1]:
        return _dense_cross(right, left, weights).T
    total = left.new_zeros(left.shape[1], right.shape[1])
    for panel in _panels(left.shape[1], left is right):
        block = total[panel, panel.start :]
        for a, b, w in _chunks(left[:, panel], right[:, panel.start :], weights):
            block.addmm_(a.T * w, b)
        if left is right:
            total[panel.stop :, panel] = total[panel, panel.stop :].T
    return total


def _dense_forms(left: Tensor, right: Tensor, matrix: Tensor) -> Tensor:
    if left.shape[1] > right.shape[1]:
        return _dense_forms(right, left, matrix.T)
    total = left.new_zeros(len(left))
    for panel in _panels(left.shape[1], left is right):
        block = matrix[panel, panel.start :].clone()
        if left is right:
            block[:, len(block) :] += matrix[panel.stop :, panel].T
        for a, b, sums in _chunks(left[:, panel], right[:, panel.start :], total):
            if a.stride(0) == 1:
                sums += (block @ b.T).mul_(a.T).sum(0)
            else:
                sums += (b @ block.T).mul_(a).sum(1)
    return total


@dataclass(frozen=True)
class DesignMatrix:
    """Blocks of columns side by side, and an offset with a value per row."""

    blocks: tuple[Columns, ...]
    offset: Tensor

    @classmethod
    def of(cls, blocks: Sequence[Columns], offset: Tensor, expand: bool = False) -> "DesignMatrix":
        """Return a design matrix in which adjacent dense blocks are merged.

        ``expand`` first makes every block dense, except for the dummies of large factors. A merged
        table is column-major, so that weighting its rows is one long loop.
        """

        def dense(block: Columns) -> bool:
            return block.index is None or (
                expand and (block.table is not None or block.width < _MAX_DENSE_LEVELS)
            )

        merged: list[Columns] = []
        for is_dense, run in groupby((block for block in blocks if block.width), dense):
            if is_dense:
                merged.append(Columns.of(_stacked([block.dense().T for block in run]).T))
            else:
                merged.extend(run)
        return cls(tuple(merged), offset)

    @property
    def width(self) -> int:
        return sum(block.width for block in self.blocks)

    def spans(self) -> Iterator[tuple[Columns, slice]]:
        start = 0
        for block in self.blocks:
            yield block, slice(start, start + block.width)
            start += block.width

    def take(self, rows: Rows) -> "DesignMatrix":
        return DesignMatrix(tuple(block.take(rows) for block in self.blocks), self.offset[rows])

    def repeated(self, rows: Tensor) -> "DesignMatrix":
        """Return the same as `take`, by indexing instead of copying the columns."""
        blocks = (replace(b, index=rows) if b.index is None else b.take(rows) for b in self.blocks)
        return DesignMatrix(tuple(blocks), self.offset[rows])

    def to(self, device: torch.device) -> "DesignMatrix":
        return DesignMatrix(
            tuple(block.to(device) for block in self.blocks), self.offset.to(device)
        )

    def dense(self) -> Tensor:
        nothing = self.offset.new_zeros(len(self.offset), 0)
        return torch.cat([nothing, *(block.dense() for block in self.blocks)], dim=1)

    def times(self, coefficients: Tensor) -> Tensor:
        """Return X b, without the offset."""
        total = self.offset.new_zeros(len(self.offset), *coefficients.shape[1:])
        for block, span in self.spans():
            total += block.times(coefficients[span])
        return total

    def transposed_times(self, values: Tensor) -> Tensor:
        parts = [block.contract(block.by_bin(values)) for block in self.blocks]
        return torch.cat([values.new_zeros(0), *parts])

    def cross(self, other: "DesignMatrix", weights: Tensor) -> Tensor:
        total = weights.new_zeros(self.width, other.width)
        self.add_cross(other, weights, total)
        return total

    def add_cross(
        self, other: "DesignMatrix", weights: Tensor, total: Tensor, mirror: Tensor | None = None
    ) -> None:
        """Add X' diag(weights) Z to ``total``, and its transpose to ``mirror``."""
        mirror = total if self is other else mirror
        for left, rows in self.spans():
            for right, columns in other.spans():
                same = self is other and rows == columns
                if same and left.table is None:
                    total[rows, rows].diagonal().add_(left.contract(left.by_bin(weights)))
                elif self is not other or columns.start >= rows.start:
                    block = left.cross(right, weights)
                    total[rows, columns].add_(block)
                    if mirror is not None and not same:
                        mirror[columns, rows].add_(block.T)

    def row_forms(self, other: "DesignMatrix", matrix: Tensor) -> Tensor:
        """Return the diagonal of X M Z'. If ``other`` is this design, M must be symmetric."""
        total = matrix.new_zeros(len(self.offset))
        for left, rows in self.spans():
            for right, columns in other.spans():
                if self is not other or columns.start >= rows.start:
                    twice = self is other and columns != rows
                    total.add_(left.row_forms(right, matrix[rows, columns]), alpha=1 + twice)
        return total
