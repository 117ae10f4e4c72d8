"""Convert any supported table to a pandas frame, and read each of its columns once.

No digit is lost. Of an Arrow table, only columns whose conversion is cheap and cannot fail are
converted here. The others stay in Arrow's memory until a formula reads them.
"""

import unicodedata
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from drift_formula.data.array_columns import describe_any, holds_arrays, rows_of, to_arrays
from drift_formula.data.columns import Column, refuse_rows, to_factor, to_numbers
from drift_formula.data.dataset import Arrays, Factor
from drift_formula.exceptions import DataError
from drift_formula.formula.expressions import Context
from drift_formula.formula.functions import columns_read
from drift_formula.formula.spelling import quoted, shorten, suggest
from drift_formula.parallel import is_partitioned

_COPY_ON_WRITE = int(pd.__version__.partition(".")[0]) >= 3
_NOT_A_TABLE = {
    "Series": " For one row, write frame.iloc[[0]].",
    "LazyFrame": " Call its collect() first.",
    "str": " Read a file first, as with pd.read_csv.",
}
# The tests in pyarrow.types for the types that are converted at once.
_CONVERTED = (
    "is_floating",
    "is_boolean",
    "is_string",
    "is_large_string",
    "is_dictionary",
    "is_timestamp",
    "is_duration",
    "is_null",
)
# Polars converts these types itself, because converting them through Arrow loses information.
_BY_POLARS = ("Categorical", "Enum", "Date", "Object")


def as_frame(data: Any, private: bool = False) -> pd.DataFrame:
    """Return the data as a pandas frame whose column names are strings.

    A ``private`` frame is not affected by later changes to ``data``.
    """
    if isinstance(data, pd.DataFrame):
        frame = data.copy(deep=private and not _COPY_ON_WRITE)
    elif isinstance(data, Mapping):
        one_row = all(pd.api.types.is_scalar(value) for value in data.values())
        try:
            columns = {name: _as_column(value) for name, value in data.items()}
            frame = pd.DataFrame(columns, index=[0] if one_row else None)
        except (ValueError, TypeError) as error:
            raise DataError(f"The dict is not a table of equally long columns: {error}") from None
    else:
        frame = _converted(data)
    if frame.columns.inferred_type != "string" or frame.columns.hasnans:
        frame.columns = pd.Index([str(name) for name in frame.columns])
    return frame


def _as_column(values: Any) -> Any:
    """Prepare a dict's entry so that pandas keeps its values exactly."""
    if getattr(values, "ndim", 1) > 1:
        return rows_of(values)
    if isinstance(values, list | tuple) and any(getattr(cell, "ndim", 0) for cell in values[:1]):
        return np.fromiter(values, dtype=object, count=len(values))
    # pandas reads integers with a None as float64, which merges large ones.
    if isinstance(values, list | tuple) and pd.api.types.infer_dtype(values) == "integer":
        return np.array(values, dtype=object) if any(v is None for v in values) else values
    return values


def _converted(data: Any) -> pd.DataFrame:
    kind = type(data).__name__
    if is_partitioned(data):
        raise DataError(
            "Only drift, predict, residuals and loglikeobs take a Dask frame. Here pass rows that "
            "fit in memory, such as data.compute() or data.sample(frac=0.01).compute()."
        )
    source = type(data).__module__.partition(".")[0], kind
    try:
        if source in (("polars", "DataFrame"), ("pyarrow", "Table"), ("pyarrow", "RecordBatch")):
            return _from_polars(data) if source[0] == "polars" else _from_arrow(data)
        frame = data.to_pandas() if hasattr(data, "to_pandas") else None
    except (ImportError, NotImplementedError, TypeError, ValueError) as error:
        raise DataError(f"The {kind} cannot be converted to pandas: {error}") from None
    if not isinstance(frame, pd.DataFrame):
        raise DataError(
            "The data must be a pandas or Polars DataFrame, an Arrow table or a dict of columns, "
            f"not a {kind}.{_NOT_A_TABLE.get(kind, '')}"
        )
    return frame


def _from_arrow(table: Any) -> pd.DataFrame:
    """Convert an Arrow table. Integers with nulls stay integers, as float64 merges large ones."""
    frame = table.to_pandas(types_mapper=_lazy_dtype)
    for position, (_, column) in enumerate(frame.items()):
        if isinstance(column.dtype, pd.ArrowDtype) and column.dtype.kind in "iu":
            width = column.dtype.pyarrow_dtype.to_pandas_dtype()
            values = column.to_numpy(width, na_value=0)
            if column.hasnans:
                values = pd.arrays.IntegerArray(values, column.isna().to_numpy())
            frame.isetitem(position, values)
    if isinstance(frame.index.dtype, pd.ArrowDtype):
        frame.index = pd.Index(
            frame.index.array.__arrow_array__().to_pandas(), name=frame.index.name
        )
    return frame


def _lazy_dtype(kind: Any) -> pd.ArrowDtype | None:
    import pyarrow as pa  # an optional dependency

    converted = any(getattr(pa.types, test)(kind) for test in _CONVERTED)
    return None if converted else pd.ArrowDtype(kind)


def _from_polars(table: Any) -> pd.DataFrame:
    """Convert a Polars DataFrame."""
    columns = {column.name: _polars_column(column) for column in table}
    return pd.DataFrame(columns, pd.RangeIndex(len(table)), copy=False)


def _polars_column(column: Any) -> pd.Series:
    import pyarrow as pa  # an optional dependency

    if (kind := type(column.dtype).__name__) not in _BY_POLARS:
        try:
            return _from_arrow(pa.table({"values": column.to_arrow()}))["values"]
        except pa.ArrowInvalid:  # Arrow has no 128-bit integers
            return pd.Series(column.to_list(), dtype=object)
    series = column.to_pandas()
    if kind == "Categorical":
        # Polars orders levels by first appearance, which should not decide the reference level.
        return series.cat.reorder_categories(sorted(series.dtype.categories))
    return series


# The state that each stateful transform, such as center(x), learnt from the training rows.
States = dict[str, dict[str, Any]]
T = TypeVar("T")


def has_column(frame: pd.DataFrame, name: str) -> bool:
    """Return whether a name is a column or a level of the index."""
    return name in frame.columns or name in frame.index.names


def not_found(frame: pd.DataFrame, name: str) -> str:
    """Return the error message for a column that the frame lacks, with its likely cause."""
    names = list(frame.columns)
    hint = suggest(name, names)
    if len(names) == 1 and any(separator in names[0] for separator in ";\t|,"):
        hint = " The file seems to have been read with the wrong sep=."
    elif not hint and any(column.startswith("Unnamed: ") for column in names[1:]):
        hint = " The file may have lines above its header; see skiprows=."
    for column in names:
        if unicodedata.normalize("NFKC", column) == unicodedata.normalize("NFKC", name):
            hint = f" It has {column!a}, which looks like {name!a} but has other characters."
    columns = quoted(names, 12) or "none"
    return f"The data has no column {shorten(name)!r}.{hint} Its columns are {columns}."


def raw_column(frame: pd.DataFrame, name: str) -> pd.Series:
    """Return a column, or a level of the index, with its values as the caller gave them."""
    if not has_column(frame, name):
        raise DataError(not_found(frame, name))
    if name not in frame.columns:
        if frame.index.names.count(name) > 1:
            raise DataError(f"The index has several levels named {name!r}. Rename all but one.")
        return pd.Series(frame.index.get_level_values(name), index=frame.index, name=name)
    series = frame[name]
    if isinstance(series, pd.DataFrame):
        raise DataError(
            f"The data has {series.shape[1]} columns named {name!r}. Rename or drop all but one."
        )
    if isinstance(series.dtype, pd.SparseDtype):
        return pd.Series(np.asarray(series), frame.index, name=name)
    if isinstance(series.dtype, np.dtype) and not series.dtype.isnative:
        return series.astype(series.dtype.newbyteorder("="))
    if isinstance(series.dtype, pd.ArrowDtype) and hasattr(series.dtype.pyarrow_dtype, "ordered"):
        return series.array.__arrow_array__().to_pandas().set_axis(frame.index).rename(name)
    return series


def single_values(frame: pd.DataFrame, name: str) -> pd.Series:
    """Return `raw_column`, after checking that it holds no arrays and so can group the rows."""
    if holds_arrays(series := raw_column(frame, name)):
        raise DataError(f"Column {name!r} holds an array in each row, so it cannot group the rows.")
    return series


@dataclass(frozen=True)
class Table:
    """A frame together with the types of its columns. Unused columns are never touched.

    Attributes
    ----------
    frame : DataFrame
    schema : mapping of str to Column
        The type of each column that the model uses.
    context : mapping
        The functions and constants that the user passed with the formula.
    states : dict
        The state of each stateful transform. It is added when the transform is first evaluated.
    ignored : mapping of str to ndarray
        For each column, the rows that are read as missing whatever they hold.
    """

    frame: pd.DataFrame
    schema: Mapping[str, Column]
    context: Context
    states: States = field(default_factory=dict)
    ignored: Mapping[str, np.ndarray] = field(default_factory=dict)
    # Copies made with `replace` share the cache. Reset it if `frame` or `ignored` changes.
    cache: dict[tuple[Any, ...], Any] = field(default_factory=dict, repr=False)

    def __len__(self) -> int:
        return len(self.frame)

    def cached(self, key: tuple[Any, ...], compute: Callable[[], T]) -> T:
        """Return ``compute()``, calling it only the first time that ``key`` is asked for."""
        if key not in self.cache:
            self.cache[key] = compute()
        return self.cache[key]

    def describe(self, name: str, as_factor: bool = False) -> tuple[Column, str | None]:
        """Infer a column's type. Return it, and a note for the summary or None."""
        key = "type", name, as_factor
        return self.cached(key, lambda: describe_any(self.series(name), as_factor))

    def series(self, name: str) -> pd.Series:
        """Return an unconverted column, with its ignored rows set to missing."""
        series = self.cached(("raw", name), lambda: raw_column(self.frame, name))
        return series.where(~self.ignored[name]) if name in self.ignored else series

    def column(self, name: str, column: Column | None = None) -> np.ndarray | Factor:
        """Return a column converted to the type ``column``, by default that in the schema."""
        wanted = column or self.schema[name]
        return self.cached(("values", name, wanted.kind), lambda: self._convert(name, wanted))

    def _convert(self, name: str, column: Column) -> np.ndarray | Factor:
        if column.kind == "factor":
            # The formula may name a level that occurs only in ignored rows, so that is kept.
            factor = to_factor(raw_column(self.frame, name))
            if name in self.ignored:
                factor = replace(factor, codes=np.where(self.ignored[name], -1, factor.codes))
            return _in_training_order(factor, column)
        values = to_numbers(self.series(name), column)
        if column.kind == "bool":
            problem = f"Column {name!r} must be True or False, as in the fit, but has other values"
            refuse_rows(self.frame.index, np.abs(values * (values - 1)) > 0, problem)
        return values

    def arrays(self, name: str) -> Arrays:
        """Return all rows of a column of arrays."""
        return self.cached(
            ("arrays", name), lambda: to_arrays(self.series(name), self.schema[name])
        )

    def reads(self, *expressions: str) -> tuple[str, ...]:
        """Return the columns that these expressions use."""
        return columns_read(self.schema, self.context, *expressions)

    def has(self, *expressions: str) -> bool:
        """Return whether the frame has all the columns that these expressions use."""
        return all(has_column(self.frame, name) for name in self.reads(*expressions))

    def missing(self, names: Iterable[str]) -> np.ndarray:
        """Return a mask of the rows that have a missing value in any of these columns."""
        missing = np.zeros(len(self), dtype=bool)
        for name in names:
            key = "missing", name, self.schema[name].kind
            missing |= self.cached(key, partial(self._missing, name))
        return missing

    def _missing(self, name: str) -> np.ndarray:
        if self.schema[name].kind == "array":
            return self.arrays(name).missing()
        values = self.column(name)
        return values.codes < 0 if isinstance(values, Factor) else np.isnan(values)


def _in_training_order(values: Factor, column: Column) -> Factor:
    """Give an ordered factor its training order, whatever its order in new data."""
    if not (column.ordered and column.levels):
        return replace(values, ordered=column.ordered)
    levels = tuple(dict.fromkeys((*column.levels, *values.present())))
    return Factor(values.positions(levels), levels, len(levels) == len(column.levels))
