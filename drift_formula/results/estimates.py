"""The results' methods that describe the model: estimates, tests and effects."""

import math
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from drift_formula.fitted.model import FittedModel
from drift_formula.fitted.partial_likelihood import about_fit
from drift_formula.fitting.checks.convergence import convergence_problem
from drift_formula.inference import coefficients
from drift_formula.inference.coefficients import constrained
from drift_formula.inference.likelihood_ratio import likelihood_ratio
from drift_formula.predict.residuals import log_likelihoods
from drift_formula.results.base import ResultsBase, fitted_model_of, results_method

if TYPE_CHECKING:
    from statsmodels.iolib.summary import Summary


def _log_likelihood(fitted: FittedModel) -> float:
    rows = fitted.sample.rows
    if not fitted.family.predicts("density"):
        objective, theta = about_fit(fitted, fitted.family, rows)
        return objective.value(theta)
    return float(rows.weights @ log_likelihoods(fitted.conditional(rows, quiet=True), rows))


class EstimateMethods(ResultsBase):
    @cached_property
    def _linear(self) -> coefficients.Estimates:
        return coefficients.coefficients(self.fitted_model)

    def _column(self, name: str) -> pd.Series:
        return self._linear.table()[name].rename(None)

    @property
    @results_method
    def params(self) -> pd.Series:
        """The linear coefficients, in the data's units. A collinear column's is NaN."""
        return self._column("coef")

    @property
    @results_method
    def bse(self) -> pd.Series:
        """Their standard errors. One whose estimate runs off to infinity has none."""
        return self._column("std err")

    @property
    @results_method
    def tvalues(self) -> pd.Series:
        """Their z statistics."""
        return self._column("z")

    @property
    @results_method
    def pvalues(self) -> pd.Series:
        """Their two-sided p-values."""
        return self._column("P>|z|")

    @results_method
    def conf_int(self, alpha: float = 0.05) -> pd.DataFrame:
        """Their confidence limits, in the columns 0 and 1."""
        return self._linear.table(alpha).iloc[:, -2:].set_axis([0, 1], axis="columns")

    @results_method
    def cov_params(self) -> pd.DataFrame:
        """Their covariance matrix."""
        return pd.DataFrame(
            self._linear.covariance, self._linear.names, self._linear.names, copy=True
        )

    @results_method
    def ratios(self, kind: str | None = None, alpha: float = 0.05) -> pd.DataFrame:
        """The summary's hazard, odds, rate or time ratios, with limits ``lower`` and ``upper``.

        ``kind`` chooses where a model has two, as in ``"hazard"`` for ``weibull``.
        """
        return coefficients.as_ratios(
            *coefficients.chosen_log_ratios(self.fitted_model, kind, alpha)
        )

    @property
    @results_method
    def thresholds(self) -> pd.Series:
        """The cut-points of ``polr``, for each stratum if there are strata."""
        found = coefficients.thresholds(self.fitted_model)
        if found is None:
            raise AttributeError("Only polr has thresholds, and only without joint().")
        return pd.Series(found.values, found.names)

    @property
    @results_method
    def marginal_llf(self) -> float:
        """The log-likelihood with the random effects integrated out. Without any, it is `llf`.

        It is NaN where they were fitted as coefficients: by Adam, or by the first release.
        """
        return self.llf + self.fitted_model.integration

    @cached_property
    @results_method
    def llf(self) -> float:
        """The log-likelihood at the estimates, without the penalties. It may be a partial one."""
        if self.fitted_model.llf is not None:
            return self.fitted_model.llf
        return sum(map(_log_likelihood, self.fitted_model.parts.values()))

    @property
    @results_method
    def nobs(self) -> float:
        """The number of rows used, or their total frequency weight."""
        return self.fitted_model.counts["Observations"]

    @property
    @results_method
    def edf(self) -> float:
        """The effective number of parameters, with the flow's. NaN for networks fitted by Adam."""
        return self.fitted_model.total_edf

    @property
    @results_method
    def aic(self) -> float:
        """Akaike's criterion, from `edf`. NaN for a weighted likelihood, which is no true one."""
        weighted = self._encoder.sampled or self.fitted_model.family.needs_sandwich
        return math.nan if weighted else 2 * self.edf - 2 * self.llf

    @property
    @results_method
    def bic(self) -> float:
        """Schwarz's criterion, from `edf` and `nobs`, or a partial likelihood's events."""
        events = self.fitted_model.counts["Events"] if self.fitted_model.family.support.steps else 0
        return self.aic + (math.log(events or self.nobs) - 2) * self.edf

    @property
    @results_method
    def converged(self) -> bool:
        """Whether the fit reached a finite optimum."""
        return not any(map(convergence_problem, self.fitted_model.parts.values()))

    @results_method
    def summary(self, alpha: float = 0.05) -> "Summary":
        """A statsmodels ``Summary``, with ``as_text()``, ``as_html()`` and ``as_latex()``."""
        from drift_formula.tables.summary import summarise

        criteria = {"Log-likelihood": self.llf, "AIC": self.aic, "BIC": self.bic}
        if self.fitted_model.groups is not None:
            criteria["Marginal log-lik."] = self.marginal_llf
        criteria = {} if self._encoder.sampled else criteria
        return summarise(self.fitted_model, self._linear, criteria, alpha)

    @results_method
    def t_test(self, r_matrix: Any) -> Any:
        """A z test of each constraint on `params`, like ``"a = b, c = 0"``, as in statsmodels."""
        return constrained("t_test", self._linear, r_matrix, use_t=self._linear.df is not None)

    @results_method
    def wald_test(self, r_matrix: Any, scalar: bool = True) -> Any:
        """The joint chi-squared test of constraints on `params`, as in statsmodels."""
        return constrained(
            "wald_test", self._linear, r_matrix, use_f=self._linear.df is not None, scalar=scalar
        )

    @results_method
    def compare_lr_test(self, restricted: "EstimateMethods") -> tuple[float, float, float]:
        """The likelihood ratio against a nested model: the statistic, its p-value and its df.

        With penalised terms the df are effective ones and the test is approximate. For one whole
        term, `term_tests` is better calibrated. Random effects are integrated out, and the p-value
        allows for variances that the restricted model holds at 0, as ``poisson`` does the
        dispersion of ``negbin``.
        """
        return likelihood_ratio(
            self.fitted_model, fitted_model_of(restricted), self.llf - restricted.llf
        )

    @property
    @results_method
    def history(self) -> pd.DataFrame:
        """The ``training`` and ``validation`` loss by epoch, for ``method="adam"``."""
        losses = self.fitted_model.history
        if losses is None:
            raise AttributeError('Only a fit with method="adam" has a training history.')
        epochs = pd.RangeIndex(1, len(losses) + 1, name="epoch")
        return pd.DataFrame(np.array(losses), epochs, ["training", "validation"])
