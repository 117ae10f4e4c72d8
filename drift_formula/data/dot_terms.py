"""Expand dot terms, such as ``nb(.)`` and ``deep(.)``, to suit the columns of a table."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pandas as pd

from drift_formula.data.array_columns import holds_arrays
from drift_formula.data.dataset import Factor
from drift_formula.data.table import Table
from drift_formula.data.weights import raw_weights
from drift_formula.distributions.parameters import Prior
from drift_formula.exceptions import DataError, DataWarning, warn
from drift_formula.formula.expansion import DOT
from drift_formula.formula.expressions import display, quote, unquote
from drift_formula.formula.functions import columns_read
from drift_formula.formula.models import parameters_of
from drift_formula.formula.spec import Formula, Part, TermSpec
from drift_formula.formula.spelling import listing
from drift_formula.formula.term_kinds import KINDS, LINEAR, SHRUNK

# With fewer rows, the standard error of a level's effect exceeds a fifth of the residual standard
# deviation, and that of its sigma exceeds a sixth of sigma.
_RARE_ROWS = 20
# Factors with more levels are shrunk, as their table of coefficients would be too long to read.
_LISTED_LEVELS = 10
# Each ridge-penalised level adds a row to the dense information matrix. With more levels than this,
# the sparse fit of a random effect is faster.
_RIDGE_LEVELS = 500
# The most column names that a note lists.
_SHOWN = 100

_RANDOM = next(kind for kind in KINDS.values() if kind.random)
_ID = re.compile(r"(?i:(^|[\W_])(id|rownames?)$|^unnamed: \d+$)|[a-z]I[dD]$")
TIME_NAME = re.compile(r"(?i)year|time|month|week|day|date|period|quarter|^(t|age|yr)$")
_TERM_NAMES = {LINEAR.name: "ordinary terms", SHRUNK.name: "shrunk levels", _RANDOM.name: "groups"}


@dataclass(frozen=True)
class ValueCounts:
    """The distinct values of a column, or a random sample of them, and how often each occurs.

    Attributes
    ----------
    name, kind : str
        Those of the column.
    values : ndarray
        Numbers, or a number for each level, in order of appearance.
    counts, weights : ndarray
        The rows and the total weight of the missing values, and then of each of ``values``.
    rows : int
        The number of rows that have any value.
    checksum : bytes
        A hash of the rows' values, without their labels or units.
    """

    name: str
    kind: str
    values: np.ndarray
    counts: np.ndarray
    weights: np.ndarray
    rows: int
    checksum: bytes

    @classmethod
    def of(
        cls,
        name: str,
        kind: str,
        values: np.ndarray,
        frequencies: np.ndarray | None,
        first: np.ndarray | None = None,
    ) -> "ValueCounts":
        """Count the values. For a part of a column, ``first`` has the whole one's first values."""
        codes, distinct = pd.factorize(values)
        counts, weights = (
            np.bincount(codes + 1, w, len(distinct) + 1) for w in (None, frequencies)
        )
        known = distinct if first is None else first
        if len(known) > _LISTED_LEVELS and not _is_factor(name, kind, known):
            content = _without_units(values, known)
        else:
            content = codes if first is None else pd.Index(first).get_indexer(pd.Index(values))
        checksum = hashlib.sha256(content.tobytes()).digest()
        return cls(name, kind, distinct, counts, weights, int(counts[1:].sum()), checksum)


@dataclass(frozen=True)
class ColumnProfile:
    """The properties of a column that decide which term it gets.

    Attributes
    ----------
    expression : str
        How a term refers to the column.
    factor, array : bool
    distinct : int
        The number of distinct values.
    rare : bool
        Whether some value has too few rows for an unpenalised coefficient.
    is_identifier : bool
    key : bytes
        A hash that is equal for two columns that differ only in their labels or units.
    """

    expression: str
    factor: bool
    distinct: int
    rare: bool
    is_identifier: bool
    key: bytes
    array: bool = False

    @classmethod
    def of(
        cls, table: Table, name: str, keep: bool, frequencies: np.ndarray | None
    ) -> "ColumnProfile":
        """Profile a column. With ``keep``, being missing counts as one more value."""
        if holds_arrays(table.series(name)):
            return cls(quote(name), False, len(table), False, False, name.encode(), array=True)
        values = table.column(name, column := table.describe(name)[0])
        if isinstance(values, Factor):
            values = np.where(values.codes < 0, np.nan, values.codes)
        return cls.of_counts(ValueCounts.of(name, column.kind, values, frequencies), keep)

    @classmethod
    def of_counts(cls, found: ValueCounts, keep: bool) -> "ColumnProfile":
        name, distinct, counts, totals = found.name, found.values, found.counts[1:], found.weights
        factor, whole = _is_factor(name, found.kind, distinct), _are_whole(found.kind, distinct)
        # If nine rows in ten have a level of their own, nine new rows in ten will have a new level.
        is_identifier = factor and (counts == 1).sum() > 0.9 * counts.sum()
        if whole and len(distinct) == counts.sum() > 1 and not TIME_NAME.search(name):
            # This is the expected number of ties among measurements. None where 10 are expected
            # means that the values are unique by design.
            is_identifier |= len(distinct) * found.rows / (2 * np.ptp(distinct)) > 10
        # A curve through a few distinct values is as flexible as a factor, so it is hashed as one.
        key = found.checksum
        if not factor and max(2, totals[1:].sum() / _RARE_ROWS) < len(distinct) <= _LISTED_LEVELS:
            key += _without_units(distinct, distinct).tobytes()
        has_missing = bool(keep and found.rows and found.counts[0])
        factor |= has_missing and len(distinct) == 1
        expression = f"C({quote(name)})" if factor and found.kind != "factor" else quote(name)
        rare = _has_rare_level(totals if has_missing else totals[1:])
        return cls(expression, factor, len(distinct) + has_missing, rare, bool(is_identifier), key)

    @classmethod
    def of_values(cls, expression: str, values: np.ndarray | Factor) -> "ColumnProfile":
        """Profile an expression that the user wrote, which is never an identifier or a copy."""
        factor = isinstance(values, Factor)
        codes = values.codes if isinstance(values, Factor) else pd.factorize(values)[0]
        counts = np.bincount(codes[codes >= 0])
        return cls(expression, factor, int((counts > 0).sum()), _has_rare_level(counts), False, b"")

    def term(self, dot: TermSpec, prior: Prior) -> TermSpec | None:
        """Return the column's main effect, or None. Under a strong prior it is always penalised."""
        label, arguments = display(self.expression), (self.expression,)
        if self.array:
            return None
        if self.factor and self.distinct > _RIDGE_LEVELS:
            groups = TermSpec(f"{_RANDOM.name}({self.expression})", _RANDOM.name, arguments)
            return None if prior.strong else groups
        if self.factor and (prior.strong or self.rare or self.distinct > _LISTED_LEVELS):
            return TermSpec(label, SHRUNK.name, arguments)
        if self.factor or (self.distinct <= 2 and not prior.strong):
            return TermSpec(label, LINEAR.name, arguments)
        return replace(dot, label=dot.label.replace(DOT, self.expression, 1), arguments=arguments)


def _has_rare_level(totals: np.ndarray) -> bool:
    return bool(totals[totals > 0].min(initial=_RARE_ROWS) < min(_RARE_ROWS, totals.sum() / 10))


def _are_whole(kind: str, values: np.ndarray) -> bool:
    return kind == "number" and bool(np.isfinite(values).all() and not (values % 1).any())


def _is_factor(name: str, kind: str, distinct: np.ndarray) -> bool:
    """Return whether a column holds levels, or whole numbers that its name shows to be codes."""
    coded = bool(_ID.search(name)) and len(distinct) > 2 and _are_whole(kind, distinct)
    return kind == "factor" or coded


def _without_units(values: np.ndarray, distinct: np.ndarray) -> np.ndarray:
    """Return the values on a scale on which the first two distinct ones are 0 and 1."""
    with np.errstate(all="ignore"):
        scaled = np.round((values - distinct[0]) / (distinct[1] - distinct[0]), 6) + 0.0
    return np.nan_to_num(scaled, nan=np.pi)


@dataclass
class Dots:
    """Expands the dot terms of one formula, and collects ``notes`` and the columns ``taken``.

    ``keep`` says whether missing values are kept. ``weights`` names any column of frequency
    weights, which count towards whether a level is rare. If the table has only some of the rows,
    ``profiles`` has each column's profile in all of them, or the error that prevented it.
    """

    table: Table
    keep: bool
    weights: str | None
    profiles: dict[str, ColumnProfile | DataError] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    taken: dict[str, None] = field(default_factory=dict)
    _left_out: dict[str, str] = field(default_factory=dict)
    _listed: dict[frozenset[str], str] = field(default_factory=dict)

    def expand(self, formula: Formula) -> Formula:
        parts = {name: self._part(formula, name) for name in formula.parts}
        if self._left_out:
            reasons = [f"{name} ({why})" for name, why in self._left_out.items()]
            self.notes.append(f"Left out of the dot terms: {listing(reasons, _SHOWN)}.")
        if names := [name for name in self._left_out if self._profile(name).is_identifier]:
            warn(
                f"The dot terms leave out {listing(names)}, because a column with a different "
                f"value in nearly every row looks like an identifier. To confirm this, write - "
                f"{quote(names[0])}. To use the column, give it a term of its own.",
                DataWarning,
            )
        return replace(formula, parts=parts)

    def _part(self, formula: Formula, name: str) -> Part:
        part, prior = formula.parts[name], parameters_of(formula.model)[name].prior
        linear, special, labels = list(part.linear), [], list(part.labels)
        for spec in part.special:
            if DOT not in spec.arguments:
                special.append(spec)
                continue
            cut = spec.arguments.index(DOT)
            profiles = list(self._usable(formula, part, spec.arguments[cut + 1 :]))
            at = labels.index(spec.label)
            del labels[at]
            if spec.traits.curve:
                found = (profile.term(spec, prior) for profile in profiles)
                terms = [term for term in found if term and term.label not in labels]
                meaning = self._in_words(terms, name, spec.label)
                if arrays := [display(profile.expression) for profile in profiles if profile.array]:
                    meaning += f". It skips {listing(arrays)}, as only deep() takes arrays"
            else:
                inputs = (
                    p.expression
                    for p in profiles
                    if (not p.factor or p.distinct <= _RIDGE_LEVELS)
                    and (spec.traits.takes_arrays or not p.array)
                )
                arguments = (*spec.arguments[:cut], *inputs)
                terms = [replace(spec, arguments=arguments)] if arguments or spec.lag_inputs else []
                columns = self._listing(
                    [*map(display, arguments)], f"the {name} part's {spec.label}"
                )
                meaning = f"a network of {columns}"
            labels[at:at] = [term.label for term in terms]
            linear += [term.arguments for term in terms if term.traits is LINEAR]
            special += [term for term in terms if term.traits is not LINEAR]
            meaning = meaning if terms else "no column"
            self.notes.append(f"In the {name} part, {spec.label} stands for {meaning}.")
        return Part(tuple(sorted(linear, key=len)), tuple(special), tuple(labels), part.intercept)

    def _usable(
        self, formula: Formula, part: Part, free: tuple[str, ...]
    ) -> Iterator[ColumnProfile]:
        """Yield the candidates that are not constant, identifiers or copies of a column in use."""
        flow = [x for s in formula.location.special if s.traits.enters == "flow" for x in s.inputs]
        named = [x for term in part.terms if DOT not in term.arguments for x in term.inputs]
        earlier: dict[bytes, str] = {}
        for name in self._reads(*formula.response.outcomes, *named):
            try:
                earlier.setdefault(self._profile(name).key, name)
            except DataError:  # its own term may convert it differently
                continue
        in_flow = self._reads(*flow)
        for name in (name for name in map(unquote, free) if name not in in_flow):
            try:
                profile = self._profile(name)
            except DataError as error:
                raise DataError(f"{error} To leave it out, write - {quote(name)}.") from None
            if profile.distinct < 2:
                self._left_out[name] = "constant" if profile.distinct else "always missing"
            elif profile.is_identifier:
                self._left_out[name] = "an identifier"
            elif (first := earlier.setdefault(profile.key, name)) != name:
                self._left_out[name] = f"the same as {first}"
            else:
                self.taken[name] = None
                yield profile

    def _reads(self, *expressions: str) -> tuple[str, ...]:
        return columns_read(self.table.frame.columns, self.table.context, *expressions)

    def _profile(self, name: str) -> ColumnProfile:
        if name not in self.profiles:
            self.profiles[name] = ColumnProfile.of(self.table, name, self.keep, self._frequencies)
        if isinstance(found := self.profiles[name], DataError):
            raise found
        return found

    @cached_property
    def _frequencies(self) -> np.ndarray | None:
        """The frequency weights, if any. Invalid ones are rejected or dropped later."""
        weights = raw_weights(self.table.frame, self.weights)
        return None if weights is None else np.nan_to_num(weights)

    def _in_words(self, terms: list[TermSpec], part: str, label: str) -> str:
        names, columns = defaultdict(list), [display(term.arguments[0]) for term in terms]
        for term, column in zip(terms, columns, strict=True):
            names[_TERM_NAMES.get(term.kind, "curves")].append(column)
        phrases = [
            f"{words} of " + self._listing(each, f"the {part} part's {words}")
            for words, each in names.items()
        ]
        self._listed.setdefault(frozenset(columns), f"the {part} part's {label}")
        return "; ".join(phrases)

    def _listing(self, columns: list[str], owner: str) -> str:
        """List the columns, or refer to an earlier note that lists them if that is shorter."""
        names, first = (
            listing(columns, _SHOWN),
            self._listed.setdefault(frozenset(columns), owner),
        )
        return names if first == owner else min(names, f"the columns of {first}", key=len)
