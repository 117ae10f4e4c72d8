"""The log-likelihood of a data set as a function of all parameters: location, scale, flow."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations_with_replacement

import torch
from torch import Tensor

from drift_formula.engine.design import CHUNK, DesignMatrix, Rows
from drift_formula.engine.penalty import freedom_left, inverse_root
from drift_formula.families import censored_likelihood as likelihood
from drift_formula.families.censored_likelihood import Censoring, Pairs, Predictors
from drift_formula.flows.bases import Base
from drift_formula.flows.monotone import Monotone

BATCH = 250_000  # rows differentiated at once, which bounds the memory
ROW_LEVERAGE = 5000  # beyond this many rows leverages are small, and their mean serves


@dataclass(frozen=True)
class Problem:
    """``designs`` has a design per channel of the likelihood. The flow's share their weights."""

    base: Base
    designs: dict[str, DesignMatrix]
    kind: Tensor
    truncated: Tensor
    weights: Tensor
    monotone: Monotone
    rounding: Tensor | None = None
    smooth: Tensor | bool = False  # which of the location's columns belong to smooth terms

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
            rounding=None if self.rounding is None else self.rounding[rows],
        )

    def to(self, device: torch.device) -> "Problem":
        designs = {name: design.to(device) for name, design in self.designs.items()}
        kind, truncated, weights = (t.to(device) for t in (self.kind, self.truncated, self.weights))
        rounding = None if self.rounding is None else self.rounding.to(device)
        monotone, smooth = self.monotone.to(device), torch.as_tensor(self.smooth, device=device)
        return Problem(self.base, designs, kind, truncated, weights, monotone, rounding, smooth)

    def move(self, theta: Tensor, step: Tensor) -> Tensor:
        flow = self.span("flow")
        moved = theta + step
        moved[flow] = self.monotone.move(theta[flow], step[flow])
        return moved

    def eta(self, theta: Tensor, restriction: Predictors | None = None) -> Predictors:
        flow = self.span("flow")
        linear = torch.cat([theta[: flow.start], self.monotone.weights(theta[flow])])
        eta = {
            name: design.times(linear[self.span(name)]).add_(design.offset)
            for name, design in self.designs.items()
        }
        return (
            eta
            | ({} if self.rounding is None else {"rounding": self.rounding})
            | (restriction or {})
        )

    def value(self, theta: Tensor, restriction: Predictors | None = None) -> float:
        return sum(
            float(
                b.weights
                @ likelihood.log_likelihood(b.base, b.censoring, b.eta(theta, restriction))
            )
            for b in self.batches
        )

    def row_derivatives(
        self, theta: Tensor, restriction: Predictors | None = None, observed: bool = False
    ) -> tuple[Tensor, Predictors, Pairs]:
        eta = self.eta(theta, restriction)
        return likelihood.derivatives(self.base, self.censoring, eta, observed)

    def derivatives(
        self, theta: Tensor, restriction: Predictors | None = None, observed: bool = False
    ) -> tuple[float, Tensor, Tensor]:
        """The log-likelihood, its gradient, and the observed or Gauss-Newton information."""
        value, gradient = 0.0, torch.zeros_like(theta)
        information = theta.new_zeros(len(theta), len(theta))
        for batch in self.batches:
            values, first, second = batch.row_derivatives(theta, restriction, observed)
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

    def restriction(
        self, theta: Tensor, factor: Tensor, precision: Tensor, active: Tensor
    ) -> Predictors:
        """The channels that integrate the location out of the likelihood, as REML does.

        A flexible location leaves residuals that are too small, and sigma or the flow would follow
        them. The determinant of its information, whose Cholesky ``factor`` this takes, gives each
        row its leverage times log sigma. A learnt flow's Jacobian gives up the ``share`` of the
        unpenalised columns. Penalties act on that flow's scale and so hold it back themselves,
        which is all that a random effect needs. Smooth terms in small samples still inflate the
        coefficients, so they count too, up to a tenth of the rows. With delayed entry either
        channel could be driven up without limit, so there is none.
        """
        rows, learnt, found = self.censoring, len(self.monotone.positive) > 0, {}
        total, exact = self.weights.sum(), self.weights[rows.exact].sum()
        bounded = exact + self.weights[rows.between].sum() * (not learnt)
        if len(rows.entered) or not bounded:
            return {}
        freedom = freedom_left(factor, precision) * active
        if learnt:
            # Exact rows bear the share of censored ones, whose likelihood has no Jacobian.
            bearing = exact.maximum(2 * total / 3)
            curves = freedom[self.smooth & (precision > 0)].sum() / bearing
            spent = freedom[precision == 0].sum() / bearing + curves.clamp(max=0.1)
            found["share"] = (1 - spent).clamp(min=0.5)
        if "scale" not in self.designs:
            return found
        if self.designs["scale"].width + learnt < 2 or max(float(total), len(self)) > ROW_LEVERAGE:
            leverage = freedom.sum() / total
        else:
            root = inverse_root(factor) * active[:, None]
            information = self.row_derivatives(theta)[2]["location", "location"]
            leverage = (self.designs["location"].times(root).square().sum(1) * information).clamp(
                0, 0.98
            )
        excess = (leverage * self.weights).sum() / (0.98 * bounded)
        return found | {"leverage": leverage / excess.clamp(min=1)}
