"""The interface between a log-likelihood and the optimiser."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import torch
from torch import Tensor

from drift_formula.engine.design.matrix import Columns

if TYPE_CHECKING:
    from drift_formula.engine.row_sum import RowSum


@dataclass(frozen=True)
class Expansion:
    """The second-order Taylor expansion of a log-likelihood about ``theta``.

    The last two matrices may be smaller than ``information``, and then apply to its last rows and
    columns.

    Attributes
    ----------
    information
        The Gauss-Newton or expected (Fisher) information, which stays positive semidefinite far
        from the maximum.
    hessian_correction
        What to add to ``information`` to get the observed information.
    damping
        A positive semidefinite term to add instead, which makes long steps safe.
    """

    theta: Tensor
    value: float
    gradient: Tensor
    information: Tensor
    hessian_correction: Tensor
    damping: Tensor

    def matrix(self, precision: Tensor, observed: bool) -> Tensor:
        """Return the observed or the damped information, plus a diagonal prior precision."""
        matrix, added = (
            self.information.clone(),
            self.hessian_correction if observed else self.damping,
        )
        start = len(matrix) - len(added)
        matrix[start:, start:] += added
        matrix.diagonal().add_(precision)
        return matrix


class Objective:
    """A log-likelihood as a function of the vector ``theta`` of all coefficients.

    ``gradient_error`` bounds the error of an approximate gradient, in standard errors. If it is
    positive, `trace_gradient` is approximate too.
    """

    gradient_error: ClassVar[float] = 0.0

    def value(self, theta: Tensor) -> float:
        raise NotImplementedError

    def expand(self, theta: Tensor) -> Expansion:
        raise NotImplementedError

    def gradient(self, theta: Tensor) -> Tensor:
        return self.expand(theta).gradient

    def trace_gradient(self, at: Expansion, covariance: Tensor) -> Tensor:
        """Return the gradient of tr(covariance @ information) / 2, with the covariance fixed.

        This is the derivative of the log determinant in the Laplace approximation.
        """
        raise NotImplementedError

    def for_covariance(self, at: Expansion) -> Expansion:
        """Return the expansion whose observed information gives the standard errors."""
        return at

    def move(self, theta: Tensor, step: Tensor) -> Tensor:
        """Return theta + step to first order, along a path that keeps the objective quadratic."""
        return theta + step

    def diverging(self, theta: Tensor, step: Tensor) -> Tensor:
        """Return a mask of the coefficients whose step still changes some linear predictor.

        At convergence, these are the coefficients whose estimates are infinite.
        """
        raise NotImplementedError

    def aliasing_matrix(self, theta: Tensor) -> Tensor | None:
        """Return the matrix that shows which columns are aliased, or None if X'X does."""
        return None

    def by_episode(self) -> tuple["Objective", Tensor | None]:
        """Return the likelihood of the episodes into which follow-up is split, and their rows.

        Where nothing is split, these are the objective itself and None.
        """
        return self, None

    def independent(self, theta: Tensor) -> "RowSum":
        """Return a likelihood of independent observations with the same gradient at theta."""
        raise NotImplementedError

    def score_totals(self, theta: Tensor, groups: Columns) -> Tensor:
        """Return the weighted sum of the observations' scores in each group, one row per group."""
        raise NotImplementedError

    def model_based_variance(self, theta: Tensor, groups: Columns) -> Tensor | float:
        """Return the part of the score's covariance that `score_totals` does not capture."""
        return 0.0

    def unit_scores(self, theta: Tensor) -> Tensor:
        """Return a row of scores per independent unit, scaled so that S'S is their covariance."""
        weights = self.independent(theta).weights
        rows = Columns.dummies(torch.arange(len(weights), device=theta.device), len(weights))
        return self.score_totals(theta, rows) / weights.sqrt()[:, None]

    def outer_product(self, theta: Tensor) -> Tensor:
        """Return the sum of the units' outer products of scores: the meat of the sandwich."""
        scores = self.unit_scores(theta)
        return scores.T @ scores
