"""The linear mixed model, from the cross-products of its fixed and random designs.

The rows are read once. After that, the cost of a step grows only with the number of effects.
"""

from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
from scipy import sparse
from torch import Tensor

from drift_formula.engine.device import plain, real
from drift_formula.engine.mixed.given_effects import GivenRows, Modes
from drift_formula.engine.mixed.groupings import Groupings
from drift_formula.engine.mixed.marginal import MarginalLikelihood
from drift_formula.engine.mixed.quadrature import ORDERS, Quadrature
from drift_formula.engine.mixed.sparse_cholesky import diagonal_blocks
from drift_formula.engine.objective import Expansion
from drift_formula.engine.row_sum import RowSum
from drift_formula.engine.sums_of_squares import (
    MOST_CANCELLATION,
    Residuals,
    SumsOfSquares,
    precision,
)


class GroupResiduals(NamedTuple):
    """The `Residuals` at these random ``effects``, and their ``products`` with the columns of Z."""

    fixed: Residuals
    effects: np.ndarray
    products: np.ndarray


@dataclass(frozen=True)
class GroupSums:
    """The cross-products of a linear mixed model. ``gram`` is Z'WZ, and ``cross`` is Z'WX."""

    squares: SumsOfSquares
    groupings: Groupings
    gram: sparse.csr_array
    cross: np.ndarray
    anchor: list[GroupResiduals] = field(default_factory=list)

    @cached_property
    def _diagonal(self) -> np.ndarray:
        return self.gram.diagonal()

    def at(self, theta: Tensor, effects: np.ndarray) -> GroupResiduals:
        for anchor in self.anchor:
            found, size = self.squares.moved(anchor.fixed, theta)
            step = effects - anchor.effects
            before = anchor.products - self.cross @ plain(theta - anchor.fixed.theta)
            after = before - self.gram @ step
            squares = found.squares - step @ (before + after)
            if size + np.square(step) @ self._diagonal <= MOST_CANCELLATION * squares:
                products = found.products - real(step @ self.cross).to(theta.device)
                return GroupResiduals(Residuals(theta, squares, products), effects, after)
        shift = real(self.groupings.designs["location"] @ effects).to(theta.device)
        fixed, weighted = self.squares.summed(theta, shift)
        products = self.groupings.transposed["location"] @ plain(weighted)
        self.anchor[:] = [summed := GroupResiduals(fixed, effects, products)]
        return summed


@dataclass(frozen=True)
class GivenSums(GivenRows):
    """`GivenRows` for a linear mixed model, which needs its rows only for robust covariances."""

    sums: GroupSums

    @cached_property
    def _at(self) -> GroupResiduals:
        return self.sums.at(self.theta, self.effects)

    @cached_property
    def value(self) -> float:
        return self.sums.squares.value(self._at.fixed)

    @cached_property
    def score(self) -> np.ndarray:
        return self._at.products * precision(self._at.fixed)

    def curvature(self, observed: bool = True) -> sparse.csr_array:
        return self.sums.gram * precision(self._at.fixed)

    def expand(self) -> Expansion:
        return self.sums.squares.expand(self._at.fixed)

    def cross(self) -> np.ndarray:
        found = self.sums.cross * precision(self._at.fixed)
        found[:, -1] = 2 * self.score
        return found

    def trace_gradient(
        self, covariance: sparse.csr_array, loaded: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        by_theta = np.zeros(len(self.theta))
        by_theta[-1] = -self.curvature().multiply(covariance).sum()
        return by_theta, 0 * self.effects

    def projected_trace_gradient(self, sensitivity: np.ndarray, covariance: Tensor) -> Tensor:
        sums, (fixed, _, products), device = self.sums, self._at, self.theta.device
        half = real(sensitivity.T @ (sums.cross - sums.gram @ sensitivity / 2)).to(device)
        explained = real(products @ sensitivity).to(device)
        left = Residuals(fixed.theta, fixed.squares, fixed.products - explained)
        return sums.squares.trace_gradient(left, sums.squares.gram - half - half.T, covariance)


def linear_mixed(rows: RowSum, squares: SumsOfSquares, groupings: Groupings) -> MarginalLikelihood:
    """Return the marginal likelihood of rows whose own likelihood is these sums of squares."""
    gram = groupings.cross_products(lambda *_: plain(squares.weights))
    cross = np.zeros((groupings.total, rows.layout.size))
    cross[:, :-1] = groupings.crossed_with(squares.design, squares.weights)
    given = partial(GivenSums.at, rows, groupings, sums=GroupSums(squares, groupings, gram, cross))
    if len(groupings.each) > 1:
        return MarginalLikelihood(rows, groupings, given)
    return OneFactor(rows, groupings, given, rank=[0] if groupings.each[0].size in ORDERS else [])


@dataclass(frozen=True)
class OneFactor(Quadrature):
    """A linear mixed model with one grouping factor, whose exact Hessian is a sum over levels.

    Three nodes would give the same. They are used only for the scores of single levels.
    """

    def value(self, theta: Tensor) -> float:
        return MarginalLikelihood.value(self, theta)

    def gradient(self, theta: Tensor) -> Tensor:
        return self.expand(theta).gradient

    def expand(self, theta: Tensor) -> Expansion:
        if (modes := self.modes(theta)) is None:
            return self._not_finite(theta)
        self.cache.anchor, given, lambdas = modes, modes.given, self.groupings.positions
        at, moves, cross = given.expand(), self.groupings.slopes(modes.u), given.cross()
        gradient, hessian = plain(at.gradient), plain(self.linear_hessian(at))
        gradient[lambdas], cross[:, lambdas] = given.score @ moves, modes.curvature @ moves
        hessian[lambdas] = moves.T @ cross
        hessian[:, lambdas] = hessian[lambdas].T
        # The modes follow theta, and their last untaken step removes the rounding of large groups.
        shared = modes.factor.whiten(self.score_jacobian(modes))
        gradient += modes.factor.whiten(modes.root.T @ given.score - modes.u) @ shared
        hessian -= shared.T @ shared
        slopes, curvatures = self._log_determinant(modes)
        gradient[variances := [*lambdas, -1]] -= slopes
        hessian[np.ix_(variances, variances)] += curvatures
        found = (real(each).to(theta.device) for each in (gradient, hessian))
        return self.expansion(theta, modes.value, *found)

    def _log_determinant(self, modes: Modes) -> tuple[np.ndarray, np.ndarray]:
        """Return the gradient and Hessian of log|M| / 2, in Lambda's entries and log sigma.

        M is I + Lambda' A Lambda. The levels are on the last axis of each stack of blocks.
        """
        grouping, product = self.groupings.each[0], partial(np.einsum, "abg,bcg->acg")
        _, a, b = grouping.places.T
        curvature = diagonal_blocks(modes.curvature, grouping.size).T.copy()
        inverse, flat = modes.factor.inverse_blocks(), (grouping.size**2, -1)
        scaled = grouping.root(plain(modes.theta)).T @ curvature
        shrunk = product(scaled, inverse)
        marginal = curvature - product(shrunk, scaled.transpose(1, 0, 2))

        def sums(left: np.ndarray, right: np.ndarray) -> np.ndarray:
            return (left.reshape(flat) @ right.reshape(flat).T).reshape([grouping.size] * 4)

        hessian, (c, d) = np.empty((len(a) + 1, len(a) + 1)), (a[:, None], b[:, None])
        hessian[:-1, :-1] = sums(marginal, inverse)[a, c, b, d] - sums(shrunk, shrunk)[a, d, c, b]
        hessian[-1, :-1] = hessian[:-1, -1] = -2 * product(shrunk, inverse).sum(2)[a, b]
        hessian[-1, -1] = 2 * (inverse.trace().sum() - np.vdot(inverse, inverse))
        return np.append(shrunk.sum(2)[a, b], inverse.trace().sum() - len(modes.u)), hessian
