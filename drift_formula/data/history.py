"""The past of each row of one or more time series: its lags, and the end of its series."""

from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from drift_formula import limits
from drift_formula.data.breaks import Breaks
from drift_formula.data.columns import Column, level_name, to_factor, to_numbers
from drift_formula.data.dataset import Dataset
from drift_formula.data.model_frame import ModelFrame
from drift_formula.data.scaling import Scaling, row_sums, window_sums
from drift_formula.data.series import (
    TimeAxis,
    read_shared_axis,
    read_time_axis,
    row_time_axis,
    warn_if_unsorted,
)
from drift_formula.data.specification import Specification
from drift_formula.data.table import Table, has_column, raw_column
from drift_formula.exceptions import DataError
from drift_formula.formula.spec import TermSpec
from drift_formula.formula.spelling import listing


@dataclass(frozen=True)
class SeriesEnd:
    """The last values of each lagged expression, oldest first, from which a forecast starts.

    With several series, the ``values`` have a row for each of their ``names``, and ``lasts`` has
    the last time of each.
    """

    values: dict[str, np.ndarray]
    clock: TimeAxis
    names: pd.Index | None = None
    lasts: np.ndarray | None = None

    @property
    def count(self) -> int:
        return 1 if self.names is None else len(self.names)

    def table(self, expression: str) -> np.ndarray:
        """Return an expression's last values, with a row for each series."""
        return np.atleast_2d(self.values[expression])

    def take(self, chosen: np.ndarray) -> "SeriesEnd":
        """Return the ends of some of several series."""
        assert self.names is not None and self.lasts is not None
        values = {expression: table[chosen] for expression, table in self.values.items()}
        return SeriesEnd(values, self.clock, self.names[chosen], self.lasts[chosen])

    def index(self, steps: np.ndarray) -> pd.Index:
        """Return the times that lie these numbers of steps after the end, series by series."""
        if self.names is None or self.lasts is None:
            return self.clock.times(steps)
        lasts, places = np.unique(self.lasts, return_inverse=True)
        first, *others = (replace(self.clock, last=last).times(steps) for last in lasts)
        times = first.append(others)[
            np.add.outer(places * len(steps), np.arange(len(steps))).ravel()
        ]
        return pd.MultiIndex.from_arrays([self.names.repeat(len(steps)), times])

    def future_index(self, steps: int) -> pd.Index:
        """Return the times, or row numbers, of the next ``steps`` rows of each series."""
        return self.index(np.arange(1, steps + 1))


@dataclass(frozen=True)
class History:
    """The series of a table, end to end on a grid of equal steps.

    Absent times hold NaN. So do the ``reach`` places before each series, so that no lag reaches
    from one series into another.

    Attributes
    ----------
    values : dict of ndarray
        Each lagged expression on the grid.
    places : ndarray
        Each row's place on the grid, or -1 if it has no time or no series.
    codes, times : ndarray
        The series and the time of each row.
    reach : int
        The longest lag or window that can be read.
    names : Index, optional
        The labels of the series, if there is a column of them.
    """

    values: dict[str, np.ndarray]
    places: np.ndarray
    codes: np.ndarray
    times: np.ndarray
    reach: int
    clock: TimeAxis | None
    names: pd.Index | None

    @classmethod
    def of(
        cls,
        model: Specification,
        table: Table,
        expressions: list[str],
        clock: TimeAxis | None,
        reach: int = 0,
    ) -> "History":
        """Return the history of these expressions. New rows must have the steps of ``clock``."""
        frame, reach = table.frame, max(reach, model.longest_window)
        codes, names = series_codes(frame, model.series)
        times = pd.Series(codes).groupby(codes).cumcount().to_numpy(float)
        if model.time is not None:
            column, written = model.schema[model.time], raw_column(frame, model.time)
            times = to_numbers(written, column)
            if names is None:
                order, clock = read_time_axis(written, column, clock)
                gaps = np.ones(len(order))
            else:
                order, gaps, clock = read_shared_axis(written, column, codes, names, clock)
        else:
            order = np.argsort(codes, kind="stable")[np.count_nonzero(codes < 0) :]
            gaps = np.where(times[order] > 0, 1, np.inf)
            if names is None:
                warn_if_unsorted(frame.index)
            else:
                clock = TimeAxis(None, Column("number"), "number", 1.0, 0.0)
        # No lag can tell a longer gap from the start of a new series.
        gaps[:1], places = np.inf, np.full(len(frame), -1)
        places[order] = gaps.clip(max=reach + 1).cumsum() - 1
        values, size = {}, places.max(initial=reach) + 1
        limits.check_cells(size, len(expressions), "The series with their gaps")
        for expression in dict.fromkeys(expressions):
            data, values[expression] = ModelFrame.complete(table, expression), np.full(size, np.nan)
            values[expression][places[order]] = data.on_all_rows(data.numbers(expression))[order]
        return cls(values, places, codes, times, reach, clock, names)

    def early(self, lag: int) -> np.ndarray:
        """Mark the rows that are within ``lag`` steps of the start of their series."""
        timed = pd.Series(self.places).where(self.places >= 0)
        return (timed - timed.groupby(self.codes).transform("min") < lag).to_numpy()

    def incomplete(self, spec: TermSpec) -> np.ndarray:
        """Mark the rows with a time for which one of a term's lags is missing."""
        missing, found = np.isnan(self.values[spec.arguments[0]]), np.zeros(len(self.places), bool)
        if spec.steps is None:  # all lags up to the longest
            before = np.append(0, missing.cumsum())
            found = before[self.places] > before[self.places - (spec.lags or 0)]
        for lag in spec.steps or ():
            found |= missing[self.places - lag]
        return found & (self.places >= 0)

    def matrix(self, spec: TermSpec, kept: np.ndarray) -> np.ndarray:
        """Return the lags of the kept rows, the shortest first."""
        limits.check_cells(len(kept), len(spec.chosen_lags), spec.label)
        return lag_matrix(self.values[spec.arguments[0]], self.places[kept], spec.chosen_lags)

    def breaks(self, scaling: Scaling) -> Breaks:
        return Breaks.of(self.values[scaling.expression], scaling.window, scaling.counts)

    def measured(
        self, rows: Dataset, lags: list[TermSpec], scaling: Scaling
    ) -> tuple[Dataset, np.ndarray]:
        """Return the rows and the sums over their windows, without what precedes a break."""
        places, variables = self.places[rows.kept], dict(rows.variables)
        sums = window_sums(self.values[scaling.expression], places, scaling.window)
        marked, windows = self.breaks(scaling).windows(places)
        sums[:, marked] = row_sums(windows)
        for spec in (x for x in lags if marked.any() and x.arguments[0] == scaling.expression):
            variables[spec.label] = values = rows.numbers(spec.label).copy()
            values[marked] = windows[:, -np.array(spec.chosen_lags)]
        return replace(rows, variables=variables), sums

    def end(
        self,
        length: int,
        index: pd.Index,
        lagged: Collection[str] = (),
        scaling: Scaling | None = None,
    ) -> SeriesEnd:
        """Return the last ``length`` values of each series, as any ``scaling`` sees them.

        One of several series ends at its last row with all its ``lagged`` values, by default all
        values. A table that was reshaped from wide to long has empty rows after that.
        """
        if self.names is None or self.clock is None:
            values = self._before(self.places.max(keepdims=True) + 1, length, scaling)
            values = {name: each[0] for name, each in values.items()}
            return SeriesEnd(values, self.clock or row_time_axis(index))
        rows = np.flatnonzero(self.places >= 0)
        complete = ~np.isnan(
            [self.values[x][self.places[rows]] for x in lagged or self.values]
        ).any(0)
        rows = rows[np.lexsort((self.places[rows], complete, self.codes[rows]))]
        last = rows[np.diff(self.codes[rows], append=-1) != 0]
        values = self._before(self.places[last] + 1, length, scaling)
        return SeriesEnd(values, self.clock, self.names[self.codes[last]], self.times[last])

    def _before(
        self, places: np.ndarray, length: int, scaling: Scaling | None
    ) -> dict[str, np.ndarray]:
        earlier = places[:, None] + np.arange(-length, 0)
        values = {name: each[earlier] for name, each in self.values.items()}
        if scaling:
            marked, windows = self.breaks(scaling).windows(places)
            values[scaling.expression][marked] = windows
        return values


def with_lags(
    rows: Dataset, history: History, lags: list[TermSpec], scaling: Scaling | None
) -> Dataset:
    """Return the rows with the columns of these lags, under any scaling."""
    rows = replace(
        rows, variables=rows.variables | {s.label: history.matrix(s, rows.kept) for s in lags}
    )
    if scaling is None or scaling.expression not in history.values:
        return rows
    rows, sums = history.measured(rows, lags, scaling)
    return scaling.applied(rows, lags, sums)


def series_codes(frame: pd.DataFrame, name: str | None) -> tuple[np.ndarray, pd.Index | None]:
    """Return each row's series, or -1 if it is missing, and the labels as they were written."""
    if name is None:
        return np.zeros(len(frame), dtype=int), None
    if not has_column(frame, name):
        raise DataError(f"The rows need the column {name!r}, which says which series each is in.")
    written = raw_column(frame, name)
    found = to_factor(written).codes
    present, first, codes = np.unique(found, return_index=True, return_inverse=True)
    missing = int((present < 0).sum())
    labels = written.iloc[first[missing:]].tolist()
    return codes - missing, pd.Index(labels, name=name, tupleize_cols=False)


def name_series(names: pd.Index, marked: np.ndarray | slice = slice(None)) -> str:
    """Return the marked series in words, such as ``client 3, 7 and 2 more``."""
    return f"{names.name} {listing([level_name(x) for x in names[marked]], 3)}"


def lag_matrix(values: np.ndarray, places: np.ndarray, lags: tuple[int, ...]) -> np.ndarray:
    """Return these lags of a series on its grid, for the rows at these places."""
    if not len(places):
        return np.empty((0, len(lags)))
    if len(lags) < lags[-1]:
        return values[places[:, None] - np.array(lags)]
    return np.lib.stride_tricks.sliding_window_view(values, len(lags))[:, ::-1][places - len(lags)]
