"""The results' methods that give effects in the response's own units, averaged over rows."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import pandas as pd

from drift_formula.predict import averages, contrasts
from drift_formula.predict.averages import Averaging
from drift_formula.results.base import ResultsBase, results_method

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Columns = str | Sequence[str] | None


class AverageMethods(ResultsBase):
    @results_method
    def average(
        self,
        which: str | None = None,
        at: Any = None,
        *,
        set: Mapping[str, Any] | None = None,
        by: Columns = None,
        newdata: Any = None,
        cause: Any = None,
        alpha: float = 0.05,
    ) -> pd.DataFrame:
        """A quantity of the whole population of rows: of the mixture of their distributions.

        A mean or a probability is the average of the rows' own. A median is the value that half of
        the population would fall below, and not the average of their medians.

        Parameters
        ----------
        which, at, cause
            As in `predict`, less ``location``, ``scale`` and ``terms``.
        set : dict, optional
            Columns to overwrite in every row, with one value or a list. Each combination gives an
            average, as in ``{"arm": ["a", "b"]}``.
        by : str or list of str, optional
            Columns whose groups are averaged apart. The model need not read them.
        newdata : DataFrame, optional
            The rows, weighted if they have the weights column. By default the training rows.
        alpha : float, default 0.05

        Returns
        -------
        DataFrame
            The columns of ``set`` and ``by``, then ``at``, ``estimate``, ``se``, ``lower`` and
            ``upper``. The limits come from the fit's covariance, and take the rows as fixed.

        Examples
        --------
        >>> from drift_formula import drift
        >>> data = {"x": [0, 0, 1, 1], "y": [-1.0, 1.0, 4.0, 6.0]}
        >>> drift("y | x ~ normal", data).fit().average("cdf", 5, set={"x": [1]}).round(2)
           x  at  estimate    se  lower  upper
        0  1   5       0.5  0.28   0.08   0.92
        """
        asked = Averaging.of(self.fitted_model, which, at, cause, alpha)
        return averages.average(asked, self.fitted_model, set, by, newdata)

    @results_method
    def contrast(
        self,
        variable: str,
        which: str | None = None,
        at: Any = None,
        *,
        values: Sequence[Any] | None = None,
        kind: str = "difference",
        by: Columns = None,
        newdata: Any = None,
        cause: Any = None,
        alpha: float = 0.05,
    ) -> pd.DataFrame:
        """How an `average` changes when one covariate is changed in every row.

        Parameters
        ----------
        variable : str
            A column. Each level of a factor, or the higher of two numbers, is set against the
            first or the formula's reference level. Any other number gives its average slope.
        which, at, by, newdata, cause, alpha
            As in `average`. ``by`` reads the rows as they were, so it may name ``variable``.
            ``which="location"`` gives the effect on the scale of the coefficients.
        values : sequence, optional
            ``(a, b)`` for b against a. With more values, each is set against the first.
        kind : {"difference", "ratio"}
            A slope's ratio is that per unit of the variable. That of the location is the model's
            hazard, odds, rate or time ratio, as `ratios` gives it.

        Returns
        -------
        DataFrame
            ``contrast``, the columns of ``by``, then ``at``, ``estimate``, ``se``, ``lower``,
            ``upper`` and ``pvalue``.

        Examples
        --------
        >>> from drift_formula import drift
        >>> data = {"arm": ["a", "a", "b", "b"], "y": [-1.0, 1.0, 4.0, 6.0]}
        >>> drift("y | arm ~ normal", data).fit().contrast("arm", "quantile", 0.9).round(2)
          contrast   at  estimate   se  lower  upper  pvalue
        0    b - a  0.9       5.0  1.0   3.04   6.96     0.0
        """
        asked = Averaging.of(self.fitted_model, which, at, cause, alpha, pairs=True)
        return contrasts.contrast(asked, self.fitted_model, variable, values, kind, by, newdata)

    @results_method
    def plot_average(
        self,
        which: str | None = None,
        at: Any = None,
        *,
        set: Mapping[str, Any] | None = None,
        by: Columns = None,
        along: str | None = None,
        newdata: Any = None,
        cause: Any = None,
        alpha: float = 0.05,
        ax: Any = None,
    ) -> "Figure":
        """Adjusted curves with pointwise bands: `average`, with a curve for each setting and group.

        Parameters
        ----------
        which, at, set, by, newdata, cause, alpha
            As in `average`. By default a censored response shows its survival, and ``Causes`` the
            incidence of each in a panel. A quantity that needs ``at`` and has none is drawn across
            the range of the response.
        along : str, optional
            A covariate to set to values across its training range, as the horizontal axis.
        """
        from drift_formula.plots.averages import plot_average

        asked = which, at, set, by, along, newdata, cause, alpha
        return plot_average(self.fitted_model, *asked, ax)
