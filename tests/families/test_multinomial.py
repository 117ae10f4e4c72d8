"""Unordered classes, against nnet::multinom and simulations with known truth."""

import json
from pathlib import Path

import dask.dataframe as dd
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import special
from sklearn import metrics

from drift_formula import DataError, FormulaError, drift

REFERENCES = json.loads(Path(__file__).with_name("multinomial_references.json").read_text())
CHOICES = pd.DataFrame(REFERENCES["data"])
CLASSES = ["bus", "car", "train"]


def simulate(n, seed, sd=0.0):
    """Return the rows, and their true probabilities."""
    rng = np.random.default_rng(seed)
    rows = pd.DataFrame({"x": rng.normal(size=n), "z": rng.random(n), "h": np.arange(n) % 20})
    utilities = np.column_stack([0 * rows.x, 0.7 * rows.x + np.sin(6 * rows.z), 1 - 2 * rows.z])
    utilities += sd * rng.normal(size=(20, 3))[rows.h]
    chosen = (utilities + rng.gumbel(size=(n, 3))).argmax(1)
    return rows.assign(y=np.array(CLASSES)[chosen]), special.softmax(utilities, 1)


ROWS, _ = simulate(400, 0, sd=0.7)


@pytest.fixture(scope="module")
def smooth():
    return drift("y ~ x + s(z)", ROWS).fit()


@pytest.fixture(scope="module")
def mixed():
    return drift("y ~ x + (1 | h)", ROWS).fit()


@pytest.mark.parametrize(
    ("name", "response", "weights"),
    [
        ("plain", "y", None),
        ("weighted", "y", "w"),
        ("against_car", "C(y, contr.treatment('car'))", None),
    ],
)
def test_it_equals_multinom(name, response, weights):
    expected = REFERENCES["fits"][name]
    results, nested = (
        drift(f"{response} | {terms} ~ multinomial", CHOICES, weights=weights).fit()
        for terms in ("x + g", "x")
    )
    names = results.params.index.str.replace(r"\[T\.|\]", "", regex=True)
    assert list(names.str.replace("Intercept", "(Intercept)")) == expected["names"]
    assert (abs(results.params - expected["params"]) < 0.001 * results.bse).all()
    assert_allclose(results.bse, expected["bse"], rtol=1e-4)
    assert_allclose([results.llf, results.aic], [expected["llf"], expected["aic"]], atol=1e-4)
    assert_allclose(results.predict(CHOICES[:3]), expected["probabilities"], atol=1e-5)
    assert results.compare_lr_test(nested)[1] == pytest.approx(expected["nested"], rel=1e-3)
    change = results.contrast("g", values=("a", "b"))
    assert_allclose(change["estimate"], expected["b_less_a"], atol=1e-5)


def test_ratios_tests_and_slopes_equal_those_of_statsmodels():
    results = drift("y ~ x + g", CHOICES).fit()
    theirs = smf.mnlogit("y ~ x + g", CHOICES.assign(y=pd.factorize(CHOICES.y, True)[0]))
    theirs = theirs.fit(disp=0)
    ratios = results.ratios().loc[["bus:x", "car:x", "train:x"]]
    assert_allclose(ratios["relative risk ratio"], np.exp(theirs.params.loc["x"]), rtol=1e-5)
    limits = np.exp(theirs.conf_int().xs("x", level=1))
    assert_allclose(ratios[["lower", "upper"]], limits, rtol=1e-5)
    joint = theirs.wald_test(np.eye(12)[[3, 7, 11]], scalar=True)
    assert results.term_tests().loc["x", "pvalue"] == pytest.approx(joint.pvalue, rel=1e-3)
    slopes, margins = results.contrast("x"), theirs.get_margeff()
    assert_allclose(slopes["estimate"], margins.margeff[-1], atol=1e-5)
    assert_allclose(slopes["se"], margins.margeff_se[-1], rtol=0.05)
    assert_allclose(results.average()["estimate"], theirs.predict().mean(0), atol=1e-6)


def test_with_two_classes_it_is_logistic_regression():
    rows = ROWS.assign(car=ROWS.y == "car")
    ours, logit = (drift("car ~ x + s(z)", rows, name).fit() for name in ("multinomial", "logit"))
    assert_allclose(ours.predict().iloc[:, 1], logit.predict(), atol=1e-3)


def test_it_is_the_default_only_for_three_or_more_unordered_levels(smooth):
    assert "multinomial (3 unordered classes" in str(smooth.summary())
    ordered = ROWS.assign(y=pd.Categorical(ROWS.y, ordered=True))
    assert "polr" in str(drift("y ~ x", ordered).fit().summary()).partition("Formula")[0]
    with pytest.raises(DataError, match=r"For an event, write I\(y == 'car'\)"):
        drift("y ~ x", ROWS[ROWS.y != "train"])


@pytest.mark.parametrize("terms", ["x + s(z)", "nb(x) + nb(z)", "te(x, z, k=4)", "x + (1 | h)"])
def test_the_reference_class_changes_no_prediction_or_test(terms, smooth, mixed):
    formula = f"y ~ {terms}"
    fitted = {each.model.formula: each for each in (smooth, mixed)}
    first = fitted.get(formula) or drift(formula, ROWS).fit()
    other = drift(formula, ROWS.assign(y=pd.Categorical(ROWS.y, CLASSES[::-1]))).fit()
    assert other.params.index[0] == "car:Intercept" and "bus:Intercept" in other.params
    assert_allclose(other.predict()[CLASSES], first.predict(), atol=1e-4)
    assert_allclose(other.term_tests()["pvalue"], first.term_tests()["pvalue"], rtol=0.01)
    limits = (each.get_prediction(ROWS[:5], at="car").summary_frame() for each in (first, other))
    assert_allclose(*(each[["lower", "upper"]] for each in limits), atol=1e-3)


def test_a_new_group_gets_the_mean_probabilities_over_groups(mixed):
    means = np.append(0, mixed.params[["car:Intercept", "train:Intercept"]])
    effects = np.random.default_rng(0).normal(size=(200_000, 3)) * mixed.random_sd.to_numpy()
    expected = special.softmax(means + effects, 1).mean(0)
    assert mixed.random_sd.max() > 0.5
    assert_allclose(mixed.predict({"x": [0], "h": [-1]}).iloc[0], expected, atol=0.002)


def test_curves_and_networks_recover_the_probabilities():
    (rows, _), (new, truth) = simulate(1000, 1), simulate(1000, 2)
    errors = {
        terms: np.sqrt(np.mean((drift(f"y ~ {terms}", rows).fit().predict(new) - truth) ** 2))
        for terms in ("x + z", "x + s(z)", "deep(x, z, units=16)")
    }
    linear = errors.pop("x + z")
    assert max(errors.values()) < 0.8 * linear


def test_effect_plots_show_each_classs_probability(smooth):
    (ax,) = smooth.plot_effects("s(z)").axes
    curves = [line for line in ax.lines if len(line.get_xdata()) == len(ax.lines[0].get_xdata())]
    assert [text.get_text() for text in ax.get_legend().get_texts()] == CLASSES
    expected = smooth.predict({"z": curves[0].get_xdata(), "x": ROWS.x.median()})
    assert_allclose(np.transpose([c.get_ydata() for c in curves[:3]]), expected, atol=0.01)
    plt.close("all")


def test_a_partial_effect_is_on_the_log_odds_against_the_reference(smooth):
    new = pd.DataFrame({"x": 0.0, "z": [0.1, 0.5, 0.9]})
    chances, effect = smooth.predict(new), smooth.partial_effect("car:s(z)", new)["effect"]
    assert_allclose(np.diff(effect), np.diff(np.log(chances["car"] / chances["bus"])), atol=1e-9)
    with pytest.raises(FormulaError, match="Name one before the term"):
        smooth.partial_effect("s(z)")


def test_held_out_scores_are_scikit_learns(smooth):
    new, _ = simulate(300, 3)
    chances, indicators = smooth.predict(new), pd.get_dummies(new.y, dtype=float)
    expected = {
        "accuracy": metrics.accuracy_score(new.y, chances.idxmax(axis=1)),
        "brier": ((chances - indicators) ** 2).sum(axis=1).mean(),
    }
    validated = expected | {"auc": metrics.roc_auc_score(new.y, chances, multi_class="ovr")}
    assert_allclose(smooth.validate(new).table["estimate"][[*validated]], [*validated.values()])
    table = smooth.compare(test=new, progress=False).table
    scores = expected | {"log_score": -metrics.log_loss(new.y, chances)}
    assert_allclose(table.loc["drift", [*scores]].astype(float), [*scores.values()])
    linear = drift("y ~ x + z", ROWS).fit().log_score(new)
    assert table.loc["multinom", "log_score"] == pytest.approx(linear, abs=1e-5)
    assert_allclose(smooth.residuals("response", new), indicators - chances, atol=1e-12)


def test_a_dask_frame_gives_the_same_fit(smooth):
    results = drift("y ~ x + s(z)", dd.from_pandas(ROWS.sort_values("y"), 3)).fit()
    assert_allclose(results.predict(ROWS), smooth.predict(), atol=1e-4)


@pytest.mark.parametrize("which", ["mean", "median", "cdf", "location"])
def test_what_needs_an_order_is_refused(smooth, which):
    with pytest.raises(ValueError, match=f"no (one )?{which}"):
        smooth.predict(which=which)
