"""Cases in which a fit could give a wrong number without a word."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from statsmodels.duration.hazard_regression import PHReg

from drift_formula import ConvergenceWarning, DataError, DataWarning, drift


@pytest.mark.parametrize(
    "model", ["y ~ normal", "y ~ drift", "Interval(y - 0.1, y + 0.1) ~ normal"]
)
def test_random_effects_of_pairs_agree_with_mixedlm(model):
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"pair": np.arange(400) // 2, "x": rng.normal(size=400)})
    rows["y"] = rows.x + rng.normal(size=200).repeat(2) + rng.normal(size=400)
    theirs = smf.mixedlm("y ~ x", rows, groups="pair").fit()
    ours = drift(model.replace(" ~", " | x + re(pair) ~"), rows).fit()
    sigma = np.exp(ours.params.get("scale:Intercept", 0))
    expected = np.array([theirs.params["x"], theirs.cov_re.iloc[0, 0] ** 0.5]) / theirs.scale**0.5
    assert_allclose([ours.params["x"] / sigma, ours.random_sd.iloc[0] / sigma], expected, rtol=0.04)


@pytest.mark.parametrize("term", ["nb(z)", "re(g)"])
def test_cox_with_delayed_entry_and_a_penalised_term_follows_the_partial_likelihood(term):
    rng, n = np.random.default_rng(0), 400
    x, entry = rng.normal(size=n), rng.uniform(60, 85, n)
    age = entry + rng.exponential(8, n) / np.exp(0.7 * x)
    rows = {
        "entry": entry,
        "age": age,
        "dead": np.ones(n),
        "x": x,
        "z": rng.uniform(size=n),
        "g": rng.integers(20, size=n),
    }
    with pytest.warns(DataWarning, match="No row is at risk before 60"):
        ours = drift(f"Surv(entry, age, dead) ~ x + {term}", rows).fit()
    theirs = PHReg(age, x, entry=entry).fit()
    assert ours.params["x"] == pytest.approx(theirs.params[0], abs=0.5 * theirs.bse[0])


def test_cells_do_not_bias_precise_data():
    rng, n = np.random.default_rng(0), 21_000
    a, b = rng.uniform(size=(2, n))
    rows = {
        "a": a,
        "b": b,
        "twin": a + rng.normal(0, 0.02, n),
        "y": 5 * a + np.sin(3 * a * b) + rng.normal(0, 0.03, n),
    }
    results = drift("y | twin + te(a, b) ~ normal", rows).fit()
    assert abs(results.tvalues["twin"]) < 3
    assert np.exp(results.params["scale:Intercept"]) == pytest.approx(0.03, rel=0.015)


@pytest.mark.parametrize("model", ["normal", "drift"])
def test_a_row_that_breaks_a_collinearity_warns(simulated, model):
    results = drift(
        f"y | x + twice + g ~ {model}", simulated.assign(twice=2 * simulated.x + 1)
    ).fit()
    assert results.predict({"x": [7], "twice": [15], "g": ["b"]}).notna().all()
    with pytest.warns(DataWarning, match="1 row.*collinear"):
        results.predict({"x": [7, 7], "twice": [15, 14], "g": ["b", "b"]})


def test_a_column_that_is_only_nearly_collinear_warns(simulated):
    years = simulated.eval("year = 2000 + 5 * x\nsquare = year**2\ncube = year**3")
    with pytest.warns(DataWarning, match="only nearly"):
        drift("y | year + square + cube ~ normal", years).fit()


def test_separation_by_a_smooth_warns(simulated):
    with pytest.warns(ConvergenceWarning, match=r"nb\(x\)"):
        results = drift(
            "inside | nb(x) + z ~ logit", simulated.assign(inside=simulated.x.between(0.3, 0.6))
        ).fit(firth=False)
    assert results.term_tests().pvalue.isna().all()


@pytest.mark.parametrize("model", ["drift", "normal"])
def test_intervals_that_a_smooth_predicts_without_fail_are_separated(model):
    x = np.random.default_rng(0).uniform(0, 5, 400)
    rows = pd.DataFrame({"x": x, "start": np.floor(x**1.2)})
    with pytest.warns(ConvergenceWarning, match=r"nb\(x\).*separated"):
        results = drift(f"Interval(start, start + 1) | nb(x) ~ {model}", rows).fit(firth=False)
    assert results.term_tests().pvalue.isna().all()


def test_a_reference_level_without_events_spoils_no_other_levels_uncertainty(simulated):
    with pytest.warns(ConvergenceWarning, match="g"):
        results = drift(
            "Surv(time, event) ~ x + g",
            simulated.assign(event=simulated.event & (simulated.g != "a")),
        ).fit(firth=False)
    row = {"x": [0.5], "g": ["b"]}
    assert_allclose(
        *(results.predict(row, "survival", 2, uncertainty=u) for u in (False, True)), atol=0.02
    )


def test_strata_under_a_linear_flow_says_that_the_units_change(simulated):
    with pytest.warns(DataWarning, match="units of sigma"):
        drift("Surv(time, event) | x + strata(g) ~ weibull", simulated).fit()


def test_a_factor_nested_in_the_clusters_has_no_test(simulated):
    results = drift("y | x + C(site) ~ normal", simulated).fit(cov_type="cluster", groups="site")
    assert results.term_tests().pvalue.isna().tolist() == [False, True]


def test_a_likelihood_ratio_notices_other_rows_and_other_variables(simulated):
    full = drift("y | x + z ~ normal", simulated[:200]).fit()
    with pytest.raises(DataError, match="same response and rows"):
        full.compare_lr_test(drift("y | x ~ normal", simulated[200:]).fit())
    with pytest.warns(DataWarning, match="not nested"):
        full.compare_lr_test(drift("y | w ~ normal", simulated[:200]).fit())


def test_adam_says_when_it_stops_short_and_estimates_no_random_sd(simulated):
    model = drift("y | x + re(site) ~ normal", simulated)
    with pytest.warns(DataWarning, match="x over two standard errors"):
        results = model.fit(method="adam", learning_rate=1e-8, patience=1)
    assert results.random_sd.isna().all()


def test_hazards_stay_proportional_far_past_follow_up(simulated):
    results = drift("Surv(time, event) ~ x", simulated).fit()
    with pytest.warns(DataWarning, match="past follow-up"):
        hazards = results.predict({"x": [0, 1]}, "hazard", 1e12)
    assert np.log(hazards[1] / hazards[0]) == pytest.approx(results.params["x"])
