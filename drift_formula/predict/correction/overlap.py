"""A check that the rows that were given a treatment resemble those that are averaged over."""

from dataclasses import replace

import numpy as np
from torch import Tensor

from drift_formula.engine.design.matrix import DesignMatrix
from drift_formula.engine.device import real
from drift_formula.predict.correction.balance import FEWEST_DONORS, Imbalance, moments

# Overlap is poor if this share of the averaged rows lie beyond all but the last 1% of the donors.
# For a normal covariate, two equal groups' means then differ by over two standard deviations.
_MOST_BEYOND, _LAST_DONORS = 0.25, 0.99
_BY_CHANCE = 1e-4  # few donors may leave that many beyond them by chance, but not this seldom
_RIDGE = 1e-3  # of a squared gap, which lets a regressor count that is constant among the donors


def share_beyond(
    imbalance: Imbalance, donors: DesignMatrix, units: float, averaged: DesignMatrix, shares: Tensor
) -> float:
    """Return the share of the averaged rows that lie beyond the donors, or 0 if it is not large.

    The rows are compared along Fisher's linear discriminant. The donors form so many ``units``.
    """
    covariance = (imbalance.covariance + moments(averaged, shares)[1]) / 2
    covariance += np.diag(_RIDGE * imbalance.gap**2)
    size, none = max(units, FEWEST_DONORS), np.zeros(0)
    chosen = replace(imbalance, covariance=covariance).chosen(none, size, size, bounded=False)
    if not len(chosen):
        return 0.0
    direction = np.zeros(len(covariance))
    direction[chosen] = np.linalg.solve(covariance[chosen][:, chosen], imbalance.gap[chosen])
    edge = np.quantile(donors.times(real(direction)), _LAST_DONORS, method="higher")
    beyond = min(float(shares @ real(averaged.times(real(direction)) > edge + 1e-9)), 1.0)
    return beyond if beyond > _MOST_BEYOND and (1 - beyond) ** units < _BY_CHANCE else 0.0
