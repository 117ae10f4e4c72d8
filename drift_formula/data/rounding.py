"""Treat times and counts that differ only by floating-point rounding as equal.

Fits, predictions and scores all use this one rule to decide whether two times are tied.
"""

import math
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from drift_formula.data.dataset import Response

# The relative tolerance for tied times: 1.5e-8, as in R's survival package.
TOLERANCE = math.sqrt(np.finfo(float).eps)
# The range of the times is 0 if there is only one, so it is taken as at least this fraction of a
# time.
_LEAST_RANGE = 1e-3
# The relative error of a product of two float32 numbers, such as a rate and an exposure.
_COUNT_TOLERANCE = 2 * float(np.finfo(np.float32).eps)
# An absolute cap on that error, so that 12,345,678.5 is not taken for a count.
_LARGEST_COUNT_ERROR = 0.01
# The float32 spacing near 2000. A calendar year is the largest decimal from which times are
# subtracted.
_LARGEST_FLOAT32_ERROR = 2.0**-12
# Steps between times must be this many times their rounding error. Ages under 128 have float32
# errors of up to 7.6e-6, so three decimals can be recovered and four cannot.
_SEPARATION, _MOST_DECIMALS = 50, 3


def to_whole(values: np.ndarray) -> np.ndarray:
    """Round the values that are within rounding error of an integer, and keep the others."""
    whole = np.round(values) + 0.0
    slack = np.minimum(_COUNT_TOLERANCE * np.maximum(np.abs(whole), 1), _LARGEST_COUNT_ERROR)
    with np.errstate(invalid="ignore"):
        return np.where(np.abs(values - whole) <= slack, whole, values)


def to_decimals(values: np.ndarray) -> np.ndarray:
    """Round float32 times to a few decimals, if all are within rounding error of such values.

    >>> to_decimals(np.float32([60.7, 41.2]) - np.float32([60, 40.5])).tolist()
    [0.7, 0.7]
    """
    times = _float32_times(values)
    errors = _float32_errors(times)
    for decimals in range(_MOST_DECIMALS + 1 if len(times) else 0):
        rounded = times.round(decimals)
        slack = np.minimum(errors, np.minimum(10.0**-decimals, np.abs(times)) / _SEPARATION)
        if (np.abs(times - rounded) <= slack).all():
            return values.astype(float).round(decimals)
    return values


def has_split_ties(values: np.ndarray) -> bool:
    """Return whether float32 times form tight clusters, which suggests ties split by rounding.

    This happens to differences of months divided by 12. Among untied times, the probability that
    the k smallest gaps are so far below the next is 50^-k.
    """
    times = np.unique(_float32_times(values))
    gaps, errors = np.diff(times), _float32_errors(times)
    order = np.argsort(gaps)
    slight = np.logical_and.accumulate((gaps <= errors[1:] + errors[:-1])[order])
    return bool((slight[:-1] & (gaps[order][1:] >= _SEPARATION * gaps[order][:-1]))[2:].any())


def _float32_times(values: np.ndarray) -> np.ndarray:
    """Return the finite values if they are float32 numbers and not all integers, or else none."""
    times = values[np.isfinite(values)].astype(float, copy=False)
    with np.errstate(over="ignore"):
        narrow = (times == times.astype(np.float32)).all() and (times != times.round()).any()
    return times if narrow else times[:0]


def _float32_errors(times: np.ndarray) -> np.ndarray:
    """Bound the rounding error of times that are differences of two float32 numbers.

    A difference stays on the binary grid of its operands, so its error is at most twice its lowest
    nonzero bit.
    """
    fraction, exponent = np.frexp(times)
    digits = np.ldexp(fraction, 24).astype(np.int64)
    return np.minimum(2 * np.ldexp(1.0 * (digits & -digits), exponent - 24), _LARGEST_FLOAT32_ERROR)


def _tolerance(values: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Return the absolute tolerance for each value, on the axis of these sorted times.

    It is relative to the value, but capped by the range of the times, because calendar times lie
    far from 0. If some times are negative the origin is arbitrary, so times near 0 get the
    tolerance of a typical time.
    """
    size = np.abs(values)
    if times[0] < 0:
        size = np.maximum(size, abs(times[len(times) // 4]) + abs(times[3 * len(times) // 4]))
    return TOLERANCE * size.clip(max=np.maximum(times[-1] - times[0], _LEAST_RANGE * size))


def _are_tied(a: np.ndarray, b: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Mark pairs that are within the tolerance, or of which one is the other in float32.

    Two different integers are never tied.
    """
    with np.errstate(over="ignore", invalid="ignore"):
        a_exact, b_exact = a == np.round(a), b == np.round(b)
        near = (np.abs(a - b) <= _tolerance(b, times)) & ~(a_exact & b_exact)
        narrowed = ((a == b.astype(np.float32)) & ~a_exact) | (
            (b == a.astype(np.float32)) & ~b_exact
        )
    return near | narrowed


def snap_to(values: ArrayLike, times: np.ndarray) -> np.ndarray:
    """Replace each value that is tied with one of the sorted, finite ``times`` by that time."""
    values = np.asarray(values, dtype=float)
    if not len(times):
        return values
    place = np.searchsorted(times, values)
    below, above = times[np.maximum(place - 1, 0)], times[np.minimum(place, len(times) - 1)]
    nearest = np.where(values >= below / 2 + above / 2, above, below)
    return np.where(_are_tied(values, nearest, times), nearest, values)


def tied_ranks(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the smallest time of each set of ties, in order, and the rank of each value's set."""
    distinct, index = np.unique(values, return_inverse=True)
    first, finite = np.ones(len(distinct), dtype=bool), np.flatnonzero(np.isfinite(distinct))
    if len(times := distinct[finite]):
        first[finite[1:]] = ~_are_tied(times[:-1], times[1:], times)
    return distinct[first], (np.cumsum(first) - 1)[index]


def tied_together(values: np.ndarray, preferred: ArrayLike = ()) -> np.ndarray:
    """Replace each time by the smallest that it is tied with, or by a ``preferred`` one.

    >>> tied_together(np.array([0.1 + 0.2, 0.3, 60.7 - 60, np.inf]), preferred=[0.7]).tolist()
    [0.3, 0.3, 0.7, inf]
    """
    wanted = np.ravel(preferred).astype(float)
    times, ranks = tied_ranks(np.append(wanted, values))
    times[ranks[: len(wanted)]] = wanted
    return times[ranks[len(wanted) :]].reshape(values.shape)


def with_tied_times(response: Response, preferred: ArrayLike = ()) -> Response:
    """Return the response with `tied_together` applied to its bounds and entry times.

    An observation whose entry is tied with its exit stays at risk for the shortest possible time.
    """
    names = ["lower", "upper", "value"] + ([] if response.entry is None else ["entry"])
    tied = np.stack([getattr(response, name) for name in names]).astype(float, copy=False)
    # Most bounds and values repeat the lower bound, and sorting them again would treble the work.
    repeats = tied == tied[0]
    repeats[0] = False
    distinct = np.isfinite(tied) & ~repeats
    tied[distinct] = tied_together(tied[distinct], preferred)
    tied = np.where(repeats, tied[0], tied)
    if response.entry is not None:
        ended = np.where(np.isfinite(tied[1]), tied[1], tied[0])
        tied[-1] = np.minimum(tied[-1], np.nextafter(ended, -np.inf))
    return replace(response, **dict(zip(names, tied, strict=True)))


def rounding_variances(
    values: np.ndarray, exact: np.ndarray, weights: np.ndarray
) -> np.ndarray | None:
    """Return the variance of the rounding error of each ``exact`` value that is tied.

    The error is taken to be uniform over the gap to the nearest distinct value. Returns None if no
    value occurs more than twice.
    """
    distinct, index = np.unique(values[exact], return_inverse=True)
    counts = np.bincount(index, weights[exact])
    if len(distinct) < 2 or counts.max() <= 2:
        return None
    gaps = np.diff(distinct)
    nearest = np.minimum(np.append(gaps, np.inf), np.append(np.inf, gaps))
    variances = np.zeros(len(values))
    # Two equal values may be chance, and a lone value in a tail is far from others unrounded.
    variances[exact] = (nearest**2 / 12 * np.clip(1 - 2 / counts, 0, 1))[index]
    return variances
