"""What the built-in network makes of its inputs before its first layer.

A perceptron learns slow changes long before quick ones, and heeds every input alike. So each number
also enters as a few waves, whose frequencies are learnt, and each column passes a learnt gate.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from drift_formula.terms.network_inputs import Features

WAVES = 4
FREQUENCY = 6.0  # the sd of a wave's first frequency, which is then some 4 cycles across the range
GATE_PACE = 4.0  # of a gate's steps over those of a weight
# The first gate of a position and of its waves. At 1, few noisy rows are overfitted before a trend
# is found.
QUIET = 0.5
ARRAY_VARIANCE = 2.0  # of all elements of an array together, which so weighs as two numbers do


@dataclass(frozen=True)
class Embedding:
    """``numbers`` are the columns that get waves. What is learnt has a leading axis of members."""

    centre: Tensor
    spread: Tensor
    numbers: Tensor
    frequencies: Tensor
    phases: Tensor
    gates: Tensor

    @classmethod
    def random(
        cls,
        features: Features,
        roles: list[str],
        moments: tuple[Tensor, Tensor],
        members: int,
        waves: int,
        generator: torch.Generator,
    ) -> "Embedding":
        """``moments`` are each column's mean and variance.

        A dummy is halved, so that a factor weighs about as a number does. The elements of an array
        share one scale, which keeps the distances between images or embeddings.
        """
        centre, variances = moments
        spreads = [
            math.sqrt(float(own.sum()) / min(ARRAY_VARIANCE, len(own))) or 1.0
            if role == "array"
            else 1.0 + (role == "dummies")
            for role, own in zip(roles, variances.split(features.widths), strict=True)
        ]
        positions = features.by_column([role == "position" for role in roles])
        numbers = positions.nonzero()[:, 0].repeat(waves)
        frequencies = FREQUENCY * torch.randn(members, 1, len(numbers), generator=generator)
        phases = math.tau * torch.rand(frequencies.shape, generator=generator)
        quiet = torch.cat([positions, torch.ones(len(numbers), dtype=torch.bool)])
        gates = (quiet * (QUIET - 1) / GATE_PACE).repeat(members, 1, 1)
        spread = features.by_column(spreads)
        return cls(centre.float(), spread.float(), numbers, frequencies, phases, gates)

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return self.frequencies, self.phases, self.gates

    @property
    def openings(self) -> Tensor:
        """The factor by which each gate multiplies its column."""
        return 1 + GATE_PACE * self.gates

    def map(self, function: Callable[[Tensor], Tensor]) -> "Embedding":
        frequencies, phases, gates = map(function, self.tensors)
        fixed = {x: getattr(self, x).to(gates.device) for x in ("centre", "spread", "numbers")}
        return replace(self, frequencies=frequencies, phases=phases, gates=gates, **fixed)

    def __call__(self, x: Tensor) -> Tensor:
        """The columns and their waves, before the gates."""
        x = (x.to(self.centre.dtype) - self.centre) / self.spread
        if not len(self.numbers):
            return x
        waves = torch.addcmul(self.phases, x[..., self.numbers], self.frequencies).cos()
        return torch.cat([x.expand(len(waves), -1, -1), waves], 2)
