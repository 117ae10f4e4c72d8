"""What is made coarser in a LoAIR fit when it is saved without its training rows.

The network is in the file, so the exact error or local coefficient of a row could be matched by
trying values. Each step changes nothing if it is applied again.
"""

from dataclasses import replace

import numpy as np

from drift_formula.data.notes import without_row_labels
from drift_formula.loair.fit import LoairFit
from drift_formula.loair.spread import CoefficientSpread
from drift_formula.storage.rounding import to_bits, to_multiple

_ERROR_BITS = 8  # which widens an interval by under 0.8%
_COLUMNS = 16  # of a coefficient's plot, as many as a surface's mask has blocks
# In standard deviations of the coefficient. Half of one gives a plot about as many lines.
_QUANTILE_STEP, _POINT_STEP = 1 / 16, 1 / 2


def without_rows(fit: LoairFit) -> LoairFit:
    """The fit with the same predictions. Errors are rounded up, so intervals keep their level."""
    return replace(
        fit,
        encoder=without_row_labels(fit.encoder),
        held_out=replace(fit.held_out, sizes=to_bits(fit.held_out.sizes, _ERROR_BITS, np.ceil)),
        spreads=tuple(map(_coarse_spread, fit.spreads)),
    )


def _coarse_spread(spread: CoefficientSpread) -> CoefficientSpread:
    spread = replace(spread, quantiles=to_multiple(spread.quantiles, _QUANTILE_STEP * spread.sd))
    if not len(spread.points):
        return spread
    along, values = spread.points.T
    nodes = np.linspace(along.min(), along.max(), _COLUMNS)
    along = nodes[np.abs(along[:, None] - nodes).argmin(1)]
    rounded = np.column_stack([along, to_multiple(values, _POINT_STEP * spread.sd)])
    points, cells = np.unique(rounded, axis=0, return_inverse=True)
    return replace(spread, points=points, shares=np.bincount(cells.ravel(), spread.shares))
