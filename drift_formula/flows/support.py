"""The values that an outcome can take, and the scale on which the flow sees them."""

import math
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from drift_formula.engine.device import REAL


@dataclass(frozen=True)
class Support:
    """The real line. ``forward`` maps values to the flow's scale t, and ``backward`` returns."""

    discrete: ClassVar[bool] = False
    exponential: ClassVar[bool] = False  # whether values grow exponentially with t

    @property
    def limits(self) -> tuple[float, float]:
        return -math.inf, math.inf

    def forward(self, y: Tensor) -> Tensor:
        """t at which the flow gives P(Y <= y): infinite outside the support."""
        return y

    def backward(self, t: Tensor) -> Tensor:
        return t

    def log_stretch(self, y: Tensor) -> Tensor:
        """log dt/dy."""
        return torch.zeros_like(y)


@dataclass(frozen=True)
class Positive(Support):
    exponential: ClassVar[bool] = True

    @property
    def limits(self) -> tuple[float, float]:
        return 0.0, math.inf

    def forward(self, y: Tensor) -> Tensor:
        return y.clamp(min=0).log()

    def backward(self, t: Tensor) -> Tensor:
        return t.exp()

    def log_stretch(self, y: Tensor) -> Tensor:
        return (-y.clamp(min=0).log()).masked_fill(y <= 0, -math.inf)


@dataclass(frozen=True)
class Counts(Support):
    """log(1 + y) up to ``largest`` and its tangent beyond, so that every moment is finite."""

    discrete: ClassVar[bool] = True
    largest: float

    @property
    def limits(self) -> tuple[float, float]:
        return 0.0, math.inf

    def forward(self, y: Tensor) -> Tensor:
        y = y.floor()
        return y.clamp(-1, self.largest).log1p() + (y - self.largest).clamp(min=0) / (
            1 + self.largest
        )

    def backward(self, t: Tensor) -> Tensor:
        knee = math.log1p(self.largest)
        y = t.clamp(max=knee).expm1() + (t - knee).clamp(min=0) * (1 + self.largest)
        # The slack makes the quantile of P(Y <= k) be k, despite rounding.
        return (y * (1 - 1e-9) - 1e-9).ceil().clamp(min=0).abs()


@dataclass(frozen=True)
class Levels(Support):
    """The positions 0, 1, ..., ``count`` - 1."""

    discrete: ClassVar[bool] = True
    count: int

    @property
    def limits(self) -> tuple[float, float]:
        return 0.0, self.count - 1.0

    @property
    def cuts(self) -> Tensor:
        return torch.arange(self.count - 1, dtype=REAL)

    def forward(self, y: Tensor) -> Tensor:
        return y.floor().masked_fill(y < 0, -math.inf).masked_fill(y >= self.count - 1, math.inf)

    def backward(self, t: Tensor) -> Tensor:
        return (t - 1e-9).ceil().clamp(*self.limits).abs()
