"""``strata(g)``: a separate transformation or baseline hazard for each level."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from drift_formula.data.dataset import Dataset
from drift_formula.engine.design.matrix import Columns
from drift_formula.engine.device import REAL, whole
from drift_formula.exceptions import DataError
from drift_formula.formula.spec import TermSpec
from drift_formula.storage.forms import KNOWN, PLAIN, Fields
from drift_formula.terms.saved_terms import ARGUMENTS
from drift_formula.terms.term import FlowTerm


def combinations(arguments: tuple[str, ...], rows: Dataset) -> np.ndarray:
    """Return one code for each combination of the factors' levels."""
    if not (factors := [rows.factor(name) for name in arguments]):
        return np.zeros(len(rows), dtype=int)
    return np.ravel_multi_index([f.codes for f in factors], [len(f.levels) for f in factors])


@dataclass(frozen=True)
class Strata(FlowTerm):
    """A flow for each combination of levels that was ``seen`` in training."""

    smooth: ClassVar[bool] = False
    label: str
    arguments: tuple[str, ...]
    seen: np.ndarray
    names: tuple[str, ...]

    @property
    def count(self) -> int:
        return len(self.seen)

    def codes(self, rows: Dataset) -> Tensor:
        found = combinations(self.arguments, rows)
        for row in np.flatnonzero(~np.isin(found, self.seen))[:1]:
            name = _name(self.arguments, rows, row)
            raise DataError(f"{self.label} has no stratum {name!r}: no training row was in it.")
        return whole(np.searchsorted(self.seen, found))

    def __call__(self, rows: Dataset) -> Tensor:
        return Columns.dummies(self.codes(rows), len(self.seen)).dense()

    def roughness(self) -> Tensor:
        return torch.eye(len(self.seen), dtype=REAL) - 1 / len(self.seen)


def _name(arguments: tuple[str, ...], rows: Dataset, row: int) -> str:
    factors = [rows.factor(name) for name in arguments]
    return ", ".join(f.levels[f.codes[row]] for f in factors)


def learn(spec: TermSpec, rows: Dataset) -> Strata:
    label, arguments = spec.label, spec.arguments
    seen, first = np.unique(combinations(arguments, rows), return_index=True)
    return Strata(label, arguments, seen, tuple(_name(arguments, rows, row) for row in first))


SAVED = Fields(Strata, label=KNOWN, arguments=ARGUMENTS, seen=PLAIN, names=PLAIN)
