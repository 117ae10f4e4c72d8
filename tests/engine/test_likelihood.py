import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import stats

from drift_formula.data import prepare
from drift_formula.families.censored_likelihood import Censoring, derivatives, log_likelihood
from drift_formula.fitting.model_design import assemble
from drift_formula.flows.bases import BASES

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


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.sampled_from(sorted(BASES)), st.integers(0, 10**6), st.booleans(), st.booleans())
def test_row_derivatives_agree_with_autograd(base, seed, scaled, blurred):
    draws = torch.tensor(np.random.default_rng(seed).normal(size=(7, 8)))
    rows = Censoring.of(torch.arange(8) % 4, torch.arange(8) > 3)
    eta = {
        "location": draws[0],
        "first": draws[1],
        "second": draws[1] + draws[2].exp(),
        "entry": draws[1] - draws[3].exp(),
        "slope": draws[4].exp(),
    } | ({"scale": draws[5] / 3} if scaled else {})
    rounding = {"rounding": draws[6].exp() * (torch.arange(8) % 4 == 0)} if scaled and blurred else {}
    rounding |= {"share": 0.8} | ({"leverage": draws[6].sigmoid()} if scaled else {})
    _, gradient, information = derivatives(BASES[base], rows, eta | rounding)

    leaves = {name: values.clone().requires_grad_() for name, values in eta.items()}
    total = log_likelihood(BASES[base], rows, leaves | rounding).sum()
    firsts = torch.autograd.grad(total, list(leaves.values()), create_graph=True)
    for a, first in zip(leaves, firsts, strict=True):
        assert_allclose(gradient[a], first.detach(), 1e-6, 1e-8, err_msg=a)
        seconds = torch.autograd.grad(
            first.sum(), list(leaves.values()), retain_graph=True, materialize_grads=True
        )
        for b, second in zip(leaves, seconds, strict=True):
            ours = information.get((a, b), information.get((b, a), 0 * second))
            assert_allclose(ours, -second.detach(), 1e-5, 1e-6, err_msg=f"{a}, {b}")


@pytest.mark.parametrize(
    "formula",
    [
        "y | nb(x) + g | z ~ drift",
        "Surv(entry, time, event) | x + strata(g) ~ cox",
        "grade | s(x, by=g) + re(site) | z ~ polr",
    ],
)
def test_the_assembled_gradient_and_information_agree_with_autograd(simulated, formula):
    assembly = assemble(
        prepare(formula, simulated, weights="w"), torch.Generator(), torch.device("cpu")
    )
    problem, theta = assembly.problem, assembly.start().theta + 0.02
    _, gradient, information = problem.derivatives(theta, observed=True)

    def total(theta):
        return problem.weights @ log_likelihood(problem.base, problem.censoring, problem.eta(theta))

    assert_allclose(gradient, torch.autograd.functional.jacobian(total, theta), 1e-7, 1e-8)
    terms = slice(problem.span("flow").start)
    hessian = torch.autograd.functional.hessian(total, theta, vectorize=True)
    assert_allclose(information[terms], -hessian[terms], 1e-6, 1e-6)
    scores = torch.cat([rows for _, rows in problem.scores(theta)])
    assert_allclose(
        problem.outer_product(theta), scores.T @ (scores * problem.weights[:, None]), 1e-8, 1e-8
    )
