"""Quantile-based placement of knots and hidden units along a covariate, and binning of rows.

The covariate itself is only standardised. It is not replaced by its ranks.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from drift_formula.engine.device import REAL, real

POSITIONS = np.linspace(0, 1, 129)  # the positions at which a quantile scale is tabulated
_TAIL = 1 / 32  # extrapolation uses the average slope over this fraction of the scale at each end
EXACT_ROWS = 20_000  # up to this many observations, covariates are not binned
# An arbitrary fraction of a bin, which keeps its edges off regularly spaced values. On an edge,
# rounding error would decide the bin.
EDGE_OFFSET = 0.0137
_CELLS = 2**15  # of a lookup table that stays in the cache


def tally(values: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted distinct values, and the total weight of each."""
    if weights.min() == weights.max():
        distinct, counts = np.unique(values, return_counts=True)
        return distinct, counts * weights[0]
    low, high = values.min(), values.max()
    if high - low < len(values) and (values == np.floor(values)).all():  # counted without sorting
        codes = (values - low).astype(np.int64)
        seen = np.flatnonzero(np.bincount(codes))
        return low + seen.astype(values.dtype), np.bincount(codes, weights)[seen]
    distinct, index = np.unique(values, return_inverse=True)
    return distinct, np.bincount(index, weights)


@dataclass(frozen=True)
class QuantileScale:
    """A standardised covariate u = (x - centre) / spread, and a map from [0, 1] onto its range.

    The position of a value in [0, 1] is the mean of its quantile rank and its position on a linear
    scale, so equal steps cover both dense and sparse regions. The linear scale turns logarithmic in
    the tails (it is an asinh), so that one outlier does not compress all the other values.

    Attributes
    ----------
    knots
        The values of u at equally spaced positions, which are interpolated linearly. These are not
        the knots of a spline, which `place` returns.
    period
        For a cyclic covariate, its period. Then u is the fraction of the cycle.
    """

    centre: float
    spread: float
    knots: Tensor
    period: float | None = None

    @classmethod
    def of(cls, distinct: np.ndarray, weights: np.ndarray) -> "QuantileScale":
        """Return the scale of a covariate from its `tally`."""
        if len(distinct) < 2:
            return cls(float(distinct[0]), 1.0, real(0 * POSITIONS))
        ranks = (np.cumsum(weights) - weights / 2) / weights.sum()
        low, centre, high = np.interp([0.1, 0.5, 0.9], ranks, distinct)
        spread = (high - low) / 2 or (distinct[-1] - distinct[0]) / 2
        stretched = np.arcsinh((distinct - centre) / (2 * spread))
        positions = sum((s - s[0]) / (s[-1] - s[0]) for s in (ranks, stretched)) / 2
        knots = 2 * np.sinh(np.interp(POSITIONS, positions, stretched))
        return cls(float(centre), float(spread), real(knots))

    @classmethod
    def cyclic(cls, start: float, period: float) -> "QuantileScale":
        return cls(start, period, real(POSITIONS.copy()), period)

    @classmethod
    def linear(cls, centre: float, spread: float, low: float, high: float) -> "QuantileScale":
        """Return a linear scale from u = ``low`` to u = ``high``."""
        return cls(centre, spread, real(np.linspace(low, high, len(POSITIONS))))

    @property
    def positions(self) -> np.ndarray:
        """The positions in [0, 1] at which the scale is tabulated."""
        return np.arange(len(self.knots)) / (len(self.knots) - 1)

    @property
    def ends(self) -> tuple[float, float]:
        return float(self.knots[0]), float(self.knots[-1])

    def standardise(self, x: Tensor) -> Tensor:
        u = (x - self.centre) / self.spread
        return u if self.period is None else u.remainder(1.0)

    def at(self, positions: Tensor) -> Tensor:
        """Return u at these positions, extrapolating linearly outside [0, 1]."""
        table, at = (self.positions, self.knots.numpy()), positions.numpy()
        below, _, above = np.diff(np.interp([0, _TAIL, 1 - _TAIL, 1], *table)) / _TAIL
        beyond = below * np.minimum(at, 0) + above * np.maximum(at - 1, 0)
        return real(np.interp(at, *table) + beyond)

    def position(self, u: Tensor) -> Tensor:
        """Return the inverse of `at`, clipped to [0, 1]."""
        return real(np.interp(u.numpy(), self.knots.numpy(), self.positions))

    def place(self, count: int, beyond: float = -0.5) -> tuple[Tensor, Tensor]:
        """Return ``count`` centres at equally spaced positions, and the step in u around each.

        The outermost centres lie ``beyond`` steps outside the range. The default, -0.5, puts them
        half a step inside it.
        """
        step = 1 / (count - 1 - 2 * beyond)
        positions = (torch.arange(count, dtype=self.knots.dtype) - beyond) * step
        low, centres, high = self.at(positions + step * real([[-0.5], [0.0], [0.5]]))
        return centres.clone(), (high - low).clamp(min=1e-12)


def bin_codes(
    u: Tensor, quantile_scale: QuantileScale, count: int, distinct: Tensor | None = None
) -> Tensor:
    """Return each value's bin, among ``count`` equal steps of the quantile scale.

    If there are no more than ``count`` ``distinct`` values, each has its own bin.
    """
    if distinct is not None and len(distinct) <= count:
        edges = (distinct[1:] + distinct[:-1]) / 2
    else:
        edges = quantile_scale.at((torch.arange(1, count, dtype=REAL) + EDGE_OFFSET) / count)
    return count_below(edges, u.contiguous())


def count_below(edges: Tensor, values: Tensor) -> Tensor:
    """Return the number of edges below each value, as ``torch.bucketize`` does.

    For many values, a lookup in an even grid is several times as fast. A binary search is needed
    only for a value whose cell of the grid holds an edge.
    """
    if len(values) < _CELLS or len(edges) < 2 or not 0 < edges[-1] - edges[0] < np.inf:
        return torch.bucketize(values, edges)

    def cells(x: Tensor) -> Tensor:
        places = (x - edges[0]).div_((edges[-1] - edges[0]) / (_CELLS - 1))
        return places.nan_to_num_(_CELLS).clamp_(0, _CELLS - 1).long()

    held = torch.bincount(cells(edges), minlength=_CELLS)
    found = held.cumsum(0).masked_fill_(held > 0, -1).index_select(0, cells(values))
    unsure = (found < 0).nonzero()[:, 0]
    return found.index_copy_(0, unsure, torch.bucketize(values[unsure], edges))


@dataclass(frozen=True)
class Bins:
    """Observations grouped into bins, so that the cost of a basis does not grow with their number.

    ``points`` has each bin's weighted mean. ``index`` has each observation's bin, and is None if
    each has its own.
    """

    points: Tensor
    weights: Tensor
    index: Tensor | None = None

    @classmethod
    def of(cls, values: Sequence[Tensor], weights: Tensor, codes: Sequence[Tensor]) -> "Bins":
        """Return a bin for each combination of codes that occurs."""
        index = occupied(codes)
        totals = torch.bincount(index, weights)
        means = [torch.bincount(index, weights * column) / totals for column in values]
        return cls(torch.stack(means, 1), totals, index)

    def total(self, values: Tensor) -> Tensor:
        """Return the sum in each bin, ignoring observations whose index is past the last bin."""
        count = len(self.weights)
        return values if self.index is None else torch.bincount(self.index, values, count)[:count]

    def coarser(self, quantile_scales: Sequence[QuantileScale], count: int) -> "Bins":
        """Return these bins grouped into at most ``count`` bins along each axis."""
        columns = self.points.unbind(1)
        codes = [
            bin_codes(u, a, count, u.unique())
            for u, a in zip(columns, quantile_scales, strict=True)
        ]
        return Bins.of(columns, self.weights, codes)


def occupied(codes: Sequence[Tensor]) -> Tensor:
    """Return each row's combination of codes, numbered consecutively in sorted order."""
    index = torch.zeros((), dtype=torch.int64)
    for code in codes:
        combined = torch.add(code, index, alpha=int(code.max()) + 1)
        index = ((torch.bincount(combined) > 0).cumsum(0) - 1).index_select(0, combined)
    return index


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
        for u, scale, distinct_values in zip(points.T, self.scales, self.distinct, strict=True):
            cells = cells * self.count + bin_codes(u, scale, self.count, distinct_values)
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
