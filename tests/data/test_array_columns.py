"""Columns that hold an array in each row."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from scipy.special import expit

from drift_formula import DataError, DataWarning, cross_validate, drift, fit_groups, load, table
from drift_formula.data import prepare


def read(column):
    """The arrays as a fit gets them, from a dict's entry or from a table with the column ``a``."""
    rows = column if hasattr(column, "columns") else {"a": column, "y": np.arange(len(column)) / 2}
    return prepare("y | deep(a) ~ normal", rows).rows


def in_arrow(column):
    return pa.table({"a": column, "y": np.arange(len(column)) / 2})


FORMS = {
    "dict": lambda a: a,
    "tensor": torch.from_numpy,
    "cells": list,
    "tensors": lambda a: [*map(torch.from_numpy, a)],
    "tensors with gradients": lambda a: [*torch.from_numpy(a).double().requires_grad_()],
    "lists": np.ndarray.tolist,
    "arrow lists": lambda a: in_arrow(pa.chunked_array([a[:1].tolist(), a[1:].tolist()])),
    "arrow tensors": lambda a: in_arrow(pa.FixedShapeTensorArray.from_numpy_ndarray(a)),
    "read from parquet": lambda a: in_arrow(a.tolist()).to_pandas(),
    "polars lists": lambda a: pl.from_arrow(in_arrow(a.tolist())),
    "polars arrays": lambda a: pl.DataFrame({"a": a, "y": np.arange(len(a)) / 2}),
}
SHAPES = hnp.array_shapes(min_dims=1, max_dims=3, max_side=3)
DTYPES = st.sampled_from([np.float32, np.float64, np.uint8, np.int64])


@pytest.mark.parametrize("form", FORMS)
@settings(max_examples=15, derandomize=True, deadline=None)
@given(SHAPES, DTYPES)
def test_every_way_to_hold_arrays_gives_the_same_numbers(form, shape, dtype):
    arrays = np.random.default_rng(0).uniform(0, 255, (4, *shape)).astype(dtype)
    assert np.array_equal(read(FORMS[form](arrays)).arrays("a").stacked(), arrays)


@pytest.mark.parametrize("form", ["dict", "cells", "arrow tensors", "polars arrays"])
def test_the_numbers_are_not_copied(form):
    arrays = np.zeros((4, 2, 3), dtype=np.uint8)
    cell = read(FORMS[form](arrays)).arrays("a").cells[1]
    assert cell.dtype == np.uint8 and not cell.flags.owndata


@pytest.mark.parametrize("hold", [list, in_arrow, lambda a: pl.from_arrow(in_arrow(a))])
def test_a_missing_array_drops_its_row(hold):
    rows = read(hold([None, [1.0, 2.0], None, [3.0, 4.0], [5.0, 6.0]]))
    assert rows.kept.tolist() == [1, 3, 4]
    assert rows.arrays("a").stacked().tolist() == [[1, 2], [3, 4], [5, 6]]


@pytest.mark.parametrize("hold", [list, in_arrow])
@pytest.mark.parametrize(
    ("odd", "message"),
    [
        ([1.0], r"column 'a' must all have the shape \(2,\).*\(1,\), in row 2 "),
        ([1.0, np.inf], "column 'a' hold NaN or infinity in row 2 "),
        ([1.0, None], "column 'a' hold NaN or infinity in row 2 "),
    ],
)
def test_ragged_or_non_finite_arrays_are_refused_by_row(hold, odd, message):
    with pytest.raises(DataError, match=message):
        read(hold([[0.0, 1.0], odd, [2.0, 3.0]]))


@pytest.mark.parametrize("odd", [3.0, "text", [[1.0], [1.0, 2.0]]])
def test_a_cell_that_is_no_array_is_refused_by_row(odd):
    with pytest.raises(DataError, match=r"'a' holds arrays, but has something other.* row 2 "):
        read([[0.0, 1.0], odd, [2.0, 3.0]])


def test_arrays_past_the_limits_are_refused():
    with pytest.raises(DataError, match=r"'a' has arrays of 2,000,001 numbers.*2,000,000"):
        read(np.broadcast_to(np.uint8(0), (3, 2_000_001)))
    rows = {"a": np.broadcast_to(np.uint8(0), (30, 20_001)), "y": np.arange(30) / 7}
    with pytest.raises(DataError, match=r"deep\(a\) have 20,001 numbers.*20,000.*net="):
        drift("y | deep(a) ~ normal", rows).fit()


@pytest.mark.parametrize("term", ["a", "nb(a)", "deep(a * 2)", "deep(a) + a:x", "joint(a)", "."])
def test_only_a_network_takes_arrays(term):
    rows = {"a": np.ones((5, 2)), "x": range(5), "y": np.arange(5) / 2}
    with pytest.raises(DataError, match=r"'a' holds an array in each row.*deep\(a\)"):
        drift(f"y | {term} ~ drift", rows)


@pytest.fixture(scope="module")
def notes():
    """Embeddings of 40 numbers, along one direction of which lies a confounder."""
    rng, n = np.random.default_rng(0), 500
    vectors, age = rng.normal(size=(n, 40)).astype(np.float32), rng.normal(50, 10, n)
    treated = rng.binomial(1, expit(1.5 * (c := vectors[:, :16].sum(1) / 4)))
    y = treated + 1.5 * c + age / 10 + rng.normal(size=n)
    return pd.DataFrame({"text": list(vectors), "age": age, "T": treated, "y": y})


@pytest.fixture(scope="module")
def results(notes):
    return drift("y | T + nb(.) + deep(.) ~ normal", notes).fit()


def test_an_embedding_is_adjusted_for_and_is_one_variable_everywhere(results, notes, tmp_path):
    assert drift("y | T + age ~ normal", notes).fit().params["T"] > 2.2
    assert abs(results.params["T"] - 1) < 2.5 * results.bse["T"] < 0.4
    assert [*results.term_tests().index] == ["T", "nb(age)", "deep(.)"]
    assert [*results.predict(notes, "terms")] == ["T", "nb(age)", "deep(.)"]
    summary = " ".join(str(results.summary()).split())
    assert "a network of text, age" in summary and "text[" not in summary + str(table(results))
    assert len(results.plot_effects().axes) == 2
    results.report(tmp_path / "report.html")


@pytest.mark.parametrize("data", [False, True])
def test_a_model_of_arrays_saves(results, notes, data, tmp_path):
    results.save(tmp_path / "model", data=data)
    for copy in load(tmp_path / "model"), pickle.loads(pickle.dumps(results)):
        assert copy.predict(notes).equals(results.predict())
    assert (notes["text"][7].tobytes() in (tmp_path / "model").read_bytes()) == data


def test_new_rows_need_arrays_of_the_training_shape(results, notes):
    some = notes[:3].assign(text=[notes["text"][0], None, notes["text"][2]])
    assert results.predict(some).isna().tolist() == [False, True, False]
    with pytest.raises(DataError, match=r"'text' must all have the shape \(40,\).*\(39,\)"):
        results.predict(notes[:3].assign(text=list(np.zeros((3, 39)))))
    with pytest.raises(DataError, match="holds single values here"):
        results.predict({"text": notes["text"][0], "age": 50, "T": 1})


def test_arrays_can_be_held_fixed_but_not_set_or_grouped_by(results, notes):
    with pytest.warns(DataWarning, match="as known"):
        assert len(results.plot_distribution(notes[:2]).axes) == 1
    for call in (
        lambda: results.contrast("text"),
        lambda: results.average(by="text"),
        lambda: fit_groups("y | age ~ normal", notes, by="text"),
    ):
        with pytest.raises(DataError, match="'text' holds an array in each row"):
            call()


def test_arrays_are_cross_validated_and_compared(results, notes):
    with_text, without = (
        cross_validate(f"y | age{more} ~ normal", notes, cv=2)["log_score"].mean()
        for more in (" + deep(text, units=8)", "")
    )
    assert with_text > without + 0.15
    scores = results.compare("ols", test=notes).table["log_score"]
    assert scores.iloc[0] > scores["ols"] + 0.15


def test_a_missing_array_can_be_a_level_of_its_own(notes):
    gone = np.arange(300) % 3 == 0
    rows = notes[:300].assign(text=notes["text"][:300].mask(gone), y=notes["y"][:300] + 5 * gone)
    results = drift("y | deep(text, units=8) ~ normal", rows, missing="keep").fit()
    assert results.nobs == 300
    assert results.predict()[gone].mean() - results.predict()[~gone].mean() > 4
