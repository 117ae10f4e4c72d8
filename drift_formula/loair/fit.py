"""Fit LoAIR to a sample: its design matrix, and what its results need without the training rows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from scipy import special

from drift_formula.data import Encoder, Sample
from drift_formula.data.dataset import Dataset
from drift_formula.exceptions import DataError, DataWarning, FormulaError, warn
from drift_formula.formula.spec import Formula
from drift_formula.loair.network import Settings
from drift_formula.loair.regression import VaryingCoefficients, adapt, least_squares

INTERCEPT = "Intercept"
# The step of the central difference, relative to the column's size. It is near the cube root of
# float64's precision, which balances truncation and rounding error.
_STEP = 1e-5


def check_formula(formula: Formula) -> None:
    """Raise if the formula is more than a linear regression."""
    if formula.response.kind != "plain":
        raise FormulaError(
            f"loair is least squares, so it cannot take the censored response "
            f"{formula.response.label}. Use drift() with a model such as lognormal."
        )
    for name, part in formula.parts.items():
        if part.labels and part is not formula.location:
            raise FormulaError(
                f"loair has no {name} part, so it cannot take {', '.join(part.labels)} after the "
                f"'|'. Use drift() with a model such as normal."
            )
    if formula.location.special:
        labels = ", ".join(term.label for term in formula.location.special)
        raise FormulaError(
            f"loair takes linear terms only, not {labels}. Its network already lets each "
            "coefficient vary, so list the variables themselves. For an offset, subtract it from "
            "the response: I(y - o) ~ x."
        )


def design_columns(encoder: Encoder, rows: Dataset) -> list[tuple[str, str]]:
    """Return the term and the name of each design column."""
    columns = [(block.label, name) for block in rows.linear["location"] for name in block.names]
    return [(INTERCEPT, INTERCEPT), *columns] if encoder.formula.location.intercept else columns


def design_matrix(encoder: Encoder, rows: Dataset, chosen: np.ndarray | None = None) -> np.ndarray:
    """Return the dense design matrix, or its ``chosen`` columns."""
    intercept = [np.ones((len(rows), 1))] if encoder.formula.location.intercept else []
    design = np.hstack(intercept + [block.dense() for block in rows.linear["location"]])
    return design if chosen is None or chosen.all() else design[:, chosen]


def raw_columns(encoder: Encoder, labels: Sequence[str]) -> list[str]:
    """Return the distinct data columns that these terms use."""
    names = (name for label in labels for name in encoder.columns("location", label))
    return list(dict.fromkeys(names))


def standard_deviations(sample: Sample) -> dict[str, float]:
    """Return the standard deviation of each numeric data column that the terms use."""
    encoder, deviations = sample.encoder, {}
    labels = [block.label for block in sample.rows.linear["location"] if block.numeric]
    for name in raw_columns(encoder, labels):
        values = encoder.column_values(sample.frame, name)
        if isinstance(values, np.ndarray):
            deviations[name] = float(np.nanstd(values[sample.rows.kept])) or 1.0
    return deviations


def chain_rule(
    encoder: Encoder,
    frame: pd.DataFrame,
    name: str,
    deviation: float,
    gradients: dict[str, np.ndarray],
) -> np.ndarray | None:
    """Return the derivative with respect to a data column, from those for each term's columns.

    formulaic's transforms have no derivatives, so the design matrix is differentiated by central
    differences. Return None for a number that is also used as a factor, which has no derivative.
    """
    values = np.asarray(encoder.column_values(frame, name))
    if encoder.column_kind(name) == "number":
        # A step in proportion to a small value stays within the domain of log and sqrt.
        step = _STEP * np.clip(np.abs(values), _STEP * deviation, deviation)
        step = np.maximum(step, 8 * np.spacing(np.abs(values)))
    else:
        step = np.full(len(values), 1.0)
    labels = [label for label in gradients if name in encoder.columns("location", label)]
    sides = []
    for sign in (1, -1):
        moved = frame.copy(deep=False)
        moved[name] = encoder.restore(name, values + sign * step).array
        if encoder.unseen(moved).any():
            return None
        change = np.zeros(len(frame))
        for label in labels:
            rows = encoder.encode_term("location", label, moved)
            (block,) = rows.linear["location"]
            change += (rows.spread(block.dense()) * gradients[label]).sum(axis=1)
        sides.append((change, np.asarray(encoder.column_values(moved, name))))
    (above, high), (below, low) = sides
    return (above - below) / (high - low)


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
    regression: VaryingCoefficients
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
