"""Many frailties with pooled risk sets, against the dense information of the same model."""

import numpy as np
import pandas as pd
import pytest
import torch

import drift_formula
from drift_formula import drift
from drift_formula.engine.mixed import frailties, marginal
from drift_formula.engine.mixed.sparse_cholesky import SparseCholesky
from drift_formula.fitting.build_design import build_design


def families(rows, groups, seed=0, sd=0.6):
    rng = np.random.default_rng(seed)
    x, g = rng.normal(size=rows), rng.integers(groups, size=rows)
    arm, frailty, slope = rng.integers(2, size=groups)[g], *rng.normal(size=(2, groups))[:, g]
    death = rng.exponential(np.exp(-0.3 * x * (1 + slope) - 0.4 * arm - sd * frailty))
    time, born = np.minimum(death, rng.exponential(3, rows)), rng.uniform(0, 0.2, groups)[g]
    return pd.DataFrame({"x": x, "g": g, "arm": arm, "time": time, "event": time == death}).assign(
        h=rng.integers(12, size=rows),
        sex=rng.integers(2, size=rows),
        month=np.ceil(time * 12),
        start=born,
        stop=born + time,
    )


@pytest.mark.parametrize(
    ("formula", "options", "sd"),
    [
        ("Surv(time, event) | x + arm + (1 | g)", {}, 0.6),
        ("Surv(time, event) | x + arm + (1 | g)", {}, 1.5),
        ("Surv(month, event) | x + arm + (1 | g) + strata(sex)", {"reml": False}, 0.6),
        (
            "Surv(start, stop, event) | x + arm + (1 | g)",
            {"cov_type": "cluster", "groups": "h"},
            0.6,
        ),
        ("Surv(time, event) | x + arm + (1 + x || g)", {"cov_type": "cluster", "groups": "g"}, 0.6),
    ],
)
def test_pooling_risk_sets_changes_no_result(monkeypatch, formula, options, sd):
    frame = families(1200, 320, sd=sd)
    monkeypatch.setattr(marginal, "_SMALL_DESIGN", 0)  # so that both correct the same columns
    pooled = drift(f"{formula} ~ coxph", frame).fit(**options)
    monkeypatch.setattr(frailties, "_MOST_SPANS", 0)
    dense = drift(f"{formula} ~ coxph", frame).fit(**options)
    assert dense.fitted_model.groups.factor.whole and not pooled.fitted_model.groups.factor.whole
    np.testing.assert_allclose((pooled.params - dense.params) / dense.bse, 0, atol=0.01)
    np.testing.assert_allclose(pooled.bse, dense.bse, rtol=2e-3)
    np.testing.assert_allclose(pooled.random_sd, dense.random_sd, rtol=2e-3)
    np.testing.assert_allclose(pooled.df_resid, dense.df_resid, rtol=0.02)
    errors = (fit.fitted_model.covariance.diagonal().sqrt() for fit in (pooled, dense))
    np.testing.assert_allclose(*errors, rtol=5e-3)  # those of the variances too
    assert pooled.marginal_llf == pytest.approx(dense.marginal_llf, abs=0.03)
    ours, theirs = (
        [fit.random_effects(), fit.average("survival", 3 if "month" in formula else 0.5)]
        for fit in (pooled, dense)
    )
    for a, b in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(a.select_dtypes(float), b.select_dtypes(float), atol=0.01)


def test_groups_that_die_one_after_another_get_the_dense_matrix(monkeypatch):
    model = drift("Surv(time, event) | x + (1 | g) ~ coxph", families(600, 200, sd=12))
    found = model.fit()
    monkeypatch.setattr(frailties, "_MOST_SPANS", 0)
    assert found.fitted_model.groups.factor.whole
    np.testing.assert_allclose(found.random_sd, model.fit().random_sd, rtol=1e-4)


def test_the_gradient_is_that_of_the_pooled_likelihood():
    model = drift("Surv(month, event) | x + arm + (1 + x | g) ~ coxph", families(900, 300, sd=1.5))
    objective = build_design(model._sample, torch.Generator(), torch.device("cpu")).objective
    theta = torch.tensor([-0.5, -0.2, 1.2, 0.3, 0.4], dtype=torch.float64)
    gradient, steps = objective.expand(theta).gradient, 1e-4 * torch.eye(5, dtype=theta.dtype)
    assert objective.spans.codes is not None
    changes = [objective.value(theta + step) - objective.value(theta - step) for step in steps]
    # The modes follow theta by the pooled factor, which leaves about 1e-4 standard errors.
    np.testing.assert_allclose(gradient, np.divide(changes, 2e-4), atol=5e-3)


def test_more_frailties_than_a_dense_matrix_takes_recover_the_truth_and_are_saved(tmp_path):
    frame = families(18_000, 6000)
    results = drift("Surv(time, event) | x + arm + (1 | g) ~ coxph", frame).fit()
    assert abs(results.params["arm"] - 0.4) < 3 * results.bse["arm"]
    assert results.random_sd.iloc[0] == pytest.approx(0.6, abs=0.06)
    results.save(tmp_path / "model", data=True)
    loaded = drift_formula.load(tmp_path / "model")
    pd.testing.assert_frame_equal(loaded.random_effects(), results.random_effects())


@pytest.mark.parametrize("sign", [1, -1])
def test_an_update_of_low_rank_factorises_the_updated_matrix(sign):
    rng = np.random.default_rng(0)
    roots, loadings = rng.normal(size=(10, 3, 3)), rng.normal(size=(30, 4)) / 10
    factor = SparseCholesky.of_blocks(roots @ roots.swapaxes(1, 2) + np.eye(3))
    matrix = (factor.lower() @ factor.lower().T).toarray() + sign * loadings @ loadings.T
    updated, inverse, every = factor.updated(loadings, sign), np.linalg.inv(matrix), np.arange(30)
    np.testing.assert_allclose(updated.solve(np.eye(30)), inverse, atol=1e-12)
    np.testing.assert_allclose(updated.entries(every, every), inverse.diagonal())
    rows = factor.lower()
    np.testing.assert_allclose(updated.forms(rows), (rows @ inverse @ rows.T).diagonal())
    assert updated.half_log_determinant == pytest.approx(np.linalg.slogdet(matrix)[1] / 2)
    assert factor.updated(100 * loadings, -1) is None
