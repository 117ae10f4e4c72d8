"""How the reference flow varies between rows: by stratum, or smoothly with features.

Each row's flow is a mixture of increasing flows, with weights that are positive and sum to 1. It
is therefore increasing in the response whatever the features, as the paper's Proposition 1 asks.
"""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from drift_formula.data.dataset import Dataset
from drift_formula.engine.design import Columns
from drift_formula.engine.device import REAL, real, whole
from drift_formula.exceptions import DataError
from drift_formula.records import record
from drift_formula.terms.cells import occupied
from drift_formula.terms.inputs import Inputs
from drift_formula.terms.term import factor

_MOST_GATES = 24


class Gates:
    """``smooth`` gates tie their flows' levels together as well as their shapes."""

    smooth: ClassVar[bool]
    label: str

    @property
    def count(self) -> int:
        raise NotImplementedError

    def __call__(self, rows: Dataset) -> Tensor:
        raise NotImplementedError

    def roughness(self) -> Tensor:
        """A penalty matrix on differences between the gates."""
        raise NotImplementedError

    def codes(self, rows: Dataset) -> Tensor:
        """Cells of rows whose gates are nearly the same."""
        raise NotImplementedError


def _combinations(arguments: tuple[str, ...], rows: Dataset) -> np.ndarray:
    factors = [factor(rows, name) for name in arguments]
    return np.ravel_multi_index([f.codes for f in factors], [len(f.levels) for f in factors])


@record("strata")
@dataclass(frozen=True)
class Strata(Gates):
    """A flow for each combination of levels that was ``seen``."""

    smooth: ClassVar[bool] = False
    label: str
    arguments: tuple[str, ...]
    seen: np.ndarray
    names: tuple[str, ...]

    @classmethod
    def learn(cls, label: str, arguments: tuple[str, ...], rows: Dataset) -> "Strata":
        seen, first = np.unique(_combinations(arguments, rows), return_index=True)
        return cls(label, arguments, seen, tuple(_name(arguments, rows, row) for row in first))

    @property
    def count(self) -> int:
        return len(self.seen)

    def codes(self, rows: Dataset) -> Tensor:
        found = _combinations(self.arguments, rows)
        for row in np.flatnonzero(~np.isin(found, self.seen))[:1]:
            name = _name(self.arguments, rows, row)
            raise DataError(f"{self.label} has no stratum {name!r}: no training row was in it.")
        return whole(np.searchsorted(self.seen, found))

    def __call__(self, rows: Dataset) -> Tensor:
        return Columns.dummies(self.codes(rows), len(self.seen)).dense()

    def roughness(self) -> Tensor:
        return torch.eye(len(self.seen), dtype=REAL) - 1 / len(self.seen)


def _name(arguments: tuple[str, ...], rows: Dataset, row: int) -> str:
    factors = [factor(rows, name) for name in arguments]
    return ", ".join(f.levels[f.codes[row]] for f in factors)


@record("joint")
@dataclass(frozen=True)
class Joint(Gates):
    """A softmax layer on the features, whose units are centred across the training rows."""

    smooth: ClassVar[bool] = True
    label: str
    inputs: Inputs
    centres: Tensor
    width: float

    @classmethod
    def learn(cls, label: str, arguments: tuple[str, ...], rows: Dataset) -> "Joint":
        inputs = Inputs.learn(arguments, rows)
        most = min(max(1 + 8 * len(arguments), int(rows.weights.sum() ** (1 / 3))), _MOST_GATES)
        # Rounding to a lattice makes the choice independent of the order of the rows.
        points = real(np.unique(np.floor(inputs(rows).numpy() * 128 + 0.501) / 128, axis=0))
        chosen = [0]
        nearest = (points - points[0]).norm(dim=1)
        while len(chosen) < most and nearest.max() > 0:
            chosen.append(int(nearest.argmax()))
            nearest = nearest.minimum((points - points[chosen[-1]]).norm(dim=1))
        centres = points[chosen]
        gaps = torch.cdist(centres, centres).fill_diagonal_(2.0).amin(1)
        return cls(label, inputs, centres, 0.6 * float(gaps.clamp(max=0.5).median()))

    @property
    def count(self) -> int:
        return len(self.centres)

    def __call__(self, rows: Dataset) -> Tensor:
        logits = self.inputs(rows) @ self.centres.T - self.centres.square().sum(1) / 2
        return (logits / self.width**2).softmax(1)

    def roughness(self) -> Tensor:
        """A graph Laplacian between neighbouring centres, to the power 3/2."""
        links = (
            -0.5 * (torch.cdist(self.centres, self.centres) / self.width).square()
        ).exp() + 1e-4
        values, vectors = torch.linalg.eigh(torch.diag(links.sum(1)) - links)
        return vectors * values.clamp(min=0) ** 1.5 @ vectors.T

    def codes(self, rows: Dataset) -> Tensor:
        return occupied((self.inputs(rows) * 64).round().long().unbind(1))
