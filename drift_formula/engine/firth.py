"""Firth's penalised log-likelihood: l(theta) + log|I(theta)| / 2, where I is the information.

The penalty is the log of Jeffreys' prior. It goes to minus infinity with any coefficient, so the
maximum is finite even for separated data. See Firth, "Bias reduction of maximum likelihood
estimates" (1993).
"""

import math
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from drift_formula.engine.objective import Expansion, Objective
from drift_formula.engine.optimise.linear_algebra import TINY, inverse, restrict


@dataclass
class _Secant:
    """The penalty's negative Hessian, learnt from its gradients by symmetric rank-one updates.

    The exact one would cost as much as a gradient for each coefficient.
    """

    matrix: Tensor | None = None
    theta: Tensor | None = None
    slopes: Tensor | None = None

    def updated(self, theta: Tensor, slopes: Tensor, information: Tensor) -> Tensor:
        if self.matrix is None or self.theta is None or self.slopes is None:
            self.matrix = torch.zeros_like(information)
        elif (step := theta - self.theta) @ information @ step > 1:
            # Over more than a standard error, the curvature is no longer the same.
            self.matrix = torch.zeros_like(information)
        else:
            residual = self.slopes - slopes - self.matrix @ step
            if (along := residual @ step).abs() > 0.01 * residual.norm() * step.norm():
                self.matrix = self.matrix + torch.outer(residual, residual / along)
        self.theta, self.slopes = theta, slopes
        return self.matrix


@dataclass(frozen=True)
class Firth(Objective):
    """A log-likelihood plus half the log determinant of an information.

    Attributes
    ----------
    likelihood
    fixed_effects
        The objective whose information is used: ``likelihood`` without any random effects.
    reduced
        A mask of the coefficients in the determinant. One that has a prior needs no other.
    nuisance, anchor
        A mask of the coefficients, such as those of a scale, at whose values in ``anchor`` the
        information is evaluated. The penalty would otherwise bias a scale towards 0.
    """

    likelihood: Objective
    fixed_effects: Objective
    reduced: Tensor
    nuisance: Tensor
    anchor: Tensor
    _last: list[Expansion] = field(default_factory=list)
    _secant: _Secant = field(default_factory=_Secant)

    @property
    def gradient_error(self) -> float:  # type: ignore[override]
        """The likelihood's own, but positive because `trace_gradient` is approximate."""
        return max(self.likelihood.gradient_error, TINY)

    def _information(self, theta: Tensor) -> Expansion:
        """Return the expansion that has the information, reusing that of the last trial point."""
        theta = self.anchor.where(self.nuisance, theta)
        if self._last and (last := self._last.pop()).theta.equal(theta):
            return last
        return self.fixed_effects.expand(theta)

    def _penalty(self, at: Expansion) -> tuple[float, Tensor]:
        """Return half the log determinant, and the Cholesky factor that gives it."""
        factor, failed = torch.linalg.cholesky_ex(restrict(at.information.clone(), self.reduced))
        return -math.inf if failed else float(factor.diagonal().log().sum()), factor

    def _is_likelihood(self, at: Expansion, theta: Tensor) -> bool:
        return self.fixed_effects is self.likelihood and at.theta.equal(theta)

    def value(self, theta: Tensor) -> float:
        self._last[:] = [at := self._information(theta)]
        value = at.value if self._is_likelihood(at, theta) else self.likelihood.value(theta)
        return value + self._penalty(at)[0]

    def expand(self, theta: Tensor) -> Expansion:
        penalty, factor = self._penalty(fixed := self._information(theta))
        at = fixed if self._is_likelihood(fixed, theta) else self.likelihood.expand(theta)
        if not math.isfinite(penalty):
            return replace(at, value=-math.inf)
        slopes = self.fixed_effects.trace_gradient(fixed, inverse(factor, self.reduced))
        slopes = slopes.masked_fill(self.nuisance, 0.0)
        padding = len(theta) - len(at.hessian_correction)
        correction = torch.nn.functional.pad(at.hessian_correction, (padding, 0, padding, 0))
        correction += self._secant.updated(theta, slopes, at.information)
        value, gradient = at.value + penalty, at.gradient + slopes
        return Expansion(theta, value, gradient, at.information, correction, at.damping)

    def for_covariance(self, at: Expansion) -> Expansion:
        """Leave out the penalty's curvature. Without nuisance parameters, use the information."""
        if not self.nuisance.any():
            return replace(at, hessian_correction=at.damping[:0, :0])
        return replace(at, hessian_correction=self.likelihood.expand(at.theta).hessian_correction)

    def trace_gradient(self, at: Expansion, covariance: Tensor) -> Tensor:
        """Return the gradient in the nuisance parameters alone.

        The rest would need the penalty's exact Hessian. So smoothing parameters are chosen with the
        information held at its current value, as in penalised quasi-likelihood.
        """
        if not self.nuisance.any():
            return torch.zeros_like(at.theta)
        return self.likelihood.trace_gradient(at, covariance) * self.nuisance

    def move(self, theta: Tensor, step: Tensor) -> Tensor:
        return self.likelihood.move(theta, step)

    def diverging(self, theta: Tensor, step: Tensor) -> Tensor:
        return self.likelihood.diverging(theta, step)
