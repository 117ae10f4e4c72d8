"""A precision weight divides its row's variance, and the row counts once."""

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import stats

from drift_formula import DataWarning, cross_validate, drift, kaplan_meier, load

PRECISION = {"weights": "w", "weight_type": "precision"}
FORMULA = "y | x + g ~ normal"


@pytest.fixture
def means(frame):
    rng = np.random.default_rng(3)
    w = np.exp(rng.uniform(0, 5, len(frame)))
    return frame.assign(w=w, y=frame.x / 50 + rng.normal(size=len(frame)) / np.sqrt(w))


@pytest.fixture
def results(means):
    return drift(FORMULA, means, **PRECISION).fit()


@pytest.mark.parametrize("terms", ["s(x) + g | 1", "x | z", "x + deep(z, t) | 1"])
def test_every_term_fits_as_with_an_offset_on_log_sigma(means, terms):
    ours = drift(f"y | {terms} ~ normal", means, **PRECISION).fit()
    written = drift(f"y | {terms} + offset(-log(w) / 2) ~ normal", means).fit()
    assert_allclose(ours.predict(means, "quantile", 0.9), written.predict(means, "quantile", 0.9))
    assert ours.aic == pytest.approx(written.aic)


def test_a_new_row_has_its_own_weight_or_else_the_median(means, results):
    sigma, row = np.exp(results.params["scale:Intercept"]), {"x": 5, "g": "a"}
    spreads = results.distribution(pd.DataFrame(row | {"w": [4, np.nan, 0]})).std()
    assert_allclose(spreads, sigma / np.sqrt([4, means.w.median(), means.w.median()]))
    assert_allclose(results.distribution(row).std(), spreads[1])
    terms = results.predict(means, "terms")
    log_sigma = terms.filter(like="scale:").sum(axis=1) + terms.attrs["constant"]["scale"]
    assert_allclose(np.exp(log_sigma), sigma / np.sqrt(means.w))


@pytest.mark.parametrize("size", [1e-9, 1e9])
def test_the_size_of_the_weights_changes_only_sigma(means, results, size):
    scaled = drift(FORMULA, means.assign(w=means.w * size), **PRECISION).fit()
    assert_allclose(scaled.bse, results.bse)
    new = means[["x", "g"]]
    assert_allclose(scaled.predict(new, "quantile", 0.9), results.predict(new, "quantile", 0.9))


def test_a_row_counts_once_in_averages_and_scores(means, results):
    for newdata in None, means:
        average = results.average(newdata=newdata)["estimate"].item()
        assert average == pytest.approx(results.predict().mean())
    spread = np.exp(results.params["scale:Intercept"]) / np.sqrt(means.w)
    each = stats.norm.logpdf(means.y, results.predict(), spread)
    assert results.log_score(means) == pytest.approx(each.mean())
    assert "w (precision)" in results.summary().as_text()


def test_held_out_rows_are_scored_with_their_own_variance(means, results):
    train, test = means[:40], means[40:]
    theirs = smf.wls("y ~ x + g", train, weights=train.w).fit()
    folds = [(np.arange(40), np.arange(40, 60))]

    def log_score(df):
        spread = np.sqrt(theirs.ssr / df / test.w)
        return stats.norm.logpdf(test.y, theirs.predict(test), spread).mean()

    scores = cross_validate(FORMULA, means, folds, **PRECISION)
    assert scores["log_score"].item() == pytest.approx(log_score(theirs.df_resid))
    table = results.compare("ols", cv=folds).table
    assert table.loc["ols", "log_score"] == pytest.approx(log_score(theirs.df_resid))


def test_a_saved_model_keeps_them(means, results, tmp_path):
    results.save(tmp_path / "means.drift")
    loaded = load(tmp_path / "means.drift")
    for new in means, means[["x", "g"]]:
        assert_allclose(loaded.distribution(new).std(), results.distribution(new).std())


def test_a_dask_frame_gives_the_same_fit(means, results):
    with dask.config.set(scheduler="synchronous"):
        summed = drift(FORMULA, dd.from_pandas(means, 3), **PRECISION).fit()
    assert_allclose([summed.params, summed.bse], [results.params, results.bse], rtol=1e-6)
    assert (summed.nobs, summed.llf) == pytest.approx((results.nobs, results.llf))


def test_the_warning_of_fractional_frequencies_names_them(means):
    with pytest.warns(DataWarning, match='weight_type="precision" to the model normal'):
        drift(FORMULA, means, weights="w").fit()


@pytest.mark.parametrize(
    "formula", ["y ~ x", "e | x ~ logit", "k | x ~ poisson", "t | x ~ weibull"]
)
def test_a_model_without_a_normal_error_refuses_them(means, formula):
    with pytest.raises(ValueError, match=r"no such variance\. Use the model normal or lognormal"):
        drift(formula, means, **PRECISION)


def test_they_need_a_column_and_a_model(means):
    with pytest.raises(ValueError, match="needs the column"):
        drift(FORMULA, means, weight_type="precision")
    with pytest.raises(ValueError, match="kaplan_meier has no variance"):
        kaplan_meier("Surv(t, e) ~ 1", means, **PRECISION)
