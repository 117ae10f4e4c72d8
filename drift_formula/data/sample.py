"""Prepare the training sample: its usable rows, and the encoder that is learnt from them."""

import collections
import math
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from drift_formula import limits
from drift_formula.data.columns import Column, name_rows, to_factor
from drift_formula.data.dataset import Dataset, Factor
from drift_formula.data.encoder import Encoder
from drift_formula.data.model_frame import ModelFrame
from drift_formula.data.model_matrix import (
    FactorCoding,
    LinearTerm,
    learn_means,
    learn_terms,
    learn_variables,
    level_codes,
)
from drift_formula.data.notes import (
    count_missing,
    count_rows,
    describe_reference,
    warn_if_most_are_missing,
    write_notes,
)
from drift_formula.data.response_coding import check_informative, require_each_cause
from drift_formula.data.scaling_choice import with_scaling
from drift_formula.data.selection import Selection, incomplete_columns, select_rows
from drift_formula.data.specification import Specification, specify
from drift_formula.data.stacked import warn_if_stacked
from drift_formula.data.table import Table, as_frame, raw_column
from drift_formula.data.weights import check_frequencies
from drift_formula.engine.design.layout import full_label
from drift_formula.exceptions import DataError, FormulaError, MissingRowsError
from drift_formula.formula.expressions import Context
from drift_formula.formula.models import ModelSpec
from drift_formula.formula.spelling import quoted, shorten

T = TypeVar("T")


@dataclass(frozen=True)
class Sample:
    """The training data: a private copy of the table, its encoder, and its encoded usable rows."""

    frame: pd.DataFrame
    encoder: Encoder
    rows: Dataset

    def on(self, frame: Any) -> "Sample":
        """Return the sample of the same model on other rows, such as a fold. See `learn`."""
        return learn(self.encoder, frame, again=True)

    def as_modelled(self) -> "Sample":
        """Return the sample with its response on the scale on which it is fitted."""
        return replace(self, rows=self.rows.as_modelled())

    def of_cause(self, cause: str) -> "Sample":
        """Return the cause-specific sample, in which all other causes count as censored."""
        place = (self.encoder.coding.causes or ()).index(cause) + 1
        rows = replace(self.rows, response=self.rows.outcomes.of_cause(place))
        return Sample(self.frame, self.encoder.of_cause(cause), rows)

    @classmethod
    def restored(cls, frame: pd.DataFrame, encoder: Encoder) -> "Sample":
        """Rebuild a sample from its encoder and the frame that `read_columns` returned."""
        return cls(frame, encoder, encoder.encode(frame, response=True))

    def read_columns(self, *others: str | None) -> pd.DataFrame:
        """Return the frame with only the columns that the model uses, and these ``others``."""
        wanted = {*self.encoder.inputs, *others}
        frame = self.frame[[name for name in self.frame.columns if name in wanted]]
        table = self.encoder.table(frame, {})
        arrays = [name for name, column in table.schema.items() if column.kind == "array"]
        return frame.assign(**{name: table.arrays(name).cells for name in arrays})

    def labels(self, column: str) -> np.ndarray:
        """Return a column on the usable rows as consecutive integer codes, starting at 0."""
        if not isinstance(column, str):
            raise DataError(f"Expected the name of a column, not a {type(column).__name__}.")
        codes = to_factor(raw_column(self.frame, column)).codes[self.rows.kept]
        if (codes < 0).any():
            rows = name_rows(self.frame.index, self.rows.kept[codes < 0])
            raise DataError(
                f"Column {column!r} is missing in {rows}. Fill in those values, or drop the rows."
            )
        return np.unique(codes, return_inverse=True)[1]


def require_rows(holder: T | None) -> T:
    """Return ``holder``, or raise if it is None because results were saved without their data."""
    if holder is None:
        raise MissingRowsError(
            "This needs the training rows, and these results were saved without them. "
            "Pass newdata where that is possible, or save with data=True."
        )
    return holder


def prepare(
    formula: str,
    data: Any,
    family: str | ModelSpec | None = None,
    weights: str | None = None,
    time: str | None = None,
    context: Context | None = None,
    weight_type: str = "frequency",
    missing: str = "drop",
    series: str | None = None,
) -> Sample:
    """Check a formula against a table, and encode the usable rows.

    >>> sample = prepare("y ~ x + g", {"y": [1.5, 2, 4], "x": [1, 2, 3], "g": ["a", "b", "a"]})
    >>> [block.names for block in sample.rows.linear["location"]]
    [('x',), ('g[T.b]',)]
    """
    frame = as_frame(data, private=True)
    return _learn(
        *specify(formula, frame, family, weights, time, context, weight_type, missing, series)
    )


def learn(specification: Specification, data: Any, again: bool = False) -> Sample:
    """Learn factor levels and stateful transforms from these rows, and encode them.

    The response keeps the coding of the specification. An ordinal level that does not occur has no
    threshold to estimate, so it is dropped, and `Encoder.unseen` marks new rows that have it.
    ``again`` suppresses the warning about dropped rows, for data that has been prepared before.
    """
    frame = as_frame(data, private=True)
    return _learn(specification, specification.table(frame, {}), again)


def _learn(specification: Specification, table: Table, again: bool = False) -> Sample:
    lags = specification.lag_terms
    terms = [term for term in specification.formula.terms if not term.lags]
    columns = specification.reads(*(x for term in terms for x in term.inputs))
    table = replace(table, states=dict(specification.coding.states))
    keep = specification.keeps_missing
    selection = select_rows(specification, table, () if keep else columns, lags, response=True)
    if not len(selection.kept):
        raise DataError(_why_no_rows(table, selection))
    if not specification.sampled:
        check_frequencies(selection.weights, specification.weights)
    missing_counts = count_missing(table)
    if not again:
        warn_if_most_are_missing(selection.dropped, missing_counts, len(selection.kept), keep)
    data = ModelFrame(table, selection.kept, keeps_missing=keep)
    incomplete = incomplete_columns(specification, data, columns) if keep else ()
    encoder = _learn_encoder(specification, data, selection)
    rows = encoder.assemble(data, selection, specification.special, encoder.linear)
    check_informative(rows, specification.model, specification.formula.response.label)
    if (history := selection.history) is not None:
        if not again:
            warn_if_stacked(specification, table.frame, history)
        encoder, rows = with_scaling(encoder, rows, history, again)
        tail = history.end(encoder.history_length, table.frame.index, scaling=encoder.scaling)
        encoder = replace(encoder, tail=tail)
    references = {part: describe_reference(encoder, rows, part) for part in specification.parts}
    encoder = replace(encoder, incomplete=incomplete, references=references)
    notes = write_notes(encoder, data, selection, missing_counts)
    notes += encoder.scaling.notes(len(selection.kept) - len(rows)) if encoder.scaling else ()
    return Sample(table.frame, replace(encoder, notes=notes), rows)


def _learn_encoder(specification: Specification, data: ModelFrame, selection: Selection) -> Encoder:
    """Learn the coding of every term from the selected rows."""
    table, keep = data.table, specification.keeps_missing
    factors: dict[str, FactorCoding] = {}
    parts = specification.parts | specification.slopes
    linear = {name: learn_terms(part, data, factors) for name, part in parts.items()}
    variables = learn_variables(specification, data, factors)
    for expression, coding in factors.items():
        closed = not set(specification.reads(expression)) <= set(specification.dotted)
        if keep or not closed:
            totals = np.bincount(level_codes(expression, data, coding), selection.weights)
            shares = tuple((totals / totals.sum()).tolist())
            factors[expression] = replace(coding, shares=shares, closed=closed)
    if keep:
        learn_means((term for each in linear.values() for term in each), data, selection.weights)
    if precision := specification.precision:
        weights = data.select(np.asarray(table.column(str(specification.weights))))
        table.states[precision.label] = {"median": float(np.median(weights))}
    _check_size(specification, linear, factors)
    _check_names(specification, linear)
    fields = {name: getattr(specification, name) for name in Specification.__dataclass_fields__}
    fields["schema"] = {
        name: _with_levels(name, data, column) for name, column in specification.schema.items()
    }
    if selection.outcome and (levels := selection.outcome.levels):
        present = data.select(levels).present()
        kept_levels = tuple(level for level in specification.coding.levels if level in present)
        fields["coding"] = replace(specification.coding, levels=kept_levels)
    if selection.outcome and selection.outcome.cause is not None:
        require_each_cause(specification.coding.causes or (), data.select(selection.outcome.cause))
    return Encoder(
        **fields,
        states=table.states,
        factors=factors,
        variables=variables,
        linear=linear,
        tail=None,
    )


def _why_no_rows(table: Table, selection: Selection) -> str:
    if not len(table):
        return "The data has no rows."
    causes = [f"{count_rows(n)} {why}" for why, n in selection.dropped.items() if n]
    empty = [
        name
        for name, count in count_missing(table).items()
        if count and table.missing([name]).all()
    ]
    hint = f" Every value of {quoted(empty)} is missing." if empty else ""
    return f"No rows are left to fit, after dropping {' and '.join(causes)}.{hint}"


def _with_levels(name: str, data: ModelFrame, column: Column) -> Column:
    """Record a factor's levels in the kept rows. An ordered factor keeps all its levels."""
    if column.kind != "factor":
        return column
    values = data.table.column(name)
    assert isinstance(values, Factor)
    levels = values.levels if column.ordered else data.select(values).present()
    return replace(column, levels=levels)


def _check_size(
    specification: Specification,
    linear: dict[str, tuple[LinearTerm, ...]],
    factors: dict[str, FactorCoding],
) -> None:
    """Check the number of coefficients known so far. Bases of default size add more later."""
    sizes = [(len(term.names), term.label) for terms in linear.values() for term in terms]
    for spec in specification.special:
        groups = spec.grouping if spec.traits.enters == "columns" and not spec.traits.random else ()
        levels = math.prod(len(factors[expression].levels) for expression in groups)
        sizes.append((levels * math.prod(spec.k or ()) * (len(spec.chosen_lags) or 1), spec.label))
    if sizes:
        limits.check_coefficients(sum(size for size, _ in sizes), shorten(max(sizes)[1]))


def _check_names(specification: Specification, linear: dict[str, tuple[LinearTerm, ...]]) -> None:
    """Raise if two coefficients would share a name, as a column called Intercept would cause."""
    names = []
    for part, terms in specification.parts.items():
        columns = ["Intercept"] * terms.intercept + [x for term in linear[part] for x in term.names]
        names += [full_label(part, name) for name in columns]
    name, count = collections.Counter(names).most_common(1)[0]
    if count > 1:
        raise FormulaError(f"Two coefficients would both be called {name}. Rename the column.")
