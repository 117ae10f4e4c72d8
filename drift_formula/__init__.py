"""Distributional regression with neural terms, from a formula."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from drift_formula.exceptions import ConvergenceWarning, DataError, DataWarning, FormulaError
from drift_formula.formula.from_torch import family
from drift_formula.loair import LoairModel, LoairResults, loair
from drift_formula.model import DriftModel, drift
from drift_formula.results import DriftResults

if TYPE_CHECKING:
    from drift_formula import datasets, scores
    from drift_formula.cross_validation import cross_validate
    from drift_formula.groups import fit_groups
    from drift_formula.loading import load
    from drift_formula.model_table.table import table
    from drift_formula.nonparametric import kaplan_meier
    from drift_formula.pooling.pool import pool

__version__ = "0.2.0"

__all__ = [
    "ConvergenceWarning",
    "DataError",
    "DataWarning",
    "DriftModel",
    "DriftResults",
    "FormulaError",
    "LoairModel",
    "LoairResults",
    "cross_validate",
    "datasets",
    "drift",
    "family",
    "fit_groups",
    "kaplan_meier",
    "load",
    "loair",
    "pool",
    "scores",
    "table",
]

# The module of each name that a fit does not need, and that is imported when it is first used.
_ON_FIRST_USE = {
    "cross_validate": "cross_validation",
    "datasets": "datasets",
    "fit_groups": "groups",
    "kaplan_meier": "nonparametric",
    "load": "loading",
    "pool": "pooling.pool",
    "scores": "scores",
    "table": "model_table.table",
}


def __getattr__(name: str) -> Any:
    if name not in _ON_FIRST_USE:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = import_module(f"{__name__}.{_ON_FIRST_USE[name]}")
    return module if name == _ON_FIRST_USE[name] else getattr(module, name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
