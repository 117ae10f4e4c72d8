"""Every public method of the results, each with an identity that its answer must satisfy."""

import tempfile
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from numpy.testing import assert_allclose

from drift_formula import load
from drift_formula.predict.residuals import KINDS as RESIDUALS

from .cases import CELLS
from .checks import chances, points

CHECKS = {}


def checks(*methods, every=1):
    """Register a check of these methods. A slow one is run on one case in ``every``."""

    def register(check):
        CHECKS[check.__name__] = check, methods, every
        return check

    return register


class Asked:
    """A fit, with a few rows and values at which to ask it."""

    def __init__(self, outcome, case, rows, results):
        self.outcome, self.case, self.rows, self.results = outcome, case, rows, results
        self.new = rows.dropna(subset=[c for c in "xzg" if c in rows]).tail(5)
        self.new = rows.tail(12) if "lags" in case.formula else self.new
        self.at, model = points(rows), case.model
        self.causes = [1, 2] if "status" in rows and not model.accepts.one_cause else []
        self.which = "incidence" if model.accepts.one_cause else "cdf"
        self.which = "location" if model.accepts.new_strata else self.which
        self.point = None if model.accepts.new_strata else self.at[-1]
        self.weights = rows["w"] if "w" in rows else rows.get("p", pd.Series(1, rows.index))


def check_methods(outcome, case, rows, results):
    asked = Asked(outcome, case, rows, results)
    for turn, (name, (check, methods, every)) in enumerate(CHECKS.items()):
        # After the first lap only the weights and the covariance are new.
        due = every == 1 or (case.seed + turn) % (every * (1 + 6 * (case.seed >= len(CELLS)))) == 0
        if due and all(hasattr(type(results), method) for method in methods):
            with outcome.step(name):
                check(results, asked)
    plt.close("all")


def within(table, estimate, lower="lower", upper="upper"):
    slack = 1e-9 * (1 + table[estimate].abs())
    outside = (table[lower] > table[estimate] + slack) | (table[upper] < table[estimate] - slack)
    assert not outside.any(), "an estimate is outside its limits"
    assert table[estimate].notna().any(), "there is no estimate"


@checks("params", "bse", "tvalues", "pvalues", "conf_int", "cov_params", "t_test", "wald_test")
def coefficients(results, asked):
    params, known = results.params, results.bse.notna().to_numpy()
    assert_allclose(results.tvalues, params / results.bse)
    assert_allclose(np.diag(results.cov_params())[known], results.bse[known] ** 2)
    assert_allclose(results.conf_int().mean(axis=1)[known], params[known], atol=1e-9)
    for place in np.flatnonzero(known)[:1]:
        row, pvalue = np.eye(len(params))[[place]], results.pvalues.iloc[place]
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
    if asked.case.model.outcome == "ordinal" and "joint" not in asked.case.formula:
        assert (np.diff(results.thresholds.iloc[:3]) > 0).all()


@checks("random_sd", "random_cov", "random_effects", "marginal_llf")
def random_terms(results, asked):
    if not len(results.random_sd):
        return assert_allclose(results.marginal_llf, results.llf)
    term = next(label for label in results.term_tests().index if "|" in label)
    assert_allclose(results.random_cov(term).iloc[0, 0], results.random_sd.iloc[0] ** 2, atol=1e-12)
    within(results.random_effects(term), "estimate")
    assert results.marginal_llf <= results.llf + 1e-6
    assert np.isfinite(results.predict(asked.new, asked.which, asked.point, marginal=True)).any()


@checks("llf", "loglikeobs", "log_score", "edf", "aic", "bic", "nobs")
def likelihood(results, asked):
    assert np.isfinite(results.llf)
    assert_allclose(np.nan_to_num(results.aic - 2 * results.edf + 2 * results.llf), 0, atol=1e-8)
    assert not results.bic < results.aic - 2 * results.edf
    each, weights = results.loglikeobs(), asked.weights
    used = weights[each.notna()]
    assert results.nobs == (len(used) if "p" in asked.rows else used.sum())
    assert_allclose(results.log_score(), (each * weights).sum() / used.sum())
    assert "p" in asked.rows or np.isclose(results.llf, (each * weights).sum())
    assert_allclose(results.loglikeobs(asked.rows), each)


@checks("term_tests", "importance", "concurvity")
def terms(results, asked):
    tests = results.term_tests()
    assert tests["pvalue"].dropna().between(0, 1).all()
    assert (results.importance() >= 0).all()
    assert results.concurvity()["observed"].between(-1e-9, 1 + 1e-9).all()
    cause = {"cause": 1} if asked.causes else {}
    each = results.predict(asked.new, "terms", **cause)
    total = each[[label for label in each if not label.startswith("scale:")]].sum(
        axis=1, skipna=False
    )
    location = results.predict(asked.new, "location", **cause)
    known = location.notna()
    assert_allclose((total + each.attrs["constant"]["location"])[known], location[known], atol=1e-8)


@checks("partial_effect")
def effects(results, asked):
    for label in results.term_tests().index[-2:]:
        if "+ x |" not in label:  # slopes are in random_effects
            within(results.partial_effect(label), "effect")


@checks("compare_lr_test", every=3)
def likelihood_ratio(results, asked):
    response, terms, *_ = asked.case.formula.replace(" ~ ", " | ").split(" | ")
    kept = [term for term in terms.split(" + ") if term.startswith(("strata", "offset", "joint"))]
    model = asked.case.formula.rpartition(" ~ ")[2]
    if "gaps" not in asked.case.hardships and "lags" not in terms:
        formula = f"{response} | {' + '.join(kept) or 1} ~ {model}"
        smaller = type(asked.case)(**vars(asked.case) | {"formula": formula})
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
    table = results.get_prediction(
        asked.new, "location" if asked.case.model.accepts.new_strata else None
    )
    assert len(table.summary_frame()) >= len(asked.new)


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
    elif not asked.case.model.accepts.any_times and at != 0:
        slope = (law.cdf(at + 1e-6) - law.cdf(at - 1e-6)) / 2e-6
        assert_allclose(law.pdf(at), slope, 1e-2, 1e-4)


@checks("distribution", "converged", every=3)
def moments(results, asked):
    """Against the mean of evenly spaced quantiles."""
    law, top = results.distribution(asked.new), asked.at[-1]
    spaced = law.ppf((np.arange(400)[:, None] + 0.5) / 400)
    restricted = results.predict(asked.new, "rmst", top)
    assert_allclose(restricted, np.minimum(spaced, top).mean(0), 0.02, 0.02)
    mean, spread = law.mean(), law.std()
    assert not (abs(mean - spaced.mean(0)) > 0.1 * spread + 0.01).any()


@checks("distribution", "converged", every=3)
def uncertainty(results, asked):
    found = results.predict(asked.new, asked.which, asked.point, uncertainty=True)
    assert found.notna().any()
    assert asked.case.model.accepts.new_strata or found.dropna().between(0, 1 + 1e-12).all()


@checks("residuals")
def residuals(results, asked):
    compared = asked.case.model.accepts.new_strata or asked.case.model.accepts.one_cause
    kinds = ["martingale", "score"] if compared else list(RESIDUALS)
    kinds += ["schoenfeld"] * (asked.case.model.sign < 0)
    found = np.asarray(results.residuals(kinds[asked.case.seed % len(kinds)]))
    assert np.isfinite(found).mean() > 0.4 if found.size else True


@checks("average", "contrast")
def averages(results, asked):
    which, at, rows = asked.which, asked.point, asked.rows
    each, found = results.predict(rows, which, at), results.average(which, at)
    weights = asked.weights[each.notna()]
    within(found, "estimate")
    if "|" not in "".join(results.term_tests().index):
        assert_allclose(found["estimate"], np.average(each.dropna(), weights=weights), atol=1e-6)
    if "x" in asked.case.formula.partition(" ~ ")[0]:
        pair = results.average(which, at, set={"x": [0, 1]})["estimate"]
        change = results.contrast("x", which, at, values=(0, 1))
        assert_allclose(change["estimate"], pair.iloc[1] - pair.iloc[0], atol=1e-9)


@checks("forecast")
def forecast(results, asked):
    if "lags" in asked.case.formula:
        future = asked.rows.dropna().head(2).assign(day=len(asked.rows) + np.arange(2))
        assert results.forecast(2, future, paths=5).paths.notna().to_numpy().all()


@checks("save", "summary")
def saving(results, asked):
    data, model = asked.case.seed % 2 == 0, asked.case.model
    with tempfile.TemporaryDirectory() as folder:
        results.save(path := Path(folder, "model.drift"), data=data)
        loaded = load(path)
    answers = [chances(asked.case, each, asked.new, asked.at) for each in (results, loaded)]
    # Without rows, step baselines and small groups are rounded to a tenth of a standard error,
    # which for a probability is at most 0.05, and so are LoAIR's errors and quantiles.
    rounded = not data and (
        model.accepts.any_times or model.adapts_coefficients or len(results.random_sd) > 0
    )
    same = np.allclose(*answers, rtol=0, atol=0.05 * rounded, equal_nan=True)
    assert same, "the loaded model predicts otherwise"
    if data or not model.adapts_coefficients:
        assert str(loaded.summary()) == str(results.summary()), "the loaded summary differs"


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
