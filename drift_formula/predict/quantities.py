"""The quantities that can be predicted, and confidence intervals that stay within their range.

A normal interval is computed on an unbounded scale and transformed back. That scale is the logit
between two finite bounds, the log of the distance from a single one, and otherwise the identity.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from drift_formula.data import Encoder
from drift_formula.data.columns import level_labels
from drift_formula.data.response import find_cause
from drift_formula.distributions.standard import log1mexp
from drift_formula.engine.device import real
from drift_formula.exceptions import DataError
from drift_formula.families.distribution import PredictiveDistribution
from drift_formula.families.quadrature import Rule
from drift_formula.fitted.model import FittedModel
from drift_formula.formula.spelling import listing, suggest
from drift_formula.predict.distribution import expectation

_ROUNDS = 14  # each at least halves the gap, which ends below 1e-4 of the interval's width
_ABOVE = 1 + 1e-10  # a factor that takes a cumulative hazard just past a jump

# Returns the cumulative hazard at times of shape (points, rows), and the two edges of its band.
Band = Callable[[Tensor], tuple[Tensor, Tensor, Tensor]]


def to_unbounded(values: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """Transform values between ``low`` and ``high``, which may be infinite, to the real line."""
    above = (values - low).clamp(min=0).where(low.isfinite(), 1.0)
    below = (high - values).clamp(min=0).where(high.isfinite(), 1.0)
    return (above.log() - below.log()).where(low.isfinite() | high.isfinite(), values)


def from_unbounded(z: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """Invert `to_unbounded`."""
    between = (low + (high - low) * z.sigmoid()).minimum(high)
    return torch.where(
        low.isfinite(),
        between.where(high.isfinite(), low + z.exp()),
        (high - (-z).exp()).where(high.isfinite(), z),
    )


def normal_interval(values: Tensor, margins: Tensor) -> Tensor:
    """Return the values less and plus their margins, stacked as (2, points)."""
    return values + real([[-1.0], [1.0]]) * margins


def bounded_interval(values: Tensor, margins: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """Return the intervals as (2, points), given their half-widths on the values' own scale."""
    slopes = (1 / (values - low) + 1 / (high - values)).where(low.isfinite() | high.isfinite(), 1.0)
    ends = normal_interval(to_unbounded(values, low, high), margins * slopes)
    inside = (low < values) & (values < high)
    found = from_unbounded(ends, low, high).where(inside, normal_interval(values, margins))
    return found.clamp(low, high)


def band_crossings(
    distribution: PredictiveDistribution, levels: Tensor, band: Band
) -> tuple[Tensor, Tensor]:
    """Return confidence intervals for the quantiles of a step curve, as in R's ``survfit``.

    They end where the edges of the curve's confidence band first reach the probabilities
    ``levels``.
    """
    goal = -(-levels).log1p().expand(-1, len(distribution))

    def reaching(hazard: Tensor) -> Tensor:
        return distribution.at_latent(hazard.clamp(min=1e-300).log())

    def lower_margin(y: Tensor) -> Tensor:
        hazard, bottom, _ = band(y)
        return (hazard - bottom).nan_to_num(0.0)

    hazard, bottom, top = band(reaching(goal))
    # The band widens with time, so this iteration approaches the point where its lower edge reaches
    # the goal from below.
    upper = reaching(goal + (hazard - bottom).nan_to_num(0.0))
    for _ in range(_ROUNDS):
        if torch.equal(upper, upper := upper.maximum(reaching(goal + lower_margin(upper)))):
            break
    # The upper edge never decreases, so its crossing is found by bisecting the event times.
    times = distribution.atoms
    assert times is not None
    latest = reaching(goal.minimum(hazard)).masked_fill(top < goal, math.inf)
    earliest = reaching((goal - (top - hazard).nan_to_num(0.0)).clamp(min=0) * _ABOVE)
    ends = earliest.where(latest.isfinite(), latest), latest
    low, high = (torch.searchsorted(times, end.contiguous()) for end in ends)
    while (left := low < high).any():
        middle = (low + high) // 2
        reached = band(times[middle])[2] >= goal
        low, high = (middle + 1).where(left & ~reached, low), middle.where(left & reached, high)
    return times[high].minimum(latest), upper


Evaluate = Callable[[PredictiveDistribution, Tensor], Tensor]
Bounds = Callable[[PredictiveDistribution, Tensor], tuple[Any, Any]]


@dataclass(frozen=True)
class Quantity:
    """A function of a predictive distribution, and the scale of its confidence interval.

    Attributes
    ----------
    takes : str
        What ``at`` holds: ``values`` of the response, ``probabilities``, or nothing.
    value : callable
        Returns the quantity as (points, rows), given the distribution and the points.
    link : callable
        Returns it on a scale where a normal interval cannot leave its range.
    restore : callable
        Transforms back from that scale, given the distribution, the values there and the points.
    integral : bool
        Whether it evaluates each row's distribution at all its knots.
    bounds : callable, optional
        Returns the ends of its range, if ``link`` is `to_unbounded` with those.
    rule : callable, optional
        Returns the rule by which it rises, if it is an integral up to ``at``.
    """

    takes: str
    value: Evaluate
    link: Evaluate
    restore: Callable[[PredictiveDistribution, Tensor, Tensor], Tensor]
    integral: bool = False
    bounds: Bounds | None = None
    rule: Callable[[PredictiveDistribution], Rule] | None = None


def _latent(distribution: PredictiveDistribution, y: Tensor) -> Tensor:
    return distribution.latent(y)[0]


def _of_latent(function: Callable[[Any, Tensor], Tensor], value: Evaluate) -> Quantity:
    """Return a tail probability or cumulative hazard, with intervals on the latent scale.

    For a step curve of independent rows they are on the scale of the cumulative hazard, as in R's
    ``survfit``. With clusters that scale is too skewed, as few of them have had an early event.
    """

    def as_in_survfit(distribution: PredictiveDistribution) -> bool:
        return distribution.support.steps and not distribution.clustered_baseline

    def link(distribution: PredictiveDistribution, y: Tensor) -> Tensor:
        if as_in_survfit(distribution):
            return distribution.hazards(y)[0]
        return _latent(distribution, y)

    def restore(distribution: PredictiveDistribution, z: Tensor, _: Tensor) -> Tensor:
        return function(
            distribution.link, z.clamp(min=0).log() if as_in_survfit(distribution) else z
        )

    return Quantity("values", value, link, restore)


def _of_log(log: Evaluate) -> Quantity:
    """Return a density or hazard, with intervals on the log scale.

    At a value that has a point mass it is a probability, and they are on the logit scale.
    """

    def link(distribution: PredictiveDistribution, y: Tensor) -> Tensor:
        logs = log(distribution, y)
        mass = distribution.support.has_mass(y)
        return logs - log1mexp(logs.clamp(max=-1e-300).where(mass, -math.inf))

    return Quantity(
        "values",
        lambda c, y: log(c, y).exp(),
        link,
        lambda c, value, y: value.sigmoid().where(c.support.has_mass(y), value.exp()),
    )


def _quantile(distribution: PredictiveDistribution, p: Tensor) -> Tensor:
    return distribution.quantile(p)


def quantile_link(
    distribution: PredictiveDistribution, p: Tensor, known: Tensor | None = None
) -> Tensor:
    """Return the latent quantile, with the gradient of the latent value at the estimate."""
    with torch.no_grad():
        y = _quantile(distribution, p) if known is None else known
    z = _latent(distribution, y.clamp(max=distribution.support.below_top)).nan_to_num(0.0, 0.0, 0.0)
    return distribution.link.ppf(p) + z - z.detach()


def _bounded(takes: str, value: Evaluate, bounds: Bounds, integral: bool = True) -> Quantity:
    """Return a quantity whose intervals stay within its ``bounds``."""

    def link(distribution: PredictiveDistribution, at: Tensor) -> Tensor:
        return to_unbounded(value(distribution, at), *map(real, bounds(distribution, at)))

    def restore(distribution: PredictiveDistribution, linked: Tensor, at: Tensor) -> Tensor:
        return from_unbounded(linked, *map(real, bounds(distribution, at)))

    return Quantity(takes, value, link, restore, integral, bounds)


def mean_of(levels: np.ndarray | None) -> Quantity:
    """Return the mean as a quantity. An ordinal response takes the values ``levels``."""
    return _bounded(
        "",
        lambda c, _: expectation(c, levels)[None],
        lambda c, _: c.support.limits if levels is None else (levels[0], levels[-1]),
    )


def incidence_of(cause: int) -> Quantity:
    """Return the cumulative incidence of the cause with this index as a quantity."""
    found = _bounded("values", lambda c, y: c.incidence(y, cause), lambda c, _: (0, 1))
    return replace(found, rule=lambda c: c.incidence_rule(cause))


def _share(part: str) -> Quantity:
    """Return a parameter that is the probability of a class of rows as a quantity."""
    return _bounded("", lambda c, _: c.share(part), lambda c, _: (0, 1), False)


QUANTILE = Quantity("probabilities", _quantile, quantile_link, lambda c, z, _: c.at_latent(z))
DENSITY = _of_log(lambda c, y: c.logpdf(y))
_RMST = _bounded(
    "values", lambda c, t: c.restricted_moment(t), lambda c, t: (c.support.limits[0], t)
)
QUANTITIES = {
    "median": QUANTILE,
    "quantile": QUANTILE,
    "cdf": _of_latent(lambda base, z: base.logcdf(z).exp(), lambda c, y: c.logcdf(y).exp()),
    "survival": _of_latent(lambda base, z: base.logsf(z).exp(), lambda c, y: c.logsf(y).exp()),
    "density": DENSITY,
    "hazard": _of_log(lambda c, y: c.log_hazard(y)),
    "cumhazard": _of_latent(lambda base, z: base.logsf(z).abs(), lambda c, y: c.logsf(y).abs()),
    "probabilities": DENSITY,
    "rmst": replace(_RMST, rule=lambda c: c.moment_rule()),
    "incidence": incidence_of(0),
    "proportion": _bounded("", lambda c, _: c.proportion(), lambda c, _: (0, 1), integral=False),
}


def taken_by(which: str | None) -> str:
    """Return what ``at`` holds for this quantity, or an empty string if it takes none."""
    return QUANTITIES[which].takes if which in QUANTITIES and which != "median" else ""


@dataclass(frozen=True)
class Request:
    """The checked arguments ``which``, ``at`` and ``cause`` of a prediction.

    Attributes
    ----------
    points : Tensor
        The values of ``at`` on the model's scale, as a column.
    at : Index
        Those values as they were given.
    labels : Index, optional
        The columns of the result. It is None if the result has one value for each row.
    cause : int
        The index of the cause among the model's, which is 0 unless ``names_cause``.
    """

    which: str
    points: Tensor
    labels: pd.Index | None
    at: pd.Index
    cause: int = 0
    names_cause: bool = False

    @property
    def quantity(self) -> Quantity:
        """The quantity. It does not cover the mean, or a parameter other than a share of rows."""
        if self.which not in QUANTITIES:
            return _share(self.which)
        return incidence_of(self.cause) if self.which == "incidence" else QUANTITIES[self.which]

    @classmethod
    def of(cls, fitted: FittedModel, which: str | None, at: Any, cause: Any = None) -> "Request":
        """Check the arguments against the model, and fill in their defaults."""
        encoder, outcome = fitted.encoder, fitted.encoder.model.outcome
        family, offered = fitted.family, ("mean", *QUANTITIES, *encoder.parts)
        largest = family.largest_count
        if which is None:
            usual = {
                "incidence": cause is not None,
                "probabilities": outcome == "ordinal",
                "median": encoder.censored,
                "proportion": encoder.formula.response.trials,
            }
            which = next((name for name, applies in usual.items() if applies), "mean")
            which = family.default_quantity or which
        if which not in offered:
            hint = suggest(str(which), (*offered, "terms"))
            raise ValueError(
                f"which={which!r} is not known.{hint} Choose from {listing(offered, 20)}. "
                'predict also takes "terms".'
            )
        if which == "probabilities" and outcome in ("real", "positive"):
            raise ValueError(f"{encoder.model.name} is continuous: ask for its density or its cdf.")
        if encoder.classes:  # whose location cancels
            family.require(which)
        place = place_of(fitted, which, cause)
        if not (takes := taken_by(which)):
            if at is not None:
                raise ValueError(
                    f"which={which!r} takes no at=. Say what to predict there, as in which='cdf'."
                )
            return cls(
                which, real([[0.5]]), None, pd.Index(np.full(1, np.nan)), place, cause is not None
            )
        if at is None and takes == "values" and encoder.response_levels:
            at = level_labels(encoder.response_levels)
        elif at is None and takes == "values" and outcome == "count" and largest <= 1000:
            at = np.arange(int(largest) + 1)
        elif at is None:
            takes = "times" if takes == "values" and outcome == "positive" else takes
            raise ValueError(f"which={which!r} needs at=, the {takes} at which to evaluate it.")
        points = encoder.response_values(at) if takes == "values" else _probabilities(at)
        if not len(points):
            raise ValueError("at is empty.")
        least = -np.inf if outcome == "real" else 0
        if which == "rmst" and not ((least < points) & (points < np.inf)).all():
            raise DataError(f"The restricted mean needs a finite horizon above 0, not at={at!r}.")
        labels = pd.Index(list(at) if np.ndim(at) else [at])
        return cls(
            which,
            real(points)[:, None],
            labels if np.ndim(at) else None,
            labels,
            place,
            cause is not None,
        )


def place_of(fitted: FittedModel, which: str, cause: Any) -> int:
    """Check that the model has this quantity, and return the index of the cause."""
    family, encoder = fitted.family, fitted.encoder
    causes, parts = encoder.causes, encoder.parts
    if not causes and (which == "incidence" or cause is not None):
        raise ValueError(
            "Only the response Causes(time, status) has causes and their incidence. With one kind "
            'of event, ask for which="cdf".'
        )
    if which == "rmst" and encoder.response_levels:
        raise ValueError('Levels have no restricted mean. Ask for which="cdf".')
    if which not in parts:
        family.require(which)
    if not causes or (cause is None and which not in ("incidence", *parts)):
        return 0
    if which not in ("incidence", "hazard", "cumhazard", *parts):
        raise ValueError(
            f"The {which} is that of the first event of any cause, so it takes no cause=. For one "
            'cause, ask for which="incidence".'
        )
    return find_cause(cause, causes, "cause=")


def _probabilities(at: Any) -> np.ndarray:
    try:
        points = np.atleast_1d(np.asarray(at, dtype=float))
    except (TypeError, ValueError):
        points = np.array([np.nan])
    if points.ndim > 1 or not ((points >= 0) & (points <= 1)).all():
        raise DataError(f"For quantiles, at must hold probabilities between 0 and 1, not {at!r}.")
    return points


def as_levels(encoder: Encoder, positions: np.ndarray) -> Any:
    """Return the response's levels at these indices, which may be NaN."""
    labels = level_labels(encoder.response_levels)
    found = pd.Categorical.from_codes(np.nan_to_num(positions, nan=-1).astype(int), labels, True)
    return np.asarray(found) if labels.dtype.kind in "iuf" else found
