"""A change of time scale that takes the jumps out of a hazard.

A hazard c(t) g(t), with c a step function and g smooth, is smooth in the time that runs at the
rate c. So a smooth flow of that time follows steps and spikes.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from drift_formula.distributions.support import Positive


@dataclass(frozen=True)
class TimeChange(Positive):
    """The positive numbers, with t the log of a time that runs at ``rates`` from ``starts`` on."""

    starts: tuple[float, ...]
    rates: tuple[float, ...]

    def _pieces(self, like: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        starts, rates = like.new_tensor(self.starts), like.new_tensor(self.rates)
        return starts, rates, torch.cat([starts[:1], (starts.diff() * rates[:-1]).cumsum(0)])

    def forward(self, y: Tensor) -> Tensor:
        starts, rates, elapsed = self._pieces(y)
        j = torch.bucketize(y.contiguous(), starts[1:])
        return super().forward(elapsed[j] + rates[j] * (y - starts[j]))

    def backward(self, t: Tensor) -> Tensor:
        (starts, rates, elapsed), time = self._pieces(t), t.exp()
        j = torch.bucketize(time.contiguous(), elapsed[1:])
        return starts[j] + (time - elapsed[j]) / rates[j]

    def log_jacobian(self, y: Tensor) -> Tensor:
        starts, rates, _ = self._pieces(y)
        logs = rates.log()[torch.bucketize(y.contiguous(), starts[1:])] - self.forward(y)
        return logs.masked_fill(y <= 0, -torch.inf)
