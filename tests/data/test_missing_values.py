"""missing="keep"."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

from drift_formula import DataError, DataWarning, cross_validate, drift, fit_groups, load
from drift_formula.sklearn import DriftRegressor


def simulate(n, seed=0):
    """Each column has an effect of its own where it is missing."""
    rng = np.random.default_rng(seed)
    x, z, w = rng.uniform(-2, 2, (3, n))
    g = rng.choice(list("abc"), n).astype(object)
    x[rng.random(n) < 0.25], z[rng.random(n) < 0.15], g[rng.random(n) < 0.2] = np.nan, np.nan, None
    mean = np.where(np.isnan(x), 2, np.sin(2 * x)) + np.where(np.isnan(z), -1, z)
    mean += (g == "b") - 1.0 * pd.isna(g)
    y = mean + 0.3 * rng.normal(size=n)
    return pd.DataFrame({"y": y, "x": x, "z": z, "w": w, "g": g, "mean": mean})


DATA, NEW = simulate(500), simulate(200, 1)
FILLED = DATA.fillna({"x": DATA["x"].mean(), "z": DATA["z"].mean(), "g": "missing"}).assign(
    mx=1.0 * DATA["x"].isna(), mz=1.0 * DATA["z"].isna()
)


def keep(formula, data=DATA, **options):
    return drift(formula, data, missing="keep", **options).fit()


@pytest.fixture(scope="module")
def smooth():
    return keep("y | nb(x) + s(z) + g + w ~ normal")


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ("x + g", "x + mx + g"),
        ("x*g", "(x + mx)*g"),
        ("x*z", "(x + mx)*(z + mz)"),
        ("x + I(x**2)", "x + I(x**2) + mx"),
        ("poly(x, 2) + log(z + 3)", "x + I(x**2) + mx + np.log(z + 3) + mz"),
        ("C(x > 0) + interaction(g, w > 0)", "I((x > 0) * (1 - mx)) + mx + g*I(w > 0)"),
    ],
)
def test_linear_terms_are_least_squares_with_indicators(ours, theirs):
    found, expected = keep(f"y | {ours} ~ normal"), smf.ols(f"y ~ {theirs}", FILLED).fit()
    np.testing.assert_allclose(found.predict(DATA), expected.fittedvalues, atol=1e-6)
    assert found.params.notna().all()


def test_coefficients_are_named_and_measured_from_the_mean():
    found, expected = keep("y | x + g ~ normal").params, smf.ols("y ~ x + mx + g", FILLED).fit()
    np.testing.assert_allclose(
        found[["x", "x[missing]", "g[T.missing]"]],
        expected.params[["x", "mx", "g[T.missing]"]],
        atol=1e-6,
    )


def test_a_weight_of_two_is_the_row_twice():
    counts = 1 + np.arange(len(DATA)) % 2
    weighted = keep("y | x + g ~ normal", DATA.assign(n=counts), weights="n")
    repeated = keep("y | x + g ~ normal", DATA.loc[DATA.index.repeat(counts)])
    pd.testing.assert_series_equal(weighted.params, repeated.params)


def test_complete_data_gives_the_same_fit_and_the_default_still_drops():
    complete, formula = DATA.dropna(), "y | nb(x) + z*g ~ normal"
    with pytest.warns(DataWarning, match="Most rows were dropped.*keep"):
        dropped = drift(formula, DATA).fit()
    assert dropped.nobs == len(complete)
    np.testing.assert_allclose(keep(formula, complete).predict(), dropped.predict().dropna())


@pytest.mark.parametrize(
    "terms",
    [
        "nb(x) + s(z) + g",
        "x + nb(x) + z + (1 | g)",
        "te(x, z) + g",
        "nb2(x, z) + g",
        "nb(x) + nb(z) + nb2(x, z) + g",
        "s(x, by=g) + z",
        "s(x) + s(w, by=z) + z + g",
        "nb(x) + z + strata(g)",
        "nb(.) - mean | nb(.) - mean",
    ],
)
@pytest.mark.filterwarnings("ignore:With strata")
def test_each_term_recovers_the_truth_and_is_saved(terms, tmp_path):
    found = keep(f"y | {terms} ~ normal")
    predicted = found.predict(NEW)
    assert found.nobs == len(DATA)
    for rows in (NEW["x"].isna(), NEW["z"].isna(), NEW["g"].isna(), NEW["x"].notna()):
        assert np.sqrt(np.mean((predicted - NEW["mean"])[rows].to_numpy() ** 2)) < 0.25
    found.save(tmp_path / "model")
    pd.testing.assert_series_equal(load(tmp_path / "model").predict(NEW), predicted)


def test_a_curve_shows_its_missing_level(smooth):
    effect = smooth.partial_effect("nb(x)")
    assert effect["x"].isna().tolist() == [False] * 200 + [True]
    assert effect["lower"].iloc[-1] < 2 - np.sin(2 * DATA["x"]).mean() < effect["upper"].iloc[-1]
    text = " ".join(str(smooth.summary()).split())
    assert "nb(x)[x missing]" in text and f"x ({DATA['x'].isna().sum()} rows)" in text
    figure = smooth.plot_effects(["nb(x)", "g"])
    curve, levels = figure.axes
    assert curve.child_axes[0].lines[0].get_ydata() == pytest.approx(effect["effect"].iloc[-1])
    assert levels.get_yticklabels()[-1].get_text() == "missing"
    plt.close(figure)


def test_a_gap_that_training_lacked_is_the_average_with_a_warning():
    complete = DATA.dropna()
    found, row = keep("y | nb(x) + z + g ~ normal", complete), complete.iloc[[0]]
    for name in ("x", "z", "g"):
        average = found.predict(
            row.iloc[[0] * len(complete)].assign(**{name: complete[name].array})
        )
        with pytest.warns(DataWarning, match=f"no missing value in '{name}'.*average"):
            assert found.predict(row.assign(**{name: None})).item() == pytest.approx(average.mean())
    with pytest.raises(DataError, match="did not see"):
        found.predict(row.assign(g="d"))


@pytest.mark.filterwarnings("ignore:.*latent")
def test_where_missing_has_no_meaning():
    with pytest.raises(DataError, match=r"offset\(z\) can have no level"):
        drift("y ~ x + offset(z)", DATA, missing="keep")
    found = keep("y | x + offset(w) + strata(g) ~ colr", DATA.dropna(subset="g"))
    for name in ("w", "g"):
        with pytest.warns(DataWarning, match="NaN"):
            assert found.predict(NEW.dropna()[:1].assign(**{name: None})).isna().all()
    with pytest.raises(DataError, match="Every value of 'x'"):
        drift("y ~ x", DATA.assign(x=np.nan), missing="keep")
    with pytest.raises(ValueError, match="loair needs every value"):
        drift("y | x ~ loair", DATA, missing="keep")
    with pytest.raises(ValueError, match="'drop' or 'keep'"):
        drift("y ~ x", DATA, missing="raise")


def test_a_missing_response_is_still_dropped():
    found = keep("y | x ~ normal", DATA.assign(y=DATA["y"].where(DATA.index > 9)))
    assert "10 rows with missing values (in y) were dropped." in found.summary().extra_txt


def test_a_slope_is_averaged_over_the_rows_that_have_one(smooth):
    with pytest.warns(DataWarning, match="leaves out .* lack z"):
        assert smooth.contrast("z")["estimate"].item() == pytest.approx(1, abs=0.05)
    assert smooth.average()["estimate"].item() == pytest.approx(DATA["y"].mean())


def test_folds_groups_and_scikit_learn_keep_the_rows(smooth):
    formula = "y | s(x) + z + g ~ normal"
    assert cross_validate(formula, DATA, missing="keep", cv=2)["rows"].sum() == len(DATA)
    fits = fit_groups(formula, DATA.assign(half=DATA.index % 2), "half", missing="keep")
    assert [each.nobs for each in fits.values()] == [250, 250]
    model = DriftRegressor(formula, missing="keep").fit(DATA[["x", "z", "g"]], DATA["y"])
    assert model.score(NEW[["x", "z", "g"]], NEW["y"]) > 0.9
    assert smooth.validate(NEW).table["estimate"].notna().all()


def test_many_rows_are_binned_around_their_gaps():
    found = keep("y | s(x) + z + g ~ normal", simulate(30_000, 2))
    np.testing.assert_allclose(found.predict(NEW), NEW["mean"], atol=0.05)


@pytest.mark.parametrize("seed", range(3))
def test_a_row_is_predicted_alike_whatever_gaps_the_others_have(seed):
    found = keep("y | poly(x, 2)*g + s(z, k=5) | z ~ normal")
    chosen = np.random.default_rng(seed).choice(len(NEW), 1 + 2 * seed)
    np.testing.assert_allclose(found.predict(NEW.iloc[chosen]), found.predict(NEW).iloc[chosen])


def test_a_shape_holds_beside_a_missing_level():
    effect = keep('y | s(z, shape="increasing") + s(x) + g ~ normal').partial_effect("z")["effect"]
    assert np.diff(effect[:-1]).min() > -1e-8 and effect.iloc[-1] == pytest.approx(-1, abs=0.2)
