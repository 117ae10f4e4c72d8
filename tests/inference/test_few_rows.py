"""Tests and warnings where the rows are few for the terms."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from drift_formula import DataWarning, drift


def test_robust_tests_of_the_scale_hold_their_size_and_have_power():
    rng, pvalues = np.random.default_rng(1), []
    for _ in range(40):
        rows = pd.DataFrame(rng.normal(size=(300, 5)), columns=[*"xzuvw"])
        rows["y"] = rows.x + np.exp(0.4 * rows.w) * rng.standard_t(8, 300)
        model = drift("y | x | s(z) + s(u) + s(v) + s(w) ~ normal", rows)
        pvalues.append(model.fit(cov_type="HC0").term_tests().pvalue.iloc[1:])
    rejected = np.less(pvalues, 0.05).sum(0)
    assert stats.binomtest(rejected[:3].sum(), 120, 0.05).pvalue > 0.01
    assert rejected[3] > 36


def test_a_fit_that_passes_through_its_rows_says_so():
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(rng.normal(size=(14, 16))).add_prefix("x")
    rows["y"] = rows.sum(axis="columns") + rng.normal(size=14)
    with pytest.warns(DataWarning, match="on 14 rows, so it all but passes through"):
        drift("y | s(., k=5) ~ normal", rows).fit()


def test_linear_terms_that_pass_through_their_rows_say_so():
    rows = pd.DataFrame(np.random.default_rng(0).normal(size=(5, 4)), columns=[*"yabc"])
    with pytest.warns(DataWarning, match="on 5 rows, so it all but passes through"):
        drift("y | a + b + c ~ normal", rows).fit()


def test_integrated_effects_do_not_saturate_a_fit():
    rng, g = np.random.default_rng(0), np.r_[:160, :40]
    rows = {"g": g, "y": 4 * rng.normal(size=160)[g] + rng.normal(size=200)}
    results = drift("y | (1 | g) ~ normal", rows).fit()
    assert results.edf > 150
    assert "passes through" not in str(results.summary())


def test_a_misspelt_terms_is_suggested():
    fitted = drift("y | x ~ normal", {"x": [0, 1, 2, 3], "y": [0.0, 2.0, 1.0, 4.0]}).fit()
    with pytest.raises(ValueError, match=r"mean 'terms'.*also takes \"terms\""):
        fitted.predict(which="term")
