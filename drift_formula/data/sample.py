"""A formula and a table to the training rows, and the encoder that replays them."""

import collections
import dataclasses
import math
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from drift_formula import limits
from drift_formula.data.causes import require_each_cause
from drift_formula.data.columns import Column, name_rows, to_factor
from drift_formula.data.dataset import Dataset, Factor
from drift_formula.data.encoder import Encoder
from drift_formula.data.evaluate import MISSING_LEVEL, ModelFrame
from drift_formula.data.gaps import incomplete_columns
from drift_formula.data.model_matrix import (
    FactorCoding,
    LinearTerm,
    learn_factor,
    learn_means,
    learn_terms,
    level_codes,
)
from drift_formula.data.notes import (
    count_gaps,
    count_rows,
    describe_reference,
    warn_if_most_are_missing,
    write_notes,
)
from drift_formula.data.response import check_informative
from drift_formula.data.selection import History, Selection, select_rows
from drift_formula.data.series import SeriesEnd, row_clock
from drift_formula.data.specification import Specification, specify
from drift_formula.data.table import Table, as_frame, raw_column
from drift_formula.data.weights import refuse_shares
from drift_formula.engine.design.layout import full_label
from drift_formula.exceptions import DataError, FormulaError, MissingRowsError
from drift_formula.formula.expressions import display
from drift_formula.formula.options import Context
from drift_formula.formula.spelling import quoted, shorten

T = TypeVar("T")


@dataclass(frozen=True)
class Sample:
    """A private copy of the caller's table, its usable rows, and what was learnt from them."""

    frame: pd.DataFrame
    encoder: Encoder
    rows: Dataset

    def on(self, frame: Any) -> "Sample":
        """The same model on other rows, such as a fold. See ``learn``."""
        return learn(self.encoder, frame, again=True)

    def of_cause(self, cause: str) -> "Sample":
        """With the other causes of ``Causes`` as censored."""
        place = (self.encoder.coding.causes or ()).index(cause) + 1
        rows = dataclasses.replace(self.rows, response=self.rows.outcomes.of_cause(place))
        return Sample(self.frame, self.encoder.of_cause(cause), rows)

    @classmethod
    def restored(cls, frame: pd.DataFrame, encoder: Encoder) -> "Sample":
        """The sample whose ``read_columns`` these are."""
        return cls(frame, encoder, encoder.encode(frame, response=True))

    def read_columns(self, *others: str | None) -> pd.DataFrame:
        """The columns that the model reads, and these others."""
        wanted = {*self.encoder.inputs, *others}
        frame = self.frame[[name for name in self.frame.columns if name in wanted]]
        table = self.encoder.table(frame, {})
        arrays = [name for name, column in table.schema.items() if column.kind == "array"]
        return frame.assign(**{name: table.arrays(name).cells for name in arrays})

    def labels(self, column: str) -> np.ndarray:
        """Integer codes, from 0 without gaps, of a column on the kept rows."""
        if not isinstance(column, str):
            raise DataError(f"Expected the name of a column, not a {type(column).__name__}.")
        codes = to_factor(raw_column(self.frame, column)).codes[self.rows.kept]
        if (codes < 0).any():
            rows = name_rows(self.frame.index, self.rows.kept[codes < 0])
            raise DataError(f"Column {column!r} is missing in {rows}.")
        return np.unique(codes, return_inverse=True)[1]


def require_rows(holder: T | None) -> T:
    """What holds the training rows, which loaded results may lack."""
    if holder is None:
        raise MissingRowsError(
            "This needs the training rows, and these results were saved without them. "
            "Pass newdata where that is possible, or save with data=True."
        )
    return holder


def prepare(
    formula: str,
    data: Any,
    family: str | None = None,
    weights: str | None = None,
    time: str | None = None,
    context: Context | None = None,
    weight_type: str = "frequency",
    missing: str = "drop",
) -> Sample:
    """Check a formula against a table, and encode the usable rows.

    >>> sample = prepare("y ~ x + g", {"y": [1.5, 2, 4], "x": [1, 2, 3], "g": ["a", "b", "a"]})
    >>> [block.names for block in sample.rows.linear["location"]]
    [('x',), ('g[T.b]',)]
    """
    frame = as_frame(data, private=True)
    return _learn(*specify(formula, frame, family, weights, time, context, weight_type, missing))


def learn(specification: Specification, data: Any, again: bool = False) -> Sample:
    """Follow a specification on these rows, learning factor levels and stateful transforms.

    The response keeps its coding and order. An ordinal level that these rows lack has no
    threshold to estimate, so it is left out, and ``Encoder.unseen`` marks new rows that have it.
    Rows that are read ``again`` were warned of the first time.
    """
    frame = as_frame(data, private=True)
    return _learn(specification, specification.table(frame, {}), again)


def _learn(specification: Specification, table: Table, again: bool = False) -> Sample:
    lags = [spec for spec in specification.special if spec.lags]
    terms = [term for term in specification.formula.terms if not term.lags]
    columns = specification.reads(*(x for term in terms for x in term.inputs))
    states = dict(specification.coding.states)
    table = dataclasses.replace(table, states=states)
    keep = specification.keeps_missing
    selection = select_rows(specification, table, () if keep else columns, lags, response=True)
    if not len(selection.kept):
        raise DataError(_why_no_rows(table, selection))
    if not specification.sampled:
        refuse_shares(selection.weights, specification.weights)
    if not again:
        warn_if_most_are_missing(selection.dropped, count_gaps(table), len(selection.kept), keep)
    data = ModelFrame(table, selection.kept, gaps=keep)
    incomplete = incomplete_columns(specification, data, columns) if keep else ()
    factors: dict[str, FactorCoding] = {}
    parts = specification.parts | specification.slopes
    linear = {name: learn_terms(part, data, factors) for name, part in parts.items()}
    variables = _learn_variables(specification, data, factors)
    for expression, coding in factors.items():
        closed = not set(specification.reads(expression)) <= set(specification.dotted)
        if keep or not closed:
            totals = np.bincount(level_codes(expression, data, coding), selection.weights)
            shares = tuple((totals / totals.sum()).tolist())
            factors[expression] = dataclasses.replace(coding, shares=shares, closed=closed)
    if keep:
        learn_means((term for each in linear.values() for term in each), data, selection.weights)
    if precision := specification.precision:
        weights = data.select(np.asarray(table.column(str(specification.weights))))
        states[precision.label] = {"median": float(np.median(weights))}
    _check_size(specification, linear, factors)
    _check_names(specification, linear)
    fields = {name: getattr(specification, name) for name in Specification.__dataclass_fields__}
    fields["schema"] = {
        name: _with_levels(name, data, column) for name, column in specification.schema.items()
    }
    if selection.outcome and (levels := selection.outcome.levels):
        present = data.select(levels).present()
        kept_levels = tuple(level for level in specification.coding.levels if level in present)
        fields["coding"] = dataclasses.replace(specification.coding, levels=kept_levels)
    if selection.outcome and selection.outcome.cause is not None:
        require_each_cause(specification.coding.causes or (), data.select(selection.outcome.cause))
    fields["incomplete"] = incomplete
    tail = _tail(specification, table, selection.history) if selection.history else None
    encoder = Encoder(
        **fields, states=states, factors=factors, variables=variables, linear=linear, tail=tail
    )
    rows = encoder.assemble(data, selection, specification.special, linear)
    check_informative(rows, specification.model, specification.formula.response.label)
    notes = write_notes(encoder, data, selection)
    references = {part: describe_reference(encoder, rows, part) for part in specification.parts}
    return Sample(
        table.frame, dataclasses.replace(encoder, notes=notes, references=references), rows
    )


def _why_no_rows(table: Table, selection: Selection) -> str:
    if not len(table):
        return "The data has no rows."
    causes = [f"{count_rows(n)} {why}" for why, n in selection.dropped.items() if n]
    empty = [
        name for name, count in count_gaps(table).items() if count and table.missing([name]).all()
    ]
    hint = f" Every value of {quoted(empty)} is missing." if empty else ""
    return f"No rows are left to fit, after dropping {' and '.join(causes)}.{hint}"


def _with_levels(name: str, data: ModelFrame, column: Column) -> Column:
    """A column with the levels of the kept rows. Ordered levels all stay, to keep their order."""
    if column.kind != "factor":
        return column
    values = data.table.column(name)
    assert isinstance(values, Factor)
    levels = values.levels if column.ordered else data.select(values).present()
    return dataclasses.replace(column, levels=levels)


def _learn_variables(
    specification: Specification, data: ModelFrame, factors: dict[str, FactorCoding]
) -> dict[str, str]:
    variables: dict[str, str] = {}
    for spec in (spec for spec in specification.special if not spec.lags):
        for expression in spec.expressions:
            if specification.array_column(expression):
                variables[expression] = "array"
                continue
            grouping = expression in spec.grouping
            if not grouping and not isinstance(data.value(expression), Factor):
                variables[expression] = "number"
                continue
            factors[expression] = coding = learn_factor(expression, data.factor(expression))
            if grouping or spec.traits.reads == "either":
                variables.setdefault(expression, "factor")
            elif (
                len(coding.levels) <= 2 + (coding.levels[-1] == MISSING_LEVEL and data.gaps)
                and spec.traits.reads == "indicators"
            ):
                variables[expression] = "indicator"
            else:
                raise DataError(
                    f"{spec.label} needs numbers, but {display(expression)} holds the levels "
                    f"{quoted(coding.levels, 4)}. Use a factor as an "
                    "ordinary term, in re(g), or in by=g."
                )
    return variables


def _check_size(
    specification: Specification,
    linear: dict[str, tuple[LinearTerm, ...]],
    factors: dict[str, FactorCoding],
) -> None:
    """Count the coefficients that are known already. Bases of default size add to them later."""
    sizes = [(len(term.names), term.label) for terms in linear.values() for term in terms]
    for spec in specification.special:
        groups = spec.grouping if spec.traits.enters == "columns" and not spec.traits.random else ()
        levels = math.prod(len(factors[expression].levels) for expression in groups)
        sizes.append((levels * math.prod(spec.k or ()) * (spec.lags or 1), spec.label))
    if sizes:
        limits.check_coefficients(sum(size for size, _ in sizes), shorten(max(sizes)[1]))


def _check_names(specification: Specification, linear: dict[str, tuple[LinearTerm, ...]]) -> None:
    """A coefficient is looked up by its name, which a column called Intercept would share."""
    names = []
    for part, terms in specification.parts.items():
        own = ["Intercept"] * terms.intercept + [x for term in linear[part] for x in term.names]
        names += [full_label(part, name) for name in own]
    name, count = collections.Counter(names).most_common(1)[0]
    if count > 1:
        raise FormulaError(f"Two coefficients would both be called {name}. Rename the column.")


def _tail(specification: Specification, table: Table, history: History) -> SeriesEnd:
    longest = specification.longest_lag
    values = {expression: series[-longest:].copy() for expression, series in history.series.items()}
    return SeriesEnd(values, history.clock or row_clock(table.frame.index))
