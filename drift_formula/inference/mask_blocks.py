"""The mask of a surface in blocks of cells: what its plot shows, and all that a file keeps."""

import numpy as np

_BLOCK = 4  # cells along each side, about the least margin that a plot leaves around a row


def in_blocks(mask: np.ndarray) -> np.ndarray:
    """A mask that marks the middle cell of each block in which this one marks any.

    The first two axes are those of the surface.
    """
    count, middle = len(mask) // _BLOCK, slice(_BLOCK // 2, None, _BLOCK)
    found = np.zeros_like(mask)
    found[middle, middle] = mask.reshape(count, _BLOCK, count, _BLOCK, *mask.shape[2:]).any((1, 3))
    return found
