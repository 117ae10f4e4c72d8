"""The remainder of Stirling's formula, with which log-gamma functions cancel without rounding."""

import math

import torch
from torch import Tensor


def stirling_remainder(x: Tensor) -> Tensor:
    """log gamma(x) - (x - 1/2) log x + x - log(2 pi) / 2, from its series where x is large."""
    small, inverse = x.clamp(max=31), 1 / x.clamp(min=29)
    exact = small.lgamma() - (small - 0.5) * small.log() + small - math.log(2 * math.pi) / 2
    series = inverse * (
        1 / 12 - inverse**2 * (1 / 360 - inverse**2 * (1 / 1260 - inverse**2 / 1680))
    )
    return torch.where(x < 30, exact, series)
