"""A row of weight 0 may hold anything: the answers are those of the other rows alone."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from drift_formula import DataError, cross_validate, drift, kaplan_meier

CODES = {"y": -999, "t": -1, "e": 9, "k": -1.5, "x": -9, "z": "n/a", "g": "refused", "h": "No"}


@pytest.fixture
def both(frame):
    """The rows alone, and after rows of codes."""
    rows = frame.assign(w=1.0, fold=np.arange(len(frame)) // 30)
    coded = pd.DataFrame(CODES | {"w": [0, 0, 0, np.nan], "fold": [0, 1, 0, 1]}, range(-4, 0))
    return rows, pd.concat([coded, rows])


@pytest.mark.parametrize(
    "formula",
    [
        "e ~ x",
        "k | log(x) + g ~ polr",
        "k | z + h ~ negbin",
        "Binomial(e, k) ~ C(g, levels=['c', 'b', 'a'])",
        "Surv(t, e) | z + strata(g) ~ coxph",
        "Causes(t, e) | z ~ weibull",
        "Interval(x, 2 * x) | z ~ normal",
        "scale(y) | s(.) - fold ~ normal",
    ],
)
def test_codes_change_no_fit(both, formula):
    clean, coded = (drift(formula, rows, weights="w").fit() for rows in both)
    pd.testing.assert_series_equal(coded.params, clean.params, check_like=True)
    assert "missing values (in w)" in " ".join(coded.summary().extra_txt.split())


def test_codes_change_no_later_answer(both):
    formula = "e | log(x) + z + g ~ logit"
    clean, coded = (drift(formula, rows, weights="w").fit() for rows in both)
    assert_allclose(coded.predict(both[1]), np.r_[[np.nan] * 4, clean.predict()])
    assert coded.log_score(both[1]) == pytest.approx(clean.log_score())
    pd.testing.assert_frame_equal(coded.contrast("g"), clean.contrast("g"))
    pd.testing.assert_frame_equal(coded.contrast("z"), clean.contrast("z"))
    pd.testing.assert_frame_equal(coded.validate(both[0]).table, clean.validate(both[0]).table)
    pd.testing.assert_frame_equal(*(cross_validate(formula, d, "fold", weights="w") for d in both))
    curves = (kaplan_meier("Surv(t, e) ~ g", rows, weights="w").table for rows in both)
    pd.testing.assert_frame_equal(*curves)


def test_an_empty_column_is_named_beside_rows_of_weight_zero(both):
    with pytest.raises(DataError, match="Every value of 'x' is missing"):
        drift("y ~ x + z", both[1].assign(x=np.nan), weights="w")


def test_a_row_of_weight_zero_that_can_be_read_is_predicted(frame):
    rows = frame.assign(w=1.0 * (frame.index > 4))
    assert drift("y | x + g ~ normal", rows, weights="w").fit().predict(rows).notna().all()


def test_a_row_of_weight_zero_still_supplies_lags(frame):
    rows = frame.assign(w=1.0 * (frame.index != 20))
    assert drift("y | lags(y, 2) ~ normal", rows, weights="w").fit().nobs == len(rows) - 3


def test_a_code_in_a_row_that_counts_is_refused_by_its_place(both):
    rows = both[1].assign(w=lambda d: d.w.mask(d.index == -2, 1))
    with pytest.raises(DataError, match=r"not a count.*row 3 \(index -2\)"):
        drift("k | x ~ poisson", rows, weights="w")
