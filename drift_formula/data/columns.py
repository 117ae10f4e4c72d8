"""One column of any dtype to float64 numbers, days, or levels."""

import datetime
import re
import unicodedata
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from drift_formula.data.dataset import Factor
from drift_formula.data.text import FEW_VALUES, ISO_DATE, TRUTH, meaning
from drift_formula.exceptions import DataError, DataWarning, warn
from drift_formula.formula.expressions import quote
from drift_formula.formula.spelling import listing, quoted

# The index of some rows of a Dask frame. No column that a formula reads has such a name.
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


@dataclass(frozen=True)
class Column:
    """How a column is read.

    ``kind`` is ``number``, ``bool``, ``factor``, ``date``, ``duration`` or ``array``. ``levels``
    are those of the training rows, ``zone`` is the time zone of dates, and ``shape`` is that of
    each row's array.
    """

    kind: str
    levels: tuple[str, ...] = ()
    ordered: bool = False
    zone: str | None = None
    shape: tuple[int, ...] = ()

    @property
    def in_days(self) -> bool:
        """Whether it holds dates or durations."""
        return self.kind in ("date", "duration")


def level_name(value: Any) -> str:
    """A value as a level: 2 and 2.0 are one level, and so are "a" and " a"."""
    if isinstance(value, float | np.floating):
        number = float(value)
        return str(int(number)) if number.is_integer() and abs(number) < 1e16 else str(value)
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    return unicodedata.normalize("NFC", str(value).strip())


def refuse_rows(index: pd.Index, marked: np.ndarray, problem: str, advice: str = "") -> None:
    """Name the marked rows, if there are any, after the ``problem`` that they have."""
    if marked.any():
        rows = name_rows(index, np.flatnonzero(marked))
        raise DataError(f"{problem} in {rows}. {advice}".strip())


def narrow_float(series: pd.Series) -> type | None:
    """The type of a float32 or float16 column, in which 0.1 is not float64's 0.1."""
    dtype = getattr(series.dtype, "numpy_dtype", series.dtype)
    return dtype.type if isinstance(dtype, np.dtype) and dtype.char in "ef" else None


def name_rows(index: pd.Index, positions: np.ndarray) -> str:
    """Rows in words: counted from 1, with their index labels."""
    shown = positions[:5]
    if tuple(index.names) == PLACE:
        places = (f"row {r + 1} of partition {p} (index {i})" for p, r, i in index[shown])
        return f"{listing(list(dict.fromkeys(places)))}, and perhaps others"
    more = f" and {len(positions) - 5:,} more" if len(positions) > 5 else ""
    noun = "row" if len(positions) == 1 else "rows"
    return f"{noun} {listing((shown + 1).tolist())}{more} (index {listing(list(index[shown]))})"


def to_factor(values: pd.Series | np.ndarray) -> Factor:
    """Levels in a categorical's own order, and otherwise sorted. Blank text is missing."""
    series = pd.Series(values, copy=False)
    ordered = False
    if isinstance(series.dtype, pd.CategoricalDtype):
        codes, ordered = series.cat.codes.to_numpy(), bool(series.cat.ordered)
        names = levels = [level_name(value) for value in series.cat.categories]
    else:
        try:
            codes, uniques = pd.factorize(series)
        except (TypeError, NotImplementedError):
            raise DataError(f"Column {series.name!r} holds lists or the like.") from None
        textual = kind_held(series) == "text"
        uniques = uniques if textual else pd.Index(uniques)
        narrow = narrow_float(series)
        names = [level_name(narrow(value) if narrow else value) for value in uniques.tolist()]
        levels = sorted(names) if textual else [names[at] for at in uniques.argsort()]
    distinct = tuple(level for level in dict.fromkeys(levels) if level)
    positions = Factor(codes, tuple(names)).positions(distinct)
    return Factor(positions.astype(np.intp, copy=False), distinct, ordered)


def kind_held(series: pd.Series) -> str:
    """What a column holds, whichever of numpy, pandas or Arrow stores it."""
    if series.dtype.kind in _BY_DTYPE:
        return _BY_DTYPE[series.dtype.kind]
    if isinstance(series.dtype, pd.ArrowDtype):
        series = series.dropna().iloc[:100].astype(object)
    inferred = pd.api.types.infer_dtype(series.dropna() if series.dtype == object else series)
    return _KINDS.get(inferred, inferred)


def describe(series: pd.Series, as_factor: bool) -> tuple[Column, str | None]:
    """Decide how a training column is read, with a note if the summary should say so."""
    name, held = series.name, kind_held(series)
    if held == "factor" or (as_factor and held != "text"):
        return Column("factor", ordered=bool(getattr(series.dtype, "ordered", False))), None
    if held == "text":
        held = "factor" if as_factor else _meaning_of_text(series)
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
        f"it to numbers, or write {_as_factor(series)} to use it as a factor."
    )


def _zone_name(zone: Any) -> str:
    """The name under which pandas finds a zone again. dateutil's zones print as a file."""
    found = re.fullmatch(r"(?:tzfile\('(?:.*zoneinfo/)?)?([A-Za-z][\w/+:-]*)(?:'\))?", str(zone))
    return found[1] if found else "UTC"


def _meaning_of_text(series: pd.Series) -> str:
    """Whether text spells numbers, dates or levels, judged on rows spread over the column."""
    name, values = series.name, series.dropna()
    texts = [str(value).strip() for value in values.iloc[:: len(values) // 2000 + 1]]
    kind, distinct = meaning([text for text in texts if text]), set(texts) - {""}
    if kind == "number":
        to_numbers(series, Column("number"))
        if 2 < len(distinct) <= FEW_VALUES and all(text.isdecimal() for text in distinct):
            warn(
                f"Column {name!r} holds whole numbers as text, which were read as numbers. Convert "
                f"it with pd.to_numeric, or write {_as_factor(series)} if they are levels.",
                DataWarning,
            )
    return kind


def _as_factor(series: pd.Series) -> str:
    return f"C({quote(str(series.name))})"


def _text(series: pd.Series) -> pd.Series:
    """Stripped text, with blanks as missing."""
    text = series.astype(object).map(lambda value: str(value).strip(), na_action="ignore")
    return text.astype(object).where(text.notna() & (text != ""), None)


def _refuse_text(series: pd.Series, bad: pd.Series, wanted: str, advice: str) -> None:
    values = list(dict.fromkeys(map(str, series[bad.to_numpy()].iloc[:5])))[:3]
    problem = f"Column {series.name!r} should hold {wanted}, but has text such as {quoted(values)}"
    advice += f" If these are levels, fit with {_as_factor(series)}."
    refuse_rows(series.index, bad.to_numpy(), problem, advice)


def _to_dates(series: pd.Series) -> pd.Series:
    if isinstance(series.dtype, pd.PeriodDtype):
        return series.dt.to_timestamp()
    if isinstance(series.dtype, pd.ArrowDtype) and series.dtype.kind == "M":
        zone = getattr(series.dtype.pyarrow_dtype, "tz", None)
        return series.astype(pd.DatetimeTZDtype("us", zone) if zone else np.dtype("datetime64[us]"))
    if series.dtype.kind == "M":
        return series
    text = _text(series)
    advice = "Only dates like 2024-01-31 are read from text; use pd.to_datetime(..., format=...)."
    _refuse_text(
        series, text.notna() & ~text.fillna("").str.match(ISO_DATE.pattern), "dates", advice
    )
    zoned = text.dropna().str.contains(r":\d\d.*(?:Z|[-+]\d\d(?::?\d\d)?)$")
    if zoned.any() and not zoned.all():
        raise DataError(f"Column {series.name!r} mixes dates with and without a time zone.")
    dates = pd.to_datetime(text, format="ISO8601", errors="coerce", utc=bool(zoned.any()))
    _refuse_text(series, text.notna() & dates.isna(), "dates", advice)
    return dates


def to_dates(series: pd.Series, column: Column) -> pd.Series:
    """Dates in the training time zone."""
    dates = _to_dates(series)
    if (dates.dt.tz is None) != (column.zone is None):
        had = f"in the time zone {column.zone}" if column.zone else "without a time zone"
        raise DataError(f"Column {series.name!r} was fitted {had}. Use .dt.tz_localize to match.")
    return dates.dt.tz_convert(column.zone) if column.zone else dates


def typed_days(dates: pd.Series, column: Column) -> np.ndarray:
    """Dates that the user typed, as days. Without a zone they are in the column's local time."""
    dates = _to_dates(dates)
    if column.zone and dates.dt.tz is None:
        summer = np.ones(len(dates), dtype=bool)
        dates = dates.dt.tz_localize(column.zone, ambiguous=summer, nonexistent="shift_forward")
    return to_numbers(dates, column)


def to_numbers(series: pd.Series, column: Column) -> np.ndarray:
    """float64 with NaN where missing. A float64 column is not copied, so it may be read-only."""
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
            raise DataError(f"Column {series.name!r} holds numbers beyond float64.") from None
    if series.isna().all():
        return np.full(len(series), np.nan)
    if column.kind == "date" and held in ("date", "text"):
        dates = to_dates(series, column)
        naive = dates.dt.tz_convert(None) if column.zone else dates
        return (naive.to_numpy() - np.datetime64(0, "s")) / np.timedelta64(86400, "s")
    if column.kind == "duration" and held == "duration":
        return series.astype("timedelta64[us]").to_numpy() / np.timedelta64(86400, "s")
    if held == "text" and column.kind in ("number", "bool"):
        text = _text(series)
        numbers = pd.to_numeric(text, errors="coerce")
        if column.kind == "bool":
            numbers = numbers.fillna(text.str.casefold().map(TRUTH))
        advice = "Read the file with decimal=, thousands= or na_values=, or convert the column."
        _refuse_text(series, text.notna() & numbers.isna(), "numbers", advice)
        return numbers.to_numpy(dtype=float)
    raise DataError(
        f"Column {series.name!r} held {column.kind} values in the fit, but {held} values here."
    )


def from_numbers(values: np.ndarray, column: Column) -> pd.Series:
    """The inverse of ``to_numbers``, to the millisecond."""
    if not column.in_days:
        return pd.Series(values, dtype=float)
    spans = np.round(np.asarray(values, dtype=float) * 86_400_000).astype("timedelta64[ms]")
    if column.kind == "duration":
        return pd.Series(spans)
    dates = pd.Series(np.datetime64(0, "ms") + spans)
    return dates.dt.tz_localize("UTC").dt.tz_convert(column.zone) if column.zone else dates
