"""The positions of each linear predictor's and each term's coefficients in the vector theta."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Generic, Protocol, TypeVar

import torch
from torch import Tensor

FAMILY_PARAMS = "own"  # the name of the family's coefficients, such as thresholds
VARYING = "varying "  # prefix of a linear predictor that the ``varying`` terms contribute
# The prefix of the linear predictor of one class of an unordered response. Every class has a copy
# of the location's terms, and the copies of a term share its label.
CLASS = "class "


class Sized(Protocol):
    """What a layout needs to know of a term."""

    @property
    def label(self) -> str: ...

    @property
    def width(self) -> int: ...

    @property
    def varies(self) -> bool: ...


T = TypeVar("T", bound=Sized, covariant=True)


@dataclass(frozen=True)
class Unnamed:
    """Coefficients that belong to no term."""

    width: int
    label: str = ""
    varies: bool = False


def full_label(part: str, label: str) -> str:
    """Return a term's label, prefixed by its parameter or class unless that is the location."""
    return label if part == "location" else f"{class_name(part)}:{label}"


def class_name(part: str) -> str:
    """Return the level of the response that a class's linear predictor stands for."""
    return part.removeprefix(CLASS)


def written_part(part: str) -> str:
    """Return the part of the formula that has the terms of a linear predictor."""
    return "location" if part.startswith(CLASS) else part


@dataclass(frozen=True)
class IndexedTerm(Generic[T]):
    """A term, its ``position`` among its part's terms, and the ``span`` of its coefficients."""

    part: str
    position: int
    term: T
    span: slice

    @property
    def label(self) -> str:
        return full_label(written_part(self.part), self.term.label)

    @property
    def name(self) -> str:
        """Its `label`, prefixed by its class if it is one class's copy of a term."""
        return full_label(self.part, self.term.label)


@dataclass(frozen=True)
class Layout(Generic[T]):
    """The order of the coefficients: the terms of each part in turn, and then the
    family's.

    The family has ``own`` coefficients. Terms whose effect varies with the response
    come last in the location.
    """

    terms: Mapping[str, Sequence[T]]
    family_params: int

    def __iter__(self) -> Iterator[IndexedTerm[T]]:
        return iter(self._placed)

    @cached_property
    def _placed(self) -> list[IndexedTerm[T]]:
        found = []
        for part, terms in self.terms.items():
            start = self.span(part).start
            for position, term in enumerate(terms):
                found.append(IndexedTerm(part, position, term, slice(start, start + term.width)))
                start += term.width
        return found

    @cached_property
    def _spans(self) -> dict[str, slice]:
        spans, start = {}, 0
        for part, terms in self.terms.items():
            spans[part] = slice(start, start := start + sum(term.width for term in terms))
        return spans | {FAMILY_PARAMS: slice(start, start + self.family_params)}

    @property
    def classes(self) -> list[str]:
        """The linear predictors of the classes of an unordered response, the reference first."""
        return [part for part in self.terms if part.startswith(CLASS)]

    @property
    def reference(self) -> str | None:
        """That of the reference class, whose unpenalised coefficients are held at 0."""
        return next(iter(self.classes), None)

    @property
    def size(self) -> int:
        return self.span(FAMILY_PARAMS).stop

    def span(self, predictor: str) -> slice:
        """Return the slice of theta on which a linear predictor depends.

        A predictor that is not a part of the formula belongs to the family, and all such predictors
        share the family's coefficients.
        """
        if predictor.startswith(VARYING) and self.terms:
            stop = self._spans["location"].stop
            return slice(stop - sum(t.width for t in self.terms["location"] if t.varies), stop)
        return self._spans.get(predictor, self._spans[FAMILY_PARAMS])

    def mask(self, predictor: str) -> Tensor:
        """Mark a linear predictor's coefficients. The location's include those of all classes."""
        mask = torch.zeros(self.size, dtype=torch.bool)
        for name in predictor, *(part for part in self.terms if written_part(part) == predictor):
            mask[self.span(name)] = True
        return mask
