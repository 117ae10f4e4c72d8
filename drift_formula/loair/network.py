"""The meta-learner: from a row's features to how many standard errors each coefficient moves."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from drift_formula.engine.perceptron import Perceptron, affine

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
    def chunk_rows(self) -> int:
        """How many rows keep the widest layer's values to about a million numbers."""
        widest = max(len(weight) * weight.shape[2] for weight in self.weights)
        return max(1, 2**20 // max(widest, len(self.gains)))

    def __call__(self, inputs: torch.Tensor) -> torch.Tensor:
        """The normal quantile of each coefficient's percentile, as (rows, coefficients)."""
        hidden = Perceptron(self.weights[:-1], self.biases[:-1], "silu")(inputs)
        outputs = affine(hidden, self.weights[-1], self.biases[-1]).transpose(0, 1).flatten(1)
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


def layer_sizes(
    coefficients: int, units: Sequence[int], architecture: str
) -> tuple[int, tuple[int, ...]]:
    """The number of networks, and the widths of each from its inputs to its outputs."""
    networks = {"shared": 1, "separate": coefficients}[architecture]
    return networks, (coefficients, *units, coefficients // networks)


def start_at_ols(
    units: Sequence[int],
    architecture: str,
    gains: torch.Tensor,
    level: float | None,
    generator: torch.Generator,
) -> MetaLearner:
    """Random hidden layers under an output layer of zeros, which moves no coefficient."""
    networks, sizes = layer_sizes(len(gains), units, architecture)
    layers = Perceptron.random(sizes, "silu", generator, (networks,))
    layers.weights[-1].zero_()
    layers.biases[-1].zero_()
    return MetaLearner(layers.weights, layers.biases, gains, *percentile_range(level))
