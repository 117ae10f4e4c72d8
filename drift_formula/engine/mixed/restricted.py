"""Restricted maximum likelihood (REML), for any family.

The variances, and parameters such as a scale, maximise L - log|H| / 2, where L is the marginal
log-likelihood and H the information on the fixed effects. The fixed effects maximise L itself. For
a normal response this is exactly REML, and otherwise the adjusted profile likelihood of Cox and
Reid.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from drift_formula.engine.mixed.fixed_information import FixedInformation
from drift_formula.engine.mixed.marginal import MarginalLikelihood
from drift_formula.engine.mixed.sparse_cholesky import main_part
from drift_formula.engine.objective import Expansion
from drift_formula.engine.optimise.linear_algebra import (
    cholesky,
    inverse,
    restrict,
    solve,
    with_absolute_eigenvalues,
)

_DIFFERENCE = 1e-4  # the step of a finite difference, in standard errors
_MAX_STEPS = 40  # a variance that is still moving after so many has no finite estimate
# The longest step of an entry of Lambda, as a share of the standard deviation of its groups' own
# estimates. Other parameters act through a log or a logit, and move by at most this much.
_RADIUS = 0.7


@dataclass(frozen=True)
class Restricted:
    """The restricted likelihood of a mixed model.

    Attributes
    ----------
    prior
        The prior precision matrix of the coefficients.
    free
        A mask of the coefficients that are estimated and finite.
    dispersions
        A mask of the coefficients that are estimated like variances, such as a scale's.
    integrated
        A mask of the fixed effects that are integrated out for the sake of Lambda. They include
        dispersions that have random effects of their own.
    varied
        The positions of the dispersions in which second derivatives are taken.
    """

    objective: MarginalLikelihood
    prior: Tensor
    free: Tensor
    dispersions: Tensor
    integrated: Tensor
    varied: list[int]

    def adjustment(self, theta: Tensor) -> "Adjustment":
        return Adjustment(self, FixedInformation.at(self.objective, theta))

    def maximise(self, at: Expansion, tolerance: float) -> tuple[Tensor, "Adjustment"] | None:
        """Return the estimate by Newton's method, from the expansion of L at its maximum.

        The adjustment returned is that at the last expansion, whose squared distance from the
        estimate is under ``tolerance``, in standard errors. None means that there is no maximum.
        """
        diagonal, radius, before = self.objective.groupings.diagonal, _RADIUS, 0 * at.theta
        for count in range(_MAX_STEPS):
            adjustment = self.adjustment(at.theta)
            gradient = (at.gradient + adjustment.gradient) * self.free
            sizes, noise = self._sizes(adjustment.information)
            small = (at.theta.abs() < noise / 2)[diagonal] & self.free[diagonal]
            plain_step = count == 0 and not small.any()
            matrix = at.matrix(0 * at.theta, True)
            matrix += 0 if plain_step else adjustment.derivatives(at)[0]
            if not (matrix.isfinite().all() and gradient.isfinite().all()):
                return None
            concave = cholesky(matrix := restrict(matrix, self.free))[1]
            step = solve(cholesky(with_absolute_eigenvalues(matrix))[0], gradient)
            decrement = float(step @ gradient)
            if plain_step:
                # In a balanced design, this step is exact if it is taken in the precision.
                relative = (step / at.theta)[diagonal].nan_to_num().clamp(-0.3, 0.3)
                step[diagonal] = at.theta[diagonal] * ((1 - 2 * relative).rsqrt() - 1)
            longest = float((step.abs() / sizes).max())
            if longest > radius and float(before @ gradient) < 0:
                radius /= 2  # the last step overshot
            theta = self.objective.move(at.theta, before := step / max(longest / radius, 1))
            # At a variance of 0 the gradient always vanishes, even if that is a minimum.
            stuck = small & (matrix.diagonal()[diagonal] < 0) if decrement >= tolerance else small
            if not concave and stuck.any():
                theta[diagonal] = (noise[diagonal] / 2).where(stuck, theta[diagonal])
            elif decrement < tolerance:
                return theta, adjustment
            at = self.objective.expand(theta)
            if not np.isfinite(at.value):
                return None
        return None

    def _sizes(self, information: FixedInformation) -> tuple[Tensor, Tensor]:
        """Return the unit of each coefficient's steps, and the noise in one group's estimate."""
        theta, curvatures = information.theta, main_part(information.curvature).diagonal()
        sizes = torch.full_like(theta, torch.inf).masked_fill(self.dispersions, 1.0)
        noise, variances = torch.zeros_like(theta), information.root.power(2).sum(1)
        for position, row, _ in self.objective.groupings.entries():
            noise[position] = max(curvatures[row].mean(), 1e-12) ** -0.5
            sizes[position] = (noise[position] ** 2 + variances[row.start]).sqrt()
        return sizes, noise


@dataclass(frozen=True)
class Adjustment:
    """The term -log|H| / 2 at one point, and its derivatives."""

    restricted: Restricted
    information: FixedInformation
    matrix: Tensor | None = None

    def _inverse(self, chosen: Tensor) -> Tensor:
        matrix = self.information.matrix if self.matrix is None else self.matrix
        return inverse(cholesky(restrict(matrix + self.restricted.prior, chosen))[0], chosen)

    @cached_property
    def covariance(self) -> Tensor:
        """The covariance of the fixed effects, if the variances were known."""
        return self._inverse(self.restricted.integrated)

    @cached_property
    def _lambda_gradient(self) -> Tensor:
        found = torch.zeros_like(self.information.theta)
        lambdas = self.restricted.objective.groupings.positions
        found[lambdas] = -self.information.lambda_trace_gradient(self.covariance)
        return found

    @cached_property
    def gradient(self) -> Tensor:
        dispersions, integrated = self.restricted.dispersions, self.restricted.integrated
        if not dispersions.any():
            return self._lambda_gradient
        # A parameter's own information would push it to wherever that vanishes.
        overlap = (integrated & dispersions).any()
        covariance = self._inverse(integrated & ~dispersions) if overlap else self.covariance
        by_weights = self.information.weight_trace_gradient(covariance)
        return self._lambda_gradient - by_weights * dispersions

    def derivatives(self, at: Expansion) -> tuple[Tensor, Tensor]:
        """Return the term's negative Hessian, and the derivatives of H.

        Those are in Lambda's entries and then in the ``varied`` dispersions. The expansion of L
        gives the scale of the finite differences.
        """
        information, varied = self.information, self.restricted.varied
        lambdas = self.restricted.objective.groupings.positions.tolist()
        steps = (_DIFFERENCE * at.information.diagonal().clamp(min=1).rsqrt()).tolist()
        hessian, slopes = torch.zeros_like(at.information), [*information.lambda_slopes()]
        for j, slope in zip(lambdas, slopes, strict=True):
            moved = information.moved(j, steps[j])
            near = Adjustment(self.restricted, moved, information.matrix + steps[j] * slope)
            hessian[:, j] = (self._lambda_gradient - near._lambda_gradient) / steps[j]
        for j in varied:
            near = replace(self, information=information.moved(j, steps[j]))
            hessian[:, j] = (self.gradient - near.gradient) / steps[j]
            slopes.append((near.information.matrix - information.matrix) / steps[j])
        # Symmetry gives the entries that were found in one triangle only.
        return (hessian + hessian.T) / (1 + ((hessian != 0) & (hessian.T != 0))), torch.stack(
            slopes
        )
