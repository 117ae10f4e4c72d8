"""Polars and Arrow tables as pandas frames, without losing a digit.

Only columns that convert cheaply and cannot fail are converted here. The others stay in Arrow's
memory until a formula reads them.
"""

from typing import Any

import pandas as pd
import pyarrow as pa

_CONVERTED = (
    pa.types.is_floating,
    pa.types.is_boolean,
    pa.types.is_string,
    pa.types.is_large_string,
    pa.types.is_dictionary,
    pa.types.is_timestamp,
    pa.types.is_duration,
    pa.types.is_null,
)
# The types that Polars converts itself, as their Arrow forms lose something on the way to pandas.
_BY_POLARS = ("Categorical", "Enum", "Date", "Object")


def from_arrow(table: Any) -> pd.DataFrame:
    """An Arrow table or record batch. Integers with nulls stay integers, as float64 would merge
    large ones."""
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
    return None if any(matches(kind) for matches in _CONVERTED) else pd.ArrowDtype(kind)


def from_polars(table: Any) -> pd.DataFrame:
    """A Polars DataFrame."""
    columns = {column.name: _polars_column(column) for column in table}
    return pd.DataFrame(columns, pd.RangeIndex(len(table)), copy=False)


def _polars_column(column: Any) -> pd.Series:
    if (kind := type(column.dtype).__name__) not in _BY_POLARS:
        try:
            return from_arrow(pa.table({"values": column.to_arrow()}))["values"]
        except pa.ArrowInvalid:  # Arrow has no 128-bit integers
            return pd.Series(column.to_list(), dtype=object)
    series = column.to_pandas()
    if kind == "Categorical":
        # It lists its levels as it met them, which no reference should rest on.
        return series.cat.reorder_categories(sorted(series.dtype.categories))
    return series
