"""``DriftRegressor`` in scikit-learn's own machinery."""

import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone, is_regressor
from sklearn.compose import make_column_transformer
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import GridSearchCV, KFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from drift_formula import DataError, FormulaError, cross_validate, drift
from drift_formula.sklearn import DriftRegressor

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
