"""The effects of cox are those of R's coxph, and its baseline is smooth where R's has steps."""

import numpy as np
import pytest
from numpy.testing import assert_allclose


@pytest.mark.against("coxph", "stratified", "start_stop")
def test_coefficients_and_standard_errors_are_those_of_coxph(case):
    both, errors = case.beside("params", case.results.params), case.beside("bse", case.results.bse)
    assert case.results.converged
    assert_allclose((both.ours - both.r) / errors.r, 0, atol=1e-3)
    assert_allclose(errors.ours, errors.r, rtol=1e-3)


@pytest.mark.against("clustered")
def test_uncorrected_clustered_errors_are_those_of_coxph(case):
    results = case.results.model.fit(
        cov_type="cluster", groups=case.r["groups"], use_correction=False
    )
    both = case.beside("bse", results.bse)
    assert_allclose(both.ours, both.r, rtol=1e-3, err_msg=str(both))


@pytest.mark.against("martingale")
def test_martingale_residuals_follow_those_of_coxph(case):
    assert np.corrcoef(case.results.residuals("martingale"), case.r["residuals"])[0, 1] > 0.99


@pytest.mark.against("frailty")
def test_the_frailty_spread_is_within_a_fifth_of_that_of_coxph(case):
    # In the pairs of eyes, coxph's Laplace approximation is too low. The reference there is
    # glmer(status ~ trt + scale(risk) + factor(period) + offset(log(exposure)) + (1 | id),
    # family = poisson, nAGQ = 11), with follow-up split at the deciles of the event times.
    expected, tolerance = (0.98069, 0.1) if case.r["data"] == "diabetic" else (case.r["sd"], 0.2)
    assert case.results.random_sd[case.r["term"]] == pytest.approx(expected, rel=tolerance)
