"""Prediction intervals from the errors on rows that the network was not trained on."""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import special

from drift_formula.exceptions import DataWarning, warn

# More absolute errors than this are thinned, evenly in rank.
KEPT_ERRORS = 2000


@dataclass(frozen=True)
class HeldOutErrors:
    """Absolute errors in rising order, and the total weight of the rows up to each."""

    sizes: np.ndarray
    ranks: np.ndarray
    rmse: float

    @classmethod
    def of(cls, errors: np.ndarray, weights: np.ndarray) -> "HeldOutErrors":
        """The record of these errors, with their frequency weights."""
        order = np.argsort(np.abs(errors))
        kept = np.linspace(0, len(order) - 1, min(len(order), KEPT_ERRORS)).round().astype(int)
        rmse = math.sqrt(np.average(errors**2, weights=weights))
        return cls(np.abs(errors)[order][kept], np.cumsum(weights[order])[kept], rmse)

    def half_width(self, alpha: float) -> float:
        """The split-conformal bound: of m errors, the one of rank (1 - alpha)(m + 1)."""
        if not 0 < alpha < 1:
            raise ValueError(f"alpha must lie between 0 and 1, not {alpha!r}.")
        count = self.ranks[-1]
        position = np.searchsorted(self.ranks, (1 - alpha) * (count + 1) - 1e-9)
        if position < len(self.sizes):
            return float(self.sizes[position])
        warn(
            f"A {100 * (1 - alpha):g}% prediction interval needs {math.ceil(1 / alpha - 1)} "
            f"validation rows and the fit had {count:g}, so this one assumes normal errors. "
            "Raise alpha or validation_split.",
            DataWarning,
        )
        return float(max(self.sizes[-1], self.rmse * special.stdtrit(count, 1 - alpha / 2)))


@dataclass(frozen=True)
class LoairPrediction:
    """Predictions, with intervals for a new response at each row."""

    _estimates: pd.Series
    _errors: HeldOutErrors

    def summary_frame(self, alpha: float = 0.05) -> pd.DataFrame:
        """The predictions and their intervals.

        Parameters
        ----------
        alpha : float
            The share of new responses that may fall outside, on average over all rows.

        Returns
        -------
        DataFrame
            ``row`` (the label), ``at`` (NaN), ``estimate``, ``lower`` and ``upper``, on the index
            of the data.
        """
        estimates, width = self._estimates.to_numpy(), self._errors.half_width(alpha)
        return pd.DataFrame(
            {
                "row": self._estimates.index.to_flat_index(),
                "at": np.nan,
                "estimate": estimates,
                "lower": estimates - width,
                "upper": estimates + width,
            },
            self._estimates.index,
        )
