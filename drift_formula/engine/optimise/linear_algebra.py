"""Cholesky factorisations of symmetric matrices, and the detection of collinear columns."""

import math
from collections.abc import Callable

import numpy as np
import torch
from scipy.linalg import lapack
from torch import Tensor

TINY = 1e-300  # the floor under a divisor or the argument of a logarithm that may be exactly 0

# A column is aliased if its residual on the earlier columns is shorter than this fraction of its
# norm. The first value is that of R's lm. A Gram matrix keeps only half the digits of its columns,
# so the second is larger.
TOLERANCE = 1e-7
GRAM_TOLERANCE = 5e-6
_CLEARLY_INDEPENDENT = 1e-3  # a fraction too large to be rounding error in the Gram matrix


def cholesky(matrix: Tensor) -> tuple[Tensor, bool]:
    """Return a lower Cholesky factor, and whether the matrix is positive definite.

    If it is not, growing multiples of its diagonal are added until the factorisation succeeds.
    """
    factor, failed = torch.linalg.cholesky_ex(matrix)
    definite, damping = not failed, 1e-12
    size = matrix.diagonal().abs().clamp(min=1e-12)
    while failed and damping < 1e8:
        factor, failed = torch.linalg.cholesky_ex(matrix + torch.diag(damping * size))
        damping *= 30
    return (torch.diag(size.sqrt()) if failed else factor), definite


def cholesky_in_place(build: Callable[[], Tensor]) -> tuple[Tensor, bool]:
    """Return `cholesky` of ``build()``, factorising in place to save memory.

    ``build`` is called again if the matrix turns out not to be positive definite.
    """
    # The transpose is column-major, so LAPACK needs no copy of it.
    factor = build().T
    failed = torch.zeros((), dtype=torch.int32, device=factor.device)
    torch.linalg.cholesky_ex(factor, out=(factor, failed))
    return cholesky(build()) if failed else (factor, True)


def given_some(covariance: Tensor, held: Tensor) -> Tensor:
    """Return a normal covariance, conditional on the variables that ``held`` marks."""
    factor = cholesky(covariance[held][:, held])[0]
    shared = torch.linalg.solve_triangular(factor, covariance[held], upper=False)
    return (covariance - shared.T @ shared).masked_fill_(held | held[:, None], 0.0)


def with_ridge(matrix: Tensor, ridge: Tensor) -> Tensor:
    """Return a copy of the matrix with the ridge added to its diagonal."""
    total = matrix.clone()
    total.diagonal().add_(ridge)
    return total


def with_absolute_eigenvalues(matrix: Tensor) -> Tensor:
    """Return the matrix with its negative eigenvalues negated, after scaling to unit diagonal."""
    sizes = matrix.diagonal().abs().sqrt()
    scaled = matrix / sizes.where(sizes > 0, 1.0) / sizes.where(sizes > 0, 1.0)[:, None]
    ridge = 1e-10 * torch.diag(torch.ones_like(sizes))
    if not matrix.isfinite().all() or not torch.linalg.cholesky_ex(scaled + ridge)[1]:
        return matrix.clone()
    values, vectors = torch.linalg.eigh(scaled)
    return (vectors * values.abs() @ vectors.T) * sizes * sizes[:, None]


def solve(factor: Tensor, vector: Tensor) -> Tensor:
    """Return the solution x of L L' x = vector, given the Cholesky factor L."""
    half = torch.linalg.solve_triangular(factor, vector[:, None], upper=False)
    return torch.linalg.solve_triangular(factor.T, half, upper=True)[:, 0]


def restrict(matrix: Tensor, free: Tensor) -> Tensor:
    """Replace the rows and columns that are not ``free`` by the identity's, in place."""
    if free.all():
        return matrix
    held = (~free).nonzero()[:, 0]
    matrix.index_fill_(0, held, 0.0).index_fill_(1, held, 0.0).diagonal().add_(1.0 * ~free)
    return matrix


def inverse(factor: Tensor, free: Tensor) -> Tensor:
    """Return the inverse of a `restrict`-ed matrix from its factor, with 0 where not ``free``."""
    matrix = torch.cholesky_inverse(factor)
    matrix.diagonal().mul_(free)
    return matrix


def step_in_standard_errors(covariance: Tensor, gradient: Tensor) -> Tensor:
    """Return how far one Newton step moves each coefficient, in its standard errors."""
    return (covariance @ gradient / covariance.diagonal().sqrt()).nan_to_num().abs()


def profiled(matrix: Tensor, kept: Tensor, others: Tensor, ridge: Tensor) -> tuple[Tensor, Tensor]:
    """Return the information on ``kept`` with ``others`` profiled out under a ridge penalty.

    That is a Schur complement. The second result is the regression of ``kept`` on ``others``.
    """
    factor = cholesky(matrix[others][:, others] + torch.diag(ridge[others]))[0]
    shared = torch.linalg.solve_triangular(factor, matrix[others][:, kept], upper=False)
    regression = torch.linalg.solve_triangular(factor.T, shared, upper=True)
    return matrix[kept][:, kept].addmm_(shared.T, shared, alpha=-1), regression


def independent(
    columns: np.ndarray, tolerance: float = TOLERANCE, rounding: np.ndarray | float = 0.0
) -> np.ndarray:
    """Return a mask that is False for each column that is a combination of earlier ones.

    ``rounding`` is the norm of the rounding error that each column may contain. Any matrix with the
    same Gram matrix, such as a triangular factor, can be passed in place of the columns.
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
    """Return `independent` from X'X / n, for columns whose root mean square is about 1, or 0."""
    sizes = np.sqrt(gram.diagonal())
    sizes = np.where(sizes > 1e-13, sizes, np.inf)
    # Usually no column is near collinear, which a Cholesky factorisation without pivoting shows.
    scaled = gram / sizes
    scaled /= sizes[:, None]
    factor, failed = lapack.dpotrf(scaled.T, overwrite_a=True, clean=False)
    if not failed and (factor.diagonal() > _CLEARLY_INDEPENDENT).all():
        return np.ones(len(gram), dtype=bool)
    factor, order, rank, _ = lapack.dpstrf(gram / sizes / sizes[:, None], tol=1e-13)
    return independent(np.triu(factor[:rank])[:, np.argsort(order)], GRAM_TOLERANCE)
