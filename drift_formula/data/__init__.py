"""Turn a formula and a table into model-ready arrays.

The data passes through these stages in order:

1. ``table``, ``columns`` and ``array_columns`` convert each column that is used, once.
2. ``specification`` fixes what holds for the whole table: the type of each column (``schema``), the
   terms that depend on the data (``dot_terms``, ``implied_terms``), the model, and the coding of
   the response (``response_coding``).
3. ``selection`` chooses the usable rows.
4. ``model_frame`` evaluates expressions on those rows. ``model_matrix`` turns the values into
   design columns, and ``response`` into the bounds that the likelihood takes.
5. ``sample`` returns the resulting `Dataset`, with an `Encoder` that repeats 3 and 4 on new data.
"""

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
