"""Validation and conversion of the arguments of the functions in ``drift_formula.scores``."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from drift_formula.data.dataset import Response
from drift_formula.data.rounding import to_decimals, to_whole
from drift_formula.evaluation.scoring.rules import Categorical
from drift_formula.exceptions import DataError


def numbers(values: Any, name: str, rows: int | None = None) -> np.ndarray:
    """Return one float per row. Durations become days, and ordered categories their positions."""
    if np.ndim(values) != 1:
        raise DataError(f"`{name}` must have one dimension, but has shape {np.shape(values)}.")
    column = pd.Series(values)
    if rows is not None and len(column) != rows:
        raise DataError(f"`{name}` has {len(column)} values for {rows} observations.")
    if isinstance(column.dtype, pd.CategoricalDtype) and column.dtype.ordered:
        column = column.cat.codes.where(column.notna())
    elif column.dtype.kind == "m":
        column = column.dt.total_seconds() / 86_400
    elif column.dtype.kind not in "biuf":
        raise DataError(
            f"`{name}` must hold numbers, durations or ordered categories, not {column.dtype}."
        )
    return column.to_numpy(dtype=float, na_value=np.nan)


def _complete(values: Any, name: str, rows: int | None = None) -> np.ndarray:
    column = numbers(values, name, rows)
    if not len(column):
        raise DataError(f"`{name}` is empty.")
    if missing := np.count_nonzero(~np.isfinite(column)):
        raise DataError(f"`{name}` has {missing} missing or infinite values. Drop those rows.")
    return column


@dataclass(frozen=True)
class Observations:
    """The outcomes that a prediction is scored against."""

    response: Response
    weights: np.ndarray

    @classmethod
    def of(
        cls,
        y: Any,
        weights: Any = None,
        event: Any = None,
        entry: Any = None,
        discrete: bool = False,
    ) -> "Observations":
        value = _complete(y, "y")
        value = value if event is None else to_decimals(value)
        value, rows = to_whole(value) if discrete else value, len(value)
        weights = np.ones(rows) if weights is None else _complete(weights, "weights", rows)
        if weights.min() < 0 or weights.max() == 0:
            raise DataError("`weights` must be at least 0, and not all 0.")
        event = np.ones(rows) if event is None else _complete(event, "event", rows)
        if not np.isin(event, (0, 1)).all():
            raise DataError("`event` must be 1 or True for an event, and 0 or False for censoring.")
        if entry is not None:
            entry = to_decimals(_complete(entry, "entry", rows))
            if late := np.count_nonzero(entry >= value):
                raise DataError(f"`entry` must be before `y`, but is not in {late} rows.")
        if discrete and np.any((value < 0) | (value % 1 != 0)):
            raise DataError("For a discrete distribution `y` must hold 0, 1, 2, ...")
        seen = event == 1
        lower = value - (seen & discrete)
        return cls(Response(lower, np.where(seen, value, np.inf), entry, value, seen), weights)

    def mean(self, values: np.ndarray) -> Any:
        """Return the weighted mean over the last axis. Rows of weight 0 are left out."""
        used = self.weights > 0
        return np.average(values[..., used], axis=-1, weights=self.weights[used])


def as_distribution(prediction: Any, y: Any) -> tuple[Any, bool, Any]:
    """Return a prediction's distribution, whether it is discrete, and the outcomes on its scale."""
    if getattr(prediction, "levels", None) is not None:
        y = _positions(y, np.asarray(prediction.levels))
        prediction = Categorical.of(prediction)
    elif not hasattr(prediction, "logcdf"):
        prediction = _from_table(prediction, y)
    # The median is the one method that every distribution has and that shows its length.
    shape = np.shape(prediction.ppf(0.5))
    if shape not in ((), np.shape(y)[:1]):
        raise DataError(f"The prediction has shape {shape}, but `y` has shape {np.shape(y)}.")
    # A frozen scipy distribution has the methods of its kind on ``dist``.
    counts = hasattr(getattr(prediction, "dist", prediction), "pmf")
    return prediction, bool(getattr(prediction, "discrete", counts)), y


def category_numbers(y: Any) -> Any:
    """Return categories that are increasing numbers as those numbers, as a fit reads them."""
    categories = getattr(getattr(y, "dtype", None), "categories", None)
    if categories is None or categories.dtype.kind not in "biuf":
        return y
    return np.asarray(y, dtype=float) if categories.is_monotonic_increasing else y


def _positions(y: Any, levels: np.ndarray) -> np.ndarray:
    y = category_numbers(y)
    _check_categories(y, len(levels))
    values = _complete(y, "y")
    if not np.isin(values, levels).all():
        raise DataError(f"`y` must hold only the model's levels, {levels.tolist()}.")
    return np.searchsorted(levels, values)


def _check_categories(y: Any, count: int) -> None:
    categories = getattr(getattr(y, "dtype", None), "categories", range(count))
    if len(categories) != count:
        raise DataError(f"`y` has {len(categories)} categories, but the prediction has {count}.")


def _from_table(prediction: Any, y: Any) -> Categorical:
    if np.ndim(prediction) != 2:
        raise DataError(
            "This score needs a distribution, such as `results.distribution(newdata)` or a frozen "
            "scipy distribution, or a table of class probabilities."
        )
    table = np.asarray(prediction, dtype=float)
    if np.any(table < 0) or np.any(np.abs(table.sum(axis=1) - 1) > 1e-5):
        raise DataError("Each row of class probabilities must be at least 0 and sum to 1.")
    _check_categories(y, table.shape[1])
    if np.any(numbers(y, "y") >= table.shape[1]):
        raise DataError(
            f"`y` must be an ordered categorical or hold positions 0 to {table.shape[1] - 1}."
        )
    return Categorical(table)
