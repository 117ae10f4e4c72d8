"""What the checks of all families share."""

import math

from drift_formula.data.dataset import Dataset, Response

CHECKED_ROWS = 2000  # enough to estimate a share of the rows to within a point or two


def spaced_rows(rows: Dataset) -> Dataset:
    """At most `CHECKED_ROWS` evenly spaced rows."""
    return rows.take(slice(None, None, math.ceil(len(rows) / CHECKED_ROWS)))


def natural_range(response: Response) -> tuple[float, float]:
    """The range of a proportion or of an amount, if the values keep within it."""
    if response.lower.min() < 0:
        return -math.inf, math.inf
    return 0.0, 1.0 if response.upper.max() <= 1 else math.inf
