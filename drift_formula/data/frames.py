"""Convert a pandas, Polars or Arrow table, or a dict of columns, to a pandas frame.

No digit is lost. Of an Arrow table, only columns whose conversion is cheap and cannot fail are
converted here. The others stay in Arrow's memory until a formula reads them.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from drift_formula.data.array_columns import rows_of
from drift_formula.exceptions import DataError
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
    if not all(isinstance(name, str) for name in frame.columns):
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
