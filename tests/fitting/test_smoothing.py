"""What the marginal likelihood must give on data that are hard for it."""

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from scipy import stats

from drift_formula import ConvergenceWarning, drift, load
from drift_formula.engine.optimise import smoothing
from drift_formula.fitting import build_design

ADDITIVE = "y | nb(a) + nb(b) + g | nb(a) + nb(b) + g ~ {}"


def table(seed, n):
    """Two nearly equal covariates, and a factor whose last levels have one and two rows."""
    rng = np.random.default_rng(seed)
    a = rng.uniform(size=n)
    rows = pd.DataFrame({"a": a, "b": a + rng.normal(0, 0.02, n), "g": rng.choice(list("pq"), n)})
    rows.loc[:2, "g"] = ["one", "two", "two"]
    return rows.assign(y=rng.normal(np.sin(5 * a), 0.3 * np.exp(a)))


@pytest.fixture(scope="module", params=["normal", "drift"])
def additive(request):
    return drift(ADDITIVE.format(request.param), table(0, 400)).fit()


def test_a_rare_level_in_the_scale_gets_a_sane_spread(additive):
    rows = pd.DataFrame({"a": 0.5, "b": 0.5, "g": ["one", "two"]})
    low, high = additive.predict(rows, "quantile", [0.25, 0.75]).to_numpy().T
    ratios = (high - low) / np.diff(stats.norm.interval(0.5, scale=0.3 * np.exp(0.5)))
    assert additive.converged
    assert ((ratios > 1 / 4) & (ratios < 4)).all()


@pytest.mark.filterwarnings("ignore:.*outside")
@pytest.mark.parametrize(("a", "b"), [(0.05, 0.95), (0.95, 0.05), (0.5, 50), (-50, 0.5)])
def test_an_unusual_or_mistyped_row_gets_a_scale_like_the_others(additive, a, b):
    seen = additive.predict(which="scale")
    scale = additive.predict({"a": [a], "b": [b], "g": ["p"]}, "scale").iloc[0]
    assert seen.min() / 2.001 < scale < seen.max() * 2.001


def test_a_rare_reference_level_in_the_scale_gives_the_fit_of_a_common_one(tmp_path):
    rows = table(2, 400)
    renamed = rows.replace({"g": {"one": "single"}})
    rare, common = (drift(ADDITIVE.format("drift"), frame).fit() for frame in (rows, renamed))
    assert "g, nb(a), nb(b) at their mean effects" in " ".join(str(rare.summary()).split())
    assert "g = p" in " ".join(str(common.summary()).split())
    assert_allclose(rare.term_tests().pvalue, common.term_tests().pvalue, atol=0.02)
    rare.save(tmp_path / "rare.drift")
    for results in rare, load(tmp_path / "rare.drift"):
        ours = results.predict(rows, "quantile", [0.1, 0.9])
        assert_allclose(ours, common.predict(renamed, "quantile", [0.1, 0.9]), atol=0.02)


def test_random_effects_in_the_scale_make_the_mean_groups_scale_the_unit(tmp_path):
    rng = np.random.default_rng(0)
    x, g = rng.normal(size=600), rng.integers(2, size=600)
    latent = x + np.exp(g - 0.5) * rng.logistic(size=600)
    rows = pd.DataFrame({"y": np.digitize(latent, [-1.5, 0, 1.5]), "x": x, "g": g})
    random, fixed = (drift(f"y | x | {term} ~ polr", rows).fit() for term in ("re(g)", "g"))
    assert random.params["x"] == pytest.approx(fixed.params["x"], rel=0.03)
    # Two groups tell the log scale of the mean of all groups only roughly.
    unit = fixed.params["x"] * random.random_sd.iloc[0] / 2**0.5
    assert random.bse["x"] == pytest.approx(np.hypot(fixed.bse["x"], unit), rel=0.03)
    random.save(tmp_path / "random.drift")
    loaded = load(tmp_path / "random.drift")
    assert_allclose(loaded.predict(rows, "scale"), fixed.predict(rows, "scale"), rtol=0.03)
    assert loaded.predict({"x": [0], "g": [7]}, "scale").iloc[0] == 1
    known, new = np.split(loaded.predict({"x": [1] * 3, "g": [0, 1, 7]}, "cdf", 0).to_numpy(), [2])
    assert known.min() < new < known.max()


def test_short_steps_converge_along_a_ridge_between_the_scale_and_the_flow(monkeypatch):
    """With sigma fixed on one row, the others' can grow with the location and the flow."""
    monkeypatch.setattr(build_design, "averaged_factors", lambda *_: set())
    assert drift(ADDITIVE.format("drift"), table(4, 400)).fit().converged


def test_threads_do_not_change_the_fit():
    model = drift(ADDITIVE.format("drift"), table(1, 3000))
    before, fits = torch.get_num_threads(), []
    try:
        for threads in (1, 2):
            torch.set_num_threads(threads)
            fits.append(model.fit())
    finally:
        torch.set_num_threads(before)
    one, two = fits
    assert ((one.params - two.params).abs() < 0.01 * one.bse).all()
    assert one.llf == pytest.approx(two.llf, abs=0.01)


def test_running_out_of_steps_is_not_convergence(monkeypatch):
    monkeypatch.setattr(smoothing, "MAX_ROUNDS", 1)
    with pytest.warns(ConvergenceWarning, match="smoothing parameters were still changing"):
        assert not drift(ADDITIVE.format("normal"), table(0, 400)).fit().converged


def test_a_frailty_with_few_events_does_not_collapse():
    found, group = [], np.arange(300) // 3
    for seed in range(15):
        rng = np.random.default_rng(seed)
        time = rng.exponential(size=300) / np.exp(rng.normal(size=100)[group])
        end = np.quantile(time, 0.15)
        rows = {"time": np.minimum(time, end), "event": time <= end, "group": group}
        found.append(drift("Surv(time, event) | re(group) ~ cox", rows).fit().random_sd.iloc[0])
    assert_allclose(np.median(found), 1, rtol=0.2)


def test_unknown_smoothing_of_the_scale_does_not_blow_up_other_errors():
    formula = "Surv(time, event) | nb(x) + nb(z) + g | nb(x) + nb(z) + g ~ weibull"
    for seed in range(25, 40):
        rng = np.random.default_rng(seed)
        x, z, g = rng.uniform(-1, 1, 120), rng.normal(size=120), rng.integers(0, 2, 120)
        time = np.exp((x + g) / 2) * rng.exponential(size=120) ** 0.7
        end = rng.exponential(1.5, 120)
        rows = {"x": x, "z": z, "g": g, "time": np.minimum(time, end), "event": time < end}
        assert 0.1 < drift(formula, rows).fit().bse["g"] < 0.4  # its sampling sd is about 0.2
