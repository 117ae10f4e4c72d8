"""Several fits into one statement for a paper: pooled over imputations, or side by side."""

from drift_formula.publication.model_table import ModelTable, table
from drift_formula.publication.pooling import PooledResults, pool

__all__ = ["ModelTable", "PooledResults", "pool", "table"]
