"""A local mean of residuals, to draw through their cloud."""

import numpy as np


def running_mean(
    x: np.ndarray, residuals: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, ...]:
    """Places, the mean there, its error for a unit sd, and the sd: by a normal kernel in ranks."""
    edges = np.unique(np.quantile(x, np.linspace(0, 1, 101)))
    _, bins = np.unique(np.searchsorted(edges, x), return_inverse=True)
    counts = np.bincount(bins, weights)
    rank = (np.cumsum(counts) - counts / 2) / counts.sum()
    kernel = np.exp(-0.5 * (np.subtract.outer(rank, rank) / (0.3 * len(x) ** -0.2)) ** 2)
    mass = kernel @ counts
    mean, square = (kernel @ np.bincount(bins, weights * residuals**k) / mass for k in (1, 2))
    sd = np.sqrt(np.maximum(square - mean**2, 0))
    return np.bincount(bins, weights * x) / counts, mean, np.sqrt(kernel**2 @ counts) / mass, sd
