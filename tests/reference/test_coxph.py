"""Our baseline hazard is smooth and coxph's is a step function, so the two agree only closely."""

import numpy as np
import pytest
from numpy.testing import assert_allclose


@pytest.mark.against("coxph", "stratified", "start_stop")
def test_coefficients_are_within_30_percent_of_a_standard_error(case):
    both = case.beside("params", case.results.params)
    assert_allclose((both.ours - both.r) / case.beside("bse", case.results.bse).r, 0, atol=0.3)


@pytest.mark.against("coxph", "stratified", "start_stop")
def test_coefficients_are_within_15_percent_of_a_standard_error(case, request):
    if case.r["data"] == "veteran":
        reason = "A full likelihood learns from the spacing of the last deaths; coxph ignores it."
        request.applymarker(pytest.mark.xfail(reason=reason, strict=True))
    both = case.beside("params", case.results.params)
    distance = (both.ours - both.r) / case.beside("bse", case.results.bse).r
    assert case.results.converged
    assert_allclose(distance, 0, atol=0.15, err_msg=str(distance))


@pytest.mark.against("coxph")
def test_standard_errors_are_within_two_percent(case):
    both = case.beside("bse", case.results.bse)
    assert_allclose(both.ours, both.r, rtol=0.02, err_msg=str(both))


@pytest.mark.against("clustered")
def test_clustered_errors_are_within_three_percent(case):
    both = case.beside("bse", case.results.bse)
    assert_allclose(both.ours, both.r, rtol=0.03, err_msg=str(both))


@pytest.mark.against("martingale")
def test_martingale_residuals_follow_those_of_coxph(case):
    assert np.corrcoef(case.results.residuals("martingale"), case.r["residuals"])[0, 1] > 0.99


@pytest.mark.against("frailty")
def test_the_frailty_spread_is_within_a_fifth_of_that_of_coxph(case):
    assert case.results.random_sd[case.r["term"]] == pytest.approx(case.r["sd"], rel=0.2)
