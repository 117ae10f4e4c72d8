"""A record of how rows' distributions depend on the parameters, for the delta method."""

from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import torch
from torch import Tensor


class Watched(NamedTuple):
    """Row i's values in ``leaf`` are kron(``design[i]``, I) @ ``jacobian`` @ theta[``span``]."""

    leaf: Tensor
    span: slice
    design: Tensor
    jacobian: Tensor | None


class Steps(Protocol):
    """An estimate that is looked up by place. It follows the first parameters, and has independent
    errors of its own. Both methods take places and gradients, each (lookups, rows)."""

    def by_row(self, places: Tensor, gradients: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's gradient by those parameters, and its variance from those errors."""

    def in_total(self, places: Tensor, gradients: Tensor) -> tuple[Tensor, Tensor]:
        """The gradient of the rows' sum by those parameters, and by each error in units of sd."""


class Levels(Protocol):
    """Independent errors in the rows' predictors. Both methods take the gradient by each."""

    def by_row(self, gradients: dict[str, Tensor]) -> Tensor:
        """Each row's variance from them."""

    def in_total(self, gradients: dict[str, Tensor]) -> Tensor:
        """The gradient of the rows' sum by each, in units of its sd."""


@dataclass
class Tape:
    """Of one fit, which has ``size`` parameters, on ``count`` rows."""

    size: int
    count: int
    watched: list[Watched] = field(default_factory=list)
    steps: Steps | None = None
    lookups: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    levels: Levels | None = None
    predictors: dict[str, Tensor] = field(default_factory=dict)

    def watch(
        self, values: Tensor, span: slice, design: Tensor, jacobian: Tensor | None = None
    ) -> Tensor:
        """The values as a leaf of autograd. They hold a row's after a row's."""
        leaf = values.detach().clone().requires_grad_()
        self.watched.append(Watched(leaf, span, design.expand(self.count, -1), jacobian))
        return leaf

    def look_up(self, values: Tensor, places: Tensor, width: int) -> Tensor:
        """The same for the values of ``steps`` at these places, for any copies of the rows."""
        if not torch.is_grad_enabled():
            return values
        leaf = values.expand(-1, width).reshape(-1, self.count).clone().requires_grad_()
        self.lookups.append((places.expand(-1, width).reshape(-1, self.count), leaf))
        return leaf.view(-1, width)

    def _by_predictor(self) -> dict[str, Tensor]:
        each = self.predictors.items()
        return {k: (0 * v.detach() if v.grad is None else v.grad).flatten() for k, v in each}

    def _taken(self) -> tuple[list[tuple[Watched, Tensor]], list[Tensor]]:
        """The gradients that a backward pass has left, which are cleared for the next."""
        found = [(w, w.leaf.grad.view(self.count, -1)) for w in self.watched if _reached(w.leaf)]  # type: ignore[union-attr]
        used = [(places, leaf.grad) for places, leaf in self.lookups if _reached(leaf)]
        for leaf in (*(w.leaf for w in self.watched), *(leaf for _, leaf in self.lookups)):
            leaf.grad = None
        nothing = torch.zeros(1, self.count, dtype=torch.int64)
        return found, [
            torch.cat(each) for each in zip((nothing, nothing.double()), *used, strict=True)
        ]

    def by_row(self) -> tuple[Tensor, Tensor]:
        """Each row's gradient by the parameters, and its variance from all other errors."""
        noise = 0.0 if self.levels is None else self.levels.by_row(self._by_predictor())
        found, lookups = self._taken()
        total = lookups[1].new_zeros(self.count, self.size)
        for (_, span, design, jacobian), gradient in found:
            if jacobian is None and gradient.shape[1] == 1:
                total[:, span].addcmul_(design, gradient)
                continue
            products = (design[:, :, None] * gradient[:, None]).flatten(1)
            total[:, span] += products if jacobian is None else products @ jacobian
        if self.steps is None:
            return total, total.new_zeros(self.count) + noise
        following, variance = self.steps.by_row(*lookups)
        total[:, : following.shape[1]] += following
        return total, variance + noise

    def in_total(self) -> tuple[Tensor, Tensor]:
        """The gradient of the rows' sum by the parameters, and by all other errors."""
        noise = [] if self.levels is None else [self.levels.in_total(self._by_predictor())]
        found, lookups = self._taken()
        total = lookups[1].new_zeros(self.size)
        for (_, span, design, jacobian), gradient in found:
            products = (design.T @ gradient).flatten()
            total[span] += products if jacobian is None else products @ jacobian
        if self.steps is None:
            return total, torch.cat([total[:0], *noise])
        following, errors = self.steps.in_total(*lookups)
        total[: len(following)] += following
        return total, torch.cat([errors, *noise])


def _reached(leaf: Tensor) -> bool:
    return leaf.grad is not None
