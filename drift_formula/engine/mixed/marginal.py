"""The Laplace approximation to the marginal log-likelihood of a mixed model:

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
from drift_formula.engine.device import plain, real
from drift_formula.engine.mixed.fixed_information import FixedInformation, explained
from drift_formula.engine.mixed.given_effects import GivenEffects, GivenRows, Modes
from drift_formula.engine.mixed.groupings import Groupings
from drift_formula.engine.mixed.sparse_cholesky import (
    LessLowRank,
    SparseCholesky,
    diagonal_blocks,
    main_part,
    unchanged,
)
from drift_formula.engine.objective import Expansion, Objective
from drift_formula.engine.optimise.linear_algebra import profiled, with_absolute_eigenvalues
from drift_formula.engine.optimise.smoothing import VAGUE
from drift_formula.engine.row_sum import RowSum

_TOLERANCE = 1e-16  # for the squared Newton decrement of the modes, per effect
# A step with a smaller decrement skips the line search: with large counts, rounding hides its gain.
_UNCHECKED = 1e-6
_MAX_STEPS = 100
MANY_ROWS = 10_000  # beyond which a pass over the rows takes long enough to be worth saving
_DIFFERENCE = 0.01  # the step of a finite difference, in standard errors
_SMALL_DESIGN = 200_000  # entries, below which the whole Hessian is found by finite differences

# For a given theta, the conditional log-likelihood as a function of the random effects.
Given = Callable[[Tensor], Callable[[np.ndarray], GivenEffects]]


@dataclass
class _Cache:
    """What is kept between iterations.

    Attributes
    ----------
    anchor, last
        The modes of the last expansion, from which Newton's method starts, and the latest modes.
    expanded
        The theta, value, gradient and Hessian of the last expansion.
    correction, checked, age
        The finite-difference correction to the Hessian, the theta at which it was computed, and the
        number of expansions since.
    confirmed
        The theta at which a finer quadrature rule last confirmed the current one.
    """

    anchor: Modes | None = None
    last: Modes | None = None
    expanded: tuple[Tensor, float, Tensor, Tensor] | None = None
    correction: Tensor | None = None
    checked: Tensor | None = None
    age: int = 0
    confirmed: Tensor | None = None


@dataclass(frozen=True)
class MarginalLikelihood(Objective):
    """The marginal log-likelihood L.

    ``rows`` has the fixed effects' design matrices, with columns of zeros for Lambda. Unless
    ``corrects`` is set, the Hessian is corrected only if the iterations are slow to converge.
    """

    # The gradient and the value agree only as far as the modes or the quadrature are exact.
    gradient_error: ClassVar[float] = 0.02
    rows: RowSum
    groupings: Groupings
    given: Given
    cache: _Cache = field(default_factory=_Cache)
    corrects: bool = True

    @classmethod
    def of_rows(cls, rows: RowSum, groupings: Groupings) -> Self:
        """Return L for observations that are independent given the random effects."""
        return cls(rows, groupings, partial(GivenRows.at, rows, groupings))

    def modes(self, theta: Tensor) -> Modes | None:
        """Return the conditional modes by Newton's method, or None if it fails.

        A factorisation is reused for as long as convergence stays fast.
        """
        for known in self.cache.last, self.cache.anchor:
            if known is not None and torch.equal(known.theta, theta):
                return known
        given, root = self.given(theta), self.groupings.root(plain(theta))
        u = np.zeros(self.groupings.total) if self.cache.anchor is None else self.cache.anchor.u
        at, curvature, factor, before = given(root @ u), None, None, math.inf
        transposed = root.T
        for _ in range(_MAX_STEPS):
            if not (math.isfinite(at.value) and np.isfinite(at.score).all()):
                return None
            gradient = transposed @ at.score - u
            step = None if factor is None else factor.solve(gradient)
            if step is None or not _TOLERANCE * len(u) < gradient @ step < 0.01 * before:
                if not unchanged(curvature, curvature := at.curvature()) or factor is None:
                    factor = self.factor(root, curvature)
                if factor is None:
                    curvature = at.curvature(observed=False)
                    factor = self.factor(root, curvature)
                if factor is None:
                    return None
                step = factor.solve(gradient)
            assert factor is not None
            # A tiny decrement that has stopped falling is rounding error.
            if (decrement := gradient @ step) <= _TOLERANCE * len(
                u
            ) or before / 2 < decrement < 1e-9:
                self.cache.last = Modes(at, theta.clone(), root, u, curvature, factor)
                return self.cache.last
            current, before = at.value - u @ u / 2, decrement
            for length in 0.4 ** np.arange(40):
                at = given(root @ (moved := u + length * step))
                gain = at.value - moved @ moved / 2 - current
                if decrement < _UNCHECKED or gain >= 0.1 * length * decrement - 1e-12 * abs(
                    current
                ):
                    break
                if length == 1 and decrement < 1:
                    # The gradient stays accurate where a sum of huge terms hides a small gain.
                    left = transposed @ at.score - moved
                    if left @ factor.solve(left) < decrement / 100:
                        break
            else:
                return None
            if decrement >= _UNCHECKED and np.abs(moved - u).max() < 1e-12 * np.abs(u).max():
                return None  # sigma is as small as the effects' rounding error
            u = moved
        return None

    def factor(self, root: sparse.csr_array, curvature: Any) -> SparseCholesky | None:
        """Return the factorisation of I + Lambda' A Lambda."""
        if isinstance(curvature, LessLowRank):
            main = self.factor(root, curvature.main)
            return main and main.updated(root.T @ curvature.loadings, -1)
        if len(sizes := self.groupings.sizes) == 1 and sparse.issparse(curvature):
            one, blocks = diagonal_blocks(root, size := sizes[0][1])[0], curvature.data
            for _ in range(2):
                blocks = (blocks.reshape(-1, size) @ one).reshape(-1, size, size).swapaxes(1, 2)
            return SparseCholesky.of_blocks(blocks + np.eye(size))
        matrix = root.T @ (root.T @ curvature).T
        if not sparse.issparse(matrix):
            return SparseCholesky.of(matrix + np.eye(len(matrix)), sizes)
        return SparseCholesky.of(sparse.csr_array(matrix + sparse.identity(root.shape[0])), sizes)

    def final_modes(self, theta: Tensor) -> Modes:
        """Return the modes at an estimate, or those of the last expansion if it has none."""
        found = self.modes(theta) or self.cache.anchor
        if found is None:
            raise ArithmeticError("The likelihood is not finite at the starting values.")
        return found

    def is_quadratic(self, modes: Modes) -> bool:
        """Return whether the log-likelihood is quadratic in the effects, as a normal one is."""
        moved = self.given(modes.theta)(modes.given.effects + np.cos(np.arange(len(modes.u))) / 10)
        return unchanged(modes.curvature, moved.curvature())

    def value(self, theta: Tensor) -> float:
        return -math.inf if (modes := self.modes(theta)) is None else modes.value

    @cached_property
    def _pattern(self) -> Any:
        """The sparsity pattern of A: the pairs of effects whose levels share an observation."""
        each = [(z.data * 0 + 1, z.indices, z.indptr) for z in self.groupings.designs.values()]
        shape = len(self.rows), self.groupings.total
        ones: Any = sum(sparse.csr_array(given, shape=shape) for given in each)
        return (ones.T @ ones).tocoo()

    def covariance(self, modes: Modes) -> sparse.csr_array:
        """Return the conditional covariance of u, at the nonzero entries of A."""
        if isinstance(modes.curvature, np.ndarray):
            return sparse.csr_array(modes.factor.solve(np.eye(len(modes.u))))
        places = self._pattern.row, self._pattern.col
        return sparse.csr_array((modes.factor.entries(*places), places), shape=self._pattern.shape)

    def _differentiate(self, modes: Modes) -> tuple[Expansion, np.ndarray, Tensor]:
        """Return the conditional expansion, its cross information, and the exact gradient of L."""
        given, root, u, covariance = modes.given, modes.root, modes.u, self.covariance(modes)
        at, cross = given.expand(), given.cross()
        a_lambda = sparse.csr_array(main_part(modes.curvature) @ root)
        loadings = getattr(modes.curvature, "loadings", cross[:, :0])
        solved = modes.factor.solve(root.T @ loadings) if loadings.size else loadings
        by_theta, by_effect = given.trace_gradient(
            sparse.csr_array(root @ covariance @ root.T), root @ solved
        )
        # The determinant also depends on theta through the modes. So do the other terms, through
        # the modes' last untaken step, and including it removes the rounding error of large groups.
        adjoint = modes.factor.solve(root.T @ (by_effect - given.score) + u)
        gradient = plain(at.gradient) - by_theta + (root @ adjoint) @ cross
        effective_score = given.score - by_effect + modes.curvature @ (root @ adjoint)
        for position, row, column in self.groupings.entries():
            gradient[position] = (
                effective_score[row] @ u[column] - given.score[row] @ adjoint[column]
            )
            gradient[position] -= a_lambda[row].multiply(covariance[column]).sum()
            gradient[position] += np.vdot(loadings[row], solved[column])
        return at, cross, real(gradient).to(at.gradient.device)

    def gradient(self, theta: Tensor) -> Tensor:
        modes = self.modes(theta)
        return math.nan * theta if modes is None else self._differentiate(modes)[2]

    def _exp_curvature(self, gradient: Tensor) -> tuple[Tensor, Tensor]:
        """Return the Hessian term of the family's positive weights, and its positive part."""
        family = self.rows.layout.span(FAMILY_PARAMS)
        curvature, damping = self.rows.monotone.exp_curvature(gradient[family])
        return torch.nn.functional.pad(curvature, (family.start, 0, family.start, 0)), damping

    def linear_hessian(self, at: Expansion) -> Tensor:
        """Return the negative Hessian without the term of `_exp_curvature`."""
        return at.matrix(0 * at.theta, True) - self._exp_curvature(at.gradient)[0]

    def expansion(
        self, theta: Tensor, value: float, gradient: Tensor, hessian: Tensor
    ) -> Expansion:
        """Return an expansion from a negative Hessian that lacks the term of `_exp_curvature`."""
        self.cache.expanded = theta, value, gradient, hessian
        curvature, damping = self._exp_curvature(gradient)
        information = with_absolute_eigenvalues(hessian)
        return Expansion(
            theta, value, gradient, information, hessian - information + curvature, damping
        )

    def expand_near(self, theta: Tensor, tolerance: float) -> Expansion:
        """Return the last expansion if it is within this squared distance, or else a new one."""
        if (last := self.cache.expanded) is not None and self._distance(theta, last[0]) < tolerance:
            return self.expansion(*last)
        return self.expand(theta)

    def _distance(self, theta: Tensor, other: Tensor | None) -> float:
        """Return the squared distance in standard errors, by the last expansion's Hessian."""
        if other is None or self.cache.expanded is None:
            return math.inf
        return abs(float((theta - other) @ self.cache.expanded[3] @ (theta - other)))

    def _not_finite(self, theta: Tensor) -> Expansion:
        matrix = torch.outer(theta, theta) * math.nan
        return Expansion(theta, -math.inf, theta * math.nan, matrix, matrix[:0, :0], matrix[:0, :0])

    def expand(self, theta: Tensor) -> Expansion:
        """Return L, its gradient, and an approximation to its Hessian.

        That is the Hessian with u profiled out, and for Lambda the average information, as in
        AI-REML. Near the maximum, it is corrected by finite differences of the gradient.
        """
        if (modes := self.modes(theta)) is None:
            return self._not_finite(theta)
        cache, groupings, root = self.cache, self.groupings, modes.root
        before, cache.anchor = (cache.anchor or modes).theta, modes
        (at, cross, gradient), lambdas = self._differentiate(modes), groupings.positions
        moves = groupings.slopes(modes.u) + root @ groupings.slopes(modes.given.score, True)
        hessian, cross[:, lambdas] = plain(self.linear_hessian(at)), modes.curvature @ moves
        hessian[lambdas] = moves.T @ cross
        hessian[:, lambdas] = hessian[lambdas].T
        sensitivity = modes.factor.solve(root.T @ cross)
        hessian -= explained(root, modes.curvature, cross, sensitivity)
        hessian[np.ix_(lambdas, lambdas)] /= 2
        # A variance is the square of its entry.
        entries, slopes = (plain(each)[groupings.diagonal] for each in (theta, gradient))
        hessian[groupings.diagonal, groupings.diagonal] -= slopes / np.where(
            entries, entries, np.inf
        )
        approximate = real(hessian).to(theta.device)

        def distance(other: Tensor | None) -> float:
            return (
                math.inf
                if other is None
                else abs(float((theta - other) @ approximate @ (theta - other)))
            )

        cache.age += 1
        near = self.corrects and 0 < distance(before) < 1
        # Near a variance of 0, the curvature changes over a small share of a standard error.
        if cache.age > 6 or ((near or cache.age > 4) and distance(cache.checked) > 0.05):
            cache.correction = self._finite_difference_correction(theta, gradient, approximate)
            cache.checked, cache.age = theta.clone(), 0
        if cache.correction is not None and distance(cache.checked) <= 100:
            approximate = approximate + cache.correction
        return self.expansion(theta, modes.value, gradient, approximate)

    def _finite_difference_correction(
        self, theta: Tensor, gradient: Tensor, approximate: Tensor
    ) -> Tensor:
        """Return the Hessian minus ``approximate``, by finite differences.

        In a large model, only the columns that behave like variances are corrected: Lambda's, and
        the first three of each parameter other than the location.
        """
        layout, hessian = self.rows.layout, approximate + self._exp_curvature(gradient)[0]
        chosen = set(self.groupings.positions.tolist())
        for part in layout.terms.keys() - {"location"}:
            chosen.update(range(len(theta))[layout.span(part)][:3])
        dense = isinstance(self.final_modes(theta).curvature, np.ndarray)
        effects = self.groupings.total if dense else 1
        if len(self.rows) * len(theta) * effects < _SMALL_DESIGN:
            chosen = set(range(len(theta)))
        found, columns = torch.zeros_like(approximate), sorted(chosen)
        for j in columns:
            step = _DIFFERENCE / max(abs(float(approximate[j, j])), 1.0) ** 0.5
            moved = theta.clone()
            moved[j] += step
            found[:, j] = ((gradient - self.gradient(moved)) / step - hessian[:, j]).nan_to_num()
        found[columns] /= 2
        return found + found.T

    def score_jacobian(self, modes: Modes) -> np.ndarray:
        """Return the derivatives in theta of the score for u."""
        groupings, cross = self.groupings, modes.given.cross()
        cross[:, groupings.positions] = modes.curvature @ groupings.slopes(modes.u)
        found = -(modes.root.T @ cross)
        found[:, groupings.positions] += groupings.slopes(modes.given.score, True)
        return found

    def trace_gradient(self, at: Expansion, covariance: Tensor) -> Tensor:
        """Return an approximation from the conditional information, with b projected out."""
        fixed, family = FixedInformation.at(self, at.theta), self.rows.layout.span(FAMILY_PARAMS)
        found = fixed.weight_trace_gradient(covariance)
        found[family] += self.rows.monotone.trace_gradient(
            covariance[family] @ at.information[:, family]
        )
        found[self.groupings.positions] = fixed.lambda_trace_gradient(covariance)
        return found

    def move(self, theta: Tensor, step: Tensor) -> Tensor:
        return self.rows.move(theta, step)

    def diverging(self, theta: Tensor, step: Tensor) -> Tensor:
        lambdas, fixed = self.groupings.positions, step.clone()
        fixed[lambdas] = 0
        diverging = self.rows.diverging(theta, fixed)
        diverging[lambdas] = step[lambdas].abs() > 0.3
        return diverging

    def independent(self, theta: Tensor) -> RowSum:
        return self.final_modes(theta).given.independent()

    def nested_in(self, groups: Columns) -> bool:
        """Return whether each level of every grouping factor lies within one of these groups."""
        assert groups.index is not None
        return all(grouping.within(plain(groups.index)) for grouping in self.groupings.each)

    def score_totals(self, theta: Tensor, groups: Columns) -> Tensor:
        """Return the groups' conditional scores at the modes, centred at their mean.

        If a level spans several groups, the random effects are projected out of the scores.
        Lambda's scores are replaced by their regression on the others.
        """
        modes, lambdas = self.final_modes(theta), self.groupings.positions
        sensitivity = np.zeros((self.groupings.total, len(theta)))
        if not self.nested_in(groups):
            sensitivity = modes.root @ modes.following()
        totals = modes.given.score_totals(groups, sensitivity)
        shares = groups.contract(groups.by_bin(self.rows.weights)) / self.rows.weights.sum()
        totals -= torch.outer(shares, totals.sum(0))
        totals[:, lambdas] = totals @ self._regress_lambda_scores(theta)[0]
        return totals

    def _regress_lambda_scores(self, theta: Tensor) -> tuple[Tensor, Tensor]:
        """Return the regression of Lambda's scores on the others, and its residual variance."""
        information, lambdas = self.expand(theta).information, self.groupings.positions
        kept = torch.from_numpy(lambdas).to(theta.device)
        others = torch.ones_like(theta, dtype=torch.bool).index_fill(0, kept, False)
        regression = theta.new_zeros(len(theta), len(kept))
        # Much of a flexible transformation is identified only by its prior, so an exact inverse
        # would magnify rounding error.
        ridge = torch.full_like(theta, VAGUE)
        variance, regression[others] = profiled(information, kept, others, ridge)
        return regression, variance

    def model_based_variance(self, theta: Tensor, groups: Columns) -> Tensor:
        """Return the model-based score variance of Lambda, and of levels that span groups."""
        modes, lambdas = self.final_modes(theta), self.groupings.positions
        found = theta.new_zeros(len(theta), len(theta))
        regression, variance = self._regress_lambda_scores(theta)
        if not self.nested_in(groups):
            sensitivity = real(modes.following()).to(theta.device)
            sensitivity[:, lambdas] = sensitivity @ regression
            found += sensitivity.T @ sensitivity
        found[torch.from_numpy(lambdas)[:, None], lambdas] += variance
        return found
