"""What the partial likelihoods share: strata that cost no parameter, and no constant."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from drift_formula.data import Dataset, Encoder
from drift_formula.engine.design.matrix import Columns
from drift_formula.engine.row_sum import Likelihood
from drift_formula.families.family import Family
from drift_formula.families.family_params import intercept_and_dummies
from drift_formula.formula.spelling import quoted
from drift_formula.storage.forms import Form
from drift_formula.terms.saved_terms import Terms
from drift_formula.terms.term import FlowTerm

_MOST_CONSTANTS = 1000  # strata, whose square is the size of the check on new rows' collinearity


def strata_codes(terms: tuple[FlowTerm, ...], rows: Dataset) -> Tensor:
    """Each row's stratum, or one code for all."""
    return terms[0].codes(rows) if terms else torch.zeros(1, dtype=torch.int64)


@dataclass(frozen=True)
class Stratified(Family):
    saved: ClassVar[dict[str, Form]] = {"flow_terms": Terms(of_flow=True)}
    collinearity: ClassVar[str] = (
        "among the rows that are compared, in one stratum and at one time, they are constant or "
        "collinear with earlier terms"
    )
    flow_terms: tuple[FlowTerm, ...] = ()

    def partial_likelihood(self, rows: Dataset) -> Family:
        return self

    @classmethod
    def intercepts(cls, encoder: Encoder) -> dict[str, bool]:
        return {"location": False, "scale": False}

    def likelihood(self, rows: Dataset, flexible: bool = False, share: float = 1.0) -> Likelihood:
        """No row has one of its own."""
        return Likelihood()

    def constants(self, rows: Dataset) -> list[Columns]:
        few = (term for term in self.flow_terms if term.count <= _MOST_CONSTANTS)
        return intercept_and_dummies(few, rows)

    @property
    def holds_intercept(self) -> bool:
        return True

    def uninformative(self, marked: np.ndarray, lack: str) -> Iterator[str]:
        """A caution that names the marked strata, if there are any."""
        for term in self.flow_terms if marked.any() else ():
            names = quoted([term.names[j] for j in np.flatnonzero(marked)], 5)
            yield (
                f"{marked.sum():,} of the {term.count:,} strata of {term.label} "
                f"{'has' if marked.sum() == 1 else 'have'} {lack}, and so no information on the "
                f"effects: {names}."
            )
