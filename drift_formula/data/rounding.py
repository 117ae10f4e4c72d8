"""Times and counts that differ only by floating-point rounding.

This is the one rule by which fits, predictions and scores tie two times.
"""

import math
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from drift_formula.data.dataset import Response

# Relative to the size of a time, as in R's survival package: 1.5e-8.
TOLERANCE = math.sqrt(np.finfo(float).eps)
# Of a time, the least share that stands in for the range, which is 0 if there is only one time.
_LEAST_RANGE = 1e-3
# Relative to a count: the error of a product of two float32 numbers, such as a rate and a time.
_COUNT_TOLERANCE = 2 * float(np.finfo(np.float32).eps)
_LARGEST_COUNT_ERROR = 0.01  # so that 12,345,678.5 is no count
# The float32 step of a calendar year, the largest decimal number from which times are subtracted.
_LARGEST_FLOAT32_ERROR = 2.0**-12
# How many times wider than their errors the steps between times must be. Ages under 128 have errors
# of up to 7.6e-6, so three decimals can be told from them and four cannot.
_CLEAR, _MOST_DECIMALS = 50, 3


def to_whole(values: np.ndarray) -> np.ndarray:
    """The values, with those that miss a whole number only by rounding set to it."""
    whole = np.round(values) + 0.0
    slack = np.minimum(_COUNT_TOLERANCE * np.maximum(np.abs(whole), 1), _LARGEST_COUNT_ERROR)
    with np.errstate(invalid="ignore"):
        return np.where(np.abs(values - whole) <= slack, whole, values)


def to_decimals(values: np.ndarray) -> np.ndarray:
    """Float32 times as the short decimals that they all miss only by rounding, if they all do.

    >>> to_decimals(np.float32([60.7, 41.2]) - np.float32([60, 40.5])).tolist()
    [0.7, 0.7]
    """
    times = _float32_times(values)
    errors = _float32_errors(times)
    for decimals in range(_MOST_DECIMALS + 1 if len(times) else 0):
        rounded = times.round(decimals)
        slack = np.minimum(errors, np.minimum(10.0**-decimals, np.abs(times)) / _CLEAR)
        if (np.abs(times - rounded) <= slack).all():
            return values.astype(float).round(decimals)
    return values


def has_split_ties(values: np.ndarray) -> bool:
    """Whether float32 times fall in tight clusters, as differences of months over 12 would.

    Among times without ties, the k least gaps are so far below the next with a chance of 50^-k.
    """
    times = np.unique(_float32_times(values))
    gaps, errors = np.diff(times), _float32_errors(times)
    order = np.argsort(gaps)
    slight = np.logical_and.accumulate((gaps <= errors[1:] + errors[:-1])[order])
    return bool((slight[:-1] & (gaps[order][1:] >= _CLEAR * gaps[order][:-1]))[2:].any())


def _float32_times(values: np.ndarray) -> np.ndarray:
    """The finite values if float32 holds them exactly and some are not whole, and else none."""
    times = values[np.isfinite(values)].astype(float, copy=False)
    with np.errstate(over="ignore"):
        narrow = (times == times.astype(np.float32)).all() and (times != times.round()).any()
    return times if narrow else times[:0]


def _float32_errors(times: np.ndarray) -> np.ndarray:
    """The most that each time is off, if it is a difference of two float32 numbers.

    A difference keeps the binary grid of its operands, so its error is within twice its last bit.
    """
    fraction, exponent = np.frexp(times)
    digits = np.ldexp(fraction, 24).astype(np.int64)
    return np.minimum(2 * np.ldexp(1.0 * (digits & -digits), exponent - 24), _LARGEST_FLOAT32_ERROR)


def _slack(values: np.ndarray, times: np.ndarray) -> np.ndarray:
    """How far rounding may have moved each value, on the axis of these sorted times.

    Calendar times lie far from 0, so a size counts only up to the range of the times. An axis with
    negative times has an arbitrary zero, near which times are no more exact than elsewhere.
    """
    size = np.abs(values)
    if times[0] < 0:
        size = np.maximum(size, abs(times[len(times) // 4]) + abs(times[3 * len(times) // 4]))
    return TOLERANCE * size.clip(max=np.maximum(times[-1] - times[0], _LEAST_RANGE * size))


def _are_tied(a: np.ndarray, b: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Within the tolerance, or one the float32 form of the other. Whole numbers are exact."""
    with np.errstate(over="ignore", invalid="ignore"):
        a_exact, b_exact = a == np.round(a), b == np.round(b)
        near = (np.abs(a - b) <= _slack(b, times)) & ~(a_exact & b_exact)
        narrowed = ((a == b.astype(np.float32)) & ~a_exact) | (
            (b == a.astype(np.float32)) & ~b_exact
        )
    return near | narrowed


def snap_to(values: ArrayLike, times: np.ndarray) -> np.ndarray:
    """Each value as the one of these sorted finite times that it is tied with, if there is one."""
    values = np.asarray(values, dtype=float)
    if not len(times):
        return values
    place = np.searchsorted(times, values)
    below, above = times[np.maximum(place - 1, 0)], times[np.minimum(place, len(times) - 1)]
    nearest = np.where(values >= below / 2 + above / 2, above, below)
    return np.where(_are_tied(values, nearest, times), nearest, values)


def tied_ranks(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The least of each set of tied times, in order, and the position of each value's set."""
    distinct, index = np.unique(values, return_inverse=True)
    first, finite = np.ones(len(distinct), dtype=bool), np.flatnonzero(np.isfinite(distinct))
    if len(times := distinct[finite]):
        first[finite[1:]] = ~_are_tied(times[:-1], times[1:], times)
    return distinct[first], (np.cumsum(first) - 1)[index]


def tied_together(values: np.ndarray, preferred: ArrayLike = ()) -> np.ndarray:
    """Each time as the least of those that it is tied with, or as a ``preferred`` one of them.

    >>> tied_together(np.array([0.1 + 0.2, 0.3, 60.7 - 60, np.inf]), preferred=[0.7]).tolist()
    [0.3, 0.3, 0.7, inf]
    """
    wanted = np.ravel(preferred).astype(float)
    times, ranks = tied_ranks(np.append(wanted, values))
    times[ranks[: len(wanted)]] = wanted
    return times[ranks[len(wanted) :]].reshape(values.shape)


def with_tied_times(response: Response, preferred: ArrayLike = ()) -> Response:
    """The response with its bounds and entry times `tied_together`.

    A row whose entry is tied with its own time stays at risk for the shortest possible time.
    """
    names = ["lower", "upper", "value", *["entry"] * (response.entry is not None)]
    tied = np.stack([getattr(response, name) for name in names]).astype(float, copy=False)
    # Most bounds and values repeat the lower bound, and sorting them again would treble the work.
    repeats = tied == tied[0]
    repeats[0] = False
    own = np.isfinite(tied) & ~repeats
    tied[own] = tied_together(tied[own], preferred)
    tied = np.where(repeats, tied[0], tied)
    if response.entry is not None:
        ended = np.where(np.isfinite(tied[1]), tied[1], tied[0])
        tied[-1] = np.minimum(tied[-1], np.nextafter(ended, -np.inf))
    return replace(response, **dict(zip(names, tied, strict=True)))
