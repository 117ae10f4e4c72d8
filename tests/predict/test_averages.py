"""average() and contrast(): identities that hold for every model, and their messages."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from hypothesis import given, settings
from hypothesis import strategies as st

from drift_formula import DataError, DataWarning, drift, load
from drift_formula.predict import row_averages

LIMITS = ["estimate", "lower", "upper"]


@pytest.fixture(scope="module")
def flexible(simulated):
    return drift("y | nb(x, by=g) + z | x + g ~ drift", simulated).fit()


@pytest.fixture(scope="module")
def weibull(simulated):
    return drift("Surv(time, event) | x + g + re(site) ~ weibull", simulated).fit()


def a_value(results):
    return "c" if "grade" in results.model.formula else 0 if ">" in results.model.formula else 2


@pytest.mark.filterwarnings("ignore:The mean rests")
def test_the_average_of_one_row_is_its_prediction(any_fit, simulated):
    row, at = simulated[5:6], a_value(any_fit)
    for which, point in [
        *((which, at) for which in ("cdf", "survival", "density", "hazard", "cumhazard")),
        ("mean", None),
        ("quantile", 0.4),
    ]:
        found = any_fit.average(which, point, newdata=row, debias=False)[LIMITS].iloc[0].tolist()
        expected = any_fit.get_prediction(row, which, point).summary_frame()[LIMITS].iloc[0]
        exact = isinstance(found[0], str)
        assert found == (list(expected) if exact else pytest.approx(list(expected), 1e-4)), which


@pytest.mark.filterwarnings("ignore:The mean rests")
def test_probabilities_and_means_are_the_rows_averaged(any_fit, simulated):
    rows = simulated[:60]
    for which, at in ("survival", a_value(any_fit)), ("mean", None):
        found = any_fit.average(which, at, set={"x": 0.5}, by="g", newdata=rows, debias=False)
        expected = any_fit.predict(rows.assign(x=0.5), which, at).groupby(rows.g).mean()
        assert list(found) == ["x", "g", *["at"] * (at is not None), "estimate", "se", *LIMITS[1:]]
        assert found.estimate.tolist() == pytest.approx(expected.tolist(), 1e-5)
        assert (found.lower < found.estimate).all() and (found.estimate < found.upper).all()


@settings(max_examples=10, deadline=None, derandomize=True)
@given(st.floats(1e-6, 1 - 1e-6))
def test_a_quantile_is_the_mixtures_own(flexible, order):
    value = flexible.average("quantile", order, debias=False).estimate.item()
    assert flexible.predict(which="cdf", at=value).mean() == pytest.approx(order, 1e-8)


def test_a_counts_quantile_is_whole_and_its_contrast_has_limits_but_no_test(simulated):
    results = drift("visits | x + g ~ negbin", simulated).fit()
    below = results.predict(which="cdf", at=range(40)).mean()
    found = results.average("quantile", [0.1, 0.5, 0.95], debias=False)
    assert found.estimate.tolist() == np.searchsorted(below, found["at"]).tolist()
    change = results.contrast("x", "quantile", 0.9, values=(0.1, 0.9)).iloc[0]
    assert 0 < change.lower <= change.estimate <= change.upper
    assert np.isnan(change.se) and np.isnan(change.pvalue)


def test_the_hazard_is_that_of_the_averaged_curve(weibull):
    down, up = weibull.average("cumhazard", [2 - 1e-5, 2 + 1e-5]).estimate
    hazard = weibull.average("hazard", 2).estimate.item()
    assert hazard == pytest.approx((up - down) / 2e-5, 1e-6)
    assert hazard < 0.9 * weibull.predict(which="hazard", at=2).mean()


def test_a_linear_models_contrasts_are_its_coefficients(simulated):
    results = drift("y | x + g ~ normal", simulated).fit(cov_type="HC0")
    expected = smf.ols("y ~ x + g", simulated).fit(cov_type="HC0")
    found = pd.concat([results.contrast("g"), results.contrast("x")])
    assert found.contrast.tolist() == ["b - a", "c - a", "slope"]
    assert list(found) == ["contrast", "estimate", "se", "lower", "upper", "pvalue"]
    assert found.estimate.tolist() == pytest.approx(expected.params[1:].tolist(), 1e-5)
    assert found.se.tolist() == pytest.approx(expected.bse[1:].tolist(), 1e-4)
    assert found.pvalue.tolist() == pytest.approx(expected.pvalues[1:].tolist(), 1e-2)


def test_ratios_of_a_log_linear_model_are_its_rate_ratios(simulated):
    results = drift("visits | x + g ~ negbin", simulated).fit()
    found = pd.concat([results.contrast(name, kind="ratio", debias=False) for name in "xg"])
    assert found.contrast.tolist() == ["ratio per unit", "b / a", "c / a"]
    np.testing.assert_allclose(found[LIMITS], results.ratios(), rtol=1e-6)


def test_a_variable_changes_in_every_term_and_in_the_scale(flexible, simulated):
    def tail(**changes):
        return flexible.predict(simulated.assign(**changes), "survival", 3).mean()

    found = flexible.contrast("g", "survival", 3, debias=False).estimate
    assert found.tolist() == pytest.approx([tail(g=g) - tail(g="a") for g in "bc"])
    slope = (tail(x=simulated.x + 1e-4) - tail(x=simulated.x - 1e-4)) / 2e-4
    found = flexible.contrast("x", "survival", 3, debias=False).estimate
    assert found.item() == pytest.approx(slope, 1e-4)


@pytest.mark.parametrize(
    "formula", ["y | x + strata(g) ~ boxcox", "time | x | x ~ lognormal", "visits | x + z ~ count"]
)
def test_many_rows_give_what_each_row_gives(simulated, formula):
    """Thousands of rows are averaged on a lattice, and their weighted originals one by one."""
    results = drift(formula, simulated, weights="w").fit()
    copies = simulated.loc[simulated.index.repeat(8 * simulated.w)].drop(columns="w")
    for ask, tolerance in (results.average, 1e-5), (lambda **o: results.contrast("x", **o), 1e-3):
        found, expected = (ask(newdata=rows)[["estimate", "se"]] for rows in (copies, simulated))
        pd.testing.assert_frame_equal(found, expected, rtol=tolerance)


def test_a_proportion_counts_each_trial_once():
    rows = pd.DataFrame({"x": [0, 1, 2, 3], "k": [1, 30, 2, 5], "n": [10, 100, 4, 6]})
    found = drift("Binomial(k, n) | x ~ logit", rows).fit().average()
    assert found.estimate.item() == pytest.approx(38 / 120)


def test_limits_stay_in_range_where_a_normal_interval_would_not():
    rows = {"x": [0] * 12 + [1] * 12, "y": [1] + [0] * 11 + [1] * 11 + [0]}
    results = drift("y | x ~ logit", rows).fit()
    risks, change = results.average(set={"x": [0, 1]}), results.contrast("x")
    assert (risks.estimate - 1.96 * risks.se).min() < 0 < risks.lower.min()
    assert risks.upper.max() < 1 == change.upper.item()


def test_what_is_certain_has_no_error(weibull):
    found = weibull.average("survival", [0, np.inf])
    assert found[["se", *LIMITS]].to_numpy().tolist() == [[0, 1, 1, 1], [0, 0, 0, 0]]
    assert weibull.average("quantile", [0, 1]).upper.tolist() == [0, np.inf]


def test_settings_are_crossed_and_levels_keep_their_types(simulated):
    rows = simulated.assign(high=simulated.z > 0, dose=simulated.w * 10)
    results = drift("y | high + C(dose, contr.treatment(20)) + x ~ normal", rows).fit()
    before = rows.copy()
    found = results.average(set={"high": [False, True], "dose": [10, 30]}, by="grade")
    assert found[["high", "dose"]][::4].to_numpy().tolist() == [[0, 10], [0, 30], [1, 10], [1, 30]]
    assert found.grade[:4].tolist() == list("dcba") and rows.equals(before)
    assert results.contrast("high").contrast.tolist() == ["True - False"]
    assert results.contrast("dose").contrast.tolist() == ["10 - 20", "30 - 20"]


def test_the_effect_among_the_treated(simulated):
    results = drift("y > 1 | x + g ~ logit", simulated).fit()
    among = results.contrast("g", values=("a", "c"), newdata=simulated[simulated.g == "c"])
    assert results.contrast("g", by="g").estimate[5] == pytest.approx(among.estimate.item())


def test_dates_can_be_set_and_have_a_slope_per_day(simulated):
    rows = simulated.assign(
        day=pd.Timestamp("2020-01-01") + pd.to_timedelta(100 * simulated.x, "D")
    )
    results = drift("y | day ~ normal", rows).fit()
    assert results.contrast("day").estimate.item() == pytest.approx(results.params["day"], 1e-4)
    change = results.contrast("day", values=("2020-02-01", "2020-02-11")).iloc[0]
    assert change.contrast == "2020-02-11 - 2020-02-01"
    assert change.estimate == pytest.approx(10 * results.params["day"])


def test_a_slope_keeps_within_the_domain_of_a_root_or_a_log(simulated):
    rows = simulated.assign(x=simulated.x**4 + 1e-7, w=simulated.w - 1)
    results = drift("y | log(x) + sqrt(w) ~ normal", rows).fit()
    expected = results.params["log(x)"] * np.mean(1 / rows.x)
    assert results.contrast("x").estimate.item() == pytest.approx(expected, 2e-3)
    with pytest.raises(DataError, match="no slope"):
        results.contrast("w")


def test_a_loaded_model_averages_new_rows(simulated, tmp_path):
    results = drift("Surv(time, event) | x + strata(g) ~ cox", simulated).fit()
    results.save(tmp_path / "model.drift")
    loaded = load(tmp_path / "model.drift")
    for name in "xg":
        found = loaded.contrast(name, newdata=simulated)
        assert {*found.pop("note")} == {"plain average: the model does not hold its training rows"}
        pd.testing.assert_frame_equal(found, results.contrast(name, debias=False), rtol=1e-5)
    with pytest.raises(DataError, match="training rows"):
        loaded.average()


def test_rows_that_are_left_out_are_counted(weibull, simulated):
    gaps = simulated.assign(x=simulated.x.mask(simulated.index < 3), sex=["", *"fm" * 199, " f"])
    with pytest.warns(DataWarning, match="leaves out 3 row"):
        found = weibull.average(newdata=gaps)
    pd.testing.assert_frame_equal(found, weibull.average(newdata=gaps[3:]))
    with pytest.warns(DataWarning, match="leaves out 1 row.* lack sex"):
        assert weibull.average(set={"x": 0.5}, by="sex", newdata=gaps).sex.tolist() == ["f", "m"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"set": {"x": [0.5, 1.5]}}, r"x = 1.5 is outside its training range, 0.000\d+ to 0.99"),
        ({"which": "survival", "at": [1, 500]}, "at=500 is past follow-up"),
        ({"which": "quantile", "at": 1 - 1e-12}, "not reached within follow-up"),
    ],
)
def test_warnings(weibull, options, message):
    with pytest.warns(DataWarning, match=message):
        weibull.average(**options)


def test_a_mean_beyond_follow_up_is_warned_of(simulated):
    early = simulated.assign(time=simulated.time.clip(upper=2), event=simulated.time < 2)
    with pytest.warns(DataWarning, match="mean rests on the extrapolated tail"):
        drift("Surv(time, event) | x ~ weibull", early).fit().average("mean")


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        ("average", {"set": {"g": "B"}}, "g has no level 'B'"),
        ("average", {"set": {"site": 99}}, "site has no level '99'"),
        ("average", {"set": {"z": 1}}, "'z' is not a covariate"),
        ("average", {"set": {"time": 1}}, "'time' is not a covariate"),
        ("average", {"set": {"x": []}}, "one or more values"),
        ("average", {"set": {"x": np.nan}}, "none missing"),
        ("average", {"set": {"x": "high"}}, "should hold numbers"),
        ("average", {"set": {"g": "a"}, "by": "g"}, "two columns named 'g'"),
        ("average", {"set": {"x": np.linspace(0.1, 0.9, 9)}, "by": "z"}, "3,600 averages"),
        ("average", {"by": "sight"}, "no column 'sight'"),
        ("average", {"which": "location"}, "describes one row"),
        ("average", {"which": "probabilities"}, "continuous"),
        ("average", {"which": "proportion"}, "Only a Binomial"),
        ("average", {"which": "survival"}, "needs at="),
        ("contrast", {"variable": "g", "kind": "odds"}, "kind must be"),
        ("contrast", {"variable": "g", "values": ("a", "a")}, "distinct values"),
        ("contrast", {"variable": "x", "values": 0.5}, "distinct values"),
    ],
)
def test_refusals(weibull, method, options, message):
    with pytest.raises(ValueError, match=message):
        getattr(weibull, method)(**options)


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y | I(w >= 2) + w ~ normal", {"variable": "w"}, "changes in steps along w"),
        ("y | I(x > 0.5) ~ normal", {"variable": "x"}, "changes in steps along x"),
        (
            "z | g ~ normal",
            {"variable": "g", "which": "quantile", "at": 0.1, "kind": "ratio"},
            "negative",
        ),
        ("grade | g ~ polr", {"variable": "g", "which": "median"}, "levels have no difference"),
        ("visits | x ~ negbin", {"variable": "x", "which": "median"}, "have no slope"),
    ],
)
def test_contrasts_that_have_no_meaning(simulated, formula, options, message):
    with pytest.raises(ValueError, match=message):
        drift(formula, simulated).fit().contrast(**options)


@pytest.fixture(scope="module")
def competing(simulated):
    return simulated.assign(status=simulated.event * (1 + (simulated.z + simulated.x > 0.8)))


@pytest.mark.parametrize(
    ("formula", "which", "cause"),
    [
        ("Surv(time, event) | x + strata(g) ~ coxph", "rmst", None),
        ("Surv(time, event) | x + varying(g) ~ coxph", "rmst", None),
        ("Surv(time, event) | x + varying(g) ~ cox", "rmst", None),
        ("visits | x ~ negbin", "rmst", None),
        ("y | x | x ~ normal", "rmst", None),
        ("Causes(time, status) | x + g ~ coxph", "incidence", 2),
        ("Causes(time, status) | x + g ~ weibull", "incidence", 1),
        ("Causes(time, status) | x + g ~ finegray(cause=2)", "incidence", None),
    ],
)
def test_integrals_are_the_rows_own_and_the_same_on_a_lattice(competing, formula, which, cause):
    results, at, rows = drift(formula, competing).fit(), [2.5, 1.0, 4.0], competing[:50]
    average = partial(results.average, which, at, cause=cause, debias=False)
    found = average(newdata=rows)
    expected = results.predict(rows, which, at, cause=cause).mean()
    assert found.estimate.tolist() == pytest.approx(expected.tolist(), 1e-4)
    many = average(newdata=pd.concat([rows] * 60))
    pd.testing.assert_frame_equal(many, found, rtol=1e-4)
    one = average(newdata=rows[:1])
    expected = results.get_prediction(rows[:1], which, at, cause=cause).summary_frame()
    np.testing.assert_allclose(one[LIMITS], expected[LIMITS], rtol=1e-3)


def test_incidences_and_survival_add_up_to_one(competing):
    results = drift("Causes(time, status) | x + g ~ coxph", competing).fit()
    changes = [results.contrast("g", "incidence", 3, cause=cause).estimate for cause in (1, 2)]
    total = sum(changes) + results.contrast("g", "survival", 3).estimate
    assert total.tolist() == pytest.approx([0, 0], abs=1e-12)
    with pytest.raises(ValueError, match="must name one of the causes"):
        results.average("incidence", 3)
    with pytest.raises(ValueError, match="whom the other causes remove"):
        results.average("cumhazard", 3, cause=1)


def test_a_step_curves_quantile_is_a_time_of_an_event_or_not_reached(simulated):
    results = drift("Surv(time, event) | x + g ~ coxph", simulated).fit()
    found = results.average().iloc[0]
    earlier = found.estimate * (1 - 1e-7)  # anything nearer is tied with it
    before, after = results.average("cdf", [earlier, found.estimate]).estimate
    assert before < 0.5 <= after and {*found[LIMITS]} <= {*simulated.time[simulated.event]}
    smooth = drift("Surv(time, event) | x + g ~ cox", simulated).fit()
    assert results.contrast("g").se.tolist() == pytest.approx(smooth.contrast("g").se.tolist(), 0.3)
    early = simulated.assign(time=simulated.time.clip(upper=2), event=simulated.time < 2)
    results = drift("Surv(time, event) | x ~ coxph", early).fit()
    with pytest.warns(DataWarning, match="not reached within follow-up: follow-up ends at 2"):
        assert results.average("quantile", 0.9).estimate.item() == np.inf
    for which, at, message in ("mean", None, "no mean"), ("hazard", 1, "no density"):
        with pytest.raises(ValueError, match=message):
            results.average(which, at)
    with pytest.raises(ValueError, match="no slope"):
        results.contrast("x")


def test_matched_sets_have_no_averages_and_no_validation(simulated):
    results = drift("y > 1 | x + strata(g) ~ clogit", simulated).fit()
    for method in results.average, results.plot_average:
        with pytest.raises(ValueError, match="conditions away each set's own risk"):
            method()
    with pytest.raises(ValueError, match="conditions on the events in each set"):
        results.validate()


def test_a_surveys_contrast_has_the_limits_of_its_coefficient(simulated):
    model = drift("y | x + g ~ normal", simulated, weights="w", weight_type="sampling")
    results = model.fit(cov_type="cluster", groups="site")
    found, names = results.contrast("g"), ["g[T.b]", "g[T.c]"]
    np.testing.assert_allclose(found[["lower", "upper"]], results.conf_int().loc[names], 1e-5)
    np.testing.assert_allclose(found.pvalue, results.pvalues[names], 1e-4)


@pytest.mark.filterwarnings("ignore:The groups hardly overlap")
def test_an_infinite_effect_or_mean_has_no_narrow_limits(simulated):
    rows = simulated.assign(sure=1 * (simulated.y > 3.5), wide=simulated.time**4)
    with pytest.warns(UserWarning, match="infinity"):
        results = drift("y > 1 | x + sure ~ logit", rows).fit(firth=False)
    with pytest.warns(DataWarning, match="effect in this fit is infinite"):
        found = results.contrast("sure").iloc[0]
    assert found.lower < 0 < found.estimate and np.isnan(found.pvalue)
    with pytest.warns(DataWarning, match="mean is infinite"):
        found = drift("wide | x ~ loglogistic", rows).fit().average("mean").iloc[0]
    assert found.estimate == np.inf and np.isnan([found.se, found.lower]).all()


def test_the_plain_slope_of_a_network_is_warned_of(simulated):
    results = drift("y | deep(x, z) ~ normal", simulated).fit()
    with pytest.warns(DataWarning, match="treats the network's effect of x as known"):
        slope = results.contrast("x", debias=False).estimate.item()
    down, up = (results.predict(simulated.assign(x=simulated.x + s)).mean() for s in (-1e-3, 1e-3))
    assert slope == pytest.approx((up - down) / 2e-3, 0.01) and slope > 1


def test_rows_taken_in_chunks_give_the_same(competing, monkeypatch):
    results = drift("Causes(time, status) | x + strata(g) ~ coxph", competing).fit()
    rows = pd.concat([competing[:40]] * 60)

    def tables():
        asked = ("incidence", [1, 3], 1), ("survival", 2, None)
        return pd.concat(results.contrast("x", w, at, cause=c, newdata=rows) for w, at, c in asked)

    whole = tables()
    monkeypatch.setattr(row_averages, "_CELLS", 3_000 * 40)
    pd.testing.assert_frame_equal(tables(), whole, rtol=1e-6)


def test_a_function_that_centres_its_column_gives_no_silent_zero(simulated):
    results = drift("y | mid(x) ~ normal", simulated, context={"mid": lambda v: v - v.mean()}).fit()
    for kind in "difference", "ratio":
        with pytest.warns(DataWarning, match="x changes nothing here.*row by row"):
            results.contrast("x", values=(0.25, 0.75), kind=kind)


def test_trials_have_no_slope(simulated):
    rows = simulated.assign(won=np.random.default_rng(0).binomial(simulated.w, simulated.x))
    with pytest.raises(DataError, match="w counts trials, so it has no slope"):
        drift("Binomial(won, w) | x ~ logit", rows).fit().contrast("w")
