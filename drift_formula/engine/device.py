"""Where tensors live, and how arrays become them."""

import inspect
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property, wraps
from typing import Any, TypeVar, cast

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

REAL = torch.float64

T = TypeVar("T")

# glibc gives freed memory back to the system, which must then clear it again for the next tensor:
# a fifth of a fit's time. It keeps blocks as large as the largest that was ever freed, up to
# 32 MiB. This one is never touched, so it costs nothing.
torch.empty(2**25 - 2**16, dtype=torch.uint8, device="cpu")


class _StandardDtype:
    """Holds torch's default dtype at float32. All threads share it, so the last out restores it."""

    def __init__(self) -> None:
        self._lock, self._calls, self._callers = threading.Lock(), 0, torch.float32

    def __enter__(self) -> None:
        with self._lock:
            self._calls += 1
            if (found := torch.get_default_dtype()) != torch.float32:
                self._callers = found
                torch.set_default_dtype(torch.float32)

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._calls -= 1
            if not self._calls and self._callers != torch.float32:
                torch.set_default_dtype(self._callers)
                self._callers = torch.float32


_STANDARD_DTYPE = _StandardDtype()


@contextmanager
def _standard_settings() -> Iterator[None]:
    """torch as it is on import. A context is entered only where it changes something."""
    with _STANDARD_DTYPE, ExitStack() as stack:
        if not torch.empty(0).is_cpu:
            stack.enter_context(torch.device("cpu"))
        if torch.is_inference_mode_enabled():
            stack.enter_context(torch.inference_mode(False))
        if not torch.is_grad_enabled():
            stack.enter_context(torch.enable_grad())
        for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            stack.enter_context(torch.autocast(kind, enabled=False))
        yield


def on_cpu(entry: T) -> T:
    """Shield a public function, or a class's public members, from the caller's torch settings.

    Within it tensors are on the CPU unless they name a device, gradients are recorded, and neither
    autocast nor the caller's default dtype applies.
    """
    if inspect.isclass(entry):
        for owner in entry.__mro__:
            for name, member in list(vars(owner).items()):
                if not name.startswith("_"):
                    setattr(owner, name, on_cpu(member))
    elif isinstance(entry, property):
        return cast(T, property(on_cpu(entry.fget)))
    elif isinstance(entry, cached_property):
        entry.func = on_cpu(entry.func)
    elif inspect.isfunction(function := entry):

        @wraps(function)
        def shielded(*arguments: Any, **options: Any) -> Any:
            with _standard_settings():
                return function(*arguments, **options)

        return cast(T, shielded)
    return entry


def resolve_device(name: str | torch.device | None) -> torch.device:
    """The torch device called ``name``, which must exist on this machine."""
    kind, _, number = str(name or "cpu").partition(":")
    if kind not in ("cpu", "cuda") or not (number.isdigit() or not number):
        raise ValueError(f"device must be 'cpu', 'cuda' or 'cuda:N', not {name!r}.")
    if kind == "cuda" and int(number or 0) >= torch.cuda.device_count():
        raise RuntimeError(
            f"device={name!r} needs a GPU and a CUDA build of torch, and torch finds "
            f"{torch.cuda.device_count()} GPUs here. Leave device out to fit on the CPU."
        )
    return torch.device(name or "cpu")


def real(values: ArrayLike) -> Tensor:
    """A float64 tensor, sharing memory where the array allows it."""
    return torch.from_numpy(np.require(values, np.float64, ["C", "W"]))


def whole(values: ArrayLike) -> Tensor:
    """An int64 tensor, sharing memory where the array allows it."""
    return torch.from_numpy(np.require(values, np.int64, ["C", "W"]))
