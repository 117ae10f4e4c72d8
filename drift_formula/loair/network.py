"""The meta-learner of LoAIR, and its training on the OLS residuals.

It maps a row's features to the number of standard errors by which each coefficient moves.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from numbers import Integral, Real
from typing import NamedTuple

import numpy as np
import torch

from drift_formula.engine.neural_network import Perceptron, affine, minimise
from drift_formula.exceptions import ConvergenceWarning, DataError, warn
from drift_formula.progress import progress_bar

# The paper's smoothing constants: probability = (sigmoid + EPSILON) / (1 + TAU).
EPSILON = 1e-6
TAU = 1e-5
# Training keeps up to eight copies of the weights, so this many take 1.6 GB.
MAX_WEIGHTS = 50_000_000
# Beyond this level single precision cannot tell the percentile from 1.
MAX_LEVEL = 0.999999
# Training stops once PATIENCE_STEPS steps have lowered log(validation error + FLOOR) by less than
# TOLERANCE. The error is relative to the OLS residual variance, so FLOOR stops training when the
# remaining error is negligible.
PATIENCE_STEPS = 800
MIN_PATIENCE_EPOCHS = 5
TOLERANCE = 0.003
FLOOR = 0.05
# The network that is validated and kept is a moving average of the weights over about this many
# steps.
AVERAGED_STEPS = 100


@dataclass(frozen=True)
class MetaLearner:
    """A stack of multilayer perceptrons: one if shared, and otherwise one per coefficient.

    Attributes
    ----------
    weights, biases : tuple of Tensor
        One per layer. Weights have the shape (networks, inputs, outputs), so that a layer of all
        the networks is one batched product.
    gains : Tensor
        A fixed multiplier for each output.
    lowest, highest : float
        The range of each coefficient's percentile in its normal sampling distribution.
    """

    weights: tuple[torch.Tensor, ...]
    biases: tuple[torch.Tensor, ...]
    gains: torch.Tensor
    lowest: float
    highest: float

    @property
    def chunk_rows(self) -> int:
        """The number of rows for which the widest layer holds about a million values."""
        widest = max(len(weight) * weight.shape[2] for weight in self.weights)
        return max(1, 2**20 // max(widest, len(self.gains)))

    def __call__(self, inputs: torch.Tensor) -> torch.Tensor:
        """Return the normal quantile of each coefficient's percentile, as (rows, coefficients)."""
        hidden = Perceptron(self.weights[:-1], self.biases[:-1], "silu")(inputs)
        outputs = affine(hidden, self.weights[-1], self.biases[-1]).transpose(0, 1).flatten(1)
        # The paper's equations 5 and 6 in terms of 2p - 1, which keeps its precision around the
        # OLS estimate: sigmoid(2a) = (1 + tanh a) / 2, and the quantile is sqrt(2) erfinv(2p - 1).
        middle, width = self.lowest + self.highest - 1, self.highest - self.lowest
        at_ols = math.atanh(-middle / width)
        return math.sqrt(2) * torch.erfinv(
            middle + width * torch.tanh(outputs * self.gains + at_ols)
        )

    def copy(self, device: torch.device | str, dtype: torch.dtype) -> "MetaLearner":
        """Return a detached copy on this device and in this dtype."""

        def moved(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.detach().to(device, dtype, copy=True)

        weights, biases = tuple(map(moved, self.weights)), tuple(map(moved, self.biases))
        return MetaLearner(weights, biases, moved(self.gains), self.lowest, self.highest)


def percentile_range(level: float | None) -> tuple[float, float]:
    """Return the percentiles that bound a confidence interval, or by default the paper's."""
    if level is None:
        return EPSILON / (1 + TAU), (1 + EPSILON) / (1 + TAU)
    return (1 - level) / 2, (1 + level) / 2


def layer_sizes(
    coefficients: int, units: Sequence[int], architecture: str
) -> tuple[int, tuple[int, ...]]:
    """Return the number of networks, and the layer widths of each from input to output."""
    networks = {"shared": 1, "separate": coefficients}[architecture]
    return networks, (coefficients, *units, coefficients // networks)


def start_at_ols(
    units: Sequence[int],
    architecture: str,
    gains: torch.Tensor,
    level: float | None,
    generator: torch.Generator,
) -> MetaLearner:
    """Return a network with random hidden layers and a zero output layer, which equals OLS."""
    networks, sizes = layer_sizes(len(gains), units, architecture)
    layers = Perceptron.random(sizes, "silu", generator, (networks,))
    layers.weights[-1].zero_()
    layers.biases[-1].zero_()
    return MetaLearner(layers.weights, layers.biases, gains, *percentile_range(level))


@dataclass(frozen=True)
class Settings:
    """The options of ``LoairModel.fit`` that affect the result."""

    architecture: str
    level: float | None
    units: tuple[int, ...]
    epochs: int
    batch_size: int | None
    learning_rate: float
    validation_split: float
    seed: int

    def __post_init__(self) -> None:
        def whole(value: object, least: int = 1) -> bool:
            return isinstance(value, Integral) and least <= int(value) < 2**63

        def within(value: object, limit: float) -> bool:
            return isinstance(value, Real) and 0 < float(value) <= limit

        rules = {
            "architecture": (self.architecture in ("shared", "separate"), '"shared" or "separate"'),
            "level": (
                self.level is None or within(self.level, MAX_LEVEL),
                f"None, or a confidence level above 0 and up to {MAX_LEVEL}",
            ),
            "units": (all(map(whole, self.units)) and len(self.units) > 0, "positive integers"),
            "epochs": (whole(self.epochs), "a positive integer"),
            "batch_size": (
                self.batch_size is None or whole(self.batch_size),
                "None or a positive integer",
            ),
            "learning_rate": (within(self.learning_rate, 1), "above 0 and up to 1"),
            "validation_split": (within(self.validation_split, 0.5), "above 0 and up to 0.5"),
            "seed": (whole(self.seed, 0), "a non-negative integer"),
        }
        for name, (valid, wanted) in rules.items():
            if not valid:
                raise ValueError(f"{name} must be {wanted}, not {getattr(self, name)!r}.")

    def check_size(self, coefficients: int) -> None:
        """Raise if the network would be too large to train."""
        networks, sizes = layer_sizes(coefficients, self.units, self.architecture)
        count = networks * sum(map(math.prod, pairwise(sizes)))
        if count > MAX_WEIGHTS:
            raise DataError(
                f"The {self.architecture} architecture with units={self.units} needs {count:,} "
                f"weights for {coefficients:,} coefficients, and the limit is {MAX_WEIGHTS:,}. "
                'Use fewer units or coefficients, or architecture="shared".'
            )

    def split(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the positions of the training rows and of the validation rows."""
        order = np.random.default_rng(self.seed).permutation(count)
        held_out = max(1, round(self.validation_split * count))
        return order[held_out:], order[:held_out]


class TrainingRows(NamedTuple):
    """The training data in single precision, in units of the OLS residual standard deviation.

    ``sensitivity`` is the change in a row's prediction when a coefficient moves by one standard
    error.
    """

    inputs: torch.Tensor
    sensitivity: torch.Tensor
    residuals: torch.Tensor
    weights: torch.Tensor

    def squares(self, network: MetaLearner, positions: torch.Tensor) -> torch.Tensor:
        """Return the weighted sum of squared errors of the rows at these positions."""
        inputs, sensitivity, residuals, weights = (
            field.index_select(0, positions) for field in self
        )
        errors = residuals - torch.linalg.vecdot(network(inputs), sensitivity)
        return errors.square() @ weights

    @torch.no_grad()
    def error(self, network: MetaLearner, positions: torch.Tensor) -> float:
        """Return the weighted mean squared error of the rows at these positions."""
        total = sum(self.squares(network, part) for part in positions.split(network.chunk_rows))
        return float(total / self.weights[positions].sum())


def train(
    rows: TrainingRows, settings: Settings, progress: bool | None
) -> tuple[MetaLearner, np.ndarray, int]:
    """Train with Adam and early stopping.

    Return the best network, the training and validation errors from epoch 0 on, and the best epoch.
    """
    device, count = rows.inputs.device, len(rows.inputs)
    training, validation = (torch.from_numpy(part).to(device) for part in settings.split(count))
    batch_size = settings.batch_size or _batch_size(len(training))
    generator = torch.Generator().manual_seed(int(settings.seed))
    network = start_at_ols(
        settings.units, settings.architecture, _gains(rows.sensitivity), settings.level, generator
    ).copy(device, torch.float32)
    history = [[rows.error(network, training), rows.error(network, validation)]]

    def epoch(_: int) -> Iterator[torch.Tensor]:
        order = torch.randperm(len(training), generator=generator).to(device)
        total = rows.weights.new_zeros(())
        for batch in training[order].split(int(batch_size)):
            yield (squares := rows.squares(network, batch))
            total += squares.detach()
        history.append([float(total / rows.weights[training].sum())])

    def validate() -> float:
        history[-1].append(error := rows.error(network, validation))
        bar.set_postfix_str(f"validation error {error:.3g} of OLS's", refresh=False)
        bar.update()
        return math.log(error + FLOOR)

    steps = math.ceil(len(training) / batch_size)
    with progress_bar("LoAIR", None, progress) as bar:
        stop = minimise(
            [tensor.requires_grad_() for tensor in network.weights + network.biases],
            epoch,
            validate,
            epochs=settings.epochs,
            learning_rate=settings.learning_rate,
            patience=max(MIN_PATIENCE_EPOCHS, PATIENCE_STEPS // steps),
            # With the start as a candidate, no result is worse than OLS on the validation rows.
            start=math.log(history[0][1] + FLOOR),
            tolerance=TOLERANCE,
            averaged_steps=AVERAGED_STEPS,
        )
    if not stop.early:
        warn(
            f"LoAIR reached epochs={settings.epochs} before its validation error stopped "
            f"improving. The best epoch so far, {stop.epoch}, is kept. Raise epochs to train for "
            f"longer.",
            ConvergenceWarning,
        )
    return network.copy("cpu", torch.float32), np.array(history), stop.epoch


def _batch_size(count: int) -> int:
    """Return the power of two nearest to 2 sqrt(count), between 64 and 1,024."""
    return 2 ** min(max(round(math.log2(2 * math.sqrt(count))), 6), 10)


def _gains(sensitivity: torch.Tensor) -> torch.Tensor:
    """Return output scales at which every coefficient changes the prediction equally fast.

    One standard error can move the prediction by a hundred residual standard deviations for a
    feature far from zero, and by a hundredth of one for a centred feature in a large sample. No
    single learning rate suits both.
    """
    count, coefficients = sensitivity.shape
    typical = torch.linalg.vector_norm(sensitivity, dim=0) / math.sqrt(count)
    return (0.3 / (typical * math.sqrt(coefficients))).clamp(max=10)
