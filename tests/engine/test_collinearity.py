import numpy as np
import pandas as pd
import pytest

from drift_formula import drift
from drift_formula.engine.optimise.linear_algebra import independent, independent_by_gram


@pytest.mark.parametrize("seed", range(40))
def test_a_column_is_kept_if_it_raises_the_rank_whatever_its_units(seed):
    rng = np.random.default_rng(seed)
    rows, rank, count = rng.integers(1, 14, 3)
    mixing = rng.integers(-2, 3, (rank, count)) * (rng.random((rank, count)) < 0.3)
    columns = rng.integers(-3, 4, (rows, rank)) @ mixing
    ranks = [0] + [np.linalg.matrix_rank(columns[:, : j + 1]) for j in range(count)]
    columns = columns * 10.0 ** rng.uniform(-6, 6, count)
    assert independent(columns).tolist() == np.diff(ranks).tolist()
    assert independent_by_gram(columns.T @ columns).tolist() == np.diff(ranks).tolist()


def test_no_columns_are_no_problem():
    assert independent_by_gram(np.empty((0, 0))).shape == (0,)


def test_a_combination_of_hundreds_of_columns_is_found():
    rng = np.random.default_rng(0)
    group = np.arange(1600) % 400
    rows = pd.DataFrame({"g": pd.Categorical(group), "last": 1.0 * (group == 0)})
    results = drift("y | g + last ~ normal", rows.assign(y=rng.normal(size=1600))).fit()
    assert results.params.index[results.params.isna()].tolist() == ["last"]
