"""Integrals over a response's range, piece by piece between knots."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from drift_formula.engine.device import real

Piece = Callable[[Tensor, Tensor], Tensor]


def search_columns(knots: Tensor, y: Tensor, right: bool = False) -> Tensor:
    """``searchsorted`` down each column, as an index for ``gather``."""
    places = torch.searchsorted(knots.T.contiguous(), y.T.contiguous(), right=right).T
    # torch 2.4 gathers the wrong entries by a single row that has the strides of a column.
    return places.clone(memory_format=torch.contiguous_format)


def accumulate(knots: Tensor, y: Tensor, piece: Piece) -> Tensor:
    """The sum of ``piece(a, b)`` over the stretches from the first knot to y.

    Knots rise along their first axis. They and y are (any, rows or 1), and pieces (any, rows).
    """
    y = y.maximum(knots[:1])
    knots = knots[: max(int((knots <= y.nan_to_num(-np.inf).amax(0)).any(1).sum()), 2)]
    wholes = torch.nn.functional.pad(piece(knots[:-1], knots[1:]).cumsum(0), (0, 0, 1, 0))
    knots, y = (each.expand(-1, wholes.shape[1]) for each in (knots, y))
    last = search_columns(knots, y, right=True) - 1
    start = knots.gather(0, last)
    # The last knot leaves no probability, or none that is known.
    return wholes.gather(0, last) + piece(start, y.where(~y.isinf(), start))


def gauss(function: Callable[[Tensor], Tensor], order: int, logarithmic: bool) -> Piece:
    """Gauss and Legendre's rule, of which the first order is the value in the middle."""
    nodes, weights = (real(v)[:, None, None] for v in np.polynomial.legendre.leggauss(order))

    def piece(start: Tensor, end: Tensor) -> Tensor:
        low, high = (start.log(), end.log()) if logarithmic else (start, end)
        points, shares = low + (high - low) * (nodes + 1) / 2, (high - low) * weights / 2
        if logarithmic:
            points, shares = points.exp(), shares * points.exp()
        values = function(points.flatten(0, 1)).unflatten(0, points.shape[:2])
        return (values * shares).sum(0)

    return piece
