"""Loading saved results."""

import os
from collections.abc import Mapping
from typing import Any

from drift_formula.engine.device import torch_defaults
from drift_formula.exceptions import DataError
from drift_formula.formula.models import ModelSpec
from drift_formula.loair import LoairModel, LoairResults
from drift_formula.loair.model import fit_of
from drift_formula.loair.saved import LOAIR, SavedLoair, without_rows
from drift_formula.model import DriftModel
from drift_formula.results import DriftResults
from drift_formula.results.base import description_of
from drift_formula.results.estimates import total_llf
from drift_formula.results.saving import restore
from drift_formula.storage import read


@torch_defaults
def load(
    path: str | os.PathLike[str],
    context: Mapping[str, Any] | None = None,
    *,
    family: ModelSpec | None = None,
) -> Any:
    """Load results from a file that their ``save`` method wrote.

    The file holds only arrays and JSON, so loading it runs no code from it.

    Parameters
    ----------
    path : str or path-like
        The saved file.
    context : dict, optional
        The functions, constants and torch modules that the formula took from ``context`` when it
        was fitted. They are never saved, so they must be given again.
    family : optional
        The result of `family`, if the model was fitted with one. It is never saved either.

    Returns
    -------
    DriftResults or LoairResults
        Results with the same predictions, summary and effect plots, apart from what `save` rounds.
        Methods that need the training data work only if the file was saved with ``data=True``.

    Raises
    ------
    DataError
        If the file is truncated, altered, too large, or from a newer version of the package.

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

    def build(description: Any) -> Any:
        if not (isinstance(description, dict) and "model" in description):
            raise DataError(f"{os.fspath(path)!r} does not hold fitted results.")
        return _saved(description, context, family)

    return _results(read(path, build))


@torch_defaults
def as_if_saved(results: Any, context: Mapping[str, Any] | None) -> Any:
    """Return the results as `load` would give them from a file without the training rows."""
    if isinstance(results, LoairResults):
        return LoairResults(without_rows(fit_of(results)), None)
    fitted = results.fitted_model
    description = description_of(fitted, total_llf(fitted), data=False)
    return _results(_saved(description, context, fitted.encoder.model))


def _saved(
    description: dict[str, Any], context: Mapping[str, Any] | None, family: ModelSpec | None
) -> Any:
    if "loair" in description:
        return LOAIR.read(description, {"context": dict(context or {})})
    return restore(description, dict(context or {}), family)


def _results(saved: Any) -> Any:
    if isinstance(saved, SavedLoair):
        sample = saved.sample()
        return LoairResults(saved.loair, None if sample is None else LoairModel(sample))
    return DriftResults(DriftModel(saved.training or saved.encoder), saved)
