"""A parsed formula: what was asked for, before any data is seen."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from drift_formula.formula.expressions import display
from drift_formula.formula.models import ModelSpec
from drift_formula.formula.term_kinds import LINEAR, TermKind, kind_named

# The derivative of a curve that each shape holds, and its sign.
SHAPES = {"increasing": (1, 1), "decreasing": (1, -1), "convex": (2, 1), "concave": (2, -1)}


@dataclass(frozen=True)
class ResponseSpec:
    """``kind`` is ``plain``, ``surv``, ``interval`` or ``binomial``, of these expressions.

    ``Causes`` is a ``surv`` with ``censoring``, the code of its rows that had no event.
    """

    label: str
    kind: str
    arguments: tuple[str, ...]
    censoring: str | None = None

    @property
    def competing(self) -> bool:
        return self.censoring is not None

    @property
    def censored(self) -> bool:
        """Whether it is ``Surv`` or ``Interval``."""
        return self.kind in ("surv", "interval")

    @property
    def trials(self) -> str | None:
        """The second argument of ``Binomial``."""
        return self.arguments[1] if self.kind == "binomial" else None

    @property
    def measured(self) -> str:
        """What an axis of its values is called: the time, the successes, or the whole label."""
        return self.outcomes[0].strip("`") if self.kind in ("surv", "binomial") else self.label

    @property
    def outcomes(self) -> tuple[str, ...]:
        """The arguments that are not known beforehand, as an entry time and the trials are."""
        return self.arguments[:1] if self.trials else self.arguments[-2:]


@dataclass(frozen=True)
class TermSpec:
    """A term, whose ``kind`` names its row in the table of terms.

    ``label`` is the term as typed, with spacing normalised. ``arguments`` and ``by`` are
    expressions, and the keys of their values in ``Dataset.variables``. ``period`` and ``k`` have
    one entry per argument. ``net`` is a name in the context. A random term's groups each have its
    ``slopes``, which are linear terms as in `Part`, and any ``intercept``. With ``numeric_by``, the
    term is multiplied by ``by``, which is otherwise a factor. A search keeps at ``most`` so many
    pairs of its arguments.
    """

    label: str
    kind: str
    arguments: tuple[str, ...]
    by: str | None = None
    period: tuple[float | None, ...] | None = None
    k: tuple[int, ...] | None = None
    units: tuple[int, ...] | None = None
    activation: str | None = None
    dropout: float | None = None
    net: str | None = None
    lags: int | None = None
    tensor: bool = False
    slopes: tuple[tuple[str, ...], ...] = ()
    intercept: bool = True
    correlated: bool = True
    shape: str | None = None
    numeric_by: bool = False
    most: int | None = None

    @property
    def traits(self) -> TermKind:
        return kind_named(self.kind)

    @property
    def expressions(self) -> tuple[str, ...]:
        """Its arguments, and its ``by``."""
        return self.arguments if self.by is None else (*self.arguments, self.by)

    @property
    def inputs(self) -> tuple[str, ...]:
        """All that it reads: those, and the factors of its slopes."""
        return (*self.expressions, *(x for term in self.slopes for x in term))

    @property
    def grouping(self) -> tuple[str, ...]:
        """The expressions that are factors, whatever they hold."""
        if self.numeric_by:
            return ()
        return self.expressions[0 if self.traits.groups else len(self.arguments) :]

    def pair(self, first: str, second: str) -> "TermSpec":
        """The term that this search would find for two of its arguments."""
        kind = self.traits.finds
        return TermSpec(f"{kind}({first}, {second})", kind, (first, second))

    def found(self, labels: Iterable[str]) -> Iterator["TermSpec"]:
        """Those of these terms that this search may have found."""
        for label in labels if self.traits.finds else ():
            firsts = (x for x in self.arguments if label.startswith(f"{self.traits.finds}({x}, "))
            pairs = (self.pair(first, second) for first in firsts for second in self.arguments)
            yield from (pair for pair in pairs if pair.label == label)


@dataclass(frozen=True)
class Part:
    """The terms of one parameter of the distribution.

    ``linear`` holds each formulaic term as the expressions of its factors, with ``.`` expanded and
    the factor of any ``by=`` added. ``labels`` lists every term, linear or special, as typed.
    """

    linear: tuple[tuple[str, ...], ...] = ()
    special: tuple[TermSpec, ...] = ()
    labels: tuple[str, ...] = ()
    intercept: bool = True

    @property
    def terms(self) -> tuple[TermSpec, ...]:
        """The linear terms, then the special ones."""
        return (*(TermSpec(term_label(t), LINEAR.name, t) for t in self.linear), *self.special)

    @property
    def strata(self) -> tuple[str, ...]:
        """The factors whose levels have flows of their own."""
        return tuple(x for spec in self.special if spec.traits.stratifies for x in spec.arguments)

    def with_found(self, labels: Iterable[str]) -> "Part":
        """With those of a fit's terms that a search found in place of that search."""
        for search in (spec for spec in self.special if spec.traits.finds):
            found = [*search.found(x for x in dict.fromkeys(labels) if x not in self.labels)]
            at, others = self.labels.index(search.label), (s for s in self.special if s != search)
            shown = (*self.labels[:at], *(spec.label for spec in found), *self.labels[at + 1 :])
            return replace(self, special=(*others, *found), labels=shown)
        return self


@dataclass(frozen=True)
class Formula:
    """``parts`` has the terms of the location, and of each other parameter that was given any.

    ``model`` is None where the response is left to choose it.
    """

    text: str
    response: ResponseSpec
    parts: dict[str, Part]
    model: ModelSpec | None

    @property
    def location(self) -> Part:
        return self.parts["location"]

    def part(self, name: str) -> Part:
        """The terms of a parameter. One without a part of the formula is a constant."""
        return self.parts.get(name, Part())

    @property
    def special(self) -> tuple[TermSpec, ...]:
        """The special terms of all parts."""
        return tuple(spec for part in self.parts.values() for spec in part.special)

    @property
    def terms(self) -> tuple[TermSpec, ...]:
        """All terms of all parts."""
        return tuple(spec for part in self.parts.values() for spec in part.terms)


def term_label(term: Sequence[str]) -> str:
    """The label of a term, from its factors' expressions."""
    return ":".join(map(display, term))
