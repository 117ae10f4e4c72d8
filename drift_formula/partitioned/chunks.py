"""Partitions in chunks of bounded size, and the compact form in which workers keep arrays."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from drift_formula.data import as_frame
from drift_formula.data.columns import PLACE
from drift_formula.data.table import raw_column
from drift_formula.engine.row_sum import BATCH
from drift_formula.exceptions import DataError

# A row's location is kept in columns with integer names, which cannot clash with the user's.
_PLACE = list(range(len(PLACE)))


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
