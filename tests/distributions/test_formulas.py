"""Each distribution's formulas agree with scipy, with each other, and with derived derivatives."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

from drift_formula.distributions.beta import Beta
from drift_formula.distributions.beta_binomial import BetaBinomial
from drift_formula.distributions.binomial import Binomial
from drift_formula.distributions.extreme_value import ExtremeValue
from drift_formula.distributions.gamma import Gamma
from drift_formula.distributions.negative_binomial import NegativeBinomial
from drift_formula.distributions.parametric import derived_information
from drift_formula.distributions.poisson import Poisson
from drift_formula.distributions.student import Student
from drift_formula.distributions.support import Counts, Positive
from drift_formula.engine.differentiation import row_scores
from drift_formula.families.parametric.likelihood import ParametricLikelihood
from drift_formula.families.zeros.likelihood import ZeroInflatedLikelihood

TRIALS = 12
SCIPY = {
    Poisson(): lambda mu, s: stats.poisson(np.exp(mu)),
    NegativeBinomial(): lambda mu, s: stats.nbinom(np.exp(-s), special.expit(-mu - s)),
    Binomial("logistic"): lambda mu, s: stats.binom(TRIALS, special.expit(mu / np.exp(s))),
    Binomial("normal"): lambda mu, s: stats.binom(TRIALS, special.ndtr(mu / np.exp(s))),
    Gamma(): lambda mu, s: stats.gamma(np.exp(-s), scale=np.exp(mu + s)),
    Beta(): lambda mu, s: stats.beta(*special.expit([mu, -mu]) / np.exp(s - 3)),
    BetaBinomial(): lambda mu, s: stats.betabinom(
        TRIALS, *special.expit([mu, -mu]) / np.exp(s - 3)
    ),
    Student(3, 2): lambda mu, s: stats.t(np.exp(2 + mu / 2), 3 + 2 * mu, 2 * np.exp(s)),
    ExtremeValue(3, 2): lambda mu, s: stats.genextreme(
        -round(mu / 8, 3), 3 + 2 * mu, 2 * np.exp(s)
    ),
}
each_distribution = pytest.mark.parametrize("formulas", SCIPY, ids=lambda each: each.description)
quick = settings(max_examples=25, derandomize=True, deadline=None, database=None)
locations, scales = st.floats(-2, 2), st.floats(-0.5, 1)


def tensor(values):
    return torch.tensor(np.atleast_1d(values), dtype=torch.float64)


def predictors(formulas, location, scale):
    scale -= 3 * isinstance(formulas, Beta | BetaBinomial)
    values = {"location": location, "scale": scale, "df": 2 + location / 2}
    values["shape"] = round(location / 8, 3)  # scipy's moments lose their digits nearer to 0
    return {each.name: tensor(values[each.name]) for each in formulas.parameters if not each.fixed}


@each_distribution
@quick
@given(location=locations, scale=scales)
def test_the_formulas_equal_scipys(formulas, location, scale):
    expected, trials = SCIPY[formulas](location, scale), tensor(TRIALS)
    y, eta = expected.ppf([0.01, 0.3, 0.7]), predictors(formulas, location, scale)
    y = np.minimum(y, TRIALS - 1) if formulas.takes_trials else y
    eta |= {"trials": trials}
    logs = formulas.log_density(tensor(y), eta) + formulas.log_constant(tensor(y), trials)
    wanted = expected.logpmf(y) if formulas.outcome == "count" else expected.logpdf(y)
    np.testing.assert_allclose(logs, wanted, 1e-9, 1e-11)
    np.testing.assert_allclose(
        formulas.tails(tensor(y), eta), [expected.cdf(y), expected.sf(y)], 1e-8
    )
    np.testing.assert_allclose(
        torch.cat(formulas.moments(eta)), expected.stats(), 1e-9 if "shape" not in eta else 1e-4
    )


@quick
@given(shape=st.floats(-0.2, 0.8), scale=scales)
def test_the_extreme_value_information_is_the_variance_of_the_scores(shape, scale):
    """The general quadrature is too coarse near the end of this support."""
    gumbel = np.linspace(-3, 40, 2000)
    y = np.exp(scale) * gumbel * special.exprel(shape * gumbel)
    eta = {
        "location": tensor(0 * y),
        "scale": tensor(scale + 0 * y),
        "shape": tensor(shape + 0 * y),
    }
    scores = row_scores(lambda at: ExtremeValue().log_density(tensor(y), at), eta)[1]
    shares = tensor(stats.gumbel_r.logpdf(gumbel)).softmax(0)
    for (a, b), values in ExtremeValue().information(eta).items():
        expected = float(shares @ (scores[a] * scores[b]))
        assert float(values[0]) == pytest.approx(expected, rel=1e-3, abs=1e-3)


@pytest.mark.parametrize("formulas", list(SCIPY)[:-1], ids=lambda each: each.description)
@quick
@given(location=locations, scale=scales)
def test_a_closed_form_information_equals_the_derived_one(formulas, location, scale):
    eta, trials = predictors(formulas, location, scale), tensor(TRIALS)
    derived = derived_information(formulas, formulas.support, eta, trials)
    closed = formulas.information(eta | {"trials": trials})
    for (a, b), values in derived.items():
        size = float((derived[a, a] * derived[b, b]).sqrt())
        if isinstance(formulas, NegativeBinomial) and a == b == "scale":
            assert 0.98 * values < closed[a, b] < 6 * values  # an approximation, from above
        elif isinstance(formulas, BetaBinomial):  # an approximation from two moments
            assert float(closed.get((a, b), 0.0)) == pytest.approx(float(values), abs=0.4 * size)
        else:
            assert float(closed.get((a, b), 0.0)) == pytest.approx(
                float(values), abs=0.02 * size + 1e-12
            )


def test_autograd_follows_the_derived_information():
    eta = {name: tensor([-0.4, 0.8]).requires_grad_() for name in ("location", "scale")}
    slopes = [
        torch.autograd.grad(sum(pairs[a, a].sum() for a in eta), eta["scale"])[0]
        for pairs in (
            derived_information(Gamma(), Positive(), eta, tensor(1)),
            Gamma().information(eta),
        )
    ]
    np.testing.assert_allclose(*slopes, rtol=0.02)


@quick
@given(location=locations, zero=st.floats(-4, 3))
def test_zero_inflation_has_the_expected_outer_product_of_its_scores(location, zero):
    y = torch.arange(80, dtype=torch.float64)

    def poisson(values):
        constant = Poisson().log_constant(values, 1 + 0 * y)
        return ParametricLikelihood(Poisson(), Counts(0.0), values, 1 + 0 * y, constant)

    likelihood = ZeroInflatedLikelihood(poisson(y), poisson(0 * y), y == 0)
    logs, scores, information, _ = likelihood.derivatives(
        {"location": location + 0 * y, "zero": zero + 0 * y}
    )
    assert float(logs.exp().sum()) == pytest.approx(1)
    for (a, b), values in information.items():
        expected = float(logs.exp() @ (scores[a] * scores[b]))
        assert float(values[0]) == pytest.approx(expected, rel=1e-8, abs=1e-12)
