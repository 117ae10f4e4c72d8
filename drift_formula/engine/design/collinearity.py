"""Which columns are combinations of those before them."""

import math

import numpy as np
from scipy.linalg import lapack

# A column is aliased if those before it leave less than this share of its length. The first is R's
# in lm. A Gram matrix has half the digits of its columns, so the second is coarser.
TOLERANCE = 1e-7
GRAM_TOLERANCE = 5e-6
_CLEAR = 1e-3  # a share so far above that, that no rounding in the Gram matrix explains it


def independent(
    columns: np.ndarray, tolerance: float = TOLERANCE, rounding: np.ndarray | float = 0.0
) -> np.ndarray:
    """False for each aliased column. ``rounding`` is the length of the error that each may hold.

    Any matrix with the same Gram matrix, such as a triangular factor, may stand for the columns.
    """
    least = tolerance * np.linalg.norm(columns, axis=0) + rounding
    triangle = np.asarray(np.linalg.qr(columns, mode="r"))
    kept, rank = np.zeros(len(least), dtype=bool), 0
    for j in range(len(kept)):
        # Each dropped column leaves a row unused, which a Householder reflection folds in.
        rest = triangle[rank : j + 1, j:]
        if (length := np.linalg.norm(rest[:, 0])) > least[j]:
            normal = rest[:, 0].copy()
            normal[0] += math.copysign(length, normal[0])
            rest -= np.outer(normal, normal @ rest * (2 / (normal @ normal)))
            kept[j], rank = True, rank + 1
    return kept


def independent_by_gram(gram: np.ndarray) -> np.ndarray:
    """`independent`, given the mean products of columns whose size is about 1, or 0."""
    sizes = np.sqrt(gram.diagonal())
    sizes = np.where(sizes > 1e-13, sizes, np.inf)
    # As a rule every column is far from those before it, which a plain factorisation shows.
    scaled = gram / sizes
    scaled /= sizes[:, None]
    factor, failed = lapack.dpotrf(scaled.T, overwrite_a=True, clean=False)
    if not failed and (factor.diagonal() > _CLEAR).all():
        return np.ones(len(gram), dtype=bool)
    factor, order, rank, _ = lapack.dpstrf(gram / sizes / sizes[:, None], tol=1e-13)
    return independent(np.triu(factor[:rank])[:, np.argsort(order)], GRAM_TOLERANCE)
