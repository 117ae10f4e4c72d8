"""The fit: Newton's method for the coefficients, within an ascent of the marginal likelihood."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from drift_formula.engine.objective import Expansion, Objective
from drift_formula.engine.optimise.linear_algebra import cholesky, factored, inverse, restrict
from drift_formula.engine.optimise.monotone import edf_on_face, onto_cone
from drift_formula.engine.optimise.newton import Mode, Newton
from drift_formula.engine.optimise.penalty import Penalties
from drift_formula.engine.optimise.smoothing import REACH, Ascent, Laplace

MAX_ROUNDS = 200
CIRCLING = 30  # rounds without a new height, as an inexact gradient can lead round and round
# Bounds on the squared length, in standard errors, of the last step. That step is still taken.
EXACT, CLOSE = 1e-8, 1e-3
FINE = 1e-6  # the longest last step of a fit without penalties, so that errors have six digits too
LEAP = 1.0  # in a log smoothing parameter, over which the curvature changes e-fold
LOCAL = 2.0  # nats: a step that promises more says little of the curvature where it ends


@dataclass(frozen=True)
class Start:
    """Where the steps begin. A NaN smoothing parameter is chosen from the first information.

    ``active`` is False for aliased parameters, which stay 0.
    """

    theta: Tensor
    smoothing: Tensor
    active: Tensor

    def to(self, device: torch.device) -> "Start":
        return Start(self.theta.to(device), self.smoothing.to(device), self.active.to(device))


@dataclass(frozen=True)
class Estimate(Start):
    """``covariance`` is the inverse of the observed information and the prior precision.

    ``steady`` is the same by the guarded information, which is never negative. ``separated`` marks
    the parameters whose optimum is at infinity, and ``edf`` has each one's effective degrees of
    freedom. ``failure`` says why the steps stopped short, or is empty. ``gains`` is what each
    accepted step added to the marginal likelihood. Where constraints bind, ``release`` is Newton's
    step without them. They lower ``edf``, but not the covariance.
    """

    penalties: Penalties
    information: Tensor
    covariance: Tensor
    steady: Tensor
    edf: Tensor
    separated: Tensor
    steps: int = 0
    failure: str = ""
    gains: tuple[float, ...] = ()
    release: Tensor | None = None

    @classmethod
    def at(cls, at: Expansion, start: Start, penalties: Penalties) -> "Estimate":
        """The estimate ``start``, with the curvature found ``at`` a point beside it."""
        precision, active = start.smoothing @ penalties.shapes, start.active
        factor, definite = factored(lambda: restrict(at.matrix(precision, True), active))
        covariance = steady = inverse(factor, active)
        if len(at.excess) and (precision.any() or not definite):
            factor = factored(lambda: restrict(at.matrix(precision, False), active))[0]
            steady = inverse(factor, active)
        edf = (1 - steady.diagonal() * precision).clamp(0, 1) * active
        # Outer coefficients maximise the marginal likelihood, where this one need not be concave.
        flat = not definite and not (len(penalties) and penalties.outer.any())
        failure = "the likelihood is flat or curves upwards at the end" * flat
        known = penalties, at.information, covariance if definite else steady, steady, edf
        return cls(start.theta, start.smoothing, active, *known, active & ~active, 0, failure)

    @property
    def precision(self) -> Tensor:
        return self.smoothing @ self.penalties.shapes

    def released(self) -> "Estimate":
        """The estimate at the centre of its normal approximation, where the gradient is 0."""
        return self if self.release is None else replace(self, theta=self.theta + self.release)

    def cpu(self) -> "Estimate":
        tensors = {name: v.cpu() for name, v in vars(self).items() if isinstance(v, Tensor)}
        return replace(self, penalties=self.penalties.to(torch.device("cpu")), **tensors)  # type: ignore[arg-type]


def maximise(
    objective: Objective, penalties: Penalties, start: Start, tick: Callable[[], object]
) -> Estimate:
    """The maximum of the likelihood, or with penalties that of the marginal likelihood."""
    newton, gains = Newton(objective, penalties, tick, start.theta), list[float]()
    at, smoothing = _begin(newton, start)
    free = start.active & ~penalties.outer if len(penalties) else start.active
    mode = newton.find_mode(at, smoothing @ penalties.shapes, free, 1 if len(penalties) else EXACT)
    point, last, failure = Laplace(penalties, smoothing, start.active, mode), mode, mode.failure
    if len(penalties) and not failure:
        ascent, failure = _ascend(newton, point, free, gains)
        point, last = ascent.point, ascent.newton

    smoothing, precision, improper = point.smoothing, point.precision, point.improper
    separated = last.drifting(objective) & improper
    del at, mode, point  # with thousands of coefficients, their matrices are most of the memory
    if separated.any() and not failure:
        inner = newton.find_mode(last.at, precision, free, EXACT / 10)
        separated &= inner.drifting(objective).where(free, last.heading.abs() > 0.3)
        last, failure = inner, inner.failure
    elif not (failure or len(penalties)) and last.step.abs().gt(FINE).any():
        theta = objective.move(last.at.theta, last.step)
        del last
        last = newton.find_mode(newton.expand(theta), precision, free, EXACT)
        # Far out the gradient is mostly rounding, so one step may have been short by chance.
        separated = last.drifting(objective) & improper
    at = last.at
    theta = at.theta if failure else objective.move(at.theta, last.step)
    del last
    found = Estimate.at(at, Start(theta, smoothing, start.active), penalties)
    separated &= not failure
    failure = failure or ("" if separated.any() else found.failure)
    found = replace(found, separated=separated, failure=failure)
    if len(penalties.constraints) and (penalties.constraints @ theta < 0).any():
        found = _constrained(newton, found, start)
    return replace(found, steps=newton.steps, gains=tuple(gains))


def _constrained(newton: Newton, found: Estimate, start: Start) -> Estimate:
    """The mode within the constraints, at the smoothing that was found without them.

    V would jump whenever a constraint began to bind. The outer coefficients do follow the mode,
    under the force by which the determinant in V holds them off it.
    """
    objective, penalties, precision = newton.objective, found.penalties, found.precision
    constraints, active = penalties.constraints, found.active
    outer = penalties.outer & active & bool(len(penalties) and not found.failure)

    def force(at: Expansion) -> Tensor:
        point = Laplace(penalties, found.smoothing, active, Mode(at, at.information, at.theta, 0))
        return -objective.trace_gradient(at, point.covariance) if outer.any() else 0 * at.theta

    # What reaches them through the inner coefficients is small, and stays as it was.
    at = newton.expand(found.theta)
    indirect = precision * at.theta - at.gradient - force(at)
    newton.constrained, flat = True, ~constraints.any(0)
    nearest = onto_cone(constraints, found.steady, found.theta[None])[0][0]
    # A projection can be far off, as it is from infinity. A flat curve has every shape.
    starts = start.theta * flat, objective.move(found.theta, nearest - found.theta)
    at = newton.expand(begun := max(starts, key=objective.value))
    for _ in range(MAX_ROUNDS):
        if outer.any():
            newton.tilt = (force(at) + indirect).where(outer, 0.0)
            at = newton.expand(at.theta)
        mode = newton.find_mode(at, precision, active, CLOSE / 10, 3)
        if mode.at is at:
            break
        at = mode.at
    if mode.binding is None:
        return replace(found, theta=begun, failure=mode.failure)
    at, theta = mode.at, mode.at.theta if mode.failure else objective.move(mode.at.theta, mode.step)
    # The gradient is not 0 here, so the observed information need not be positive.
    held = Estimate.at(
        replace(at, excess=at.guard), Start(theta, found.smoothing, active), penalties
    )
    factor = cholesky(restrict(at.matrix(precision, False), active))[0]
    return replace(
        held,
        edf=edf_on_face(constraints[mode.binding] * active, factor, precision) * active,
        separated=found.separated & mode.drifting(objective),
        failure=mode.failure or found.failure,
        release=held.steady @ (at.gradient - precision * at.theta) - mode.step,
    )


def approach(
    objective: Objective,
    penalties: Penalties,
    start: Start,
    tick: Callable[[], object],
    gain: float,
    ridge: float = 0.0,
) -> Start:
    """A cheap start for `maximise`: unchecked steps, until one promises less than ``gain``.

    ``ridge`` ties the parameters loosely to where they began.
    """
    newton = Newton(objective, penalties, tick, start.theta, ridge)
    (at, smoothing), active, found = _begin(newton, start), start.active, start
    for _ in range(6):
        mode = newton.find_mode(at, smoothing @ penalties.shapes, active, 2 * gain, 30)
        if mode.failure:
            return found
        found = Start(objective.move(mode.at.theta, mode.step), smoothing, active)
        if not len(penalties):
            break
        joint = replace(penalties, outer=active & ~active, fixed=penalties.fixed[:0, :0])
        ascent = Ascent(objective, Laplace(joint, smoothing, active, mode), 0 * mode.step)
        spread, theta, promise = ascent.propose(1.0, torch.diag(0 * smoothing))
        smoothing = spread.smoothing
        if promise < gain:
            return Start(theta, smoothing, active)
        at = newton.expand(theta)
    return found


def _begin(newton: Newton, start: Start) -> tuple[Expansion, Tensor]:
    at = newton.expand(start.theta)
    guess = newton.penalties.initial(at.information.nan_to_num(1.0, 1.0, 1.0))
    return at, torch.where(start.smoothing.isnan(), guess, start.smoothing)


def _gain(objective: Objective, ascent: Ascent, trial: Laplace, promise: float) -> float:
    """What V gains. Where its gradient is not exact, that of the V which has this gradient."""
    point, drift = ascent.point, ascent.drift
    if not objective.slack:
        return trial.value(drift) - point.value(drift)
    gain = trial.held_at(point, drift) - point.value(drift)
    return max(gain, promise / 2) if abs(gain - promise) < objective.slack * promise**0.5 else gain


def _astray(before: Expansion, at: Expansion, precision: Tensor, promise: float) -> bool:
    """Whether a proposal is so much worse than no move that its mode is not worth finding.

    An outer coefficient may rightly lose what the determinant gains, which is under a nat for each.
    """
    shrunk = float(precision @ (before.theta.square() - at.theta.square())) / 2
    return not at.value - before.value + shrunk > -len(precision) - promise


def _ascend(newton: Newton, point: Laplace, free: Tensor, gains: list[float]) -> tuple[Ascent, str]:
    """Trust-region steps, each kept only if it raises V, until the gradient of V is small.

    A mode is found only as precisely as is needed to judge the step at hand. The working model
    can have a false peak far away, so a leap that has failed bounds the ``reach`` of later steps.
    """
    objective, shapes = newton.objective, point.penalties.shapes

    def ascent_from(point: Laplace) -> Ascent:
        return Ascent(objective, point, objective.trace_gradient(point.mode.at, point.covariance))

    ascent, trust, reach = ascent_from(point), 1.0, REACH
    missing, best = torch.diag(0 * point.smoothing), (-math.inf, 0)
    for turn in range(MAX_ROUNDS):
        point = ascent.point
        if ascent.steepness < 1 and ascent.newton.decrement < CLOSE:
            return ascent, ""
        best = max(best, (point.value(ascent.drift), turn))
        if turn - best[1] > CIRCLING:
            return ascent, f"the marginal likelihood did not rise in {CIRCLING} steps"
        spread, theta, promise = ascent.propose(trust, missing, reach)
        smoothing, gain = spread.smoothing, 0.0
        length = float((smoothing / point.smoothing).log().abs().max())
        if promise > point.mode.decrement / 100:
            at, tolerance = newton.expand(theta), min(max(promise / 10, EXACT), 1)
            gain, precision = -math.inf, smoothing @ shapes
            if not _astray(point.mode.at, at, precision, promise):
                mode = newton.find_mode(at, precision, free, tolerance, 30)
                trial = replace(point, smoothing=smoothing, mode=mode)
                gain = gain if mode.failure else _gain(objective, ascent, trial, promise)
            if gain < -promise and length > LEAP:
                reach = max(length / 4, LEAP / 2)
            elif gain > promise / 2 and length > 0.99 * reach:
                reach *= 2
            if gain > 0:
                gains.append(gain)
                after = ascent_from(trial)
                missing = ascent.learn(after, spread, missing) if promise < LOCAL else 0 * missing
                ascent = after
                # The trust that would have been best, were V a parabola along the step.
                trust = min(trust / max(2 - (2 - trust) * gain / promise, 0.25), 1.0)
                continue
        tolerance = max(min(promise / 100, CLOSE / 10), EXACT)
        if point.mode.decrement > max(tolerance, gain**2):
            mode = newton.find_mode(point.mode.at, point.precision, free, tolerance)
            if mode.failure:
                return ascent, mode.failure
            ascent = ascent_from(replace(point, mode=mode))
        elif (trust := trust / 4) < 1e-5:
            return (
                ascent,
                "no step raises the marginal likelihood, though its gradient is not small",
            )
    return ascent, f"the smoothing was still changing after {MAX_ROUNDS} steps"


WIDEST = 400  # a penalty on more coefficients than this has a well-determined smoothing parameter


def smoothing_error(estimate: Estimate, curved: Tensor) -> Tensor:
    """What to add to the posterior covariance, where ``curved`` marks the coefficients of curves.

    That covariance is the sampling variance plus the squared bias that the prior expects. For a
    cubic spline's spectrum, 95% bands from it cover 95% of a curve as rough as the prior and 97.6%
    of a smooth one. Half of the bias gives 93.3% and 96.6%, and real curves lie between the two.
    """
    reach = estimate.covariance[:, curved] * estimate.precision[curved].sqrt()
    total = reach @ (reach.T / -2)
    for j, shape in enumerate(estimate.penalties.shapes):
        if len(own := shape.nonzero()[:, 0]) <= WIDEST:
            total.addmm_(*_integrated(estimate, j, own))
    return total


def _integrated(estimate: Estimate, j: int, own: Tensor) -> tuple[Tensor, Tensor]:
    """Two factors of what not knowing smoothing parameter j adds, by integrating it out on a grid.

    Without this, a term that the evidence shrinks to a line gets the band of a line, and the usual
    expansion about the maximum does not mend that. The prior on the term's size is exponential.
    The observed information will not do: it can vanish by chance along an axis where the score
    does not, and the evidence for less smoothing then has no bound.
    """
    smoothing, covariance = estimate.smoothing[j], estimate.steady
    precision = smoothing * estimate.penalties.shapes[j, own]
    weight = precision.sqrt()
    held, axes = torch.linalg.eigh(weight[:, None] * covariance[own][:, own] * weight)
    # Along an axis without information the data pull nowhere.
    mode = axes.T @ (weight * estimate.theta[own]) * (held < 1 - 1e-12)
    held = held.clamp(1e-12, 1)
    # The smoothing parameter times `factors` multiplies the precision along each axis by `gain`.
    factors = torch.linspace(-20, 6, 105, dtype=mode.dtype).exp()[:, None]
    gain = 1 + (factors - 1) * held
    prior = 1 + (factors - 1) * precision / estimate.precision[own]
    evidence = (mode.square() / held * (1 / gain - 1) - gain.log() + prior.log()).sum(1) / 2
    size = (smoothing * factors[:, 0]).rsqrt()
    rate = estimate.penalties.rates[j] + 1 / (3 * smoothing.rsqrt() + 2)
    posterior = (evidence + size.log() - rate * size).softmax(0)
    shifts = mode * (1 / gain - 1)
    spread = (posterior @ (held * (1 / gain - 1))).clamp(min=0)
    reach = covariance[:, own] @ (weight[:, None] * axes / held)
    return reach @ (shifts.T @ (posterior[:, None] * shifts) + torch.diag(spread)), reach.T
