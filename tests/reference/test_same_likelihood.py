"""Models whose likelihood is the one that R maximises."""

import pytest
from numpy.testing import assert_allclose

TOLERANCE = 1e-4


@pytest.mark.against("clm", "survreg", "glm", "lm")
def test_coefficients_errors_and_log_likelihood_are_those_of_r(case):
    assert case.results.converged
    assert len(case.results.params) == len(case.r["params"])
    for key in ("params", "bse"):
        both = case.beside(key, getattr(case.results, key))
        assert_allclose(both.ours, both.r, rtol=TOLERANCE, err_msg=str(both))
    assert case.results.llf == pytest.approx(case.r["llf"], rel=TOLERANCE)


@pytest.mark.against("clm")
def test_thresholds_are_those_of_clm(case):
    both = case.beside("thresholds", case.results.thresholds)
    assert_allclose(both.ours, both.r, rtol=TOLERANCE)
