"""Partitions in chunks of bounded size, and the compact form in which workers keep arrays."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from drift_formula.data import as_frame
from drift_formula.data.columns import PLACE
from drift_formula.data.series import TIME_INDEXES
from drift_formula.data.table import raw_column
from drift_formula.engine.row_sum import BATCH
from drift_formula.exceptions import DataError

# A row's location is kept in columns with integer names, which cannot clash with the user's.
_PLACE = list(range(len(PLACE)))

_NARROW = (np.uint8, np.int16, np.int32, np.float32)


@dataclass(frozen=True)
class Chunk:
    """Consecutive rows of a partition, from the position ``start`` on."""

    frame: pd.DataFrame
    partition: int
    start: int

    def apply(self, job: Callable[["Chunk"], Any]) -> Any:
        """Return ``job(self)``. If it refuses a row, run it again so that its error names the row.

        The index that locates rows is costly, so the first attempt goes without.
        """
        try:
            return job(self)
        except DataError:
            return job(replace(self, frame=located(self.rows(np.arange(len(self.frame))))))

    def rows(self, positions: np.ndarray) -> pd.DataFrame:
        """Return some rows with their locations, ready to be `joined` with other rows."""
        some = self.frame.iloc[positions]
        place: Any = np.full(len(some), self.partition), self.start + positions, some.index
        some = some.reset_index(drop=True)
        for name, values in zip(_PLACE, place, strict=True):
            some[name] = values.to_flat_index() if isinstance(values, pd.Index) else values
        return some


@dataclass(frozen=True)
class _Chunks:
    """The chunks of one partition, which are made as they are iterated over."""

    frame: pd.DataFrame
    partition: int
    names: Sequence[str]
    most: int

    def __iter__(self) -> Iterator[Chunk]:
        frame = as_frame(self.frame)
        size = -(-len(frame) // max(-(-len(frame) // self.most), 1))
        for start in range(0, len(frame), size or 1):
            some = frame.iloc[start : start + size]
            columns = {name: raw_column(some, name).array for name in self.names}
            index = some.index.set_names([None] * some.index.nlevels)
            yield Chunk(pd.DataFrame(columns, index, copy=False), self.partition, start)

    def __sizeof__(self) -> int:
        return int(self.frame.memory_usage().sum())


def _as_item(frame: pd.DataFrame, partition: int, names: Sequence[str], most: int) -> list[_Chunks]:
    return [_Chunks(frame, partition, names, most)]


def partitions(frame: Any, names: Sequence[str], most: int = BATCH) -> Any:
    """Return a Dask bag with each partition's named columns, in chunks of at ``most`` rows."""
    from dask import bag, config
    from dask.delayed import delayed

    narrow = frame[[column for column in frame.columns if str(column) in names]]
    # Tuning merges files of which few columns are read, and so would renumber the partitions.
    with config.set({"optimization.tune.active": False}):
        parts = narrow.to_delayed()
    make = delayed(_as_item, pure=False)
    return bag.from_delayed([make(part, j, tuple(names), most) for j, part in enumerate(parts)])


def joined(a: pd.DataFrame, b: pd.DataFrame) -> pd.DataFrame:
    """Concatenate rows of two partitions, whose categoricals may have different levels."""
    if not (len(a) and len(b)):
        return a if len(a) else b
    both = pd.concat([a, b], ignore_index=True)
    for name in both.columns:
        kinds = [x[name].dtype for x in (a, b) if isinstance(x[name].dtype, pd.CategoricalDtype)]
        if kinds and not isinstance(both[name].dtype, pd.CategoricalDtype):
            if any(kind.ordered for kind in kinds):  # type: ignore[union-attr]
                raise DataError(
                    f"The ordered levels of {name!r} differ between partitions. Give them all one "
                    "order, with .astype(pd.CategoricalDtype([...], ordered=True))."
                )
            both[name] = both[name].astype("category")
    return both


def located(rows: pd.DataFrame) -> pd.DataFrame:
    """Return the rows indexed by partition, position and label, which is how errors name them."""
    index = pd.MultiIndex.from_arrays([rows[name] for name in _PLACE], names=PLACE)
    return rows.drop(columns=_PLACE).set_axis(index)


def has_times(rows: pd.DataFrame) -> bool:
    """Return whether the labels of some `located` rows are times."""
    return isinstance(rows.index.get_level_values(-1), TIME_INDEXES)


@dataclass(frozen=True)
class _Array:
    """An array or tensor that is stored in the smallest type that holds its values exactly."""

    values: np.ndarray
    shape: tuple[int, ...]
    dtype: np.dtype
    tensor: bool

    @classmethod
    def of(cls, given: np.ndarray | Tensor) -> "_Array":
        values = given.numpy() if isinstance(given, Tensor) else given
        return cls(_narrowed(values), values.shape, values.dtype, isinstance(given, Tensor))

    def restored(self) -> np.ndarray | Tensor:
        values = np.broadcast_to(self.values, self.shape).astype(self.dtype, order="C")
        return torch.from_numpy(values) if self.tensor else values


def _narrowed(values: np.ndarray) -> np.ndarray:
    """Return the values in the fewest bytes. It is a copy, as a view keeps its partition alive."""
    if len(values) and (values == values[:1]).all():
        return values[:1].copy()
    with np.errstate(all="ignore"):
        for kind in (kind for kind in _NARROW if np.dtype(kind).itemsize < values.itemsize):
            if all(
                np.array_equal(v.astype(kind), v, equal_nan=True) for v in (values[:64], values)
            ):
                return values.astype(kind)
    return values.copy()


def _walk(value: Any, kinds: Any, change: Callable[[Any], Any]) -> Any:
    """Return the value with all instances of these kinds changed, however deeply nested."""
    if isinstance(value, kinds):
        return change(value)
    if isinstance(value, dict):
        return {key: _walk(each, kinds, change) for key, each in value.items()}
    if type(value) is tuple:
        return tuple(_walk(each, kinds, change) for each in value)
    if is_dataclass(value) and not isinstance(value, type):
        changed = {f.name: _walk(getattr(value, f.name), kinds, change) for f in fields(value)}
        return replace(value, **changed)
    return value


@dataclass(frozen=True)
class Packed:
    """A chunk with its arrays compressed losslessly. Dask reads ``size`` to decide on spilling."""

    content: Any
    size: int

    @classmethod
    def of(cls, value: Any) -> "Packed":
        arrays: list[_Array] = []

        def pack(array: np.ndarray | Tensor) -> _Array:
            arrays.append(_Array.of(array))
            return arrays[-1]

        content = _walk(value, np.ndarray | Tensor, pack)
        return cls(content, sum(array.values.nbytes for array in arrays))

    def apply(self, job: Callable[[Any], Any]) -> Any:
        return job(_walk(self.content, _Array, _Array.restored))

    def __sizeof__(self) -> int:
        return self.size
