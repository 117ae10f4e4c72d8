"""A multilayer perceptron as plain tensors, so that it can be saved and trained as an ensemble."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

NETWORK_ROWS = 8192  # rows evaluated at once, so that their hidden layers stay in the CPU cache

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": torch.relu,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "softplus": functional.softplus,
    "elu": functional.elu,
    "gelu": functional.gelu,
    "silu": functional.silu,
}


@dataclass(frozen=True)
class Perceptron:
    """Dense layers with one activation. In an ensemble, each tensor's first axis is the member."""

    weights: tuple[Tensor, ...]
    biases: tuple[Tensor, ...]
    activation: str

    @classmethod
    def random(
        cls,
        sizes: tuple[int, ...],
        activation: str,
        generator: torch.Generator,
        members: tuple[int, ...] = (),
        gain: float = 1.0,
    ) -> "Perceptron":
        """Return random weights for inputs of unit variance. ``sizes[0]`` counts the inputs."""

        def uniform(rows: int, columns: int, bound: float) -> Tensor:
            return (2 * torch.rand(*members, rows, columns, generator=generator) - 1) * bound

        fans = list(pairwise(sizes))
        weights = tuple(uniform(a, b, gain * math.sqrt(3 / a)) for a, b in fans)
        return cls(weights, tuple(uniform(1, b, gain / math.sqrt(a)) for a, b in fans), activation)

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return self.weights + self.biases

    def map(self, function: Callable[[Tensor], Tensor]) -> "Perceptron":
        weights, biases = (tuple(map(function, part)) for part in (self.weights, self.biases))
        return replace(self, weights=weights, biases=biases)

    def __call__(
        self, x: Tensor, dropout: float = 0.0, generator: torch.Generator | None = None
    ) -> Tensor:
        """Return the last layer's activations. Dropout is applied only with a ``generator``."""
        x = x.to(self.weights[0].dtype)
        for weight, bias in zip(self.weights, self.biases, strict=True):
            x = ACTIVATIONS[self.activation](affine(x, weight, bias))
            if dropout and generator is not None:
                kept = torch.rand(x.shape, generator=generator).ge_(dropout).div_(1 - dropout)
                x = x * kept.to(x.device)
        return x


def affine(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Return ``x @ weight + bias`` in one operation, for one network or for an ensemble."""
    if weight.dim() == 2:
        return torch.addmm(bias, x, weight)
    return torch.baddbmm(bias, x.expand(len(weight), -1, -1), weight)
