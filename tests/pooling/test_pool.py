"""Rubin's rules, against R's mice and mitml on the same imputations."""

import json
import math
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import stats

from drift_formula import drift, fit_groups, load, loair, pool, table
from drift_formula.exceptions import ConvergenceWarning, DataError, DataWarning
from drift_formula.pooling.rubin import Pooled, from_p_values, joint_wald

R = json.loads(Path(__file__).with_name("references.json").read_text())
TABLES = [pd.DataFrame(R["rows"] | each).assign(site=np.arange(90) % 15) for each in R["imputed"]]


def fits(formula, tables=TABLES, **options):
    return [drift(formula, rows).fit(**options) for rows in tables]


@pytest.fixture(scope="module")
def logistic():
    return fits("sick | x + g ~ logit")


def assert_equals_mice(pooled, theirs):
    assert pooled.df_complete == pytest.approx(float(theirs["dfcom"]))
    for name in ("params", "bse", "df", "fmi", "pvalues"):
        assert_allclose(getattr(pooled, name), theirs[name], 1e-4, 1e-7, err_msg=name)
    assert_allclose(pooled.conf_int().T, [theirs["lower"], theirs["upper"]], atol=1e-5)
    if "d1" in theirs:
        assert_allclose(pooled.term_tests().loc["g"].iloc[1:], theirs["d1"], 1e-4)


@pytest.mark.filterwarnings("ignore:The counts are overdispersed")
@pytest.mark.parametrize("model", R["fits"])
def test_pooled_fits_equal_those_of_mice(model):
    """R's normal and weibull are survreg's, by maximum likelihood."""
    assert_equals_mice(pool(fits(R["fits"][model]["formula"], reml=False)), R["fits"][model])


def test_infinite_df_give_the_rules_for_large_samples(logistic):
    assert_equals_mice(pool(logistic, df_complete=math.inf), R["large_sample"])


def test_p_values_are_combined_as_by_mitml():
    statistic, k, df, pvalue = from_p_values(stats.chi2.sf(R["d2"]["statistics"], 1), 1)
    assert_allclose([statistic, k, df], R["d2"]["test"][:3])
    assert pvalue == pytest.approx(stats.f.sf(statistic, k, df))


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    st.integers(2, 9), st.integers(1, 4), st.floats(1, 1e4), st.floats(0, 30), st.integers(0, 99)
)
def test_no_df_exceeds_that_of_complete_data(count, k, complete, spread, seed):
    values = 1 + spread * np.random.default_rng(seed).normal(size=(count, k))
    pooled = Pooled.of(pd.RangeIndex(k), values, np.ones((count, k)), complete)
    assert (
        (pooled.standard_errors >= 1).all()
        and (pooled.df > 0).all()
        and (pooled.df <= complete).all()
    )
    _, _, df, pvalue = joint_wald(values, np.tile(np.eye(k), (count, 1, 1)), complete)
    assert 0 < df <= complete and 0 <= pvalue <= 1
    if k == 1:
        assert pvalue == pytest.approx(pooled.table()["P>|t|"].iloc[0])


def test_ratios_are_pooled_as_logs(logistic):
    pooled = pool(logistic)
    assert_allclose(pooled.ratios(alpha=0.1).iloc[:, 1:], np.exp(pooled.conf_int(0.1))[1:])
    assert_allclose(np.diag(pooled.cov_params()), pooled.bse**2)
    weibull = fits("Surv(time, event) | x ~ weibull")
    logs = [-each.params["x"] / np.exp(each.params["scale:Intercept"]) for each in weibull]
    assert pool(weibull).ratios("hazard").iloc[0, 0] == pytest.approx(np.exp(np.mean(logs)))


def test_the_complete_df_count_events_or_clusters():
    assert pool(fits("Surv(time, event) | x + g ~ cox", TABLES[:2])).df_complete == pytest.approx(
        R["fits"]["coxph"]["dfcom"]
    )
    assert pool(fits("y | x ~ normal", cov_type="cluster", groups="site")).df_complete == 14


def test_saved_fits_keep_the_df_of_their_clusters(tmp_path):
    loaded = []
    for fit in fits("y | x ~ normal", TABLES[:2], cov_type="cluster", groups="site"):
        fit.save(tmp_path / "fit")
        loaded.append(load(tmp_path / "fit"))
    assert pool(loaded).df_complete == 14


def test_a_survey_has_the_df_of_its_design_and_is_not_pooled_with_frequencies():
    tables = [rows.assign(w=1 + rows.site % 4, area=rows.site % 3) for rows in TABLES[:2]]
    design = {"cov_type": "cluster", "groups": "site", "strata": "area", "use_correction": False}
    each = [
        drift("sick ~ x", rows, weights="w", weight_type="sampling").fit(**design)
        for rows in tables
    ]
    shown = table(pool(each))
    assert pool(each).df_complete == 15 - 3 - 1 and "sampling weights w" in shown.notes[0]
    assert shown.to_frame().iloc[-2:, 0].tolist() == ["90", str(tables[0].sick.sum())]
    assert_allclose(pool(each).ratios().iloc[:, 1:], np.exp(pool(each).conf_int())[1:])
    assert table(each[0]).to_frame(True).iloc[0, 3] == pytest.approx(each[0].pvalues["x"])
    with pytest.raises(DataError, match="weight_type: sampling against frequency"):
        pool([each[0], drift("sick ~ x", tables[1], weights="w").fit()])


def test_a_curve_is_pooled_point_by_point_and_has_a_test():
    each, at = fits("y | s(x) + g ~ normal"), pd.DataFrame({"x": [-1.0, 0.0, 1.0]})
    pooled = pool(each)
    curves = [one.partial_effect("s(x)", at, reference=0) for one in each]
    effects, errors = (np.array([curve[name] for curve in curves]) for name in ("effect", "se"))
    found = pooled.partial_effect("s(x)", at, reference=0)
    assert_allclose(found["effect"], effects.mean(0), atol=1e-12)
    assert_allclose(found["se"] ** 2, (errors**2).mean(0) + 7 / 6 * effects.var(0, ddof=1))
    assert found["lower"][1] == found["upper"][1] == 0
    assert pooled.partial_effect("x")["x"].equals(each[0].partial_effect("x")["x"])
    own = [one.term_tests().loc["s(x)", "pvalue"] for one in each]
    assert np.median(own) < pooled.term_tests().loc["s(x)", "pvalue"] < 0.05
    assert "The coefficients of s(x) are not pooled" in str(pooled.summary())


def test_causes_are_pooled_as_each_cause_would_be_alone():
    tables = [rows.assign(status=rows.event * (1 + rows.sick)) for rows in TABLES[:3]]
    both = pool(fits("Causes(time, status) | varying(x) + g ~ coxph", tables), 50)
    alone = pool(fits("Surv(time, status == 2) | varying(x) + g ~ coxph", tables), 50)
    assert_allclose(both.term_tests().filter(like="2:", axis=0), alone.term_tests(), 1e-5)
    assert_allclose(table(both).to_frame(True)["Cause 2"], table(alone).to_frame(True), 1e-5)
    curves = both.partial_effect("2:varying(x)"), alone.partial_effect("varying(x)")
    assert_allclose(*(curve.iloc[:, 1:] for curve in curves), 1e-5)
    assert "2:g[T.b]" in str(both.summary())
    with pytest.raises(DataError, match="cause: 1 against 2"):
        pool(fits(f"Causes(time, status) | x ~ finegray(cause={k})", tables[:1])[0] for k in (1, 2))


def test_stacked_loaded_and_reordered_fits_pool_alike(logistic, tmp_path):
    wanted = pool(logistic).conf_int()
    stacked = pd.concat(TABLES, keys=range(6), names=["imputation"]).reset_index(0)
    grouped = fit_groups("sick | x + g ~ logit", stacked, by="imputation", n_jobs=1)
    logistic[0].save(tmp_path / "first.drift")
    reordered = drift("sick | g + x ~ logit", TABLES[1][::-1]).fit()
    for pooled in pool(grouped), pool([load(tmp_path / "first.drift"), reordered, *logistic[2:]]):
        assert_allclose(pickle.loads(pickle.dumps(pooled)).conf_int(), wanted, atol=1e-6)


def test_the_summary_and_the_table_show_the_pooled_numbers(logistic):
    pooled = pool(logistic)
    assert f"{pooled.bse['x']:.4f}" in str(pooled.summary())
    shown = table(pooled, statistics="aic")
    numbers = shown.to_frame(numeric=True)["Model 1"]
    assert_allclose(numbers.loc["x", ""], [*pooled.ratios().loc["x"], pooled.pvalues["x"]])
    assert numbers.loc[("g", ""), "pvalue"] == pooled.term_tests().loc["g", "pvalue"]
    assert "pooled over 6 imputations" in shown.notes[0]


@pytest.mark.parametrize(
    ("formula", "change", "options", "words"),
    [
        ("I(visits > 0) | x + g ~ logit", None, {}, "response: sick against"),
        ("sick | x + g ~ probit", None, {}, "model: logit against probit"),
        ("sick | x + g ~ logit(base='normal')", None, {}, "base: logistic against normal"),
        ("sick | x + y ~ logit", None, {}, "only fit 1 has g, and only fit 2 has y"),
        ("sick | x + g + offset(y) ~ logit", None, {}, r"only fit 2 has offset\(y\)"),
        (None, None, {"cov_type": "HC0"}, "cov_type: nonrobust against HC0"),
        (None, lambda d: d.replace({"g": {"c": "b"}}), {}, "levels of g: only fit 1 has c"),
        (None, lambda d: d.assign(g=pd.Categorical(d.g, [*"cba"])), {}, "reference level of g"),
        (None, lambda d: d.assign(g=d.g.map(ord)), {}, "g: a factor against a number"),
    ],
)
def test_unlike_fits_are_refused_by_their_difference(logistic, formula, change, options, words):
    rows = change(TABLES[1]) if change else TABLES[1]
    with pytest.raises(DataError, match=f"Fits 1 and 2 .*{words}"):
        pool([logistic[0], drift(formula or "sick | x + g ~ logit", rows).fit(**options)])


@pytest.mark.parametrize("term", ["poly({}, 2)", "bs({}, df=4)", "scale({})"])
def test_a_basis_that_each_fit_learns_anew_is_refused(term):
    with pytest.raises(DataError, match="Fix it in the formula"):
        pool(fits(f"y | {term.format('x')} ~ normal", TABLES[:2]))
    assert pool(fits(f"y | x + {term.format('time')} ~ normal", TABLES[:2])).bse.notna().all()


def test_the_remedies_for_a_learnt_basis_can_be_pooled():
    terms = "poly(x, 2, raw=True)", "bs(x, knots=[0], lower_bound=-3, upper_bound=3)"
    for term in terms:
        assert pool(fits(f"y | {term} ~ normal", TABLES[:2])).term_tests()["pvalue"].notna().all()


def test_what_is_no_list_of_fits_is_refused(logistic):
    local = loair("y ~ x", TABLES[0]).fit()
    for given_, error, words in [
        (logistic[0], TypeError, "a list of results"),
        (logistic[:1], ValueError, "two or more"),
        ([logistic[0], logistic[1].model], TypeError, "item 2 is a DriftModel"),
        ([local, local], TypeError, "LoAIR"),
    ]:
        with pytest.raises(error, match=words):
            pool(given_)
    with pytest.raises(ValueError, match="df_complete"):
        pool(logistic, logistic[0])


def test_equal_fits_warn(logistic):
    with pytest.warns(DataWarning, match="fits are the same"):
        assert_allclose(pool([logistic[0]] * 3).bse, logistic[0].bse)


def test_a_separated_fit_warns_and_leaves_its_coefficient_without_an_error(logistic):
    with pytest.warns(ConvergenceWarning):
        rows = TABLES[1].assign(sick=TABLES[1].sick * (TABLES[1].g != "c"))
        broken = drift("sick | x + g ~ logit", rows).fit(firth=False)
    with pytest.warns(ConvergenceWarning, match="number 2 did not converge"):
        pooled = pool([logistic[0], broken, logistic[2]])
    assert pooled.bse.isna().tolist() == [False, False, False, True]
    assert np.isnan(pooled.term_tests().loc["g", "pvalue"])
    assert "did not converge" in str(pooled.summary()) and "NE" in str(table(pooled))


def test_fits_whose_rows_depend_on_an_imputed_column_follow_rubins_rules():
    each = fits("y | x ~ normal", [rows[rows["x"] > rows["x"].iloc[0] - 1] for rows in TABLES])
    sizes = [fit.nobs for fit in each]
    assert len(set(sizes)) > 1
    slopes, errors = np.array([[fit.params["x"], fit.bse["x"]] for fit in each]).T
    variance = np.mean(errors**2) + (1 + 1 / len(each)) * slopes.var(ddof=1)
    pooled = pool(each)
    assert pooled.params["x"] == pytest.approx(slopes.mean())
    assert pooled.bse["x"] == pytest.approx(variance**0.5)
    assert pooled.nobs == pytest.approx(np.mean(sizes))
    assert f"from {min(sizes):g} to {max(sizes):g} observations" in str(pooled.summary())
