"""Codes in rows of weight 0 are ignored in a Dask frame too."""

import dask.dataframe as dd
import numpy as np
import pytest
from numpy.testing import assert_allclose

from drift_formula import drift


@pytest.mark.parametrize("formula", ["event ~ x", "Surv(time, event) | log(z) ~ weibull"])
def test_a_first_partition_of_codes_changes_nothing(data, small_sample, formula):
    rows = data[:3000].assign(w=(np.arange(3000) >= 1500) * 1)
    rows.loc[rows.w == 0, ["event", "time", "z"]] = -9
    summed = drift(formula, dd.from_pandas(rows, 3), weights="w").fit()
    assert_allclose(summed.params, drift(formula, rows[rows.w > 0]).fit().params, rtol=1e-6)
