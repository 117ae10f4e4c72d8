import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from drift_formula import drift, load

TENSOR = "nb2(x, z, tensor=True)"


def sample(x, z, truth, sd=0.5):
    noise = np.random.default_rng(1).normal(0, sd, len(x))
    return pd.DataFrame({"x": x, "z": z, "truth": truth, "y": truth + noise})


def fit(rows, terms="nb2(x, z)"):
    return drift(f"y | {terms} ~ normal", rows).fit()


def rms(values):
    return float(np.sqrt(np.mean(np.square(values))))


@pytest.fixture(scope="module")
def ring():
    x, z = np.random.default_rng(0).uniform(-0.5, 0.5, (2, 2000))
    return sample(x, z, np.exp(-(((np.hypot(x, z) - 0.3) / 0.1) ** 2)))


@pytest.mark.parametrize("degrees", [20, 45, 110])
def test_turning_the_axes_barely_moves_the_fit(ring, degrees):
    turned = (ring.x + 1j * ring.z).to_numpy() * np.exp(1j * np.radians(degrees))
    other = ring.assign(x=turned.real, z=turned.imag)
    assert rms(fit(ring).predict() - fit(other).predict()) < 0.01  # a tenth of the fit's error
    assert rms(fit(ring, TENSOR).predict() - fit(other, TENSOR).predict()) > 0.02


def test_the_units_and_order_of_the_variables_do_not_matter(ring):
    other = ring.assign(x=5e6 + 1e4 * ring.x, z=1e-5 * ring.z)
    assert_allclose(fit(other, "nb2(z, x)").predict(), fit(ring).predict(), atol=1e-4)


def test_a_ring_is_recovered_better_than_by_the_tensor_product(ring):
    radial, tensor = (rms(fit(ring, t).predict() - ring.truth) for t in ("nb2(x, z)", TENSOR))
    assert radial < min(0.1, tensor)


def unlike(case, seed=0):
    rng = np.random.default_rng([2, seed])
    (a, b), (g, h) = rng.uniform(size=(2, 1500)), rng.normal(size=(2, 1500))
    heavy, levels = rng.standard_t(1.5, 1500), np.floor(6 * a)
    cases = {
        "irrelevant": (a, b, np.sin(10 * a)),
        "additive": (a, b, np.sin(8 * a) + 2 * np.abs(b - 0.5)),
        "skewed": (np.exp(1.5 * g), b, np.sin(1.5 * g) * (1 + b)),
        "heavy-tailed": (heavy, h, np.tanh(heavy) * np.cos(h)),
        "mistyped": (np.r_[1e4, a[1:]], b, np.sin(3 * a) * np.cos(4 * b)),
        "discrete": (levels, h, np.sin(levels) * h / 2 + levels % 2),
        "correlated": (g, g + 0.2 * h, np.sin(2 * g) + 0.3 * h),
        "equal": (g, 3 * g, np.sin(2 * g)),
    }
    return sample(*cases[case])


@pytest.mark.parametrize(
    "case",
    [
        "irrelevant",
        "additive",
        "skewed",
        "heavy-tailed",
        "mistyped",
        "discrete",
        "correlated",
        "equal",
    ],
)
@pytest.mark.filterwarnings("ignore:1 of 500 rows lie far outside")
def test_unlike_variables_are_fitted_about_as_well_as_by_the_tensor_product(case):
    samples = [unlike(case, seed) for seed in range(3)]
    radial, tensor = (
        rms([fit(rows[:1000], terms).predict(rows[1000:]) - rows.truth[1000:] for rows in samples])
        for terms in ("nb2(x, z)", TENSOR)
    )
    assert radial < 1.15 * tensor


@pytest.mark.parametrize("waves", [0, 1])
@pytest.mark.filterwarnings("ignore:3 of 3 rows lie far outside")
def test_far_outside_the_location_is_a_plane_and_the_scale_is_held(ring, waves):
    rows = ring.assign(y=ring.y + waves * np.cos(20 * ring.x) * np.cos(3 * ring.z))
    results = fit(rows, "nb2(x, z) | nb2(x, z)")
    far = {"x": [2, 4, 6], "z": [-1, -2, -3]}
    location, scale = results.predict(far), results.predict(far, "scale")
    assert np.diff(location, 2) == pytest.approx(0, abs=1e-8)
    assert np.abs(location).max() < 2
    assert_allclose(scale, scale[0])
    assert scale[0] == pytest.approx(0.5, rel=0.2)


@pytest.mark.filterwarnings("ignore:.* rows lie far outside")
def test_a_surface_with_every_kind_of_column_predicts_what_its_effect_shows():
    x, z = np.random.default_rng(0).uniform(size=(2, 3000))
    rows = sample(x, z, np.sin(9 * x) + 2 * ((x > 0.5) & (z > 0.4)), sd=0.3)
    results, wider = fit(rows), rows[["x", "z"]] * 1.4 - 0.2
    surface = results.fitted_model.predictors["location"].terms[-1]
    assert surface.aligned and surface.learnt
    level = results.predict(wider) - results.partial_effect("nb2(x, z)", wider)["effect"]
    assert np.ptp(level) < 1e-9


def test_beside_its_curves_a_surface_holds_the_interaction_alone(ring):
    product = np.sin(6 * ring.x) * np.sin(5 * ring.z)
    rows = sample(ring.x, ring.z, np.cos(7 * ring.x) + 2 * ring.z + product)
    results = fit(rows, "nb(x) + nb(z) + nb2(x, z)")
    surface = results.partial_effect("nb2(x, z)", rows)["effect"]
    assert rms(surface - product) < 0.1
    for term in ("nb(x)", "nb(z)"):
        assert abs(np.corrcoef(surface, results.partial_effect(term, rows)["effect"])[0, 1]) < 0.01


def test_by_gives_each_level_a_centred_surface(ring):
    g = np.where(np.arange(2000) % 2, "a", "b")
    truth = np.where(g == "a", ring.truth, 2 + np.sin(4 * (ring.x + ring.z)))
    rows = sample(ring.x, ring.z, truth, sd=0.2).assign(g=g)
    results = fit(rows, "nb2(x, z, by=g)")
    for level in "ab":  # over all rows, which are summarised in bins for this
        effects = results.partial_effect("nb2(x, z, by=g)", rows.assign(g=level))
        assert_allclose(effects["effect"].mean(), 0, atol=1e-3)
    assert rms(results.predict() - truth) < 0.07


@pytest.mark.parametrize("options", ["period=(1, None)", "units=8", "activation='relu'"])
def test_options_of_the_networks_mean_the_tensor_product(ring, options):
    implied, asked = (fit(ring[:300], f"nb2(x, z, {options}{t})") for t in ("", ", tensor=True"))
    assert_allclose(implied.predict(), asked.predict())


@pytest.mark.parametrize("case", ["irrelevant", "correlated"])
def test_a_saved_surface_predicts_the_same(case, tmp_path):
    rows = unlike(case)
    results = fit(rows[:500])
    results.save(tmp_path / "surface.drift")
    assert_allclose(load(tmp_path / "surface.drift").predict(rows), results.predict(rows))


def test_many_rows_at_few_sites_are_fitted_without_binning_error():
    """An unpenalised term's score is then exactly 0 at the exact predictions."""
    rng = np.random.default_rng(0)
    sites = pd.DataFrame(rng.normal(size=(1500, 3)), columns=["a", "b", "v"])
    rows = sites.iloc[rng.integers(1500, size=21_000)].reset_index(drop=True)
    rows["k"] = rng.poisson(np.exp(np.sin(2 * rows["a"]) * rows["b"] / 2 + rows["v"] / 4))
    results = drift("k | nb2(a, b) + v ~ poisson", rows).fit()
    assert abs(results.residuals("response") @ rows["v"]) < 0.01
