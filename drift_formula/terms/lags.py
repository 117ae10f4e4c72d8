"""``lags(y, p)``: autoregressive coefficients under one ridge penalty."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from drift_formula.data.dataset import Dataset
from drift_formula.engine.design.matrix import Columns
from drift_formula.engine.device import REAL, real
from drift_formula.formula.spec import TermSpec
from drift_formula.storage.forms import KNOWN, TENSOR, Derived, Fields, plain
from drift_formula.terms.term import Block, Term, TermContext, mean_and_sd


@dataclass(frozen=True)
class Lags(Term):
    """Some lags, divided by one standard deviation, and clipped to ``limits`` if given.

    A further column, the log of the recent mean, is neither penalised nor shown.
    """

    label: str
    lags: tuple[int, ...]
    centre: Tensor
    spread: float
    limits: tuple[float, float] | None

    @property
    def penalties(self) -> Tensor:
        """A ridge penalty, scaled so that its prior standard deviation is the whole term's."""
        count = len(self.lags)
        return count * (torch.arange(len(self.centre)) < count).to(REAL)[None]

    def columns(self, rows: Dataset) -> Columns:
        values = real(rows.numbers(self.label))
        clipped = values if self.limits is None else values.clamp(*self.limits)
        return Columns.of((clipped - self.centre) / self.spread)

    def profile(self) -> tuple[dict[str, np.ndarray], Tensor]:
        columns = torch.eye(len(self.lags), self.width, dtype=REAL) / self.spread
        return {"lag": np.array(self.lags)}, columns


def learn(spec: TermSpec, setting: TermContext) -> list[Block]:
    values = real(setting.rows.numbers(spec.label))
    centre, sd = mean_and_sd(values, setting.rows.weights)
    limits = (float(values.min()), float(values.max())) if setting.prior.strong else None
    spread = float(sd[: len(spec.chosen_lags)].mean())
    return [Lags(spec.label, spec.chosen_lags, centre, spread, limits).on(setting.rows)]


_LAGS = Derived(lambda known: known["spec"].chosen_lags)
SAVED = Fields(Lags, label=KNOWN, lags=_LAGS, centre=TENSOR, **plain("spread", "limits"))
