"""Support for classes whose pickles leave something out."""

import copy
from typing import Any, Self, TypeVar

T = TypeVar("T")


def rebuilt(cls: type[T], attributes: dict[str, Any]) -> T:
    """The instance that has these attributes, as `vars` gave them."""
    instance = object.__new__(cls)
    vars(instance).update(attributes)
    return instance


class CopiedWhole:
    """`copy` follows pickle's protocol by default. A copy stays in memory, so it keeps all."""

    def __copy__(self) -> Self:
        return rebuilt(type(self), vars(self))

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        memo[id(self)] = twin = rebuilt(type(self), {})
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin
