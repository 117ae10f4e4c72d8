"""The caller's table as a private frame, whose columns are cleaned when first read."""

import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from drift_formula.data.array_columns import holds_arrays, rows_of, to_arrays
from drift_formula.data.arrays import Arrays
from drift_formula.data.columns import Column, refuse_rows, to_factor, to_numbers
from drift_formula.data.dataset import Factor
from drift_formula.exceptions import DataError
from drift_formula.formula.allowlist import columns_read
from drift_formula.formula.options import Context
from drift_formula.formula.spelling import quoted, shorten, suggest
from drift_formula.parallel import is_partitioned

# What each stateful call, such as center(x), has learnt.
States = dict[str, dict[str, Any]]

_COPY_ON_WRITE = int(pd.__version__.partition(".")[0]) >= 3
_NOT_A_TABLE = {
    "Series": " For one row, write frame.iloc[[0]].",
    "LazyFrame": " Call its collect() first.",
    "str": " Read a file first, as with pd.read_csv.",
}


def as_frame(data: Any, private: bool = False) -> pd.DataFrame:
    """A pandas frame with text column names. A ``private`` one ignores later edits of ``data``."""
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
    """A dict's entry as pandas needs it to keep its values."""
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
            from drift_formula.data.arrow_tables import from_arrow, from_polars

            return from_polars(data) if source[0] == "polars" else from_arrow(data)
        frame = data.to_pandas() if hasattr(data, "to_pandas") else None
    except (ImportError, NotImplementedError, TypeError, ValueError) as error:
        raise DataError(f"The {kind} cannot be converted to pandas: {error}") from None
    if not isinstance(frame, pd.DataFrame):
        raise DataError(
            "The data must be a pandas or Polars DataFrame, an Arrow table or a dict of columns, "
            f"not a {kind}.{_NOT_A_TABLE.get(kind, '')}"
        )
    return frame


def has_column(frame: pd.DataFrame, name: str) -> bool:
    """Whether a name is a column or a level of the index."""
    return name in frame.columns or name in frame.index.names


def not_found(frame: pd.DataFrame, name: str) -> str:
    """The message for a column that the frame lacks."""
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
    """A column as the caller gave it."""
    if not has_column(frame, name):
        raise DataError(not_found(frame, name))
    if name not in frame.columns:
        if frame.index.names.count(name) > 1:
            raise DataError(f"The index has several levels named {name!r}.")
        return pd.Series(frame.index.get_level_values(name), index=frame.index, name=name)
    series = frame[name]
    if isinstance(series, pd.DataFrame):
        raise DataError(f"The data has {series.shape[1]} columns named {name!r}.")
    if isinstance(series.dtype, pd.SparseDtype):
        return pd.Series(np.asarray(series), frame.index, name=name)
    if isinstance(series.dtype, np.dtype) and not series.dtype.isnative:
        return series.astype(series.dtype.newbyteorder("="))
    if isinstance(series.dtype, pd.ArrowDtype) and hasattr(series.dtype.pyarrow_dtype, "ordered"):
        return series.array.__arrow_array__().to_pandas().set_axis(frame.index).rename(name)
    return series


def single_values(frame: pd.DataFrame, name: str) -> pd.Series:
    """`raw_column`, for a use that needs one value in each row, such as grouping."""
    if holds_arrays(series := raw_column(frame, name)):
        raise DataError(f"Column {name!r} holds an array in each row, so it cannot group the rows.")
    return series


@dataclass(frozen=True)
class Table:
    """A frame read by position through a schema. Columns that nothing reads are never touched.

    ``states`` gains each stateful call that is evaluated on it for the first time. ``ignored``
    marks the rows of a column that are read as missing, whatever they hold.
    """

    frame: pd.DataFrame
    schema: Mapping[str, Column]
    context: Context
    states: States = field(default_factory=dict)
    ignored: Mapping[str, np.ndarray] = field(default_factory=dict)
    _cleaned: dict[str, np.ndarray | Factor] = field(default_factory=dict)
    _arrays: dict[str, Arrays] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.frame)

    def series(self, name: str) -> pd.Series:
        """A column as the caller gave it, but for its ignored rows."""
        series = raw_column(self.frame, name)
        return series.where(~self.ignored[name]) if name in self.ignored else series

    def column(self, name: str) -> np.ndarray | Factor:
        """All rows of a column."""
        if name not in self._cleaned:
            if (column := self.schema[name]).kind == "factor":
                # A level of the ignored rows alone is still one that the formula may name.
                factor = to_factor(raw_column(self.frame, name))
                if name in self.ignored:
                    factor = replace(factor, codes=np.where(self.ignored[name], -1, factor.codes))
                self._cleaned[name] = _in_training_order(factor, column)
            else:
                series = self.series(name)
                self._cleaned[name] = values = to_numbers(series, column)
                if column.kind == "bool":
                    problem = f"Column {name!r} must be True or False, unlike"
                    refuse_rows(series.index, np.abs(values * (values - 1)) > 0, problem)
        return self._cleaned[name]

    def arrays(self, name: str) -> Arrays:
        """All rows of a column of arrays."""
        if name not in self._arrays:
            self._arrays[name] = to_arrays(self.series(name), self.schema[name])
        return self._arrays[name]

    def reads(self, *expressions: str) -> tuple[str, ...]:
        """The columns that these expressions read."""
        return columns_read(self.schema, self.context, *expressions)

    def has(self, *expressions: str) -> bool:
        """Whether the frame has all the columns of these expressions."""
        return all(has_column(self.frame, name) for name in self.reads(*expressions))

    def missing(self, names: Iterable[str]) -> np.ndarray:
        """The rows that lack a value in any of these columns."""
        missing = np.zeros(len(self), dtype=bool)
        for name in names:
            if self.schema[name].kind == "array":
                missing |= self.arrays(name).missing()
            else:
                values = self.column(name)
                missing |= values.codes < 0 if isinstance(values, Factor) else np.isnan(values)
        return missing


def _in_training_order(values: Factor, column: Column) -> Factor:
    """Levels that were ordered in the fit keep that order, however new data holds them."""
    if not (column.ordered and column.levels):
        return replace(values, ordered=column.ordered)
    levels = tuple(dict.fromkeys((*column.levels, *values.present())))
    return Factor(values.positions(levels), levels, len(levels) == len(column.levels))
