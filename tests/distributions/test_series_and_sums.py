"""The Tweedie series and the beta-binomial tails equal plain sums over every term."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

from drift_formula.distributions.beta_binomial import BetaBinomial
from drift_formula.distributions.tweedie import Tweedie
from drift_formula.families.parametric.likelihood import ParametricLikelihood

quick = settings(max_examples=25, derandomize=True, deadline=None, database=None)
tweedies = given(location=st.floats(-2, 3), scale=st.floats(-4, 2), power=st.floats(-3, 3))


def tensor(values):
    return torch.tensor(np.atleast_1d(values), dtype=torch.float64)


def compound(location, scale, power):
    """Return the Poisson rate, and the shape and scale of each gamma amount."""
    mean, phi, p = np.exp(location), np.exp(scale), 1.01 + 0.9899 * special.expit(power)
    return mean ** (2 - p) / phi / (2 - p), (2 - p) / (p - 1), phi * (p - 1) * mean ** (p - 1)


@quick
@tweedies
def test_tweedies_density_and_tails_are_those_of_a_poisson_sum_of_gammas(location, scale, power):
    rate, shape, size = compound(location, scale, power)
    eta = {"location": tensor(location), "scale": tensor(scale), "power": tensor(power)}
    mean, variance = map(float, Tweedie().moments(eta))
    y = mean * np.exp(np.array([-3, -0.3, 0.4, 2]) * min(variance**0.5 / mean, 1))
    j = np.arange(1, 20_000)[:, None]
    masses, sums = stats.poisson(rate).pmf(j), stats.gamma(j * shape, scale=size)
    density = Tweedie().log_density(tensor([0, *y]), eta).exp()
    np.testing.assert_allclose(density, [np.exp(-rate), *(masses * sums.pdf(y)).sum(0)], 1e-6)
    expected = np.exp(-rate) + (masses * sums.cdf(y)).sum(0), (masses * sums.sf(y)).sum(0)
    np.testing.assert_allclose(Tweedie().tails(tensor(y), eta), expected, 1e-6)


@quick
@tweedies
def test_tweedies_derivatives_equal_differences(location, scale, power):
    def log(*values):
        eta = dict(zip(("location", "scale", "power"), values, strict=True))
        return Tweedie().log_density(np.exp(location) * tensor([0, 0.8, 1.3]), eta)

    at = [tensor([value] * 3).requires_grad_() for value in (location, scale, power)]
    assert torch.autograd.gradcheck(log, at, eps=1e-4, atol=1e-3, rtol=1e-3)
    assert torch.autograd.gradgradcheck(log, at, eps=1e-4, atol=1e-2, rtol=1e-2)


@pytest.mark.parametrize("at", [(0, 2, 0), (0, 0, 1), (3, 0, 0), (0, -2, 0.5), (1, 0, -1)])
def test_tweedies_information_is_near_the_variance_of_its_scores(at):
    rng, (rate, shape, size) = np.random.default_rng(0), compound(*at)
    y = tensor(rng.gamma(rng.poisson(rate, 20_000) * shape, size))
    eta = {name: 0 * y + v for name, v in zip(("location", "scale", "power"), at, strict=True)}
    likelihood = ParametricLikelihood(Tweedie(), Tweedie.support, y, 1 + 0 * y, 0 * y)
    _, scores, information, _ = likelihood.derivatives(eta)
    for name, tolerance in ("location", 1.1), ("scale", 1.6), ("power", 1.6):
        ratio = information[name, name][0] / scores[name].square().mean()
        assert 1 / tolerance < ratio < tolerance


@quick
@given(location=st.floats(-3, 3), scale=st.floats(-10, 1), trials=st.sampled_from([7, 301, 5000]))
def test_the_beta_binomials_tails_are_sums_of_its_probabilities(location, scale, trials):
    law = stats.betabinom(trials, *special.expit([location, -location]) / np.exp(scale))
    below = law.pmf(np.arange(trials + 1)).cumsum()
    y = np.searchsorted(below, [1e-4, 0.2, 0.6, 0.999]).clip(max=trials - 1)
    eta = {"location": tensor(location), "scale": tensor(scale), "trials": tensor(trials)}
    found = BetaBinomial().tails(tensor(y), eta)
    np.testing.assert_allclose(found, [below[y], 1 - below[y]], rtol=1e-4, atol=1e-9)
