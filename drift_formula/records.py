"""Which classes a model file may hold.

A record is a frozen dataclass whose fields are None, bools, numbers, text, tuples, dicts with text
keys, numeric arrays, tensors or other records. Its name and its field names are part of the file
format: renaming either needs a migration.
"""

from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T", bound=type)

RECORDS: dict[str, type] = {}

# Metadata of a field that holds the caller's ``context``: never written, and given again to load.
FROM_CONTEXT = {"context": True}


def record(name: str) -> Callable[[T], T]:
    """Allow a dataclass in model files, under a name that outlives the class's own."""

    def register(cls: T) -> T:
        RECORDS[name] = cls
        return cls

    return register
