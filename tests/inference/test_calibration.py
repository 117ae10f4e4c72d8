"""A small version of benchmarks/calibration.py. Its bounds allow for the few runs."""

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

from drift_formula import drift
from drift_formula.inference.term_tests import any_of_nested

RESPONSES = {"cox": "Surv(y, event)", "polr": "y", "drift": "y"}


def one_run(model, seed):
    rng, n = np.random.default_rng(seed), 300
    a, b, z = (rng.normal(size=(3, n)) + rng.normal(size=n)) / np.sqrt(2)
    rows = pd.DataFrame({"a": special.ndtr(a), "b": special.ndtr(b), "z": z})
    curve = 0.7 * np.sin(2 * np.pi * rows.a)
    location, unit = z / 2 + curve, 1.0
    if model == "cox":
        time, end = rng.exponential(size=n) / np.exp(location), rng.exponential(2.7, n)
        rows, at, survival = (
            rows.assign(y=np.minimum(time, end), event=time < end),
            1,
            np.exp(-np.exp(location)),
        )
    elif model == "polr":
        rows["y"] = np.digitize(location + rng.logistic(size=n), [-1, 0, 1])
        at, survival = 1, special.expit(location)
    else:
        rows["y"] = np.sinh((location + np.exp(z / 4) * rng.normal(size=n)) / 2)
        at, survival, unit = 0, special.ndtr(location / np.exp(z / 4)), np.exp(z.mean() / 4)
    scale = "| z" if model == "drift" else ""
    results = drift(f"{RESPONSES[model]} | z + nb(a) + nb(b) {scale} ~ {model}", rows).fit()
    band, limits = (
        results.partial_effect("nb(a)", rows),
        results.get_prediction(rows, "survival", at).summary_frame(),
    )
    return {
        "interval": abs(results.params["z"] - 0.5 / unit) < 1.96 * results.bse["z"],
        "band": ((curve - curve.mean()) / unit).between(band.lower, band.upper).mean(),
        "survival": survival.between(limits.lower, limits.upper).mean(),
        "null": results.term_tests().pvalue["nb(b)"] < 0.05,
        "power": results.term_tests().pvalue["nb(a)"] < 0.05,
        "proportional": results.check_proportionality().pvalue["global"] < 0.05,
    }


def test_intervals_cover_and_tests_keep_their_level():
    runs = {model: pd.DataFrame(one_run(model, seed) for seed in range(150)) for model in RESPONSES}
    each, pooled = pd.concat(runs).groupby(level=0).mean(), pd.concat(runs).mean()
    assert each[["band", "survival"]].stack().between(0.93, 0.98).all(), each
    assert each["power"].gt(0.9).all()
    assert 0.93 <= pooled["band"] <= 0.97
    # A rate of 5% in 450 runs has a standard error of one point, and in 150 of 1.8.
    assert 0.93 <= pooled["interval"] <= 0.97
    assert pooled[["null", "proportional"]].between(0.03, 0.07).all(), pooled
    assert each["interval"].ge(0.91).all() and each[["null", "proportional"]].le(0.09).all(
        axis=None
    )


@pytest.mark.parametrize("smallest", [0.5, 0.02, 0.002])
def test_the_adjustment_for_the_best_rank_matches_a_simulation(smallest):
    ranks = np.array([1, 2, 4, 25])
    levels = smallest / np.sqrt(ranks)
    sums = np.random.default_rng(0).chisquare(np.diff([0, *ranks]), (400_000, 4)).cumsum(1)
    rate = (sums > stats.chi2.isf(levels, ranks)).any(1).mean()
    assert any_of_nested(levels, ranks) == pytest.approx(rate, rel=0.05)


def test_a_random_effect_is_found_and_a_null_one_seldom_is():
    def fit(sd, seed):
        rng = np.random.default_rng(seed)
        g = rng.integers(60, size=600)
        return drift(
            "y | re(g) ~ normal",
            {"g": g, "y": 3 * (rng.normal(0, sd, 60)[g] + rng.normal(size=600))},
        ).fit()

    found = fit(1, 0)
    assert found.random_sd["re(g)"] == pytest.approx(3, rel=0.2)
    assert f"{found.random_sd['re(g)']:.4f}" in str(found.summary())
    assert found.term_tests().pvalue["re(g)"] < 1e-10
    # About half of the variances are estimated at zero, with the p-value 1.
    null = np.array([fit(0, seed).term_tests().pvalue.iloc[0] for seed in range(80)])
    assert 0.35 < (null == 1).mean() < 0.7
    assert stats.kstest(2 * null[null < 1], "uniform").pvalue > 0.01


def test_crossing_hazards_are_blamed_on_their_term():
    rng, n = np.random.default_rng(0), 600
    g, x = rng.integers(2, size=n), rng.normal(size=n)
    time = (rng.exponential(size=n) / np.exp(x / 2)) ** (1 / (1 + g))
    rows = {"time": time, "event": np.ones(n), "g": g, "x": x}
    assert (
        drift("Surv(time, event) ~ g + nb(x)", rows)
        .fit()
        .check_proportionality()
        .pvalue[["g", "global"]]
        .lt(1e-6)
        .all()
    )
    assert (
        drift("Surv(time, event) ~ strata(g) + nb(x)", rows)
        .fit()
        .check_proportionality()
        .pvalue.gt(0.01)
        .all()
    )


def test_an_effect_that_dwarfs_the_noise_is_significant_under_a_learnt_flow():
    rng = np.random.default_rng(0)
    x = rng.uniform(size=200)
    results = drift(
        "y | nb(x) ~ drift", {"x": x, "y": np.exp(3 * x + rng.normal(0, 0.01, 200))}
    ).fit()
    assert results.term_tests().pvalue["nb(x)"] < 1e-20
