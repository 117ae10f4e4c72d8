"""Training the meta-learner on what least squares leaves unexplained."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from numbers import Integral, Real
from typing import NamedTuple

import numpy as np
import torch

from drift_formula.engine.optimise.adam import minimise
from drift_formula.exceptions import ConvergenceWarning, DataError, warn
from drift_formula.loair.network import MetaLearner, layer_sizes, start_at_ols
from drift_formula.progress import progress_bar

# Training keeps up to eight copies of the weights, so this many take 1.6 GB.
MAX_WEIGHTS = 50_000_000
# Beyond this level single precision cannot tell the percentile from 1.
MAX_LEVEL = 0.999999

# Training stops once so many steps have lowered log(validation error + FLOOR) by under TOLERANCE.
# The error is a share of the OLS residual variance: FLOOR ends the chase of a vanishing remainder.
PATIENCE_STEPS = 800
MIN_PATIENCE_EPOCHS = 5
TOLERANCE = 0.003
FLOOR = 0.05
# The network that is validated and kept is a running mean of about this many steps' weights.
AVERAGED_STEPS = 100


@dataclass(frozen=True)
class Settings:
    """The options of ``LoairModel.fit`` that shape the result."""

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
        """Refuse networks too large to train."""
        networks, sizes = layer_sizes(coefficients, self.units, self.architecture)
        count = networks * sum(map(math.prod, pairwise(sizes)))
        if count > MAX_WEIGHTS:
            raise DataError(
                f"The {self.architecture} architecture with units={self.units} needs {count:,} "
                f"weights for {coefficients:,} coefficients, and the limit is {MAX_WEIGHTS:,}. "
                'Use fewer units or coefficients, or architecture="shared".'
            )

    def split(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """The positions of the training rows and of the validation rows."""
        order = np.random.default_rng(self.seed).permutation(count)
        held_out = max(1, round(self.validation_split * count))
        return order[held_out:], order[:held_out]


class Rows(NamedTuple):
    """The problem in single precision, in units of the OLS residual standard deviation.

    ``reach`` is what one standard error of each coefficient adds to the row's prediction.
    """

    inputs: torch.Tensor
    reach: torch.Tensor
    residuals: torch.Tensor
    weights: torch.Tensor

    def squares(self, network: MetaLearner, positions: torch.Tensor) -> torch.Tensor:
        """The weighted sum of squared errors at these positions."""
        inputs, reach, residuals, weights = (field.index_select(0, positions) for field in self)
        errors = residuals - torch.linalg.vecdot(network(inputs), reach)
        return errors.square() @ weights

    @torch.no_grad()
    def error(self, network: MetaLearner, positions: torch.Tensor) -> float:
        """The weighted mean squared error at these positions."""
        total = sum(self.squares(network, part) for part in positions.split(network.chunk_rows))
        return float(total / self.weights[positions].sum())


def train(
    rows: Rows, settings: Settings, progress: bool | None
) -> tuple[MetaLearner, np.ndarray, int]:
    """The best network, the training and validation errors from epoch 0, and the best epoch."""
    device, count = rows.inputs.device, len(rows.inputs)
    training, validation = (torch.from_numpy(part).to(device) for part in settings.split(count))
    batch_size = settings.batch_size or _batch_size(len(training))
    generator = torch.Generator().manual_seed(int(settings.seed))
    network = start_at_ols(
        settings.units, settings.architecture, _gains(rows.reach), settings.level, generator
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
            f"LoAIR reached epochs={settings.epochs} before its validation error settled. "
            f"The best epoch so far, {stop.epoch}, is kept; more may do better.",
            ConvergenceWarning,
        )
    return network.copy("cpu", torch.float32), np.array(history), stop.epoch


def _batch_size(count: int) -> int:
    """The power of two nearest 2 sqrt(count), from 64 to 1,024."""
    return 2 ** min(max(round(math.log2(2 * math.sqrt(count))), 6), 10)


def _gains(reach: torch.Tensor) -> torch.Tensor:
    """Output scales at which every coefficient moves the prediction about equally fast.

    A standard error is worth a hundred residual deviations for a feature far from zero, and a
    hundredth of one for a centred feature in a large sample. No one learning rate suits both.
    """
    count, coefficients = reach.shape
    typical = torch.linalg.vector_norm(reach, dim=0) / math.sqrt(count)
    return (0.3 / (typical * math.sqrt(coefficients))).clamp(max=10)
