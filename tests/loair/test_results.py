import copy
import pickle

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy import stats

from drift_formula import cross_validate, drift, load
from drift_formula.exceptions import ConvergenceWarning, DataError, DataWarning
from drift_formula.loair import LoairResults, loair
from drift_formula.loair.fit import HeldOutErrors


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def test_least_squares_agrees_with_statsmodels(adapted, curved):
    reference = smf.ols("y ~ x + np.log(z) + g", curved).fit()
    for name in "params", "bse":
        expected = getattr(reference, name).rename({"np.log(z)": "log(z)"})
        for fit in adapted, adapted.ols:
            pd.testing.assert_series_equal(getattr(fit, name), expected, check_like=True)
    assert f"{reference.rsquared:.4f}" in str(adapted.summary())
    assert f"{reference.conf_int(0.1).at['x', 1]:.4f}" in str(adapted.summary(0.1))


def test_the_model_name_gives_the_same_fit(fit_briefly, curved):
    named = fit_briefly(drift("y | x + z ~ loair", curved))
    assert isinstance(named, LoairResults)
    assert named.predict().equals(fit_briefly(loair("y ~ x + z", curved)).predict())


def test_local_coefficients_times_the_design_row_give_the_prediction(adapted):
    coefficients = adapted.local_coefficients()
    assert list(coefficients) == list(adapted.ols.params.index)
    products = coefficients * adapted.ols.model.exog
    np.testing.assert_allclose(products.sum(axis=1), adapted.predict(), atol=1e-12)


def test_local_slopes_recover_the_true_derivative_where_coefficients_do_not(adapted, unseen_rows):
    inside = unseen_rows.query("10.3 < x < 13.7 and z > 1.5")
    slopes, truth = adapted.local_slopes(inside), inside["x"] - 12
    assert list(slopes) == ["x", "z"]
    assert (slopes["x"] - truth).abs().mean() < 0.15
    assert (slopes["z"] - 1 / inside["z"]).abs().mean() < 0.05
    assert (adapted.local_coefficients(inside)["x"] - truth).abs().mean() > 0.6


@pytest.mark.parametrize("terms", ["x + I(x**2) + log(z)", "poly(x, 2) + z:g + x:z", "x + z + x2"])
def test_local_slopes_are_the_derivative_of_predict(fit_briefly, curved, terms):
    frame = curved.assign(x2=2 * curved["x"])
    results, new = fit_briefly(loair(f"y ~ {terms}", frame)), frame.head(20)
    for name, slopes in results.local_slopes(new).items():
        up, down = (results.predict(new.assign(**{name: new[name] + h})) for h in (1e-5, -1e-5))
        np.testing.assert_allclose(slopes, (up - down) / 2e-5, rtol=1e-5, atol=1e-7)


def test_slopes_are_per_day_and_a_number_used_as_a_factor_has_none(fit_briefly, curved):
    frame = curved.assign(when=pd.Timestamp("2020") + pd.to_timedelta(curved["x"].round(1), "D"))
    results, hour = fit_briefly(loair("y ~ when + z:C(w)", frame)), pd.Timedelta(hours=1)
    up, down = (results.predict(frame.assign(when=frame["when"] + h)) for h in (hour, -hour))
    slopes = results.local_slopes()
    assert list(slopes) == ["when", "z"]
    np.testing.assert_allclose(slopes["when"], (up - down) * 12, atol=0.01)


def test_prediction_intervals_hold_new_responses(adapted, unseen_rows):
    limits = adapted.get_prediction(unseen_rows).summary_frame(0.1)
    assert limits["estimate"].equals(adapted.predict(unseen_rows))
    assert 0.84 < unseen_rows["y"].between(limits["lower"], limits["upper"]).mean() < 0.96


def test_the_interval_is_the_conformal_rank_of_the_weighted_errors():
    errors = np.arange(1.0, 40) * (-1) ** np.arange(39)
    assert HeldOutErrors.of(errors, np.ones(39)).half_width(0.1) == 36
    assert HeldOutErrors.of(errors[:3], np.array([30.0, 6, 3])).half_width(0.1) == 2
    many = np.arange(1.0, 100_000)
    assert 95_000 <= HeldOutErrors.of(many, np.ones(len(many))).half_width(0.05) <= 95_050


def test_an_interval_beyond_the_validation_rows_warns_and_stays_finite(adapted, curved):
    prediction = adapted.get_prediction(curved)
    with pytest.warns(DataWarning, match="needs 999 validation rows and the fit had 120"):
        wide = prediction.summary_frame(0.001)
    assert (wide["upper"] - prediction.summary_frame(0.01)["upper"]).between(0, 1).all()
    with pytest.raises(ValueError, match="alpha"):
        prediction.summary_frame(95)


def test_the_log_score_is_near_that_of_the_truth(adapted, unseen_rows):
    density = adapted.distribution(unseen_rows).logpdf(unseen_rows["y"])
    np.testing.assert_allclose(adapted.loglikeobs(unseen_rows), density)
    assert adapted.log_score(unseen_rows) == pytest.approx(-stats.norm(0, 0.2).entropy(), abs=0.1)


def test_the_summary_gives_each_spread_over_the_rows_that_use_the_coefficient(adapted, curved):
    rows = {row[0]: row[1:] for row in adapted.summary().tables[2].data}
    used = adapted.local_coefficients().loc[curved["g"] == "b", "g[T.b]"]
    limits = adapted.params["g[T.b]"] + adapted.bse["g[T.b]"] * stats.norm.ppf([1e-6, 1 - 9e-6])
    expected = [used.mean(), used.std(ddof=0), *used.quantile([0.05, 0.95]), *limits]
    np.testing.assert_allclose(np.array(rows["g[T.b]"], dtype=float), expected, atol=3e-3)


def test_the_plot_shows_local_coefficients_over_the_ols_estimate(adapted, curved):
    axes = {ax.get_title(): ax for ax in adapted.plot_effects().axes}
    assert set(axes) == {"Intercept", "x", "log(z)", "g"}
    points = axes["x"].collections[0].get_offsets()
    rows = np.column_stack([curved["x"], adapted.local_coefficients()["x"]])
    gaps = np.abs(rows[:, None] - points.data) / np.ptp(rows, axis=0)
    assert gaps.max(axis=2).min(axis=1).max() < 0.005
    assert axes["x"].lines[-1].get_ydata()[0] == adapted.params["x"]


def test_the_plot_takes_terms_and_axes(adapted):
    figure, axes = plt.subplots(1, 2)
    assert adapted.plot_effects(["g", "x"], ax=axes) is figure
    assert [ax.get_title() for ax in axes] == ["g", "x"]
    with pytest.raises(ValueError, match="no term 'q'"):
        adapted.plot_effects("q")


def test_comparison_puts_it_ahead_of_ols_and_beside_the_gam(adapted, unseen_rows):
    errors = adapted.compare("ols", "gam", test=unseen_rows).table["rmse"]
    assert errors["ols"] > 2.5 * errors["loair"]
    assert errors["loair"] == pytest.approx(errors["gam"], rel=0.1)


def test_folds_are_refitted_with_the_options_of_the_fit(fit_briefly, curved):
    results = fit_briefly(loair("y ~ x", curved), 3, level=1e-6)
    with pytest.warns(ConvergenceWarning, match="epochs=3"):
        errors = results.compare("ols", cv=2).table["rmse"]
    assert errors["loair"] == pytest.approx(errors["ols"], rel=1e-5)


def test_cross_validation_scores_each_fold(curved):
    scores = cross_validate("y | x + log(z) + g ~ loair", curved, cv=2)
    assert len(scores) == 2
    assert scores["rmse"].between(0.17, 0.27).all()


def test_copies_predict_the_same(adapted):
    for twin in copy.deepcopy(adapted), pickle.loads(pickle.dumps(adapted)):
        assert twin.predict().equals(adapted.predict())


def test_a_saved_fit_has_its_rows_only_when_asked(adapted, curved, tmp_path):
    adapted.save(tmp_path / "bare")
    bare = load(tmp_path / "bare")
    assert bare.local_slopes(curved).equals(adapted.local_slopes())
    for needs_rows in bare.predict, bare.compare, lambda: bare.ols:
        with pytest.raises(DataError, match="data=True"):
            needs_rows()

    adapted.save(tmp_path / "full", data=True)
    full = load(tmp_path / "full")
    assert full.ols.resid.equals(adapted.ols.resid)
    assert set(full._sample.frame) == {"x", "z", "g", "y"}


def test_a_code_for_missing_values_is_named():
    rng = np.random.default_rng(0)
    rows = {"age": np.r_[rng.uniform(20, 80, 90), [999] * 10], "y": rng.normal(size=100)}
    with pytest.warns(UserWarning, match="age|epochs") as caught:
        loair("y ~ age", rows).fit(epochs=1)
    assert any("age (999)" in str(warning.message) for warning in caught)
