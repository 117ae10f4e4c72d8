"""Notes without the labels of the rows that they mention, which may be identifiers."""

import re
from dataclasses import replace

from drift_formula.data.encoder import Encoder

# As `name_rows` writes them. A label may itself hold brackets, so the match runs to the last one.
_NAMED_ROWS = re.compile(r"rows? \d[^()]*\(index .*\)(, and perhaps others)?", re.DOTALL)


def without_row_labels(encoder: Encoder) -> Encoder:
    """The encoder, with notes that speak of "some rows" where they named them."""
    return replace(encoder, notes=tuple(_NAMED_ROWS.sub("some rows", n) for n in encoder.notes))
