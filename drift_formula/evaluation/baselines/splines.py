"""The classical baselines' spline bases, arranged so that every penalty is diagonal."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np
from scipy import linalg
from scipy.interpolate import CubicSpline

MOST_KNOTS = 300


@dataclass(frozen=True)
class Margin:
    """Functions of one variable. The first is constant, and ``penalty`` is each one's roughness."""

    evaluate: Callable[[np.ndarray], np.ndarray]
    penalty: np.ndarray


def thin_plate(x: np.ndarray, size: int) -> Margin:
    """A thin plate regression spline, mgcv's default, that continues linearly beyond the data.

    It has a constant, a line, and the ``size - 2`` smoothest natural cubic splines with a knot at
    every distinct value.
    """
    values = np.unique(x)
    if len(values) < 2:
        return Margin(lambda new: np.ones((len(new), 1)), np.zeros(1))
    values = values[np.linspace(0, len(values) - 1, min(len(values), MOST_KNOTS)).astype(int)]
    centre, spread = values.mean(), values.std()
    knots = np.unique((values - centre) / spread)
    line = np.column_stack([np.ones(len(knots)), knots])

    kernel = np.abs(knots[:, None] - knots) ** 3
    eigenvalues, vectors = linalg.eigh(kernel)
    leading = vectors[:, np.argsort(-np.abs(eigenvalues))[:size]]
    natural = leading @ linalg.null_space(line.T @ leading)
    roughness, rotation = np.linalg.eigh(natural.T @ kernel @ natural)
    usable = roughness > 1e-12 * np.abs(eigenvalues).max()
    curves = kernel @ natural @ rotation[:, usable] / np.sqrt(roughness[usable])
    curves -= line @ np.linalg.lstsq(line, curves, rcond=None)[0]
    # Curves of unit roughness, rotated to be orthonormal on the knots (Demmler and Reinsch).
    shapes, sizes, _ = np.linalg.svd(curves, full_matrices=False)
    spline = CubicSpline(knots, np.hstack([line, shapes * np.sqrt(len(knots))]), bc_type="natural")

    def evaluate(new: np.ndarray) -> np.ndarray:
        scaled = (new - centre) / spread
        inside = np.clip(scaled, knots[0], knots[-1])
        return spline(inside) + (scaled - inside)[:, None] * spline(inside, 1)

    return Margin(evaluate, np.concatenate([[0.0, 0.0], (sizes[:1] / sizes) ** 2]))


def cyclic(period: float, size: int) -> Margin:
    """Sines and cosines, which are the eigenfunctions of a periodic cubic spline's penalty."""
    harmonics = np.arange(1, max(size // 2, 1) + 1)

    def evaluate(new: np.ndarray) -> np.ndarray:
        angles = 2 * np.pi * np.outer(new / period, harmonics)
        return np.hstack([np.ones((len(new), 1)), 2**0.5 * np.sin(angles), 2**0.5 * np.cos(angles)])

    return Margin(evaluate, np.concatenate([[0.0], harmonics**4.0, harmonics**4.0]))


def tensor_columns(margins: Sequence[Margin], values: Sequence[np.ndarray]) -> np.ndarray:
    """Every product of one function from each margin, with the last margin varying fastest."""
    bases = (margin.evaluate(x) for margin, x in zip(margins, values, strict=True))
    return reduce(lambda a, b: (a[:, :, None] * b[:, None, :]).reshape(len(a), -1), bases)


def tensor_positions(margins: Sequence[Margin]) -> np.ndarray:
    """Which function of each margin is in each tensor column, of shape (margins, columns)."""
    return np.indices([len(margin.penalty) for margin in margins]).reshape(len(margins), -1)
