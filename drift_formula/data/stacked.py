"""The check for several series in a table that a model with lags takes for one."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from drift_formula.data.array_columns import holds_arrays
from drift_formula.data.columns import kind_held
from drift_formula.data.dot_terms import TIME_NAME
from drift_formula.data.history import History
from drift_formula.data.specification import Specification
from drift_formula.exceptions import DataWarning, warn

_JUMP = 5.0  # the change between blocks, in typical changes, that no single series would make
_SHORTEST = 3  # rows in a block


def warn_if_stacked(model: Specification, frame: pd.DataFrame, history: History) -> None:
    """Warn if rows without ``time=`` and ``series=`` look like those of several series."""
    if model.time is not None or model.series is not None:
        return
    levels = (frame.index.get_level_values(j).to_series() for j in range(frame.index.nlevels))
    columns = [*(each for each in levels if each.name), *(each for _, each in frame.items())]
    for reason, name in _signs(columns, history):
        warn(
            f"The rows look like several series, as {reason}. lags treats them as one, so it "
            f"crosses from each into the next. Name the column of the series with series={name}, "
            "and that of the times with time=.",
            DataWarning,
        )
        return


def _signs(columns: list[pd.Series], history: History) -> Iterator[tuple[str, str]]:
    """Yield each sign of several series, and the column that seems to name them."""
    columns = [each for each in columns if not holds_arrays(each)]
    ordered = [each for each in columns if kind_held(each) in ("number", "date", "duration")]
    values = [each[history.places] for each in history.values.values()]
    for label in (each for each in columns if not TIME_NAME.search(str(each.name))):
        if (count := _cycle(label)) and any(_interleaved(y, count) for y in values):
            yield f"they take turns by {label.name}", repr(label.name)
        if (ends := _block_ends(label)) is None:
            continue
        for other in (each for each in ordered if each is not label):
            ranks = pd.factorize(other, sort=True)[0]
            if np.array_equal(np.flatnonzero(np.diff(ranks) <= 0), ends):
                yield f"{other.name} starts again with each {label.name}", repr(label.name)
        for each in (pd.Series(np.abs(np.diff(y))) for y in values):
            if each[ends].median() > _JUMP * each[each > 0].median():
                yield f"the values jump with each {label.name}", repr(label.name)
    for dates in (each for each in ordered if kind_held(each) == "date"):
        if not dates.is_monotonic_increasing and dates.dropna().duplicated().mean() > 1 / 3:
            yield f"the times in {dates.name} repeat", ""


def _cycle(column: pd.Series) -> int:
    """Return the number of a column's values if they always follow each other in turn, or 0."""
    codes, values = pd.factorize(column)
    count = len(values)
    return count * (1 < count <= len(codes) / _SHORTEST and (codes[count:] == codes[:-count]).all())


def _interleaved(y: np.ndarray, count: int) -> bool:
    """Return whether values are far closer to those ``count`` rows away than to the next."""
    near, far = (pd.Series(y).diff(lag).abs().median() for lag in (1, count))
    return bool(near > _JUMP * far)


def _block_ends(column: pd.Series) -> np.ndarray | None:
    """Return the last row of each block but the last, if each value fills one block of rows."""
    if kind_held(column) == "date":
        return None
    codes, values = pd.factorize(column)
    ends = np.flatnonzero(np.diff(codes))
    return ends if 0 < len(ends) == len(values) - 1 < len(column) / _SHORTEST else None
