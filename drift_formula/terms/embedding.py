"""What a deep network makes of its inputs before its first layer.

A perceptron learns slow changes long before quick ones, and heeds every input alike. So each number
also enters as a few waves, whose frequencies are learnt, and each column passes a learnt gate.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

WAVES = 4
FREQUENCY = 6.0  # the sd of a wave's first frequency, which is then some 4 cycles across the range
GATE_PACE = 4.0  # of a gate's steps over those of a weight
QUIET = 0.5  # a wave's first gate. At 1, few noisy rows are overfitted before a trend is found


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
        cls, centre: Tensor, are_numbers: Tensor, members: int, generator: torch.Generator
    ) -> "Embedding":
        """A dummy is halved, so that a factor weighs about as a number does."""
        numbers = are_numbers.nonzero()[:, 0].repeat(WAVES)
        frequencies = FREQUENCY * torch.randn(members, 1, len(numbers), generator=generator)
        phases = math.tau * torch.rand(frequencies.shape, generator=generator)
        gates = torch.zeros(members, 1, len(centre) + len(numbers))
        gates[..., len(centre) :] = (QUIET - 1) / GATE_PACE
        return cls(centre.float(), 2.0 - are_numbers.float(), numbers, frequencies, phases, gates)

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return self.frequencies, self.phases, self.gates

    def map(self, function: Callable[[Tensor], Tensor]) -> "Embedding":
        frequencies, phases, gates = map(function, self.tensors)
        fixed = {x: getattr(self, x).to(gates.device) for x in ("centre", "spread", "numbers")}
        return replace(self, frequencies=frequencies, phases=phases, gates=gates, **fixed)

    def __call__(self, x: Tensor) -> Tensor:
        x = (x.to(self.centre.dtype) - self.centre) / self.spread
        waves = torch.addcmul(self.phases, x[..., self.numbers], self.frequencies).cos()
        return torch.cat([x.expand(len(waves), -1, -1), waves], 2) * (1 + GATE_PACE * self.gates)
