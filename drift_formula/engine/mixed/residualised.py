"""Rows whose designs have lost what the random effects would take over from them."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from drift_formula.engine.design.layout import FAMILY_PARAMS, Layout
from drift_formula.engine.design.matrix import Columns, DesignMatrix
from drift_formula.engine.device import real
from drift_formula.engine.mixed.groupings import Groupings
from drift_formula.engine.objective import Expansion
from drift_formula.engine.optimise.monotone import Monotone
from drift_formula.engine.row_sum import RowSum

_ROWS = 10_000  # enough for a term that is of the order of the parameters, beside one of the rows


@dataclass(frozen=True)
class Residualised(RowSum):
    """Every predictor has a dense column for every parameter, and they start from 0."""

    def origin(self) -> Expansion:
        zeros = self.weights.new_zeros(self.layout.size, self.layout.size)
        return Expansion(zeros[0], 0.0, zeros[0], zeros, zeros, zeros)


def residualised(
    rows: RowSum, theta: Tensor, groupings: Groupings, following: np.ndarray
) -> Residualised:
    """Of evenly spaced rows that stand for all. The effects fall by ``following`` @ a step."""
    step, own = -(-len(rows) // _ROWS), rows.layout.span(FAMILY_PARAMS)
    some, designs = rows.take(slice(None, None, step)), {}
    for name, values in some.eta(theta).items():
        table = theta.new_zeros(len(some), len(theta))
        table[:, rows.layout.span(name)] = some.designs[name].dense()
        table[:, own] = table[:, own] @ rows.monotone.jacobian(theta[own])
        if name in groupings.designs:
            table -= real(groupings.designs[name][::step] @ following).to(theta.device)
        designs[name] = DesignMatrix((Columns.of(table),), values)
    free = Monotone.free(len(theta)).to(theta.device)
    weights = some.weights * rows.weights.sum() / some.weights.sum()
    return Residualised(some.likelihood, designs, weights, Layout({}, len(theta)), free)
