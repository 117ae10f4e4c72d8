"""The log-likelihood with the random effects integrated out, by Laplace's approximation:

    L(theta) = l(theta, Lambda u) - u'u / 2 - log|I + Lambda' A Lambda| / 2,

at the u that maximises the first two terms, where A is the observed information of the effects.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, ClassVar, Self

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from drift_formula.engine.design.layout import FAMILY_PARAMS
from drift_formula.engine.design.matrix import Columns
from drift_formula.engine.device import real
from drift_formula.engine.mixed.given_effects import GivenEffects, GivenRows, Modes, plain
from drift_formula.engine.mixed.groupings import Groupings, residualised
from drift_formula.engine.mixed.sparse_cholesky import Elimination
from drift_formula.engine.objective import Expansion, Objective
from drift_formula.engine.optimise.linear_algebra import absolute, profiled
from drift_formula.engine.optimise.smoothing import VAGUE
from drift_formula.engine.row_sum import RowSum

_SETTLED = 1e-16  # the squared last step of an effect, in its standard errors
_SURE = 1e-6  # a squared step that is taken unchecked: with large counts, rounding hides its gain
_MOST_STEPS = 100
_DIFFERENCE = 0.01  # standard errors
_AFFORDABLE = 200_000  # entries of the design, up to which every column is found by differences

# The log-likelihood at some theta, as a function of the effects.
Given = Callable[[Tensor], Callable[[np.ndarray], GivenEffects]]


@dataclass
class _Memory:
    """What the last steps found. ``missing`` is what the Hessian lacked at ``checked``."""

    anchor: Modes | None = None
    last: Modes | None = None
    missing: Tensor | None = None
    checked: Tensor | None = None
    age: int = 0


@dataclass(frozen=True)
class Marginal(Objective):
    """``rows`` has the designs of the fixed effects, with columns of zeros for Lambda."""

    # The gradient and the value agree only as far as the modes or the quadrature are exact.
    slack: ClassVar[float] = 0.02
    rows: RowSum
    groupings: Groupings
    given: Given
    memory: _Memory = field(default_factory=_Memory)

    @classmethod
    def of_rows(cls, rows: RowSum, groupings: Groupings) -> Self:
        """For rows that are independent given the effects."""
        return cls(
            rows, groupings, lambda at: partial(GivenRows, rows, groupings, at, rows.eta(at))
        )

    def modes(self, theta: Tensor) -> Modes | None:
        """By Newton's method, which keeps a factor for as long as it converges fast."""
        for known in self.memory.last, self.memory.anchor:
            if known is not None and torch.equal(known.theta, theta):
                return known
        given, root = self.given(theta), self.groupings.root(plain(theta))
        u = np.zeros(self.groupings.total) if self.memory.anchor is None else self.memory.anchor.u
        at, curvature, factor, before = given(root @ u), None, None, math.inf
        for _ in range(_MOST_STEPS):
            if not (math.isfinite(at.value) and np.isfinite(at.score).all()):
                return None
            gradient = root.T @ at.score - u
            step = None if factor is None else factor.solve(gradient)
            if step is None or not _SETTLED * len(u) < gradient @ step < 0.01 * before:
                if not _same(curvature, curvature := at.curvature()) or factor is None:
                    factor = self.factor(root, curvature)
                if factor is None:
                    curvature = at.curvature(observed=False)
                    factor = self.factor(root, curvature)
                if factor is None:
                    return None
                step = factor.solve(gradient)
            assert factor is not None
            # A decrement that no longer falls, though it is tiny, is rounding.
            if (decrement := gradient @ step) <= _SETTLED * len(u) or before / 2 < decrement < 1e-9:
                self.memory.last = Modes(at, theta.clone(), root, u, curvature, factor)
                return self.memory.last
            current, before = at.value - u @ u / 2, decrement
            for length in 0.4 ** np.arange(40):
                at = given(root @ (moved := u + length * step))
                gain = at.value - moved @ moved / 2 - current
                if decrement < _SURE or gain >= 0.1 * length * decrement - 1e-12 * abs(current):
                    break
                if length == 1 and decrement < 1:
                    # The gradient keeps its digits where the sum of huge terms hides a small gain.
                    left = root.T @ at.score - moved
                    if left @ factor.solve(left) < decrement / 100:
                        break
            else:
                return None
            if decrement >= _SURE and np.abs(moved - u).max() < 1e-12 * np.abs(u).max():
                return None  # sigma is as small as the effects' rounding error
            u = moved
        return None

    def factor(self, root: sparse.csr_array, curvature: Any) -> Elimination | None:
        matrix = root.T @ (root.T @ curvature).T
        identity = sparse.csr_array(sparse.identity(root.shape[0]))
        matrix = (
            sparse.csr_array(matrix + identity) if sparse.issparse(matrix) else matrix + identity
        )
        return Elimination.of(matrix, self.groupings.sizes)

    def settled(self, theta: Tensor) -> Modes:
        """The modes at an estimate, or the last good ones if it has none."""
        found = self.modes(theta) or self.memory.anchor
        if found is None:
            raise ArithmeticError("The likelihood is not finite where the fit starts.")
        return found

    def value(self, theta: Tensor) -> float:
        return -math.inf if (modes := self.modes(theta)) is None else modes.value

    @cached_property
    def _pattern(self) -> Any:
        """The pairs of effects whose levels share a row."""
        each = [(z.data * 0 + 1, z.indices, z.indptr) for z in self.groupings.designs.values()]
        shape = len(self.rows), self.groupings.total
        ones: Any = sum(sparse.csr_array(given, shape=shape) for given in each)
        return (ones.T @ ones).tocoo()

    def covariance(self, modes: Modes) -> sparse.csr_array:
        """Of u, wherever A has an entry."""
        if not sparse.issparse(modes.curvature):
            return sparse.csr_array(modes.factor.solve(np.eye(len(modes.u))))
        places = self._pattern.row, self._pattern.col
        return sparse.csr_array((modes.factor.entries(*places), places), shape=self._pattern.shape)

    def _slopes(self, modes: Modes) -> tuple[Expansion, np.ndarray, Tensor]:
        """The expansion given the modes, its cross information, and the exact gradient of L."""
        given, root, u, covariance = modes.given, modes.root, modes.u, self.covariance(modes)
        at, cross, spread = given.expand(), given.cross(), sparse.csr_array(modes.curvature @ root)
        by_theta, by_effect = given.trace_gradient(sparse.csr_array(root @ covariance @ root.T))
        # The determinant also follows the modes. So does the rest, by the step that they still
        # lack, which takes the rounding of large groups' scores out of the gradient.
        adjoint = modes.factor.solve(root.T @ (by_effect - given.score) + u)
        gradient = plain(at.gradient) - by_theta + (root @ adjoint) @ cross
        pull = given.score - by_effect + spread @ adjoint
        for position, row, column in self.groupings.entries():
            gradient[position] = pull[row] @ u[column] - given.score[row] @ adjoint[column]
            gradient[position] -= spread[row].multiply(covariance[column]).sum()
        return at, cross, real(gradient).to(at.gradient.device)

    def gradient(self, theta: Tensor) -> Tensor:
        return math.nan * theta if (modes := self.modes(theta)) is None else self._slopes(modes)[2]

    def _bend(self, gradient: Tensor) -> tuple[Tensor, Tensor]:
        """What the own parameters' exponentials add to the Hessian, and its positive part."""
        own = self.rows.layout.span(FAMILY_PARAMS)
        bend, guard = self.rows.monotone.bending(gradient[own])
        return torch.nn.functional.pad(bend, (own.start, 0, own.start, 0)), guard

    def _unbent(self, at: Expansion) -> Tensor:
        return at.matrix(0 * at.theta, True) - self._bend(at.gradient)[0]

    def _expansion(
        self, theta: Tensor, value: float, gradient: Tensor, hessian: Tensor
    ) -> Expansion:
        """``hessian`` is negated, and lacks the bend."""
        (bend, guard), information = self._bend(gradient), absolute(hessian)
        return Expansion(theta, value, gradient, information, hessian - information + bend, guard)

    def _unknown(self, theta: Tensor) -> Expansion:
        matrix = torch.outer(theta, theta) * math.nan
        return Expansion(theta, -math.inf, theta * math.nan, matrix, matrix[:0, :0], matrix[:0, :0])

    def expand(self, theta: Tensor) -> Expansion:
        """The Hessian is the profile's. For Lambda it is the average information, which takes the
        determinant's part from the modes. Near the maximum, differences give what these lack."""
        if (modes := self.modes(theta)) is None:
            return self._unknown(theta)
        memory, groupings, root = self.memory, self.groupings, modes.root
        before, memory.anchor = (memory.anchor or modes).theta, modes
        (at, cross, gradient), lambdas = self._slopes(modes), groupings.positions
        moves = groupings.slopes(modes.u) + root @ groupings.slopes(modes.given.score, True)
        hessian, cross[:, lambdas] = plain(self._unbent(at)), modes.curvature @ moves
        hessian[lambdas] = moves.T @ cross
        hessian[:, lambdas] = hessian[lambdas].T
        shared = modes.factor.whiten(root.T @ cross)
        hessian -= shared.T @ shared
        hessian[np.ix_(lambdas, lambdas)] /= 2
        # A variance is the square of its entry.
        entries, slopes = (plain(each)[groupings.diagonal] for each in (theta, gradient))
        hessian[groupings.diagonal, groupings.diagonal] -= slopes / np.where(
            entries, entries, np.inf
        )
        rough = real(hessian).to(theta.device)

        def distance(other: Tensor | None) -> float:
            return (
                math.inf if other is None else abs(float((theta - other) @ rough @ (theta - other)))
            )

        memory.age += 1
        if (0 < distance(before) < 1 or memory.age > 4) and distance(memory.checked) > 0.05:
            memory.missing = self._lacking(theta, gradient, rough)
            memory.checked, memory.age = theta.clone(), 0
        if memory.missing is not None and distance(memory.checked) <= 100:
            rough = rough + memory.missing
        return self._expansion(theta, modes.value, gradient, rough)

    def _lacking(self, theta: Tensor, gradient: Tensor, rough: Tensor) -> Tensor:
        """The Hessian less ``rough``, in the columns of Lambda and of the scale's first terms."""
        scale, hessian = self.rows.layout.span("scale"), rough + self._bend(gradient)[0]
        chosen = {*self.groupings.positions.tolist(), *range(scale.start, scale.stop)[:3]}
        effects = 1 if sparse.issparse(self.settled(theta).curvature) else self.groupings.total
        if len(self.rows) * len(theta) * effects < _AFFORDABLE:
            chosen = set(range(len(theta)))
        found, columns = torch.zeros_like(rough), sorted(chosen)
        for j in columns:
            step = _DIFFERENCE / max(abs(float(rough[j, j])), 1.0) ** 0.5
            moved = theta.clone()
            moved[j] += step
            found[:, j] = ((gradient - self.gradient(moved)) / step - hessian[:, j]).nan_to_num()
        found[columns] /= 2
        return found + found.T

    def regression(self, modes: Modes) -> np.ndarray:
        """How the modes u follow theta."""
        groupings, pulls = self.groupings, -modes.root.T @ modes.given.cross()
        pulls[:, groupings.positions] = groupings.slopes(modes.given.score, True)
        pulls[:, groupings.positions] -= modes.root.T @ (
            modes.curvature @ groupings.slopes(modes.u)
        )
        return modes.factor.solve(pulls)

    def trace_gradient(self, at: Expansion, covariance: Tensor) -> Tensor:
        """Through the rows' information, with the fixed effects residualised on the random."""
        modes, lambdas = self.settled(at.theta), self.groupings.positions
        cross, spread = modes.given.cross(), plain(covariance)
        following = modes.factor.solve(modes.root.T @ cross)
        rows, found = modes.given.independent(), torch.zeros_like(at.theta)
        if sparse.issparse(modes.curvature):
            some = residualised(rows, at.theta, self.groupings, modes.root @ following)
            found += some.trace_gradient(some.origin(), covariance)
        own, left = (
            rows.layout.span(FAMILY_PARAMS),
            (cross - modes.curvature @ (modes.root @ following)) @ spread,
        )
        found[own] += rows.monotone.trace_gradient(covariance[own] @ at.information[:, own])
        found[lambdas] = found.new_tensor(
            [-np.vdot(left[row], following[column]) for _, row, column in self.groupings.entries()]
        )
        return found

    def move(self, theta: Tensor, step: Tensor) -> Tensor:
        return self.rows.move(theta, step)

    def drifting(self, theta: Tensor, step: Tensor) -> Tensor:
        lambdas, fixed = self.groupings.positions, step.clone()
        fixed[lambdas] = 0
        drifting = self.rows.drifting(theta, fixed)
        drifting[lambdas] = step[lambdas].abs() > 0.3
        return drifting

    def independent(self, theta: Tensor) -> RowSum:
        return self.settled(theta).given.independent()

    def nested_in(self, groups: Columns) -> bool:
        """Whether each level lies within one of these groups."""
        assert groups.index is not None
        return all(grouping.within(plain(groups.index)) for grouping in self.groupings.each)

    def score_totals(self, theta: Tensor, groups: Columns) -> Tensor:
        """The scores given the modes, about their mean. Where a level is spread over groups, they
        are residualised on the effects. Those of Lambda are their regression on the others."""
        modes, lambdas = self.settled(theta), self.groupings.positions
        totals, by_effect = modes.given.score_totals(groups)
        if not self.nested_in(groups):
            following = modes.root @ modes.following()
            totals -= real(by_effect @ following).to(totals.device)
        shares = groups.contract(groups.by_bin(self.rows.weights)) / self.rows.weights.sum()
        totals -= torch.outer(shares, totals.sum(0))
        totals[:, lambdas] = totals @ self._on_others(theta)[0]
        return totals

    def _on_others(self, theta: Tensor) -> tuple[Tensor, Tensor]:
        """The regression of Lambda's scores on the others', and their variance about it."""
        information, lambdas = self.expand(theta).information, self.groupings.positions
        kept = torch.from_numpy(lambdas).to(theta.device)
        others = torch.ones_like(theta, dtype=torch.bool).index_fill(0, kept, False)
        regression = theta.new_zeros(len(theta), len(kept))
        # Only its prior holds much of a learnt flow, where an exact inverse would magnify rounding.
        ridge = torch.full_like(theta, VAGUE)
        variance, regression[others] = profiled(information, kept, others, ridge)
        return regression, variance

    def beyond_scores(self, theta: Tensor, groups: Columns) -> Tensor:
        """The model's own variance for Lambda, and for levels that are spread over groups."""
        modes, lambdas = self.settled(theta), self.groupings.positions
        found = theta.new_zeros(len(theta), len(theta))
        regression, variance = self._on_others(theta)
        if not self.nested_in(groups):
            following = real(modes.following()).to(theta.device)
            following[:, lambdas] = following @ regression
            found += following.T @ following
        found[torch.from_numpy(lambdas)[:, None], lambdas] += variance
        return found


def _same(before: Any, now: Any) -> bool:
    """Whether the information did not move with the effects, as for a normal response."""
    if before is None:
        return False
    old, new = (matrix.data if sparse.issparse(matrix) else matrix for matrix in (before, now))
    return old.shape == new.shape and np.allclose(old, new, rtol=1e-13, atol=0)
