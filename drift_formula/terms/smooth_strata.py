"""A transformation or baseline hazard that changes smoothly with covariates.

``joint`` implies it in models of odds and hazard ratios: see ``data/joint_terms.py``.
"""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from drift_formula.data.dataset import Dataset
from drift_formula.engine.design.quantile_scale import occupied
from drift_formula.engine.device import real
from drift_formula.formula.spec import TermSpec
from drift_formula.storage.forms import KNOWN, PLAIN, TENSOR, Fields
from drift_formula.terms.inputs import Inputs
from drift_formula.terms.saved_terms import INPUTS
from drift_formula.terms.term import FlowTerm

_MAX_FLOWS = 24  # each flow has a full set of coefficients, and the cost is cubic in their number


@dataclass(frozen=True)
class SmoothStrata(FlowTerm):
    """Mixture weights that are normalised Gaussian kernels of the covariates, one per centre."""

    smooth: ClassVar[bool] = True
    label: str
    inputs: Inputs
    centres: Tensor
    width: float

    @property
    def count(self) -> int:
        return len(self.centres)

    def __call__(self, rows: Dataset) -> Tensor:
        logits = self.inputs(rows) @ self.centres.T - self.centres.square().sum(1) / 2
        return (logits / self.width**2).softmax(1)

    def roughness(self) -> Tensor:
        """Return the graph Laplacian of neighbouring centres, to the power 3/2."""
        links = (
            -0.5 * (torch.cdist(self.centres, self.centres) / self.width).square()
        ).exp() + 1e-4
        values, vectors = torch.linalg.eigh(torch.diag(links.sum(1)) - links)
        return vectors * values.clamp(min=0) ** 1.5 @ vectors.T

    def codes(self, rows: Dataset) -> Tensor:
        return occupied((self.inputs(rows) * 64).round().long().unbind(1))


def learn(spec: TermSpec, rows: Dataset) -> SmoothStrata:
    """Return the term, with centres chosen by farthest-point sampling of the training data."""
    label, arguments = spec.label, spec.arguments
    inputs = Inputs.learn(arguments, rows)
    most = min(max(1 + 8 * len(arguments), int(rows.weights.sum() ** (1 / 3))), _MAX_FLOWS)
    # Rounding to a lattice makes the choice independent of the order of the rows. Centres are
    # saved, so for several covariates the lattice is too coarse to disclose an observation.
    steps = 128 if len(arguments) == 1 else 16
    points = real(np.unique(np.floor(inputs(rows).numpy() * steps + 0.501) / steps, axis=0))
    chosen = [0]
    nearest = (points - points[0]).norm(dim=1)
    while len(chosen) < most and nearest.max() > 0:
        chosen.append(int(nearest.argmax()))
        nearest = nearest.minimum((points - points[chosen[-1]]).norm(dim=1))
    centres = points[chosen]
    gaps = torch.cdist(centres, centres).fill_diagonal_(2.0).amin(1)
    return SmoothStrata(label, inputs, centres, 0.6 * float(gaps.clamp(max=0.5).median()))


SAVED = Fields(SmoothStrata, label=KNOWN, inputs=INPUTS, centres=TENSOR, width=PLAIN)
