"""Thresholds at infinity, where a stratum has no row on one side of them."""

from dataclasses import replace

import numpy as np
import pandas as pd
import torch

from drift_formula.engine.design.layout import FAMILY_PARAMS
from drift_formula.engine.optimise.optimiser import Estimate
from drift_formula.fitting.model_design import ModelDesign


def with_separation(design: ModelDesign, estimate: Estimate) -> Estimate:
    """Return the estimate, with the whole location marked as separated if it classifies every row.

    A penalty keeps its term finite, so the optimiser cannot detect separation by such a term.
    """
    location = design.layout.mask("location")
    has_densities = design.rows.outcomes.exact.any()
    # Given their random effects, groups can be fitted exactly by a sound model.
    mixed = any(placed.term.integrated for placed in design.layout)
    if has_densities or mixed or not estimate.precision[location].any():
        return estimate
    if not design.classifies_every_row(estimate.theta):
        return estimate
    return replace(estimate, separated=estimate.active.where(location, estimate.separated))


def hold_infinite_thresholds(
    design: ModelDesign, estimate: Estimate, levels: tuple[str, ...]
) -> tuple[Estimate, tuple[str, ...]]:
    """Their names, and the covariance given them. Their own variance would swamp the others'."""
    family, rows, own = design.family, design.rows, design.layout.span(FAMILY_PARAMS)
    if not family.flow_terms or (cuts := family.cut_points(levels)) is None:
        return estimate, ()
    (names, table), strata = cuts, family.flow_terms[0].codes(rows).numpy()
    least = pd.Series(rows.outcomes.upper).groupby(strata).min().to_numpy()[:, None]
    most = pd.Series(rows.outcomes.lower).groupby(strata).max().to_numpy()[:, None]
    positions = np.arange(len(levels) - 1)
    held = np.flatnonzero((positions < least) | (positions > most))
    if not len(held) or not estimate.covariance.isfinite().all():
        return estimate, ()
    # The last step along them is still long, so the curvature is taken anew at its end.
    start = estimate.to(design.device)
    at = design.objective.expand(start.theta)
    covariance = Estimate.at(at, start, estimate.penalties.to(design.device)).covariance.cpu()
    jacobian = table[held] @ family.transform.jacobian(estimate.theta[own])
    shared = jacobian @ covariance[own]
    covariance -= shared.T @ torch.linalg.solve(shared[:, own] @ jacobian.T, shared)
    return replace(estimate, covariance=covariance), tuple(names[j] for j in held)
