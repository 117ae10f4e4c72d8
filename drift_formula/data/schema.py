"""The types of the columns that a formula uses, and checks of their values."""

import ast
import collections
import math
import unicodedata
from dataclasses import replace

import pandas as pd

from drift_formula import limits
from drift_formula.data.dataset import Factor
from drift_formula.data.model_frame import ModelFrame
from drift_formula.data.table import Table, has_column, not_found, raw_column
from drift_formula.exceptions import DataError, DataWarning, FormulaError, warn
from drift_formula.formula.expressions import (
    bare_name,
    combined,
    factor_source,
    function_name,
    parse_expression,
    quote,
)
from drift_formula.formula.functions import CONTRASTS, names_read
from drift_formula.formula.models import MODELS, ModelSpec
from drift_formula.formula.spec import Formula
from drift_formula.formula.spelling import listing


def read_schema(
    formula: Formula, table: Table, extra: list[str | None], series: str | None = None
) -> tuple[Table, tuple[str, ...]]:
    """Return the table with the types of the formula's columns and the ``extra`` ones, and notes.

    A column that is only used to group rows is a factor, whatever it holds.
    """
    frame, context = table.frame, table.context
    uses: collections.Counter[str] = collections.Counter()
    grouping: collections.Counter[str | None] = collections.Counter()
    for expression in formula.expressions:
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
    labels = [] if series is None else [series]
    networks = [spec for spec in formula.special if spec.traits.takes_arrays]
    as_inputs = collections.Counter(bare_name(x) for spec in networks for x in spec.arguments)
    schema, notes = {}, []
    for name in dict.fromkeys(
        [*(name for name in uses if has_column(frame, name)), *given, *labels]
    ):
        as_factor = uses[name] == grouping[name] and name not in given
        schema[name], note = table.describe(name, as_factor)
        if schema[name].kind == "array" and (uses[name] > as_inputs[name] or name in given):
            raise DataError(
                f"Column {name!r} holds an array in each row, so it can only be an input of a "
                f"network, as in deep({quote(name)}). No other term takes arrays or lists."
            )
        if note and name in uses:
            notes.append(note)
    return replace(table, schema=schema, states={}), tuple(notes)


def check_columns(
    formula: Formula, table: Table, weights: str | None, time: str | None, series: str | None
) -> None:
    """Check the types of the weights and time columns, and the levels of each factor."""
    if weights is not None and table.schema[weights].kind not in ("number", "bool"):
        raise DataError(f"The weights column {weights!r} must hold numbers.")
    if time is not None and table.schema[time].kind == "factor":
        raise DataError(
            f"The time column {time!r} must hold numbers, dates or periods. Convert it with "
            f"pd.to_datetime or pd.PeriodIndex."
        )
    # These factors have no dense coefficients, so they may have any number of levels.
    groups = [spec.arguments[0] for spec in formula.special if spec.traits.random]
    if formula.model is not None and formula.model.accepts.many_strata:
        groups += formula.location.strata
    unlimited = (*table.reads(*groups), series)
    for name in (name for name, column in table.schema.items() if column.kind == "factor"):
        written = raw_column(table.frame, name)
        if isinstance(written.dtype, pd.CategoricalDtype):
            continue
        _warn_of_rounded_levels(written)
        if len(written) > 2 * limits.MAX_COEFFICIENTS and name not in unlimited:
            # The first rows are enough to reveal an identifier, without converting all of them.
            head = written.iloc[: 10 * limits.MAX_COEFFICIENTS].astype(str).nunique()
            if head > 2 * limits.MAX_COEFFICIENTS:
                limits.check_coefficients(head, f"{name} (at least {head:,} levels)")
        if written.dtype.kind not in "iuf":
            values = table.column(name)
            assert isinstance(values, Factor)
            _warn_of_similar_levels(name, values)


def _warn_of_similar_levels(name: str, values: Factor) -> None:
    spellings = collections.defaultdict(list)
    for level in values.present():
        spellings[_normalised(level)].append(repr(level))
    if alike := [" and ".join(each) for each in spellings.values() if len(each) > 1]:
        warn(
            f"Column {name!r} has levels that differ only in letter case, spacing or a full stop, "
            f"and are kept apart: {listing(alike, 3)}. Merge them, as with .str.lower(), or "
            f'confirm that they differ with .astype("category").',
            DataWarning,
        )


def _warn_of_rounded_levels(series: pd.Series) -> None:
    """Warn of large identifiers in float64, which is how pandas reads integers with a gap."""
    if series.dtype.kind == "f" and series.abs().between(2**53, math.inf, "neither").any():
        warn(
            f"Column {series.name!r} holds floating-point numbers too large to be exact, so "
            'different levels may have been merged. Read it from its file with dtype="Int64".',
            DataWarning,
        )


def check_dates(formula: Formula, model: ModelSpec, table: Table) -> None:
    """Check for misused dates, which cannot be detected once they are converted to days."""
    response, schema = formula.response, table.schema
    times = response.arguments[:-1] if response.kind == "surv" else response.arguments
    for together in (times, *((expression,) for expression in formula.expressions)):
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
        raise DataError(
            f"{response.label} mixes the date {dates[0]!r} with a time that is not a date. Give "
            f"all its times as dates, or all as numbers."
        )
    calendar = len(response.arguments) == 3 and model.accepts.calendar_times
    if dates and model.outcome == "positive" and not calendar:
        warn(
            f"{dates[-1]!r} is a date, so {model.name} counts time from 1970-01-01. For the time "
            "since each row's own start, subtract it, as in Surv(end - start, event).",
            DataWarning,
        )


def _normalised(level: str) -> str:
    """Remove what is easily overlooked in a level: case, spacing, letter forms and a full stop."""
    letters = unicodedata.normalize("NFKC", level).casefold()
    if not letters.isprintable():
        letters = "".join(c if c.isprintable() else " " for c in letters)
    return " ".join(letters.split()).rstrip(".")


def check_named_levels(formula: Formula, table: Table) -> None:
    """Raise if a comparison or a contrast names a level that its column does not have."""
    for expression in dict.fromkeys(formula.expressions):
        nodes = ast.walk(parse_expression(expression))
        if any(isinstance(node, ast.Compare) or function_name(node) in CONTRASTS for node in nodes):
            ModelFrame.complete(table, expression, strict=True).value(expression, infinite=True)
