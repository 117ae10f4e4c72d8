import json
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from drift_formula import DataError, FormulaError, drift, load

R = json.loads((Path(__file__).parent / "coefficients_and_shapes.json").read_text())
GRID = np.array(R["grid"])


def coefficient(x):
    return 1 + np.sin(5 * x)


def sample(n=500, truth=coefficient):
    rng = np.random.default_rng(0)
    x, w, z = rng.uniform(size=n), rng.uniform(size=n), rng.normal(1, 1, n)
    return pd.DataFrame({"x": x, "w": w, "z": z, "y": z * truth(x) + rng.normal(0, 0.5, n)})


ROWS = sample()


def fit(terms, rows=ROWS):
    return drift(f"y | {terms} ~ normal", rows).fit()


@pytest.mark.parametrize("term", ["s(x, by=z)", "nb(x, by=z)"])
@pytest.mark.parametrize(("response", "model"), [("y", "normal"), ("count", "poisson")])
def test_the_coefficient_agrees_with_mgcv(term, response, model):
    results = drift(f"{response} | {term} ~ {model}", pd.DataFrame(R["rows"])).fit()
    found, expected = results.partial_effect(term, GRID), R[model]
    assert (np.abs(found.effect - expected["effect"]) < 0.4 * np.array(expected["se"])).all()
    # mgcv's errors hold the whole of the expected bias, and ours half of it.
    assert 0.9 < np.mean(found.se / expected["se"]) < 1.05
    assert results.term_tests().edf[term] == pytest.approx(expected["edf"], abs=0.8)
    assert results.params["Intercept"] == pytest.approx(expected["intercept"], abs=0.005)


@pytest.mark.parametrize("term", ["nb(x, by=z)", "te(x, w, by=z)"])
@pytest.mark.parametrize("unit", [1e-6, -1000.0])
def test_the_units_of_the_number_do_not_matter(term, unit):
    other = ROWS.assign(z=ROWS.z * unit)
    first, second = fit(term), fit(term, other)
    assert_allclose(second.predict(other), first.predict(ROWS), atol=1e-5)
    assert_allclose(second.term_tests(), first.term_tests(), rtol=1e-4)
    effects = second.partial_effect(term).effect * unit, first.partial_effect(term).effect
    assert_allclose(*effects, atol=1e-5)


def test_the_curve_gives_way_to_the_terms_beside_it():
    alone, beside = fit("s(x, by=z)"), fit("z + s(x, by=z)")
    assert_allclose(beside.predict(), alone.predict(), atol=1e-3)
    whole, centred = (r.partial_effect("s(x, by=z)", ROWS.x).effect for r in (alone, beside))
    assert_allclose(centred + beside.params["z"], whole, atol=1e-3)
    assert centred.mean() == pytest.approx(0, abs=1e-8)
    for other in ("z + x:z", "s(z)", "s(w, by=z)", "nb2(x, w, by=z)"):
        results = fit(f"{other} + s(x, by=z)")
        assert "Not estimable" not in str(results.summary())
        assert np.std(results.predict() - alone.predict()) < 0.1


def test_points_that_give_the_number_get_the_product(tmp_path):
    results, term = fit("nb(x, by=log(exp(z)))"), "nb(x, by=log(exp(z)))"
    results.save(tmp_path / "model")
    for each in (results, load(tmp_path / "model")):
        curve = each.partial_effect(term)
        assert list(curve) == ["x", "effect", "se", "lower", "upper"]
        product = each.partial_effect(term, curve[["x"]].assign(z=-3.0))
        assert_allclose(product.effect, -3 * curve.effect)
        assert_allclose(each.predict(product), each.params["Intercept"] + product.effect)
    slope = results.contrast("z", debias=False)["estimate"].item()
    assert slope == pytest.approx(results.partial_effect(term, ROWS.x).effect.mean(), rel=1e-4)


def test_few_numbers_are_levels_unless_they_are_called_floats():
    rows = ROWS.assign(z=ROWS.z.round().clip(0, 2), date=pd.date_range("2020", periods=len(ROWS)))
    assert "C(z)" in fit("s(x, by=z)", rows).term_tests().index
    numeric = fit("s(x, by=float(z))", rows)
    assert list(numeric.term_tests().index) == ["s(x, by=float(z))"]
    assert "by=z is read as a number" in str(numeric.summary())
    assert np.isfinite(numeric.predict(rows.assign(z=0.5))).all()
    with pytest.raises(DataError, match="a date, which has no natural zero"):
        fit("s(x, by=date)", rows)
    with pytest.raises(FormulaError, match="takes one variable"):
        fit("s(x, by=float())", rows)


def test_a_hidden_layer_learns_a_jump_in_the_coefficient():
    rows = sample(1500, lambda x: 2.0 * (x > 0.4))
    errors = [
        np.std(fit(term, rows).partial_effect(term, rows.x).effect - 2.0 * (rows.x > 0.4))
        for term in ("nb(x, by=z)", "s(x, by=z)")
    ]
    assert errors[0] < 0.6 * errors[1]


def test_rows_that_lack_a_value_leave_the_coefficient_to_the_others():
    rows = ROWS.assign(x=ROWS.x.where(ROWS.w > 0.1), z=ROWS.z.where(ROWS.w < 0.9))
    results = drift("y | nb(x, by=z) ~ normal", rows, missing="keep").fit()
    found = results.partial_effect("nb(x, by=z)", GRID)
    assert_allclose(found.effect, coefficient(GRID), atol=0.25)
    assert np.isfinite(results.predict()).all()


def test_binned_rows_recover_the_coefficient():
    results = fit("nb(x, by=z)", sample(25_000))
    assert_allclose(
        results.partial_effect("nb(x, by=z)", GRID).effect, coefficient(GRID), atol=0.03
    )


@pytest.mark.parametrize(
    ("formula", "size"),
    [
        ("Surv(time, event) | nb(x, by=z) ~ coxph", 1),
        ("Surv(time, event) | nb(x, by=z) ~ cox", 1),
        ("binary | s(x, by=z) ~ logit", 1),
        ("spread | 1 | s(x, by=z) ~ normal", 0.3),
        ("spread | 1 | nb(x, by=z) ~ drift", 0.3),
    ],
)
def test_other_models_and_the_scale_take_it(formula, size):
    rng, rows = np.random.default_rng(1), sample(1500).assign(event=True)
    eta, noise = rows.z * coefficient(rows.x), rng.normal(size=len(rows))
    rows["time"] = rng.exponential(np.exp(-eta)) ** 0.25
    rows["binary"], rows["spread"] = eta > rng.logistic(size=len(rows)), np.exp(size * eta) * noise
    results = drift(formula, rows).fit()
    found = results.partial_effect(results.term_tests().index[0], GRID)
    assert (np.abs(found.effect - size * coefficient(GRID)) < 3.5 * found.se).all()
    assert found.se.median() < 0.2 * size


def test_plots_show_the_coefficient_beside_the_classical_one():
    pytest.importorskip("matplotlib").use("Agg")
    results = drift("y | s(x, by=z) ~ drift", ROWS).fit()
    (ax,) = results.plot_effects().axes
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("x", "latent location, per unit of z")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        ax = results.compare("gam", cv=2).plot().axes[0]
    assert ax.get_ylabel().endswith("per unit of z")
    curves = [line.get_xydata() for line in ax.lines if len(line.get_xdata()) > 100]
    assert len(curves) == 2
    for x, effect in (curve.T for curve in curves):
        assert np.abs(effect - coefficient(x)).mean() < 0.1
