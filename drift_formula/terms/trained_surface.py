"""A smooth term whose whole network is trained by gradient steps."""

from collections.abc import Callable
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
        """The surface that is zero everywhere. Each layer gains a constant, for main effects."""
        sizes = [len(network.prior()) + 1 for network in networks]
        return cls(networks, torch.zeros(sizes, dtype=REAL).view(sizes[0], -1))

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return (self.output, *(t for features in self.networks for t in features.network.tensors))

    def map(self, function: Callable[[Tensor], Tensor]) -> "Surface":
        networks = tuple(replace(f, network=f.network.map(function)) for f in self.networks)
        return Surface(networks, function(self.output))

    def __call__(self, u: Tensor) -> Tensor:
        first, *rest = (
            torch.nn.functional.pad(network(column), (1, 0), value=1.0)
            for network, column in zip(self.networks, u.T, strict=True)
        )
        values = first @ self.output
        return (values * rest[0]).sum(1, keepdim=True) if rest else values
