"""Which rows of a table are usable, and why the others are not."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from drift_formula import limits
from drift_formula.data.evaluate import ModelFrame
from drift_formula.data.response import RawResponse, ResponseReader, uninformative
from drift_formula.data.series import (
    TimeAxis,
    lacks_history,
    lag_matrix,
    read_clock,
    warn_if_unsorted,
)
from drift_formula.data.specification import Specification
from drift_formula.data.table import Table, has_column, raw_column
from drift_formula.data.weights import effective, read_weights
from drift_formula.formula.spec import TermSpec

MISSING = "with missing values"
MISSING_LAGS = "whose lags include a missing value"


@dataclass(frozen=True)
class History:
    """Each lagged expression in time order, and each row's place in that order (-1 for none)."""

    series: dict[str, np.ndarray]
    places: np.ndarray
    clock: TimeAxis | None

    def matrix(self, spec: TermSpec, kept: np.ndarray) -> np.ndarray:
        """The lags of the kept rows, lag 1 first."""
        limits.check_cells(len(kept), spec.lags or 0, spec.label)
        return lag_matrix(self.series[spec.arguments[0]], self.places[kept], spec.lags or 0)


@dataclass(frozen=True)
class Selection:
    """The kept rows and their weights. ``dropped`` counts the others under their first reason."""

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
    """The rows that have these columns, the history of these lags and, if asked, a response."""
    reasons = {MISSING: table.missing(columns)}
    outcome = history = weights = None
    if lags:
        history = _history(specification, table, lags, clock)
        timed = history.places >= 0
        early = timed & (history.places < max(spec.lags or 0 for spec in lags))
        incomplete = np.zeros(len(table), dtype=bool)
        for spec in lags:
            broken = lacks_history(history.series[spec.arguments[0]], spec.lags or 0)
            incomplete[timed] |= broken[history.places[timed]]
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
    # Precision weights act through the scale, and each of their rows counts once.
    weights = np.ones(len(kept)) if weights is None or specification.precision else weights[kept]
    weights = effective(weights) if specification.sampled else weights
    return Selection(kept, weights, dropped, outcome, history)


def _history(
    specification: Specification, table: Table, lags: Sequence[TermSpec], clock: TimeAxis | None
) -> History:
    order = np.arange(len(table))
    if specification.time is not None:
        times = raw_column(table.frame, specification.time)
        order, clock = read_clock(times, specification.schema[specification.time], clock)
    else:
        warn_if_unsorted(table.frame.index)
    places = np.full(len(table), -1)
    places[order] = np.arange(len(order))
    series = {}
    for expression in dict.fromkeys(spec.arguments[0] for spec in lags):
        data = ModelFrame.complete(table, expression)
        series[expression] = data.with_gaps(data.numbers(expression))[order]
    return History(series, places, clock)
