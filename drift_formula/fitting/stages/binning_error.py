"""Undoing the rounding of many rows into bins, where the data are precise enough to feel it.

What a smooth effect does within a bin would otherwise pass for noise, or for the effect of any
covariate that is correlated with it. So that part is computed exactly and carried as an offset.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from drift_formula.engine.optimise.linear_algebra import step_in_errors
from drift_formula.engine.optimise.optimiser import Estimate
from drift_formula.fitting.model_design import ModelDesign

_CHECKED_ROWS = 20_000  # the size of the subsample on which the binning error is measured
_NOISE = 0.01  # the share of a row's variance that may be binning error
_SHIFT = 0.25  # standard errors by which rounding may move a linear coefficient


def _errors(design: ModelDesign, theta: Tensor, chosen: np.ndarray | slice) -> dict[str, Tensor]:
    """Return each part's exact linear predictor on the chosen rows, less the binned one."""
    rows, objective = design.rows.take(chosen), design.row_sum
    index = chosen if isinstance(chosen, slice) else torch.from_numpy(chosen).to(design.device)
    seen = objective.take(index).eta(theta.to(design.device))
    return {
        part: design.predictor(part).evaluate(rows, theta[objective.layout.span(part), None])[:, 0]
        - seen[part].cpu()
        for part, blocks in design.blocks.items()
        if any(block.bins for block in blocks)
    }


def rounding_matters(design: ModelDesign, estimate: Estimate) -> bool:
    """Return whether binning affects the fit, judged on a subsample and allowing for its noise."""
    count = len(design.rows)
    chosen = np.random.default_rng(0).integers(count, size=_CHECKED_ROWS)
    some = design.independent(estimate.theta).take(torch.from_numpy(chosen).to(design.device))
    some = some.to(torch.device("cpu"))
    information = some.by_row(estimate.theta).information
    pull, noise = torch.zeros_like(estimate.theta), 0.0
    for part, errors in _errors(design, estimate.theta, chosen).items():
        weighted = some.weights * information[part, part] * errors
        noise += float(weighted @ errors / some.weights.sum())
        pull[some.layout.span(part)] = (
            some.designs[part].transposed_times(weighted) * count / len(some)
        )
    shifts = step_in_errors(estimate.covariance, pull)
    chance = (noise * float(some.weights.mean()) * count / len(some)) ** 0.5
    linear = [shifts[placed.span] for placed in design.layout if placed.term.test == "wald"]
    return noise > _NOISE or any((shift > _SHIFT + 4 * chance).any() for shift in linear)


def unbinned(design: ModelDesign, estimate: Estimate) -> ModelDesign:
    """Return the design with offsets that make its linear predictors exact at this estimate.

    What a smooth effect does within a bin would otherwise pass for noise, or for the effect of a
    correlated covariate.
    """
    errors = _errors(design, estimate.theta, slice(None))
    within = {part: design.within.get(part, 0) + values for part, values in errors.items()}
    return replace(design, within=within, exact_at=estimate.theta)
