"""What ``nb(.)``, ``s(.)`` and ``deep(.)`` stand for in a table, column by column."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pandas as pd

from drift_formula.data.array_columns import holds_arrays
from drift_formula.data.columns import describe, to_factor, to_numbers
from drift_formula.data.table import has_column, raw_column
from drift_formula.distributions.parameters import Prior
from drift_formula.exceptions import DataError, DataWarning, warn
from drift_formula.formula.allowlist import columns_read
from drift_formula.formula.expansion import DOT
from drift_formula.formula.expressions import display, quote, unquote
from drift_formula.formula.models import parameters_of
from drift_formula.formula.options import Context
from drift_formula.formula.spec import Formula, Part, TermSpec
from drift_formula.formula.spelling import listing
from drift_formula.formula.term_kinds import KINDS, LINEAR, SHRUNK

# Under this many rows a level's own effect is uncertain by over a fifth of the noise, and its
# sigma by over a sixth.
RARE_ROWS = 20
LISTED_LEVELS = 10  # more make a table of coefficients that nobody reads
# Each level that is shrunk by a ridge is a row of the information matrix. Past this many, the
# sparse fit of a random effect is the cheaper one.
RIDGE_LEVELS = 500
_SHOWN = 100  # names in a note

_RANDOM = next(kind for kind in KINDS.values() if kind.random)
_ID = re.compile(r"(?i:(^|[\W_])(id|rownames?)$|^unnamed: \d+$)|[a-z]I[dD]$")
_TIME = re.compile(r"(?i)year|time|month|week|day|date|period|quarter|^(t|age|yr)$")
_WORDS = {LINEAR.name: "ordinary terms", SHRUNK.name: "shrunk levels", _RANDOM.name: "groups"}


@dataclass(frozen=True)
class Profile:
    """What a column holds. Two columns of one ``key`` say the same, in other words or units."""

    expression: str
    factor: bool
    distinct: int
    rare: bool
    identifies: bool
    key: bytes
    array: bool = False

    @classmethod
    def of(cls, series: pd.Series, keep: bool, frequencies: np.ndarray) -> "Profile":
        """With ``keep``, to be missing is one more value."""
        name = str(series.name)
        if holds_arrays(series):
            return cls(quote(name), False, len(series), False, False, name.encode(), array=True)
        column = describe(series, as_factor=False)[0]
        if factor := column.kind == "factor":
            codes = to_factor(series).codes
            values = np.where(codes < 0, np.nan, codes)
        else:
            values = to_numbers(series, column)
        codes, distinct = pd.factorize(values)
        counts, expression = np.bincount(codes[codes >= 0], minlength=1), quote(name)
        rows, whole = int(counts.sum()), column.kind == "number" and _are_whole(distinct)
        if whole and _ID.search(name) and len(distinct) > 2:
            factor, expression = True, f"C({expression})"
        # Where nine rows in ten have a level to themselves, so will nine new rows in ten.
        identifies = factor and (counts == 1).sum() > 0.9 * rows
        if whole and len(distinct) == rows > 1 and not _TIME.search(name):
            # Measurements would tie about this often. None with 10 expected is no chance.
            identifies |= rows**2 / (2 * np.ptp(distinct)) > 10
        totals = np.bincount(codes + 1, frequencies, 2)
        # A curve through a few values can be any function of them, as a factor is.
        if factor or len(distinct) <= max(2, min(LISTED_LEVELS, totals[1:].sum() / RARE_ROWS)):
            content = codes
        else:
            with np.errstate(all="ignore"):
                content = np.round((values - distinct[0]) / (distinct[1] - distinct[0]), 6) + 0.0
            content = np.nan_to_num(content, nan=np.pi)
        gaps = keep and 0 < rows < len(codes)
        if gaps and len(distinct) == 1 and not factor:
            factor, expression = True, f"C({expression})"
        totals = totals[not gaps :]
        rare = totals[totals > 0].min(initial=RARE_ROWS) < min(RARE_ROWS, totals.sum() / 10)
        key = hashlib.sha256(content.tobytes()).digest()
        return cls(expression, factor, len(distinct) + gaps, bool(rare), bool(identifies), key)

    def term(self, dot: TermSpec, prior: Prior) -> TermSpec | None:
        """Its main effect. Under a strong prior all are shrunk, as a curve's linear part is."""
        label, arguments = display(self.expression), (self.expression,)
        if self.array:
            return None
        if self.factor and self.distinct > RIDGE_LEVELS:
            groups = TermSpec(f"{_RANDOM.name}({self.expression})", _RANDOM.name, arguments)
            return None if prior.strong else groups
        if self.factor and (prior.strong or self.rare or self.distinct > LISTED_LEVELS):
            return TermSpec(label, SHRUNK.name, arguments)
        if self.factor or (self.distinct <= 2 and not prior.strong):
            return TermSpec(label, LINEAR.name, arguments)
        return replace(dot, label=dot.label.replace(DOT, self.expression, 1), arguments=arguments)


def _are_whole(values: np.ndarray) -> bool:
    return bool(np.isfinite(values).all() and not (values % 1).any())


@dataclass
class Dots:
    """Expands the dots of one formula. It gathers ``notes``, and the columns ``taken``.

    ``weights`` names a column of frequencies, by which a level is rare or not.
    """

    frame: pd.DataFrame
    context: Context
    keep: bool
    weights: str | None
    notes: list[str] = field(default_factory=list)
    taken: dict[str, None] = field(default_factory=dict)
    _profiles: dict[str, Profile] = field(default_factory=dict)
    _left_out: dict[str, str] = field(default_factory=dict)
    _listed: dict[frozenset[str], str] = field(default_factory=dict)

    def expand(self, formula: Formula) -> Formula:
        parts = {name: self._part(formula, name) for name in formula.parts}
        if self._left_out:
            reasons = [f"{name} ({why})" for name, why in self._left_out.items()]
            self.notes.append(f"Left out of the dots: {listing(reasons, _SHOWN)}.")
        if names := [name for name in self._left_out if self._profiles[name].identifies]:
            warn(
                f"The dots leave out {listing(names)}: with another value in nearly every row, "
                f"that looks like an identifier. To confirm it write - {quote(names[0])}, and to "
                "use it give it a term of its own.",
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
                    p.expression for p in profiles if not p.factor or p.distinct <= RIDGE_LEVELS
                )
                arguments = (*spec.arguments[:cut], *inputs)
                terms = [replace(spec, arguments=arguments)] if arguments else []
                columns = self._listing([*map(display, arguments)], f"the {name}'s {spec.label}")
                meaning = f"a network of {columns}"
            labels[at:at] = [term.label for term in terms]
            linear += [term.arguments for term in terms if term.traits is LINEAR]
            special += [term for term in terms if term.traits is not LINEAR]
            meaning = meaning if terms else "no column"
            self.notes.append(f"In the {name}, {spec.label} stands for {meaning}.")
        return Part(tuple(sorted(linear, key=len)), tuple(special), tuple(labels), part.intercept)

    def _usable(self, formula: Formula, part: Part, free: tuple[str, ...]) -> Iterator[Profile]:
        """Of the columns that say something which the response and the other terms do not."""
        flow = [x for s in formula.location.special if s.traits.enters == "flow" for x in s.inputs]
        named = [x for term in part.terms if DOT not in term.arguments for x in term.inputs]
        earlier: dict[bytes, str] = {}
        for name in self._reads(*formula.response.outcomes, *named):
            try:
                earlier.setdefault(self._profile(name).key, name)
            except DataError:  # its own term may read it in another way
                continue
        in_flow = self._reads(*flow)
        for name in (name for name in map(unquote, free) if name not in in_flow):
            try:
                profile = self._profile(name)
            except DataError as error:
                raise DataError(f"{error} To leave it out, write - {quote(name)}.") from None
            if profile.distinct < 2:
                self._left_out[name] = "constant" if profile.distinct else "always missing"
            elif profile.identifies:
                self._left_out[name] = "an identifier"
            elif (first := earlier.setdefault(profile.key, name)) != name:
                self._left_out[name] = f"the same as {first}"
            else:
                self.taken[name] = None
                yield profile

    def _reads(self, *expressions: str) -> tuple[str, ...]:
        return columns_read(self.frame.columns, self.context, *expressions)

    def _profile(self, name: str) -> Profile:
        if name not in self._profiles:
            series = raw_column(self.frame, name)
            self._profiles[name] = Profile.of(series, self.keep, self._frequencies)
        return self._profiles[name]

    @cached_property
    def _frequencies(self) -> np.ndarray:
        """Weights that are not usable are refused or dropped later."""
        if self.weights is not None and has_column(self.frame, self.weights):
            series = raw_column(self.frame, self.weights)
            if (column := describe(series, as_factor=False)[0]).kind != "factor":
                return np.nan_to_num(to_numbers(series, column))
        return np.ones(len(self.frame))

    def _in_words(self, terms: list[TermSpec], part: str, label: str) -> str:
        names, columns = defaultdict(list), [display(term.arguments[0]) for term in terms]
        for term, column in zip(terms, columns, strict=True):
            names[_WORDS.get(term.kind, "curves")].append(column)
        phrases = [
            f"{words} of " + self._listing(each, f"the {part}'s {words}")
            for words, each in names.items()
        ]
        self._listed.setdefault(frozenset(columns), f"the {part}'s {label}")
        return "; ".join(phrases)

    def _listing(self, columns: list[str], owner: str) -> str:
        """Their names, or if that is shorter the owner under which a note has listed them."""
        names, first = listing(columns, _SHOWN), self._listed.setdefault(frozenset(columns), owner)
        return names if first == owner else min(names, f"the columns of {first}", key=len)
