"""Errors for rows that are correlated in time, or within several kinds of cluster."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import signal

from drift_formula import DataError, DataWarning, drift, load
from drift_formula.fitting.covariance.serial import newey_west

TWO_WAYS = {"cov_type": "cluster", "groups": ["firm", "year"]}
UNCORRECTED = TWO_WAYS | {"use_correction": False}
ROBUST = [
    (UNCORRECTED, lambda rows: {"groups": rows[["firm", "year"]].values, "use_correction": False}),
    ({"cov_type": "HAC", "maxlags": 6}, lambda rows: {"maxlags": 6}),
]


def series(seed, rho=0.8, n=300):
    """y is noise that follows its own past, and x is another such series."""
    rng = np.random.default_rng(seed)
    x, y = (signal.lfilter([1], [1, -r], rng.normal(size=n + 50))[50:] for r in (0.8, rho))
    return pd.DataFrame({"t": np.arange(n), "x": x, "y": y})


@pytest.fixture(scope="module")
def rows():
    rng, rows = np.random.default_rng(0), series(0)
    rows["firm"], rows["year"] = rng.integers(20, size=300), rng.integers(15, size=300)
    rows["y"] += rows.x + rng.normal(size=20)[rows.firm] + rng.normal(size=15)[rows.year]
    return rows.assign(k=rng.poisson(np.exp(rows.y / 9)), up=1 * (rows.y > 0), g=rows.firm % 3)


@pytest.mark.parametrize(("options", "theirs"), ROBUST)
@pytest.mark.parametrize(
    ("y", "family", "model"),
    [("y", "normal", smf.ols), ("k", "poisson", smf.poisson), ("up", "logit", smf.logit)],
)
def test_errors_bands_and_term_tests_are_those_of_statsmodels(
    rows, options, theirs, y, family, model
):
    formula = f"{y} ~ C(g) + x"
    ours = drift(formula, rows, family=family).fit(**options)
    other = model(formula, rows).fit(cov_type=options["cov_type"], cov_kwds=theirs(rows), disp=0)
    names = other.params.index
    assert_allclose(ours.cov_params().loc[names, names], other.cov_params(), atol=1e-6)
    assert_allclose(ours.partial_effect("x", [1], reference=0).se, other.bse["x"], rtol=1e-5)
    levels = other.wald_test(np.eye(4)[1:3], scalar=True, use_f=False)
    assert_allclose(ours.term_tests().pvalue["C(g)"], levels.pvalue, rtol=1e-5)


def test_two_ways_give_no_negative_variance(rows):
    formula, theirs = "y ~ C(t % 12)", ROBUST[0][1](rows)
    other = smf.ols(formula, rows).fit(cov_type="cluster", cov_kwds=theirs)
    ours = drift(formula, rows, family="normal").fit(**TWO_WAYS).cov_params()
    assert np.linalg.eigvalsh(other.cov_params()).min() < 0
    assert np.linalg.eigvalsh(ours).min() > -1e-12
    assert (np.diag(ours)[:-1] >= np.diag(other.cov_params())).all()


def test_several_rows_a_time_get_the_errors_of_driscoll_and_kraay(rows):
    panel = rows.assign(t=rows.t // 5).sample(frac=1, random_state=0)
    ours = drift("y | x ~ normal", panel, time="t").fit(cov_type="HAC", maxlags=3)
    options = {"time": panel.t.to_numpy(), "maxlags": 3, "use_correction": False}
    other = smf.ols("y ~ x", panel).fit(cov_type="hac-groupsum", cov_kwds=options)
    assert_allclose(ours.bse[:2], other.bse, rtol=1e-6)


def test_causes_share_their_hac_errors():
    rng = np.random.default_rng(0)
    rows = series(0).assign(s=rng.integers(3, size=300), u=lambda d: np.exp(d.y))
    model = drift("Causes(u, s) | x ~ coxph", rows, time="t")
    none, lagged = (model.fit(cov_type="HAC", maxlags=k).cov_params() for k in (0, 5))
    by_time = model.fit(cov_type="cluster", groups="t", use_correction=False)
    assert_allclose(none, by_time.cov_params())
    alone = drift("Surv(u, s == 2) | x ~ coxph", rows, time="t").fit(cov_type="HAC", maxlags=5)
    assert_allclose(lagged.iloc[1, 1], alone.bse**2)
    # Both hazards follow the same slow noise.
    assert lagged.iloc[0, 1] > none.iloc[0, 1]
    with pytest.raises(ValueError, match="Give maxlags"):
        model.fit(cov_type="HAC")


@pytest.mark.parametrize("maxlags", [0, 3, 19, 20, 10**12])
def test_moving_sums_give_bartletts_weights(maxlags):
    scores, lags = np.random.default_rng(0).normal(size=(20, 2)), np.arange(20)
    weights = (1 - abs(lags - lags[:, None]) / (maxlags + 1)).clip(0)
    sums = newey_west(scores, maxlags)
    assert_allclose(sums.T @ sums, scores.T @ weights @ scores)


def test_a_level_of_one_cluster_or_row_warns_under_a_sandwich(rows):
    rows = rows.assign(treated=1.0 * (rows.firm == 3), odd=np.where(rows.t == 7, "b", "a"))
    by_firm = {"cov_type": "cluster", "groups": "firm"}
    model = drift("y | x + treated ~ normal", rows)
    with pytest.warns(DataWarning, match="only one cluster of 'firm', as in treated"):
        model.fit(**by_firm)
    with pytest.warns(DataWarning, match="only one row, as in odd"):
        robust = drift("y | x + odd ~ normal", rows).fit(cov_type="HC0")
    assert robust.bse.iloc[2] < robust.model.fit().bse.iloc[2] / 3
    model.fit(cov_type="HC0")
    drift("y | x + C(firm) ~ normal", rows).fit(**by_firm)


def test_a_way_that_lies_within_another_changes_no_curve(rows):
    model = drift("y | s(x) ~ boxcox", rows.assign(office=2 * rows.firm + rows.t % 2))
    one, two = (model.fit(cov_type="cluster", groups=by) for by in ("firm", ["office", "firm"]))
    assert_allclose(two.partial_effect("s(x)").se, one.partial_effect("s(x)").se, rtol=1e-6)
    assert_allclose(two.term_tests(), one.term_tests(), rtol=1e-6)


def test_a_curve_in_time_holds_its_size_and_its_band_on_correlated_noise():
    """Of 60 tests at 5%, more than 7 reject one time in 100. Model-based ones all do."""
    fits = [drift("y | s(t) ~ normal", series(seed)).fit(cov_type="HAC") for seed in range(60)]
    assert sum(fit.term_tests().pvalue["s(t)"] < 0.05 for fit in fits) <= 7
    bands = pd.concat(fit.partial_effect("s(t)") for fit in fits)
    assert (bands.lower * bands.upper < 0).mean() > 0.9


def test_a_real_trend_is_found_through_correlated_noise():
    rows = series(0).eval("y = y + 3 * sin(t / 48)")
    assert drift("y | s(t) ~ normal", rows).fit(cov_type="HAC").term_tests().pvalue["s(t)"] < 0.01


def test_the_error_of_a_slope_is_its_true_one():
    rows = series(0, n=3000)
    x, lags = (rows.x - rows.x.mean()).to_numpy(), np.abs(np.subtract.outer(*[rows.t.values] * 2))
    true = np.sqrt(x @ 0.8**lags @ x / (1 - 0.8**2)) / (x @ x)
    assert_allclose(drift("y | x ~ normal", rows).fit(cov_type="HAC").bse["x"], true, rtol=0.15)


@pytest.mark.parametrize("past", ["lags(y, 2)", "before", "nb(before)"])
def test_where_the_past_is_a_term_nothing_is_left_to_allow_for(past):
    rows = series(0)
    model = drift(f"y | x + {past} ~ normal", rows.assign(before=rows.y.shift()), time="t")
    assert_allclose(model.fit(cov_type="HAC").bse["x"], model.fit().bse["x"], rtol=0.25)


def test_the_order_is_that_of_the_time_column_or_the_index_or_the_rows(rows):
    dated = rows.set_index(pd.date_range("2020", periods=300))
    first, *others = (
        drift("y | x ~ normal", table, time=time).fit(cov_type="HAC").bse
        for table, time in [(rows, None), (rows.sample(frac=1), "t"), (dated.sample(frac=1), None)]
    )
    assert_allclose(others, [first, first], rtol=1e-6)


@pytest.mark.parametrize("options", [TWO_WAYS, {"cov_type": "HAC"}])
def test_weight_two_is_the_row_twice(rows, options):
    weighted = drift("y | x ~ normal", rows.assign(w=rows.g + 1), weights="w", time="t")
    repeated = drift("y | x ~ normal", rows.loc[rows.index.repeat(rows.g + 1)], time="t")
    assert_allclose(weighted.fit(**options).bse, repeated.fit(**options).bse, rtol=1e-6)


@pytest.mark.parametrize(
    ("options", "shown"),
    [
        (TWO_WAYS, "20 clusters of firm, 15 clusters of year"),
        ({"cov_type": "HAC"}, "HAC"),
        ({"cov_type": "HAC", "maxlags": np.int64(4)}, "HAC, 4 lags"),
    ],
)
def test_a_saved_model_keeps_its_errors_and_can_be_fitted_again(rows, options, shown, tmp_path):
    results = drift("y | nb(x) + g ~ drift", rows, time="t").fit(**options)
    results.save(tmp_path / "model", data=True)
    loaded = load(tmp_path / "model")
    assert shown in str(loaded.summary())
    assert str(loaded.summary()) == str(results.summary())
    assert_allclose(loaded.model.fit(**options).bse, results.bse)


@pytest.mark.parametrize(
    ("formula", "count", "options", "message"),
    [
        ("y | s(t) ~ normal", 300, {}, r'autocorrelated along t.*cov_type="HAC"'),
        ("y | s(t) ~ normal", 300, {"cov_type": "HAC", "maxlags": 6}, r"s\(t\).*Leave maxlags out"),
        ("y | s(x) ~ normal", 300, {"cov_type": "HAC", "maxlags": 99}, "99 lags of 300 times"),
        ("y | x ~ normal", 20, {"cov_type": "HAC"}, "only 20 distinct times"),
        ("y | x ~ normal", 300, UNCORRECTED | {"groups": ["firm", "g"]}, "3 clusters in 'g'"),
    ],
)
def test_errors_that_are_too_small_warn_once(rows, formula, count, options, message):
    with pytest.warns(DataWarning, match=message) as caught:
        results = drift(formula, rows[:count], time="t").fit(**options)
    assert [w.filename for w in caught] == [__file__]
    assert str(caught[0].message) in results.summary().extra_txt


def test_independent_rows_in_time_give_no_warning():
    for seed in range(20):
        results = drift("y | x + t ~ normal", series(seed, rho=0), time="t").fit()
        assert "autocorrelated" not in results.summary().extra_txt


def test_options_that_do_not_fit_are_refused(rows):
    model = drift("y | x ~ normal", rows)
    with pytest.raises(ValueError, match="maxlags can only"):
        model.fit(maxlags=3)
    with pytest.raises(ValueError, match="maxlags must be a whole number"):
        model.fit(cov_type="HAC", maxlags=-1)
    undated = rows.set_index(pd.date_range("2020", periods=300).where(rows.t != 5))
    with pytest.raises(DataError, match="need a time for each row"):
        drift("y | x ~ normal", undated).fit(cov_type="HAC")
