"""Gamma and beta functions, in forms that stay accurate for extreme arguments."""

import math

import numpy as np
import torch
from scipy import special
from torch import Tensor

# A tail is taken as 1 less the other while that is below this, which costs three digits at most.
_COMPLEMENTED = 0.999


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


def gamma_tails(shape: np.ndarray, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Both tails of a gamma distribution with the scale 1, each accurate where it is small."""
    shape, x = np.broadcast_arrays(shape, x)
    lower = special.gammainc(shape, x)
    upper, far = 1 - lower, lower > _COMPLEMENTED
    upper[far] = special.gammaincc(shape[far], x[far])
    return lower, upper


def beta_tails(
    a: np.ndarray, b: np.ndarray, x: np.ndarray, rest: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Both tails of a beta distribution at x = 1 - ``rest``, each accurate where it is small.

    The tail on the side of the smaller of x and ``rest`` is computed, as the other may round to 1.
    """
    left = x < rest
    a, b, x, rest = np.broadcast_arrays(
        np.where(left, a, b), np.where(left, b, a), np.minimum(x, rest), np.maximum(x, rest)
    )
    near = special.betainc(a, b, x)
    other, far = 1 - near, near > _COMPLEMENTED
    other[far] = special.betainc(b[far], a[far], rest[far])
    return np.where(left, near, other), np.where(left, other, near)
