"""A variable's spread of values, which decides where hidden units, knots and bins go."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from drift_formula.engine.device import real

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
