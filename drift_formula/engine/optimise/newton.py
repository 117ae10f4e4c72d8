"""Penalised Newton iterations, which find the posterior mode for fixed smoothing parameters."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from drift_formula.engine.objective import Expansion, Objective
from drift_formula.engine.optimise.constraints import project_onto_cone
from drift_formula.engine.optimise.linear_algebra import cholesky_in_place, inverse, restrict, solve
from drift_formula.engine.optimise.penalty import Penalties

MAX_STEPS = 200
HIDDEN_GAIN = 1e-2  # a gain in log-likelihood that rounding in the sum over rows can hide
# The longest step in a quantity that acts through an exponential, such as a log scale or a log
# smoothing parameter. The curvature changes by a factor e over a step of about 1.
MAX_LOG_STEP = 3.0
# A step this many times a coefficient's size is numerical error: under separation, steps are only
# a small fraction of it.
_MAX_RELATIVE_STEP = 5.0
# In standard errors. So short a step moves a linear predictor only where the likelihood is flat.
_PROBE_LENGTH = 1e-3
# A step that gains less than this share of the log-likelihood moves the average row by about a
# tenth of its standard deviation, over which the log-likelihood is nearly quadratic.
_SURE = 0.01
_FEW_COEFFICIENTS = 1000  # with more, two expansions at once would raise the peak of memory


@dataclass(frozen=True)
class Mode:
    """An approximate posterior mode, which lies one Newton ``step`` from the point ``at``.

    Attributes
    ----------
    factor
        The Cholesky factor of the penalised information that gave the step.
    decrement
        The squared Newton decrement, ``step @ gradient``: the squared length of the step in
        standard errors.
    failure
        Why the iterations did not converge, or an empty string.
    levenberg
        None if the step used the observed information. Otherwise it used the damped information
        plus this diagonal, as in the Levenberg-Marquardt method.
    binding
        A mask of the active inequality constraints.
    untaken
        A last step that was rejected because rounding error hid its gain.
    """

    at: Expansion
    factor: Tensor
    step: Tensor
    decrement: float
    failure: str = ""
    levenberg: Tensor | None = None
    binding: Tensor | None = None
    untaken: Tensor | None = None

    def diverging(self, objective: Objective) -> Tensor:
        """Return a mask of diverging coefficients, whose steps stay long as the gain vanishes."""
        return objective.diverging(self.at.theta, self.direction)

    @property
    def direction(self) -> Tensor:
        return self.step if self.untaken is None else self.untaken


@dataclass
class Newton:
    """Newton's method with a line search, for the objective plus its fixed log priors.

    Attributes
    ----------
    on_progress
        Called at each evaluation of the derivatives, which ``steps`` counts.
    anchor, ridge
        A ridge penalty of this precision shrinks all coefficients towards ``anchor``.
    linear_term
        The coefficients of a linear term that is added to the objective.
    constrained
        Whether steps obey the inequality constraints of ``penalties``.
    """

    objective: Objective
    penalties: Penalties
    on_progress: Callable[[], object]
    anchor: Tensor
    ridge: float = 0.0
    steps: int = 0
    linear_term: Tensor | float = 0.0
    constrained: bool = False

    @cached_property
    def _has_fixed_prior(self) -> bool:
        return bool(self.penalties.fixed.any())

    def _prior(self, theta: Tensor) -> tuple[float, Tensor | float]:
        """Return the log density of the fixed priors, and its gradient."""
        if not (self.ridge or isinstance(self.linear_term, Tensor) or self._has_fixed_prior):
            return 0.0, 0.0
        outer, displacement = self.penalties.outer, theta - self.anchor
        penalty_gradient, gradient = self.penalties.fixed @ theta[outer], -self.ridge * displacement
        value = float(gradient @ displacement - penalty_gradient @ theta[outer]) / 2
        gradient[outer] -= penalty_gradient
        return value + float((self.linear_term * displacement).sum()), gradient + self.linear_term

    def expand(self, theta: Tensor) -> Expansion:
        self.on_progress()
        self.steps += 1
        at, (value, gradient) = self.objective.expand(theta), self._prior(theta)
        if self.ridge or self._has_fixed_prior:
            self.penalties.add_fixed(at.information).diagonal().add_(self.ridge)
        return replace(at, value=at.value + value, gradient=at.gradient + gradient)

    def find_mode(
        self, at: Expansion, precision: Tensor, free: Tensor, tolerance: float, max_steps: int = 0
    ) -> Mode:
        """Maximise over the ``free`` coefficients until the decrement is below ``tolerance``.

        ``precision`` is the diagonal penalty, and ``max_steps`` defaults to `MAX_STEPS`.
        """
        max_steps, taken = max_steps or MAX_STEPS, 0
        while True:
            if not (math.isfinite(at.value) and at.information.sum().isfinite()):
                unknown = torch.full_like(at.information, math.nan)
                return Mode(at, unknown, 0 * unknown[0], math.inf, "the likelihood is not finite")
            gradient = (at.gradient - precision * at.theta) * free
            mode = newton_step(at, precision, gradient, free, self.penalties.step_limited)
            mode = self.within_constraints(mode, gradient, free) if self.constrained else mode
            if mode.decrement < tolerance:
                return mode
            if (taken := taken + 1) == max_steps:
                failure = f"the coefficients were still moving after {max_steps} Newton steps"
                return replace(mode, failure=failure)
            mode = (
                mode if self.constrained else _without_huge_steps(mode, precision, gradient, free)
            )
            length, reached = self._line_search(mode, precision)
            if not length:
                hidden = mode.decrement < HIDDEN_GAIN
                failure = "" if hidden else "the line search found no better point"
                untaken = mode.step * min(_PROBE_LENGTH / mode.decrement**0.5, 1)
                return replace(
                    mode, step=0 * mode.step, decrement=0.0, failure=failure, untaken=untaken
                )
            theta = self.objective.move(at.theta, mode.step * length)
            del at, mode  # each holds a matrix, which may be large
            at = reached or self.expand(theta)

    def within_constraints(self, mode: Mode, gradient: Tensor, free: Tensor) -> Mode:
        """Return the step that maximises the same quadratic model subject to the constraints."""
        theta, covariance = mode.at.theta, inverse(mode.factor, free)
        end, binding = project_onto_cone(
            self.penalties.constraints, covariance, (theta + mode.step)[None]
        )
        step = end[0] - theta
        return replace(mode, step=step, decrement=float(step @ gradient), binding=binding[0])

    def _line_search(self, mode: Mode, precision: Tensor) -> tuple[float, Expansion | None]:
        """Return a step length that meets the Armijo condition, by backtracking, or 0 if none.

        Where a full step is all but certain, it is judged by its expansion, which is returned too.
        """
        small = len(mode.step) <= _FEW_COEFFICIENTS and not self.objective.gradient_error
        sure = small and mode.levenberg is None and mode.decrement < _SURE * abs(mode.at.value)
        current, length = mode.at.value - float(precision @ mode.at.theta.square()) / 2, 1.0
        for _ in range(40):
            moved = self.objective.move(mode.at.theta, mode.step * length)
            reached = self.expand(moved) if sure and length == 1 else None
            value = (
                reached.value if reached else self.objective.value(moved) + self._prior(moved)[0]
            )
            gain = value - float(precision @ moved.square()) / 2 - current
            predicted = length * mode.decrement
            allowance = (
                1e-13 * abs(current) + self.objective.gradient_error * length * mode.decrement**0.5
            )
            if math.isfinite(gain) and gain >= 0.2 * predicted - allowance:
                return length, reached
            if self.objective.gradient_error and length < 0.01 and predicted < 1e-4:
                break  # the gradient's error is larger than the gradient
            # Maximise the interpolating parabola, but shrink by at most a factor of 4.
            length *= max(predicted / (2 * (predicted - gain)) if math.isfinite(gain) else 0, 0.25)
            if length < 0.01 and length * mode.decrement < 5e-13 * abs(current):
                break  # shorter steps would pass on rounding error alone
        return 0.0, None


def _without_huge_steps(mode: Mode, precision: Tensor, gradient: Tensor, free: Tensor) -> Mode:
    """Return the step without its huge components, if that keeps over half of its gain.

    Where the likelihood is flat, a tiny error in the information gives a huge step, after which the
    linear predictors have no significant digits left.
    """
    huge = mode.step.abs() > _MAX_RELATIVE_STEP * (1 + mode.at.theta.abs())
    if not huge.any():
        return mode
    held = solve_step(mode.at, precision, gradient * ~huge, free & ~huge, mode.levenberg)[0]
    return (
        replace(mode, step=held.step, decrement=held.decrement)
        if 2 * held.decrement > mode.decrement
        else mode
    )


def solve_step(
    at: Expansion, precision: Tensor, gradient: Tensor, free: Tensor, levenberg: Tensor | None
) -> tuple[Mode, bool]:
    """Return the Newton step, and whether its matrix is positive definite.

    The matrix is the observed information if ``levenberg`` is None, and the damped one otherwise.
    """
    diagonal = precision if levenberg is None else precision + levenberg
    factor, definite = cholesky_in_place(
        lambda: restrict(at.matrix(diagonal, levenberg is None), free)
    )
    step = solve(factor, gradient)
    return Mode(at, factor, step, float(step @ gradient), levenberg=levenberg), definite


def newton_step(
    at: Expansion, precision: Tensor, gradient: Tensor, free: Tensor, limited: Tensor
) -> Mode:
    """Return a Newton step near the maximum, and a damped Fisher scoring step elsewhere.

    The damping keeps the steps of the ``limited`` coefficients to about `MAX_LOG_STEP`.
    """
    exact, definite = solve_step(at, precision, gradient, free, None)
    short = not (exact.step * limited).abs().gt(MAX_LOG_STEP).any()
    # Most posterior mass lies within a decrement of about the number of coefficients.
    if short and ((definite and exact.decrement < len(gradient)) or not len(at.hessian_correction)):
        return exact
    del exact
    return solve_step(at, precision, gradient, free, limited * gradient.abs() / MAX_LOG_STEP)[0]
