"""CR2 and HC3 against cluster_references.R, and clustered errors of a step baseline."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

from drift_formula import drift, load
from drift_formula.fitting.covariance import leverage

R = json.loads(Path(__file__).with_name("cluster_references.json").read_text())
ROWS = pd.DataFrame(R["rows"])
CLUSTERED = {"cov_type": "cluster", "groups": "g"}
FORMULAS = {
    "normal": "y | f + x + arm ~ normal",
    "within": "y | f + x + k + C(g) ~ normal",
    "logit": "b | f + x + arm ~ logit",
    "poisson": "count | f + x + arm ~ poisson",
}
SHARED = ["f[T.b]", "f[T.c]", "f[T.d]", "x"]  # after R's intercept

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(dispersed|not whole numbers):drift_formula.DataWarning"
)


def assert_equals_club_sandwich(results, r, rtol):
    se, df = np.array(r["se"][1:5]), r["df"][1:5]
    assert_allclose(results.bse[SHARED], se, rtol=rtol)
    widths = results.conf_int().loc[SHARED].diff(axis=1).iloc[:, 1]
    assert_allclose(widths, 2 * se * stats.t.ppf(0.975, df), rtol=rtol)
    joint = results.term_tests().loc["f", ["statistic", "df_denom", "pvalue"]]
    assert_allclose(joint, r["joint"], rtol=10 * rtol)


@pytest.mark.parametrize("name", ["normal", "within"])
def test_least_squares_equal_club_sandwich(name):
    assert_equals_club_sandwich(drift(FORMULAS[name], ROWS).fit(**CLUSTERED), R[name], 1e-6)


@pytest.mark.parametrize("name", ["logit", "poisson"])
def test_generalised_linear_models_are_near_club_sandwich(name):
    """clubSandwich takes the root of a differently weighted matrix."""
    results = drift(FORMULAS[name], ROWS).fit(**CLUSTERED)
    assert_equals_club_sandwich(results, R[name], 0.02)


@pytest.mark.parametrize("name", ["normal", "logit", "poisson"])
def test_hc3_equals_that_of_sandwich(name):
    assert_allclose(drift(FORMULAS[name], ROWS).fit(cov_type="HC3").bse[:6], R[name]["hc3"], 1e-6)


def test_the_shortcuts_of_large_fits_are_close(monkeypatch):
    monkeypatch.setattr(leverage, "_WORK", 30_000)
    assert_equals_club_sandwich(drift(FORMULAS["within"], ROWS).fit(**CLUSTERED), R["within"], 0.03)


def test_every_method_has_the_same_degrees_of_freedom(tmp_path):
    fitted = drift(FORMULAS["normal"], ROWS).fit(**CLUSTERED)
    fitted.save(tmp_path / "model")
    for results in fitted, load(tmp_path / "model"):
        interval, pvalue = results.conf_int().loc["arm"], results.pvalues["arm"]
        assert_allclose(pvalue, 2 * stats.t.sf(abs(fitted.tvalues["arm"]), R["normal"]["df"][5]))
        assert_allclose(results.term_tests().pvalue["arm"], pvalue)
        assert_allclose(results.t_test("arm = 0").pvalue, pvalue)
        band = results.partial_effect("arm", [1], reference=0)
        assert_allclose(band[["lower", "upper"]].iloc[0], interval)


@pytest.mark.parametrize("options", [CLUSTERED, {"cov_type": "HC3"}])
@pytest.mark.parametrize("name", ["normal", "logit"])
def test_a_dask_frame_gets_the_same_correction(name, options):
    frame = pytest.importorskip("dask.dataframe").from_pandas(ROWS.sample(frac=1), 3, sort=False)
    parted, whole = (drift(FORMULAS[name], rows).fit(**options) for rows in (frame, ROWS))
    assert_allclose(parted.conf_int(), whole.conf_int(), rtol=1e-5)


def test_the_baseline_has_the_clustered_errors_of_the_nelson_aalen_estimate():
    model = drift("Surv(t, e) | 1 ~ coxph(ties='breslow')", ROWS, weights="w")
    results, r = model.fit(**CLUSTERED, use_correction=False), R["hazards"]
    found = results.average("cumhazard", r["time"])
    assert_allclose(found[["estimate", "se"]].T, [r["value"], r["se"]], rtol=1e-6)


def correlated_times(seed, clusters=40, size=25):
    """The hazard is exp(x / 2) marginally, and the rows of a cluster are correlated by 0.5."""
    rng, g = np.random.default_rng(seed), np.arange(clusters * size) // size
    x, noise = rng.normal(size=(2, len(g)))
    time = -special.log_ndtr((rng.normal(size=clusters)[g] + noise) / 2**0.5) / np.exp(x / 2)
    end = rng.uniform(0.5, 4, len(g))
    return pd.DataFrame({"g": g, "x": x, "t": np.minimum(time, end), "e": time <= end})


def test_a_clustered_survival_curve_has_its_coverage():
    """With the baseline's variance from independent rows, half of the intervals would miss."""
    times, covered = np.array([0.3, 1.0]), []
    for seed in range(50):
        results = drift("Surv(t, e) | x ~ coxph", correlated_times(seed)).fit(**CLUSTERED)
        curve = results.get_prediction({"x": [0]}, "survival", times).summary_frame()
        covered.append((curve.lower < np.exp(-times)) & (np.exp(-times) < curve.upper))
    assert np.mean(covered) > 0.87


def test_a_clustered_curve_has_log_log_intervals_and_its_quantiles_follow_them():
    results = drift("Surv(t, e) | x ~ coxph", correlated_times(0)).fit(**CLUSTERED)

    def interval(which, at):
        return results.get_prediction({"x": [0]}, which, at).summary_frame()

    hazard = interval("cumhazard", [0.05, 0.5])
    assert_allclose(hazard.lower * hazard.upper, hazard.estimate**2)
    ends = interval("quantile", 0.3).iloc[0]
    times = np.array([ends.lower, ends.upper])
    before, at = (interval("cdf", times * factor) for factor in (1 - 1e-6, 1))
    assert before.upper.iloc[0] < 0.3 <= at.upper.iloc[0]
    assert before.lower.iloc[1] < 0.3 <= at.lower.iloc[1]
