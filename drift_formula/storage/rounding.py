"""Rounding, so that a stored number cannot be matched exactly against a guessed row."""

import numpy as np


def to_multiple(values: np.ndarray, step: np.ndarray | float) -> np.ndarray:
    """Round to the nearest multiples of ``step``, except where that is not positive and finite."""
    usable = np.isfinite(step) & np.greater(step, 0)
    step = np.where(usable, step, 1.0)
    return np.where(usable, np.rint(values / step) * step, values)


def to_bits(values: np.ndarray, bits: int, rule: np.ufunc = np.rint) -> np.ndarray:
    """Round to this many significant binary digits.

    >>> to_bits(np.array([3.0, 100.0, 101.0]), 5).tolist()
    [3.0, 100.0, 100.0]
    """
    fractions, exponents = np.frexp(values)
    return np.ldexp(rule(np.ldexp(fractions, bits)), exponents - bits)
