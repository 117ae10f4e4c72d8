"""`joint`, against simulations whose conditional distribution is known."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import integrate, signal, stats

from drift_formula import FormulaError, drift, load

# The centres of two equally likely modes, and their standard deviation.
BRANCHES = {
    "crossing": lambda d: (d.x1, -d.x1, 0.15),
    "steep": lambda d: (3 * d.x1, 3.4 * d.x1 + 1, 0.1),
    "two inputs": lambda d: (d.x1, d.x2, 0.2),
    "one mode": lambda d: (d.x1, d.x1, 1.0),
}
NEW = pd.DataFrame({"x1": [-1.5, 0.0, 1.0]})


def branches(name, n=3000, seed=0):
    """Return rows, and their mean true log density."""
    rng = np.random.default_rng(seed)
    rows = pd.DataFrame(rng.uniform(-2, 2, (n, 5)), columns=[f"x{j}" for j in range(1, 6)])
    first, second, sd = BRANCHES[name](rows)
    rows["y"] = np.where(rng.random(n) < 0.5, first, second) + rng.normal(0, sd, n)
    densities = stats.norm.pdf(rows.y, first, sd) + stats.norm.pdf(rows.y, second, sd)
    return rows, np.log(densities / 2).mean()


@pytest.fixture(scope="module")
def crossing():
    return drift("y | joint(x1) ~ drift", branches("crossing")[0]).fit()


@pytest.mark.parametrize(
    ("name", "terms", "within"),
    [
        ("crossing", "joint(x1)", 0.05),
        ("crossing", "nb(x1) + joint(x1) | nb(x1)", 0.08),
        ("steep", "joint(x1)", 0.08),
        ("steep", "x1 + joint(x1)", 0.08),
        ("two inputs", "joint(.)", 0.08),
    ],
)
def test_the_held_out_score_is_near_the_truth(name, terms, within):
    test, truth = branches(name, 5000, 1)
    assert drift(f"y | {terms} ~ drift", branches(name)[0]).fit().log_score(test) > truth - within


def test_the_modes_merge_and_split_where_they_should(crossing):
    y = np.linspace(-2.5, 2.5, 501)
    modes = [
        y[signal.find_peaks(density, prominence=0.1)[0]]
        for density in crossing.predict(NEW, "density", y).to_numpy()
    ]
    for found, expected in zip(modes, ([-1.5, 1.5], [0], [-1, 1]), strict=True):
        assert_allclose(found, expected, atol=0.07)


@pytest.mark.parametrize("uncertainty", [False, True])
def test_the_density_cdf_quantiles_and_moments_agree(crossing, uncertainty):
    law, y = crossing.distribution(NEW, uncertainty=uncertainty), np.linspace(-4, 4, 2001)[:, None]
    density = law.pdf(y)
    area = integrate.cumulative_simpson(density, x=y[:, 0], axis=0)
    assert_allclose(area, law.cdf(y[1:]) - law.cdf(y[0]), atol=1e-5)
    assert_allclose(area[-1], 1, atol=1e-5)
    mean, square = (integrate.simpson(y**k * density, x=y[:, 0], axis=0) for k in (1, 2))
    assert_allclose([law.mean(), law.var()], [mean, square - mean**2], atol=5e-4)
    levels = np.array([[1e-9], [0.03], [0.5], [0.8], [1 - 1e-6]])
    assert_allclose(law.cdf(law.ppf(levels)), np.broadcast_to(levels, (5, 3)), rtol=1e-6)


@pytest.mark.filterwarnings("ignore:.*outside the training range")
@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.floats(-50, 50), st.lists(st.floats(-1e3, 1e3), min_size=2, max_size=6))
def test_the_cdf_rises_and_the_density_is_positive_anywhere(crossing, x, values):
    law, y = crossing.distribution({"x1": [x]}), np.sort(values)[:, None]
    assert (np.diff(law.cdf(y), axis=0) >= -1e-15).all()
    assert np.isfinite(law.logpdf(y)).all()


@pytest.mark.parametrize("terms", ["x1 + joint(x1)", "nb(.) + joint(.) | nb(.)"])
def test_with_nothing_to_learn_the_fit_is_that_of_the_other_terms(terms):
    rows, test = branches("one mode", 600)[0], branches("one mode", 600, 1)[0]
    plain, results = (
        drift(f"y | {each} ~ drift", rows).fit()
        for each in (terms.replace(" + joint(x1)", "").replace(" + joint(.)", ""), terms)
    )
    assert results.log_score(test) == pytest.approx(plain.log_score(test))
    pd.testing.assert_frame_equal(results.term_tests(), plain.term_tests())
    assert "is left out" in " ".join(str(results.summary()).split())


def test_coefficients_keep_their_units_and_get_robust_errors():
    rows = branches("crossing")[0].eval("y = y + 2 * x1")
    results = drift("y | x1 + joint(x1) ~ normal", rows).fit()
    robust = drift("y | x1 ~ normal", rows).fit(cov_type="HC0")
    assert_allclose([results.params, results.bse], [robust.params, robust.bse], rtol=1e-6)
    assert results.llf == pytest.approx(results.loglikeobs().sum())
    assert results.aic < robust.aic - 3000


def test_a_treatment_is_adjusted_for_the_variables_of_joint():
    rng = np.random.default_rng(0)
    rows = branches("steep")[0]
    rows["treated"] = 1 * (rng.random(len(rows)) < stats.norm.cdf(rows.x1))
    results = drift("I(y - treated) | treated + joint(.) ~ normal", rows.drop(columns="x5")).fit()
    assert abs(results.params["treated"] + 1) < 3 * results.bse["treated"] < 0.1


def test_a_hazard_ratio_holds_where_the_baseline_changes_its_shape():
    rng, n = np.random.default_rng(0), 3000
    x, treated = rng.uniform(size=n), rng.integers(2, size=n)
    time = (rng.exponential(size=n) / np.exp(treated)) ** (1 / (0.5 + 3 * x))
    rows = pd.DataFrame({"time": time, "event": 1, "x": x, "treated": treated})
    results = drift("Surv(time, event) | treated + joint(x) ~ cox", rows).fit()
    assert abs(results.params["treated"] - 1) < 2.5 * results.bse["treated"]


@pytest.mark.parametrize("model", ["drift", "cox", "weibull"])
def test_censored_and_truncated_rows_give_the_true_survival(model):
    rng, rows = np.random.default_rng(2), branches("crossing", 5000)[0]
    time, end = rows.y + 3, rng.uniform(1, 10, len(rows))
    rows = rows.assign(time=np.minimum(time, end), event=time <= end)
    rows = rows.assign(entry=rng.uniform(-3, 3, len(rows)).clip(0)).query("entry < time")
    results = drift(f"Surv(entry, time, event) | joint(x1) ~ {model}", rows).fit()
    found = results.predict({"x1": [1.2]}, "survival", [1.2, 2.4, 3.6, 4.8])
    assert_allclose(found.iloc[0], [1, 0.5, 0.5, 0], atol=0.07)


def test_counts_with_two_modes_have_probabilities_that_add_up():
    rng, n = np.random.default_rng(0), 2000
    x = rng.uniform(size=n)
    rows = pd.DataFrame({"x": x, "y": rng.poisson(np.where(rng.random(n) < x, 12, 1))})
    law = drift("y | joint(x) ~ poisson", rows).fit().distribution({"x": [0.2, 0.8]})
    k, share = np.arange(200)[:, None], np.array([0.2, 0.8])
    truth = share * stats.poisson.cdf(k, 12) + (1 - share) * stats.poisson.cdf(k, 1)
    assert_allclose(law.pmf(k).cumsum(0), law.cdf(k), atol=1e-9)
    assert_allclose(law.cdf(k), truth, atol=0.06)
    assert_allclose(law.mean(), (k * law.pmf(k)).sum(0), rtol=1e-4)


def test_a_saved_model_gives_the_same_bands(crossing, tmp_path):
    crossing.save(tmp_path / "model.drift")
    before, after = (
        each.get_prediction(NEW, "quantile", [0.25]).summary_frame()
        for each in (crossing, load(tmp_path / "model.drift"))
    )
    pd.testing.assert_frame_equal(after, before)


def test_a_model_without_a_distribution_refuses_it():
    with pytest.raises(FormulaError, match=r"no distribution for joint\(x1\)"):
        drift("abs(y) | joint(x1) ~ quasipoisson", branches("crossing", 50)[0])


def test_drift_gives_a_wild_value_a_moderate_log_score():
    law = drift("y | x1 ~ drift", branches("one mode", 500)[0]).fit().distribution(NEW[1:2])
    y = np.array([[-1e4], [-30], [-6], [0], [6], [30], [1e4]])
    assert law.logpdf(y).min() > -100
    assert_allclose(law.ppf(law.cdf(y[:5])), y[:5], rtol=1e-5, atol=1e-6)
    assert_allclose(law.isf(law.sf(y[4:])), y[4:], rtol=1e-5)
    area = integrate.quad(lambda t: law.pdf(t)[0], 8, 300, epsabs=0)[0]
    assert area == pytest.approx(law.sf(8)[0], rel=1e-4, abs=0)


@pytest.mark.parametrize("model", ["loglogistic", "gev", "student", "lognormal"])
def test_a_heavy_tailed_family_keeps_its_mean(model):
    rows = branches("crossing", 1500)[0].eval("y = exp(y / 2)")
    results = drift(f"y | joint(x1) ~ {model}", rows).fit()
    assert results.fitted_model.joint
    assert_allclose(results.predict(NEW, "mean"), np.cosh(NEW.x1 / 2), rtol=0.1)


def test_standard_errors_beside_random_effects_allow_for_the_shape():
    rng, n = np.random.default_rng(0), 1000
    rows = pd.DataFrame({"x": rng.random(n), "g": rng.integers(30, size=n), "t": np.arange(n) % 2})
    means = np.where(rng.random(n) < rows.x, 12, 1) * rng.lognormal(0, 0.3, 30)[rows.g]
    results = drift("y | t + joint(x) + (1 | g) ~ poisson", rows.assign(y=rng.poisson(means))).fit()
    assert results.bse["t"] == pytest.approx(0.052, rel=0.2)  # its sd over simulations


@pytest.mark.parametrize("model", ["gamma", "poisson"])
def test_the_zeros_of_a_hurdle_follow_it(model):
    rng, rows = np.random.default_rng(1), branches("crossing", 1500)[0]
    positive = rng.random(len(rows)) < np.where(rows.x1.abs() < 1, 0.9, 0.4)
    rows["y"] = positive * (
        1 + rng.poisson(3 * np.exp(rows.y)) if model == "poisson" else np.exp(rows.y)
    )
    results = drift(f"y | joint(x1) ~ {model}(zero='hurdle')", rows).fit()
    assert_allclose(results.predict(NEW[:2], "zero"), [0.6, 0.1], atol=0.12)


def test_a_shift_by_another_variable_moves_both_modes():
    rows = branches("crossing")[0].eval("t = x2 > 0").eval("y = y + 0.5 * t")
    results, new = drift("y | t + joint(x1) ~ drift", rows).fit(), NEW[1:]
    shifts = results.predict(new.assign(t=True)) - results.predict(new.assign(t=False))
    assert_allclose(shifts, 0.5, atol=0.13)


@pytest.mark.filterwarnings("ignore:.*(ties|never below)")
def test_neither_copies_of_rows_nor_a_point_mass_pass_for_a_shape():
    rows = branches("one mode", 300)[0]
    assert not drift("y | x1 + joint(x1) ~ normal", pd.concat([rows] * 5)).fit().fitted_model.joint
    heaped = branches("one mode", 2000)[0].assign(y=lambda d: d.y.clip(0))
    assert drift("y | joint(x1) ~ drift", heaped).fit().predict(NEW[:1]).iloc[0] < 0.1
