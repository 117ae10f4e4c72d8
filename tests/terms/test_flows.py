"""Terms that change the reference flow, and random effects."""

import numpy as np
import pandas as pd
from numpy.testing import assert_allclose
from scipy import signal, stats

from drift_formula import drift


def test_joint_lets_one_mode_split_into_two():
    rng, n = np.random.default_rng(0), 3000
    x = rng.uniform(size=n)
    rows = pd.DataFrame({"x": x, "y": rng.choice([-2, 2], n) * x + rng.normal(0, 0.5, n)})
    training, test = rows[:2000], rows[2000:]
    results = drift("y | joint(x) ~ drift", training).fit()
    densities = results.predict({"x": [0.05, 0.9]}, "density", np.linspace(-4, 4, 161)).to_numpy()
    assert [len(signal.find_peaks(d, prominence=0.1)[0]) for d in densities] == [1, 2]
    truth = np.log(sum(stats.norm.pdf(test.y, side * test.x, 0.5) for side in (-2, 2)) / 2).mean()
    assert results.log_score(test) > truth - 0.04
    assert (
        results.log_score(test)
        > drift("y | nb(x) | nb(x) ~ drift", training).fit().log_score(test) + 0.02
    )


def test_strata_of_polr_reproduce_each_levels_frequencies(simulated):
    results = drift("grade | strata(g) ~ polr", simulated).fit()
    observed = pd.crosstab(simulated.g, simulated.grade, normalize="index")
    assert_allclose(results.predict({"g": ["a", "b", "c"]}), observed, atol=1e-6)
    assert_allclose(stats.logistic.cdf(results.thresholds["b: d|c"]), observed.loc["b", "d"])


def test_an_unseen_level_of_a_random_effect_predicts_zero(simulated):
    results = drift("y | x + re(g) ~ normal", simulated).fit()
    assert_allclose(results.predict({"x": [0], "g": ["new"]}), results.params["Intercept"])
    unseen = results.partial_effect("re(g)", ["new"]).iloc[0]
    assert_allclose([unseen.effect, unseen.se], [0, results.random_sd.iloc[0]])


def test_an_offset_is_a_coefficient_of_one(simulated):
    offset, moved = (
        drift(f"{left} ~ normal", simulated).fit()
        for left in ("y | x + offset(z + 5)", "I(y - z - 5) | x")
    )
    assert_allclose([*offset.params, offset.llf], [*moved.params, moved.llf], rtol=1e-6)
