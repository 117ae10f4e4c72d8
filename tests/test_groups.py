"""``fit_groups``: a model for each group, and what becomes of those that fail."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest

from drift_formula import DataError, DataWarning, FormulaError, drift, fit_groups


@pytest.fixture
def panel():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {"site": list("cab") * 30, "day": np.arange(90) // 3, "x": rng.normal(size=90)}
    )
    return frame.assign(y=np.exp(frame.x + rng.normal(size=90))).set_axis(np.arange(90)[::-1])


def test_each_group_is_its_own_fit_on_the_callers_index(panel):
    formula = "y | scale(x) + lags(y, 2) ~ normal"
    fits = fit_groups(formula, panel, by="site", time="day", cov_type="HC0")
    assert list(fits) == ["a", "b", "c"]
    alone = drift(formula, panel[panel.site == "b"], time="day").fit(cov_type="HC0")
    pd.testing.assert_series_equal(fits["b"].bse, alone.bse)
    pd.testing.assert_series_equal(fits["b"].predict(), alone.predict())


def test_a_group_that_fails_is_reported_and_the_others_kept(panel):
    panel.iloc[1, panel.columns.get_loc("y")] = -1
    with pytest.warns(DataWarning, match="failed in group 'a'.*negative"):
        fits = pickle.loads(pickle.dumps(fit_groups("y | x ~ weibull", panel, by="site")))
    assert list(fits) == ["b", "c"]
    assert "a" not in fits
    assert isinstance(fits.failures["a"], DataError)
    assert "'a' failed" in repr(fits)
    with pytest.raises(KeyError, match="negative"):
        fits["a"]


def test_a_group_with_only_censored_ones_is_not_read_as_all_events(panel):
    panel["status"] = np.where(panel.site == "a", 1, 1 + (panel.day % 3 > 0))
    with pytest.warns(DataWarning, match="no events"):
        assert list(fit_groups("Surv(y, status) | x ~ weibull", panel, by="site")) == ["b", "c"]


def test_several_columns_give_tuples_and_stay_out_of_the_dot(panel):
    table = pl.from_pandas(panel.assign(day=panel.day // 15))
    fits = fit_groups("y ~ .", table, by=["site", "day"], family="lognormal")
    assert list(fits)[:3] == [("a", 0), ("a", 1), ("b", 0)]
    assert fits["a", 0].params.index.tolist() == ["Intercept", "x", "scale:Intercept"]


def test_rows_without_a_group_are_counted(panel):
    panel["site"] = panel.site.where(panel.day > 1)
    with pytest.warns(DataWarning, match="6 row"):
        assert fit_groups("y | x ~ lognormal", panel, by="site")["a"].nobs == 28


@pytest.mark.parametrize(
    ("formula", "options", "error", "message"),
    [
        ("y ~ xx", {"by": "site"}, FormulaError, "xx"),
        ("y ~ x", {"by": "sight"}, DataError, "site"),
        ("y ~ x", {"by": 3}, DataError, "name of a column"),
        ("y ~ x", {"by": "site", "njobs": 2}, TypeError, "njobs"),
        ("y ~ x", {"by": "site", "cov_type": "HC9"}, ValueError, "HC9"),
    ],
)
def test_a_mistake_common_to_all_groups_is_an_error(panel, formula, options, error, message):
    with pytest.raises(error, match=message):
        fit_groups(formula, panel, **options)
