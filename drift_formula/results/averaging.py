"""The results' methods for population averages and their contrasts."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import pandas as pd

from drift_formula.fitted.model import FittedModel
from drift_formula.predict import averages, contrasts
from drift_formula.predict.average_table import AverageTable
from drift_formula.predict.averages import Averaging
from drift_formula.results.base import ResultsBase, results_method

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Columns = str | Sequence[str] | None


class AverageEstimates:
    """The methods that one fit shares with pooled fits."""

    def _tabulated(self, table: Callable[[FittedModel], AverageTable]) -> AverageTable:
        """Return the table of these results, given the function that makes that of a fit."""
        raise NotImplementedError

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
        debias : bool, default True
            Whether to correct the average of the predictions with the weighted residuals, which
            removes most of the bias of a wrong or shrunk model. The plain average has narrower
            intervals, which hold only if the model is right.

        Returns
        -------
        DataFrame
            The columns of ``set`` and ``by``, any ``at``, and ``estimate``, ``se``, ``lower`` and
            ``upper``. The intervals treat the covariates as fixed. If an average cannot be
            corrected, a column ``note`` says why.

        Examples
        --------
        >>> from drift_formula import drift
        >>> data = {"x": [0, 0, 0, 1, 1, 1], "y": [1, 2, 3, 2, 4, 12]}
        >>> results = drift("y | x ~ lognormal", data).fit()
        >>> results.average("mean", set={"x": [0, 1]}).estimate.round(2).tolist()
        [2.0, 6.0]
        """

        def table(fitted: FittedModel) -> AverageTable:
            asked = Averaging.of(fitted, which, at, cause, alpha, debias)
            return averages.average(asked, set, by, newdata)

        return self._tabulated(table).frame(alpha)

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
        which, at, set, by, newdata, cause, alpha, debias
            As in `average`. ``by`` uses the observed values, so it may name ``variable``.
            ``which="location"`` gives the effect on the scale of the coefficients.
        values : sequence, optional
            The values to compare: ``(a, b)`` compares b with a. If there are more, each is compared
            with the first.
        kind : {"difference", "ratio"}, default "difference"
            For a slope, the ratio is per unit of the covariate. For the location, it is the model's
            hazard, odds, rate or time ratio, as in `ratios`.
        pairwise : bool, default False
            Whether to compare all pairs of levels. The intervals and p-values then hold for all
            the pairs at once, by Tukey's method, within each combination of ``set``, ``by`` and
            ``at``.
        interaction : bool, default False
            Whether to compare the contrast in each combination of ``set`` and ``by`` with that in
            the first.
        simultaneous : bool, default False
            Whether the intervals and p-values hold for all the rows of the result at once.

        Returns
        -------
        DataFrame
            ``contrast``, followed by the columns of `average` and ``pvalue``.

        Examples
        --------
        >>> from drift_formula import drift
        >>> data = {"arm": ["a", "a", "b", "b"], "y": [-1.0, 1.0, 4.0, 6.0]}
        >>> drift("y | arm ~ normal", data).fit().contrast("arm").round(2)
          contrast  estimate    se  lower  upper  pvalue
        0    b - a       5.0  1.41  -1.08  11.08    0.07
        """
        given = variable, values, kind, set, by, newdata, pairwise, interaction, simultaneous

        def table(fitted: FittedModel) -> AverageTable:
            asked = Averaging.of(fitted, which, at, cause, alpha, debias, pairs=True)
            return contrasts.contrast(asked, contrasts.Comparison(*given))

        return self._tabulated(table).frame(alpha)


class AverageMethods(AverageEstimates, ResultsBase):
    def _tabulated(self, table: Callable[[FittedModel], AverageTable]) -> AverageTable:
        return table(self.fitted_model)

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
        which, at, set, by, newdata, cause, alpha, debias
            As in `average`. By default a censored response shows its survival function, and a
            ``Causes`` response shows the cumulative incidence of each cause in a panel. If the
            quantity needs ``at`` and none is given, it is drawn over the range of the response.
        along : str, optional
            A covariate for the horizontal axis, which is set to values over its training range.
        """
        from drift_formula.plots.averages import plot_average

        asked = which, at, set, by, along, newdata, cause, alpha, debias
        return plot_average(self.fitted_model, *asked, ax)
