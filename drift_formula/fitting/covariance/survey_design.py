"""A survey's sampling units and strata, and the covariance of a total that they imply."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from drift_formula.data import Sample
from drift_formula.data.columns import to_factor
from drift_formula.data.table import raw_column
from drift_formula.engine.device import real, whole
from drift_formula.exceptions import DataError
from drift_formula.formula.spelling import quoted


@dataclass(frozen=True)
class SurveyDesign:
    """A stratified design whose sampling units are drawn with replacement.

    A unit whose rows were all dropped was still drawn, so it counts with a total of 0.

    Attributes
    ----------
    units : ndarray
        The sampling unit of each row that is used.
    strata : ndarray
        The stratum of each unit.
    """

    units: np.ndarray
    strata: np.ndarray

    @classmethod
    def of(cls, sample: Sample, groups: str | None, strata: str | None) -> "SurveyDesign":
        """Return the design. Without ``groups`` each row is a unit.

        Units in different strata may have the same label.
        """
        size, names = len(sample.frame), tuple[str, ...]([""])
        units, layers = np.arange(size), np.zeros(size, dtype=int)
        for name in filter(None, (groups, strata)):
            sample.labels(name)  # which refuses a used row that has none
        if groups is not None:
            units = to_factor(raw_column(sample.frame, groups)).codes
        if strata is not None:
            factor = to_factor(raw_column(sample.frame, strata))
            layers, names = factor.codes, factor.levels
        drawn = (units >= 0) & np.isin(layers, layers[sample.rows.kept])
        codes = np.full(size, -1)
        codes[drawn], keys = pd.factorize((layers.astype(np.int64) * size + units)[drawn])
        levels, of_unit, counts = np.unique(keys // size, return_inverse=True, return_counts=True)
        if lonely := [names[level] for level in levels[counts == 1]]:
            raise DataError(
                f"The stratum {quoted(lonely)} of {strata!r} has one sampling unit, which gives no "
                "variance. Merge it with a similar stratum."
            )
        return cls(codes[sample.rows.kept], of_unit)

    @property
    def df(self) -> int:
        """The degrees of freedom: the units that have a used row, less the strata."""
        return max(len(np.unique(self.units)) - int(self.strata.max()) - 1, 1)

    def centred(self, totals: Tensor) -> Tensor:
        """Return the units' totals, centred by stratum and scaled for an unbiased covariance."""
        strata, counts = whole(self.strata), real(np.bincount(self.strata))[:, None]
        means = (
            totals.new_zeros(len(counts), totals.shape[1]).index_add_(0, strata, totals) / counts
        )
        return totals.sub_(means[strata]).mul_(torch.sqrt(counts / (counts - 1))[strata])
