"""Terms that change the reference flow, and random effects."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, signal, stats

from drift_formula import drift, load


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


def test_an_offset_is_a_coefficient_of_one(simulated):
    offset, moved = (
        drift(f"{left} ~ normal", simulated).fit()
        for left in ("y | x + offset(z + 5)", "I(y - z - 5) | x")
    )
    assert_allclose([*offset.params, offset.llf], [*moved.params, moved.llf], rtol=1e-6)


MAY_LEAVE_RANGE = pytest.mark.filterwarnings("ignore:y is never below 0")


def latent(noise, n):
    rng = np.random.default_rng(0)
    x = rng.normal(size=n)
    return pd.DataFrame({"x": x, "y": x + noise.rvs(size=n, random_state=rng)})


@MAY_LEAVE_RANGE
@pytest.mark.filterwarnings(r"ignore:.*codes for missing values.* y \(-999\)")
@pytest.mark.parametrize(("model", "noise"), [("boxcox", stats.norm), ("colr", stats.logistic)])
@pytest.mark.parametrize(
    "distort",
    [
        lambda y: np.exp(2 * y),
        lambda y: 5 - np.exp(-2 * y),
        lambda y: np.sinh(1.5 * y),
        lambda y: y.mask(y == y.max(), 1e6),
        lambda y: y.mask(y == y.min(), -999),
    ],
    ids=["right skew", "left skew", "heavy tails", "high outlier", "low outlier"],
)
def test_a_bernstein_slope_depends_on_little_but_the_ranks(model, noise, distort):
    rows = latent(noise, 300)
    plain, results = (
        drift(f"y | x ~ {model}", rows.assign(y=y)).fit() for y in (rows.y, distort(rows.y))
    )
    assert results.converged
    assert abs(results.params["x"] - plain.params["x"]) < 0.5 * plain.bse["x"]


@MAY_LEAVE_RANGE
def test_a_skewed_bernstein_flow_is_near_the_truth_proper_and_saved(tmp_path):
    rows = latent(stats.norm, 1000).assign(y=lambda d: np.exp(2 * d.y))
    drift("y | x ~ boxcox", rows).fit().save(tmp_path / "model.drift")
    law = load(tmp_path / "model.drift").distribution({"x": [0.0]})
    y = np.geomspace(1e-3, 1e3, 2001)[:, None]
    assert_allclose(law.cdf(y), stats.lognorm.cdf(y, 2), atol=0.03)
    area = integrate.cumulative_simpson(law.pdf(y), x=y, axis=0)
    assert_allclose(area, law.cdf(y[1:]) - law.cdf(y[0]), atol=1e-6)
    assert_allclose(law.ppf(law.cdf(y)), y, rtol=1e-5)


@MAY_LEAVE_RANGE
def test_a_polynomial_of_order_one_is_the_normal_model_however_skewed_the_rows():
    rows = latent(stats.norm, 300).assign(y=lambda d: np.exp(d.y))
    line, normal = (
        drift(f"y | x ~ {m}", rows).fit(reml=False) for m in ("boxcox(order=1)", "normal")
    )
    assert_allclose(line.llf, normal.llf, rtol=1e-8)
