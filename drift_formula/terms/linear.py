"""The intercept and the linear terms, whose coefficients are reported individually."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from drift_formula.data.dataset import Dataset, LinearBlock
from drift_formula.engine.design.matrix import Columns
from drift_formula.engine.device import REAL, real, whole
from drift_formula.terms.term import Term, TermContext, mean_and_sd, unpenalised


@dataclass(frozen=True)
class Intercept(Term):
    parametric: ClassVar[bool] = True
    test: ClassVar[str] = ""
    saved_as: ClassVar[str] = "intercept"
    label: str = "Intercept"

    @property
    def penalties(self) -> Tensor:
        return unpenalised(1)

    def columns(self, rows: Dataset) -> Columns:
        return Columns.of(torch.ones(len(rows), 1, dtype=REAL))


@dataclass(frozen=True)
class Linear(Term):
    """A term that formulaic encodes. Its columns are (x - centre) / spread.

    Numeric columns are standardised, and dummies are centred only on request.
    """

    parametric: ClassVar[bool] = True
    test: ClassVar[str] = "wald"
    label: str
    part: str
    names: tuple[str, ...]
    centre: Tensor
    spread: Tensor

    @classmethod
    def learn(cls, block: LinearBlock, setting: TermContext, centred: bool) -> "Linear":
        centre = torch.zeros(len(block.names), dtype=REAL)
        spread = centre + 1
        if block.numeric:
            mean, spread = mean_and_sd(real(block.dense()), setting.rows.weights)
            centre, spread = (mean, spread) if centred else (centre, spread.hypot(mean))
        elif block.label in setting.averaged:
            shares = real(setting.rows.weights / setting.rows.weights.sum())
            dummies = Columns.dummies(whole(block.codes), len(centre))  # type: ignore[arg-type]
            centre = dummies.contract(dummies.by_bin(shares))
        return cls(block.label, setting.part, block.names, centre, spread)

    @property
    def penalties(self) -> Tensor:
        return unpenalised(len(self.names))

    def _block(self, rows: Dataset) -> LinearBlock:
        return next(block for block in rows.linear[self.part] if block.label == self.label)

    def columns(self, rows: Dataset) -> Columns:
        if (block := self._block(rows)).values is not None:
            index = None if block.codes is None else whole(block.codes)
            centred = real(block.values - self.centre.numpy())
            return Columns.of(centred.div_(self.spread), index)
        dummies = Columns.dummies(whole(block.codes), self.width)  # type: ignore[arg-type]
        if not self.centre.any():
            return dummies
        return Columns.of(torch.eye(dummies.bins, self.width) - self.centre, dummies.index)

    def weak_prior(self, rows: Dataset) -> Tensor:
        """Return a unit precision for each standardised slope, or each level's centred effect."""
        block, identity = self._block(rows), torch.eye(self.width, dtype=REAL)
        if block.values is None:
            return identity - 1 / (self.width + 1)
        if block.numeric:
            return identity
        levels = real(block.values).unique(dim=0)
        return (levels - levels.mean(0)).T @ (levels - levels.mean(0))
