"""The dataclasses of a parsed formula. They do not depend on any data."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from drift_formula.formula.expressions import display
from drift_formula.formula.models import ModelSpec
from drift_formula.formula.term_kinds import LINEAR, TermKind, kind_named

# For each shape constraint, the order of the constrained derivative and its sign.
SHAPES = {"increasing": (1, 1), "decreasing": (1, -1), "convex": (2, 1), "concave": (2, -1)}


@dataclass(frozen=True)
class ResponseSpec:
    """The response of a formula.

    Attributes
    ----------
    label : str
        The response as it is shown.
    kind : str
        ``plain``, ``surv``, ``interval`` or ``binomial``. ``Causes`` has the kind ``surv``.
    arguments : tuple of str
        Its expressions, starting with the entry time if there is one.
    censoring : str, optional
        For ``Causes``, the status code of censored observations.
    """

    label: str
    kind: str
    arguments: tuple[str, ...]
    censoring: str | None = None

    @property
    def competing(self) -> bool:
        """Whether the response is ``Causes``, for competing risks."""
        return self.censoring is not None

    @property
    def censored(self) -> bool:
        """Whether the response is ``Surv``, ``Causes`` or ``Interval``."""
        return self.kind in ("surv", "interval")

    @property
    def trials(self) -> str | None:
        """The expression for the number of trials, if the response is ``Binomial``."""
        return self.arguments[1] if self.kind == "binomial" else None

    @property
    def measured(self) -> str:
        """The axis label for its values: the time, the successes, or the whole label."""
        return self.outcomes[0].strip("`") if self.kind in ("surv", "binomial") else self.label

    @property
    def outcomes(self) -> tuple[str, ...]:
        """The arguments that are random, which excludes an entry time and the trials."""
        return self.arguments[:1] if self.trials else self.arguments[-2:]


@dataclass(frozen=True)
class TermSpec:
    """One term of a formula. Options that are not listed below hold the values as typed.

    Attributes
    ----------
    label : str
        The term as typed, with normalised spacing.
    kind : str
        The name of its row in the table of terms.
    arguments, by : str
        Expressions, which are also the keys of their values in ``Dataset.variables``.
    period, k : tuple, optional
        One entry per argument.
    net : str, optional
        The name of a torch module in the context.
    lags, steps
        The longest lag, and the lags in increasing order unless they are all those up to it.
    lag_inputs : tuple of TermSpec
        The ``lags`` among the inputs of a network, which are not among its arguments.
    slopes, intercept, correlated
        The effects that vary between the groups of a random term. Slopes are as `Part.linear`.
    numeric_by : bool
        Whether ``by`` is a number that multiplies the term, rather than a factor.
    most : int, optional
        The largest number of pairs that ``interactions`` may select.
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
    steps: tuple[int, ...] | None = None
    lag_inputs: tuple["TermSpec", ...] = ()

    @property
    def chosen_lags(self) -> tuple[int, ...]:
        return self.steps or tuple(range(1, 1 + (self.lags or 0)))

    @property
    def network_inputs(self) -> tuple[str, ...]:
        """The keys in ``Dataset.variables`` of its arguments, and then of its lags."""
        return (*self.arguments, *(spec.label for spec in self.lag_inputs))

    @property
    def traits(self) -> TermKind:
        """The term's row in the table of terms."""
        return kind_named(self.kind)

    @property
    def expressions(self) -> tuple[str, ...]:
        """The arguments, followed by ``by`` if there is one."""
        return self.arguments if self.by is None else (*self.arguments, self.by)

    @property
    def inputs(self) -> tuple[str, ...]:
        """All expressions that the term uses, including those of random slopes."""
        return (*self.expressions, *(x for term in self.slopes for x in term))

    @property
    def grouping(self) -> tuple[str, ...]:
        """The expressions that are treated as factors, even if they are numeric."""
        if self.numeric_by:
            return ()
        return self.expressions[0 if self.traits.groups else len(self.arguments) :]

    def pair(self, first: str, second: str) -> "TermSpec":
        """Return the term that this interaction search would add for two of its arguments."""
        kind = self.traits.finds
        return TermSpec(f"{kind}({first}, {second})", kind, (first, second))

    def found(self, labels: Iterable[str]) -> Iterator["TermSpec"]:
        """Yield the terms among ``labels`` that this interaction search could have added."""
        for label in labels if self.traits.finds else ():
            firsts = (x for x in self.arguments if label.startswith(f"{self.traits.finds}({x}, "))
            pairs = (self.pair(first, second) for first in firsts for second in self.arguments)
            yield from (pair for pair in pairs if pair.label == label)


@dataclass(frozen=True)
class Part:
    """The terms of one parameter of the distribution.

    Attributes
    ----------
    linear : tuple of tuple of str
        Each linear term as the expressions that it multiplies. Dots are expanded, and the main
        effect of any ``by=`` factor is included.
    special : tuple of TermSpec
    labels : tuple of str
        The labels of all terms, linear or special.
    intercept : bool
    """

    linear: tuple[tuple[str, ...], ...] = ()
    special: tuple[TermSpec, ...] = ()
    labels: tuple[str, ...] = ()
    intercept: bool = True

    @cached_property
    def terms(self) -> tuple[TermSpec, ...]:
        """The linear terms, then the special ones."""
        return (*(TermSpec(term_label(t), LINEAR.name, t) for t in self.linear), *self.special)

    @property
    def strata(self) -> tuple[str, ...]:
        """The stratifying factors, whose levels each have their own baseline."""
        return tuple(x for spec in self.special if spec.traits.stratifies for x in spec.arguments)

    def with_selected(self, labels: Iterable[str]) -> "Part":
        """Return the part with its interaction search replaced by the pairs in ``labels``."""
        for search in (spec for spec in self.special if spec.traits.finds):
            found = [*search.found(x for x in dict.fromkeys(labels) if x not in self.labels)]
            at, others = self.labels.index(search.label), (s for s in self.special if s != search)
            shown = (*self.labels[:at], *(spec.label for spec in found), *self.labels[at + 1 :])
            return replace(self, special=(*others, *found), labels=shown)
        return self


@dataclass(frozen=True)
class Formula:
    """A parsed formula.

    ``parts`` holds the terms of the location, and of each other parameter that has a part.
    ``model`` is None if the formula names none, in which case the response decides.
    """

    text: str
    response: ResponseSpec
    parts: dict[str, Part]
    model: ModelSpec | None

    @property
    def location(self) -> Part:
        return self.parts["location"]

    def part(self, name: str) -> Part:
        """Return the terms of a parameter. A parameter without a part has only an intercept."""
        return self.parts.get(name, Part())

    @property
    def special(self) -> tuple[TermSpec, ...]:
        """The special terms of all parts."""
        return tuple(spec for part in self.parts.values() for spec in part.special)

    @property
    def terms(self) -> tuple[TermSpec, ...]:
        """All terms of all parts."""
        return tuple(spec for part in self.parts.values() for spec in part.terms)

    @property
    def expressions(self) -> tuple[str, ...]:
        """Every expression of the response and the terms, once for each use."""
        terms = (*self.terms, *(lags for spec in self.special for lags in spec.lag_inputs))
        return (*self.response.arguments, *(x for term in terms for x in term.inputs))


def lag_terms(special: Iterable[TermSpec]) -> list[TermSpec]:
    """Return the distinct ``lags`` among these terms and among the inputs of their networks."""
    return [*dict.fromkeys(x for spec in special for x in (spec, *spec.lag_inputs) if x.lags)]


def term_label(term: Sequence[str]) -> str:
    """Return a linear term's label, such as ``a:b``, from its expressions."""
    return ":".join(map(display, term))
