"""Model files: one versioned archive of arrays and JSON, described in docs/file-format.md."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from drift_formula.exceptions import DataError, FormulaError
from drift_formula.storage.archive import read_archive, write_archive
from drift_formula.storage.tree import decode, encode

__all__ = ["load", "read", "write"]


def write(path: str | os.PathLike[str], record: Any) -> None:
    """Write a tree of records atomically."""
    arrays: list[np.ndarray] = []
    tree = encode(record, arrays)
    write_archive(Path(path), tree, arrays)


def read(path: str | os.PathLike[str], context: Mapping[str, Any] | None = None) -> Any:
    """The tree of records that ``write`` was given, with ``context`` in the fields that take it."""
    path, context = Path(path), dict(context or {})
    with path.open("rb") as file:
        try:
            tree, arrays = read_archive(path, file)
            # Once there is a second format, older trees are brought up to date here.
            return decode(tree, arrays, context)
        except (DataError, FormulaError, ImportError, MemoryError):
            raise
        except Exception as error:
            # zipfile, json, numpy and pandas each have their own ways to reject damaged input.
            raise DataError(
                f"{str(path)!r} is not a drift_formula model file, or it has been cut short or "
                f"altered: {error}"
            ) from None


def load(path: str | os.PathLike[str], context: Mapping[str, Any] | None = None) -> Any:
    """Open results that were written by their ``save`` method.

    The file holds only arrays and JSON, and no code in it is run.

    Parameters
    ----------
    path : str or path
        The saved file.
    context : dict, optional
        The functions, constants and torch modules that the formula took from ``context`` when it
        was fitted. These are never saved, so they must be given again.

    Returns
    -------
    DriftResults or LoairResults
        Results with the same predictions, summary and effect plots. Methods that need the
        training rows work only if the file was saved with ``data=True``.

    Raises
    ------
    DataError
        If the file is cut short, altered, too large, or from a newer version of the package.

    Examples
    --------
    >>> import pathlib, tempfile
    >>> import pandas as pd
    >>> from drift_formula import drift, load
    >>> data = pd.DataFrame({"x": [1, 2, 3, 4, 5, 6], "y": [1.2, 1.9, 3.4, 3.8, 5.3, 5.9]})
    >>> results = drift("y | x ~ normal", data).fit()
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     results.save(pathlib.Path(folder, "model.drift"))
    ...     loaded = load(pathlib.Path(folder, "model.drift"))
    >>> loaded.predict(data).equals(results.predict(data))
    True
    """
    state = read(path, context)
    if not hasattr(state, "restore"):
        raise DataError(f"{str(path)!r} does not hold fitted results.")
    return state.restore()
