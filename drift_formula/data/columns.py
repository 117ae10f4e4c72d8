"""Infer the type of a column of any dtype, and convert it to float64 or to a factor.

Dates and durations become numbers of days. Text may hold numbers, dates or levels.
"""

import datetime
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from drift_formula.data.dataset import Factor
from drift_formula.exceptions import DataError, DataWarning, warn
from drift_formula.formula.expressions import quote
from drift_formula.formula.spelling import listing, quoted

# The index names of rows sampled from a Dask frame. The leading spaces keep them apart from
# columns.
PLACE = (" partition", " row", " index")

_BY_DTYPE = {**dict.fromkeys("fiu", "number"), "b": "bool", "M": "date", "m": "duration"}
_KINDS = {
    **dict.fromkeys(("floating", "integer", "mixed-integer-float", "decimal", "empty"), "number"),
    **dict.fromkeys(("datetime64", "datetime", "date", "period"), "date"),
    **dict.fromkeys(("timedelta64", "timedelta"), "duration"),
    **dict.fromkeys(("string", "mixed", "mixed-integer"), "text"),
    "boolean": "bool",
    "categorical": "factor",
}
# Text with up to this many distinct values may be a factor, even if it looks like numbers.

FEW_VALUES = 20
TRUTH = {"false": 0.0, "true": 1.0}
ISO_DATE = re.compile(r"\d{4}-(0[1-9]|1[0-2])(-\d\d([ T]\d\d:\d\d.*)?)?")
_OTHER_DATE = re.compile(
    r"(\d{1,4}([./-])\d{1,2}\2\d{2,4}|\d{1,2}\.?[ -][A-Za-z]{3,9}[ -]\d{2,4}"
    r"|[A-Za-z]{3,9}\.? \d{1,2}, \d{4})([ T].*)?"
)
# A number, possibly with a decimal comma, thousands separators, a currency, a percent sign or "<".
_NUMBER = re.compile(
    r"[<>(']?\s*[-+\u2212]?[$€£¥]?\s*[-+]?[.,]?\d[\d.,'\u2019\s]*([eE][-+]?\d+)?[%$€£)-]?"
)
# A number with a unit: "12 mg", "USD 1.50", "08:30", "3 days 01:00:00".
_MEASURE = re.compile(
    r"[-+]?\d[\d.,]*(?:\s+[^\W\d_]|\s*[a-z°µ])[\w/°]{0,11}( [\d:.+]+)?"
    r"|[A-Z]{3}\s?-?\d[\d,]*[.,]\d+|\d{1,3}:\d\d(:[\d.]+)?( ?[AaPp][Mm])?"
)


@dataclass(frozen=True)
class Column:
    """The type of a column, as inferred from the training data.

    Attributes
    ----------
    kind : str
        ``number``, ``bool``, ``factor``, ``date``, ``duration`` or ``array``.
    levels, ordered
        A factor's levels in the training rows, and whether they are ordered.
    zone : str, optional
        The time zone of dates.
    shape : tuple of int
        The shape of each row's array.
    """

    kind: str
    levels: tuple[str, ...] = ()
    ordered: bool = False
    zone: str | None = None
    shape: tuple[int, ...] = ()

    @property
    def in_days(self) -> bool:
        """Whether it holds dates or durations, which are converted to days."""
        return self.kind in ("date", "duration")


def level_name(value: Any) -> str:
    """Return the level name of a value. 2 and 2.0 are one level, and so are "a" and " a"."""
    if isinstance(value, float | np.floating):
        number = float(value)
        return str(int(number)) if number.is_integer() and abs(number) < 1e16 else str(value)
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    return unicodedata.normalize("NFC", str(value).strip())


def level_labels(levels: Sequence[str]) -> pd.Index:
    """Return level names as the booleans or numbers that they name, if all do, or else as text."""
    if {*levels} <= {"False", "True"}:
        return pd.Index([level == "True" for level in levels])
    numbers = pd.to_numeric(pd.Series(levels), errors="coerce")
    same = numbers.notna().all() and [*map(level_name, numbers)] == [*levels]
    return pd.Index(numbers if same else levels)


def refuse_rows(index: pd.Index, marked: np.ndarray, problem: str, advice: str = "") -> None:
    """If any rows are marked, raise a `DataError` that names the problem and those rows."""
    if marked.any():
        rows = name_rows(index, np.flatnonzero(marked))
        raise DataError(f"{problem} in {rows}. {advice}".strip())


def narrow_float(series: pd.Series) -> type | None:
    """Return the scalar type of a float32 or float16 column, and otherwise None."""
    dtype = getattr(series.dtype, "numpy_dtype", series.dtype)
    return dtype.type if isinstance(dtype, np.dtype) and dtype.char in "ef" else None


def name_rows(index: pd.Index, positions: np.ndarray) -> str:
    """Name some rows for a message, by their numbers (from 1) and their index labels."""
    shown = positions[:5]
    if tuple(index.names) == PLACE:
        places = (f"row {r + 1} of partition {p} (index {i})" for p, r, i in index[shown])
        return f"{listing(list(dict.fromkeys(places)))}, and perhaps others"
    more = f" and {len(positions) - 5:,} more" if len(positions) > 5 else ""
    noun = "row" if len(positions) == 1 else "rows"
    return f"{noun} {listing((shown + 1).tolist())}{more} (index {listing(list(index[shown]))})"


def to_factor(values: pd.Series | np.ndarray) -> Factor:
    """Convert values to a factor. Blank text counts as missing.

    A categorical keeps its order of levels, and other levels are sorted.
    """
    series = values if isinstance(values, pd.Series) else pd.Series(values, copy=False)
    ordered = False
    if isinstance(series.dtype, pd.CategoricalDtype):
        codes, ordered = series.cat.codes.to_numpy(), bool(series.cat.ordered)
        names = levels = [level_name(value) for value in series.cat.categories]
    elif isinstance(series.dtype, np.dtype) and series.dtype.kind in "iu":
        codes, numbers = pd.factorize(series.to_numpy(), sort=True)
        return Factor(codes, tuple(map(str, numbers.tolist())))
    else:
        try:
            codes, uniques = pd.factorize(series)
        except (TypeError, NotImplementedError):
            raise DataError(
                f"Column {series.name!r} holds lists or other containers, which cannot be levels. "
                f"Convert each to a single value."
            ) from None
        textual = kind_held(series) == "text"
        uniques = uniques if textual else pd.Index(uniques)
        narrow = narrow_float(series)
        names = [level_name(narrow(value) if narrow else value) for value in uniques.tolist()]
        levels = sorted(names) if textual else [names[at] for at in uniques.argsort()]
    distinct = tuple(level for level in dict.fromkeys(levels) if level)
    positions = Factor(codes, tuple(names)).positions(distinct)
    return Factor(positions.astype(np.intp, copy=False), distinct, ordered)


def kind_held(series: pd.Series) -> str:
    """Return the kind of values in a column, whether numpy, pandas or Arrow stores them."""
    if series.dtype.kind in _BY_DTYPE:
        return _BY_DTYPE[series.dtype.kind]
    if isinstance(series.dtype, pd.ArrowDtype):
        series = series.dropna().iloc[:100].astype(object)
    inferred = pd.api.types.infer_dtype(series.dropna() if series.dtype == object else series)
    return _KINDS.get(inferred, inferred)


def describe(series: pd.Series, as_factor: bool) -> tuple[Column, str | None]:
    """Infer the type of a training column. Return it, and a note for the summary or None."""
    name, held = series.name, kind_held(series)
    if held == "factor" or (as_factor and held != "text"):
        return Column("factor", ordered=bool(getattr(series.dtype, "ordered", False))), None
    if held == "text":
        held = "factor" if as_factor else _infer_text_column(series)
        if held == "number":
            return Column(held), f"{name} holds numbers as text, which were read as numbers."
    if held == "date":
        zone = _to_dates(series).dt.tz
        note = f"{name} is a date, measured in days since 1970-01-01{' UTC' if zone else ''}."
        return Column(held, zone=_zone_name(zone) if zone else None), note
    if held == "duration":
        return Column(held), f"{name} is a duration, measured in days."
    if held in ("number", "bool", "factor"):
        return Column(held), None
    raise DataError(
        f"Column {name!r} holds {held} values, which are not numbers, dates or levels. Convert "
        f"it to numbers, or write {_factor_call(series)} to use it as a factor."
    )


def _zone_name(zone: Any) -> str:
    """Return a name by which pandas can find a time zone. dateutil's zones print as a path."""
    found = re.fullmatch(r"(?:tzfile\('(?:.*zoneinfo/)?)?([A-Za-z][\w/+:-]*)(?:'\))?", str(zone))
    return found[1] if found else "UTC"


def _infer_text_column(series: pd.Series) -> str:
    """Infer whether text holds numbers, dates or levels, from an evenly spaced sample of rows."""
    name, values = series.name, series.dropna()
    texts = [str(value).strip() for value in values.iloc[:: len(values) // 2000 + 1]]
    kind, distinct = _kind_of_text([text for text in texts if text]), set(texts) - {""}
    if kind == "number":
        to_numbers(series, Column("number"))
        if 2 < len(distinct) <= FEW_VALUES and all(text.isdecimal() for text in distinct):
            warn(
                f"Column {name!r} holds whole numbers as text, which were read as numbers. Convert "
                f"it with pd.to_numeric, or write {_factor_call(series)} if they are levels.",
                DataWarning,
            )
    return kind


def _factor_call(series: pd.Series) -> str:
    return f"C({quote(str(series.name))})"


def _stripped(series: pd.Series) -> pd.Series:
    """Return stripped text, with blanks as missing."""
    text = series.astype(object).map(lambda value: str(value).strip(), na_action="ignore")
    return text.astype(object).where(text.notna() & (text != ""), None)


def _refuse_text(series: pd.Series, bad: pd.Series, wanted: str, advice: str) -> None:
    values = list(dict.fromkeys(map(str, series[bad.to_numpy()].iloc[:5])))[:3]
    problem = f"Column {series.name!r} should hold {wanted}, but has text such as {quoted(values)}"
    advice += f" If these are levels, fit with {_factor_call(series)}."
    refuse_rows(series.index, bad.to_numpy(), problem, advice)


def _to_dates(series: pd.Series) -> pd.Series:
    if isinstance(series.dtype, pd.PeriodDtype):
        return series.dt.to_timestamp()
    if isinstance(series.dtype, pd.ArrowDtype) and series.dtype.kind == "M":
        zone = getattr(series.dtype.pyarrow_dtype, "tz", None)
        return series.astype(pd.DatetimeTZDtype("us", zone) if zone else np.dtype("datetime64[us]"))
    if series.dtype.kind == "M":
        return series
    text = _stripped(series)
    advice = "Only dates like 2024-01-31 are read from text; use pd.to_datetime(..., format=...)."
    _refuse_text(
        series, text.notna() & ~text.fillna("").str.match(ISO_DATE.pattern), "dates", advice
    )
    zoned = text.dropna().str.contains(r":\d\d.*(?:Z|[-+]\d\d(?::?\d\d)?)$")
    if zoned.any() and not zoned.all():
        raise DataError(
            f"Column {series.name!r} mixes dates with and without a time zone. Give all of them a "
            f"zone, or none."
        )
    dates = pd.to_datetime(text, format="ISO8601", errors="coerce", utc=bool(zoned.any()))
    _refuse_text(series, text.notna() & dates.isna(), "dates", advice)
    return dates


def to_dates(series: pd.Series, column: Column) -> pd.Series:
    """Convert a column to dates in the time zone of the training data."""
    dates = _to_dates(series)
    if (dates.dt.tz is None) != (column.zone is None):
        had = f"in the time zone {column.zone}" if column.zone else "without a time zone"
        raise DataError(f"Column {series.name!r} was fitted {had}. Use .dt.tz_localize to match.")
    return dates.dt.tz_convert(column.zone) if column.zone else dates


def typed_days(dates: pd.Series, column: Column) -> np.ndarray:
    """Convert dates given as arguments to days. Those without a zone are in the column's zone."""
    dates = _to_dates(dates)
    if column.zone and dates.dt.tz is None:
        summer = np.ones(len(dates), dtype=bool)
        dates = dates.dt.tz_localize(column.zone, ambiguous=summer, nonexistent="shift_forward")
    return to_numbers(dates, column)


def to_numbers(series: pd.Series, column: Column) -> np.ndarray:
    """Convert a column to float64, with NaN where it is missing.

    A float64 column is not copied, so the result may be read-only.
    """
    held = kind_held(series)
    if held == "factor":
        series = series.astype(object)
        held = kind_held(series)
    if held in ("number", "bool") and column.kind in ("number", "bool"):
        if isinstance(series.dtype, np.dtype) and series.dtype != object:
            return np.ascontiguousarray(series.to_numpy(), dtype=float)
        try:
            plain = series if series.dtype == object else series.astype("Float64")
            return plain.to_numpy(dtype=float, na_value=np.nan)
        except (OverflowError, ValueError):
            raise DataError(
                f"Column {series.name!r} holds numbers beyond float64's range. Rescale it."
            ) from None
    if series.isna().all():
        return np.full(len(series), np.nan)
    if column.kind == "date" and held in ("date", "text"):
        dates = to_dates(series, column)
        naive = dates.dt.tz_convert(None) if column.zone else dates
        return (naive.to_numpy() - np.datetime64(0, "s")) / np.timedelta64(86400, "s")
    if column.kind == "duration" and held == "duration":
        return series.astype("timedelta64[us]").to_numpy() / np.timedelta64(86400, "s")
    if held == "text" and column.kind in ("number", "bool"):
        text = _stripped(series)
        numbers = pd.to_numeric(text, errors="coerce")
        if column.kind == "bool":
            numbers = numbers.fillna(text.str.casefold().map(TRUTH))
        advice = "Read the file with decimal=, thousands= or na_values=, or convert the column."
        _refuse_text(series, text.notna() & numbers.isna(), "numbers", advice)
        return numbers.to_numpy(dtype=float)
    raise DataError(
        f"Column {series.name!r} held {column.kind} values in the fit, but {held} values here. "
        f"Convert it to the type that it had in the fit."
    )


def from_numbers(values: np.ndarray, column: Column) -> pd.Series:
    """Convert numbers back to the column's type. Dates and durations are rounded to 1 ms."""
    if not column.in_days:
        return pd.Series(values, dtype=float)
    spans = np.round(np.asarray(values, dtype=float) * 86_400_000).astype("timedelta64[ms]")
    if column.kind == "duration":
        return pd.Series(spans)
    dates = pd.Series(np.datetime64(0, "ms") + spans)
    return dates.dt.tz_localize("UTC").dt.tz_convert(column.zone) if column.zone else dates


def _kind_of_text(texts: Sequence[str]) -> str:
    """Classify text as ``number``, ``date`` or ``factor``. Conversion may still fail later.

    Text that looks like numbers is never taken for levels, because that would silently give a
    coefficient for each distinct value.
    """
    distinct = set(texts)

    def mostly(fits: set[str]) -> bool:
        # Distinct values are counted too, in case most rows hold one marker such as "n/a".
        by_value = len(fits) > max(len(distinct) / 2, FEW_VALUES)
        return by_value or sum(text in fits for text in texts) > len(texts) / 2

    def matching(pattern: re.Pattern[str]) -> set[str]:
        return {text for text in distinct if len(text) <= 60 and pattern.fullmatch(text)}

    if not texts:
        return "number"
    if all(map(_is_season, distinct)):
        return "factor"
    if mostly(matching(ISO_DATE) | matching(_OTHER_DATE)):
        return "date"
    numbers, measures = matching(_NUMBER), matching(_MEASURE)
    if len(measures) > FEW_VALUES:
        numbers |= measures
    bands = len(distinct) <= FEW_VALUES and all(text[0] in "<>" for text in numbers)
    return "number" if mostly(numbers) and not bands else "factor"


def _is_season(text: str) -> bool:
    """Return whether text such as 2010-11 names two consecutive years rather than a month."""
    years = re.fullmatch(r"(\d{4})-(\d\d)", text)
    return years is not None and (int(years[1]) + 1) % 100 == int(years[2])
