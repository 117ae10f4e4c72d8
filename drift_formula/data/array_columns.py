"""Read a column that holds an array in each row, from pandas, Polars, Arrow or a dict."""

import collections
import math
from typing import Any

import numpy as np
import pandas as pd
import torch

from drift_formula.data.columns import Column, describe, refuse_rows
from drift_formula.data.dataset import Arrays
from drift_formula.exceptions import DataError
from drift_formula.limits import MAX_ARRAY


def rows_of(array: Any) -> np.ndarray:
    """Convert an array of two or more dimensions to an object column of views of its rows."""
    return np.fromiter(_as_numpy(array), dtype=object, count=len(array))


def holds_arrays(series: pd.Series) -> bool:
    """Return whether the first non-missing value is an array or a list of numbers."""
    if isinstance(series.dtype, pd.ArrowDtype):
        kind = series.dtype.pyarrow_dtype
        return hasattr(getattr(kind, "storage_type", kind), "value_field")
    if series.dtype != object:
        return False
    first = next((cell for cell in series.to_numpy() if not _is_missing(cell)), "")
    return not isinstance(first, str) and _as_array(first) is not None


def describe_any(series: pd.Series, as_factor: bool) -> tuple[Column, str | None]:
    """`describe` a column that may hold arrays, whose shape is then the most common one."""
    if not holds_arrays(series):
        return describe(series, as_factor)
    shapes = collections.Counter(cell.shape for cell in _cells(series) if cell is not None)
    shape = max(shapes, key=shapes.__getitem__, default=(0,))
    if not 0 < (size := math.prod(shape)) <= MAX_ARRAY:
        refuse_rows(
            series.index,
            series.notna().to_numpy(),
            f"Column {series.name!r} has arrays of {size:,} numbers",
            f"An array needs at least 1, and the limit is {MAX_ARRAY:,}.",
        )
    return Column("array", shape=shape), None


def to_arrays(series: pd.Series, column: Column) -> Arrays:
    """Return the column's arrays, which must all be finite and have the training shape."""
    if not (holds_arrays(series) or series.isna().all()):
        raise DataError(
            f"Column {series.name!r} held an array of the shape {column.shape} in each row of the "
            "fit, but holds single values here. For one row, put its array in a list."
        )
    cells = _cells(series)
    misshapen = np.array([cell is not None and cell.shape != column.shape for cell in cells], bool)
    if misshapen.any():
        problem = (
            f"The arrays of column {series.name!r} must all have the shape {column.shape}, but "
            f"there are others, such as {cells[misshapen][0].shape},"
        )
        refuse_rows(series.index, misshapen, problem, "Resize, crop or pad them to one shape.")
    refuse_rows(
        series.index,
        np.array([cell is not None and not np.isfinite(cell).all() for cell in cells], bool),
        f"The arrays of column {series.name!r} hold NaN or infinity",
        "Fill in those numbers, or set the whole cell to None to mark it as missing.",
    )
    return Arrays(cells, column.shape)


def _as_numpy(values: Any) -> np.ndarray:
    """Convert to numpy, even a tensor that requires a gradient, is on a GPU or is bfloat16."""
    if isinstance(values, torch.Tensor):
        return (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)
    return np.asarray(values)


def _is_missing(cell: Any) -> bool:
    return pd.api.types.is_scalar(cell) and bool(pd.isna(cell))


def _as_array(cell: Any) -> np.ndarray | None:
    """Return a cell as a numeric array, without copying it, or None if it is not one."""
    try:
        array = _as_numpy(cell)
        if array.dtype == object and array.ndim:  # as pandas reads nested lists from Parquet
            parts = [math.nan if part is None else part for part in array]
            array = np.array([_as_array(part) if np.ndim(part) else part for part in parts])
    except (TypeError, ValueError):
        return None
    return array if array.ndim and array.dtype.kind in "biuf" else None


def _cells(series: pd.Series) -> np.ndarray:
    """Return each row's array, or None where it is missing."""
    given: Any = series.array
    if isinstance(series.dtype, pd.ArrowDtype):
        given = [cell for chunk in given.__arrow_array__().chunks for cell in _arrow_cells(chunk)]
    missing = np.array([_is_missing(cell) for cell in given], dtype=bool)
    arrays = (
        None if absent else _as_array(cell) for cell, absent in zip(given, missing, strict=True)
    )
    cells = np.fromiter(arrays, dtype=object, count=len(series))
    refuse_rows(
        series.index,
        np.array([cell is None for cell in cells], dtype=bool) & ~missing,
        f"Column {series.name!r} holds arrays, but has something other than a rectangular array of "
        "numbers",
    )
    return cells


def _arrow_cells(chunk: Any) -> list[Any]:
    """Return views of Arrow's memory, or copies if the lists differ in length."""
    lists, shape = getattr(chunk, "storage", chunk), list[int]()
    values = lists.drop_null() if lists.null_count else lists
    count = len(values)
    while hasattr(values.type, "value_field"):
        if values.null_count or len(lengths := values.value_lengths().unique()) != 1:
            return lists.to_pylist()
        values, shape = values.flatten(), [*shape, lengths[0].as_py()]
    numbers = values.to_numpy(zero_copy_only=False)
    rows = iter(numbers.reshape(count, *getattr(chunk.type, "shape", shape)))
    return [next(rows) if valid else None for valid in lists.is_valid().to_pylist()]
