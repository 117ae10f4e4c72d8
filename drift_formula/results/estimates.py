"""The results' methods that describe the model: estimates, tests and effects."""

import math
from collections.abc import Callable
from dataclasses import asdict
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import pandas as pd

from drift_formula.exceptions import FormulaError, warn
from drift_formula.fitted.model import FittedModel
from drift_formula.fitted.partial_likelihood import about_fit
from drift_formula.fitting.checks.convergence import convergence_problem
from drift_formula.formula.spelling import listing
from drift_formula.inference import coefficients, effects, proportionality, variance_components
from drift_formula.inference.coefficients import constrained
from drift_formula.inference.likelihood_ratio import likelihood_ratio
from drift_formula.predict.residuals import log_likelihoods
from drift_formula.results.base import ResultsBase, fitted_model_of, results_method
from drift_formula.results.level_effects import LevelEffects

if TYPE_CHECKING:
    from statsmodels.iolib.summary import Summary

Table = TypeVar("Table", pd.Series, pd.DataFrame)


def _by_cause(fitted: FittedModel, table: Callable[[FittedModel], Table]) -> Table:
    """Return the model's table, or those of its competing causes with their names as prefixes."""
    if not fitted.encoder.by_cause:
        return table(fitted)
    return pd.concat([table(part).add_prefix(p, axis=0) for p, part in fitted.parts.items()])


def _of_term(fitted: FittedModel, term: Any) -> tuple[FittedModel, Any]:
    """Return the model that has this term, and the term's name without the prefix of a cause."""
    for prefix, part in fitted.parts.items():
        if str(term).startswith(prefix):
            return part, term.removeprefix(prefix) if prefix else term
    raise FormulaError(
        f"{term!r} names no cause. The terms are {listing(list(fitted.tests()), 20)}."
    )


def _log_likelihood(fitted: FittedModel) -> float:
    rows = fitted.sample.rows
    if not fitted.family.predicts("density"):
        objective, theta = about_fit(fitted, fitted.family, rows)
        return objective.value(theta)
    return float(rows.weights @ log_likelihoods(fitted.conditional(rows, quiet=True), rows))


def _proportionality(fitted: FittedModel) -> pd.DataFrame:
    tests = proportionality.check_proportionality(fitted)
    if remedy := proportionality.remedy(tests, fitted):
        warn(remedy, UserWarning)
    return tests


class Estimates(ResultsBase):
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
    def random_sd(self) -> pd.Series:
        """The standard deviation of each random effect."""
        return _by_cause(self.fitted_model, variance_components.random_sd)

    @results_method
    def random_cov(self, term: str | None = None) -> pd.DataFrame:
        """The covariance matrix of a random term's effects, in the units of its part.

        ``term`` is as in `term_tests`, or the name of its groups. One alone need not be named.
        """
        fitted, term = _of_term(self.fitted_model, term)
        placed = variance_components.find_random(fitted, term)
        found = variance_components.Components.of(fitted, placed)
        return pd.DataFrame(found.matrix, list(found.names), list(found.names))

    @results_method
    def random_effects(self, term: str | None = None, alpha: float = 0.05) -> pd.DataFrame:
        """Each group's estimated effects, as distances from the mean of all groups.

        Returns
        -------
        DataFrame
            On the groups, with the ``effect``'s name, ``estimate``, ``se``, ``lower`` and
            ``upper``. Its ``plot()`` is a caterpillar plot.

        Examples
        --------
        >>> from drift_formula import drift
        >>> data = {"g": list("aabbcc"), "y": [1.0, 3.0, 1.0, 3.0, 7.0, 9.0]}
        >>> drift("y | (1 | g) ~ normal", data).fit().random_effects()["estimate"].round(2).tolist()
        [-1.75, -1.75, 3.5]
        """
        fitted, term = _of_term(self.fitted_model, term)
        placed = variance_components.find_random(fitted, term)
        table = variance_components.level_effects(fitted, fitted.encoder, placed, alpha)
        return LevelEffects.of(table, placed.label, fitted.effect_scale(placed.part))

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
    def term_tests(self) -> pd.DataFrame:
        """Each term's ``edf``, and the ``statistic``, ``df`` and ``pvalue`` of a test that it is 0.

        A factor is tested jointly. A network trained by gradient steps has no test.
        """
        tests, columns = self.fitted_model.tests(), ["edf", "statistic", "df", "pvalue"]
        index = pd.Index(list(tests), name="term")
        return pd.DataFrame(map(asdict, tests.values()), index, columns, dtype=float)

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
    def compare_lr_test(self, restricted: "Estimates") -> tuple[float, float, float]:
        """The likelihood ratio against a nested model: the statistic, its p-value and its df.

        With penalised terms the df are effective ones and the test is approximate. For one whole
        term, `term_tests` is better calibrated. Random effects are integrated out, and the p-value
        allows for variances that the restricted model holds at 0, as ``poisson`` does the
        dispersion of ``negbin``.
        """
        return likelihood_ratio(
            self.fitted_model, fitted_model_of(restricted), self.llf - restricted.llf
        )

    @results_method
    def check_proportionality(self) -> pd.DataFrame:
        """Score tests of proportional hazards as in R's ``cox.zph``, or of proportional odds.

        For other models the test is that a term shifts the whole latent distribution equally. A
        rejection at 5% comes with a warning that names the ``varying`` term to add.

        Returns
        -------
        DataFrame
            ``statistic``, ``df`` and ``pvalue`` for each location term, and ``global``.
        """
        return _by_cause(self.fitted_model, _proportionality)

    @results_method
    def partial_effect(
        self,
        term: str,
        at: Any = None,
        alpha: float = 0.05,
        *,
        simultaneous: bool = False,
        reference: Any = None,
        combined: bool = False,
    ) -> pd.DataFrame:
        """One term's contribution to the linear predictor of its parameter.

        Smooth and numeric terms have mean 0 over the training rows, and a factor is 0 at its
        reference level. For ``lags`` without ``at``, it is the coefficient of each lag. For
        ``varying(x)`` it is the whole coefficient of x along the response, and ``at`` holds values
        of the response. With a numeric ``by=z`` it is the coefficient of z, unless ``at`` gives z
        or it is ``combined``.

        Parameters
        ----------
        term : str
            As in `term_tests`: ``"nb(x)"``, ``"district"`` or ``"scale:nb(x)"``.
        at : DataFrame, optional
            Values of the term's variables. By default a grid over their training range.
        alpha : float, default 0.05
        simultaneous : bool, default False
            Whether the band is to hold at all these points at once.
        reference : value, dict or DataFrame of one row, optional
            A point whose effect is subtracted. For ``cox``, the exponentials of the effect and its
            limits are then a hazard-ratio curve. For a term with ``by=``, the result is the whole
            difference between the points, with the main effects of its variables.
        combined : bool, default False
            Whether to add the terms that read only this term's variables: ``x + g`` to ``x:g``.

        Returns
        -------
        DataFrame
            The term's variables, then ``effect``, ``se``, ``lower`` and ``upper``.

        Examples
        --------
        >>> from drift_formula import drift
        >>> data = {"x": [0, 0, 1, 1], "y": [-1.0, 1.0, 4.0, 6.0]}
        >>> drift("y | x ~ normal", data).fit().partial_effect("x", [2], reference=0).round(2)
           x  effect   se  lower  upper
        0  2    10.0  2.0   6.08  13.92
        """
        fitted, term = _of_term(self.fitted_model, term)
        asked = term, at, alpha, simultaneous, reference, combined
        return effects.partial_effect(fitted, fitted.encoder, fitted.views(), *asked)

    @property
    @results_method
    def history(self) -> pd.DataFrame:
        """The ``training`` and ``validation`` loss by epoch, for ``method="adam"``."""
        losses = self.fitted_model.history
        if losses is None:
            raise AttributeError('Only a fit with method="adam" has a training history.')
        epochs = pd.RangeIndex(1, len(losses) + 1, name="epoch")
        return pd.DataFrame(np.array(losses), epochs, ["training", "validation"])
