"""Sandwich covariances, which hold when the model's variance or independence does not."""

import numpy as np
import torch
from torch import Tensor

from drift_formula.engine.device import whole
from drift_formula.engine.newton import Estimate
from drift_formula.engine.problem import Problem


def score_covariance(problem: Problem, estimate: Estimate, clusters: np.ndarray | None) -> Tensor:
    """The empirical covariance M of the scores. A row of weight 2 is two rows of one cluster."""
    theta = estimate.theta.to(problem.weights.device)
    index = None if clusters is None else whole(clusters).to(theta.device)
    totals = theta.new_zeros(len(theta) if index is None else int(index.max()) + 1, len(theta))
    for rows, scores in problem.scores(theta):
        weighted = scores * problem.weights[rows, None]
        if index is None:
            totals += weighted.T @ scores
        else:
            totals.index_add_(0, index[rows], weighted)
    return (totals if index is None else totals.T @ totals).cpu()


def sandwich(estimate: Estimate, meat: Tensor) -> Tensor:
    """V (M + S) V. The penalty S stays in the middle, so that bands allow for smoothing bias."""
    return estimate.covariance @ (meat + torch.diag(estimate.precision)) @ estimate.covariance
