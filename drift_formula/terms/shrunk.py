"""A factor whose levels are drawn towards their mean, as the dots give it."""

from dataclasses import dataclass
from typing import ClassVar

from drift_formula.formula.spec import TermSpec
from drift_formula.storage.forms import Fields
from drift_formula.terms import random_effects
from drift_formula.terms.random_effects import Random, under_ridge
from drift_formula.terms.term import Block, Setting


@dataclass(frozen=True)
class Shrunk(Random):
    """A coefficient per level under a ridge. Its levels are no sample, so no sd is reported."""

    random: ClassVar[bool] = False


def learn(spec: TermSpec, setting: Setting) -> list[Block]:
    return [Shrunk(**vars(under_ridge(spec, setting))).on(setting.rows)]


SAVED = Fields(Shrunk, **random_effects.SAVED.forms["ridge"].forms)
