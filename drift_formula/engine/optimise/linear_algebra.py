"""Symmetric systems, as the optimiser and the tests of terms need them."""

import math
from collections.abc import Callable

import numpy as np
import torch
from scipy.linalg import lapack
from torch import Tensor


def cholesky(matrix: Tensor) -> tuple[Tensor, bool]:
    """A Cholesky factor, damped if need be, and whether the matrix was positive definite."""
    factor, failed = torch.linalg.cholesky_ex(matrix)
    definite, damping = not failed, 1e-12
    size = matrix.diagonal().abs().clamp(min=1e-12)
    while failed and damping < 1e8:
        factor, failed = torch.linalg.cholesky_ex(matrix + torch.diag(damping * size))
        damping *= 30
    return (torch.diag(size.sqrt()) if failed else factor), definite


def factored(build: Callable[[], Tensor]) -> tuple[Tensor, bool]:
    """`cholesky` of a new matrix, which the factor overwrites. It is built again if that fails."""
    # LAPACK works on the transpose, which lies column by column, without a copy.
    factor = build().T
    failed = torch.zeros((), dtype=torch.int32, device=factor.device)
    torch.linalg.cholesky_ex(factor, out=(factor, failed))
    return cholesky(build()) if failed else (factor, True)


def ridged(matrix: Tensor, ridge: Tensor) -> Tensor:
    total = matrix.clone()
    total.diagonal().add_(ridge)
    return total


def absolute(matrix: Tensor) -> Tensor:
    """The matrix with its negative curvatures turned positive, on the scale of its diagonal."""
    sizes = matrix.diagonal().abs().sqrt()
    scaled = matrix / sizes.where(sizes > 0, 1.0) / sizes.where(sizes > 0, 1.0)[:, None]
    ridge = 1e-10 * torch.diag(torch.ones_like(sizes))
    if not matrix.isfinite().all() or not torch.linalg.cholesky_ex(scaled + ridge)[1]:
        return matrix.clone()
    values, vectors = torch.linalg.eigh(scaled)
    return (vectors * values.abs() @ vectors.T) * sizes * sizes[:, None]


def solve(factor: Tensor, vector: Tensor) -> Tensor:
    half = torch.linalg.solve_triangular(factor, vector[:, None], upper=False)
    return torch.linalg.solve_triangular(factor.T, half, upper=True)[:, 0]


def restrict(matrix: Tensor, free: Tensor) -> Tensor:
    """The matrix, changed in place to the identity's rows and columns where not ``free``."""
    held = (~free).nonzero()[:, 0]
    matrix.index_fill_(0, held, 0.0).index_fill_(1, held, 0.0).diagonal().add_(1.0 * ~free)
    return matrix


def inverse(factor: Tensor, free: Tensor) -> Tensor:
    """The inverse of a restricted matrix from its factor, and zero where not ``free``."""
    matrix = torch.cholesky_inverse(factor)
    matrix.diagonal().mul_(free)
    return matrix


def step_in_errors(covariance: Tensor, gradient: Tensor) -> Tensor:
    """By how many of its standard errors one Newton step moves each parameter."""
    return (covariance @ gradient / covariance.diagonal().sqrt()).nan_to_num().abs()


def profiled(matrix: Tensor, kept: Tensor, others: Tensor, ridge: Tensor) -> tuple[Tensor, Tensor]:
    """The information on ``kept`` once ``others`` are fitted under a ridge, and the regression
    of the first on the second."""
    factor = cholesky(matrix[others][:, others] + torch.diag(ridge[others]))[0]
    shared = torch.linalg.solve_triangular(factor, matrix[others][:, kept], upper=False)
    regression = torch.linalg.solve_triangular(factor.T, shared, upper=True)
    return matrix[kept][:, kept].addmm_(shared.T, shared, alpha=-1), regression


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
