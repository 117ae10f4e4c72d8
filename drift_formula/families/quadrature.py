"""Integrals over the response, as sums over the pieces between each row's knots."""

from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from torch import Tensor

from drift_formula.engine.device import real

# Returns the integrals between consecutive edges, which are stacked as (edges, points, rows).
Piece = Callable[[Tensor], Tensor]
# Each row's increasing knots, and the rule for the pieces between them.
Rule = tuple[Tensor, Piece]


def search_columns(knots: Tensor, y: Tensor, right: bool = False) -> Tensor:
    """Return ``searchsorted`` applied to each column, as an index for ``gather``."""
    places = torch.searchsorted(knots.T.contiguous(), y.T.contiguous(), right=right).T
    # torch 2.4 gathers the wrong entries by a single row that has the strides of a column.
    return places.clone(memory_format=torch.contiguous_format)


def piecewise_integral(knots: Tensor, y: Tensor, piece: Piece) -> Tensor:
    """Return the integral from the first knot to y, given the rule for each ``piece``.

    The knots increase along their first axis. They and y have a column for each row, or one for all
    rows, and ``piece`` returns a column for each row.
    """
    y = y.maximum(knots[:1])
    knots = knots[: max(int((knots <= y.nan_to_num(-np.inf).amax(0)).any(1).sum()), 2)]
    totals = torch.nn.functional.pad(piece(knots[:, None])[:, 0].cumsum(0), (0, 0, 1, 0))
    knots, y = (each.expand(-1, totals.shape[1]) for each in (knots, y))
    last = search_columns(knots, y, right=True) - 1
    start = knots.gather(0, last)
    # Beyond the last knot there is no probability, or none that the data can tell of.
    return totals.gather(0, last) + piece(torch.stack([start, y.where(~y.isinf(), start)]))[0]


@cache
def _rule(order: int) -> tuple[np.ndarray, np.ndarray]:
    return np.polynomial.legendre.leggauss(order)


def gauss_legendre(function: Callable[[Tensor], Tensor], order: int, logarithmic: bool) -> Piece:
    """Return the Gauss-Legendre rule for ``function`` on an interval, or on its log scale."""
    nodes, weights = (real(v).view(-1, 1, 1, 1) for v in _rule(order))

    def piece(edges: Tensor) -> Tensor:
        edges = edges.log() if logarithmic else edges
        low, high = edges[:-1], edges[1:]
        points, shares = low + (high - low) * (nodes + 1) / 2, (high - low) * weights / 2
        if logarithmic:
            points, shares = points.exp(), shares * points.exp()
        values = function(points.flatten(0, 2)).unflatten(0, points.shape[:3])
        return (values * shares).sum(0)

    return piece
