"""Kinds of table and of column name, through both public models."""

import io

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from drift_formula import DataError, DataWarning, FormulaError, drift, loair
from drift_formula.data import prepare

pytestmark = pytest.mark.filterwarnings("ignore:LoAIR reached epochs")

FITS = {
    "drift": lambda data: drift("y ~ x + g", data, family="normal").fit(),
    "loair": lambda data: loair("y ~ x + g", data).fit(epochs=1),
}
TABLES = {
    "polars": pl.from_pandas,
    "polars categorical": lambda d: pl.from_pandas(d).cast({"g": pl.Categorical}),
    "arrow": pa.table,
    "arrow batch": pa.RecordBatch.from_pandas,
    "dict": lambda d: d.to_dict("list"),
    "columns in the index": lambda d: d.set_index(["g", "x"]),
    "unused oddities": lambda d: pd.concat([d.assign(lists=[[1]] * len(d)), d.z], axis=1),
}


@pytest.mark.parametrize("fit", FITS.values(), ids=FITS)
def test_every_kind_of_table_gives_the_same_fit_and_predictions(frame, fit):
    clean = fit(frame)
    for name, convert in TABLES.items():
        results = fit(convert(frame))
        pd.testing.assert_series_equal(results.params, clean.params, obj=name)
        np.testing.assert_allclose(clean.predict(convert(frame)), clean.predict(), err_msg=name)


@pytest.mark.parametrize("fit", FITS.values(), ids=FITS)
def test_the_callers_frame_is_neither_changed_nor_followed(frame, fit):
    frame[0] = frame["g"] = " " + frame["g"]
    frame.loc[3, "y"] = np.nan
    before = frame.copy()
    results = fit(frame)
    predicted = results.predict(frame)
    pd.testing.assert_frame_equal(frame, before)
    frame.loc[:, "x"] = 0.0
    np.testing.assert_allclose(results.predict().dropna(), predicted.drop(3))


@pytest.mark.parametrize("fit", FITS.values(), ids=FITS)
def test_new_data_may_be_one_row_or_none(frame, fit):
    results = fit(frame)
    assert results.predict(frame.iloc[0].to_dict()).item() == pytest.approx(results.predict()[0])
    assert results.predict(frame[:0]).empty
    assert results.predict({"x": 1, "g": None}).isna().all()


@pytest.mark.parametrize("build", [drift, loair])
def test_unknown_keywords_are_errors(frame, build):
    with pytest.raises(TypeError, match="weight"):
        build("y ~ x", frame, weight="k")
    with pytest.raises(TypeError, match="sed"):
        build("y ~ x", frame).fit(sed=1)


def test_a_polars_enum_is_an_ordered_response(frame):
    table = pl.from_pandas(frame).cast({"g": pl.Enum(["c", "a", "b"])})
    assert prepare("g ~ x", table).encoder.response_levels == ("c", "a", "b")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda d: d[:0], "no rows"),
        (lambda d: d.iloc[0], r"iloc\[\[0\]\]"),
        (lambda d: d.to_numpy(), "not a ndarray"),
        (lambda d: "data.csv", "read_csv"),
        (lambda d: pl.from_pandas(d).lazy(), "collect"),
        (lambda d: {"y": [1, 2], "x": [1]}, "equally long"),
        (lambda d: pd.concat([d, d.x], axis=1), "2 columns named 'x'"),
        (lambda d: d.set_index(["x", "z"]).rename_axis(["x", "x"]), "several levels named 'x'"),
    ],
)
def test_what_is_no_usable_table_is_refused(frame, change, message):
    with pytest.raises(DataError, match=message):
        prepare("y ~ x", change(frame))


@pytest.mark.parametrize(
    ("columns", "hint"),
    [
        (["y;\xe2ge"], "sep="),
        (["Trial 7", "Unnamed: 1"], "skiprows="),
        (["y", " \xe2ge"], "Did you mean ' \xe2ge'"),
        (["y", "a\u0302ge"], "other characters"),
    ],
)
def test_a_badly_read_header_gets_a_hint(columns, hint):
    with pytest.raises(FormulaError, match=hint):
        prepare("y ~ \xe2ge", pd.DataFrame(1.0, range(3), columns))


@pytest.mark.parametrize(
    "name", ["ph.ecog", "âge", "µg", "s", "log", "C", "I", "time", "np", "class", "cox", "_masked0"]
)
def test_a_name_that_is_one_word_needs_no_backticks(design, frame, name):
    columns = design(f"y ~ {name} + log({name}) + s({name})", frame.rename(columns={"x": name}))
    assert list(columns) == [name, f"log({name})"]
    np.testing.assert_allclose(columns, np.c_[frame.x, np.log(frame.x)])


@pytest.mark.parametrize("name", ["dose mg", "<b>$x$", "a|b~c", "1", ".", "it's", "a`b", "a\\\nb"])
def test_any_name_works_in_backticks_and_in_a_dot(design, frame, name):
    data, quoted = frame[["y", "x"]].rename(columns={"x": name}), name.replace("`", "``")
    for terms in (f"`{quoted}`", "."):
        assert design(f"y ~ {terms}", data).to_dict("list") == {name: frame.x.tolist()}


@pytest.mark.parametrize("formula", ["y ~ Intercept", "y ~ scale:x | x", "y ~ g + `g[T.b]`"])
def test_two_coefficients_never_share_a_name(frame, formula):
    data = frame.assign(**dict.fromkeys(["Intercept", "scale", "g[T.b]"], frame.z))
    with pytest.raises(FormulaError, match="both be called"):
        prepare(formula, data)


def test_a_dot_leaves_out_the_response_weights_time_and_strata(design, frame):
    columns = design("Surv(t, e) ~ . + strata(g)", frame, weights="k", time="x")
    assert list(columns) == ["z", "h[T.yes]", "y"]


IDS = [None, *(2**60 + k % 12 for k in range(59))]


@pytest.mark.parametrize(
    "table",
    [
        lambda columns: columns,
        pa.table,
        pl.DataFrame,
        lambda columns: pl.DataFrame(columns, schema_overrides={"id": pl.UInt64}),
        lambda columns: pl.DataFrame(columns, schema_overrides={"id": pl.Int128}),
    ],
)
def test_large_integers_beside_a_null_stay_apart(frame, table):
    sample = prepare("y ~ (1 | id)", table({"y": frame.y.tolist(), "id": IDS}))
    assert sample.encoder.factors["id"].levels == tuple(str(2**60 + k) for k in range(12))


def test_large_integers_that_pandas_has_rounded_warn(frame):
    text = pd.DataFrame({"y": frame.y, "id": pd.array(IDS)}).to_csv()
    with pytest.warns(DataWarning, match='may have been merged.*dtype="Int64"'):
        prepare("y ~ (1 | id)", pd.read_csv(io.StringIO(text)))
    sample = prepare("y ~ (1 | id)", pd.read_csv(io.StringIO(text), dtype={"id": "Int64"}))
    assert len(sample.encoder.factors["id"].levels) == 12


def test_an_unread_column_that_pandas_cannot_hold_is_ignored(frame):
    wide = pl.Series([10**30] * len(frame), dtype=pl.Int128)
    distant = pa.array([2**30] * len(frame), pa.date32())
    tables = (
        pl.from_pandas(frame).with_columns(odd=wide),
        pa.table(frame).append_column("odd", distant),
    )
    for table in tables:
        assert len(prepare("y ~ x + g", table).rows) == len(frame)


def test_an_arrow_table_keeps_the_index_of_its_pandas_frame(frame):
    frame.index = pd.Index(frame.index.to_numpy() * 3, name="id")
    pd.testing.assert_index_equal(prepare("y ~ x", pa.table(frame)).rows.index, frame.index)
