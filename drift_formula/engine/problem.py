"""The log-likelihood of a data set as a function of all parameters: location, scale, flow."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations_with_replacement

import torch
from torch import Tensor

from drift_formula.engine import likelihood
from drift_formula.engine.bases import Base
from drift_formula.engine.design import CHUNK, Design, Rows
from drift_formula.engine.likelihood import Censoring, Channels, Pairs
from drift_formula.engine.monotone import Monotone
from drift_formula.engine.penalty import freedom_left, inverse_root

BATCH = 250_000  # rows differentiated at once, which bounds the memory
ROW_LEVERAGE = 5000  # beyond this many rows leverages are small, and their mean serves


@dataclass(frozen=True)
class Problem:
    """``designs`` has a design per channel of the likelihood. The flow's share their weights."""

    base: Base
    designs: dict[str, Design]
    kind: Tensor
    truncated: Tensor
    weights: Tensor
    monotone: Monotone
    blur: Tensor | None = None

    def __len__(self) -> int:
        return len(self.weights)

    @cached_property
    def censoring(self) -> Censoring:
        return Censoring.of(self.kind, self.truncated)

    @cached_property
    def batches(self) -> tuple["Problem", ...]:
        count = -(-len(self) // BATCH)
        if count == 1:
            return (self,)
        size = -(-len(self) // count)
        return tuple(self.take(slice(at, at + size)) for at in range(0, len(self), size))

    def span(self, channel: str) -> slice:
        """Where a channel's parameters lie."""
        location = self.designs["location"].width
        scale = location + (self.designs["scale"].width if "scale" in self.designs else 0)
        spans = {"location": slice(0, location), "scale": slice(location, scale)}
        return spans.get(channel, slice(scale, scale + len(self.monotone.positive)))

    def take(self, rows: Rows) -> "Problem":
        return replace(
            self,
            designs={name: design.take(rows) for name, design in self.designs.items()},
            kind=self.kind[rows],
            truncated=self.truncated[rows],
            weights=self.weights[rows],
            blur=None if self.blur is None else self.blur[rows],
        )

    def to(self, device: torch.device) -> "Problem":
        designs = {name: design.to(device) for name, design in self.designs.items()}
        kind, truncated, weights = (t.to(device) for t in (self.kind, self.truncated, self.weights))
        blur = None if self.blur is None else self.blur.to(device)
        return Problem(self.base, designs, kind, truncated, weights, self.monotone.to(device), blur)

    def move(self, theta: Tensor, step: Tensor) -> Tensor:
        flow = self.span("flow")
        moved = theta + step
        moved[flow] = self.monotone.move(theta[flow], step[flow])
        return moved

    def channels(self, theta: Tensor) -> Channels:
        flow = self.span("flow")
        linear = torch.cat([theta[: flow.start], self.monotone.weights(theta[flow])])
        channels = {
            name: design.times(linear[self.span(name)]).add_(design.offset)
            for name, design in self.designs.items()
        }
        return channels if self.blur is None else channels | {"blur": self.blur}

    def value(self, theta: Tensor, share: Tensor | float = 1.0) -> float:
        return sum(
            float(
                b.weights @ likelihood.log_likelihood(b.base, b.censoring, b.channels(theta), share)
            )
            for b in self.batches
        )

    def row_derivatives(
        self, theta: Tensor, share: Tensor | float = 1.0, observed: bool = False
    ) -> tuple[Tensor, Channels, Pairs]:
        channels = self.channels(theta)
        return likelihood.derivatives(self.base, self.censoring, channels, share, observed)

    def derivatives(
        self, theta: Tensor, share: Tensor | float = 1.0, observed: bool = False
    ) -> tuple[float, Tensor, Tensor]:
        """The log-likelihood, its gradient, and the observed or Gauss-Newton information."""
        value, gradient = 0.0, torch.zeros_like(theta)
        information = theta.new_zeros(len(theta), len(theta))
        for batch in self.batches:
            values, first, second = batch.row_derivatives(theta, share, observed)
            value += float(batch.weights @ values)
            for name, design in batch.designs.items():
                gradient[self.span(name)] += design.transposed_times(batch.weights * first[name])
            batch._accumulate(information, second)

        flow, rotation = self.span("flow"), self.monotone.rotation
        self._through_monotone(information, theta)
        # The exponential's own curvature counts only where it adds information.
        bend = -gradient[flow] * self.monotone.weights(theta[flow]) * self.monotone.positive
        information[flow, flow] += rotation.T @ (bend.clamp(min=0)[:, None] * rotation)
        gradient[flow] = gradient[flow] @ self.monotone.jacobian(theta[flow])
        return value, gradient, information

    def outer_product(self, theta: Tensor) -> Tensor:
        """The sum over rows of each one's gradient times itself."""
        total = theta.new_zeros(len(theta), len(theta))
        for batch in self.batches:
            first = batch.row_derivatives(theta)[1]
            pairs = combinations_with_replacement(batch.designs, 2)
            batch._accumulate(total, {(a, b): first[a] * first[b] for a, b in pairs})
        self._through_monotone(total, theta)
        return total

    def _accumulate(self, total: Tensor, pairs: Pairs) -> None:
        for (a, b), values in pairs.items():
            if self.designs[a].width and self.designs[b].width:
                block = self.designs[a].cross(self.designs[b], self.weights * values)
                total[self.span(a), self.span(b)] += block
                if a != b:
                    total[self.span(b), self.span(a)] += block.T

    def _through_monotone(self, matrix: Tensor, theta: Tensor) -> None:
        """Turn a quadratic form in the flow's weights into one in its parameters, in place."""
        flow = self.span("flow")
        jacobian = self.monotone.jacobian(theta[flow])
        matrix[:, flow] = matrix[:, flow] @ jacobian
        matrix[flow] = jacobian.T @ matrix[flow]

    def scores(self, theta: Tensor) -> Iterator[tuple[slice, Tensor]]:
        """Each row's gradient, unweighted, a chunk of rows at a time."""
        flow = self.span("flow")
        jacobian = self.monotone.jacobian(theta[flow])
        for start in range(0, len(self), CHUNK):
            rows = slice(start, start + CHUNK)
            chunk = self.take(rows)
            _, first, _ = chunk.row_derivatives(theta)
            scores = theta.new_zeros(len(chunk), len(theta))
            for name, design in chunk.designs.items():
                scores[:, self.span(name)] += first[name][:, None] * design.dense()
            scores[:, flow] = scores[:, flow] @ jacobian
            yield rows, scores

    def shares(
        self, theta: Tensor, factor: Tensor, precision: Tensor, active: Tensor
    ) -> Tensor | float:
        """One less each row's leverage on the location, as the weight of its Jacobian term.

        A flexible location leaves residuals that are too small, and sigma or the flow would follow
        them. These weights give the restricted-likelihood equations instead: sum(z^2) equals
        n - edf, not n. ``factor`` is that of the location's penalised information.
        """
        total = float(self.weights.sum())
        varies = "scale" in self.designs and self.designs["scale"].width > 1
        if not varies or max(total, len(self)) > ROW_LEVERAGE:
            # The exact rows make up for the censored ones, whose likelihood has no Jacobian.
            bearing = max(float(self.weights[self.censoring.exact].sum()), 2 * total / 3)
            return max(1 - float(freedom_left(factor, precision)[active].sum()) / bearing, 0.02)
        root = inverse_root(factor) * active[:, None]
        information = self.row_derivatives(theta)[2]["location", "location"]
        leverage = self.designs["location"].times(root).square().sum(1) * information
        return (1 - leverage).clamp(0.02, 1)
