"""tweedie, beta, student, gev and betabinomial, against R and against a known truth."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

from drift_formula import DataError, DataWarning, FormulaError, drift

REFERENCES = json.loads((Path(__file__).parent / "distribution_references.json").read_text())
DATA = pd.DataFrame(REFERENCES["data"])
RESPONSES = {
    "tweedie": "cost",
    "beta": "share",
    "betabinomial": "Binomial(hits, trials)",
    "student": "level",
    "gev": "peak",
}


@pytest.mark.parametrize(
    ("formula", "expected"), REFERENCES["fits"].items(), ids=REFERENCES["fits"]
)
def test_a_fit_equals_rs(formula, expected):
    results = drift(formula, DATA).fit()
    assert results.llf == pytest.approx(expected["llf"], abs=1e-3)
    np.testing.assert_allclose((results.params - expected["params"]) / results.bse, 0, atol=0.01)
    if errors := expected.get("bse"):  # R makes no correction for the estimated scale
        np.testing.assert_allclose(results.bse[: len(errors)], errors, rtol=0.02)


@pytest.mark.parametrize("model", RESPONSES)
def test_the_predictive_distribution_agrees_with_its_own_draws(model):
    results = drift(f"{RESPONSES[model]} | x + g ~ {model}", DATA).fit()
    law = results.distribution(DATA.head(2))
    draws, levels = law.rvs((4000, 2), random_state=0), np.array([[0.01], [0.3], [0.6], [0.99]])
    assert (abs(draws.mean(0) - law.mean()) < 4 * law.std() / 4000**0.5).all()
    quantiles = law.ppf(levels)
    assert (law.cdf(quantiles) >= levels - 1e-7).all()
    assert (law.cdf(quantiles - 1e-4) < levels).all()
    assert stats.kstest(results.residuals(), "norm").pvalue > 0.01


@pytest.mark.parametrize("model", ["student", "gev", "tweedie"])
@pytest.mark.parametrize("unit", [1e-6, 1e7])
def test_a_smooth_fit_does_not_depend_on_the_responses_unit(model, unit):
    formula = f"y | s(x) + g | z ~ {model}"
    plain, scaled = (
        drift(formula, DATA.assign(y=k * DATA[RESPONSES[model]])).fit() for k in (1, unit)
    )
    expected = plain.predict(DATA, "quantile", at=0.9)
    np.testing.assert_allclose(scaled.predict(DATA, "quantile", at=0.9) / unit, expected, 0.01)


@pytest.mark.parametrize(
    ("formula", "simpler", "note"),
    [
        ("z | x ~ student", "z | x ~ normal", "fit of normal"),
        ("I(2 + z) | x ~ tweedie", "I(2 + z) | x ~ gamma", None),
        ("exp(x / 2) | z ~ tweedie", "exp(x / 2) | z ~ gamma", "fit of gamma"),
        (
            "Binomial(round(trials / 2), trials) | x ~ betabinomial",
            "Binomial(round(trials / 2), trials) | x ~ logit",
            "fit of logit",
        ),
    ],
)
def test_a_parameter_at_its_boundary_gives_the_simpler_model(formula, simpler, note):
    results, expected = drift(formula, DATA).fit(), drift(simpler, DATA).fit()
    assert results.converged
    assert results.llf >= expected.llf - 0.01
    if note:
        assert results.llf == pytest.approx(expected.llf, abs=0.01)
        assert note in " ".join(str(results.summary()).split())
        np.testing.assert_allclose(results.predict(), expected.predict(), rtol=1e-4)
        np.testing.assert_allclose(results.bse.iloc[1], expected.bse.iloc[1], rtol=0.01)


def test_the_summary_gives_the_power_itself():
    results = drift(formula := "cost | x + g ~ tweedie", DATA).fit()
    power = results.predict(DATA.head(1), "power").item()
    logit = REFERENCES["fits"][formula]["params"][-1]
    assert power == pytest.approx(1.01 + 0.9899 * special.expit(logit), abs=1e-3)
    assert ["power", f"{power:.4f}"] in [x.split()[:2] for x in str(results.summary()).split("\n")]


def test_a_test_of_heavy_tails_allows_for_the_boundary():
    heavy, light = (drift(f"level | x ~ {m}", DATA[:60]).fit() for m in ("student", "normal"))
    statistic, pvalue, df = heavy.compare_lr_test(light)
    assert (df, pvalue) == (1, pytest.approx(stats.chi2.sf(statistic, 1) / 2))


def test_quantiles_need_no_moments():
    rng = np.random.default_rng(0)
    data = DATA.assign(y=DATA["x"] + rng.standard_t(0.7, len(DATA)))
    results = drift("y | x ~ student", data).fit()
    sigma, df = np.exp(results.params[["scale:Intercept", "df:Intercept"]])
    expected = stats.t(df, results.params["Intercept"], sigma).ppf([0.001, 0.4, 0.9])
    found = results.predict({"x": 0.0}, "quantile", at=[0.001, 0.4, 0.9])
    np.testing.assert_allclose(found.iloc[0], expected, rtol=1e-5)
    assert results.params["x"] == pytest.approx(1, abs=0.25)
    assert np.isinf(results.distribution({"x": 0.0}).var()).all()


def test_an_extreme_value_distribution_ends_where_its_shape_says():
    results = drift("low | 1 ~ gev", DATA).fit()
    location, log_sigma, shape = results.params
    law, end = results.distribution(DATA.head(1)), location - np.exp(log_sigma) / shape
    assert law.pdf(end + 0.01) == law.sf(end + 0.01) == 0 < law.sf(end - 0.01)
    assert law.ppf(1 - 1e-12) == pytest.approx(end, abs=0.02)


def test_minima_that_are_taken_for_maxima_get_a_warning_whose_remedy_works():
    with pytest.warns(DataWarning, match="model their negatives"):
        drift("I(-peak) | x ~ gev", DATA).fit()
    assert drift("peak | x ~ gev", DATA).fit().params["shape:Intercept"] > 0


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("I(cost - 1) | x ~ tweedie", r"negative in .*row.*student"),
        ("I(hits / trials) | x ~ beta", r"between 0 and 1 in .*row.*quasibinomial"),
        ("cost | x ~ gamma", r"zero or negative in .*row.*tweedie"),
        ("Binomial(1 * (x > 0), 1 + 0 * trials) | z ~ betabinomial", "one trial.*logit"),
    ],
)
def test_a_response_outside_the_range_is_refused_with_a_family_that_suits(formula, message):
    with pytest.raises(DataError, match=message):
        drift(formula, DATA).fit()


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("hits | x ~ betabinomial", r"needs the response Binomial"),
        ("cost | x ~ tweedie(power=2)", "use gamma"),
        ("cost | x | power = z ~ tweedie(power=1.5)", "not a parameter"),
    ],
)
def test_a_formula_that_does_not_suit_the_family_is_refused(formula, message):
    with pytest.raises(FormulaError, match=message):
        drift(formula, DATA)


@pytest.mark.parametrize(
    ("response", "theirs", "ours"),
    [("level", "gaussian", "normal"), ("I(cost > 0)", "binomial", "logit")],
)
def test_rs_names_are_accepted(response, theirs, ours):
    expected = drift(f"{response} | x ~ {ours}", DATA).fit().params
    assert drift(f"{response} | x ~ {theirs}", DATA).fit().params.equals(expected)
    assert drift(f"{response} ~ x", DATA, family=f"{theirs}()").fit().params.equals(expected)
