"""The share of a network that the structured terms beside it can fit, and which is left to them."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from drift_formula.engine.design import DesignMatrix
from drift_formula.engine.layout import Placed
from drift_formula.engine.linear_algebra import cholesky, inverse, restrict
from drift_formula.engine.optimiser import Start
from drift_formula.fitting.dependence import Dependence
from drift_formula.fitting.model_design import ModelDesign
from drift_formula.terms.deep import Deep
from drift_formula.terms.linear import Intercept
from drift_formula.terms.predictor import Predictor
from drift_formula.terms.term import Term


@dataclass(frozen=True)
class Projection:
    """The regression on the terms ``beside`` a network, smooth ones under their penalties.

    The ``matrix`` starts with a constant if the flow holds the intercept. Its coefficients are
    ``solver`` times its weighted products with the values.
    """

    design: ModelDesign
    beside: list[Placed[Term]]
    matrix: DesignMatrix
    weights: Tensor
    solver: Tensor

    @classmethod
    def of(cls, design: ModelDesign, estimate: Start, part: str) -> "Projection":
        weights, theta = design.row_sum.weights.cpu(), estimate.theta.to(design.device)
        beside = [
            (p, block)
            for p, block in design.each()
            if p.part == part and not (p.term.trained or p.term.varies or p.term.integrated)
        ]
        constant = [Intercept().columns(design.rows)] * design.family.holds_intercept
        matrix = DesignMatrix.of([*constant, *(block.columns for _, block in beside)], weights)
        information = design.independent(theta).by_row(theta).information[part, part]
        mean = (weights @ information.cpu() / weights.sum()).clamp(min=1e-12)

        def gathered(values: Tensor, fill: float) -> Tensor:
            first = values.new_full([len(constant)], fill)
            return torch.cat([first, *(values[p.span] for p, _ in beside)])

        precision = gathered(estimate.smoothing @ design.penalties.shapes, 0.0) / mean
        active = gathered(estimate.active, True)
        gram = restrict(matrix.cross(matrix, weights) + torch.diag(precision), active)
        solver = inverse(cholesky(gram)[0], active)
        return cls(design, [placed for placed, _ in beside], matrix, weights, solver)

    def taken_from(self, term: Deep) -> tuple[Deep, Tensor]:
        """The term less its regression, and each member's output less its own, (members, rows)."""
        outputs, first = term.outputs(self.design.rows), int(self.design.family.holds_intercept)
        pulls = [self.matrix.transposed_times(self.weights * output) for output in outputs]
        overlaps = self.solver @ torch.stack(pulls, 1)
        centre, overlap = overlaps.mean(1).tensor_split([first])
        beside = Predictor(tuple(placed.term for placed in self.beside), 1.0, (), 0.0)
        term = replace(term, beside=beside, overlap=overlap, centre=float(centre.sum()))
        return term, outputs - self.matrix.times(overlaps).T

    def error(self, left: Tensor, dependence: Dependence) -> Tensor:
        """The covariance that the regression adds to the model's parameters.

        What is ``left`` of the network is its noise. In any one sample some of that falls on a
        term by chance, however small sigma is.
        """
        matrix, pull = self.matrix, self.weights * left
        if dependence.grouped:
            meat = dependence.covariance(lambda by: DesignMatrix((by,), pull).cross(matrix, pull))
        else:
            meat = matrix.cross(matrix, pull * left)
        own = torch.zeros(self.design.layout.size, dtype=torch.bool)
        for placed in self.beside:
            own[placed.span] = True
        spread = pull.new_zeros(len(own), matrix.width)
        spread[own] = self.solver[int(self.design.family.holds_intercept) :]
        return spread @ meat @ spread.T
