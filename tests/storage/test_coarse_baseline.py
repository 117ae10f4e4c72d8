"""A step baseline that was saved without its rows predicts within 0.1 standard errors."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from drift_formula import DataWarning, drift, load
from drift_formula.families.hazards.step_baseline import StepBaseline, coarsened

TERMS = "age + hiv + bmi"
MODELS = {
    "plain": f"Surv(time, event) | {TERMS} ~ coxph",
    "ties": f"Surv(ceil(12 * time), event) | {TERMS} ~ coxph",
    "strata": f"Surv(time, event) | {TERMS} + strata(centre) ~ coxph",
    "entry": f"Surv(entry, time, event) | {TERMS} ~ coxph",
    "finegray": f"Causes(time, status) | {TERMS} ~ finegray(cause=1)",
    "causes": f"Causes(time, status) | {TERMS} ~ coxph",
}


def cohort(count):
    rng = np.random.default_rng(0)
    age, hiv, bmi = rng.integers(30, 90, count), rng.integers(0, 2, count), rng.normal(26, 4, count)
    time = rng.exponential(np.exp(-0.03 * (age - 60) - 0.5 * hiv))
    censoring = rng.exponential(2.5, count)
    time, event = np.minimum(time, censoring), time < censoring
    columns = {"age": age, "hiv": hiv, "bmi": bmi, "time": time, "event": event}
    columns |= {"status": event * rng.integers(1, 3, count), "entry": time * rng.random(count) / 2}
    return pd.DataFrame(columns).assign(centre=rng.integers(2 + count // 50, size=count))


@pytest.mark.filterwarnings("ignore::drift_formula.DataWarning")  # of times past follow-up
@pytest.mark.parametrize("count", [30, 3000])
@pytest.mark.parametrize("name", MODELS)
def test_loaded_curves_are_within_a_tenth_of_a_standard_error(name, count, tmp_path):
    results = drift(MODELS[name], rows := cohort(count)).fit()
    times = np.unique(np.ceil(12 * rows["time"]) if name == "ties" else rows["time"])
    times = np.unique(np.r_[times[:15], times[::100], times[-15:]])
    asked = rows.head(3), "cumhazard", list(times)
    options = {"cause": 1} if name == "causes" else {}
    exact = results.get_prediction(*asked, **options).summary_frame()
    errors = (exact["upper"] - exact["estimate"]) / 1.96

    results.save(tmp_path / "bare")
    found = load(tmp_path / "bare").get_prediction(*asked, **options).summary_frame()
    assert ((found["estimate"] - exact["estimate"]).abs() <= 0.1 * errors).all()
    if count > 1000:
        np.testing.assert_allclose((found["upper"] - found["estimate"]) / 1.96, errors, rtol=0.1)

    results.save(tmp_path / "whole", data=True)
    assert load(tmp_path / "whole").get_prediction(*asked, **options).summary_frame().equals(exact)


def test_a_small_study_warns_that_its_standard_errors_are_approximate(tmp_path):
    drift(MODELS["plain"], rows := cohort(20)).fit().save(tmp_path / "bare")
    with pytest.warns(DataWarning, match="standard errors of its curves may be off"):
        load(tmp_path / "bare").get_prediction(rows, "survival", 0.1)


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(
    st.integers(0, 2**32),
    st.integers(1, 3000),
    st.sampled_from([1, 3, 200]),
    st.sampled_from([0.0, 0.003, 0.03, 1.0]),
    st.sampled_from([0.0, 0.5, 100.0]),
)
def test_any_baseline_keeps_its_cumulative_hazard(seed, count, strata, drift_sd, ties):
    rng = np.random.default_rng(seed)
    codes, events = np.sort(rng.integers(strata, size=count)), 1 + rng.poisson(ties, count)
    rates, origins = np.exp(np.cumsum(rng.normal(0, drift_sd, count))), rng.normal(0, 500, strata)
    arrays = [codes, np.arange(1.0, count + 1), events * rates, events * rates**2, np.zeros(count)]
    arrays += [np.arange(count), np.zeros((count, 0)), np.zeros(0), np.full(strata, count + 1.0)]
    exact = StepBaseline(*map(torch.from_numpy, [*arrays, origins]))
    coarse = coarsened(exact, torch.zeros(0, 0, dtype=torch.float64))
    jumps = (coarse.jumps * (coarse.origins - exact.origins)[exact.strata].exp()).numpy()
    steps = pd.DataFrame({"error": jumps - events * rates, "variance": events * rates**2})
    sums = steps.groupby(codes).cumsum()
    assert (sums["error"].abs() <= 0.1 * sums["variance"] ** 0.5).all()
