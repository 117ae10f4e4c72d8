"""A term's rows in a table or a forest plot, in numbers, under the names that the formula gave."""

import math
import re
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

import numpy as np
import pandas as pd

from drift_formula.data import Encoder
from drift_formula.data.model_matrix import LinearTerm
from drift_formula.engine.design.layout import full_label
from drift_formula.formula.expressions import display, factor_source
from drift_formula.inference.coefficients import as_ratios

NUMBERS = ["estimate", "lower", "upper", "pvalue"]
Table = TypeVar("Table", pd.Series, pd.DataFrame)


class Level(NamedTuple):
    """A factor's level, ``against`` another in an interaction, or one column of a basis."""

    variable: str
    name: str
    against: str | None = None


@dataclass(frozen=True)
class Entry:
    """One row of one model. ``name`` is the term's or the coefficient's in the results.

    ``kind`` is ``heading``, ``reference`` or ``estimate``, or says what other number ``estimate``
    is: an ``edf``, an ``SD``, a ``count`` or a ``statistic``.
    """

    kind: str
    name: str
    levels: tuple[Level, ...] = ()
    estimate: float = math.nan
    lower: float = math.nan
    upper: float = math.nan
    pvalue: float = math.nan


@dataclass(frozen=True)
class Block:
    """A term, with its own row first. ``nature`` says in a word what it is, unless it is linear."""

    part: str
    label: str
    variables: tuple[str, ...]
    entries: tuple[Entry, ...]
    nature: str = ""
    by: str | None = None


def ratio_numbers(logs: pd.DataFrame) -> pd.DataFrame:
    """A ratio that involves sigma has a test of its own, which agrees with its limits."""
    return as_ratios("estimate", logs).assign(pvalue=logs.iloc[:, 3])


def under(prefix: str, table: Table) -> Table:
    """The rows of one cause, without its prefix."""
    own = table[np.array([name.startswith(prefix) for name in table.index], dtype=bool)]
    return own.set_axis([name.removeprefix(prefix) for name in own.index], axis=0)


def variable(expression: str) -> str:
    """What a reader knows an expression by: ``g`` for ``C(g, ...)``."""
    return display(factor_source(expression))


def _levels(encoder: Encoder, term: LinearTerm, name: str) -> tuple[Level, ...]:
    """A column's name taken apart, by the first of the term's products that could have made it."""
    for product in sorted(term.products, key=len, reverse=True):
        pattern = ":".join(re.escape(display(x)) + r"(?:\[(.*)\])?" for x, _ in product)
        if not (match := re.fullmatch(pattern, name, re.DOTALL)):
            continue
        levels = []
        for (expression, mode), text in zip(product, match.groups(), strict=True):
            base = encoder.factors[expression].base if mode == "reduced" else None
            if text is not None:
                levels.append(Level(variable(expression), text[2:] if base else text, base))
        return tuple(levels)
    return (Level(term.label, name),)


def linear_entries(
    encoder: Encoder, part: str, term: LinearTerm, numbers: pd.DataFrame, pvalue: float
) -> list[Entry]:
    names = [full_label(part, name) for name in term.names]
    entries = [
        Entry("estimate", name, _levels(encoder, term, column), *row)
        for name, column, row in zip(names, term.names, numbers.loc[names].to_numpy(), strict=True)
    ]
    if len(entries) == 1 and not entries[0].levels:
        return entries
    if not entries[0].levels:  # a number, beside the level of the rows that lack it
        entries[0] = replace(entries[0], levels=(Level(term.label, "per unit"),))
    items = [item for product in term.products for item in product]
    if len(items) == 1 and items[0][1] == "reduced":
        coding, name = encoder.factors[items[0][0]], variable(items[0][0])
        if coding.base is not None:
            entries = [replace(e, levels=(Level(name, e.levels[0].name),)) for e in entries]
            reference = Entry("reference", "", (Level(name, coding.base),))
            entries.insert(coding.levels.index(coding.base), reference)
    # The joint test of a single coefficient would only repeat its own.
    joint = pvalue if len(term.names) > 1 else math.nan
    return [Entry("heading", full_label(part, term.label), pvalue=joint), *entries]
