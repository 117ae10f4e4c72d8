"""The constraints that keep a function monotone, or give it another shape.

The slopes of a transformation must never be 0, so they are parameterised by their logarithms. A
shape-constrained curve may be flat, so its coefficients stay linear and are projected onto the cone
of its linear inequality constraints.
"""

from dataclasses import dataclass
from functools import cached_property

import scipy
import torch
from torch import Tensor

from drift_formula.engine.device import REAL, real
from drift_formula.engine.optimise.linear_algebra import TINY, cholesky

# With fewer coefficients than this, one dense product is faster than two Kronecker factors.
_KRONECKER_SIZE = 200


@dataclass(frozen=True)
class WeightTransform:
    """The map from coefficients to weights: ``rotation @ theta``, with exp() where ``positive``.

    The weights multiply the basis functions of the flow, the increasing transformation of the
    response. The rotation is orthogonal, and makes the flow's penalties diagonal. Coefficients are
    on the last axis.
    """

    rotation: Tensor
    positive: Tensor

    @classmethod
    def free(cls, count: int) -> "WeightTransform":
        """Return the identity map on ``count`` coefficients."""
        return cls(torch.eye(count, dtype=REAL), torch.zeros(count, dtype=torch.bool))

    def to(self, device: torch.device) -> "WeightTransform":
        return WeightTransform(self.rotation.to(device), self.positive.to(device))

    def weights(self, theta: Tensor) -> Tensor:
        if not len(self.positive):
            return theta
        free = theta @ self.rotation.T
        return torch.where(self.positive, (free * self.positive).exp(), free)

    def parameters(self, weights: Tensor) -> Tensor:
        """Return the coefficients that give these weights."""
        return torch.where(self.positive, weights.clamp(min=TINY).log(), weights) @ self.rotation

    def jacobian(self, theta: Tensor) -> Tensor:
        return torch.where(self.positive, self.weights(theta), 1.0)[:, None] * self.rotation

    @cached_property
    def _factors(self) -> tuple[Tensor, Tensor] | None:
        """The Kronecker factors of a large rotation: one between flows and one within a flow."""
        size, flows = len(self.positive), int((~self.positive).sum())
        if size < _KRONECKER_SIZE or not flows or size % flows:
            return None
        between = self.rotation[:: size // flows, :: size // flows].contiguous()
        within = (self.rotation[: size // flows, : size // flows] / between[0, 0]).contiguous()
        exact = (torch.kron(between, within) - self.rotation).abs().max() < 1e-14
        return (between, within) if exact else None

    def _rotated(self, matrix: Tensor, back: bool = False) -> Tensor:
        """Return the matrix times the rotation, or times its transpose if ``back``."""
        if self._factors is None:
            return matrix @ (self.rotation.T if back else self.rotation)
        between, within = (factor.T if back else factor for factor in self._factors)
        inner = matrix.contiguous().unflatten(1, (len(between), -1)) @ within
        return (inner.mT.contiguous() @ between).mT.flatten(1)

    def transform(self, matrix: Tensor, span: slice, theta: Tensor, back: bool = False) -> Tensor:
        """Overwrite M with J' M J, or J M J' if ``back``, for the Jacobian J on this span."""
        if not len(self.positive):
            return matrix
        sizes = torch.where(self.positive, self.weights(theta[span]), 1.0)
        for side in matrix, matrix.T:
            block = side[:, span]
            block.copy_(
                self._rotated(block, True) * sizes if back else self._rotated(block * sizes)
            )
        return matrix

    def exp_curvature(self, gradient: Tensor) -> tuple[Tensor, Tensor]:
        """Return the exponential's term in the negative Hessian, and that term's positive part.

        ``gradient`` is that of the log-likelihood in the coefficients.
        """
        curvature = (-self.rotation @ gradient * self.positive)[:, None]
        terms = (
            self._rotated((self.rotation * each).T) for each in (curvature, curvature.clamp(min=0))
        )
        return next(terms), next(terms)

    def trace_gradient(self, product: Tensor) -> Tensor:
        """Return the gradient of tr(C J' H J) / 2 through J alone, given the product C J' H J."""
        diagonal = (self._rotated(product, True) * self.rotation.T).sum(0)
        return (diagonal * self.positive) @ self.rotation

    def move(self, theta: Tensor, step: Tensor) -> Tensor:
        """Return the end of a step along which the weights, not their logs, change linearly.

        The log-likelihood is nearly quadratic in the weights, so this path follows the narrow ridge
        on which the transformation and the location grow together. A weight that would fall below
        half its value decays exponentially instead.
        """
        if not len(self.positive):
            return theta
        change = step @ self.rotation.T
        log_change = torch.log1p(change.clamp(min=-0.5)) + (2 * (change + 0.5)).clamp(-4, 0)
        return theta + torch.where(self.positive, log_change, change) @ self.rotation


def project_onto_cone(
    constraints: Tensor, covariance: Tensor, points: Tensor
) -> tuple[Tensor, Tensor]:
    """Project each row of ``points`` onto the cone ``constraints @ point >= 0``.

    Distance is Mahalanobis distance under the covariance, so a coefficient with no variance does
    not move. Returns the projections, and a mask of the active constraints at each.
    """
    given, device = constraints.cpu(), points.device
    covariance, points = covariance.cpu(), points.cpu().clone()
    moving = given.any(0) & (covariance.diagonal() > 0)
    root = cholesky(covariance[moving][:, moving])[0]
    along = torch.linalg.solve_triangular(root, covariance[moving], upper=False)
    normals = given[:, moving] @ root
    sizes = normals.norm(dim=1).clamp(min=TINY)
    binding = torch.zeros(len(points), len(given), dtype=torch.bool)
    for point, binds in zip(points, binding, strict=True):
        violations = -given @ point / sizes
        if not (violations.isfinite().all() and (worst := violations.max()) > 0):
            continue
        # Lawson and Hanson's reduction of the least distance to non-negative least squares.
        table = torch.cat([normals.T / sizes, violations[None] / worst])
        target = (torch.arange(len(table)) == len(root)).to(REAL)
        multipliers = real(
            scipy.optimize.nnls(table.numpy(), target.numpy(), maxiter=100 * len(given))[0]
        )
        residual = table @ multipliers - target
        point -= worst * residual[:-1] / residual[-1] @ along
        binds.copy_(multipliers > 0)
    # An ill-conditioned covariance leaves small violations, which a Euclidean projection removes.
    points[:, moving] += (-points @ given.T).clamp(min=0) @ torch.linalg.pinv(given[:, moving]).T
    return points.to(device), binding.to(device)


def constrained_edf(binding: Tensor, factor: Tensor, precision: Tensor) -> Tensor:
    """Return each coefficient's effective degrees of freedom subject to ``binding @ theta = 0``.

    ``factor`` is the Cholesky factor of the information plus the diagonal prior ``precision``.
    """
    root = torch.linalg.solve_triangular(factor, torch.diag(1 + 0 * precision), upper=False)
    constraint_basis = torch.linalg.qr(root @ binding.T)[0]
    lost = root.T @ constraint_basis
    variances = root.square().sum(0) - lost.square().sum(1)
    edf = 1 - (lost * (factor @ constraint_basis)).sum(1) - variances * precision
    return edf.where(edf.abs() > 1e-9, 0.0)
