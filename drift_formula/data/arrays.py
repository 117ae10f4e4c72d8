"""A column that holds an array in each row, such as an image, a signal or an embedding."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

# Numbers that are stacked at once: 4 MB in single precision, however large the column is.
BATCH_VALUES = 2**20


@dataclass(frozen=True)
class Arrays:
    """``cells`` has each row's array of this ``shape``, or None if it is missing.

    The cells are the caller's own arrays, in their own dtype. They are only ever stacked a batch
    at a time, so a column of images is never copied whole.
    """

    cells: np.ndarray
    shape: tuple[int, ...]

    def __len__(self) -> int:
        return len(self.cells)

    def __getitem__(self, chosen: slice | np.ndarray) -> "Arrays":
        return replace(self, cells=self.cells[chosen])

    @property
    def size(self) -> int:
        """How many numbers each row has."""
        return math.prod(self.shape)

    def missing(self) -> np.ndarray:
        return np.array([cell is None for cell in self.cells], dtype=bool)

    def stacked(self, gap: float = 0) -> np.ndarray:
        """One array of the shape (rows, ...), in which a missing row is filled with ``gap``."""
        if not len(self):
            return np.zeros((0, *self.shape))
        return np.array([np.full(self.shape, gap) if c is None else c for c in self.cells])

    def batches(self) -> Iterator[np.ndarray]:
        """Some rows at a time, stacked."""
        step = max(BATCH_VALUES // self.size, 1)
        for start in range(0, len(self), step):
            yield self[start : start + step].stacked()
