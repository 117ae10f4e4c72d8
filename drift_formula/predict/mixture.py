"""The distribution of a population, as the weighted mixture of its rows' distributions.

Its mean and probabilities are averages over the rows. Its quantiles, hazard and cumulative hazard
are computed from the averaged distribution function and density.
"""

import math
from bisect import bisect_left
from dataclasses import dataclass, field, replace

import numpy as np
import scipy
import torch
from torch import Tensor

from drift_formula.engine.device import real, whole
from drift_formula.fitting.covariance.dependence import Dependence
from drift_formula.inference.coefficients import critical_value
from drift_formula.predict.distribution import row_chunks
from drift_formula.predict.linearised import Influence, Linearised
from drift_formula.predict.quantities import (
    QUANTILE,
    QUANTITIES,
    Evaluate,
    Quantity,
    Request,
    bounded_interval,
    mean_of,
    normal_interval,
)
from drift_formula.predict.row_averages import RowAverages, row_values

# A relative tolerance for probabilities, so that the quantile at P(Y <= k) is k despite rounding.
TOLERANCE = 1e-10
# If the cdf is a step function, the density at a quantile is estimated by a difference quotient
# across that quantile's 95% confidence interval.
_Z_95 = critical_value(0.05)


@dataclass(frozen=True)
class Average:
    """An estimated quantity of a mixture, at each of some points.

    Attributes
    ----------
    standard_errors : Tensor
        The standard errors.
    interval : Tensor
        The confidence intervals, as (2, points).
    limits : Tensor
        The range of possible values, in the same shape.
    reason : str
        Why it is the plain average, if a correction was asked for.
    """

    estimate: Linearised
    standard_errors: Tensor
    interval: Tensor
    limits: Tensor
    reason: str = ""


def limits_of(values: Tensor, low: Tensor | float, high: Tensor | float) -> Tensor:
    """Return the range of each of the values, as (2, points)."""
    return torch.stack([real(end).expand(len(values)) for end in (low, high)])


@dataclass(frozen=True)
class Mixture(RowAverages):
    """A mixture of rows' distributions. An ordinal response takes the values ``levels``.

    If the rows are training rows that were ``drawn`` by a survey design, their covariates are
    random too.
    """

    levels: np.ndarray | None
    drawn: Dependence | None = field(default=None, kw_only=True)

    def of(self, value: Evaluate, points: Tensor) -> Linearised:
        return self._with_covariates(super().of(value, points), value, points, False)

    def integral(self, quantity: Quantity, points: Tensor) -> Linearised:
        found = super().integral(quantity, points)
        return self._with_covariates(found, quantity.value, points, True)

    def _with_covariates(
        self, found: Linearised, value: Evaluate, points: Tensor, integral: bool
    ) -> Linearised:
        """Return the averages with the influence of drawing each row, if the rows were drawn."""
        if self.drawn is None:
            return found
        training, each = (
            self.fit.sample.rows,
            row_values(self.distribution, value, points, integral),
        )
        places = whole(np.searchsorted(training.kept, self.rows.kept))
        frequencies = real(training.weights)
        terms = (each - (each @ self.shares)[:, None]) * self.shares / frequencies[places]
        given = (
            terms.nan_to_num(0, 0, 0),
            torch.zeros_like(terms),
            torch.zeros_like(found.gradients),
        )
        return replace(found, influence=Influence(self.drawn, frequencies, places, *given))

    @property
    def stepped(self) -> bool:
        """Whether its distribution function rises in jumps, although the response is continuous."""
        return self.distribution.support.steps

    def mean(self) -> Linearised:
        mean, point = mean_of(self.levels), real([[0.0]])
        closed = self.distribution.closed_moments
        return self.of(mean.value, point) if closed else self.integral(mean, point)

    def proportion(self) -> Linearised:
        return self.of(QUANTITIES["proportion"].value, real([[0.0]]))

    def restricted_mean(self, points: Tensor) -> Linearised:
        return self.integral(QUANTITIES["rmst"], points)

    def density(self, points: Tensor) -> Linearised:
        return self.of(QUANTITIES["density"].value, points)

    def tail(self, points: Tensor, below: bool) -> Linearised:
        """Return the distribution function if ``below``, and otherwise the survival function."""
        return self.of(QUANTITIES["cdf" if below else "survival"].value, points)

    def average(self, request: Request, alpha: float) -> Average:
        """Return the quantity, with confidence intervals at the level ``1 - alpha``."""
        which, points, support = request.which, request.points, self.distribution.support
        if QUANTITIES.get(which) is QUANTILE:
            return self.quantiles(points[:, 0], alpha)
        if which in ("cdf", "survival", "cumhazard"):
            return self._tail(which, points, alpha)
        low, high = real(0.0), real(1.0)
        if which == "mean":
            found = self.mean()
            low, high = real(support.limits if self.levels is None else self.levels[[0, -1]])
            if self.rows.trials is not None:
                high = real(self.rows.trials) @ self.shares
        elif which == "hazard":
            found = self._hazard(points)
        elif which in ("density", "probabilities"):
            found = self.density(points)
        elif which == "rmst":
            found = self.restricted_mean(points)
        elif which == "proportion":
            found = self.proportion()
        else:
            quantity = request.quantity
            competing = quantity.integral and self.fit.encoder.by_cause
            found = (
                self.integral(quantity, points) if competing else self.of(quantity.value, points)
            )
        if which in ("density", "hazard"):
            high = high.where(support.has_mass(points[:, 0]), math.inf)
        elif which == "rmst":
            low, high = real(support.limits[0]), points[:, 0].clamp(max=support.limits[1])
        found = found.clamped(low, high)
        standard_errors = found.standard_errors(self.fit).where(found.values.isfinite(), math.nan)
        critical = found.critical_values(self.fit, alpha)
        interval = bounded_interval(found.values, critical * standard_errors, low, high)
        return Average(found, standard_errors, interval, limits_of(found.values, low, high))

    def _hazard(self, points: Tensor) -> Linearised:
        density = self.density(points)
        # Those at risk at a value that has mass include those who have it.
        mass = self.distribution.support.has_mass(points[:, 0])
        at_risk = self.tail(points, below=False)
        at_risk += density.mapped(density.values * mass, mass.to(density.values))
        return (density.log() - at_risk.log()).exp()

    def _latent_interval(
        self, latent: Tensor, standard_errors: Tensor, critical: Tensor | float
    ) -> Tensor:
        """Return Wald intervals on the link scale, given the probabilities' standard errors."""
        latent_errors = standard_errors / self.distribution.link.logpdf(latent).exp()
        latent_errors = latent_errors.where(latent.isfinite() & (standard_errors != 0), 0.0)
        return normal_interval(latent, critical * latent_errors)

    def _tail(self, which: str, points: Tensor, alpha: float) -> Average:
        """Return the cdf, survival or cumulative hazard, with intervals on the latent scale."""
        base, below = self.distribution.link, which == "cdf"
        found = self.tail(points, below).clamped(0, 1)
        standard_errors = found.standard_errors(self.fit)
        latent = (base.ppf if below else base.isf)(found.values)
        critical = found.critical_values(self.fit, alpha)
        logs = (base.logcdf if below else base.logsf)(
            self._latent_interval(latent, standard_errors, critical)
        )
        # A corrected probability can be 0 or 1 without being certain.
        at_bound = normal_interval(found.values, critical * standard_errors).clamp(0, 1).log()
        logs = logs.where(latent.isfinite() | ~standard_errors.isfinite(), at_bound)
        if which != "cumhazard":
            interval = logs.exp().sort(0).values
            return Average(found, standard_errors, interval, limits_of(latent, 0, 1))
        found = found.mapped(found.values.log().abs(), -1 / found.values)
        limits = limits_of(latent, 0, math.inf)
        return Average(found, found.standard_errors(self.fit), logs.abs().sort(0).values, limits)

    def quantiles(self, probabilities: Tensor, alpha: float) -> Average:
        """Return quantiles with Woodruff's intervals, which invert those of the cdf."""
        distribution, support = self.distribution, self.distribution.support
        latent = distribution.link.ppf(probabilities)
        values = self.at_latents(latent)
        points = values.clamp(max=support.below_top)[:, None]
        if not distribution.support.steps:
            points = points.where(values.isfinite()[:, None], 0.0)
        survival = self.tail(points, below=False)
        standard_errors = survival.standard_errors(self.fit)
        critical = survival.critical_values(self.fit, alpha)
        interval = self.at_latents(self._latent_interval(latent, standard_errors, critical))
        if self.stepped:
            window = self._latent_interval(latent, standard_errors, _Z_95)
            ends = interval if (critical == _Z_95).all() else self.at_latents(window)
            density = (distribution.link.logcdf(window).exp().diff(dim=0) / ends.diff(dim=0))[0]
        elif support.discrete:
            density = torch.zeros_like(values)
        else:
            density = torch.cat([distribution.logpdf(y[None]).exp() @ self.shares for y in points])
        # A quantile on a value that has mass moves in jumps, so it has no derivative.
        smooth = ~support.has_mass(values) & values.isfinite() & (density > 0) & density.isfinite()
        found = survival.mapped(values, (1 / density).where(smooth, 0.0))
        standard_errors = found.standard_errors(self.fit).where(smooth, math.nan)
        return Average(found, standard_errors, interval, limits_of(values, *support.limits))

    def at_latents(self, z: Tensor) -> Tensor:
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

        if goal and (atoms := distribution.atoms) is not None:
            values, end = atoms.numpy(), len(atoms) - 1
            return float(values[bisect_left(values, -TOLERANCE, hi=end, key=excess)])
        # A mixture's quantile lies between the smallest and largest quantile of its components.
        chunks = (distribution.take(some) for some in row_chunks(distribution, 1, True))
        row_quantiles = torch.cat([chunk.at_latent(z.view(1, 1))[0] for chunk in chunks])
        low, high = float(row_quantiles.min()), float(row_quantiles.max())
        if low == high or not goal:
            return low if z < 0 else high
        if excess(low) >= -TOLERANCE:
            return low
        if not support.discrete:
            if excess(top := min(high, support.below_top)) <= 0:
                return high
            return scipy.optimize.brentq(excess, low, top, xtol=1e-300, rtol=1e-13, maxiter=2_000)
        while low < (middle := (low + high) // 2) < high:
            low, high = (low, middle) if excess(middle) >= -TOLERANCE else (middle, high)
        return high
