"""Check a formula against a table, and fix what must be the same in every fold and group."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import pandas as pd

from drift_formula.data.columns import Column
from drift_formula.data.dot_terms import ColumnProfile, Dots
from drift_formula.data.implied_terms import complete_terms, numeric_by_notes, with_numeric_by
from drift_formula.data.joint_terms import with_joint_effects
from drift_formula.data.response import ResponseCoding, ResponseReader
from drift_formula.data.response_coding import default_model, learn_response, with_trials
from drift_formula.data.schema import check_columns, check_dates, check_named_levels, read_schema
from drift_formula.data.table import States, Table
from drift_formula.data.weights import (
    WEIGHT_TYPES,
    check_weight_type,
    ignored_cells,
    precision_offset,
    unweighted_rows,
)
from drift_formula.engine.design.layout import CLASS, full_label
from drift_formula.exceptions import DataError, FormulaError
from drift_formula.formula.expressions import (
    Context,
    bare_name,
    parse_expression,
    walk_names,
)
from drift_formula.formula.functions import columns_read
from drift_formula.formula.models import ModelSpec, parameters_of
from drift_formula.formula.parser import parse
from drift_formula.formula.restrictions import check_terms, model_for
from drift_formula.formula.spec import Formula, Part, TermSpec, lag_terms

# The mean of so many independent values adds only 2% to the standard deviation of a forecast.
_SHORTEST_WINDOW = 24


@dataclass(frozen=True)
class Specification:
    """A model as it applies to one table, before any rows are selected.

    Attributes
    ----------
    formula : Formula
        With its dot terms expanded and its implied terms added.
    model : ModelSpec
    context : mapping
        Those of the user's functions and constants that the formula names.
    weights, time, series : str or None
        The names of those columns.
    schema : dict of str to Column
        The type of each column that is used.
    coding : ResponseCoding
    column_notes : tuple of str
        Notes for the summary on how columns and terms were interpreted.
    weight_type, missing : str
        As passed to `drift_formula.drift`.
    dotted : tuple of str
        The columns that ``nb(.)``, ``s(.)`` or ``deep(.)`` selected.
    """

    formula: Formula
    model: ModelSpec
    context: Context
    weights: str | None
    time: str | None
    schema: dict[str, Column]
    coding: ResponseCoding
    column_notes: tuple[str, ...]
    weight_type: str = field(default="frequency", kw_only=True)
    missing: str = field(default="drop", kw_only=True)
    dotted: tuple[str, ...] = field(default=(), kw_only=True)
    series: str | None = field(default=None, kw_only=True)

    @property
    def sampled(self) -> bool:
        """Whether the weights are sampling weights, which need design-based standard errors."""
        return self.weight_type == "sampling"

    @property
    def precision(self) -> TermSpec | None:
        """The offset on log sigma that represents precision weights, or None without them."""
        if self.weight_type != "precision":
            return None
        return precision_offset(str(self.weights), self.variance_power)

    @property
    def variance_power(self) -> int:
        """The power of the scale to which the variance is proportional."""
        return parameters_of(self.model)["scale"].variance_power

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
            parts["scale"] = replace(scale, special=special, labels=labels)
        return parts

    @property
    def classes(self) -> tuple[str, ...]:
        """The linear predictors of the classes of an unordered response, the reference first."""
        levels = self.coding.levels if self.model.outcome == "nominal" else ()
        return tuple(CLASS + level for level in levels)

    @property
    def reported_parts(self) -> dict[str, Part]:
        """The `parts`, or the terms of each class that is contrasted with the reference."""
        return dict.fromkeys(self.classes[1:], self.formula.location) or self.parts

    @property
    def special(self) -> tuple[TermSpec, ...]:
        """The special terms of all parts."""
        return self.formula.special

    @property
    def lag_terms(self) -> list[TermSpec]:
        """The distinct ``lags``, whether they are terms or the inputs of networks."""
        return lag_terms(self.special)

    @property
    def longest_lag(self) -> int:
        """The number of earlier rows that each row needs."""
        return max((spec.lags or 0 for spec in self.lag_terms), default=0)

    @property
    def longest_window(self) -> int:
        """The number of earlier rows from which the recent level of a series may be measured."""
        return max(self.longest_lag, _SHORTEST_WINDOW)

    @property
    def slopes(self) -> dict[str, Part]:
        """The random slopes of each random term, keyed by the term's full label."""
        return {
            full_label(name, spec.label): Part(spec.slopes, intercept=spec.intercept)
            for name, part in self.parts.items()
            for spec in part.special
            if spec.slopes
        }

    def array_column(self, expression: str) -> str | None:
        """Return the column's name if the expression is a column of arrays, and otherwise None."""
        name = bare_name(expression)
        return name if name in self.schema and self.schema[name].kind == "array" else None

    def takes_new_levels(self, spec: TermSpec) -> bool:
        """Return whether a term can predict a level that the fit did not see."""
        return spec.traits.random or (spec.traits.stratifies and self.model.accepts.new_strata)

    def reads(self, *expressions: str) -> tuple[str, ...]:
        """Return the columns that these expressions use."""
        return columns_read(self.schema, self.context, *expressions)

    def table(self, frame: pd.DataFrame, states: States) -> Table:
        """Return a frame as a table to fit or score, with its rows of weight 0 ignored."""
        table = Table(frame, self.schema, self.context, dict(states))
        unweighted = unweighted_rows(frame, self.weights)
        ignored = ignored_cells(
            self.formula, table, unweighted, self.weights, self.time, self.series
        )
        return replace(table, ignored=ignored)


def specify(
    text: str,
    frame: pd.DataFrame,
    family: str | ModelSpec | None = None,
    weights: str | None = None,
    time: str | None = None,
    context: Context | None = None,
    weight_type: str = "frequency",
    missing: str = "drop",
    series: str | None = None,
    profiles: Mapping[str, ColumnProfile | DataError] | None = None,
) -> tuple[Specification, Table]:
    """Check a formula against a frame. The returned table caches the columns converted so far.

    If the frame has only some of the rows, the dot terms need the ``profiles`` of all of them.
    """
    _check_arguments(
        {"weights": weights, "time": time, "series": series}, context, weight_type, missing
    )
    context = {name: value for name, value in (context or {}).items() if isinstance(name, str)}
    covariates = [name for name in frame.columns if name not in (weights, time, series)]
    formula = parse(text, family, covariates, context)
    if not len(frame):
        raise DataError("The data has no rows.")

    # Which columns are used, and their types.
    table = Table(frame, {}, context)
    unweighted = unweighted_rows(frame, weights)
    # If no row has weight, none is ignored, so that the error can say why no rows are left.
    ignores = unweighted.any() and not unweighted.all()
    weighted = Table(frame[~unweighted], {}, context) if ignores else table
    frequencies = weights if weight_type == "frequency" else None
    dots = Dots(weighted, missing == "keep", frequencies, dict(profiles or {}))
    formula = dots.expand(formula)
    if ignores:
        table = replace(
            table, ignored=ignored_cells(formula, table, unweighted, weights, time, series)
        )
    table, column_notes = read_schema(formula, table, [weights, time], series)
    if (marked := with_numeric_by(formula, table)) != formula:
        # A numeric by= variable does not group rows, so its type is inferred again.
        formula = marked
        table, column_notes = read_schema(formula, table, [weights, time], series)
    notes = [*dots.notes, *column_notes, *numeric_by_notes(formula, table)]
    check_columns(formula, table, weights, time, series)

    # The model and its terms.
    if not table.reads(*formula.response.outcomes):
        raise FormulaError(f"The response {formula.response.label} reads no column of the data.")
    if frequencies is not None and (counts := with_trials(formula, table, frequencies)):
        notes.append(f"The weights in {weights} are read as the trials of {counts.response.label}.")
        formula, weights = counts, None
    check_terms(formula, table.reads)
    check_named_levels(formula, table)
    reader = ResponseReader(formula.response, replace(table, states={}))
    model = model_for(formula, formula.model or default_model(reader))
    check_dates(formula, model, table)
    context = _used_context(formula, context)
    formula, joint_notes = with_joint_effects(formula, model, table)
    formula, term_notes = complete_terms(formula, table, bool(dots.taken))

    # The coding of the response.
    coding = learn_response(reader, model)
    if model.accepts.one_cause and coding.causes:
        model = replace(model, cause=model.cause or coding.causes[0])
    check_weight_type(weight_type, weights, model)
    if missing == "keep" and not model.accepts.missing_values:
        raise ValueError(
            f'{model.name} needs every value, and takes no missing="keep". Impute the missing '
            f"values, or let their rows be dropped."
        )
    specification = Specification(
        formula,
        model,
        context,
        weights,
        time,
        dict(table.schema),
        coding,
        (*notes, *joint_notes, *term_notes),
        weight_type=weight_type,
        missing=missing,
        dotted=tuple(dots.taken),
        series=series,
    )
    return specification, table


def _check_arguments(
    columns: dict[str, str | None], context: Context | None, weight_type: str, missing: str
) -> None:
    if weight_type not in WEIGHT_TYPES:
        raise ValueError(f"weight_type must be one of {WEIGHT_TYPES}, not {weight_type!r}.")
    if missing not in ("drop", "keep"):
        raise ValueError(f"missing must be 'drop' or 'keep', not {missing!r}.")
    if not (context is None or isinstance(context, Mapping)):
        raise FormulaError(f"context must be a dict of names, not a {type(context).__name__}.")
    for option, name in columns.items():
        if not (name is None or isinstance(name, str)):
            raise DataError(f"{option}= takes the name of a column, not a {type(name).__name__}.")
    if columns["series"] is not None and columns["series"] == columns["time"]:
        raise DataError("series= and time= must name different columns.")


def _used_context(formula: Formula, context: Context) -> Context:
    """Keep only the names that the formula uses, so that a context of globals() can be pickled."""
    used = {name for text in formula.expressions for name in walk_names(parse_expression(text))}
    used |= {str(spec.net) for spec in formula.special}
    return {name: value for name, value in context.items() if name in used}
