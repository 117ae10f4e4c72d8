"""Undoing the rounding of many rows into bins, where the data are precise enough to feel it.

What a smooth effect does within a bin would otherwise pass for noise, or for the effect of any
covariate that is correlated with it. So that part is computed exactly and carried as an offset.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from drift_formula.engine.newton import Estimate
from drift_formula.fitting.model_design import ModelDesign

_CHECKED_ROWS = 20_000
_NOISE = (
    0.01  # the share of a row's variance, in the likelihood's own measure, that may be rounding
)
_SHIFT = 0.25  # standard errors by which rounding may move a linear coefficient


def _errors(assembly: ModelDesign, theta: Tensor, chosen: np.ndarray | slice) -> dict[str, Tensor]:
    """Each part's exact value on the chosen rows, less the one that the engine sees."""
    rows, problem = assembly.rows.take(chosen), assembly.problem
    index = chosen if isinstance(chosen, slice) else torch.from_numpy(chosen).to(assembly.device)
    seen = problem.take(index).eta(theta.to(assembly.device))
    return {
        part: assembly.predictor(part).evaluate(rows, theta[problem.span(part), None])[:, 0]
        - seen[part].cpu()
        for part, blocks in assembly.blocks.items()
        if any(block.bins for block in blocks)
    }


def rounding_matters(assembly: ModelDesign, estimate: Estimate) -> bool:
    """Judged on a sample of the rows, allowing for that sample's own noise."""
    count = len(assembly.rows)
    chosen = np.random.default_rng(0).integers(count, size=_CHECKED_ROWS)
    some = assembly.problem.take(torch.from_numpy(chosen).to(assembly.device)).to(
        torch.device("cpu")
    )
    information = some.row_derivatives(estimate.theta)[2]
    pull, noise = torch.zeros_like(estimate.theta), 0.0
    for part, errors in _errors(assembly, estimate.theta, chosen).items():
        weighted = some.weights * information[part, part] * errors
        noise += float(weighted @ errors / some.weights.sum())
        pull[some.span(part)] = some.designs[part].transposed_times(weighted) * count / len(some)
    shifts = (estimate.covariance @ pull / estimate.covariance.diagonal().sqrt()).nan_to_num().abs()
    chance = (noise * float(some.weights.mean()) * count / len(some)) ** 0.5
    linear = [shifts[span] for _, _, block, span in assembly.each() if block.term.test == "wald"]
    return noise > _NOISE or any((shift > _SHIFT + 4 * chance).any() for shift in linear)


def unbinned(assembly: ModelDesign, estimate: Estimate) -> ModelDesign:
    """The assembly whose predictors are exact at this estimate."""
    errors = _errors(assembly, estimate.theta, slice(None))
    within = {part: assembly.within.get(part, 0) + values for part, values in errors.items()}
    return replace(assembly, within=within)
