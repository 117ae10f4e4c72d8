"""What is decided once, from the whole frame, and then holds for every fold and group."""

import ast
import collections
import dataclasses
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import pandas as pd

from drift_formula import limits
from drift_formula.data.array_columns import describe_any
from drift_formula.data.candidates import with_candidates
from drift_formula.data.columns import Column
from drift_formula.data.dataset import Factor
from drift_formula.data.dot_terms import Dots
from drift_formula.data.evaluate import ModelFrame
from drift_formula.data.powers import centre_powers
from drift_formula.data.response import ResponseCoding, ResponseReader
from drift_formula.data.shares import with_trials
from drift_formula.data.table import States, Table, has_column, not_found, raw_column
from drift_formula.data.text import appearance
from drift_formula.data.weights import (
    WEIGHT_TYPES,
    check_weight_type,
    ignored_cells,
    precision_offset,
    unweighted_rows,
)
from drift_formula.exceptions import DataError, DataWarning, FormulaError, warn
from drift_formula.formula.allowlist import columns_read, names_read
from drift_formula.formula.coding import CONTRASTS
from drift_formula.formula.expressions import (
    bare_name,
    combined,
    display,
    factor_source,
    function_name,
    parse_expression,
    quote,
    walk_names,
)
from drift_formula.formula.models import MODELS, ModelSpec
from drift_formula.formula.options import Context
from drift_formula.formula.parser import parse
from drift_formula.formula.restrictions import check_terms, model_for
from drift_formula.formula.spec import Formula, Part, TermSpec
from drift_formula.formula.spelling import listing


@dataclass(frozen=True)
class Specification:
    """The formula with its model, the kind of each column it reads, and the response's coding.

    ``dotted`` are the columns that ``nb(.)``, ``s(.)`` or ``deep(.)`` took. ``missing`` is
    ``drop`` or ``keep``.
    """

    formula: Formula
    model: ModelSpec
    context: Context
    weights: str | None
    time: str | None
    schema: dict[str, Column]
    coding: ResponseCoding
    column_notes: tuple[str, ...]
    weight_type: str = dataclasses.field(default="frequency", kw_only=True)
    missing: str = dataclasses.field(default="drop", kw_only=True)
    dotted: tuple[str, ...] = dataclasses.field(default=(), kw_only=True)

    @property
    def sampled(self) -> bool:
        """Whether the rows are a weighted sample, whose errors follow from its design."""
        return self.weight_type == "sampling"

    @property
    def precision(self) -> TermSpec | None:
        """The offset on log sigma by which precision weights act, if the model has them."""
        return precision_offset(str(self.weights)) if self.weight_type == "precision" else None

    @property
    def keeps_missing(self) -> bool:
        return self.missing == "keep"

    @property
    def parts(self) -> dict[str, Part]:
        """The terms of each parameter of the model, with the offset of any precision weights."""
        parts = {each.name: self.formula.part(each.name) for each in self.model.parameters}
        if offset := self.precision:
            scale = parts["scale"]
            special, labels = (*scale.special, offset), (*scale.labels, offset.label)
            parts["scale"] = dataclasses.replace(scale, special=special, labels=labels)
        return parts

    @property
    def special(self) -> tuple[TermSpec, ...]:
        """The special terms of all parts."""
        return self.formula.special

    @property
    def longest_lag(self) -> int:
        """How many earlier rows a row needs."""
        return max((spec.lags or 0 for spec in self.special), default=0)

    @property
    def slopes(self) -> dict[str, Part]:
        """The linear terms within each random term, under that term's name in results."""
        return {
            spec.label if name == "location" else f"{name}:{spec.label}": Part(
                spec.slopes, intercept=spec.intercept
            )
            for name, part in self.parts.items()
            for spec in part.special
            if spec.slopes
        }

    def array_column(self, expression: str) -> str | None:
        """The column that an expression is, if that holds arrays."""
        name = bare_name(expression)
        return name if name in self.schema and self.schema[name].kind == "array" else None

    def takes_new_levels(self, spec: TermSpec) -> bool:
        """Whether a row can be predicted with a level of this term that the fit did not see."""
        return spec.traits.random or (spec.traits.stratifies and self.model.accepts.new_strata)

    def reads(self, *expressions: str) -> tuple[str, ...]:
        """The columns that these expressions read."""
        return columns_read(self.schema, self.context, *expressions)

    def table(self, frame: pd.DataFrame, states: States) -> Table:
        """A frame to fit or to score, of whose rows without weight nothing is read."""
        ignored = ignored_cells(self.formula, frame, self.context, self.weights, self.time)
        return Table(frame, self.schema, self.context, dict(states), ignored)


def specify(
    text: str,
    frame: pd.DataFrame,
    family: str | None = None,
    weights: str | None = None,
    time: str | None = None,
    context: Context | None = None,
    weight_type: str = "frequency",
    missing: str = "drop",
) -> tuple[Specification, Table]:
    """Check a formula against a frame. The table holds the columns cleaned on the way."""
    if weight_type not in WEIGHT_TYPES:
        raise ValueError(f"weight_type must be one of {WEIGHT_TYPES}, not {weight_type!r}.")
    if missing not in ("drop", "keep"):
        raise ValueError(f"missing must be 'drop' or 'keep', not {missing!r}.")
    if not (context is None or isinstance(context, Mapping)):
        raise FormulaError(f"context must be a dict of names, not a {type(context).__name__}.")
    context = {name: value for name, value in (context or {}).items() if isinstance(name, str)}
    for option, name in (("weights", weights), ("time", time)):
        if not (name is None or isinstance(name, str)):
            raise DataError(f"{option}= takes the name of a column, not a {type(name).__name__}.")
    others = [name for name in frame.columns if name not in (weights, time)]
    formula = parse(text, family, others, context)
    if not len(frame):
        raise DataError("The data has no rows.")
    # Where no row has weight, all are read, so that the refusal can say why none is left.
    unweighted = unweighted_rows(frame, weights)
    some = unweighted.any() and not unweighted.all()
    frequencies = weights if weight_type == "frequency" else None
    dots = Dots(frame[~unweighted] if some else frame, context, missing == "keep", frequencies)
    formula = dots.expand(formula)
    ignored = ignored_cells(formula, frame, context, weights, time) if some else {}
    unread = Table(frame, {}, context, ignored=ignored)
    table, notes = _read_schema(formula, unread, [weights, time])
    if (marked := _with_multipliers(formula, table)) != formula:  # whose columns are no factors
        formula, (table, notes) = marked, _read_schema(marked, unread, [weights, time])
    notes = (*dots.notes, *notes, *_multiplier_notes(formula, table))
    many = formula.model is not None and formula.model.accepts.many_strata
    free = [spec.arguments[0] for spec in formula.special if spec.traits.random]
    _check_columns(table, weights, time, table.reads(*free, *formula.location.strata * many))
    if not table.reads(*formula.response.outcomes):
        raise FormulaError(f"The response {formula.response.label} reads no column of the data.")
    if frequencies is not None and (counted := with_trials(formula, table, frequencies)):
        notes += (f"The weights in {weights} are read as the trials of {counted.response.label}.",)
        formula, weights = counted, None
    check_terms(formula, table.reads)
    for expression in dict.fromkeys(_expressions(formula)):
        if _may_name_level(expression):
            ModelFrame.complete(table, expression, strict=True).value(expression, True)
    reader = ResponseReader(formula.response, dataclasses.replace(table, states={}))
    model = model_for(formula, formula.model or reader.default_model())
    _check_dates(formula, model, table)
    used = {name for text in _expressions(formula) for name in walk_names(parse_expression(text))}
    used |= {str(spec.net) for spec in formula.special}
    parts, centred = {}, dict[str, None]()
    for name, part in formula.parts.items():
        part, said = centre_powers(_with_groups(part, formula, table), table)
        parts[name] = with_candidates(part, table, bool(dots.taken))
        centred |= dict.fromkeys(said)
    formula, notes = dataclasses.replace(formula, parts=parts), (*notes, *centred)
    # Only what the formula names is kept, so that a context of globals() still pickles.
    context = {name: value for name, value in context.items() if name in used}
    coding = reader.learn(model)
    if model.accepts.one_cause and coding.causes:
        model = dataclasses.replace(model, cause=model.cause or coding.causes[0])
    check_weight_type(weight_type, weights, model)
    if missing == "keep" and not model.accepts.missing_values:
        raise ValueError(f'{model.name} needs every value, and takes no missing="keep".')
    found = formula, model, context, weights, time, dict(table.schema), coding, notes
    return Specification(
        *found, weight_type=weight_type, missing=missing, dotted=tuple(dots.taken)
    ), table


def _expressions(formula: Formula) -> Iterator[str]:
    yield from formula.response.arguments
    for term in formula.terms:
        yield from term.inputs


def _may_name_level(expression: str) -> bool:
    nodes = ast.walk(parse_expression(expression))
    return any(isinstance(node, ast.Compare) or function_name(node) in CONTRASTS for node in nodes)


def _read_schema(
    formula: Formula, unread: Table, extra: list[str | None]
) -> tuple[Table, tuple[str, ...]]:
    """How each column is read. One that only ever groups rows is a factor, whatever it holds."""
    frame, context = unread.frame, unread.context
    uses: collections.Counter[str] = collections.Counter()
    grouping: collections.Counter[str | None] = collections.Counter()
    for expression in _expressions(formula):
        uses.update(names_read(parse_expression(expression), context))
        if (source := factor_source(expression)) != expression:
            grouping[bare_name(source)] += 1
        elif len(factors := combined(expression)) > 1:
            grouping.update(map(bare_name, factors))
    for spec in formula.special:
        grouping.update(map(bare_name, spec.grouping))
    for name in uses:
        if not has_column(frame, name) and name not in context:
            hint = f" For the model {name}, write y | x ~ {name}." if name in MODELS else ""
            raise FormulaError(not_found(frame, name) + hint)
    given = [name for name in extra if name is not None]
    networks = [spec for spec in formula.special if spec.traits.takes_arrays]
    as_inputs = collections.Counter(bare_name(x) for spec in networks for x in spec.arguments)
    schema, notes = {}, []
    for name in dict.fromkeys([*(name for name in uses if has_column(frame, name)), *given]):
        as_factor = uses[name] == grouping[name] and name not in given
        schema[name], note = describe_any(unread.series(name), as_factor)
        if schema[name].kind == "array" and (uses[name] > as_inputs[name] or name in given):
            raise DataError(
                f"Column {name!r} holds an array in each row, so it can only be an input of a "
                f"network, as in deep({quote(name)}). No other term takes arrays or lists."
            )
        if note and name in uses:
            notes.append(note)
    return Table(frame, schema, context, ignored=unread.ignored), tuple(notes)


def _check_columns(
    table: Table, weights: str | None, time: str | None, free: tuple[str, ...]
) -> None:
    """The levels of the ``free`` columns take no coefficients."""
    if weights is not None and table.schema[weights].kind not in ("number", "bool"):
        raise DataError(f"The weights column {weights!r} must hold numbers.")
    if time is not None and table.schema[time].kind == "factor":
        raise DataError(
            f"The time column {time!r} must hold numbers, dates or periods. Convert it with "
            "pd.to_datetime or pd.PeriodIndex."
        )
    for name, column in table.schema.items():
        if column.kind != "factor":
            continue
        series = raw_column(table.frame, name)
        if isinstance(series.dtype, pd.CategoricalDtype):
            continue
        _warn_of_rounded_levels(series)
        if len(series) > 2 * limits.MAX_COEFFICIENTS and name not in free:
            # An identifier shows in the first rows, long before all of them are read.
            head = series.iloc[: 10 * limits.MAX_COEFFICIENTS].astype(str).nunique()
            if head > 2 * limits.MAX_COEFFICIENTS:
                limits.check_coefficients(head, f"{name} (at least {head:,} levels)")
        values = table.column(name)
        assert isinstance(values, Factor)
        spellings = collections.defaultdict(list)
        for level in values.present():
            spellings[appearance(level)].append(repr(level))
        if alike := [" and ".join(each) for each in spellings.values() if len(each) > 1]:
            warn(
                f"Column {name!r} has levels that differ only in letter case, spacing or a full "
                f"stop, and are kept apart: {listing(alike, 3)}. Merge them, as with .str.lower(), "
                'or confirm that they differ with .astype("category").',
                DataWarning,
            )


def _warn_of_rounded_levels(series: pd.Series) -> None:
    """pandas reads a column of integers as float64 if one of them is missing."""
    if series.dtype.kind == "f" and series.abs().between(2**53, math.inf, "neither").any():
        warn(
            f"Column {series.name!r} holds floating-point numbers too large to be exact, so "
            'different levels may have been merged. Read it from its file with dtype="Int64".',
            DataWarning,
        )


def _check_dates(formula: Formula, model: ModelSpec, table: Table) -> None:
    """Dates all become days, so this is the last point at which their misuse shows."""
    response, schema = formula.response, table.schema
    times = response.arguments[:-1] if response.kind == "surv" else response.arguments
    for together in (times, *((expression,) for expression in _expressions(formula))):
        dates = [name for name in table.reads(*together) if schema[name].kind == "date"]
        zoned = {schema[name].zone is not None: name for name in dates}
        if len(zoned) == 2:
            raise DataError(
                f"{zoned[True]!r} has a time zone and {zoned[False]!r} has none, so they cannot be "
                "used together. Give it one with .dt.tz_localize."
            )
    columns = [name for name in map(bare_name, times) if name is not None and name in schema]
    dates = [name for name in columns if schema[name].kind == "date"]
    if dates and len(dates) < len(columns):
        raise DataError(f"{response.label} mixes the date {dates[0]!r} with a time that is none.")
    calendar = len(response.arguments) == 3 and model.accepts.calendar_times
    if dates and model.outcome == "positive" and not calendar:
        warn(
            f"{dates[-1]!r} is a date, so {model.name} counts time from 1970-01-01. For the time "
            "since each row's own start, subtract it, as in Surv(end - start, event).",
            DataWarning,
        )


def _with_multipliers(formula: Formula, table: Table) -> Formula:
    """Mark each ``by=`` that holds too many numbers to be levels."""

    def marked(spec: TermSpec) -> TermSpec:
        if spec.by is None or spec.numeric_by:
            return spec
        name = bare_name(spec.by)
        if name is not None and name in table.schema:
            values = table.series(name)
            numeric = values.dtype.kind in "iufMm" or table.schema[name].kind != "factor"
        else:
            data = ModelFrame.complete(table, spec.by)
            numeric = not isinstance(data.value(spec.by), Factor)
            values = pd.Series(data.numbers(spec.by) if numeric else [])
        many = numeric and values.nunique() > limits.MAX_NUMERIC_BY
        return dataclasses.replace(spec, numeric_by=many)

    parts = {
        name: dataclasses.replace(part, special=tuple(map(marked, part.special)))
        for name, part in formula.parts.items()
    }
    return dataclasses.replace(formula, parts=parts)


def _with_groups(part: Part, formula: Formula, table: Table) -> Part:
    """Add the main effects that terms imply, and keep a variable's two uses under two keys."""
    uses = [(x, spec.traits) for spec in formula.special for x in spec.arguments]
    as_number = {x for x, kind in uses if not (kind.groups or kind.lagged)}
    as_number |= {str(spec.by) for spec in formula.special if spec.numeric_by}
    in_flow = {x for x, kind in uses if kind.enters == "flow"}
    linear, labels, special = list(part.linear), list(part.labels), []
    for spec in part.special:
        added = None
        by = None if spec.numeric_by else spec.by
        if by and factor_source(by) not in map(factor_source, in_flow):
            added = _main_effect(spec, linear, table)
        elif spec.traits.varies and spec.arguments not in linear:
            added = spec.arguments[0]
        if added:
            linear.insert(sum(len(term) == 1 for term in linear), (added,))
            labels.insert(labels.index(spec.label), display(added))
        changes: dict[str, Any] = {}
        if by in as_number:
            changes["by"] = f"C({spec.by})"
        if spec.traits.groups:
            changes["arguments"] = tuple(f"C({x})" if x in as_number else x for x in spec.arguments)
        special.append(dataclasses.replace(spec, **changes))
    return Part(tuple(linear), tuple(special), tuple(labels), part.intercept)


def _multiplier_notes(formula: Formula, table: Table) -> Iterator[str]:
    for by in dict.fromkeys(str(spec.by) for spec in formula.special if spec.numeric_by):
        column = table.schema.get(bare_name(by) or "")
        if column and column.kind == "date":
            raise DataError(
                f"by={by} would multiply by a date, which has no zero. Write the days since one, "
                f'as in by={by} - "2020-01-01", or for levels by=C({by}).'
            )
        yield (
            f"by={by} is read as a number, whose coefficient the term gives. If it holds codes of "
            f"levels, write by=C({by})."
        )


def _main_effect(spec: TermSpec, linear: list[tuple[str, ...]], table: Table) -> str | None:
    """The term that gives each level of ``by`` its own mean, unless one is there already."""
    by = str(spec.by)
    data = ModelFrame.complete(table, by)
    name, value = bare_name(by), data.value(by)
    numeric = not isinstance(value, Factor)
    if name is not None and name in table.schema:
        numeric |= raw_column(table.frame, name).dtype.kind in "iufMm"
    count = len(value.levels) if isinstance(value, Factor) else len(pd.unique(data.numbers(by)))
    main = [term[0] for term in linear if len(term) == 1]
    if any(factor_source(item) == factor_source(by) and item != by for item in main):
        return None
    if by in main and (isinstance(value, Factor) or count <= 2):
        return None
    return f"C({by})" if numeric else by
