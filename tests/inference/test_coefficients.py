import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from statsmodels.iolib.summary import Summary
from statsmodels.iolib.summary2 import summary_col

from drift_formula import DataError, DataWarning, drift


@pytest.fixture(scope="module")
def rows(simulated):
    return simulated.assign(high=1 * (simulated.y > 1))


@pytest.fixture(scope="module")
def pair(rows):
    return drift("high ~ x + z + g", rows).fit(), smf.logit("high ~ x + z + g", rows).fit(
        disp=False
    )


def words(results):
    return " ".join(str(results.summary()).split())


def test_tests_and_criteria_are_those_of_statsmodels(pair, rows):
    ours, theirs = pair
    names = ours.params.index
    assert_allclose(ours.conf_int(0.1), theirs.conf_int(0.1).loc[names], rtol=1e-4)
    assert_allclose(ours.cov_params(), theirs.cov_params().loc[names, names], rtol=1e-3)
    assert_allclose([ours.aic, ours.bic, ours.nobs], [theirs.aic, theirs.bic, theirs.nobs])
    constraints = "x = 2 * z + 1, g[T.b] = g[T.c]"
    assert_allclose(ours.t_test(constraints).pvalue, theirs.t_test(constraints).pvalue, rtol=1e-3)
    assert ours.wald_test(constraints).pvalue == pytest.approx(
        theirs.wald_test(constraints, scalar=True).pvalue, rel=1e-3
    )
    joint = theirs.wald_test("g[T.b] = 0, g[T.c] = 0", scalar=True)
    assert_allclose(ours.term_tests().loc["g"], [2, joint.statistic, 2, joint.pvalue], rtol=1e-3)
    restricted = smf.logit("high ~ x", rows).fit(disp=False)
    statistic, _, df = ours.compare_lr_test(drift("high ~ x", rows).fit())
    assert_allclose([statistic, df], [2 * (theirs.llf - restricted.llf), 3])


def test_summary_col_sets_us_beside_statsmodels(pair):
    table = summary_col(list(pair), stars=True).tables[0]
    assert table.iloc[:10, 0].tolist() == table.iloc[:10, 1].tolist()


def test_a_constraint_may_name_the_scale_but_not_a_collinear_column(rows):
    results = drift("y | x + I(2 * x) | z ~ normal", rows).fit()
    assert results.t_test("scale:z = 0").pvalue == pytest.approx(results.pvalues["scale:z"])
    with pytest.raises(ValueError, match="no standard error"):
        results.t_test(np.eye(5)[2])
    with pytest.raises(ValueError, match="scale:z"):
        results.wald_test("scale:q = 0")


def test_a_likelihood_ratio_needs_nested_fits_of_the_same_rows(rows):
    full = drift("y | x + z ~ normal", rows).fit()
    with pytest.raises(DataError, match="same response and rows"):
        full.compare_lr_test(drift("y | x ~ normal", rows[1:]).fit())
    with pytest.raises(ValueError, match="fewer degrees"):
        drift("y | x ~ normal", rows).fit().compare_lr_test(full)
    with pytest.raises(ValueError, match="same model"):
        full.compare_lr_test(drift("y | x ~ drift", rows).fit())


def test_robust_errors_are_those_of_statsmodels_when_rows_are_dropped(rows):
    gaps = rows.assign(x=rows.x.mask(rows.index % 7 == 0))
    complete = gaps.dropna(subset="x")
    theirs = smf.logit("high ~ x", complete).fit(disp=False, cov_type="HC0")
    assert_allclose(drift("high ~ x", gaps).fit(cov_type="HC0").bse, theirs.bse, rtol=1e-4)
    options = {"groups": complete.site, "use_correction": False}
    theirs = smf.logit("high ~ x", complete).fit(disp=False, cov_type="cluster", cov_kwds=options)
    ours = drift("high ~ x", gaps).fit(cov_type="cluster", groups="site", use_correction=False)
    assert_allclose(ours.bse, theirs.bse, rtol=1e-4)
    assert "25 clusters of site" in words(ours)
    with pytest.warns(DataWarning, match="only 3 clusters"):
        drift("high ~ x", gaps).fit(cov_type="cluster", groups="g", use_correction=False)


@pytest.mark.parametrize(
    ("formula", "ratios"),
    [
        ("Surv(time, event) | x ~ cox", ["Hazard ratios"]),
        ("Surv(time, event) | x ~ weibull", ["Time ratios", "Hazard ratios"]),
        ("grade | x ~ polr", ["Odds ratios"]),
        ("grade | x | z ~ polr", []),
        ("y | x ~ drift", []),
    ],
)
def test_the_summary_shows_the_ratios_that_hold(rows, formula, ratios):
    results = drift(formula, rows).fit()
    summary = results.summary()
    assert isinstance(summary, Summary)
    assert [table.title for table in summary.tables if table.title.endswith("ratios")] == ratios
    if ratios:
        assert_allclose(results.ratios().loc["x"].iloc[1:], np.exp(results.conf_int().loc["x"]))
        assert f"{np.exp(results.params['x']):.4f}" in words(results)
    assert ("reference point: z =" in words(results)) == ("| z" in formula)


def test_the_weibull_hazard_ratio_is_that_of_cox_with_a_linear_flow(rows):
    tables = [
        drift(f"Surv(time, event) | x + g ~ {model}", rows).fit(reml=False).summary().tables
        for model in ("weibull", "cox(flow='linear')")
    ]
    first, second = ([t.data for t in each if t.title == "Hazard ratios"] for each in tables)
    assert_allclose(
        *(np.array(data)[0, 1:, 1:].astype(float) for data in (first, second)), atol=2e-4
    )


def test_results_cannot_be_changed_through_what_they_hand_out(pair):
    results, before = pair[0], pair[0].params.copy()
    with pytest.raises(AttributeError):
        results.llf = 0
    params, covariance = results.params, results.cov_params()
    params.iloc[0] = covariance.iloc[0, 0] = 0
    pd.testing.assert_series_equal(results.params, before)
    assert results.bse.iloc[0] > 0
