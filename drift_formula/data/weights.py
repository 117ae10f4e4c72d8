"""Read and validate frequency, sampling and precision weights."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from drift_formula.data.columns import describe, refuse_rows, to_numbers
from drift_formula.data.table import Table, has_column, raw_column
from drift_formula.exceptions import DataError
from drift_formula.formula.expressions import quote
from drift_formula.formula.functions import columns_read
from drift_formula.formula.models import MODELS, ModelSpec
from drift_formula.formula.spec import Formula, TermSpec, lag_terms
from drift_formula.formula.term_kinds import KINDS

WEIGHT_TYPES = ("frequency", "sampling", "precision")
# Standard errors that are too small by this factor make a 95% interval cover 88%.
_MISLEADING = 1.25
_WITH_PRECISION = " or ".join(
    name for name, model in MODELS.items() if "precision" in model.accepts.weight_types
)
_OTHER_WEIGHT_TYPES = (
    'For inverse variances, as in R\'s lm and lmer, pass weight_type="precision" to the model '
    f"{_WITH_PRECISION}. For survey or inverse-probability weights, pass "
    'weight_type="sampling", and give any groups to fit(groups=) in place of a random term.'
)
_OFFSET = next(kind for kind in KINDS.values() if kind.enters == "offset")


def check_weight_type(weight_type: str, weights: str | None, model: ModelSpec) -> None:
    """Raise if the model does not support this type of weights."""
    accepted = model.accepts.weight_types
    if weight_type != "frequency" and accepted == ("frequency",):
        raise ValueError(
            f"{model.name} supports only frequency weights, and takes no "
            f"weight_type={weight_type!r}."
        )
    if weight_type == "precision" and weights is None:
        raise ValueError('weight_type="precision" needs the column of weights, in weights=.')
    if weight_type not in accepted:
        raise ValueError(
            'weight_type="precision" divides a normal or gamma variance by each weight, and '
            f"{model.name} has no such variance. Use the model {_WITH_PRECISION}. For the trials "
            "behind a proportion write Binomial(successes, trials), and for the exposure behind a "
            "count offset(log(exposure))."
        )


def precision_offset(name: str, variance_power: int) -> TermSpec:
    """Return the offset on the log scale that divides the variance by the weights in a column."""
    expression = f"-log({quote(name)})"
    if variance_power > 1:
        expression += f" / {variance_power}"
    return TermSpec(f"{_OFFSET.name}({expression})", _OFFSET.name, (expression,))


def raw_weights(frame: pd.DataFrame, name: str | None) -> np.ndarray | None:
    """Return the weights before validation, or None if the frame has no such numeric column."""
    if name is not None and has_column(frame, name):
        series = raw_column(frame, name)
        if (column := describe(series, as_factor=False)[0]).kind in ("number", "bool"):
            return to_numbers(series, column)
    return None


def unweighted_rows(frame: pd.DataFrame, name: str | None) -> np.ndarray:
    """Return a mask of the rows whose weight is 0 or missing."""
    weights = raw_weights(frame, name)
    return np.zeros(len(frame), dtype=bool) if weights is None else ~(np.abs(weights) > 0)


def ignored_cells(
    formula: Formula, table: Table, unweighted: np.ndarray, *always_read: str | None
) -> dict[str, np.ndarray]:
    """Return `Table.ignored`, so that rows without weight may hold any value.

    They still supply lags, so lagged columns are read in full, as are those ``always_read``.
    """
    if not unweighted.any():
        return {}
    names = [str(name) for name in (*table.frame.columns, *table.frame.index.names)]
    series = (spec.arguments[0] for spec in lag_terms(formula.special))
    lagged = columns_read(names, table.context, *series)
    return {name: unweighted for name in names if name not in (*always_read, *lagged)}


def to_effective_size(weights: np.ndarray) -> np.ndarray:
    """Rescale sampling weights so that they sum to Kish's effective sample size.

    A weighted mean then has the variance of a mean of that many rows, which smoothing relies on.
    """
    shares = weights / weights.max(initial=0)
    return shares * (shares.sum() / (shares @ shares)) if len(shares) else shares


def read_weights(table: Table, name: str) -> np.ndarray:
    """Return the validated weights of all rows, with NaN where they are missing."""
    weights = np.asarray(table.column(name))
    advice = "Correct those weights, or set them to 0 to leave the rows out."
    for problem, bad in (("negative", weights < 0), ("infinite", weights == np.inf)):
        refuse_rows(table.frame.index, bad, f"The weights column {name!r} is {problem}", advice)
    return weights


def check_frequencies(weights: np.ndarray, name: str | None) -> None:
    """Raise if frequency weights sum to less than 2, too few to estimate a variance."""
    if weights.sum() < min(2, len(weights)):
        raise DataError(
            f"The weights in {name!r} add up to {weights.sum():.3g} over {len(weights):,} rows, "
            f"so they are not frequencies. {_OTHER_WEIGHT_TYPES}"
        )


def weight_sums(weights: np.ndarray) -> np.ndarray:
    """Return the weights' count, sum and sum of squares, and the number of non-integers."""
    inexact = weights[weights != weights.round()]
    fractions = ~np.isclose(inexact, inexact.round(), rtol=1e-9, atol=1e-6)
    return np.array([len(weights), weights.sum(), weights @ weights, fractions.sum()])


def weight_warnings(sums: np.ndarray, name: str | None, clustered: bool) -> Iterator[str]:
    """Yield a warning if frequency weights look like sampling or precision weights.

    It is given when some weights are not integers, and standard errors based on Kish's effective
    sample size would differ noticeably. Cluster-robust standard errors do not depend on the scale
    of the weights, but smoothing and likelihood-ratio tests still do.
    """
    count, total, squares, fractions = sums
    effective = count if clustered else total**2 / squares
    factor = np.sqrt(max(total / effective, effective / total))
    if factor > _MISLEADING and fractions:
        yield (
            f"The weights in {name!r} are not whole numbers. Unless they are frequencies, they "
            f"misstate the sample size, so standard errors and p-values will be wrong. "
            f"{_OTHER_WEIGHT_TYPES}"
        )
