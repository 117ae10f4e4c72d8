"""Support for classes whose pickles leave something out."""

import copy
from typing import Any, Self, TypeVar

T = TypeVar("T")


def rebuilt(cls: type[T], attributes: dict[str, Any]) -> T:
    """Return an instance that has these attributes, without calling its constructor."""
    instance = object.__new__(cls)
    vars(instance).update(attributes)
    return instance


class CopiedWhole:
    """A mixin whose copies keep every attribute. By default `copy` would follow the pickle."""

    def __copy__(self) -> Self:
        return rebuilt(type(self), vars(self))

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        memo[id(self)] = twin = rebuilt(type(self), {})
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin
