"""Times and counts that differ only by rounding give the answers of the exact ones."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from drift_formula import DataError, DataWarning, cross_validate, drift, kaplan_meier, scores
from drift_formula.data.rounding import (
    has_split_ties,
    snap_to,
    tied_together,
    to_decimals,
    to_whole,
)

AT = [0.1, 0.3, 0.7, 1.1]
QUICK = settings(max_examples=50, derandomize=True, deadline=None, database=None)


def test_only_rounding_makes_times_equal():
    assert tied_together(np.array([0.1 + 0.2, 0.3, 0.3001, 0.0])).tolist() == [0.3, 0.3, 0.3001, 0]
    assert len({*tied_together(np.array([1, 1 + 1e-8, 1 + 3e-8, 5]))}) == 3
    for apart in 1.7e9 + np.arange(5.0), np.array([0, 1.7e9, 1.7e9 + 1]), 10.0 ** -np.arange(30):
        assert_array_equal(tied_together(apart), apart)


@QUICK
@given(st.lists(st.tuples(st.integers(0, 9999), st.integers(-999, 999)), min_size=2, max_size=40))
def test_a_difference_of_decimals_has_the_ties_of_the_decimals(pairs):
    start, length = np.array([*pairs, (0, -7), (0, 3)]).T
    exact, rounded = length / 100, (start + length) / 100 - start / 100
    ranks = [np.unique(times, return_inverse=True)[1] for times in (exact, tied_together(rounded))]
    assert_array_equal(*ranks)
    assert_array_equal(tied_together(rounded, preferred=exact), exact)
    assert_array_equal(snap_to(exact.astype(np.float32), np.unique(exact)), exact)


@QUICK
@given(st.integers(0, 10_000), st.floats(1e-3, 1e3), st.sampled_from([np.float32, np.float64]))
def test_a_rate_times_its_exposure_is_the_count(count, exposure, dtype):
    product = float(dtype(count / exposure)) * float(dtype(exposure))
    assert to_whole(np.array([product, count + 0.02])).tolist() == [count, count + 0.02]


@pytest.mark.parametrize(
    "formula",
    [
        "k | z ~ negbin",
        "k | z ~ count",
        "k | z ~ polr",
        "e ~ z",
        "Binomial(e, k) ~ z",
    ],
)
def test_counts_may_be_off_by_rounding(frame, formula):
    noise = np.resize([1e-15, -2e-15, 0], len(frame))
    rounded = frame.assign(k=frame.k + 4 * noise, e=frame.e + noise)
    exact, results = drift(formula, frame).fit(), drift(formula, rounded).fit()
    pd.testing.assert_series_equal(results.params, exact.params)
    assert_allclose(exact.loglikeobs(rounded), exact.loglikeobs())


def test_a_count_that_is_asked_about_may_be_off_by_rounding(frame):
    results = drift("k | z ~ negbin", frame).fit()
    assert_allclose(*(results.predict(frame, "cdf", at) for at in (3, 3 - 1e-15)))
    law = results.distribution()
    assert scores.log_score(law, frame.k - 1e-14) == scores.log_score(law, frame.k)
    with pytest.raises(DataError, match="not a count"):
        drift("k | z ~ poisson", frame.assign(k=frame.k + 1e-4))


@pytest.fixture(scope="module")
def exact():
    rng, n = np.random.default_rng(4), 150
    rows = pd.DataFrame({"x": rng.normal(size=n), "age": rng.integers(300, 900, n) / 10})
    rows["t"] = np.ceil(rng.exponential(9 * np.exp(-rows.x / 2))).clip(max=21) / 10
    rows["why"] = rng.choice(3, n, p=[0.3, 0.4, 0.3]) * (rows.t < 2.1)
    return rows.assign(e=rows.why > 0, end=(rows.age + rows.t).round(1))


@pytest.fixture(params=["difference", "float32", "float32 difference"])
def both(request, exact):
    ages = exact[["age", "end"]].astype("float32" if "32" in request.param else float)
    times = exact.t.astype("float32") if request.param == "float32" else ages.end - ages.age
    return exact, exact.assign(t=times)


def assert_same(answers):
    first, second = (pd.DataFrame(each).select_dtypes("number") for each in answers)
    assert_allclose(first, second, rtol=2e-6, atol=1e-7)


@pytest.mark.parametrize("response", ["Surv(t, e)", "Causes(t, why)"])
def test_curves_are_read_at_tied_times(both, response):
    assert_same(kaplan_meier(f"{response} ~ 1", d).at([*AT, 2.1]) for d in both)
    for start in AT[:3]:
        assert_same(kaplan_meier(f"{response} ~ 1", d, given=start).at(AT[2:]) for d in both)
    curves = kaplan_meier(f"{response} ~ 1", both[0])
    assert_same(curves.at(at) for at in (AT, np.float32(AT)))


def test_a_plot_counts_those_at_risk_at_tied_times(both):
    figures = [kaplan_meier("Surv(t, e) ~ 1", rows).plot(at=AT).axes[0] for rows in both]
    assert_array_equal(*([text.get_text() for text in ax.texts] for ax in figures))
    assert_allclose(*(ax.lines[-1].get_ydata() for ax in figures))


@pytest.mark.parametrize(
    ("formula", "which", "options"),
    [
        ("Surv(t, e) | x ~ coxph", "survival", {"given": 0.1}),
        ("Surv(t, e) | x ~ coxph", "rmst", {}),
        ("Causes(t, why) | x ~ coxph", "incidence", {"cause": 2, "given": 0.1}),
        ("Causes(t, why) | x ~ finegray(cause=1)", "incidence", {}),
    ],
)
def test_predictions_are_read_at_tied_times(both, formula, which, options):
    fits, new = [drift(formula, rows).fit() for rows in both], both[0][:3]
    assert_same(f.get_prediction(new, which, AT[1:], **options).summary_frame() for f in fits)


def test_new_rows_are_tied_with_the_times_of_the_fit(both):
    fits = [drift("Surv(t, e) | x ~ coxph", rows).fit() for rows in both]
    residuals = fits[0].residuals("martingale")
    assert residuals.sum() == pytest.approx(0, abs=1e-9)
    assert_same([residuals, fits[0].residuals("martingale", both[1])])
    assert_same([residuals, fits[1].residuals("martingale", both[0])])
    assert_same(fit.distribution().sf(both[0].t) for fit in fits)
    assert_same(fit.average("survival", at=AT) for fit in fits)


def test_effects_that_vary_split_follow_up_at_tied_times(both):
    fits = [drift("Surv(t, e) | varying(x) ~ coxph", rows).fit() for rows in both]
    each = [fits[0].predict({"x": x}, "quantile", 0.3).item() for x in (2, 0, -1)]
    assert_allclose(fits[1].predict({"x": [2, 0, -1]}, "quantile", 0.3), each, rtol=1e-6)
    assert_allclose(*(fit.predict({"x": 1}, "survival", AT) for fit in fits), rtol=1e-5)


@pytest.mark.filterwarnings("ignore:.*ties that form a point mass")
@pytest.mark.parametrize("model", ["coxph", "weibull"])
def test_held_out_scores_tie_times(both, model):
    formula = f"Surv(t, e) | x ~ {model}"
    results = drift(formula, both[0]).fit()
    assert_same(results.validate(rows, at=AT).table for rows in both)
    assert_same(results.compare("km", test=rows, at=AT).brier for rows in both)
    assert_same(cross_validate(formula, rows, 2, at=0.7) for rows in both)
    law = results.distribution()
    for score in scores.brier, scores.ibs:
        assert_same(score(law, rows.t, rows.e, at=AT) for rows in both)
    assert_allclose(*(scores.concordance(-rows.x, rows.t, rows.e) for rows in both))


def test_a_difference_of_float32_columns_is_that_of_their_decimals(exact):
    narrow = exact.astype({"age": "float32", "end": "float32"})
    curves = kaplan_meier("Surv(t, e) ~ 1", exact), kaplan_meier("Surv(end - age, e) ~ 1", narrow)
    assert_same(each.table for each in curves)


@QUICK
@given(
    st.lists(st.tuples(st.integers(0, 6000), st.integers(-999, 6000)), min_size=1, max_size=40),
    st.sampled_from([(0, 10), (0, 100), (50_000, 1000), (14_000, 10)]),
)
def test_a_stored_difference_of_float32_decimals_is_restored(pairs, axis):
    (start, length), (origin, unit) = np.array(pairs).T, axis
    first, last = (np.float32((origin + x) / unit) for x in (start, start + length))
    assert_array_equal(to_decimals(last - first), length / unit)


@pytest.mark.parametrize(
    "times",
    [
        np.random.default_rng(0).exponential(size=20_000),
        np.arange(1, 300) / 256,
        np.arange(1, 5) * 2.0**-20,
        np.add.outer(np.arange(1, 30) / 10, [0, 1e-5]).ravel(),
        [1, 1 + 2**-8, 2, 2 + 2**-8],
        [0.5, 1, 1.5, 2, 500],
    ],
)
def test_float32_times_that_really_differ_are_left_alone(times):
    times = np.float32(times)
    assert_array_equal(to_decimals(times), times)
    assert not has_split_ties(times)


@pytest.mark.parametrize("unit", [12, 365.25])
def test_float32_ties_that_are_no_decimals_are_warned_of(exact, unit):
    age, length = (exact.age * unit).round(), (exact.t * 10).round()
    rows = exact.assign(t=np.float32((age + length) / unit) - np.float32(age / unit))
    with pytest.warns(DataWarning, match="float32 rounding.*Round them to the unit"):
        kaplan_meier("Surv(t, e) ~ 1", rows)
    mended = rows.assign(t=(rows.t.astype("float64") * unit).round() / unit)
    assert_same(
        kaplan_meier("Surv(t, e) ~ 1", d).table for d in (mended, rows.assign(t=length / unit))
    )


def test_residuals_follow_the_order_of_the_rows(exact):
    results = drift("Surv(t, e) | x + strata(age > 60) ~ coxph", exact).fit()
    each = [results.residuals("martingale", exact[i : i + 1]).item() for i in range(4)]
    assert_allclose(results.residuals("martingale")[:4], each)
