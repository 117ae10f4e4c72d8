import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from drift_formula import DataWarning, drift

# The last row lies far beyond the training range.
NEW = pd.DataFrame({"x": [0.2, 0.9, 3.0], "z": [0, 1, -4.0], "g": ["a", "b", "c"]})
LEVELS = np.array([1e-9, 0.01, 0.3, 0.5, 0.99, 1 - 1e-9])[:, None]
TAIL = "ignore:The mean rests"


@pytest.mark.filterwarnings(TAIL, "ignore:1 of 3 rows lie far outside")
@pytest.mark.parametrize("uncertainty", [False, True])
def test_every_distribution_is_proper_and_its_parts_agree(any_fit, uncertainty):
    law = any_fit.distribution(NEW[:2] if uncertainty else NEW, uncertainty)
    quantiles = law.ppf(LEVELS)
    assert_array_equal(law.cdf(np.array([[-np.inf], [np.inf]])).mean(1), [0, 1])
    if law.discrete:
        k = np.arange(quantiles.max() + 1)[:, None]
        assert_allclose(law.pmf(k).cumsum(0), law.cdf(k), atol=1e-10)
        assert ((law.cdf(quantiles - 1) < LEVELS) & (law.cdf(quantiles) >= LEVELS - 1e-9)).all()
        assert_allclose(law.mean(), (k * law.pmf(k)).sum(0), rtol=1e-3)
        return
    assert_allclose(law.cdf(quantiles), LEVELS + 0 * quantiles, rtol=1e-5)
    # Each stretch between two quantiles gets an even grid of its own.
    knots = law.ppf(stats.norm.cdf(np.linspace(-6, 6, 25))[:, None])
    y = np.linspace(knots[:-1], knots[1:], 25, axis=1).reshape(-1, len(law))
    density = law.pdf(y)
    assert_allclose(np.trapezoid(density, y, axis=0), 1, atol=1e-3)
    if "loglogistic" not in any_fit.model.formula:  # whose tail is a power law
        assert_allclose(law.mean(), np.trapezoid(y * density, y, axis=0), rtol=3e-3, atol=1e-3)


@pytest.mark.filterwarnings(TAIL)
@pytest.mark.parametrize(
    ("model", "frozen"),
    [
        ("normal", stats.norm),
        ("weibull", lambda mu, sigma: stats.weibull_min(1 / sigma, scale=np.exp(mu))),
        ("lognormal", lambda mu, sigma: stats.lognorm(sigma, scale=np.exp(mu))),
        ("loglogistic", lambda mu, sigma: stats.fisk(1 / sigma, scale=np.exp(mu))),
    ],
)
def test_the_classical_models_are_scipys_distributions(simulated, model, frozen):
    results = drift(f"Surv(time, event) | x ~ {model}", simulated).fit()
    intercept, slope, log_sigma = results.params
    ours, theirs = (
        results.distribution(NEW),
        frozen(intercept + slope * NEW.x.to_numpy(), np.exp(log_sigma)),
    )
    y = np.array([[-1], [0.5], [3], [40]])
    for method, arguments in {
        "logpdf": [y],
        "cdf": [y],
        "logsf": [y],
        "isf": [LEVELS],
        "interval": [0.9],
        "support": [],
    }.items():
        assert_allclose(
            getattr(ours, method)(*arguments), getattr(theirs, method)(*arguments), 1e-7, 1e-12
        )
    assert_allclose([ours.mean(), ours.var()], [theirs.mean(), theirs.var()], rtol=2e-3)
    assert_allclose(results.predict(NEW, "location"), intercept + slope * NEW.x)
    assert_allclose(results.predict(NEW, "scale"), np.exp(log_sigma))
    assert_allclose(results.predict(NEW, "hazard", 3), theirs.pdf(3) / theirs.sf(3))


def test_arguments_broadcast_as_in_scipy_and_missing_rows_are_nan(simulated):
    law = drift("y | x ~ drift", simulated).fit().distribution({"x": [0.1, None, 0.9]})
    assert law.cdf(np.zeros((4, 2, 1))).shape == (4, 2, 3)
    for values in law.cdf([0, 1, 2]), law.mean(), law.rvs(random_state=0):
        assert np.isnan(values).tolist() == [False, True, False]
    draws = law.rvs((4000, 3), random_state=0)
    assert stats.kstest(law.cdf(draws)[:, 2], "uniform").pvalue > 0.01


def test_numeric_levels_keep_their_numbers(simulated):
    rows = simulated.assign(score=np.array([-2, -1, 10, 20])[simulated.grade.cat.codes])
    results = drift("score | x ~ polr", rows).fit()
    probabilities, law = results.predict(NEW), results.distribution(NEW)
    assert list(probabilities) == [-2, -1, 10, 20]
    assert_allclose(law.mean(), probabilities @ [-2, -1, 10, 20])
    assert_allclose([law.cdf(3), law.pmf(3)], [probabilities[-2] + probabilities[-1], [0, 0, 0]])
    assert_array_equal(results.predict(NEW, "median"), law.median())


def test_a_mean_beyond_follow_up_warns_and_one_within_it_does_not(simulated):
    early = simulated.assign(
        event=simulated.event & (simulated.time < 2), time=simulated.time.clip(upper=2)
    )
    with pytest.warns(DataWarning, match="extrapolated tail") as caught:
        drift("Surv(time, event) | x ~ cox", early).fit().predict(which="mean")
    assert caught[0].filename == __file__
    assert (
        drift("Surv(time, event) | x ~ cox", simulated).fit().predict(NEW[:1], "mean").notna().all()
    )


def test_uncertainty_widens_the_normal_model_by_the_error_of_its_mean(simulated):
    results = drift("y | x ~ normal", simulated[:40]).fit()
    limits = results.get_prediction(NEW).summary_frame()
    added = results.distribution(NEW, True).var() - results.distribution(NEW).var()
    assert added[2] == pytest.approx(((limits.upper - limits.lower)[2] / 3.92) ** 2, rel=0.25)


def test_uncertainty_hardly_moves_the_middle_of_a_distribution(any_fit):
    plain, mixed = (any_fit.distribution(NEW[:2], uncertainty) for uncertainty in (False, True))
    assert_allclose(mixed.cdf(plain.median()), plain.cdf(plain.median()), atol=0.02)


def test_a_mean_that_a_thin_tail_drags_past_all_responses_warns():
    times = np.exp(1.5 * np.random.default_rng(0).logistic(size=400))
    with pytest.warns(DataWarning, match="extrapolated tail"):
        assert drift("t | 1 ~ loglogistic", {"t": times}).fit().distribution().mean()[0] == np.inf
