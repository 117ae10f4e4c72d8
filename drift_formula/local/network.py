"""The meta-learner: from a row's features to how many standard errors each coefficient moves."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch

# The paper's smoothing constants: probability = (sigmoid + EPSILON) / (1 + TAU).
EPSILON = 1e-6
TAU = 1e-5


@dataclass(frozen=True)
class MetaLearner:
    """A stack of perceptrons of one shape: a single one if shared, else one per coefficient.

    ``weights`` have the shape (networks, inputs, outputs), so a layer of all the networks is one
    batched product. ``gains`` multiply the outputs. Each coefficient's percentile lies between
    ``lowest`` and ``highest``.
    """

    weights: tuple[torch.Tensor, ...]
    biases: tuple[torch.Tensor, ...]
    gains: torch.Tensor
    lowest: float
    highest: float

    @property
    def parameters(self) -> list[torch.Tensor]:
        return [*self.weights, *self.biases]

    @property
    def chunk_rows(self) -> int:
        """How many rows keep the widest layer's values to about a million numbers."""
        widest = max(len(weight) * weight.shape[2] for weight in self.weights)
        return max(1, 2**20 // max(widest, len(self.gains)))

    def __call__(self, inputs: torch.Tensor) -> torch.Tensor:
        """The normal quantile of each coefficient's percentile, as (rows, coefficients)."""
        values = inputs.expand(len(self.weights[0]), -1, -1)
        for layer, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            values = torch.baddbmm(
                bias, torch.nn.functional.silu(values) if layer else values, weight
            )
        outputs = values.transpose(0, 1).flatten(1)
        # The paper's equations 5 and 6 in terms of 2p - 1, which keeps its precision around the
        # OLS estimate: sigmoid(2a) = (1 + tanh a) / 2, and the quantile is sqrt(2) erfinv(2p - 1).
        middle, reach = self.lowest + self.highest - 1, self.highest - self.lowest
        at_ols = math.atanh(-middle / reach)
        return math.sqrt(2) * torch.erfinv(
            middle + reach * torch.tanh(outputs * self.gains + at_ols)
        )

    def copy(self, device: torch.device | str, dtype: torch.dtype) -> "MetaLearner":
        """The same network in tensors of its own."""

        def moved(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.detach().to(device, dtype, copy=True)

        weights, biases = tuple(map(moved, self.weights)), tuple(map(moved, self.biases))
        return MetaLearner(weights, biases, moved(self.gains), self.lowest, self.highest)


def percentile_range(level: float | None) -> tuple[float, float]:
    """The ends of a confidence interval of this level, or those of the paper's smoothing."""
    if level is None:
        return EPSILON / (1 + TAU), (1 + EPSILON) / (1 + TAU)
    return (1 - level) / 2, (1 + level) / 2


def layer_shapes(
    coefficients: int, units: Sequence[int], architecture: str
) -> list[tuple[int, int, int]]:
    """Each layer's number of networks, inputs and outputs."""
    networks = {"shared": 1, "separate": coefficients}[architecture]
    sizes = [coefficients, *units, coefficients // networks]
    return [(networks, inputs, outputs) for inputs, outputs in pairwise(sizes)]


def start_at_ols(
    shapes: Sequence[tuple[int, int, int]],
    gains: torch.Tensor,
    level: float | None,
    generator: torch.Generator,
) -> MetaLearner:
    """Random hidden layers under an output layer of zeros, which moves no coefficient."""

    def uniform(shape: tuple[int, ...], bound: float) -> torch.Tensor:
        return torch.empty(shape, dtype=torch.float32).uniform_(-bound, bound, generator=generator)

    weights = tuple(uniform(shape, math.sqrt(3 / shape[1])) for shape in shapes)
    biases = tuple(uniform((count, 1, outputs), inputs**-0.5) for count, inputs, outputs in shapes)
    weights[-1].zero_()
    biases[-1].zero_()
    return MetaLearner(weights, biases, gains, *percentile_range(level))
