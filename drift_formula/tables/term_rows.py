"""The rows of a term in a table of models or a forest plot, with labels and rounded numbers."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pandas as pd

from drift_formula.data import Encoder
from drift_formula.data.columns import level_name
from drift_formula.data.model_matrix import LinearTerm
from drift_formula.engine.design.layout import class_name, full_label
from drift_formula.exceptions import DataWarning, warn
from drift_formula.formula.expressions import display, factor_source
from drift_formula.formula.spelling import suggest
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
    chosen = table[np.array([name.startswith(prefix) for name in table.index], dtype=bool)]
    return chosen.set_axis([name.removeprefix(prefix) for name in chosen.index], axis=0)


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


NOT_ESTIMABLE = "NE"
_TIMES = " \N{MULTIPLICATION SIGN} "
# Matches quoted text, a name in backticks, or a name that is neither a function nor a keyword.
_TOKEN = re.compile(r"""'[^']*'|"[^"]*"|`([^`]*)`|(?<![\w.])([^\W\d]\w*+)(?!\(|=[^=])""")


def one_line(value: object) -> str:
    """Return a value as text, with each run of white space replaced by one space."""
    return " ".join(str(value).split())


def cause_name(code: str) -> str:
    """Return ``cause 2`` for a numeric code, and a code such as ``relapse`` unchanged."""
    return f"cause {code}" if code.lstrip("-").isdigit() else code


def initials(ratio: str) -> str:
    """Return the abbreviation of a ratio, such as ``HR``."""
    return "".join(word[0] for word in ratio.upper().split())


def _given(labels: Mapping[Any, Any]) -> list[tuple[Any, str]]:
    """Return the keys with their labels, without the blanks that a codebook may have."""
    given = ((key, one_line(text)) for key, text in labels.items() if pd.isna(text) is not True)
    return [(key, text) for key, text in given if text]


class Labels:
    """The user's display names for terms, columns and levels.

    It records which names were looked up, so that it can warn of a misspelt key.
    """

    def __init__(self, labels: Any, levels: Any) -> None:
        labels, levels = ({} if each is None else each for each in (labels, levels))
        labels = labels.to_dict() if isinstance(labels, pd.Series) else labels
        if not isinstance(labels, Mapping) or any(isinstance(v, Mapping) for v in labels.values()):
            raise TypeError(
                'labels must be like {"age": "Age, years"}. For a factor\'s levels use levels=.'
            )
        if not (
            isinstance(levels, Mapping) and all(isinstance(v, Mapping) for v in levels.values())
        ):
            raise TypeError('levels must be like {"sex": {1: "Male", 2: "Female"}}.')
        self._labels = {lookup_key(key): (str(key), text) for key, text in _given(labels)}
        self._levels = {
            str(name): {level_name(level): text for level, text in _given(each)}
            for name, each in levels.items()
        }
        self._asked: set[str] = set()
        self._levels_asked: dict[str, set[str]] = {}

    def of(self, *names: str) -> str | None:
        """Return the label of the first of these names that has one."""
        self._asked.update(names)
        found = (self._labels[key][1] for key in map(lookup_key, names) if key in self._labels)
        return next(found, None)

    def expression(self, text: str, columns: Iterable[str]) -> str:
        """Return an expression's label, or else the expression with its columns relabelled."""
        if (label := self.of(text)) is not None or text in columns:
            return one_line(text if label is None else label)

        def relabelled(match: re.Match[str]) -> str:
            name = match[1] or match[2]
            return self.of(name) or name if name in columns else match[0]

        text = text[2:-1] if re.fullmatch(r"I\([^()]*\)", text) else text
        return one_line(_TOKEN.sub(relabelled, text))

    def term(self, block: Block, columns: Iterable[str]) -> str:
        """Return a term's label, or else a description such as ``Age (smooth, by Sex)``."""
        if (label := self.of(block.entries[0].name, block.label)) is not None:
            return label
        names = [self.expression(name, columns) for name in block.variables] or [block.label]
        if not block.nature:
            return _TIMES.join(names)
        by = f", by {self.expression(block.by, columns)}" if block.by else ""
        return f"{', '.join(names)} ({block.nature}{by})"

    def level(self, name: str, level: str) -> str:
        """Return the label of a level of the factor with this name."""
        self._levels_asked.setdefault(name, set()).add(level)
        return self._levels.get(name, {}).get(level, one_line(level))

    def cause(self, encoder: Encoder, code: str) -> str:
        """Return the label of a cause, which is a level of the status column."""
        status = variable(encoder.formula.response.arguments[-1])
        return self._levels.get(status, {}).get(code, cause_name(one_line(code)))

    def classes(self, encoder: Encoder) -> dict[str, str]:
        """Return the heading of each class that is compared with a reference, by its prefix."""
        response = variable(encoder.formula.response.arguments[0])
        names = {full_label(p, ""): self.level(response, class_name(p)) for p in encoder.classes}
        reference = next(iter(names.values()), "")
        return {prefix: f"{name} vs {reference}" for prefix, name in [*names.items()][1:]}

    def detail(self, entries: Sequence[Entry], bracketed: bool = False) -> str:
        """Return the label of an indented row, from the entry that each model has in it.

        Each comparison is put in brackets if there are several, or if ``bracketed`` is true.
        """
        words = [
            " vs ".join(self.level(name, each) for each in (level, against) if each is not None)
            for name, level, against in entries[0].levels
        ]
        label = self.of(*(entry.name for entry in entries if entry.name))
        words = [
            f"({text})" if level.against and (bracketed or words[1:]) else text
            for text, level in zip(words, entries[0].levels, strict=True)
        ]
        return _TIMES.join(words) if label is None else label

    def warn_of_unused(self) -> None:
        """Warn of unused keys that resemble a name here. Others may be meant for another table."""
        used = {*map(lookup_key, self._asked)}
        bare = sorted(name for name in self._asked if lookup_key(name) not in self._labels)
        unused = [(key, bare) for found, (key, _) in self._labels.items() if found not in used]
        factors = sorted(self._levels_asked.keys() - self._levels.keys())
        unused += [(key, factors) for key in self._levels if key not in self._levels_asked]
        for key, others in unused:
            if hint := suggest(key, others, nearness=0.8):
                warn(f"The table has no {key!r} to label.{hint}", DataWarning)
        for name, seen in self._levels_asked.items():
            given = self._levels.get(name, {}).keys()
            if given - seen and seen - given:
                warn(
                    f"levels names {min(given - seen)!r}, which {name} does not have. Its levels "
                    f"without a label are {', '.join(map(repr, sorted(seen - given)[:8]))}.",
                    DataWarning,
                )


def lookup_key(name: object) -> str:
    """Return a name without the spaces in its calls, so that spacing does not affect a match."""
    return str(name).replace(" ", "") if "(" in str(name) else str(name)


def _leading_decimal(size: float) -> int:
    """Return the decimal place of a number's first significant digit."""
    return -math.floor(math.log10(size)) if 0 < size < math.inf else 0


def _rounded(entry: Entry, ratio: bool, digits: int | None) -> list[str]:
    """Return the estimate and the ends of its confidence interval, with equally many decimals.

    The default is two decimals, or as many as tell the ends apart and give the larger one two
    significant digits. An interval that is hundreds wide gets none, unless it is that of a ratio.
    If an end would round to the null value, one more decimal shows on which side it lies.
    """
    values, margin = (entry.estimate, entry.lower, entry.upper), (entry.upper - entry.lower) / 2
    if digits is None:
        largest = max(map(abs, values))
        fewest = 2 if ratio or not margin >= 100 else 0
        digits = max(fewest, _leading_decimal(margin), _leading_decimal(largest) + 1)
        null_value = 1 if ratio else 0
        if any(round(end, digits) == null_value for end in values[1:]):
            digits += 1
        if (digits > 6 and largest < 0.1) or (largest >= 1e7 and not ratio):
            figures = min(max(_leading_decimal(margin) - _leading_decimal(largest), 2), 8)
            return [f"{value:.{figures}e}" for value in values]
    texts = []
    for value in values:
        text = f"{value:z,.{digits}f}"
        if ratio and value and (value >= 1e5 or not text.strip("0.")):
            text = f"{value:.2g}"
        texts.append(text)
    return texts


def _p_value(value: float) -> str:
    if math.isnan(value):
        return ""
    if value < 0.001:
        return "<0.001"
    return ">0.999" if value > 0.999 else f"{value:.3f}"


class Cell(NamedTuple):
    """What is printed for one model in one row."""

    estimate: str = ""
    pvalue: str = ""


def cell(entry: Entry, ratio: bool, digits: int | None) -> Cell:
    """Return an entry's numbers as they are printed. ``ratio`` says whether they are ratios."""
    pvalue = _p_value(entry.pvalue)
    if entry.kind == "count":
        return Cell(f"{round(entry.estimate, 1):,.12g}")
    if entry.kind == "statistic":
        return Cell("" if math.isnan(entry.estimate) else f"{entry.estimate:z,.1f}")
    if entry.kind in ("heading", "reference"):
        return Cell("Reference" if entry.kind == "reference" else "", pvalue)
    if math.isnan(entry.estimate):
        return Cell(NOT_ESTIMABLE if entry.kind == "estimate" else "Included", pvalue)
    if entry.kind == "estimate":
        value, lower, upper = _rounded(entry, ratio, digits)
        return Cell(f"{value} ({lower} to {upper})", pvalue)
    if entry.kind == "edf":
        return Cell(f"edf {entry.estimate:,.1f}", pvalue)
    decimals = min(max(_leading_decimal(entry.estimate) + 1, 2), 4) if digits is None else digits
    return Cell(f"{entry.kind} {entry.estimate:,.{decimals}f}", pvalue)
