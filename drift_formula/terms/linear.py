"""Terms that are linear in columns of the data: plain ones, random intercepts and lags."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from drift_formula.data.dataset import Dataset, LinearBlock
from drift_formula.engine.design import Columns
from drift_formula.engine.device import REAL, real, whole
from drift_formula.formula.spec import TermSpec
from drift_formula.records import record
from drift_formula.terms.term import (
    Block,
    Setting,
    Term,
    factor,
    mean_and_sd,
    numbers,
    unpenalised,
)


@record("intercept")
@dataclass(frozen=True)
class Intercept(Term):
    kind: ClassVar[str] = "intercept"
    label: str = "Intercept"

    @property
    def penalties(self) -> Tensor:
        return unpenalised(1)

    def columns(self, rows: Dataset) -> Columns:
        return Columns.of(torch.ones(len(rows), 1, dtype=REAL))


@record("linear")
@dataclass(frozen=True)
class Linear(Term):
    """One of formulaic's terms. Columns with numbers in them are standardised; dummies are not."""

    kind: ClassVar[str] = "linear"
    label: str
    part: str
    names: tuple[str, ...]
    centre: Tensor
    spread: Tensor

    @classmethod
    def learn(cls, block: LinearBlock, setting: Setting, centred: bool) -> "Linear":
        centre = torch.zeros(len(block.names), dtype=REAL)
        spread = centre + 1
        if block.numeric:
            mean, spread = mean_and_sd(real(block.dense()), setting.rows.weights)
            centre, spread = (mean, spread) if centred else (centre, spread.hypot(mean))
        return cls(block.label, setting.part, block.names, centre, spread)

    @property
    def penalties(self) -> Tensor:
        return unpenalised(len(self.names))

    def columns(self, rows: Dataset) -> Columns:
        (block,) = (block for block in rows.linear[self.part] if block.label == self.label)
        if block.values is None:
            return Columns.dummies(whole(block.codes), self.width)  # type: ignore[arg-type]
        index = None if block.codes is None else whole(block.codes)
        return Columns.of((real(block.values) - self.centre).div_(self.spread), index)


@record("random")
@dataclass(frozen=True)
class Random(Term):
    """An intercept per level, all from one normal distribution."""

    kind: ClassVar[str] = "random"
    label: str
    argument: str
    levels: int

    @property
    def penalties(self) -> Tensor:
        return torch.ones(1, self.levels, dtype=REAL)

    def columns(self, rows: Dataset) -> Columns:
        return Columns.dummies(whole(factor(rows, self.argument).codes), self.levels)


@record("lags")
@dataclass(frozen=True)
class Lags(Term):
    """Lags 1 to p on one scale, held within ``limits`` where these are given."""

    kind: ClassVar[str] = "lags"
    label: str
    argument: str
    centre: Tensor
    spread: float
    limits: tuple[float, float] | None

    @property
    def penalties(self) -> Tensor:
        """One ridge, scaled so that its prior sd is the size of the whole term."""
        return torch.full((1, len(self.centre)), len(self.centre), dtype=REAL)

    def columns(self, rows: Dataset) -> Columns:
        values = real(numbers(rows, self.label))
        held = values if self.limits is None else values.clamp(*self.limits)
        return Columns.of((held - self.centre) / self.spread)


def on_rows(term: Term, rows: Dataset) -> Block:
    return Block(term, term.columns(rows))


def learn_random(spec: TermSpec, setting: Setting) -> list[Block]:
    (argument,) = spec.arguments
    levels = factor(setting.rows, argument).levels
    return [on_rows(Random(spec.label, argument, len(levels)), setting.rows)]


def learn_lags(spec: TermSpec, setting: Setting) -> list[Block]:
    values = real(numbers(setting.rows, spec.label))
    centre, sd = mean_and_sd(values, setting.rows.weights)
    limits = (float(values.min()), float(values.max())) if setting.part == "scale" else None
    term = Lags(spec.label, spec.arguments[0], centre, float(sd.mean()), limits)
    return [on_rows(term, setting.rows)]
