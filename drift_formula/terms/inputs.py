"""The inputs of a network of several variables, each brought to a common range."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from drift_formula.data.dataset import Dataset, Factor
from drift_formula.engine.design.matrix import Columns
from drift_formula.engine.design.quantile_scale import QuantileScale, tally
from drift_formula.engine.device import REAL, real, whole
from drift_formula.exceptions import DataError
from drift_formula.formula.spelling import listing
from drift_formula.limits import MAX_INPUTS, check_cells

_NO_VALUES = QuantileScale.even(0.0, 1.0, 0.0, 0.0)


def coarse_spacing(values: np.ndarray, weights: np.ndarray) -> QuantileScale:
    """A ruler of few marks, which does not carry the sample's noise into what is built on it."""
    known = ~np.isnan(values)
    fine = QuantileScale.of(*tally(values[known], weights[known])) if known.any() else _NO_VALUES
    return QuantileScale(fine.centre, fine.spread, fine.at(torch.linspace(0, 1, 7, dtype=REAL)))


def positions(spacing: QuantileScale, values: np.ndarray) -> Tensor:
    """Along the ruler, from 0 to 1."""
    return spacing.position(spacing.standardise(real(values)))


def check_width(arguments: tuple[str, ...], rows: Dataset) -> None:
    """Refuse more numbers and levels than a network takes."""
    values = [rows.variables[name] for name in arguments]
    width = sum(len(v.levels) if isinstance(v, Factor) else 1 for v in values)
    if width > MAX_INPUTS:
        raise DataError(
            f"A network of {listing(arguments, 20)} would have {width:,} inputs, one per "
            f"number or level, and the limit is {MAX_INPUTS:,}. Use re() for a large factor."
        )
    check_cells(len(rows), width, f"A network of {listing(arguments, 20)}")


@dataclass(frozen=True)
class Inputs:
    """A number becomes its position along its `QuantileScale`, from 0 to 1, and a factor dummies.

    A missing number stands in the middle, and those with ``gaps`` have a last column to say so.
    """

    arguments: tuple[str, ...]
    spacings: tuple[QuantileScale | None, ...]
    gaps: tuple[str, ...] = ()

    @classmethod
    def learn(cls, arguments: tuple[str, ...], rows: Dataset) -> "Inputs":
        check_width(arguments, rows)
        numbers = {
            x: rows.numbers(x) for x in arguments if not isinstance(rows.variables[x], Factor)
        }
        spacings = {x: coarse_spacing(v, rows.weights) for x, v in numbers.items()}
        gaps = tuple(x for x, v in numbers.items() if np.isnan(v).any())
        return cls(arguments, tuple(map(spacings.get, arguments)), gaps)

    def blocks(self, rows: Dataset) -> Iterator[Tensor]:
        for name, spacing in zip(self.arguments, self.spacings, strict=True):
            if spacing is None:
                groups = rows.factor(name)
                yield Columns.dummies(whole(groups.codes), len(groups.levels)).dense()
            else:
                yield positions(spacing, rows.numbers(name)).nan_to_num(0.5)[:, None]
        yield from (real(np.isnan(rows.numbers(name)))[:, None] for name in self.gaps)

    def __call__(self, rows: Dataset) -> Tensor:
        return torch.cat([*self.blocks(rows)], 1)
