"""A factor whose levels are shrunk towards their mean, as a dot in the formula gives it."""

from dataclasses import dataclass, replace
from typing import ClassVar

import torch

from drift_formula.data.dataset import Dataset
from drift_formula.engine.design.matrix import Columns
from drift_formula.engine.device import REAL, whole
from drift_formula.formula.spec import TermSpec
from drift_formula.storage.forms import Fields
from drift_formula.terms import random_effects
from drift_formula.terms.random_effects import RidgeIntercepts, ridge_intercepts
from drift_formula.terms.term import Block, TermContext


@dataclass(frozen=True)
class Shrunk(RidgeIntercepts):
    """A ridge-penalised coefficient per level, for which no variance component is reported."""

    random: ClassVar[bool] = False

    def columns(self, rows: Dataset) -> Columns:
        """An unseen level gets the prior mean, as it resembles the rare levels most."""
        dummies = Columns.dummies(whole(rows.factor(self.argument).codes), self.levels)
        if self.centre is None:
            return dummies
        table = torch.eye(dummies.bins, self.levels, dtype=REAL) - self.centre
        return Columns.of(table, dummies.index)


def learn(spec: TermSpec, setting: TermContext) -> list[Block]:
    """Return a centred term, so that a level's confidence interval excludes the common error."""
    centred = replace(setting, averaged=frozenset([spec.label]))
    return [Shrunk(**vars(ridge_intercepts(spec, centred))).on(setting.rows)]


SAVED = Fields(Shrunk, **random_effects.SAVED.forms["ridge"].forms)
