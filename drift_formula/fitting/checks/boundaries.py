"""Fits in which the location's intercept follows another parameter to the end of its range."""

from dataclasses import replace

import torch

from drift_formula.engine.optimise.linear_algebra import given_some
from drift_formula.engine.optimise.optimiser import Estimate
from drift_formula.fitting.model_design import ModelDesign
from drift_formula.terms.linear import Intercept


def hold_boundaries(design: ModelDesign, estimate: Estimate) -> Estimate:
    """Return the estimate conditional on a parameter at its boundary, if the intercept follows it.

    Only their sum is then estimated, and the data are not separated. The huge variances of the two
    would turn rounding errors into standard errors, in a sandwich or in a prediction.
    """
    runaway = [
        p for p in design.layout if p.part == "location" and estimate.separated[p.span].any()
    ]
    if [type(p.term) for p in runaway] != [Intercept] or not (parts := design.boundaries(estimate)):
        return estimate
    held = torch.stack([design.layout.mask(part) for part in parts]).any(0) & estimate.active
    separated = estimate.separated & ~design.layout.mask("location")
    return replace(estimate, covariance=given_some(estimate.covariance, held), separated=separated)
