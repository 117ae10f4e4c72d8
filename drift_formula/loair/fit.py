"""Fit LoAIR to a sample, and keep what its results need without the training rows."""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from scipy import special

from drift_formula.data import Encoder, Sample
from drift_formula.data.dataset import Dataset
from drift_formula.exceptions import DataError, DataWarning, warn
from drift_formula.loair.design import (
    INTERCEPT,
    chain_rule,
    design_columns,
    design_matrix,
    raw_columns,
    standard_deviations,
)
from drift_formula.loair.network import Settings
from drift_formula.loair.regression import LocalRegression, adapt, least_squares

# At most this many absolute errors are stored, evenly spaced in rank, to bound the size of a file.
_KEPT_ERRORS = 2000
# Bins on each axis of a coefficient's plot, which is about as many as its markers can resolve.

_BINS = 128
_QUANTILES = (0.05, 0.5, 0.95)


def _binned(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the index of each value's nearest point on an even grid, and that grid."""
    low, high = values.min(), values.max()
    positions = np.rint((values - low) / (high - low or 1) * (_BINS - 1))
    return positions.astype(np.intp), np.linspace(low, high, _BINS)


@dataclass(frozen=True)
class CoefficientSpread:
    """The distribution of one local coefficient over the training rows.

    Only rows where its design column is not zero count, since elsewhere the coefficient has no
    effect. ``points`` holds the centres of the occupied cells of a two-dimensional histogram of
    ``feature`` and the coefficient, and ``shares`` their weights. ``feature`` is None for an
    indicator, which is constant on those rows.
    """

    term: str
    name: str
    feature: str | None
    mean: float
    sd: float
    quantiles: np.ndarray
    points: np.ndarray
    shares: np.ndarray

    @classmethod
    def of(
        cls,
        term: str,
        name: str,
        feature: str | None,
        along: np.ndarray,
        values: np.ndarray,
        weights: np.ndarray,
    ) -> "CoefficientSpread":
        """Summarise a coefficient's ``values``. ``along`` holds the values of its feature."""
        weights = weights / weights.sum()
        mean, order = weights @ values, np.argsort(values)
        quantiles = values[order[np.searchsorted(np.cumsum(weights[order]), _QUANTILES)]]
        (columns, across), (lines, up) = _binned(along), _binned(values)
        shares = np.bincount(columns * _BINS + lines, weights)
        cells = np.flatnonzero(shares) if feature else np.arange(0)
        points = np.column_stack([across[cells // _BINS], up[cells % _BINS]])
        sd = float(np.sqrt(weights @ (values - mean) ** 2))
        return cls(term, name, feature, float(mean), sd, quantiles, points, shares[cells])


@dataclass(frozen=True)
class HeldOutErrors:
    """The errors on the validation rows, from which prediction intervals are computed.

    ``sizes`` are the sorted absolute errors, and ``ranks`` their cumulative frequency weights.
    """

    sizes: np.ndarray
    ranks: np.ndarray
    rmse: float

    @classmethod
    def of(cls, errors: np.ndarray, weights: np.ndarray) -> "HeldOutErrors":
        """Summarise errors that have these frequency weights."""
        order = np.argsort(np.abs(errors))
        kept = np.linspace(0, len(order) - 1, min(len(order), _KEPT_ERRORS)).round().astype(int)
        rmse = math.sqrt(np.average(errors**2, weights=weights))
        return cls(np.abs(errors)[order][kept], np.cumsum(weights[order])[kept], rmse)

    def half_width(self, alpha: float) -> float:
        """Return the split-conformal half-width: of m errors, that of rank (1 - alpha)(m + 1)."""
        if not 0 < alpha < 1:
            raise ValueError(f"alpha must lie between 0 and 1, not {alpha!r}.")
        count = self.ranks[-1]
        position = np.searchsorted(self.ranks, (1 - alpha) * (count + 1) - 1e-9)
        if position < len(self.sizes):
            return float(self.sizes[position])
        warn(
            f"A {100 * (1 - alpha):g}% prediction interval needs {math.ceil(1 / alpha - 1)} "
            f"validation rows and the fit had {count:g}, so this one assumes normal errors. "
            "Raise alpha or validation_split.",
            DataWarning,
        )
        return float(max(self.sizes[-1], self.rmse * special.stdtrit(count, 1 - alpha / 2)))


@dataclass(frozen=True)
class LoairFit:
    """A fitted LoAIR model. It holds no training rows.

    Attributes
    ----------
    columns : tuple of str
        The names of all design columns, including collinear ones.
    spreads : tuple of CoefficientSpread
        One for each estimable column.
    deviations : dict of str to float
        The standard deviation of each data column that has a local slope.
    """

    encoder: Encoder
    settings: Settings
    columns: tuple[str, ...]
    regression: LocalRegression
    held_out: HeldOutErrors
    spreads: tuple[CoefficientSpread, ...]
    deviations: dict[str, float]

    @property
    def names(self) -> list[str]:
        """The names of the estimable design columns."""
        return [spread.name for spread in self.spreads]

    def design(self, rows: Dataset) -> np.ndarray:
        """Return the estimable design columns of these rows."""
        return design_matrix(self.encoder, rows, self.regression.ols.estimable)

    def by_column(self, values: np.ndarray) -> pd.Series:
        """Return values of the estimable columns as a Series, with NaN for collinear ones."""
        return pd.Series(values.copy(), self.names).reindex(self.columns)

    def slopes(self, frame: pd.DataFrame) -> pd.DataFrame:
        """Return the derivatives of the prediction with respect to each numeric data column."""
        rows = self.encoder.encode(frame)
        # A collinear column is not in the model, so its derivative is zero.
        gradient = np.zeros((len(rows), len(self.columns)))
        gradient[:, self.regression.ols.estimable] = self.regression.gradient(self.design(rows))
        terms = np.array([term for term, _ in design_columns(self.encoder, rows)])
        by_term = {
            block.label: gradient[:, terms == block.label] for block in rows.linear["location"]
        }
        usable, slopes = frame.iloc[rows.kept], {}
        for name, deviation in self.deviations.items():
            slope = chain_rule(self.encoder, usable, name, deviation, by_term)
            if slope is not None:
                slopes[name] = rows.spread(slope)
        return pd.DataFrame(slopes, rows.index)


def fit_loair(
    sample: Sample, settings: Settings, device: torch.device, progress: bool | None
) -> LoairFit:
    """Fit OLS to all rows, then train the network on all but the validation rows."""
    encoder, rows = sample.encoder, sample.rows
    response, weights = rows.outcomes.value, rows.weights
    columns = design_columns(encoder, rows)
    settings.check_size(len(columns))
    design = design_matrix(encoder, rows)
    ols, leverage = least_squares(design, response, weights, encoder.formula.location.intercept)
    design = design if ols.estimable.all() else design[:, ols.estimable]
    regression = adapt(ols, design, response, weights, settings, device, progress)
    coefficients = regression.coefficients(design)
    predictions = np.einsum("ij,ij->i", design, coefficients)

    # OLS was fitted to the validation rows too, so their errors get the leave-one-out correction e
    # h / (1 - h). A row of leverage h = 1 has no leave-one-out error, because it alone determines a
    # coefficient.
    _, validation = settings.split(len(rows))
    validation = validation[leverage[validation] < 1 - 1e-8]
    if not len(validation):
        raise DataError(
            "Each validation row is the only one to inform some coefficient, so loair cannot "
            "estimate its prediction error. Use more rows or fewer terms."
        )
    correction = (response - design @ ols.estimates)[validation] * (
        1 / (1 - leverage[validation]) - 1
    )
    held_out = HeldOutErrors.of(
        (response - predictions)[validation] + correction, weights[validation]
    )

    estimable = [column for column, kept in zip(columns, ols.estimable, strict=True) if kept]
    deviations, spreads = standard_deviations(sample), []
    # With one feature, the intercept is plotted against it, as in the paper. With several, it is
    # plotted against the prediction.
    one_feature = raw_columns(encoder, encoder.formula.location.labels) == [*deviations][:1]
    for position, (term, name) in enumerate(estimable):
        used = design[:, position] != 0
        along, values = design[used, position], coefficients[used, position]
        feature = name if np.ptp(along) else None
        if term == INTERCEPT and one_feature and len(estimable) > 1:
            along, feature = design[:, 1], estimable[1][1]
        elif term == INTERCEPT:
            along, feature = predictions, "prediction"
        spreads.append(CoefficientSpread.of(term, name, feature, along, values, weights[used]))
    names = tuple(name for _, name in columns)
    return LoairFit(encoder, settings, names, regression, held_out, tuple(spreads), deviations)
