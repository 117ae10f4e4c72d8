"""The weights that turn some observed rows, the donors, into the rows that are averaged.

They are linear in some regressors, and give those the same totals as in the averaged rows. This
estimates the Riesz representer of "Automatic debiased machine learning of causal and structural
effects". The regressors are chosen without looking at the response, and only where the two sets of
rows differ. So in a randomised trial the weights are usually equal.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from drift_formula.engine.design.matrix import DesignMatrix
from drift_formula.engine.device import real
from drift_formula.engine.optimise.linear_algebra import cholesky

# The donors for each regressor, and the fewest effective donors that the weights may leave. With
# ten for each, balancing widens a confidence interval by at most 5% where it was not needed.
FEWEST_DONORS = 10
_IMBALANCED = 2.0  # standard errors between a regressor's two means
_MOST_INFLATION = 10.0  # of the variance by one regressor. More would be sheer extrapolation
_MOST_REGRESSORS = 60
_COLLINEAR = 1e-7  # the share of a regressor's variance that the chosen ones leave
_LAST_TERM, _MOST_TERMS = 1e-3, 30  # of the series for CR2, as for the coefficients


@dataclass(frozen=True)
class Imbalance:
    """How the averaged rows differ from the donors in the means of the regressors.

    Attributes
    ----------
    gap, covariance : ndarray
        The difference of the means, and the covariance among the donors.
    level : bool
        False for a slope, whose ``gap`` is a derivative and whose weights sum to 0.
    """

    gap: np.ndarray
    covariance: np.ndarray
    level: bool

    def chosen(self, required: np.ndarray, rows: float, units: float, bounded: bool) -> np.ndarray:
        """Return the regressors to balance: the required ones, then others by forward selection.

        The donors are so many ``rows``, in so many independent ``units``. If the weights need not
        be ``bounded``, the regressors are chosen however poor the overlap is.
        """
        gap, left, chosen = self.gap.copy(), self.covariance.copy(), list[int]()
        least, variance = _COLLINEAR * left.diagonal() + 1e-13, float(self.level)

        def gains() -> np.ndarray:
            """Return how much balancing each would add to n times the sum of squared weights."""
            return np.where(left.diagonal() > least, gap**2 / left.diagonal().clip(least), -1.0)

        def add(j: int) -> float:
            gain, slopes = gains()[j], left[j] / left[j, j]
            gap[:] -= slopes * gap[j]
            left[:] -= np.outer(slopes, left[j])
            chosen.append(j)
            return gain

        most = min(max(rows / FEWEST_DONORS, 2), _MOST_REGRESSORS)
        for j in np.flatnonzero(required).tolist():
            if len(chosen) < most and gains()[j] >= 0:
                variance += add(j)
        most = min(units / FEWEST_DONORS, _MOST_REGRESSORS) - 2 * bounded
        while len(gap) and len(chosen) <= most:
            found = gains()
            found[(found > _MOST_INFLATION * variance) & bounded] = 0
            if not found.max() * units > _IMBALANCED**2 * variance:
                break
            variance += add(int(found.argmax()))
        return np.array(chosen, dtype=int)


def moments(matrix: DesignMatrix, shares: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """Return the columns' means and covariance, under weights that sum to 1."""
    means = matrix.transposed_times(shares)
    return means.numpy(), (matrix.cross(matrix, shares) - means.outer(means)).numpy()


def columns_at(matrix: DesignMatrix, chosen: np.ndarray) -> Tensor:
    """Return some of the columns as a dense table."""
    return matrix.times(real(np.equal.outer(np.arange(matrix.width), chosen)))


class Weighted(NamedTuple):
    """The weights of one copy of each donor, and what their sandwich variance needs.

    ``inflated`` are the weights with the correction for leverage, and ``errors`` are the residuals
    less their regression on the regressors.
    """

    weights: Tensor
    inflated: Tensor
    errors: Tensor


@dataclass(frozen=True)
class Balance:
    """The chosen regressors of the ``donors`` and of the ``averaged`` rows.

    Attributes
    ----------
    frequencies, shares : Tensor
        The weights of the donors, and those of the averaged rows, which sum to 1.
    size : float
        The effective number of donors.
    leverage : bool
        Whether the variance is corrected for leverage: by HC2, or by CR2 given ``clusters``.
    """

    donors: Tensor
    averaged: Tensor
    frequencies: Tensor
    shares: Tensor
    size: float
    leverage: bool
    clusters: Tensor | None

    def weighted(self, residuals: Tensor, slopes: Tensor, targets: Tensor, share: bool) -> Weighted:
        """Return the weights for some residuals.

        The correction is one Newton step of a GLM of the residuals on the regressors. ``slopes``
        and ``targets`` are the derivatives of its inverse link in the donors and the averaged rows,
        so it fades where a prediction nears its bound. A ``share`` is a probability.
        """
        information = self.frequencies * slopes
        total, wanted = information.sum(), self.shares @ targets
        centre = information @ self.donors / total
        centred = self.donors - centre
        root = cholesky((centred.T * information) @ centred)[0]
        whitened = torch.linalg.solve_triangular(root.T, centred, upper=True, left=False)
        gap = (self.shares * targets) @ self.averaged - wanted * centre
        gap = torch.linalg.solve_triangular(root, gap[:, None], upper=False)[:, 0]

        # What bounded weights cannot balance is left to the model, and to its standard errors.
        fewest = min(self.size / 2, FEWEST_DONORS)
        inflation = gap.square().sum() * total / wanted**2
        gap *= ((self.size / fewest - 1) / inflation).clamp(max=1).sqrt()
        weights = wanted / total + whitened @ gap
        if share:
            weights *= (total / wanted * self.size / self.frequencies.sum() / fewest).clamp(max=1)

        basis = torch.column_stack([total.rsqrt().expand(len(slopes)), whitened])
        errors = residuals - slopes * (basis @ (basis.T @ (self.frequencies * residuals)))
        return Weighted(weights, self._inflated(weights, basis, slopes), errors)

    def _inflated(self, weights: Tensor, basis: Tensor, slopes: Tensor) -> Tensor:
        """Return (I - H)^(-1/2) times the weights, for each unit's block H of the hat matrix."""
        if not self.leverage:
            return weights
        if (codes := self.clusters) is None:
            return weights * (1 - slopes * basis.square().sum(1)).clamp(min=0.1).rsqrt()
        found, term, pulls = weights.clone(), weights, basis * (self.frequencies * slopes)[:, None]
        for k in range(1, _MOST_TERMS + 1):
            totals = basis.new_zeros(int(codes.max()) + 1, basis.shape[1])
            totals.index_add_(0, codes, pulls * term[:, None])
            found += (term := (basis * totals[codes]).sum(1) * (1 - 0.5 / k))
            if not term.norm() > _LAST_TERM * weights.norm():
                break
        return found
