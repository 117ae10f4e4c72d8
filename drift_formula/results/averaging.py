"""The results' methods for population averages and their contrasts."""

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
        debias: bool = True,
    ) -> pd.DataFrame:
        """Estimate a quantity of a population: of the mixture of its members' distributions.

        This is also known as standardisation, or predictive margins. A mean or a probability is the
        average of the observations' own. A median is the value that half of the population would
        fall below, which is not the average of their medians.

        Parameters
        ----------
        which, at, cause
            As in `predict`, except that ``which`` cannot be a parameter or ``terms``.
        set : dict, optional
            Covariates to set in every observation, each to one value or a list of values, as in
            ``{"arm": ["a", "b"]}``. Each combination gives an average.
        by : str or list of str, optional
            Columns that define groups to average separately. They need not be in the model.
        newdata : DataFrame, optional
            The population, which is weighted if it has the weights column. By default the training
            data.
        alpha : float, default 0.05
            The confidence intervals have the level ``1 - alpha``.

        Returns
        -------
        DataFrame
            The columns of ``set`` and ``by``, followed by ``at``, ``estimate``, ``se``, ``lower``
            and ``upper``. The intervals follow from the fit's covariance matrix by the delta
            method, and treat the covariates as fixed.

        Examples
        --------
        >>> from drift_formula import drift
        >>> data = {"x": [0, 0, 1, 1], "y": [-1.0, 1.0, 4.0, 6.0]}
        >>> drift("y | x ~ normal", data).fit().average("cdf", 5, set={"x": [1]}).round(2)
           x  at  estimate    se  lower  upper
        0  1   5       0.5  0.28    0.0    1.0
        """
        asked = Averaging.of(self.fitted_model, which, at, cause, alpha, debias)
        return averages.average(asked, set, by, newdata).frame(alpha)

    @results_method
    def contrast(
        self,
        variable: str,
        which: str | None = None,
        at: Any = None,
        *,
        values: Sequence[Any] | None = None,
        kind: str = "difference",
        pairwise: bool = False,
        interaction: bool = False,
        simultaneous: bool = False,
        set: Mapping[str, Any] | None = None,
        by: Columns = None,
        newdata: Any = None,
        cause: Any = None,
        alpha: float = 0.05,
        debias: bool = True,
    ) -> pd.DataFrame:
        """Estimate how an `average` changes when one covariate is changed in every observation.

        Parameters
        ----------
        variable : str
            The covariate. For a factor, each level is compared with the first, or with the
            formula's reference level. For a number with two values, the higher is compared with the
            lower. Any other number gives its average slope (average marginal effect).
        which, at, by, newdata, cause, alpha
            As in `average`. ``by`` uses the observed values, so it may name ``variable``.
            ``which="location"`` gives the effect on the scale of the coefficients.
        values : sequence, optional
            The values to compare: ``(a, b)`` compares b with a. If there are more, each is compared
            with the first.
        kind : {"difference", "ratio"}, default "difference"
            For a slope, the ratio is per unit of the covariate. For the location, it is the model's
            hazard, odds, rate or time ratio, as in `ratios`.

        Returns
        -------
        DataFrame
            ``contrast`` and the columns of ``by``, followed by ``at``, ``estimate``, ``se``,
            ``lower``, ``upper`` and ``pvalue``.

        Examples
        --------
        >>> from drift_formula import drift
        >>> data = {"arm": ["a", "a", "b", "b"], "y": [-1.0, 1.0, 4.0, 6.0]}
        >>> drift("y | arm ~ normal", data).fit().contrast("arm", "quantile", 0.9).round(2)
          contrast   at  estimate    se  lower  upper  pvalue
        0    b - a  0.9       5.0  1.41  -1.08  11.08    0.07
        """
        asked = Averaging.of(self.fitted_model, which, at, cause, alpha, debias, pairs=True)
        given = variable, values, kind, set, by, newdata, pairwise, interaction, simultaneous
        return contrasts.contrast(asked, contrasts.Comparison(*given)).frame(alpha)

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
        debias: bool = True,
        ax: Any = None,
    ) -> "Figure":
        """Plot `average` as covariate-adjusted curves with pointwise confidence bands.

        There is a curve for each combination of ``set`` and ``by``.

        Parameters
        ----------
        which, at, set, by, newdata, cause, alpha
            As in `average`. By default a censored response shows its survival function, and a
            ``Causes`` response shows the cumulative incidence of each cause in a panel. If the
            quantity needs ``at`` and none is given, it is drawn over the range of the response.
        along : str, optional
            A covariate for the horizontal axis, which is set to values over its training range.
        """
        from drift_formula.plots.averages import plot_average

        asked = which, at, set, by, along, newdata, cause, alpha, debias
        return plot_average(self.fitted_model, *asked, ax)
