"""``varying(x)``: a coefficient of x that varies with the response, or with time."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from drift_formula.data.dataset import Dataset
from drift_formula.engine.design.matrix import Columns
from drift_formula.exceptions import DataError
from drift_formula.flows.flow import FLOW
from drift_formula.flows.response_basis import FlowModes, Periods, ResponseBasis
from drift_formula.formula.expressions import display
from drift_formula.formula.spec import TermSpec
from drift_formula.storage.forms import KNOWN, Fields, OneOf, plain, tensors
from drift_formula.terms.linear import Linear
from drift_formula.terms.term import Block, Term, TermContext, mean_and_sd, unpenalised


@dataclass(frozen=True)
class Varying(Term):
    """The deviation from a constant effect: each basis function times each column of ``main``.

    Those columns are centred, so the baseline is that of an average observation. The null
    hypothesis of the term's test is a constant effect.
    """

    varies: ClassVar[bool] = True
    label: str
    main: Linear
    basis: ResponseBasis

    @property
    def dimensions(self) -> int:
        return self.main.width

    @property
    def penalties(self) -> Tensor:
        roughness = self.basis.roughness.repeat_interleave(self.main.width)
        return roughness[None] if roughness.any() else unpenalised(len(roughness))

    def columns(self, rows: Dataset) -> Columns:
        return Columns.zeros(len(rows), self.width)

    def covariates(self, rows: Dataset) -> Tensor:
        return self.main.columns(rows).dense()

    def loadings(self, rows: Dataset, coefficients: Tensor) -> Tensor:
        """Return each row's weights on the basis, (draws, rows, functions), for a row per draw."""
        return self.covariates(rows) @ coefficients.view(len(coefficients), -1, self.main.width).mT


class FreelyVarying(Varying):
    """An unpenalised varying effect, such as one with a coefficient for each threshold."""

    test: ClassVar[str] = "whole"


def learn(spec: TermSpec, setting: TermContext) -> list[Block]:
    rows, basis, name = setting.rows, setting.along, display(spec.arguments[0])
    if basis is None or not len(basis.roughness):
        raise DataError(
            f"{spec.label} needs a response with three or more levels, or events at two or more "
            f"times. Write {name} as an ordinary term."
        )
    block = next(block for block in rows.linear[setting.part] if block.label == name)
    main = Linear.learn(block, setting, True)
    if not block.numeric:
        mean = mean_and_sd(main.columns(rows).dense(), rows.weights)[0]
        main = Linear(main.label, main.part, main.names, mean, main.spread)
    return [(Varying if basis.roughness.any() else FreelyVarying)(spec.label, main, basis).on(rows)]


_FORMS = {
    "label": KNOWN,
    "main": Fields(Linear, **plain("label", "names"), part=KNOWN, **tensors("centre", "spread")),
    "basis": OneOf(
        periods=Fields(
            Periods, **tensors("table", "roughness", "cuts", "middles"), **plain("shown")
        ),
        flow_modes=Fields(FlowModes, **tensors("table", "roughness"), flow=FLOW),
    ),
}
SAVED = OneOf("form", smooth=Fields(Varying, **_FORMS), free=Fields(FreelyVarying, **_FORMS))
