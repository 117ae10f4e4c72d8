"""Free parameters into weights of which some are positive, as keeps a flow increasing."""

from dataclasses import dataclass

import torch
from torch import Tensor

from drift_formula.engine.device import REAL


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

    def bending(self, gradient: Tensor) -> tuple[Tensor, Tensor]:
        """What the exponential adds to the negative Hessian, given the gradient by the parameters,
        and the positive part of that."""
        bend = (-self.rotation @ gradient * self.positive)[:, None]
        return (
            self.rotation.T @ (bend * self.rotation),
            self.rotation.T @ (bend.clamp(min=0) * self.rotation),
        )

    def trace_gradient(self, product: Tensor) -> Tensor:
        """The gradient of tr(C J' H J) / 2 through the Jacobian J, given the product C J' H J."""
        return ((self.rotation @ product * self.rotation).sum(1) * self.positive) @ self.rotation

    def move(self, theta: Tensor, step: Tensor) -> Tensor:
        """Take a step along which the weights, not their logarithms, change linearly.

        The likelihood is nearly quadratic in the weights, so this follows the narrow valley in
        which flow and location grow together. A weight that would more than halve decays instead.
        """
        change = step @ self.rotation.T
        bent = torch.log1p(change.clamp(min=-0.5)) + (2 * (change + 0.5)).clamp(-4, 0)
        return theta + torch.where(self.positive, bent, change) @ self.rotation
