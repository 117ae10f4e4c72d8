"""The results of `pool`, which combine the fits to multiply imputed data."""

import math
import statistics
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy import special

from drift_formula.engine.design.layout import full_label
from drift_formula.engine.device import torch_defaults
from drift_formula.fitted.model import FittedModel
from drift_formula.inference import hypotheses
from drift_formula.inference.coefficients import (
    as_ratios,
    chosen_log_ratios,
    coefficients,
    with_saved_design_df,
)
from drift_formula.pooling.averages import pooled_table
from drift_formula.pooling.notes import notes
from drift_formula.pooling.profiles import with_profiles
from drift_formula.pooling.rubin import FTest, Pooled, from_p_values, joint_wald, total_covariance
from drift_formula.predict.average_table import AverageTable
from drift_formula.results import DriftResults
from drift_formula.results.averaging import AverageEstimates

if TYPE_CHECKING:
    from statsmodels.iolib.summary import Summary

_EFFECT = ["effect", "se", "lower", "upper"]
_Table = Callable[[DriftResults, float], pd.DataFrame]  # of one fit, at the level 1 - alpha


def pooled_log_ratios(
    pooled: "PooledResults", kind: str | None, alpha: float
) -> tuple[str, pd.DataFrame]:
    """Return the name of a kind of ratio, and the table of its pooled logarithms."""
    name, first = chosen_log_ratios(pooled._first, kind, alpha)

    def table(results: DriftResults, alpha: float) -> pd.DataFrame:
        logs = chosen_log_ratios(results.fitted_model, kind, alpha)[1]
        return logs.loc[first.index].iloc[:, [0, 1, 4, 5]]

    return name, pooled._intervals(table, alpha)


def events(fitted: FittedModel) -> float | None:
    """Return the number of events, including those whose time is not known exactly."""
    counts, encoder = fitted.counts, fitted.encoder
    if encoder.formula.response.kind == "interval" and encoder.model.outcome != "positive":
        return None
    kinds = ("Events", "Left-censored", "Interval-censored", "Successes")
    return sum(counts.get(kind, 0) for kind in kinds) or None


def _complete_df(fitted: FittedModel) -> float:
    """Return the default complete-data degrees of freedom of one fit."""
    if (most := with_saved_design_df(fitted).df.most) < math.inf:
        return most
    if fitted.clusters is not None:
        return fitted.clusters - 1
    if fitted.family.learns_from_events:
        # A hazard model's sample size is its number of events, and its baseline costs no df.
        return (events(fitted) or 0) - float(np.nansum([t.edf for t in fitted.tests().values()]))
    edf = fitted.total_edf
    if math.isnan(edf):  # a network's degrees of freedom are unknown after Adam
        edf = sum(float(part.edf.sum()) for part in fitted.parts.values())
    return fitted.counts["Observations"] - edf


class PooledResults(AverageEstimates):
    """The read-only results of fits to imputed data sets, combined by `pool`."""

    def __init__(self, results: Sequence[DriftResults], df_complete: float | None) -> None:
        self._results, self._names = tuple(results), results[0].params.index
        typical = float(np.mean([*map(_complete_df, self._fits)]))
        self._given, self._complete = bool(df_complete), float(df_complete or max(typical, 1.0))

    def _complete_of(self, df: Any) -> Any:
        """Return the complete-data df of estimates that have these df in each fit."""
        return self._complete if self._given else np.fmin(np.mean(df, 0), self._complete)

    @property
    def _firth(self) -> bool:
        """Whether any fit is by Firth's method, and so has profile intervals."""
        return any(p.firth for each in self._results for p in each.fitted_model.parts.values())

    def _profiled(self, pooled: Pooled, values: np.ndarray, table: _Table) -> Pooled:
        """Add the profiles that follow from the intervals in the last columns of a fit's table."""

        def bounds(alpha: float) -> np.ndarray:
            return np.array([table(each, alpha).iloc[:, -2:] for each in self._results])

        return with_profiles(pooled, values, bounds) if self._firth else pooled

    def _intervals(self, table: _Table, alpha: float) -> pd.DataFrame:
        """Pool the fits' tables of estimates, standard errors, and lower and upper bounds."""
        tables = [table(each, alpha) for each in self._results]
        values, errors, _, upper = np.array(tables).transpose(2, 0, 1)
        with np.errstate(divide="ignore", invalid="ignore"):  # the width gives the fit's own df
            df = special.stdtridf(alpha / 2, (values - upper) / errors)
        df = np.where((df > 0) & (df < 1e9), df, math.inf)  # 1e10 is scipy's infinity
        pooled = Pooled.of(tables[0].index, values, errors, self._complete_of(df))
        return self._profiled(pooled, values, table).table(alpha)

    @property
    def _fits(self) -> tuple[FittedModel, ...]:
        return tuple(each.fitted_model for each in self._results)

    @property
    def _first(self) -> FittedModel:
        """The first fit, which stands for all in what they share, such as the terms."""
        return self._fits[0]

    def __repr__(self) -> str:
        return f"<PooledResults {self._first.encoder.formula.text!r}, {len(self._results)} fits>"

    def _repr_html_(self) -> str:
        return self.summary().as_html()

    @cached_property
    def _values(self) -> np.ndarray:
        return np.array([each.params[self._names] for each in self._results])

    @cached_property
    def _covariances(self) -> np.ndarray:
        return np.array([each.cov_params().loc[self._names, self._names] for each in self._results])

    @cached_property
    def _linear(self) -> Pooled:
        errors = np.array([each.bse[self._names] for each in self._results])
        complete = self._complete_of([each.df_resid[self._names] for each in self._results])
        pooled = Pooled.of(self._names, self._values, errors, complete)
        return self._profiled(pooled, self._values, lambda r, a: r.conf_int(a).loc[self._names])

    @cached_property
    def _terms(self) -> dict[str, list[str]]:
        """The names of the coefficients of each linear term."""
        encoder = self._first.encoder
        return {
            cause + full_label(part, term.label): [
                cause + full_label(each, name)
                for each in encoder.classes[1:] or [part]
                for name in term.names
            ]
            for cause in self._first.parts
            for part in encoder.parts
            for term in encoder.linear[part]
        }

    @property
    @torch_defaults
    def results(self) -> tuple[DriftResults, ...]:
        """The fits that were pooled."""
        return self._results

    @property
    @torch_defaults
    def nobs(self) -> float:
        """The number of observations, or their total weight, averaged over the fits."""
        return statistics.mean(each.nobs for each in self._results)

    @property
    @torch_defaults
    def df_complete(self) -> float:
        """The complete-data degrees of freedom, which there would be with nothing missing."""
        return self._complete

    @property
    @torch_defaults
    def params(self) -> pd.Series:
        """The mean of each linear coefficient over the fits."""
        return pd.Series(self._linear.values, self._names, copy=True)

    @property
    @torch_defaults
    def bse(self) -> pd.Series:
        """The standard errors, which combine the within- and between-imputation variance."""
        return pd.Series(self._linear.standard_errors, self._names, copy=True)

    @property
    @torch_defaults
    def df(self) -> pd.Series:
        """The Barnard-Rubin degrees of freedom of each coefficient."""
        return pd.Series(self._linear.df, self._names, copy=True)

    @property
    @torch_defaults
    def fmi(self) -> pd.Series:
        """The fraction of missing information of each coefficient."""
        return pd.Series(self._linear.missing_information, self._names)

    @property
    @torch_defaults
    def tvalues(self) -> pd.Series:
        """The t statistic of each coefficient."""
        return self._linear.table()["t"].rename(None)

    @property
    @torch_defaults
    def pvalues(self) -> pd.Series:
        """The two-sided p-value of each coefficient, from a t distribution with `df`."""
        return self._linear.table()["P>|t|"].rename(None)

    @torch_defaults
    def conf_int(self, alpha: float = 0.05) -> pd.DataFrame:
        """Return the confidence interval of each coefficient, in the columns 0 and 1."""
        return self._linear.table(alpha).iloc[:, -2:].set_axis([0, 1], axis="columns")

    @torch_defaults
    def cov_params(self) -> pd.DataFrame:
        """Return the total covariance matrix of the coefficients."""
        total = total_covariance(self._values, self._covariances)
        return pd.DataFrame(total, self._names, self._names)

    @torch_defaults
    def t_test(self, r_matrix: Any) -> Any:
        """Return `DriftResults.t_test`, with each function of the coefficients pooled."""
        tested = [hypotheses.tested(coefficients(fit), r_matrix) for fit in self._fits]
        values, errors, df = np.array(
            [(each.values, each.standard_errors, each.df_resid) for each, _ in tested]
        ).transpose(1, 0, 2)
        found = Pooled.of(tested[0][0].names, values, errors, self._complete_of(df))
        return hypotheses.t_tests(found.values, found.standard_errors, found.df, tested[0][1])

    def _tabulated(self, table: Callable[[FittedModel], AverageTable]) -> AverageTable:
        return pooled_table(self._fits, table, self._complete_of)

    @torch_defaults
    def ratios(self, kind: str | None = None, alpha: float = 0.05) -> pd.DataFrame:
        """Return the ratios of `DriftResults.ratios`, pooled on the log scale."""
        return as_ratios(*pooled_log_ratios(self, kind, alpha))

    @torch_defaults
    def term_tests(self) -> pd.DataFrame:
        """Return each term's mean ``edf``, and an F test that the term has no effect.

        The test has a ``statistic``, ``df``, ``df_denom`` and ``pvalue``. For a linear term it is
        the Wald test D1. A penalised term has different coefficients in each fit, so its p-values
        are combined instead, by the approximate rule D2.
        """
        tests = [each.term_tests() for each in self._results]
        linear = self._terms
        rows = {}
        for label in tests[0].index:
            edf, pvalues = np.array([test.loc[label, ["edf", "pvalue"]] for test in tests]).T
            if label in linear and self._firth:
                test = self._profile_test(label, [test.loc[label] for test in tests])
            elif label in linear:
                df = self._complete_of([t.loc[label].get("df_denom", math.inf) for t in tests])
                test = joint_wald(*self._tested(label), float(df))
            else:
                test = from_p_values(pvalues, 1)
            rows[label] = edf.mean(), *test
        columns = ["edf", "statistic", "df", "df_denom", "pvalue"]
        return pd.DataFrame([*rows.values()], tests[0].index, columns, dtype=float)

    def _profile_test(self, label: str, tests: list[pd.Series]) -> FTest:
        """Return the test of a linear term's only coefficient, or else D2 of the fits' tests."""
        name, *others = self._terms[label]
        pvalues = np.array([test["pvalue"] for test in tests])
        # With an interaction, the term's test is not that of its coefficient.
        if others or not np.allclose(pvalues, [r.pvalues[name] for r in self._results], 1e-3, 0):
            return from_p_values(pvalues, max(test["df"] for test in tests))
        row = list(self._linear.names).index(name)
        df = self._linear.profiles[row][1] if row in self._linear.profiles else self.df[name]
        return self.tvalues[name] ** 2, 1, df, self.pvalues[name]

    def _tested(self, label: str) -> tuple[np.ndarray, np.ndarray]:
        """Return each fit's effects of a linear term, as its test has them, and covariances."""
        tests = [each.fitted_model.tests()[label] for each in self._results]
        if len({None if t.effects is None else t.effects.shape for t in tests}) > 1:
            # An effect is not estimable in every fit.
            return np.empty((len(tests), 0)), np.empty((len(tests), 0, 0))
        if tests[0].effects is not None:
            return np.array([t.effects for t in tests]), np.array([t.covariance for t in tests])
        chosen = self._names.get_indexer(pd.Index(self._terms[label]))
        chosen = chosen[~np.isnan(self._values[:, chosen]).all(0)]
        return self._values[:, chosen], self._covariances[:, chosen[:, None], chosen]

    def _points(self, effect: pd.DataFrame) -> Any:
        """Return the points of a fit's effect, or None for lags and thresholds, which all share."""
        points = effect.iloc[:, : -len(_EFFECT)]
        names = [
            name.removesuffix("_") if name[:-1] in _EFFECT else name for name in points.columns
        ]
        if names[0] == "coefficient" and names[0] not in self._first.encoder.schema:
            return None if self._first.encoder.response_levels else points.iloc[:, 1].unique()
        return (
            points.set_axis(names, axis=1)
            if self._first.encoder.schema.keys() >= {*names}
            else None
        )

    @torch_defaults
    def partial_effect(
        self,
        term: str,
        at: Any = None,
        alpha: float = 0.05,
        *,
        reference: Any = None,
        combined: bool = False,
    ) -> pd.DataFrame:
        """Return `DriftResults.partial_effect`, pooled separately at each point.

        ``at`` defaults to the points of the first fit. Each fit centres a curve on its own data, so
        pass ``reference`` to make all the curves zero at the same point.
        """
        if at is None:
            at = self._points(self._results[0].partial_effect(term))

        def effect(results: DriftResults, alpha: float) -> pd.DataFrame:
            return results.partial_effect(term, at, alpha, reference=reference, combined=combined)

        first = effect(self._results[0], alpha)
        found = self._intervals(lambda *given: effect(*given)[_EFFECT], alpha)
        return first.assign(**dict(zip(_EFFECT, found.to_numpy().T[[0, 1, 4, 5]], strict=True)))

    @torch_defaults
    def summary(self, alpha: float = 0.05) -> "Summary":
        """Return a statsmodels ``Summary``, with ``as_text``, ``as_html`` and ``as_latex``."""
        from drift_formula.tables.summary_formats import make_summary

        fitted = self._first
        family = fitted.family
        linear = self._linear.table(alpha)
        scale = fitted.effect_scale("location")
        tables = [(f"Coefficients ({scale})", linear)]
        for name in family.ratios(fitted.encoder):
            ratios = as_ratios(*pooled_log_ratios(self, name, alpha))
            ratios = ratios.set_axis([name, *linear.columns[-2:]], axis=1)
            tables.append((f"{name.capitalize()}s", ratios))
        tests = self.term_tests().astype({"df": "Int64"})
        single = (term for term, names in self._terms.items() if len(names) == 1)
        tests = tests.drop([term for term in single if fitted.tests()[term].effects is None])
        random_sd = pd.concat([each.random_sd for each in self._results], axis=1)
        tables += [
            ("Terms", tests.set_axis(["edf", "F", "df", "df denom", "p-value"], axis=1)),
            ("Random effects, averaged over the fits", random_sd.mean(axis=1).to_frame("std dev")),
            ("Missing information", pd.DataFrame({"fraction": self.fmi, "df": self.df})),
        ]
        counted = [count for each in self._results if (count := events(each.fitted_model))]
        facts = [
            ("Formula", fitted.encoder.formula.text),
            ("Model", f"{family.model.name} ({family.description})"),
            ("Observations", f"{self.nobs:,.10g}"),
            *([("Events", f"{np.mean(counted):,.10g}")] if counted else []),
            ("Imputations", str(len(self._results))),
            ("Covariance", fitted.covariance_label),
            ("Complete-data df", f"{self._complete:,.6g}"),
        ]
        lacking = [*self._names[np.isnan(self._linear.standard_errors)]]
        remarks = [*notes(self._results, self._firth, lacking)]
        return make_summary("Pooled DRIFT regression results", facts, tables, remarks)
