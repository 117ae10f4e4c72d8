"""Terms that are trained by gradient steps: deep, and everything under method="adam"."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
import torch
from numpy.testing import assert_allclose

from drift_formula import ConvergenceWarning, DataWarning, drift


@pytest.fixture(scope="module")
def rows():
    rng, n = np.random.default_rng(0), 1200
    x, u, v = rng.uniform(-1, 1, (3, n))
    return pd.DataFrame({"x": x, "u": u, "v": v, "y": 2 * x + 3 * u * v + rng.normal(0, 0.3, n)})


def test_deep_finds_an_interaction_and_leaves_the_coefficient_its_meaning(rows):
    training, test = rows[:800], rows[800:]
    results = drift("y | x + deep(x, u, v) ~ normal", training).fit()
    effect = results.partial_effect("deep(x, u, v)", training)["effect"]
    assert results.log_score(test) > -0.35
    assert effect.mean() == pytest.approx(0, abs=1e-3)
    assert_allclose(
        results.predict(),
        results.params["Intercept"] + results.params["x"] * training.x + effect,
        atol=1e-5,
    )
    assert results.params["x"] == pytest.approx(2, abs=0.05)
    assert "shows their average effect" in " ".join(str(results.summary()).split())
    assert np.isnan(results.term_tests().pvalue["deep(x, u, v)"])
    with pytest.warns(DataWarning, match="as known"):
        results.get_prediction(test)


def test_standard_errors_beside_a_network_are_those_of_the_true_model(rows):
    """But the average slope of u is 3 times the mean of v, which the sample only estimates."""
    few = rows[:500].assign(noise=np.random.default_rng(1).normal(size=500))
    results = drift("y | x + noise + u + deep(x, u, v, noise) ~ normal", few).fit()
    true = smf.ols("y ~ x + noise + u * v", few).fit()
    assert_allclose(results.bse[["x", "noise"]], true.bse[["x", "noise"]], rtol=0.1)
    assert results.term_tests().pvalue["noise"] == pytest.approx(true.pvalues["noise"], abs=0.15)
    averaging = 3 * few.v.std() / len(few) ** 0.5
    assert results.bse["u"] == pytest.approx(np.hypot(true.bse["u"], averaging), rel=0.15)
    assert results.params["u"] == pytest.approx(3 * few.v.mean(), abs=0.06)


def test_deep_takes_missing_numbers_and_new_levels(rows):
    few, gone = rows[:400].assign(g=[*"abcd"] * 100), (rows.x[:400] > 0.5).to_numpy()
    few = few.assign(y=few.y + 4 * gone * few.u, v=few.v.mask(gone))[["y", "u", "v", "g"]]
    results = drift("y | nb(.) + deep(.) ~ normal", few, missing="keep").fit()
    with pytest.warns(DataWarning, match="level"):
        found = results.predict({"u": [-0.8, 0.8], "v": [np.nan] * 2, "g": ["new", "a"]})
    assert found.diff()[1] == pytest.approx(6.4, abs=1.5)


def test_training_does_not_amplify_the_last_digits_of_the_structured_fit(rows):
    few, formula = rows[:300], "y | x + deep(x, u, v) | u ~ drift"
    jitter = np.random.default_rng(1).normal(0, 1e-10, len(few))
    one, other = (drift(formula, few.assign(y=few.y + e)).fit() for e in (0, jitter))
    assert_allclose(one.predict(), other.predict(), atol=1e-8)


def test_deep_keeps_intervals_that_are_very_narrow(rows):
    narrow = rows.assign(upper=rows.y + 1e-6)
    results = drift("Interval(y, upper) | x + deep(x, u, v) ~ normal", narrow).fit()
    assert np.std(results.predict() - 2 * rows.x - 3 * rows.u * rows.v) < 0.15


def test_deep_in_the_scale_finds_where_the_noise_is(rows):
    noisy = rows.assign(
        y=np.exp(2 * rows.u * rows.v) * np.random.default_rng(1).normal(size=len(rows))
    )
    results = drift("y | 1 | deep(u, v, units=(16,), dropout=0.05) ~ normal", noisy).fit()
    assert np.corrcoef(np.log(results.predict(which="scale")), rows.u * rows.v)[0, 1] > 0.9


def test_the_callers_module_is_trained_as_a_copy_and_the_seed_decides(rows):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        net = torch.nn.Sequential(
            torch.nn.Linear(2, 16), torch.nn.Tanh(), torch.nn.Dropout(0.02), torch.nn.Linear(16, 1)
        )
    before, state = net[0].weight.clone(), torch.get_rng_state()
    model = drift("y | x + deep(u, v, net=net) ~ normal", rows[:300], context={"net": net})
    first, second = model.fit(), model.fit()
    assert first.log_score(rows[300:]) > -0.5
    assert first.llf == second.llf
    assert torch.equal(net[0].weight, before) and torch.equal(torch.get_rng_state(), state)


@pytest.mark.filterwarnings("ignore:.*2 epochs")
@pytest.mark.parametrize("options", ["units=(4,), dropout=0.3", "net=net"])
def test_dropout_gives_fits_on_threads_the_numbers_of_one_alone(rows, options):
    net = torch.nn.Sequential(torch.nn.Linear(2, 4), torch.nn.Dropout(0.3), torch.nn.Linear(4, 1))
    model = drift(f"y | deep(u, v, {options}) ~ normal", rows, context={"net": net})

    def fit(_):
        return model.fit(method="adam", epochs=2, batch_size=32).llf

    state = torch.get_rng_state()
    with ThreadPoolExecutor(3) as pool:
        assert set(pool.map(fit, range(3))) == {fit(0)}
    assert torch.equal(torch.get_rng_state(), state)


def test_the_papers_recipe_comes_near_newton_and_keeps_its_best_epoch(simulated):
    formula = "y | nb(x, units=(64, 64, 32), activation='relu') + g | z ~ drift(units=(10, 10))"
    model = drift(formula, simulated)
    results = model.fit(method="adam", learning_rate=0.01, patience=15, validation_split=0.2)
    assert results.log_score() == pytest.approx(model.fit().log_score(), abs=0.06)
    assert len(results.history) - results.history["validation"].idxmin() <= 15
    assert len(results.plot_history().axes) == 1
    assert "epochs of Adam" in str(results.summary())
    assert results.partial_effect("x", [0.1, 0.9])["effect"].diff()[1] > 1


@pytest.mark.parametrize(
    "formula",
    ["Surv(time, event) | nb2(x, z) + strata(g) ~ cox", "grade | x + deep(x, z) + re(site) ~ polr"],
)
def test_adam_warns_when_it_runs_out_of_epochs(simulated, formula):
    with pytest.warns(ConvergenceWarning, match="3 epochs"):
        results = drift(formula, simulated).fit(method="adam", epochs=3)
    assert not results.converged
    assert results.history["training"].is_monotonic_decreasing
