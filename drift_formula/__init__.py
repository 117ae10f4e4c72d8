"""Distributional regression with neural terms, from a formula."""

from drift_formula import datasets, scores
from drift_formula.cross_validation import cross_validate
from drift_formula.exceptions import ConvergenceWarning, DataError, DataWarning, FormulaError
from drift_formula.formula.from_torch import family
from drift_formula.groups import fit_groups
from drift_formula.loading import load
from drift_formula.loair import LoairModel, LoairResults, loair
from drift_formula.model import DriftModel, drift
from drift_formula.model_table.table import table
from drift_formula.nonparametric import kaplan_meier
from drift_formula.pooling.pool import pool
from drift_formula.results import DriftResults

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
