"""A random slope that is constant within groups gives the groups a variance that depends on it."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from drift_formula import DataWarning, drift


def trial(control_size):
    rng = np.random.default_rng(2)
    g = np.repeat(np.arange(50), np.where(np.arange(50) < 20, 5, control_size))
    arm = (g < 20) * 1
    spread = np.where(arm, 1.5, 0.7 * (control_size > 1))
    y = arm + spread * rng.normal(size=50)[g] + rng.normal(size=len(g))
    return pd.DataFrame({"g": g, "arm": arm, "sign": 2 * arm - 1, "y": y})


def test_a_partly_nested_trial_is_fitted_without_a_warning():
    rows = trial(1)
    results = drift("y ~ arm + (0 + arm | g)", rows, family="normal").fit(reml=False)
    arm, g = rows.arm.to_numpy(), rows.g.to_numpy()
    covariance = results.random_cov().iloc[0, 0] * np.outer(arm, arm) * np.equal.outer(g, g)
    covariance += np.exp(2 * results.params["scale:Intercept"]) * np.eye(len(g))
    mean = rows.groupby("arm").y.transform("mean")
    expected = stats.multivariate_normal(mean, covariance).logpdf(rows.y)
    assert results.marginal_llf == pytest.approx(expected)


def test_three_ways_to_write_a_variance_for_each_arm_agree():
    terms = "(0 + C(arm) || g)", "(arm || g)", "(1 | g) + (0 + arm | g)"
    first, *others = (
        drift(f"y ~ arm + {term}", trial(5), family="normal").fit().marginal_llf for term in terms
    )
    assert others == pytest.approx([first, first])


@pytest.mark.filterwarnings("ignore:The fit did not converge")
@pytest.mark.parametrize("term", ["(0 + C(arm) | g)", "(sign || g)", "(1 | g) + (0 + sign | g)"])
def test_a_variance_or_covariance_that_no_group_shows_is_still_warned_of(term):
    with pytest.warns(DataWarning, match=r"constant within each group.*\(0 \+ C\(x\) \|\| g\)"):
        drift(f"y ~ arm + {term}", trial(5), family="normal").fit()
