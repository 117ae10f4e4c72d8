"""A formula and a table to clean rows, with every response as bounds."""

from drift_formula.data.dataset import Dataset, Factor
from drift_formula.data.encoder import Encoder
from drift_formula.data.sample import Sample, learn, prepare, require_rows
from drift_formula.data.specification import Specification, specify
from drift_formula.data.table import as_frame

__all__ = [
    "Dataset",
    "Encoder",
    "Factor",
    "Sample",
    "Specification",
    "as_frame",
    "learn",
    "prepare",
    "require_rows",
    "specify",
]
