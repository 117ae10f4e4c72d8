"""Collinearity: which columns are dropped, and which new rows can be predicted without them."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from drift_formula.data import Dataset
from drift_formula.engine.design.matrix import Columns, DesignMatrix
from drift_formula.engine.design.quantile_scale import EXACT_ROWS
from drift_formula.engine.device import REAL, real
from drift_formula.engine.optimise.linear_algebra import (
    GRAM_TOLERANCE,
    cholesky,
    independent_by_gram,
    solve,
)
from drift_formula.terms.predictor import Predictor
from drift_formula.terms.term import Block
from drift_formula.terms.varying import Varying


def _gram(columns: Sequence[Columns], rows: Dataset) -> tuple[DesignMatrix, Tensor, Tensor]:
    """Return the design of these columns, the rows' shares of the weight, and the Gram matrix."""
    shares = real(rows.weights / rows.weights.sum())
    design = DesignMatrix(tuple(columns), shares)
    gram = shares.new_zeros(design.width, design.width)
    # Working in chunks avoids a second copy of the design. Each chunk has a fixed cost for all
    # pairs of bins.
    size = max([EXACT_ROWS, *(each.bins**2 for each in columns if each.index is not None)])
    for start in range(0, len(rows), size):
        some = design.take(slice(start, start + size))
        merged = DesignMatrix.of(some.blocks, some.offset, expand=len(rows) <= EXACT_ROWS)
        merged.add_cross(merged, some.offset, gram)
    return design, shares, gram


def _clearly_independent(columns: list[Columns], rows: Dataset) -> bool:
    """Return whether some of many rows show that no column is near a combination of the others.

    More rows can only lengthen a column's residual on the others.
    """
    if (step := len(rows) // EXACT_ROWS) < 2:
        return False
    shares, every = real(rows.weights[::step] / rows.weights.sum()), slice(None, None, step)
    some = DesignMatrix.of([each.take(every) for each in columns], shares)
    factor, definite = cholesky(some.cross(some, shares))
    return definite and bool(factor.diagonal().min() > 100 * GRAM_TOLERANCE)


def identified(
    blocks: Sequence[Block], constants: list[Columns], rows: Dataset, variation: Tensor | None
) -> Tensor:
    """Return a mask that is False for each unpenalised column that earlier ones determine.

    If an objective's ``variation`` is given, it replaces the Gram matrix of the columns and the
    constants.
    """
    masks = [~block.term.penalties.any(0) & (not block.term.integrated) for block in blocks]
    kept = torch.ones(sum(map(len, masks)), dtype=torch.bool)
    # The linear part of a smooth is dropped in favour of a linear term, whichever comes first.
    order = sorted(range(len(blocks)), key=lambda j: blocks[j].term.curved)
    order = [
        j for j in order if masks[j].any() and (variation is not None or not blocks[j].term.varies)
    ]
    if not order:
        return kept
    starts = [0, *accumulate(map(len, masks))]
    positions = torch.cat([starts[j] + masks[j].nonzero()[:, 0] for j in order])
    if variation is not None:
        kept[positions] = _independent(variation.cpu()[positions][:, positions])
        return kept
    columns = [blocks[j].columns.select(masks[j]) for j in order]
    if not _clearly_independent(columns := [*constants, *columns], rows):
        kept[positions] = _independent(_gram(columns, rows)[2])[-len(positions) :]
    # An effect that cannot be estimated cannot vary.
    by_label = {block.term.label: kept[starts[j] : starts[j + 1]] for j, block in enumerate(blocks)}
    for term in (block.term for block in blocks if isinstance(block.term, Varying)):
        by_label[term.label].view(-1, term.dimensions)[:] = by_label[term.main.label]
    return kept


def _independent(gram: Tensor) -> Tensor:
    return torch.from_numpy(independent_by_gram(gram.numpy()))


@dataclass(frozen=True)
class Alias:
    """A random linear combination of the dropped columns, less its regression on the kept ones.

    It is within ``gap`` of zero on every training row. For a row where it is not, a prediction
    would depend on which columns were dropped.
    """

    coefficients: Tensor
    constants: Tensor
    gap: float

    @classmethod
    def of(
        cls, blocks: Sequence[Block], constants: list[Columns], rows: Dataset, active: Tensor
    ) -> "Alias":
        design, shares, gram = _gram([*constants, *(block.columns for block in blocks)], rows)
        count = len(gram) - len(active)
        free = (
            torch.cat(
                [
                    ~b.term.penalties.any(0) & (not (b.term.varies or b.term.integrated))
                    for b in blocks
                ]
            )
            & active
        )
        kept = torch.cat([_independent(gram[:count, :count]), free]).nonzero()[:, 0]
        noise = torch.rand(len(active), generator=torch.Generator().manual_seed(0), dtype=REAL)
        combination = torch.cat([gram.new_zeros(count), (1 + noise) * ~active])
        factor = cholesky(gram[kept][:, kept])[0]
        # Iterative refinement on the rows, since the Gram matrix has only half their precision.
        for _ in range(3):
            combination[kept] -= solve(
                factor, design.transposed_times(shares * design.times(combination))[kept]
            )
        gap = design.times(combination)[shares > 0].abs().max()
        return cls(combination[count:], combination[:count], float(gap))

    def violations(self, predictor: Predictor, constants: list[Columns], rows: Dataset) -> int:
        """Return how many of these rows violate the collinearity of the training rows."""
        return int(self.departures(predictor, constants, rows).count_nonzero())

    def departures(self, predictor: Predictor, constants: list[Columns], rows: Dataset) -> Tensor:
        """Return by how much each row violates it, with 0 for a row that does not."""
        offset = predictor.offset(rows)
        values = predictor.evaluate(rows, self.coefficients[:, None])[:, 0] - offset
        values += DesignMatrix(tuple(constants), offset).times(self.constants)
        return values.where(values.abs() > 10 * self.gap + 1e-6, 0.0)
