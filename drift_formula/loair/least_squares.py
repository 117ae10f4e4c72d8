"""Least squares with frequency weights, which sets aside columns that earlier ones determine."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import linalg

from drift_formula.engine.optimise.linear_algebra import independent
from drift_formula.exceptions import DataError


@dataclass(frozen=True)
class LeastSquares:
    """``estimable`` marks the design columns that the estimates and their errors belong to."""

    estimable: np.ndarray
    estimates: np.ndarray
    errors: np.ndarray
    nobs: float
    sigma: float
    rsquared: float

    @property
    def df_resid(self) -> float:
        return self.nobs - len(self.estimates)


def chunks(count: int, size: int = 8192) -> Iterator[slice]:
    """Consecutive runs of ``count`` rows, so that no temporary is as large as the design."""
    return (slice(start, start + size) for start in range(0, count, size))


def least_squares(
    design: np.ndarray, response: np.ndarray, weights: np.ndarray, intercept: bool
) -> tuple[LeastSquares, np.ndarray]:
    """The fit and each row's leverage. With ``intercept``, the first column is all ones."""
    nobs = float(weights.sum())
    # Centring keeps a column that lies far from zero, such as a date, apart from the intercept.
    centre = np.append(weights @ design, weights @ response) / nobs * intercept
    centre[0] = 0.0
    triangle: Any = np.empty((0, len(centre)))
    for rows in chunks(len(design)):
        block = np.column_stack([design[rows], response[rows]]) - centre
        block *= np.sqrt(weights[rows, None])
        triangle = np.linalg.qr(np.vstack([triangle, block]), mode="r")

    estimable = independent(triangle[:, :-1], rounding=1e-13 * np.abs(centre[:-1]) * np.sqrt(nobs))
    count = int(estimable.sum())
    if count == 0:
        raise DataError("Every column of the design is zero, so loair has nothing to estimate.")
    if min(nobs, len(design)) <= count:
        raise DataError(
            f"loair needs more rows than coefficients to get standard errors, but {len(design)} "
            f"usable rows of total weight {nobs:g} meet {design.shape[1]} coefficients. Weights "
            "count rows, so they should not be scaled to sum to 1."
        )
    triangle = np.linalg.qr(triangle[:, np.append(estimable, True)], mode="r")
    # root @ root.T is the inverse of X'WX, once the intercept's row has undone the centring.
    root = linalg.solve_triangular(triangle[:-1, :-1], np.eye(count))
    root[0] -= centre[:-1][estimable] @ root
    estimates = root @ triangle[:-1, -1]
    estimates[0] += centre[-1]
    sigma = float(abs(triangle[-1, -1]) / np.sqrt(nobs - count))
    fit = LeastSquares(
        estimable=estimable,
        estimates=estimates,
        errors=sigma * np.linalg.norm(root, axis=1),
        nobs=nobs,
        sigma=sigma,
        rsquared=float(1 - (triangle[-1, -1] / np.linalg.norm(triangle[:, -1])) ** 2),
    )
    squares = [((design[rows, estimable] @ root) ** 2).sum(1) for rows in chunks(len(design))]
    return fit, weights * np.concatenate(squares)
