"""Rubin's rules for tables of averages and contrasts."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from drift_formula.engine.device import real
from drift_formula.exceptions import DataError, recorded_warnings, warn
from drift_formula.fitted.model import FittedModel
from drift_formula.pooling.rubin import Pooled, total_covariance
from drift_formula.predict.average_table import AverageTable


def pooled_table(
    fits: Sequence[FittedModel],
    table: Callable[[FittedModel], AverageTable],
    complete_df: Callable[[np.ndarray], Any],
) -> AverageTable:
    """Pool the fits' tables. ``complete_df`` turns their degrees of freedom into one set."""
    with recorded_warnings() as warned:
        tables = [table(fit) for fit in fits]
    for category, message in dict.fromkeys(warned):
        warn(message, category)
    first = tables[0]
    if not all(each.keys.equals(first.keys) for each in tables):
        raise DataError(
            "The imputed data sets do not all have the same groups or values to compare. Give "
            "values=, or use by= with a column whose values occur in all of them."
        )
    values, errors, df = (
        np.array([getattr(each, name).numpy() for each in tables])
        for name in ("values", "standard_errors", "df")
    )
    if first.levels is not None:
        raise ValueError(
            "The quantiles of a categorical response are levels, and cannot be pooled. Ask for "
            '"probabilities" or "cdf".'
        )
    found = Pooled.of(first.keys.index, values, errors, complete_df(df))
    covariances = [each.covariance.numpy() for each in tables if each.covariance is not None]
    limits = torch.stack([each.limits for each in tables])
    return replace(
        first,
        values=real(found.values),
        standard_errors=real(found.standard_errors),
        df=real(found.df),
        limits=torch.stack([limits[:, 0].amin(0), limits[:, 1].amax(0)]),
        interval=_widest(tables).where(real(errors).isnan().any(0), math.nan),
        reasons=[max(each) for each in zip(*(t.reasons for t in tables), strict=True)],
        covariance=real(total_covariance(values, np.array(covariances))) if covariances else None,
    )


def _widest(tables: list[AverageTable]) -> torch.Tensor:
    """Return intervals that span those of the fits, for quantiles that have no standard error."""
    lower, upper = np.array([each.interval.numpy() for each in tables]).transpose(1, 0, 2)
    return real(np.array([np.fmin.reduce(lower), np.fmax.reduce(upper)]))
