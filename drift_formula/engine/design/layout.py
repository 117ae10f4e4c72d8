"""Which coefficients belong to which predictor and term."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Generic, Protocol, TypeVar

import torch
from torch import Tensor

FAMILY_PARAMS = "own"
VARYING = "varying "  # before the name of a predictor, what the varying terms add to it


class Sized(Protocol):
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
    return label if part == "location" else f"{part}:{label}"


@dataclass(frozen=True)
class Placed(Generic[T]):
    """A term, its ``position`` in its part, and where its coefficients lie among all."""

    part: str
    position: int
    term: T
    span: slice

    @property
    def label(self) -> str:
        return full_label(self.part, self.term.label)


@dataclass(frozen=True)
class Layout(Generic[T]):
    """The terms of each part in turn, and then the family's ``own`` parameters.

    Terms whose effect varies along the response are the location's last.
    """

    terms: Mapping[str, Sequence[T]]
    own: int

    def __iter__(self) -> Iterator[Placed[T]]:
        for part, terms in self.terms.items():
            start = self.span(part).start
            for position, term in enumerate(terms):
                yield Placed(part, position, term, slice(start, start + term.width))
                start += term.width

    @cached_property
    def _spans(self) -> dict[str, slice]:
        spans, start = {}, 0
        for part, terms in self.terms.items():
            spans[part] = slice(start, start := start + sum(term.width for term in terms))
        return spans | {FAMILY_PARAMS: slice(start, start + self.own)}

    @property
    def size(self) -> int:
        return self.span(FAMILY_PARAMS).stop

    def span(self, predictor: str) -> slice:
        """A predictor that is no part is the family's, and those all share its own parameters."""
        if predictor.startswith(VARYING) and self.terms:
            stop = self._spans["location"].stop
            return slice(stop - sum(t.width for t in self.terms["location"] if t.varies), stop)
        return self._spans.get(predictor, self._spans[FAMILY_PARAMS])

    def mask(self, predictor: str) -> Tensor:
        mask = torch.zeros(self.size, dtype=torch.bool)
        mask[self.span(predictor)] = True
        return mask
