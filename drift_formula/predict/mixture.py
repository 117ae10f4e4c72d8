"""Quantities of a mixture of rows' distributions, with gradients and confidence intervals.

A mean or a probability of the mixture is the average of the rows' own. A quantile, a hazard or a
cumulative hazard is not: each follows from the averaged distribution function and density.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from scipy import optimize
from torch import Tensor

from drift_formula.engine.device import real
from drift_formula.inference.coefficients import critical_value
from drift_formula.predict.delta import Linearised, Totals
from drift_formula.predict.distribution import row_chunks
from drift_formula.predict.intervals import bounded_interval, normal_interval
from drift_formula.predict.quantities import QUANTILE, QUANTITIES, Request, mean_of

_SLACK = 1e-10  # of a probability, so that the quantile of P(Y <= k) is k despite rounding
# The density of a step curve is estimated over the 95% confidence interval of its quantile.
_WINDOW = critical_value(0.05)


@dataclass(frozen=True)
class Average:
    """An estimated quantity of a mixture, at each of some points.

    Attributes
    ----------
    errors : Tensor
        The standard errors.
    interval : Tensor
        The confidence intervals, as (2, points).
    width : Tensor or float
        The width of the range of possible values.
    """

    estimate: Linearised
    errors: Tensor
    interval: Tensor
    width: Tensor | float


@dataclass(frozen=True)
class Mixture(Totals):
    """A mixture of rows' distributions. An ordinal response takes the values ``levels``."""

    levels: np.ndarray | None

    def average(self, request: Request, critical: float) -> Average:
        """Return the quantity, with intervals that extend ``critical`` standard errors."""
        which, points, support = request.which, request.points, self.distribution.support
        if QUANTITIES.get(which) is QUANTILE:
            return self._quantiles(points[:, 0], critical)
        if which in ("cdf", "survival", "cumhazard"):
            return self._tail(which, points, critical)
        low, high = real(0.0), real(1.0)
        if which == "mean":
            closed = self.distribution.closed_moments
            found = (self.of if closed else self.integral)(mean_of(self.levels).value, points)
            low, high = real(support.limits if self.levels is None else self.levels[[0, -1]])
            if self.rows.trials is not None:
                high = real(self.rows.trials) @ self.shares
        elif which == "hazard":
            found = self._hazard(points)
        else:
            quantity = request.quantity
            found = (self.integral if quantity.integral else self.of)(quantity.value, points)
        if which in ("density", "hazard"):
            high = high.where(support.has_mass(points[:, 0]), math.inf)
        elif which == "rmst":
            low, high = real(support.limits[0]), points[:, 0].clamp(max=support.limits[1])
        found = Linearised(found.values.clamp(low, high), found.gradients)
        errors = found.errors(self.fit).where(found.values.isfinite(), math.nan)
        return Average(
            found, errors, bounded_interval(found.values, critical * errors, low, high), high - low
        )

    def _hazard(self, points: Tensor) -> Linearised:
        density = self.of(QUANTITIES["density"].value, points)
        # Those at risk at a value that has mass include those who have it.
        mass = self.distribution.support.has_mass(points[:, 0])
        at_risk = self.of(QUANTITIES["survival"].value, points)
        at_risk += density.mapped(density.values * mass, mass.to(density.values))
        return (density.log() - at_risk.log()).exp()

    def _latent_interval(self, latent: Tensor, errors: Tensor, critical: float) -> Tensor:
        """Return intervals for latent values, given their probabilities' standard errors."""
        steps = errors / self.distribution.link.logpdf(latent).exp()
        steps = steps.where(latent.isfinite() & (errors != 0), 0.0)
        return normal_interval(latent, critical * steps)

    def _tail(self, which: str, points: Tensor, critical: float) -> Average:
        """Return the cdf, survival or cumulative hazard, with intervals on the latent scale."""
        base, below = self.distribution.link, which == "cdf"
        found = self.of(QUANTITIES["cdf" if below else "survival"].value, points)
        found = Linearised(found.values.clamp(0, 1), found.gradients)
        errors = found.errors(self.fit)
        latent = (base.ppf if below else base.isf)(found.values)
        logs = (base.logcdf if below else base.logsf)(
            self._latent_interval(latent, errors, critical)
        )
        if which != "cumhazard":
            return Average(found, errors, logs.exp().sort(0).values, 1.0)
        found = found.mapped(found.values.log().abs(), -1 / found.values)
        return Average(found, found.errors(self.fit), logs.abs(), math.inf)

    def _quantiles(self, orders: Tensor, critical: float) -> Average:
        """Return quantiles with Woodruff's intervals, which invert those of the cdf."""
        distribution, support = self.distribution, self.distribution.support
        latent = distribution.link.ppf(orders)
        values = self._at_latents(latent)
        points = values.clamp(max=support.below_top)[:, None]
        if not distribution.support.steps:
            points = points.where(values.isfinite()[:, None], 0.0)
        below = self.of(QUANTITIES["survival"].value, points)
        errors = below.errors(self.fit)
        interval = self._at_latents(self._latent_interval(latent, errors, critical))
        if distribution.support.steps:
            window = self._latent_interval(latent, errors, _WINDOW)
            ends = interval if critical == _WINDOW else self._at_latents(window)
            density = (distribution.link.logcdf(window).exp().diff(dim=0) / ends.diff(dim=0))[0]
        elif support.discrete:
            density = torch.zeros_like(values)
        else:
            density = torch.cat([distribution.logpdf(y[None]).exp() @ self.shares for y in points])
        # A quantile on a value that has mass moves in jumps, so it has no derivative.
        smooth = ~support.has_mass(values) & values.isfinite() & (density > 0) & density.isfinite()
        found = below.mapped(values, (1 / density).where(smooth, 0.0))
        errors = found.errors(self.fit).where(smooth, math.nan)
        return Average(found, errors, interval, support.limits[1] - support.limits[0])

    def _at_latents(self, z: Tensor) -> Tensor:
        return real([self._at_latent(each) for each in z.flatten()]).view(z.shape)

    def _at_latent(self, z: Tensor) -> float:
        """Return the quantile of the mixture at the probability F(z), where F is the link."""
        distribution, support = self.distribution, self.distribution.support
        if z.isnan():
            return math.nan
        sign, tail = (-1, "logsf") if z > 0 else (1, "logcdf")
        goal = float(getattr(distribution.link, tail)(z).exp())

        def excess(y: float) -> float:
            share = getattr(distribution, tail)(real([[y]]))[0].exp() @ self.shares
            return sign * (float(share) / goal - 1)

        # A mixture's quantile lies among those of its parts.
        chunks = (distribution.take(some) for some in row_chunks(distribution, 1, True))
        own = torch.cat([chunk.at_latent(z.view(1, 1))[0] for chunk in chunks])
        low, high = float(own.min()), float(own.max())
        if low == high or not goal:
            return low if z < 0 else high
        if excess(low) >= -_SLACK:
            return low
        if not (support.discrete or distribution.support.steps):
            if excess(top := min(high, support.below_top)) <= 0:
                return high
            return optimize.brentq(excess, low, top, xtol=1e-300, rtol=1e-13, maxiter=2_000)
        while low < (middle := _middle(low, high, support.discrete)) < high:
            low, high = (low, middle) if excess(middle) >= -_SLACK else (middle, high)
        # The bisection ends at the smallest value that is tied with the time of a jump.
        return float(distribution.snapped(real([[high]])).max())


def _middle(low: float, high: float, whole: bool) -> float:
    """Return the midpoint for a bisection, of whole numbers or of positive floats.

    Positive floats are ordered as their bit patterns are, so bisecting those ends exactly on a
    jump.
    """
    if whole:
        return (low + high) // 2
    start, end = np.array([low, high]).view(np.int64)
    return float((start + (end - start) // 2).view(np.float64))
