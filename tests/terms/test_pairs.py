"""pair(a, b), and the search for pairs that is interactions(k)."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import drift_formula
from drift_formula import FormulaError, cross_validate, drift

FULL = "y | nb(.) + interactions(5) ~ normal"
TRUE = {"pair(x, z)", "pair(u, g)", "pair(g, h)"}


def table(n, seed=0, strength=1.0):
    rng = np.random.default_rng(seed)
    rows = pd.DataFrame(rng.normal(size=(n, 4)), columns=[*"xzuv"])
    rows["g"], rows["h"] = rng.choice([*"abc"], n), rng.choice([*"pq"], n)
    sign = rows.g.map({"a": -1.0, "b": 0.0, "c": 1.0})
    pairs = rows.x * rows.z + sign * np.sin(2 * rows.u) + sign * (rows.h == "p")
    return rows.assign(y=rows.x**2 + rows.v + strength * pairs + rng.normal(0, 0.7, n))


def found(results):
    return {label for label in results.term_tests().index if "," in label}


@pytest.fixture(scope="module")
def rows():
    return table(900)


@pytest.fixture(scope="module")
def results(rows):
    return drift(FULL, rows).fit()


def test_pairs_of_every_kind_are_found_and_improve_new_rows(rows, results):
    assert found(results) == TRUE
    new, additive = table(2000, 1), drift("y | nb(.) ~ normal", rows).fit()
    assert results.log_score(new) > additive.log_score(new) + 0.4
    assert "kept 3 of 15 pairs" in " ".join(str(results.summary()).split())
    assert len(results.plot_effects().axes) >= 9
    assert "x, z (interaction)" in drift_formula.table(results).to_markdown()


def test_a_found_pair_is_the_typed_one_with_a_larger_p_value():
    weak = table(900, strength=0.25)
    searched = drift("y | nb(.) + interactions(1) ~ normal", weak).fit()
    (label,) = found(searched)
    typed = drift(f"y | nb(x) + nb(z) + nb(u) + nb(v) + g + h + {label} ~ normal", weak).fit()
    assert_allclose(searched.predict(), typed.predict(), atol=0.03)
    ratio = searched.term_tests().pvalue[label] / typed.term_tests().pvalue[label]
    assert ratio == pytest.approx(15, rel=0.3)
    assert "There may be more" in " ".join(str(searched.summary()).split())


def test_a_pair_recovers_the_product_and_leaves_the_main_effects_alone(rows, results):
    points = pd.DataFrame({"x": [-1, -1, 1, 1, 0], "z": [-1, 1, -1, 1, 0]})
    effect = results.partial_effect("pair(x, z)", points)
    assert_allclose(effect["effect"], points.x * points.z, atol=0.25)
    own = results.partial_effect("pair(x, z)", rows)["effect"]
    assert_allclose([own.mean(), np.corrcoef(own, rows.x)[0, 1]], 0, atol=0.02)


@pytest.mark.parametrize("noise", ["normal", "heavy tails", "growing", "binary", "overdispersed"])
def test_noise_keeps_no_pair(noise):
    """The covariates are correlated, and their curved effects are modelled as lines."""
    kept = 0
    for seed in range(8):
        rng = np.random.default_rng(seed)
        x = rng.normal(size=(300, 4)) + 0.7 * rng.normal(size=(300, 1))
        mean, model = 0.5 * x[:, 0] + 0.3 * x[:, 1] ** 2, "normal"
        if noise == "binary":
            y, model = 1 * (mean + rng.logistic(size=300) > 0), "logit"
        elif noise == "overdispersed":
            y, model = rng.poisson(np.exp(0.5 * x[:, 0]) * rng.gamma(0.5, 10, 300)), "poisson"
        else:
            spread = np.exp(x[:, 2]) if noise == "growing" else 1
            y = mean + spread * rng.standard_t(2 if noise == "heavy tails" else 1000, 300)
        data = pd.DataFrame(x, columns=[*"abcd"]).assign(y=y)
        with pytest.warns() if noise == "overdispersed" else np.errstate():
            kept += len(found(drift(f"y | . + interactions(3) ~ {model}", data).fit()))
    assert kept == 0


def test_clusters_do_not_buy_pairs():
    rng = np.random.default_rng(0)
    firms = pd.DataFrame(rng.normal(size=(60, 4)), columns=[*"abcy"])
    data = firms.loc[firms.index.repeat(15)].rename_axis("firm").reset_index()
    data["y"] += rng.normal(0, 0.3, len(data))
    model = drift("y | a + b + c + interactions(3) ~ normal", data)
    assert found(model.fit()) and not found(model.fit(cov_type="cluster", groups="firm"))


def test_the_search_ignores_row_order_and_units(rows, results):
    other = drift(FULL, rows.assign(x=1e6 * rows.x + 3e7)[::-1]).fit()
    assert_allclose(other.predict()[::-1], results.predict(), atol=1e-4)


def test_many_rows_are_binned_without_a_change_in_the_answer(monkeypatch):
    model = drift("y | x + z + u + g + h + nb(v) + interactions(4) ~ normal", table(21_000))
    fitted = model.fit()
    assert found(fitted) == TRUE
    monkeypatch.setattr("drift_formula.terms.pair.EXACT_ROWS", 21_000)
    points = pd.DataFrame({"x": [-1, 1], "z": [1.0, 1.0]})
    binned, exact = (each.partial_effect("pair(x, z)", points) for each in (fitted, model.fit()))
    assert_allclose(binned.effect, exact.effect, atol=0.25 * exact.se.min())
    assert_allclose(binned.effect, [-1, 1], atol=3 * binned.se.min())


def test_a_saved_model_needs_no_search_and_folds_repeat_it(rows, results, tmp_path, monkeypatch):
    from drift_formula.fitting.stages import pair_search

    results.save(tmp_path / "model.drift")
    sizes, search = [], pair_search._search
    monkeypatch.setattr(
        pair_search, "_search", lambda *given: sizes.append(len(given[1])) or search(*given)
    )
    loaded = drift_formula.load(tmp_path / "model.drift")
    assert_allclose(loaded.predict(rows), results.predict(rows), rtol=1e-12)
    pd.testing.assert_frame_equal(
        loaded.partial_effect("pair(u, g)"), results.partial_effect("pair(u, g)")
    )
    assert not sizes
    cross_validate("y | x + z + interactions(1) ~ normal", rows, cv=2, n_jobs=1)
    assert sizes == [450, 450]


def test_pairs_in_the_scale_and_of_missing_values():
    rng, data = np.random.default_rng(0), table(1500)
    gone = rng.random(len(data)) < 0.3
    data["y"] = 2 * gone * data.z + np.exp(0.5 * data.u * data.v) * rng.normal(size=len(data))
    formula = "y | x + z + interactions(2) | u + v + x + interactions(2) ~ normal"
    fitted = drift(formula, data.assign(x=data.x.mask(gone)), missing="keep").fit()
    assert found(fitted) == {"pair(x, z)", "scale:pair(u, v)"}


def test_each_cause_has_its_own_pairs(tmp_path):
    rng, data = np.random.default_rng(0), table(900)
    times = rng.exponential(np.exp([data.x * data.z, 0 * data.x]))
    data = data.assign(time=times.min(0), status=(1 + times.argmin(0)) * (data.v < 1))
    fitted = drift("Causes(time, status) | x + z + u + interactions(2) ~ coxph", data).fit()
    fitted.save(tmp_path / "model.drift")
    assert found(drift_formula.load(tmp_path / "model.drift")) == {"1:pair(x, z)"}
    assert "kept 1 of 3" in " ".join(str(fitted.summary()).split())


def test_pairs_that_are_written_or_would_undo_a_shape_are_not_searched(rows):
    formula = "y | x * z + nb(u, shape='increasing') + g + h + interactions(5) ~ normal"
    assert found(drift(formula, rows).fit()) - {"nb(u, shape='increasing')"} == {"pair(g, h)"}


def test_what_cannot_allow_for_the_search_is_refused(rows, results):
    with pytest.raises(ValueError, match="A search chose"):
        results.compare_lr_test(drift("y | nb(.) ~ normal", rows).fit())
    with pytest.raises(ValueError, match=r"pairs found.*pair\(x, z\)"):
        drift_formula.pool([results, drift(FULL, table(900, strength=0)).fit()])
    with pytest.raises(ValueError, match="adam"):
        drift(FULL, rows).fit(method="adam")


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ("x + interactions(3)", "fewer than two"),
        ("x + z + interactions(0)", "number of pairs"),
        ("x + z + interactions(51)", "number of pairs"),
        ("x + z + interactions(2) + interactions(3)", "one search"),
        ("x + z + interactions(x, z)", r"interactions\(10\)"),
    ],
)
def test_a_search_that_makes_no_sense_is_refused(rows, terms, message):
    with pytest.raises(FormulaError, match=message):
        drift(f"y | {terms} ~ normal", rows)


def test_a_strong_pair_in_a_tenth_of_the_rows_is_not_taken_for_noise():
    kept = 0
    for seed in range(10):
        rng = np.random.default_rng(seed)
        data = table(400, seed).assign(z=1.0 * (rng.random(400) < 0.1))
        data["y"] = 4 * data.x * data.z + rng.normal(size=400)
        fitted = drift("y | x + z + u + g + interactions(3) ~ normal", data).fit()
        kept += found(fitted) == {"pair(x, z)"}
    assert kept >= 9


def test_a_strong_pair_does_not_hide_a_weaker_one():
    data = table(500)
    noise = np.random.default_rng(1).normal(size=500)
    data["y"] = 6 * data.x * data.z + data.u * (data.h == "p") + noise
    assert found(drift(FULL, data).fit()) == {"pair(x, z)", "pair(u, h)"}


def test_unrelated_sides_leave_no_noise_in_the_main_effects():
    def product(n, seed):
        data = table(n, seed)
        return data.assign(y=3 * data.x * data.z + data.v)

    data, new = product(600, 0), product(3000, 1)
    lines = drift("y | x + z + pair(x, z) ~ normal", data).fit()
    curves = drift("y | nb(x) + nb(z) + pair(x, z) ~ normal", data).fit()
    assert curves.term_tests().edf[["nb(x)", "nb(z)"]].sum() < 8
    # The main effects are 0, so lines lose nothing beside curves.
    assert lines.log_score(new) > curves.log_score(new) - 0.02


def test_a_gap_that_training_lacked_is_at_the_centre_of_a_pair():
    data = table(600).assign(z=lambda rows: 1.0 * (rows.z > 1.3))
    data["y"] = 3 * data.x * data.z + data.v
    fitted = drift("y | x + z + pair(x, z) ~ normal", data, missing="keep").fit()
    with pytest.warns(drift_formula.DataWarning, match="at their average"):
        off, on, gap = fitted.predict(pd.DataFrame({"x": 1.5, "z": [0, 1, np.nan]}))
    assert gap == pytest.approx(off + data.z.mean() * (on - off), abs=1e-6)


def test_the_dots_of_a_single_column_have_nothing_to_pair(rows):
    fitted = drift(FULL, rows[["x", "y"]]).fit()
    assert_allclose(fitted.predict(), drift("y | nb(x) ~ normal", rows).fit().predict())
    assert "found no pair" in str(fitted.summary())
