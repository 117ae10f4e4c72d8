"""The two kinds of weights, and the signs that a column holds the other kind."""

from collections.abc import Iterator

import numpy as np

from drift_formula.data.columns import refuse_rows
from drift_formula.data.table import Table
from drift_formula.exceptions import DataError

WEIGHT_TYPES = ("frequency", "sampling")
# Standard errors that are too small by this factor make a 95% interval cover 88%.
_MISLEADING = 1.25
_REMEDY = 'For survey or inverse-probability weights, pass weight_type="sampling".'


def effective(weights: np.ndarray) -> np.ndarray:
    """Sampling weights that add up to Kish's effective number of rows.

    A mean then has the variance that it would have with so many rows, which smoothing relies on.
    """
    shares = weights / weights.max(initial=0)
    return shares * (shares.sum() / (shares @ shares)) if len(shares) else shares


def read_weights(table: Table, name: str) -> np.ndarray:
    """All rows of the column, with NaN where it is missing."""
    weights = np.asarray(table.column(name))
    for problem, bad in (("negative", weights < 0), ("infinite", weights == np.inf)):
        refuse_rows(table.frame.index, bad, f"The weights column {name!r} is {problem}")
    return weights


def refuse_shares(weights: np.ndarray, name: str | None) -> None:
    """Weights that add up to less than two rows leave nothing to estimate a spread from."""
    if weights.sum() < min(2, len(weights)):
        raise DataError(
            f"The weights in {name!r} add up to {weights.sum():.3g} over {len(weights):,} rows, "
            f"so they are not frequencies. {_REMEDY}"
        )


def weight_sums(weights: np.ndarray) -> np.ndarray:
    """Their number, their sum, that of their squares, and how many are fractions."""
    fractions = ~np.isclose(weights, weights.round(), rtol=1e-9, atol=1e-6)
    return np.array([len(weights), weights.sum(), weights @ weights, fractions.sum()])


def weight_cautions(sums: np.ndarray, name: str | None, clustered: bool) -> Iterator[str]:
    """Fractions are seldom frequencies, which matters if sampling weights give other errors.

    Those rest on Kish's effective number of rows. Clustered errors do not depend on the size of
    the weights, but smoothing and likelihood ratios still do.
    """
    count, total, squares, fractions = sums
    effective = count if clustered else total**2 / squares
    factor = np.sqrt(max(total / effective, effective / total))
    if factor > _MISLEADING and fractions:
        yield (
            f"The weights in {name!r} are not whole numbers. Unless they are frequencies, they "
            f"misstate the size of the sample, and so errors and tests. {_REMEDY}"
        )
