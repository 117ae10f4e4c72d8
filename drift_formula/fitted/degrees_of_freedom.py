"""The degrees of freedom of every t test, F test and confidence interval of a fitted model."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class DegreesOfFreedom:
    """How precisely the covariance of the coefficients is estimated.

    By Satterthwaite's approximation, the estimate c'theta has 2 E(v)^2 / Var(v) degrees of freedom,
    where v is its estimated variance. The default gives z and chi-squared tests.

    Attributes
    ----------
    most : float
        An upper bound, such as n - p. Without ``variation``, every estimate has this many.
    expected : Tensor, optional
        The matrix V for which E(v) = c'Vc.
    variation : Tensor, optional
        A stack of symmetric matrices M for which Var(v) is the sum of the squares of c'Mc.
    wishart : bool
        Whether the covariance is a sum of outer products over clusters, so that joint tests follow
        Hotelling's distribution. Otherwise it is a function of a few estimated variances.
    """

    most: float = math.inf
    expected: Tensor | None = None
    variation: Tensor | None = None
    wishart: bool = False

    def of(self, gradients: Tensor) -> Tensor:
        """Return the degrees of freedom of estimates with these gradients in theta, one per row."""
        if self.expected is None or self.variation is None:
            return gradients.new_full((len(gradients),), self.most)
        mean = ((gradients @ self.expected) * gradients).sum(1)
        variance = sum(((gradients @ each) * gradients).sum(1).square() for each in self.variation)
        return (2 * mean.square() / variance).nan_to_num(math.inf, math.inf).clamp(1, self.most)

    def of_test(self, constraints: Tensor) -> tuple[float, float]:
        """Return the denominator degrees of freedom of a joint test, and a factor for its F.

        F is the Wald statistic over the rank of the constraints, times that factor.
        """
        if self.expected is None or self.variation is None:
            return self.most, 1.0
        values, vectors = torch.linalg.eigh(constraints @ self.expected @ constraints.T)
        kept = values > 1e-10 * values.max()
        whitened = (vectors[:, kept] / values[kept].sqrt()).T @ constraints
        rank = len(whitened)
        if self.wishart:
            # "Small-sample adjustments for tests of moderators and model fit using robust variance
            # estimation in meta-regression", the test called HTZ.
            spread = (whitened @ self.variation @ whitened.T).square().sum()
            df = max(min(float(rank * (rank + 1) / spread), self.most), rank)
            return df - rank + 1, (df - rank + 1) / df
        # F is the mean of independent squared t statistics, and its expectation is matched.
        each = self.of(whitened)
        if (each <= 2).any():
            return float(each.min()), 1.0
        return float(2 + rank / (1 / (each - 2)).sum()), 1.0
