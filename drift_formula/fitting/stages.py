"""The default fit: fixed hidden layers first, then learnt ones, then deep networks."""

from collections.abc import Callable
from dataclasses import replace

import torch

from drift_formula.engine.binning import EXACT_ROWS
from drift_formula.engine.newton import Estimate, Start, maximise, pilot
from drift_formula.fitting.binning_error import rounding_matters, unbinned
from drift_formula.fitting.deep_networks import train_networks
from drift_formula.fitting.hidden_layers import learn_hidden_layer
from drift_formula.fitting.model_design import RATES, ModelDesign

_UNBINNINGS = 8


def fit_by_newton(
    assembly: ModelDesign, generator: torch.Generator, tick: Callable[[], object]
) -> tuple[ModelDesign, Estimate]:
    device = assembly.device

    def run(
        assembly: ModelDesign, start: Start, rough: bool = False, first: bool = False
    ) -> Estimate:
        penalties = assembly.penalties.to(device)
        start = Start(start.theta.to(device), start.smoothing.to(device), start.active.to(device))
        start = pilot(assembly.problem, penalties, start) if first else start
        # A rough fit is close enough for learning, whose result needs a new fit anyway.
        tolerance = 1e-3 * len(assembly.rows) if rough else None
        return maximise(assembly.problem, penalties, start, tick, tolerance).cpu()

    def refit(new: ModelDesign, old: ModelDesign, estimate: Estimate) -> Estimate:
        return run(new, new.resume(old, estimate))

    large = len(assembly.rows) > EXACT_ROWS
    rough = binned = large and any(block.bins for _, _, block, _ in assembly.each())
    estimate = run(assembly, assembly.start(), rough, first=True)
    for _ in range(1 if large else 2):
        learnt = assembly if estimate.failure else _learn(assembly, estimate, generator)
        if learnt is assembly:
            break
        found = refit(learnt, assembly, estimate)
        if found.failure:
            break
        assembly, estimate, rough = learnt, found, False
    if rough:
        estimate = refit(assembly, assembly, estimate)
    if binned and not estimate.failure and rounding_matters(assembly, estimate):
        for _ in range(_UNBINNINGS):
            assembly, before = unbinned(assembly, estimate), estimate.theta
            estimate = refit(assembly, assembly, estimate)
            if ((estimate.theta - before).square() <= 0.01 * estimate.covariance.diagonal()).all():
                break
    if not estimate.theta.isfinite().all():
        return assembly, estimate
    assembly, stacked = train_networks(assembly, estimate, refit, generator, tick)
    return assembly, replace(stacked, steps=max(stacked.steps, estimate.steps))


def _learn(assembly: ModelDesign, estimate: Estimate, generator: torch.Generator) -> ModelDesign:
    """The assembly with every hidden layer that is worth learning, or itself if none is."""
    smooths = [entry for entry in assembly.each() if entry[2].bins]
    if not smooths:
        return assembly
    problem, parts = assembly.problem, {part for part, *_ in smooths}
    pieces: dict[str, list[torch.Tensor]] = {part: [] for part in parts}
    for batch in problem.batches:
        _, gradient, information = batch.row_derivatives(estimate.theta.to(assembly.device))
        for part in parts:
            pieces[part].append(torch.stack([gradient[part], information[part, part]]).cpu())
    rows = {part: (problem.weights.cpu(), *torch.cat(found, 1)) for part, found in pieces.items()}

    learnt = assembly
    for part, position, block, span in smooths:
        smoothing = estimate.smoothing[assembly.penalties.shapes[:, span].any(1)]
        better = learn_hidden_layer(
            block, estimate.theta[span], smoothing, RATES[part], rows[part], generator
        )
        learnt = learnt if better is None else learnt.with_block(part, position, better)
    return learnt
