"""Ordinary ways to write weights, shares, powers and times give R's fits."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from drift_formula import DataError, DataWarning, drift, kaplan_meier, load

R = json.loads(Path(__file__).with_name("everyday_references.json").read_text())
PRECISION = {"weights": "w", "weight_type": "precision"}
AT = R["at"]


@pytest.fixture
def rows():
    """The times less 60 are left as floating-point arithmetic gives them."""
    rows = pd.DataFrame(R["rows"])
    times = {"start": rows.age - 60, "stop": rows.age + rows.time - 60}
    return rows.assign(event=rows.status > 0, share=rows.hits / rows.trials, **times)


def assert_same_fit(results, theirs, rtol=1e-6):
    count = np.size(theirs["params"])
    assert_allclose(results.params[:count], theirs["params"], rtol=rtol)
    assert_allclose(results.bse[:count], theirs["bse"], rtol=rtol)


def test_precision_weights_equal_lm(rows):
    model, theirs = drift("y | x ~ normal", rows, **PRECISION), R["lm"]
    results = model.fit(reml=False)
    assert_same_fit(results, theirs)
    assert results.nobs == len(rows)
    for name in ("llf", "aic", "bic"):
        assert getattr(results, name) == pytest.approx(theirs[name])
    assert np.exp(results.params["scale:Intercept"]) == pytest.approx(theirs["sigma"])
    assert_allclose(results.residuals("pearson")[:5] * theirs["sigma"], theirs["pearson"], 1e-6)
    assert_allclose(model.fit(cov_type="HC0").bse[:2], theirs["hc0"], rtol=1e-6)
    constant = drift("y | 1 ~ normal", rows, **PRECISION).fit()
    assert results.compare_lr_test(constant)[0] == pytest.approx(theirs["ratio"])


def test_precision_weights_of_lognormal_are_those_of_the_log(rows):
    results = drift("time | x ~ lognormal", rows, **PRECISION).fit()
    assert_allclose(results.params[:2], R["logged"], rtol=1e-6)


@pytest.mark.parametrize(("term", "name"), [("(1 | g)", "intercepts"), ("(x | g)", "slopes")])
def test_precision_weights_equal_lmer(rows, term, name):
    results = drift(f"y | x + {term} ~ normal", rows, **PRECISION).fit(reml=False)
    theirs = R[name]
    assert_same_fit(results, theirs, rtol=1e-4)
    assert results.marginal_llf == pytest.approx(theirs["llf"])
    assert np.exp(results.params["scale:Intercept"]) == pytest.approx(theirs["sigma"], rel=1e-4)
    assert_allclose(results.predict()[:5], theirs["fitted"], atol=1e-4)


@pytest.mark.parametrize("share", ["share", "I(hits / trials)", "narrow"])
def test_a_share_with_its_trials_as_weights_is_binomial(rows, share):
    rows["narrow"] = rows.share.astype("float32")
    results = drift(f"{share} | x ~ logit", rows, weights="trials").fit()
    assert_same_fit(results, R["shares"])
    assert results.aic == pytest.approx(R["shares"]["aic"])
    assert_allclose(results.predict(rows[["x"]][:5]), R["shares"]["fitted"], rtol=1e-6)
    assert "read as the trials of Binomial(" in " ".join(results.summary().extra_txt.split())


@pytest.mark.parametrize("weights", [None, "trials"])
def test_a_rounded_share_is_refused_with_a_response_that_works(rows, weights):
    rows = rows.assign(share=rows.share.round(2), n=rows.trials)
    with pytest.raises(DataError, match="holds proportions") as caught:
        drift("share | x ~ logit", rows, weights=weights)
    advice = "Binomial(round((share) * n), n)"
    assert advice in str(caught.value)
    assert_same_fit(drift(f"{advice} | x ~ logit", rows).fit(), R["shares"])


@pytest.mark.parametrize("code", [-1, 9, "not asked"])
def test_codes_outside_a_subpopulation_are_ignored(rows, code):
    inside = rows.g > 4
    answers = [value if asked else code for value, asked in zip(rows.answer, inside, strict=True)]
    rows = rows.assign(answer=answers, w=rows.w * inside)
    model = drift("answer ~ x", rows, weights="w", weight_type="sampling")
    assert_same_fit(model.fit(cov_type="cluster", groups="g", use_correction=False), R["domain"])


@pytest.mark.parametrize(
    "terms",
    [
        "poly(year, 3, raw=True)",
        "poly(year, degree=2, raw=True) + I(year**3)",
        "year + I(year * year) + I(year * year * year)",
        "year + square(year) + np.power(year, 3)",
    ],
)
def test_raw_powers_of_a_year_give_the_fit_of_orthogonal_ones(rows, terms):
    results = drift(f"y | x + {terms} ~ normal", rows).fit()
    assert results.params.notna().all()
    assert results.params["x"] == pytest.approx(R["cubic"])


def test_coxph_takes_negative_entry_times(rows, tmp_path):
    results, theirs = drift("Surv(start, stop, event) | x ~ coxph", rows).fit(), R["late"]
    assert_same_fit(results, theirs)
    assert_allclose(results.residuals("martingale")[:8], theirs["martingale"], atol=1e-6)
    results.save(tmp_path / "late.drift", data=True)
    for each in results, load(tmp_path / "late.drift"):
        assert_allclose(each.predict({"x": 0.5}, "survival", AT).iloc[0], theirs["survival"], 1e-6)


def test_an_entry_at_zero_is_late_where_times_are_negative(rows):
    results = drift("Surv(start, stop, event) | x ~ coxph", rows).fit()
    new = {"x": 0.5, "start": 0, "stop": AT[-1], "event": False}
    *_, at_zero, at_end = R["late"]["survival"]
    assert results.residuals("martingale", new).item() == pytest.approx(np.log(at_end / at_zero))


def test_coxph_predicts_before_time_zero(rows):
    results, theirs = drift("Surv(stop, event) | x ~ coxph", rows).fit(), R["plain"]
    assert_same_fit(results, theirs)
    row = {"x": 0.5}
    assert_allclose(results.predict(row, "survival", AT).iloc[0], theirs["survival"], rtol=1e-6)
    assert results.predict(row, "quantile", 0.25).item() == pytest.approx(theirs["quartile"])
    band = results.get_prediction(row, "rmst", 5).summary_frame().iloc[0]
    assert band["lower"] < band["estimate"] == pytest.approx(theirs["rmst"])
    assert results.predict(row, "quantile", 0.25, uncertainty=True).item() < 0
    validated = results.validate(rows, at=-2.5).table["estimate"]
    assert validated["concordance"] == pytest.approx(theirs["concordance"])


def test_comparison_with_a_curve_does_not_depend_on_the_zero_of_time(rows):
    scores = []
    for shift in 0, 60:
        moved = rows.assign(start=rows.start + shift, stop=rows.stop + shift)
        results = drift("Surv(start, stop, event) | x ~ coxph", moved).fit()
        scores.append(results.compare("km", test=moved, at=np.add(AT, shift)).brier)
    assert_allclose(*scores, rtol=1e-6)


def test_kaplan_meier_takes_negative_times(rows):
    found = kaplan_meier("Surv(stop, event) ~ 1", rows).at(AT)
    for name, theirs in R["steps"].items():
        assert_allclose(found[name], theirs, rtol=1e-6)
    late = kaplan_meier("Surv(start, stop, event) ~ 1", rows)
    assert_allclose(late.at(AT)["survival"], R["entered"], rtol=1e-6)
    given = kaplan_meier("Surv(start, stop, event) ~ 1", rows, given=AT[1]).at(AT[1:])
    assert_allclose(given["survival"], np.divide(R["entered"][1:], R["entered"][1]), rtol=1e-6)


@pytest.mark.parametrize("model", ["finegray(cause=1)", "coxph"])
def test_incidence_does_not_depend_on_the_zero_of_time(rows, model):
    formula = f"Causes(stop, status) | x ~ {model}"
    rows.loc[rows.status == 1, "stop"] += 10 * (model == "coxph")  # one cause stays after 0
    ours, moved = (drift(formula, d).fit() for d in (rows, rows.assign(stop=rows.stop + 60)))
    if model != "coxph":
        assert_same_fit(ours, R["finegray"], rtol=1e-5)
    for cause in (1, 2)[: 1 + (model == "coxph")]:
        a, b = (
            results.predict(rows[:3], "incidence", np.add(AT, shift), cause=cause)
            for results, shift in ((ours, 0), (moved, 60))
        )
        assert_allclose(a, b, atol=1e-9)
    if model == "coxph":
        a, b = (each.predict(rows[:3], "quantile", 0.1) for each in (ours, moved))
        assert_allclose(a + 60, b)


def test_a_few_negative_times_look_like_codes(rows):
    rows.loc[[3, 7], "time"] = -9
    with pytest.warns(DataWarning, match="negative time in rows 4, 8.*set it to NaN"):
        drift("Surv(time, event) | x ~ coxph", rows)
    with pytest.warns(DataWarning, match="negative time in rows 4, 8"):
        kaplan_meier("Surv(time, event) ~ 1", rows)
    assert drift("Surv(time, event) | x ~ coxph", rows.replace(-9, np.nan)).fit().nobs == 118
    with pytest.raises(DataError, match=r"is negative.*use coxph"):
        drift("Surv(time, event) | x ~ weibull", rows)


def test_a_declared_level_of_censoring_need_not_occur(rows):
    rows = rows[rows.event].assign(why=lambda d: np.where(d.status == 1, "cured", "died"))
    formula = "Causes(time, why, censored='waiting') ~ arm"
    with pytest.raises(DataError, match="Categorical whose categories include 'waiting'"):
        kaplan_meier(formula, rows)
    rows["why"] = pd.Categorical(rows.why, ["waiting", "cured", "died"])
    assert_allclose(kaplan_meier(formula, rows).gray["statistic"], R["gray"], rtol=1e-6)
