"""normal and lognormal give the results of least squares, as statsmodels computes them."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import stats

from drift_formula import drift, load, pool


@pytest.fixture(scope="module")
def rows():
    rng, n = np.random.default_rng(0), 18
    frame = pd.DataFrame({"x": rng.normal(size=n), "g": [*"abc"] * 6, "w": rng.uniform(1, 5, n)})
    return frame.assign(y=np.exp(0.3 * frame.x + rng.normal(size=n) / 2), k=np.arange(n) % 2 + 1)


@pytest.fixture(scope="module", params=["plain", "precision", "frequency", "log"])
def fits(request, rows):
    """Our full and restricted fits, those of statsmodels, and the map to its response."""
    family, link = ("lognormal", "np.log") if request.param == "log" else ("normal", "np.array")
    options = {
        "precision": {"weights": "w", "weight_type": "precision"},
        "frequency": {"weights": "k"},
    }.get(request.param, {})
    copies = rows.loc[rows.index.repeat(rows.k)] if request.param == "frequency" else rows
    weights = copies.w if request.param == "precision" else 1.0
    ours = [drift(f"y | {x} ~ {family}", rows, **options).fit() for x in ("x + g", "x")]
    theirs = [smf.wls(f"{link}(y) ~ {x}", copies, weights=weights).fit() for x in ("x + g", "x")]
    return ours, theirs, np.log if request.param == "log" else np.array


def test_the_coefficients_and_sigma_are_those_of_least_squares(fits):
    (ours, _), (theirs, _), link = fits
    names = theirs.params.index
    for name in "params", "bse", "pvalues":
        assert_allclose(getattr(ours, name)[names], getattr(theirs, name), 1e-5)
    assert_allclose(ours.conf_int(0.1).loc[names], theirs.conf_int(0.1), 1e-5)
    assert (ours.df_resid == theirs.df_resid).all()
    assert np.exp(2 * ours.params["scale:Intercept"]) == pytest.approx(theirs.scale)
    jacobian = np.log(ours.fitted_model.sample.frame.y).sum() if link is np.log else 0
    assert ours.llf == pytest.approx(theirs.llf - jacobian)


def test_every_test_of_a_factor_is_the_f_test(fits):
    (ours, smaller), (theirs, theirs_smaller), _ = fits
    f, pvalue, df = theirs.compare_f_test(theirs_smaller)
    found = ours.term_tests().loc["g", ["statistic", "df", "df_denom", "pvalue"]]
    assert_allclose(found, [f, df, theirs.df_resid, pvalue], 1e-5)
    assert ours.wald_test("g[T.b] = g[T.c] = 0").pvalue == pytest.approx(pvalue, 1e-5)
    expected = theirs.compare_lr_test(theirs_smaller)[0], pvalue, df
    assert_allclose(ours.compare_lr_test(smaller), expected, 1e-5)


def test_confidence_and_prediction_intervals_are_exact(fits):
    (ours, _), (theirs, _), link = fits
    new = pd.DataFrame({"x": [0.0, 3.0], "g": ["a", "c"], "w": 1.0})
    expected = theirs.get_prediction(new).summary_frame(0.01).to_numpy()
    found = ours.get_prediction(new, "location").summary_frame(0.01)
    assert_allclose(found[["lower", "upper"]], expected[:, 2:4], 1e-5)
    for uncertainty in False, True:
        law = ours.distribution(new, uncertainty=uncertainty)
        assert_allclose(link(law.interval(0.99)).T, expected[:, 4:], 1e-5)
    t = stats.t(theirs.df_resid, expected[:, 0], np.sqrt(expected[:, 1] ** 2 + theirs.scale))
    assert_allclose(law.cdf(2.0), t.cdf(link(2.0)), 1e-5)
    assert_allclose(law.pdf(2.0), t.pdf(link(2.0)) / (2 if link is np.log else 1), 1e-5)
    assert_allclose(link(law.rvs((4000, 2), random_state=0)).std(0), t.std(), 0.05)


def test_bands_contrasts_and_pooling_use_the_same_degrees_of_freedom(rows):
    results = drift("y | x + g ~ normal", rows).fit()
    expected = results.conf_int().loc[["g[T.b]", "g[T.c]"]]
    assert_allclose(results.partial_effect("g")[["lower", "upper"]][1:], expected)
    assert_allclose(results.contrast("g")[["lower", "upper"]], expected, 1e-5)
    assert_allclose(results.contrast("g").pvalue, results.pvalues[expected.index], 1e-5)
    pooled = pool([results, drift("y | x + g ~ normal", rows.assign(y=rows.y + rows.w / 9)).fit()])
    assert pooled.df_complete == 14
    band = pooled.partial_effect("g")[["lower", "upper"]][1:]
    assert_allclose(band, pooled.conf_int().loc[expected.index], 1e-6)
    assert "Student's t on 14 df" in " ".join(str(results.summary()).split())


def test_a_saved_fit_keeps_its_likelihood_and_intervals(rows, tmp_path):
    results = drift("y | x + g ~ normal", rows).fit()
    results.save(tmp_path / "fit.drift")
    again = load(tmp_path / "fit.drift")
    assert again.llf == results.llf
    assert_allclose(again.distribution(rows).interval(0.9), results.distribution().interval(0.9))


def test_without_reml_the_fit_is_by_maximum_likelihood_with_z_tests(rows):
    results, theirs = drift("y | x ~ normal", rows).fit(reml=False), smf.ols("y ~ x", rows).fit()
    assert np.exp(2 * results.params["scale:Intercept"]) == pytest.approx(theirs.ssr / 18)
    assert results.bse["x"] == pytest.approx(theirs.bse["x"] * (16 / 18) ** 0.5)
    assert np.isinf(results.df_resid).all()
    assert results.loglikeobs().sum() == pytest.approx(results.llf)


def test_a_scale_for_each_group_gives_welch_s_test(rows):
    rows = rows.assign(first=1.0 * (rows.g == "a"))
    results = drift("y | first | first ~ normal", rows).fit()
    welch = stats.ttest_ind(rows.y[rows.g == "a"], rows.y[rows.g != "a"], equal_var=False)
    found = (each["first"] for each in (results.tvalues, results.df_resid, results.pvalues))
    assert_allclose([*found], [welch.statistic, welch.df, welch.pvalue], 2e-3)
