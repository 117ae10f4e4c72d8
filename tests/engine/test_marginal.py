"""The sparse factor and the marginal likelihood, against dense algebra and differences."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import integrate, sparse, stats

from drift_formula.data import prepare
from drift_formula.engine.mixed.groupings import Grouping, Groupings
from drift_formula.engine.mixed.marginal import MarginalLikelihood
from drift_formula.engine.mixed.quadrature import Quadrature
from drift_formula.engine.mixed.sparse_cholesky import SparseCholesky
from drift_formula.fitting.build_design import build_design


@settings(max_examples=25, deadline=None, derandomize=True)
@given(seed=st.integers(0, 999), layout=st.text("nc", max_size=3))
def test_the_factor_is_that_of_the_dense_matrix_for_nested_and_crossed_factors(seed, layout):
    rng, n = np.random.default_rng(seed), 90
    codes = [rng.permutation(n) % 24]
    for kind in layout:
        codes.append(codes[-1] // 2 if kind == "n" else rng.permutation(n) % 5)
    sizes = rng.integers(1, 4, len(codes))
    each = (
        Grouping(own, own.max() + 1, rng.normal(size=(n, q)), ("location",) * q, np.empty((0, 3)))
        for own, q in zip(codes, sizes, strict=True)
    )
    groupings = Groupings(tuple(each))
    design = groupings.designs["location"]
    matrix = sparse.csr_array(design.T @ design + sparse.identity(groupings.total))
    factor, inverse = SparseCholesky.of(matrix, groupings.sizes), np.linalg.inv(matrix.toarray())
    assert 2 * factor.half_log_determinant == pytest.approx(-np.linalg.slogdet(inverse)[1])
    assert_allclose(factor.solve(np.eye(len(inverse))), inverse, atol=1e-10)
    rows, columns = matrix.nonzero()
    assert_allclose(factor.entries(rows, columns), inverse[rows, columns], atol=1e-10)
    assert_allclose(factor.forms(design), np.diag(design @ inverse @ design.T), atol=1e-10)
    assert (factor.rest is not None and len(factor.rest.roots) > 1) >= layout.startswith("n")
    assert SparseCholesky.of(-matrix, groupings.sizes) is None


def table(n=80):
    rng = np.random.default_rng(0)
    (x, z, noise), g = rng.normal(size=(3, n)), np.arange(n) % 10
    y = x / 2 + rng.normal(size=10)[g] + noise
    columns = {"x": x, "z": z, "g": g, "h": rng.integers(4, size=n), "w": rng.integers(1, 3, n)}
    outcomes = {"y": y, "t": np.exp(y), "e": z < 1, "k": rng.poisson(np.exp(y / 2))}
    return pd.DataFrame(columns | outcomes | {"o": np.digitize(y, [-1, 0, 1])})


def started(formula):
    design = build_design(
        prepare(formula, table(), weights="w"), torch.Generator(), torch.device("cpu")
    )
    theta = design.start().theta
    theta += torch.from_numpy(np.random.default_rng(1).normal(0, 0.03, len(theta)))
    theta[design.objective.groupings.diagonal] += 0.5
    return design.objective, theta


@pytest.mark.parametrize(
    "formula",
    [
        "y | x + (1 + x | g) + (1 | h) ~ colr(order=3)",
        "y | x + (1 | g) | z + (1 | h) ~ normal",
        "k | x + (1 | g) + (0 + x | h) ~ negbin",
        "o | varying(z) + (1 | g) + (1 | h) ~ polr",
        "Surv(t / 9, t, e) | x + (1 | g) + (1 | h) ~ lognormal",
        "Surv(t, e) | z + (1 + x | g) ~ coxph",
        "Surv(t, e) | varying(z) + (1 | g) ~ cox(order=3)",
        "y > 0 | z + (0 + x | h) + strata(g) ~ clogit",
        "o | x + (1 + x | g) ~ polr",
        "y | x + (1 | g) | z + (1 | g) ~ normal",
        "k | x + (1 | g) | (1 | g) ~ negbin",
    ],
)
def test_the_gradient_is_that_of_the_value_and_a_quadratures_hessian_that_of_its_gradient(formula):
    objective, theta = started(formula)
    at, steps = objective.expand(theta), 1e-4 * torch.eye(len(theta), dtype=torch.float64)
    slopes = [(objective.value(theta + h) - objective.value(theta - h)) / 2e-4 for h in steps]
    exact = not isinstance(objective, Quadrature)
    assert_allclose(at.gradient, slopes, atol=2e-4 if exact else 0.01)
    if not exact:
        bends = [
            (objective.gradient(theta - h) - objective.gradient(theta + h)) / 2e-4 for h in steps
        ]
        assert_allclose(at.matrix(0 * theta, True), torch.stack(bends), atol=0.15)


def test_quadrature_is_the_integral_where_laplace_is_not():
    objective, theta = started("y > 0 | x + (1 | g) ~ logit")
    theta[-1], rows = 3.0, table()
    eta, sign = objective.rows.eta(theta)["location"].numpy(), np.where(rows.y > 0, 1, -1)

    def level(u, own):
        chances = stats.logistic.cdf(sign[own] * (eta[own] + 3 * u))
        return np.prod(chances ** rows.w[own]) * stats.norm.pdf(u)

    exact = sum(
        np.log(integrate.quad(level, -7, 7, (rows.g == g,), epsabs=0)[0]) for g in range(10)
    )
    assert objective.expand(theta).value == pytest.approx(exact, abs=3e-4)
    assert abs(MarginalLikelihood.value(objective, theta) - exact) > 0.03
