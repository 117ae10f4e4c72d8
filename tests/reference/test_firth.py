"""Firth's bias reduction and profile likelihoods, against firth_references.R."""

import json
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal
from scipy import special

from drift_formula import ConvergenceWarning, drift, load, pool, table

R = json.loads(Path(__file__).with_name("firth_references.json").read_text())
ROWS = pd.DataFrame(R["rows"])
FORMULAS = {
    "logit": "y | x + a ~ logit",
    "probit": "y | x + a ~ probit",
    "trials": "Binomial(k, trials) | x + a ~ logit",
    "poisson": "count | x + a + offset(log(exposure)) ~ poisson",
    "negbin": "wide | x + a ~ negbin",
    "hurdle": "visits | x | zero = x + a ~ poisson(zero='hurdle')",
    "multinomial": "`class` | x + a ~ multinomial",
    "polr": "grade | x + a ~ polr",
    "coxph": "Surv(time, event) | x + a ~ coxph",
    "cox": "Surv(time, event) | x + a ~ cox",
    "clogit": "case | x + a + strata(set) ~ clogit",
    "weibull": "Surv(time, event) | x + a ~ weibull",
}


@cache
def fitted(name):
    # R's references make no allowance for an estimated dispersion.
    return drift(FORMULAS[name], ROWS).fit(reml=False if name == "negbin" else None)


def numbers(results, method=None):
    lower, upper = results.conf_int(method=method).T.to_numpy()
    found = {name: getattr(results, name) for name in ("params", "bse", "pvalues")}
    return pd.DataFrame(found).assign(lower=lower, upper=upper)


def words(results):
    return " ".join(str(results.summary()).split())


@pytest.mark.parametrize("name", [name for name in FORMULAS if name != "weibull"])
def test_separated_data_get_the_estimates_and_profiles_of_r(name):
    results, expected = fitted(name), pd.DataFrame(R["fits"]["coxph" if name == "cox" else name])
    found = numbers(results)[expected.columns]
    found = found.tail(len(expected)) if name == "hurdle" else found.head(len(expected))
    assert results.converged
    assert_allclose(found, expected, atol=3e-3 if name == "negbin" else 2e-4)
    assert "are separated by" in words(results) and "Firth's bias reduction" in words(results)


def test_data_that_are_not_separated_get_the_reduction_only_on_request():
    model = drift("y | x ~ logit", ROWS)
    plain, reduced = model.fit(), model.fit(firth=True)
    expected = pd.DataFrame(R["fits"]["maximum_likelihood"]).drop(columns="pvalues")
    assert_allclose(numbers(plain, "profile")[expected.columns], expected, atol=2e-4)
    assert_frame_equal(plain.conf_int(), plain.conf_int(method="wald"))
    expected = pd.DataFrame(R["fits"]["not_separated"])
    assert_allclose(numbers(reduced)[expected.columns], expected, atol=2e-4)
    assert "Firth" not in words(plain) and "Firth" in words(reduced)
    assert "separated" not in words(reduced)


def test_without_the_reduction_a_profile_interval_has_one_end():
    with pytest.warns(ConvergenceWarning, match="effect of a goes to infinity"):
        results = drift(FORMULAS["logit"], ROWS).fit(firth=False)
    lower, upper = results.conf_int(method="profile").loc["a"]
    assert np.isnan(results.bse["a"]) and lower == -np.inf and -3 < upper < -1


def test_wrong_arguments_are_named():
    with pytest.raises(ValueError, match='"wald" or "profile"'):
        fitted("logit").conf_int(method="bootstrap")
    with pytest.raises(ValueError, match="firth=True needs the default method"):
        drift(FORMULAS["logit"], ROWS).fit(firth=True, method="adam")


def test_a_quasi_fit_is_the_poisson_one_in_units_of_the_dispersion():
    quasi = drift("wide | x + a ~ quasipoisson", ROWS).fit()
    scaled = drift("1000 * wide | x + a ~ quasipoisson", ROWS).fit()
    assert_allclose(numbers(scaled).loc[["x", "a"]], numbers(quasi).loc[["x", "a"]], atol=1e-3)
    # The level without events is given half an event, in those units.
    total = quasi.predict()[ROWS.a == 1].sum()
    assert total / np.exp(quasi.params["scale:Intercept"]) == pytest.approx(0.5, rel=0.02)


@pytest.mark.parametrize("model", ["negbin", "tweedie"])
def test_an_estimated_dispersion_widens_the_intervals_only_a_little(model):
    found, plain = (drift(f"wide | x + a ~ {model}", ROWS).fit(reml=r) for r in (None, False))
    widths = found.conf_int().diff(axis=1)[1] / plain.conf_int().diff(axis=1)[1]
    assert widths[["x", "a"]].between(1, 1.15).all()


@pytest.mark.parametrize("name", ["logit", "cox", "weibull"])
def test_every_view_of_a_coefficient_has_the_same_interval_and_test(name, tmp_path):
    results = fitted(name)
    interval, pvalue = results.conf_int().loc["a"], results.pvalues["a"]
    assert results.term_tests().pvalue["a"] == pytest.approx(pvalue)
    assert_allclose(results.conf_int(pvalue).loc["a"].abs().min(), 0, atol=5e-3)
    assert_allclose(results.ratios().loc["a"].iloc[1:], np.exp(interval))
    shown = table(results)
    assert_allclose(shown.to_frame(numeric=True).loc["a"].iloc[0, 1:], [*np.exp(interval), pvalue])
    assert "Firth's bias reduction" in " ".join(shown.notes)
    assert_allclose(results.partial_effect("a", [1], reference=0).iloc[0, -2:], interval)
    results.save(tmp_path / "model", data=False)
    loaded = load(tmp_path / "model")
    assert_frame_equal(numbers(loaded), numbers(results))
    assert_frame_equal(numbers(loaded, "profile"), numbers(results))
    assert_frame_equal(loaded.term_tests(), results.term_tests())
    assert "separated by a" in words(loaded)


def test_a_hazard_ratio_of_weibull_has_its_own_profile():
    results = fitted("weibull")
    found = results.ratios("hazard", alpha=results.pvalues["a"]).loc["a"]
    assert found.upper == pytest.approx(1, abs=0.1)


def test_a_risk_difference_from_no_events_is_near_newcombes():
    rows = pd.DataFrame({"arm": np.repeat(["a", "b"], 60), "y": np.arange(120) > 110})
    found = drift("y | arm ~ logit", rows).fit().contrast("arm").iloc[0]
    assert_allclose([found.lower, found.upper], [0.058, 0.261], atol=0.02)


def test_a_smooth_that_separates_every_row_is_significant():
    results = drift("y | s(x) + nb(exposure) ~ logit", ROWS.assign(y=ROWS.x > 0)).fit()
    pvalues = results.term_tests().pvalue
    assert results.converged and pvalues["s(x)"] < 1e-4 and pvalues["nb(exposure)"] > 0.05


def test_a_threshold_that_a_stratum_never_crosses_is_finite():
    rows = ROWS.assign(grade=ROWS.grade + ROWS.a * ROWS.set % 2)
    results = drift("grade | x + strata(a) ~ polr", rows).fit()
    assert results.converged and results.thresholds.abs().max() < 10


@pytest.mark.filterwarnings("ignore:The 2 fits are the same")
@pytest.mark.parametrize("name", ["logit", "weibull"])
def test_pooling_equal_fits_keeps_their_profiles(name):
    pooled = pool([fitted(name)] * 2)
    assert_allclose(pooled.conf_int(), fitted(name).conf_int(), atol=0.02)
    assert pooled.pvalues["a"] == pytest.approx(fitted(name).pvalues["a"], rel=0.05)


def test_pooled_profiles_are_mixed_and_all_views_agree():
    one_event = ROWS.assign(y=ROWS.y.mask(ROWS.index == 4, 1))
    fits = [fitted("logit"), drift(FORMULAS["logit"], one_event).fit(firth=True)] * 3
    pooled = pool(fits)
    interval = pooled.conf_int().loc["a"]
    assert np.mean([special.ndtr(-abs(each.tvalues["a"])) for each in fits]) * 2 == pytest.approx(
        pooled.pvalues["a"], rel=0.5
    )
    assert fits[0].conf_int().loc["a", 0] < interval[0] < fits[1].conf_int().loc["a", 0]
    assert_allclose(pooled.ratios().loc["a"].iloc[1:], np.exp(interval), rtol=1e-6)
    assert_allclose(pooled.partial_effect("a", [1], reference=0).iloc[0, -2:], interval, rtol=1e-6)
    assert pooled.term_tests().pvalue["a"] == pooled.pvalues["a"]
    assert "profile likelihoods" in words(pooled)
