"""The option ``given``: a value that each row is known to exceed."""

from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from drift_formula.data import Dataset, Encoder
from drift_formula.data.columns import refuse_rows
from drift_formula.data.table import has_column, not_found, raw_column
from drift_formula.engine.device import real
from drift_formula.exceptions import DataError
from drift_formula.families.catalogue import family_of
from drift_formula.families.distribution import PredictiveDistribution
from drift_formula.families.hazards.distribution import Given
from drift_formula.predict.distribution import row_chunks


def known_to_exceed(
    encoder: Encoder, frame: pd.DataFrame, rows: Dataset, given: Any, which: str
) -> tuple[Dataset, Tensor]:
    """The rows that have such a value, and the values as (1, rows)."""
    if which in (*encoder.parts, "proportion"):
        raise ValueError(f"The {which} does not depend on given=. Leave one of them out.")
    if not family_of(encoder.model).predicts("survival"):
        raise ValueError(
            f"given= needs the chance of no event of any cause, which {encoder.model.name} does "
            "not model. Fit a hazard for each cause, with coxph or cox."
        )
    if isinstance(given, str) and has_column(frame, given):
        given = raw_column(frame, given)
    elif isinstance(given, str) and not encoder.response_levels:
        raise DataError(f"given= takes a number or a column. {not_found(frame, given)}")
    if isinstance(given, pd.Series) and not given.index.equals(frame.index):
        raise DataError("given= is a Series whose index is not that of the rows. Make it a column.")
    if np.ndim(given) and len(given) != len(frame):
        raise DataError(f"given= has {len(given):,} values for {len(frame):,} rows.")
    series = pd.Series(given).reset_index(drop=True)
    values, known = np.full(len(series), np.nan), series.notna().to_numpy()
    if known.any():
        values[known] = encoder.response_values(series[known], "given")
    start = np.broadcast_to(values, len(frame))[rows.kept]
    return rows.take(np.flatnonzero(~np.isnan(start))), real(start[~np.isnan(start)])[None]


def past(
    conditional: PredictiveDistribution, start: Tensor, rows: Dataset
) -> PredictiveDistribution:
    """The distributions of rows that exceed ``start``, which must be possible."""
    impossible = np.zeros(len(rows.index), dtype=bool)
    for chunk in row_chunks(conditional, 1):
        impossible[rows.kept[chunk]] = conditional.take(chunk).logsf(start[:, chunk])[0] < -700
    refuse_rows(rows.index, impossible, "The fit leaves no chance of exceeding given=")
    return Given.of(conditional, start)
