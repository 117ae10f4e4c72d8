"""Bins that are fixed in advance, so that separate partitions of the rows can share them."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from drift_formula.engine.design.quantile_scale import Bins, QuantileScale, bin_codes
from drift_formula.engine.device import real


@dataclass(frozen=True)
class Grid:
    """A grid with ``count`` cells along the quantile scale of each variable.

    A variable with no more ``distinct`` values than that gets a cell for each value instead.
    """

    scales: tuple[QuantileScale, ...]
    count: int
    distinct: tuple[Tensor | None, ...]

    @classmethod
    def of(cls, scales: list[QuantileScale], count: int, points: Tensor) -> "Grid":
        """Return the grid for rows of which ``points`` are a standardised subsample."""
        seen = (u.unique() for u in points.T)
        return cls(tuple(scales), count, tuple(u if len(u) <= count else None for u in seen))

    @property
    def size(self) -> int:
        """The number of cells. As a cell number, it marks a row that belongs to no cell."""
        return int(self.count ** len(self.scales))

    def cells(self, points: Tensor) -> Tensor:
        """Return the cell of each point."""
        cells = torch.zeros((), dtype=torch.int64)
        for u, scale, few in zip(points.T, self.scales, self.distinct, strict=True):
            cells = cells * self.count + bin_codes(u, scale, self.count, few)
        return cells

    def sums(self, cells: Tensor, points: Tensor, weights: Tensor) -> np.ndarray:
        """Return a row with each cell's weight, and one with its weighted sum of each variable."""
        each = [weights, *(weights * u for u in points.T)]
        return torch.stack([torch.bincount(cells, v, self.size)[: self.size] for v in each]).numpy()


@dataclass(frozen=True)
class OccupiedCells:
    """The cells of a grid that contain rows, as ``bins`` located at the mean of those rows.

    ``of_cell`` maps each cell to its bin, and an empty cell to one past the last bin.
    """

    bins: Bins
    of_cell: Tensor

    @classmethod
    def of(cls, sums: np.ndarray) -> "OccupiedCells":
        """Return the occupied cells, given the total of `Grid.sums` over all partitions."""
        used = np.flatnonzero(sums[0])
        of_cell = torch.full((sums.shape[1] + 1,), len(used))
        of_cell[used] = torch.arange(len(used))
        return cls(Bins(real((sums[1:, used] / sums[0, used]).T), real(sums[0, used])), of_cell)

    def means(self, cells: Tensor) -> np.ndarray:
        """Return the mean of the first variable in each of these cells."""
        return torch.nn.functional.pad(self.bins.points[:, 0], (0, 1))[self.of_cell[cells]].numpy()
