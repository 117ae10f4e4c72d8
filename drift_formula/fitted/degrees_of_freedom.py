"""The degrees of freedom of every t test, F test and confidence interval of a fitted model."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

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
    design : float
        Without ``variation``, the degrees of freedom of that sum where they exceed ``most``.
    exact : bool
        Whether the fit is by least squares, so that a new response has a t distribution too.
    """

    most: float = math.inf
    expected: Tensor | None = None
    variation: Tensor | None = None
    wishart: bool = False
    design: float = 0.0
    exact: bool = False

    def mapped(self, linear_map: Callable[[Tensor], Tensor]) -> "DegreesOfFreedom":
        """Return those of the estimates A theta, given the function that multiplies by A."""
        if self.expected is None or self.variation is None:
            return self
        matrices = torch.stack(
            [linear_map(linear_map(each).T) for each in (self.expected, *self.variation)]
        )
        return replace(self, expected=matrices[0], variation=matrices[1:])

    def _of_forms(self, form: Callable[[Tensor], Tensor], count: int) -> Tensor:
        if self.expected is None or self.variation is None:
            return torch.full((count,), self.most, dtype=torch.float64)
        mean = form(self.expected)
        spread = sum(((form(each) / mean).square() for each in self.variation), 0 * mean)
        return (2 / spread).nan_to_num(math.inf, math.inf).clamp(1, self.most)

    def of_each(self, count: int) -> Tensor:
        """Return the degrees of freedom of each of the ``count`` coefficients."""
        return self._of_forms(torch.diagonal, count)

    def of(self, gradients: Tensor) -> Tensor:
        """Return the degrees of freedom of estimates with these gradients in theta, one per row."""
        return self._of_forms(lambda m: ((gradients @ m) * gradients).sum(1), len(gradients))

    def of_test(self, constraints: Tensor) -> tuple[float, float]:
        """Return the denominator degrees of freedom of a joint test, and a factor for its F.

        F is the Wald statistic over the rank of the constraints, times that factor.
        """
        if self.expected is None or self.variation is None or not len(constraints):
            return self.of_rank(len(constraints))
        values, vectors = torch.linalg.eigh(constraints @ self.expected @ constraints.T)
        kept = values > 1e-10 * values.max()
        whitened = (vectors[:, kept] / values[kept].sqrt()).T @ constraints
        rank = len(whitened)
        if self.wishart:
            # "Small-sample adjustments for tests of moderators and model fit using robust variance
            # estimation in meta-regression", the test called HTZ.
            spread = (whitened @ self.variation @ whitened.T).square().sum()
            df = max(min(float(rank * (rank + 1) / spread), self.most), rank)
            return DegreesOfFreedom(df, wishart=True).of_rank(rank)
        # F is the mean of independent squared t statistics, and its expectation is matched.
        each = self.of(whitened)
        if (each <= 2).any():
            return float(each.min()), 1.0
        return float(2 + rank / (1 / (each - 2)).sum()), 1.0

    def of_rank(self, rank: int) -> tuple[float, float]:
        """Return what `of_test` does without ``variation``. NaN means that there is no test."""
        if not self.wishart or self.most == math.inf:
            return self.most, 1.0
        df = max(self.most, self.design)
        left = df - rank + 1 if rank <= df else math.nan
        return min(left, self.most), left / df

    @classmethod
    def joined(cls, models: Sequence[tuple["DegreesOfFreedom", Tensor]]) -> "DegreesOfFreedom":
        """Return those of several models' coefficients, given each one's with its covariance.

        The models share their rows, so their estimated variances are taken to vary together. That
        is conservative for an estimate that depends on several models.
        """
        parts = [part for part, _ in models]
        if all(part.variation is None for part in parts) and len(set(parts)) == 1:
            return parts[0]
        expected, stacks = [], []
        for part, matrix in models:
            expected.append(matrix if part.expected is None else part.expected)
            constant = matrix[None] * math.sqrt(2 / part.most)
            stacks.append(constant if part.variation is None else part.variation)
        layers = [
            torch.block_diag(*(stack[j : j + 1].sum(0) for stack in stacks))
            for j in range(max(map(len, stacks)))
        ]
        most, wishart = max(part.most for part in parts), any(part.wishart for part in parts)
        return cls(most, torch.block_diag(*expected), torch.stack(layers), wishart)
