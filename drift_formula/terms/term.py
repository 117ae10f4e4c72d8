"""What every term of the location or the scale can do."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from drift_formula.data.dataset import Dataset, Factor, LinearBlock
from drift_formula.engine.design import Columns
from drift_formula.engine.device import REAL, real
from drift_formula.terms.cells import Cells


class Term:
    """Columns that can be made again for new rows, and a diagonal prior on their coefficients.

    Several terms share a ``label`` where the formula's term has a curve per level.
    """

    kind: ClassVar[str]
    label: str

    @property
    def width(self) -> int:
        return self.penalties.shape[1]

    @property
    def penalties(self) -> Tensor:
        """A row per penalty: the prior precision of each coefficient at strength 1."""
        raise NotImplementedError

    def columns(self, rows: Dataset) -> Columns:
        raise NotImplementedError

    def effect(self, rows: Dataset, coefficients: Tensor) -> Tensor:
        """The columns times coefficients that have a column per draw."""
        return self.columns(rows).times(coefficients)


def unpenalised(width: int) -> Tensor:
    return torch.zeros(0, width, dtype=REAL)


@dataclass(frozen=True)
class Block:
    """A term with its columns on the training rows, and the cells at which it was evaluated."""

    term: Term
    columns: Columns
    cells: Cells | None = None


@dataclass(frozen=True)
class Setting:
    """Where a term stands: its rows, its part, and what the terms beside it already cover.

    ``straight`` holds the sets of expressions whose product is a linear term, and ``curved`` the
    expressions that have a smooth of their own.
    """

    rows: Dataset
    part: str
    straight: frozenset[frozenset[str]]
    curved: frozenset[str]
    context: Mapping[str, Any] | None
    generator: torch.Generator


def numbers(rows: Dataset, expression: str) -> np.ndarray:
    values = rows.variables[expression]
    assert not isinstance(values, Factor)
    return values


def factor(rows: Dataset, expression: str) -> Factor:
    values = rows.variables[expression]
    assert isinstance(values, Factor)
    return values


def mean_and_sd(values: Tensor, weights: np.ndarray) -> tuple[Tensor, Tensor]:
    """Of each column. A constant one gets its exact value and an sd of 1."""
    shares = real(weights / weights.sum())
    mean = values[0] + shares @ (values - values[0])
    deviations = values - mean
    size = deviations.abs().amax(0).clamp(min=1e-300)  # squares of 1e200 would overflow
    sd = size * (shares @ deviations.div_(size).square_()).sqrt()
    return mean, sd.masked_fill(sd <= 1e-14 * mean.abs(), 1.0)


def take_rows(rows: Dataset, chosen: slice | np.ndarray) -> Dataset:
    """Some of the rows, without their response."""

    def block(linear: LinearBlock) -> LinearBlock:
        if linear.codes is not None:
            return replace(linear, codes=linear.codes[chosen])
        return linear if linear.values is None else replace(linear, values=linear.values[chosen])

    variables = {
        name: replace(v, codes=v.codes[chosen]) if isinstance(v, Factor) else v[chosen]
        for name, v in rows.variables.items()
    }
    linear = {part: tuple(map(block, blocks)) for part, blocks in rows.linear.items()}
    return Dataset(rows.index, rows.kept[chosen], rows.weights[chosen], variables, linear, None)
