"""Every method tests the same effect on the same degrees of freedom, and holds its size."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from drift_formula import drift, load, pool, table

from .small_studies import DESIGNS, analyse, rates, simulate


def fit(design, model, shift=0.0):
    terms, build, options = DESIGNS[design]
    rows = simulate(design, model, 15 if design == "independent" else 12, seed=1)
    rows = rows.assign(a=rows.a.map({0: "no", 1: "yes"}), x=rows.x + shift * rows.z**2)
    return drift(f"y | a + x + z{terms} ~ {model}", rows, **build).fit(**options)


@pytest.mark.filterwarnings("ignore::drift_formula.DataWarning")
@pytest.mark.parametrize(
    ("design", "model"),
    [*((design, "normal") for design in DESIGNS), ("independent", "beta"), ("cluster", "logit")],
)
def test_all_methods_agree_on_a_treatment_s_effect(design, model, tmp_path):
    results, name = fit(design, model), "a[T.yes]"
    df, pvalue, bounds = results.df_resid[name], results.pvalues[name], results.conf_int().loc[name]
    assert df < 12
    assert pvalue == pytest.approx(2 * stats.t.sf(abs(results.tvalues[name]), df))
    assert_allclose(results.term_tests().loc["a", ["df_denom", "pvalue"]], [df, pvalue], 1e-6)
    assert_allclose([results.t_test(name).pvalue, results.wald_test(name).pvalue], pvalue)
    assert_allclose(results.t_test(name).conf_int()[0], bounds)
    assert_allclose(results.partial_effect("a")[["lower", "upper"]].iloc[1], bounds)
    contrast = results.contrast("a", "location")[["lower", "upper", "pvalue"]].iloc[0]
    assert_allclose(contrast, [*bounds, pvalue], 1e-5)
    origin = results.get_prediction({"a": ["no"], "x": [0], "z": [0], "g": [-1]}, "location")
    if design != "random":  # where a prediction has a group's effect too
        expected = results.conf_int().loc["Intercept"]
        assert_allclose(origin.summary_frame()[["lower", "upper"]].iloc[0], expected, 1e-5)
    assert f"{bounds[1]:.2f}" in str(table(results, ratios=False, digits=2))

    # Barnard and Rubin's degrees of freedom, when nearly nothing is missing.
    pooled = pool([results, fit(design, model, 1e-4)])
    assert pooled.df[name] == pytest.approx(df * (df + 1) / (df + 3), 1e-3)
    assert pooled.term_tests().loc["a", "pvalue"] == pytest.approx(pooled.pvalues[name])
    assert_allclose(pooled.partial_effect("a").upper[1], pooled.conf_int().loc[name, 1], 1e-6)
    results.save(tmp_path / "fit.drift")
    assert_allclose(load(tmp_path / "fit.drift").df_resid, results.df_resid)


@pytest.mark.parametrize("model", ["drift", "weibull"])
def test_tests_of_15_rows_hold_their_size(model):
    """With reml=False, about 13% of these tests reject and 13% of the intervals miss."""
    samples = (simulate("independent", model, 15, seed) for seed in range(80))
    found = rates([analyse("independent", model, rows) for rows in samples])
    assert 0.015 < (found["rejected"] + 1 - found["covered"]) / 2 < 0.085
    assert abs(found["bias"]) < 0.4
    assert not found["failed"]


def test_gev_allows_for_a_shape_that_is_overestimated():
    """The true shape is 0.1. At a large one, a few low values seem to fix the location closely."""
    samples = (simulate("independent", "gev", 30, seed) for seed in range(60))
    fits = (drift("y | a + x + z ~ gev", rows).fit() for rows in samples)
    heavy = [each for each in fits if each.params["shape:Intercept"] > 0.4]
    assert len(heavy) > 5
    assert np.mean([each.pvalues["a"] < 0.05 for each in heavy]) < 0.15
    assert np.median([each.df_resid["a"] for each in heavy]) < 8


def test_student_fixes_df_where_its_likelihood_is_unbounded():
    results = drift("y | a + x + z ~ student", simulate("independent", "student", 15, 0)).fit()
    assert results.converged
    assert np.exp(results.params["df:Intercept"]) == pytest.approx(4)
    assert results.bse["a"] > 0.3
    assert "df is fixed at 4" in " ".join(str(results.summary()).split())


def test_a_hurdle_s_zeros_keep_the_chi_squared_test():
    rows = simulate("independent", "gamma", 60, 0)
    rows["y"] *= rows.z + rows.x > 0.5 + np.sin(np.arange(60))
    formulas = (f"y | x | zero = {terms} ~ lognormal(zero='hurdle')" for terms in ("a + z", "z"))
    full, restricted = (drift(formula, rows).fit() for formula in formulas)
    statistic, pvalue, df = full.compare_lr_test(restricted)
    assert pvalue == pytest.approx(stats.chi2.sf(statistic, df))


def test_a_separation_that_overflows_the_information_still_has_an_interval():
    rows = simulate("independent", "cox", 15, 498)
    _, estimate, lower, upper = analyse("independent", "cox", rows)
    assert 0 < lower < estimate < upper < np.inf


@pytest.mark.filterwarnings("ignore:Proportionality is rejected")
def test_the_check_of_proportional_hazards_holds_its_size_with_few_events():
    rejected = {"cox": 0, "coxph": 0}
    for rng in map(np.random.default_rng, range(150)):
        rows = pd.DataFrame(rng.normal(size=(100, 7)), columns=[*"abcdfgh"])
        time, end = rng.exponential(np.exp(-rows.sum(axis=1) / 4)), rng.uniform(0, 3.5, 100)
        rows = rows.assign(t=np.minimum(time, end), e=time < end)
        for model in rejected:
            results = drift(f"Surv(t, e) | a + b + c + d + f + g + h ~ {model}", rows).fit()
            rejected[model] += results.check_proportionality().pvalue["global"] < 0.05
    assert rejected["cox"] <= 10 < rejected["coxph"]  # which is the test of R's cox.zph


def test_a_hurdles_dispersion_has_the_df_of_its_positive_counts():
    rows = simulate("independent", "negbin", 60, 0)
    df = drift("y | x ~ negbin(zero='hurdle')", rows).fit().df_resid
    assert 30 < df["scale:Intercept"] < 60 and df["zero:Intercept"] == np.inf


@pytest.mark.filterwarnings("ignore::drift_formula.DataWarning")
def test_smooth_terms_of_a_cox_model_with_few_events_hold_their_size():
    rng, pvalues = np.random.default_rng(0), []
    for _ in range(40):
        rows = pd.DataFrame(rng.uniform(size=(70, 6)), columns=list("abcdez"))
        rows = rows.assign(t=rng.exponential(np.exp(2 * np.sin(6 * rows.z))), seen=1)
        results = drift("Surv(t, seen) | s(z) + s(a) + te(b, c) + te(d, e) ~ coxph", rows).fit()
        pvalues += [*results.term_tests().pvalue.drop("s(z)")]
    assert np.mean(np.array(pvalues) < 0.05) < 0.08
