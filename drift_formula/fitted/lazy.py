"""Values that are computed when they are first asked for."""

import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch

from drift_formula.engine.device import torch_defaults

T = TypeVar("T")


class Lazy(Generic[T]):
    """Calling it returns ``compute(*arguments)``, which is evaluated only once.

    The arguments are released after that. A pickle or a copy holds the value alone.
    """

    _value: T

    def __init__(self, compute: Callable[..., T], *arguments: Any) -> None:
        self._pending: tuple[Callable[..., T], tuple[Any, ...]] | None = compute, arguments
        self._lock = threading.Lock()

    def __call__(self) -> T:
        with self._lock:
            if self._pending is not None:
                self._value, self._pending = _evaluate(*self._pending), None
        return self._value

    def __reduce__(self) -> tuple[Any, ...]:
        return evaluated, (self(),)


@torch_defaults
def _evaluate(compute: Callable[..., T], arguments: tuple[Any, ...]) -> T:
    with torch.no_grad():
        return compute(*arguments)


def evaluated(value: T) -> Lazy[T]:
    """Return a `Lazy` whose value is already known."""
    return Lazy(lambda: value)
