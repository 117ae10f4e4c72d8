"""The built-in network of ``deep``: an ensemble of perceptrons that are trained together."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from drift_formula.data.dataset import Dataset
from drift_formula.engine.device import REAL, real
from drift_formula.engine.perceptron import Perceptron, affine
from drift_formula.terms.inputs import InputMatrix, ScaledInputs

WAVES = 4  # Fourier features per numeric input
FREQUENCY = 6.0  # the standard deviation of their initial frequencies: about 4 cycles per range
GATE_RATE = 4.0  # the learning rate of a gate, relative to that of a weight
# The initial gate of a quantile position and its Fourier features. At 1, a small noisy sample is
# overfitted before its trend is found.
INITIAL_GATE = 0.5
ARRAY_VARIANCE = 2.0  # the total variance of an array's elements, so it counts as two inputs


@dataclass(frozen=True)
class Embedding:
    """The input layer: standardisation, learnt Fourier features, and a learnt gate per column.

    A perceptron learns low frequencies long before high ones, which the Fourier features offset,
    and the gates let it ignore inputs. ``numbers`` has the input column of each Fourier feature.
    The trained tensors have the ensemble member on their first axis.
    """

    centre: Tensor
    spread: Tensor
    numbers: Tensor
    frequencies: Tensor
    phases: Tensor
    gates: Tensor

    @classmethod
    def random(
        cls,
        features: InputMatrix,
        roles: list[str],
        moments: tuple[Tensor, Tensor],
        members: int,
        waves: int,
        generator: torch.Generator,
    ) -> "Embedding":
        """Return an untrained layer, given each column's mean and variance in ``moments``.

        A dummy is halved, so that a factor has about the variance of a numeric input. The elements
        of an array share one scale, which preserves the distances between images or embeddings.
        """
        centre, variances = moments
        spreads = [
            math.sqrt(float(block_variances.sum()) / min(ARRAY_VARIANCE, len(block_variances)))
            or 1.0
            if role == "array"
            else 1.0 + (role == "dummies")
            for role, block_variances in zip(roles, variances.split(features.widths), strict=True)
        ]
        positions = features.by_column([role == "position" for role in roles])
        numbers = positions.nonzero()[:, 0].repeat(waves)
        frequencies = FREQUENCY * torch.randn(members, 1, len(numbers), generator=generator)
        phases = math.tau * torch.rand(frequencies.shape, generator=generator)
        damped = torch.cat([positions, torch.ones(len(numbers), dtype=torch.bool)])
        gates = (damped * (INITIAL_GATE - 1) / GATE_RATE).repeat(members, 1, 1)
        spread = features.by_column(spreads)
        return cls(centre.float(), spread.float(), numbers, frequencies, phases, gates)

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return self.frequencies, self.phases, self.gates

    @property
    def gate_values(self) -> Tensor:
        """The factor by which each gate multiplies its column."""
        return 1 + GATE_RATE * self.gates

    def map(self, function: Callable[[Tensor], Tensor]) -> "Embedding":
        frequencies, phases, gates = map(function, self.tensors)
        fixed = {x: getattr(self, x).to(gates.device) for x in ("centre", "spread", "numbers")}
        return replace(self, frequencies=frequencies, phases=phases, gates=gates, **fixed)

    def __call__(self, x: Tensor) -> Tensor:
        """Return the standardised columns and their Fourier features, before the gates."""
        x = (x.to(self.centre.dtype) - self.centre) / self.spread
        if not len(self.numbers):
            return x
        waves = torch.addcmul(self.phases, x[..., self.numbers], self.frequencies).cos()
        return torch.cat([x.expand(len(waves), -1, -1), waves], 2)


# The group-lasso weights, relative to that of a linear input or a dummy. A quantile position and
# its Fourier features can fit noise in more ways than a line can, and an array in more still.
FLEXIBLE_COST, ARRAY_COST = 2.0, 4.0
# The norm of an input's weights beyond which the penalty flattens, so that an input that clearly
# matters is hardly shrunk.
PENALTY_KNEE = 0.3


@dataclass(frozen=True)
class Perceptrons:
    """An ensemble of networks of one architecture. Each tensor's first axis is the member."""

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
        """Return untrained networks, whose outputs are all zero."""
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
        """Return a copy of the first ``members`` networks that requires gradients."""
        return self.map(lambda t: t[:members].detach().to(device, copy=True).requires_grad_())

    def _first_weights(self) -> Tensor:
        """Return the first layer's weights times the gates: cheaper than gating the inputs."""
        weights = self.hidden.weights[0]
        return weights * self.embedding.gate_values.mT if self.embedding else weights

    def __call__(self, x: Tensor, generator: torch.Generator | None = None) -> Tensor:
        hidden = replace(self.hidden, weights=(self._first_weights(), *self.hidden.weights[1:]))
        last = hidden(self.embedding(x) if self.embedding else x, self.dropout, generator)
        return affine(last, self.output[:, 1:], self.output[:, :1]).to(REAL)

    def input_penalty(self, features: InputMatrix, roles: list[str]) -> Callable[[], Tensor]:
        """Return a function that computes a concave group-lasso penalty, summed over members.

        The penalty removes inputs that do not help. A group is the first-layer weights of one
        column, or of all the elements of an array.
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
            squares = weights.square().sum(2) * embedding.gate_values[:, 0].square()
            totals = squares.new_full((self.members, len(cost)), 1e-12)
            norms = totals.index_add(1, groups, squares).sqrt()
            return PENALTY_KNEE * ((norms / PENALTY_KNEE).log1p() @ cost).sum()

        return penalty
