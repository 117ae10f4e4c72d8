"""What a forest plot says: the rows of a table of the ratios, and a note."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from drift_formula.data import Encoder
from drift_formula.data.model_matrix import LinearTerm
from drift_formula.fitted.model import FittedModel
from drift_formula.formula.expressions import display
from drift_formula.formula.spelling import listing
from drift_formula.inference.adjustment import CONDITIONAL, has_conditional_effects
from drift_formula.plots.covariates import Terms, chosen_views
from drift_formula.plots.forest import INDENT, Row, forest
from drift_formula.plots.style import AxesLike
from drift_formula.tables.term_rows import (
    Block,
    Entry,
    linear_entries,
    ratio_numbers,
    under,
    variable,
)
from drift_formula.tables.wording import Labels, cell

_MOST_ROWS = 120


def plot_ratios(
    fitted: FittedModel,
    ratio: str,
    logs: pd.DataFrame,
    terms: Terms,
    labels: Any,
    levels: Any,
    alpha: float,
    ax: AxesLike,
) -> Figure:
    """``logs`` is the coefficient table of this kind of ratio."""
    encoder, words, numbers = fitted.encoder, Labels(labels, levels), ratio_numbers(logs)
    linear = {term.label: term for term in encoder.linear["location"] if term.names}
    order = encoder.parts["location"].labels
    if terms is not None:
        order = tuple(dict.fromkeys(view.label for view in chosen_views(fitted, terms)))
    if not (shown := [label for label in order if label in linear]):
        raise ValueError(
            "A forest plot shows linear terms and factors, and there are none here. For a smooth "
            "term use plot_effects."
        )
    rows = list[Row]()
    for prefix in fitted.parts:
        if cause := prefix[:-1]:
            rows.append(Row(words.of(cause) or f"Cause {cause}", section=True))
        own = under(prefix, numbers)
        rows += (row for label in shown for row in _term_rows(encoder, linear[label], own, words))
    if len(rows) > _MOST_ROWS:
        raise ValueError(
            f"A forest plot of {len(rows):,} rows cannot be read. Choose at most {_MOST_ROWS} with "
            "terms=."
        )
    return forest(rows, ratio, " ".join(_notes(fitted, shown, words)), alpha, ax)


def _term_rows(
    encoder: Encoder, term: LinearTerm, numbers: pd.DataFrame, words: Labels
) -> Iterator[Row]:
    first, *details = entries = linear_entries(encoder, "location", term, numbers, math.nan)
    variables = dict.fromkeys(variable(x) for product in term.products for x, _ in product)
    block = Block("location", term.label, tuple(variables), tuple(entries))
    yield _row(words.term(block, encoder.schema), first)
    yield from (_row(INDENT + words.detail([each], bracketed=True), each) for each in details)


def _row(name: str, entry: Entry) -> Row:
    if entry.kind == "heading":
        return Row(name)
    printed = cell(entry, ratio=True, digits=None)
    if entry.kind == "reference":
        return Row(name, (1, 1, 1), printed.value, reference=True)
    row = Row(name, (entry.estimate, entry.lower, entry.upper), "Not estimable")
    return replace(row, numbers=printed.estimate, pvalue=printed.pvalue) if row.drawn else row


def _notes(fitted: FittedModel, shown: list[str], words: Labels) -> Iterator[str]:
    """The other terms, and where a ratio is an average or holds only at a reference."""
    encoder = fitted.encoder

    def named(*expressions: str) -> str:
        return listing([words.expression(x, encoder.schema) for x in expressions])

    varying = {spec.label: spec.arguments[0] for spec in encoder.special if spec.traits.varies}
    averaged = {label: variable(x) for label, x in varying.items() if display(x) in shown}
    if others := [t for t in encoder.parts["location"].labels if t not in {*shown, *averaged}]:
        yield f"Also in the model: {named(*others)}."
    if averaged:
        changing = named(*averaged.values())
        yield f"The ratio of {changing} varies along {fitted.measured}: this is its average."
    if has_conditional_effects(encoder):
        yield CONDITIONAL
