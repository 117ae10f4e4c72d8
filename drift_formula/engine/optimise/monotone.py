"""Weights that must not be negative, as keeps a flow increasing or a curve in its shape.

A flow's slopes must never be 0, so they are exponentials. A curve's may be, along a flat stretch,
so its coefficients stay linear and are projected on the cone that the shape allows.
"""

from dataclasses import dataclass
from functools import cached_property

import torch
from scipy.optimize import nnls
from torch import Tensor

from drift_formula.engine.device import REAL, real
from drift_formula.engine.optimise.linear_algebra import cholesky

_LARGE = 200  # parameters, below which one dense product is quicker than two small ones


@dataclass(frozen=True)
class Monotone:
    """Weights are ``rotation @ theta``, exponentiated where ``positive``.

    The rotation is orthogonal and makes the flow's penalties diagonal. Parameters run along the
    last axis.
    """

    rotation: Tensor
    positive: Tensor

    @classmethod
    def free(cls, count: int) -> "Monotone":
        """Weights that are the parameters themselves."""
        return cls(torch.eye(count, dtype=REAL), torch.zeros(count, dtype=torch.bool))

    def to(self, device: torch.device) -> "Monotone":
        return Monotone(self.rotation.to(device), self.positive.to(device))

    def weights(self, theta: Tensor) -> Tensor:
        free = theta @ self.rotation.T
        return torch.where(self.positive, (free * self.positive).exp(), free)

    def parameters(self, weights: Tensor) -> Tensor:
        return torch.where(self.positive, weights.clamp(min=1e-300).log(), weights) @ self.rotation

    def jacobian(self, theta: Tensor) -> Tensor:
        return torch.where(self.positive, self.weights(theta), 1.0)[:, None] * self.rotation

    @cached_property
    def _factors(self) -> tuple[Tensor, Tensor] | None:
        """A large rotation as the Kronecker product of one between flows and one within each."""
        size, flows = len(self.positive), int((~self.positive).sum())
        if size < _LARGE or not flows or size % flows:
            return None
        between = self.rotation[:: size // flows, :: size // flows].contiguous()
        within = (self.rotation[: size // flows, : size // flows] / between[0, 0]).contiguous()
        exact = (torch.kron(between, within) - self.rotation).abs().max() < 1e-14
        return (between, within) if exact else None

    def _rotated(self, matrix: Tensor, back: bool = False) -> Tensor:
        """The matrix times the rotation, or ``back`` times its transpose."""
        if self._factors is None:
            return matrix @ (self.rotation.T if back else self.rotation)
        between, within = (factor.T if back else factor for factor in self._factors)
        inner = matrix.contiguous().unflatten(1, (len(between), -1)) @ within
        return (inner.mT.contiguous() @ between).mT.flatten(1)

    def transform(self, matrix: Tensor, span: slice, theta: Tensor, back: bool = False) -> Tensor:
        """J' M J in place, or ``back`` J M J', where J is the identity outside the span."""
        sizes = torch.where(self.positive, self.weights(theta[span]), 1.0)
        for side in matrix, matrix.T:
            own = side[:, span]
            own.copy_(self._rotated(own, True) * sizes if back else self._rotated(own * sizes))
        return matrix

    def bending(self, gradient: Tensor) -> tuple[Tensor, Tensor]:
        """What the exponential adds to the negative Hessian, given the gradient by the parameters,
        and the positive part of that."""
        bend = (-self.rotation @ gradient * self.positive)[:, None]
        bends = (self._rotated((self.rotation * each).T) for each in (bend, bend.clamp(min=0)))
        return next(bends), next(bends)

    def trace_gradient(self, product: Tensor) -> Tensor:
        """The gradient of tr(C J' H J) / 2 through the Jacobian J, given the product C J' H J."""
        diagonal = (self._rotated(product, True) * self.rotation.T).sum(0)
        return (diagonal * self.positive) @ self.rotation

    def move(self, theta: Tensor, step: Tensor) -> Tensor:
        """Take a step along which the weights, not their logarithms, change linearly.

        The likelihood is nearly quadratic in the weights, so this follows the narrow valley in
        which flow and location grow together. A weight that would more than halve decays instead.
        """
        change = step @ self.rotation.T
        bent = torch.log1p(change.clamp(min=-0.5)) + (2 * (change + 0.5)).clamp(-4, 0)
        return theta + torch.where(self.positive, bent, change) @ self.rotation


def onto_cone(constraints: Tensor, covariance: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
    """The nearest points, in standard errors, with ``constraints @ point >= 0``, and which of the
    constraints bind at each. Points are rows, and a parameter without variance stays as it is."""
    given, device = constraints.cpu(), points.device
    covariance, points = covariance.cpu(), points.cpu().clone()
    moving = given.any(0) & (covariance.diagonal() > 0)
    root = cholesky(covariance[moving][:, moving])[0]
    along = torch.linalg.solve_triangular(root, covariance[moving], upper=False)
    normals = given[:, moving] @ root
    sizes = normals.norm(dim=1).clamp(min=1e-300)
    binding = torch.zeros(len(points), len(given), dtype=torch.bool)
    for point, binds in zip(points, binding, strict=True):
        shortfall = -given @ point / sizes
        if not (shortfall.isfinite().all() and (worst := shortfall.max()) > 0):
            continue
        # Lawson and Hanson's reduction of the least distance to non-negative least squares.
        table = torch.cat([normals.T / sizes, shortfall[None] / worst])
        target = (torch.arange(len(table)) == len(root)).to(REAL)
        forces = real(nnls(table.numpy(), target.numpy(), maxiter=100 * len(given))[0])
        residual = table @ forces - target
        point -= worst * residual[:-1] / residual[-1] @ along
        binds.copy_(forces > 0)
    # What an ill-conditioned covariance leaves is mended without it, down to the last digits.
    points[:, moving] += (-points @ given.T).clamp(min=0) @ torch.linalg.pinv(given[:, moving]).T
    return points.to(device), binding.to(device)


def edf_on_face(binding: Tensor, factor: Tensor, precision: Tensor) -> Tensor:
    """Each parameter's degrees of freedom while ``binding @ theta`` stays 0, given the Cholesky
    factor of the information plus this prior ``precision``."""
    root = torch.linalg.solve_triangular(factor, torch.diag(1 + 0 * precision), upper=False)
    held = torch.linalg.qr(root @ binding.T)[0]
    lost = root.T @ held
    variances = root.square().sum(0) - lost.square().sum(1)
    edf = 1 - (lost * (factor @ held)).sum(1) - variances * precision
    return edf.where(edf.abs() > 1e-9, 0.0)
