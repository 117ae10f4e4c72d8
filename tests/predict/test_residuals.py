import numpy as np
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import stats

from drift_formula import drift

KINDS = ["martingale", "deviance", "cox_snell", "quantile", "score", "response"]


def test_every_kind_is_finite_and_the_same_on_rows_given_anew(any_fit, simulated):
    for kind in KINDS:
        own = any_fit.residuals(kind)
        assert np.isfinite(own).all(), kind
        # Only the training rows' quantile residuals take a draw of the random effects.
        if kind != "quantile" or any_fit.random_sd.empty:
            assert_allclose(any_fit.residuals(kind, simulated), own, atol=1e-10)


def test_quantile_residuals_are_normal_under_censoring_truncation_and_discreteness():
    rng, n = np.random.default_rng(0), 4000
    x = rng.normal(size=n)
    time, entry = rng.weibull(2, n) * np.exp(x / 2), rng.uniform(0, 0.8, n)
    end = entry + rng.exponential(1, n)
    rows = {
        "x": x,
        "entry": entry,
        "time": np.minimum(time, end),
        "event": time < end,
        "grade": np.digitize(time, [0.5, 1]),
    }
    entered = {name: values[time > entry] for name, values in rows.items()}
    for model in (
        drift("Surv(entry, time, event) | x ~ cox", entered),
        drift("grade | x ~ polr(base='gumbel_min')", rows),
    ):
        results = model.fit()
        assert stats.kstest(results.residuals("quantile"), "norm").pvalue > 0.05
        assert abs(results.residuals("martingale").mean()) < 0.01


def test_those_of_logit_are_statsmodels(simulated):
    rows = simulated.assign(high=1 * (simulated.y > 1))
    ours, theirs = (
        drift("high ~ x", rows).fit(),
        smf.glm("high ~ x", rows, family=sm.families.Binomial()).fit(),
    )
    assert_allclose(ours.residuals("deviance"), theirs.resid_deviance, atol=1e-6)
    for kind in "response", "score":
        assert_allclose(ours.residuals(kind), theirs.resid_response, atol=1e-6)


def test_those_of_the_normal_model_are_least_squares_residuals(simulated):
    ours, errors = drift("y | x ~ normal", simulated).fit(), smf.ols("y ~ x", simulated).fit().resid
    for kind, power in {"response": 0, "deviance": 1, "quantile": 1, "score": 2}.items():
        assert_allclose(ours.residuals(kind), errors / errors.std(ddof=2) ** power, atol=1e-6)


def test_those_of_cox_are_functions_of_the_cumulative_hazard(simulated):
    results = drift("Surv(time, event) | x ~ cox", simulated).fit()
    hazard, event = -results.distribution().logsf(simulated.time), 1.0 * simulated.event
    assert_allclose(results.residuals("cox_snell"), hazard, atol=1e-10)
    for kind in "martingale", "score":
        assert_allclose(results.residuals(kind), event - hazard, atol=1e-10)
    squares = -2 * (event - hazard + event * np.log(hazard))
    assert_allclose(
        results.residuals("deviance"), np.sign(event - hazard) * np.sqrt(squares), atol=1e-7
    )


def test_an_unknown_kind_lists_the_kinds(simulated):
    with pytest.raises(ValueError, match="martingale"):
        drift("y ~ x", simulated).fit().residuals("martingal")


def test_weibull_deviance_residuals_are_survregs_with_the_sign_of_coxphs():
    rows = {
        "t": [2, 5, 3, 9, 14, 7, 20, 4],
        "e": [1, 1, 0, 1, 1, 0, 1, 1],
        "x": [0, 1, 0, 1, 1, 0, 1, 0],
    }
    # In R: residuals(survreg(Surv(t, e) ~ x, rows), "deviance")
    survreg = [-1.7003, -1.5263, 0.6650, -0.7177, 0.1033, 1.6012, 0.9780, -0.7924]
    ours = drift("Surv(t, e) | x ~ weibull", rows).fit().residuals("deviance")
    assert_allclose(-ours, survreg, atol=1e-4)
