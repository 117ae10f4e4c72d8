"""A variable's spread of values, which decides where hidden units, knots and bins go."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from drift_formula.engine.device import REAL, real

LEVELS = np.linspace(0, 1, 129)
END = 1 / 32  # the share of a ruler that sets its pace beyond each end


def tally(values: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct values, in order, and the weight of each."""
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
    """The standardised variable u = (x - centre) / spread, and a ruler along it.

    ``marks`` is u at equal steps of a scale halfway between quantile and linear spacing, so that
    both dense and sparse regions get their share. The linear half turns logarithmic far out, so
    that one outlier does not take it all. With a ``period``, u is the fraction of the cycle.
    """

    centre: float
    spread: float
    marks: Tensor
    period: float | None = None

    @classmethod
    def of(cls, distinct: np.ndarray, weights: np.ndarray) -> "QuantileScale":
        """From a `tally`."""
        if len(distinct) < 2:
            return cls(float(distinct[0]), 1.0, real(0 * LEVELS))
        ranks = (np.cumsum(weights) - weights / 2) / weights.sum()
        low, centre, high = np.interp([0.1, 0.5, 0.9], ranks, distinct)
        spread = (high - low) / 2 or (distinct[-1] - distinct[0]) / 2
        stretched = np.arcsinh((distinct - centre) / (2 * spread))
        ruler = sum((s - s[0]) / (s[-1] - s[0]) for s in (ranks, stretched)) / 2
        marks = 2 * np.sinh(np.interp(LEVELS, ruler, stretched))
        return cls(float(centre), float(spread), real(marks))

    @classmethod
    def cyclic(cls, start: float, period: float) -> "QuantileScale":
        return cls(start, period, real(LEVELS.copy()), period)

    @classmethod
    def even(cls, centre: float, spread: float, low: float, high: float) -> "QuantileScale":
        """A linear ruler from u = ``low`` to ``high``."""
        return cls(centre, spread, real(np.linspace(low, high, len(LEVELS))))

    @property
    def levels(self) -> np.ndarray:
        """Each mark's position along the ruler."""
        return np.linspace(0, 1, len(self.marks))

    @property
    def ends(self) -> tuple[float, float]:
        return float(self.marks[0]), float(self.marks[-1])

    def standardise(self, x: Tensor) -> Tensor:
        u = (x - self.centre) / self.spread
        return u if self.period is None else u.remainder(1.0)

    def at(self, levels: Tensor) -> Tensor:
        """u at positions along the ruler, which runs from 0 to 1 and continues at its end pace."""
        ruler = self.levels, self.marks.numpy()
        inside = real(np.interp(levels.numpy(), *ruler))
        below, _, above = np.diff(np.interp([0, END, 1 - END, 1], *ruler)) / END
        return inside + below * levels.clamp(max=0) + above * (levels - 1).clamp(min=0)

    def position(self, u: Tensor) -> Tensor:
        """The inverse of `at`, held within 0 and 1."""
        return real(np.interp(u.numpy(), self.marks.numpy(), self.levels))

    def place(self, count: int, beyond: float = -0.5) -> tuple[Tensor, Tensor]:
        """Centres at equal steps of the ruler, the outermost ``beyond`` steps past its ends, and
        the length of the step at each."""
        step = 1 / (count - 1 - 2 * beyond)
        levels = (torch.arange(count, dtype=self.marks.dtype) - beyond) * step
        lengths = self.at(levels + step / 2) - self.at(levels - step / 2)
        return self.at(levels), lengths.clamp(min=1e-12)


EXACT_ROWS = 20_000  # up to this many, every row is its own bin


def bin_codes(
    u: Tensor, spacing: QuantileScale, count: int, distinct: Tensor | None = None
) -> Tensor:
    """Each value's bin among ``count`` along the ruler, or among the ``distinct`` if as few."""
    if distinct is not None and len(distinct) <= count:
        edges = (distinct[1:] + distinct[:-1]) / 2
    else:
        # The odd fraction keeps edges off regularly spaced values, where rounding would decide.
        edges = spacing.at((torch.arange(1, count, dtype=REAL) + 0.0137) / count)
    return torch.bucketize(u.contiguous(), edges)


@dataclass(frozen=True)
class Bins:
    """``points`` has each bin's weighted mean, and ``index`` each row's bin, if not its own."""

    points: Tensor
    weights: Tensor
    index: Tensor | None = None

    @classmethod
    def of(cls, values: Sequence[Tensor], weights: Tensor, codes: Sequence[Tensor]) -> "Bins":
        """A bin for each combination of codes that occurs."""
        index = occupied(codes)
        totals = torch.bincount(index, weights)
        means = [torch.bincount(index, weights * column) / totals for column in values]
        return cls(torch.stack(means, 1), totals, index)

    def total(self, values: Tensor) -> Tensor:
        """Sums by bin. A row whose index is past the last bin belongs to none."""
        count = len(self.weights)
        return values if self.index is None else torch.bincount(self.index, values, count)[:count]

    def coarser(self, spacings: Sequence[QuantileScale], count: int) -> "Bins":
        """These bins as the rows of others, at most ``count`` along each axis."""
        columns = self.points.unbind(1)
        codes = [bin_codes(u, a, count, u.unique()) for u, a in zip(columns, spacings, strict=True)]
        return Bins.of(columns, self.weights, codes)


def occupied(codes: Sequence[Tensor]) -> Tensor:
    """The combinations of codes, numbered in order without gaps."""
    index = torch.zeros((), dtype=torch.int64)
    for code in codes:
        combined = torch.add(code, index, alpha=int(code.max()) + 1)
        index = ((torch.bincount(combined) > 0).cumsum(0) - 1).index_select(0, combined)
    return index
