"""Arrays in the fewest bytes that lose nothing, wherever they lie in dataclasses and containers."""

from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

_NARROW = (np.uint8, np.int16, np.int32, np.float32)


@dataclass(frozen=True)
class _Array:
    """An array or tensor that is stored in the smallest type that holds its values exactly."""

    values: np.ndarray
    shape: tuple[int, ...]
    dtype: np.dtype
    tensor: bool

    @classmethod
    def of(cls, given: np.ndarray | Tensor) -> "_Array":
        values = given.numpy() if isinstance(given, Tensor) else given
        return cls(_narrowed(values), values.shape, values.dtype, isinstance(given, Tensor))

    def restored(self) -> np.ndarray | Tensor:
        values = np.broadcast_to(self.values, self.shape).astype(self.dtype, order="C")
        return torch.from_numpy(values) if self.tensor else values


def _narrowed(values: np.ndarray) -> np.ndarray:
    """Return the values in the fewest bytes. It is a copy, as a view keeps its partition alive."""
    if len(values) and (values == values[:1]).all():
        return values[:1].copy()
    with np.errstate(all="ignore"):
        for kind in (kind for kind in _NARROW if np.dtype(kind).itemsize < values.itemsize):
            if all(
                np.array_equal(v.astype(kind), v, equal_nan=True) for v in (values[:64], values)
            ):
                return values.astype(kind)
    return values.copy()


def _walk(value: Any, kinds: Any, change: Callable[[Any], Any]) -> Any:
    """Return the value with all instances of these kinds changed, however deeply nested."""
    if isinstance(value, kinds):
        return change(value)
    if isinstance(value, dict):
        return {key: _walk(each, kinds, change) for key, each in value.items()}
    if type(value) is tuple:
        return tuple(_walk(each, kinds, change) for each in value)
    if is_dataclass(value) and not isinstance(value, type):
        own = {f.name: _walk(getattr(value, f.name), kinds, change) for f in fields(value)}
        return replace(value, **own)
    return value


@dataclass(frozen=True)
class Packed:
    """A chunk with its arrays compressed losslessly. Dask reads ``size`` to decide on spilling."""

    content: Any
    size: int

    @classmethod
    def of(cls, value: Any) -> "Packed":
        arrays: list[_Array] = []

        def pack(array: np.ndarray | Tensor) -> _Array:
            arrays.append(_Array.of(array))
            return arrays[-1]

        content = _walk(value, np.ndarray | Tensor, pack)
        return cls(content, sum(array.values.nbytes for array in arrays))

    def apply(self, job: Callable[[Any], Any]) -> Any:
        return job(_walk(self.content, _Array, _Array.restored))

    def __sizeof__(self) -> int:
        return self.size
