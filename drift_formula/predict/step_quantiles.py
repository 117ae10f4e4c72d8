"""Limits of a step curve's quantiles: where its band first reaches their level, as in R."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from drift_formula.families.distribution import PredictiveDistribution

_ROUNDS = 14  # each at least halves the distance, so what is left is nothing to the limits' width
_ABOVE = 1 + 1e-10

# The cumulative hazard at values that are (points, rows), and the half-width of its band.
Band = Callable[[Tensor], tuple[Tensor, Tensor]]


def band_crossings(
    conditional: PredictiveDistribution, levels: Tensor, band: Band
) -> tuple[Tensor, Tensor]:
    goal = -(-levels).log1p().expand(-1, len(conditional))

    def reaching(hazard: Tensor) -> Tensor:
        return conditional.at_latent(hazard.clamp(min=1e-300).log())

    estimate = reaching(goal)
    hazard, margin = band(estimate)
    # The band widens with time, so each step stays short of where its lower edge reaches the goal.
    upper = reaching(goal + margin)
    for _ in range(_ROUNDS):
        if torch.equal(upper, upper := upper.maximum(reaching(goal + band(upper)[1]))):
            break
    # Its upper edge only rises, so that crossing is bisected.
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
