"""The profile likelihood of a function of the coefficients: its maximum over all that agree on it.

A point of the profile is found by tying the function to a target with a stiff quadratic penalty.
The maximum misses the target slightly, but lies exactly on the profile, and the miss gives the
profile's slope there. So a few points determine the curve, by Hermite interpolation.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from drift_formula.engine.objective import Expansion, Objective
from drift_formula.engine.optimise.linear_algebra import cholesky, inverse, restrict
from drift_formula.engine.optimise.newton import Mode, Newton
from drift_formula.engine.optimise.penalty import Penalties

# The penalty's precision over the estimate's. A target is missed by about 1% of its distance. A
# stiffer penalty would make a narrow, curved valley of a nonlinear function.
_STIFFNESS = 100.0
_TOLERANCE = 1e-4  # of the Newton decrement. The last step's gain is added, so the error is less.
_MOST_STEPS, _MOST_POINTS = 50, 12
# The longest first step, in standardised coefficients. An infinite estimate has no useful
# standard error.
_LONGEST = 3.0

Function = Callable[[Tensor], tuple[float, Tensor]]  # gives its value and gradient at theta


@dataclass(frozen=True)
class Profile:
    """Points of a profile likelihood, in increasing order.

    Attributes
    ----------
    values
        The values of the function, among which is its estimate.
    roots
        The signed square root of the likelihood ratio statistic of each value.
    slopes
        The derivative of the value in the root. At an end, it is infinite if the profile is flat.
    """

    values: np.ndarray
    roots: np.ndarray
    slopes: np.ndarray

    def times(self, factor: float) -> "Profile":
        """Return the profile of a multiple of the function."""
        sign = 1 if factor > 0 else -1
        values, roots, slopes = self.values[::sign], self.roots[::sign], self.slopes[::sign]
        return Profile(factor * values, sign * roots, abs(factor) * slopes)

    def value_at(self, root: float) -> float:
        """Return the value with this root. The log-likelihood is extrapolated linearly."""
        if self.roots[0] <= root <= self.roots[-1]:
            return _hermite(root, self.roots, self.values, self.slopes)
        value, last, slope = self._end(root > 0)
        return value + slope * (root**2 - last**2) / (2 * last) if last else root * math.inf

    def root_at(self, value: float) -> float:
        """Return the root of a value: the inverse of `value_at`."""
        if self.values[0] <= value <= self.values[-1]:
            return _hermite(value, self.values, self.roots, 1 / self.slopes)
        last, root, slope = self._end(value > self.values[0])
        return math.copysign(math.sqrt(root**2 + 2 * root * (value - last) / slope), root)

    def _end(self, upper: bool) -> tuple[float, float, float]:
        end = -1 if upper else 0
        return float(self.values[end]), float(self.roots[end]), float(self.slopes[end])


def _hermite(at: float, x: np.ndarray, y: np.ndarray, slopes: np.ndarray) -> float:
    """Interpolate by a cubic, with the slopes limited so that it increases."""
    j = int(np.clip(np.searchsorted(x, at) - 1, 0, len(x) - 2))
    width, rise = x[j + 1] - x[j], y[j + 1] - y[j]
    t, (before, after) = (at - x[j]) / width, np.minimum(slopes[j : j + 2] * width, 3 * rise) - rise
    return float(y[j] + t * rise + t * (1 - t) * ((1 - t) * before - t * after))


@dataclass(frozen=True)
class _Tied(Objective):
    """An objective less ``stiffness`` times half the squared miss of the function's ``target``."""

    objective: Objective
    function: Function
    target: float
    stiffness: float

    @property
    def gradient_error(self) -> float:  # type: ignore[override]
        return self.objective.gradient_error

    def value(self, theta: Tensor) -> float:
        miss = self.function(theta)[0] - self.target
        return self.objective.value(theta) - self.stiffness * miss**2 / 2

    def expand(self, theta: Tensor) -> Expansion:
        at, (value, slopes) = self.objective.expand(theta), self.function(theta)
        pull = self.stiffness * (value - self.target)
        at.information.addr_(slopes, slopes, alpha=self.stiffness)
        value = at.value - pull * (value - self.target) / 2
        return replace(at, value=value, gradient=at.gradient - pull * slopes)

    def move(self, theta: Tensor, step: Tensor) -> Tensor:
        return self.objective.move(theta, step)


class _Point(NamedTuple):
    """A point on one side of a profile, with its distance from the estimate, and its root."""

    distance: float
    root: float
    slope: float
    theta: Tensor


@dataclass(frozen=True)
class Profiler:
    """The log-likelihood less its fixed penalty ``precision``, about the estimate ``theta``.

    An estimate may maximise something else, such as a marginal or restricted likelihood. So a
    linear term is added that makes it the maximum. Only the ``free`` coefficients move.
    """

    objective: Objective
    penalties: Penalties
    precision: Tensor
    theta: Tensor
    free: Tensor

    @cached_property
    def _at(self) -> Expansion:
        return Newton(self.objective, self.penalties, lambda: None, self.theta).expand(self.theta)

    @cached_property
    def covariance(self) -> Tensor:
        """The model-based covariance of the free coefficients."""
        at = self.objective.for_covariance(self._at)
        factor, definite = cholesky(restrict(at.matrix(self.precision, True), self.free))
        if not definite:
            factor = cholesky(restrict(at.matrix(self.precision, False), self.free))[0]
        return inverse(factor, self.free)

    def _maximum(self, objective: Objective, start: Tensor, free: Tensor) -> tuple[Mode, float]:
        """Return the mode of an objective, and how far it lies below the estimate's, or NaN."""
        tilt = self.precision * self.theta - self._at.gradient
        newton = Newton(objective, self.penalties, lambda: None, self.theta, linear_term=tilt)
        mode = newton.find_mode(newton.expand(start), self.precision, free, _TOLERANCE, _MOST_STEPS)
        if mode.failure or not math.isfinite(mode.at.value):
            return mode, math.nan
        shrunk = float(self.precision @ (self.theta.square() - mode.at.theta.square())) / 2
        return mode, self._at.value - mode.at.value - mode.decrement / 2 - shrunk

    def likelihood_ratio(self, index: Tensor) -> float:
        """Return the statistic of the test that these coefficients are 0, or NaN if it fails."""
        columns = self.covariance[:, index]
        step = columns @ torch.linalg.solve(columns[index], self.theta[index])
        starts = (each.index_fill(0, index, 0.0) for each in (self.theta - step, self.theta))
        start = max(starts, key=lambda theta: np.fmax(self.objective.value(theta), -np.inf))
        return 2 * self._maximum(self.objective, start, self.free.index_fill(0, index, False))[1]

    def profile(self, function: Function, variance: float, goals: list[float]) -> Profile | None:
        """Return a function's profile, or None if it could not be followed.

        It has a point at each of the roots ``goals`` on both sides, the first of them accurately,
        and one at the value 0. The roots are rescaled to agree with the estimate's ``variance``,
        which may be a sandwich's, unless that is NaN.
        """
        estimate, slopes = function(self.theta)
        modelled = float(slopes @ (direction := self.covariance @ slopes))
        if not modelled > 0:
            return None
        factor = 1.0 if math.isnan(variance) else (modelled / variance) ** 0.5
        unit = min(modelled**0.5, _LONGEST * float(slopes.norm()))
        points = [(estimate, 0.0, math.nan)]
        for sign in (-1, 1):
            side = _Side(self, function, sign, sign * direction / modelled, unit, factor)
            if not side.reach(goals[0], 0.01):
                if side.levels_off():
                    continue
                return None
            for goal in goals[1:]:
                side.reach(goal, goal / 8)
            # Nearer to the estimate, the root of a small difference would be mostly rounding error.
            if -sign * estimate > unit / 10:
                side.add(abs(estimate))
            points += [(estimate + sign * d, sign * r, slope) for d, r, slope, _ in side.rising()]
        return _joined(np.array(sorted(points)))


def _joined(points: np.ndarray) -> Profile | None:
    """Return the profile of these points, with the slope at the estimate that makes it smooth."""
    values, roots, slopes = points.T.copy()
    j = int(np.isnan(slopes).argmax())
    slopes[j] = math.inf
    if 0 < j < len(points) - 1:
        left, right = widths = np.diff(roots[j - 1 : j + 2])
        before, after = 3 * np.diff(values[j - 1 : j + 2]) / widths - slopes[[j - 1, j + 1]]
        slopes[j] = max((right * before + left * after) / (2 * (left + right)), 1e-300)
    return Profile(values, roots, slopes) if len(points) > 1 else None


@dataclass
class _Side:
    """The search along one side of a profile. ``direction`` changes the function by ``sign``."""

    profiler: Profiler
    function: Function
    sign: int
    direction: Tensor
    unit: float
    factor: float

    def __post_init__(self) -> None:
        self.estimate = self.function(self.profiler.theta)[0]
        self.points = [_Point(0.0, 0.0, self.unit / self.factor, self.profiler.theta)]

    def reach(self, goal: float, tolerance: float) -> bool:
        """Add points by Newton's method until one has this root. Return False if that failed."""
        barrier = math.inf  # the nearest distance at which no maximum was found
        retried = False
        for _ in range(_MOST_POINTS):
            nearest = min(self.points, key=lambda point: abs(point.root - goal))
            if nearest.distance and abs(nearest.root - goal) < tolerance:
                return True
            high = min([barrier, *(p.distance for p in self.points if p.root > goal)])
            low = max(p.distance for p in self.points if p.distance < high)
            guess = nearest.distance + (goal - nearest.root) * nearest.slope
            furthest = min(high, 2 * low + 1.01 * goal * self.points[0].slope)
            if not low < guess < furthest:
                guess = furthest if furthest < high else (low + high) / 2
            barrier = barrier if self.add(guess) else guess
            if guess < barrier < 1.25 * guess and not retried:  # it may have lacked a near start
                barrier, retried = math.inf, True
            if low > 30 * self.unit and not self.rising():
                return True  # the profile is flat, so the interval has no end
        return max(point.root for point in self.points) > goal

    def levels_off(self) -> bool:
        """Return whether the root stops rising, so that the interval has no end on this side."""
        before, last = ([self.points[0], *sorted(self.points, key=lambda p: p.distance)])[-2:]
        rise = abs(last.root - before.root) / max(last.distance - before.distance, 1e-300)
        return last.distance > 3 * self.unit and rise * self.unit < 0.02

    def add(self, distance: float) -> bool:
        """Add the point near this distance, starting from those known. Return whether it could."""
        profiler, stiffness = self.profiler, _STIFFNESS / self.unit**2
        near, *others = sorted(self.points, key=lambda point: abs(point.distance - distance))
        if abs(near.distance - distance) < 1e-3 * self.unit:
            return True
        along = self.direction
        if others:
            along = (near.theta - others[0].theta) / (near.distance - others[0].distance)
        pull = near.root / near.slope / self.factor**2  # the profile's slope, as last seen
        target = self.estimate + self.sign * (distance + pull / stiffness)
        tied = _Tied(profiler.objective, self.function, target, stiffness)
        start = near.theta + (distance - near.distance) * along
        mode, loss = profiler._maximum(tied, start, profiler.free)
        if math.isnan(loss):
            return False
        value = self.function(theta := tied.move(mode.at.theta, mode.step))[0]
        pull = stiffness * self.sign * (target - value)
        reached = self.sign * (value - self.estimate)
        root = math.sqrt(max(2 * loss - pull**2 / stiffness, 0.0))
        slope = root / pull / self.factor if root > 0.02 and pull > 0 else math.inf
        if fresh := reached > 0 and all(reached != point.distance for point in self.points):
            self.points.append(_Point(reached, root * self.factor, slope, theta))
        return fresh

    def rising(self) -> list[_Point]:
        """Return the points at which the root is higher than at all that lie nearer."""
        found = self.points[:1]
        for point in sorted(self.points[1:], key=lambda point: point.distance):
            if point.root > found[-1].root and math.isfinite(point.slope):
                found.append(point)
        return found[1:]
