import json
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.isotonic import IsotonicRegression

from drift_formula import DataWarning, FormulaError, drift, load

R = json.loads((Path(__file__).parent / "coefficients_and_shapes.json").read_text())
SHAPES = {"increasing": (1, 1), "decreasing": (1, -1), "convex": (2, 1), "concave": (2, -1)}
UP = "s(x, shape='increasing')"


def hinge(x):
    return 3 * np.maximum(x - 0.5, 0)


def sample(truth=hinge, n=400, sd=0.5, seed=0):
    rng = np.random.default_rng(seed)
    rows = pd.DataFrame({"x": rng.uniform(size=n), "z": rng.normal(size=n), "g": np.arange(n) % 25})
    return rows.assign(y=truth(rows.x) + rng.normal(0, sd, n))


def assert_shape(values, shape):
    """Along the last axis, at even steps, to within rounding."""
    (order, sign), values = SHAPES[shape], np.asarray(values)
    assert np.isfinite(values).all()
    assert (sign * np.diff(values, order)).min() >= -1e-9 * max(np.abs(values).max(), 1)


def quietly(formula, rows, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DataWarning)
        return drift(formula, rows).fit(**options)


MODELS = [
    "y | {} ~ normal",
    "y | {} + z ~ drift",
    "y | z | {} ~ normal",
    "Surv(time, event) | {} ~ cox",
    "Surv(time, event) | {} + z ~ coxph",
    "Surv(time, event) | {} ~ weibull",
    "grade | {} ~ polr",
    "binary | {} ~ logit",
    "visits | {} ~ negbin",
    "y | {} + (1 | g) ~ normal",
    "visits | {} + (1 | g) ~ poisson",
]


def random_case(seed):
    """A truth that ignores the shape, along a variable that may be skewed, tied or in clumps."""
    rng, shape = np.random.default_rng(seed), list(SHAPES)[seed % 4]
    n = int(rng.choice([80, 300]))
    x = [
        rng.uniform(size=n),
        rng.lognormal(0, 1.5, n),
        rng.integers(rng.integers(3, 8), size=n),
        rng.normal(size=n) + 20 * rng.integers(2, size=n),
        rng.exponential(size=n) * rng.integers(2, size=n),
    ][rng.integers(5)] * 10.0 ** rng.integers(-4, 5)
    ranks, z, g = pd.Series(x).rank(pct=True), rng.normal(size=n), rng.integers(12, size=n)
    eta = rng.uniform(0, 1.5) * np.sin(rng.uniform(1, 9) * ranks + rng.uniform(0, 7))
    eta += rng.normal(0, 0.4, 12)[g]
    y, rows = eta + rng.normal(size=n), pd.DataFrame({"x": x, "z": z, "g": g})
    rows = rows.assign(y=y, time=np.exp(y / 2), event=rng.uniform(size=n) < 0.8, binary=y > 0)
    rows["visits"] = rng.negative_binomial(3, 1 / (1 + np.exp(eta)))
    rows["grade"] = pd.qcut(y, 4, labels=list("abcd"))
    term = rng.choice(["nb(x", "s(x", "s(x, k=3", "s(x, k=7"]) + f", shape='{shape}')"
    return MODELS[seed % len(MODELS)].format(term), rows, shape


@pytest.mark.parametrize("seed", range(44))
def test_the_shape_holds_between_and_far_beyond_the_data_in_the_estimate_and_its_draws(seed):
    formula, rows, shape = random_case(seed)
    results = quietly(formula, rows)
    (label,) = (label for label in results.term_tests().index if "shape" in label)
    fit, encoder = results.fitted_model, results.fitted_model.encoder
    (placed,) = fit.by_label()[label]
    for reach in (0.1, 100):
        x = np.linspace(-reach, 1 + reach, 1501) * np.ptp(rows.x) + rows.x.min()
        assert_shape(results.partial_effect(label, x).effect, shape)
        grid = encoder.encode_term(placed.part, placed.term.label, pd.DataFrame({"x": x}))
        draws = placed.term.effect(grid, fit.draws[:, placed.span].T)
        assert_shape(fit.predictors[placed.part].unit * draws.T, shape)


@pytest.mark.parametrize("term", [UP, "nb(x, shape='increasing')"])
def test_a_rising_curve_agrees_with_pcls_and_beats_isotonic_regression(term):
    rows, grid = pd.DataFrame(R["rows"]), pd.DataFrame({"x": R["grid"]})
    results = drift(f"rising | {term} ~ normal", rows).fit()
    assert_allclose(results.predict(grid), R["increasing"], atol=0.03)
    truth = 2 / (1 + np.exp(-20 * (rows.x - 0.5)))
    steps = IsotonicRegression().fit_transform(rows.x, rows.rising)
    assert np.std(results.predict() - truth) < np.std(steps - truth)


def test_a_shape_that_does_not_bind_changes_nothing():
    rows = sample(lambda x: 3 * x + 2 * x**2)
    held, free = (drift(f"y | {term} + z ~ drift", rows).fit() for term in (UP, "s(x)"))
    assert_allclose(held.predict(), free.predict(), atol=1e-3)
    assert_allclose(held.term_tests(), free.term_tests(), rtol=0.01)


def test_a_few_values_can_be_flat_and_then_jump():
    rows = sample(lambda x: 2.0 * (x > 0.6), sd=0.1).assign(x=lambda d: np.floor(5 * d.x))
    found = drift(f"y | {UP} ~ normal", rows).fit().predict(pd.DataFrame({"x": range(5)}))
    assert_allclose(found, IsotonicRegression().fit(rows.x, rows.y).predict(range(5)), atol=0.01)


@pytest.mark.parametrize("values", [2, 1000])
def test_data_against_the_shape_give_a_flat_curve_and_a_warning(values):
    rows = sample(lambda x: -2 * x).assign(x=lambda d: np.floor(values * d.x))
    with pytest.warns(DataWarning, match="The data contradict the shape of s"):
        results = drift(f"y | {UP} ~ normal", rows).fit()
    assert_allclose(results.predict(), rows.y.mean())
    assert_allclose(results.predict(which="scale"), rows.y.std(), rtol=0.01)
    assert_allclose(results.term_tests().loc[UP, ["edf", "pvalue"]], [0, 1], atol=1e-6)


def test_variances_follow_the_constrained_fit():
    rows = sample(lambda x: -2 * x, sd=0.01)
    rows["y"] += np.random.default_rng(1).normal(0, 0.2, 25)[rows.g]
    held, flat = (quietly(f"y | {term} + (1 | g) ~ normal", rows) for term in (UP, "s(z)"))
    assert_allclose(held.random_cov("(1 | g)"), flat.random_cov("(1 | g)"), rtol=0.1)
    tests = [each.term_tests().statistic["(1 | g)"] for each in (held, flat)]
    assert_allclose(*tests, rtol=0.1)


def test_a_sharp_jump_in_binned_rows_keeps_its_shape():
    rows = sample(lambda x: 2.0 * (x > 0.4), 25_000)
    results, x = drift(f"y | {UP} ~ normal", rows).fit(), np.linspace(-0.4, 1.4, 3001)
    assert_shape(found := results.predict(pd.DataFrame({"x": x})), "increasing")
    assert_allclose(found[abs(x - 0.4) > 0.15], 2.0 * (x > 0.4)[abs(x - 0.4) > 0.15], atol=0.05)


@pytest.mark.parametrize(
    ("term", "sound", "unsound"),
    [
        (UP, lambda x: 1.0 * (x > 0.1), lambda x: (x - 0.2) ** 2 * 3),
        ("s(x, k=7, shape='decreasing')", lambda x: 1.0 * (x < 0.4), lambda x: np.cos(4 * x)),
        ("nb(x, shape='convex')", lambda x: 30 * np.maximum(x - 0.97, 0), lambda x: np.sin(-5 * x)),
    ],
)
def test_a_spline_that_rings_is_no_contradiction_but_a_dip_is(term, sound, unsound):
    drift(f"y | {term} ~ normal", sample(sound, 2000, 0.1)).fit()
    with pytest.warns(DataWarning, match="The data contradict the shape"):
        drift(f"y | {term} ~ normal", sample(unsound, 2000, 0.1)).fit()


def test_a_rising_log_hazard_is_a_falling_time_and_survives_saving(tmp_path):
    rows = sample().assign(time=lambda d: np.exp(-d.y), event=True)
    results = drift(f"Surv(time, event) | {UP} ~ cox", rows).fit(cov_type="cluster", groups="g")
    results.save(tmp_path / "model")
    grid = pd.DataFrame({"x": np.linspace(-0.4, 1.4, 50)})
    found = [
        each.predict(grid, which="survival", at=0.5, uncertainty=True).to_numpy().ravel()
        for each in (results, load(tmp_path / "model"))
    ]
    assert_allclose(*found)
    assert_shape(found[0], "decreasing")
    assert found[0][0] > found[0][-1] + 0.5


def test_each_level_and_a_varying_coefficient_keep_the_shape():
    rows = sample().assign(y=lambda d: d.y * d.z, side=lambda d: d.z > 0)
    x, term = np.linspace(-2, 3, 500), "s(x, by=z, shape='increasing')"
    curve = drift(f"y | {term} ~ normal", rows).fit().partial_effect(term, x).effect
    assert_shape(curve, "increasing")
    assert_allclose(curve[200:300], hinge(x[200:300]), atol=0.25)
    results = quietly("y | s(x, by=side, shape='concave') ~ normal", rows)
    for side in (False, True):
        assert_shape(results.predict(pd.DataFrame({"x": x[160:340], "side": side})), "concave")


def test_the_shape_holds_beside_a_level_for_missing_values():
    rows = sample().assign(x=lambda d: d.x.where(d.g > 2))
    results = drift(f"y | {UP} ~ normal", rows, missing="keep").fit()
    grid = pd.DataFrame({"x": np.linspace(-0.4, 1.4, 500)})
    assert_shape(results.predict(grid, uncertainty=True), "increasing")
    assert results.term_tests().pvalue[UP] < 1e-6


def test_a_likelihood_ratio_is_no_test_of_a_shape():
    free, held = (drift(f"y | {terms} ~ normal", sample()).fit() for terms in ("s(x) + z", UP))
    with pytest.warns(DataWarning, match="does not test it"):
        free.compare_lr_test(held)


def test_other_terms_of_the_variable_are_named():
    with pytest.warns(DataWarning, match=r"need not be increasing in x, which is also in te\(x, z"):
        drift(f"y | {UP} + te(x, z) ~ normal", sample()).fit()
    with pytest.warns(DataWarning, match="only a flat curve has that shape"):
        drift(f"y | {UP} + copy ~ normal", sample().assign(copy=lambda d: 2 * d.x)).fit()
    results = drift("y | x + s(x, shape='convex') | x ~ normal", sample()).fit()
    assert_shape(results.predict(pd.DataFrame({"x": np.linspace(-0.4, 1.4, 500)})), "convex")


@pytest.mark.parametrize(
    ("terms", "options", "error", "message"),
    [
        (f"x + {UP}", {}, FormulaError, "could undo its shape"),
        ("s(x, shape='up')", {}, FormulaError, "increasing"),
        ("s(x, shape='convex', period=1)", {}, FormulaError, "both shape= and period="),
        ("nb(x, shape='convex', units=8)", {}, FormulaError, "both shape= and units="),
        ("te(x, z, shape='convex')", {}, FormulaError, "shape"),
        (UP, {"method": "adam"}, ValueError, "cannot constrain the shape"),
    ],
)
def test_what_cannot_keep_a_shape_is_refused(terms, options, error, message):
    with pytest.raises(error, match=message):
        drift(f"y | {terms} ~ normal", sample()).fit(**options)
