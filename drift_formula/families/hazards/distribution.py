"""Predictive distributions that are defined by their cumulative hazard."""

import math
from dataclasses import dataclass, replace
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch
from torch import Tensor

from drift_formula.data.dataset import Response
from drift_formula.distributions.standard import BASES, BaseDistribution, log1mexp
from drift_formula.engine.design.matrix import Rows
from drift_formula.engine.device import REAL, real
from drift_formula.engine.row_sum import Predictors
from drift_formula.engine.tape import Tape
from drift_formula.families.distribution import (
    OfDraws,
    PredictiveDistribution,
    mix,
)
from drift_formula.families.hazards.step_baseline import StepBaseline
from drift_formula.families.quantile_search import searched_quantile

D = TypeVar("D", bound="DerivedDistribution")
NO_MEAN = (
    "A step-function baseline ends with follow-up, so it has no mean. Ask for the restricted "
    'mean, which="rmst", or use cox.'
)
NO_DENSITY = (
    "A step-function baseline has no density or hazard rate, and so no likelihood for a single "
    'observation. Ask for which="cumhazard" or "survival", or use cox, whose baseline is smooth.'
)
_CENTRE_AND_SPREAD = [[0.16], [0.5], [0.84]]  # a normal mean, less and plus a standard deviation
QUANTILE_SLACK = 1e-12  # so that the quantile of P(Y <= t) at a jump is t, despite rounding


def _ordered(bits: Tensor) -> Tensor:
    """Map the bits of a float to an integer with the same ordering, or back again."""
    return bits.where(bits >= 0, -(2**63) - bits.clamp(max=0))


@dataclass(frozen=True)
class HazardDistribution(PredictiveDistribution):
    """A distribution for which a subclass gives the cumulative hazard.

    The latent value is the log cumulative hazard, so confidence intervals are computed on the
    log-log scale.
    """

    @property
    def link(self) -> BaseDistribution:
        return BASES["gumbel_min"]

    @property
    def models_hazard(self) -> bool:
        return True

    def hazards(self, y: Tensor) -> Tensor:
        raise NotImplementedError

    def latent(self, y: Tensor) -> Tensor:
        hazards = self.hazards(y)
        logs = hazards.clamp(1e-300, 1e300).log()  # whose gradient is finite at either end
        return logs.masked_fill(hazards == 0, -math.inf).masked_fill(hazards.isinf(), math.inf)

    def logsf(self, y: Tensor) -> Tensor:
        return mix(-self.hazards(y))

    def at_latent(self, z: Tensor) -> Tensor:
        """Find the quantile by bisecting its `atoms` or else the bit patterns of floats."""
        goal, atoms = z.exp().expand(-1, len(self)) * (1 - QUANTILE_SLACK), self.atoms

        def value(places: Tensor) -> Tensor:
            return _ordered(places).view(REAL) if atoms is None else atoms[places]

        limits = _ordered(real(self.support.limits).view(torch.int64)).tolist()
        first, last = limits if atoms is None else (0, len(atoms) - 1)
        low, high = torch.full(goal.shape, first - 1), torch.full(goal.shape, last)
        for _ in range((last - first + 1).bit_length()):
            middle = (low >> 1) + (high >> 1) + ((low | high) & 1)
            reached = -self.logsf(value(middle)) >= goal
            low, high = low.where(reached, middle), middle.where(reached, high)
        return self.tied_to_observed(value(high)).masked_fill(goal.isinf(), self.support.limits[1])

    def logpdf(self, y: Tensor) -> Tensor:
        hazards = self.hazards(y)
        return mix((self.log_hazards(y) - hazards).masked_fill(hazards.isinf(), -math.inf))

    def loglik(self, response: Response) -> Tensor:
        lower, upper = real(response.lower)[None], real(response.upper)[None]
        start, end = self.hazards(lower), self.hazards(upper)
        logs = self.log_hazards(lower).where(lower == upper, log1mexp(start - end)) - start
        if response.entry is not None:
            logs = logs + self.hazards(real(response.entry)[None])
        return mix(logs)[0]

    def score(self, response: Response) -> Tensor:
        return -self.martingale(response)

    def moment(self, order: int, about: Tensor | float = 0.0) -> Tensor:
        if self.support.steps:
            raise ValueError(NO_MEAN)
        return self.restricted_moment(real([[math.inf]]), order, about)[0]


@dataclass(frozen=True)
class StepBaselineDistribution(HazardDistribution):
    """A proportional hazards model with a step-function baseline hazard.

    Attributes
    ----------
    baseline : StepBaseline
    times : ndarray
        The distinct event times. A time within rounding error of one is treated as equal to it.
    strata : Tensor
        The stratum of each row, or one for all rows.
    table : Tensor
        The cumulative baseline hazard after each jump, with a row per draw.
    origins : Tensor
        The location at which the hazard equals the baseline, by draw and stratum.
    tape : Tape, optional
        Records which entries of the table are read, for the delta method.
    """

    interpolates: ClassVar[bool] = True
    baseline: StepBaseline
    times: np.ndarray
    strata: Tensor
    table: Tensor
    origins: Tensor
    tape: Tape | None = None

    @property
    def clustered_baseline(self) -> bool:
        return self.baseline.shared is not None

    def shape_parameters(self) -> list[Tensor]:
        return [self.strata[:, None]]

    @property
    def follow_up(self) -> Tensor:
        return self.baseline.ends[self.strata]

    @property
    def seen(self) -> Tensor:
        return real([min(self.times[0], 0.0), float(self.baseline.ends.max())])

    def take(self, rows: Rows) -> "StepBaselineDistribution":
        strata = self.strata if len(self.strata) == 1 else self.strata[rows]
        return replace(super().take(rows), strata=strata)

    def map_draws(self, function: OfDraws) -> "StepBaselineDistribution":
        table, origins = function(self.table), function(self.origins)
        return replace(super().map_draws(function), table=table, origins=origins)

    @property
    def _log_risks(self) -> Tensor:
        return (self.origins[:, None, self.strata] - self.location).clamp(-600, 600)

    @property
    def jump_times(self) -> np.ndarray:
        return self.times

    def hazards(self, y: Tensor) -> Tensor:
        places = self.baseline.places(self.strata, self.tied_to_observed(y))
        values = self.table[:, places]
        if self.tape is not None:
            values = self.tape.look_up(values[0], places, len(self))[None]
        return (values * self._log_risks.exp()).masked_fill(y.isnan(), math.nan)

    def at_latent(self, z: Tensor) -> Tensor:
        if len(self.location) > 1:
            return super().at_latent(z)
        goal = (z - self._log_risks[0]).exp() * (1 - QUANTILE_SLACK)
        return self.baseline.reaching(self.strata, goal).masked_fill(
            goal <= 0, self.support.limits[0]
        )

    def log_hazards(self, y: Tensor) -> Tensor:
        raise ValueError(NO_DENSITY)

    def knots(self) -> Tensor:
        knots = self.baseline.knots(self.strata)
        if self.times[0] >= 0:
            return knots
        before_first_event = 0 * knots[:1] + 2 * self.times[0]
        return torch.cat([before_first_event, knots[1:]])

    def before_jump(self, y: Tensor) -> tuple[Tensor, Tensor]:
        y = self.tied_to_observed(y)
        before, spared = self.baseline.before_jump(self.strata, y)
        # A time just before a jump would be snapped to it, so the previous jump's time is used.
        earlier = np.append(-np.inf, self.times)[np.searchsorted(self.times, y.numpy())]
        return real(earlier).where(before < y, y), spared


@dataclass(frozen=True)
class DerivedDistribution(HazardDistribution):
    """A distribution that is computed from an ``inner`` one, and shares its predictors."""

    inner: PredictiveDistribution

    @classmethod
    def of(cls: type[D], inner: PredictiveDistribution, *fields: Any) -> D:
        """Wrap ``inner``, given the values of the subclass's further fields."""
        return cls(inner.support, inner.predictors, inner, *fields)

    def _around(self: D, inner: PredictiveDistribution) -> D:
        return replace(self, predictors=inner.predictors, inner=inner)

    def with_predictors(self: D, predictors: Predictors) -> D:
        return self._around(self.inner.with_predictors(predictors))

    def map_draws(self: D, function: OfDraws) -> D:
        return self._around(self.inner.map_draws(function))

    def at_draws(self: D, draws: Tensor) -> D:
        return self._around(self.inner.at_draws(draws))

    def resolution(self) -> Tensor:
        return self.inner.resolution()

    @property
    def interpolates(self) -> bool:  # type: ignore[override]
        return self.inner.interpolates

    @property
    def largest(self) -> Tensor:
        return self.inner.largest

    @property
    def width(self) -> int:
        return self.inner.width

    @property
    def inversion_effort(self) -> int:
        return self.inner.inversion_effort

    @property
    def clustered_baseline(self) -> bool:
        return self.inner.clustered_baseline

    def shape_parameters(self) -> list[Tensor]:
        return self.inner.shape_parameters()

    @property
    def follow_up(self) -> Tensor | None:
        return self.inner.follow_up

    @property
    def seen(self) -> Tensor | None:
        return self.inner.seen

    @property
    def effort(self) -> int:
        return self.inner.effort + 1

    @property
    def copies(self) -> int:
        return self.inner.copies

    def before_jump(self, y: Tensor) -> tuple[Tensor, Tensor]:
        return self.inner.before_jump(y)

    @property
    def jump_times(self) -> np.ndarray:
        return self.inner.jump_times

    def at_latent(self, z: Tensor) -> Tensor:
        """Search from the quantiles of ``inner`` if it is smooth, which takes far fewer steps."""
        support, limits = self.support, real(self.support.limits)
        if support.steps or support.discrete or support.has_mass(limits).any():
            return super().at_latent(z)
        with torch.no_grad():
            low, middle, high = self.inner.at_mean_draw().quantile(real(_CENTRE_AND_SPREAD))
        if not ((limits[0] < low) & (low < high) & (high < 1e150)).all():
            return super().at_latent(z)
        return searched_quantile(self, z, (middle, ((high - low) / 2).square()))

    def moment(self, order: int, about: Tensor | float = 0.0) -> Tensor:
        found = super().moment(order, about)
        with torch.no_grad():
            infinite = self.inner.moment(order, about).isinf()
        return found.masked_fill(infinite, math.inf)


@dataclass(frozen=True)
class LeftTruncated(DerivedDistribution):
    """The distribution of rows that are known to survive to ``start``, as at a landmark time.

    A mixture over draws is conditioned as a whole, and not draw by draw.
    """

    interpolates = False  # as each row may have its own start
    start: Tensor

    def take(self, rows: Rows) -> "LeftTruncated":
        return LeftTruncated.of(self.inner.take(rows), self.start[:, rows])

    def hazards(self, y: Tensor) -> Tensor:
        logs = self.inner.logsf(self.start) - self.inner.logsf(y.maximum(self.start))
        return logs.clamp(min=0)[None]

    def logpdf(self, y: Tensor) -> Tensor:
        logs = self.inner.logpdf(y) - self.inner.logsf(self.start)
        return logs.masked_fill(self._before_start(y), -math.inf)

    def log_hazard(self, y: Tensor) -> Tensor:
        return self.inner.log_hazard(y).masked_fill(self._before_start(y), -math.inf)

    def _before_start(self, y: Tensor) -> Tensor:
        return (y < self.start) | ((y == self.start) & self.support.has_mass(y))

    def at_latent(self, z: Tensor) -> Tensor:
        # The probability is passed through the smaller tail, which keeps its precision.
        logs, base = self.inner.logsf(self.start) - z.exp(), self.inner.link
        inner = torch.where(logs < -0.7, base.isf(logs.exp()), base.ppf(-logs.expm1()))
        return self.inner.at_latent(inner).maximum(self._least)

    @property
    def _least(self) -> Tensor:
        return self.start.floor() + 1 if self.support.discrete else self.start

    def knots(self) -> Tensor:
        return self.inner.knots().maximum(self._least)

    def incidence(self, y: Tensor, cause: int) -> Tensor:
        before, after = (
            self.inner.incidence(t, cause) for t in (self.start, y.maximum(self.start))
        )
        found = (after - before) * (-self.inner.logsf(self.start)).exp()
        return found.clamp(0, 1) * (y > self.start)
