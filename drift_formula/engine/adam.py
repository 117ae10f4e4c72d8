"""Adam and early stopping, for every network that is trained by minibatches."""

import math
from collections.abc import Sequence

import torch


class Adam:
    """Adam with decoupled weight decay, as one fused call for all the tensors.

    It takes the same steps as ``torch.optim.AdamW``, whose first use imports torch's compiler and
    takes longer than most of our fits. ``learning_rate`` may be changed between steps.
    """

    def __init__(
        self, parameters: Sequence[torch.Tensor], learning_rate: float, weight_decay: float = 0.0
    ) -> None:
        self.parameters = list(parameters)
        self.learning_rate = learning_rate
        self.weight_decay = weight_decay
        self._means = [torch.zeros_like(tensor) for tensor in self.parameters]
        self._squares = [torch.zeros_like(tensor) for tensor in self.parameters]
        self._steps = self.parameters[0].new_zeros((), dtype=torch.float32)

    def step(self, loss: torch.Tensor) -> None:
        """Move the parameters, in place, one step down the scalar ``loss``."""
        gradients = torch.autograd.grad(loss, self.parameters, materialize_grads=True)
        self._steps += 1
        with torch.no_grad():
            torch._fused_adamw_(
                self.parameters,
                # The kernel walks raw memory, so a gradient must be laid out as its parameter is.
                [
                    gradient if gradient.stride() == mean.stride() else _laid_like(mean, gradient)
                    for gradient, mean in zip(gradients, self._means, strict=True)
                ],
                self._means,
                self._squares,
                [],
                [self._steps] * len(self.parameters),
                lr=self.learning_rate,
                beta1=0.9,
                beta2=0.999,
                weight_decay=self.weight_decay,
                eps=1e-8,
                amsgrad=False,
                maximize=False,
            )


def _laid_like(layout: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    return torch.empty_like(layout).copy_(values)


class EarlyStopping:
    """Keeps the parameters with the lowest validation loss, starting with those given.

    Epoch 0 is the start, whose loss is ``loss``. Patience runs out after ``patience`` epochs in
    which the loss has not fallen by more than ``tolerance`` in all. A NaN is never an improvement.
    """

    def __init__(
        self,
        parameters: Sequence[torch.Tensor],
        patience: int,
        loss: float = math.inf,
        tolerance: float = 0.0,
    ) -> None:
        self.parameters = list(parameters)
        self.patience = patience
        self.tolerance = tolerance
        self.best_loss = self._loss_to_beat = loss
        self.best_epoch = self.epoch = self.waited = 0
        self._best = [tensor.detach().clone() for tensor in self.parameters]

    def update(self, loss: float) -> bool:
        """Record one more epoch's validation loss, and say whether to stop."""
        self.epoch += 1
        self.waited += 1
        if loss < self.best_loss:
            self.best_loss, self.best_epoch = loss, self.epoch
            self._best = [tensor.detach().clone() for tensor in self.parameters]
        if loss < self._loss_to_beat - self.tolerance:
            self._loss_to_beat, self.waited = loss, 0
        return self.waited >= self.patience

    def restore(self) -> None:
        """Put the best values back into the parameters."""
        for tensor, best in zip(self.parameters, self._best, strict=True):
            tensor.detach().copy_(best)
