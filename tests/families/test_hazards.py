"""Step baselines, competing risks, conditional predictions and restricted means."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from scipy import integrate, stats
from statsmodels.duration.hazard_regression import PHReg

from drift_formula import (
    DataError,
    DataWarning,
    FormulaError,
    cross_validate,
    drift,
    kaplan_meier,
    load,
)
from drift_formula.families.hazards import step_baseline
from drift_formula.predict.delta import total_gradient
from drift_formula.predict.linearised import covariance

NEW = pd.DataFrame({"x": [-1.0, 0.5], "z": [0.2, 0.9], "g": ["a", "b"], "site": [1, 2]})


@cache
def trial(n=400, seed=0):
    """Cause 1 has the hazard exp(0.7 x), and cause 2 a rising one that x lowers."""
    rng = np.random.default_rng(seed)
    x, z = rng.normal(size=n), rng.uniform(size=n)
    first, second = rng.exponential(size=n) / np.exp(0.7 * x), rng.weibull(2, n) * np.exp(x / 4)
    times = np.stack([rng.exponential(3, n), first, second])
    columns = {"x": x, "z": z, "g": rng.choice(list("ab"), n), "site": rng.integers(20, size=n)}
    rows = pd.DataFrame(columns | {"time": times.min(0), "status": times.argmin(0)})
    return rows.assign(event=rows.status == 1, visits=rng.poisson(np.exp(1 + x / 2)))


@cache
def fitted(formula):
    return drift(formula, trial()).fit()


TIMED = [
    "Surv(time, event) | x + strata(g) ~ coxph",
    "Surv(time, event) | varying(x) + g ~ coxph",
    "Surv(time, event) | varying(x) + strata(g) ~ cox",
    "Surv(time, event) | x | g ~ weibull",
    "Causes(time, status) | x + strata(g) ~ coxph",
    "Causes(time, status) | x ~ cox",
    "Causes(time, status) | x ~ weibull",
]


@pytest.mark.parametrize("formula", TIMED)
@pytest.mark.parametrize("uncertainty", [False, True])
def test_conditional_survival_is_a_ratio_and_its_quantiles_invert_it(formula, uncertainty):
    def predict(*asked, **options):
        return fitted(formula).predict(NEW, *asked, uncertainty=uncertainty, **options).to_numpy()

    plain = predict("survival", [0.2, 0.2, 0.5, 0.9])
    assert_allclose(predict("survival", [0.1, 0.2, 0.5, 0.9], given=0.2), plain / plain[:, :1])
    quantiles = predict("quantile", 0.2, given=0.2)
    reached = np.diag(predict("cdf", quantiles, given=0.2))
    before = np.diag(predict("cdf", quantiles * (1 - 1e-6), given=0.2))
    assert (before < 0.2).all()
    assert (reached > 0.2 - 1e-9).all()


@pytest.mark.parametrize("formula", TIMED)
@pytest.mark.parametrize("given", [None, 0.3])
def test_the_restricted_mean_is_the_area_under_the_curve(formula, given):
    results, grid = fitted(formula), (np.arange(20_000) + 0.5) / 20_000
    area = results.predict(NEW, "survival", grid, given=given).mean(axis=1)
    found = results.get_prediction(NEW, "rmst", 1.0, given=given).summary_frame()
    assert_allclose(found.estimate, area, rtol=3e-5)
    assert ((given or 0) * 0.9 < found.lower).all()
    assert (
        (found.lower < found.estimate) & (found.estimate < found.upper) & (found.upper < 1)
    ).all()


def test_means_past_a_value_are_those_of_scipy():
    normal, counts = fitted("z | x ~ normal"), fitted("visits | x ~ poisson")
    laws = stats.norm(normal.predict(NEW)[0], normal.predict(NEW, "scale")[0])
    assert normal.predict(NEW, given=0.9)[0] == pytest.approx(laws.expect(lb=0.9, conditional=True))
    assert normal.predict(NEW, "rmst", 0.4)[0] == pytest.approx(laws.expect(lambda y: min(y, 0.4)))
    law, k = stats.poisson(counts.predict(NEW)[1]), np.arange(60)
    assert counts.predict(NEW, given=2)[1] == pytest.approx(law.pmf(k[3:]) @ k[3:] / law.sf(2))
    assert counts.predict(NEW, "rmst", 3)[1] == pytest.approx(law.pmf(k) @ k.clip(max=3))
    assert counts.predict(NEW, "probabilities", k, given=2).sum(axis=1).tolist() == pytest.approx(
        [1, 1]
    )


def test_given_may_be_a_column_with_gaps():
    results, rows = fitted(TIMED[0]), pd.concat([NEW, NEW]).assign(alive=[0.1, 0.4, np.nan, 0])
    found = results.get_prediction(rows, "survival", 0.8, given="alive").summary_frame()
    alone = [
        results.get_prediction(NEW, "survival", 0.8, given=t).summary_frame() for t in (0.1, 0.4)
    ]
    assert_allclose(found.iloc[:2, 2:], [alone[0].iloc[0, 2:], alone[1].iloc[1, 2:]])
    assert found.estimate.isna().tolist() == [False, False, True, False]
    with pytest.raises(DataError, match=r"given= takes a number or a column.*alive"):
        results.predict(rows, "survival", 0.8, given="alvie")


@pytest.mark.parametrize("formula", TIMED[4:])
@pytest.mark.parametrize("options", [{}, {"given": 0.3}, {"uncertainty": True}])
def test_incidences_rise_and_add_up_with_survival(formula, options):
    results, times = fitted(formula), np.linspace(0, 1.5, 31)
    first, second = (results.predict(NEW, "incidence", times, cause=c, **options) for c in (1, 2))
    assert_allclose(first + second + results.predict(NEW, "survival", times, **options), 1)
    assert (np.diff(first) >= 0).all()
    assert (np.diff(second) >= 0).all()


def test_smooth_incidence_is_the_integral_of_hazard_times_survival():
    results = fitted(TIMED[6])

    def rate(t):
        return (
            results.predict(NEW[:1], "hazard", t, cause=2) * results.predict(NEW[:1], "survival", t)
        )[0]

    expected = integrate.fixed_quad(lambda t: list(map(rate, t)), 0, 1.2, n=30)[0]
    assert results.predict(NEW[:1], at=1.2, cause=2)[0] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("formula", [TIMED[0], TIMED[1], TIMED[4], TIMED[5]])
def test_the_error_of_a_sum_agrees_with_a_rows_own_and_with_the_draws(formula):
    results = fitted(formula)
    fit, rows = results.fitted_model, results._encoder.encode(NEW[1:])
    limit = torch.tensor([[0.8]], dtype=torch.float64)
    value, gradient = total_gradient(fit, rows, lambda c: c.restricted_moment(limit).sum(1))
    error = float(covariance(fit, gradient).sqrt())
    found = results.get_prediction(NEW[1:], "rmst", 0.8).summary_frame(2 * stats.norm.sf(1)).iloc[0]
    assert float(value) == pytest.approx(found.estimate)
    logits = np.log(
        np.array([found.lower, found.upper]) / (0.8 - np.array([found.lower, found.upper]))
    )
    assert np.ptp(logits) / 2 == pytest.approx(
        error * 0.8 / found.estimate / (0.8 - found.estimate)
    )
    grid = torch.linspace(0, 0.8, 400, dtype=torch.float64)[:, None]
    drawn = (-fit.distribution(rows, True).hazards(grid)).exp().mean(1) * 0.8
    assert float(drawn.std()) == pytest.approx(error, rel=0.2)


def test_shared_slopes_of_late_jumps_barely_move_the_limits(monkeypatch):
    formula, rows = "time | x + z ~ coxph", trial(5000)
    exact = drift(formula, rows).fit().get_prediction(NEW, "survival", [0.5, 1.5]).summary_frame()
    monkeypatch.setattr(step_baseline, "_MEANS", 1)
    results = drift(formula, rows).fit()
    assert len(results.fitted_model.family.baseline.slopes) < 2700
    assert_allclose(
        results.get_prediction(NEW, "survival", [0.5, 1.5]).summary_frame(), exact, rtol=1e-4
    )


@pytest.mark.parametrize("term", ["nb(z)", "s(z, by=g)", "nb2(x, z)", "re(site)", "deep(x, z)"])
def test_every_kind_of_term_finds_what_it_does_with_a_smooth_baseline(term):
    rng, rows = np.random.default_rng(1), trial(600).copy()
    effect = rng.normal(size=20)[rows.site] if "site" in term else np.sin(5 * rows.z)
    rows["time"] = rng.exponential(size=600) / np.exp(effect)
    step, smooth = (drift(f"time | {term} ~ {m}", rows).fit() for m in ("coxph", "cox"))
    assert step.converged
    assert np.corrcoef(step.predict(which="location"), effect)[0, 1] > 0.9
    assert np.corrcoef(*(r.predict(which="location") for r in (step, smooth)))[0, 1] > 0.98


def test_many_rows_in_many_strata_are_those_of_statsmodels():
    rng, n = np.random.default_rng(0), 30_000
    pair, x = np.arange(n) // 2, rng.normal(size=n)
    time = rng.exponential(size=n) / np.exp(x / 2 + rng.normal(size=n // 2)[pair])
    rows = pd.DataFrame({"time": time, "x": x, "pair": [f"p{j}" for j in pair]})
    rows["first"] = time == rows.groupby("pair").time.transform("min")
    timed = drift("time | x + strata(pair) ~ coxph", rows).fit()
    matched = drift("first | x + strata(pair) ~ clogit", rows).fit()
    assert_allclose([timed.params, timed.bse], [matched.params, matched.bse], rtol=1e-7)
    few = PHReg(time[:600], x[:600, None], strata=pair[:600]).fit()
    assert_allclose(drift("time | x + strata(pair) ~ coxph", rows[:600]).fit().params, few.params)


def test_only_the_order_of_the_times_matters_and_zero_is_a_time():
    rows = trial().assign(rank=lambda d: d.time.rank() - 1)
    ranked = drift("Surv(rank, event) | x + strata(g) ~ coxph", rows).fit()
    assert_allclose(ranked.params, fitted(TIMED[0]).params, rtol=1e-10)
    assert ranked.nobs == 400


@pytest.mark.parametrize(
    "formula", [*TIMED[:3], *TIMED[4:6], "Causes(time, status) | x ~ finegray(cause=2)"]
)
def test_a_saved_fit_gives_the_same_answers(formula, tmp_path):
    results = fitted(formula)
    results.save(tmp_path / "model")
    results.save(tmp_path / "whole", data=True)
    asked = {"cause": 2} if "Causes" in formula else {"which": "survival"}
    before, bare, whole = (
        r.get_prediction(NEW, at=[0.3, 1], **asked).summary_frame()
        for r in (results, load(tmp_path / "model"), load(tmp_path / "whole"))
    )
    pd.testing.assert_frame_equal(before, whole)
    if "coxph" in formula or "finegray" in formula:  # without its rows a step baseline is rounded
        errors = (before["upper"] - before["lower"]) / 3.92
        assert ((bare["estimate"] - before["estimate"]).abs() < 0.1 * errors).all()
    else:
        pd.testing.assert_frame_equal(before, bare)
    assert str(load(tmp_path / "model").summary()) == str(results.summary())


def test_each_cause_is_the_fit_that_censors_the_others():
    both, alone = (
        fitted("Causes(time, status) | s(x) + g ~ cox"),
        fitted("Surv(time, event) | s(x) + g ~ cox"),
    )
    assert both.params["1:g[T.b]"] == alone.params["g[T.b]"]
    assert both.term_tests().loc["1:s(x)"].equals(alone.term_tests().loc["s(x)"])
    assert both.partial_effect("1:s(x)").equals(alone.partial_effect("s(x)"))
    assert_allclose(both.residuals("martingale")["1"], alone.residuals("martingale"))
    assert_allclose(both.predict(NEW, "location", cause=1), alone.predict(NEW, "location"))
    assert both.loglikeobs().sum() == pytest.approx(both.llf)
    assert both.model.exog_names == list(both.params.index)
    statistic, _, df = fitted(TIMED[5]).compare_lr_test(fitted("Causes(time, status) | 1 ~ cox"))
    assert (statistic > 50, df) == (True, 2)


def test_causes_may_be_words_in_the_second_spelling():
    rows = trial().assign(how=lambda d: d.status.map({0: "alive", 1: "relapse", 2: "death"}))
    results = drift("Causes(time, how, censored='alive') ~ x", rows).fit()
    assert_allclose(results.params[["relapse:x", "death:x"]], fitted(TIMED[5]).params)
    with pytest.raises(DataError, match=r"no cause 'relaps'. Did you mean.*relapse"):
        results.predict(NEW, at=1, cause="relaps")
    with pytest.raises(DataError, match=r"cause that the fit did not see, such as 'moved'"):
        results.loglikeobs(rows.assign(how="moved"))
    with pytest.raises(DataError, match=r"censoring code 0.*'alive'.*censored="):
        drift("Causes(time, how) ~ x", rows)


def test_a_step_baseline_is_cross_validated_without_a_log_score():
    step, smooth = (
        cross_validate(f"Surv(time, event) | x ~ {m}", trial(), 3) for m in ("coxph", "cox")
    )
    assert step.log_score.isna().all()
    assert_allclose(step[["ibs", "concordance"]], smooth[["ibs", "concordance"]], rtol=0.02)
    assert "km" in str(fitted(TIMED[0]).compare("km", cv=2).summary())


@pytest.mark.parametrize(
    ("formula", "error", "message"),
    [
        ("Surv(time, status) | x ~ coxph", DataError, r"Causes\(time, status"),
        ("Surv(time, event) | x ~ finegray(cause=1)", FormulaError, "needs the response Causes"),
        ("Causes(time, status) | x ~ finegray(cause=3)", DataError, "no cause '3'.*takes 1, 2"),
        ("Causes(time, status) | x ~ finegray", ValueError, "must name one of the causes, 1, 2"),
        ("Causes(status, time) | x ~ cox", DataError, "the limit is 20"),
        ("Causes(z, time, status) | x ~ cox", FormulaError, "with entry="),
        ("Causes(time, status) | x ~ polr", FormulaError, "needs a survival model"),
        ("Surv(time, event) | x | z ~ coxph", FormulaError, "no scale part.*Use cox"),
        ("Interval(time, time + 1) | x ~ coxph", FormulaError, "order of the events"),
        ("Surv(time, event) | joint(x) ~ coxph", FormulaError, r"no distribution for joint\(x\)"),
        ("Surv(time, event) | x ~ coxph(ties='exact')", FormulaError, "'efron', 'breslow'"),
        ("event | x + strata(event * 1) ~ clogit", FormulaError, "reads the response"),
        ("event | x + strata(status) ~ clogit", DataError, "No stratum.*both a case and a control"),
    ],
)
def test_what_cannot_be_fitted_is_named(formula, error, message):
    with pytest.raises(error, match=message):
        drift(formula, trial()).fit()


def test_what_a_model_lacks_is_named():
    step, causes = fitted(TIMED[0]), fitted(TIMED[4])
    gray, matched = (
        fitted("Causes(time, status) | x ~ finegray(cause=2)"),
        fitted("event | x + strata(g) ~ clogit"),
    )
    for ask, message in [
        (lambda: step.predict(NEW, "mean"), "rmst"),
        (lambda: step.predict(NEW, "hazard", 1), "use cox"),
        (step.log_score, "no density"),
        (lambda: step.predict(NEW, "incidence", 1), "Only the response Causes"),
        (lambda: step.predict(NEW, "rmst", np.inf), "finite horizon"),
        (lambda: causes.predict(NEW, "incidence", 1), "must name one of the causes"),
        (lambda: causes.predict(NEW, "survival", 1, cause=1), "first event of any cause"),
        (lambda: causes.partial_effect("x"), "names no cause"),
        (lambda: gray.predict(NEW, "survival", 1), "incidence of cause 2 alone"),
        (lambda: gray.predict(NEW, at=1, cause=1), "no cause '1'"),
        (lambda: gray.predict(NEW, at=1, given=0.5), "a hazard for each cause"),
        (lambda: matched.predict(NEW, "mean"), "leaves out each stratum's intercept"),
        (lambda: step.model.fit(method="adam"), "cannot fit coxph"),
    ]:
        with pytest.raises(ValueError, match=message):
            ask()
    assert matched.predict(NEW.assign(g="new")).diff()[1] == pytest.approx(
        1.5 * matched.params["x"]
    )
    assert_allclose(matched.residuals("martingale").groupby(trial().g).sum(), 0, atol=1e-9)


@pytest.mark.parametrize("formula", [TIMED[0], TIMED[2], TIMED[4]])
def test_a_time_past_follow_up_is_named(formula):
    for asked in {"which": "survival", "at": [1, 40]}, {"which": "rmst", "at": 40}:
        with pytest.warns(DataWarning, match="at=40 is past follow-up: follow-up ends at"):
            fitted(formula).predict(NEW, **asked)


@pytest.mark.parametrize("model", ["coxph", "cox"])
def test_a_stratum_without_events_is_named(model):
    rows = trial().assign(g=lambda d: d.g.mask(~d.event & (d.z < 0.1), "quiet"))
    with pytest.warns((DataWarning, UserWarning)) as caught:
        drift(f"Surv(time, event) | x + strata(g) ~ {model}", rows).fit()
    assert any("no event" in str(w.message) and "'quiet'" in str(w.message) for w in caught)


def test_a_column_that_only_follows_time_or_the_stratum_is_dropped():
    rows = trial().assign(
        late=lambda d: d.time > 0.5, start=lambda d: 0.5 * d.late, b=lambda d: d.g == "b"
    )
    with pytest.warns(DataWarning, match="Columns of late, b were dropped"):
        results = drift("Surv(start, time, event) | x + late + b + strata(g) ~ coxph", rows).fit()
    assert results.params.isna().tolist() == [False, True, True]


def test_each_stratum_of_fine_and_gray_has_its_own_censoring():
    rows = trial(3000).copy()
    cut = np.random.default_rng(1).exponential(np.where(rows.g == "a", 20, 0.5))
    rows = rows.assign(status=rows.status * (rows.time < cut), time=np.minimum(rows.time, cut))
    formula = "Causes(time, status) | x{} ~ finegray(cause=1)"
    curves = drift("Causes(time, status) | strata(g) ~ finegray(cause=1)", rows).fit()
    alone = kaplan_meier("Causes(time, status) ~ g", rows).at(1).query("cause == 1").incidence
    assert_allclose(curves.predict(NEW, at=1), alone, atol=0.003)
    # Two copies of a stratum hold twice its information, the censoring curve's share included.
    part = rows[rows.g == "b"]
    twice = drift(formula.format(" + strata(g)"), pd.concat([part, part.assign(g="c")])).fit()
    assert_allclose(twice.bse * 2**0.5, drift(formula.format(""), part).fit().bse)


@pytest.mark.filterwarnings("ignore:The counts are overdispersed")
def test_a_restricted_mean_up_to_the_trials_has_the_limits_of_the_mean():
    results, rows = fitted("Binomial(minimum(visits, 6), 6 + 0 * z) | x ~ logit"), NEW
    asked = [{"which": "rmst", "at": 6}, {"which": "mean"}, {"which": "mean", "given": -1}]
    limits = [results.get_prediction(rows, **each).summary_frame().iloc[:, 2:] for each in asked]
    assert_allclose(limits[1:], [limits[0]] * 2, rtol=0.01)
