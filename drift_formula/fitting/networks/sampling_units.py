"""The independent units of the data: its rows, the people that they count, or their clusters."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from drift_formula.engine.device import real, whole
from drift_formula.fitted.group_effects import by_factor
from drift_formula.fitting.covariance.dependence import Dependence
from drift_formula.fitting.model_design import ModelDesign

FEWEST_CLUSTERS = 20  # with fewer, a fold of whole clusters would be a single one or none


@dataclass(frozen=True)
class SamplingUnits:
    """The independent units of the data: its rows, the individuals they count, or their clusters.

    Attributes
    ----------
    clusters : Tensor, optional
        Each row's cluster, numbered from 0.
    copies : Tensor
        How many rows each one stands for, by its frequency weight.
    people : Tensor
        That number times any binomial trials.
    """

    clusters: Tensor | None
    copies: Tensor
    people: Tensor

    @classmethod
    def of(cls, design: ModelDesign, dependence: Dependence, sampled: bool) -> "SamplingUnits":
        """Return the units, by the coarsest grouping of the standard errors or random effects."""
        rows, factors = design.rows, (terms[0].term.argument for terms in by_factor(design.layout))
        groupings = [*dependence.clusters.values(), *(rows.factor(x).codes for x in factors)]
        usable = [codes for codes in groupings if codes.max() + 1 >= FEWEST_CLUSTERS]
        copies = real(np.ones(len(rows)) if sampled else np.floor(rows.weights).clip(min=1))
        people = copies if rows.trials is None else copies * real(rows.trials).clamp(min=1)
        return cls(whole(min(usable, key=np.max)) if usable else None, copies, people)

    def _totals(self, values: Tensor) -> Tensor:
        """Return sums by unit, whose squares add up to the variance of the overall sum."""
        if self.clusters is None:
            return values / self.people.sqrt()[:, None]
        totals = values.new_zeros(int(self.clusters.max()) + 1, values.shape[1])
        return totals.index_add_(0, self.clusters, values)

    def relation(self, values: Tensor, others: Tensor, weights: Tensor) -> Tensor:
        """Return the z statistic of each standardised column's covariance with that of ``others``.

        It uses the smaller of the robust variance and the variance under independence. The robust
        one is too large if a few rows have all the variation, as with a rare treatment.
        """
        pulls = weights[:, None] * (others - weights @ others / weights.sum())
        errors = (self._totals(each).norm(dim=0) for each in (pulls * values, pulls))
        return ((pulls * values).sum(0) / torch.minimum(*errors)).nan_to_num()

    def effective_size(self, values: Tensor, weights: Tensor) -> float:
        """Return Kish's effective sample size.

        It counts clusters if some standardised column varies mostly between them.
        """
        if self.clusters is not None:
            sizes, totals = (self._totals(weights[:, None] * v) for v in (values**0, values))
            if (totals.square() / sizes).nansum(0).max() > weights.sum() / 2:
                return float(weights.sum() ** 2 / sizes[:, 0].square().sum())
        return float(weights.sum() ** 2 / (weights.square() / self.people).sum())
