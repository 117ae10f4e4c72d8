"""Select the usable rows of a table, and count the others by the reason for dropping them.

With ``missing="keep"``, a missing covariate becomes a level of its own, and its row is kept.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from drift_formula.data.columns import name_rows
from drift_formula.data.history import History
from drift_formula.data.model_frame import ModelFrame
from drift_formula.data.response import RawResponse, ResponseReader, uninformative
from drift_formula.data.series import TimeAxis
from drift_formula.data.specification import Specification
from drift_formula.data.table import Table, has_column
from drift_formula.data.weights import read_weights, to_effective_size
from drift_formula.exceptions import DataError, DataWarning, warn
from drift_formula.formula.spec import TermSpec
from drift_formula.formula.spelling import quoted

# Reasons for dropping rows, worded to follow "3 rows".

MISSING = "with missing values"
MISSING_LAGS = "whose lags include a missing value"


@dataclass(frozen=True)
class Selection:
    """The usable rows of a table.

    Attributes
    ----------
    kept, weights : ndarray
        The positions and weights of the usable rows.
    dropped : dict
        The number of dropped rows for each reason. A row counts under the first that applies.
    outcome, history
        The response and the lagged series on all rows, if they were asked for.
    """

    kept: np.ndarray
    weights: np.ndarray
    dropped: dict[str, int]
    outcome: RawResponse | None
    history: History | None


def select_rows(
    specification: Specification,
    table: Table,
    columns: Sequence[str],
    lags: Sequence[TermSpec],
    response: bool,
    clock: TimeAxis | None = None,
) -> Selection:
    """Select the rows that have these columns, these lags and, if asked for, a response."""
    reasons = {MISSING: table.missing(columns)}
    outcome = history = weights = None
    if lags:
        history = History.of(specification, table, [spec.arguments[0] for spec in lags], clock)
        timed, early = history.places >= 0, history.early(max(spec.lags or 0 for spec in lags))
        incomplete = np.any([history.incomplete(spec) for spec in lags], 0)
        reasons = {
            "at the start of the series, which only supplies lags": early,
            MISSING: reasons[MISSING] | ~timed,
            MISSING_LAGS: incomplete,
        }
    if response:
        reader = ResponseReader(specification.formula.response, table)
        outcome = reader.read(specification.model, specification.coding)
        reasons[MISSING] |= outcome.missing
        empty = (
            "censored at time 0 or without any bound" if outcome.trials is None else "of 0 trials"
        )
        reasons[empty] = uninformative(outcome, specification.model)
        if specification.weights is not None and has_column(table.frame, specification.weights):
            weights = read_weights(table, specification.weights)
            reasons[MISSING] = (reasons[MISSING] | np.isnan(weights)) & (weights != 0)
            reasons["of weight 0"] = weights == 0
    usable, dropped = np.ones(len(table), dtype=bool), {}
    for reason, marked in reasons.items():
        dropped[reason] = int(np.count_nonzero(marked & usable))
        usable &= ~marked
    kept = np.flatnonzero(usable)
    # Precision weights enter as an offset on the scale, so each of their rows counts once.
    weights = np.ones(len(kept)) if weights is None or specification.precision else weights[kept]
    weights = to_effective_size(weights) if specification.sampled else weights
    return Selection(kept, weights, dropped, outcome, history)


def _has_missing_level(specification: Specification, spec: TermSpec) -> bool:
    """Return whether a term can have a level for missing values.

    An offset has no coefficient for one, and rows without a matched set do not form a set.
    """
    if spec.traits.stratifies:
        return not specification.model.accepts.new_strata
    return spec.traits.enters != "offset"


def incomplete_columns(
    specification: Specification, data: ModelFrame, columns: Sequence[str]
) -> tuple[str, ...]:
    """Return the columns with missing training values. Raise if a term cannot accept them."""
    missing = {name: data.select(data.table.missing([name])) for name in columns}
    for name in (name for name, marked in missing.items() if marked.all()):
        raise DataError(f"Every value of {name!r} is missing. Remove it from the formula.")
    for spec in (s for s in specification.special if not _has_missing_level(specification, s)):
        for name in specification.reads(*spec.expressions):
            data.refuse(
                missing[name],
                f'{spec.label} can have no level for missing="keep", but {name!r} is missing',
                "Fill those rows, or drop them.",
            )
    return tuple(name for name, marked in missing.items() if marked.any())


def needed_columns(
    specification: Specification,
    table: Table,
    columns: Sequence[str],
    special: Sequence[TermSpec],
    incomplete: Sequence[str],
) -> tuple[str, ...]:
    """Return the columns without which a new row cannot be predicted.

    It warns of missing values in columns that were complete in the training rows.
    """
    # A stratum without training rows has no baseline, and baselines cannot be averaged.
    strict = (s for s in special if s.traits.stratifies or not _has_missing_level(specification, s))
    closed = specification.reads(*(x for spec in strict for x in spec.expressions))
    new = [name for name in columns if name not in incomplete and table.missing([name]).any()]
    needed = [name for name in new if name in closed]
    for names, answer in (
        (needed, "the prediction is NaN"),
        ([name for name in new if name not in needed], "those terms are taken at their average"),
    ):
        if names:
            rows = name_rows(table.frame.index, np.flatnonzero(table.missing(names)))
            warn(
                f"The fit saw no missing value in {quoted(names, 5)}, and so has no level for it. "
                f"For {rows} {answer}.",
                DataWarning,
            )
    return tuple(needed)
