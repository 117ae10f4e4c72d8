"""Responses become bounds, and weights are counts of rows."""

import numpy as np
import pandas as pd
import pytest
from numpy import inf, nan
from numpy.testing import assert_allclose, assert_array_equal

from drift_formula import DataError, DataWarning
from drift_formula.data import prepare

START = pd.Timestamp("2024-01-01")


@pytest.fixture
def dated(frame):
    start = START + pd.to_timedelta(frame.x, unit="D")
    return frame.assign(start=start, end=start + pd.to_timedelta(frame.t, unit="D"))


@pytest.mark.parametrize(
    ("response", "model"),
    [
        ("y", "drift"),
        ("t", "drift"),
        ("e", "logit"),
        ("h == 'yes'", "logit"),
        ("C(g, levels=['c', 'b', 'a'])", "polr"),
        ("Surv(t, e)", "cox"),
        ("Interval(y, y + 1)", "drift"),
    ],
)
def test_the_response_chooses_the_model(frame, response, model):
    assert prepare(f"{response} ~ x", frame).encoder.model.name == model


def test_interval_bounds_are_exact_closed_or_open():
    data = {"a": [1, 1, nan, 2, -inf, nan, -inf], "b": [1, 3, 2, inf, 4, nan, inf]}
    rows = prepare("Interval(a, b) ~ 1", data).rows
    assert_array_equal(rows.kept, range(5))
    assert_array_equal(rows.response.lower, [1, 1, -inf, 2, -inf])
    assert_array_equal(rows.response.upper, [1, 3, 2, inf, 4])


@pytest.mark.parametrize(
    "change",
    [
        lambda e: e.astype("category"),
        lambda e: (e + 1).astype("category"),
        lambda e: e.astype(str),
        lambda e: e.map({0: "FALSE", 1: "TRUE"}),
        lambda e: e.astype("boolean"),
    ],
)
def test_event_codes_may_be_stored_as_levels_or_text(frame, change):
    rows = prepare("Surv(t, e) ~ x", frame.assign(e=change(frame.e))).rows
    assert_array_equal(rows.response.observed, frame.e == 1)


def test_event_coding_is_learnt_once_and_replayed(frame):
    sample = prepare("Surv(t, e) ~ x", frame.assign(e=frame.e + 1))
    assert "2 is an event, 1 is censored" in " ".join(sample.encoder.notes)

    def observed(events):
        return sample.encoder.encode(frame.assign(e=events), response=True).response.observed

    assert not observed(1).any()
    assert observed(True).all()
    with pytest.raises(DataError, match="coded 1/2"):
        observed(frame.e)
    with pytest.raises(DataError, match="no events"):
        sample.on(frame.assign(e=1))


def test_a_difference_of_dates_is_a_time_in_days(dated):
    sample = prepare("Surv(end - start, e) ~ z", dated)
    assert_allclose(sample.rows.response.value, dated.t)
    assert_allclose(sample.encoder.response_values([pd.Timedelta(hours=36)]), 1.5)
    with pytest.raises(DataError, match="at must be numbers"):
        sample.encoder.response_values(START)


def test_entry_and_exit_dates_are_calendar_time(dated):
    sample = prepare("Surv(start, end, e) ~ z", dated)
    response = sample.rows.response
    assert_allclose(response.value - response.entry, dated.t)
    assert_allclose(sample.encoder.response_values(str(dated.end[0])), response.value[0])


@pytest.mark.parametrize("formula", ["Surv(end, e) ~ z", "Surv(start, end, e) | z ~ weibull"])
def test_time_counted_from_1970_warns(dated, formula):
    with pytest.warns(DataWarning, match="'end' is a date"):
        prepare(formula, dated)


@pytest.mark.parametrize(
    ("formula", "changes", "message"),
    [
        ("y ~ x", {"y": 1.5}, "y is constant"),
        ("e ~ x", {"e": 1}, "e is constant"),
        ("y ~ x", {"y": lambda d: d.y.mask(d.index == 3, inf)}, "y is infinite in row 4"),
        ("g | x ~ normal", {}, "Use polr"),
        ("h | x ~ logit", {}, r"I\(h == 'yes'\)"),
        ("k | x ~ logit", {}, "two values"),
        ("y | x ~ count", {}, "not a count"),
        ("y | x ~ lognormal", {}, "is negative"),
        ("Surv(t, e) ~ x", {"e": 0}, "no events"),
        ("Surv(t, e) ~ x", {"t": 0}, "no positive time"),
        ("Surv(e, t) ~ x", {}, "must be coded 0/1"),
        ("Surv(x, end, e) ~ z", {}, "mixes the date 'end'"),
        ("Surv(end - start, e) ~ z", {"end": lambda d: d.end.dt.tz_localize("UTC")}, "time zone"),
        ("Interval(t, t - 1) ~ x", {}, "lower bound above"),
    ],
)
def test_an_unusable_response_names_the_cause(dated, formula, changes, message):
    with pytest.raises(DataError, match=message):
        prepare(formula, dated.assign(**changes))


@pytest.mark.parametrize("at", [[[1]], [1, [2]], np.ones((2, 2)), {1, 2}, "soon"])
def test_values_of_the_response_are_a_flat_list_of_numbers(frame, at):
    with pytest.raises(DataError, match="at must be"):
        prepare("y ~ x", frame).encoder.response_values(at)


def test_rows_of_missing_or_zero_weight_are_dropped_and_counted(frame):
    sample = prepare("y ~ x", frame.assign(w=[0, 0, nan, *frame.k[3:]]), weights="w")
    assert_array_equal(sample.rows.weights, frame.k[3:])
    assert sample.encoder.notes == (
        "1 row with missing values (in w) was dropped.",
        "2 rows of weight 0 were dropped.",
    )


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ("z", "'z' is negative in rows"),
        ("w", "'w' is infinite"),
        ("g", "'g' must hold numbers"),
        ("kk", "Did you mean 'k'"),
        ([1, 2], "name of a column"),
    ],
)
def test_unusable_weights_name_the_cause(frame, weights, message):
    with pytest.raises(DataError, match=message):
        prepare("y ~ x", frame.assign(w=inf), weights=weights)
