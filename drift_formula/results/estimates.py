"""The results' methods that describe the model: estimates, tests and effects."""

import math
from dataclasses import asdict
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from drift_formula.exceptions import warn
from drift_formula.fitting.checks.fit_quality import convergence_problem
from drift_formula.fitting.partial_view import about_fit
from drift_formula.inference import coefficients, effects, proportionality, variance_components
from drift_formula.inference.constraints import constrained
from drift_formula.inference.nested import likelihood_ratio
from drift_formula.predict.residuals import log_likelihoods
from drift_formula.results.base import Fitted, state_of
from drift_formula.results.level_effects import LevelEffects

if TYPE_CHECKING:
    from statsmodels.iolib.summary import Summary


class Estimates(Fitted):
    @cached_property
    def _linear(self) -> coefficients.Estimates:
        return coefficients.coefficients(self._state)

    def _column(self, name: str) -> pd.Series:
        return self._linear.table()[name].rename(None)

    @property
    def params(self) -> pd.Series:
        """The linear coefficients, in the data's units. A collinear column's is NaN."""
        return self._column("coef")

    @property
    def bse(self) -> pd.Series:
        """Their standard errors. One whose estimate runs off to infinity has none."""
        return self._column("std err")

    @property
    def tvalues(self) -> pd.Series:
        """Their z statistics."""
        return self._column("z")

    @property
    def pvalues(self) -> pd.Series:
        """Their two-sided p-values."""
        return self._column("P>|z|")

    def conf_int(self, alpha: float = 0.05) -> pd.DataFrame:
        """Their confidence limits, in the columns 0 and 1."""
        return self._linear.table(alpha).iloc[:, -2:].set_axis([0, 1], axis="columns")

    def cov_params(self) -> pd.DataFrame:
        """Their covariance matrix."""
        return pd.DataFrame(
            self._linear.covariance, self._linear.names, self._linear.names, copy=True
        )

    def ratios(self, kind: str | None = None, alpha: float = 0.05) -> pd.DataFrame:
        """The summary's hazard, odds, rate or time ratios, with limits ``lower`` and ``upper``.

        ``kind`` chooses where a model has two, as in ``"hazard"`` for ``weibull``.
        """
        return coefficients.as_ratios(*coefficients.chosen_log_ratios(self._state, kind, alpha))

    @property
    def thresholds(self) -> pd.Series:
        """The cut-points of ``polr``, for each stratum if there are strata."""
        found = coefficients.thresholds(self._fit, self._encoder)
        if found is None:
            raise AttributeError("Only polr has thresholds, and only without joint().")
        return pd.Series(found.values, found.names)

    @property
    def random_sd(self) -> pd.Series:
        """The standard deviation of each random effect."""
        return variance_components.random_sd(self._fit)

    def random_cov(self, term: str | None = None) -> pd.DataFrame:
        """The covariance matrix of a random term's effects, in the units of its part.

        ``term`` is as in `term_tests`, or the name of its groups. One alone need not be named.
        """
        placed = variance_components.find_random(self._fit, term)
        found = variance_components.Components.of(self._fit, placed)
        return pd.DataFrame(found.matrix, list(found.names), list(found.names))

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
        placed = variance_components.find_random(self._fit, term)
        table = variance_components.level_effects(self._fit, self._encoder, placed, alpha)
        scale = self._fit.family.effect_scale(self._encoder, placed.part)
        return LevelEffects.of(table, placed.label, scale)

    @property
    def marginal_llf(self) -> float:
        """The log-likelihood with the random effects integrated out. Without any, it is `llf`.

        It is NaN where they were fitted as coefficients: by Adam, or by the first release.
        """
        return self.llf + self._state.integration

    @cached_property
    def llf(self) -> float:
        """The log-likelihood at the estimates, without the penalties. It may be a partial one."""
        if self._llf is not None:
            return self._llf
        rows = self._sample.rows
        if not self._fit.family.predicts("density"):
            objective, theta = about_fit(self._fit, self._fit.family, rows)
            return objective.value(theta)
        return float(rows.weights @ log_likelihoods(self._fit.conditional(rows, quiet=True), rows))

    @property
    def nobs(self) -> float:
        """The number of rows used, or their total frequency weight."""
        return self._state.counts["Observations"]

    @property
    def edf(self) -> float:
        """The effective number of parameters, with the flow's. NaN for networks fitted by Adam."""
        return self._state.edf

    @property
    def aic(self) -> float:
        """Akaike's criterion, from `edf`. NaN for a weighted likelihood, which is no true one."""
        weighted = self._encoder.sampled or self._state.fit.family.needs_sandwich
        return math.nan if weighted else 2 * self.edf - 2 * self.llf

    @property
    def bic(self) -> float:
        """Schwarz's criterion, from `edf` and `nobs`, or a partial likelihood's events."""
        events = self._state.counts["Events"] if self._state.fit.family.support.steps else 0
        return self.aic + (math.log(events or self.nobs) - 2) * self.edf

    @property
    def converged(self) -> bool:
        """Whether the fit reached a finite optimum."""
        return not convergence_problem(self._fit)

    def summary(self, alpha: float = 0.05) -> "Summary":
        """A statsmodels ``Summary``, with ``as_text()``, ``as_html()`` and ``as_latex()``."""
        from drift_formula.tables.summary import summarise

        criteria = {"Log-likelihood": self.llf, "AIC": self.aic, "BIC": self.bic}
        if self._state.fit.groups is not None:
            criteria["Marginal log-lik."] = self.marginal_llf
        criteria = {} if self._encoder.sampled else criteria
        return summarise(self._described, self._linear, criteria, alpha)

    def term_tests(self) -> pd.DataFrame:
        """Each term's ``edf``, and the ``statistic``, ``df`` and ``pvalue`` of a test that it is 0.

        A factor is tested jointly. A network trained by gradient steps has no test.
        """
        tests, columns = self._state.tests, ["edf", "statistic", "df", "pvalue"]
        index = pd.Index(list(tests), name="term")
        return pd.DataFrame(map(asdict, tests.values()), index, columns, dtype=float)

    def t_test(self, r_matrix: Any) -> Any:
        """A z test of each constraint on `params`, like ``"a = b, c = 0"``, as in statsmodels."""
        return constrained("t_test", self._linear, r_matrix, use_t=self._linear.df is not None)

    def wald_test(self, r_matrix: Any, scalar: bool = True) -> Any:
        """The joint chi-squared test of constraints on `params`, as in statsmodels."""
        return constrained(
            "wald_test", self._linear, r_matrix, use_f=self._linear.df is not None, scalar=scalar
        )

    def compare_lr_test(self, restricted: "Estimates") -> tuple[float, float, float]:
        """The likelihood ratio against a nested model: the statistic, its p-value and its df.

        With penalised terms the df are effective ones and the test is approximate. For one whole
        term, `term_tests` is better calibrated. Random effects are integrated out, and the p-value
        allows for variances that the restricted model holds at 0, as ``poisson`` does the
        dispersion of ``negbin``.
        """
        return likelihood_ratio(self._state, state_of(restricted), self.llf - restricted.llf)

    def check_proportionality(self) -> pd.DataFrame:
        """Score tests of proportional hazards as in R's ``cox.zph``, or of proportional odds.

        For other models the test is that a term shifts the whole latent distribution equally. A
        rejection at 5% comes with a warning that names the ``varying`` term to add.

        Returns
        -------
        DataFrame
            ``statistic``, ``df`` and ``pvalue`` for each location term, and ``global``.
        """
        tests = proportionality.check_proportionality(self._fitted)
        if remedy := proportionality.remedy(tests, self._fitted):
            warn(remedy, UserWarning)
        return tests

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
        asked = term, at, alpha, simultaneous, reference, combined
        return effects.partial_effect(self._fit, self._encoder, self._views, *asked)

    @property
    def history(self) -> pd.DataFrame:
        """The ``training`` and ``validation`` loss by epoch, for ``method="adam"``."""
        losses = self._state.history
        if losses is None:
            raise AttributeError('Only a fit with method="adam" has a training history.')
        epochs = pd.RangeIndex(1, len(losses) + 1, name="epoch")
        return pd.DataFrame(np.array(losses), epochs, ["training", "validation"])
