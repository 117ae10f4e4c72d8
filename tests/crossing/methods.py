"""Every public method of the results, each with an identity that its answer must satisfy."""

import inspect
import re
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from numpy.testing import assert_allclose
from scipy import stats

from drift_formula import LoairModel, load

from .cases import CELLS, QUASI, STEP_BASELINES, free_parameters
from .checks import chances, points

RESIDUALS = ["martingale", "deviance", "cox_snell", "quantile", "score", "response", "pearson"]


class Check(NamedTuple):
    """A check of the results that have these ``methods``, in the cases to which it ``applies``.

    The long benchmark runs a slow check on only one case in ``every``.
    """

    run: Callable
    methods: tuple[str, ...]
    applies: Callable
    every: int


CHECKS = {}


def checks(*methods, applies=lambda case: True, every=1):
    """Return a decorator that adds a function to `CHECKS`."""

    def register(function):
        CHECKS[function.__name__] = Check(function, methods, applies, every)
        return function

    return register


class Recorded:
    """Stands in for the results, and adds the name of all that they answer to a set."""

    def __init__(self, results, answered):
        self._results, self._answered = results, answered

    def __getattr__(self, name):
        found = getattr(self._results, name)
        if not inspect.ismethod(found):
            self._answered.add(name)
            return found

        def call(*args, **keywords):
            answer = found(*args, **keywords)
            self._answered.add(name)
            return answer

        return call


class Asked:
    """A case, with a few rows, a quantity and some values of the response at which to ask."""

    def __init__(self, outcome, case, rows):
        self.outcome, self.case, self.rows = outcome, case, rows
        self.new = rows.dropna(subset=[c for c in "xzg" if c in rows]).tail(5)
        self.new = rows.tail(12) if case.has("lags") else self.new
        self.at = points(rows)
        self.causes = [1, 2] if "status" in rows and case.name != "finegray" else []
        self.which = {"finegray": "incidence", "clogit": "location"}.get(case.name, "cdf")
        self.point = None if case.name == "clogit" else self.at[-1]
        if case.name == "multinomial":
            self.which = "probabilities"
        if case.name in QUASI:
            self.which, self.point = "mean" if case.name == "quasipoisson" else "proportion", None
        self.weights = rows["w"] if "w" in rows else rows.get("p", pd.Series(1, rows.index))

    def of_class(self, name, term):
        """Return the term's label for the class that begins this name, if there are classes."""
        return f"{name.partition(':')[0]}:{term}" if self.case.name == "multinomial" else term


def run_checks(outcome, case, rows, results, names=CHECKS):
    """Run those of the named checks that apply to the case."""
    asked, recorded = Asked(outcome, case, rows), Recorded(results, outcome.answered)
    for name in names:
        check = CHECKS[name]
        if check.applies(case) and all(method in dir(results) for method in check.methods):
            with outcome.step(name, case):
                check.run(recorded, asked)
    plt.close("all")


def run_due_checks(outcome, case, rows, results):
    """Run the quick checks, and those slow ones whose turn it is."""
    # After the first lap only the weights and the covariance are new.
    rarity = 1 if case.seed < len(CELLS) else 7
    due = [
        name
        for turn, (name, check) in enumerate(CHECKS.items())
        if check.every == 1 or (case.seed + turn) % (check.every * rarity) == 0
    ]
    run_checks(outcome, case, rows, results, due)


def within(table, estimate, lower="lower", upper="upper"):
    slack = 1e-9 * (1 + table[estimate].abs())
    outside = (table[lower] > table[estimate] + slack) | (table[upper] < table[estimate] - slack)
    assert not outside.any(), "an estimate is outside its confidence interval"
    assert table[estimate].notna().any(), "there is no estimate"


@checks("params", "bse", "tvalues", "pvalues", "conf_int", "cov_params", "t_test", "df_resid")
def coefficients(results, asked):
    params, known = results.params, results.bse.notna().to_numpy()
    assert (results.df_resid[known] > 0).all()
    assert_allclose(results.pvalues, 2 * stats.t.sf(abs(results.tvalues), results.df_resid))
    assert_allclose(np.diag(results.cov_params())[known], results.bse[known] ** 2)
    assert_allclose(results.conf_int(method="wald").mean(axis=1)[known], params[known], atol=1e-9)
    if known.any():
        within(results.conf_int().assign(estimate=params), "estimate", 0, 1)
    wald = 2 * stats.t.sf(abs(params / results.bse), results.df_resid)
    if "Firth" not in str(results.summary()):  # whose statistics are roots of likelihood ratios
        assert_allclose(results.tvalues, params / results.bse)
    for place in np.flatnonzero(known)[:1]:
        row, pvalue = np.eye(len(params))[[place]], wald[place]
        assert_allclose(results.t_test(row).pvalue, pvalue, atol=1e-9)
        assert_allclose(results.wald_test(row).pvalue, pvalue, atol=1e-9)


@checks("summary")
def summary(results, asked):
    found = results.summary()
    assert all(len(text) > 200 for text in (found.as_text(), found.as_html(), found.as_latex()))


@checks("ratios")
def ratios(results, asked):
    found = results.ratios()
    if len(found := found.dropna() if "varying" in asked.case.formula else found):
        within(found, found.columns[0])


@checks("thresholds")
def thresholds(results, asked):
    assert (np.diff(results.thresholds.iloc[:3]) > 0).all()


@checks("random_sd", "random_cov", "random_effects")
def random_terms(results, asked):
    quasi = asked.case.name in QUASI  # which has no likelihood
    if not len(results.random_sd):
        for name in () if quasi else ("llf", "aic", "bic"):
            assert_allclose(getattr(results, f"marginal_{name}"), getattr(results, name))
        return
    assert quasi or not min(results.marginal_aic, results.marginal_bic) < -2 * results.marginal_llf
    term = next(label for label in results.term_tests().index if "|" in label)
    term = asked.of_class(results.random_sd.index[0], term)
    assert_allclose(results.random_cov(term).iloc[0, 0], results.random_sd.iloc[0] ** 2, atol=1e-12)
    within(results.random_effects(term), "estimate")
    if not quasi and results.marginal_llf > results.llf + 1e-6:  # which is at the REML estimates
        by_ml = results.model.fit(**asked.case.options | {"reml": False})
        assert results.marginal_llf <= by_ml.llf + 1e-6
    marginal = results.predict(asked.new, asked.which, asked.point, marginal=True)
    assert np.isfinite(marginal).any()
    if not asked.case.has("(."):  # a dot in the other part takes h as a covariate
        new_group = results.predict(asked.new.assign(h=-1), asked.which, asked.point)
        assert_allclose(new_group, marginal, atol=1e-9)


@checks("llf", "edf", "aic", "bic", "nobs", "marginal_llf", "marginal_aic", "marginal_bic")
def criteria(results, asked):
    assert np.isfinite(results.llf)
    assert_allclose(np.nan_to_num(results.aic - 2 * results.edf + 2 * results.llf), 0, atol=1e-8)
    assert not results.bic < results.aic - 2 * results.edf
    assert 0 < results.nobs <= max(asked.weights.sum(), len(asked.rows))


@checks("loglikeobs", "log_score", "nobs")
def likelihood(results, asked):
    each, weights = results.loglikeobs(), asked.weights
    used = weights[each.notna()]
    assert results.nobs == (len(used) if "p" in asked.rows else used.sum())
    assert_allclose(results.log_score(), (each * weights).sum() / used.sum())
    if "p" not in asked.rows and asked.case.name != "loair":
        # Least squares reports the maximum, as lm does, and predicts with the unbiased variance.
        assert np.isclose(results.llf - results.fitted_model.llf_shortfall, (each * weights).sum())
    assert_allclose(results.loglikeobs(asked.rows), each)


@checks("term_tests", "importance", "concurvity")
def terms(results, asked):
    tests = results.term_tests()
    assert tests["pvalue"].dropna().between(0, 1).all()
    assert (results.importance() >= 0).all()
    assert results.concurvity()["observed"].between(-1e-9, 1 + 1e-9).all()
    cause = {"cause": 1} if asked.causes else {}
    each = results.predict(asked.new, "terms", **cause)
    if asked.case.name == "multinomial":  # whose terms add up to the log odds of each class
        odds, last = np.log(results.predict(asked.new)).T, results.params.index[-1].split(":")[0]
        total = each.filter(regex=f"^{last}:").sum(axis=1, skipna=False)
        constant = (odds.iloc[-1] - odds.iloc[0] - total).dropna()
        return len(results.random_sd) or assert_allclose(constant, constant.mean(), atol=1e-8)
    others = tuple(f"{part}:" for part in free_parameters(asked.case.variant)[1:])
    total = each[[label for label in each if not label.startswith(others)]].sum(
        axis=1, skipna=False
    )
    location = results.predict(asked.new, "location", **cause)
    known = location.notna()
    assert_allclose((total + each.attrs["constant"]["location"])[known], location[known], atol=1e-8)


@checks("partial_effect")
def effects(results, asked):
    for label in results.term_tests().index[-2:]:
        # Slopes are in random_effects, and a flow term has no effect of its own to show.
        if "+ x |" not in label and not re.search(r"(strata|joint)\(", label):
            term = asked.of_class("".join(results.params.index[-1:]), label)
            within(results.partial_effect(term), "effect")


@checks(
    "compare_lr_test",
    applies=lambda case: (
        "gaps" not in case.hardships and not case.has("lags") and case.parts["location"] != "1"
    ),
    every=3,
)
def likelihood_ratio(results, asked):
    case, fixed = asked.case, ("strata", "offset", "joint")
    parts = [
        f"{part} = {' + '.join(t for t in terms.split(' + ') if t.startswith(fixed)) or 1}"
        for part, terms in case.parts.items()
    ]
    smaller = replace(case, formula=f"{' | '.join([case.response, *parts])} ~ {case.model}")
    pvalue = results.compare_lr_test(asked.outcome.fit(smaller, asked.rows))[1]
    assert not (pvalue < 0 or pvalue > 1)


@checks("check_proportionality")
def proportionality(results, asked):
    assert results.check_proportionality()["pvalue"].dropna().between(0, 1).all()


@checks("predict", "get_prediction", "converged")
def predictions(results, asked):
    found = results.predict(asked.new, asked.which, asked.point)
    table = results.get_prediction(asked.new, asked.which, asked.point).summary_frame()
    assert_allclose(table["estimate"], found, atol=1e-12)
    within(table, "estimate")
    assert results.converged
    times = {"at": asked.point} if asked.case.name == "finegray" else {}
    assert len(results.get_prediction(asked.new, **times).summary_frame()) >= len(asked.new)


@checks("distribution", "converged")
def distribution(results, asked):
    law, at = results.distribution(asked.new), asked.at[-1]
    assert_allclose(law.cdf(at), results.predict(asked.new, "cdf", at), atol=1e-12)
    assert_allclose(law.ppf(0.3), results.predict(asked.new, "quantile", 0.3).astype(float))
    assert_allclose(-law.logsf(at), results.predict(asked.new, "cumhazard", at), atol=1e-12)
    if asked.causes:
        shares = sum(results.predict(asked.new, "incidence", at, cause=c) for c in asked.causes)
        assert_allclose(shares, law.cdf(at), atol=1e-4)
    if getattr(law, "discrete", False):
        assert_allclose(law.pmf(at), law.cdf(at) - law.cdf(at - 1), atol=1e-9)
    elif asked.case.name not in STEP_BASELINES and at != 0:
        slope = (law.cdf(at + 1e-6) - law.cdf(at - 1e-6)) / 2e-6
        assert_allclose(law.pdf(at), slope, 1e-2, 1e-4)


def _spaced_quantiles(law):
    """Return evenly spaced quantiles, whose average approximates an expectation."""
    return law.ppf((np.arange(400)[:, None] + 0.5) / 400)


@checks("distribution", "converged", every=3)
def restricted_mean(results, asked):
    spaced, top = _spaced_quantiles(results.distribution(asked.new)), asked.at[-1]
    restricted = results.predict(asked.new, "rmst", top)
    assert_allclose(restricted, np.minimum(spaced, top).mean(0), 0.02, 0.02)


@checks("distribution", "converged", every=3)
def moments(results, asked):
    law = results.distribution(asked.new)
    mean, spread = law.mean(), law.std()
    assert not (abs(mean - _spaced_quantiles(law).mean(0)) > 0.1 * spread + 0.01).any()


@checks("distribution", "converged", every=3)
def uncertainty(results, asked):
    found = results.predict(asked.new, asked.which, asked.point, uncertainty=True)
    assert found.notna().any()
    assert asked.point is None or found.dropna().between(0, 1 + 1e-12).all()


@checks("residuals")
def residuals(results, asked):
    case = asked.case
    kinds = ["martingale", "score"] if case.name in ("clogit", "finegray") else list(RESIDUALS)
    kinds = ["pearson", "deviance", "response", "score"] if case.name in QUASI else kinds
    kinds = ["pearson", "deviance", "response"] if case.name == "multinomial" else kinds
    if case.response.startswith(("Surv", "Causes", "Interval")) and "pearson" in kinds:
        kinds.remove("pearson")
    if case.name in ("cox", *STEP_BASELINES):
        kinds.append("schoenfeld")
    found = np.asarray(results.residuals(kinds[case.seed % len(kinds)]))
    assert np.isfinite(found).mean() > 0.4 if found.size else True


@checks("average", "contrast")
def averages(results, asked):
    which, at, rows = asked.which, asked.point, asked.rows
    each, found = results.predict(rows, which, at), results.average(which, at, debias=False)
    within(results.average(which, at), "estimate")
    weights = (asked.weights * (rows.get("trials", 1) if which == "proportion" else 1))[
        each.notna()
    ]
    within(found, "estimate")
    if "|" not in "".join(results.term_tests().index):
        assert_allclose(found["estimate"], np.average(each.dropna(), weights=weights), atol=1e-6)
    if re.search(r"\bx\b", asked.case.formula):
        pair = results.average(which, at, set={"x": [0, 1]})["estimate"]
        change = results.contrast("x", which, at, values=(0, 1))
        assert_allclose(change["estimate"], pair.iloc[1] - pair.iloc[0], atol=1e-9)


@checks("forecast", applies=lambda case: case.has("lags"))
def forecast(results, asked):
    future = asked.rows.dropna().head(2).assign(day=len(asked.rows) + np.arange(2))
    assert results.forecast(2, future, paths=5).paths.notna().to_numpy().all()


@checks("backtest", applies=lambda case: case.has("lags") and not case.hardships and case.size > 80)
def backtest(results, asked):
    table = results.backtest(2, origins=1, paths=20)
    assert (table.dropna() >= 0).to_numpy().all() and len(table.dropna())


@checks("save", "summary")
def saving(results, asked):
    data, name = asked.case.seed % 2 == 0, asked.case.name
    with tempfile.TemporaryDirectory() as folder:
        results.save(path := Path(folder, "model.drift"), data=data)
        loaded = load(path)
    answers = [chances(asked.case, each, asked.new, asked.at) for each in (results, loaded)]
    # Without rows, step baselines and small groups are rounded to a tenth of a standard error,
    # which for a probability is at most 0.05, and so are LoAIR's errors and quantiles.
    rounded = not data and (name in (*STEP_BASELINES, "loair") or len(results.random_sd) > 0)
    same = np.allclose(*answers, rtol=0, atol=0.05 * rounded, equal_nan=True)
    assert same, "the loaded model predicts otherwise"
    if data or name != "loair":
        assert str(loaded.summary()) == str(results.summary()), "the loaded summary differs"


@checks("local_coefficients", "local_slopes", "ols", "params", "bse", "history", "model")
def local_coefficients(results, asked):
    """LoAIR starts from least squares, and its slopes are the derivatives of its predictions."""
    assert_allclose(results.params.dropna(), results.ols.params)
    assert_allclose(results.bse.dropna(), results.ols.bse)
    assert list(results.local_coefficients(asked.new)) == list(results.params.dropna().index)
    assert np.isfinite(results.history).all(axis=None)
    assert isinstance(results.model, LoairModel)
    slopes, step = results.local_slopes(asked.new), 1e-3
    if "x" in slopes:
        low, high = (results.predict(asked.new.assign(x=asked.new["x"] + d)) for d in (-step, step))
        assert_allclose(slopes["x"], (high - low) / (2 * step), atol=1e-2)


@checks("local_coefficients", "predict", "get_prediction", "distribution")
def local_predictions(results, asked):
    found, table = results.predict(asked.new), results.get_prediction(asked.new).summary_frame()
    assert_allclose(table["estimate"], found)
    assert_allclose(results.distribution(asked.new).mean(), found)
    within(table, "estimate")


@checks(
    "history",
    "plot_history",
    applies=lambda case: all(
        re.fullmatch(r"([xzg]|strata\(matched\)| \+ )+", t) for t in case.parts.values()
    ),
    every=7,
)
def adam(results, asked):
    case = replace(asked.case, options={"method": "adam", "epochs": 2})
    trained = Recorded(asked.outcome.fit(case, asked.rows), asked.outcome.answered)
    assert np.isfinite(trained.history).all(axis=None)
    assert trained.plot_history().axes


@checks("validate", every=5)
def validation(results, asked):
    assert len(results.validate(asked.rows, cause=1 if asked.causes else None).table)


@checks("compare", every=11)
def comparison(results, asked):
    assert len(results.compare(test=asked.rows, progress=False).table) > 1


def _plot(method):
    def check(results, asked):
        assert getattr(results, method)().axes

    check.__name__ = method
    checks(method, every=23)(check)


for _name in ("effects", "distribution", "diagnostics", "average", "ratios"):
    _plot(f"plot_{_name}")


@checks("report", every=97)
def report(results, asked):
    with tempfile.TemporaryDirectory() as folder:
        results.report(path := Path(folder, "report.html"))
        assert "<table" in path.read_text(encoding="utf-8")
