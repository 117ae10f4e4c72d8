"""validate(): what it gives for each response, its errors, and its refusals."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats
from sklearn.metrics import roc_auc_score
from statsmodels.duration.survfunc import CumIncidenceRight, SurvfuncRight

from drift_formula import DataError, DataWarning, drift, load, scores
from drift_formula.evaluation import calibration
from drift_formula.evaluation.scoring.recalibration import EventStatus, line, regress_events
from drift_formula.evaluation.scoring.survival import FollowUp


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def followed(seed, n=40, delayed=False):
    """Tied times with two causes, and a risk for each row."""
    rng = np.random.default_rng(seed)
    time, status = rng.integers(1, 12, n).astype(float), rng.integers(0, 3, n)
    entry = np.floor(time * rng.uniform(size=n) * rng.integers(2, size=n))
    entry = entry if delayed else np.full(n, -np.inf)
    return FollowUp(entry, time, status > 0, rng.uniform(0.5, 2, n)), status, rng.uniform(size=n)


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.integers(0, 10**6), st.booleans(), st.booleans())
def test_an_influence_is_the_derivative_by_the_rows_weight(seed, delayed, competing):
    rows, status, risk = followed(seed, delayed=delayed)

    def measures(weights):
        changed = FollowUp(rows.entry, rows.time, rows.event, weights)
        event = EventStatus.by(changed, 6.0, status == 1 if competing else None)
        return [
            event.auc(risk, [slice(0, 20), slice(20, 40)]),
            event.brier(risk),
            event.observed_expected(risk),
            regress_events([event], [line(special.logit(risk))]).slope,
        ]

    step = 1e-4 * np.random.default_rng(seed).normal(size=40)
    moved = zip(measures(rows.weights + step), measures(rows.weights - step), strict=True)
    for found, (up, down) in zip(measures(rows.weights), moved, strict=True):
        assert found.influence @ step == pytest.approx((up.value - down.value) / 2, 1e-3, 1e-9)


def test_the_observed_risk_is_kaplan_meiers_with_greenwoods_error_or_aalen_johansens():
    rows, status, _ = followed(0, 200)
    rows = FollowUp(rows.entry, rows.time, rows.event, np.ones(200))
    curve, found = SurvfuncRight(rows.time, rows.event), EventStatus.by(rows, 6.0).observed()
    assert found.value == pytest.approx(1 - curve.surv_prob[5])
    assert np.linalg.norm(found.influence) == pytest.approx(curve.surv_prob_se[5])
    incidence = CumIncidenceRight(rows.time, status).cinc[0][5]
    assert EventStatus.by(rows, 6.0, status == 1).observed().value == pytest.approx(incidence)


def test_shares_below_quantiles_are_recovered_from_intervals():
    """The predictions are too narrow by a fifth, and responses are rounded to a random grid."""
    rng, n = np.random.default_rng(0), 6000
    y, shift = 1.25 * rng.normal(size=n), rng.uniform(size=n)
    lower = np.floor(2 * y - shift) / 2 + shift / 2
    found = calibration.interval_censored_proportions(
        *special.ndtr([lower, lower + 0.5]), np.ones(n)
    )
    truth = special.ndtr(special.ndtri(calibration.LEVELS) / 1.25)
    for share, true in zip(found, truth, strict=True):
        assert abs(share.value - true) < 3 * np.linalg.norm(share.influence) < 0.03
    hidden = calibration.interval_censored_proportions(
        np.where(y < 0, 0, special.ndtr(y)), special.ndtr(y.clip(0)), np.ones(n)
    )
    assert hidden[0] is None and hidden[-1] is not None


def test_every_model_has_ordered_limits_and_a_plot(any_fit, simulated):
    found = any_fit.validate(simulated)
    table = found.table
    assert list(table) == ["estimate", "lower", "upper"]
    assert (table.lower < table.estimate).all() and (table.estimate < table.upper).all()
    assert table.estimate["concordance"] > 0.55
    assert table.lower["calibration_slope"] < 1.1 and table.upper["calibration_slope"] > 0.9
    assert len(found.plot().axes) == found.calibration.index.nunique()
    assert "calibration_slope" in repr(found)


def test_measures_agree_with_the_scores_at_each_time(simulated):
    train, test = simulated[:200], simulated[200:]
    results = drift("Surv(time, event) | x + g ~ weibull", train).fit()
    table, law = results.validate(test, [1.5, 3.0]).table.estimate, results.distribution(test)
    seen = test.time, test.event
    assert table["brier"].tolist() == pytest.approx(scores.brier(law, *seen, at=[1.5, 3]).tolist())
    assert table["concordance"].item() == pytest.approx(scores.concordance(law, *seen))
    assert table["coverage"].item() == pytest.approx(scores.coverage(law, *seen))
    assert table["auc", 3.0] == results.validate(test, 3.0).table.estimate["auc"]


def test_at_makes_an_event_of_a_number_or_a_level(simulated):
    for formula, at, event in (
        ("y | x ~ normal", 1.0, simulated.y <= 1),
        ("visits | x ~ negbin", 0, simulated.visits == 0),
        ("grade | x ~ polr", "c", simulated.grade <= "c"),
        ("Interval(lower, upper) | x ~ normal", 2, simulated.upper <= 2),
    ):
        results = drift(formula, simulated).fit()
        table, risk = results.validate(simulated, at).table, results.predict(which="cdf", at=at)
        assert table.estimate["auc"] == pytest.approx(roc_auc_score(event, risk))
        assert table.estimate["brier"] == pytest.approx(np.mean((event - risk) ** 2))
        assert table.estimate["observed_expected"] == pytest.approx(event.sum() / risk.sum())


@pytest.mark.parametrize("formula", ["Surv(time, event) | x ~ weibull", "grade | x ~ polr"])
def test_a_weight_is_the_row_repeated(simulated, formula):
    results = drift(formula, simulated, weights="w").fit()
    repeated = simulated.loc[simulated.index.repeat(simulated.w)].drop(columns="w")
    found, expected = results.validate(simulated).table, results.validate(repeated).table
    # In Efron's ties a weighted row is one event and its copies are several, as in R.
    loose = ["calibration_slope"] * ("Surv" in formula)
    pd.testing.assert_frame_equal(found.drop(loose), expected.drop(loose))
    pd.testing.assert_frame_equal(found, expected, rtol=0.01)


def test_grouped_trials_give_the_estimates_of_single_ones():
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"x": rng.normal(size=60), "n": rng.integers(1, 9, 60)})
    single = rows.loc[rows.index.repeat(rows.n)]
    single = single.assign(y=rng.uniform(size=len(single)) < special.expit(single.x))
    rows["k"] = single.groupby(level=0).y.sum()
    grouped = drift("Binomial(k, n) | x ~ logit", rows).fit().validate(rows).table.estimate
    expected = drift("y | x ~ logit", single).fit().validate(single).table.estimate
    assert grouped[expected.index].tolist() == pytest.approx(expected.tolist())


def test_cross_validation_exposes_a_model_of_noise():
    rng = np.random.default_rng(1)
    rows = pd.DataFrame(rng.normal(size=(300, 30))).add_prefix("x")
    rows["y"] = rng.integers(2, size=300)
    results = drift("y | . ~ logit", rows).fit()
    assert results.validate(rows).table.lower["auc"] > 0.6
    table = results.validate().table
    assert table.lower["auc"] < 0.5 and table.upper["calibration_slope"] < 0.6
    assert results.validate().table.equals(table)


def test_a_true_model_without_proportional_hazards_has_a_slope_of_one():
    rng, n = np.random.default_rng(0), 6000
    x, censoring = rng.normal(size=n), rng.exponential(6, n)
    time = np.exp(x + rng.normal(size=n))
    rows = pd.DataFrame({"x": x, "time": np.minimum(time, censoring), "event": time < censoring})
    table = drift("Surv(time, event) | x ~ lognormal", rows).fit().validate(rows).table
    assert table.estimate["calibration_slope"] == pytest.approx(1, abs=0.04)


def test_predictions_that_are_twice_too_extreme_have_half_the_slope():
    rng, n = np.random.default_rng(0), 4000
    x = rng.normal(size=n)
    rows = pd.DataFrame({"x": x, "y": np.digitize(x + rng.logistic(size=n), [-1, 0, 2])})
    found = drift("y | x ~ polr", rows).fit().validate(rows.assign(x=2 * x))
    assert found.table.estimate["calibration_slope"] == pytest.approx(0.5, abs=0.01)


def test_clusters_widen_the_limits_and_repeated_folds_do_not_narrow_them(simulated):
    copies = pd.concat([simulated.assign(person=simulated.index)] * 4, ignore_index=True)
    formula = "Surv(time, event) | x ~ weibull"
    results = drift(formula, simulated).fit()
    clustered = drift(formula, copies).fit(cov_type="cluster", groups="person").validate(copies)
    assert clustered.bse.tolist() == pytest.approx(results.validate(simulated).bse.tolist(), 0.1)
    halves = [(np.arange(200), np.arange(200, 400)), (np.arange(200, 400), np.arange(200))]
    once, twice = results.validate(cv=halves), results.validate(cv=halves * 2)
    assert twice.bse.tolist() == pytest.approx(once.bse.tolist(), 0.02)


def test_a_series_is_validated_forwards():
    y = stats.norm.rvs(size=300, random_state=0).cumsum()
    found = drift("y | lags(y, 2) ~ normal", {"y": y}).fit().validate(cv=3)
    assert "3 forward splits" in repr(found) and found.table.estimate["concordance"] > 0.8


def test_a_level_that_a_fold_lacks_is_left_out_and_one_in_newdata_is_named(simulated):
    rare = simulated.assign(g=["lone", *simulated.g[1:]])
    with pytest.warns(DataWarning, match="1 held-out row"):
        drift("y | x + g ~ normal", rare).fit().validate(cv=3)
    with pytest.raises(DataError, match="'lone'"):
        drift("y | x + g ~ normal", simulated).fit().validate(rare)


def test_a_model_saved_without_rows_validates_on_new_ones(simulated, tmp_path):
    results = drift("Surv(time, event) | x ~ weibull", simulated).fit()
    results.save(tmp_path / "model.drift")
    loaded = load(tmp_path / "model.drift")
    pd.testing.assert_frame_equal(
        loaded.validate(simulated).table, results.validate(simulated).table
    )
    with pytest.raises(DataError, match="training rows"):
        loaded.validate()


def test_what_cannot_be_estimated_is_said(simulated):
    with pytest.warns(DataWarning, match="no calibration_slope: the predictions do not vary"):
        table = drift("y > 1 | 1 ~ logit", simulated).fit().validate(simulated).table
    assert table.estimate["auc"] == 0.5 and np.isnan(table.estimate["calibration_slope"])
    early = simulated.assign(time=simulated.time.clip(upper=1.2), event=simulated.time < 1.2)
    found = drift("Surv(time, event) | x ~ weibull", early).fit().validate(early, 1.2)
    assert "coverage" not in found.table.index and "no coverage" in repr(found)


@pytest.mark.parametrize(
    ("formula", "rows", "options", "message"),
    [
        ("Surv(time, event) | x ~ weibull", "x > 0", {"at": 1e3}, "within follow-up"),
        ("Surv(time, event) | x ~ weibull", "x > 0", {"at": 1e-9}, "No held-out row has the event"),
        ("Surv(time, event) | x ~ weibull", "not event", {}, "have no event"),
        ("y > 1 | x ~ logit", "y > 1", {}, "Every held-out row has the event"),
        ("y > 1 | x ~ logit", "x > 0", {"at": 1}, "takes no at"),
        ("y | x ~ normal", "x > 1", {}, "0 usable row"),
        ("y | x ~ normal", "x > 0", {"cv": 3}, "not both"),
        ("y | x ~ normal", "x > 0", {"alpha": 5}, "alpha"),
        ("Interval(lower, upper) | x ~ normal", "x > 0", {"at": 1.5}, "is not known in"),
    ],
)
def test_refusals(simulated, formula, rows, options, message):
    with pytest.raises(ValueError, match=message):
        drift(formula, simulated).fit().validate(simulated.query(rows), **options)


def test_a_survey_is_split_by_its_units_and_the_size_of_its_weights_does_not_matter(simulated):
    rows = simulated.assign(layer=simulated.index % 20, unit=simulated.index // 200)

    def table(factor):
        weighted = rows.assign(w=factor * rows.w)
        model = drift("y > 1 | x ~ logit", weighted, weights="w", weight_type="sampling")
        return model.fit(cov_type="cluster", groups="unit", strata="layer").validate(cv=4)

    pd.testing.assert_frame_equal(table(1).table, table(1000).table)
    plain = drift("y > 1 | x ~ logit", rows).fit().validate(cv=4)
    assert table(1).bse.tolist() == pytest.approx(plain.bse.tolist(), 0.4)


def test_new_rows_with_a_missing_value_are_warned_of_and_those_of_no_weight_are_not(simulated):
    results = drift("y | x ~ normal", simulated, weights="w").fit()
    first = np.arange(len(simulated)) < 150
    with pytest.warns(DataWarning, match="leaves out 150 of 400 rows"):
        gaps = results.validate(simulated.assign(x=simulated.x.mask(first)))
    weightless = results.validate(simulated.assign(w=simulated.w * ~first))
    pd.testing.assert_frame_equal(gaps.table, weightless.table)


def test_the_last_steps_of_stratified_baselines_do_not_set_the_slope():
    rng = np.random.default_rng(12)

    def rows(n):
        x, g = rng.normal(size=n), rng.choice(list("abc"), n)
        time, end = rng.exponential(np.exp(-0.7 * x - 0.5 * (g == "b"))), rng.uniform(0, 8, n)
        return pd.DataFrame({"x": x, "g": g, "t": np.minimum(time, end), "e": time < end})

    old, new = rows(2000), rows(3000)
    fits = (drift(f"Surv(t, e) | x + {g} ~ coxph", old).fit() for g in ("strata(g)", "g"))
    stratified, plain = (each.validate(new).table.estimate["calibration_slope"] for each in fits)
    assert stratified == pytest.approx(plain, abs=0.03)
