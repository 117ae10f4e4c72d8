"""The exact conditional likelihood of matched sets, given the number of cases in each.

Let the observations of a set be independent Bernoulli variables with probabilities p. By the
discrete Fourier transform, the probability of d cases is the mean over the roots of unity w of

    w^-d prod(1 - p + p w).

So the conditional distribution is a mixture, with complex weights, of independent observations with
means p w / (1 - p + p w), and all its moments are sums over pairs of an observation and a root.
Each set gets an intercept that makes d the expected number of cases. The sums then suffer no
cancellation, and the number of roots needed is proportional to the standard deviation of the count.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from drift_formula.engine.design.matrix import Columns, DesignMatrix
from drift_formula.engine.objective import Expansion
from drift_formula.engine.row_sum import Likelihood, Predictors, RowDerivatives, RowSum
from drift_formula.engine.survival.partial_likelihood import WithinSetLikelihood


@dataclass(frozen=True)
class _Bernoulli(Likelihood):
    """The logistic log-likelihood, with ``shift`` added to the linear predictor."""

    expected: ClassVar[bool] = True
    cases: Tensor
    shift: Tensor

    def log(self, eta: Predictors) -> Tensor:
        return logsigmoid((eta["location"] + self.shift) * (2 * self.cases - 1))

    def derivatives(self, eta: Predictors) -> RowDerivatives:
        p = (eta["location"] + self.shift).sigmoid()
        pairs = {("location", "location"): p * (1 - p)}
        return RowDerivatives(self.log(eta), {"location": self.cases - p}, pairs, {})


def _sums(index: Tensor, values: Tensor, count: int) -> Tensor:
    return values.new_zeros(count, *values.shape[1:]).index_add_(0, index, values)


@dataclass(frozen=True)
class RootsOfUnity:
    """The roots of unity of each matched set, of which only the upper half plane is stored.

    A set of only cases or only controls has none.

    Attributes
    ----------
    sets
        Each observation's set.
    sizes, cases
        Each set's number of observations and of cases.
    owner, angles, shares
        Each root's set, its argument, and its weight in the mean, which includes its conjugate's.
    row, root
        The indices of every pair of an observation and a root of its set.
    """

    sets: Tensor
    sizes: Tensor
    cases: Tensor
    owner: Tensor
    angles: Tensor
    shares: Tensor
    row: Tensor
    root: Tensor

    @staticmethod
    def needed(sets: Tensor, cases: Tensor, weights: Tensor) -> Tensor:
        """Return the number of stored roots that each set needs."""
        sizes, counts = torch.bincount(sets, weights), torch.bincount(sets, weights * cases)
        variance = counts * (1 - counts / sizes)  # an upper bound for independent observations
        # N roots alias d with d + N and d - N. By Bernstein's inequality, those have a probability
        # below e^-36.
        needed = (counts.maximum(sizes - counts) + 1).minimum(13 + (144 + 72 * variance).sqrt())
        return (needed.long() // 2 + 1) * (variance > 0)

    @classmethod
    def of(cls, sets: Tensor, cases: Tensor, weights: Tensor) -> "RootsOfUnity":
        sizes, counts = torch.bincount(sets, weights), torch.bincount(sets, weights * cases)
        halves = cls.needed(sets, cases, weights)
        owner, order = _runs(halves)
        row, position = _runs(halves[sets])
        total = (2 * halves[owner] - 1).to(weights)  # odd, so that no root is -1
        first = halves.cumsum(0) - halves
        angles, shares = 2 * math.pi * order.to(weights) / total, (1 + (order > 0)) / total
        return cls(sets, sizes, counts, owner, angles, shares, row, first[sets[row]] + position)

    @cached_property
    def informative(self) -> Tensor:
        return (self.cases > 0) & (self.cases < self.sizes)


def _runs(lengths: Tensor) -> tuple[Tensor, Tensor]:
    """Return each item's run and its position in that run, for runs of these lengths."""
    run = torch.repeat_interleave(lengths)
    return run, torch.arange(len(run), device=run.device) - (lengths.cumsum(0) - lengths)[run]


@dataclass(frozen=True)
class _Mixture:
    """The mixture over the roots of unity, at one value of the linear predictor."""

    roots: RootsOfUnity
    cases: Tensor
    weights: Tensor
    location: Tensor

    @cached_property
    def logits(self) -> Tensor:
        """The logits, with set intercepts found by bisection to match the numbers of cases."""
        roots, location = self.roots, self.location
        even = (roots.cases / roots.sizes).logit(1e-12)
        low, high = (
            even - even.scatter_reduce(0, roots.sets, location, end, include_self=False)
            for end in ("amax", "amin")
        )
        for _ in range(60):
            middle = (low + high) / 2
            probabilities = (location + middle[roots.sets]).sigmoid()
            residual = torch.bincount(roots.sets, self.weights * probabilities) - roots.cases
            if not (residual.abs() > 0.5).any():
                break
            low, high = low.where(residual > 0, middle), middle.where(residual > 0, high)
        return location + middle[roots.sets]

    @cached_property
    def _factors(self) -> tuple[Tensor, Tensor]:
        """p w and 1 - p + p w, for each pair."""
        roots = self.roots
        rotated = self.logits.sigmoid()[roots.row] * (1j * roots.angles).exp()[roots.root]
        return rotated, rotated + (-self.logits).sigmoid()[roots.row]

    @cached_property
    def _terms(self) -> tuple[Tensor, Tensor]:
        """Each root's term in the probability of its set's count, and each set's probability."""
        roots = self.roots
        logs = _sums(roots.root, self._factors[1].log() * self.weights[roots.row], len(roots.owner))
        terms = roots.shares * (logs - 1j * roots.angles * roots.cases[roots.owner]).exp()
        return terms, _sums(roots.owner, terms.real, len(roots.sizes))

    @property
    def value(self) -> float:
        used = self.roots.informative
        each = logsigmoid(self.logits * (2 * self.cases - 1)) * used[self.roots.sets]
        return float(self.weights @ each - self._terms[1][used].log().sum())

    @cached_property
    def mixing(self) -> Tensor:
        return self._terms[0] / self._terms[1][self.roots.owner]

    @cached_property
    def means(self) -> Tensor:
        return self._factors[0] / self._factors[1]

    def mean_of(self, by_pair: Tensor) -> Tensor:
        """Return each observation's mean of these values over the mixture."""
        return _sums(self.roots.row, (by_pair * self.mixing[self.roots.root]).real, len(self.cases))

    @cached_property
    def probabilities(self) -> Tensor:
        """The conditional probability that each observation is a case."""
        return self.mean_of(self.means).where(self.roots.informative[self.roots.sets], self.cases)

    def totals(self, design: DesignMatrix) -> Tensor:
        """Return the mean sufficient statistic X'y under each root, minus its mixture mean."""
        roots = self.roots
        by_root = DesignMatrix((Columns.dummies(roots.root, len(roots.owner)),), roots.angles)
        shifts = (self.means - self.probabilities[roots.row]) * self.weights[roots.row]
        pairs = design.repeated(roots.row)
        return torch.complex(*(by_root.cross(pairs, v.clone()) for v in (shifts.real, shifts.imag)))


@dataclass(frozen=True)
class ConditionalLogit(WithinSetLikelihood):
    """The log-likelihood of conditional logistic regression. Weights are frequencies."""

    cases: Tensor
    roots: RootsOfUnity

    def _at(self, theta: Tensor) -> _Mixture:
        return _Mixture(self.roots, self.cases, self.weights, self.location(theta))

    def value(self, theta: Tensor) -> float:
        return self._at(theta).value

    def moments(self, theta: Tensor) -> tuple[float, Tensor, Tensor, Tensor]:
        at, design = self._at(theta), self.design
        gradient = design.transposed_times(self.weights * (self.cases - at.probabilities))
        squares = design.cross(design, self.weights * at.mean_of(at.means * (1 - at.means)))
        totals = at.totals(design)
        return at.value, gradient, squares, -(totals.T @ (totals * at.mixing[:, None])).real

    def trace_gradient(self, at: Expansion, covariance: Tensor) -> Tensor:
        """Return half the third cumulant of X'y, contracted with the covariance."""
        now, design, roots = self._at(at.theta), self.design, self.roots
        squares, totals = design.row_forms(design, covariance)[roots.row], now.totals(design)
        variances, pairs = now.means * (1 - now.means), design.repeated(roots.row)
        level = (totals @ covariance.to(totals) * totals).sum(1)
        level += _sums(roots.root, variances * squares * self.weights[roots.row], len(totals))
        parts = (Columns.of(part.contiguous(), roots.root) for part in (totals.real, totals.imag))
        crossed = torch.complex(
            *(pairs.row_forms(DesignMatrix((part,), pairs.offset), covariance) for part in parts)
        )
        by_pair = (now.means - now.probabilities[roots.row]) * level[roots.root]
        by_pair += variances * ((1 - 2 * now.means) * squares + 2 * crossed)
        return design.transposed_times(self.weights * now.mean_of(by_pair)) / 2

    def independent(self, theta: Tensor) -> RowSum:
        at = self._at(theta)
        shift = at.probabilities.logit(1e-15) - at.location
        return replace(self.rows, likelihood=_Bernoulli(self.cases, shift))

    def unit_scores(self, theta: Tensor) -> Tensor:
        return self.score_totals(theta, Columns.dummies(self.roots.sets, len(self.roots.sizes)))

    def score_totals(self, theta: Tensor, groups: Columns) -> Tensor:
        """Return the groups' scores, with the covariates centred within each matched set."""
        sets = Columns.dummies(self.roots.sets, len(self.roots.sizes))
        residuals = self.weights * (self.cases - self._at(theta).probabilities)
        sums = DesignMatrix((sets,), residuals).cross(self.design, self.weights)
        centres = Columns.of(sums / self.roots.sizes[:, None], self.roots.sets)
        uncentred = DesignMatrix((groups,), residuals).cross(self.design, residuals)
        return uncentred - groups.cross(centres, residuals)
