"""The choice of device, torch's global settings, and conversions from arrays to tensors."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, wraps
from pathlib import Path
from typing import ParamSpec, TypeVar

import numpy as np
import torch
from numpy.typing import ArrayLike
from threadpoolctl import ThreadpoolController
from torch import Tensor

REAL = torch.float64
_BLAS_FOLDERS = ("numpy.libs", "scipy.libs", ".dylibs")  # in wheels for Linux, Windows and macOS

P = ParamSpec("P")
T = TypeVar("T")


@cache
def _numpy_blas() -> ThreadpoolController:
    """Return the control of the BLAS that numpy and scipy bring, which torch does not share."""
    found = ThreadpoolController().select(user_api="blas")
    paths = (library["filepath"] for library in found.info())
    return found.select(filepath=[p for p in paths if Path(p).parent.name in _BLAS_FOLDERS])


class _SharedSettings:
    """Sets torch's default dtype to float32, and gives numpy's BLAS one thread.

    The large products are torch's, and idle threads of numpy's BLAS spin on the cores that torch
    needs. All threads share both settings, so the last call to finish restores the caller's.
    """

    def __init__(self) -> None:
        self._lock, self._calls, self._callers_dtype = threading.Lock(), 0, torch.float32

    def __enter__(self) -> None:
        with self._lock:
            if not self._calls:
                self._blas = _numpy_blas().limit(limits=1)
            self._calls += 1
            if (found := torch.get_default_dtype()) != torch.float32:
                self._callers_dtype = found
                torch.set_default_dtype(torch.float32)

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._calls -= 1
            if not self._calls:
                self._blas.restore_original_limits()
            if not self._calls and self._callers_dtype != torch.float32:
                torch.set_default_dtype(self._callers_dtype)
                self._callers_dtype = torch.float32


_SHARED_SETTINGS = _SharedSettings()


@contextmanager
def _standard_settings() -> Iterator[None]:
    """Apply torch's default settings, entering only the contexts that change something."""
    with _SHARED_SETTINGS, ExitStack() as stack:
        if not torch.empty(0).is_cpu:
            stack.enter_context(torch.device("cpu"))
        if torch.is_inference_mode_enabled():
            stack.enter_context(torch.inference_mode(False))
        if not torch.is_grad_enabled():
            stack.enter_context(torch.enable_grad())
        for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            stack.enter_context(torch.autocast(kind, enabled=False))
        yield


def torch_defaults(function: Callable[P, T]) -> Callable[P, T]:
    """Run a function under torch's default settings, whatever the caller has set.

    Within it tensors are on the CPU unless they name a device, gradients are recorded, and neither
    autocast nor the caller's default dtype applies. Every public function and method needs it.
    """

    @wraps(function)
    def with_torch_defaults(*arguments: P.args, **options: P.kwargs) -> T:
        with _standard_settings():
            return function(*arguments, **options)

    return with_torch_defaults


def resolve_device(name: str | torch.device | None) -> torch.device:
    """Return the torch device called ``name``, which must exist on this machine."""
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
    """Return a float64 tensor, which shares the array's memory if possible."""
    return _tensor(np.asarray(values, np.float64, "C"))


def whole(values: ArrayLike) -> Tensor:
    """Return an int64 tensor, which shares the array's memory if possible."""
    return _tensor(np.asarray(values, np.int64, "C"))


def plain(values: Tensor) -> np.ndarray:
    """Return the tensor as an array, which shares its memory if it is on the CPU."""
    return values.detach().cpu().numpy()


def _tensor(array: np.ndarray) -> Tensor:
    return torch.from_numpy(array if array.flags.writeable else array.copy())
