"""The log-likelihood of a normal response with one unknown variance, from cross-products.

It depends on the rows only through X'WX, X'Wy and y'Wy, so a Newton step needs no pass over them.
The residual sum of squares is expanded about coefficients close to the current ones, and not about
0, so that it keeps its digits however well the model fits.
"""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from drift_formula.engine.design.matrix import DesignMatrix
from drift_formula.engine.objective import Expansion

# If the terms of an expansion exceed their sum by more than this, two digits are lost, and the
# residuals are computed afresh. The line search needs thirteen of the sixteen.
MOST_CANCELLATION = 100.0


class Residuals(NamedTuple):
    """The weighted sum of squared residuals at ``theta``, and their products with each column."""

    theta: Tensor
    squares: float
    products: Tensor


@dataclass(frozen=True)
class SumsOfSquares:
    """A weighted least-squares problem, whose coefficients are followed in theta by log sigma.

    Attributes
    ----------
    response, weights
        These allow for the offsets of the location and of log sigma.
    count
        The number of observations, by their frequency weights.
    constant
        The log-likelihood if all residuals and log sigma were 0.
    """

    design: DesignMatrix
    response: Tensor
    weights: Tensor
    count: float
    constant: float
    anchor: list[Residuals] = field(default_factory=list)

    @cached_property
    def gram(self) -> Tensor:
        """X'WX, with a last row and column of zeros for log sigma."""
        return torch.nn.functional.pad(self.design.cross(self.design, self.weights), (0, 1, 0, 1))

    def summed(self, theta: Tensor, shift: Tensor | float = 0.0) -> tuple[Residuals, Tensor]:
        """Return the sums by a pass over the rows, and the weighted residuals.

        ``shift`` is added to the location.
        """
        errors = self.response - self.design.times(theta[:-1]).add_(shift)
        weighted = errors * self.weights
        products = torch.nn.functional.pad(self.design.transposed_times(weighted), (0, 1))
        return Residuals(theta.clone(), float(errors @ weighted), products), weighted

    def moved(self, anchor: Residuals, theta: Tensor) -> tuple[Residuals, float]:
        """Return the sums at theta from those at the anchor, and the size of what has cancelled."""
        step = theta - anchor.theta
        products = torch.addmv(anchor.products, self.gram, step, alpha=-1)
        squares = anchor.squares - float(step @ (anchor.products + products))
        size = anchor.squares + float(step.square() @ self.gram.diagonal())
        return Residuals(theta, squares, products), size

    def at(self, theta: Tensor) -> Residuals:
        # A value alone is cheaper than X'WX.
        if self.anchor and "gram" in vars(self):
            found, size = self.moved(self.anchor[0], theta)
            if size <= MOST_CANCELLATION * found.squares:
                return found
        self.anchor[:] = [found := self.summed(theta)[0]]
        return found

    def value(self, at: Residuals) -> float:
        return self.constant - self.count * float(at.theta[-1]) - precision(at) * at.squares / 2

    def expand(self, at: Residuals) -> Expansion:
        gradient, squares = at.products * (weight := precision(at)), weight * at.squares
        information, correction = self.gram * weight, torch.zeros_like(self.gram)
        gradient[-1] = squares - self.count
        for matrix in information, correction:
            matrix[-1] = matrix[:, -1] = gradient
        information[-1, -1] = squares + self.count
        return Expansion(
            at.theta, self.value(at), gradient, information, correction, correction[:0, :0]
        )

    @staticmethod
    def trace_gradient(at: Residuals, gram: Tensor, covariance: Tensor) -> Tensor:
        """Return `Objective.trace_gradient`, for columns with these products."""
        with_scale = covariance[-1]
        found = torch.addmv(at.products * with_scale[-1], gram, with_scale)
        found[-1] += (
            (covariance * gram).sum() + 2 * with_scale @ at.products + with_scale[-1] * at.squares
        )
        return found * -precision(at)


def precision(at: Residuals) -> float:
    """Return 1 / sigma^2, which is infinite where that overflows."""
    return float((-2 * at.theta[-1]).exp())
