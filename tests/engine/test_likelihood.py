from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import stats

from drift_formula.data import prepare
from drift_formula.distributions.standard import BASES
from drift_formula.engine.optimise.newton import Newton
from drift_formula.engine.optimise.optimiser import maximise
from drift_formula.engine.optimise.penalty import GAMMA_SHAPE
from drift_formula.families.transformation.likelihood import BETWEEN, EXACT, UNKNOWN, Censored
from drift_formula.fitting.build_design import build_design

SCIPY = {
    "normal": stats.norm,
    "logistic": stats.logistic,
    "gumbel_min": stats.gumbel_l,
    "gumbel_max": stats.gumbel_r,
}


@pytest.mark.parametrize("name", BASES)
def test_base_distributions_are_scipys_far_into_both_tails(name):
    z, p = np.array([-30, -8, -1, 0, 0.5, 6, 30.0]), np.array([1e-20, 0.01, 0.5, 0.9])
    for method, at in (("logpdf", z), ("logcdf", z), ("logsf", z), ("ppf", p), ("isf", p)):
        ours = getattr(BASES[name], method)(torch.tensor(at))
        assert_allclose(ours, getattr(SCIPY[name], method)(at), 1e-9, 1e-15, err_msg=method)


def assert_derivatives(likelihood, eta):
    _, gradient, information, excess = likelihood.derivatives(eta)
    leaves = {name: values.clone().requires_grad_() for name, values in eta.items()}
    firsts = torch.autograd.grad(
        likelihood.log(leaves).sum(), [*leaves.values()], create_graph=True
    )
    for a, first in zip(leaves, firsts, strict=True):
        assert_allclose(gradient[a], first.detach(), 1e-6, 1e-8, err_msg=a)
        seconds = torch.autograd.grad(
            first.sum(), list(leaves.values()), retain_graph=True, materialize_grads=True
        )
        for b, second in zip(leaves, seconds, strict=True):
            ours = sum(p.get((a, b), p.get((b, a), 0 * second)) for p in (information, excess))
            assert_allclose(ours, -second.detach(), 1e-5, 1e-6, err_msg=f"{a}, {b}")


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.sampled_from(sorted(BASES)), st.integers(0, 10**6), *[st.booleans()] * 3)
def test_row_derivatives_agree_with_autograd(base, seed, scaled, tied, definite):
    """Every kind of censoring occurs both with and without left truncation."""
    kinds = UNKNOWN + 1
    draws = torch.tensor(np.random.default_rng(seed).normal(size=(7, 2 * kinds)))
    eta = {
        "location": draws[0],
        "first": draws[1],
        "rise": draws[2].exp(),
        "entry": draws[1] - draws[3].exp(),
        "slope": draws[4].exp(),
    } | ({"scale": draws[5] / 3} if scaled else {})
    kind, truncated = torch.arange(2 * kinds) % kinds, torch.arange(2 * kinds) >= kinds
    rounding = draws[6].exp() * (kind == EXACT) if scaled and tied else None
    assert_derivatives(Censored(BASES[base], kind, truncated, rounding, 0.8, definite), eta)


@pytest.mark.parametrize("base", BASES)
def test_derivatives_of_narrow_intervals_agree_with_autograd(base):
    """Widths on both sides of that at which the midpoint rule takes over."""
    rise = torch.tensor([1e-7, 1e-6, 1e-4, 1e-2], dtype=torch.float64)
    first = torch.tensor([-1.0, 0.7, 1.2, -0.4], dtype=torch.float64)
    eta = {"location": 0 * first + 0.2, "first": first, "rise": rise}
    kind = torch.full((4,), BETWEEN)
    assert_derivatives(Censored(BASES[base], kind, kind != BETWEEN), eta)


FORMULAS = [
    "y | nb(x) + g | z ~ drift",
    "y | s(x) | s(z) + g ~ normal",
    "Surv(entry, time, event) | x + strata(g) ~ cox",
    "Surv(time, event) | re(site) ~ cox",
    "grade | s(x, by=g) + re(site) | z ~ polr",
    "visits | s(x) + re(site) ~ poisson",
    "visits | s(x) | s(z) ~ negbin",
    "Binomial(w - 1, w + site % 3) | s(x) | z ~ probit",
]


def design_of(formula, rows):
    """With ``re`` as penalised coefficients, so that the rows are independent."""
    sample = prepare(formula, rows, weights="w")
    return build_design(sample, torch.Generator(), torch.device("cpu"), False)


@pytest.mark.parametrize("formula", FORMULAS)
def test_the_gradient_and_information_agree_with_autograd(simulated, formula):
    design = design_of(formula, simulated)
    objective, theta = design.objective, design.start().theta + 0.02
    at = objective.expand(theta)

    def total(theta):
        return objective.weights @ objective.likelihood.log(objective.eta(theta))

    assert_allclose(at.gradient, torch.autograd.functional.jacobian(total, theta), 1e-7, 1e-8)
    hessian = torch.autograd.functional.hessian(total, theta, vectorize=True)
    assert_allclose(at.matrix(0 * theta, observed=True), -hessian, 1e-6, 1e-6)
    scores = objective.unit_scores(theta)
    assert_allclose(objective.weights.sqrt() @ scores, at.gradient, 1e-8, 1e-8)
    assert_allclose(objective.outer_product(theta), scores.T @ scores, 1e-8, 1e-8)


@pytest.mark.parametrize("copies", [1, 51])
@pytest.mark.parametrize("formula", FORMULAS)
def test_the_fit_is_a_maximum_of_the_documented_criterion(simulated, formula, copies):
    """With 51 copies the rows are binned. Their weights keep the information as it was."""
    rows = simulated.loc[simulated.index.repeat(copies)]
    design = design_of(formula, rows)
    objective, penalties = design.objective, design.penalties
    objective = replace(objective, weights=objective.weights / copies)
    found = maximise(objective, penalties, design.start(), lambda: None)
    assert not found.failure
    assert len(found.gains) > 0
    assert min(found.gains) > 0

    def criterion(theta, smoothing):
        newton, precision = (
            Newton(objective, penalties, lambda: None, theta),
            smoothing @ penalties.diagonals,
        )
        at = newton.find_mode(
            newton.expand(theta), precision, found.active & ~penalties.outer, 1e-12
        ).at
        prior = penalties.add_fixed(torch.diag(precision)).diagonal()
        kept = found.active & ((prior > 0) | ~penalties.outer)
        matrix = at.information + torch.diag(precision + 1e-3 * (precision == 0))
        size = smoothing.rsqrt()
        return float(
            at.value
            - precision @ at.theta.square() / 2
            + precision[precision > 0].log().sum() / 2
            - matrix[kept][:, kept].logdet() / 2
            + (GAMMA_SHAPE * size.log() - penalties.rates * size).sum()
        )

    best, generator = criterion(found.theta, found.smoothing), torch.Generator().manual_seed(0)
    errors = found.covariance.diagonal().sqrt() * penalties.outer
    for _ in range(2):
        turn, push = (
            torch.randn(len(t), generator=generator) / 50 for t in (found.smoothing, errors)
        )
        for sign in (-1, 1):
            smoothing = (found.smoothing * (sign * turn).exp()).minimum(penalties.max_smoothing)
            assert criterion(found.theta + sign * push * errors, smoothing) < best + 1e-3
