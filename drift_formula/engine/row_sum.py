"""The objective of independent rows: a weighted sum of terms that depend on a few predictors."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, replace
from functools import cache, cached_property
from itertools import combinations_with_replacement
from operator import itemgetter
from typing import Any, ClassVar, NamedTuple, TypeVar

import torch
from torch import Tensor

from drift_formula.engine.design.layout import FAMILY_PARAMS, Layout
from drift_formula.engine.design.matrix import Columns, DesignMatrix, Rows
from drift_formula.engine.objective import Expansion, Objective
from drift_formula.engine.optimise.monotone import Monotone

BATCH = 1_000_000  # rows whose products are taken at once, as each batch pays for all the bins
PIECE = 125_000  # rows differentiated at once, which bounds the memory
UNNOTICED = 1e-5  # a step in a standardised coefficient that is not worth a pass over the rows

Predictors = dict[str, Tensor]
Pairs = dict[tuple[str, str], Tensor]  # each unordered pair of predictors at most once
L = TypeVar("L", bound="Likelihood")


class RowDerivatives(NamedTuple):
    """Each row's share of an `Expansion`, by its predictors."""

    values: Tensor
    gradient: Predictors
    information: Pairs
    excess: Pairs


@dataclass(frozen=True)
class Likelihood:
    """Each row's log-likelihood, given its predictors. Tensors have the rows on their last axis.

    An ``expected`` information does not depend on the response. Where predictors count
    ``in_sigmas``, the scale is the log of their unit.
    """

    expected: ClassVar[bool] = False
    in_sigmas: ClassVar[bool] = False

    def log(self, eta: Predictors) -> Tensor:
        raise NotImplementedError

    def derivatives(self, eta: Predictors) -> RowDerivatives:
        raise NotImplementedError

    def information(self, eta: Predictors) -> Pairs:
        """That of `derivatives`, in a form that autograd can differentiate."""
        return self.derivatives(eta).information

    def map(self: L, function: Callable[[Tensor], Tensor]) -> L:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        changed: dict[str, Any] = {
            k: function(v) for k, v in values.items() if isinstance(v, Tensor)
        }
        return replace(self, **changed)


@dataclass(frozen=True)
class RowSum(Objective):
    """``designs`` has one for each predictor. The family's own act on ``monotone``'s weights."""

    likelihood: Likelihood
    designs: dict[str, DesignMatrix]
    weights: Tensor
    layout: Layout[Any]
    monotone: Monotone

    def __len__(self) -> int:
        return len(self.weights)

    @cached_property
    def batches(self) -> tuple["RowSum", ...]:
        return (self,) if len(self) <= BATCH else tuple(map(self.take, _even(len(self), BATCH)))

    @cached_property
    def _likelihoods(self) -> list[tuple[slice, Likelihood]]:
        if len(self) <= PIECE:
            return [(slice(None), self.likelihood)]
        return [(rows, self.likelihood.map(itemgetter(rows))) for rows in _even(len(self), PIECE)]

    def _pieces(self, theta: Tensor) -> Iterator[tuple[slice, Likelihood, Predictors]]:
        eta = self.eta(theta)
        for rows, likelihood in self._likelihoods:
            yield rows, likelihood, {name: values[rows] for name, values in eta.items()}

    def take(self, rows: Rows) -> "RowSum":
        designs = {name: design.take(rows) for name, design in self.designs.items()}
        likelihood = self.likelihood.map(lambda values: values[rows])
        return RowSum(likelihood, designs, self.weights[rows], self.layout, self.monotone)

    def to(self, device: torch.device) -> "RowSum":
        designs = {name: design.to(device) for name, design in self.designs.items()}
        likelihood, weights = self.likelihood.map(lambda t: t.to(device)), self.weights.to(device)
        return RowSum(likelihood, designs, weights, self.layout, self.monotone.to(device))

    @property
    def _own(self) -> slice:
        return self.layout.span(FAMILY_PARAMS)

    def move(self, theta: Tensor, step: Tensor) -> Tensor:
        moved = theta + step
        moved[self._own] = self.monotone.move(theta[self._own], step[self._own])
        return moved

    def eta(self, theta: Tensor) -> Predictors:
        linear = torch.cat([theta[: self._own.start], self.monotone.weights(theta[self._own])])
        return {
            name: design.times(linear[self.layout.span(name)]).add_(design.offset)
            for name, design in self.designs.items()
        }

    def value(self, theta: Tensor) -> float:
        return sum(
            float(batch.weights[rows] @ likelihood.log(eta))
            for batch in self.batches
            for rows, likelihood, eta in batch._pieces(theta)
        )

    def by_row(self, theta: Tensor) -> RowDerivatives:
        if len(self) <= PIECE:
            return self.likelihood.derivatives(self.eta(theta))
        whole = RowDerivatives(self.weights.new_empty(len(self)), {}, {}, {})
        for rows, likelihood, eta in self._pieces(theta):
            piece = likelihood.derivatives(eta)
            whole.values[rows] = piece.values
            self._fill(whole.gradient, rows, piece.gradient)
            self._fill(whole.information, rows, piece.information)
            self._fill(whole.excess, rows, piece.excess)
        return whole

    def _fill(self, whole: dict[Any, Tensor], rows: slice, piece: dict[Any, Tensor]) -> None:
        for key, values in piece.items():
            if key not in whole:
                whole[key] = self.weights.new_zeros(len(self))
            whole[key][rows] = values

    def expand(self, theta: Tensor) -> Expansion:
        value, gradient, own = 0.0, torch.zeros_like(theta), self._own
        information, excess = theta.new_zeros(len(theta), len(theta)), None
        for batch in self.batches:
            rows = batch.by_row(theta)
            value += float(batch.weights @ rows.values)
            batch.add_vector(gradient, rows.gradient)
            batch.add_matrix(information, rows.information)
            if rows.excess:
                excess = torch.zeros_like(information) if excess is None else excess
                batch.add_matrix(excess, rows.excess)

        gradient[own] = gradient[own] @ self.monotone.jacobian(theta[own])
        bend, guard = self.monotone.bending(gradient[own])
        if excess is not None:
            self.monotone.transform(excess, own, theta)[own, own] += bend
        information = self.monotone.transform(information, own, theta)
        return Expansion(
            theta, value, gradient, information, bend if excess is None else excess, guard
        )

    def trace_gradient(self, at: Expansion, covariance: Tensor) -> Tensor:
        own, gradient = self._own, torch.zeros_like(at.theta)
        jacobian = self.monotone.jacobian(at.theta[own])
        spread = self.monotone.transform(covariance.clone(), own, at.theta, back=True)
        for batch in self.batches:
            if not (slopes := batch._trace_slopes(at.theta, spread)):
                break
            batch.add_vector(gradient, slopes)
        stretching = self.monotone.trace_gradient(covariance[own] @ at.information[:, own])
        gradient[own] = gradient[own] @ jacobian + stretching
        return gradient

    def _trace_slopes(self, theta: Tensor, spread: Tensor) -> Predictors:
        """Of each row's share of the trace, or nothing if the information is constant."""
        designs, span, found = self.designs, self.layout.span, Predictors()

        @cache
        def variances(a: str, b: str) -> Tensor:
            return designs[a].row_forms(designs[b], spread[span(a), span(b)]) / (1 + (a == b))

        for rows, likelihood, eta in self._pieces(theta):
            leaves = [values.requires_grad_() for values in eta.values()]
            # Given `grad_outputs` in place of a sum, torch spends a second on importing sympy.
            with torch.enable_grad():
                pairs = likelihood.information(eta).items()
                shares = [v @ variances(*pair)[rows] for pair, v in pairs if v.requires_grad]
                if not shares:
                    continue
                trace = torch.stack(shares).sum()
            slopes = torch.autograd.grad(trace, leaves, materialize_grads=True)
            by_row = (slope.nan_to_num(0.0, 0.0, 0.0) for slope in slopes)
            self._fill(found, rows, dict(zip(eta, by_row, strict=True)))
        return found

    def drifting(self, theta: Tensor, step: Tensor) -> Tensor:
        drifting = torch.zeros_like(step, dtype=torch.bool)
        for name in (name for name in self.designs if self.layout.span(name) != self._own):
            sizes = step[span := self.layout.span(name)].abs()
            moves = (batch._longest_move(name, theta, step[span]) for batch in self.batches)
            if sizes.gt(UNNOTICED).any() and max(moves) > 0.02:
                drifting[span] |= sizes > 0.01 * sizes.max()
        return drifting

    def _longest_move(self, name: str, theta: Tensor, step: Tensor) -> float:
        """A row that lies so far out that the rounding of the others moves it does not count."""
        design, own = self.designs[name], theta[self.layout.span(name)]
        moves = design.times(step).abs() - 1e-4 * design.times(own).abs()
        if self.likelihood.in_sigmas and name != "scale" and "scale" in self.designs:
            scale = self.designs["scale"]
            moves /= scale.times(theta[self.layout.span("scale")]).add_(scale.offset).exp()
        return float(moves.max())

    def outer_product(self, theta: Tensor) -> Tensor:
        total = theta.new_zeros(len(theta), len(theta))
        for batch in self.batches:
            first = batch.by_row(theta).gradient
            pairs = combinations_with_replacement(batch.designs, 2)
            batch.add_matrix(total, {(a, b): first[a] * first[b] for a, b in pairs})
        return self.monotone.transform(total, self._own, theta)

    def independent(self, theta: Tensor) -> "RowSum":
        return self

    def score_totals(self, theta: Tensor, groups: Columns) -> Tensor:
        total, start = theta.new_zeros(groups.width, len(theta)), 0
        for batch in self.batches:
            own = groups.take(slice(start, start := start + len(batch)))
            total += batch.by_group(theta, own, batch.by_row(theta).gradient)
        return total

    def by_group(self, theta: Tensor, groups: Columns, by_row: Predictors) -> Tensor:
        """`pulled`, for the rows of each of these dummies."""
        total, left = theta.new_zeros(groups.width, len(theta)), DesignMatrix((groups,), theta)
        for name, design in self.designs.items():
            total[:, self.layout.span(name)] += left.cross(design, self.weights * by_row[name])
        total[:, self._own] = total[:, self._own] @ self.monotone.jacobian(theta[self._own])
        return total

    def pulled(self, theta: Tensor, by_row: Predictors) -> Tensor:
        """The gradient by theta of a weighted sum that has these slopes in the predictors."""
        self.add_vector(total := torch.zeros_like(theta), by_row)
        total[self._own] = total[self._own] @ self.monotone.jacobian(theta[self._own])
        return total

    def crossed(self, theta: Tensor, pairs: Pairs) -> Tensor:
        """The same for its curvatures."""
        self.add_matrix(total := torch.diag(0 * theta), pairs)
        return self.monotone.transform(total, self._own, theta)

    def add_vector(self, total: Tensor, by_row: Predictors) -> None:
        """Add the weighted sum of X' v over predictors."""
        for name, design in self.designs.items():
            total[self.layout.span(name)] += design.transposed_times(self.weights * by_row[name])

    def add_matrix(self, total: Tensor, pairs: Pairs) -> None:
        """Add the weighted sum of X' diag(v) Z over pairs of predictors."""
        span = self.layout.span
        for (a, b), values in pairs.items():
            if self.designs[a].width and self.designs[b].width:
                blocks = total[span(a), span(b)], total[span(b), span(a)] if a != b else None
                self.designs[a].add_cross(self.designs[b], self.weights * values, *blocks)


def _even(count: int, most: int) -> list[slice]:
    size = -(-count // -(-count // most))
    return [slice(at, at + size) for at in range(0, count, size)]


_STEP = 1e-6  # of a central difference, whose truncation and rounding errors are then near 1e-10


def row_scores(log: Callable[[Predictors], Tensor], eta: Predictors) -> tuple[Tensor, Predictors]:
    """Each row's value and gradient. Autograd can follow both if it follows the predictors."""
    followed = torch.is_grad_enabled() and any(values.requires_grad for values in eta.values())
    with torch.enable_grad():
        leaves = {
            name: values if followed and values.requires_grad else values.detach().requires_grad_()
            for name, values in eta.items()
        }
        values = log(leaves)
        slopes = torch.autograd.grad(values.sum(), [*leaves.values()], create_graph=followed)
    return values if followed else values.detach(), dict(zip(eta, slopes, strict=True))


def with_numerical_gradient(function: Callable[[Predictors], Tensor], eta: Predictors) -> Tensor:
    """The value of a function that scipy computes, with central differences for autograd.

    torch cannot differentiate the incomplete beta and gamma functions by their shapes.
    """
    fixed = {name: values.detach() for name, values in eta.items()}
    found = function(fixed)
    for name, values in eta.items():
        if values.requires_grad and torch.is_grad_enabled():
            up, down = (function(fixed | {name: fixed[name] + step}) for step in (_STEP, -_STEP))
            moving = (values - fixed[name]) * ((up - down) / (2 * _STEP)).nan_to_num(0, 0, 0)
            found = found + moving.where(found.isfinite(), 0.0)
    return found
