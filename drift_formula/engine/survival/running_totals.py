"""Sums over risk sets as running totals, where no row enters after its stratum has begun."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from drift_formula.engine.design.matrix import Columns
from drift_formula.engine.device import whole


@dataclass(frozen=True)
class Runs:
    """Ranges of sets, each from the start of a run of sets to a place within it.

    ``rows`` gives each row's last set. ``grids`` has the sets of each run in a row, padded with
    ``count``, and runs of like length together. A total never passes from one run to the next, so
    none has to be subtracted. Without ``grids``, one run has every set.
    """

    rows: Columns
    count: int
    grids: tuple[Tensor, ...] | None

    @classmethod
    def of(cls, first: np.ndarray, after: np.ndarray, count: int) -> "Runs | None":
        """None if a range begins inside another that began earlier."""
        used, ends = first < after, np.zeros(count + 1, dtype=np.int64)
        np.maximum.at(ends, first[used], after[used])
        starts = np.flatnonzero(ends)
        if (ends[starts[:-1]] > starts[1:]).any():
            return None
        rows = Columns.dummies(whole(np.where(used, after - 1, -1)), count)
        lengths, grids = ends[starts] - starts, []
        if lengths.tolist() == [count]:
            return cls(rows, count, None)
        sizes = np.frexp(lengths - 1)[1]
        for like in (sizes == size for size in np.unique(sizes[lengths > 1])):
            steps = np.arange(lengths[like].max())
            sets = np.where(steps < lengths[like, None], starts[like, None] + steps, count)
            grids.append(whole(sets))
        return cls(rows, count, tuple(grids))

    def to(self, device: torch.device) -> "Runs":
        grids = None if self.grids is None else tuple(grid.to(device) for grid in self.grids)
        return Runs(self.rows.to(device), self.count, grids)

    def _within_runs(self, by_set: Tensor, backwards: bool) -> Tensor:
        """Running totals, with a last row of zeros."""

        def running(values: Tensor) -> Tensor:
            return values.flip(-1).cumsum_(-1).flip(-1) if backwards else values.cumsum_(-1)

        totals = pad(by_set.T, (0, 1)).contiguous()
        totals = running(totals) if self.grids is None else totals
        for grid in self.grids or ():
            places = grid.flatten().expand(len(totals), -1)
            sums = running(totals.gather(1, places).unflatten(1, grid.shape))
            totals.scatter_(1, places, sums.flatten(1))[:, -1] = 0
        totals[:, -1] = 0
        return totals.T

    def to_sets(self, by_range: Tensor) -> Tensor:
        """For each set, the sum of these rows over the ranges that hold it."""
        if self.grids is not None and not self.grids:
            return by_range
        return self._within_runs(by_range, True)[:-1]

    def to_rows(self, by_set: Tensor) -> Columns:
        """For each row, the sum of these rows over its sets."""
        return Columns.of(self._within_runs(by_set, False).contiguous(), self.rows.index)


def picked(table: Tensor, rows: Tensor) -> Tensor:
    """``table[rows]``, by the way that is quick for how the table lies."""
    if table.stride(0) == 1:
        return table.T.gather(1, rows.expand(table.shape[1], -1)).T
    return table.index_select(0, rows)
