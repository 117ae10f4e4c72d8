"""How a transformation model keeps the responses of one partition of a Dask frame."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from drift_formula.data.dataset import Dataset, Response, distinct_rows
from drift_formula.engine.design.matrix import DesignMatrix
from drift_formula.engine.design.quantile_scale import Grid, OccupiedCells, QuantileScale, tally
from drift_formula.engine.device import real, whole
from drift_formula.engine.row_sum import Likelihood
from drift_formula.families.response_storage import ResponseStorage, Ties
from drift_formula.families.transformation.flow_design import (
    flow_bins,
    may_round,
    rounding_variance,
)
from drift_formula.families.transformation.likelihood import EXACT, Bounds, Censored

if TYPE_CHECKING:
    from drift_formula.families.transformation.family import Transformation


@dataclass(frozen=True)
class FixedFlowStorage(ResponseStorage):
    """The storage for a flow without parameters, which is just the standardised response.

    Attributes
    ----------
    share : float
        The degrees-of-freedom correction of `Censored`, for all rows.
    rounding : pair of Tensor, optional
        The standardised distinct values, and the variance of each one's rounding error.
    """

    family: "Transformation"
    share: float = 1.0
    rounding: tuple[Tensor, Tensor] | None = None

    def for_all_rows(
        self, sums: np.ndarray | None, likelihood: Likelihood, ties: Ties | None
    ) -> "FixedFlowStorage":
        assert isinstance(likelihood, Censored)
        rounding = None if ties is None else self._rounding_by_value(*ties)
        return replace(self, share=likelihood.share, rounding=rounding)

    def restore(self, stored: Any) -> tuple[Likelihood, dict[str, DesignMatrix]]:
        likelihood, designs = stored
        return self._corrected(likelihood, designs["first"].offset), designs

    def _rounding_by_value(
        self, y: np.ndarray, weights: np.ndarray
    ) -> tuple[Tensor, Tensor] | None:
        response = Response.uncensored(y)
        rows = Dataset(pd.RangeIndex(0), np.arange(len(y)), weights, {}, {}, response)
        variances = rounding_variance(self.family.flow, Bounds.of(response), rows)
        return None if variances is None else (self.family.flow.standardise(real(y)), variances)

    def _corrected(self, likelihood: Censored, u: Tensor) -> Censored:
        """Return the likelihood of the standardised values u, with the corrections of all rows."""
        rounding = None
        if self.rounding is not None:
            values, variances = self.rounding
            nearest = torch.bucketize(u.contiguous(), (values[1:] + values[:-1]) / 2)
            rounding = variances[nearest] * (likelihood.kind == EXACT)
        return replace(likelihood, rounding=rounding, share=self.share)


@dataclass(frozen=True)
class EstimatedFlowStorage(FixedFlowStorage):
    """The storage for an estimated flow. It keeps each distinct response once, with an index.

    Attributes
    ----------
    grid : Grid, optional
        If the response can be binned, the grid to whose cells it is rounded.
    occupied : OccupiedCells, optional
        The mean response in each of those cells, over all partitions.
    """

    grid: Grid | None = None
    occupied: OccupiedCells | None = None

    @classmethod
    def of(cls, family: "Transformation", subsample: Dataset) -> "EstimatedFlowStorage":
        bounds = Bounds.of(family.as_fitted(subsample)[0].outcomes)
        if not may_round(family.flow, family.flow_terms, bounds, subsample):
            return cls(family)
        u = family.flow.standardise(torch.cat([*bounds.points.values()]))
        scale = QuantileScale.of(*tally(u.numpy(), np.tile(subsample.weights, len(bounds.points))))
        grid = Grid.of([scale], flow_bins(family.flow_terms), scale.standardise(u)[:, None])
        return cls(family, grid=grid)

    @property
    def basis_by_row(self) -> bool:
        return self.grid is None and not self.family.support.discrete

    def store(self, rows: Dataset) -> tuple[Any, np.ndarray | None]:
        terms, bounds, weights = (
            self.family.flow_terms,
            Bounds.of(rows.outcomes),
            real(rows.weights),
        )
        cells, sums = {}, None
        if (grid := self.grid) is not None:
            for name, y in bounds.points.items():
                u = grid.scales[0].standardise(self.family.flow.standardise(y))
                cells[name] = grid.cells(u[:, None])
                used = weights * bounds.truncated if name == "entry" else weights
                found = grid.sums(cells[name], y[:, None], used)
                sums = found if sums is None else sums + found
        strata = [term.codes(rows) for term in terms]
        keys = [bounds.kind, bounds.truncated, *strata, *(cells or bounds.points).values()]
        chosen, codes = distinct_rows((key.numpy() for key in keys), len(rows), sort=False)
        index = whole(codes)
        distinct = replace(
            rows,
            index=pd.RangeIndex(0),
            kept=np.zeros(len(rows), dtype=np.uint8),
            variables={x: rows.variables[x] for term in terms for x in term.arguments},  # type: ignore[attr-defined]
            linear={},
        ).take(chosen)
        return (distinct, {name: each[chosen] for name, each in cells.items()}, index), sums

    def for_all_rows(
        self, sums: np.ndarray | None, likelihood: Likelihood, ties: Ties | None
    ) -> FixedFlowStorage:
        storage = self if sums is None else replace(self, occupied=OccupiedCells.of(sums))
        return FixedFlowStorage.for_all_rows(storage, sums, likelihood, ties)

    def restore(self, stored: Any) -> tuple[Likelihood, dict[str, DesignMatrix]]:
        family, (distinct, cells, index) = self.family, stored
        distinct = family.as_fitted(self._at_cell_means(distinct, cells))[0]
        u = family.flow.standardise(Bounds.of(distinct.outcomes).points["first"])
        likelihood = self._corrected(family.likelihood(distinct), u)
        designs = family.designs(distinct, exact=True)
        return (
            likelihood.map(lambda values: values.index_select(0, index)),
            {name: design.repeated(index) for name, design in designs.items()},
        )

    def _at_cell_means(self, rows: Dataset, cells: dict[str, Tensor]) -> Dataset:
        """Return the rows with each finite bound replaced by the mean of its cell."""
        changed, response = {}, rows.outcomes
        for name, bound in ("lower", "first"), ("upper", "first"), ("entry", "entry"):
            if self.occupied is not None and bound in cells:
                y = getattr(response, name)
                changed[name] = np.where(np.isfinite(y), self.occupied.means(cells[bound]), y)
        return replace(rows, response=replace(response, **changed))
