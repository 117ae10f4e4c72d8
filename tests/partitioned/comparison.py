"""Fitting the same rows on partitions and in memory."""

import warnings

import dask.dataframe as dd
import numpy as np

from drift_formula import drift


def fitted(formula, data, options=None, **given):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        results = drift(formula, data, **given).fit(progress=False, **options or {})
    return results, {str(each.message) for each in caught}


def both(formula, data, options=None, **given):
    """The two fits, which gave the same warnings. The partitions are sorted."""
    parts = dd.from_pandas(data.sort_values(data.columns[0]).reset_index(drop=True), 3)
    ours, said = fitted(formula, parts, options, **given)
    theirs, expected = fitted(formula, data, options, **given)
    assert said == expected
    return ours, theirs


def assert_close(ours, theirs, errors):
    assert ours.params.index.equals(theirs.params.index)
    assert ours.params.isna().equals(theirs.params.isna())
    assert ((ours.params - theirs.params) / theirs.bse).abs().max() < errors
    np.testing.assert_allclose(ours.bse, theirs.bse, rtol=errors / 10)
