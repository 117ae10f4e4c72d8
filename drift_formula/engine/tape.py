"""A record of how predictions depend on the coefficients, for the delta method."""

from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from drift_formula.engine.design.matrix import DesignMatrix


class Watched(NamedTuple):
    """An autograd leaf that is linear in some coefficients.

    Row i's values in ``leaf`` are kron(``design[i]``, I) @ ``jacobian`` @ theta[``span``].
    A `DesignMatrix`, whose factors stay sparse in a total, has one value for each row.
    """

    leaf: Tensor
    span: slice
    design: Tensor | DesignMatrix
    jacobian: Tensor | None


class StepFunctionErrors(Protocol):
    """A step function that is estimated beside the coefficients, such as a baseline hazard.

    It depends on the leading coefficients, and has independent estimation errors too. Both methods
    take positions in the step function and the gradients there, each of shape (lookups, rows).
    """

    def by_row(self, places: Tensor, gradients: Tensor) -> tuple[Tensor, Tensor]:
        """Return each row's gradient in those coefficients, and its variance from those errors."""

    def in_total(self, places: Tensor, gradients: Tensor) -> tuple[Tensor, Tensor]:
        """Return the gradient of the rows' sum in the coefficients and the standardised errors."""


class SharedStepErrors(Protocol):
    """Errors of the steps that depend on the coefficients and on standard normal z.

    All tapes of a prediction have the same z. Both methods return the gradients in the coefficients
    and in z first.
    """

    def by_row(self, places: Tensor, gradients: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Also return how much of each row's variance from independent errors these replace."""

    def in_total(self, by_jump: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Also return what is left of the gradient in the independent errors."""


class PredictorErrors(Protocol):
    """Independent errors in the linear predictors, such as those of predicted random effects.

    Both methods take the gradient in each linear predictor.
    """

    def by_row(self, gradients: dict[str, Tensor]) -> Tensor:
        """Return each row's variance from these errors."""

    def in_total(self, gradients: dict[str, Tensor]) -> Tensor:
        """Return the gradient of the rows' sum in each standardised error."""


@dataclass
class Tape:
    """The autograd leaves of a prediction for ``count`` rows from ``size`` coefficients.

    After a backward pass, `by_row` or `in_total` applies the chain rule from the leaves to the
    coefficients. If only totals are wanted, so that it is ``summed``, a value that all rows share
    has a single leaf.
    """

    size: int
    count: int
    summed: bool = False
    watched: list[Watched] = field(default_factory=list)
    steps: StepFunctionErrors | None = None
    shared: SharedStepErrors | None = None
    lookups: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    levels: PredictorErrors | None = None
    predictors: dict[str, Tensor] = field(default_factory=dict)
    others: list[Tensor] = field(default_factory=list)

    def watch(
        self,
        values: Tensor,
        span: slice,
        design: Tensor | DesignMatrix,
        jacobian: Tensor | None = None,
    ) -> Tensor:
        """Record the values, which are ordered by row, and return them as an autograd leaf."""
        if isinstance(design, Tensor) and self.summed and len(design) == 1:
            values = values[:, :1]
        elif isinstance(design, Tensor):
            design = design.expand(self.count, -1)
        leaf = values.detach().clone().requires_grad_()
        self.watched.append(Watched(leaf, span, design, jacobian))
        return leaf

    def errors(self, count: int) -> Tensor:
        """Return a leaf of zeros for further standard normal errors, which all rows share."""
        self.others.append(torch.zeros(self.count, count, dtype=torch.float64, requires_grad=True))
        return self.others[-1]

    def _by_error(self) -> list[Tensor]:
        return [0 * leaf.detach() if leaf.grad is None else leaf.grad for leaf in self.others]

    def look_up(self, values: Tensor, places: Tensor, width: int) -> Tensor:
        """Record the values of ``steps`` at these positions, for any number of copies of rows."""
        if not torch.is_grad_enabled():
            return values
        width, columns = (values.shape[1], 1) if self.summed else (width, self.count)
        leaf = values.expand(-1, width).reshape(-1, columns).clone().requires_grad_()
        self.lookups.append((places.expand(-1, width).reshape(-1, columns), leaf))
        return leaf.view(-1, width)

    def _by_predictor(self) -> dict[str, Tensor]:
        each = self.predictors.items()
        return {k: (0 * v.detach() if v.grad is None else v.grad).flatten() for k, v in each}

    def _pop_gradients(self) -> tuple[list[tuple[Watched, Tensor]], list[Tensor]]:
        """Return the gradients of the last backward pass, and clear them for the next."""
        found = [(w, g) for w in self.watched if (g := w.leaf.grad) is not None]
        used = [(places, leaf.grad) for places, leaf in self.lookups if leaf.grad is not None]
        for leaf in (*(w.leaf for w in self.watched), *(leaf for _, leaf in self.lookups)):
            leaf.grad = None
        for leaf in self.others:
            leaf.grad = None
        nothing = torch.zeros(1, 1 if self.summed else self.count, dtype=torch.int64)
        return found, [
            torch.cat(each) for each in zip((nothing, nothing.double()), *used, strict=True)
        ]

    def by_row(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return each row's gradients in the coefficients and in z, and its other variance."""
        noise = 0.0 if self.levels is None else self.levels.by_row(self._by_predictor())
        noise = sum((each.square().sum(1) for each in self._by_error()), noise)
        found, lookups = self._pop_gradients()
        total = lookups[1].new_zeros(self.count, self.size)
        for (_, span, given, jacobian), by_leaf in found:
            gradient = by_leaf.view(self.count, -1)
            design = given if isinstance(given, Tensor) else given.dense()
            if jacobian is None and gradient.shape[1] == 1:
                total[:, span].addcmul_(design, gradient)
                continue
            products = (design[:, :, None] * gradient[:, None]).flatten(1)
            total[:, span] += products if jacobian is None else products @ jacobian
        if self.steps is None:
            return total, total[:, :0], total.new_zeros(self.count) + noise
        through_steps, variance = self.steps.by_row(*lookups)
        total[:, : through_steps.shape[1]] += through_steps
        if self.shared is None:
            return total, total[:, :0], variance + noise
        slopes, shared, replaced = self.shared.by_row(*lookups)
        return total + slopes, shared, variance - replaced + noise

    def in_total(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return the gradient of the rows' sum in the coefficients, in z, and in other errors."""
        noise = [] if self.levels is None else [self.levels.in_total(self._by_predictor())]
        noise += [each.sum(0) for each in self._by_error()]
        found, lookups = self._pop_gradients()
        total = lookups[1].new_zeros(self.size)
        for (_, span, design, jacobian), gradient in found:
            if isinstance(design, Tensor):
                products = (design.T @ gradient.view(len(design), -1)).flatten()
            else:
                products = design.transposed_times(gradient.flatten())
            total[span] += products if jacobian is None else products @ jacobian
        if self.steps is None:
            return total, total[:0], torch.cat([total[:0], *noise])
        through_steps, errors = self.steps.in_total(*lookups)
        total[: len(through_steps)] += through_steps
        if self.shared is None:
            return total, total[:0], torch.cat([errors, *noise])
        slopes, shared, errors = self.shared.in_total(errors)
        return total + slopes, shared, torch.cat([errors, *noise])
