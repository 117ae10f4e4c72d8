"""Mixed models where a group's own rows say little of its effect, or all of it."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from drift_formula import ConvergenceWarning, DataError, DataWarning, drift


def pairs(count, sd, seed=0):
    rng, g = np.random.default_rng(seed), np.arange(2 * count) // 2
    x, h, noise = rng.normal(size=len(g)), rng.integers(8, size=len(g)), rng.normal(size=len(g))
    eta = 0.5 * x + sd * rng.normal(size=count)[g]
    time, chance = rng.exponential(np.exp(-eta)), eta + rng.logistic(size=len(g))
    outcomes = {"y": eta + noise, "t": time.clip(max=3), "e": time < 3, "b": chance > 0}
    outcomes["crossed"] = chance + rng.normal(size=8)[h] > 0
    return pd.DataFrame({"g": g, "h": h, "x": x} | outcomes)


def test_quantile_residuals_are_standard_normal_though_the_effects_follow_the_noise():
    results = drift("y | x + (1 | g) ~ normal", pairs(800, 1)).fit()
    assert results.residuals("response").std() < 0.87
    assert stats.kstest(results.residuals(), "norm").pvalue > 0.05
    assert results.residuals().std() == pytest.approx(1, abs=0.04)
    assert len(results.plot_diagnostics(pairs(50, 1).assign(g=-1)).axes) >= 3


def test_a_new_pairs_survival_is_that_of_all_rows():
    rows, at = pairs(300, 1.2), np.array([0.3, 1, 2.5])
    curves = drift("Surv(t, e) | x + (1 | g) ~ coxph", rows).fit()
    found = curves.predict(rows, "survival", at, marginal=True).mean()
    assert_allclose(found, (rows.t.to_numpy()[:, None] > at).mean(0), atol=0.02)


def test_a_smooth_baseline_with_a_frailty_raises_no_false_alarm():
    for seed in range(4):
        results = drift("Surv(t, e) | x + (1 | g) ~ cox", pairs(150, 1.2, seed)).fit()
        assert "partial likelihood" not in str(results.summary())


def test_a_path_keeps_its_new_group():
    rng, g = np.random.default_rng(0), np.arange(600) // 15
    y = 1.5 * rng.normal(size=40)[g] + rng.normal(size=600)
    for t in range(1, 600):
        y[t] += 0.6 * y[t - 1]
    results = drift("y | lags(y, 1) + (1 | g) ~ normal", {"y": y, "g": g}).fit()
    slope = results.partial_effect("lags(y, 1)").effect.iloc[0]
    log_sigma = results.params["scale:Intercept"]
    powers = slope ** np.arange(4)
    variance = (results.random_sd.iloc[0] * powers.cumsum()) ** 2
    variance += np.exp(2 * log_sigma) * (powers**2).cumsum()
    paths = results.forecast(4, {"g": [-1] * 4}, paths=4000).paths
    assert_allclose(paths.std(axis=1), variance**0.5, rtol=0.04)


def test_a_poor_approximation_is_named_and_no_ratio_mixes_two():
    rows = pairs(300, 3)
    alone = drift("crossed ~ x + (1 | g)", rows).fit()
    with pytest.warns(DataWarning, match=r"Laplace's approximation is poor for \(1 \| g\)"):
        both = drift("crossed ~ x + (1 | g) + (1 | h)", rows).fit()
    with pytest.warns(DataWarning, match="by quadrature and the other by Laplace"):
        mixed = both.compare_lr_test(alone)[0]
    assert both.term_tests().statistic["(1 | h)"] > max(mixed + 10, 5)


def test_fixed_groups_do_not_nest_random_ones():
    fixed, random = (
        drift(f"y | x + {term} ~ normal", pairs(100, 1)).fit() for term in ("C(h)", "(1 | h)")
    )
    assert "only 8 groups" not in str(random.summary())
    assert "(1 | h) has only 8 groups" in str(random.model.fit(reml=False).summary())
    with pytest.warns(DataWarning, match="Only the restricted fit has random effects of h"):
        fixed.compare_lr_test(random)


@pytest.mark.parametrize("formula", ["odd | x + (1 | g) ~ logit", "wave | (1 | g) ~ normal"])
def test_a_response_that_never_varies_within_groups_is_refused(formula):
    with pytest.raises(DataError, match=r"\(1 \| g\) has a response that is the same"):
        drift(formula, pairs(50, 1).eval("odd = g % 2\nwave = sin(g)")).fit()


def test_strata_leave_their_groups_no_intercept():
    with pytest.raises(DataError, match="the strata already tell apart"):
        drift("Surv(t, e) | x + strata(h) + (x | h) ~ coxph", pairs(50, 1)).fit()


def test_one_that_hardly_does_ends_with_a_warning():
    rows = pairs(150, 1).assign(g=lambda d: d.g % 25, b=lambda d: (d.g % 2 == 1) | (d.index == 0))
    with pytest.warns((ConvergenceWarning, DataWarning)) as caught:
        results = drift("b ~ x + (1 | g)", rows).fit()
    assert "with the most nodes" in " ".join(str(results.summary()).split())
    assert any("hardly varies within" in str(each.message) for each in caught)
