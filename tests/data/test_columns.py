"""However a column is stored, it gives the clean values or an error that names it."""

import datetime
import decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from drift_formula import DataError, DataWarning
from drift_formula.data import prepare
from drift_formula.data.columns import to_factor

EPOCH = pd.Timestamp("1970-01-01")


def days(x):
    return pd.to_timedelta(x, unit="D")


def with_one(series, value):
    return series.astype(object).where(series.index != 3, value)


NUMBERS = {
    **{
        dtype: lambda x, dtype=dtype: x.astype(dtype)
        for dtype in ("int8", "uint64", "float16", "object", "Int64", "int8[pyarrow]", "str")
    },
    "sparse": lambda x: x.astype("Sparse[float]"),
    "big-endian": lambda x: x.to_numpy().astype(">f8"),
    "decimal": lambda x: x.map(decimal.Decimal),
    "arrow decimal": lambda x: x.map(decimal.Decimal).astype(pd.ArrowDtype(pa.decimal128(5, 1))),
    "padded text": lambda x: " " + x.astype(str) + "\N{NO-BREAK SPACE}",
    "one cell of text": lambda x: with_one(x, str(x[3])),
}
DATES = {
    "seconds": lambda d: d.astype("datetime64[s]"),
    "nanoseconds": lambda d: d.astype("datetime64[ns]"),
    "objects": lambda d: d.dt.date,
    "text": lambda d: d.astype(str),
    "periods": lambda d: d.dt.to_period("D"),
    "arrow": lambda d: d.astype("timestamp[ns][pyarrow]"),
    "arrow days": lambda d: d.dt.date.astype("date32[pyarrow]"),
}
ZONED = {
    "named": lambda d: d.dt.tz_convert("Europe/London"),
    "fixed": lambda d: d.dt.tz_convert(datetime.timezone(datetime.timedelta(hours=5.5))),
    "arrow": lambda d: d.astype(pd.ArrowDtype(pa.timestamp("us", "Europe/Paris"))),
    "text": lambda d: d.dt.strftime("%Y-%m-%dT%H:%M:%SZ"),
    "text with hours": lambda d: d.dt.strftime("%Y-%m-%d 01:00:00+01"),
}
DURATIONS = {
    "objects": lambda d: d.astype(object),
    "arrow": lambda d: d.astype("duration[s][pyarrow]"),
}
KINDS = {
    "number": (lambda x: x, NUMBERS),
    "date": (lambda x: EPOCH + days(x), DATES),
    "zoned": (lambda x: EPOCH.tz_localize("UTC") + days(x), ZONED),
    "duration": (days, DURATIONS),
}


@pytest.mark.parametrize(("kind", "way"), [(k, w) for k, (_, ways) in KINDS.items() for w in ways])
def test_storage_changes_no_value_in_the_fit_or_in_new_rows(design, frame, kind, way):
    make, ways = KINDS[kind]
    plain, stored = frame.assign(x=make(frame.x)), frame.assign(x=ways[way](make(frame.x)))
    for rows in ([stored], [plain, stored], [stored, plain]):
        np.testing.assert_allclose(design("y ~ I(x * x)", *rows).iloc[:, 0], frame.x**2)


@pytest.mark.parametrize(
    "change",
    [
        lambda x: with_one(x, pd.NA),
        lambda x: with_one(x, None),
        lambda x: with_one(x.astype(str), " "),
        lambda x: x.astype("Int8").mask(x.index == 3),
        lambda x: pd.arrays.ArrowExtensionArray(pa.array(x.mask(x.index == 3).to_numpy())),
        lambda x: with_one(x > 50, None),
        lambda x: (x > 50).astype("bool[pyarrow]").mask(x.index == 3),
        lambda x: (EPOCH + days(x)).mask(x.index == 3),
        lambda x: days(x).mask(x.index == 3).astype("duration[s][pyarrow]"),
    ],
)
def test_every_spelling_of_missing_drops_its_row(design, frame, change):
    columns = design("y ~ x", frame.assign(x=change(frame.x)))
    assert list(columns) == ["x"]
    assert frame.index.difference(columns.index).tolist() == [3]


UNREADABLE = {
    "decimal comma": (lambda x: x.astype(str).str.replace(".", ","), "decimal="),
    "thousands": (lambda x: (x * 1000).map("{:,.0f}".format), "thousands="),
    "one marker": (lambda x: with_one(x, "n/a"), "'n/a' in row 4"),
    "mostly a marker": (lambda x: x.astype(str).where(x.index < 28, "n/a"), "'n/a'"),
    "detection limit": (lambda x: x.astype(str).where(x > 90, "<90"), "'<90'"),
    "percent": (lambda x: x.astype(str) + "%", "should hold numbers"),
    "unit": (lambda x: x.astype(str) + " mg", "should hold numbers"),
    "currency": (lambda x: "USD " + x.astype(str), "should hold numbers"),
    "durations as text": (lambda x: days(x).astype(str), "should hold numbers"),
    "clock": (lambda x: x.map(lambda v: f"{v // 60:02.0f}:{v % 60:02.0f}"), "should hold numbers"),
    "day first or month first": (lambda x: (EPOCH + days(x)).dt.strftime("%d/%m/%Y"), "format="),
    "one bad date": (lambda x: with_one(EPOCH + days(x), "unknown"), "'unknown' in row 4"),
    "infinite": (lambda x: with_one(x, np.inf), "infinite in row 4"),
    "too large": (lambda x: with_one(x.astype(int), 10**400), "beyond float64"),
    "complex": (lambda x: x + 1j, "complex"),
    "lists": (lambda x: x.map(lambda v: [v]), "lists"),
    "empty": (lambda x: np.nan, "Every value"),
    "identifier": (lambda x: [f"case {i}" for i in x.index], "identifier"),
}


@pytest.mark.parametrize(("change", "cause"), UNREADABLE.values(), ids=UNREADABLE)
def test_an_unreadable_column_is_named_and_never_becomes_dummies(frame, change, cause):
    with pytest.raises(DataError, match=rf"(?=.*\bx\b)(?=.*{cause})"):
        prepare("y ~ x", frame.assign(x=change(frame.x)))


@pytest.mark.parametrize(
    "levels",
    [["<65", ">65"], ["10-19", "20-29", "30+"], ["10 mg", "5 mg"], ["2009-10", "2010-11"]],
)
def test_labels_that_hold_digits_are_levels(design, frame, levels):
    columns = design("y ~ g", frame.assign(g=np.resize(levels, len(frame))))
    assert list(columns) == [f"g[T.{level}]" for level in levels[1:]]


def test_a_few_whole_numbers_as_text_warn_unless_marked_as_levels(design, frame):
    frame["k"] = frame["k"].astype(str)
    with pytest.warns(DataWarning, match=r"C\(k\)"):
        assert list(design("y ~ k", frame)) == ["k"]
    assert design("y ~ C(k)", frame).shape[1] == 2


@pytest.mark.parametrize(
    "change",
    [
        lambda g: g.mask(g.index % 2 == 0, " " + g + " "),
        lambda g: pd.Categorical(g, ["unused", "a", "b", "c"]),
        lambda g: g.astype(pd.ArrowDtype(pa.string())),
    ],
)
def test_outer_spaces_and_unused_levels_change_nothing(design, frame, change):
    changed = frame.assign(g=change(frame.g))
    assert design("y ~ g", changed).equals(design("y ~ g", frame))
    assert design("y ~ g", frame, changed).equals(design("y ~ g", frame))


def test_both_unicode_spellings_of_an_accent_are_one_level(design, frame):
    frame["g"] = np.resize(["a", "\xe9", "e\u0301"], len(frame))
    assert list(design("y ~ g", frame)) == ["g[T.\xe9]"]


@pytest.mark.parametrize(
    "other", ["West end", "West\xa0End", "West  End", "West End.", "\uff37est End"]
)
def test_levels_that_look_alike_warn_unless_they_are_categories(frame, other):
    levels = with_one(frame.g.replace("a", "West End"), other)
    with pytest.warns(DataWarning, match="'g'.*'West End'"):
        prepare("y ~ g", frame.assign(g=levels))
    prepare("y ~ g", frame.assign(g=levels.astype("category")))


def test_a_factor_with_one_level_has_no_column_and_a_note(frame):
    sample = prepare("y ~ x + g", frame.assign(g="a"))
    assert sample.rows.linear["location"][1].names == ()
    assert "g has one level" in " ".join(sample.encoder.notes)


@pytest.mark.parametrize(
    ("values", "typed", "name"),
    [
        (np.array([0, 2]), 2.0, "2"),
        (np.array([0, 2], ">i4"), "2", "2"),
        (np.array([0, 0.1], "float32"), 0.1, "0.1"),
        (np.array([2**60, 2**60 + 1]), 2**60 + 1, str(2**60 + 1)),
        (np.array(["2024-01-01", "2024-01-02"], "datetime64[s]"), "2024-01-02", "2024-01-02"),
    ],
)
def test_a_level_is_found_again_as_a_user_would_type_it(design, frame, values, typed, name):
    data = frame.assign(k=values[np.arange(len(frame)) % 2])
    assert design("y ~ C(k)", data, {"k": typed}).to_dict("list") == {f"C(k)[T.{name}]": [1]}


@pytest.mark.parametrize("condition", ["z == 0.1", "0.1 == z", "z in [0.1]", "not z > 0.1"])
def test_a_float32_column_is_compared_in_its_own_precision(design, frame, condition):
    frame["z"] = np.resize([0.1, 0.2], len(frame)).astype("float32")
    assert design(f"y ~ I({condition})", frame).iloc[:2, 0].tolist() == [1, 0]


def test_a_typed_date_is_in_the_local_time_of_its_column(design, frame):
    frame["day"] = pd.date_range("2024-01-01", periods=len(frame), tz="Asia/Tokyo")
    assert design("y ~ I(day >= '2024-01-03')", frame).iloc[:4, 0].tolist() == [0, 0, 1, 1]


@pytest.mark.parametrize("condition", ["day > 2024", "2024 < day", "day > 'March'"])
def test_a_date_is_only_compared_with_a_date(frame, condition):
    with pytest.raises(DataError, match="day cannot be compared"):
        prepare(f"y ~ I({condition})", frame.assign(day=EPOCH + days(frame.x)))


@pytest.mark.parametrize("zone", [None, "Asia/Tokyo"])
@pytest.mark.parametrize(
    "term",
    [
        "maximum(day - '2020-02-01', 0)",
        "I(maximum(day, '2020-02-01') - '2020-02-01')",
        "I(-minimum('2020-02-01' - day, 0))",
        "maximum(day - start, 0)",
    ],
)
def test_a_date_less_a_typed_date_is_the_days_between(design, frame, term, zone):
    frame["day"] = pd.date_range("2020-01-30", periods=len(frame), tz=zone)
    columns = design(f"y ~ {term}", frame, context={"start": pd.Timestamp("2020-02-01", tz=zone)})
    np.testing.assert_allclose(columns.iloc[:5, 0], [0, 0, 0, 1, 2], atol=1e-9)


def test_a_column_that_costs_most_rows_is_named(frame):
    frame["z"] = frame.z.where(frame.index < 20)
    with pytest.warns(DataWarning, match="Most rows.* in 'z'\\.") as caught:
        sample = prepare("y ~ x + z", frame)
    assert [warning.filename for warning in caught] == [__file__]
    assert len(sample.on(frame[1:]).rows) == 19


def test_a_few_gaps_that_cost_most_rows_their_lags_warn(frame):
    with pytest.warns(DataWarning, match="Most rows.* in 'y'"):
        prepare("y ~ lags(y, 6)", frame.assign(y=frame.y.mask(frame.index % 10 == 9)))


def test_dates_and_durations_have_their_unit_noted(frame):
    notes = prepare(
        "y ~ x + k", frame.assign(x=EPOCH + days(frame.x), k=days(frame.k))
    ).encoder.notes
    assert notes == (
        "x is a date, measured in days since 1970-01-01.",
        "k is a duration, measured in days.",
    )


@pytest.mark.parametrize(
    ("fitted", "new", "cause"),
    [
        (lambda x: x, EPOCH, "number values in the fit, but date"),
        (lambda x: x, "many", "should hold numbers"),
        (lambda x: x > 50, 5, "True or False"),
        (lambda x: EPOCH + days(x), 5, "date values in the fit, but number"),
        (lambda x: EPOCH + days(x), EPOCH.tz_localize("UTC"), "without a time zone"),
        (days, 5, "duration values in the fit"),
    ],
)
def test_new_rows_of_another_kind_are_refused(design, frame, fitted, new, cause):
    with pytest.raises(DataError, match=f"'x'.*{cause}"):
        design("y ~ x", frame.assign(x=fitted(frame.x)), {"x": new})


@pytest.mark.parametrize("new", [[True, False], [1, 0], ["TRUE", "false"]])
def test_a_bool_column_takes_any_spelling_in_new_rows(design, frame, new):
    assert design("y ~ x", frame.assign(x=frame.x > 50), {"x": new})["x"].tolist() == [1, 0]


def test_a_float16_column_can_be_a_factor():
    assert to_factor(pd.Series([2, 1, 2], dtype="float16")).levels == ("1", "2")
