"""Averages or contrasts as they are reported, and as they are pooled over imputations."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from drift_formula.data import Encoder
from drift_formula.engine.device import real
from drift_formula.exceptions import DataError
from drift_formula.inference.coefficients import critical_value, two_sided
from drift_formula.inference.multiplicity import LargestDeviate
from drift_formula.predict.quantities import as_levels, bounded_interval, normal_interval

_COLUMNS = ["estimate", "se", "lower", "upper"]


def crossed(*frames: pd.DataFrame) -> pd.DataFrame:
    """Return each combination of the frames' rows, with the last frame varying fastest."""
    places = np.indices([len(frame) for frame in frames]).reshape(len(frames), -1)
    parts = (x.iloc[rows].reset_index(drop=True) for x, rows in zip(frames, places, strict=True))
    return pd.concat(parts, axis="columns")


@dataclass(frozen=True)
class AverageTable:
    """Estimates with their standard errors and degrees of freedom, one for each row of ``keys``.

    Attributes
    ----------
    limits : Tensor
        The range of possible values, as (2, rows).
    interval : Tensor
        The confidence intervals that do not follow from the standard errors, and elsewhere NaN.
    reasons : list of str
        Why each is a plain average although a correction was asked for, or an empty string.
    kind : str
        ``average``, ``difference``, or ``ratio`` if the values are the logs of ratios.
    levels : Encoder, optional
        The encoder whose response levels the values are the positions of.
    pairs : int
        The number of levels, if the intervals are to hold for all of their pairs at once.
    covariance : Tensor, optional
        That of all the estimates, if the intervals are to hold for all of them at once.
    """

    keys: pd.DataFrame
    values: Tensor
    standard_errors: Tensor
    df: Tensor
    limits: Tensor
    interval: Tensor
    reasons: list[str]
    kind: str = "average"
    levels: Encoder | None = None
    pairs: int = 0
    covariance: Tensor | None = None

    def _tests(self, alpha: float) -> tuple[np.ndarray, np.ndarray]:
        """Return the critical values and the p-values."""
        values, errors, df = self.values, self.standard_errors, self.df.numpy()
        # A sandwich may give a standard error that is only rounding error, and so no test.
        statistics = (values / errors).where(errors > 1e-12 * values.abs(), math.nan).numpy()
        if self.covariance is not None:
            family = LargestDeviate.of(self.covariance)
        elif self.pairs > 2:
            family = LargestDeviate.of_pairs(self.pairs)
        else:
            return critical_value(alpha, df), two_sided(statistics, df)
        return family.critical_values(alpha, df), family.pvalues(statistics, df)

    def frame(self, alpha: float) -> pd.DataFrame:
        """Return the table for the user, with confidence intervals at the level ``1 - alpha``."""
        values, errors, (low, high) = self.values, self.standard_errors, self.limits
        critical, pvalues = self._tests(alpha)
        if self.kind == "average":
            interval = bounded_interval(values, real(critical) * errors, low, high)
        else:
            interval = normal_interval(values, real(critical) * errors)
        interval = interval.where(self.interval.isnan(), self.interval).clamp(low, high)
        if self.kind == "ratio":
            values, errors, interval = values.exp(), values.exp() * errors, interval.exp()
        # Rounding must not put an estimate outside its interval.
        found = values, errors, torch.minimum(interval[0], values), interval[1].maximum(values)
        columns: dict[str, Any] = dict(zip(_COLUMNS, map(Tensor.numpy, found), strict=True))
        for name in ("estimate", "lower", "upper") if self.levels else ():
            columns[name] = as_levels(self.levels, columns[name])  # type: ignore[arg-type]
        if self.kind != "average":
            columns["pvalue"] = pvalues
        if any(self.reasons):
            columns["note"] = [text and f"plain average: {text}" for text in self.reasons]
        names = [*self.keys, *columns]
        if twice := [name for name in dict.fromkeys(names) if names.count(name) > 1]:
            raise DataError(
                f"The result would have two columns named {twice[0]!r}. Copy the column under "
                "another name in newdata, and use that."
            )
        return pd.concat([self.keys, pd.DataFrame(columns)], axis="columns")
