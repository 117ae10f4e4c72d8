"""Penalised Newton, with the penalty strengths tuned between steps."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from drift_formula.engine.objective import Problem
from drift_formula.engine.penalty import SETTLED, Penalties, cholesky, inverse_root, solve
from drift_formula.families.censored_likelihood import Predictors
from drift_formula.records import record

MAX_STEPS = 200
TUNED_STEPS = 80  # after these the strengths are held, so that the steps can converge
PILOT_ROWS = 12_000


@record("estimate")
@dataclass(frozen=True)
class Estimate:
    """``covariance`` is the inverse penalised information, given the ``strengths``.

    ``active`` is False for aliased parameters, which stay 0. ``escaping`` marks those whose
    optimum is at infinity. ``failure`` says why the steps stopped short, or is empty. The
    unpenalised ``information`` is dropped once the terms have been tested.
    """

    theta: Tensor
    covariance: Tensor
    penalties: Penalties
    smoothing: Tensor
    active: Tensor
    separated: Tensor
    steps: int
    failure: str
    information: Tensor | None = None

    @property
    def precision(self) -> Tensor:
        return self.smoothing @ self.penalties.shapes

    @property
    def edf(self) -> Tensor:
        """Effective degrees of freedom of each parameter."""
        return (1 - self.covariance.diagonal() * self.precision).clamp(0, 1) * self.active

    def cpu(self) -> "Estimate":
        tensors = {name: v.cpu() for name, v in vars(self).items() if isinstance(v, Tensor)}
        return replace(self, penalties=self.penalties.to(torch.device("cpu")), **tensors)  # type: ignore[arg-type]


@dataclass(frozen=True)
class Start:
    """Where the steps begin. A NaN strength is chosen from the first information."""

    theta: Tensor
    smoothing: Tensor
    active: Tensor


def maximise(
    problem: Problem,
    penalties: Penalties,
    start: Start,
    tick: Callable[[], object] = lambda: None,
    tolerance: float | None = None,
    ridge: float = 0.0,
) -> Estimate:
    """Maximise the penalised likelihood and its Laplace evidence.

    ``tolerance`` bounds the Newton decrement, which is the squared length of the remaining step in
    standard errors. ``ridge`` ties the parameters loosely to their start.
    """
    theta, smoothing, active = start.theta, start.smoothing, start.active
    location, flow = problem.span("location"), problem.span("flow")
    smooth = bool(penalties.shapes[:, : flow.start].any())
    restricted = bool(penalties.shapes[:, location].any())
    rough = tolerance is not None
    tolerance = tolerance or (1e-3 if smooth else 1e-5 if len(penalties) else 1e-8)
    rounds = 8 if len(theta) < 300 else 4 if len(theta) < 1000 else 1
    restriction: Predictors = {}
    separated = torch.zeros_like(active)
    failure = f"it was still moving after {MAX_STEPS} Newton steps"
    decrement, length, close = math.inf, 1.0, False

    for steps in range(1, MAX_STEPS + 1):
        tick()
        # The observed information converges faster, but is reliable only near the optimum.
        observed = close and "scale" in problem.designs and not smooth
        value, gradient, information = problem.derivatives(theta, restriction, observed)
        if not (math.isfinite(value) and information.isfinite().all()):
            failure = "the likelihood is not finite"
            factor = torch.diag(torch.full_like(theta, math.nan))
            smoothing = smoothing.nan_to_num(1.0)
            break
        gradient, information = _restrict(gradient, information, active)
        gradient -= ridge * (theta - start.theta)
        information.diagonal().add_(ridge)
        if steps == 1:
            smoothing = torch.where(smoothing.isnan(), penalties.initial(information), smoothing)
        trusted = length > 0.4 and (steps > 1 or not start.smoothing.isnan().all())
        tuned = rounds if steps <= TUNED_STEPS and (trusted or steps > 10) else 0
        smoothing, factor, slope = penalties.tune(smoothing, theta, gradient, information, tuned)
        precision = smoothing @ penalties.shapes
        step = solve(factor, gradient - precision * theta)
        decrement = float(step @ (gradient - precision * theta))
        settled = not len(penalties) or steps > TUNED_STEPS or (tuned and slope < 2 * SETTLED)

        if rough and decrement < tolerance and tuned:
            theta, failure = problem.move(theta, step), ""
            break
        if (
            decrement < tolerance
            and settled
            and (close or smooth or "scale" not in problem.designs)
        ):
            separated = _separated(problem, theta, step) & (precision == 0)
            # Towards infinity the steps stay long while the gain vanishes.
            if not separated.any() or decrement < 1e-9:
                theta, failure = problem.move(theta, step), ""
                break
        close = decrement < 1

        current = value - 0.5 * float(precision @ theta.square())
        objective = partial(_penalised, problem, theta, step, precision, restriction)
        if not (length := _line_search(objective, current, decrement)):
            failure = "" if decrement < 1e-2 else "no step improves the likelihood"
            break
        theta = problem.move(theta, step * length)
        if restricted and steps <= TUNED_STEPS:
            # Leverages and sigma feed on each other, so late changes are damped.
            found = problem.restriction(
                theta, factor[location, location], precision[location], active[location]
            )
            restriction = {
                name: value if steps < 6 else (value + restriction[name]) / 2
                for name, value in found.items()
            }

    root = inverse_root(factor) * active[:, None]
    if not failure and not rough and not cholesky(information + torch.diag(precision))[1]:
        failure = "" if separated.any() else "the likelihood is flat or curves upwards at the end"
    return Estimate(
        theta, root @ root.T, penalties, smoothing, active, separated, steps, failure, information
    )


def pilot(problem: Problem, penalties: Penalties, start: Start) -> Start:
    """For many rows, a start from a subsample, in which early steps are cheap."""
    if len(problem) < 4 * PILOT_ROWS or len(start.theta) > 1000:
        return start
    chosen = torch.randint(len(problem), (PILOT_ROWS,), generator=torch.Generator().manual_seed(0))
    subsample = problem.take(chosen.to(start.theta.device))
    subsample = replace(subsample, weights=subsample.weights / subsample.weights.mean())
    # The ridge holds a level that the subsample lacks or separates.
    found = maximise(subsample, penalties, start, tolerance=10.0, ridge=0.05)
    if found.failure or not problem.value(found.theta) > problem.value(start.theta):
        return start
    return Start(found.theta, found.smoothing, start.active)


def _restrict(gradient: Tensor, information: Tensor, active: Tensor) -> tuple[Tensor, Tensor]:
    if active.all():
        return gradient, information
    return gradient * active, information * active * active[:, None] + torch.diag(1.0 * ~active)


def _line_search(objective: Callable[[float], float], current: float, decrement: float) -> float:
    """A step length that gains a fair share of what the quadratic model promises, or 0."""
    length = 1.0
    for _ in range(40):
        gain = objective(length) - current
        if gain >= 0.2 * length * decrement - 1e-13 * abs(current):
            return length
        # The top of the parabola through what is known, within safe bounds.
        top = decrement * length / (2 * (decrement * length - gain)) if math.isfinite(gain) else 0
        length *= max(top, 0.25)
    return 0.0


def _penalised(
    problem: Problem,
    theta: Tensor,
    step: Tensor,
    precision: Tensor,
    restriction: Predictors,
    length: float,
) -> float:
    moved = problem.move(theta, step * length)
    value = problem.value(moved, restriction) - 0.5 * float(precision @ moved.square())
    return value if math.isfinite(value) else -math.inf


def _separated(problem: Problem, theta: Tensor, step: Tensor) -> Tensor:
    """The parameters along which a step that gains almost nothing still moves some row."""
    separated = torch.zeros_like(theta, dtype=torch.bool)
    for name in {"location", "scale"} & problem.designs.keys():
        span = problem.span(name)
        if step[span].numel() and step[span].abs().max() > 1e-3:
            moves = (batch.designs[name].times(step[span]).abs().max() for batch in problem.batches)
            if max(moves) > 0.02:
                separated[span] = step[span].abs() > 0.01 * step[span].abs().max()
    return separated
