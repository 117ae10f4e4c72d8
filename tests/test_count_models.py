"""poisson, negbin and Binomial in the plots, report, comparison, groups and scikit-learn."""

import itertools

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import stats
from sklearn.model_selection import KFold, cross_val_score

from drift_formula import DataError, cross_validate, drift, fit_groups, load, scores
from drift_formula.sklearn import DriftRegressor

FORMULAS = {
    "poisson": "events | s(x) + g + offset(log(years)) ~ poisson",
    "negbin": "claims | s(x) + g + offset(log(years)) ~ negbin",
    "logit": "Binomial(hits, trials) | s(x) + g ~ logit",
    "probit": "Binomial(hits, trials) | s(x) + g ~ probit",
}
every_model = pytest.mark.parametrize("name", FORMULAS)


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


@pytest.fixture(scope="module")
def rows():
    rng, n = np.random.default_rng(0), 400
    x, g, years = rng.uniform(-1, 1, n), rng.choice(["a", "b"], n), rng.uniform(1, 4, n)
    signal, trials = np.sin(2 * x) + 0.5 * (g == "b"), rng.integers(1, 30, n)
    return pd.DataFrame(
        {
            "x": x,
            "g": g,
            "years": years,
            "trials": trials,
            "events": rng.poisson(years * np.exp(signal)),
            "claims": rng.poisson(years * np.exp(signal) * rng.gamma(2, 1 / 2, n)),
            "hits": rng.binomial(trials, stats.logistic.cdf(signal - 0.5)),
        }
    )


@pytest.fixture(scope="module")
def fits(rows):
    return {name: drift(formula, rows).fit() for name, formula in FORMULAS.items()}


def bar_ends(figure):
    (panel,) = (ax for ax in figure.axes if ax.get_title() == "Hanging rootogram")
    return np.array([bar.get_y() for bar in panel.containers[0]])


@every_model
def test_the_rootogram_of_a_true_model_ends_near_zero(fits, name):
    assert np.mean(np.abs(bar_ends(fits[name].plot_diagnostics())) < 1) > 0.85


def test_the_rootogram_shows_the_zeros_that_poisson_misses(fits, rows):
    assert bar_ends(fits["poisson"].plot_diagnostics(rows.assign(events=rows.claims)))[0] < -1


def test_the_rootogram_counts_a_weighted_row_as_its_copies(rows):
    table = rows.groupby(["claims", "g"]).size().rename("n").reset_index()
    weighted = drift("claims | g ~ negbin", table, weights="n").fit().plot_diagnostics()
    copied = drift("claims | g ~ negbin", rows).fit().plot_diagnostics()
    assert_allclose(bar_ends(weighted), bar_ends(copied), atol=1e-4)


@every_model
def test_the_report_has_effects_and_a_rootogram(fits, name, tmp_path):
    fits[name].report(tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert page.count("<img") == 2
    assert "rootogram" in page


def test_successes_are_drawn_at_the_median_trials_or_at_those_given(fits, rows):
    fit, new = fits["logit"], pd.DataFrame({"x": [0.3], "g": ["b"]})
    for given, trials in ((new, np.sort(rows.trials)[200]), (new.assign(trials=6), 6)):
        counts, heights = fit.plot_distribution(given).axes[0].lines[0].get_data()
        assert_allclose(heights, stats.binom(trials, fit.predict(new).item()).pmf(counts))
    centiles = fit.plot_distribution(which="centiles", along="x").axes[0]
    assert f"trials = {np.sort(rows.trials)[200]}" in centiles.get_title()


@pytest.mark.parametrize("term", ["strata(g)", "joint(z)"])
def test_a_dispersion_that_varies_with_a_flow_term_is_saved(term, tmp_path):
    rng = np.random.default_rng(0)
    rows = {"g": rng.choice(["a", "b"], 300), "z": rng.normal(size=300)}
    fit = drift(f"k | {term} ~ negbin", rows | {"k": rng.negative_binomial(2, 0.3, 300)}).fit()
    fit.save(tmp_path / "model")
    assert_allclose(load(tmp_path / "model").predict(rows, "scale"), fit.predict(rows, "scale"))


def test_the_proportion_is_drawn_without_trials_or_training_rows(fits, tmp_path):
    fits["logit"].save(tmp_path / "model")
    loaded = load(tmp_path / "model")
    x, share = loaded.plot_distribution({"g": "b"}, along="x").axes[0].lines[-1].get_data()
    assert_allclose(share, fits["logit"].predict({"x": x, "g": "b"}))
    with pytest.raises(DataError, match="Give 'trials' in newdata"):
        loaded.plot_distribution(which="centiles", along="x")


@pytest.mark.parametrize("which", ["proportion", "probabilities", "cdf", "centiles", "ridgeline"])
@pytest.mark.parametrize(
    ("formula", "along"),
    [
        ("Binomial(hits, hits + misses) ~ x + g", "g"),
        ("Binomial(minimum(hits, 2), 2) ~ x", "x"),
        ("Binomial(hits, trials) ~ x + log(trials)", "x"),
        ("Binomial(hits, trials) ~ x + log(trials)", "trials"),
    ],
)
def test_trials_may_be_a_sum_a_constant_or_a_covariate(rows, formula, along, which):
    fit = drift(formula, rows.assign(misses=rows.trials - rows.hits)).fit()
    for figure in (fit.plot_distribution(which=which, along=along), fit.plot_distribution()):
        assert figure.axes[0].lines
        assert all(np.isfinite(line.get_xydata()).all() for line in figure.axes[0].lines)


@every_model
def test_the_gam_of_the_same_family_scores_and_draws_alike(fits, name):
    comparison = fits[name].compare("gam", cv=2)
    own, gam = comparison.table.loc["drift"], comparison.table.loc["gam"]
    for score in ("log_score", "rps", "rmse", "concordance"):
        assert gam[score] == pytest.approx(own[score], rel=0.02)
    assert not gam["omits"]
    ours, theirs = (line.get_ydata() for line in comparison.plot().axes[0].lines[:2])
    assert_allclose(ours, theirs, atol=0.15)


def test_scores_of_a_fit_are_those_of_scipys_distribution(fits, rows):
    mean, negbin = fits["negbin"].predict(), fits["negbin"]
    size = np.exp(-negbin.params["scale:Intercept"])
    for fit, law, y in (
        (fits["poisson"], stats.poisson(fits["poisson"].predict()), rows.events),
        (negbin, stats.nbinom(size, size / (size + mean)), rows.claims),
        (fits["probit"], stats.binom(rows.trials, fits["probit"].predict()), rows.hits),
    ):
        for score in (scores.log_score, scores.rps, scores.rmse, scores.coverage):
            assert score(fit.distribution(), y) == pytest.approx(score(law, y))


def test_cross_validation_prefers_negbin_for_overdispersed_counts(rows):
    formula = "claims | x + g + offset(log(years)) ~ negbin"
    negbin = cross_validate(formula, rows, cv=2).mean()
    with pytest.warns(UserWarning, match="negbin"):
        poisson = cross_validate(formula.replace("negbin", "poisson"), rows, cv=2).mean()
    assert negbin["log_score"] > poisson["log_score"] + 0.1
    assert negbin["coverage"] > 0.94 > 0.9 > poisson["coverage"]


def test_each_groups_fit_is_the_glm_of_its_rows(rows):
    fits = fit_groups("events | x + I(x**3) + offset(log(years)) ~ poisson", rows, by="g")
    for group, some in rows.groupby("g"):
        glm = smf.glm(
            "events ~ x + I(x**3)", some, family=sm.families.Poisson(), exposure=some.years
        )
        assert_allclose(fits[group].params, glm.fit().params, atol=1e-5)


def test_a_forecast_feeds_back_the_share_of_successes():
    rng, hits, trials = np.random.default_rng(0), [5], np.tile([10, 40], 150)
    for before, now in itertools.pairwise(trials):
        hits.append(rng.binomial(now, stats.logistic.cdf(3 * hits[-1] / before - 1.5)))
    fit = drift("Binomial(k, n) ~ lags(k / n, 1)", {"k": hits, "n": trials}).fit()
    first, second = fit.forecast(2, {"n": [4, 10**6]}, paths=50).paths.to_numpy()
    expected = [fit.predict({"k": [k, 0], "n": [4, 1]}).iloc[1] for k in first]
    assert_allclose(second / 10**6, expected, atol=0.003)


def test_scikit_learn_takes_the_trials_in_y_and_predicts_the_probability(fits, rows):
    X, y = rows[["x", "g"]], rows[["hits", "trials"]]
    regressor = DriftRegressor(FORMULAS["logit"])
    assert_allclose(regressor.fit(X, y).predict(X), fits["logit"].predict())
    folds = list(KFold(2).split(X))
    expected = cross_validate(FORMULAS["logit"], rows, cv=folds)["log_score"]
    assert_allclose(cross_val_score(regressor, X, y, cv=folds), expected)


@pytest.mark.parametrize(
    "formula",
    [
        "claims | x + g + lags(log1p(claims), 2) + offset(log(years)) ~ negbin",
        "Binomial(hits, trials) ~ s(x) + g + lags(hits, 2)",
    ],
)
def test_a_series_of_counts_is_forecast_and_checked(rows, formula):
    fit = drift(formula, rows[:-1]).fit()
    forecast, law = fit.forecast(1, rows[-1:], paths=4000), fit.distribution(rows)
    assert (forecast.paths % 1 == 0).all(axis=None)
    assert forecast.mean().item() == pytest.approx(law.mean()[-1], abs=0.06 * law.std()[-1])
    assert len(bar_ends(fit.plot_diagnostics())) > 10
    assert fit.plot_distribution().axes[0].lines
