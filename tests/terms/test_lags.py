import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import signal
from statsmodels.tsa.ar_model import AutoReg

from drift_formula import DataError, DataWarning, FormulaError, drift, load


@pytest.fixture(scope="module")
def series():
    rng, n = np.random.default_rng(0), 1500
    x = rng.normal(size=n)
    y = 10 + signal.lfilter([1], [1, -0.6, 0.3], x / 2 + rng.normal(size=n))
    return pd.DataFrame({"y": y, "x": x, "day": pd.date_range("2020-01-01", periods=n)})


def test_coefficients_and_forecasts_are_close_to_those_of_autoreg(series):
    results = drift(
        "y | lags(y, 2) ~ normal", series.sample(frac=1, random_state=0), time="day"
    ).fit()
    theirs = AutoReg(series.y, 2).fit()
    assert_allclose(
        results.partial_effect("lags(y, 2)")["effect"], theirs.params.iloc[1:], atol=0.01
    )
    forecast, expected = results.forecast(5, paths=20_000), theirs.get_prediction(1500, 1504)
    assert_allclose(forecast.quantiles([0.025, 0.975]), expected.conf_int(), atol=0.08)
    assert forecast.paths.index[0] == series.day.max() + pd.Timedelta(days=1)
    assert forecast.history.equals(series.set_index("day").y[-50:])


def test_no_row_sees_its_own_or_a_later_value(series):
    results = drift("y | lags(y, 3) | lags(y, 3) ~ drift", series[:500]).fit()
    new = series[500:520]
    before, after = (
        results.predict(new),
        results.predict(new.assign(y=new.y.mask(new.index >= 510, 0))),
    )
    assert before.isna().tolist() == [True] * 3 + [False] * 17
    assert_allclose(before.loc[:510], after.loc[:510])
    assert before[511] != after[511]


def test_a_forecast_uses_future_covariates_and_asks_for_them(series):
    results = drift("y | x + lags(y, 2) | lags(abs(y - 10), 2) ~ normal", series).fit()
    low, high = (results.forecast(1, {"x": [x]}, uncertainty=True).mean().iloc[0] for x in (0, 2))
    assert high - low == pytest.approx(2 * results.params["x"], rel=0.01)
    assert np.isfinite(results.forecast(4, {"x": [0] * 4}).paths).all(axis=None)
    with pytest.raises(DataError, match="'x'"):
        results.forecast(2)
    with pytest.raises(FormulaError, match="lags"):
        drift("y ~ x", series).fit().forecast(2)


@pytest.mark.filterwarnings("ignore:y has ties")
def test_a_stretch_of_zeros_does_not_let_the_scale_collapse(series):
    outage = series[:264].assign(y=lambda d: d.y.mask((d.index > 130) & (d.index < 240), 0))
    results = drift("y ~ lags(y, 48) | lags(y, 48)", outage[:240]).fit()
    assert results.log_score(outage[192:], uncertainty=True) > -10


def test_a_series_may_outgrow_its_range_under_drift_and_normal_is_told_so():
    rng, month = np.random.default_rng(0), np.arange(132)
    y = 100 * np.exp(month / 80 + np.sin(month * np.pi / 6) / 5 + rng.normal(0, 0.03, 132))
    with pytest.warns(DataWarning, match="leaves the range.*use the model drift") as caught:
        drift("y | lags(y, 13) ~ normal", {"y": y[:120]}).fit().forecast(12)
    assert [warning.filename for warning in caught] == [__file__]
    forecast = drift("y | lags(y, 13) ~ drift", {"y": y[:120]}).fit().forecast(12)
    low, high = forecast.quantiles([0.025, 0.975]).to_numpy().T
    assert ((low < y[120:]) & (y[120:] < high)).sum() >= 11
    assert (high / low).max() < 1.3


def test_a_saved_model_keeps_its_holidays(series, tmp_path):
    days = pd.bdate_range("2021-10-01", periods=63, freq="C", holidays=["2021-12-27"])
    drift("y | lags(y, 2) ~ normal", series[:60].set_axis(days[:60])).fit().save(tmp_path / "m")
    assert list(load(tmp_path / "m").forecast(3).paths.index) == list(days[60:])


def test_exploding_paths_under_a_log_link_name_a_remedy_that_works():
    random, w = np.random.default_rng(0), np.ones(150)
    for t in range(1, len(w)):
        w[t] = random.gamma(2, 0.6) * w[t - 1] ** 0.8
    with pytest.warns(DataWarning, match=r"paths explode.*lags\(log\(w\), 1\)"):
        drift("w | lags(w, 1) ~ gamma", {"w": w}).fit().forecast(20)
    forecast = drift("w | lags(log(w), 1) ~ gamma", {"w": w}).fit().forecast(20)
    assert np.isfinite(forecast.paths).all(axis=None)
