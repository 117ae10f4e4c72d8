"""The default fit: fixed hidden layers first, then learnt ones, then pairs and deep networks."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

from drift_formula.data import Encoder
from drift_formula.engine.design.quantile_scale import EXACT_ROWS
from drift_formula.engine.mixed.marginal import Marginal
from drift_formula.engine.optimise.optimiser import Estimate, Start, approach, maximise
from drift_formula.engine.row_sum import RowSum
from drift_formula.fitting.covariance.dependence import Dependence
from drift_formula.fitting.mixed import starting_roots
from drift_formula.fitting.model_design import ModelDesign
from drift_formula.fitting.networks.adjusted_fit import NetworkFitter, WithNetworks
from drift_formula.fitting.stages.binning_error import rounding_matters, unbinned
from drift_formula.fitting.stages.hidden_layers import learn_hidden_layer
from drift_formula.fitting.stages.pair_search import with_pairs

PILOT_ROWS = 12_000
_UNBINNINGS = 8

Tick = Callable[[], object]


def fit_by_newton(
    design: ModelDesign, generator: torch.Generator, tick: Tick, pilot: Start | None = None
) -> tuple[ModelDesign, Estimate]:
    """A design whose rows lie elsewhere brings its own ``pilot`` fit."""
    device, refit = design.device, partial(_refit, tick)
    start = _with_variances(design, pilot or _pilot(design, tick), tick)
    if design.count > EXACT_ROWS and any(block.bins for _, block in design.each()):
        # A rough fit is close enough for learning, whose result needs a new fit anyway.
        given = design.objective, design.penalties.to(device), start.to(device), tick
        start = approach(*given, gain=5e-4 * design.count).to(torch.device("cpu"))
        learnt = _learn(design, start, generator)
        estimate = refit(learnt, design, start)
        if estimate.failure and learnt is not design:
            learnt, estimate = design, refit(design, design, start)
        design = learnt
        matters = not estimate.failure and rounding_matters(design, estimate)
        for _ in range(_UNBINNINGS * matters):
            design, before = unbinned(design, estimate), estimate.theta
            estimate = refit(design, design, estimate)
            if ((estimate.theta - before).square() <= 0.01 * estimate.covariance.diagonal()).all():
                break
    else:
        estimate = refit(design, design, start)
        for _ in range(2):
            learnt = design if estimate.failure else _learn(design, estimate, generator)
            if learnt is design or (found := refit(learnt, design, estimate)).failure:
                break
            design, estimate = learnt, found
    return design, estimate


def complete(
    design: ModelDesign,
    estimate: Estimate,
    encoder: Encoder,
    dependence: Dependence,
    generator: torch.Generator,
    tick: Tick,
) -> WithNetworks:
    """Add the terms that start from the fit of the others: pairs, and then deep networks."""
    refit, steps = partial(_refit, tick), estimate.steps
    if any(spec.traits.finds for spec in encoder.special):
        design, estimate = with_pairs(design, estimate, dependence, refit, tick)
    found = WithNetworks(design, estimate)
    if estimate.theta.isfinite().all():
        found = NetworkFitter(encoder, dependence, refit, generator, tick).add_all(design, estimate)
    return replace(found, estimate=replace(found.estimate, steps=max(found.estimate.steps, steps)))


def _refit(tick: Tick, new: ModelDesign, old: ModelDesign, start: Start) -> Estimate:
    start = new.resume(old, start).to(new.device)
    return maximise(new.objective, new.penalties.to(new.device), start, tick).cpu()


def _pilot(design: ModelDesign, tick: Tick) -> Start:
    """For many rows, a start from a subsample, in which early steps are cheap."""
    objective, start = design.fixed_objective, design.start()
    if not isinstance(objective, RowSum) or len(objective) < 4 * PILOT_ROWS:
        return start
    if len(start.theta) > 1000:
        return start
    chosen = torch.randint(
        len(objective), (PILOT_ROWS,), generator=torch.Generator().manual_seed(0)
    )
    some = objective.take(chosen.to(design.device))
    some, begun = replace(some, weights=some.weights / some.weights.mean()), start.to(design.device)
    # The ridge holds a level that the subsample lacks or separates.
    found = approach(some, design.penalties.to(design.device), begun, tick, gain=5.0, ridge=0.05)
    better = objective.value(found.theta) > objective.value(begun.theta)
    return found.to(torch.device("cpu")) if better else start


def _with_variances(design: ModelDesign, start: Start, tick: Tick) -> Start:
    """For a mixed model, a rough fit without its random effects, and a guess of their sizes."""
    if not isinstance(objective := design.objective, Marginal):
        return start
    fixed, active = start.active.clone(), start.active.to(design.device)
    fixed[objective.groupings.positions] = False
    begun, penalties = (
        replace(start, active=fixed).to(design.device),
        design.penalties.to(design.device),
    )
    found = approach(design.fixed_objective, penalties, begun, tick, gain=0.5, ridge=0.05)
    scale = design.row_sum.eta(found.theta).get("scale")
    sigma = (
        float(scale.median().exp()) if scale is not None and design.likelihood.in_sigmas else 1.0
    )
    theta = starting_roots(objective, found.theta, sigma, active)
    # The groups take over some of what the terms fitted, so the smoothing starts afresh.
    return Start(theta.cpu(), start.smoothing * math.nan, start.active)


def _learn(design: ModelDesign, estimate: Start, generator: torch.Generator) -> ModelDesign:
    """The design with every hidden layer that is worth learning, or itself if none is."""
    smooths = [(placed, block) for placed, block in design.each() if block.bins]
    if not smooths or estimate.smoothing.isnan().any():
        return design
    learnt, derivatives = design, design.derivatives(estimate.theta)
    for placed, block in smooths:
        part, theta = placed.part, estimate.theta[placed.span]
        smoothing = estimate.smoothing[design.penalties.shapes[:, placed.span].any(1)]
        seen, rows = derivatives(placed)
        better = learn_hidden_layer(
            seen, theta, smoothing, design.priors[part].rate, rows, generator
        )
        if better is not None and seen is not block:
            better = better.term.on_bins(block.bins)  # type: ignore[attr-defined]
        learnt = learnt if better is None else learnt.with_block(placed, better)
    return learnt
