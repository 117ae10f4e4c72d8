"""Distributions that are given by their cumulative hazard: in steps, by period, or past a time."""

import math
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch
from torch import Tensor

from drift_formula.data.dataset import Response
from drift_formula.data.rounding import snap_to
from drift_formula.distributions.standard import BASES, Base, log1mexp
from drift_formula.engine.design.matrix import Rows
from drift_formula.engine.device import REAL, real
from drift_formula.engine.tape import Tape
from drift_formula.families.distribution import (
    PredictiveDistribution,
    accumulate,
    mix,
)
from drift_formula.families.hazards.step_baseline import StepBaseline

D = TypeVar("D", bound="Derived")
NO_MEAN = (
    "A step baseline ends with follow-up, so it has no mean. Ask for the restricted mean, "
    'which="rmst", or use cox.'
)
NO_DENSITY = (
    "A step baseline has no density or hazard rate, and so no likelihood for single rows. Ask for "
    'which="cumhazard" or "survival", or use cox, whose baseline is smooth.'
)
_SPLITS = 6  # of each stretch between the knots of smooth hazards
QUANTILE_SLACK = 1e-12  # so that a step's own probability reaches it, in spite of rounding


def _ordered(bits: Tensor) -> Tensor:
    """A number's bits as an integer that rises with it, or back."""
    return bits.where(bits >= 0, -(2**63) - bits.clamp(max=0))


@dataclass(frozen=True)
class Hazards(PredictiveDistribution):
    """The latent value is the log of the cumulative hazard."""

    @property
    def link(self) -> Base:
        return BASES["gumbel_min"]

    def hazards(self, y: Tensor) -> Tensor:
        raise NotImplementedError

    def latent(self, y: Tensor) -> Tensor:
        hazards = self.hazards(y)
        return hazards.clamp(min=1e-300).log().masked_fill(hazards == 0, -math.inf)

    def logsf(self, y: Tensor) -> Tensor:
        return mix(-self.hazards(y))

    def at_latent(self, z: Tensor) -> Tensor:
        """Numbers are ordered as their bits are, so bisecting those is exact."""
        goal, (least, most) = (
            z.exp().expand(-1, len(self)) * (1 - QUANTILE_SLACK),
            self.support.limits,
        )
        low, high = (_ordered(torch.full_like(goal, y).view(torch.int64)) for y in (least, most))
        low = low - 1
        for _ in range(64):
            middle = (low >> 1) + (high >> 1) + ((low | high) & 1)
            reached = -self.logsf(_ordered(middle).view(REAL)) >= goal
            low, high = low.where(reached, middle), middle.where(reached, high)
        return self.snapped(_ordered(high).view(REAL)).masked_fill(goal.isinf(), most)

    def logpdf(self, y: Tensor) -> Tensor:
        hazards = self.hazards(y)
        return mix((self.log_rates(y) - hazards).masked_fill(hazards.isinf(), -math.inf))

    def log_hazard(self, y: Tensor) -> Tensor:
        return self.mixed_rate(y)

    def loglik(self, response: Response) -> Tensor:
        lower, upper = real(response.lower)[None], real(response.upper)[None]
        start, end = self.hazards(lower), self.hazards(upper)
        logs = self.log_rates(lower).where(lower == upper, log1mexp(start - end)) - start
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
class Stepped(Hazards):
    """Proportional hazards over a step baseline, whose cumulative ``table`` has a row per draw.

    So have the ``origins``, the location in each stratum of a row with that very hazard.
    ``times`` are the distinct times of its jumps, at which a time that is tied with one is read.
    """

    interpolates: ClassVar[bool] = True
    baseline: StepBaseline
    times: np.ndarray
    strata: Tensor
    table: Tensor
    origins: Tensor
    tape: Tape | None = None

    def shape_parameters(self) -> list[Tensor]:
        return [self.strata[:, None]]

    @property
    def follow_up(self) -> Tensor:
        return self.baseline.ends[self.strata]

    @property
    def seen(self) -> Tensor:
        return real([min(self.times[0], 0.0), float(self.baseline.ends.max())])

    def take(self, rows: Rows) -> "Stepped":
        strata = self.strata if len(self.strata) == 1 else self.strata[rows]
        return replace(super().take(rows), strata=strata)

    @property
    def _log_risks(self) -> Tensor:
        return (self.origins[:, None, self.strata] - self.location).clamp(-600, 600)

    def snapped(self, y: Tensor) -> Tensor:
        return real(snap_to(y.detach().numpy(), self.times))

    def hazards(self, y: Tensor) -> Tensor:
        places = self.baseline.places(self.strata, self.snapped(y))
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

    def log_rates(self, y: Tensor) -> Tensor:
        raise ValueError(NO_DENSITY)

    def knots(self) -> Tensor:
        knots = self.baseline.knots(self.strata)
        return (
            knots
            if self.times[0] >= 0
            else torch.cat([0 * knots[:1] + 2 * self.times[0], knots[1:]])
        )

    def tie(self, y: Tensor) -> tuple[Tensor, Tensor]:
        y = self.snapped(y)
        before, spared = self.baseline.tie(self.strata, y)
        # A value just before a jump is tied with it, so the time of the last jump stands in.
        earlier = np.append(-np.inf, self.times)[np.searchsorted(self.times, y.numpy())]
        return real(earlier).where(before < y, y), spared


@dataclass(frozen=True)
class Derived(Hazards):
    """A distribution made from an ``inner`` one, whose predictors it shares."""

    inner: PredictiveDistribution

    @classmethod
    def of(cls: type[D], inner: PredictiveDistribution, *own: Any) -> D:
        return cls(inner.support, inner.predictors, inner, *own)

    @property
    def largest(self) -> Tensor:
        return self.inner.largest

    @property
    def width(self) -> int:
        return self.inner.width

    @property
    def inversion_effort(self) -> int:
        return self.inner.inversion_effort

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

    def tie(self, y: Tensor) -> tuple[Tensor, Tensor]:
        return self.inner.tie(y)

    def snapped(self, y: Tensor) -> Tensor:
        return self.inner.snapped(y)

    def moment(self, order: int, about: Tensor | float = 0.0) -> Tensor:
        found = super().moment(order, about)
        with torch.no_grad():
            endless = self.inner.moment(order, about).isinf()
        return found.masked_fill(endless, math.inf)


@dataclass(frozen=True)
class Given(Derived):
    """Of rows that are known to exceed ``start``. A mixture is conditioned as a whole."""

    start: Tensor

    def take(self, rows: Rows) -> "Given":
        return Given.of(self.inner.take(rows), self.start[:, rows])

    def hazards(self, y: Tensor) -> Tensor:
        logs = self.inner.logsf(self.start) - self.inner.logsf(y.maximum(self.start))
        return logs.clamp(min=0)[None]

    def logpdf(self, y: Tensor) -> Tensor:
        logs = self.inner.logpdf(y) - self.inner.logsf(self.start)
        return logs.masked_fill(self._passed(y), -math.inf)

    def log_hazard(self, y: Tensor) -> Tensor:
        return self.inner.log_hazard(y).masked_fill(self._passed(y), -math.inf)

    def _passed(self, y: Tensor) -> Tensor:
        return (y < self.start) | ((y == self.start) & self.support.has_mass(y))

    def at_latent(self, z: Tensor) -> Tensor:
        # Through the tail in which the level keeps its digits.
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


@dataclass(frozen=True)
class Competing(Derived):
    """``inner`` is the first of the ``causes``."""

    causes: tuple[PredictiveDistribution, ...]

    @classmethod
    def of(cls, inner: PredictiveDistribution, *own: Any) -> "Competing":
        """The support is the widest of the causes', of which only some may occur before 0."""
        found = super().of(inner, *own)
        supports = (cause.support for cause in (inner, *found.causes))
        return replace(found, support=min(supports, key=lambda support: support.limits[0]))

    @property
    def effort(self) -> int:
        return sum(cause.effort for cause in self.causes)

    def take(self, rows: Rows) -> "Competing":
        causes = tuple(cause.take(rows) for cause in self.causes)
        return Competing.of(causes[0], causes)

    def hazards(self, y: Tensor) -> Tensor:
        return reduce(torch.add, (cause.hazards(y) for cause in self.causes))

    def snapped(self, y: Tensor) -> Tensor:
        return reduce(lambda values, cause: cause.snapped(values), self.causes, y)

    def log_rates(self, y: Tensor) -> Tensor:
        return torch.stack([cause.log_rates(y) for cause in self.causes]).logsumexp(0)

    def knots(self) -> Tensor:
        each = [cause.knots() for cause in self.causes]
        width = max(knots.shape[1] for knots in each)
        return torch.cat([knots.expand(-1, width) for knots in each]).sort(0).values

    def moment(self, order: int, about: Tensor | float = 0.0) -> Tensor:
        found = Hazards.moment(self, order, about)
        with torch.no_grad():
            endless = torch.stack([c.moment(order, about).isinf() for c in self.causes]).all(0)
        return found.masked_fill(endless, math.inf)

    def incidence(self, y: Tensor, cause: int) -> Tensor:
        """The rows lost in a stretch are shared as the causes' hazards in it are.

        So all incidences and survival add up to 1, and for steps this is the matrix exponential.
        """

        def piece(start: Tensor, end: Tensor) -> Tensor:
            before, after = (
                torch.stack([each.hazards(t).clamp(max=1e300) for each in self.causes])
                for t in (start, end)
            )
            rises = (after - before).clamp(min=0)
            total = rises.sum(0).clamp(min=1e-100)
            return ((-before.sum(0)).exp() * -(-total).expm1() / total * rises[cause]).mean(0)

        knots = self.knots()
        if not self.support.steps:
            steps = torch.arange(_SPLITS, dtype=REAL)[:, None] / _SPLITS
            logs = knots.clamp(min=1e-300).log()
            finer = (logs[:-1, None] + steps * logs.diff(dim=0)[:, None]).flatten(0, 1).exp()
            knots = torch.cat([0 * knots[:1] - 1e-300, finer])
        return accumulate(knots, y, piece)
