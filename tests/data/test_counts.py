"""Counts for poisson and negbin, and successes out of trials."""

import numpy as np
import pandas as pd
import pytest
from numpy import inf, nan
from numpy.testing import assert_array_equal

from drift_formula import DataError, FormulaError
from drift_formula.data import prepare
from drift_formula.data.future import Future
from drift_formula.distributions.binomial import Binomial

HERDS = pd.DataFrame({"k": [0, 2, 5, 1], "n": [3, 4, 5, 9], "x": [0.5, 1, 2, 4]}, list("abcd"))


@pytest.mark.parametrize("model", ["poisson", "negbin"])
def test_a_count_model_takes_offsets_and_may_lose_its_intercept(model):
    sample = prepare(f"k | 0 + x + offset(log(n)) ~ {model}", HERDS)
    assert sample.encoder.model.has_intercept
    assert_array_equal(sample.rows.outcomes.lower, [-inf, 1, 4, 0])
    assert sample.rows.trials is None


@pytest.mark.parametrize("model", ["poisson", "negbin"])
@pytest.mark.parametrize("bad", [-1, 0.5])
def test_what_is_no_count_is_refused_by_row(model, bad):
    with pytest.raises(DataError, match=r"not a count .* row 2 \(index b\)"):
        prepare(f"k | x ~ {model}", HERDS.assign(k=[0, bad, 1, 2]))


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("k | x | x ~ poisson", "Use negbin"),
        ("k | offset(x) ~ count", "poisson"),
        ("Surv(n, k > 0) | x ~ negbin", "censored"),
        ("Binomial(k, n) | x ~ poisson", "logit or probit"),
        ("Binomial(k) ~ x", r"Binomial\(successes, trials\)"),
        ("cbind(k, n - k) ~ x", r"Binomial\(successes, trials\)"),
        ("Binomial(1, n) ~ x", "reads no column"),
        ("Binomial(k, n) ~ log1p(k)", "reads the response"),
        ("x ~ Binomial(k, n)", "whole response"),
    ],
)
def test_what_a_count_model_cannot_honour_is_refused(formula, message):
    with pytest.raises(FormulaError, match=message):
        prepare(formula, HERDS)


@pytest.mark.parametrize(
    ("formula", "name", "base", "trials"),
    [
        ("Binomial(k, n) ~ log(n)", "logit", "logistic", HERDS.n),
        ("Binomial(trials=n + 1, successes=k) | x ~ probit", "probit", "normal", HERDS.n + 1),
        ("Binomial(k, 5) | x ~ logit(base='gumbel_min')", "logit", "gumbel_min", [5] * 4),
        ("Binomial(k / 49 * 49, n) ~ .", "logit", "logistic", HERDS.n),
    ],
)
def test_binomial_rows_are_counts_with_trials(formula, name, base, trials):
    sample = prepare(formula, HERDS)
    model, response = sample.encoder.model, sample.rows.outcomes
    assert (model.name, model.base, type(model.distribution)) == (name, base, Binomial)
    assert model.outcome == "count" and not sample.encoder.censored
    assert_array_equal([response.value, response.upper], [HERDS.k, HERDS.k])
    assert_array_equal(response.lower, [-inf, 1, 4, 0])
    assert_array_equal(sample.rows.trials, trials)


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [
        ("k", 5, "more successes than trials"),
        ("k", -1, "successes that are not counts"),
        ("k", 0.5, "successes that are not counts"),
        ("n", -1, "trials that are not counts"),
        ("n", 4.5, "trials that are not counts"),
    ],
)
def test_impossible_binomial_rows_are_named(column, value, message):
    data = HERDS.astype(float)
    data.loc["b", column] = value
    with pytest.raises(DataError, match=rf"{message}.* row 2 \(index b\)"):
        prepare("Binomial(k, n) ~ x", data)


def test_rows_without_trials_are_left_out_of_the_fit():
    sample = prepare("Binomial(k, n) ~ x", HERDS.assign(n=[0, 4, 5, nan]))
    assert_array_equal(sample.rows.kept, [1, 2])
    assert_array_equal(sample.rows.trials, [4, 5])
    assert "1 row of 0 trials was dropped." in sample.encoder.notes


def test_new_rows_have_trials_where_their_frame_does():
    encoder = prepare("Binomial(k, n) ~ x", HERDS).encoder
    assert encoder.encode({"x": [1, 2]}).trials is None
    rows = encoder.encode({"x": [1, nan, 2, 3], "n": [0, 7, nan, 8]})
    assert_array_equal(rows.trials, [0, nan, 8])
    constant = prepare("Binomial(k, 9) ~ x", HERDS).encoder
    assert_array_equal(constant.encode({"x": [1, 2]}).trials, [9, 9])


def test_a_forecast_needs_the_future_trials():
    encoder = prepare("Binomial(k, n) ~ lags(k / n, 1) + lags(n, 1)", HERDS).encoder
    rows = Future.of(encoder, encoder.tail, {"n": [6, 7]}, 2).rows
    assert_array_equal(rows.trials, [6, 7])
    assert list(rows.variables) == ["lags(n, 1)"]
    with pytest.raises(DataError, match="future values of 'n'"):
        Future.of(encoder, encoder.tail, None, 1)


def test_equal_counts_are_refused_only_on_a_bound():
    assert len(prepare("Binomial(k, n) ~ x", HERDS.assign(k=2)).rows) == 4
    assert len(prepare("k | offset(log(n)) ~ poisson", HERDS.assign(k=2)).rows) == 4
    for formula, k in [("k | x ~ poisson", 0), ("Binomial(k, n) ~ x", np.array(HERDS.n))]:
        with pytest.raises(DataError, match="in each of the 4 usable"):
            prepare(formula, HERDS.assign(k=k))
