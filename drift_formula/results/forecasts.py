"""The results' methods that forecast time series, and the forecasts that they return."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from drift_formula.data.columns import level_name
from drift_formula.data.future import Future, start_of
from drift_formula.formula.spelling import listing
from drift_formula.predict.forecasting import check_forecast, recent_responses, simulate
from drift_formula.results.base import ResultsBase, results_method

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_PLOTTED = 4  # series, unless the user chooses some


@dataclass(frozen=True, eq=False, repr=False)
class Forecast:
    """Simulated future paths of one or more time series, as returned by ``results.forecast``.

    With several series, every table is indexed by series and time.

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
        levels = np.atleast_1d(at).astype(float)
        return pd.DataFrame(np.quantile(self.paths, levels, axis=1).T, self.paths.index, levels)

    def mean(self) -> pd.Series:
        """Return the mean of the paths at each future time."""
        return self.paths.mean(axis="columns")

    def plot(self, ax: Any = None, *, series: Any = None) -> "Figure":
        """Draw a fan chart: the history, the median, and 50%, 80% and 95% prediction intervals.

        Parameters
        ----------
        ax : Axes or sequence of Axes, optional
            Where to draw, with one Axes for each series.
        series : label or list of labels, optional
            Which of several series to draw. By default the first four.
        """
        from drift_formula.plots import plot_forecasts
        from drift_formula.plots.style import axes_count

        if self.paths.index.nlevels == 1:
            if series is not None:
                raise ValueError("This forecast is of a single series, so it takes no series=.")
            return plot_forecasts({"": self}, ax)
        column, every = self.paths.index.names[0], self.paths.index.unique(0)
        labels = {level_name(label): label for label in every}
        chosen = series if pd.api.types.is_list_like(series) else [series]
        first = every[: int(min(_PLOTTED, axes_count(ax)))]
        names = [level_name(label) for label in (first if series is None else chosen)]
        if not names or not labels.keys() >= {*names}:
            raise ValueError(f"series must be some of {listing([*labels])}, not {series!r}.")
        return plot_forecasts({f"{column} {x}": self._of(labels[x]) for x in names}, ax)

    def _of(self, label: Any) -> "Forecast":
        past = self.history[self.history.index.get_level_values(0) == label]
        return Forecast(self.paths.loc[label], past.droplevel(0))

    def __repr__(self) -> str:
        return f"Forecast from {self.paths.shape[1]:,} paths\n{self.quantiles()}"

    def _repr_html_(self) -> str:
        return self.quantiles().to_html(float_format="{:.5g}".format, max_rows=60)


class ForecastMethods(ResultsBase):
    @results_method
    def forecast(
        self,
        steps: int,
        newdata: Any = None,
        *,
        history: Any = None,
        paths: int = 1000,
        seed: int = 0,
        uncertainty: bool = False,
    ) -> Forecast:
        """Forecast each time series by simulating paths from its end, for a model with ``lags``.

        Parameters
        ----------
        steps : int
            The number of future time steps.
        newdata : DataFrame, optional
            The future values of any other covariates, with a row for each step. If the rows have
            times, in their index or in the model's time column, they are matched by those, and by
            the column of the series if they have it.
        history : DataFrame, optional
            The rows to continue, instead of the training data. They may be of series that the fit
            has not seen, and need only the times, the series and the lagged columns.
        paths : int, default 1000
            The number of paths to simulate for each series.
        seed : int, default 0
            The seed for the simulation.
        uncertainty : bool, default False
            Whether each path has its own draw of the estimates.

        Returns
        -------
        Forecast
            The simulated ``paths``, with ``quantiles()``, ``mean()`` and ``plot()``.
        """
        fitted, start = self.fitted_model, start_of(self._encoder, history)
        check_forecast(fitted, steps, paths, start.count)
        future = Future.of(self._encoder, start, newdata, steps)
        frame = fitted.training.frame if history is None and fitted.training else history
        past = recent_responses(self._encoder, start, frame, steps)
        return Forecast(simulate(fitted, future, paths, seed, uncertainty), past)

    @results_method
    def backtest(
        self,
        steps: int,
        origins: int = 5,
        *,
        season: int | None = None,
        paths: int = 1000,
        seed: int = 0,
        n_jobs: int | None = None,
        progress: bool | None = None,
    ) -> pd.DataFrame:
        """Score forecasts from earlier origins in the data, beside a seasonal naive forecast.

        At each origin the model is fitted again, to the rows up to that time. Its forecast is given
        the actual values of any other covariates.

        Parameters
        ----------
        steps : int
            The number of time steps to forecast from each origin.
        origins : int, default 5
            The number of origins. The last is ``steps`` before the end of the data. They are
            ``steps`` apart, or closer if the first would otherwise lie in the first half.
        season : int, optional
            The length of a season, in steps. The naive forecast repeats the last one. By default
            it follows from the times, such as 24 for hours or 12 for months, or else from the data.
        paths, seed
            As for `forecast`.
        n_jobs : int, optional
            The number of processes among which the origins are divided.
        progress : bool, optional
            Whether to show a progress bar. By default one appears if the work takes long.

        Returns
        -------
        DataFrame
            A row for each step, averaged over origins and series. It has the ``crps``, the mean
            absolute error of the median (``mae``), and the ``coverage`` of 80% prediction
            intervals. The same three with the prefix ``naive_`` are those of the naive forecast.
        """
        from drift_formula.evaluation.backtest import backtest

        return backtest(self, steps, origins, season, paths, seed, n_jobs, progress)
