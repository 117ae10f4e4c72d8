"""Integrals over the response, as sums over the pieces between each row's knots."""

import math
from collections.abc import Callable, Iterator
from functools import cache
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from drift_formula.engine.device import real

# Returns the integrals between consecutive edges, which are stacked as (edges, points, rows).
Piece = Callable[[Tensor], Tensor]
# Each row's increasing knots, and the rule for the pieces between them.
Rule = tuple[Tensor, Piece]

# The knots are about evenly spaced in log y over an interval that has at most this share of a
# row's, and whose ends have at most this ratio.
_SHORT, _RATIO = 1 / 8, 3.0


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
    totals = pad(piece(knots[:, None])[:, 0].cumsum(0), (0, 0, 1, 0))
    knots, y = (each.expand(-1, totals.shape[1]) for each in (knots, y))
    last = search_columns(knots, y, right=True) - 1
    start = knots.gather(0, last)
    # Beyond the last knot there is no probability, or none that the data can tell of.
    return totals.gather(0, last) + piece(torch.stack([start, y.where(~y.isinf(), start)]))[0]


def edges_between(knots: Tensor, points: Tensor, smooth: bool) -> Iterator[Tensor]:
    """Yield the edges of the pieces from each of some increasing points to the next.

    Where the integrand is ``smooth`` in log y, all rows share the edges of a short interval, at
    which the response's basis is then evaluated only once. They are as many as any row has knots
    there, and include the knots that rows have in common, where it may have a kink.
    """
    places = search_columns(knots, points.expand(-1, knots.shape[1]))
    common = knots[torch.isin(knots[:, 0], knots[:, -1]), 0]
    padded = pad(pad(knots, (0, 0, 1, 0), value=-math.inf), (0, 0, 0, 1), value=math.inf)
    for j, (start, end) in enumerate(pairwise(points[:, 0].tolist())):
        count = int((places[j + 1] - places[j]).max()) + 2
        if smooth and 0 < end < _RATIO * start and count < _SHORT * len(knots):
            kinks = common[(start < common) & (common < end)]
            yield real(np.union1d(np.geomspace(start, end, count), kinks))[:, None]
        else:  # the knots on either side of the interval become its ends
            around = (places[j] + torch.arange(count)[:, None]).clamp(max=len(padded) - 1)
            yield padded.gather(0, around).clamp(start, end)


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
