"""Multilayer perceptrons as plain tensors, and their training by Adam with early stopping."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

NETWORK_ROWS = 8192  # rows evaluated at once, so that their hidden layers stay in the CPU cache

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": torch.relu,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "softplus": functional.softplus,
    "elu": functional.elu,
    "gelu": functional.gelu,
    "silu": functional.silu,
}


@dataclass(frozen=True)
class Perceptron:
    """Dense layers with one activation. In an ensemble, each tensor's first axis is the member."""

    weights: tuple[Tensor, ...]
    biases: tuple[Tensor, ...]
    activation: str

    @classmethod
    def random(
        cls,
        sizes: tuple[int, ...],
        activation: str,
        generator: torch.Generator,
        members: tuple[int, ...] = (),
        gain: float = 1.0,
    ) -> "Perceptron":
        """Return random weights for inputs of unit variance. ``sizes[0]`` counts the inputs."""

        def uniform(rows: int, columns: int, bound: float) -> Tensor:
            return (2 * torch.rand(*members, rows, columns, generator=generator) - 1) * bound

        fans = list(pairwise(sizes))
        weights = tuple(uniform(a, b, gain * math.sqrt(3 / a)) for a, b in fans)
        return cls(weights, tuple(uniform(1, b, gain / math.sqrt(a)) for a, b in fans), activation)

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return self.weights + self.biases

    def map(self, function: Callable[[Tensor], Tensor]) -> "Perceptron":
        weights, biases = (tuple(map(function, part)) for part in (self.weights, self.biases))
        return replace(self, weights=weights, biases=biases)

    def __call__(
        self, x: Tensor, dropout: float = 0.0, generator: torch.Generator | None = None
    ) -> Tensor:
        """Return the last layer's activations. Dropout is applied only with a ``generator``."""
        x = x.to(self.weights[0].dtype)
        for weight, bias in zip(self.weights, self.biases, strict=True):
            x = ACTIVATIONS[self.activation](affine(x, weight, bias))
            if dropout and generator is not None:
                kept = torch.rand(x.shape, generator=generator).ge_(dropout).div_(1 - dropout)
                x = x * kept.to(x.device)
        return x


def affine(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Return ``x @ weight + bias`` in one operation, for one network or for an ensemble."""
    if weight.dim() == 2:
        return torch.addmm(bias, x, weight)
    return torch.baddbmm(bias, x.expand(len(weight), -1, -1), weight)


BETA_1, BETA_2, EPSILON = 0.9, 0.999, 1e-8  # the defaults of torch.optim.AdamW


class _Adam:
    """The update of ``torch.optim.AdamW``, which we avoid as it imports torch's compiler.

    The parameters, all of one dtype, become views of the flat tensor ``values``, so a step takes a
    few operations however many there are. ``mean`` is the exponential moving average of ``values``,
    or ``values`` itself without averaging.
    """

    def __init__(self, parameters: list[Tensor], averaged_steps: int) -> None:
        self.parameters, self.averaged_steps, self.steps = parameters, averaged_steps, 0
        self.values = torch.cat([tensor.flatten() for tensor in parameters])
        views = self.values.split([tensor.numel() for tensor in parameters])
        for tensor, view in zip(parameters, views, strict=True):
            tensor.set_(view.view(tensor.shape))  # type: ignore[call-overload]
        self.mean = self.values.clone() if averaged_steps else self.values
        self.velocity, self.squares = torch.zeros_like(self.values), torch.zeros_like(self.values)

    def step(self, gradients: Iterable[Tensor], rate: float, decay: float) -> None:
        self.steps += 1
        gradient = torch.cat([each.flatten() for each in gradients]).detach()
        self.velocity.lerp_(gradient, 1 - BETA_1)
        self.squares.lerp_(gradient.square_(), 1 - BETA_2)
        correction = math.sqrt(1 - BETA_2**self.steps)
        size = torch.sqrt(self.squares, out=gradient).add_(EPSILON * correction)
        if decay:
            self.values.mul_(1 - rate * decay)
        rate *= correction / (1 - BETA_1**self.steps)
        self.values.addcdiv_(self.velocity, size, value=-rate)
        if self.averaged_steps:  # early on the window is shorter, to forget the initial weights
            self.mean.lerp_(self.values, max(1 / self.averaged_steps, 10 / (self.steps + 10)))


@dataclass(frozen=True)
class TrainingResult:
    """The best epoch (0 is the start), its validation loss, and whether training stopped early."""

    epoch: int
    loss: float
    early: bool


@torch.no_grad()
def minimise(
    tensors: Sequence[Tensor],
    epoch: Callable[[int], Iterable[Tensor]],
    validate: Callable[[], float],
    *,
    epochs: int,
    learning_rate: float,
    patience: int,
    start: float = math.inf,
    tolerance: float = 0.0,
    weight_decay: float = 0.0,
    averaged_steps: int = 0,
) -> TrainingResult:
    """Train the ``tensors`` that require gradients, and restore all of them to the best epoch.

    ``epoch(n)``, from n = 1, yields the loss of each minibatch, and is resumed after the step on
    that loss. ``validate()`` then returns the validation loss, which has to be below ``start`` to
    count, and does not count if NaN. Training stops after ``patience`` epochs that together improve
    it by no more than ``tolerance``. With ``averaged_steps``, the weights that are validated and
    kept are a moving average over about that many steps.
    """
    trained = [tensor for tensor in tensors if tensor.requires_grad]
    optimisers = [
        _Adam([tensor for tensor in trained if tensor.dtype == dtype], averaged_steps)
        for dtype in dict.fromkeys(tensor.dtype for tensor in trained)
    ]
    trained = [tensor for adam in optimisers for tensor in adam.parameters]
    state = [adam.values for adam in optimisers] + [t for t in tensors if not t.requires_grad]

    def load(values: list[Tensor]) -> None:
        for tensor, value in zip(state, values, strict=False):
            tensor.copy_(value)

    best, kept = TrainingResult(0, start, False), [tensor.clone() for tensor in state]
    to_beat, waited = start, 0
    for number in range(1, epochs + 1):
        with torch.enable_grad():
            for loss in epoch(number):
                gradients = iter(torch.autograd.grad(loss, trained, materialize_grads=True))
                for adam in optimisers:
                    next_gradients = (next(gradients) for _ in adam.parameters)
                    adam.step(next_gradients, learning_rate, weight_decay)
        latest = [adam.values.clone() for adam in optimisers if averaged_steps]
        load([adam.mean for adam in optimisers if averaged_steps])
        if (value := validate()) < best.loss:
            best, kept = TrainingResult(number, value, False), [tensor.clone() for tensor in state]
        if averaged_steps:
            load(latest)
        to_beat, waited = (value, 0) if value < to_beat - tolerance else (to_beat, waited + 1)
        if waited == patience:
            break
    load(kept)
    for tensor in trained:
        tensor.requires_grad_(False).set_(tensor.clone())  # type: ignore[call-overload]
    return TrainingResult(best.epoch, best.loss, waited == patience)
