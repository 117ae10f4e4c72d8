"""Panels with launches, closures, tiny series and short histories, and what they must not spoil."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from drift_formula import DataWarning, drift
from drift_formula.data.breaks import Breaks

PANEL = {"time": "t", "series": "s"}
LEVELS = np.geomspace(10, 1e4, 6)


def stacked(y, **others):
    index = pd.MultiIndex.from_product(map(range, y.shape), names=["s", "t"])
    columns = {name: each.ravel() for name, each in (others | {"y": y}).items()}
    return pd.DataFrame(columns, index).reset_index()


def steady(levels=LEVELS, length=150):
    return levels[:, None] * np.random.default_rng(0).lognormal(0, 0.1, (len(levels), length))


@pytest.mark.parametrize("model", ["drift", "negbin"])
@pytest.mark.parametrize("idle", [(0, 30), (0, 140), (60, 100), (60, 70), (130, 142), (100, 150)])
def test_a_series_that_stands_still_spoils_no_forecast(model, idle):
    y = np.random.default_rng(1).poisson(steady())
    y[4, slice(*idle)] = 0
    results = drift(f"y | lags(y, 7) ~ {model}", stacked(y), **PANEL).fit()
    expected = np.where((np.arange(6) == 4) & (idle[1] == 150), 0, LEVELS)
    last = results.forecast(14, paths=300).mean().xs(163, level="t")
    assert_allclose(last, expected, rtol=0.12, atol=2)
    assert "stops, stands still or starts anew" in " ".join(str(results.summary()).split())


def test_lumpy_demand_keeps_all_its_rows():
    y = 100 * (np.random.default_rng(0).random((6, 150)) < 0.05)
    assert drift("y | lags(y, 2) ~ negbin", stacked(y), **PANEL).fit().nobs == 6 * 148


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.sampled_from([0, 1, 50, 1e4]), st.integers(1, 9)), min_size=4))
def test_the_window_after_a_break_depends_on_the_past_alone(runs):
    values = np.concatenate([np.full(6, np.nan), *(np.full(n, float(y)) for y, n in runs)])
    whole = Breaks.of(values, 6, counts=False)
    for place in range(7, len(values)):
        windows = whole.windows(at := np.array([place]))[1]
        if not whole.unfolding(at)[0]:  # those rows are not fitted
            known = Breaks.of(values[:place], 6, counts=False).windows(at)
            assert_array_equal(windows, known[1])


@pytest.mark.parametrize("model", ["drift", "gamma"])
def test_a_series_far_smaller_than_the_fitted_ones_is_forecast_at_its_level(model):
    results = drift(f"y | lags(y, 3) ~ {model}", stacked(steady()), **PANEL).fit()
    found = results.forecast(1, history=stacked(steady(np.array([1e-3])))).quantiles([0.1, 0.9])
    assert_allclose(found.iloc[0], 1e-3 * stats.lognorm(0.1).ppf([0.1, 0.9]), rtol=0.08)


@pytest.mark.parametrize("term", ["x", "C(x)"])
def test_a_lasting_covariate_is_not_taken_for_a_wandering_level(term):
    x = np.arange(350) // 50 % 2
    y = 100 + 20 * x + np.random.default_rng(0).normal(0, 2, 350)
    results = drift(f"y | {term} + lags(y, 2) ~ drift", {"y": y, "x": x}).fit()
    assert_allclose(results.forecast(50, {"x": [1] * 50}).mean(), 120, atol=1.5)


def test_intervals_allow_for_a_short_history():
    rng = np.random.default_rng(0)
    walks = np.geomspace(1, 1e4, 30)[:, None] * rng.normal(size=(30, 200)).cumsum(1)
    results, new = drift("y ~ lags(y, 2)", stacked(walks), **PANEL).fit(), rng.normal(size=(400, 4))
    found = results.forecast(1, history=stacked(new.cumsum(1)[:, :3]), paths=300)
    low, high = found.quantiles([0.025, 0.975]).to_numpy().T
    assert np.mean((low < new.sum(1)) & (new.sum(1) < high)) > 0.92


def test_nested_models_of_a_scaled_series_have_a_likelihood_ratio():
    x = np.random.default_rng(1).normal(size=(6, 150))
    rows = stacked(steady() * np.exp(0.008 * x), x=x)
    full, restricted = (drift(f"y ~ {x}lags(y, 2)", rows, **PANEL).fit() for x in ("x + ", ""))
    assert full.compare_lr_test(restricted)[0] == pytest.approx(full.tvalues["x"] ** 2, rel=0.3)


def test_a_future_covariate_may_be_missing_if_the_fit_kept_such_rows():
    x = np.random.default_rng(1).normal(size=(6, 150))
    rows = stacked(steady(), x=np.where(x > 1.5, np.nan, x))
    results = drift("y ~ x + lags(y, 2)", rows, missing="keep", **PANEL).fit()
    found = results.forecast(2, {"x": [np.nan, 0]}).mean()
    assert_allclose(found, LEVELS.repeat(2), rtol=0.1)


def test_series_may_be_named_by_tuples():
    rows = stacked(steady()).assign(s=lambda rows: [("a", s) for s in rows.s])
    found = drift("y ~ lags(y, 2)", rows, **PANEL).fit().forecast(1).mean()
    assert found.index[0] == (("a", 0), 150)


def test_a_panel_that_is_sorted_by_time_is_recognised():
    rows = stacked(steady()).sort_values(["t", "s"], ignore_index=True)
    with pytest.warns(DataWarning, match="take turns by s"):
        drift("y ~ lags(y, 2)", rows)


def test_a_series_that_rests_at_a_fixed_level_has_narrow_intervals_there():
    rng, days = np.random.default_rng(0), np.arange(30).repeat(24)
    on = (np.arange(720) % 24 > 11) * np.exp(rng.normal(0, 0.2, 30).cumsum())[days]
    y = 5 + 100 * on * rng.lognormal(0, 0.05, 720) + rng.normal(0, 0.05, 720)
    ours, raw = (drift(f"y ~ lags({x}, 25)", {"y": y}).fit() for x in ("y", "I(y)"))
    low, high = ours.predict(None, "quantile", [0.1, 0.9]).to_numpy().T
    assert np.nanmedian((high - low)[on == 0]) < 0.5
    assert ours.llf == pytest.approx(raw.llf)
