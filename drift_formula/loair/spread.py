"""How each local coefficient varied in training, binned so that it can outlive the rows."""

from dataclasses import dataclass

import numpy as np

BINS = 128
QUANTILES = (0.05, 0.5, 0.95)


@dataclass(frozen=True)
class CoefficientSpread:
    """One local coefficient, over the rows where its column is not zero.

    Elsewhere it multiplies zero, so the data say nothing about it. ``points`` has the centres of
    the occupied cells of a grid over ``feature`` and the coefficient, and ``shares`` their weights.
    ``feature`` is None for an indicator, which has one value on all these rows.
    """

    term: str
    name: str
    feature: str | None
    mean: float
    sd: float
    quantiles: np.ndarray
    points: np.ndarray
    shares: np.ndarray

    @classmethod
    def of(
        cls,
        term: str,
        name: str,
        feature: str | None,
        along: np.ndarray,
        values: np.ndarray,
        weights: np.ndarray,
    ) -> "CoefficientSpread":
        """The spread of the coefficient's ``values``, with its feature's values in ``along``."""
        weights = weights / weights.sum()
        mean, order = weights @ values, np.argsort(values)
        quantiles = values[order[np.searchsorted(np.cumsum(weights[order]), QUANTILES)]]
        (columns, across), (lines, up) = _binned(along), _binned(values)
        shares = np.bincount(columns * BINS + lines, weights)
        cells = np.flatnonzero(shares) if feature else np.arange(0)
        points = np.column_stack([across[cells // BINS], up[cells % BINS]])
        sd = float(np.sqrt(weights @ (values - mean) ** 2))
        return cls(term, name, feature, float(mean), sd, quantiles, points, shares[cells])


def _binned(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each value's nearest node, and the nodes."""
    low, high = values.min(), values.max()
    positions = np.rint((values - low) / (high - low or 1) * (BINS - 1))
    return positions.astype(np.intp), np.linspace(low, high, BINS)
