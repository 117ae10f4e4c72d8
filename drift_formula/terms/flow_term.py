"""How the reference flow varies between rows: by stratum, or smoothly with features.

Each row's flow is a mixture of increasing flows, with weights that are positive and sum to 1. It
is therefore increasing in the response whatever the features, as the paper's Proposition 1 asks.
"""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from drift_formula.data.dataset import Dataset
from drift_formula.engine.design.matrix import Columns
from drift_formula.limits import check_coefficients
from drift_formula.terms.term import Term


class FlowTerm:
    """Each row's weights on ``count`` flows. A ``smooth`` term ties their levels together too."""

    smooth: ClassVar[bool]
    saved_as: ClassVar[str] = ""
    label: str
    names: tuple[str, ...] = ()  # of the flows, where each row has just one

    @property
    def count(self) -> int:
        raise NotImplementedError

    def __call__(self, rows: Dataset) -> Tensor:
        raise NotImplementedError

    def roughness(self) -> Tensor:
        """A penalty matrix on differences between the flows."""
        raise NotImplementedError

    def codes(self, rows: Dataset) -> Tensor:
        """Bins of rows whose weights are nearly the same."""
        raise NotImplementedError


@dataclass(frozen=True)
class Intercepts(Term):
    """What a flow term is to a family without a flow: an intercept that changes in its way.

    The ``contrasts`` sum to zero, and have the prior precisions ``roughness``.
    """

    test: ClassVar[str] = ""
    label: str
    varying: FlowTerm
    contrasts: Tensor
    roughness: Tensor

    @classmethod
    def of(cls, term: FlowTerm) -> "Intercepts":
        check_coefficients(term.count - 1, term.label)
        values, vectors = torch.linalg.eigh(term.roughness())
        return cls(term.label, term, vectors[:, 1:], values[1:] * term.smooth)

    @property
    def penalties(self) -> Tensor:
        return self.roughness[None][: int(self.roughness.any())]

    def columns(self, rows: Dataset) -> Columns:
        if self.varying.smooth:
            return Columns.of(self.varying(rows) @ self.contrasts)
        return Columns.of(self.contrasts, self.varying.codes(rows))
