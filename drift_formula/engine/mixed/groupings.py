"""The design of the random effects b = Lambda u, where u is standard normal.

Lambda is the lower Cholesky factor of a level's covariance matrix, and its entries are coefficients
in theta. A variance of 0 is then an interior point, so no bounds are needed.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import combinations_with_replacement, product
from operator import add

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from drift_formula.engine.design.layout import FAMILY_PARAMS, Layout
from drift_formula.engine.design.matrix import Columns, DesignMatrix
from drift_formula.engine.device import real, whole
from drift_formula.engine.mixed.sparse_cholesky import block_diagonal
from drift_formula.engine.optimise.constraints import WeightTransform
from drift_formula.engine.row_sum import RowSum

# Observations that are enough for the log determinant's gradient, which is small beside the score.
_SUBSAMPLE = 10_000


@dataclass(frozen=True)
class Grouping:
    """A grouping factor of ``count`` levels, each with a random effect for every column.

    Attributes
    ----------
    codes
        Each observation's level, or -1 for none.
    columns, parts
        The covariate of each effect, and the linear predictor that it enters.
    places
        A row for each entry of Lambda: its position in theta, its row and its column.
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
        """Return whether each level is nested within one of these other codes."""
        found = np.empty(self.count, dtype=others.dtype)
        found[self.codes] = others
        return bool((found[self.codes] == others).all())

    def root(self, theta: np.ndarray) -> np.ndarray:
        """Return Lambda, for coefficients on the last axis of theta."""
        position, row, column = self.places.T
        root = np.zeros((*theta.shape[:-1], self.size, self.size))
        root[..., row, column] = theta[..., position]
        return root


@dataclass(frozen=True)
class Groupings:
    """All grouping factors, the largest first. Effects are ordered by factor, level and column."""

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
        """The positions in theta of the entries of Lambda."""
        return np.concatenate([grouping.places[:, 0] for grouping in self.each])

    @cached_property
    def diagonal(self) -> np.ndarray:
        """The positions in theta of the diagonal entries of Lambda."""
        places = np.concatenate([grouping.places for grouping in self.each])
        return places[places[:, 1] == places[:, 2], 0]

    def effects(self, part: str) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield, for each random term of a part, each row's index in b and its covariate."""
        for grouping, span in self:
            seen = grouping.codes >= 0
            for c in (c for c, name in enumerate(grouping.parts) if name == part):
                places = span.start + grouping.codes * seen * grouping.size + c
                yield places, grouping.columns[:, c] * seen

    @cached_property
    def designs(self) -> dict[str, sparse.csr_array]:
        """The sparse design matrix Z of each linear predictor that has random effects."""
        found, rows = {}, len(self.each[0].codes)
        for part in dict.fromkeys(part for grouping in self.each for part in grouping.parts):
            places, values = (np.stack(each, 1) for each in zip(*self.effects(part), strict=True))
            given = values.ravel(), places.ravel(), np.arange(rows + 1) * places.shape[1]
            found[part] = sparse.csr_array(given, shape=(rows, self.total))
        return found

    @cached_property
    def transposed(self) -> dict[str, sparse.csc_array]:
        """The transposes of `designs`."""
        return {part: design.T for part, design in self.designs.items()}

    def cross_products(self, weights: Callable[[str, str], np.ndarray]) -> sparse.csr_array:
        """Return Z'WZ, given the rows' weights for each pair of linear predictors."""
        if len(self.each) > 1:
            pairs = product(self.designs.items(), repeat=2)
            blocks = [left.T @ _scaled(right, weights(a, b)) for (a, left), (b, right) in pairs]
            return sparse.csr_array(reduce(add, blocks))
        (grouping,), columns = self.each, self.each[0].columns.T
        stack = np.empty((grouping.count, grouping.size, grouping.size))
        for c, e in combinations_with_replacement(range(grouping.size), 2):
            by_row = weights(grouping.parts[c], grouping.parts[e]) * columns[c] * columns[e]
            stack[:, c, e] = stack[:, e, c] = np.bincount(grouping.codes, by_row, grouping.count)
        return block_diagonal(stack)

    def columns(self, device: torch.device) -> Iterator[tuple[slice, str, Columns, Tensor]]:
        """Yield each random term's slice of b, its part, its levels' dummies and its covariate."""
        for grouping, span in self:
            levels = Columns.dummies(whole(grouping.codes), grouping.count).to(device)
            for c, part in enumerate(grouping.parts):
                effects = slice(span.start + c, span.stop, grouping.size)
                yield effects, part, levels, real(grouping.columns[:, c]).to(device)

    def crossed_with(self, design: DesignMatrix, weights: Tensor) -> np.ndarray:
        """Return Z'WX, for random effects that all enter one linear predictor."""
        total = np.empty((self.total, design.width))
        for effects, _, levels, column in self.columns(weights.device):
            total[effects] = DesignMatrix((levels,), weights).cross(design, weights * column).cpu()
        return total

    def root(self, theta: np.ndarray) -> sparse.csr_array:
        """Return the block-diagonal Lambda of all levels."""
        blocks = (np.broadcast_to(g.root(theta), (g.count, g.size, g.size)) for g in self.each)
        return block_diagonal(*blocks)

    def entries(self) -> Iterator[tuple[int, slice, slice]]:
        """Yield each entry's position in theta, and the slices of b for its row and its column."""
        for grouping, span in self:
            for position, *ends in grouping.places:
                row, column = (slice(span.start + j, span.stop, grouping.size) for j in ends)
                yield position, row, column

    def slopes(self, values: np.ndarray, transposed: bool = False) -> np.ndarray:
        """Return the Jacobian of Lambda @ values, or of Lambda' @ values, in Lambda's entries."""
        found = np.zeros((self.total, len(self.positions)))
        for j, (_, row, column) in enumerate(self.entries()):
            found[column if transposed else row, j] = values[row if transposed else column]
        return found


def _scaled(design: sparse.csr_array, by_row: np.ndarray) -> sparse.csr_array:
    values = (design.data.reshape(len(by_row), -1) * by_row[:, None]).ravel()
    return sparse.csr_array((values, design.indices, design.indptr), shape=design.shape)


def residualised(
    rows: RowSum, theta: Tensor, groupings: Groupings, sensitivity: np.ndarray
) -> RowSum:
    """Return the likelihood of a systematic subsample, with the random effects projected out.

    Its coefficients are steps from theta, and every linear predictor has a dense column for each. A
    step changes the random effects by ``-sensitivity @ step``.
    """
    step, family = -(-len(rows) // _SUBSAMPLE), rows.layout.span(FAMILY_PARAMS)
    some, designs = rows.take(slice(None, None, step)), {}
    for name, values in some.eta(theta).items():
        table = theta.new_zeros(len(some), len(theta))
        table[:, rows.layout.span(name)] = some.designs[name].dense()
        table[:, family] = table[:, family] @ rows.monotone.jacobian(theta[family])
        if name in groupings.designs:
            table -= real(groupings.designs[name][::step] @ sensitivity).to(theta.device)
        designs[name] = DesignMatrix((Columns.of(table),), values)
    free = WeightTransform.free(len(theta)).to(theta.device)
    weights = some.weights * rows.weights.sum() / some.weights.sum()
    return RowSum(some.likelihood, designs, weights, Layout({}, len(theta)), free)
