"""The posterior mode for given smoothing parameters, by Newton's method."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from drift_formula.engine.objective import Expansion, Objective
from drift_formula.engine.optimise.linear_algebra import factored, inverse, restrict, solve
from drift_formula.engine.optimise.monotone import onto_cone
from drift_formula.engine.optimise.penalty import Penalties

MAX_STEPS = 200
LONGEST = 3.0  # step in an outer coefficient, which acts through an exponential
_LEAP = 5.0  # times a parameter's size: a step towards infinity is a small part of it
_SLIGHT = 1e-3  # standard errors: so short a step moves a row only where the likelihood is flat


@dataclass(frozen=True)
class Mode:
    """The mode lies a ``step`` from the point ``at``.

    ``decrement`` is the step's squared length in standard errors, and ``factor`` the Cholesky
    factor of the matrix that gave it: the observed information, or the guarded one plus a diagonal
    ``damping``. ``failure`` says why the steps stopped short, or is empty. ``binding`` marks the
    constraints that held the step back, and ``untaken`` is a step whose gain rounding has hidden.
    """

    at: Expansion
    factor: Tensor
    step: Tensor
    decrement: float
    failure: str = ""
    damping: Tensor | None = None
    binding: Tensor | None = None
    untaken: Tensor | None = None

    def drifting(self, objective: Objective) -> Tensor:
        """Towards infinity the steps stay long while the gain vanishes."""
        return objective.drifting(self.at.theta, self.heading)

    @property
    def heading(self) -> Tensor:
        return self.step if self.untaken is None else self.untaken


@dataclass
class Newton:
    """The objective under the fixed priors. ``ridge`` ties all parameters to ``anchor``, and
    ``tilt`` is a constant added to the gradient. ``constrained`` steps keep to the constraints."""

    objective: Objective
    penalties: Penalties
    tick: Callable[[], object]
    anchor: Tensor
    ridge: float = 0.0
    steps: int = 0
    tilt: Tensor | float = 0.0
    constrained: bool = False

    def _prior(self, theta: Tensor) -> tuple[float, Tensor]:
        """The fixed priors' log density and its gradient."""
        outer, away = self.penalties.outer, theta - self.anchor
        pull, gradient = self.penalties.fixed @ theta[outer], -self.ridge * away
        value = float(gradient @ away - pull @ theta[outer]) / 2
        gradient[outer] -= pull
        return value + float((self.tilt * away).sum()), gradient + self.tilt

    def expand(self, theta: Tensor) -> Expansion:
        self.tick()
        self.steps += 1
        at, (value, gradient) = self.objective.expand(theta), self._prior(theta)
        self.penalties.add_fixed(at.information).diagonal().add_(self.ridge)
        return replace(at, value=at.value + value, gradient=at.gradient + gradient)

    def find_mode(
        self, at: Expansion, precision: Tensor, free: Tensor, tolerance: float, most: int = 0
    ) -> Mode:
        """Move the ``free`` parameters until the decrement is within ``tolerance``."""
        most, taken = most or MAX_STEPS, 0
        while True:
            if not (math.isfinite(at.value) and at.information.sum().isfinite()):
                unknown = torch.full_like(at.information, math.nan)
                return Mode(at, unknown, 0 * unknown[0], math.inf, "the likelihood is not finite")
            gradient = (at.gradient - precision * at.theta) * free
            mode = newton_step(at, precision, gradient, free, self.penalties.outer)
            mode = self.within_constraints(mode, gradient, free) if self.constrained else mode
            if mode.decrement < tolerance:
                return mode
            if (taken := taken + 1) == most:
                return replace(mode, failure=f"it was still moving after {most} Newton steps")
            mode = mode if self.constrained else _without_leaps(mode, precision, gradient, free)
            if not (length := self._line_search(mode, precision)):
                # Rounding in the sum over rows can hide so small a gain.
                failure = "" if mode.decrement < 1e-2 else "no step improves the likelihood"
                untaken = mode.step * min(_SLIGHT / mode.decrement**0.5, 1)
                return replace(
                    mode, step=0 * mode.step, decrement=0.0, failure=failure, untaken=untaken
                )
            theta = self.objective.move(at.theta, mode.step * length)
            del at, mode  # each holds a matrix, which may be large
            at = self.expand(theta)

    def within_constraints(self, mode: Mode, gradient: Tensor, free: Tensor) -> Mode:
        """The step to the best point of the same quadratic model that the constraints allow."""
        theta, covariance = mode.at.theta, inverse(mode.factor, free)
        end, binding = onto_cone(self.penalties.constraints, covariance, (theta + mode.step)[None])
        step = end[0] - theta
        return replace(mode, step=step, decrement=float(step @ gradient), binding=binding[0])

    def _line_search(self, mode: Mode, precision: Tensor) -> float:
        """A step length that gains a fair share of what the quadratic model promises, or 0."""
        current, length = mode.at.value - float(precision @ mode.at.theta.square()) / 2, 1.0
        for _ in range(40):
            moved = self.objective.move(mode.at.theta, mode.step * length)
            prior = self._prior(moved)[0] - float(precision @ moved.square()) / 2
            gain, promise = self.objective.value(moved) + prior - current, length * mode.decrement
            doubt = 1e-13 * abs(current) + self.objective.slack * length * mode.decrement**0.5
            if math.isfinite(gain) and gain >= 0.2 * promise - doubt:
                return length
            if self.objective.slack and length < 0.01 and promise < 1e-4:
                break  # an inexact gradient points nowhere
            # The top of the parabola through what is known, within safe bounds.
            length *= max(promise / (2 * (promise - gain)) if math.isfinite(gain) else 0, 0.25)
            if length < 0.01 and length * mode.decrement < 5e-13 * abs(current):
                break  # rounding alone would let it pass, step after step
        return 0.0


def _without_leaps(mode: Mode, precision: Tensor, gradient: Tensor, free: Tensor) -> Mode:
    """The step with the parameters held that would leap far, if most of its gain is kept.

    Where the likelihood is flat, the least error in the information gives a leap, after which the
    predictors have no digits left.
    """
    leaping = mode.step.abs() > _LEAP * (1 + mode.at.theta.abs())
    if not leaping.any():
        return mode
    held = step_by(mode.at, precision, gradient * ~leaping, free & ~leaping, mode.damping)[0]
    return (
        replace(mode, step=held.step, decrement=held.decrement)
        if 2 * held.decrement > mode.decrement
        else mode
    )


def step_by(
    at: Expansion, precision: Tensor, gradient: Tensor, free: Tensor, damping: Tensor | None
) -> tuple[Mode, bool]:
    """Newton's step, and whether its matrix is positive definite."""
    diagonal = precision if damping is None else precision + damping
    factor, definite = factored(lambda: restrict(at.matrix(diagonal, damping is None), free))
    step = solve(factor, gradient)
    return Mode(at, factor, step, float(step @ gradient), damping=damping), definite


def newton_step(
    at: Expansion, precision: Tensor, gradient: Tensor, free: Tensor, outer: Tensor
) -> Mode:
    """By the observed information near a maximum, and by the guarded one elsewhere."""
    exact, definite = step_by(at, precision, gradient, free, None)
    definite = definite and not (exact.step * outer).abs().gt(LONGEST).any()
    # The posterior's bulk lies within a decrement of about the number of parameters.
    if (definite and exact.decrement < len(gradient)) or not len(at.excess):
        return exact
    del exact
    return step_by(at, precision, gradient, free, outer * gradient.abs() / LONGEST)[0]
