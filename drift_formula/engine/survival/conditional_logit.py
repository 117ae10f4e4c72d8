"""The exact likelihood of which rows of each set are its cases, given how many are.

Let rows be cases independently, with the chances p. Then the chance of d cases is a mean over
roots of unity w of  w^-d prod(1 - p + p w).  So the conditional distribution is a mixture, with
complex weights, of independent rows whose means are p w / (1 - p + p w), and all its moments are
sums over the pairs of a row and a root. An intercept in each set makes d the expected number, so
that those sums keep their digits, and a set needs roots only in proportion to its count's sd.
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
from drift_formula.engine.survival.partial_likelihood import Comparisons


@dataclass(frozen=True)
class _Bernoulli(Likelihood):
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
class Roots:
    """The roots of each set in the upper half plane, and each pair of a ``row`` and a ``root``.

    ``shares`` counts a root for its conjugate too. A set of only cases or only controls has none.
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
        """How many each set has."""
        sizes, counts = torch.bincount(sets, weights), torch.bincount(sets, weights * cases)
        variance = counts * (1 - counts / sizes)  # the most that independent rows can have
        # N roots confuse d with d + N and d - N, which by Bernstein's inequality have under e^-36.
        needed = (counts.maximum(sizes - counts) + 1).minimum(13 + (144 + 72 * variance).sqrt())
        return (needed.long() // 2 + 1) * (variance > 0)

    @classmethod
    def of(cls, sets: Tensor, cases: Tensor, weights: Tensor) -> "Roots":
        sizes, counts = torch.bincount(sets, weights), torch.bincount(sets, weights * cases)
        halves = cls.needed(sets, cases, weights)
        owner, order = _runs(halves)
        row, turn = _runs(halves[sets])
        total = (2 * halves[owner] - 1).to(weights)  # odd, so that no root is -1
        first = halves.cumsum(0) - halves
        angles, shares = 2 * math.pi * order.to(weights) / total, (1 + (order > 0)) / total
        return cls(sets, sizes, counts, owner, angles, shares, row, first[sets[row]] + turn)

    @cached_property
    def informative(self) -> Tensor:
        return (self.cases > 0) & (self.cases < self.sizes)


def _runs(lengths: Tensor) -> tuple[Tensor, Tensor]:
    """For runs of these lengths, each item's run and its place within it."""
    run = torch.repeat_interleave(lengths)
    return run, torch.arange(len(run), device=run.device) - (lengths.cumsum(0) - lengths)[run]


@dataclass(frozen=True)
class _Mixture:
    """The mixture at one location."""

    roots: Roots
    cases: Tensor
    weights: Tensor
    location: Tensor

    @cached_property
    def logits(self) -> Tensor:
        """With intercepts, found by bisection, at which each set expects about its cases."""
        roots, location = self.roots, self.location
        even = (roots.cases / roots.sizes).logit(1e-12)
        low, high = (
            even - even.scatter_reduce(0, roots.sets, location, end, include_self=False)
            for end in ("amax", "amin")
        )
        for _ in range(60):
            middle = (low + high) / 2
            chances = (location + middle[roots.sets]).sigmoid()
            surplus = torch.bincount(roots.sets, self.weights * chances) - roots.cases
            if not (surplus.abs() > 0.5).any():
                break
            low, high = low.where(surplus > 0, middle), middle.where(surplus > 0, high)
        return location + middle[roots.sets]

    @cached_property
    def _factors(self) -> tuple[Tensor, Tensor]:
        """p w and 1 - p + p w, for each pair."""
        roots = self.roots
        turned = self.logits.sigmoid()[roots.row] * (1j * roots.angles).exp()[roots.root]
        return turned, turned + (-self.logits).sigmoid()[roots.row]

    @cached_property
    def _terms(self) -> tuple[Tensor, Tensor]:
        """Each root's part in the chance of its set's count, and each set's chance."""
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
        """For each row, the mixture's mean of these values."""
        return _sums(self.roots.row, (by_pair * self.mixing[self.roots.root]).real, len(self.cases))

    @cached_property
    def chances(self) -> Tensor:
        """That each row is a case."""
        return self.mean_of(self.means).where(self.roots.informative[self.roots.sets], self.cases)

    def totals(self, design: DesignMatrix) -> Tensor:
        """For each root, the mean of its set's sum of cases' columns, less the mixture's."""
        roots = self.roots
        by_root = DesignMatrix((Columns.dummies(roots.root, len(roots.owner)),), roots.angles)
        shifts = (self.means - self.chances[roots.row]) * self.weights[roots.row]
        pairs = design.repeated(roots.row)
        return torch.complex(*(by_root.cross(pairs, v.clone()) for v in (shifts.real, shifts.imag)))


@dataclass(frozen=True)
class ConditionalLogit(Comparisons):
    """A row of weight 2 is two rows of its set."""

    cases: Tensor
    roots: Roots

    def _at(self, theta: Tensor) -> _Mixture:
        return _Mixture(self.roots, self.cases, self.weights, self.location(theta))

    def value(self, theta: Tensor) -> float:
        return self._at(theta).value

    def moments(self, theta: Tensor) -> tuple[float, Tensor, Tensor, Tensor]:
        at, design = self._at(theta), self.design
        gradient = design.transposed_times(self.weights * (self.cases - at.chances))
        squares = design.cross(design, self.weights * at.mean_of(at.means * (1 - at.means)))
        totals = at.totals(design)
        return at.value, gradient, squares, -(totals.T @ (totals * at.mixing[:, None])).real

    def trace_gradient(self, at: Expansion, covariance: Tensor) -> Tensor:
        """Half the third cumulant of the cases' sum of columns, contracted with C."""
        now, design, roots = self._at(at.theta), self.design, self.roots
        squares, totals = design.row_forms(design, covariance)[roots.row], now.totals(design)
        variances, pairs = now.means * (1 - now.means), design.repeated(roots.row)
        level = (totals @ covariance.to(totals) * totals).sum(1)
        level += _sums(roots.root, variances * squares * self.weights[roots.row], len(totals))
        parts = (Columns.of(part.contiguous(), roots.root) for part in (totals.real, totals.imag))
        crossed = torch.complex(
            *(pairs.row_forms(DesignMatrix((part,), pairs.offset), covariance) for part in parts)
        )
        by_pair = (now.means - now.chances[roots.row]) * level[roots.root]
        by_pair += variances * ((1 - 2 * now.means) * squares + 2 * crossed)
        return design.transposed_times(self.weights * now.mean_of(by_pair)) / 2

    def independent(self, theta: Tensor) -> RowSum:
        at = self._at(theta)
        shift = at.chances.logit(1e-15) - at.location
        return replace(self.rows, likelihood=_Bernoulli(self.cases, shift))

    def unit_scores(self, theta: Tensor) -> Tensor:
        return self.score_totals(theta, Columns.dummies(self.roots.sets, len(self.roots.sizes)))

    def score_totals(self, theta: Tensor, groups: Columns) -> Tensor:
        """A row's columns are measured from its set's mean."""
        sets = Columns.dummies(self.roots.sets, len(self.roots.sizes))
        residuals = self.weights * (self.cases - self._at(theta).chances)
        sums = DesignMatrix((sets,), residuals).cross(self.design, self.weights)
        centres = Columns.of(sums / self.roots.sizes[:, None], self.roots.sets)
        own = DesignMatrix((groups,), residuals).cross(self.design, residuals)
        return own - groups.cross(centres, residuals)
