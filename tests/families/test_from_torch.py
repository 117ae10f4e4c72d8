"""Families made from torch distributions, against scipy and the built-in families."""

import pickle

import dask.dataframe as dd
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from scipy import special, stats
from torch import distributions

from drift_formula import DataError, FormulaError, cross_validate, drift, family, load
from drift_formula.sklearn import DriftRegressor

LOCATION_SCALE = {"loc": "identity", "scale": "log"}
GUMBEL = family(distributions.Gumbel, **LOCATION_SCALE)
POISSON = family(distributions.Poisson, rate="log")


class Logistic(distributions.Distribution):
    """All that a user's class must have."""

    support = distributions.constraints.real

    def __init__(self, loc, scale):
        self.loc, self.scale = loc, scale
        super().__init__(loc.shape, validate_args=False)

    def log_prob(self, y):
        z = (y - self.loc) / self.scale
        return -z - 2 * torch.nn.functional.softplus(-z) - self.scale.log()


class PositivePoisson(distributions.Poisson):
    support = distributions.constraints.positive_integer

    def log_prob(self, y):
        return super().log_prob(y) - (-(-self.rate).expm1()).log()


@pytest.fixture(scope="module")
def data():
    rng, n = np.random.default_rng(0), 300
    rows = pd.DataFrame({"x": rng.normal(size=n), "z": rng.random(n), "h": np.arange(n) % 15})
    eta = 0.5 * rows.x + 0.5 * np.sin(6 * rows.z) + 0.4 * rng.normal(size=15)[rows.h]
    return rows.assign(
        y=100 + 10 * (eta + rng.gumbel(size=n)),
        count=rng.poisson(np.exp(1 + eta)),
        share=rng.beta(2 * np.exp(eta), 3),
    )


@pytest.fixture(scope="module")
def gumbel(data):
    return drift("y ~ x + s(z) | x", data, family=GUMBEL).fit()


@pytest.mark.parametrize(
    ("kind", "links", "law", "fixed"),
    [
        ("Gumbel", LOCATION_SCALE, stats.gumbel_r, {}),
        ("Cauchy", LOCATION_SCALE, stats.cauchy, {}),
        ("StudentT", {"df": 4} | LOCATION_SCALE, stats.t, {"fdf": 4}),
        ("Weibull", {"scale": "log", "concentration": "log"}, stats.weibull_min, {"floc": 0}),
        ("Gamma", {"rate": "log", "concentration": "log"}, stats.gamma, {"floc": 0}),
    ],
)
def test_a_fit_without_terms_is_scipys(data, kind, links, law, fixed):
    made, y = family(getattr(distributions, kind), **links), data.y
    results, expected = drift("y ~ 1", data, family=made).fit(), law(*law.fit(y, **fixed))
    assert results.llf == pytest.approx(expected.logpdf(y).sum(), abs=1e-4)
    assert_allclose(results.loglikeobs(), expected.logpdf(y), atol=1e-3)
    if kind != "StudentT":
        quantiles = results.predict(data.head(1), "quantile", [0.01, 0.5, 0.99])
        assert_allclose(quantiles.iloc[0], expected.ppf([0.01, 0.5, 0.99]), rtol=1e-3)


@pytest.mark.parametrize(
    ("made", "name", "formula"),
    [
        (family(distributions.Normal, **LOCATION_SCALE), "normal", "y ~ x + z | x"),
        (family(distributions.StudentT, **LOCATION_SCALE, df="log"), "student", "y ~ x | z"),
        (POISSON, "poisson", "count ~ x + s(z) + offset(z)"),
        (POISSON, "poisson", "count ~ x + (1 | h)"),
    ],
)
@pytest.mark.filterwarnings("ignore:The counts are overdispersed")
def test_it_equals_the_built_in_family(data, made, name, formula):
    ours, expected = (drift(formula, data, family=each).fit() for each in (made, name))
    assert ours.llf == pytest.approx(expected.llf, abs=0.01)
    assert ((ours.params - expected.params).abs() < 0.01 * expected.bse).all()
    assert_allclose(ours.bse, expected.bse, rtol=0.01)
    assert_allclose(ours.residuals("pearson"), expected.residuals("pearson"), atol=0.005)
    assert_allclose(ours.residuals("deviance"), expected.residuals("deviance"), atol=0.005)


def test_a_fixed_number_of_trials_gives_logistic_regression(data):
    successes = np.random.default_rng(1).binomial(4, special.expit(data.x))
    rows, made = data.assign(k=successes, n=4), distributions.Binomial
    ours = drift("k ~ x", rows, family=family(made, probs="logit", total_count=4)).fit()
    expected = drift("Binomial(k, n) ~ x", rows).fit()
    assert_allclose(ours.ratios(), expected.ratios(), rtol=1e-4)
    assert_allclose(ours.predict(), 4 * expected.predict(), rtol=1e-4)


@pytest.mark.parametrize("unit", [1e-8, 1e8])
def test_the_unit_of_the_response_does_not_matter(data, gumbel, unit):
    scaled = drift("y ~ x + s(z) | x", data.assign(y=unit * data.y), family=GUMBEL).fit()
    assert_allclose(scaled.predict() / unit, gumbel.predict(), rtol=1e-5)
    assert scaled.edf == pytest.approx(gumbel.edf, abs=0.01)


def test_tails_in_which_the_class_overflows_do_not_stop_a_fit(data):
    made = family(distributions.Kumaraswamy, concentration1="log", concentration0="log")
    results = drift("share ~ x + s(z) | concentration0 = x", data, family=made).fit()
    assert results.converged and results.pvalues["concentration0:x"] > 0.01
    assert results.term_tests().loc["s(z)", "pvalue"] < 0.001


def test_predictions_are_those_of_the_distribution(data, gumbel):
    law = stats.gumbel_r(gumbel.predict(which="location"), gumbel.predict(which="scale"))
    assert_allclose(gumbel.predict(), law.mean())
    assert_allclose(gumbel.distribution().std(), law.std())
    assert_allclose(gumbel.residuals(), special.ndtri(law.cdf(data.y)), atol=1e-6)
    # Where torch's 1 - cdf is 0.
    assert_allclose(gumbel.distribution().logsf(900.0), law.logsf(900.0), rtol=1e-4)


def test_it_is_summarised_plotted_and_compared(data, gumbel):
    text = " ".join(str(gumbel.summary()).split())
    assert "family(Gumbel) (identity link for loc, log link for scale)" in text
    assert gumbel.compare_lr_test(drift("y ~ x", data, family=GUMBEL).fit())[1] < 0.01
    table = gumbel.compare(test=data, progress=False).table
    assert_allclose(table.loc["gam", "crps"], table.loc["drift", "crps"], rtol=0.02)
    assert gumbel.plot_effects().axes and gumbel.plot_distribution().axes
    plt.close("all")


def test_a_dask_frame_gives_the_same_fit(data, gumbel):
    results = drift("y ~ x + s(z) | x", dd.from_pandas(data, 2), family=GUMBEL).fit()
    assert_allclose(results.params, gumbel.params, rtol=1e-4)


def test_load_needs_the_same_family(data, gumbel, tmp_path):
    gumbel.save(path := tmp_path / "model.drift")
    loaded = load(path, family=family(distributions.Gumbel, loc="identity", scale="log"))
    assert loaded.predict(data, "median").equals(gumbel.predict(data, "median"))
    assert pickle.loads(pickle.dumps(gumbel)).params.equals(gumbel.params)
    for other in (None, family(distributions.Normal, **LOCATION_SCALE)):
        with pytest.raises(FormulaError, match=r"family\(Gumbel, loc='identity', scale='log'\)"):
            load(path, family=other)


def test_without_a_cdf_it_keeps_the_scores_that_need_none(data):
    results = drift("count ~ x", data, family=POISSON).fit()
    for ask in (
        results.distribution,
        lambda: results.predict(which="median"),
        lambda: results.residuals("quantile"),
    ):
        with pytest.raises(ValueError, match="Poisson has no cdf"):
            ask()
    with pytest.warns(UserWarning, match="overdispersed"):
        expected = cross_validate("count ~ x", data, family="poisson", cv=2)
    scores = cross_validate("count ~ x", data, family=POISSON, cv=2)
    assert "crps" not in scores
    assert_allclose(scores[["log_score", "rmse"]], expected[["log_score", "rmse"]], rtol=1e-5)


def test_a_class_needs_only_a_log_density(data):
    made = family(Logistic, **LOCATION_SCALE)
    results = drift("y ~ 1", data, family=made).fit()
    assert results.predict().iloc[0] == pytest.approx(stats.logistic.fit(data.y)[0], abs=1e-3)
    table = results.compare(test=data, progress=False).table
    assert "rmse" not in table
    assert_allclose(table["log_score"], results.log_score())
    for ask in (lambda: results.predict(which="mean"), lambda: results.residuals("pearson")):
        with pytest.raises(ValueError, match="Logistic has no finite mean"):
            ask()
    regressor = pickle.loads(pickle.dumps(DriftRegressor("y ~ 1", family=made).fit(data)))
    assert regressor.score(data) == pytest.approx(results.log_score())


def test_counts_may_start_at_one(data):
    made, positive = family(PositivePoisson, rate="log"), data[data["count"] > 0]
    results = drift("count ~ x + s(z)", positive, family=made).fit()
    assert results.predict(positive, "probabilities", 0).eq(0).all()
    with pytest.warns(UserWarning, match="overdispersed"):
        hurdle = drift("count | x + s(z) ~ poisson(zero='hurdle')", data).fit()
    assert results.params["x"] == pytest.approx(hurdle.params["x"], abs=0.1 * hurdle.bse["x"])


@pytest.mark.parametrize(
    ("made", "y", "message"),
    [
        (family(distributions.Exponential, rate="log"), [1, 2, -1, 3], "zero or negative in row 3"),
        (POISSON, [1, 2, 0.5, 3], "not a count .* row 3"),
        (family(distributions.Bernoulli, probs="logit"), [1, 0, 2, 1], "not from 0 to 1 in row 3"),
        (family(PositivePoisson, rate="log"), [1, 2, 0, 3], "below 1 in row 3"),
    ],
)
def test_a_response_outside_the_support_names_its_rows(made, y, message):
    with pytest.raises(DataError, match=message):
        drift("y ~ 1", {"y": y}, family=made)


@pytest.mark.parametrize(
    ("kind", "arguments", "message"),
    [
        (stats.norm, LOCATION_SCALE, "takes a class of torch.distributions"),
        (distributions.Normal, {}, "Give a link"),
        (distributions.Normal, {"loc": "identity"}, "Its arguments are loc, scale"),
        (distributions.Normal, {"loc": "identity", "scale": "exp"}, "one of identity, log, logit"),
        (distributions.Normal, {"loc": "identity", "scale": "identity"}, "Use 'log'"),
        (distributions.Normal, {"loc": "identity", "scale": -1}, "leaves the range"),
        (distributions.Uniform, {"low": 0, "high": "log"}, "support of Uniform moves"),
        (distributions.Pareto, {"alpha": "log", "scale": 2}, "runs from 2 to inf"),
        (distributions.Categorical, {"logits": "identity"}, "use multinomial"),
    ],
)
def test_what_cannot_be_a_family_is_refused(kind, arguments, message):
    with pytest.raises(FormulaError, match=message):
        family(kind, **arguments)


def test_a_density_with_a_kink_is_refused(data):
    with pytest.raises(FormulaError, match="no curvature"):
        drift("y ~ x", data, family=family(distributions.Laplace, **LOCATION_SCALE)).fit()
