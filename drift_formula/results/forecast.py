"""The forecast that ``results.forecast`` returns."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False, repr=False)
class Forecast:
    """Simulated future paths of a time series, as returned by ``results.forecast``.

    Attributes
    ----------
    paths : DataFrame
        The simulated values, with a row for each future time and a column for each path.
    history : Series
        The last observed values of the response.

    Examples
    --------
    >>> import numpy as np
    >>> from drift_formula import drift
    >>> data = {"y": np.random.default_rng(0).normal(size=100).cumsum()}
    >>> drift("y | lags(y, 2) ~ normal", data).fit().forecast(3).quantiles([0.1, 0.9]).shape
    (3, 2)
    """

    paths: pd.DataFrame
    history: pd.Series

    def quantiles(self, at: Sequence[float] = (0.025, 0.1, 0.5, 0.9, 0.975)) -> pd.DataFrame:
        """Return the quantiles of the paths, with a row per time and a column per probability."""
        return self.paths.quantile(list(np.atleast_1d(at)), axis="columns").T

    def mean(self) -> pd.Series:
        """Return the mean of the paths at each future time."""
        return self.paths.mean(axis="columns")

    def plot(self, ax: Any = None) -> "Figure":
        """Draw a fan chart: the history, the median, and 50%, 80% and 95% prediction intervals."""
        from drift_formula.plots import plot_forecast

        return plot_forecast(self, ax)

    def __repr__(self) -> str:
        return f"Forecast from {self.paths.shape[1]:,} paths\n{self.quantiles()}"

    def _repr_html_(self) -> str:
        return self.quantiles().to_html(float_format="{:.5g}".format, max_rows=60)
