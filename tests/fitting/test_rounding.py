"""Fits at the edge of a float's digits, where rounding must not decide the answer."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
import torch
from numpy.testing import assert_allclose
from scipy import integrate, stats

from drift_formula import ConvergenceWarning, DataWarning, drift
from drift_formula.distributions.standard import BASES


def amounts(size, n=300):
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"x": rng.normal(size=n), "g": np.arange(n) % 10})
    return rows.assign(y=np.floor(size * np.exp(0.3 * rows.x + rng.normal(0, 0.5, n))))


@pytest.mark.parametrize("width", [1e-14, 1e-8, 9e-6, 2e-5, 0.5])
@pytest.mark.parametrize(
    ("base", "law"),
    [("normal", stats.norm), ("logistic", stats.logistic), ("gumbel_min", stats.gumbel_l)],
)
def test_an_intervals_mass_is_the_integral_of_scipys_density(base, law, width):
    ends = np.array([-4.0, 0.0, 0.7, 3.0])
    means = [integrate.quad(lambda t, z=z: law.pdf(z + t * width), 0, 1)[0] for z in ends]
    ours = BASES[base].log_prob_of_width(torch.tensor(ends), torch.tensor(0 * ends + width))
    assert_allclose(ours, np.log(width * np.array(means)), rtol=0, atol=1e-9)


@pytest.mark.parametrize("size", [1e7, 1e11])
def test_narrow_intervals_give_least_squares(size):
    rows = amounts(size)
    ours, theirs = (
        drift("Interval(y, y + 1) | x ~ normal", rows).fit(reml=False),
        smf.ols("y ~ x", rows).fit(),
    )
    assert ours.params["x"] == pytest.approx(theirs.params["x"], rel=1e-6)
    assert ours.bse["x"] == pytest.approx(theirs.bse["x"] * (298 / 300) ** 0.5, rel=1e-6)
    assert ours.llf == pytest.approx(theirs.llf, abs=1e-3)


@pytest.mark.parametrize(("terms", "n"), [("x", 300), ("varying(x)", 300), ("x", 21_000)])
def test_the_size_of_large_counts_changes_no_odds_ratio(terms, n):
    small, large = (drift(f"y | {terms} ~ count", amounts(size, n)).fit() for size in (1e5, 1e10))
    assert_allclose([large.params, large.bse], [small.params, small.bse], rtol=1e-3)


@pytest.mark.parametrize("size", [1e4, 1e6, 1e8, 1e10])
@pytest.mark.parametrize(
    "model", ["y | x + (1 | g) ~ poisson", "Binomial(k, n) | x + (1 | g) ~ logit"]
)
def test_groups_that_are_known_exactly_give_the_error_of_a_mean(model, size):
    rng, rows = np.random.default_rng(1), amounts(1, 40).assign(n=int(size))
    effects = rng.normal(size=10)
    rates = np.exp(0.3 * rows.x + effects[rows.g] - 1)
    rows["y"], rows["k"] = rng.poisson(size * rates), rng.binomial(rows.n, rates / (1 + rates))
    results = drift(model, rows).fit()
    assert results.random_sd.iloc[0] == pytest.approx(effects.std(ddof=1), rel=0.02)
    assert results.bse["Intercept"] == pytest.approx(results.random_sd.iloc[0] / 10**0.5, rel=0.005)


def test_groups_that_are_known_too_exactly_for_a_float_warn():
    rng, rows = np.random.default_rng(1), amounts(1, 40)
    rows["y"] = rng.poisson(2e12 * np.exp(rng.normal(size=10)[rows.g]))
    with pytest.warns(DataWarning, match="known almost exactly"):
        drift("y | x + (1 | g) ~ poisson", rows).fit()


def test_one_huge_group_hides_no_poor_approximation_of_the_others():
    rng, rows = np.random.default_rng(0), pd.DataFrame({"g": np.arange(1200) // 2, "n": 1})
    rows["k"] = 1 * (rng.logistic(size=1200) < 2.5 * rng.normal(size=600)[rows.g])
    rows.loc[:1, ["n", "k"]] = 10**9, 3 * 10**8
    with pytest.warns(DataWarning, match="Laplace's approximation is poor"):
        drift("Binomial(k, n) | (1 | g) ~ logit", rows).fit()


def test_large_groups_with_symmetric_noise_give_the_error_of_a_regression():
    rng, rows = np.random.default_rng(1), amounts(1, 100).assign(w=1000)
    rows["z"] = rng.normal(size=10)[rows.g]
    rows["y"] = rng.normal(0, 2, 10)[rows.g] + rng.logistic(size=100)
    results = drift("y | z + (1 | g) ~ normal(base='logistic')", rows, weights="w").fit()
    expected = results.random_sd.iloc[0] / rows.z.std(ddof=0) / 10**0.5
    assert results.bse["z"] == pytest.approx(expected, rel=0.005)


@pytest.mark.parametrize("noise", [0.3, 0.01, 0.001])
def test_a_level_without_events_is_separated_however_small_sigma_is(noise):
    rng, rows = np.random.default_rng(1), amounts(1, 60)
    rows["time"], rows["arm"] = np.exp(rows.x + rng.normal(0, noise, 60)), rows.g < 3
    model = drift("Surv(time, event) | x + arm ~ lognormal", rows.assign(event=~rows.arm))
    with pytest.warns(ConvergenceWarning, match="effect of arm goes to infinity"):
        results = model.fit(firth=False)
    assert results.bse.isna().tolist()[1:] == [False, True, False]
    assert 0 < model.fit().bse.iloc[2] < noise


@pytest.mark.parametrize("size", [1e6, 1e7, 1e8, 1e9])
def test_large_counts_hide_no_level_without_events(size):
    rows = amounts(size, 60).assign(arm=lambda d: d.g < 3, y=lambda d: d.y * (d.g >= 3))
    with pytest.warns(ConvergenceWarning, match="effect of arm goes to infinity"):
        drift("y | x + arm ~ negbin", rows).fit(firth=False)
    assert drift("y | x + arm ~ negbin", rows).fit().bse.iloc[2] == pytest.approx(2**0.5, rel=0.05)


def test_two_clusters_that_each_have_a_coefficient_give_no_error():
    rows = amounts(100).assign(site=lambda d: d.g < 5)
    with pytest.warns(DataWarning) as caught:
        results = drift("y | site ~ negbin", rows).fit(cov_type="cluster", groups="site")
    assert any(
        "no robust standard errors for Intercept, site" in str(each.message) for each in caught
    )
    assert results.pvalues.isna().tolist() == [True, True, False]
    assert results.term_tests()["pvalue"].isna().all()
    assert results.contrast("site", "location")["pvalue"].isna().all()


def test_a_group_with_little_noise_keeps_the_robust_error_of_statsmodels():
    rows = amounts(100).assign(k=lambda d: np.array(list("abc"))[d.g % 3])
    rows["y"] *= np.where(rows.k == "c", 2e4, 1)
    ours = drift("y | k ~ normal", rows).fit(cov_type="HC0")
    assert_allclose(ours.bse.iloc[:3], smf.ols("y ~ k", rows).fit(cov_type="HC0").bse, rtol=1e-4)


@pytest.mark.parametrize(
    ("code", "missing"), [(999999, "drop"), (-999999, "keep"), (654321, "drop"), (-654321, "keep")]
)
def test_a_stray_value_is_named_and_is_no_separation(code, missing):
    rows = amounts(3)
    rows.loc[0, ["x", "y"]], rows.loc[1:9, "x"] = (code, 0), np.nan
    with pytest.warns(DataWarning, match=rf"value {code} of x lies|of x \({code}\)") as caught:
        results = drift("y | x ~ negbin", rows, missing=missing).fit()
    assert len(caught) == 1
    assert results.converged


def test_a_skewed_column_and_a_lone_dummy_have_no_stray_value():
    rows = amounts(100).assign(
        skewed=lambda d: np.exp(4 * d.x), lone=lambda d: 1e6 * (d.index == 0)
    )
    assert "times as far" not in str(drift("y | skewed + lone ~ normal", rows).fit().summary())


def test_a_far_interval_does_not_stall_weibull():
    rows = amounts(100).assign(y=lambda d: d.y.mask(d.index == 0, 1e9))
    rounded, exact = (
        drift(f"{y} | x ~ weibull", rows).fit() for y in ("Interval(y - 0.5, y + 0.5)", "y")
    )
    assert_allclose([rounded.params, rounded.bse], [exact.params, exact.bse], rtol=1e-3)
