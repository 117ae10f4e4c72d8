"""A fit for each of several competing causes, as one predictor of the first event."""

from dataclasses import dataclass

from torch import Tensor

from drift_formula.data import Dataset
from drift_formula.engine.tape import Tape
from drift_formula.families.distribution import PredictiveDistribution
from drift_formula.families.hazards.distribution import Competing
from drift_formula.fitting.fit import Fit


@dataclass(frozen=True)
class CauseFits:
    """``covariance`` is that of all the fits' parameters, one fit after another."""

    fits: tuple[Fit, ...]
    covariance: Tensor

    def warn_of_new_groups(self, rows: Dataset, uncertainty: bool) -> None:
        self.fits[0].warn_of_new_groups(rows, uncertainty)

    def conditional(
        self, rows: Dataset, uncertainty: bool = False, quiet: bool = False
    ) -> PredictiveDistribution:
        each = tuple(f.conditional(rows, uncertainty, quiet, j) for j, f in enumerate(self.fits))
        return Competing.of(each[0], each)

    def taped(self, rows: Dataset, copies: int = 1) -> tuple[PredictiveDistribution, list[Tape]]:
        each, tapes = zip(*(fit.taped(rows, copies) for fit in self.fits), strict=True)
        return Competing.of(each[0], each), [tape for own in tapes for tape in own]
