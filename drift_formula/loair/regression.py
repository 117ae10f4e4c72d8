"""Locally adaptive interpretable regression (LoAIR) on a design matrix.

This is a varying-coefficient model. Row x has the coefficients b + z(x) * se, where b and se are
the OLS estimates and standard errors, and z is a neural network with bounded outputs.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy import linalg, special

from drift_formula.engine.optimise.linear_algebra import independent
from drift_formula.exceptions import DataError
from drift_formula.loair.network import MetaLearner, Settings, TrainingRows, train


@dataclass(frozen=True)
class LeastSquares:
    """An OLS fit with frequency weights.

    ``estimable`` marks the design columns that are not collinear with earlier ones. ``estimates``
    and their ``standard_errors`` are for those columns only.
    """

    estimable: np.ndarray
    estimates: np.ndarray
    standard_errors: np.ndarray
    nobs: float
    sigma: float
    rsquared: float

    @property
    def df_resid(self) -> float:
        return self.nobs - len(self.estimates)


def _chunks(count: int, size: int = 8192) -> Iterator[slice]:
    """Yield slices that cover ``count`` rows, so that no temporary is as large as the design."""
    return (slice(start, start + size) for start in range(0, count, size))


def least_squares(
    design: np.ndarray, response: np.ndarray, weights: np.ndarray, intercept: bool
) -> tuple[LeastSquares, np.ndarray]:
    """Return the OLS fit and each row's leverage, by a QR decomposition in chunks of rows.

    With ``intercept``, the first column must be all ones.
    """
    nobs = float(weights.sum())
    # Without centring, a column far from zero, such as a date, is collinear with the intercept.
    centre = np.append(weights @ design, weights @ response) / nobs * intercept
    centre[0] = 0.0
    r_factor: Any = np.empty((0, len(centre)))
    for rows in _chunks(len(design)):
        block = np.column_stack([design[rows], response[rows]]) - centre
        block *= np.sqrt(weights[rows, None])
        r_factor = np.linalg.qr(np.vstack([r_factor, block]), mode="r")

    estimable = independent(r_factor[:, :-1], rounding=1e-13 * np.abs(centre[:-1]) * np.sqrt(nobs))
    count = int(estimable.sum())
    if count == 0:
        raise DataError("Every column of the design is zero, so loair has nothing to estimate.")
    if min(nobs, len(design)) <= count:
        raise DataError(
            f"loair needs more rows than coefficients to get standard errors, but has "
            f"{len(design)} usable rows of total weight {nobs:g} for {design.shape[1]} "
            f"coefficients. Weights are frequencies, so they should not be scaled to sum to 1."
        )
    r_factor = np.linalg.qr(r_factor[:, np.append(estimable, True)], mode="r")
    # root @ root.T is the inverse of X'WX, once the intercept's row has undone the centring.
    root = linalg.solve_triangular(r_factor[:-1, :-1], np.eye(count))
    root[0] -= centre[:-1][estimable] @ root
    estimates = root @ r_factor[:-1, -1]
    estimates[0] += centre[-1]
    sigma = float(abs(r_factor[-1, -1]) / np.sqrt(nobs - count))
    fit = LeastSquares(
        estimable=estimable,
        estimates=estimates,
        standard_errors=sigma * np.linalg.norm(root, axis=1),
        nobs=nobs,
        sigma=sigma,
        rsquared=float(1 - (r_factor[-1, -1] / np.linalg.norm(r_factor[:, -1])) ** 2),
    )
    squares = [((design[rows, estimable] @ root) ** 2).sum(1) for rows in _chunks(len(design))]
    return fit, weights * np.concatenate(squares)


@dataclass(frozen=True)
class VaryingCoefficients:
    """The OLS fit and the trained network that adapts its coefficients to each row.

    Every method takes the estimable design columns, and works in double precision. The network's
    input is ``(design - centre) / spread``. ``history`` holds the training and validation root mean
    squared errors of each epoch, starting from epoch 0, which is OLS.
    """

    ols: LeastSquares
    network: MetaLearner
    centre: np.ndarray
    spread: np.ndarray
    history: np.ndarray
    best_epoch: int

    def bounds(self) -> np.ndarray:
        """Return the lowest and highest possible value of each coefficient, as two rows."""
        quantiles = special.ndtri([self.network.lowest, self.network.highest])
        return self.ols.estimates + np.outer(quantiles, self.ols.standard_errors)

    def coefficients(self, design: np.ndarray) -> np.ndarray:
        """Return each row's local coefficients."""
        network = self.network.copy("cpu", torch.float64)
        values = np.empty(design.shape)
        for rows in _chunks(len(design), network.chunk_rows):
            values[rows] = self._local(network, torch.tensor(design[rows])).numpy()
        return values

    def predict(self, design: np.ndarray) -> np.ndarray:
        """Return the inner product of each row with its local coefficients."""
        return np.einsum("ij,ij->i", design, self.coefficients(design))

    @torch.enable_grad()
    def gradient(self, design: np.ndarray) -> np.ndarray:
        """Return the derivative of each row's prediction with respect to each design column."""
        network = self.network.copy("cpu", torch.float64)
        values = np.empty(design.shape)
        for rows in _chunks(len(design), network.chunk_rows):
            part = torch.tensor(design[rows], requires_grad=True)
            total = (part * self._local(network, part)).sum()
            values[rows] = torch.autograd.grad(total, part)[0].numpy()
        return values

    def _local(self, network: MetaLearner, design: torch.Tensor) -> torch.Tensor:
        quantiles = network((design - torch.tensor(self.centre)) / torch.tensor(self.spread))
        return torch.tensor(self.ols.estimates) + quantiles * torch.tensor(self.ols.standard_errors)


def adapt(
    ols: LeastSquares,
    design: np.ndarray,
    response: np.ndarray,
    weights: np.ndarray,
    settings: Settings,
    device: torch.device,
    progress: bool | None,
) -> VaryingCoefficients:
    """Return the varying-coefficient regression, after training the network that adapts ``ols``."""
    centre = weights @ design / ols.nobs
    squares = sum(weights[rows] @ (design[rows] - centre) ** 2 for rows in _chunks(len(design)))
    # A constant column's standard deviation is rounding error. An infinite spread scales it to 0.
    spread = np.where(np.ptp(design, axis=0) > 0, np.sqrt(squares / ols.nobs), np.inf)
    residual_sd = ols.sigma or 1.0
    # The sensitivity is the derivative of a prediction in the network's outputs, divided by sigma.
    inputs, sensitivity = np.empty((2, *design.shape), dtype=np.float32)
    for rows in _chunks(len(design)):
        inputs[rows] = (design[rows] - centre) / spread
        sensitivity[rows] = design[rows] * (ols.standard_errors / residual_sd)
    arrays = (
        inputs,
        sensitivity,
        (response - design @ ols.estimates) / residual_sd,
        weights / weights.mean(),
    )
    tensors = (torch.from_numpy(array).to(device, torch.float32) for array in arrays)
    network, mean_squared_errors, best_epoch = train(TrainingRows(*tensors), settings, progress)
    return VaryingCoefficients(
        ols, network, centre, spread, residual_sd * np.sqrt(mean_squared_errors), best_epoch
    )
