"""A smooth term whose whole network is trained by gradient steps."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from drift_formula.engine.device import REAL
from drift_formula.terms.features import NetworkFeatures
from drift_formula.terms.smooth import Learnt


@dataclass(frozen=True)
class Surface(Learnt):
    """A linear output on one network's last layer, or on the tensor product of two."""

    networks: tuple[NetworkFeatures, ...]
    output: Tensor
    width: int = 1

    @classmethod
    def over(cls, networks: tuple[NetworkFeatures, ...]) -> "Surface":
        """A surface of zero, on trainable copies. Each layer gains a constant, for main effects."""
        sizes = [len(network.prior()) + 1 for network in networks]
        copies = tuple(replace(f, network=f.network.map(Tensor.clone)) for f in networks)
        surface = cls(copies, torch.zeros(sizes[0], math.prod(sizes[1:]), dtype=REAL))
        for tensor in surface.tensors:
            tensor.requires_grad_()
        return surface

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return (self.output, *(t for features in self.networks for t in features.network.tensors))

    def __call__(self, u: Tensor) -> Tensor:
        first, *rest = (
            torch.nn.functional.pad(network(column), (1, 0), value=1.0)
            for network, column in zip(self.networks, u.T, strict=True)
        )
        values = first @ self.output
        return (values * rest[0]).sum(1, keepdim=True) if rest else values
