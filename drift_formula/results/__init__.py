"""The results that `fit` returns. Each method passes its work to a lower layer."""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from drift_formula.fitted.base import only_columns
from drift_formula.inference.coefficients import chosen_log_ratios
from drift_formula.results.averaging import AverageMethods
from drift_formula.results.base import description_of, results_method
from drift_formula.results.estimates import EstimateMethods, total_llf
from drift_formula.results.forecasts import ForecastMethods
from drift_formula.results.predictions import PredictionMethods
from drift_formula.results.terms import TermMethods
from drift_formula.storage import write

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from drift_formula.evaluation.comparison import Comparison
    from drift_formula.evaluation.validation import Validation

__all__ = ["DriftResults"]

Terms = str | Sequence[str] | None


class DriftResults(
    EstimateMethods, TermMethods, PredictionMethods, AverageMethods, ForecastMethods
):
    """The results of a fitted model, as returned by ``drift(...).fit()``. They are immutable.

    Wherever a method takes ``newdata``, the default is the training data. The result has the index
    of those data, with NaN for observations that have a missing value. Every plot method takes
    ``ax``, a matplotlib Axes for each of its panels, and returns the ``Figure``.

    Examples
    --------
    >>> from drift_formula import drift
    >>> from drift_formula.datasets import simulate_fire_calls
    >>> results = drift("Surv(time, event) | nb(hour) ~ cox", simulate_fire_calls(1000)).fit()
    >>> bool(results.term_tests().loc["nb(hour)", "pvalue"] < 0.001)
    True
    """

    def __repr__(self) -> str:
        return f"<DriftResults {self._encoder.formula.text!r}, {self.nobs:,.10g} observations>"

    def _repr_html_(self) -> str:
        return self.summary().as_html()

    @results_method
    def plot_effects(
        self,
        terms: Terms = None,
        ax: Any = None,
        *,
        alpha: float = 0.05,
        simultaneous: bool = False,
        ratio: bool = False,
    ) -> "Figure":
        """Plot the `partial_effect` of each term, with its confidence band.

        If the formula has a dot, or eight terms or more, the panels are in order of `importance`.
        With a dot, only the first 24 terms of each parameter are shown. For ``multinomial``, a
        panel has each class's probability, with the other covariates at typical values.

        Parameters
        ----------
        terms : str or list of str, optional
            The terms to plot. By default all of them, except random terms beside others.
        ax : Axes or sequence of Axes, optional
            Where to draw, with one Axes for each panel.
        alpha : float, default 0.05
            The bands have the confidence level ``1 - alpha``.
        simultaneous : bool, default False
            Whether to draw simultaneous bands instead of pointwise ones.
        ratio : bool, default False
            Whether to draw location effects as ratios, such as hazard or relative risk ratios.
        """
        from drift_formula import plots

        return plots.plot_effects(self, terms, ax, alpha, simultaneous, ratio)

    @results_method
    def plot_distribution(
        self,
        newdata: Any = None,
        which: str | None = None,
        *,
        along: str | None = None,
        at: Any = None,
        cause: Any = None,
        alpha: float = 0.05,
        ax: Any = None,
    ) -> "Figure":
        """Plot the predictive distributions of some observations, or along one covariate.

        Parameters
        ----------
        newdata : DataFrame, optional
            The observations to plot. By default they are three that span the range of the
            predictions. With ``along``, it is one row of covariate values to hold fixed, and any
            covariate that it lacks is held at a typical value.
        which : str, optional
            What to plot: ``density``, ``cdf``, ``survival``, ``hazard``, ``cumhazard``,
            ``log_cumhazard``, ``incidence`` or ``probabilities``. With ``along`` it can also be
            ``centiles``, ``ridgeline`` or, for a ``Binomial`` response, ``proportion``.
        along : str, optional
            A covariate to vary over its training range.
        at : list, optional
            The values of the response, or the probabilities of the centiles.
        cause : optional
            For a ``Causes`` response, the cause to plot. By default each has a panel.
        alpha : float, default 0.05
            The bands have the confidence level ``1 - alpha``.
        """
        from drift_formula import plots

        return plots.plot_distribution(self, newdata, which, along, at, alpha, ax, cause)

    @results_method
    def plot_diagnostics(
        self, newdata: Any = None, terms: Terms = None, ax: Any = None, *, seed: int = 0
    ) -> "Figure":
        """Plot the residual diagnostics.

        The panels are a worm plot, a histogram of the probability integral transform (PIT), a
        rootogram for counts, and the quantile residuals against each covariate. A proportional
        hazards model also shows its Schoenfeld residuals, with their test.

        Parameters
        ----------
        newdata : DataFrame, optional
            Held-out observations, with their responses.
        terms : str or list of str, optional
            The terms whose covariates to plot the residuals against.
        seed : int, default 0
            The seed for the randomised residuals of censored and discrete responses.
        """
        from drift_formula import plots

        return plots.plot_diagnostics(self, newdata, terms, ax, seed)

    @results_method
    def plot_history(self, ax: Any = None) -> "Figure":
        """Plot the losses in `history`, and mark the epoch whose weights were kept."""
        from drift_formula import plots

        return plots.plot_history(self.history, ax)

    @results_method
    def report(self, path: str | os.PathLike[str]) -> None:
        """Write a self-contained HTML page with the summary, effect plots and diagnostics."""
        from drift_formula.tables.report import write_report

        write_report(self, path)

    @results_method
    def compare(
        self,
        *baselines: str,
        test: Any = None,
        cv: Any = 5,
        uncertainty: bool = False,
        at: Any = None,
        seed: int = 0,
        n_jobs: int | None = None,
        progress: bool | None = None,
    ) -> "Comparison":
        """Compare this model with classical ones, by their scores on the same held-out data.

        Parameters
        ----------
        *baselines : {"polr", "multinom", "gam", "ols", "pam", "km"}
            The models to compare with. By default all that suit the response.
        test : DataFrame, optional
            The observations to score. Without them, every model is cross-validated on the folds of
            ``cv``.
        cv, uncertainty, at, seed, n_jobs, progress
            As in `cross_validate`.

        Returns
        -------
        Comparison
            The scores, with ``table``, ``summary()`` and ``plot()``.
        """
        from drift_formula.evaluation.comparison import compare

        return compare(self, baselines, test, cv, n_jobs, progress, seed, uncertainty, at)

    @results_method
    def validate(
        self,
        newdata: Any = None,
        at: Any = None,
        *,
        cause: Any = None,
        alpha: float = 0.05,
        cv: Any = None,
        uncertainty: bool = False,
        seed: int = 0,
        n_jobs: int | None = None,
        progress: bool | None = None,
    ) -> "Validation":
        """Measure discrimination and calibration on data that the model was not fitted to.

        Parameters
        ----------
        newdata : DataFrame, optional
            Held-out observations, with their responses. Without them, the model is cross-validated
            on the folds of ``cv``.
        at : value or list of values, optional
            ``auc``, ``brier`` and ``observed_expected`` then refer to the event that the response
            is at most this value. For survival times the default is the median follow-up. For
            unordered classes, the event is that the response is this class.
        cause : optional
            For a ``Causes`` response, the cause whose cumulative incidence is validated.
        alpha : float, default 0.05
            The confidence intervals have the level ``1 - alpha``. The measure ``coverage`` is
            always that of 95% prediction intervals.
        cv, uncertainty, seed, n_jobs, progress
            As in `cross_validate`. By default there are ten folds, which never split a cluster.

        Returns
        -------
        Validation
            The measures, with ``table``, ``summary()`` and ``plot()``.
        """
        from drift_formula.evaluation.validation import validate

        options = cv, uncertainty, seed, n_jobs, progress
        return validate(self, newdata, at, cause, alpha, *options)

    @results_method
    def plot_ratios(
        self,
        kind: str | None = None,
        terms: str | Sequence[str] | None = None,
        *,
        labels: Mapping[str, str] | None = None,
        levels: Mapping[str, Mapping[Any, str]] | None = None,
        alpha: float = 0.05,
        ax: Any = None,
    ) -> "Figure":
        """Draw a forest plot of `ratios`, with reference levels and the numbers beside it.

        Parameters
        ----------
        kind : str, optional
            The kind of ratio, as in `ratios`.
        terms : str or list of str, optional
            The terms to show, in this order. By default all linear terms and factors.
        labels, levels : dict, optional
            Display names, as in `table`: ``{"sex": "Sex"}`` and ``{"sex": {1: "Male", 2:
            "Female"}}``.
        alpha : float, default 0.05
            The confidence intervals have the level ``1 - alpha``.
        """
        from drift_formula.tables.forest_plot import plot_ratios

        ratio, logs = chosen_log_ratios(self.fitted_model, kind, alpha)
        return plot_ratios(self.fitted_model, ratio, logs, terms, labels, levels, alpha, ax)

    @results_method
    def save(self, path: str | os.PathLike[str], data: bool = False) -> None:
        """Save the results in one file, which `load` opens.

        Parameters
        ----------
        path : str or path-like
            The file to write.
        data : bool, default False
            Whether to include the training data. Without them, anything that could disclose a
            single observation is rounded or averaged. That moves random effects, and the curves of
            ``coxph`` and ``finegray``, by at most a tenth of a standard error, and changes their
            standard errors. The file is still not anonymous: the manual's page on saved models
            lists what it reveals.
        """
        write(path, description_of(self.fitted_model, total_llf(self.fitted_model), data))

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the results without any column that ``save(data=True)`` would leave out."""
        fitted = self.fitted_model
        sample = fitted.training and only_columns(fitted.training, *fitted.design_columns)
        model = self.model and type(self.model)(sample or fitted.encoder)
        return DriftResults, (model, fitted.with_training(sample))
