"""Confidence intervals that stay within the range of the quantity that they are for.

A normal interval is computed on an unbounded scale and transformed back. That scale is the logit
between two finite bounds, the log of the distance from a single one, and otherwise the identity.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from drift_formula.engine.device import real
from drift_formula.families.distribution import PredictiveDistribution

_ROUNDS = 14  # each at least halves the gap, which ends below 1e-4 of the interval's width
_ABOVE = 1 + 1e-10  # a factor that takes a cumulative hazard just past a jump

# Returns the cumulative hazard at times of shape (points, rows), and the half-width of its band.
Band = Callable[[Tensor], tuple[Tensor, Tensor]]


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

    estimate = reaching(goal)
    hazard, margin = band(estimate)
    # The band widens with time, so this iteration approaches the point where its lower edge reaches
    # the goal from below.
    upper = reaching(goal + margin)
    for _ in range(_ROUNDS):
        if torch.equal(upper, upper := upper.maximum(reaching(goal + band(upper)[1]))):
            break
    # The upper edge never decreases, so its crossing is found by bisection.
    low, high = (goal - margin).clamp(min=0), goal.minimum(hazard)
    lower = reaching(high).masked_fill(hazard + margin < goal, math.inf)
    for _ in range(_ROUNDS):
        if ((reaching(low * _ABOVE) >= lower) | lower.isinf()).all():
            break
        hazard, margin = band(y := reaching(middle := (low + high) / 2))
        reached = hazard + margin >= goal
        low, high = low.where(reached, hazard), middle.where(reached, high)
        lower = y.minimum(lower).where(reached, lower)
    return lower, upper
