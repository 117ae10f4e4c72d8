"""The notes in a model's summary that say what was done to the data."""

import re
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from drift_formula.data.columns import TRUTH, name_rows
from drift_formula.data.dataset import Dataset, Factor
from drift_formula.data.encoder import Encoder
from drift_formula.data.model_frame import ModelFrame
from drift_formula.data.selection import MISSING, MISSING_LAGS, Selection
from drift_formula.data.table import Table
from drift_formula.exceptions import DataWarning, warn
from drift_formula.formula.expressions import display
from drift_formula.formula.spelling import listing, quoted

# Matches the output of `name_rows`. An index label may contain brackets, so it runs to the last
# one.
_NAMED_ROWS = re.compile(r"rows? \d[^()]*\(index .*\)(, and perhaps others)?", re.DOTALL)


def count_rows(count: int) -> str:
    """Return ``1 row``, ``2 rows`` and so on."""
    return "1 row" if count == 1 else f"{count:,} rows"


def count_missing(table: Table) -> dict[str, int]:
    """Count the missing values of each column, in the rows that are not ignored."""
    masks = {name: table.missing([name]) > table.ignored.get(name, False) for name in table.schema}
    return {name: int(np.count_nonzero(mask)) for name, mask in masks.items()}


def warn_if_most_are_missing(
    dropped: dict[str, int], missing_counts: dict[str, int], kept: int, keeps_missing: bool = False
) -> None:
    """Warn if most rows were dropped, since the rest may not represent the population."""
    if dropped[MISSING] + dropped.get(MISSING_LAGS, 0) > kept:
        worst = [
            name
            for name, count in missing_counts.items()
            if 2 * count >= max(missing_counts.values())
        ]
        keep = "" if keeps_missing else ' For a covariate, missing="keep" keeps them.'
        # The message has no counts, so that the warnings of many groups collapse into one.
        warn(
            f"Most rows were dropped for missing values, mainly in {quoted(worst, 5)}. Impute "
            f"them, or leave the column out.{keep} If this is intended, drop those rows before "
            f"fitting.",
            DataWarning,
        )


def dropped_notes(dropped: dict[str, int], missing_counts: dict[str, int]) -> list[str]:
    """Return a note for each reason for which rows were dropped."""
    notes = []
    for which, count in dropped.items():
        if count and which == MISSING:
            which += (
                f" (in {listing([name for name in missing_counts if missing_counts[name]], 5)})"
            )
        if count:
            notes.append(f"{count_rows(count)} {which} {'was' if count == 1 else 'were'} dropped.")
    return notes


def count_kept_missing(data: ModelFrame, names: Iterable[str]) -> dict[str, int]:
    """Count the missing values of these columns in the rows that are used."""
    return {name: int(data.select(data.table.missing([name])).sum()) for name in names}


def missing_notes(
    encoder: Encoder, dropped: dict[str, int], missing_counts: dict[str, int], kept: dict[str, int]
) -> list[str]:
    """Return the notes on dropped rows, and one on any missing values that were ``kept``."""
    # Missing values drop a row if they are in the response, or in a column that does not keep them.
    dropping = [*encoder.reads(*encoder.formula.response.arguments)]
    dropping += [name for name in encoder.schema if name not in encoder.incomplete]
    notes = dropped_notes(dropped, {name: missing_counts[name] for name in dropping})
    if encoder.incomplete:
        each = [f"{name} ({count_rows(kept[name])})" for name in encoder.incomplete]
        notes.append(
            f"Missing values have a level of their own in the terms of {listing(each, 100)}."
        )
    return notes


def write_notes(
    encoder: Encoder, data: ModelFrame, selection: Selection, missing_counts: dict[str, int]
) -> tuple[str, ...]:
    """Return the `missing_notes`, and those on the coding of the response and of the columns."""
    kept = count_kept_missing(data, encoder.incomplete)
    notes = missing_notes(encoder, selection.dropped, missing_counts, kept)
    notes += _response_notes(encoder, data, selection)
    notes += encoder.column_notes
    for expression, coding in encoder.factors.items():
        name, values = display(expression), data.value(expression)
        if len(coding.levels) == 1:
            notes.append(f"{name} has one level, {coding.levels[0]}, so it has no effect.")
        elif isinstance(values, Factor) and values.base not in (None, coding.base):
            notes.append(
                f"{name} has no row of {values.base}, so its reference level is {coding.base}."
            )
        if encoder.variables.get(expression) == "indicator" and len(coding.levels) > 1:
            notes.append(f"In smooth terms {name} is 1 for {coding.levels[1]}, and otherwise 0.")
    return tuple(notes)


def _response_notes(encoder: Encoder, data: ModelFrame, selection: Selection) -> list[str]:
    spec, coding, notes = encoder.formula.response, encoder.coding, []
    if coding.causes:
        notes.append(
            f"Event coding of {display(spec.arguments[-1])}: the causes are "
            f"{listing(coding.causes, 20)}, and {spec.censoring} is censored."
        )
    elif spec.kind == "surv":
        expression = spec.arguments[-1]
        value = data.value(expression)
        is_bool = getattr(value, "dtype", None) == np.bool_ or (
            isinstance(value, Factor) and value.present()[0].casefold() in TRUTH
        )
        event, censored = (True, False) if is_bool else (coding.event, coding.event - 1)
        notes.append(
            f"Event coding of {display(expression)}: {event} is an event, {censored} is censored."
        )
    if encoder.model.outcome == "binary":
        notes.append(f"The model is for the probability that {spec.label} is {coding.levels[-1]}.")
    if coding.negative and selection.outcome is not None:
        for name, times in ("time", selection.outcome.lower), ("entry", selection.outcome.entry):
            if times is not None and (count := np.count_nonzero(data.select(times) < 0)):
                notes.append(f"The {name} is negative in {count_rows(int(count))}.")
    if coding.zero_bound is not None and selection.outcome is not None:
        zero = data.kept[data.select(selection.outcome.upper) == 0]
        if len(zero):
            rows = name_rows(data.table.frame.index, zero)
            notes.append(
                f"An event at time 0, in {rows}, is treated as left-censored at "
                f"{coding.zero_bound:.4g}, half the smallest positive time."
            )
    return notes


def averaged_factors(encoder: Encoder, rows: Dataset, part: str) -> set[str]:
    """Return a part's factors that are centred on their mean, not on their reference level.

    Where the scale has no intercept, location effects are in units of sigma at the reference point.
    With under 20 rows, a level's sigma has a relative standard error above 16%, which every effect
    and test would inherit. The location keeps its reference levels, and so does a model without any
    penalty, as in R.
    """
    special = (spec for terms in encoder.parts.values() for spec in terms.special)
    penalised = encoder.model.penalised or any(s.traits.enters == "columns" for s in special)
    if part == "location" or not penalised:
        return set()
    few, found = min(20, rows.weights.sum() / 10), set()
    for block in rows.linear[part]:
        if block.values is None and 0 < rows.weights @ (np.asarray(block.codes) < 0) < few:
            found.add(block.label)
    return found


def describe_reference(encoder: Encoder, rows: Dataset, part: str) -> str:
    """Describe a part's reference point: numbers at their mean, factors at their base level."""
    phrases, centred, weights = [], [], rows.weights / rows.weights.sum()
    averaged = averaged_factors(encoder, rows, part)
    for term, block in zip(encoder.linear[part], rows.linear[part], strict=True):
        if block.numeric and len(block.names) == 1:
            phrases.append(f"{block.names[0]} = {(weights @ block.dense())[0]:.4g} (mean)")
        elif block.numeric:
            phrases.append(f"{term.label} at the mean of its columns")
        elif block.label in averaged:
            centred.append(term.label)
        else:
            for expression, _ in (item for product in term.products for item in product):
                base = encoder.factors[expression].base
                where = "averaged over its levels" if base is None else f"= {base}"
                phrases.append(f"{display(expression)} {where}")
    centred += [s.label for s in encoder.parts[part].special if s.traits.enters == "columns"]
    groups = [listing(list(dict.fromkeys(phrases)), 20)] if phrases else []
    if centred:
        where = "at their mean effects" if len(centred) > 1 else "at its mean effect"
        groups.append(f"{listing(centred)} {where}")
    return "; ".join(groups)


def without_row_labels(encoder: Encoder) -> Encoder:
    """Replace row labels in the notes by "some rows", because labels may identify people."""
    return replace(encoder, notes=tuple(_NAMED_ROWS.sub("some rows", n) for n in encoder.notes))
