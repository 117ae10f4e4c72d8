"""The rows of a term in a table of models or a forest plot, before labelling and rounding."""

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
Indexed = TypeVar("Indexed", pd.Series, pd.DataFrame)


class Level(NamedTuple):
    """A level of a factor, or one column of a basis.

    In an interaction, ``against`` is the reference level with which it is compared.
    """

    variable: str
    name: str
    against: str | None = None


@dataclass(frozen=True)
class Entry:
    """The numbers of one model in one row.

    Attributes
    ----------
    kind : str
        ``heading``, ``reference`` or ``estimate``. The kinds ``edf``, ``SD``, ``count`` and
        ``statistic`` hold that number in ``estimate``, and have no confidence interval.
    name : str
        The name of the term or coefficient in the results.
    levels : tuple of Level
        The levels that the row is about. A term's own row has none.
    lower, upper : float
        The confidence interval.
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
    """All the rows of one term in one model.

    Attributes
    ----------
    part : str
        The parameter of the distribution that the term belongs to.
    entries : tuple of Entry
        The term's own row, followed by any rows for its levels.
    nature : str
        A short description, such as ``smooth``. It is empty for a linear term.
    by : str, optional
        The variable in its ``by=`` argument.
    """

    part: str
    label: str
    variables: tuple[str, ...]
    entries: tuple[Entry, ...]
    nature: str = ""
    by: str | None = None


def ratio_numbers(logs: pd.DataFrame) -> pd.DataFrame:
    """Return ratios with confidence intervals and p-values, from the table of their logarithms.

    The p-value of a ratio that involves sigma agrees with its interval, and so differs from that
    of the coefficient.
    """
    return as_ratios("estimate", logs).assign(pvalue=logs.iloc[:, 3])


def under(prefix: str, table: Indexed) -> Indexed:
    """Return the rows of one cause, with its prefix removed from their names."""
    own = table[np.array([name.startswith(prefix) for name in table.index], dtype=bool)]
    return own.set_axis([name.removeprefix(prefix) for name in own.index], axis=0)


def variable(expression: str) -> str:
    """Return the name by which a reader knows an expression: ``g`` for ``C(g, ...)``."""
    return display(factor_source(expression))


def _levels(encoder: Encoder, term: LinearTerm, name: str) -> tuple[Level, ...]:
    """Return the levels in a coefficient's name, parsed by the first product that matches it."""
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
    """Return the rows of a linear term, whose joint test has this p-value."""
    names = [full_label(part, name) for name in term.names]
    entries = [
        Entry("estimate", name, _levels(encoder, term, column), *row)
        for name, column, row in zip(names, term.names, numbers.loc[names].to_numpy(), strict=True)
    ]
    if len(entries) == 1 and not entries[0].levels:
        return entries
    if not entries[0].levels:  # a slope, followed by the effect of a missing value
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
