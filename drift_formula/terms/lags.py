"""``lags(y, p)``: autoregressive coefficients under one ridge penalty."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from drift_formula.data.dataset import Dataset
from drift_formula.engine.design.matrix import Columns
from drift_formula.engine.device import REAL, real
from drift_formula.formula.spec import TermSpec
from drift_formula.storage.forms import KNOWN, TENSOR, Fields, plain
from drift_formula.terms.saved_terms import ARGUMENT
from drift_formula.terms.term import Block, Term, TermContext, mean_and_sd


@dataclass(frozen=True)
class Lags(Term):
    """Lags 1 to p, divided by one standard deviation, and clipped to ``limits`` if given."""

    label: str
    argument: str
    centre: Tensor
    spread: float
    limits: tuple[float, float] | None

    @property
    def penalties(self) -> Tensor:
        """A ridge penalty, scaled so that its prior standard deviation is the whole term's."""
        return torch.full((1, len(self.centre)), len(self.centre), dtype=REAL)

    def columns(self, rows: Dataset) -> Columns:
        values = real(rows.numbers(self.label))
        clipped = values if self.limits is None else values.clamp(*self.limits)
        return Columns.of((clipped - self.centre) / self.spread)

    def profile(self) -> tuple[dict[str, np.ndarray], Tensor]:
        columns = torch.eye(self.width, dtype=REAL) / self.spread
        return {"lag": np.arange(1, self.width + 1)}, columns


def learn(spec: TermSpec, setting: TermContext) -> list[Block]:
    values = real(setting.rows.numbers(spec.label))
    centre, sd = mean_and_sd(values, setting.rows.weights)
    limits = (float(values.min()), float(values.max())) if setting.prior.strong else None
    return [Lags(spec.label, spec.arguments[0], centre, float(sd.mean()), limits).on(setting.rows)]


SAVED = Fields(Lags, label=KNOWN, argument=ARGUMENT, centre=TENSOR, **plain("spread", "limits"))
