"""The compact form in which a worker keeps a chunk, and the `RowSum` that it makes of it.

A smooth term is evaluated on bins. They are the cells of a grid that all partitions share, and each
is located at the mean of its rows in all partitions.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from drift_formula.data import Dataset
from drift_formula.engine.design.matrix import Columns, DesignMatrix
from drift_formula.engine.design.quantile_scale import Grid, OccupiedCells, QuantileScale
from drift_formula.engine.device import REAL, real
from drift_formula.engine.row_sum import RowSum
from drift_formula.families.parametric.pearson import Adjustment
from drift_formula.families.response_storage import ResponseStorage
from drift_formula.fitting.model_design import ModelDesign
from drift_formula.partitioned.tallies import Tallies
from drift_formula.terms.missing_level import MissingLevel
from drift_formula.terms.predictor import Predictor
from drift_formula.terms.smooth import RESOLUTION, Smooth

Key = tuple[str, int]  # a term's part, and its position there
T = TypeVar("T")


@dataclass(frozen=True)
class Piece:
    """The rows of a chunk, reduced to what the likelihood needs.

    Attributes
    ----------
    rows : Dataset
        The weights, the factors, the offsets and the columns of the linear terms.
    cells : dict of Tensor
        Each row's cell in the grid of each smooth term.
    columns : dict of Columns
        Those of the terms for missing values, whose variables are not kept.
    responses : object
        What the family's `ResponseStorage` keeps.
    within : dict of Tensor
        For each part, the exact linear predictor less the binned one, if the difference matters.
    clusters : tuple, optional
        The hashes of the chunk's cluster labels, and each row's position among them.
    times : tuple, optional
        With an index of times, each row's as an integer, and its number in each grouping column.
    """

    rows: Dataset
    cells: dict[Key, Tensor]
    columns: dict[Key, Columns]
    responses: Any
    within: dict[str, Tensor] = field(default_factory=dict)
    clusters: tuple[np.ndarray, Tensor] | None = None
    times: tuple[np.ndarray, dict[str, np.ndarray]] | None = None


@dataclass(frozen=True)
class Binner:
    """Turns encoded rows into a `Piece`, given a grid for each of the smooth terms."""

    smooths: dict[Key, Smooth]
    grids: dict[Key, Grid]
    missing: dict[Key, MissingLevel]
    storage: ResponseStorage
    offsets: tuple[str, ...]

    @classmethod
    def of(cls, design: ModelDesign, tallies: Tallies) -> "Binner":
        """Return the binner for the design of the subsample."""
        smooths, missing = terms_of(design, Smooth), terms_of(design, MissingLevel)
        grids = {
            key: Grid.of(_scales(t, tallies), RESOLUTION[len(t.margins)], t.points(design.rows))
            for key, t in smooths.items()
        }
        offsets = tuple(name for bare in design.bare.values() for name in bare.offsets)
        return cls(smooths, grids, missing, design.family.response_storage(design.rows), offsets)

    def cells(self, key: Key, rows: Dataset) -> tuple[Tensor, np.ndarray]:
        """Return each row's cell in the grid of a smooth term, and the `Grid.sums`."""
        term, grid = self.smooths[key], self.grids[key]
        points = term.points(rows)
        outside = term.in_level(rows, torch.ones(len(rows), 1, dtype=REAL))[:, 0] == 0
        cells = grid.cells(points).masked_fill_(outside, grid.size)
        return cells, grid.sums(cells, points, real(rows.weights))

    def piece(self, rows: Dataset) -> tuple[Piece, dict[Key, np.ndarray], np.ndarray | None]:
        """Return the piece, the sums of each term's grid, and those of the responses."""
        cells, sums = {}, {}
        for key in self.smooths:
            cells[key], sums[key] = self.cells(key, rows)
        variables = {x: v for x, v in rows.variables.items() if not isinstance(v, np.ndarray)}
        lean = replace(
            rows,
            index=pd.RangeIndex(0),
            kept=np.zeros(len(rows), dtype=np.uint8),
            variables={**variables, **{x: rows.numbers(x) for x in self.offsets}},
            response=None,
            trials=None,
        )
        responses, response_sums = self.storage.store(rows)
        columns = {key: term.columns(rows) for key, term in self.missing.items()}
        return Piece(lean, cells, columns, responses), sums, response_sums


def terms_of(design: ModelDesign, kind: type[T]) -> dict[Key, T]:
    return {(p.part, p.position): p.term for p in design.layout if isinstance(p.term, kind)}


def _scales(term: Smooth, tallies: Tallies) -> list[QuantileScale]:
    """Return the quantile scale of each of a term's variables, in the term's own units.

    Where all rows have been tallied, the scale is theirs, and gives the bins of a fit in memory.
    """
    scales = []
    for argument, scale in zip(
        term.arguments, (m.quantile_scale for m in term.margins), strict=True
    ):
        if (tally := tallies.get((term.arguments, argument))) and scale.period is None:
            every = QuantileScale.of(tally.values, tally.weights)
            scale = replace(
                scale, knots=scale.standardise(every.centre + every.spread * every.knots)
            )
        scales.append(scale)
    return scales


@dataclass(frozen=True)
class Assembler:
    """Builds the objective of a `Piece`. It is sent to each worker once.

    Attributes
    ----------
    predictors : dict of Predictor
        The terms of each part, centred over all rows.
    occupied : dict of OccupiedCells
        The bins of each smooth term.
    storage : ResponseStorage
    template : RowSum
        An objective from which everything is taken that does not depend on the rows.
    adjusted : tuple, optional
        An adjustment of the likelihood, with the assembler and coefficients at which it is made.
    """

    predictors: dict[str, Predictor]
    occupied: dict[Key, OccupiedCells]
    storage: ResponseStorage
    template: RowSum
    adjusted: "tuple[Adjustment, Assembler, Tensor] | None" = None

    @cached_property
    def _tables(self) -> dict[Key, Tensor]:
        """Each smooth term's basis at its bins, and a row of zeros for the rows that have none.

        These are large, so each worker makes its own.
        """
        bins = {key: replace(each.bins, index=each.of_cell) for key, each in self.occupied.items()}
        return {
            (part, j): term.on_bins(bins[part, j]).columns.table  # type: ignore[misc]
            for part, predictor in self.predictors.items()
            for j, term in enumerate(predictor.terms)
            if isinstance(term, Smooth)
        }

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_tables"}

    def index(self, piece: Piece, key: Key) -> Tensor:
        """Return each row's bin in a smooth term."""
        return self.occupied[key].of_cell.index_select(0, piece.cells[key])

    def row_sum(self, piece: Piece) -> RowSum:
        """Return the log-likelihood of the piece's rows, as an objective."""
        designs = {}
        for part in (part for part in self.predictors if part in self.template.designs):
            columns = [
                Columns.of(self._tables[part, j], self.index(piece, (part, j)))
                if (part, j) in piece.cells
                else piece.columns.get((part, j)) or term.columns(piece.rows)
                for j, term in enumerate(self.predictors[part].terms)
            ]
            offset = self.predictors[part].offset(piece.rows)
            offset = offset + piece.within[part] if part in piece.within else offset
            designs[part] = DesignMatrix.of(columns, offset)
        likelihood, of_family = self.storage.restore(piece.responses)
        if self.template.likelihood.expected:
            likelihood = self.storage.family.with_expected_information(likelihood)
        if self.adjusted:
            adjust, before, theta = self.adjusted
            likelihood = adjust(likelihood, lambda: before.row_sum(piece).eta(theta))
        weights = real(piece.rows.weights)
        return replace(
            self.template, likelihood=likelihood, designs=designs | of_family, weights=weights
        )
