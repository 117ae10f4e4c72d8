"""``re(g)``: random intercepts."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from drift_formula.data.dataset import Dataset
from drift_formula.engine.design import Columns
from drift_formula.engine.device import REAL, whole
from drift_formula.formula.spec import TermSpec
from drift_formula.storage.forms import KNOWN, Derived, Fields
from drift_formula.terms.saved_terms import ARGUMENT
from drift_formula.terms.term import Block, Setting, Term


@dataclass(frozen=True)
class Random(Term):
    """An intercept per level, all from one normal distribution."""

    random: ClassVar[bool] = True
    test: ClassVar[str] = "variance"
    label: str
    argument: str
    levels: int

    @property
    def penalties(self) -> Tensor:
        return torch.ones(1, self.levels, dtype=REAL)

    def columns(self, rows: Dataset) -> Columns:
        return Columns.dummies(whole(rows.factor(self.argument).codes), self.levels)


def learn(spec: TermSpec, setting: Setting) -> list[Block]:
    (argument,) = spec.arguments
    levels = setting.rows.factor(argument).levels
    return [Random(spec.label, argument, len(levels)).on(setting.rows)]


_LEVELS = Derived(lambda known: len(known["data"].factors[known["argument"]].levels))
SAVED = Fields(Random, label=KNOWN, argument=ARGUMENT, levels=_LEVELS)
