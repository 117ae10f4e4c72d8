"""Fits in which a parameter other than the location runs to the end of its range."""

from dataclasses import replace

import torch

from drift_formula.engine.optimise.linear_algebra import given_some
from drift_formula.engine.optimise.optimiser import Estimate
from drift_formula.fitting.model_design import ModelDesign, Refit
from drift_formula.terms.linear import Intercept


def fix_degenerate(design: ModelDesign, estimate: Estimate, refit: Refit) -> Estimate:
    """Return a failed fit again, with any parameter fixed along which it has no maximum.

    Where a density is unbounded, only rounding error decides whether the optimiser fails.
    """
    theta = estimate.theta.to(design.device)
    degenerate = design.row_sum.likelihood.is_degenerate
    if not (estimate.failure or degenerate(lambda: design.given_modes(theta).eta(theta))):
        return estimate
    values = design.family.replacements(design.row_sum.eta(theta))
    if not values:
        return estimate
    start = design.start()
    held = torch.stack([design.layout.mask(part) for part in values]).any(0) & start.active
    for placed in design.layout:
        if placed.part in values and isinstance(placed.term, Intercept):
            start.theta[placed.span] = values[placed.part]
    found = refit(design, design, replace(start, active=start.active & ~held))
    if found.failure:
        return estimate
    return replace(found, active=found.active | held, separated=found.separated | held)


def hold_boundaries(design: ModelDesign, estimate: Estimate) -> Estimate:
    """Return the estimate conditional on any parameter that is at its boundary.

    Its huge variance would turn rounding errors into standard errors, in a sandwich or in a
    prediction. If the intercept follows it, only their sum is estimated, and the data are not
    separated.
    """
    if not estimate.separated.any() or not (parts := design.boundaries(estimate)):
        return estimate
    held = torch.stack([design.layout.mask(part) for part in parts]).any(0) & estimate.active
    runaway = [
        p for p in design.layout if p.part == "location" and estimate.separated[p.span].any()
    ]
    follows = [type(p.term) for p in runaway] == [Intercept]
    separated = estimate.separated & ~(design.layout.mask("location") & follows)
    return replace(estimate, covariance=given_some(estimate.covariance, held), separated=separated)
