"""The built-in network of ``deep``: an ensemble of perceptrons that train side by side."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from drift_formula.data.dataset import Dataset
from drift_formula.engine.device import REAL, real
from drift_formula.engine.perceptron import Perceptron, affine
from drift_formula.terms.inputs import Features, ScaledInputs

WAVES = 4
FREQUENCY = 6.0  # the sd of a wave's first frequency, which is then some 4 cycles across the range
GATE_PACE = 4.0  # of a gate's steps over those of a weight
# The first gate of a position and of its waves. At 1, few noisy rows are overfitted before a trend
# is found.
QUIET = 0.5
ARRAY_VARIANCE = 2.0  # of all elements of an array together, which so weighs as two numbers do


@dataclass(frozen=True)
class Embedding:
    """``numbers`` are the columns that get waves. What is learnt has a leading axis of members."""

    centre: Tensor
    spread: Tensor
    numbers: Tensor
    frequencies: Tensor
    phases: Tensor
    gates: Tensor

    @classmethod
    def random(
        cls,
        features: Features,
        roles: list[str],
        moments: tuple[Tensor, Tensor],
        members: int,
        waves: int,
        generator: torch.Generator,
    ) -> "Embedding":
        """``moments`` are each column's mean and variance.

        A dummy is halved, so that a factor weighs about as a number does. The elements of an array
        share one scale, which keeps the distances between images or embeddings.
        """
        centre, variances = moments
        spreads = [
            math.sqrt(float(own.sum()) / min(ARRAY_VARIANCE, len(own))) or 1.0
            if role == "array"
            else 1.0 + (role == "dummies")
            for role, own in zip(roles, variances.split(features.widths), strict=True)
        ]
        positions = features.by_column([role == "position" for role in roles])
        numbers = positions.nonzero()[:, 0].repeat(waves)
        frequencies = FREQUENCY * torch.randn(members, 1, len(numbers), generator=generator)
        phases = math.tau * torch.rand(frequencies.shape, generator=generator)
        quiet = torch.cat([positions, torch.ones(len(numbers), dtype=torch.bool)])
        gates = (quiet * (QUIET - 1) / GATE_PACE).repeat(members, 1, 1)
        spread = features.by_column(spreads)
        return cls(centre.float(), spread.float(), numbers, frequencies, phases, gates)

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return self.frequencies, self.phases, self.gates

    @property
    def openings(self) -> Tensor:
        """The factor by which each gate multiplies its column."""
        return 1 + GATE_PACE * self.gates

    def map(self, function: Callable[[Tensor], Tensor]) -> "Embedding":
        frequencies, phases, gates = map(function, self.tensors)
        fixed = {x: getattr(self, x).to(gates.device) for x in ("centre", "spread", "numbers")}
        return replace(self, frequencies=frequencies, phases=phases, gates=gates, **fixed)

    def __call__(self, x: Tensor) -> Tensor:
        """The columns and their waves, before the gates."""
        x = (x.to(self.centre.dtype) - self.centre) / self.spread
        if not len(self.numbers):
            return x
        waves = torch.addcmul(self.phases, x[..., self.numbers], self.frequencies).cos()
        return torch.cat([x.expand(len(waves), -1, -1), waves], 2)


# The cost of each group of weights, against that of a straight line or a dummy. A position and its
# waves can fit noise in more ways than a line can, and an array in more ways still.
FLEXIBLE_COST, ARRAY_COST = 2.0, 4.0
# The size of a column's weights beyond which its penalty flattens, so that an input which clearly
# matters is hardly shrunk.
CLEAR_SIZE = 0.3


@dataclass(frozen=True)
class Perceptrons:
    """Networks of one architecture, whose tensors have a leading axis of members."""

    hidden: Perceptron
    output: Tensor
    dropout: float
    embedding: Embedding | None = None

    @classmethod
    def random(
        cls,
        inputs: ScaledInputs,
        rows: Dataset,
        generator: torch.Generator,
        *,
        members: int,
        units: tuple[int, ...],
        activation: str,
        dropout: float = 0.0,
        outputs: int = 1,
        waves: int = WAVES,
    ) -> "Perceptrons":
        """Untrained networks, whose outputs are all zero."""
        features = inputs(rows)
        moments = features.moments(real(rows.weights / rows.weights.sum()))
        embedding = Embedding.random(features, inputs.roles(), moments, members, waves, generator)
        sizes = (embedding.gates.shape[-1], *units)
        hidden = Perceptron.random(sizes, activation, generator, (members,))
        # Most dummies are 0, so it is the number of variables that sets the variance of a unit.
        variables = len(inputs.arguments) + (ARRAY_VARIANCE - 1) * len(inputs.arrays or ())
        hidden.weights[0].mul_((sizes[0] / (2 * variables)) ** 0.5)
        return cls(hidden, torch.zeros(members, sizes[-1] + 1, outputs), dropout, embedding)

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return (
            self.output,
            *self.hidden.tensors,
            *(self.embedding.tensors if self.embedding else ()),
        )

    def map(self, function: Callable[[Tensor], Tensor]) -> "Perceptrons":
        embedding = self.embedding and self.embedding.map(function)
        return Perceptrons(
            self.hidden.map(function), function(self.output), self.dropout, embedding
        )

    @property
    def members(self) -> int:
        return len(self.output)

    def trainable(self, device: torch.device, members: int | None = None) -> "Perceptrons":
        """A copy of the first members, for training."""
        return self.map(lambda t: t[:members].detach().to(device, copy=True).requires_grad_())

    def _first_weights(self) -> Tensor:
        """The gates are applied to the weights, which are fewer than a batch's inputs."""
        weights = self.hidden.weights[0]
        return weights * self.embedding.openings.mT if self.embedding else weights

    def __call__(self, x: Tensor, generator: torch.Generator | None = None) -> Tensor:
        hidden = replace(self.hidden, weights=(self._first_weights(), *self.hidden.weights[1:]))
        last = hidden(self.embedding(x) if self.embedding else x, self.dropout, generator)
        return affine(last, self.output[:, 1:], self.output[:, :1]).to(REAL)

    def input_penalty(self, features: Features, roles: list[str]) -> Callable[[], Tensor]:
        """A group-lasso penalty, which removes the inputs that do not help, summed over members.

        A group is the weights that leave one column, or all that leave one array.
        """
        assert self.embedding is not None
        embedding, weights = self.embedding, self.hidden.weights[0]
        sizes, costs = list[int](), list[float]()
        for role, width in zip(roles, features.widths, strict=True):
            sizes += [width] if role == "array" else [1] * width
            costs += {"array": [ARRAY_COST], "position": [FLEXIBLE_COST]}.get(role, [1.0] * width)
        waves = len(embedding.numbers)
        groups = torch.repeat_interleave(torch.tensor(sizes + [1] * waves)).to(weights.device)
        cost = torch.tensor(costs + [FLEXIBLE_COST] * waves).to(weights.device)

        def penalty() -> Tensor:
            squares = weights.square().sum(2) * embedding.openings[:, 0].square()
            totals = squares.new_full((self.members, len(cost)), 1e-12)
            norms = totals.index_add(1, groups, squares).sqrt()
            return CLEAR_SIZE * ((norms / CLEAR_SIZE).log1p() @ cost).sum()

        return penalty


# What the built-in network makes of its inputs before its first layer.
#
# A perceptron learns slow changes long before quick ones, and heeds every input alike. So each number
# also enters as a few waves, whose frequencies are learnt, and each column passes a learnt gate.
