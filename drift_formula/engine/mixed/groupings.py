"""The design of the random effects b = Lambda u, where u is standard normal.

Lambda is lower triangular and the same for each level, and its entries are parameters. A variance
of 0 is then an ordinary point, and no bound is needed.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse
from torch import Tensor

from drift_formula.engine.design.layout import FAMILY_PARAMS, Layout
from drift_formula.engine.design.matrix import Columns, DesignMatrix
from drift_formula.engine.device import real
from drift_formula.engine.mixed.sparse_cholesky import block_diagonal
from drift_formula.engine.objective import Expansion
from drift_formula.engine.optimise.monotone import Monotone
from drift_formula.engine.row_sum import RowSum


@dataclass(frozen=True)
class Grouping:
    """A factor of ``count`` levels, with an effect for each of the ``columns`` in each level.

    ``codes`` is -1 for a row of no level. ``parts`` has each column's predictor, and ``places`` a
    row for each entry of Lambda: its position among the parameters, its row and its column.
    """

    codes: np.ndarray
    count: int
    columns: np.ndarray
    parts: tuple[str, ...]
    places: np.ndarray

    @property
    def size(self) -> int:
        return len(self.parts)

    def within(self, others: np.ndarray) -> bool:
        """Whether all rows of a level have the same of these other codes."""
        found = np.empty(self.count, dtype=others.dtype)
        found[self.codes] = others
        return bool((found[self.codes] == others).all())

    def root(self, theta: np.ndarray) -> np.ndarray:
        """Lambda, for parameters along the last axis."""
        position, row, column = self.places.T
        root = np.zeros((*theta.shape[:-1], self.size, self.size))
        root[..., row, column] = theta[..., position]
        return root


@dataclass(frozen=True)
class Groupings:
    """The largest comes first. Effects are numbered by grouping, by level and then by column."""

    each: tuple[Grouping, ...]

    def __iter__(self) -> Iterator[tuple[Grouping, slice]]:
        start = 0
        for grouping in self.each:
            yield grouping, slice(start, start := start + grouping.count * grouping.size)

    @property
    def sizes(self) -> list[tuple[int, int]]:
        return [(grouping.count, grouping.size) for grouping in self.each]

    @property
    def total(self) -> int:
        return sum(count * size for count, size in self.sizes)

    @cached_property
    def positions(self) -> np.ndarray:
        """Of the entries of Lambda among the parameters."""
        return np.concatenate([grouping.places[:, 0] for grouping in self.each])

    @cached_property
    def diagonal(self) -> np.ndarray:
        """Those of them that lie on its diagonal."""
        places = np.concatenate([grouping.places for grouping in self.each])
        return places[places[:, 1] == places[:, 2], 0]

    def effects(self, part: str) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """For each column of a predictor, each row's effect and its value there."""
        for grouping, span in self:
            seen = grouping.codes >= 0
            for c in (c for c, own in enumerate(grouping.parts) if own == part):
                places = span.start + grouping.codes * seen * grouping.size + c
                yield places, grouping.columns[:, c] * seen

    @cached_property
    def designs(self) -> dict[str, sparse.csr_array]:
        """Z, for each predictor that has random effects."""
        found, rows = {}, len(self.each[0].codes)
        for part in dict.fromkeys(part for grouping in self.each for part in grouping.parts):
            places, values = (np.stack(each, 1) for each in zip(*self.effects(part), strict=True))
            given = values.ravel(), places.ravel(), np.arange(rows + 1) * places.shape[1]
            found[part] = sparse.csr_array(given, shape=(rows, self.total))
        return found

    def root(self, theta: np.ndarray) -> sparse.csr_array:
        """Lambda for all levels."""
        blocks = (np.broadcast_to(g.root(theta), (g.count, g.size, g.size)) for g in self.each)
        return sparse.csr_array(sparse.block_diag(list(map(block_diagonal, blocks))))

    def entries(self) -> Iterator[tuple[int, slice, slice]]:
        """Each entry's position, and the effects of its row and of its column in all levels."""
        for grouping, span in self:
            for position, *ends in grouping.places:
                row, column = (slice(span.start + j, span.stop, grouping.size) for j in ends)
                yield position, row, column

    def slopes(self, values: np.ndarray, transposed: bool = False) -> np.ndarray:
        """The derivative of Lambda @ values, or of its transpose's, by each entry in turn."""
        found = np.zeros((self.total, len(self.positions)))
        for j, (_, row, column) in enumerate(self.entries()):
            found[column if transposed else row, j] = values[row if transposed else column]
        return found


_ROWS = 10_000  # enough for a term that is of the order of the parameters, beside one of the rows


@dataclass(frozen=True)
class Residualised(RowSum):
    """Every predictor has a dense column for every parameter, and they start from 0."""

    def origin(self) -> Expansion:
        zeros = self.weights.new_zeros(self.layout.size, self.layout.size)
        return Expansion(zeros[0], 0.0, zeros[0], zeros, zeros, zeros)


def residualised(
    rows: RowSum, theta: Tensor, groupings: Groupings, following: np.ndarray
) -> Residualised:
    """Of evenly spaced rows that stand for all. The effects fall by ``following`` @ a step."""
    step, own = -(-len(rows) // _ROWS), rows.layout.span(FAMILY_PARAMS)
    some, designs = rows.take(slice(None, None, step)), {}
    for name, values in some.eta(theta).items():
        table = theta.new_zeros(len(some), len(theta))
        table[:, rows.layout.span(name)] = some.designs[name].dense()
        table[:, own] = table[:, own] @ rows.monotone.jacobian(theta[own])
        if name in groupings.designs:
            table -= real(groupings.designs[name][::step] @ following).to(theta.device)
        designs[name] = DesignMatrix((Columns.of(table),), values)
    free = Monotone.free(len(theta)).to(theta.device)
    weights = some.weights * rows.weights.sum() / some.weights.sum()
    return Residualised(some.likelihood, designs, weights, Layout({}, len(theta)), free)
