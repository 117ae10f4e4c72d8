import re

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.formula.api as smf

from drift_formula.exceptions import DataError, FormulaError
from drift_formula.loair import loair
from drift_formula.loair.regression import least_squares


@pytest.mark.parametrize(
    "term",
    ["nb(z)", "nb2(x, z)", "s(z)", "re(g)", "deep(z, w)", "lags(y, 2)", "offset(z)", "strata(g)"],
)
def test_a_term_with_no_meaning_here_is_refused_by_name(curved, term):
    with pytest.raises(FormulaError, match=re.escape(term)):
        loair(f"y ~ x + {term}", curved)


@pytest.mark.parametrize(
    ("formula", "message"),
    [("y ~ x | log(z)", r"scale.*log\(z\)"), ("Surv(z, w > 1) ~ x", r"Surv\(z, w > 1\)")],
)
def test_scale_terms_and_censoring_are_refused(curved, formula, message):
    with pytest.raises(FormulaError, match=message):
        loair(formula, curved)


def test_missing_values_give_nan_rows_on_a_repeated_index(fit_briefly, curved):
    frame = curved.assign(x=curved["x"].mask(curved.index == 2)).set_axis([7] * len(curved))
    before, results = frame.copy(), fit_briefly(loair("y ~ x + g", frame))
    assert results.nobs == len(frame) - 1
    assert "dropped" in str(results.summary())
    for method in results.predict, results.local_coefficients, results.local_slopes:
        for values in map(pd.DataFrame, [method(), method(frame)]):
            assert values.index.equals(frame.index)
            assert np.flatnonzero(values.isna().any(axis=1)).tolist() == [2]
        assert np.isnan(method(frame.iloc[[2]]).to_numpy()).all()
    pd.testing.assert_frame_equal(frame, before)


def test_an_unseen_level_is_named(adapted, curved):
    with pytest.raises(DataError, match=r"(?s)(?=.*\bg\b)(?=.*zebra)"):
        adapted.predict(curved.assign(g="zebra"))


def test_a_polars_table_gives_the_same_numbers(adapted, curved):
    table = pl.from_pandas(curved)
    assert adapted.local_slopes(table).equals(adapted.local_slopes())
    assert adapted.predict(table).equals(adapted.predict())


def test_collinear_columns_change_nothing_and_are_named(fit_briefly, curved):
    frame = curved.assign(x2=2 * curved["x"], flat=0.1)
    results = fit_briefly(loair("y ~ x + x2 + flat + z", frame))
    assert list(results.params.index[results.params.isna()]) == ["x2", "flat"]
    assert re.search(r"collinear.*x2, flat", results.summary().extra_txt)
    np.testing.assert_allclose(
        results.predict(), fit_briefly(loair("y ~ x + z", frame)).predict(), atol=1e-4
    )


def test_units_change_nothing(fit_briefly, curved):
    scaled = curved.assign(x=curved["x"] * 1e9, z=curved["z"] * 1e-9, y=curved["y"] * 1e-12)
    first, second = (fit_briefly(loair("y ~ x + z", frame)) for frame in (curved, scaled))
    np.testing.assert_allclose(second.predict() * 1e12, first.predict(), atol=1e-4)
    np.testing.assert_allclose(second.ols.tvalues, first.ols.tvalues)


@pytest.mark.parametrize("terms", ["x + g", "0 + x + z", "1"])
def test_weights_count_rows_in_least_squares(fit_briefly, curved, terms):
    results = fit_briefly(loair(f"y ~ {terms}", curved, weights="w"))
    repeated = smf.ols(f"y ~ {terms}", curved.loc[curved.index.repeat(curved["w"])]).fit()
    assert results.nobs == repeated.nobs
    assert results._fit.regression.ols.rsquared == pytest.approx(repeated.rsquared, abs=1e-12)
    for fit in results, results.ols:
        pd.testing.assert_series_equal(fit.params, repeated.params, check_like=True)
        pd.testing.assert_series_equal(fit.bse, repeated.bse, check_like=True)


def test_leverage_agrees_with_statsmodels_for_a_column_far_from_zero(curved):
    reference = smf.ols("y ~ x + z", curved).fit()
    design = reference.model.exog + np.array([0, 1e9, 0])
    fit, leverage = least_squares(design, curved["y"].to_numpy(), np.ones(len(curved)), True)
    np.testing.assert_allclose(fit.standard_errors[1:], reference.bse.iloc[1:], rtol=1e-6)
    np.testing.assert_allclose(leverage, reference.get_influence().hat_matrix_diag, rtol=1e-4)


def test_an_exact_line_is_fitted_exactly():
    frame = pd.DataFrame({"x": np.arange(12.0), "y": 3 + 2 * np.arange(12.0)})
    results = loair("y ~ x", frame).fit(batch_size=1)
    np.testing.assert_allclose(results.predict(), frame["y"])
    assert "1.0000" in str(results.summary())


def test_too_few_rows_for_standard_errors_are_refused(curved):
    with pytest.raises(DataError, match="more rows than coefficients"):
        loair("y ~ x + z", curved.head(3)).fit()


def test_markup_in_names_stays_text(fit_briefly, curved):
    frame = curved.rename(columns={"x": r"<b>$\x$"})
    results = fit_briefly(loair(r"y ~ . - mean", frame))
    assert "&lt;b&gt;" in results._repr_html_()
    assert "<b>" not in results._repr_html_()
    figure = results.plot_effects()
    figure.canvas.draw()
    plt.close(figure)
