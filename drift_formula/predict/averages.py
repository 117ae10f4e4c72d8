"""Predictions averaged over rows, with delta-method confidence intervals.

This is regression standardisation. The population's distribution is the weighted mixture of the
rows' predictive distributions, so its mean and probabilities are averages over rows. Its quantiles,
hazard and cumulative hazard are computed from the averaged distribution function and density.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy import optimize
from torch import Tensor

from drift_formula.engine.device import real
from drift_formula.exceptions import DataError, DataWarning, warn
from drift_formula.fitted.model import FittedModel
from drift_formula.fitting.checks.data_quality import warn_of_distant_rows
from drift_formula.formula.spelling import listing
from drift_formula.inference.adjustment import only_in_networks
from drift_formula.inference.coefficients import critical_value, with_saved_design_df
from drift_formula.predict.delta import Linearised, RowAverages
from drift_formula.predict.distribution import level_numbers, row_chunks
from drift_formula.predict.extrapolation import Extrapolation
from drift_formula.predict.population import Population, Setting, check_count, settings_of
from drift_formula.predict.quantities import (
    QUANTILE,
    QUANTITIES,
    Request,
    as_levels,
    bounded_interval,
    mean_of,
    normal_interval,
)

# A relative tolerance for probabilities, so that the quantile at P(Y <= k) is k despite rounding.
_TOLERANCE = 1e-10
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
    width : Tensor or float
        The width of the range of possible values.
    """

    estimate: Linearised
    standard_errors: Tensor
    interval: Tensor
    width: Tensor | float


@dataclass(frozen=True)
class Mixture(RowAverages):
    """A mixture of rows' distributions. An ordinal response takes the values ``levels``."""

    levels: np.ndarray | None

    def average(self, request: Request, alpha: float) -> Average:
        """Return the quantity, with confidence intervals at the level ``1 - alpha``."""
        which, points, support = request.which, request.points, self.distribution.support
        if QUANTITIES.get(which) is QUANTILE:
            return self._quantiles(points[:, 0], alpha)
        if which in ("cdf", "survival", "cumhazard"):
            return self._tail(which, points, alpha)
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
        standard_errors = found.standard_errors(self.fit).where(found.values.isfinite(), math.nan)
        critical = found.critical_values(self.fit, alpha)
        interval = bounded_interval(found.values, critical * standard_errors, low, high)
        return Average(found, standard_errors, interval, high - low)

    def _hazard(self, points: Tensor) -> Linearised:
        density = self.of(QUANTITIES["density"].value, points)
        # Those at risk at a value that has mass include those who have it.
        mass = self.distribution.support.has_mass(points[:, 0])
        at_risk = self.of(QUANTITIES["survival"].value, points)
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
        found = self.of(QUANTITIES["cdf" if below else "survival"].value, points)
        found = Linearised(found.values.clamp(0, 1), found.gradients)
        standard_errors = found.standard_errors(self.fit)
        latent = (base.ppf if below else base.isf)(found.values)
        logs = (base.logcdf if below else base.logsf)(
            self._latent_interval(latent, standard_errors, found.critical_values(self.fit, alpha))
        )
        if which != "cumhazard":
            return Average(found, standard_errors, logs.exp().sort(0).values, 1.0)
        found = found.mapped(found.values.log().abs(), -1 / found.values)
        return Average(found, found.standard_errors(self.fit), logs.abs(), math.inf)

    def _quantiles(self, probabilities: Tensor, alpha: float) -> Average:
        """Return quantiles with Woodruff's intervals, which invert those of the cdf."""
        distribution, support = self.distribution, self.distribution.support
        latent = distribution.link.ppf(probabilities)
        values = self._at_latents(latent)
        points = values.clamp(max=support.below_top)[:, None]
        if not distribution.support.steps:
            points = points.where(values.isfinite()[:, None], 0.0)
        survival = self.of(QUANTITIES["survival"].value, points)
        standard_errors = survival.standard_errors(self.fit)
        critical = survival.critical_values(self.fit, alpha)
        interval = self._at_latents(self._latent_interval(latent, standard_errors, critical))
        if distribution.support.steps:
            window = self._latent_interval(latent, standard_errors, _Z_95)
            ends = interval if (critical == _Z_95).all() else self._at_latents(window)
            density = (distribution.link.logcdf(window).exp().diff(dim=0) / ends.diff(dim=0))[0]
        elif support.discrete:
            density = torch.zeros_like(values)
        else:
            density = torch.cat([distribution.logpdf(y[None]).exp() @ self.shares for y in points])
        # A quantile on a value that has mass moves in jumps, so it has no derivative.
        smooth = ~support.has_mass(values) & values.isfinite() & (density > 0) & density.isfinite()
        found = survival.mapped(values, (1 / density).where(smooth, 0.0))
        standard_errors = found.standard_errors(self.fit).where(smooth, math.nan)
        return Average(found, standard_errors, interval, support.limits[1] - support.limits[0])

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

        # A mixture's quantile lies between the smallest and largest quantile of its components.
        chunks = (distribution.take(some) for some in row_chunks(distribution, 1, True))
        row_quantiles = torch.cat([chunk.at_latent(z.view(1, 1))[0] for chunk in chunks])
        low, high = float(row_quantiles.min()), float(row_quantiles.max())
        if low == high or not goal:
            return low if z < 0 else high
        if excess(low) >= -_TOLERANCE:
            return low
        if not (support.discrete or distribution.support.steps):
            if excess(top := min(high, support.below_top)) <= 0:
                return high
            return optimize.brentq(excess, low, top, xtol=1e-300, rtol=1e-13, maxiter=2_000)
        while low < (middle := _middle(low, high, support.discrete)) < high:
            low, high = (low, middle) if excess(middle) >= -_TOLERANCE else (middle, high)
        # The bisection ends at the smallest value that is tied with the time of a jump.
        return float(distribution.tied_to_observed(real([[high]])).max())


def _middle(low: float, high: float, whole: bool) -> float:
    """Return the midpoint for a bisection, of whole numbers or of positive floats.

    Positive floats are ordered as their bit patterns are, so bisecting those ends exactly on a
    jump.
    """
    if whole:
        return (low + high) // 2
    start, end = np.array([low, high]).view(np.int64)
    return float((start + (end - start) // 2).view(np.float64))


@dataclass(frozen=True)
class Averaging:
    """A quantity to average, with the settings that all its averages share.

    Attributes
    ----------
    alpha : float
        The confidence intervals have the level ``1 - alpha``.
    warnings : dict
        The distinct warnings that have been collected, in order, as its keys.
    """

    fitted: FittedModel
    request: Request
    alpha: float
    warnings: dict[str, None] = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        fitted: FittedModel,
        which: str | None,
        at: Any,
        cause: Any,
        alpha: float,
        pairs: bool = False,
    ) -> "Averaging":
        """Check the arguments. ``pairs`` marks a contrast, which may also be of the location."""
        location_contrast = pairs and which == "location"
        if not fitted.family.has_absolute_risk() and not location_contrast:
            raise ValueError(
                f"{fitted.encoder.model.name} conditions away each set's own risk, so its rows "
                "have no probabilities to average. Report ratios(), or fit logit with re() for the "
                "sets."
            )
        of_rows = [each.name for each in fitted.family.parameters if not each.is_share]
        if which in (*of_rows, "terms") and not location_contrast:
            raise ValueError(
                f"which={which!r} describes one row, and a mixture of rows has none. Ask for the "
                "mean, a quantile or a probability, or for a contrast() of the location."
            )
        request = Request.of(fitted, which, at, cause)
        of_cause = cause is not None and fitted.encoder.by_cause
        if of_cause and request.which not in ("incidence", "location"):
            raise ValueError(
                f"One cause's {which} in a population depends on whom the other causes remove, so "
                'it is not an average over rows. Ask for which="incidence".'
            )
        critical_value(alpha)  # raises an error if alpha is out of range
        return cls(with_saved_design_df(fitted), request, alpha)

    @property
    def of_quantiles(self) -> bool:
        return QUANTITIES.get(self.request.which) is QUANTILE

    def mixtures(self, population: Population, setting: Setting) -> Iterator[Mixture]:
        """Yield the mixture of each group's rows, with their covariates set as given."""
        rows, levels = population.rows(setting), level_numbers(self.fitted.encoder)
        for placed, unseen in self.fitted.new_groups(rows):
            self._warning(
                f"{int(unseen.sum()):,} row(s) have a level of {placed.label} that the fit did "
                "not see. Its effect is taken as 0, which the confidence intervals do not allow "
                "for."
            )
        for group, weights in population.grouped(rows):
            if self.request.which == "proportion" and group.trials is not None:
                weights = weights * group.trials
            yield Mixture(self.fitted, group, real(weights / weights.sum()), levels)

    def over(self, mixture: Mixture) -> Average:
        """Return the quantity of this mixture, and collect any warnings about it."""
        if self.request.which == "location":
            return self._location(mixture)
        mixture.check_gradient_size(len(self.request.points))
        found = mixture.average(self.request, self.alpha)
        extrapolation = Extrapolation(mixture.distribution, self.fitted.open_ends)
        values, request = found.estimate.values, self.request
        if request.which == "mean":
            messages = extrapolation.of_average_mean(values, mixture.shares)
        elif self.of_quantiles:
            messages = extrapolation.of_average_quantiles(request.which, values)
        else:
            messages = extrapolation.of_average_at(request.points[:, 0], request.at)
        self.warnings.update(dict.fromkeys(messages))
        return found

    def _location(self, mixture: Mixture) -> Average:
        """Return the mean of the rows' locations, up to a constant."""
        cause = self.request.cause
        unit = [*self.fitted.parts.values()][cause].predictors["location"].unit
        found = mixture.of(lambda c, _: unit * c.by_cause[cause].location[0], self.request.points)
        standard_errors = found.standard_errors(mixture.fit)
        critical = found.critical_values(mixture.fit, self.alpha)
        interval = normal_interval(found.values, critical * standard_errors)
        return Average(found, standard_errors, interval, np.inf)

    def _warning(self, message: str) -> None:
        self.warnings[message] = None

    def warn(self, *changed: str) -> None:
        """Issue the collected warnings. ``changed`` names the covariates that were set."""
        terms = ((fit, placed) for fit in self.fitted.parts.values() for placed in fit.layout)
        if any(fit.separated[p.span].any() and p.part not in fit.boundaries for fit, p in terms):
            self._warning(
                "An effect in this fit is infinite, and these confidence intervals treat it as "
                "known. They are too narrow for an average over rows that it applies to."
            )
        if networks := self.fitted.networks:
            adam = self.fitted.method == "adam"
            self._warning(
                f"These confidence intervals treat the network of {listing(networks)} as known, "
                "so they are too narrow. For intervals that allow for a neural term's shape, "
                + ("fit nb or nb2 by the default method." if adam else "use nb or nb2.")
            )
        if inputs := [name for name in changed if name in only_in_networks(self.fitted.encoder)]:
            self._warning(
                f"Only a network reads {listing(inputs)}. Early stopping shrinks its effect, so "
                "the estimate may be badly biased, and the confidence interval and any p-value "
                f"cannot be trusted. Put a term such as nb({inputs[0]}), or a factor's main "
                "effect, beside it."
            )
        for message in (*self.fitted.interval_warnings, *self.warnings):
            warn(message, DataWarning)

    def table(
        self, keys: pd.DataFrame, groups: pd.DataFrame, columns: dict[str, Any]
    ) -> pd.DataFrame:
        """Return a table with a row for each key, group and point, nested in that order."""
        at = self.request.at
        names = [*keys, *groups, "at", *columns]
        if twice := [name for name in dict.fromkeys(names) if names.count(name) > 1]:
            raise DataError(
                f"The result would have two columns named {twice[0]!r}. Copy the column under "
                "another name in newdata, and use that."
            )
        places = np.indices((len(keys), len(groups), len(at))).reshape(3, -1)
        frames = zip((keys, groups, pd.DataFrame({"at": at})), places, strict=True)
        parts = [frame.iloc[rows].reset_index(drop=True) for frame, rows in frames]
        return pd.concat([*parts, pd.DataFrame(columns)], axis="columns")


def interval_columns(values: Any, standard_errors: Any, interval: Any) -> dict[str, np.ndarray]:
    """Return the columns of estimates and intervals. Rounding never puts an estimate outside."""
    estimate, (lower, upper) = torch.cat(values).numpy(), torch.cat(interval, dim=1).numpy()
    return {
        "estimate": estimate,
        "se": torch.cat(standard_errors).numpy(),
        "lower": np.minimum(lower, estimate),
        "upper": np.maximum(upper, estimate),
    }


def population_for(
    averaging: Averaging,
    fitted: FittedModel,
    newdata: Any,
    by: Any,
    settings: list[Setting],
    along: str | None = None,
) -> Population:
    """Return the rows to average over, after checking them against what was asked."""
    population = Population.of(fitted, newdata, by, settings[0], along)
    check_count(len(settings) * len(population.groups))
    # A contrast of the location may be the same in every row, and is checked later.
    if averaging.request.which != "location":
        population.require_one_row_per_subject()
    if newdata is not None:
        warn_of_distant_rows(averaging.fitted, population.rows(settings[0]))
    return population


def average(
    averaging: Averaging,
    fitted: FittedModel,
    chosen: Mapping[str, Any] | None,
    by: Any,
    newdata: Any,
) -> pd.DataFrame:
    """Return the table of ``results.average``. ``chosen`` is its argument ``set``."""
    settings = settings_of(fitted, chosen)
    population = population_for(averaging, fitted, newdata, by, settings)
    found = [
        averaging.over(each)
        for setting in settings
        for each in averaging.mixtures(population, setting)
    ]
    estimates = ((each.estimate.values, each.standard_errors, each.interval) for each in found)
    columns: dict[str, Any] = interval_columns(*zip(*estimates, strict=True))
    if averaging.of_quantiles and fitted.encoder.response_levels:
        for name in "estimate", "lower", "upper":
            columns[name] = as_levels(fitted.encoder, columns[name])
    labels = pd.DataFrame(settings, range(len(settings)))
    table = averaging.table(labels, population.groups, columns)
    if len(population.groups) > 1 and not fitted.encoder.formula.terms:
        warn(
            "The model has no terms, so every group gets the same average. For each group's own, "
            f"fit a model of {listing(list(population.groups))}.",
            DataWarning,
        )
    averaging.warn(*settings[0])
    return table
