"""Encode new data exactly as the training data was encoded."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from drift_formula.data.columns import describe, from_numbers, level_name, to_numbers, typed_days
from drift_formula.data.dataset import Arrays, Dataset, Factor
from drift_formula.data.history import SeriesEnd, series_codes, with_lags
from drift_formula.data.model_frame import ModelFrame
from drift_formula.data.model_matrix import (
    LEVEL_MODES,
    FactorCoding,
    LinearTerm,
    encode_block,
    level_codes,
    warn_of_new_levels,
)
from drift_formula.data.response import ResponseReader, fitted_name
from drift_formula.data.rounding import to_whole
from drift_formula.data.scaling import Scaling
from drift_formula.data.selection import Selection, needed_columns, select_rows
from drift_formula.data.series import time_order
from drift_formula.data.specification import Specification
from drift_formula.data.table import States, Table, as_frame, has_column, raw_column
from drift_formula.data.weights import read_weights
from drift_formula.exceptions import DataError, FormulaError
from drift_formula.formula.expressions import bare_name
from drift_formula.formula.spec import TermSpec, lag_terms
from drift_formula.formula.spelling import listing, quoted, suggest

T = TypeVar("T")
_FACTOR_KINDS = ("factor", "indicator")
Terms = dict[str, tuple[LinearTerm, ...]]


@dataclass(frozen=True)
class Encoder(Specification):
    """Converts tables to the `Dataset` of one fitted model.

    Attributes
    ----------
    states : dict
        What stateful transforms, such as ``center(x)``, learnt from the training rows.
    factors : dict of str to FactorCoding
    variables : dict of str to str
        The kind of each argument of a special term: ``number``, ``factor``, ``array``, or
        ``indicator`` of the second of two levels.
    linear : dict
        The linear terms of each parameter, and the random slopes of each random term.
    tail : SeriesEnd or None
        The last values of any lagged series. The encoder holds no other training rows.
    scaling : Scaling or None
        How the response and its lags are measured against the recent values of their series.
    notes : tuple of str
        Notes for the summary on what was done to the data.
    references : dict of str to str
        For each parameter, a description of the point at which its terms are centred.
    incomplete : tuple of str
        The columns that had missing values in the training rows, with ``missing="keep"``.
    """

    states: States
    factors: dict[str, FactorCoding]
    variables: dict[str, str]
    linear: Terms
    tail: SeriesEnd | None
    notes: tuple[str, ...] = ()
    references: dict[str, str] = field(default_factory=dict)
    incomplete: tuple[str, ...] = ()
    scaling: Scaling | None = None

    @property
    def response_levels(self) -> tuple[str, ...]:
        """The levels of an ordinal or binary response, lowest first."""
        return self.coding.levels

    @property
    def censored(self) -> bool:
        """Whether the response is ``Surv``, ``Causes`` or ``Interval``."""
        return self.formula.response.censored

    @property
    def trial_columns(self) -> tuple[str, ...]:
        """The columns that give the trials of ``Binomial``."""
        trials = self.formula.response.trials
        return self.reads(trials) if trials else ()

    @property
    def inputs(self) -> tuple[str, ...]:
        """Every column that the model uses, including the response, weights and time."""
        return tuple(self.schema)

    @property
    def causes(self) -> tuple[str, ...]:
        """The competing risks whose cumulative incidence the model predicts."""
        return (self.coding.causes or ()) if self.model.cause is None else (self.model.cause,)

    @property
    def by_cause(self) -> bool:
        """Whether the model consists of a cause-specific fit for each competing risk."""
        return self.formula.response.competing and self.model.cause is None

    def of_cause(self, cause: str) -> "Encoder":
        return replace(self, model=replace(self.model, cause=cause))

    def encode(self, frame: Any, response: bool = False) -> Dataset:
        """Encode new rows, with their response if asked. Those that cannot be used are dropped."""
        if response:
            return self._with_trials(self.table(as_frame(frame), self.states), self.special, True)
        return self._read(frame, lambda table: self._with_trials(table, self.special, False))

    def in_new_groups(self, frame: Any) -> Dataset:
        """Encode new rows as members of new groups. The grouping columns are not needed."""
        others = [spec for spec in self.special if not spec.traits.random]
        rows = self._read(frame, lambda table: self._with_trials(table, others, False))
        for expression in (spec.arguments[0] for spec in self.special if spec.traits.random):
            rows.variables[expression] = Factor(
                np.full(len(rows), -1), self.factors[expression].levels
            )
        return rows

    def encode_term(self, part: str, label: str, frame: Any, per_unit: bool = False) -> Dataset:
        """Encode the variables of one term, from a frame that needs only that term's columns.

        With ``per_unit``, a numeric ``by=`` variable is not read, and is set to 1.
        """
        self.columns(part, label)
        special = [s for s in self.parts[part].with_selected([label]).special if s.label == label]
        linear = {name: tuple[LinearTerm, ...]() for name in self.linear}
        linear[part] = tuple(term for term in self.linear[part] if term.label == label)
        ones = [str(spec.by) for spec in special if per_unit and spec.numeric_by]
        special = [replace(spec, by=None) if ones else spec for spec in special]
        rows = self._read(frame, lambda table: self._encode(table, special, linear, False))
        return replace(rows, variables=rows.variables | dict.fromkeys(ones, np.ones(len(rows))))

    def encode_without_lags(self, frame: pd.DataFrame) -> Dataset:
        """Encode rows that have no history, and leave their lags to the caller."""
        special = [replace(spec, lag_inputs=()) for spec in self.special if not spec.lags]
        return self._with_trials(self._table(frame), special, False)

    @property
    def row_inputs(self) -> tuple[str, ...]:
        """The columns that the terms read in the row itself."""
        return self._inputs(self.special, self.linear)

    @property
    def history_length(self) -> int:
        """The number of earlier rows that the prediction of a row can read."""
        return self.scaling.window if self.scaling else self.longest_lag

    def time_order(self, frame: Any, by_series: bool = True) -> np.ndarray:
        """Return the positions of the rows that have a time, earliest first, series by series."""
        frame = as_frame(frame)
        order = np.arange(len(frame))
        if self.time is not None:
            order = time_order(raw_column(frame, self.time), self.schema[self.time])
        if self.series is None:
            return order
        codes = series_codes(frame, self.series)[0][order]
        return order[
            np.argsort(codes if by_series else self.time_ranks(frame)[order], kind="stable")
        ]

    def time_ranks(self, frame: pd.DataFrame) -> np.ndarray:
        """Return the rank of each row's time, or -1. Without times, its position in its series."""
        if self.time is not None:
            times = to_numbers(raw_column(frame, self.time), self.schema[self.time])
            return pd.factorize(times, sort=True)[0]
        codes = series_codes(frame, self.series)[0]
        return pd.Series(codes).groupby(codes).cumcount().to_numpy()

    def columns(self, part: str, label: str) -> tuple[str, ...]:
        """Return the columns that a term uses. Raise if the part has no such term."""
        for term in self.parts[part].with_selected([label]).terms:
            if term.label == label:
                return self.reads(*term.expressions)
        labels = self.parts[part].labels
        raise FormulaError(
            f"The {part} part has no term {label!r}.{suggest(str(label), labels)} Its terms are "
            f"{listing(labels, 20) or 'none'}."
        )

    def column_kind(self, name: str) -> str:
        """Return a column's kind as in `Column`, except that a bool counts as a ``number``."""
        return self.schema[name].kind.replace("bool", "number")

    def column_values(self, frame: Any, name: str) -> np.ndarray | Factor:
        """Return a converted column. Missing numbers are NaN, and missing or new levels are -1."""
        values = self._read(frame, lambda table: table.column(name))
        levels = self.schema[name].levels
        return Factor(values.positions(levels), levels) if isinstance(values, Factor) else values

    def evaluate(self, expression: str, frame: Any) -> np.ndarray:
        """Evaluate one of the formula's numeric expressions. Its columns must be complete."""
        table = self._table(frame)
        return ModelFrame(table, np.arange(len(table))).numbers(expression)

    def restore(self, name: str, values: np.ndarray | Factor) -> pd.Series:
        """Invert `column_values`. A factor may also be given as its codes."""
        column = self.schema[name]
        if column.kind != "factor":
            return from_numbers(np.asarray(values), column).rename(name)
        factor = values if isinstance(values, Factor) else Factor(values, column.levels)
        codes = np.asarray(factor.codes, dtype=int)
        return Factor(codes, factor.levels, column.ordered).to_series().rename(name)

    def unseen(self, frame: Any) -> np.ndarray:
        """Mark the rows with a new level that `encode` rejects, in a covariate or the response."""
        table = self.table(as_frame(frame), self.states)
        unseen = np.zeros(len(table), dtype=bool)
        for expression in dict.fromkeys(self._closed_factors()):
            data = ModelFrame.complete(table, expression)
            unseen[data.kept[self.factors[expression].refuses(data.factor(expression))]] = True
        if self.response_levels and table.has(*self.formula.response.arguments):
            reader = ResponseReader(self.formula.response, table)
            levels = reader.read(self.model, self.coding).levels
            assert levels is not None
            unseen |= (levels.codes >= 0) & (levels.positions(self.response_levels) < 0)
        return unseen

    def row_weights(self, frame: pd.DataFrame) -> np.ndarray:
        """Return each row's weight: NaN where it is missing, and 1 without a column of weights.

        A row with a positive precision weight counts once.
        """
        if self.weights is None or not has_column(frame, self.weights):
            return np.ones(len(frame))
        weights = read_weights(self._table(frame), self.weights)
        return np.sign(weights) if self.precision else weights

    def count_lost(self, frame: pd.DataFrame, used: int) -> int:
        """Count the rows dropped for missing values, given the number that were ``used``."""
        series = series_codes(frame, self.series)[0].max(initial=0) + 1 if self.longest_lag else 0
        wanted = np.count_nonzero(self.row_weights(frame)) - series * self.longest_lag
        return max(int(wanted) - used, 0)

    def _closed_factors(self) -> Iterator[str]:
        """Yield the factors that cannot predict a new level: see `takes_new_levels`."""
        for terms in self.linear.values():
            for product in (product for term in terms for product in term.products):
                yield from (expression for expression, mode in product if mode in LEVEL_MODES)
        for spec in self.special:
            if not (self.takes_new_levels(spec) or spec.lags):
                yield from (x for x in spec.expressions if self.variables[x] in _FACTOR_KINDS)

    def response_values(self, at: Any, name: str = "at") -> np.ndarray:
        """Convert numbers, durations, dates or level names to floats on the scale of `Response`."""
        series = _flat(at)
        if levels := self.response_levels:
            names = [fitted_name(level_name(value), levels) for value in series]
            if others := [each for each in names if each not in levels]:
                raise DataError(
                    f"{name} has {quoted(others)}, but the levels of {self.formula.response.label} "
                    f"are {quoted(levels)}."
                )
            return np.array([levels.index(each) for each in names], dtype=float)
        column, arguments = describe(series, as_factor=False)[0], self.formula.response.arguments
        given = [self.schema.get(bare_name(argument) or "") for argument in arguments]
        dates = [each for each in given if each and each.kind == "date"]
        if column.kind == "date" and dates:
            return typed_days(series, dates[0])
        in_days = any(self.schema[n].in_days for n in self.reads(*arguments))
        if column.kind in ("factor", "date") or (
            column.kind == "duration" and (dates or not in_days)
        ):
            raise DataError(
                f"{name} must be numbers, in the units of {self.formula.response.label}."
            )
        values = to_numbers(series, column).copy()
        return to_whole(values) if self.model.outcome == "count" else values

    def _table(self, frame: Any) -> Table:
        return Table(as_frame(frame), self.schema, self.context, dict(self.states))

    def _read(self, frame: Any, read: Callable[[Table], T]) -> T:
        """Apply ``read`` to all rows. If that fails, try again without the rows of weight 0."""
        whole = self._table(frame)
        try:
            return read(whole)
        except DataError:
            if not (weighted := self.table(whole.frame, self.states)).ignored:
                raise
        return read(weighted)

    def _precision_offsets(self, data: ModelFrame, offset: TermSpec) -> np.ndarray:
        """Return the offsets on the scale. A missing or zero weight becomes the training median."""
        name, median = str(self.weights), self.states[offset.label]["median"]
        weights = np.full(len(data.kept), np.nan)
        if has_column(data.table.frame, name):
            weights = data.select(read_weights(data.table, name))
        return -np.log(np.where(weights > 0, weights, median)) / self.variance_power

    def _inputs(self, special: Sequence[TermSpec], linear: Terms) -> tuple[str, ...]:
        """Return the columns that these terms use in the row itself, which excludes lags."""
        return self.reads(*self._expressions(special, linear))

    def _expressions(self, special: Sequence[TermSpec], linear: Terms) -> list[str]:
        products = (p for terms in linear.values() for term in terms for p in term.products)
        expressions = [expression for product in products for expression, _ in product]
        return expressions + [x for spec in special if not spec.lags for x in spec.expressions]

    def _encode(
        self, table: Table, special: Sequence[TermSpec], linear: Terms, response: bool
    ) -> Dataset:
        lags = lag_terms(special)
        columns, clock = self._inputs(special, linear), self.tail.clock if self.tail else None
        if self.keeps_missing:
            columns = needed_columns(self, table, columns, special, self.incomplete)
        selection = select_rows(self, table, columns, lags, response, clock)
        data = ModelFrame(table, selection.kept, keeps_missing=self.keeps_missing)
        fixed = [spec for spec in special if not spec.traits.random]
        warn_of_new_levels(self._expressions(fixed, linear), data, self.factors)
        return self.assemble(data, selection, special, linear)

    def _with_trials(self, table: Table, special: Sequence[TermSpec], response: bool) -> Dataset:
        rows = self._encode(table, special, self.linear, response)
        trials = ResponseReader(self.formula.response, table).trials(self.model)
        return rows if trials is None else replace(rows, trials=trials[rows.kept])

    def assemble(
        self, data: ModelFrame, selection: Selection, special: Sequence[TermSpec], linear: Terms
    ) -> Dataset:
        """Build the `Dataset` of these terms, on rows that have been selected."""
        variables: dict[str, np.ndarray | Factor | Arrays] = {}
        for spec in (spec for spec in special if not spec.lags):
            for expression in spec.expressions:
                variables[expression] = self._variable(
                    expression, data, self.takes_new_levels(spec)
                )
        if offset := self.precision:
            variables[offset.arguments[0]] = self._precision_offsets(data, offset)
        blocks = {
            part: tuple(encode_block(term, data, self.factors) for term in terms)
            for part, terms in linear.items()
        }
        response = trials = None
        if selection.outcome is not None:
            reader = ResponseReader(self.formula.response, data.table)
            response = reader.bounds(selection.outcome, data, self.model, self.coding)
            if selection.outcome.trials is not None:
                trials = selection.outcome.trials[selection.kept]
        index, kept = data.table.frame.index, selection.kept
        rows = Dataset(index, kept, selection.weights, variables, blocks, response, trials)
        history, lags = selection.history, lag_terms(special)
        return with_lags(rows, history, lags, self.scaling) if history else rows

    def _variable(
        self, expression: str, data: ModelFrame, new_levels: bool
    ) -> np.ndarray | Factor | Arrays:
        if name := self.array_column(expression):
            return data.table.arrays(name)[data.kept]
        if self.variables[expression] == "number":
            return data.numbers(expression)
        coding = self.factors[expression]
        if new_levels:
            return Factor(data.factor(expression).positions(coding.levels), coding.levels)
        codes = level_codes(expression, data, coding)
        if self.variables[expression] == "factor":
            return Factor(codes, coding.levels)
        missing = data.missing_rows(expression) if data.keeps_missing else False
        return np.where((codes < 0) | missing, np.nan, codes)


def _flat(at: Any) -> pd.Series:
    """Convert one value, or a flat list of values, to a Series."""
    if isinstance(at, np.ndarray) and at.ndim == 1 and at.dtype != object:
        return pd.Series(at, name="at")
    is_list = pd.api.types.is_list_like
    values = list(at) if is_list(at) else [at[()] if isinstance(at, np.ndarray) else at]
    if isinstance(at, Mapping | pd.DataFrame | set) or any(map(is_list, values)):
        raise DataError("at must be one value or a flat list of values.")
    return pd.Series(values, name="at")
