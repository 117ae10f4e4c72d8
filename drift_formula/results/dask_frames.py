"""Applying a method of the results to each partition of a Dask frame."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any
from uuid import uuid4

import numpy as np
import pandas as pd

from drift_formula.data import Encoder
from drift_formula.engine.row_sum import BATCH
from drift_formula.exceptions import DataError
from drift_formula.limits import check_predictions
from drift_formula.parallel import forwarded_warnings


@dataclass(frozen=True)
class _Job:
    """The task for one partition. ``width`` is the number of columns that it returns."""

    method: Callable[..., Any]
    options: dict[str, Any]
    columns: list[Any]
    width: int
    token: str = field(default_factory=lambda: uuid4().hex)

    def __call__(self, frame: pd.DataFrame, partition_info: Any = None) -> Any:
        check_predictions(len(frame), self.width)
        frame = frame[self.columns]
        number, starts = (partition_info or {}).get("number", 0), range(0, len(frame) or 1, BATCH)
        with forwarded_warnings():
            return pd.concat(self._answer(frame.iloc[at : at + BATCH], number, at) for at in starts)

    def _answer(self, rows: pd.DataFrame, number: int, start: int) -> Any:
        options = dict(self.options)
        # With one seed, all partitions would get the same random numbers.
        if "seed" in options:
            random = np.random.default_rng([options["seed"], number, start])
            options["seed"] = random.integers(2**62)
        try:
            return self.method(newdata=rows, **options)
        except DataError as error:
            counted = f", counting from its row {start + 1:,}" if start else ""
            raise DataError(f"In partition {number}, as Dask read it{counted}: {error}") from None

    def __dask_tokenize__(self) -> str:
        """Identify the task, for which Dask would otherwise hash the whole model."""
        return self.token


def lazily(
    method: Callable[..., Any], encoder: Encoder, frame: Any, options: dict[str, Any]
) -> Any:
    """Return the method's result as a Dask collection with the frame's index and partitions."""
    from dask.dataframe.dispatch import make_meta

    if lagged := [spec.label for spec in encoder.lag_terms]:
        raise DataError(
            f"{method.__name__}() cannot take a Dask frame, as {lagged[0]} reads the rows of other "
            "partitions. Call its compute() first."
        )
    wanted = {*encoder.inputs, *(value for value in options.values() if isinstance(value, str))}
    columns = [column for column in frame.columns if str(column) in wanted]
    meta = method(newdata=make_meta(frame)[columns], **options)
    # The fewer columns an expression reads, the more Parquet files Dask merges into a partition,
    # yet it pairs partitions by position. A step that needs every column makes all expressions
    # share one reading of the files.
    whole = frame.map_partitions(_unchanged, meta=make_meta(frame), enforce_metadata=False)
    job = _Job(method, options, columns, pd.DataFrame(meta).shape[1])
    return whole.map_partitions(job, meta=meta, token=method.__name__)


def _unchanged(frame: pd.DataFrame) -> pd.DataFrame:
    return frame
