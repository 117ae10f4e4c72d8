import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from drift_formula import FormulaError, drift


def sample(truth, n=1000, sd=0.5):
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(
        {"x": rng.uniform(size=n), "z": rng.uniform(size=n), "g": rng.choice(["a", "b"], n)}
    )
    return rows.assign(truth=truth(rows), y=truth(rows) + rng.normal(0, sd, n))


def error(results, term, rows):
    effect = results.partial_effect(term, rows)["effect"]
    assert effect.mean() == pytest.approx(0, abs=1e-8)
    return np.sqrt(np.mean((effect - rows.truth + rows.truth.mean()) ** 2))


@pytest.mark.parametrize(
    ("term", "truth", "bound"),
    [
        ("nb(x)", lambda d: np.sin(2 * np.pi * d.x), 0.06),
        ("s(x)", lambda d: np.sin(2 * np.pi * d.x), 0.06),
        ("nb(x)", lambda d: 2.0 * (d.x > 0.4) - 1.5 * (d.x > 0.75), 0.14),
        ("nb(x)", lambda d: d.x + 3 * np.exp(-(((d.x - 0.6) / 0.02) ** 2)), 0.11),
        ("nb(x, units=(16, 8), activation='relu')", lambda d: np.abs(4 * d.x - 2), 0.08),
        ("nb2(x, z)", lambda d: np.sin(3 * d.x) * np.cos(4 * d.z), 0.1),
        ("te(x, z)", lambda d: np.sin(3 * d.x) * np.cos(4 * d.z), 0.1),
    ],
)
def test_a_known_effect_is_recovered(term, truth, bound):
    rows = sample(truth)
    results = drift(f"y | {term} ~ normal", rows).fit()
    assert error(results, results.term_tests().index[0], rows) < bound


@pytest.mark.parametrize(("neural", "spline"), [("nb(x)", "s(x)"), ("nb2(x, z)", "te(x, z)")])
def test_a_hidden_layer_learns_an_edge_that_splines_blur(neural, spline):
    rows = sample(lambda d: 2.0 * (d.x > 0.4) * (d.z > 0.5 * ("z" in neural)), 2000)
    errors = [
        error(drift(f"y | {term} ~ normal", rows).fit(), term, rows) for term in (neural, spline)
    ]
    assert errors[0] < 0.75 * errors[1]


@pytest.mark.parametrize("kind", ["nb", "s"])
def test_a_periodic_term_repeats(kind):
    results = drift(
        f"y | {kind}(x, period=1) ~ normal", sample(lambda d: np.sin(2 * np.pi * d.x))
    ).fit()
    assert_allclose(results.partial_effect("x", [0.25, 3.25, -0.75])["effect"], 1, atol=0.12)
    assert results.predict({"x": [0]})[0] == pytest.approx(
        results.predict({"x": [1 - 1e-9]})[0], abs=1e-6
    )


def test_by_gives_each_level_a_centred_curve_and_its_own_mean():
    rows = sample(lambda d: np.where(d.g == "a", np.sin(6 * d.x), 3 + d.x), sd=0.2)
    results = drift("y | nb(x, by=g) ~ normal", rows).fit()
    for level in "ab":  # over all rows, which are summarised in bins for this
        effects = results.partial_effect("nb(x, by=g)", rows.assign(g=level))
        assert_allclose(effects["effect"].mean(), 0, atol=1e-5)
    assert results.params["g[T.b]"] == pytest.approx(3.5, abs=0.1)
    assert (results.predict() - rows.truth).std() < 0.04


def test_a_smooth_gives_way_to_the_terms_beside_it():
    rows = sample(lambda d: 2 * d.x + np.cos(2 * np.pi * d.x) + np.sin(3 * d.z))
    both, alone = (drift(f"y | {terms} ~ normal", rows).fit() for terms in ("x + nb(x)", "nb(x)"))
    assert_allclose(both.predict(), alone.predict(), atol=1e-3)
    assert np.cov(both.partial_effect("nb(x)", rows)["effect"], rows.x)[0, 1] == pytest.approx(
        0, abs=1e-8
    )
    nested = drift("y | nb(x) + nb(z) + nb2(x, z) ~ normal", rows).fit()
    assert nested.partial_effect("nb2(x, z)", rows)["effect"].std() < 0.06
    assert nested.term_tests().pvalue["nb2(x, z)"] > 0.01


def test_a_network_of_two_values_is_a_line(simulated):
    rows = simulated.assign(b=simulated.x > 0.5)
    neural, linear = (drift(f"y | {term} ~ normal", rows).fit() for term in ("nb(b)", "b"))
    assert_allclose([neural.llf, neural.edf], [linear.llf, linear.edf])


def test_the_scale_is_recovered_and_held_beyond_the_range():
    rng = np.random.default_rng(0)
    x = rng.uniform(size=2000)
    results = drift(
        "y | 1 | nb(x) ~ normal", {"x": x, "y": np.exp(np.sin(3 * x)) * rng.normal(size=2000)}
    ).fit()
    with pytest.warns(UserWarning, match="2 of 4 rows lie far outside"):
        scale = results.predict({"x": [0.1, 0.5, 2, 9]}, "scale")
    assert_allclose(scale[:2], np.exp(np.sin([0.3, 1.5])), rtol=0.12)
    assert scale[2] == pytest.approx(scale[3])


def test_bands_at_once_are_wider_and_a_contrast_is_exact_at_its_reference():
    results = drift("y | nb(x) ~ normal", sample(lambda d: np.sin(6 * d.x))).fit()
    whole = results.partial_effect("nb(x)", simultaneous=True)
    assert ((whole.upper - whole.effect) / whole.se).between(2.6, 3.4).all()
    contrast = results.partial_effect("nb(x)", [0.2, 0.8], reference=0.2)
    assert_allclose(contrast.iloc[0, 1:], 0, atol=1e-10)
    assert contrast.effect[1] == pytest.approx(results.predict({"x": [0.2, 0.8]}).diff()[1])
    with pytest.raises(FormulaError, match=r"nb\(x\)"):
        results.partial_effect("nb(y)")
