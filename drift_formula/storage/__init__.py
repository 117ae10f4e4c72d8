"""Model files: a versioned archive of arrays and JSON, described in docs/file-format.md."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from drift_formula.exceptions import DataError, FormulaError
from drift_formula.storage import format_1, format_2
from drift_formula.storage.archive import read_archive, write_archive
from drift_formula.storage.forms import UnknownContentError
from drift_formula.storage.values import decode, encode

__all__ = ["read", "write"]


def write(path: str | os.PathLike[str], description: Any) -> None:
    """Write a description to a model file, atomically."""
    arrays: list[np.ndarray] = []
    tree = encode(description, arrays)
    write_archive(Path(path), tree, arrays)


def read(path: str | os.PathLike[str], build: Callable[[Any], Any] = lambda found: found) -> Any:
    """Read a file's description, upgrade it to the current format, and return ``build`` of it."""
    path = Path(path).expanduser()
    with path.open("rb") as file:
        try:
            return build(_upgraded(*read_archive(path, file)))
        except (DataError, FormulaError, ImportError, MemoryError):
            raise
        except UnknownContentError as error:
            raise DataError(
                f"{str(path)!r} holds {error}, which this drift_formula does not know. If a newer "
                "one saved it, upgrade."
            ) from None
        except Exception as error:
            # zipfile, json, numpy and pandas each have their own ways to reject damaged input.
            raise DataError(
                f"{str(path)!r} is not a drift_formula model file, or it has been cut short or "
                f"altered: {error}"
            ) from None


def _upgraded(version: int, tree: Any, arrays: dict[int, np.ndarray]) -> Any:
    """Return a file's description after each upgrade that followed its format."""
    description = format_1.upgrade(tree, arrays) if version == 1 else decode(tree, arrays)
    return format_2.upgrade(description) if version <= 2 else description
