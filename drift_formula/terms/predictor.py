"""The linear predictor of one parameter: its terms and its offsets."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from drift_formula.data.dataset import Dataset
from drift_formula.engine.design.layout import Layout
from drift_formula.engine.design.matrix import DesignMatrix
from drift_formula.engine.device import REAL, real
from drift_formula.engine.neural_network import NETWORK_ROWS
from drift_formula.terms.term import Term
from drift_formula.terms.varying import Varying


@dataclass(frozen=True)
class Predictor:
    """The terms and offsets of a linear predictor.

    The engine works on a standardised scale, and ``unit`` converts an effect to the data's units.
    ``offsets`` are expressions in the data's units, whose sum is centred at ``offset_centre``.
    """

    terms: tuple[Term, ...]
    unit: float
    offsets: tuple[str, ...]
    offset_centre: float

    @property
    def width(self) -> int:
        return sum(term.width for term in self.terms)

    @property
    def varying(self) -> list[Varying]:
        return [term for term in self.terms if isinstance(term, Varying)]

    def spans(self) -> Iterator[tuple[Term, slice]]:
        start = 0
        for term in self.terms:
            yield term, slice(start, start + term.width)
            start += term.width

    def offset(self, rows: Dataset) -> Tensor:
        if not self.offsets:
            return torch.zeros((), dtype=REAL).expand(len(rows))
        total = sum(rows.numbers(expression) for expression in self.offsets)
        return real((total - self.offset_centre) / self.unit)

    def design(self, rows: Dataset) -> DesignMatrix:
        return DesignMatrix(tuple(term.columns(rows) for term in self.terms), self.offset(rows))

    def evaluate(self, rows: Dataset, coefficients: Tensor) -> Tensor:
        """Return the linear predictor, (rows, draws), for coefficients with a column per draw."""
        total = self.offset(rows)[:, None].repeat(1, coefficients.shape[1])
        for start in range(0, len(rows) if self.terms else 0, NETWORK_ROWS):
            chunk = (
                rows if len(rows) <= NETWORK_ROWS else rows.take(slice(start, start + NETWORK_ROWS))
            )
            for term, span in self.spans():
                total[start : start + NETWORK_ROWS] += term.effect(chunk, coefficients[span])
        return total


def constraints_of(layout: Layout[Term], unit: Callable[[str], float]) -> Tensor:
    """Return all terms' inequality constraints on theta. A part's ``unit`` may be negative."""
    each = [placed.term.constraints * math.copysign(1, unit(placed.part)) for placed in layout]
    return torch.block_diag(*each, torch.zeros(0, layout.family_params, dtype=REAL))
