"""Where tensors live, and how arrays become them."""

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

REAL = torch.float64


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
