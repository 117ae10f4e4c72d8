import numpy as np
import pandas as pd
from scipy import stats
from statsmodels.duration.hazard_regression import PHReg

from drift_formula.datasets import fire_call_effects, fire_call_survival, simulate_fire_calls


def test_the_seed_alone_decides_the_calls():
    state = np.random.get_state()[1].copy()
    pd.testing.assert_frame_equal(
        simulate_fire_calls(200, seed=3), simulate_fire_calls(200, seed=3)
    )
    assert not simulate_fire_calls(200, seed=3).equals(simulate_fire_calls(200, seed=4))
    assert (np.random.get_state()[1] == state).all()


def test_every_district_has_calls_and_some_calls_are_censored():
    fires = simulate_fire_calls()
    assert fires["district"].nunique() == 33
    assert fires["district"].value_counts().min() > 50
    assert 0.01 < 1 - fires["event"].mean() < 0.15
    assert (fires["time"] > 0).all()
    assert fires["hour"].between(0, 24).all()


def test_a_cox_model_finds_each_true_effect_at_full_strength():
    fires = simulate_fire_calls(4000, seed=1)
    fit = PHReg(fires["time"], fire_call_effects(fires), status=fires["event"]).fit()
    assert (np.abs(fit.params - 1) < 3 * fit.bse).all()
    assert (fit.bse < 0.1).all()


def test_the_true_survival_is_the_share_still_waiting():
    fires = simulate_fire_calls(20_000, seed=2)
    for time in (200, 300, 500):
        expected = fire_call_survival(fires, time).mean()
        assert stats.binomtest((fires["time"] > time).sum(), len(fires), expected).pvalue > 0.01
