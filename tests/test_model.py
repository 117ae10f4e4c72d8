import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from drift_formula import ConvergenceWarning, DataWarning, drift
from drift_formula.datasets import fire_call_effects, simulate_fire_calls
from drift_formula.engine.optimise import newton
from drift_formula.engine.row_sum import RowSum


def test_the_headline_formula_recovers_the_simulated_effects():
    fires = simulate_fire_calls(3000)
    model = drift("Surv(time, event) | nb(hour) + nb2(lat, lon) + district ~ cox", fires)
    results, truth = model.fit(), fire_call_effects(fires)
    assert np.corrcoef(results.predict(which="location"), truth.sum(axis=1))[0, 1] > 0.93
    assert (results.partial_effect("nb(hour)", fires)["effect"] - truth["hour"]).std() < 0.07
    assert list(results.term_tests().index) == ["nb(hour)", "nb2(lat, lon)", "district"]
    assert str(results.summary()) == str(model.fit().summary())


def test_both_spellings_give_the_same_model(simulated):
    first = drift("Surv(time, event) | x | z ~ cox(flow='nn')", simulated).fit()
    assert (
        drift("Surv(time, event) ~ x | z", simulated, family="cox(flow='nn')").fit().llf
        == first.llf
    )


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"maxiter": 5}, TypeError),
        ({"epochs": 5}, ValueError),
        ({"method": "bfgs"}, ValueError),
        ({"cov_type": "HC9"}, ValueError),
        ({"groups": "site"}, ValueError),
        ({"seed": -1}, ValueError),
        ({"device": "tpu"}, ValueError),
        ({"method": "adam", "batch_size": 0}, ValueError),
    ],
)
def test_a_wrong_option_is_named(simulated, options, error):
    with pytest.raises(error, match=list(options)[-1]):
        drift("y ~ x", simulated).fit(**options)


@pytest.mark.parametrize("response", ["round(y)", "maximum(y, 1)"])
def test_ties_and_point_masses_point_to_other_models(simulated, response):
    values = simulated.y.round() if response == "round(y)" else simulated.y.clip(lower=1)
    with pytest.warns(DataWarning, match="polr.*count.*Interval") as caught:
        drift("y | x ~ drift", simulated.assign(y=values)).fit()
    assert caught[0].filename == __file__


def test_a_fit_that_stops_short_warns_and_says_so_in_its_summary(simulated, monkeypatch):
    monkeypatch.setattr(newton, "MAX_STEPS", 1)
    with pytest.warns(ConvergenceWarning, match="still moving"):
        results = drift("y | x ~ drift", simulated).fit()
    assert not results.converged
    assert "did not converge" in str(results.summary())


def test_a_perfect_fit_warns():
    with pytest.warns(ConvergenceWarning):
        drift("y | x ~ normal", {"x": [1, 2, 3, 4], "y": [2, 4, 6, 8]}).fit()


def test_an_interrupt_leaves_the_model_usable(simulated, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    model = drift("y | nb(x) ~ drift", simulated)
    with monkeypatch.context() as patch:
        patch.setattr(RowSum, "value", interrupt)
        with pytest.raises(KeyboardInterrupt):
            model.fit()
    assert model.fit().llf == drift("y | nb(x) ~ drift", simulated).fit().llf


def test_a_bar_appears_for_long_work_or_on_request(simulated, capsys, monkeypatch):
    model = drift("y | x ~ drift", simulated)
    for wait, progress, shown in (
        (1e9, None, False),
        (1e9, True, True),
        (0, None, True),
        (0, False, False),
    ):
        monkeypatch.setattr("drift_formula.progress.QUIET_SECONDS", wait)
        model.fit(progress=progress)
        assert ("Fitting" in capsys.readouterr().err) == shown


def test_extreme_units_change_only_the_coefficient(simulated):
    plain = drift("y | x ~ normal", simulated).fit()
    scaled = drift("y | x ~ normal", simulated.assign(x=simulated.x * 1e120)).fit()
    assert_allclose(
        [scaled.params["x"] * 1e120, scaled.tvalues["x"]], [plain.params["x"], plain.tvalues["x"]]
    )


def test_the_callers_frame_is_never_changed(simulated):
    frame = simulated.copy()
    results = drift("y | nb(x) + g ~ drift", frame, weights="w").fit()
    results.summary(), results.predict(frame), results.residuals("response", frame)
    pd.testing.assert_frame_equal(frame, simulated)


HYGIENE = """
import sys, warnings
import numpy as np, torch
def state():
    return (torch.get_default_dtype(), torch.get_num_threads(), torch.is_grad_enabled(),
            torch.get_rng_state().tolist(), np.geterr(), np.random.get_state()[1].tolist())
before = state()
import drift_formula
assert not {"matplotlib", "statsmodels", "sklearn"} & set(sys.modules)
assert not {"scipy.stats", "scipy.optimize"} & set(sys.modules)
drift_formula.drift("y ~ nb(x)", {"x": np.arange(50), "y": np.sin(np.arange(50))}).fit().summary()
assert state() == before and "matplotlib" not in sys.modules
print("clean")
"""


def test_importing_and_fitting_load_no_plotting_and_change_no_global_state():
    assert subprocess.check_output([sys.executable, "-c", HYGIENE], text=True).strip() == "clean"
