"""Differences of gamma functions, in forms that stay accurate for large arguments."""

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


def log_rising_ratio(x: Tensor, k: Tensor) -> Tensor:
    """log gamma(x + k) - log gamma(x) - k log x, which goes to 0 as x grows."""
    return (x + k - 0.5) * (k / x).log1p() - k + stirling_remainder(x + k) - stirling_remainder(x)


def log_shape_information(shape: Tensor) -> Tensor:
    """shape^2 trigamma(shape) - shape: a gamma distribution's information in its log shape."""
    bounded = shape.clamp(max=1e4)  # past which it is 1/2 to four digits
    return 1 + bounded * (bounded * (bounded + 1).polygamma(1) - 1)
