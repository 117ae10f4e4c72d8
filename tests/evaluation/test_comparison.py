"""``results.compare``: its table, its summary and its plot."""

import pickle

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy import stats

from drift_formula import DataError, DataWarning, cross_validate, drift, scores


@pytest.fixture(scope="module")
def survival(rows):
    results = drift("Surv(time, event) | s(x) + z + g ~ weibull", rows[:250]).fit()
    return results, results.compare("pam", "km", test=rows[250:])


def curves(figure, title):
    (ax,) = (ax for ax in figure.axes if ax.get_title() == title)
    names = [text.get_text() for text in ax.get_legend().get_texts()]
    return {name: line.get_ydata() for name, line in zip(names, ax.lines, strict=False)}, ax


def test_differences_are_paired_row_by_row(rows):
    train, test = rows[:250], rows[250:]
    results = drift("y | s(x) + z ~ normal", train).fit()
    table = results.compare("ols", test=test).table
    line = smf.ols("y ~ x + z", train).fit()
    law = stats.norm(line.predict(test).to_numpy(), line.scale**0.5)
    paired = law.logpdf(test.y) - results.loglikeobs(test).to_numpy()
    assert table.loc["ols", "log_score_diff"] == pytest.approx(paired.mean(), rel=1e-5)
    assert table.loc["ols", "log_score_se"] == pytest.approx(stats.sem(paired), rel=1e-5)
    for name in ("log_score", "crps", "rmse", "coverage"):
        score = getattr(scores, name)
        expected = score(results.distribution(test), test.y), score(law, test.y)
        np.testing.assert_allclose(table[name], expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("formula", "baseline"),
    [("grade | x + z + g ~ polr", "polr"), ("yes | x + z + g ~ logit", "gam"), ("yes ~ z", "polr")],
)
def test_the_same_model_on_two_likelihoods_scores_the_same(rows, formula, baseline):
    table = drift(formula, rows, weights="w").fit().compare(baseline, cv=2).table
    differences = table.loc[baseline, ["log_score_diff", "rps_diff", "concordance_diff"]]
    np.testing.assert_allclose(differences.astype(float), 0, atol=1e-4)


@pytest.mark.parametrize(
    ("formula", "baselines"),
    [
        ("count | s(x) + z + g ~ count", ()),
        ("time | s(x) + z + g ~ weibull", ("pam",)),
        ("Surv(time, event) | s(x) + z + g ~ cox", ("pam",)),
    ],
)
def test_log_scores_are_on_one_scale(rows, formula, baselines):
    table = drift(formula, rows[:300]).fit().compare(*baselines, test=rows[300:]).table
    assert abs(table["log_score_diff"].iloc[1]) < 0.06


def test_survival_scores_are_the_public_ones(rows, survival):
    (results, comparison), test = survival, rows[250:]
    table, law = comparison.table, results.distribution(test)
    assert table.index.tolist() == ["drift", "pam", "km"]
    assert np.isnan(table.loc["km", "log_score"])
    assert table.loc["km", "concordance"] == pytest.approx(0.5)
    assert table.loc["km", "ibs_diff"] > 2 * table.loc["km", "ibs_se"]
    assert table.loc["drift", "ibs"] == pytest.approx(
        scores.ibs(law, test.time, test.event).iloc[-1]
    )
    reweighted = scores.brier(law, test.time, test.event, method="reweighted")
    np.testing.assert_allclose(comparison.brier.loc["drift", "brier_reweighted"], reweighted)
    pd.testing.assert_series_equal(
        comparison.residuals["drift"], results.residuals("martingale", test), check_names=False
    )
    assert comparison.residuals.corr().loc["drift", "pam"] > 0.95


@pytest.mark.parametrize("names", [[3, 4, 6, 9], ["low", "mid", "high", "top"]])
def test_ordinal_scores_are_the_public_ones_whatever_the_levels(rows, names):
    frame = rows.assign(grade=pd.Categorical.from_codes(rows.grade, names, ordered=True))
    results = drift("grade | x + z ~ polr", frame).fit()
    table = results.compare(test=frame).table
    for prediction in (results.distribution(frame), results.predict(frame)):
        for name in ("log_score", "rps"):
            np.testing.assert_allclose(
                table[name], getattr(scores, name)(prediction, frame.grade), rtol=1e-5
            )


def test_weights_in_the_test_rows_are_copies(rows):
    results = drift("Surv(time, event) | z ~ weibull", rows[:250], weights="w").fit()
    test = rows[250:].reset_index()
    copies = test.loc[test.index.repeat(test.w)].assign(w=1)
    weighted, copied = (results.compare("km", test=t).table for t in (test, copies))
    pd.testing.assert_frame_equal(
        weighted.drop(columns="rows"), copied.drop(columns="rows"), rtol=1e-4
    )


def test_folds_are_those_of_cross_validate(rows):
    formula = "y | x + z ~ normal"
    comparison = drift(formula, rows).fit().compare("gam", cv=3, seed=4)
    own = comparison.folds.xs("drift", level="model")
    pd.testing.assert_frame_equal(own, cross_validate(formula, rows, cv=3, seed=4))


def test_a_new_level_is_left_out_for_every_model_and_counted(rows):
    results = drift("y | x + g ~ normal", rows[:250]).fit()
    test = rows[250:].assign(g=np.where(np.arange(150) < 4, "new", rows.g[250:]))
    with pytest.warns(DataWarning, match="4 held-out rows"):
        table = results.compare("ols", "gam", test=test).table
    assert table[["rows", "left_out"]].to_numpy().tolist() == [[146, 4]] * 3
    expected = results.compare("ols", "gam", test=test[4:]).table
    pd.testing.assert_frame_equal(table.assign(left_out=0), expected)


def test_clustered_fits_get_clustered_errors(rows):
    def error(frame, **options):
        fit = drift("y | z ~ normal", frame).fit(**options)
        return fit.compare("ols", cv="fold").table.loc["ols", "crps_se"]

    single = rows.assign(id=np.arange(len(rows)))
    fourfold = pd.concat([single] * 4)
    clustered = error(fourfold, cov_type="cluster", groups="id")
    assert clustered == pytest.approx(2 * error(fourfold), rel=0.01)


def test_loair_is_compared_with_a_line_and_a_curve(rows):
    comparison = drift("y | x + z + g ~ loair", rows[:300]).fit().compare(test=rows[300:])
    errors = comparison.table["rmse"]
    assert errors.index.tolist() == ["loair", "ols", "gam"]
    assert errors["gam"] < 0.8 * errors["ols"]
    assert [ax.get_title() for ax in comparison.plot().axes] == ["Held-out score"] * 2


def test_the_overlay_puts_a_time_ratio_on_the_hazard_scale(survival):
    results, comparison = survival
    lines, ax = curves(comparison.plot(), "s(x)")
    sigma = np.exp(results.params["scale:Intercept"])
    own = lines["drift, converted"]
    np.testing.assert_allclose(own, -results.partial_effect("s(x)")["effect"] / sigma)
    assert ax.get_ylabel() == "log hazard ratio"
    assert np.abs(own - lines["pam"]).mean() < 0.1


@pytest.mark.parametrize(
    "formula",
    [
        "y | s(x) + z + g ~ boxcox",
        "y | x + s(x) + z + g ~ normal",
        "yes | s(x) + z ~ probit",
        "count | s(x) + z + g ~ count",
        "Surv(time, event) | s(x) + z + strata(g) ~ cox",
    ],
)
def test_overlaid_effects_agree_in_scale_sign_and_level(rows, formula):
    shifted = rows.assign(z=rows.z + 5)
    figure = drift(formula, shifted).fit().compare(test=shifted[:50]).plot(["s(x)", "z"])
    for title in ("s(x)", "z"):
        own, theirs = curves(figure, title)[0].values()
        assert np.abs(own - theirs).mean() < 0.2 * theirs.std()


def test_a_skewed_response_has_its_effect_converted_to_the_bent_mean(rows):
    frame = rows.assign(y=np.exp(rows.x + rows.z / 2))
    figure = drift("y | s(x) ~ lognormal", frame).fit().compare("gam", test=frame).plot()
    lines, _ = curves(figure, "s(x)")
    assert np.abs(lines["drift, converted"] - lines["gam"]).mean() < 0.1 * lines["gam"].std()


def test_every_kind_of_term_gets_its_panels(rows):
    frame = rows.assign(u=np.cos(np.arange(400)), id=np.arange(400) % 50)
    formula = "y | te(x, z, k=4) + s(u, by=g) + re(id) + lags(y, 3) ~ normal"
    figure = drift(formula, frame).fit().compare("gam", test=frame[:60]).plot()
    titles = {ax.get_title() for ax in figure.axes}
    assert titles >= {"te(x, z, k=4): drift", "te(x, z, k=4): gam", "g", "lags(y, 3)"}
    assert titles >= {f"s(u, by=g): {level}" for level in "abc"}


def test_the_plot_takes_axes_and_names_the_terms_it_has(survival):
    figure, axes = plt.subplots(1, 5)
    assert survival[1].plot("g", ax=axes) is figure
    with pytest.raises(ValueError, match=r"s\(x\), z, g"):
        survival[1].plot("x")


def test_the_summary_keeps_markup_as_text_and_survives_pickle(rows):
    frame = rows.rename(columns={"x": "<b>"})
    comparison = drift("y | `<b>` | z ~ normal", frame).fit().compare("ols", test=frame)
    assert "&lt;b&gt;" in comparison._repr_html_()
    assert "ols omits: scale terms" in repr(pickle.loads(pickle.dumps(comparison)))


def test_test_rows_and_folds_are_not_taken_together(rows, survival):
    with pytest.raises(DataError, match="not both"):
        survival[0].compare("km", test=rows, cv=3)
