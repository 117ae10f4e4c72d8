"""All that training learnt about the data, replayed on new rows."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from drift_formula.data.arrays import Arrays
from drift_formula.data.columns import describe, from_numbers, level_name, to_numbers, typed_days
from drift_formula.data.dataset import Dataset, Factor
from drift_formula.data.evaluate import MISSING_LEVEL, ModelFrame
from drift_formula.data.gaps import needed_columns
from drift_formula.data.model_matrix import (
    LEVEL_MODES,
    FactorCoding,
    LinearTerm,
    encode_block,
    level_codes,
)
from drift_formula.data.response import ResponseReader, fitted_name
from drift_formula.data.rounding import to_whole
from drift_formula.data.selection import Selection, select_rows
from drift_formula.data.series import SeriesEnd, lag_matrix, time_order
from drift_formula.data.specification import Specification
from drift_formula.data.table import States, Table, as_frame, has_column, raw_column
from drift_formula.data.weights import read_weights
from drift_formula.exceptions import DataError, DataWarning, FormulaError, warn
from drift_formula.formula.expressions import bare_name, display, factor_source
from drift_formula.formula.spec import TermSpec
from drift_formula.formula.spelling import listing, quoted, suggest

T = TypeVar("T")
_LEVELLED = ("factor", "indicator")
Terms = dict[str, tuple[LinearTerm, ...]]


@dataclass(frozen=True)
class Encoder(Specification):
    """Turns frames into the columns of one fitted model. It holds no training rows but ``tail``.

    ``variables`` says how each argument of a special term is delivered: as a ``number``, a
    ``factor``, an ``indicator`` of the second of two levels, or an ``array``. ``incomplete`` are
    the columns that some of the kept rows lacked.
    """

    states: States
    factors: dict[str, FactorCoding]
    variables: dict[str, str]
    linear: Terms
    tail: SeriesEnd | None
    notes: tuple[str, ...] = ()
    references: dict[str, str] | None = None
    incomplete: tuple[str, ...] = ()

    @property
    def response_levels(self) -> tuple[str, ...]:
        """The levels of an ordinal or binary response, lowest first."""
        return self.coding.levels

    @property
    def censored(self) -> bool:
        """Whether the response is ``Surv`` or ``Interval``."""
        return self.formula.response.censored

    @property
    def trial_columns(self) -> tuple[str, ...]:
        """The columns that give the trials of ``Binomial``."""
        trials = self.formula.response.trials
        return self.reads(trials) if trials else ()

    @property
    def inputs(self) -> tuple[str, ...]:
        """Every column that the model reads, with the response, weights and time."""
        return tuple(self.schema)

    @property
    def causes(self) -> tuple[str, ...]:
        """Those of ``Causes`` that the model gives an incidence for."""
        return (self.coding.causes or ()) if self.model.cause is None else (self.model.cause,)

    @property
    def by_cause(self) -> bool:
        """Whether the model is a fit for each cause."""
        return self.formula.response.competing and self.model.cause is None

    def of_cause(self, cause: str) -> "Encoder":
        return replace(self, model=replace(self.model, cause=cause))

    def encode(self, frame: Any, response: bool = False) -> Dataset:
        """New rows. Those that a missing value leaves without an answer are not ``kept``."""
        if response:
            return self._with_trials(self.table(as_frame(frame), self.states), self.special, True)
        return self._read(frame, lambda table: self._with_trials(table, self.special, False))

    def in_new_groups(self, frame: Any) -> Dataset:
        """New rows, each in a group that no random term has seen. They need no such columns."""
        others = [spec for spec in self.special if not spec.traits.random]
        rows = self._read(frame, lambda table: self._with_trials(table, others, False))
        for expression in (spec.arguments[0] for spec in self.special if spec.traits.random):
            rows.variables[expression] = Factor(
                np.full(len(rows), -1), self.factors[expression].levels
            )
        return rows

    def encode_term(self, part: str, label: str, frame: Any, per_unit: bool = False) -> Dataset:
        """One term's variables or block, from that term's columns alone.

        With ``per_unit``, a numeric ``by=`` is not read, and is 1 in every row.
        """
        self.columns(part, label)
        special = [s for s in self.parts[part].with_found([label]).special if s.label == label]
        linear = {name: tuple[LinearTerm, ...]() for name in self.linear}
        linear[part] = tuple(term for term in self.linear[part] if term.label == label)
        ones = [str(spec.by) for spec in special if per_unit and spec.numeric_by]
        special = [replace(spec, by=None) if ones else spec for spec in special]
        rows = self._read(frame, lambda table: self._encode(table, special, linear, False))
        return replace(rows, variables=rows.variables | dict.fromkeys(ones, np.ones(len(rows))))

    def encode_future(self, newdata: Any, steps: int) -> Dataset:
        """The rows after the training series, on ``tail.future_index(steps)``.

        Lags of the response are left to the caller, who simulates them. Lags of other series are
        in ``variables``, continued from the tail with ``newdata``.
        """
        if self.tail is None:
            raise FormulaError("Only a model with a lags(...) term can forecast.")
        for expression, values in self.tail.values.items():
            if np.isnan(values).any():
                raise DataError(
                    f"A forecast starts from the last {len(values)} values of {expression}, and "
                    "some are missing. Fill them, or end the series at its last complete stretch."
                )
        outcome = set(self.reads(*self.formula.response.outcomes))
        lags = [s for s in self.special if s.lags and not outcome & set(self.reads(*s.arguments))]
        special = [spec for spec in self.special if not spec.lags]
        needed = (*self._inputs(special, self.linear), *self.trial_columns)
        lagged = self.reads(*(spec.arguments[0] for spec in lags)) if steps > 1 else ()
        columns = list(dict.fromkeys((*needed, *lagged)))
        table = self._table(self._future_frame(newdata, steps, columns))
        for name in columns:
            # The last step's value of a lagged series is never read.
            if table.missing([name])[: steps - (name not in needed)].any():
                raise DataError(f"The future values of {name!r} in newdata include missing ones.")
        rows = self._with_trials(table, special, False)
        before = ModelFrame(table, np.arange(steps - 1))
        for spec in lags:
            past = self.tail.values[spec.arguments[0]]
            series = np.append(past, before.numbers(spec.arguments[0]) if steps > 1 else [])
            places = len(past) + np.arange(steps)
            rows.variables[spec.label] = lag_matrix(series, places, spec.lags or 0)
        return rows

    def _future_frame(self, newdata: Any, steps: int, needed: Sequence[str]) -> pd.DataFrame:
        assert self.tail is not None
        index = self.tail.future_index(steps)
        frame = pd.DataFrame(index=index) if newdata is None else as_frame(newdata)
        if absent := [name for name in needed if name != self.time and not has_column(frame, name)]:
            raise DataError(
                f"The forecast needs future values of {quoted(absent)}: pass newdata with a row "
                f"for each of the {steps} steps."
            )
        if len(frame) < steps:
            raise DataError(f"newdata has {len(frame)} row(s), but the forecast has {steps} steps.")
        frame = self.tail.next_rows(frame, steps)
        wanted = (*needed, *[str(self.weights)] * bool(self.precision))
        columns = {n: raw_column(frame, n).array for n in wanted if has_column(frame, n)}
        return pd.DataFrame(columns, index=index)

    def time_order(self, frame: Any) -> np.ndarray:
        """Row positions, earliest first. Rows without a time are left out."""
        frame = as_frame(frame)
        if self.time is None:
            return np.arange(len(frame))
        return time_order(raw_column(frame, self.time), self.schema[self.time])

    def columns(self, part: str, label: str) -> tuple[str, ...]:
        """The data columns that a term reads."""
        for term in self.parts[part].with_found([label]).terms:
            if term.label == label:
                return self.reads(*term.expressions)
        labels = self.parts[part].labels
        raise FormulaError(
            f"The {part} has no term {label!r}.{suggest(str(label), labels)} "
            f"Its terms are {listing(labels, 20) or 'none'}."
        )

    def column_kind(self, name: str) -> str:
        """``number`` (bools too), ``factor``, ``date`` or ``duration``."""
        return self.schema[name].kind.replace("bool", "number")

    def column_values(self, frame: Any, name: str) -> np.ndarray | Factor:
        """All rows of a column: NaN where missing, or -1 where missing or unseen. Dates in days."""
        values, levels = (
            self._read(frame, lambda table: table.column(name)),
            self.schema[name].levels,
        )
        return Factor(values.positions(levels), levels) if isinstance(values, Factor) else values

    def evaluate(self, expression: str, frame: Any) -> np.ndarray:
        """One of the formula's numeric expressions, on rows that have all its columns."""
        table = self._table(frame)
        return ModelFrame(table, np.arange(len(table))).numbers(expression)

    def restore(self, name: str, values: np.ndarray | Factor) -> pd.Series:
        """The inverse of ``column_values``. A factor may also be given as its codes."""
        column = self.schema[name]
        if column.kind != "factor":
            return from_numbers(np.asarray(values), column).rename(name)
        factor = values if isinstance(values, Factor) else Factor(values, column.levels)
        codes = np.asarray(factor.codes, dtype=int)
        return Factor(codes, factor.levels, column.ordered).to_series().rename(name)

    def unseen(self, frame: Any) -> np.ndarray:
        """The rows with a level that ``encode`` refuses, of the response too if it is there."""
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
        """How much each row counts: NaN where missing, and 1 without a column of weights.

        A row of any positive precision counts once.
        """
        if self.weights is None or not has_column(frame, self.weights):
            return np.ones(len(frame))
        weights = read_weights(self._table(frame), self.weights)
        return np.sign(weights) if self.precision else weights

    def count_lost(self, frame: pd.DataFrame, used: int) -> int:
        """The rows that lack a value. Those of weight 0 or that start a series are not lost."""
        return max(int(np.count_nonzero(self.row_weights(frame))) - self.longest_lag - used, 0)

    def _closed_factors(self) -> Iterator[str]:
        """The factors that cannot predict a new level: see `takes_new_levels`."""
        for terms in self.linear.values():
            for product in (product for term in terms for product in term.products):
                yield from (expression for expression, mode in product if mode in LEVEL_MODES)
        for spec in self.special:
            if not (self.takes_new_levels(spec) or spec.lags):
                yield from (x for x in spec.expressions if self.variables[x] in _LEVELLED)

    def response_values(self, at: Any, name: str = "at") -> np.ndarray:
        """Numbers, durations, dates or level names as floats on the scale of ``Response``."""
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

    def reference(self, part: str) -> str:
        """The point at which a part's terms are centred, in words."""
        return (self.references or {})[part]

    def _table(self, frame: Any) -> Table:
        return Table(as_frame(frame), self.schema, self.context, dict(self.states))

    def _read(self, frame: Any, read: Callable[[Table], T]) -> T:
        """Rows without weight are predicted too, unless they hold codes that cannot be read."""
        whole = self._table(frame)
        try:
            return read(whole)
        except DataError:
            if not (weighted := self.table(whole.frame, self.states)).ignored:
                raise
        return read(weighted)

    def _precision_offsets(self, data: ModelFrame, offset: TermSpec) -> np.ndarray:
        """A new row without a positive weight has the median weight of the training rows."""
        name, median = str(self.weights), self.states[offset.label]["median"]
        weights = np.full(len(data.kept), np.nan)
        if has_column(data.table.frame, name):
            weights = data.select(read_weights(data.table, name))
        return -np.log(np.where(weights > 0, weights, median)) / 2

    def _inputs(self, special: Sequence[TermSpec], linear: Terms) -> tuple[str, ...]:
        """The columns that a row itself needs for these terms."""
        return self.reads(*self._expressions(special, linear))

    def _expressions(self, special: Sequence[TermSpec], linear: Terms) -> list[str]:
        products = (p for terms in linear.values() for term in terms for p in term.products)
        expressions = [expression for product in products for expression, _ in product]
        return expressions + [x for spec in special if not spec.lags for x in spec.expressions]

    def _encode(
        self, table: Table, special: Sequence[TermSpec], linear: Terms, response: bool
    ) -> Dataset:
        lags = [spec for spec in special if spec.lags]
        columns, clock = self._inputs(special, linear), self.tail.clock if self.tail else None
        if self.keeps_missing:
            columns = needed_columns(self, table, columns, special, self.incomplete)
        selection = select_rows(self, table, columns, lags, response, clock)
        data = ModelFrame(table, selection.kept, gaps=self.keeps_missing)
        self._warn_of_new_levels(data, [s for s in special if not s.traits.random], linear)
        return self.assemble(data, selection, special, linear)

    def _warn_of_new_levels(
        self, data: ModelFrame, special: Sequence[TermSpec], linear: Terms
    ) -> None:
        found = {}
        for expression in dict.fromkeys(self._expressions(special, linear)):
            if (coding := self.factors.get(expression)) and not coding.closed:
                values = data.factor(expression)
                known = (*coding.levels, *[MISSING_LEVEL] * self.keeps_missing)
                if new := values[values.positions(known) < 0].present():
                    found[display(factor_source(expression))] = quoted(new, 3)
        if found:
            levels = listing([f"{name} ({new})" for name, new in found.items()], 5)
            warn(
                f"Levels that the fit did not see are predicted as an average level: {levels}.",
                DataWarning,
            )

    def _with_trials(self, table: Table, special: Sequence[TermSpec], response: bool) -> Dataset:
        rows = self._encode(table, special, self.linear, response)
        trials = ResponseReader(self.formula.response, table).trials()
        return rows if trials is None else replace(rows, trials=trials[rows.kept])

    def assemble(
        self, data: ModelFrame, selection: Selection, special: Sequence[TermSpec], linear: Terms
    ) -> Dataset:
        """The values of these terms on selected rows."""
        variables: dict[str, np.ndarray | Factor | Arrays] = {}
        for spec in special:
            if spec.lags and selection.history:
                variables[spec.label] = selection.history.matrix(spec, selection.kept)
                continue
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
        return Dataset(index, kept, selection.weights, variables, blocks, response, trials)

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
        return np.where(
            (codes < 0) | (data.lacking(expression) if data.gaps else False), np.nan, codes
        )


def _flat(at: Any) -> pd.Series:
    """One value, or a list of them, as a Series."""
    if isinstance(at, np.ndarray) and at.ndim == 1 and at.dtype != object:
        return pd.Series(at, name="at")
    is_list = pd.api.types.is_list_like
    values = list(at) if is_list(at) else [at[()] if isinstance(at, np.ndarray) else at]
    if isinstance(at, Mapping | pd.DataFrame | set) or any(map(is_list, values)):
        raise DataError("at must be one value or a flat list of values.")
    return pd.Series(values, name="at")
