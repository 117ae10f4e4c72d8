"""The part of a family's interface that describes its baseline."""

from collections.abc import Iterable
from typing import ClassVar

import torch
from torch import Tensor

from drift_formula.data import Dataset
from drift_formula.engine.design.layout import FAMILY_PARAMS
from drift_formula.engine.design.matrix import Columns, DesignMatrix
from drift_formula.engine.device import REAL
from drift_formula.engine.optimise.constraints import WeightTransform
from drift_formula.engine.tape import Tape
from drift_formula.families.distribution import PredictiveDistribution
from drift_formula.flows.flow import Flow
from drift_formula.terms.term import FlowTerm


class FamilyParams:
    """The part of `Family` that describes its baseline: a transformation, thresholds or a hazard.

    The coefficients of the baseline are called the family parameters. The defaults are those of
    a family without a baseline, such as a GLM, which can ignore this class.

    Attributes
    ----------
    flow_terms : tuple of FlowTerm
        The terms, such as ``strata(g)``, with which the baseline varies.
    baseline_block : str
        The block of coefficients on which the baseline depends. A step-function baseline has no
        coefficients and is computed from those of the location.
    """

    baseline_block: ClassVar[str] = FAMILY_PARAMS
    flow_terms: tuple[FlowTerm, ...] = ()

    @property
    def absorbs_intercept(self) -> bool:
        """Whether the baseline absorbs the intercepts, so that the formula's parts have none."""
        return False

    def absorbed_columns(self, rows: Dataset, part: str = "location") -> list[Columns]:
        """Return the part's columns that the baseline absorbs. A collinear term is aliased."""
        if not self.absorbs_intercept:
            return []
        return intercept_and_dummies([term for term in self.flow_terms if not term.smooth], rows)

    @property
    def response_flow(self) -> Flow | None:
        """The monotone transformation of the response, if the family has one."""
        return None

    @property
    def transform(self) -> WeightTransform:
        """The map from the unconstrained family parameters to the weights of their `designs`."""
        return WeightTransform.free(0)

    def designs(self, rows: Dataset) -> dict[str, DesignMatrix]:
        """Return the design matrix of each predictor that the baseline adds to the likelihood."""
        return {}

    def cut_points(self, levels: tuple[str, ...]) -> tuple[list[str], Tensor] | None:
        """Return the names of any ordinal thresholds, and the matrix from the weights to them."""
        return None

    def perturbed(self, family_params: Tensor, steps: Tensor) -> Tensor:
        """Return draws of the family parameters, given normal ``steps`` away from the estimate.

        They equal the estimate plus the steps to first order, and keep the baseline valid.
        """
        return family_params + steps

    def watched(
        self,
        distribution: PredictiveDistribution,
        rows: Dataset,
        family_params: Tensor,
        span: slice,
        tape: Tape,
    ) -> PredictiveDistribution:
        """Return the distribution with its baseline recorded on the tape, for the delta method.

        ``span`` is the position of ``family_params`` among all the coefficients.
        """
        return distribution


def intercept_and_dummies(strata: Iterable[FlowTerm], rows: Dataset) -> list[Columns]:
    """Return a column of ones, and the indicator columns of each of these strata terms."""
    dummies = [Columns.dummies(term.codes(rows), term.count) for term in strata]
    return [Columns.of(torch.ones(len(rows), 1, dtype=REAL)), *dummies]
