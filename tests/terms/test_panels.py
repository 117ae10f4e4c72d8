"""Many series in one model: their lags, their scaling, their forecasts and their backtests."""

import warnings

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import integrate, signal, stats

from drift_formula import DataError, DataWarning, cross_validate, drift, load
from drift_formula.data import prepare

DAYS = pd.date_range("2024-01-01", periods=207, name="day")
PANEL = {"time": "day", "series": "shop"}


def shops(count=12, seed=0):
    """Weekly patterns with autoregressive noise of 10%, at levels from 1 to a million."""
    rng = np.random.default_rng(seed)
    noise = signal.lfilter([0.08], [1, -0.6], rng.normal(size=(count, len(DAYS))))
    x, week = rng.normal(size=noise.shape), 0.3 * np.sin(np.arange(len(DAYS)) * 2 * np.pi / 7)
    y = np.geomspace(1, 1e6, count)[:, None] * np.exp(week + noise)
    index = pd.MultiIndex.from_product(
        [[f"s{j}" for j in range(count)], DAYS], names=["shop", "day"]
    )
    return pd.DataFrame({"y": y.ravel(), "x": x.ravel()}, index).reset_index()


ROWS = shops()
PAST, AHEAD = ROWS[ROWS.day < DAYS[200]], ROWS[ROWS.day >= DAYS[200]]


@pytest.fixture(scope="module")
def fit():
    return drift("y | lags(y, [1, 7, 8]) ~ drift", PAST, **PANEL).fit()


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.integers(0, 999), st.sets(st.integers(1, 5), min_size=1, max_size=3), st.booleans())
def test_lags_are_those_of_a_join_on_series_and_time(seed, lags, dated):
    rows = ROWS.sample(frac=0.9, random_state=seed)
    rows = rows if dated else rows.assign(day=(rows.day - DAYS[0]).dt.days / 12)
    sample = prepare(f"x | lags(y, {sorted(lags)}) ~ normal", rows, **PANEL)
    wide = rows.pivot(index="day", columns="shop", values="y")
    keys = pd.MultiIndex.from_frame(rows[["shop", "day"]])
    expected = np.column_stack([wide.shift(lag).unstack().reindex(keys) for lag in sorted(lags)])
    assert_array_equal(sample.rows.kept, np.flatnonzero(~np.isnan(expected).any(1)))
    assert_array_equal(
        sample.rows.variables[sample.encoder.special[0].label], expected[sample.rows.kept]
    )


def test_a_normal_autoregression_of_a_panel_is_least_squares():
    rows = PAST.assign(y=np.log(PAST.y / PAST.groupby("shop").y.transform("mean")))
    results = drift("y | lags(y, [1, 7]) ~ normal", rows, **PANEL).fit()
    lagged = rows.assign(a=rows.groupby("shop").y.shift(1), b=rows.groupby("shop").y.shift(7))
    effect = results.partial_effect("lags(y, [1, 7])")
    assert effect["lag"].tolist() == [1, 7]
    assert_allclose(effect["effect"], smf.ols("y ~ a + b", lagged).fit().params[1:], atol=0.002)


def test_a_normal_model_of_unlike_series_is_told_of_drift():
    with pytest.warns(DataWarning, match="differ greatly in their spread.*drift"):
        drift("y | lags(y, 7) ~ normal", PAST, **PANEL)


def covered(forecast, rows):
    limits = forecast.quantiles([0.1, 0.9]).join(rows.set_index(["shop", "day"]).y)
    return limits.y.between(limits[0.1], limits[0.9])


def test_intervals_suit_series_of_every_level(fit):
    residuals = fit.residuals("quantile")
    assert residuals.groupby(PAST.shop).std().between(0.85, 1.15).all()
    forecast = fit.forecast(7)
    assert forecast.paths.index.names == ["shop", "day"] and forecast.paths.shape == (84, 1000)
    assert 0.68 < covered(forecast, AHEAD).mean() < 0.92
    assert fit.term_tests()["pvalue"].iloc[0] < 1e-10


def test_a_scaled_distribution_is_in_the_units_of_the_data(fit):
    rows = PAST[PAST.shop == "s5"].tail(30)
    law = fit.distribution(rows)
    y = np.linspace(0, 3 * rows.y.max(), 3001)
    density = law.pdf(y[:, None])[:, -1]
    moments = [integrate.simpson(y**k * density, x=y) for k in range(3)]
    found = 1, law.mean()[-1], law.var()[-1] + law.mean()[-1] ** 2
    assert_allclose(moments, found, rtol=1e-3)
    assert fit.loglikeobs(rows).iloc[-1] == pytest.approx(law.logpdf(rows.y)[-1])
    assert fit.llf == pytest.approx(fit.loglikeobs().sum())
    assert fit.predict(rows).iloc[-1] == pytest.approx(fit.predict()[rows.index[-1]])


def test_each_simulated_step_has_the_distribution_that_its_path_predicts(fit):
    rows = PAST[PAST.shop == "s3"]
    paths = fit.forecast(30, history=rows, paths=20).paths.droplevel(0)
    uniforms = np.random.default_rng(0).uniform(1e-300, 1, paths.shape)
    for path in (0, 19):
        longer = pd.concat([rows, paths[path].rename("y").reset_index().assign(shop="s3")])
        found = stats.norm.cdf(fit.residuals("quantile", longer.reset_index(drop=True))[-30:])
        assert_allclose(found, uniforms[:, path], atol=1e-6)


def test_a_forecast_from_any_history_needs_no_refit(fit, tmp_path):
    expected = fit.forecast(3).paths
    pd.testing.assert_frame_equal(fit.forecast(3, history=PAST[::-1]).paths, expected)
    fit.save(tmp_path / "model")
    pd.testing.assert_frame_equal(load(tmp_path / "model").forecast(3).paths, expected)
    new = shops(seed=1).assign(shop=lambda d: "new " + d.shop, y=lambda d: 1e3 * d.y)
    forecast = fit.forecast(7, history=new[new.day < DAYS[100]])
    assert 0.65 < covered(forecast, new).mean() < 0.95


def test_each_series_continues_from_its_own_end():
    rows = PAST[(PAST.shop != "s1") | (PAST.day < DAYS[150])]
    rows = rows.assign(y=rows.y.mask((rows.shop == "s2") & (rows.day >= DAYS[180])))
    index = drift("y ~ lags(y, 7)", rows, **PANEL).fit().forecast(2).paths.index
    firsts = index.to_frame(index=False).groupby("shop").day.first()
    assert firsts[["s0", "s1", "s2"]].tolist() == [*DAYS[[200, 150, 180]]]


@pytest.fixture(scope="module")
def with_covariate():
    rows = PAST.assign(y=PAST.y * np.exp(0.2 * PAST.x))
    return drift("y | x + lags(x, 1) + lags(y, [1, 7]) ~ drift", rows, **PANEL).fit(cov_type="HAC")


def test_future_covariates_are_matched_by_series_and_time(with_covariate):
    expected = with_covariate.forecast(3, AHEAD).mean()
    for newdata in (ROWS[::-1], AHEAD.set_index(["shop", "day"]), AHEAD.drop(columns="day")):
        pd.testing.assert_series_equal(with_covariate.forecast(3, newdata).mean(), expected)
    shared = with_covariate.forecast(3, pd.DataFrame({"day": DAYS[200:], "x": 3.0})).mean()
    assert (shared / expected).median() > 1.2


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({}, "future values of 'x'.* of shop s0"),
        ({"newdata": AHEAD[AHEAD.shop != "s4"]}, "missing ones for shop s4. Give it a row"),
        ({"newdata": pd.concat([AHEAD, AHEAD[:1]])}, "several rows for a time of shop s0"),
        (
            {"history": PAST[(PAST.shop != "s4") | (PAST.day > DAYS[195])]},
            "for shop s4. Give a longer",
        ),
        ({"history": PAST.drop(columns="shop")}, "need the column 'shop'"),
    ],
)
def test_what_a_forecast_lacks_is_named_with_its_series(with_covariate, given, message):
    with pytest.raises(DataError, match=message):
        with_covariate.forecast(3, **({"newdata": AHEAD} if "history" in given else {}) | given)


def test_times_that_repeat_or_stray_are_named():
    with pytest.raises(DataError, match=r"duplicate.*series="):
        drift("y ~ lags(y, 2)", PAST, time="day")
    with pytest.raises(DataError, match="duplicate: shop s0 has 2024-01-01"):
        drift("y ~ lags(y, 2)", pd.concat([PAST, PAST[:1]]), **PANEL)
    late = PAST.day + pd.to_timedelta(7 * (PAST.index == 220), "h")
    with pytest.raises(DataError, match=r"but shop s1 has .* whole steps"):
        drift("y ~ lags(y, 2)", PAST.assign(day=late), **PANEL)


@pytest.mark.parametrize("columns", [["shop", "day", "y"], ["shop", "y"], ["day", "y"]])
def test_a_stacked_panel_without_times_is_recognised(columns):
    with pytest.warns(DataWarning, match="look like several series"):
        drift("y ~ lags(y, 2)", PAST[columns])


def test_one_series_with_a_calendar_is_not_taken_for_a_panel():
    rows = PAST[PAST.shop == "s0"].assign(month=DAYS[:200].month, date_in_month=DAYS[:200].day)
    assert drift("y ~ lags(y, 2)", rows.assign(regime=rows.index > 90)).fit().converged


@pytest.mark.parametrize("model", ["negbin", "poisson", "count", "gamma", "lognormal"])
def test_counts_and_amounts_of_any_level_need_no_logs(model):
    rng, rows = np.random.default_rng(0), ROWS[: 7 * len(DAYS)]
    rows = rows.assign(y=rng.poisson(rows.y)) if model in ("negbin", "poisson", "count") else rows
    with warnings.catch_warnings(action="ignore" if model == "poisson" else "error"):
        results = drift(f"y | lags(y, 8) ~ {model}", rows[rows.day < DAYS[200]], **PANEL).fit()
    totals = results.forecast(7, paths=300).mean().groupby("shop").sum()
    actual = rows[rows.day >= DAYS[200]].groupby("shop").y.sum()
    assert_allclose(totals, actual[totals.index], rtol=0.25, atol=8)


def test_a_series_that_crosses_zero_loses_nothing():
    y = signal.lfilter([1], [1, -0.7], np.random.default_rng(0).normal(size=1500))
    for values in (y, y.cumsum()):
        ours, normal = (
            drift(f"y | lags(y, 2) ~ {model}", {"y": values[:500]})
            .fit()
            .log_score({"y": values[500:]})
            for model in ("drift", "normal")
        )
        assert ours > normal - 0.03


def test_a_network_of_lags_learns_a_nonlinear_autoregression():
    rng, y = np.random.default_rng(0), np.zeros(2500)
    for t in range(2, len(y)):
        y[t] = np.cos(2 * y[t - 1]) - 0.5 * abs(y[t - 2]) + rng.normal(0, 0.3)
    results = drift("y | deep(lags(y, 3)) ~ normal", {"y": y[:2000]}).fit()
    assert results.log_score({"y": y[2000:]}) > stats.norm(0, 0.3).logpdf(0.3) - 0.08
    expected = np.cos(2 * y[1999]) - 0.5 * abs(y[1998])
    assert results.forecast(2).mean().iloc[0] == pytest.approx(expected, abs=0.15)


def test_newey_west_errors_stay_within_a_series():
    rows = PAST.assign(y=np.log(PAST.y / PAST.groupby("shop").y.transform("mean")))
    ours = drift("y | x ~ normal", rows[::-1], **PANEL).fit(cov_type="HAC", maxlags=5)
    options = {"groups": pd.factorize(rows.shop)[0], "maxlags": 5, "use_correction": False}
    theirs = smf.ols("y ~ x", rows).fit(cov_type="hac-panel", cov_kwds=options)
    assert_allclose(ours.bse[:2], theirs.bse, rtol=1e-3)
    with pytest.warns(DataWarning, match="autocorrelated along day within each shop"):
        drift("y | x ~ normal", rows, **PANEL).fit()


def test_cross_validation_of_a_panel_runs_forwards_in_time():
    table = cross_validate("y ~ lags(y, 7)", PAST, cv=2, **PANEL)
    first = drift("y ~ lags(y, 7)", PAST[PAST.day < DAYS[104]], **PANEL).fit()
    tested = first.loglikeobs(PAST)[PAST.day.between(DAYS[104], DAYS[151])]
    assert table["log_score"].iloc[0] == pytest.approx(tested.mean())


def test_a_backtest_is_that_of_fits_that_never_saw_the_future(fit):
    table = fit.backtest(3, origins=2)
    assert [*table] == ["crps", "mae", "coverage", "naive_crps", "naive_mae", "naive_coverage"]
    wide, errors, naive = PAST.pivot(index="day", columns="shop", values="y"), [], []
    for end in (194, 197):
        earlier = drift(fit.model.formula, PAST[PAST.day < DAYS[end]], **PANEL).fit()
        medians = earlier.forecast(3).quantiles([0.5])[0.5].unstack("shop")
        errors.append((medians - wide[end : end + 3]).abs().mean(axis="columns"))
        naive.append(wide.diff(7)[end : end + 3].abs().mean(axis="columns"))
    assert_allclose(table["mae"], np.mean(errors, 0))
    assert_allclose(table["naive_mae"], np.mean(naive, 0))


def test_the_backtest_of_a_random_walk_has_its_known_scores():
    steps = np.random.default_rng(0).normal(size=(150, 80))
    rows = pd.DataFrame(steps.cumsum(1)).stack().rename_axis(["shop", "day"]).rename("y")
    table = (
        drift("y | lags(y, 1) ~ normal", rows.reset_index(), **PANEL).fit().backtest(4, paths=200)
    )
    for prefix in ("", "naive_"):
        assert_allclose(table[prefix + "crps"], np.sqrt(table.index / np.pi), rtol=0.1)
        assert_allclose(table[prefix + "coverage"], 0.8, atol=0.06)


def test_chosen_series_are_drawn(fit):
    forecast = fit.forecast(5, paths=50)
    figure = forecast.plot(series=["s3", "s11"])
    assert [ax.get_title() for ax in figure.axes] == ["shop s3", "shop s11"]
    assert_allclose(figure.axes[1].lines[0].get_ydata(), PAST[PAST.shop == "s11"].y[-50:])
    assert len(forecast.plot().axes) == 4
    with pytest.raises(ValueError, match="series must be some of s0"):
        forecast.plot(series="s99")
