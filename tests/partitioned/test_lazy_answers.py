"""Lazy answers line up with their Dask frame, and columns mean there what they mean in memory."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from drift_formula import drift

pytestmark = pytest.mark.usefixtures("small_sample")


@pytest.mark.parametrize("covariates", ["a", "a + b + c", "a + b + c + d + e"])
def test_answers_from_parquet_line_up_whichever_columns_are_used(tmp_path, covariates):
    rows = pd.DataFrame(np.random.default_rng(0).normal(size=(160, 7)), columns=list("abcdefy"))
    for j in range(8):
        rows[20 * j : 20 * j + 20].to_parquet(tmp_path / f"{j}.parquet")
    results = drift(f"y | {covariates} ~ normal", rows).fit()
    parts = dd.read_parquet(tmp_path)
    for method in results.predict, results.loglikeobs, lambda d: results.residuals("response", d):
        lazy, expected = method(parts), method(rows)
        assert_allclose(parts.assign(answer=lazy)["answer"].compute(), expected)
        chosen = parts[lazy > expected.median()]["f"].compute()
        assert_allclose(chosen, rows.f[expected > expected.median()])


@pytest.mark.parametrize("formula", ["high ~ x", "v | high + I(high * x) ~ normal"])
def test_bools_with_missing_values_are_bools(data, formula):
    rows = data[:600].assign(high=data.high.astype(object).mask(data.index < 250, None))
    parts = dd.from_pandas(rows, 3)
    ours, theirs = drift(formula, parts).fit(), drift(formula, rows).fit()
    pd.testing.assert_series_equal(ours.params, theirs.params)
    assert_allclose(ours.loglikeobs().compute(), theirs.loglikeobs())
