"""The information on the fixed effects of a mixed model, as a function of its variances.

For a normal response it is H = X' inv(Cov(y)) X. For any other, the observations' weights are held
at their values at the conditional modes, as in a working linear model. REML needs the derivatives
of log|H|, and Satterthwaite's approximation those of inv(H).
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy import sparse
from torch import Tensor

from drift_formula.engine.device import plain, real
from drift_formula.engine.mixed.given_effects import GivenEffects
from drift_formula.engine.mixed.sparse_cholesky import LessLowRank, SparseCholesky

if TYPE_CHECKING:
    from drift_formula.engine.mixed.marginal import MarginalLikelihood

# After a move of 1e-4 standard errors, each round of iterative refinement gains four digits.
_REFINEMENTS = 3
# A factorisation with pooled risk sets gains two a round, and finite differences need ten.
_POOLED_REFINEMENTS = 6


def explained(
    root: sparse.csr_array, curvature: Any, cross: np.ndarray, sensitivity: np.ndarray
) -> np.ndarray:
    """Return the information on theta that the random effects take away.

    In this form, an error in the ``sensitivity`` enters only by its square.
    """
    moves = root @ sensitivity
    half = moves.T @ (cross - curvature @ moves / 2) - sensitivity.T @ sensitivity / 2
    return half + half.T


@dataclass(frozen=True)
class FixedInformation:
    """The information H at one theta, with the random effects projected out.

    Attributes
    ----------
    root, curvature, cross
        Lambda, the information A of the random effects, and their information with theta.
    factor
        The factorisation of I + Lambda' A Lambda, here or at a point nearby.
    sensitivity
        The regression of the fixed effects' columns on those of u, which is -du/dtheta.
    """

    objective: "MarginalLikelihood"
    theta: Tensor
    given: GivenEffects
    root: sparse.csr_array
    curvature: Any
    cross: np.ndarray
    factor: SparseCholesky
    sensitivity: np.ndarray

    @classmethod
    def at(cls, objective: "MarginalLikelihood", theta: Tensor) -> "FixedInformation":
        modes = objective.final_modes(theta)
        sensitivity = modes.factor.solve(modes.root.T @ (cross := modes.given.cross()))
        known = modes.given, modes.root, modes.curvature, cross, modes.factor, sensitivity
        found = cls(objective, modes.theta, *known)
        pooled = isinstance(modes.curvature, LessLowRank)
        return found._refined(_POOLED_REFINEMENTS) if pooled else found

    def moved(self, position: int, step: float) -> "FixedInformation":
        """Return the information after a small step in one coefficient, without factorising."""
        theta, groupings = self.theta.clone(), self.objective.groupings
        theta[position] += step
        if position in groupings.positions:
            found = replace(self, theta=theta, root=groupings.root(plain(theta)))
        else:
            given = self.objective.given(theta)(self.given.effects)
            found = replace(
                self, theta=theta, given=given, curvature=given.curvature(), cross=given.cross()
            )
        return found._refined(_REFINEMENTS)

    def _refined(self, rounds: int) -> "FixedInformation":
        found = self
        for _ in range(rounds):
            change = self.factor.solve(found.root.T @ found.residual - found.sensitivity)
            found = replace(found, sensitivity=found.sensitivity + change)
        return found

    @cached_property
    def residual(self) -> np.ndarray:
        """The marginal information between the random effects and theta, Z' inv(Cov(y)) X."""
        return self.cross - self.curvature @ (self.root @ self.sensitivity)

    @cached_property
    def matrix(self) -> Tensor:
        """H itself. The rows and columns of Lambda's entries are 0."""
        shared = explained(self.root, self.curvature, self.cross, self.sensitivity)
        return self.objective.linear_hessian(self.given.expand()) - self._tensor(shared)

    def lambda_slopes(self) -> Tensor:
        """Return the derivative of H in each entry of Lambda."""
        entries = self.objective.groupings.entries()
        half = [self.residual[row].T @ self.sensitivity[column] for _, row, column in entries]
        return -self._tensor(np.array([each + each.T for each in half]))

    def lambda_trace_gradient(self, covariance: Tensor) -> Tensor:
        """Return the gradient of tr(covariance @ H) / 2 in the entries of Lambda."""
        left, entries = self.residual @ plain(covariance), self.objective.groupings.entries()
        return self.theta.new_tensor(
            [-np.vdot(left[row], self.sensitivity[column]) for _, row, column in entries]
        )

    def weight_trace_gradient(self, covariance: Tensor) -> Tensor:
        """Return the gradient of tr(covariance @ H) / 2 through the observations' weights."""
        return self.given.projected_trace_gradient(self.root @ self.sensitivity, covariance)

    def between_groups(self, effects: np.ndarray, covariance: Tensor) -> np.ndarray:
        """Return Z' P Z, the information on some random effects if they were made fixed ones.

        ``covariance`` is that of the fixed effects.
        """
        columns = self.curvature @ (np.arange(len(self.cross))[:, None] == effects).astype(float)
        shared, residual = self.factor.whiten(self.root.T @ columns), self.residual[effects]
        return columns[effects] - shared.T @ shared - residual @ plain(covariance) @ residual.T

    def _tensor(self, values: np.ndarray) -> Tensor:
        return real(values).to(self.theta.device)
