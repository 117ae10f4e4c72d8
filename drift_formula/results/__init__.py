"""The results that users hold. Every method hands its work to a layer below."""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from drift_formula.fitted.base import only_columns
from drift_formula.inference.coefficients import chosen_log_ratios
from drift_formula.results.averaging import AverageMethods
from drift_formula.results.base import description_of, results_method
from drift_formula.results.estimates import EstimateMethods
from drift_formula.results.predictions import PredictionMethods
from drift_formula.results.terms import TermMethods
from drift_formula.storage import write

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from drift_formula.evaluation.comparison import Comparison
    from drift_formula.evaluation.validation import Validation

__all__ = ["DriftResults"]

Terms = str | Sequence[str] | None


class DriftResults(EstimateMethods, TermMethods, PredictionMethods, AverageMethods):
    """A fitted model, as ``drift(...).fit()`` returns it. It cannot be changed.

    Every ``newdata`` defaults to the training rows. What comes back is on its index, with NaN for
    rows that have a missing value. Every plot takes ``ax``, an Axes for each of its panels, and
    returns the matplotlib ``Figure``.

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
        """A panel for each term, or for those in ``terms``, as `partial_effect` gives it.

        Those of dots, or of eight terms or more, are in order of `importance`, and dots show the
        first 24 of each part. With ``ratio``, location effects are drawn as hazard, odds, rate or
        time ratios.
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
        """The distributions of chosen rows, or of one row as a covariate varies.

        Parameters
        ----------
        newdata : DataFrame, optional
            The rows to draw: by default three that span the predictions. With ``along``, one row
            of values to hold fixed; columns that it lacks are held at a typical value.
        which : str, optional
            ``density``, ``cdf``, ``survival``, ``hazard``, ``cumhazard``, ``log_cumhazard``,
            ``incidence`` or ``probabilities``, and with ``along`` also ``centiles``, ``ridgeline``
            or, for ``Binomial``, ``proportion``.
        along : str, optional
            A column to vary over its training range.
        at : list, optional
            The values of the response, or the probabilities of the centiles.
        cause : optional
            For ``Causes``, the one to draw. By default each has a panel.
        """
        from drift_formula import plots

        return plots.plot_distribution(self, newdata, which, along, at, alpha, ax, cause)

    @results_method
    def plot_diagnostics(
        self, newdata: Any = None, terms: Terms = None, ax: Any = None, *, seed: int = 0
    ) -> "Figure":
        """A worm plot, a PIT histogram, a rootogram of counts, and residuals by each covariate.

        A hazard model also shows its Schoenfeld residuals, with their test.
        """
        from drift_formula import plots

        return plots.plot_diagnostics(self, newdata, terms, ax, seed)

    @results_method
    def plot_history(self, ax: Any = None) -> "Figure":
        """The losses in `history`, with the epoch whose weights were kept."""
        from drift_formula import plots

        return plots.plot_history(self.history, ax)

    @results_method
    def report(self, path: str | os.PathLike[str]) -> None:
        """Write one self-contained HTML page with the summary, effects and diagnostics."""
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
        """Score this model and classical ones on the same held-out rows.

        Parameters
        ----------
        *baselines : {"polr", "gam", "ols", "pam", "km"}
            By default those that suit the response.
        test : DataFrame, optional
            Rows to score. Without them, every model is refitted on the folds of ``cv``.
        cv, uncertainty, at, seed, n_jobs, progress
            As in `cross_validate`.

        Returns
        -------
        Comparison
            With ``table``, ``summary()`` and ``plot()``.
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
        """Measure discrimination and calibration on rows that the model was not fitted to.

        Parameters
        ----------
        newdata : DataFrame, optional
            Rows with their responses. Without them, the model is refitted on the folds of ``cv``.
        at : value or list of values, optional
            ``auc``, ``brier`` and ``observed_expected`` are then of the event that the response is
            at most this. For survival times it is by default the median follow-up.
        cause : optional
            For ``Causes``, the one whose cumulative incidence is validated.
        alpha : float, default 0.05
            Of the confidence limits. ``coverage`` is always that of 95% prediction intervals.
        cv, uncertainty, seed, n_jobs, progress
            As in `cross_validate`. There are ten folds by default, which keep clusters whole.

        Returns
        -------
        Validation
            With ``table``, ``summary()`` and ``plot()``.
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
        """A forest plot of `ratios`, with each factor's reference level and the numbers beside it.

        Parameters
        ----------
        kind : str, optional
            As in `ratios`.
        terms : str or list of str, optional
            The terms to show, in this order. By default all linear terms and factors.
        labels, levels : dict, optional
            As in `table`: ``{"sex": "Sex"}`` and ``{"sex": {1: "Male", 2: "Female"}}``.
        """
        from drift_formula.tables.forest_plot import plot_ratios

        ratio, logs = chosen_log_ratios(self.fitted_model, kind, alpha)
        return plot_ratios(self.fitted_model, ratio, logs, terms, labels, levels, alpha, ax)

    @results_method
    def save(self, path: str | os.PathLike[str], data: bool = False) -> None:
        """Write one file for `load`. It holds the training rows only if ``data`` is True.

        Without them, what would give back single rows is rounded or averaged. That moves the
        curves of ``coxph`` and ``finegray``, and random effects, by at most a tenth of a standard
        error, and changes their standard errors. The file is not anonymous: the page on saved
        models lists what it reveals.
        """
        write(path, description_of(self.fitted_model, self.llf, data))

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds no column that ``save(data=True)`` would leave out."""
        fitted = self.fitted_model
        sample = fitted.training and only_columns(fitted.training, *fitted.design_columns)
        model = self.model and type(self.model)(sample or fitted.encoder)
        return DriftResults, (model, fitted.with_training(sample))
