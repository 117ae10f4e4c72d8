"""``deep(..., net=module)``: an ensemble of copies of the user's torch module."""

import copy
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from drift_formula.engine.device import REAL
from drift_formula.exceptions import FormulaError

_GLOBAL_GENERATOR = threading.Lock()


class ModuleMismatchError(Exception):
    """The module does not take these inputs, or does not give one number for each row."""


@dataclass(frozen=True)
class Modules:
    """An ensemble whose members are state dicts of one module, which is itself never changed.

    The module gets each row's inputs in this ``shape``, or else as a vector. If ``outputs`` is
    above 1, the states give its last linear layer that many outputs instead of one.
    """

    name: str
    states: tuple[dict[str, Tensor], ...]
    context: Mapping[str, Any] | None
    shape: tuple[int, ...] | None = None
    outputs: int = 1

    @classmethod
    def copies(
        cls, name: str, context: Mapping[str, Any] | None, shape: tuple[int, ...] | None, count: int
    ) -> "Modules":
        module = cls(name, (), context).module
        if any(map(nn.parameter.is_lazy, module.parameters())):
            raise FormulaError(
                f"net={name} has lazy layers, whose sizes are not known yet. Call it once on a "
                "batch of your inputs first."
            )
        state = dict(module.named_parameters()) | dict(module.named_buffers())
        return cls(name, (state,) * count, context, shape).map(lambda t: t.detach().cpu().clone())

    @property
    def module(self) -> nn.Module:
        module = (self.context or {}).get(self.name)
        if not isinstance(module, nn.Module):
            raise FormulaError(f"net={self.name} needs context={{{self.name!r}: a torch module}}.")
        return module

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return tuple(tensor for state in self.states for tensor in state.values())

    def map(self, function: Callable[[Tensor], Tensor]) -> "Modules":
        states = tuple({name: function(t) for name, t in state.items()} for state in self.states)
        return replace(self, states=states)

    @property
    def members(self) -> int:
        return len(self.states)

    @property
    def partly_frozen(self) -> bool:
        return not all(parameter.requires_grad for parameter in self.module.parameters())

    def trainable(self, device: torch.device, members: int | None = None) -> "Modules":
        """Return a copy of the first members for training. Frozen weights stay frozen."""
        first = replace(self, states=self.states[:members])
        moved = first.map(lambda t: t.detach().to(device, copy=True))
        for name, parameter in self.module.named_parameters():
            for state in moved.states:
                state[name].requires_grad_(parameter.requires_grad)
        return moved

    def with_head(self, weights: Callable[[int], Tensor], example: Tensor) -> "Modules | None":
        """Return a copy whose last layer has the weights ``weights(number of its inputs)``.

        Returns None if that layer is not linear, or if the module cannot return several outputs.
        """
        leaves = [each for each in self.module.named_modules() if not [*each[1].children()]]
        path, last = next((e for e in leaves[::-1] if not isinstance(e[1], nn.Flatten)), leaves[0])
        if not (isinstance(last, nn.Linear) and last.out_features == 1):
            return None
        weight, old = weights(last.in_features), dict(last.named_parameters(prefix=path))
        new = weight, weight.new_zeros(len(weight))
        head = {name: t.to(old[name].dtype) for name, t in zip(old, new, strict=False)}
        # The new head is trained even where the user froze the old one.
        module = _copy_sharing_tensors(self.module, unshared=old.values())
        module.get_submodule(path).requires_grad_()
        states = tuple(state | head for state in self.states)
        found = replace(self, states=states, context={self.name: module}, outputs=len(weight))
        try:
            found(example)
        except ModuleMismatchError:
            return None
        return found

    def hidden_units(self, example: Tensor) -> Callable[[Tensor], Tensor]:
        """Return a function that computes the inputs of all members' last layers, by row."""
        opened = self.with_head(torch.eye, example) or self
        return lambda x: opened(x).transpose(0, 1).flatten(1)

    def __call__(self, x: Tensor, generator: torch.Generator | None = None) -> Tensor:
        module, rows = _copy_sharing_tensors(self.module), x.shape[-2]
        _set_mode(module, training=generator is not None)
        x = x.to(self._input_dtype(module)).expand(self.members, -1, -1)
        batches = x if self.shape is None else x.unflatten(2, self.shape)
        try:
            with nullcontext() if generator is None else _seeded(generator, x.device):
                # A module may overwrite its input, as an in-place activation does.
                outputs = [
                    torch.func.functional_call(module, state, (batch.clone(),))
                    for state, batch in zip(self.states, batches, strict=True)
                ]
        except (RuntimeError, TypeError, ValueError, IndexError, AssertionError) as error:
            raise ModuleMismatchError(
                f"cannot take a batch of the shape {tuple(batches.shape[1:])}: {error}"
            ) from None
        first = outputs[0]
        if not isinstance(first, Tensor) or first.numel() != rows * self.outputs:
            got = tuple(first.shape) if isinstance(first, Tensor) else f"a {type(first).__name__}"
            raise ModuleMismatchError(
                f"must return one number for each row, but for a batch of the shape "
                f"{tuple(batches.shape[1:])} it returned {got}. End it with nn.Linear(..., 1)."
            )
        return torch.stack(outputs).reshape(self.members, rows, self.outputs).to(REAL)

    def _input_dtype(self, module: nn.Module) -> torch.dtype:
        """Return the dtype of the weights, or int64 if the first layer is a token embedding."""
        first = next((m for m in module.modules() if [*m.parameters(recurse=False)]), None)
        if self.shape is not None and isinstance(first, nn.Embedding | nn.EmbeddingBag):
            return torch.int64
        return next((t.dtype for t in self.tensors if t.is_floating_point()), REAL)


def _copy_sharing_tensors(module: nn.Module, unshared: Iterable[Tensor] = ()) -> nn.Module:
    """Return a deep copy of the module that shares its tensors, except those in ``unshared``."""
    private = set(map(id, unshared))
    plain = (value for part in module.modules() for value in vars(part).values())
    tensors = *module.parameters(), *module.buffers(), *filter(torch.is_tensor, plain)
    return copy.deepcopy(module, {id(t): t for t in tensors if id(t) not in private})


def _set_mode(module: nn.Module, training: bool) -> None:
    """Set training mode. Frozen layers stay in evaluation mode, to keep their batch statistics."""
    module.train(training)
    for part in module.modules() if training else ():
        trained = [parameter.requires_grad for parameter in part.parameters()]
        if trained and not any(trained):
            part.eval()


@contextmanager
def _seeded(generator: torch.Generator, device: torch.device) -> Iterator[None]:
    """Seed torch's global generator, which a module's dropout uses, and restore it afterwards."""
    seed, on_gpu = int(torch.randint(2**31, (), generator=generator)), device.type == "cuda"
    with _GLOBAL_GENERATOR, torch.random.fork_rng([device] if on_gpu else []):
        torch.default_generator.manual_seed(seed)
        if on_gpu:
            torch.cuda.default_generators[device.index].manual_seed(seed)
        yield
