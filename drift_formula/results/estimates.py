"""The results' methods for coefficients, their tests, and measures of fit."""

import math
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from drift_formula.fitted.model import FittedModel
from drift_formula.fitted.partial_likelihood import about_fit
from drift_formula.fitting.checks.convergence import convergence_problem
from drift_formula.inference import coefficients, hypotheses
from drift_formula.inference.likelihood_ratio import likelihood_ratio
from drift_formula.inference.profiles import profile_intervals
from drift_formula.inference.variance_components import marginal_edf, printed_statistic
from drift_formula.predict.residuals import log_likelihoods
from drift_formula.results.base import ResultsBase, fitted_model_of, results_method

if TYPE_CHECKING:
    from statsmodels.iolib.summary import Summary


def _log_likelihood(fitted: FittedModel) -> float:
    rows = fitted.sample.rows
    if fitted.family.has_likelihood and not fitted.family.has_row_likelihood():
        objective, theta = about_fit(fitted, fitted.family, rows)
        return objective.value(theta)
    distribution = fitted.distribution(rows, quiet=True)
    each = log_likelihoods(fitted.family, distribution, rows)
    return float(rows.weights @ each) + fitted.llf_shortfall


def total_llf(fitted: FittedModel) -> float:
    """Return the log-likelihood, or the quasi-likelihood of a family that has none."""
    return sum(map(_log_likelihood, fitted.parts.values())) if fitted.llf is None else fitted.llf


class EstimateMethods(ResultsBase):
    @cached_property
    def _linear(self) -> coefficients.Estimates:
        return coefficients.coefficients(self.fitted_model)

    def _column(self, name: str) -> pd.Series:
        return self._linear.table()[name].rename(None)

    @property
    @results_method
    def params(self) -> pd.Series:
        """The estimated linear coefficients, in the units of the data.

        A coefficient that was dropped because of collinearity is NaN.
        """
        return pd.Series(self._linear.values, self._linear.names, copy=True)

    @property
    @results_method
    def bse(self) -> pd.Series:
        """The standard errors of `params`. An infinite estimate has NaN."""
        return pd.Series(self._linear.standard_errors, self._linear.names)

    @property
    @results_method
    def tvalues(self) -> pd.Series:
        """The Wald statistics of `params`: each estimate divided by its standard error.

        After Firth's bias reduction, they are the signed roots of penalised likelihood ratios.
        """
        return self._column("z")

    @property
    @results_method
    def pvalues(self) -> pd.Series:
        """The two-sided p-values of `tvalues`, for the tests that each of `params` is zero."""
        return self._column("P>|z|")

    @property
    @results_method
    def df_resid(self) -> pd.Series:
        """The degrees of freedom of the t test of each of `params`, infinite for a z test."""
        return pd.Series(self._linear.df_resid, self._linear.names)

    @results_method
    def conf_int(self, alpha: float = 0.05, method: str | None = None) -> pd.DataFrame:
        """Return the confidence intervals of `params`.

        Parameters
        ----------
        alpha : float, default 0.05
            The intervals have the level ``1 - alpha``.
        method : {"wald", "profile"}, optional
            The default is Wald's intervals, or profile-likelihood ones after Firth's bias
            reduction. For other fits, ``"profile"`` needs the training rows.

        Returns
        -------
        DataFrame
            The lower bounds in column 0 and the upper bounds in column 1.
        """
        if method not in (None, "wald", "profile"):
            raise ValueError(f'method must be "wald" or "profile", not {method!r}.')
        if method == "profile":
            return pd.DataFrame(profile_intervals(self.fitted_model, alpha), self._linear.names)
        linear = replace(self._linear, profiles=dict) if method else self._linear
        return linear.table(alpha).iloc[:, -2:].set_axis([0, 1], axis="columns")

    @results_method
    def cov_params(self) -> pd.DataFrame:
        """Return the estimated covariance matrix of `params`."""
        return pd.DataFrame(
            self._linear.covariance, self._linear.names, self._linear.names, copy=True
        )

    @results_method
    def ratios(self, kind: str | None = None, alpha: float = 0.05) -> pd.DataFrame:
        """Return the hazard, odds, rate or time ratios, with their confidence intervals.

        Parameters
        ----------
        kind : str, optional
            The kind of ratio, for a model that has two, such as ``"hazard"`` for ``weibull``.
            ``"zero"`` gives the odds ratios of a hurdle's zero part.
        alpha : float, default 0.05
            The intervals have the level ``1 - alpha``.

        Returns
        -------
        DataFrame
            The ratio, ``lower`` and ``upper`` for each coefficient, as in the summary.
        """
        return coefficients.as_ratios(
            *coefficients.chosen_log_ratios(self.fitted_model, kind, alpha)
        )

    @property
    @results_method
    def thresholds(self) -> pd.Series:
        """The estimated thresholds (cut-points) of ``polr``, for each stratum if it has any."""
        found = coefficients.thresholds(self.fitted_model)
        if found is None:
            raise AttributeError(
                "Only polr has thresholds, and only if joint() does not move them."
            )
        return pd.Series(found.values, found.names)

    @property
    @results_method
    def marginal_llf(self) -> float:
        """The marginal log-likelihood, with the random effects integrated out.

        After REML it is still the maximum of the unrestricted likelihood, so that models with
        different fixed effects can be compared. It equals `llf` if there are no random effects. It
        is NaN if they were fitted as penalised coefficients, as by ``method="adam"`` or in a file
        of release 0.1.0.
        """
        return self.llf + self.fitted_model.marginal_minus_conditional

    @property
    @results_method
    def marginal_aic(self) -> float:
        """The AIC of `marginal_llf`, which counts variances in place of the groups' effects."""
        return self._criterion(self.marginal_llf, marginal_edf(self.fitted_model), 2.0)

    @property
    @results_method
    def marginal_bic(self) -> float:
        """The BIC of `marginal_llf`, which counts variances in place of the groups' effects."""
        return self._criterion(self.marginal_llf, marginal_edf(self.fitted_model), self._log_size)

    def _criterion(self, llf: float, edf: float, cost: float) -> float:
        weighted = self._encoder.sampled or self.fitted_model.family.needs_sandwich
        return math.nan if weighted else cost * edf - 2 * llf

    @property
    def _log_size(self) -> float:
        events = self.fitted_model.counts["Events"] if self.fitted_model.family.support.steps else 0
        return math.log(events or self.nobs)

    @cached_property
    @results_method
    def llf(self) -> float:
        """The log-likelihood at the estimates, without the penalties.

        For a model that is fitted by partial likelihood, it is the partial log-likelihood.
        """
        self._require_likelihood("log-likelihood")
        return total_llf(self.fitted_model)

    def _require_likelihood(self, name: str) -> None:
        if not self.fitted_model.family.has_likelihood:
            raise ValueError(self.fitted_model.family.refusal(name))

    @property
    @results_method
    def nobs(self) -> float:
        """The number of observations used, or the sum of their frequency weights."""
        return self.fitted_model.counts["Observations"]

    @property
    @results_method
    def edf(self) -> float:
        """The effective degrees of freedom of the model, including those of the flow.

        It is NaN if the model has networks that were fitted by Adam.
        """
        return self.fitted_model.total_edf

    @property
    @results_method
    def aic(self) -> float:
        """Akaike's information criterion, ``2 * edf - 2 * llf``.

        It is NaN for a likelihood with sampling or censoring weights, which is not a true
        likelihood.
        """
        return self._criterion(self.llf, self.edf, 2.0)

    @property
    @results_method
    def bic(self) -> float:
        """The Bayesian information criterion, ``log(nobs) * edf - 2 * llf``.

        For a partial likelihood, the number of events takes the place of `nobs`.
        """
        return self._criterion(self.llf, self.edf, self._log_size)

    @property
    @results_method
    def converged(self) -> bool:
        """Whether the fit converged to a finite optimum."""
        return not any(map(convergence_problem, self.fitted_model.parts.values()))

    @results_method
    def summary(self, alpha: float = 0.05) -> "Summary":
        """Summarise the fit, with confidence intervals at the level ``1 - alpha``.

        Returns
        -------
        Summary
            A statsmodels summary, with ``as_text()``, ``as_html()`` and ``as_latex()``.
        """
        from drift_formula.tables.summary import summarise

        names = {"Log-likelihood": "llf", "AIC": "aic", "BIC": "bic"}
        criteria = {label: printed_statistic(self, name) for label, name in names.items()}
        criteria = {} if self._encoder.sampled or None in criteria.values() else criteria
        return summarise(self.fitted_model, self._linear, criteria, alpha)

    @results_method
    def t_test(self, r_matrix: Any) -> Any:
        """Test each of some hypotheses about `params`, as in statsmodels.

        Parameters
        ----------
        r_matrix : str, array or tuple
            The hypotheses, such as ``"a = b, c = 0"``. A nonlinear function, such as
            ``"-Intercept / dose"``, gets its standard error by the delta method. It may use ``**``,
            ``exp``, ``log``, ``log2``, ``log10``, ``sqrt``, ``expit`` and ``logit``.

        Returns
        -------
        ContrastResults
            A t test of each hypothesis, or a z test if the degrees of freedom are infinite.
        """
        return hypotheses.t_test(self._linear, r_matrix)

    @results_method
    def wald_test(self, r_matrix: Any, scalar: bool = True) -> Any:
        """Test hypotheses about `params` jointly, as in statsmodels.

        Parameters
        ----------
        r_matrix : str, array or tuple
            The hypotheses, such as ``"a = b, c = 0"``.
        scalar : bool, default True
            Whether the statistic is a float instead of an array.

        Returns
        -------
        ContrastResults
            An F test, or a chi-squared test if the degrees of freedom are infinite.
        """
        return hypotheses.wald_test(self._linear, r_matrix, scalar)

    @results_method
    def compare_lr_test(self, restricted: "EstimateMethods") -> tuple[float, float, float]:
        """Test this model against a nested one, by the likelihood ratio.

        With penalised terms, the test uses effective degrees of freedom and is approximate. To test
        one whole term, `term_tests` is better calibrated. Random effects are integrated out. The
        p-value allows for parameters that the restricted model puts on the boundary of their range,
        such as a variance of 0, or the dispersion of ``negbin`` in ``poisson``. With an estimated
        scale it comes from an F distribution, and for least squares it is that of R's ``anova``.

        For the quasi families and ``gamma``, terms of the mean get an F test. The statistic is then
        divided by Pearson's dispersion, and F is the statistic over its degrees of freedom.

        Parameters
        ----------
        restricted : DriftResults
            The fit of the smaller model to the same observations.

        Returns
        -------
        tuple of float
            The likelihood ratio statistic, its p-value and its degrees of freedom.
        """
        full, other = self.fitted_model, fitted_model_of(restricted)
        return likelihood_ratio(full, other, (total_llf(full), total_llf(other)))

    @property
    @results_method
    def history(self) -> pd.DataFrame:
        """The ``training`` and ``validation`` loss in each epoch of ``method="adam"``."""
        losses = self.fitted_model.history
        if losses is None:
            raise AttributeError('Only a fit with method="adam" has a training history.')
        epochs = pd.RangeIndex(1, len(losses) + 1, name="epoch")
        return pd.DataFrame(np.array(losses), epochs, ["training", "validation"])
