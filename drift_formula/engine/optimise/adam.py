"""Adam with early stopping: the one loop for every network that is trained by gradient steps."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

MOMENTUM, MEMORY, EPSILON = 0.9, 0.999, 1e-8


class _Adam:
    """The steps of ``torch.optim.AdamW``, whose first use imports torch's compiler.

    The parameters, of one dtype, become views of ``values``: a step is then a few operations,
    however many they are. ``mean`` is ``values`` itself, or its running mean.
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
        self.velocity.lerp_(gradient, 1 - MOMENTUM)
        self.squares.lerp_(gradient.square_(), 1 - MEMORY)
        correction = math.sqrt(1 - MEMORY**self.steps)
        size = torch.sqrt(self.squares, out=gradient).add_(EPSILON * correction)
        if decay:
            self.values.mul_(1 - rate * decay)
        rate *= correction / (1 - MOMENTUM**self.steps)
        self.values.addcdiv_(self.velocity, size, value=-rate)
        if self.averaged_steps:  # a young mean is short, or it would cling to the start
            self.mean.lerp_(self.values, max(1 / self.averaged_steps, 10 / (self.steps + 10)))


@dataclass(frozen=True)
class Stop:
    """The best epoch, where 0 is the start, its validation loss, and whether patience ran out."""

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
) -> Stop:
    """Train those ``tensors`` that require a gradient, and leave all as in the best epoch.

    ``epoch(n)``, from n = 1, yields each batch's loss, and resumes after the step down that loss.
    ``validate()`` then gives a loss, which must beat ``start`` and is never better for being NaN.
    Patience runs out after ``patience`` epochs that together gain no more than ``tolerance``. With
    ``averaged_steps``, a running mean of about so many steps is what is validated and kept.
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

    best, kept = Stop(0, start, False), [tensor.clone() for tensor in state]
    to_beat, waited = start, 0
    for number in range(1, epochs + 1):
        with torch.enable_grad():
            for loss in epoch(number):
                gradients = iter(torch.autograd.grad(loss, trained, materialize_grads=True))
                for adam in optimisers:
                    own = (next(gradients) for _ in adam.parameters)
                    adam.step(own, learning_rate, weight_decay)
        latest = [adam.values.clone() for adam in optimisers if averaged_steps]
        load([adam.mean for adam in optimisers if averaged_steps])
        if (value := validate()) < best.loss:
            best, kept = Stop(number, value, False), [tensor.clone() for tensor in state]
        if averaged_steps:
            load(latest)
        to_beat, waited = (value, 0) if value < to_beat - tolerance else (to_beat, waited + 1)
        if waited == patience:
            break
    load(kept)
    for tensor in trained:
        tensor.requires_grad_(False).set_(tensor.clone())  # type: ignore[call-overload]
    return Stop(best.epoch, best.loss, waited == patience)
