"""Estimates of the scores' covariance other than the observed information."""

import numpy as np
import torch
from torch import Tensor

from drift_formula.engine.binning import EXACT_ROWS, bin_codes
from drift_formula.engine.device import whole
from drift_formula.engine.optimiser import Estimate
from drift_formula.engine.row_sum import RowSum
from drift_formula.engine.spacing import Spacing, tally
from drift_formula.fitting.model_design import ModelDesign


def score_covariance(objective: RowSum, estimate: Estimate, clusters: np.ndarray | None) -> Tensor:
    """The empirical covariance M of the scores. A row of weight 2 is two rows of one cluster."""
    theta = estimate.theta.to(objective.weights.device)
    if clusters is None:
        return objective.outer_product(theta).cpu()
    index = whole(clusters).to(theta.device)
    totals = theta.new_zeros(int(index.max()) + 1, len(theta))
    for rows, scores in objective.scores(theta):
        totals.index_add_(0, index[rows], scores * objective.weights[rows, None])
    return (totals.T @ totals).cpu()


def sandwich(estimate: Estimate, meat: Tensor) -> Tensor:
    """V (M + S) V. The penalty S stays in the middle, so that bands allow for smoothing bias."""
    middle = estimate.penalties.add_fixed(meat + torch.diag(estimate.precision))
    return estimate.covariance @ middle @ estimate.covariance


def expected_information(design: ModelDesign, estimate: Estimate) -> Tensor | None:
    """The location's information, with each row's averaged over rows of a similar location.

    A wiggly column rests on few rows, whose observed information can by chance be far too small.
    Among many rows that does not happen, and the result is None.
    """
    objective, rows = design.objective, design.rows
    penalised = estimate.penalties.shapes[:, objective.layout.span("location")].any()
    if objective.likelihood.expected or len(rows) > EXACT_ROWS or not penalised:
        return None
    if not estimate.covariance.isfinite().all():
        return None
    theta = estimate.theta.to(design.device)
    eta, weights = objective.eta(theta), objective.weights.cpu()
    location = eta["location"].cpu().round(decimals=8)  # so that copies of a row are tied
    variance = (2 * eta["scale"].cpu()).exp() if "scale" in eta else 1.0
    observed = objective.by_row(theta).information["location", "location"].cpu() * variance
    spacing = Spacing.of(*tally(location.numpy(), rows.weights))
    bins = bin_codes(spacing.standardise(location), spacing, int(weights.sum() ** 0.5 / 3) + 1)
    means = torch.bincount(bins, weights * observed) / torch.bincount(bins, weights)
    constants = design.family.constants(rows)
    matrix = design.matrix([*constants, *(b.columns for b in design.blocks["location"])], weights)
    gram = matrix.cross(matrix, weights * means[bins].clamp(min=0) / variance)
    count = sum(block.width for block in constants)
    shared = torch.linalg.pinv(gram[:count, :count], hermitian=True) @ gram[:count, count:]
    return gram[count:, count:] - gram[count:, :count] @ shared
