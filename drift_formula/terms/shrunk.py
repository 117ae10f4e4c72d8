"""A factor whose levels are drawn towards their mean, as the dots give it."""

from dataclasses import dataclass, replace
from typing import ClassVar

import torch

from drift_formula.data.dataset import Dataset
from drift_formula.engine.design.matrix import Columns
from drift_formula.engine.device import REAL, whole
from drift_formula.formula.spec import TermSpec
from drift_formula.storage.forms import Fields
from drift_formula.terms import random_effects
from drift_formula.terms.random_effects import Random, under_ridge
from drift_formula.terms.term import Block, Setting


@dataclass(frozen=True)
class Shrunk(Random):
    """A coefficient per level under a ridge. Its levels are no sample, so no sd is reported."""

    random: ClassVar[bool] = False

    def columns(self, rows: Dataset) -> Columns:
        """A new level is at the prior's centre, being more like the rare than the common."""
        dummies = Columns.dummies(whole(rows.factor(self.argument).codes), self.levels)
        if self.centre is None:
            return dummies
        table = torch.eye(dummies.bins, self.levels, dtype=REAL) - self.centre
        return Columns.of(table, dummies.index)


def learn(spec: TermSpec, setting: Setting) -> list[Block]:
    """Centred, so that a level's limits do not hold the error that all levels share."""
    centred = replace(setting, averaged=frozenset([spec.label]))
    return [Shrunk(**vars(under_ridge(spec, centred))).on(setting.rows)]


SAVED = Fields(Shrunk, **random_effects.SAVED.forms["ridge"].forms)
