"""Hurdle models: their fits against R's, their distributions against scipy's, and hard data."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import special, stats

from drift_formula import ConvergenceWarning, DataError, DataWarning, FormulaError, drift
from drift_formula.distributions.negative_binomial import NegativeBinomial
from drift_formula.distributions.support import Counts
from drift_formula.engine.device import real
from drift_formula.families.parametric.likelihood import ParametricLikelihood
from drift_formula.families.zeros.likelihood import ZeroTruncatedLikelihood

REFERENCES = json.loads((Path(__file__).parent / "hurdle_references.json").read_text())
DATA = pd.DataFrame(REFERENCES["data"])
RESPONSES = {"poisson": "visits", "negbin": "visits"} | dict.fromkeys(
    ["gamma", "lognormal", "drift"], "cost"
)

pytestmark = pytest.mark.filterwarnings("ignore:The (counts|responses) are overdispersed")


def hurdle(name, terms="x | zero = z", data=DATA, **options):
    return drift(f"{RESPONSES[name]} | {terms} ~ {name}(zero='hurdle')", data).fit(**options)


@pytest.mark.parametrize("formula", REFERENCES["fits"])
def test_a_fit_by_maximum_likelihood_equals_rs(formula):
    results, expected = drift(formula, DATA).fit(reml=False), REFERENCES["fits"][formula]
    llf = results.marginal_llf if "(1 |" in formula else results.llf
    assert llf == pytest.approx(expected["llf"], abs=1e-4)
    assert_allclose((results.params - expected["params"]) / results.bse, 0, atol=2e-3)
    if "mean" in expected:
        assert_allclose(results.predict(DATA.head()), expected["mean"], rtol=1e-5)
    if "probabilities" in expected:
        assert_allclose(results.bse, expected["bse"], rtol=1e-4)
        found = results.predict(DATA.head(), "probabilities", [0, 1, 2, 3])
        assert_allclose(found, expected["probabilities"], rtol=1e-5)


@pytest.mark.parametrize("name", ["gamma", "lognormal", "drift"])
def test_amounts_have_the_two_fits_of_their_parts(name):
    both, rows = hurdle(name, "x + g | zero = z", reml=False), DATA.head()
    plain = "lognormal(flow='nn')" if name == "drift" else name
    positive = drift(f"cost | x + g ~ {plain}", DATA.query("cost > 0"))
    positive, zero = positive.fit(reml=False), drift("I(cost == 0) | z ~ logit", DATA).fit()
    assert both.llf == pytest.approx(positive.llf + zero.llf, abs=0.01)
    assert_allclose(both.ratios("zero"), zero.ratios(), rtol=1e-4)
    share = zero.predict(rows)
    assert_allclose(both.predict(rows, "zero"), share, rtol=1e-5)
    assert_allclose(both.predict(rows), (1 - share) * positive.predict(rows), rtol=1e-3)
    assert_allclose(
        both.predict(rows, "cdf", 80), share + (1 - share) * positive.predict(rows, "cdf", 80), 1e-3
    )


@pytest.mark.parametrize(
    ("name", "uncertainty"), [*((name, False) for name in RESPONSES), ("lognormal", True)]
)
def test_the_distribution_agrees_with_its_quantiles(name, uncertainty):
    results = hurdle(name)
    law, levels = results.distribution(DATA.head(2), uncertainty), (np.arange(200) + 0.5) / 200
    y, mass = law.ppf(levels[:, None]), law.cdf(0)
    assert_allclose(law.pdf(0), mass)
    assert ((y == 0) == (levels[:, None] <= mass)).all() and (law.cdf(-1) == 0).all()
    assert (law.cdf(y) >= levels[:, None] - 1e-6).all()
    assert (law.cdf(y - 1e-3) <= levels[:, None] + 1e-6).all()
    assert_allclose(law.mean(), y.mean(0), rtol=0.05)
    top = float(y[150].max())
    restricted = results.predict(DATA.head(2), "rmst", top, uncertainty=uncertainty)
    assert_allclose(restricted, y.clip(max=top).mean(0), rtol=0.01)


@pytest.mark.parametrize("name", ["negbin", "gamma", "drift"])
def test_residuals_are_randomised_at_zero(name):
    results, zero = hurdle(name), DATA[RESPONSES[name]] == 0
    residuals, deviance = results.residuals("quantile"), results.residuals("deviance")
    assert stats.kstest(residuals, "norm").pvalue > 0.01
    assert (special.ndtr(residuals) <= results.predict(which="zero"))[zero].all()
    assert_allclose(deviance[zero], -np.sqrt(-2 * np.log(results.predict(which="zero")[zero])))
    assert np.isfinite(deviance).all()


@settings(max_examples=25, derandomize=True, deadline=None)
@given(location=st.floats(-4, 3), scale=st.floats(-4, 2))
def test_a_truncated_count_has_the_information_of_its_scores(location, scale):
    y, formulas = real(np.arange(1.0, 4000)), NegativeBinomial()
    counts = ParametricLikelihood(formulas, Counts(1.0), y, y, formulas.log_constant(y, y))
    eta = {"location": location + 0 * y, "scale": scale + 0 * y}
    logs, scores, information, _ = ZeroTruncatedLikelihood(formulas, counts).derivatives(eta)
    law = stats.nbinom(np.exp(-scale), special.expit(-location - scale))
    assert_allclose(logs[:20], law.logpmf(y[:20]) - law.logsf(0), rtol=1e-7)
    for (a, b), found in information.items():
        exact = float(logs.exp() @ (scores[a] * scores[b]))
        assert float(found[0]) == pytest.approx(exact, rel=1e-5 if a == "location" else 1.0)
    matrix = [[information[tuple(sorted((a, b)))][0] for a in eta] for b in eta]
    assert torch.linalg.eigvalsh(real(matrix)).min() > -1e-12


@pytest.mark.parametrize(("name", "zero"), [("lognormal", "hurdle"), ("poisson", "inflated")])
def test_the_probability_of_a_zero_is_averaged_over_a_new_groups_effect(name, zero):
    formula = f"{RESPONSES[name]} | x | zero = z + (1 | h) ~ {name}(zero='{zero}')"
    results = drift(formula, DATA).fit()
    odds = results.params["zero:Intercept"] + 0.5 * results.params["zero:z"]
    expected = stats.norm(odds, results.random_sd.iloc[0]).expect(special.expit)
    new = pd.DataFrame({"x": [0.0], "z": [0.5], "h": [1]})
    found = results.get_prediction(new, "zero", marginal=True).summary_frame().iloc[0]
    assert found["estimate"] == pytest.approx(expected, rel=1e-6) != special.expit(odds)
    assert 0 < found["lower"] < found["estimate"] < found["upper"] < 1


def test_a_contrast_of_the_zeros_is_that_of_a_logistic_regression():
    found = hurdle("gamma", "x | zero = z + g").contrast("g", "zero")
    expected = drift("I(cost == 0) | z + g ~ logit", DATA).fit().contrast("g")
    assert_allclose(found[["estimate", "se"]], expected[["estimate", "se"]], rtol=1e-4)


def test_likelihood_ratios_know_which_models_are_nested():
    full, poisson = hurdle("negbin"), hurdle("poisson")
    statistic, pvalue, df = full.compare_lr_test(poisson)
    assert (df, pvalue) == (1, pytest.approx(stats.chi2.sf(statistic, 1) / 2))
    assert full.compare_lr_test(hurdle("negbin", "x"))[2] == 1
    assert hurdle("gamma").compare_lr_test(hurdle("gamma", "1"))[2] == 2
    for other in "negbin", "negbin(zero='inflated')":
        with pytest.raises(ValueError, match="same model"):
            full.compare_lr_test(drift(f"visits | 1 ~ {other}", DATA).fit())
    with pytest.raises(ValueError, match="same model"):
        hurdle("lognormal").compare_lr_test(hurdle("gamma", "1"))


@pytest.mark.parametrize("name", RESPONSES)
def test_without_zeros_the_fit_is_the_simpler_model_and_says_so(name):
    results = hurdle(name, data=DATA[DATA[RESPONSES[name]] > 0])
    assert results.converged and "The response has no zeros" in str(results.summary())
    assert results.params["x"] == pytest.approx(hurdle(name).params["x"], rel=1e-3)


@pytest.mark.parametrize("cov_type", ["nonrobust", "HC0"])
def test_an_endless_dispersion_gives_the_logarithmic_series(cov_type):
    rng = np.random.default_rng(0)
    x = rng.normal(size=600)
    skewed = rng.logseries(special.expit(1 + 0.5 * x + 0.7 * rng.normal(size=600)))
    data = pd.DataFrame({"x": x, "visits": skewed * (rng.random(600) < 0.6)})
    results = hurdle("negbin", "x", data, cov_type=cov_type)
    assert results.converged and "logarithmic series" in " ".join(str(results.summary()).split())
    b = results.params
    law = stats.logser(special.expit(b["Intercept"] + b["scale:Intercept"] + b["x"] * x))
    expected = law.logpmf(data["visits"]) + special.log_expit(-b["zero:Intercept"])
    assert_allclose(results.loglikeobs()[data["visits"] > 0], expected[data["visits"] > 0], 1e-6)
    slope = results.contrast("x").iloc[0]
    assert slope["estimate"] / slope["se"] == pytest.approx(results.tvalues["x"], rel=0.15)
    band = results.get_prediction(data.head(1)).summary_frame().iloc[0]
    assert 1.1 < band["upper"] / band["lower"] < 1.5


@pytest.mark.parametrize("name", ["negbin", "drift"])
def test_a_level_of_only_zeros_has_no_effect_on_the_positive_values(name):
    data = DATA.assign(**{RESPONSES[name]: DATA[RESPONSES[name]] * (DATA["g"] != "c")})
    with pytest.warns((DataWarning, ConvergenceWarning)) as caught:
        results = hurdle(name, "x + g | zero = g", data)
    assert any("0 throughout a level of g" in str(each.message) for each in caught)
    expected = hurdle(name, "x + g", data.query("g != 'c'")).params[["x", "g[T.b]"]]
    assert_allclose(results.params[expected.index], expected, rtol=0.02)
    assert np.isnan(results.params["g[T.c]"])


def test_zero_inflation_takes_a_level_of_only_zeros_for_extra_zeros():
    data = DATA.assign(visits=DATA["visits"] * (DATA["g"] != "c"))
    with pytest.warns(DataWarning, match="0 throughout a level of g"):
        results = drift("visits | x + g | zero = g ~ poisson(zero='inflated')", data).fit()
    assert results.converged and np.isnan(results.params["g[T.c]"])
    with pytest.warns(DataWarning, match="their location depends on columns that were dropped"):
        assert results.predict()[data["g"] == "c"].max() < 0.1


@pytest.mark.parametrize("name", ["gamma", "drift"])
def test_amounts_are_compared_with_a_baseline_that_has_zeros(name):
    table = hurdle(name, "x").compare(test=DATA).table
    expected = drift("cost | x ~ tweedie", DATA).fit().log_score()
    assert table.loc["gam", "log_score"] == pytest.approx(expected, abs=1e-4)
    assert "hurdle" in table.loc["gam", "omits"]


@pytest.mark.parametrize(
    ("formula", "error", "message"),
    [
        ("I(cost - 5) | x ~ drift(zero='hurdle')", DataError, "negative in rows 1, 2.*normal"),
        ("I(0 * cost) | x ~ gamma(zero='hurdle')", DataError, "0 in each"),
        ("minimum(visits, 1) | x ~ negbin(zero='hurdle')", DataError, "logit"),
        ("I(3 * (cost > 0)) | x ~ lognormal(zero='hurdle')", DataError, "is 3.*logit"),
        ("cost | x ~ poisson(zero='hurdle')", DataError, 'not a count.*gamma.zero="hurdle"'),
        ("cost | x ~ lognormal", DataError, 'is zero in rows.*lognormal.zero="hurdle".*tweedie'),
        ("cost | x ~ gamma(zero='inflated')", FormulaError, 'gamma.zero="hurdle"'),
        ("cost | x | zero = z ~ drift", FormulaError, 'drift.zero="hurdle"'),
        ("cost | x ~ drift(zero='hurdle', support=(0, None))", FormulaError, "Leave out support"),
        ("Surv(cost, x > 0) | z ~ drift(zero='hurdle')", FormulaError, "censored.*support"),
        ("cost | varying(x) ~ drift(zero='hurdle')", FormulaError, "joint"),
    ],
)
def test_what_does_not_suit_is_refused_with_a_remedy(formula, error, message):
    with pytest.raises(error, match=message):
        drift(formula, DATA)


def test_a_density_fitted_to_zeros_is_sent_to_the_hurdle():
    with pytest.warns(DataWarning, match='point mass.*drift.zero="hurdle". or tweedie'):
        drift("cost | x ~ drift", DATA).fit()


def test_the_summary_counts_the_zeros_and_gives_both_ratios_intervals():
    results = hurdle("gamma")
    lines = {line.split()[0]: line.split() for line in str(results.summary()).splitlines() if line}
    assert lines["Zeros:"][1] == str((DATA["cost"] == 0).sum())
    for ratios in results.ratios(), results.ratios("zero"):
        assert_allclose(np.array(lines[ratios.index[0]][-3:], float), ratios.iloc[0], atol=1e-4)
