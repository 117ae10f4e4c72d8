"""What the optimiser knows of a log-likelihood."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import torch
from torch import Tensor

from drift_formula.engine.design.matrix import Columns

if TYPE_CHECKING:
    from drift_formula.engine.row_sum import RowSum


@dataclass(frozen=True)
class Expansion:
    """The log-likelihood to second order about ``theta``.

    ``information`` is the Gauss-Newton or expected form, which stays positive far from the
    maximum. Adding ``excess`` makes it the negative Hessian, and adding ``guard`` makes it safe
    for long steps. Each covers as many of the last parameters as it has rows.
    """

    theta: Tensor
    value: float
    gradient: Tensor
    information: Tensor
    excess: Tensor
    guard: Tensor

    def matrix(self, precision: Tensor, observed: bool) -> Tensor:
        """The observed or the guarded information, with a diagonal prior's."""
        matrix, added = self.information.clone(), self.excess if observed else self.guard
        start = len(matrix) - len(added)
        matrix[start:, start:] += added
        matrix.diagonal().add_(precision)
        return matrix


class Objective:
    """A log-likelihood, as a function of all the parameters.

    With ``slack``, its gradient may be wrong by so many standard errors, and its `trace_gradient`
    is only near that of its information.
    """

    slack: ClassVar[float] = 0.0

    def value(self, theta: Tensor) -> float:
        raise NotImplementedError

    def expand(self, theta: Tensor) -> Expansion:
        raise NotImplementedError

    def gradient(self, theta: Tensor) -> Tensor:
        return self.expand(theta).gradient

    def trace_gradient(self, at: Expansion, covariance: Tensor) -> Tensor:
        """The gradient of tr(covariance information) / 2, with the covariance held fixed."""
        raise NotImplementedError

    def move(self, theta: Tensor, step: Tensor) -> Tensor:
        """theta + step to first order, along a path on which the likelihood is nearly quadratic."""
        return theta + step

    def drifting(self, theta: Tensor, step: Tensor) -> Tensor:
        """The parameters by which a step from theta moves some row's predictor noticeably."""
        raise NotImplementedError

    def variation(self, theta: Tensor) -> Tensor | None:
        """The information that tells which columns are aliased, unless their Gram matrix does."""
        return None

    def independent(self, theta: Tensor) -> "RowSum":
        """Independent rows whose predictors have this objective's gradient at theta."""
        raise NotImplementedError

    def score_totals(self, theta: Tensor, groups: Columns) -> Tensor:
        """The weighted sum of the rows' scores in each of these dummies' groups."""
        raise NotImplementedError

    def beyond_scores(self, theta: Tensor, groups: Columns) -> Tensor | float:
        """The part of the score's covariance that those totals do not show."""
        return 0.0

    def unit_scores(self, theta: Tensor) -> Tensor:
        """The scores of the independent units, such that their products add to a covariance."""
        weights = self.independent(theta).weights
        rows = Columns.dummies(torch.arange(len(weights), device=theta.device), len(weights))
        return self.score_totals(theta, rows) / weights.sqrt()[:, None]

    def outer_product(self, theta: Tensor) -> Tensor:
        """The sum over independent units of each one's score times itself."""
        scores = self.unit_scores(theta)
        return scores.T @ scores
