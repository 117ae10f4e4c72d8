"""Summaries of bounded size that can be added up in any order with the same result."""

from dataclasses import dataclass

import numpy as np

# Rounding to so many cells moves a quantile, a variance or a polynomial's moments by far less than
# the standard error of a billion rows.
CELLS = 2**15


@dataclass(frozen=True)
class Range:
    """The smallest and the largest of some values."""

    low: float
    high: float

    @classmethod
    def of(cls, values: np.ndarray) -> "Range":
        return cls(float(values.min(initial=np.inf)), float(values.max(initial=-np.inf)))

    def __add__(self, other: "Range") -> "Range":
        return Range(min(self.low, other.low), max(self.high, other.high))


@dataclass(frozen=True)
class Tally:
    """The distinct values of a variable, or if those are too many, their means within cells.

    Attributes
    ----------
    keys : ndarray
        The leading bits that the values of each cell share, in increasing order.
    sums : ndarray
        Three rows, with each cell's count, its weight, and the sum of its values.
    shift : int
        The number of trailing bits in which the values of a cell may differ.
    """

    keys: np.ndarray
    sums: np.ndarray
    shift: int = 0

    @classmethod
    def of(cls, values: np.ndarray, weights: np.ndarray) -> "Tally":
        keys = _in_order((values + 0.0).view(np.int64))
        return cls(keys, np.stack([np.ones(len(values)), weights, values]))._merged()

    def __add__(self, other: "Tally") -> "Tally":
        shift = max(self.shift, other.shift)
        keys = np.concatenate([each.keys >> (shift - each.shift) for each in (self, other)])
        return Tally(keys, np.hstack([self.sums, other.sums]), shift)._merged()

    def _merged(self) -> "Tally":
        order = np.argsort(self.keys)
        keys, more = self.keys[order], 0
        differences = (keys[1:] ^ keys[:-1]).view(np.uint64)
        if len(differences) >= CELLS:
            more = int(np.partition(differences, -CELLS)[-CELLS]).bit_length()
        starts = np.flatnonzero(np.append(True, differences >> np.uint64(more))[: len(keys)])
        sums = np.add.reduceat(self.sums[:, order], starts, axis=1) if len(keys) else self.sums
        return Tally(keys[starts] >> more, sums, self.shift + more)

    @property
    def values(self) -> np.ndarray:
        return self.sums[2] / self.counts if self.shift else _in_order(self.keys).view(float)

    @property
    def counts(self) -> np.ndarray:
        return self.sums[0]

    @property
    def weights(self) -> np.ndarray:
        return self.sums[1]


# The tally of each variable of a surface, by all its variables and that one.
Tallies = dict[tuple[tuple[str, ...], str], Tally]


def _in_order(bits: np.ndarray) -> np.ndarray:
    """Map the bits of floats to integers in the same order. The map is its own inverse."""
    return bits ^ ((bits >> 63) & np.iinfo(np.int64).max)


@dataclass(frozen=True)
class Frequent:
    """The Misra-Gries summary of the most frequent keys, with at ``most`` so many counters.

    Each count is too small by at most ``slack``, and a key without a counter has no more rows than
    that.
    """

    keys: np.ndarray
    counts: np.ndarray
    most: int
    slack: float = 0.0

    def __add__(self, other: "Frequent") -> "Frequent":
        keys, index = np.unique(np.append(self.keys, other.keys), return_inverse=True)
        counts = np.bincount(index, np.append(self.counts, other.counts), len(keys))
        return Frequent(keys, counts, self.most, self.slack + other.slack).pruned()

    def pruned(self) -> "Frequent":
        if len(self.keys) <= self.most:
            return self
        cut = np.partition(self.counts, -self.most - 1)[-self.most - 1]
        over = self.counts > cut
        return Frequent(self.keys[over], self.counts[over] - cut, self.most, self.slack + cut)

    def candidates(self, least: float) -> np.ndarray:
        """Return the keys that may have more rows than this."""
        return self.keys[self.counts + self.slack > least]
