"""A fitted LoAIR regression, from design rows to coefficients, predictions and gradients."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy import special

from drift_formula.loair.least_squares import LeastSquares, chunks
from drift_formula.loair.network import MetaLearner
from drift_formula.loair.training import Rows, Settings, train


@dataclass(frozen=True)
class LocalRegression:
    """Every method takes the estimable design columns, and works in double precision.

    The network sees ``(design - centre) / spread``. ``history`` has the training and validation
    root mean squared errors from epoch 0, which is OLS.
    """

    ols: LeastSquares
    network: MetaLearner
    centre: np.ndarray
    spread: np.ndarray
    history: np.ndarray
    best_epoch: int

    def bounds(self) -> np.ndarray:
        """The lowest and highest value that each coefficient can take, as (2, coefficients)."""
        quantiles = special.ndtri([self.network.lowest, self.network.highest])
        return self.ols.estimates + np.outer(quantiles, self.ols.errors)

    def coefficients(self, design: np.ndarray) -> np.ndarray:
        """Each row's local coefficients."""
        network = self.network.copy("cpu", torch.float64)
        values = np.empty(design.shape)
        for rows in chunks(len(design), network.chunk_rows):
            values[rows] = self._local(network, torch.tensor(design[rows])).numpy()
        return values

    def predict(self, design: np.ndarray) -> np.ndarray:
        """Each row times its local coefficients."""
        return np.einsum("ij,ij->i", design, self.coefficients(design))

    @torch.enable_grad()
    def gradient(self, design: np.ndarray) -> np.ndarray:
        """The derivative of each row's prediction by each design column."""
        network = self.network.copy("cpu", torch.float64)
        values = np.empty(design.shape)
        for rows in chunks(len(design), network.chunk_rows):
            part = torch.tensor(design[rows], requires_grad=True)
            total = (part * self._local(network, part)).sum()
            values[rows] = torch.autograd.grad(total, part)[0].numpy()
        return values

    def _local(self, network: MetaLearner, design: torch.Tensor) -> torch.Tensor:
        quantiles = network((design - torch.tensor(self.centre)) / torch.tensor(self.spread))
        return torch.tensor(self.ols.estimates) + quantiles * torch.tensor(self.ols.errors)


def adapt(
    ols: LeastSquares,
    design: np.ndarray,
    response: np.ndarray,
    weights: np.ndarray,
    settings: Settings,
    device: torch.device,
    progress: bool | None,
) -> LocalRegression:
    """Train the network that moves the coefficients of ``ols``."""
    centre = weights @ design / ols.nobs
    squares = sum(weights[rows] @ (design[rows] - centre) ** 2 for rows in chunks(len(design)))
    # Rounding leaves a constant column a spread of about 1e-16, which must not be blown up.
    spread = np.where(np.ptp(design, axis=0) > 0, np.sqrt(squares / ols.nobs), np.inf)
    unit = ols.sigma or 1.0
    inputs, reach = np.empty((2, *design.shape), dtype=np.float32)
    for rows in chunks(len(design)):
        inputs[rows] = (design[rows] - centre) / spread
        reach[rows] = design[rows] * (ols.errors / unit)
    arrays = inputs, reach, (response - design @ ols.estimates) / unit, weights / weights.mean()
    tensors = (torch.from_numpy(array).to(device, torch.float32) for array in arrays)
    network, errors, best_epoch = train(Rows(*tensors), settings, progress)
    return LocalRegression(ols, network, centre, spread, unit * np.sqrt(errors), best_epoch)
