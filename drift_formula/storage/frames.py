"""Frames, series and indexes as their columns. Each ``join`` takes what its ``split`` gives."""

from typing import Any

import pandas as pd
from pandas.tseries.frequencies import to_offset

from drift_formula.storage.dtypes import Column, join_column, split_column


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
