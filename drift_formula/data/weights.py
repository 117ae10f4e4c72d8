"""The three kinds of weights, and the signs that a column holds another kind."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from drift_formula.data.columns import describe, refuse_rows, to_numbers
from drift_formula.data.table import Table, has_column, raw_column
from drift_formula.exceptions import DataError
from drift_formula.formula.allowlist import columns_read
from drift_formula.formula.expressions import quote
from drift_formula.formula.models import MODELS, ModelSpec
from drift_formula.formula.options import Context
from drift_formula.formula.spec import Formula, TermSpec
from drift_formula.formula.term_kinds import KINDS

WEIGHT_TYPES = ("frequency", "sampling", "precision")
# Standard errors that are too small by this factor make a 95% interval cover 88%.
_MISLEADING = 1.25
_WITH_PRECISION = " or ".join(
    name for name, model in MODELS.items() if "precision" in model.accepts.weight_types
)
_REMEDY = (
    'For inverse variances, as in R\'s lm and lmer, pass weight_type="precision" to the model '
    f"{_WITH_PRECISION}. For survey or inverse-probability weights, pass "
    'weight_type="sampling", and give any groups to fit(groups=) in place of a random term.'
)
_OFFSET = next(kind for kind in KINDS.values() if kind.enters == "offset")


def check_weight_type(weight_type: str, weights: str | None, model: ModelSpec) -> None:
    """Refuse a kind of weights that has no meaning in this model."""
    accepted = model.accepts.weight_types
    if weight_type != "frequency" and accepted == ("frequency",):
        raise ValueError(f"{model.name} counts rows, and takes no weight_type={weight_type!r}.")
    if weight_type == "precision" and weights is None:
        raise ValueError('weight_type="precision" needs the column of weights, in weights=.')
    if weight_type not in accepted:
        raise ValueError(
            'weight_type="precision" divides the variance of a normal error by each weight, and '
            f"{model.name} has no such variance. Use the model {_WITH_PRECISION}. For the trials "
            "behind a proportion write Binomial(successes, trials), and for the exposure behind a "
            "count offset(log(exposure))."
        )


def precision_offset(name: str) -> TermSpec:
    """A variance of sigma^2 / w is an offset of -log(w) / 2 on log sigma."""
    expression = f"-log({quote(name)}) / 2"
    return TermSpec(f"{_OFFSET.name}({expression})", _OFFSET.name, (expression,))


def unweighted_rows(frame: pd.DataFrame, name: str | None) -> np.ndarray:
    """Marks the rows whose weight is 0 or missing. Text is refused later."""
    if name is not None and has_column(frame, name):
        series = raw_column(frame, name)
        if (column := describe(series, as_factor=False)[0]).kind in ("number", "bool"):
            return ~(np.abs(to_numbers(series, column)) > 0)
    return np.zeros(len(frame), dtype=bool)


def ignored_cells(
    formula: Formula, frame: pd.DataFrame, context: Context, weights: str | None, time: str | None
) -> dict[str, np.ndarray]:
    """For `Table.ignored`: a row without weight may hold any code. It still supplies lags."""
    if not (rows := unweighted_rows(frame, weights)).any():
        return {}
    names = [str(name) for name in (*frame.columns, *frame.index.names)]
    lagged = columns_read(names, context, *(s.arguments[0] for s in formula.special if s.lags))
    return {name: rows for name in names if name not in (weights, time, *lagged)}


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
