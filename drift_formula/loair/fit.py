"""All that a LoAIR fit learnt, with no training rows, and the steps that learn it."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch

from drift_formula.data import Encoder, Sample
from drift_formula.data.dataset import Dataset
from drift_formula.exceptions import DataError
from drift_formula.loair.design import (
    INTERCEPT,
    chain_rule,
    design_columns,
    design_matrix,
    numeric_spreads,
    raw_columns,
)
from drift_formula.loair.estimate import LocalRegression, adapt
from drift_formula.loair.intervals import HeldOutErrors
from drift_formula.loair.least_squares import least_squares
from drift_formula.loair.spread import CoefficientSpread
from drift_formula.loair.training import Settings


@dataclass(frozen=True)
class LoairFit:
    """``columns`` names the whole design, and ``spreads`` has an entry per estimable column.

    ``deviations`` holds the standard deviation of each data column that has a slope.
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
        """The estimable columns."""
        return [spread.name for spread in self.spreads]

    def design(self, rows: Dataset) -> np.ndarray:
        """The estimable columns of these rows."""
        return design_matrix(self.encoder, rows, self.regression.ols.estimable)

    def by_column(self, values: np.ndarray) -> pd.Series:
        """Values of the estimable columns, on all the columns."""
        return pd.Series(values.copy(), self.names).reindex(self.columns)

    def slopes(self, frame: pd.DataFrame) -> pd.DataFrame:
        """Derivatives by the numeric data columns, on the frame's index."""
        rows = self.encoder.encode(frame)
        # An aliased column is not in the model, so the derivative by it is zero.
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
    """Least squares on all rows, then the network on all but the validation rows."""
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

    # Least squares did see the validation rows. Each pulled its own fitted value towards itself by
    # e h / (1 - h), which is put back. A row of leverage 1 has no such error: it alone fixes a
    # coefficient.
    _, validation = settings.split(len(rows))
    validation = validation[leverage[validation] < 1 - 1e-8]
    if not len(validation):
        raise DataError(
            "Each validation row is the only one to inform some coefficient, so loair cannot "
            "measure its error. Use more rows or fewer terms."
        )
    pull = (response - design @ ols.estimates)[validation] * (1 / (1 - leverage[validation]) - 1)
    held_out = HeldOutErrors.of((response - predictions)[validation] + pull, weights[validation])

    estimable = [column for column, kept in zip(columns, ols.estimable, strict=True) if kept]
    deviations, spreads = numeric_spreads(sample), []
    # The paper draws the intercept against its one feature. Of several, none has a better claim.
    lone = raw_columns(encoder, encoder.formula.location.labels) == [*deviations][:1]
    for position, (term, name) in enumerate(estimable):
        used = design[:, position] != 0
        along, values = design[used, position], coefficients[used, position]
        feature = name if np.ptp(along) else None
        if term == INTERCEPT and lone and len(estimable) > 1:
            along, feature = design[:, 1], estimable[1][1]
        elif term == INTERCEPT:
            along, feature = predictions, "prediction"
        spreads.append(CoefficientSpread.of(term, name, feature, along, values, weights[used]))
    names = tuple(name for _, name in columns)
    return LoairFit(encoder, settings, names, regression, held_out, tuple(spreads), deviations)
