"""``re(g)``: random intercepts."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from drift_formula.data.dataset import Dataset
from drift_formula.engine.design import Columns
from drift_formula.engine.device import REAL, real, whole
from drift_formula.formula.spec import TermSpec
from drift_formula.storage.forms import KNOWN, Derived, Fields, tensors
from drift_formula.terms.saved_terms import ARGUMENT
from drift_formula.terms.term import Block, Setting, Term

# The prior alone holds the mean of more levels within a tenth of their sd, and their dummies stay
# sparse.
MOST_CENTRED = 100


@dataclass(frozen=True)
class Random(Term):
    """An intercept per level, all from one normal distribution.

    With ``centre``, each level's share of the rows, an effect is the distance from their mean.
    """

    random: ClassVar[bool] = True
    test: ClassVar[str] = "variance"
    label: str
    argument: str
    levels: int
    centre: Tensor | None = None

    @property
    def penalties(self) -> Tensor:
        return torch.ones(1, self.levels, dtype=REAL)

    def columns(self, rows: Dataset) -> Columns:
        dummies = Columns.dummies(whole(rows.factor(self.argument).codes), self.levels)
        if self.centre is None:
            return dummies
        seen = torch.eye(self.levels, dtype=REAL) - self.centre
        return Columns.of(torch.cat([seen, seen.new_zeros(1, self.levels)]), dummies.index)

    def unseen(self, rows: Dataset) -> Tensor:
        return real(rows.factor(self.argument).codes < 0)


def learn(spec: TermSpec, setting: Setting) -> list[Block]:
    (argument,) = spec.arguments
    rows, factor, centre = setting.rows, setting.rows.factor(argument), None
    if spec.label in setting.averaged and len(factor.levels) <= MOST_CENTRED:
        shares = real(rows.weights / rows.weights.sum())
        centre = torch.bincount(whole(factor.codes), shares, len(factor.levels))
    return [Random(spec.label, argument, len(factor.levels), centre).on(rows)]


_LEVELS = Derived(lambda known: len(known["data"].factors[known["argument"]].levels))
SAVED = Fields(Random, label=KNOWN, argument=ARGUMENT, levels=_LEVELS, **tensors("centre"))
