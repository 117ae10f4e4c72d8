"""Satterthwaite's degrees of freedom of the CR2 covariance.

If the model holds, the adjusted influences of clusters g and h on the estimates have a covariance
P_gh. It is the cluster's share B_g of the information for g = h, and otherwise -F_g F_h, where
F = B (I - B)^(-1/2). The estimated variance of c'theta then has the variance 2 sum (c'P_gh c)^2.
See "Small-sample methods for cluster-robust variance estimation and hypothesis testing in fixed
effects models".
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from drift_formula.engine.design.matrix import CACHE_CELLS
from drift_formula.fitted.degrees_of_freedom import DegreesOfFreedom

# The most coefficients for `pooled`, whose size is their fourth power over 2: 0.7 MB.
MOST_POOLED = 20


@dataclass(frozen=True, kw_only=True)
class ClusterDegreesOfFreedom(DegreesOfFreedom):
    """Degrees of freedom from a matrix for each cluster, in place of ``variation``.

    Attributes
    ----------
    basis : Tensor
        Maps the coordinates of those matrices to the coefficients.
    own, shared : Tensor
        The stacks of B and of F. The sum of the B of n clusters that are alike may follow in
        ``own``, divided by the square root of n.
    remainder : Tensor, optional
        The like for the covariance of the coefficients beyond the ``basis``, which all clusters are
        taken to share equally.
    """

    basis: Tensor
    own: Tensor
    shared: Tensor
    remainder: Tensor | None = None

    def mapped(self, linear_map: Callable[[Tensor], Tensor]) -> "ClusterDegreesOfFreedom":
        expected, remainder = (
            None if matrix is None else linear_map(linear_map(matrix).T)
            for matrix in (self.expected, self.remainder)
        )
        return replace(self, expected=expected, remainder=remainder, basis=linear_map(self.basis))

    def _half_variances(self, points: Tensor) -> Tensor:
        """Return the sum of (c'P_gh c)^2, for a gradient c in each row."""
        own = (points @ self.own).mul_(points).sum(2).square().sum(0)
        pulls = (points @ self.shared).transpose(0, 1)
        gram = pulls @ pulls.mT if pulls.shape[1] < pulls.shape[2] else pulls.mT @ pulls
        return own + gram.square().sum((1, 2)) - pulls.square().sum(2).square().sum(1)

    def _of(self, points: Tensor, form: Callable[[Tensor], Tensor]) -> Tensor:
        assert self.expected is not None
        chunks = points.split(CACHE_CELLS // max(self.own[:, :1].numel(), 1) + 1)
        half = torch.cat([self._half_variances(chunk) for chunk in chunks])
        if self.remainder is not None:
            half += form(self.remainder).square()
        return (form(self.expected).square() / half).nan_to_num(math.inf).clamp(1, self.most)

    def of_each(self, count: int) -> Tensor:
        return self._of(self.basis, torch.diagonal)

    def of(self, gradients: Tensor) -> Tensor:
        return self._of(gradients @ self.basis, lambda m: ((gradients @ m) * gradients).sum(1))

    def of_test(self, constraints: Tensor) -> tuple[float, float]:
        assert self.expected is not None
        if not 0 < len(constraints) <= self.most:
            return self.of_rank(len(constraints))
        values, vectors = torch.linalg.eigh(constraints @ self.expected @ constraints.T)
        kept = values > 1e-10 * values.max()
        whitened = (vectors[:, kept] / values[kept].sqrt()).T @ constraints
        rank, points = len(whitened), whitened @ self.basis
        pulls, spread = points @ self.shared, _spread(points @ self.own @ points.T)
        for g in range(1, len(pulls)):
            spread += 2 * _spread(pulls[:g] @ pulls[g].T)
        if self.remainder is not None:
            spread += _spread((whitened @ self.remainder @ whitened.T)[None])
        df = max(min(float(rank * (rank + 1) / spread), self.most), rank)
        return DegreesOfFreedom(df, wishart=True).of_rank(rank)

    def pooled(self) -> DegreesOfFreedom:
        """Return the same degrees of freedom from sums over all clusters, given no remainder."""
        size = self.basis.shape[1]
        shared = _kronecker_sum(self.shared)
        moments = (
            shared @ shared.T + _kronecker_sum(self.own) - _kronecker_sum(self.shared @ self.shared)
        )
        # The covariance of the upper triangle of the estimated covariance.
        i, j = torch.triu_indices(size, size)
        moments = moments.view(size, size, size, size)[i, j]
        values, vectors = torch.linalg.eigh(moments[:, i, j] + moments[:, j, i])
        kept = values > 1e-14 * values.max()
        stack = moments.new_zeros(int(kept.sum()), size, size)
        stack[:, i, j] = stack[:, j, i] = (vectors[:, kept] * values[kept].sqrt()).T
        return DegreesOfFreedom(self.most, self.expected, self.basis @ stack @ self.basis.T, True)

    def without_clusters(self, to_reported: Tensor) -> "ClusterDegreesOfFreedom":
        """Return an approximation that holds nothing about any single cluster.

        It is exact for the estimates in the rows of the invertible ``to_reported``. Any other
        estimate gets a mean of their degrees of freedom, weighted by their variances.
        """
        if not len(self.own):
            return self
        assert self.expected is not None
        variances = ((to_reported @ self.expected) * to_reported).sum(1).clamp(min=0)
        back, spreads = to_reported.inverse(), variances / self.of(to_reported).sqrt()
        expected, remainder = (back * each @ back.T for each in (variances, spreads))
        none, basis = self.own.new_zeros(0, 0, 0), self.basis[:, :0]
        return replace(
            self, expected=expected, basis=basis, own=none, shared=none, remainder=remainder
        )


def _spread(stack: Tensor) -> Tensor:
    """Return the sum of tr(P P) + tr(P)^2 over a stack of matrices P."""
    return (stack * stack.mT).sum() + stack.diagonal(dim1=1, dim2=2).sum(1).square().sum()


def _kronecker_sum(stack: Tensor) -> Tensor:
    """Return the sum of each matrix's Kronecker product with itself."""
    size, flat = stack.shape[1], stack.flatten(1)
    return (flat.T @ flat).view(size, size, size, size).transpose(1, 2).reshape(size**2, size**2)
