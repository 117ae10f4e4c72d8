"""A small-sample correction of the variance of a stratified survey.

Centring the units' score totals by stratum makes their covariance unbiased only if the units of a
stratum all have the same information B. In the coordinates of `ClusterLeverage` it otherwise has
the expectation I - D. D sums the squared deviations of the B from their stratum's mean, each times
n / (n - 1) for a stratum of n units. So the totals are multiplied by (I - D)^(-1/2).
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from drift_formula.fitted.degrees_of_freedom import DegreesOfFreedom
from drift_formula.fitting.covariance.dependence import SurveyDesign
from drift_formula.fitting.covariance.leverage import ClusterLeverage, inflation


@dataclass(frozen=True)
class SurveyLeverage(ClusterLeverage):
    """The leverages of a survey's sampling units."""

    survey: SurveyDesign

    def adjusted(self, totals: Tensor) -> tuple[Tensor, Tensor | float]:
        """Return what `ClusterLeverage.adjusted` does, with the totals centred by stratum."""
        table, factors = super().adjusted(totals)
        return self.survey.centred(table), factors

    def _adjusted(self, totals: Tensor) -> Tensor:
        # Units that are too many for each B to be computed each have a negligible one.
        if not len(self._focus) or len(self._chosen) < len(totals):
            return totals
        blocks = self._function(self._spectra[0])
        deviations = self.survey.centred(blocks.flatten(1)).view(blocks.shape)
        values, vectors = torch.linalg.eigh((deviations @ deviations).sum(0))
        change = totals @ self._basis @ (vectors * (inflation(values, 0.5).clamp(min=1) - 1))
        change = torch.linalg.solve_triangular(
            self._root, change @ vectors.T, upper=False, left=False
        )
        return totals.index_add(1, self._focus, change)

    def degrees_of_freedom(self) -> DegreesOfFreedom:
        """Return those of the units as clusters, less the share that the strata's means take."""
        found = super().degrees_of_freedom()
        if found.expected is not None:
            share = min(self.survey.df / found.most, 1.0)
            found = replace(found, expected=found.expected * share**0.5)
        return replace(found, most=self.survey.df)
