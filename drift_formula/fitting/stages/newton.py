"""The default fit: fixed hidden layers first, then learnt ones, then pairs and deep networks."""

import math
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from drift_formula.data import Encoder
from drift_formula.engine.design.layout import written_part
from drift_formula.engine.design.quantile_scale import EXACT_ROWS
from drift_formula.engine.mixed.marginal import MarginalLikelihood
from drift_formula.engine.optimise.linear_algebra import step_in_standard_errors
from drift_formula.engine.optimise.optimiser import Estimate, Start, maximise, warm_start
from drift_formula.engine.row_sum import RowSum
from drift_formula.fitting.covariance.dependence import Dependence
from drift_formula.fitting.dispersion import roughly_adjusted, with_pearson_dispersion
from drift_formula.fitting.model_design import ModelDesign, ProgressCallback
from drift_formula.fitting.networks.adjusted_fit import NetworkFitter, WithNetworks
from drift_formula.fitting.stages.baseline import adapted
from drift_formula.fitting.stages.hidden_layers import learn_hidden_layer
from drift_formula.fitting.stages.pair_search import with_pairs

PILOT_ROWS = 12_000  # enough for a start, and few enough that its steps are cheap
_PILOT_COEFFICIENTS = 1000  # with more, factorising the information costs more than the rows do
_UNBINNINGS = 8  # the most rounds of correcting for the bins

_CHECKED_ROWS = 20_000  # the size of the subsample on which the binning error is measured
_NOISE = 0.01  # the share of a row's variance that may be binning error
_SHIFT = 0.25  # standard errors by which binning may move a linear coefficient


def fit_by_newton(
    design: ModelDesign, generator: torch.Generator, on_progress: ProgressCallback
) -> tuple[ModelDesign, Estimate]:
    """Return the design with any hidden layers that were learnt, and its estimate."""
    fitted, estimate = _fit(design, generator, on_progress)
    if (better := adapted(fitted, estimate)) is fitted:
        return fitted, estimate
    return _fit(replace(better, blocks=design.blocks, within={}), generator, on_progress)


def _fit(
    design: ModelDesign, generator: torch.Generator, on_progress: ProgressCallback
) -> tuple[ModelDesign, Estimate]:
    device, refit = design.device, partial(refit_design, on_progress)
    start = with_guessed_variances(design, _pilot(design, on_progress), on_progress)
    if design.count > EXACT_ROWS and any(block.bins for _, block in design.each()):
        # A rough fit is close enough for learning, whose result needs a new fit anyway.
        given = design.objective, design.penalties.to(device), start.to(device), on_progress
        start = warm_start(*given, gain=5e-4 * design.count).to(torch.device("cpu"))
        design, start = roughly_adjusted(design, start)
        learnt = _learn(design, start, generator)
        estimate = refit(learnt, design, start)
        if estimate.failure and learnt is not design:
            learnt, estimate = design, refit(design, design, start)
        design = learnt
        if estimate.failure or not _binning_matters(design, estimate):
            return design, estimate
        for _ in range(_UNBINNINGS):
            design, before = _unbinned(design, estimate), estimate.theta
            estimate = refit(design, design, estimate)
            if ((estimate.theta - before).square() <= 0.01 * estimate.covariance.diagonal()).all():
                break
    else:
        estimate = refit(design, design, start)
        if len(design.penalties):
            design, estimate = with_pearson_dispersion(design, estimate, refit)[:2]
        for _ in range(2):
            learnt = design if estimate.failure else _learn(design, estimate, generator)
            if learnt is design or (found := refit(learnt, design, estimate)).failure:
                break
            design, estimate = learnt, found
    return design, estimate


def add_pairs_and_networks(
    design: ModelDesign,
    estimate: Estimate,
    encoder: Encoder,
    dependence: Dependence,
    generator: torch.Generator,
    on_progress: ProgressCallback,
) -> WithNetworks:
    """Add the terms that start from the fit of the others: interactions, then deep networks."""
    refit, steps = partial(refit_design, on_progress), estimate.steps
    if any(spec.traits.finds for spec in encoder.special):
        design, estimate = with_pairs(design, estimate, dependence, refit, on_progress)
    found = WithNetworks(design, estimate)
    if estimate.theta.isfinite().all():
        found = NetworkFitter(encoder, dependence, refit, generator, on_progress).add_all(
            design, estimate
        )
    estimate = replace(found.estimate, steps=max(found.estimate.steps, steps))
    return WithNetworks(found.design, estimate, found.covariance, found.warnings)


def refit_design(
    on_progress: ProgressCallback, new: ModelDesign, old: ModelDesign, start: Start
) -> Estimate:
    """Fit a new design, starting from an estimate of the old one."""
    start = new.resume(old, start).to(new.device)
    return maximise(new.objective, new.penalties.to(new.device), start, on_progress).cpu()


def _pilot(design: ModelDesign, on_progress: ProgressCallback) -> Start:
    """Return a starting point. For many rows, it is a cheap fit to a subsample."""
    objective, start = design.fixed_objective, design.start()
    if len(start.theta) > _PILOT_COEFFICIENTS:
        return start
    if not design.in_memory:
        some, gain = design.row_sum, 0.5
    elif (
        isinstance(objective, RowSum) and len(objective) >= 4 * PILOT_ROWS and not objective.squares
    ):
        generator = torch.Generator().manual_seed(0)
        chosen = torch.randint(len(objective), (PILOT_ROWS,), generator=generator)
        some, gain = objective.take(chosen.to(design.device)), 5.0
    else:
        return start
    some, begun = replace(some, weights=some.weights / some.weights.mean()), start.to(design.device)
    # The ridge keeps a level finite that the subsample lacks or separates.
    found = warm_start(
        some, design.penalties.to(design.device), begun, on_progress, gain=gain, ridge=0.05
    )
    judge = objective if design.in_memory else some  # a pass over all partitions is too costly
    better = judge.value(found.theta) > judge.value(begun.theta)
    return found.to(torch.device("cpu")) if better else start


def with_guessed_variances(
    design: ModelDesign, start: Start, on_progress: ProgressCallback
) -> Start:
    """Return a start for a mixed model: a rough fit of the fixed effects, and guessed variances."""
    if not isinstance(objective := design.objective, MarginalLikelihood):
        return start
    fixed, active = start.active.clone(), start.active.to(design.device)
    fixed[objective.groupings.positions] = False
    begun, penalties = (
        replace(start, active=fixed).to(design.device),
        design.penalties.to(design.device),
    )
    found = warm_start(design.fixed_objective, penalties, begun, on_progress, gain=0.5, ridge=0.05)
    eta, unit = design.row_sum.eta(found.theta), design.likelihood.log_unit("location")
    sigma = float(eta[unit].median().exp()) if unit and unit in eta else 1.0
    theta = _starting_roots(objective, found.theta, sigma, active)
    # The groups take over some of what the terms fitted, so the smoothing starts afresh.
    return Start(theta.cpu(), start.smoothing * math.nan, start.active)


def _starting_roots(
    objective: MarginalLikelihood, theta: torch.Tensor, sigma: float, active: torch.Tensor
) -> torch.Tensor:
    """Return theta with the likeliest of a few standard deviations for the random effects.

    They start uncorrelated. ``sigma`` is the unit in which the location is measured.
    """
    sizes = torch.zeros_like(theta)
    for grouping in objective.groupings.each:
        for position, row, column in grouping.places:
            sizes[position] = (row == column) * (
                sigma if written_part(grouping.parts[row]) == "location" else 0.3
            )
    sizes *= active / len(objective.groupings.diagonal) ** 0.5
    return max(
        (theta + share * sizes for share in (0.25, 0.8)),
        key=lambda t: MarginalLikelihood.value(objective, t),
    )


def _learn(design: ModelDesign, estimate: Start, generator: torch.Generator) -> ModelDesign:
    """Return the design with every hidden layer that is worth learning, or itself if none is."""
    smooths = [(placed, block) for placed, block in design.each() if block.bins]
    if not smooths or estimate.smoothing.isnan().any():
        return design
    learnt, derivatives = design, design.derivatives(estimate.theta)
    for placed, block in smooths:
        part, theta = placed.part, estimate.theta[placed.span]
        smoothing = estimate.smoothing[design.penalties.diagonals[:, placed.span].any(1)]
        seen, rows = derivatives(placed)
        better = learn_hidden_layer(
            seen, theta, smoothing, design.priors[part].rate, rows, generator
        )
        if better is not None and seen is not block:
            better = better.term.on_bins(block.bins)  # type: ignore[attr-defined]
        learnt = learnt if better is None else learnt.with_block(placed, better)
    return learnt


def _binning_errors(
    design: ModelDesign, theta: Tensor, chosen: np.ndarray | slice
) -> dict[str, Tensor]:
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


def _binning_matters(design: ModelDesign, estimate: Estimate) -> bool:
    """Return whether binning affects the fit, judged on a subsample and allowing for its noise."""
    count = len(design.rows)
    chosen = np.random.default_rng(0).integers(count, size=_CHECKED_ROWS)
    some = design.independent(estimate.theta).take(torch.from_numpy(chosen).to(design.device))
    some = some.to(torch.device("cpu"))
    information = some.by_row(estimate.theta).information
    gradient_error, noise = torch.zeros_like(estimate.theta), 0.0
    for part, errors in _binning_errors(design, estimate.theta, chosen).items():
        weighted = some.weights * information[part, part] * errors
        noise += float(weighted @ errors / some.weights.sum())
        gradient_error[some.layout.span(part)] = (
            some.designs[part].transposed_times(weighted) * count / len(some)
        )
    shifts = step_in_standard_errors(estimate.covariance, gradient_error)
    chance = (noise * float(some.weights.mean()) * count / len(some)) ** 0.5
    linear = [shifts[placed.span] for placed in design.layout if placed.term.test == "wald"]
    return noise > _NOISE or any((shift > _SHIFT + 4 * chance).any() for shift in linear)


def _unbinned(design: ModelDesign, estimate: Estimate) -> ModelDesign:
    """Return the design with offsets that make its linear predictors exact at this estimate.

    What a smooth effect does within a bin would otherwise pass for noise, or for the effect of a
    correlated covariate.
    """
    errors = _binning_errors(design, estimate.theta, slice(None))
    within = {part: design.within.get(part, 0) + values for part, values in errors.items()}
    return replace(design, within=within, exact_at=estimate.theta)
