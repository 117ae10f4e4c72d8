import itertools

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from drift_formula import drift
from drift_formula.engine import row_sum
from drift_formula.engine.design.by_stratum import ByStratum
from drift_formula.engine.design.matrix import Columns, DesignMatrix
from drift_formula.engine.optimise.constraints import WeightTransform
from drift_formula.families.transformation import flow_design
from drift_formula.inference.term_tests import Profiles


@pytest.mark.parametrize("equal_weights", [False, True])
def test_products_by_cell_are_those_of_the_dense_matrix(equal_weights):
    rng, n = np.random.default_rng(0), 300

    def table(bins, width):
        return torch.tensor(rng.normal(size=(bins, width)))

    def codes(low, high):
        return torch.tensor(rng.integers(low, high, n))

    blocks = [
        Columns.of(table(n, 70)),
        Columns.of(table(5, 2), codes(0, 5)),
        Columns.of(table(90, 6), codes(0, 90)),
        Columns.of(table(80, 3), codes(0, 80)),
        Columns.dummies(codes(-1, 4), 4),
        Columns.dummies(codes(-1, 60), 60),
        Columns.of(table(25, 55), codes(0, 25)),
        Columns.of(table(230, n).T),
    ]
    weights = table(1, 1)[0].expand(n) if equal_weights else table(n, 1)[:, 0]
    for left, right in itertools.product(blocks, repeat=2):
        assert_allclose(
            left.cross(right, weights), left.dense().T * weights @ right.dense(), atol=1e-10
        )
        matrix = table(left.width, right.width)
        forms = (left.dense() @ matrix * right.dense()).sum(1)
        assert_allclose(left.row_forms(right, matrix), forms, atol=1e-10)
    design, coefficients = DesignMatrix(tuple(blocks), weights), table(430, 2)
    assert_allclose(design.times(coefficients), design.dense() @ coefficients, atol=1e-10)
    assert_allclose(design.transposed_times(weights), weights @ design.dense(), atol=1e-10)


@pytest.mark.parametrize("binned", [False, True])
def test_products_by_stratum_are_those_of_the_dense_matrix(binned):
    rng, n = np.random.default_rng(0), 300
    strata = torch.tensor(rng.integers(6, size=n))

    def normal(*shape):
        return torch.tensor(rng.normal(size=shape))

    def by_stratum(bins):
        if not binned:
            return ByStratum(normal(n, 4), None, 24, strata)
        index = strata * bins + torch.tensor(rng.integers(bins, size=n))
        return ByStratum(normal(6 * bins, 4), index, 24, torch.arange(6).repeat_interleave(bins))

    own, weights = by_stratum(5), normal(n)
    dense = own.dense()
    assert ((dense.view(n, 6, 4) != 0).any(2) == Columns.dummies(strata, 6).dense()).all()
    others = [own, by_stratum(7), Columns.of(normal(n, 9)), Columns.of(normal(9, n).T)]
    others += [Columns.of(normal(6, 3), strata), Columns.of(normal(200, 3), strata * 30)]
    others += [Columns.dummies(torch.tensor(rng.integers(-1, k, n)), k) for k in (2, 90)]
    for other in others:
        matrix = normal(24, other.width)
        for a, b, m in (own, other, matrix), (other, own, matrix.T):
            assert_allclose(a.cross(b, weights), a.dense().T * weights @ b.dense(), atol=1e-10)
            assert_allclose(a.row_forms(b, m), (a.dense() @ m * b.dense()).sum(1), atol=1e-10)
    for coefficients in normal(24), normal(24, 3):
        assert_allclose(own.take(slice(50)).times(coefficients), dense[:50] @ coefficients)
    assert_allclose(own.contract(own.by_bin(weights)), weights @ dense)


def test_batches_and_pieces_of_rows_change_nothing(simulated, monkeypatch):
    model = drift("Surv(time, event) | g + nb(x) | z ~ cox", simulated.sort_values("event"))
    whole = model.fit()
    monkeypatch.setattr(row_sum, "BATCH", 150)
    monkeypatch.setattr(row_sum, "DERIVATIVE_ROWS", 60)
    split = model.fit()
    assert_allclose(split.params, whole.params, rtol=1e-7)
    assert_allclose(split.bse, whole.bse, rtol=1e-7)


def test_one_inverse_gives_the_tests_that_a_factorisation_for_each_term_does(
    simulated, monkeypatch
):
    rows = simulated.assign(near=simulated.x + 1e-4 * np.sin(np.arange(len(simulated))))
    model = drift("y | g + nb(x) + nb(near) + s(z) | nb(z) ~ drift", rows)
    shared = model.fit().fitted_model.tests()
    monkeypatch.setattr(Profiles, "_inverse", None)
    for label, test in model.fit().fitted_model.tests().items():
        assert shared[label].statistic == pytest.approx(test.statistic, rel=1e-4, nan_ok=True)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("formula", "copies", "options"),
    [
        ("Surv(entry, time, event) | x + g + strata(s) | z ~ cox", 1, {"cov_type": "HC0"}),
        ("Surv(time, event) | x + varying(z) + strata(s) ~ weibull", 1, {}),
        ("grade | x + strata(s) + (1 | g) ~ polr", 1, {}),
        ("grade | x + g + strata(s) ~ polr", 51, {"cov_type": "cluster", "groups": "site"}),
        ("grade | x + strata(s) ~ polr", 1, {"method": "adam", "epochs": 3}),
    ],
)
def test_leaving_out_the_zeros_of_strata_changes_nothing(
    simulated, monkeypatch, formula, copies, options
):
    rows = simulated.loc[simulated.index.repeat(copies)].assign(s=lambda r: r.site % 4)
    without = drift(formula, rows).fit(**options)
    monkeypatch.setattr(flow_design, "FEW_STRATA", 4)
    dense = drift(formula, rows).fit(**options)
    assert_allclose(without.params, dense.params, rtol=1e-6)
    assert_allclose(without.bse, dense.bse, rtol=1e-6)


@pytest.mark.filterwarnings("ignore:The effect of x")
def test_a_rotation_by_its_factors_is_the_whole_one(simulated, monkeypatch):
    model = drift("Surv(time, event) | x + strata(site) ~ cox", simulated)
    factored = model.fit()
    assert factored.fitted_model.family.transform._factors is not None
    monkeypatch.setattr(WeightTransform, "_factors", None)
    assert_allclose(
        factored.fitted_model.covariance, model.fit().fitted_model.covariance, atol=1e-7
    )


def test_gathering_many_rows_into_cells_barely_changes_the_fit():
    rng, n = np.random.default_rng(0), 20_001
    x, u, v, z = rng.uniform(size=(4, n))
    time = rng.weibull(2, n) * np.exp(-(np.sin(6 * x) + u * v + z / 2) / 2)
    rows = {"time": time, "event": rng.uniform(size=n) < 0.8, "x": x, "u": u, "v": v, "z": z}
    formula = "Surv(time, event) | z + nb(x) + nb2(u, v) ~ cox"
    binned = drift(formula, rows).fit()
    exact = drift(formula, {name: values[1:] for name, values in rows.items()}).fit()
    assert abs(binned.params["z"] - exact.params["z"]) < 0.1 * exact.bse["z"]
    assert binned.bse["z"] == pytest.approx(exact.bse["z"], rel=0.005)
    assert binned.log_score() == pytest.approx(exact.log_score(rows), abs=1e-4)
