"""Beside ``s(x, by=a)``, the coefficients of a compare its levels at the same values of x."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

from drift_formula import drift

MGCV = json.loads(Path(__file__).with_name("curves_by_level.json").read_text())
ROWS = pd.DataFrame(MGCV["rows"])


@pytest.mark.parametrize("term", ["s", "nb"])
def test_the_coefficient_is_near_that_of_mgcv(term):
    results = drift(f"y | {term}(x, by=a) ~ normal", ROWS).fit()
    assert results.params["a[T.yes]"] == pytest.approx(MGCV["estimate"], abs=MGCV["se"] / 2)
    assert results.bse["a[T.yes]"] == pytest.approx(MGCV["se"], rel=0.25)


@pytest.mark.parametrize(
    "term", ["s(x, by=a)", "nb(x, by=a)", "s(x, by=a, shape='increasing')", "te(x, z, by=a)"]
)
def test_the_coefficient_is_the_mean_difference_over_all_rows(term):
    rows = ROWS.assign(z=np.random.default_rng(0).normal(size=len(ROWS)), y=ROWS.y + ROWS.x)
    results = drift(f"y | {term} ~ normal", rows).fit()
    yes, no = (results.predict(rows.assign(a=level)) for level in ("yes", "no"))
    assert results.params["a[T.yes]"] == pytest.approx((yes - no).mean(), abs=0.002)


def test_a_confounded_factor_without_effect_is_seldom_significant():
    def pvalue(rng):
        x = rng.normal(size=200)
        rows = {"x": x, "a": rng.binomial(1, expit(1.5 * x)), "y": 2 * x + rng.normal(size=200)}
        return drift("y | s(x, by=a) ~ normal", rows).fit().pvalues.iloc[1]

    pvalues = np.array([pvalue(np.random.default_rng(seed)) for seed in range(30)])
    assert (pvalues < 0.05).sum() <= 4 and 0.35 < pvalues.mean() < 0.7
