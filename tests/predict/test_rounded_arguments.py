"""An argument that is off by rounding is read as the value that it stands for."""

from numpy.testing import assert_allclose

from drift_formula import drift


def test_the_end_of_follow_up_in_float32_is_not_past_it(simulated):
    rows = simulated.assign(time=simulated.time.clip(upper=2.1).astype("float32"))
    results = drift("Surv(time, event) | x ~ coxph", rows).fit()
    assert_allclose(*(results.predict({"x": 0}, "survival", t) for t in (2.1, rows.time.max())))


def test_a_count_that_is_off_by_rounding_has_its_probability(simulated):
    law = drift("visits | x ~ negbin", simulated).fit().distribution({"x": 0})
    assert_allclose([law.pmf(3 - 1e-15), law.cdf(3 - 1e-15)], [law.pmf(3), law.cdf(3)])
