"""pandas columns, indexes and frames as plain arrays and values, and back with the same dtypes.

Each ``join`` function takes what its ``split`` function returns.
"""

import datetime
import re
from typing import Any

import numpy as np
import pandas as pd
from pandas.tseries.frequencies import to_offset

# The name of a layout, followed by the arguments of its entry in JOINS.
Column = tuple[Any, ...]


class Cells(tuple[Any, ...]):
    """The distinct values of a column of objects, which may be of any class."""


def split_column(values: pd.Series | pd.Index) -> Column:
    """Return the layout and the parts of the values, without their index or name."""
    dtype, array = values.dtype, values.array
    if isinstance(dtype, np.dtype):
        plain = values.to_numpy()
        return _split_objects(plain) if dtype.kind in "OS" else ("plain", plain)
    if isinstance(dtype, pd.CategoricalDtype):
        return "categorical", array.codes, dtype.categories, dtype.ordered
    if isinstance(dtype, pd.DatetimeTZDtype):
        return "zoned", array.tz_convert(None).to_numpy(), _zone_name(dtype.tz)
    if isinstance(dtype, pd.PeriodDtype):
        return "periods", array.asi8, dtype.name
    if isinstance(dtype, pd.IntervalDtype):
        return "intervals", array.left, array.right, array.closed
    if isinstance(dtype, pd.SparseDtype):
        return "sparse", split_column(pd.Series(array.to_dense())), dtype.fill_value
    if isinstance(dtype, pd.ArrowDtype):
        return _split_arrow(array)
    if isinstance(dtype, pd.StringDtype):
        name = f"string[{dtype.storage}]" if dtype.na_value is pd.NA else "str"
        return "text", _split_objects(array.to_numpy(dtype=object, na_value=None)), name
    if dtype.kind in "biuf":
        return _split_nullable(array)
    raise TypeError(f"A model file cannot hold the column {values.name!r} of dtype {dtype}.")


def join_column(column: Column) -> pd.Series:
    """Return the values as a Series with a default index."""
    layout, *parts = column
    values = JOINS[layout](*parts)
    # Without the dtype, pandas would infer a new one for objects.
    return pd.Series(values, dtype=values.dtype, copy=False)


def _split_objects(objects: np.ndarray) -> Column:
    held = np.array([isinstance(item, np.ndarray) for item in objects], dtype=bool)
    if held.any():
        return _split_arrays(objects, held)
    # Equality would merge 1 with True and keep NaNs apart, so all but text is told apart by repr.
    keys = [item if type(item) is str else (type(item), repr(item)) for item in objects]
    distinct = dict(zip(keys, objects, strict=True))
    position = {key: code for code, key in enumerate(distinct)}
    codes = np.array([position[key] for key in keys], dtype=np.min_scalar_type(len(distinct)))
    return "objects", codes, Cells(distinct.values())


def _split_arrays(objects: np.ndarray, held: np.ndarray) -> Column:
    """Split a column whose cells are arrays, such as images, where ``held``, and else missing."""
    if len({(cell.shape, cell.dtype) for cell in objects[held]}) == 1:
        return "arrays", np.stack(list(objects[held])), held, _split_objects(objects[~held])
    # Stacking would convert the cells to a common dtype, so each is stored by itself.
    return "objects", np.arange(len(objects)), Cells(objects)


def _join_arrays(stacked: np.ndarray, held: np.ndarray, others: Column) -> np.ndarray:
    objects = np.empty(len(held), dtype=object)
    objects[held] = np.fromiter((stacked[row, ...] for row in range(len(stacked))), dtype=object)
    objects[~held] = join_column(others).to_numpy()
    return objects


def _split_nullable(array: Any) -> Column:
    dtype = array.dtype.numpy_dtype
    return "nullable", array.to_numpy(dtype=dtype, na_value=dtype.type(0)), array.isna()


def _join_nullable(values: np.ndarray, missing: np.ndarray) -> Any:
    classes = {"b": pd.arrays.BooleanArray, "f": pd.arrays.FloatingArray}
    return classes.get(values.dtype.kind, pd.arrays.IntegerArray)(values, missing)


def _zone_name(zone: Any) -> str:
    """Return a time zone's name, or else its offset. dateutil's zones print as their file."""
    if found := re.fullmatch(r"tzfile\('(?:.*zoneinfo/)?(.*)'\)", str(zone)):
        return f"dateutil/{found[1]}"
    name = getattr(zone, "key", None) or getattr(zone, "zone", None)
    return name or str(datetime.timezone(zone.utcoffset(None)))


def _split_arrow(array: Any) -> Column:
    import pyarrow as pa

    kind = array.dtype.pyarrow_dtype
    if pa.types.is_dictionary(kind):
        whole = array.__arrow_array__().combine_chunks()
        parts = (pd.arrays.ArrowExtensionArray(part) for part in (whole.indices, whole.dictionary))
        return "arrow_dictionary", *map(_split_arrow, parts), kind.ordered
    if getattr(kind, "extension_name", "") == "arrow.uuid":
        as_bytes = pa.array(
            array.__arrow_array__().combine_chunks().storage.to_pylist(), pa.binary()
        )
        return "arrow_uuid", _split_arrow(pd.arrays.ArrowExtensionArray(as_bytes))
    if pa.types.is_timestamp(kind):
        ticks = pd.arrays.ArrowExtensionArray(array.__arrow_array__().cast(pa.int64()))
        return "arrow", _split_nullable(ticks), "timestamp", kind.unit, kind.tz
    objects = array.dtype.kind not in "biuf"
    values = _split_objects(array.to_numpy(object, na_value=None)) if objects else None
    if pa.types.is_decimal128(kind):
        return "arrow", values, "decimal128", kind.precision, kind.scale
    if pa.types.is_fixed_size_binary(kind):
        return "arrow", values, "binary", kind.byte_width
    if kind.num_fields:
        raise TypeError(f"A model file cannot hold a column of dtype {array.dtype}.")
    return "arrow", values or _split_nullable(array), "alias", str(kind)


def _join_arrow(values: Column, family: str, *arguments: Any) -> Any:
    import pyarrow as pa

    families = {"timestamp": pa.timestamp, "decimal128": pa.decimal128, "binary": pa.binary}
    families["alias"] = pa.type_for_alias
    kind, plain = families[family](*arguments), join_column(values)
    array = pa.array(plain, kind) if plain.dtype == object else pa.array(plain).cast(kind)
    return pd.arrays.ArrowExtensionArray(array)


def _join_arrow_dictionary(codes: Column, levels: Column, ordered: bool) -> Any:
    import pyarrow as pa

    parts = (pa.array(join_column(part)) for part in (codes, levels))
    return pd.arrays.ArrowExtensionArray(pa.DictionaryArray.from_arrays(*parts, ordered=ordered))


def _join_arrow_uuid(as_bytes: Column) -> Any:
    import pyarrow as pa

    storage = pa.array(join_column(as_bytes)).cast(pa.binary(16))
    return pd.arrays.ArrowExtensionArray(pa.ExtensionArray.from_storage(pa.uuid(), storage))


JOINS: dict[str, Any] = {
    "plain": np.asarray,
    "objects": lambda codes, distinct: np.fromiter(distinct, dtype=object)[codes],
    "arrays": _join_arrays,
    "nullable": _join_nullable,
    "text": lambda values, name: pd.Series(join_column(values), dtype=name),
    "categorical": pd.Categorical.from_codes,
    "zoned": lambda utc, zone: pd.DatetimeIndex(utc).tz_localize("UTC").tz_convert(zone),
    "periods": lambda ordinals, name: pd.arrays.PeriodArray(ordinals, pd.PeriodDtype(name)),
    "intervals": pd.arrays.IntervalArray.from_arrays,
    "sparse": lambda values, fill: pd.arrays.SparseArray(join_column(values), fill_value=fill),
    "arrow": _join_arrow,
    "arrow_dictionary": _join_arrow_dictionary,
    "arrow_uuid": _join_arrow_uuid,
}


def split_frame(frame: pd.DataFrame) -> list[Any]:
    return [frame.index, frame.columns, *(split_column(values) for _, values in frame.items())]


def join_frame(index: pd.Index, names: pd.Index, *columns: Column) -> pd.DataFrame:
    # Built by position, since labels of rows and of columns may repeat.
    values = dict(enumerate(map(join_column, columns)))
    frame = pd.DataFrame(values) if values else pd.DataFrame(index=index)
    frame.index, frame.columns = index, names
    return frame


def split_series(series: pd.Series) -> list[Any]:
    return [series.index, series.name, split_column(series)]


def join_series(index: pd.Index, name: Any, column: Column) -> pd.Series:
    series = join_column(column)
    series.index, series.name = index, name
    return series


def split_range(index: pd.RangeIndex) -> list[Any]:
    return [index.name, index.start, index.stop, index.step]


def join_range(name: Any, start: int, stop: int, step: int) -> pd.RangeIndex:
    return pd.RangeIndex(start, stop, step, name=name)


def split_multi_index(index: pd.MultiIndex) -> list[Any]:
    # The levels of a slice still hold the labels of the rows that were cut away.
    index = index.remove_unused_levels()
    return [list(index.names), list(index.levels), list(index.codes)]


def join_multi_index(names: list[Any], levels: list[Any], codes: list[Any]) -> pd.MultiIndex:
    return pd.MultiIndex(levels, codes, names=names)


def split_index(index: pd.Index) -> list[Any]:
    step = index.freq if isinstance(index, pd.DatetimeIndex | pd.TimedeltaIndex) else None
    # A frequency with its own holidays has no name to be rebuilt from.
    named = step is not None and to_offset(step.freqstr) == step
    return [index.name, split_column(index), step.freqstr if step is not None and named else None]


def join_index(name: Any, column: Column, frequency: str | None) -> pd.Index:
    values = join_column(column)
    index: Any = pd.Index(values, dtype=values.dtype, tupleize_cols=False).set_names([name])
    return type(index)(index, freq=frequency) if frequency else index


def split_scalar(value: Any) -> Column:
    return split_column(pd.Series([value]))


def join_scalar(*column: Any) -> Any:
    return join_column(column).iloc[0]
