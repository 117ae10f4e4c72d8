"""Where tensors live, and how arrays become them."""

import inspect
from contextlib import nullcontext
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


def on_cpu(entry: T) -> T:
    """Shield a public function, or a class's public members, from ``torch.set_default_device``.

    The tensors made within are then on the CPU unless they name a device.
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
            # The context slows every operation, so it is entered only where it changes something.
            with nullcontext() if torch.empty(0).is_cpu else torch.device("cpu"):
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
