"""Symmetric systems, as the optimiser and the tests of terms need them."""

from collections.abc import Callable

import torch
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
