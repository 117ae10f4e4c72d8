"""The profiles of a Dask frame's columns, from which dot terms such as ``nb(.)`` choose terms."""

import hashlib
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from drift_formula.data import Factor
from drift_formula.data.array_columns import holds_arrays
from drift_formula.data.columns import Column
from drift_formula.data.dot_terms import ColumnProfile, ValueCounts
from drift_formula.data.table import Table
from drift_formula.data.weights import raw_weights, unweighted_rows
from drift_formula.exceptions import DataError, recorded_warnings
from drift_formula.partitioned.chunks import Chunk
from drift_formula.partitioned.passes import Passes
from drift_formula.partitioned.subsample import hashed

# The most values of a column that are counted. A random sample of so many gives the share of those
# that occur once to within half a percent.
_COUNTED = 2**15

Known = dict[str, tuple[Column, np.ndarray]]  # each column's type, and its first distinct values
Counted = dict[str, ValueCounts | DataError]


@dataclass(frozen=True)
class Profiler:
    """Counts the values of each column. Only ``frequencies`` count as weights."""

    weights: str | None
    frequencies: bool
    keep: bool

    def profiles(
        self, examples: pd.DataFrame, parts: Any, session: Passes
    ) -> dict[str, ColumnProfile | DataError]:
        """Return the profiles in one pass, given the first row with each value of each column.

        A column of arrays, or one whose examples have no type, needs no more rows than those.
        """
        table, known = self._weighted(examples), Known()
        for name in (name for name in examples if not holds_arrays(table.series(str(name)))):
            with suppress(DataError), recorded_warnings():
                values = _numbers(table, str(name), column := table.describe(str(name))[0])
                known[str(name)] = column, pd.factorize(values)[1]
        found = session.total(parts, partial(self._counted, known), merge=_merged) or {}
        return {
            name: each if isinstance(each, DataError) else ColumnProfile.of_counts(each, self.keep)
            for name, each in found.items()
        }

    def _weighted(self, frame: pd.DataFrame) -> Table:
        unweighted = unweighted_rows(frame, self.weights)
        return Table(frame[~unweighted] if unweighted.any() else frame, {}, {})

    def _counted(self, known: Known, chunk: Chunk) -> Counted:
        """Return each column's counts, or an error, which matters only if a dot term needs it."""
        found = Counted()
        for name in known:
            narrow = replace(chunk, frame=chunk.frame[[*{name, self.weights} - {None}]])
            try:
                found[name] = narrow.apply(partial(self._of_column, name, *known[name]))
            except DataError as error:
                found[name] = error.with_traceback(None)
        return found

    def _of_column(self, name: str, column: Column, first: np.ndarray, chunk: Chunk) -> ValueCounts:
        table = self._weighted(chunk.frame)
        weights = raw_weights(table.frame, self.weights) if self.frequencies else None
        values = _numbers(table, name, column)
        return _thinned(ValueCounts.of(name, column.kind, values, weights, first))


def _numbers(table: Table, name: str, column: Column) -> np.ndarray:
    """Return a column's numbers. A level gets the same one in all partitions."""
    values = table.column(name, column)
    if isinstance(values, Factor):
        return np.where(values.codes < 0, np.nan, hashed(values) >> np.uint64(11))
    return values


def _thinned(found: ValueCounts) -> ValueCounts:
    """Keep the values with the lowest hashes. Each is kept in all partitions, and so is exact."""
    if len(found.values) <= _COUNTED:
        return found
    kept = np.append(0, 1 + np.argpartition(hashed(found.values), _COUNTED)[:_COUNTED])
    counts, weights = found.counts[kept], found.weights[kept]
    return replace(found, values=found.values[kept[1:] - 1], counts=counts, weights=weights)


def _merged(a: Counted, b: Counted) -> Counted:
    return {name: _both(a[name], b[name]) for name in a}


def _both(a: ValueCounts | DataError, b: ValueCounts | DataError) -> ValueCounts | DataError:
    if isinstance(a, DataError) or isinstance(b, DataError):
        return a if isinstance(a, DataError) else b
    codes, values = pd.factorize(np.concatenate([[np.nan], a.values, [np.nan], b.values]))
    counts = np.bincount(codes + 1, np.append(a.counts, b.counts))
    weights = np.bincount(codes + 1, np.append(a.weights, b.weights))
    checksum = hashlib.sha256(a.checksum + b.checksum).digest()
    return _thinned(ValueCounts(a.name, a.kind, values, counts, weights, a.rows + b.rows, checksum))
