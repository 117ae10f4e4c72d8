"""The sparse Cholesky factorisation of the random effects' precision matrix.

The grouping factors are eliminated one at a time. No observation is in two levels of a factor, so
the first factor's block is block diagonal. So is the next factor's Schur complement, if the first
is nested in it. The Schur complement of crossed factors is dense.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import torch
from scipy import sparse

_MAX_DENSE_CELLS = 4_000_000  # numbers in a dense product that is held at once (32 MB)


def block_diagonal(*stacks: np.ndarray) -> sparse.csr_array:
    """Return the sparse block-diagonal matrix of stacks of square blocks."""
    columns, starts = _pattern(*(stack.shape[:2] for stack in stacks))
    values = np.concatenate([stack.ravel() for stack in stacks])
    return sparse.csr_array((values, columns.copy(), starts.copy()), shape=[len(starts) - 1] * 2)


@lru_cache(maxsize=2)
def _pattern(*shapes: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Return the column indices and row pointers of stacks with these counts and sizes."""
    sizes = np.concatenate([np.full(count, size) for count, size in shapes])
    widths, first = sizes.repeat(sizes), (sizes.cumsum() - sizes).repeat(sizes)
    starts = np.concatenate([[0], widths.cumsum()])
    columns = np.arange(starts[-1]) + (first - starts[:-1]).repeat(widths)
    return columns.astype(np.int32), starts.astype(np.int32)


def diagonal_blocks(matrix: sparse.csr_array, size: int) -> np.ndarray:
    """Return the stack from which `block_diagonal` made a matrix."""
    return matrix.data.reshape(-1, size, size)


@dataclass(frozen=True)
class LessLowRank:
    """A matrix close to the sparse ``main`` less ``loadings @ loadings.T``. ``times`` is exact."""

    main: sparse.csr_array
    loadings: np.ndarray
    times: Callable[[np.ndarray], np.ndarray]

    def __matmul__(self, dense: np.ndarray) -> np.ndarray:
        return self.times(dense)


def main_part(matrix: Any) -> Any:
    """Return a dense or sparse matrix as it is, and the sparse part of a `LessLowRank`."""
    return matrix.main if isinstance(matrix, LessLowRank) else matrix


def unchanged(before: Any, now: Any) -> bool:
    """Return whether the information is unchanged, as it always is for a normal response."""
    if before is None or isinstance(before, LessLowRank):
        return False
    old, new = (matrix.data if sparse.issparse(matrix) else matrix for matrix in (before, now))
    return old.shape == new.shape and bool((abs(old - new) <= 1e-13 * abs(new)).all())


def _dense(matrix: Any) -> np.ndarray:
    return matrix.toarray() if sparse.issparse(matrix) else matrix


@dataclass(frozen=True)
class SparseCholesky:
    """The block Cholesky factorisation M = L L', as a chain of one link per grouping factor.

    Attributes
    ----------
    roots
        The inverses of this factor's diagonal blocks of L. For a dense matrix, the one block L
        itself.
    coupling
        The transpose of the part of L below those blocks.
    rest
        The factorisation of the Schur complement, or None after the last factor.
    axes, stretches
        After an update of low rank, inv(L) stands for itself followed by these stretches along
        these orthonormal axes.
    """

    roots: np.ndarray
    coupling: sparse.csr_array | None = None
    rest: "SparseCholesky | None" = None
    axes: np.ndarray | None = None
    stretches: np.ndarray | None = None

    @classmethod
    def of(cls, matrix: Any, sizes: Sequence[tuple[int, int]]) -> "SparseCholesky | None":
        """Return the factorisation, or None if the matrix is not positive definite.

        ``sizes`` has each grouping factor's number of levels and of effects per level.
        """
        (count, size), stop = sizes[0], sizes[0][0] * sizes[0][1]
        top = matrix[:stop, :stop].tocoo() if sparse.issparse(matrix) else None
        if top is None or (top.row // size != top.col // size).any():
            blocks, stop = _dense(matrix)[None], matrix.shape[0]
        else:
            blocks = np.zeros((count, size, size))
            blocks[top.row // size, top.row % size, top.col % size] = top.data
        if (first := cls.of_blocks(blocks)) is None or stop == matrix.shape[0]:
            return first
        roots = np.tril(np.linalg.inv(first.roots)) if first.whole else first.roots
        coupling = block_diagonal(roots) @ matrix[:stop, stop:]
        rest = cls.of(matrix[stop:, stop:] - _gram(coupling), sizes[1:])
        return None if rest is None else cls(roots, coupling, rest)

    @classmethod
    def of_blocks(cls, blocks: np.ndarray) -> "SparseCholesky | None":
        """Return what `of` does for the block-diagonal matrix of this stack."""
        if len(blocks) == 1:
            lower, failed = torch.linalg.cholesky_ex(torch.from_numpy(blocks))
            return (
                None
                if failed.any() or not lower.diagonal(0, 1, 2).isfinite().all()
                else cls(lower.numpy())
            )
        # Eliminating in all blocks at once is ten times as fast as a LAPACK call for each.
        size = blocks.shape[1]
        work = np.empty((size, 2 * size, len(blocks)))
        work[:, :size], work[:, size:] = blocks.T, np.eye(size)[:, :, None]
        with np.errstate(all="ignore"):
            for j, row in enumerate(work):
                if not 0 < row[j].min() <= row[j].max() < np.inf:
                    return None
                row /= np.sqrt(row[j])
                work[j + 1 :] -= row[j + 1 : size, None] * row
        return cls(work[:, size:].transpose(2, 0, 1).copy())

    def updated(self, loadings: np.ndarray, sign: int) -> "SparseCholesky | None":
        """Return the factorisation of M + sign * loadings @ loadings.T, or None if it has none."""
        columns, weights = np.concatenate(self._whitened(loadings)), np.full(len(loadings.T), sign)
        if self.axes is not None and self.stretches is not None:
            columns, weights = np.c_[self.axes, columns], np.r_[self.stretches**-2 - 1, weights]
        if not np.isfinite(columns).all():
            return None
        basis, triangle = (each.numpy() for each in torch.linalg.qr(torch.from_numpy(columns)))
        changes, vectors = np.linalg.eigh(triangle * weights @ triangle.T)
        if (changes <= -1).any():
            return None
        return replace(self, axes=basis @ vectors, stretches=(1 + changes) ** -0.5)

    def _stretched(self, values: np.ndarray) -> np.ndarray:
        if self.axes is None or self.stretches is None:
            return values
        return values + self.axes @ ((values.T @ self.axes) * (self.stretches - 1)).T

    @cached_property
    def _low_rank(self) -> tuple[np.ndarray, np.ndarray]:
        """Q and w of the term Q diag(w) Q' that `updated` adds to inv(M)."""
        assert self.axes is not None and self.stretches is not None
        return self._coloured(self.axes), self.stretches**2 - 1

    @property
    def whole(self) -> bool:
        """Whether the matrix is one dense block, which is cheaper to solve with than to invert."""
        return len(self.roots) == 1 and self.rest is None

    @cached_property
    def _root(self) -> sparse.csr_array:
        return block_diagonal(self.roots)

    @cached_property
    def _transposed_root(self) -> sparse.csc_array:
        return self._root.T

    @property
    def _stop(self) -> int:
        return self.roots.shape[0] * self.roots.shape[1]

    @property
    def half_log_determinant(self) -> float:
        first = np.log(self.roots.diagonal(axis1=1, axis2=2)).sum() * (1 if self.whole else -1)
        first -= 0.0 if self.stretches is None else np.log(self.stretches).sum()
        return float(first) + (self.rest.half_log_determinant if self.rest else 0.0)

    def lower(self) -> sparse.csr_array:
        """Return L as a sparse matrix, without any update of low rank."""
        first = block_diagonal(self.roots if self.whole else np.linalg.inv(self.roots))
        if self.rest is None or self.coupling is None:
            return first
        return sparse.csr_array(sparse.bmat([[first, None], [self.coupling.T, self.rest.lower()]]))

    def _triangular(self, values: Any, transposed: bool) -> np.ndarray:
        lower, dense = torch.from_numpy(self.roots[0]), torch.from_numpy(_dense(values))
        matrix = dense.reshape(len(dense), -1)
        found = torch.linalg.solve_triangular(
            lower.T if transposed else lower, matrix, upper=transposed
        )
        return found.reshape(dense.shape).numpy()

    def _whitened(self, values: Any) -> list[Any]:
        if self.whole:
            return [self._triangular(values, False)]
        first = self._root @ values[: self._stop]
        if self.rest is None or self.coupling is None:
            return [first]
        return [first, *self.rest._whitened(values[self._stop :] - self.coupling.T @ first)]

    def whiten(self, values: np.ndarray) -> np.ndarray:
        """Return inv(L) @ values."""
        return self._stretched(np.concatenate(self._whitened(values)))

    def colour(self, values: np.ndarray) -> np.ndarray:
        """Return inv(L') @ values, which gives standard normal noise the covariance inv(M)."""
        return self._coloured(self._stretched(values))

    def _coloured(self, values: np.ndarray) -> np.ndarray:
        if self.whole:
            return self._triangular(values, True)
        if self.rest is None or self.coupling is None:
            return self._transposed_root @ values
        later = self.rest.colour(values[self._stop :])
        return np.concatenate(
            [self._transposed_root @ (values[: self._stop] - self.coupling @ later), later]
        )

    def solve(self, values: np.ndarray) -> np.ndarray:
        return self.colour(self.whiten(values))

    def forms(self, rows: sparse.csr_array) -> np.ndarray:
        """Return the quadratic form z' inv(M) z of each row z."""
        found = np.zeros(rows.shape[0])
        for start in range(0, len(found), step := max(_MAX_DENSE_CELLS // self._dense_size, 1)):
            parts = self._whitened(rows[start : start + step].T.tocsr())
            found[start : start + step] = sum(np.ravel((part * part).sum(0)) for part in parts)
        if self.axes is not None:
            found += np.square(rows @ self._low_rank[0]) @ self._low_rank[1]
        return found

    @property
    def _dense_size(self) -> int:
        return self.rest._dense_size if self.rest else self.roots.shape[1]

    def inverse_blocks(self) -> np.ndarray:
        """Return the blocks of inv(M) for a single grouping factor, with the levels last."""
        if self.whole:
            return self._inverse_rows[:, :, None]
        roots = self.roots.transpose(1, 2, 0).copy()
        return np.einsum("bag,bcg->acg", roots, roots)

    @cached_property
    def _inverse_rest(self) -> Any:
        """The block of inv(M) for the later factors, where their Schur complement is nonzero."""
        assert self.rest is not None
        if self.rest.whole or self.rest.rest is None:
            return self.rest._inverse_rows
        top, stop = self.rest._inverse_rows, self.rest._stop
        below = sparse.hstack([top[:, stop:].T, sparse.csr_array(self.rest._inverse_rest)])
        return sparse.csr_array(sparse.vstack([top, below]))

    @cached_property
    def _inverse_rows(self) -> Any:
        """This factor's rows of inv(M), in the blocks where M is nonzero (Takahashi's method)."""
        if self.whole:
            return torch.cholesky_inverse(torch.from_numpy(self.roots[0])).numpy()
        blocks, size = self.roots.transpose(0, 2, 1) @ self.roots, self.roots.shape[1]
        if self.coupling is None:
            return block_diagonal(blocks)
        regression = sparse.csr_array(self._root.T @ self.coupling)
        cross = sparse.csr_array(block_diagonal(np.ones_like(blocks)) @ abs(self.coupling))
        step = (
            max(_MAX_DENSE_CELLS // cross.shape[1], 1)
            if isinstance(self._inverse_rest, np.ndarray)
            else self._stop
        )
        for start in range(0, self._stop, step):
            some, at = cross[start : start + step].tocoo(), cross.indptr[start]
            product = regression[start : start + step] @ self._inverse_rest
            cross.data[at : at + some.nnz] = -_entries_at(product, some.row, some.col)
        for c, e in np.ndindex(size, size):
            blocks[:, c, e] -= np.ravel(cross[c::size].multiply(regression[e::size]).sum(1))
        return sparse.csr_array(sparse.hstack([block_diagonal(blocks), cross]))

    def entries(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Return entries of inv(M), for effects whose levels are equal or share an observation."""
        low, high = np.minimum(rows, columns), np.maximum(rows, columns)
        found, first = np.empty(len(rows)), low < self._stop
        found[first] = _entries_at(self._inverse_rows, low[first], high[first])
        if not first.all():
            found[~first] = _entries_at(
                self._inverse_rest, low[~first] - self._stop, high[~first] - self._stop
            )
        if self.axes is not None:
            for column, weight in zip(self._low_rank[0].T, self._low_rank[1], strict=True):
                found += weight * column[rows] * column[columns]
        return found


def _gram(matrix: sparse.csr_array) -> Any:
    """Return X'X, by dense products if X is so full that those are faster."""
    if (np.diff(matrix.indptr) ** 2.0).sum() * 100 < matrix.shape[0] * matrix.shape[1] ** 2.0:
        return sparse.csr_array(matrix.T @ matrix)
    total, step = 0, max(_MAX_DENSE_CELLS // matrix.shape[1], 1)
    for start in range(0, matrix.shape[0], step):
        some = torch.from_numpy(matrix[start : start + step].toarray())
        total = total + (some.T @ some).numpy()
    return sparse.csr_array(total)


def _entries_at(matrix: Any, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    return np.ravel(matrix[rows, columns]) if len(rows) else np.empty(0)
