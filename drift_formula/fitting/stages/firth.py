"""The refit of separated data with Firth's penalty, which makes every estimate finite."""

from dataclasses import replace

import torch
from torch import Tensor

from drift_formula.distributions.parameters import LOGIT
from drift_formula.engine.design.layout import FAMILY_PARAMS, written_part
from drift_formula.engine.optimise.linear_algebra import cholesky, restrict, with_ridge
from drift_formula.engine.optimise.newton import Newton
from drift_formula.engine.optimise.optimiser import Estimate, Start, maximise
from drift_formula.engine.optimise.smoothing import LOOSE_TOLERANCE
from drift_formula.fitting.checks.convergence import infinite_thresholds, separates_every_row
from drift_formula.fitting.model_design import ModelDesign, ProgressCallback
from drift_formula.terms.linear import Intercept

_FAR = 5  # standard errors


def reduce_bias(
    design: ModelDesign,
    estimate: Estimate,
    wanted: bool | None,
    levels: tuple[str, ...],
    on_progress: ProgressCallback,
) -> tuple[ModelDesign, Estimate, tuple[str, ...]]:
    """Return the fit with Firth's penalty if that is ``wanted``, or by default if it is needed.

    The last result names the terms that separate the data. By default, a fit that the penalty does
    not mend is returned as it was, and so gets its warning.
    """
    if estimate.failure and wanted is not False and not design.rows.outcomes.exact.all():
        estimate = replace(estimate, separated=_separated_alone(design, estimate, on_progress))
        if not estimate.separated.any():
            estimate = replace(estimate, separated=_run_away(design, estimate, on_progress))
    if complete := separates_every_row(design, estimate):
        location = design.layout.mask("location")
        estimate = replace(estimate, separated=estimate.active.where(location, estimate.separated))
    thresholds = infinite_thresholds(design, levels)
    if not (wanted or (wanted is None and (estimate.separated.any() or thresholds))):
        return design, estimate, ()
    parts = _reducible(design, estimate)
    fixed = [p for p in design.layout if p.part in parts and not p.term.integrated]
    terms = [p for p in fixed if estimate.separated[p.span].any()]
    terms = [p for p in terms if not isinstance(p.term, Intercept)] or terms
    separated = (*dict.fromkeys(p.label for p in terms), *["the thresholds"] * bool(thresholds))
    if not (wanted or separated):
        return design, estimate, ()

    reduced = design.for_firth(parts)
    # Rows that are all separated say nothing about smoothness. Otherwise the rest have decided it.
    found = _refit(reduced, estimate, complete or bool(estimate.failure), on_progress)
    if found.failure and len(design.penalties):
        found = _refit(reduced, estimate, not (complete or estimate.failure), on_progress)
    return (design, estimate, ()) if found.failure and not wanted else (reduced, found, separated)


def _separated_alone(
    design: ModelDesign, failed: Estimate, on_progress: ProgressCallback
) -> Tensor:
    """Return a mask of the coefficients that diverge without the random and penalised effects.

    Separation can make the larger model fail before its steps show the cause.
    """
    plain = failed.active & ~design.penalties.diagonals.any(0)
    plain |= design.layout.mask(FAMILY_PARAMS)
    for placed in (p for p in design.layout if p.term.integrated):
        plain[placed.span] = False
    if plain.equal(failed.active):
        return failed.separated
    start, device = replace(design.start(), active=plain), design.device
    given = design.fixed_objective, design.penalties.to(device), start.to(device), on_progress
    return maximise(*given, selects=False).separated.cpu() | failed.separated


def _run_away(design: ModelDesign, failed: Estimate, on_progress: ProgressCallback) -> Tensor:
    """Return a mask of the coefficients that lie far beyond Firth's estimates, and fit better.

    Rounding error can end a separated fit before its steps show the cause. Without separation, the
    two estimates differ by less than a standard error.
    """
    if len(design.penalties) or not failed.theta.isfinite().all():
        return failed.separated
    reduced = design.for_firth(_reducible(design, failed))
    found = _refit(reduced, failed, False, on_progress)
    before, after = (design.objective.value(e.theta.to(design.device)) for e in (failed, found))
    far = (failed.theta - found.theta).abs() > _FAR * found.covariance.diagonal().sqrt()
    return far & reduced.firth_coefficients & failed.active & (before > after and not found.failure)


def _refit(
    design: ModelDesign, before: Estimate, selects: bool, on_progress: ProgressCallback
) -> Estimate:
    """Return the penalised estimate. Unless it ``selects`` anew, it keeps the smoothing."""
    start, penalties, device = design.start(), design.penalties, design.device
    kept = penalties.outer & bool(len(penalties) and not selects)
    for placed in (p for p in design.layout if p.term.integrated):
        kept[placed.span] = True
    smoothing = start.smoothing if selects else before.smoothing
    start = Start(before.theta.where(kept, start.theta), smoothing, before.active).to(device)
    objective = design.with_firth(design.objective, before)
    found = maximise(objective, penalties.to(device), start, on_progress, selects).cpu()
    if found.failure and not before.failure:
        # With a tiny scale, the information is almost zero except close to the earlier fit.
        start = replace(start, theta=before.theta.to(device))
        found = maximise(objective, penalties.to(device), start, on_progress, selects).cpu()
    separated = found.separated | before.separated & kept & ~design.firth_coefficients
    return replace(found, steps=found.steps + before.steps, separated=separated)


def _reducible(design: ModelDesign, estimate: Estimate) -> tuple[str, ...]:
    """Return the parts that the penalty applies to: all but those of the spread and the shape.

    A parameter that is on its boundary in every row stays there, as that is a simpler model.
    """
    eta = design.row_sum.eta(estimate.theta.to(design.device))
    at_boundary = design.family.boundaries(eta)
    names = {p.name for p in design.family.parameters if not p.prior.strong or p.link is LOGIT}
    parts = (part for part in design.blocks if written_part(part) in names)
    return (*(part for part in parts if part not in at_boundary), FAMILY_PARAMS)


def without_penalty(design: ModelDesign, estimate: Estimate) -> tuple[float, Tensor]:
    """Return the log-likelihood that Firth's penalty costs, and the covariance that it hides.

    Both compare the estimate with the maximum likelihood fit that has the same smoothing. The
    covariance is the model-based one in the separated directions, where that fit has no
    information. No residual shows the sampling variation there, so a sandwich must add it.
    """
    device, precision, active = design.device, estimate.precision, estimate.active
    theta, penalties = estimate.theta.to(device), estimate.penalties.to(device)
    newton = Newton(design.objective, penalties, lambda: None, theta)
    newton.constrained = estimate.unconstrained_step is not None
    free = active.to(device) & ~(penalties.outer & bool(len(penalties)))
    at = newton.expand(theta)
    mode = newton.find_mode(at, precision.to(device), free, LOOSE_TOLERANCE / 10, 30)
    shortfall = mode.at.value - at.value if mode.at.value > at.value else 0.0

    factor = cholesky(restrict(with_ridge(estimate.information, precision), active))[0]
    # Its information overflows only far out in a complete separation, where none is left.
    left = mode.at.information if mode.at.information.isfinite().all() else 0.0
    lost = (at.information - left).cpu().nan_to_num() * active.outer(active)
    half = torch.linalg.solve_triangular(factor, lost, upper=False)
    shares, axes = torch.linalg.eigh(torch.linalg.solve_triangular(factor, half.T, upper=False))
    root = torch.linalg.solve_triangular(factor.T, axes * shares.clamp(0, 1).sqrt(), upper=True)
    return shortfall, root @ root.T
