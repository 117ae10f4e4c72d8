"""A normal response from cross-products, against the same model summed over its rows."""

import numpy as np
import pandas as pd
import pytest
import torch

from drift_formula import drift
from drift_formula.engine.mixed.fixed_information import FixedInformation
from drift_formula.families.transformation.likelihood import Censored
from drift_formula.fitting.build_design import build_design

FIXED = ["x + a", "s(x) + z + offset(w)", "0 + x"]
MIXED = [
    "x + (1 | g)",
    "x + a + (1 + x | g)",
    "s(z) + (1 + x || g)",
    "x + (1 + x | g) + (1 | h)",
    "x + (1 | g) + (1 | g:a)",
]


def table(seed=0, rows=400, noise=1.0):
    rng = np.random.default_rng(seed)
    x, z, g, h = *rng.normal(size=(2, rows)), *rng.integers([25, 8], size=(rows, 2)).T
    effects, a = rng.normal(size=(3, 25)), rng.choice(list("pqr"), rows)
    y = x * (1 + effects[0, g] / 2) + effects[1, g] + effects[2, h] + noise * rng.normal(size=rows)
    weights = rng.integers(1, 4, rows)
    return pd.DataFrame({"x": x, "z": z, "g": g, "h": h, "a": a, "w": weights, "y": y})


def both_ways(monkeypatch, work):
    quick = work()
    with monkeypatch.context() as patched:
        patched.setattr(Censored, "is_normal", lambda _: False)
        return quick, work()


def design_and_point(terms, seed, weight_type):
    model = drift(f"y | {terms} ~ normal", table(seed), weights="w", weight_type=weight_type)
    design = build_design(model._sample, torch.Generator(), torch.device("cpu"))
    rng, size = np.random.default_rng(seed), design.layout.size
    root = torch.from_numpy(rng.normal(size=(size, size)))
    return design, torch.from_numpy(rng.normal(size=size) / 3), root @ root.T


@pytest.mark.parametrize("weight_type", ["frequency", "precision"])
@pytest.mark.parametrize(("seed", "terms"), list(enumerate(FIXED + MIXED)))
def test_every_derivative_is_that_of_the_rows(monkeypatch, seed, terms, weight_type):
    def derivatives():
        design, theta, covariance = design_and_point(terms, seed, weight_type)
        objective = design.objective
        objective.expand(theta * 0.9)  # so that the sums are moved, and not taken afresh
        at = objective.expand(theta)
        found = [at.value, objective.value(theta), at.gradient, at.matrix(0 * theta, True)]
        if terms in MIXED:
            found.append(FixedInformation.at(objective, theta).matrix)
        else:
            found.append(at.information)
        return design.row_sum.squares, [*found, objective.trace_gradient(at, covariance)]

    (squares, quick), (none, general) = both_ways(monkeypatch, derivatives)
    assert squares is not None and none is None
    for ours, theirs in zip(quick, general, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-7, atol=1e-6)


@pytest.mark.parametrize("cov_type", ["nonrobust", "cluster"])
@pytest.mark.parametrize("terms", FIXED + MIXED)
def test_the_results_are_those_of_the_rows(monkeypatch, terms, cov_type):
    options = {"cov_type": cov_type, "groups": "g" if cov_type == "cluster" else None}
    quick, general = both_ways(
        monkeypatch, lambda: drift(f"y | {terms} ~ normal", table(7)).fit(**options)
    )
    np.testing.assert_allclose((quick.params - general.params) / general.bse, 0, atol=1e-3)
    np.testing.assert_allclose(quick.bse, general.bse, rtol=1e-3)
    np.testing.assert_allclose(quick.df_resid, general.df_resid, rtol=1e-2)


def test_the_hessian_is_exact_with_more_effects_than_quadrature_takes(monkeypatch):
    design, theta, _ = design_and_point("x + (1 + x + z + w | g)", 0, "frequency")
    exact = design.objective.expand(theta).matrix(0 * theta, True)
    monkeypatch.setattr(Censored, "is_normal", lambda _: False)
    gradient = design_and_point("x + (1 + x + z + w | g)", 0, "frequency")[0].objective.gradient
    steps = 1e-5 * torch.eye(len(theta), dtype=theta.dtype)
    differences = torch.stack([gradient(theta - s) - gradient(theta + s) for s in steps]) / 2e-5
    np.testing.assert_allclose(exact, differences, rtol=1e-5, atol=1e-3)


@pytest.mark.parametrize("noise", [1e-3, 1e-6, 1e-9])
def test_a_close_fit_keeps_the_digits_of_its_residuals(noise):
    frame = table()
    frame["y"] = 3 * frame["x"] - frame["z"] + noise * np.cos(np.arange(len(frame)) ** 2)
    design = np.column_stack([np.ones(len(frame)), frame[["x", "z"]]])
    squares = np.linalg.lstsq(design, frame["y"])[1][0]
    errors = np.sqrt(np.linalg.inv(design.T @ design).diagonal() * squares / (len(frame) - 3))
    np.testing.assert_allclose(drift("y | x + z ~ normal", frame).fit().bse[:3], errors, rtol=1e-5)


@pytest.mark.parametrize("formula", ["y | x | z", "y | x | (1 | g)", "Surv(y, a == 'p') | x"])
def test_other_normal_models_keep_their_rows(formula):
    sample = drift(f"{formula} ~ normal", table())._sample
    design = build_design(sample, torch.Generator(), torch.device("cpu"))
    assert design.row_sum.squares is None
