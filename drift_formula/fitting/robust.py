"""Estimates of the scores' covariance other than the observed information."""

import numpy as np
import torch
from torch import Tensor

from drift_formula.engine.binning import EXACT_ROWS, bin_codes
from drift_formula.engine.device import whole
from drift_formula.engine.newton import Estimate
from drift_formula.engine.objective import Problem
from drift_formula.engine.spacing import Spacing, tally
from drift_formula.fitting.model_design import ModelDesign


def score_covariance(problem: Problem, estimate: Estimate, clusters: np.ndarray | None) -> Tensor:
    """The empirical covariance M of the scores. A row of weight 2 is two rows of one cluster."""
    theta = estimate.theta.to(problem.weights.device)
    if clusters is None:
        return problem.outer_product(theta).cpu()
    index = whole(clusters).to(theta.device)
    totals = theta.new_zeros(int(index.max()) + 1, len(theta))
    for rows, scores in problem.scores(theta):
        totals.index_add_(0, index[rows], scores * problem.weights[rows, None])
    return (totals.T @ totals).cpu()


def sandwich(estimate: Estimate, meat: Tensor) -> Tensor:
    """V (M + S) V. The penalty S stays in the middle, so that bands allow for smoothing bias."""
    return estimate.covariance @ (meat + torch.diag(estimate.precision)) @ estimate.covariance


def expected_information(assembly: ModelDesign, estimate: Estimate) -> Tensor | None:
    """The location's information, with each row's averaged over rows of a similar location.

    A wiggly column rests on few rows, whose observed information can by chance be far too small.
    Among many rows that does not happen, and the result is None.
    """
    problem, rows = assembly.problem, assembly.rows
    penalised = estimate.penalties.shapes[:, problem.span("location")].any()
    if len(rows) > EXACT_ROWS or not penalised or not estimate.covariance.isfinite().all():
        return None
    theta = estimate.theta.to(assembly.device)
    eta, weights = problem.eta(theta), problem.weights.cpu()
    location = eta["location"].cpu().round(decimals=8)  # so that copies of a row are tied
    variance = (2 * eta["scale"].cpu()).exp() if "scale" in eta else 1.0
    observed = problem.row_derivatives(theta)[2]["location", "location"].cpu() * variance
    spacing = Spacing.of(*tally(location.numpy(), rows.weights))
    bins = bin_codes(spacing.standardise(location), spacing, int(weights.sum() ** 0.5 / 3) + 1)
    means = torch.bincount(bins, weights * observed) / torch.bincount(bins, weights)
    constants = assembly.laid.reference.constants(rows)
    design = assembly.design(
        [*constants, *(b.columns for b in assembly.blocks["location"])], weights
    )
    gram = design.cross(design, weights * means[bins].clamp(min=0) / variance)
    count = sum(block.width for block in constants)
    shared = torch.linalg.pinv(gram[:count, :count], hermitian=True) @ gram[:count, count:]
    return gram[count:, count:] - gram[count:, :count] @ shared


def overfitting(assembly: ModelDesign, estimate: Estimate) -> float:
    """n / (n - edf), by which smooth terms inflate variances for a discrete response.

    For a continuous one, `Problem.restriction` has already allowed for it.
    """
    problem = assembly.problem
    smooth, location = torch.as_tensor(problem.smooth).cpu(), problem.span("location")
    if not assembly.laid.reference.flow.support.discrete or not smooth.any():
        return 1.0
    spent = float(estimate.edf[location][smooth | (estimate.precision[location] == 0)].sum())
    return 1 / max(1 - spent / assembly.rows.weights.sum(), 0.5)
