"""The partial likelihoods against their definitions, written out slowly for autograd."""

from itertools import combinations

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from torch.autograd.functional import hessian, jacobian

from drift_formula.data import prepare
from drift_formula.engine.design.matrix import Columns
from drift_formula.engine.survival.risk_sets import CumulativeSums, SegmentTree
from drift_formula.fitting.build_design import build_design

SEEDED = settings(max_examples=8, deadline=None, derandomize=True)


def table(seed, n=24):
    rng = np.random.default_rng(seed)
    entry = rng.integers(3, size=n)
    status = rng.permutation(np.arange(n) % 3)
    columns = {"x": rng.normal(size=n), "f": np.array(list("abc"))[rng.permutation(n) % 3]}
    times = {"entry": entry, "time": entry + rng.integers(1, 5, size=n), "status": status}
    return pd.DataFrame(columns | times | {"g": np.arange(n) % 4, "w": rng.integers(1, 3, n)})


def built(formula, rows, seed):
    design = build_design(
        prepare(formula, rows, weights="w"), torch.Generator(), torch.device("cpu")
    )
    theta = torch.from_numpy(np.random.default_rng(seed).normal(size=design.layout.size))
    return design.objective, design.row_sum.designs["location"].dense(), theta


def efron(rows, eta):
    total, w = 0.0, torch.tensor(rows.w.to_numpy(float))
    for (g, t), dead in rows[rows.status > 0].groupby(["g", "time"]).groups.items():
        at_risk = list(rows.index[(rows.g == g) & (rows.entry < t) & (rows.time >= t)])
        risks, dead = w * (-eta).exp(), list(dead)
        total = total - w[dead] @ eta[dead]
        for j in range(len(dead)):
            size = risks[at_risk].sum() - j / len(dead) * risks[dead].sum()
            total = total - w[dead].mean() * size.log()
    return total


def enumerated(rows, eta):
    total, rows = 0.0, rows.loc[rows.index.repeat(rows.w)]
    for _, members in rows.groupby("g"):
        own, cases = eta[list(members.index)], (members.status == 1).to_numpy()
        subsets = torch.tensor(list(combinations(range(len(own)), cases.sum())), dtype=torch.int64)
        total = total + own[torch.tensor(cases)].sum() - own[subsets].sum(1).logsumexp(0)
    return total


@pytest.mark.parametrize(
    ("formula", "definition"),
    [
        ("Surv(entry, time, status > 0) | x + f + strata(g) ~ coxph", efron),
        ("status == 1 | x + f + strata(g) ~ clogit", enumerated),
    ],
)
@SEEDED
@given(seed=st.integers(0, 999))
def test_value_gradient_and_information(formula, definition, seed):
    rows = table(seed)
    objective, x, theta = built(formula, rows, seed)
    at = objective.expand(theta)

    def slow(theta):
        return definition(rows, x @ theta)

    assert at.value == pytest.approx(float(slow(theta)), rel=1e-11)
    assert_allclose(at.gradient, jacobian(slow, theta), atol=1e-10)
    assert_allclose(at.information, -hessian(slow, theta), atol=1e-10)


@pytest.mark.parametrize(
    "formula",
    [
        "Surv(entry, time, status > 0) | x + f + strata(g) ~ coxph",
        "Surv(entry, time, status > 0) | f + varying(x) ~ coxph",
        "Surv(entry, time, status > 0) | f + varying(x) ~ cox(order=3)",
        "Causes(time, status) | x + f + strata(g) ~ finegray(cause=2)",
        "status == 1 | x + f + strata(g) ~ clogit",
        "status | x + varying(f) | x ~ polr",
        "Surv(entry, time + x / 9, status > 0) | varying(f) ~ colr(order=3)",
    ],
)
def test_each_objective_agrees_with_itself(formula):
    objective, _, theta = built(formula, table(1, 60), 0)
    theta /= 30
    at, steps = objective.expand(theta), 1e-5 * torch.eye(len(theta), dtype=torch.float64)
    around = [(objective.expand(theta + step), objective.expand(theta - step)) for step in steps]
    covariance = torch.linalg.inv(at.information + torch.eye(len(theta)))
    assert_allclose([(a.value - b.value) / 2e-5 for a, b in around], at.gradient, atol=1e-5)
    slopes = torch.stack([(b.gradient - a.gradient) / 2e-5 for a, b in around])
    assert_allclose(slopes, at.matrix(0 * theta, True), atol=1e-4, rtol=1e-6)
    traces = [((a.information - b.information) * covariance).sum() / 4e-5 for a, b in around]
    assert_allclose(objective.trace_gradient(at, covariance), traces, atol=1e-5)
    everyone = Columns.dummies(torch.zeros(60, dtype=torch.int64), 1)
    assert_allclose(objective.score_totals(theta, everyone)[0], at.gradient, atol=1e-9)
    rows, total = objective.independent(theta), 0 * theta
    rows.add_vector(total, rows.by_row(theta).gradient)
    assert_allclose(total[:2], at.gradient[:2], atol=1e-9)


def test_a_large_set_with_many_cases_has_the_hypergeometric_likelihood():
    from scipy import special, stats

    counts = pd.DataFrame({"x": [1, 1, 0, 0], "case": [1, 0, 1, 0], "w": [700, 1300, 500, 2500]})
    objective, x, theta = built("case | x ~ clogit", counts, 0)
    odds = float(((x[0] - x[2]) @ theta).exp())
    ways = special.betaln([701, 501], [1301, 2501]).sum() + np.log(2001 * 3001)
    expected = stats.nchypergeom_fisher.logpmf(700, 5000, 2000, 1200, odds) + ways
    assert objective.value(theta) == pytest.approx(expected, rel=1e-9)


@SEEDED
@given(count=st.integers(1, 70), seed=st.integers(0, 999))
def test_sums_through_the_tree_keep_their_digits_across_huge_risks(count, seed):
    rng = np.random.default_rng(seed)
    first, after = np.sort(rng.integers(count + 1, size=(2, 40)), axis=0)
    inside = (first[:, None] <= np.arange(count)) & (np.arange(count) < after[:, None])
    risks, ranges = 10.0 ** rng.uniform(-80, 80, 40), SegmentTree.of(first, after, count)
    by_range = ranges.rows.contract(ranges.rows.by_bin(torch.from_numpy(risks)))
    assert_allclose(ranges.to_sets(by_range[:, None])[:, 0], risks @ inside, rtol=1e-13)
    by_set = 10.0 ** rng.uniform(-80, 80, (count, 1))
    assert_allclose(ranges.to_rows(torch.from_numpy(by_set)).dense(), inside @ by_set, rtol=1e-13)


@pytest.mark.parametrize("lengths", [[9], [1, 1, 1], [1, 7, 2, 8, 3, 30, 1]])
def test_running_totals_keep_their_digits_and_stay_within_their_runs(lengths):
    rng, count = np.random.default_rng(0), sum(lengths)
    runs = rng.integers(len(lengths), size=200)
    first = (np.cumsum(lengths) - lengths)[runs]
    after = first + rng.integers(np.array(lengths)[runs] + 1)
    inside = (first[:, None] <= np.arange(count)) & (np.arange(count) < after[:, None])
    risks, ranges = 10.0 ** rng.uniform(-80, 80, 200), SegmentTree.of(first, after, count)
    assert isinstance(ranges, CumulativeSums)
    by_range = ranges.rows.contract(ranges.rows.by_bin(torch.from_numpy(risks)))
    assert_allclose(ranges.to_sets(by_range[:, None])[:, 0], risks @ inside, rtol=1e-13)
    by_set = 10.0 ** rng.uniform(-80, 80, (count, 3))
    assert_allclose(ranges.to_rows(torch.from_numpy(by_set)).dense(), inside @ by_set, rtol=1e-13)
