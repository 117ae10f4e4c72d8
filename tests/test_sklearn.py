"""``DriftRegressor`` and ``DriftClassifier`` in scikit-learn's own machinery."""

import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone, is_regressor
from sklearn.compose import make_column_transformer
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LinearRegression
from sklearn.metrics import r2_score
from sklearn.model_selection import GridSearchCV, KFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from drift_formula import DataError, FormulaError, cross_validate, drift, loair
from drift_formula.sklearn import DriftClassifier, DriftRegressor

RNG = np.random.default_rng(0)
X = pd.DataFrame(
    {"x": RNG.uniform(-2, 2, 150), "g": RNG.choice(list("abc"), 150)}, np.arange(150)[::-1]
)
Y = (X.x**2 + (X.g == "b") + RNG.normal(0, 0.3, 150)).to_numpy()


@pytest.mark.parametrize("sparse_threshold", [0, 1])
def test_after_a_transformer_it_scores_as_least_squares_does(sparse_threshold):
    steps = (StandardScaler(), ["x"]), (OneHotEncoder(drop="first"), ["g"])
    columns = make_column_transformer(*steps, sparse_threshold=sparse_threshold)
    ours = cross_val_score(
        make_pipeline(columns, DriftRegressor("y ~ .", family="normal")), X, Y, cv=3
    )
    theirs = cross_val_score(make_pipeline(columns, LinearRegression()), X, Y, cv=3)
    np.testing.assert_allclose(ours, theirs, atol=1e-5)


def test_a_search_finds_the_curved_formula():
    formulas = ["y | x + g ~ normal", "y | s(x) + g ~ normal"]
    search = GridSearchCV(DriftRegressor(formulas[0]), {"formula": formulas}, cv=2).fit(X, Y)
    assert search.best_params_ == {"formula": formulas[1]}
    assert search.best_score_ > 0.9


def test_weights_and_response_are_matched_by_position_and_x_is_unchanged():
    weights, features = 1 + np.arange(150) % 5, X[["x"]]
    ours = DriftRegressor("y ~ .", family="normal").fit(features, pd.Series(Y), weights)
    theirs = LinearRegression().fit(features, Y, weights)
    np.testing.assert_allclose(ours.predict(features), theirs.predict(features), atol=1e-5)
    assert ours.score(features, Y, weights) == pytest.approx(theirs.score(features, Y, weights))
    assert list(features) == ["x"]


# Some checks fit exactly, with more features than rows, of which a fit rightly warns.
@pytest.mark.filterwarnings("ignore::drift_formula.ConvergenceWarning")
@pytest.mark.filterwarnings("ignore::drift_formula.DataWarning")
@parametrize_with_checks([DriftRegressor("y ~ .", family="normal"), DriftClassifier("y ~ .")])
def test_it_passes_the_checks_of_scikit_learn(estimator, check):
    check(estimator)


@pytest.mark.parametrize("unit", [1 / 150, 1000.5])
def test_of_fractional_weights_only_the_ratios_matter(unit):
    weights, model = 0.5 + np.arange(150) % 2, DriftRegressor("y | s(x) + g ~ normal")
    expected = drift(model.formula, X.assign(y=Y, w=weights), weights="w").fit().predict()
    np.testing.assert_allclose(model.fit(X, Y, unit * weights).predict(X), expected, atol=1e-6)


def test_a_feature_may_have_the_name_of_the_response():
    features = pd.DataFrame({"x": X.x, "y": X.x**2, "y_": X.g == "b"})
    ours = DriftRegressor("y ~ .", family="normal").fit(features, Y)
    theirs = LinearRegression().fit(features, Y)
    np.testing.assert_allclose(ours.predict(features), theirs.predict(features), atol=1e-5)
    assert ours.score(features, Y) == pytest.approx(theirs.score(features, Y))
    with pytest.raises(FormulaError, match="response"):
        DriftRegressor("y ~ x + y").fit(features, Y)


def test_the_response_left_among_the_features_is_not_one_of_them():
    y = np.where(np.arange(150) == 3, np.nan, Y)
    model = DriftRegressor("y ~ .", family="normal").fit(X.assign(y=y), y)
    np.testing.assert_allclose(model.predict(X), clone(model).fit(X, y).predict(X))


@pytest.mark.filterwarnings("ignore:LoAIR reached epochs")
def test_loair_predicts_and_scores():
    model = DriftRegressor("y ~ .", family="loair", fit_options={"epochs": 5}).fit(X, Y)
    expected = loair("y ~ x + g", X.assign(y=Y)).fit(epochs=5).predict()
    np.testing.assert_allclose(model.predict(X), expected)
    assert model.score(X, Y) == pytest.approx(1 - np.mean((Y - expected) ** 2) / np.var(Y))


def test_a_clone_is_unfitted_and_a_pickle_is_not():
    fitted = DriftRegressor("y | x + g ~ normal", fit_options={"cov_type": "HC0"}).fit(X, Y)
    assert is_regressor(fitted)
    assert fitted.feature_names_in_.tolist() == ["x", "g"]
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(fitted)).predict(X), fitted.predict(X))
    assert clone(fitted).get_params() == fitted.get_params()
    with pytest.raises(NotFittedError):
        clone(fitted).predict(X)


def test_censored_times_are_scored_by_their_likelihood():
    formula = "Surv(t, e) | x + g ~ weibull"
    y = X.assign(t=np.exp(Y), e=Y < 3)[["t", "e"]]
    expected = cross_validate(formula, X.join(y), KFold(2))["log_score"]
    for target in (y, y.to_records(index=False)):
        np.testing.assert_allclose(
            cross_val_score(DriftRegressor(formula), X, target, cv=2), expected
        )


def test_an_ordinal_response_is_predicted_as_a_level():
    y = pd.qcut(Y, 3, labels=["low", "mid", "high"])
    predicted = DriftRegressor("y ~ I(x**2) + g").fit(X, y).predict(X)
    assert np.mean(predicted == y) > 0.75


def test_the_response_may_stay_in_the_frame():
    frame = X.assign(y=np.exp(Y))
    model = DriftRegressor("log(y) | x + g ~ normal").fit(frame)
    np.testing.assert_allclose(model.predict(X), drift(model.formula, frame).fit().predict())
    assert model.score(frame) == pytest.approx(1 - np.var(Y - model.predict(X)) / np.var(Y))


@pytest.mark.parametrize(
    ("formula", "y", "error", "message"),
    [
        ("log(y) ~ x", Y, FormulaError, "TransformedTargetRegressor"),
        ("Surv(t, e) ~ x", Y, DataError, "must be a frame"),
        ("y ~ x", Y[1:], DataError, "150 rows"),
        ("y ~ x", np.c_[Y, Y], DataError, "one column"),
    ],
)
def test_a_wrong_target_is_named(formula, y, error, message):
    with pytest.raises(error, match=message):
        DriftRegressor(formula).fit(X, y)


def test_a_partial_likelihood_predicts_its_log_hazard_and_scores_by_concordance(simulated):
    model = DriftRegressor("Surv(time, event) | x + g ~ coxph").fit(simulated)
    assert np.corrcoef(model.predict(simulated), simulated.time)[0, 1] < -0.3
    assert 0.6 < model.score(simulated) < 0.8


def test_a_search_with_missing_covariates_prefers_the_true_formula():
    gaps = X.assign(x=X.x.mask(X.index % 10 == 0), noise=RNG.normal(size=150))
    formulas = ["y | noise ~ normal", "y | I(x**2) + g ~ normal"]
    search = GridSearchCV(DriftRegressor(formulas[0]), {"formula": formulas}, cv=2).fit(gaps, Y)
    assert np.isfinite(search.cv_results_["mean_test_score"]).all()
    assert search.best_params_["formula"] == formulas[1]


@pytest.mark.parametrize(
    "formula", ["y | x + g ~ normal", "Surv(t, e) | x + g ~ weibull", "Surv(t, e) | x + g ~ coxph"]
)
def test_a_missing_covariate_is_scored_at_its_typical_value(formula):
    rows = X.assign(y=Y, t=np.exp(Y), e=X.index % 7 > 0)
    model = DriftRegressor(formula).fit(rows)
    gaps = rows.assign(x=rows.x.mask(rows.index < 20), g=rows.g.mask(rows.index % 9 == 0))
    filled = gaps.fillna({"x": np.sort(X.x)[75], "g": X.g.value_counts().index[0]})
    weights = np.arange(150) % 3
    assert model.score(gaps, sample_weight=weights) == model.score(filled, sample_weight=weights)
    unknown = rows.assign(y=rows.y.mask(rows.index < 20), t=rows.t.mask(rows.index < 20))
    assert model.score(unknown) == pytest.approx(model.score(unknown.dropna()))


def test_proportions_fitted_with_their_trials_as_weights_are_scored_by_r_squared():
    rng = np.random.default_rng(0)
    X, trials = pd.DataFrame({"x": rng.normal(size=60)}), rng.integers(5, 20, 60)
    share = rng.binomial(trials, 1 / (1 + np.exp(-X["x"]))) / trials
    model = DriftRegressor("y ~ x", family="logit").fit(X, share, sample_weight=trials)
    for weights in None, trials:
        expected = r2_score(share, model.predict(X), sample_weight=weights)
        assert model.score(X, share, weights) == pytest.approx(expected)
        assert model.score(X.assign(y=share), sample_weight=weights) == pytest.approx(expected)
    share[0] = np.nan
    assert model.score(X, share) == pytest.approx(model.score(X[1:], share[1:]))


@pytest.mark.parametrize(
    ("labels", "model"),
    [
        (np.where(np.median(Y) < Y, "yes", "no"), "logit"),
        (pd.qcut(Y, 3, labels=False) * 10, "multinomial"),
        (pd.qcut(Y, 3, labels=["low", "mid", "high"]), "polr"),
    ],
)
def test_the_classifier_chooses_a_model_and_sorts_its_classes(labels, model):
    classifier = DriftClassifier("y ~ x").fit(X, labels)
    ordered = pd.Categorical(labels, ordered=model != "multinomial")
    expected = drift("y ~ x", X.assign(y=ordered), model).fit().predict(X, "probabilities")
    assert list(classifier.classes_) == sorted(expected)
    np.testing.assert_allclose(classifier.predict_proba(X), expected[sorted(expected)], atol=1e-9)
    assert list(classifier.predict(X)) == list(expected.idxmax(axis=1))
