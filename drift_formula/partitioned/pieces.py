"""A chunk's rows as a worker keeps them, and the `RowSum` that it makes of them at each step.

Bins are cells of grids that all partitions share, and stand at the mean of all their rows.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from drift_formula.data import Dataset
from drift_formula.engine.design.layout import FAMILY_PARAMS
from drift_formula.engine.design.matrix import Columns, DesignMatrix
from drift_formula.engine.design.quantile_scale import Bins, QuantileScale, bin_codes, tally
from drift_formula.engine.device import REAL, real, whole
from drift_formula.engine.row_sum import Likelihood, RowSum
from drift_formula.families.family import Family
from drift_formula.families.transformation.family import Transformation
from drift_formula.families.transformation.flow_design import flow_bins, flow_designs, may_round
from drift_formula.families.transformation.likelihood import EXACT, Bounds, Censored
from drift_formula.fitting.model_design import ModelDesign
from drift_formula.partitioned.tallies import Tally
from drift_formula.terms.predictor import Predictor
from drift_formula.terms.smooth import RESOLUTION, Smooth
from drift_formula.terms.term import Block

Key = tuple[str, int]  # a term's part, and its position there


@dataclass(frozen=True)
class Grid:
    """``count`` cells along each ruler, or one for each of the sample's ``distinct`` values."""

    spacings: tuple[QuantileScale, ...]
    count: int
    distinct: tuple[Tensor | None, ...]

    @classmethod
    def of(cls, spacings: list[QuantileScale], count: int, points: Tensor) -> "Grid":
        seen = (u.unique() for u in points.T)
        return cls(tuple(spacings), count, tuple(u if len(u) <= count else None for u in seen))

    @property
    def size(self) -> int:
        return int(self.count ** len(self.spacings))

    def cells(self, points: Tensor) -> Tensor:
        cells = torch.zeros((), dtype=torch.int64)
        for u, spacing, few in zip(points.T, self.spacings, self.distinct, strict=True):
            cells = cells * self.count + bin_codes(u, spacing, self.count, few)
        return cells

    def sums(self, cells: Tensor, points: Tensor, weights: Tensor) -> np.ndarray:
        """Each cell's weight, and then its weighted sum of each coordinate."""
        each = [weights, *(weights * u for u in points.T)]
        return torch.stack([torch.bincount(cells, v, self.size)[: self.size] for v in each]).numpy()


@dataclass(frozen=True)
class Piece:
    """``rows`` has what the terms without a grid read, and ``cells`` the others' cells.

    Where a flow is learnt, ``outcomes`` has one row of each kind, with its ``bounds`` as cells, and
    ``index`` each row's. Otherwise it is the likelihood and the family's designs.
    """

    rows: Dataset
    cells: dict[Key, Tensor]
    outcomes: Any
    bounds: dict[str, Tensor]
    index: Tensor | None
    within: dict[str, Tensor] = field(default_factory=dict)
    clusters: tuple[np.ndarray, Tensor] | None = None


@dataclass(frozen=True)
class Cutter:
    """Cuts encoded rows down to pieces. The response is rounded to any ``flow_grid``."""

    family: Family
    smooths: dict[Key, Smooth]
    grids: dict[Key, Grid]
    flow_grid: Grid | None
    offsets: tuple[str, ...]

    @classmethod
    def of(cls, design: ModelDesign, tallies: dict[str, Tally]) -> "Cutter":
        rows, family = design.rows, design.family
        smooths = {
            (p.part, p.position): p.term for p in design.layout if isinstance(p.term, Smooth)
        }
        grids = {
            key: Grid.of(_rulers(t, tallies), RESOLUTION[len(t.margins)], t.points(rows))
            for key, t in smooths.items()
        }
        offsets = tuple(name for bare in design.bare.values() for name in bare.offsets)
        return cls(family, smooths, grids, _flow_grid(family, rows), offsets)

    @property
    def flow_by_row(self) -> bool:
        """Whether each row may have a basis of the flow to itself, which takes much memory."""
        family = self.family
        return family.holds_intercept and self.flow_grid is None and not family.support.discrete

    def cut(self, rows: Dataset) -> tuple[Piece, dict[Key | str, np.ndarray]]:
        """Also the sums of each grid."""
        weights, family, cells, bounds = real(rows.weights), self.family, {}, {}
        sums: dict[Key | str, np.ndarray] = {}
        for key, term in self.smooths.items():
            grid, points = self.grids[key], term.points(rows)
            outside = term.in_level(rows, torch.ones(len(rows), 1, dtype=REAL))[:, 0] == 0
            cells[key] = grid.cells(points).masked_fill_(outside, grid.size)
            sums[key] = grid.sums(cells[key], points, weights)
        strata = [x for term in family.varies_with for x in term.arguments]  # type: ignore[attr-defined]
        lean = replace(rows, index=pd.RangeIndex(0), kept=np.zeros(len(rows), dtype=np.uint8))
        others = {x: v for x, v in rows.variables.items() if not isinstance(v, np.ndarray)}
        others |= {x: rows.numbers(x) for x in self.offsets}  # type: ignore[misc]
        plain = replace(lean, variables=dict(others), response=None, trials=None)
        if not family.holds_intercept:
            return Piece(
                plain, cells, (family.likelihood(rows), family.designs(rows)), {}, None
            ), sums
        found = Bounds.of(rows.outcomes)
        if (ruled := self.flow_grid) is not None:
            for name, y in found.points.items():
                u = ruled.spacings[0].standardise(family.flow.standardise(y))  # type: ignore[attr-defined]
                bounds[name] = ruled.cells(u[:, None])
                used = weights * found.truncated if name == "entry" else weights
                sums[FAMILY_PARAMS] = sums.get(FAMILY_PARAMS, 0) + ruled.sums(
                    bounds[name], y[:, None], used
                )
        codes = [term.codes(rows) for term in family.varies_with]
        first, index = _kinds(
            [found.kind, found.truncated, *codes, *(bounds or found.points).values()]
        )
        few = replace(lean, variables={x: rows.variables[x] for x in strata}, linear={}).take(first)
        return Piece(plain, cells, few, {k: v[first] for k, v in bounds.items()}, index), sums


def _rulers(term: Smooth, tallies: dict[str, Tally]) -> list[QuantileScale]:
    """In the term's own units, the spacings of all rows, which give the bins of a fit in memory."""
    rulers = []
    for argument, own in zip(term.arguments, (m.spacing for m in term.margins), strict=True):
        if argument in tallies and own.period is None:
            every = QuantileScale.of(tallies[argument].values, tallies[argument].weights)
            own = replace(own, marks=own.standardise(every.centre + every.spread * every.marks))
        rulers.append(own)
    return rulers


def _flow_grid(family: Family, rows: Dataset) -> Grid | None:
    if not (isinstance(family, Transformation) and family.holds_intercept):
        return None
    bounds = Bounds.of(rows.outcomes)
    if not may_round(family.flow, family.flow_terms, bounds, rows):
        return None
    u = family.flow.standardise(torch.cat([*bounds.points.values()]))
    ruler = QuantileScale.of(*tally(u.numpy(), np.tile(rows.weights, len(bounds.points))))
    return Grid.of([ruler], flow_bins(family.flow_terms), ruler.standardise(u)[:, None])


def _kinds(columns: list[Tensor]) -> tuple[np.ndarray, Tensor]:
    """A row with each combination of these values, and each row's combination."""
    index = np.zeros(len(columns[0]), dtype=np.int64)
    for column in columns:
        codes, distinct = pd.factorize(column.numpy())
        index = pd.factorize(index * len(distinct) + codes)[0] if len(distinct) > 1 else index
    some = np.zeros(index.max() + 1, dtype=np.int64)
    some[index] = np.arange(len(index))
    return some, whole(index)


@dataclass(frozen=True)
class Occupied:
    """The cells of a grid that hold rows, as ``bins``, and the bin ``of_cell`` for each cell."""

    bins: Bins
    of_cell: Tensor

    @classmethod
    def of(cls, sums: np.ndarray) -> "Occupied":
        held = np.flatnonzero(sums[0])
        of_cell = torch.full((sums.shape[1] + 1,), len(held))
        of_cell[held] = torch.arange(len(held))
        return cls(Bins(real((sums[1:, held] / sums[0, held]).T), real(sums[0, held])), of_cell)

    def block(self, term: Smooth, cells: Tensor) -> Block:
        return term.on_bins(replace(self.bins, index=self.of_cell[cells]))

    def means(self, cells: Tensor) -> np.ndarray:
        return torch.nn.functional.pad(self.bins.points[:, 0], (0, 1))[self.of_cell[cells]].numpy()


@dataclass(frozen=True)
class Assembler:
    """``template`` is the objective of one row. ``rounding`` has the standardised values of the
    response that are tied, and the variance of each one's rounding."""

    family: Family
    predictors: dict[str, Predictor]
    occupied: dict[Key | str, Occupied]
    template: RowSum
    rounding: tuple[Tensor, Tensor] | None

    @cached_property
    def _tables(self) -> dict[Key, Tensor]:
        """Made where they are used, as they are far larger than the terms."""
        return {
            (part, j): term.on_bins(self.occupied[part, j].bins).columns.table  # type: ignore[misc]
            for part, predictor in self.predictors.items()
            for j, term in enumerate(predictor.terms)
            if isinstance(term, Smooth)
        }

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_tables"}

    def index(self, piece: Piece, key: Key) -> Tensor:
        """Each row's bin in a smooth term."""
        return self.occupied[key].of_cell.index_select(0, piece.cells[key])

    def row_sum(self, piece: Piece) -> RowSum:
        designs = {}
        for part in (part for part in self.predictors if part in self.template.designs):
            columns = [
                Columns.of(self._tables[part, j], self.index(piece, (part, j)))
                if (part, j) in piece.cells
                else term.columns(piece.rows)
                for j, term in enumerate(self.predictors[part].terms)
            ]
            offset = self.predictors[part].offset(piece.rows)
            offset = offset + piece.within[part] if part in piece.within else offset
            designs[part] = DesignMatrix.of(columns, offset)
        likelihood, own = self._outcomes(piece)
        weights = real(piece.rows.weights)
        return replace(self.template, likelihood=likelihood, designs=designs | own, weights=weights)

    def _outcomes(self, piece: Piece) -> tuple[Likelihood, dict[str, DesignMatrix]]:
        if (index := piece.index) is None:
            likelihood, own = piece.outcomes
            return self._as_for_all(likelihood, own["first"].offset if own else None), own
        family, few = self.family, self._rounded(piece.outcomes, piece.bounds)
        assert isinstance(family, Transformation)
        u = family.flow.standardise(Bounds.of(few.outcomes).points["first"])
        likelihood = self._as_for_all(family.likelihood(few), u)
        designs = flow_designs(family.flow, family.flow_terms, False, few, exact=True)
        own = {name: design.repeated(index) for name, design in designs.items()}
        return likelihood.map(lambda values: values.index_select(0, index)), own

    def _rounded(self, few: Dataset, cells: dict[str, Tensor]) -> Dataset:
        changed, response = {}, few.outcomes
        for name, bound in ("lower", "first"), ("upper", "first"), ("entry", "entry"):
            if bound in cells:
                y, means = getattr(response, name), self.occupied[FAMILY_PARAMS].means(cells[bound])
                changed[name] = np.where(np.isfinite(y), means, y)
        return replace(few, response=replace(response, **changed))

    def _as_for_all(self, likelihood: Likelihood, u: Tensor | None) -> Likelihood:
        """With what a likelihood takes from all the rows."""
        if not (
            isinstance(likelihood, Censored) and isinstance(self.template.likelihood, Censored)
        ):
            return likelihood
        rounding = None
        if self.rounding is not None and u is not None:
            values, variances = self.rounding
            nearest = torch.bucketize(u.contiguous(), (values[1:] + values[:-1]) / 2)
            rounding = variances[nearest] * (likelihood.kind == EXACT)
        return replace(likelihood, rounding=rounding, share=self.template.likelihood.share)
