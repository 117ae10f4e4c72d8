"""x"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from drift_formula.engine.design.layout import FAMILY_PARAMS
from drift_formula.engine.design.matrix import Columns
from drift_formula.engine.device import real
from drift_formula.engine.objective import Expansion, Objective
from drift_formula.engine.row_sum import UNNOTICED, RowSum
from drift_formula.partitioned.pieces import Assembler, Piece


@dataclass(frozen=True)
class Partitioned(Objective):
    """The log-likelihood of all partitions. Each worker evaluates a `RowSum` of its own rows.

    Attributes
    ----------
    total : callable
        Takes a function of an `Assembler` and a `Piece`, and returns its sum over all pieces.
    nothing : RowSum
        The objective of a row of weight 0, which has all that does not depend on the rows.
    """

    total: Callable[..., Any]
    nothing: RowSum
    _last: list[Expansion] = field(default_factory=list)

    def _sum(self, method: Callable[..., Any], *arguments: Any) -> Any:
        return self.total(partial(on_piece, method, arguments))

    def value(self, theta: Tensor) -> float:
        """Return the value. A trial point is nearly always accepted, so its expansion is kept."""
        self._last[:] = [self.expand(theta)]
        return self._last[0].value

    def expand(self, theta: Tensor) -> Expansion:
        if self._last and (last := self._last.pop()).theta.equal(theta):
            return last
        value, gradient, information, excesses = self._sum(_expansion, theta)
        excess = torch.zeros(max(excesses), max(excesses), dtype=theta.dtype)
        for size, each in sorted(excesses.items()):
            excess[len(excess) - size :, len(excess) - size :] += each
        guard = self.nothing.monotone.bending(gradient[self.nothing.layout.span(FAMILY_PARAMS)])[1]
        return Expansion(theta, value, gradient, information, excess, guard)

    def trace_gradient(self, at: Expansion, covariance: Tensor) -> Tensor:
        rows = self._sum(_trace_gradient, at.theta, covariance)
        return rows + self.nothing.trace_gradient(at, covariance)

    def move(self, theta: Tensor, step: Tensor) -> Tensor:
        return self.nothing.move(theta, step)

    def drifting(self, theta: Tensor, step: Tensor) -> Tensor:
        if not step[: self.nothing.layout.span(FAMILY_PARAMS).start].abs().gt(UNNOTICED).any():
            return torch.zeros_like(step, dtype=torch.bool)
        return self._sum(RowSum.drifting, theta, step)

    def outer_product(self, theta: Tensor) -> Tensor:
        return self._sum(RowSum.outer_product, theta)

    def score_totals(self, theta: Tensor, groups: Columns) -> Tensor:
        """Return the scores summed by the pieces' own clusters. ``groups`` is not needed."""
        return real(self.total(partial(_cluster_scores, theta), merge=_by_label).to_numpy())


def on_piece(method: Callable[..., Any], arguments: Any, assembler: Assembler, piece: Piece) -> Any:
    return method(assembler.row_sum(piece), *arguments)


def _expansion(rows: RowSum, theta: Tensor) -> tuple[Any, ...]:
    at = rows.expand(theta)
    return at.value, at.gradient, at.information, {len(at.excess): at.excess}


def _trace_gradient(rows: RowSum, theta: Tensor, covariance: Tensor) -> Tensor:
    zero = torch.zeros_like(covariance)
    return rows.trace_gradient(Expansion(theta, 0.0, theta, zero, zero, zero), covariance)


def _cluster_scores(theta: Tensor, assembler: Assembler, piece: Piece) -> pd.DataFrame:
    assert piece.clusters is not None
    labels, codes = piece.clusters
    totals = assembler.row_sum(piece).score_totals(theta, Columns.dummies(codes, len(labels)))
    return pd.DataFrame(totals.numpy(), labels)


def _by_label(a: pd.DataFrame, b: pd.DataFrame) -> pd.DataFrame:
    return a.add(b, fill_value=0.0)
