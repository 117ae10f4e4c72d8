"""Pooled averages, contrasts and tests, against the pooled coefficients and Rubin's formula."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from drift_formula import DataError, DataWarning, drift, pool


def pooled(formula, rows):
    """Return fits in which a fifth of the values of x are drawn anew."""
    lost, rng = rows.index % 5 == 0, np.random.default_rng(0)
    tables = (rows.assign(x=rows.x.mask(lost, rng.uniform(size=len(rows)))) for _ in range(5))
    return pool(drift(formula, each).fit() for each in tables)


def test_a_linear_models_contrasts_and_tests_are_its_pooled_coefficients(simulated):
    results = pooled("y | x + g ~ normal", simulated)
    for variable, names in ("x", ["x"]), ("g", ["g[T.b]", "g[T.c]"]):
        found, test = results.contrast(variable), results.t_test(names)
        for limits in found[["lower", "upper"]], test.conf_int():
            assert_allclose(limits, results.conf_int().loc[names], 1e-5)
        assert_allclose(found.pvalue, results.pvalues[names], 1e-3)
        assert_allclose(np.ravel(test.pvalue), results.pvalues[names], 1e-6)
    plain = results.contrast("g")
    for options in {"pairwise": True}, {"simultaneous": True}:
        assert (results.contrast("g", **options).lower[:2] < plain.lower).all()


def test_corrected_averages_and_nonlinear_functions_follow_rubins_rules(simulated):
    results = pooled("time | x + g ~ lognormal", simulated)

    def average(fit):
        return fit.average("mean", set={"x": 0.9})[["estimate", "se"]].to_numpy()[0]

    def ratio(fit):
        test = fit.t_test("Intercept / x")
        return test.effect.item(), test.sd.item()

    for ask in average, ratio:
        values, errors = np.transpose([ask(fit) for fit in results.results])
        total = np.mean(errors**2) + 1.2 * values.var(ddof=1)
        assert_allclose(ask(results), [values.mean(), total**0.5])


def test_a_pooled_probability_stays_in_range_and_warns_once(simulated):
    results = pooled("y > 1 | x ~ probit", simulated)
    with pytest.warns(DataWarning, match="outside its training range") as caught:
        found = results.average(set={"x": 3.0}).iloc[0]
    assert len({str(each.message) for each in caught}) == len(caught)
    assert 0 < found.lower < found.estimate < found.upper <= 1


def test_quantiles_of_counts_get_an_interval_that_spans_those_of_the_fits(simulated):
    results = pooled("visits | x + g ~ negbin", simulated)
    found = results.average("median").iloc[0]
    each = [fit.average("median").iloc[0] for fit in results.results]
    assert (found.lower, found.upper) == (min(x.lower for x in each), max(x.upper for x in each))


def test_refusals(simulated):
    with pytest.raises(DataError, match="not all have the same groups"):
        pooled("y | x ~ normal", simulated[:40]).average(by="x")
    with pytest.raises(ValueError, match="are levels, and cannot be pooled"):
        pooled("grade | x ~ polr", simulated).average("median")
