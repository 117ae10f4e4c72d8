"""The inputs of a network of several variables, each brought to a common range."""

from dataclasses import dataclass

import torch
from torch import Tensor

from drift_formula.data.dataset import Dataset, Factor
from drift_formula.engine.design import Columns
from drift_formula.engine.device import REAL, real, whole
from drift_formula.engine.spacing import Spacing, tally
from drift_formula.exceptions import DataError
from drift_formula.limits import MAX_INPUTS, check_cells


@dataclass(frozen=True)
class Inputs:
    """A number becomes its position along its `Spacing`, from 0 to 1, and a factor dummies."""

    arguments: tuple[str, ...]
    spacings: tuple[Spacing | None, ...]

    @classmethod
    def learn(cls, arguments: tuple[str, ...], rows: Dataset) -> "Inputs":
        def spacing(values: object) -> Spacing | None:
            if isinstance(values, Factor):
                return None
            fine = Spacing.of(*tally(values, rows.weights))  # type: ignore[arg-type]
            # A ruler of few marks does not carry the sample's noise into the network.
            return Spacing(fine.centre, fine.spread, fine.at(torch.linspace(0, 1, 7, dtype=REAL)))

        levels = [
            len(v.levels) if isinstance(v, Factor) else 1
            for v in map(rows.variables.get, arguments)
        ]
        if sum(levels) > MAX_INPUTS:
            raise DataError(
                f"A network of {', '.join(arguments)} would have {sum(levels):,} inputs, one per "
                f"number or level, and the limit is {MAX_INPUTS:,}. Use re() for a large factor."
            )
        check_cells(len(rows), sum(levels), f"A network of {', '.join(arguments)}")
        return cls(arguments, tuple(spacing(rows.variables[name]) for name in arguments))

    def __call__(self, rows: Dataset) -> Tensor:
        parts = []
        for name, spacing in zip(self.arguments, self.spacings, strict=True):
            if spacing is None:
                groups = rows.factor(name)
                parts.append(Columns.dummies(whole(groups.codes), len(groups.levels)).dense())
            else:
                parts.append(
                    spacing.position(spacing.standardise(real(rows.numbers(name))))[:, None]
                )
        return torch.cat(parts, 1)
