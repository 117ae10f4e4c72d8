"""Fitting a baseline given the effects, and refitting one that the effects show to have jumps."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from drift_formula.engine.design.layout import FAMILY_PARAMS
from drift_formula.engine.device import real
from drift_formula.engine.optimise.optimiser import Estimate, Start, maximise, smoothing_correction
from drift_formula.fitted.group_effects import groupings_of
from drift_formula.fitted.model import FittedModel
from drift_formula.fitted.partial_likelihood import about_fit, fitted_location
from drift_formula.fitting.covariance import robust
from drift_formula.fitting.covariance.clustered_baseline import Influences
from drift_formula.fitting.covariance.dependence import Dependence
from drift_formula.fitting.model_design import ModelDesign, ProgressCallback
from drift_formula.fitting.options import Options
from drift_formula.terms.predictor import Predictor


def adapted(design: ModelDesign, estimate: Estimate) -> ModelDesign:
    """Return the design with a baseline that suits the estimated effects, or itself if it has."""
    if design.setup.adapted is None or not (design.in_memory and estimate.theta.isfinite().all()):
        return design
    rows = design.given_modes(estimate.theta)
    rows = replace(rows, designs={"location": rows.designs["location"]})
    location = rows.eta(estimate.theta.to(design.device))["location"]
    if (setup := design.setup.adapted(location.cpu())) is None:
        return design
    return replace(design, setup=setup, family_designs=setup.family.designs(design.rows))


def with_baseline(
    fitted: FittedModel,
    design: ModelDesign,
    influences: Influences,
    dependence: Dependence,
    options: Options,
    on_progress: ProgressCallback,
) -> tuple[FittedModel, Influences]:
    """Return the model with the baseline that maximises the full likelihood given its effects.

    The baseline's error is its error at the true effects, plus its slope in them times their error.
    Under the model the two are uncorrelated, as the partial likelihood's score sums to zero in each
    risk set. A sandwich estimates their covariance from the ``influences`` on the effects.
    """
    assert design.setup.baseline is not None
    rows, width, device = design.rows, len(fitted.theta), design.device
    location = fitted_location(fitted, rows).nan_to_num()
    if fitted.groups is not None:  # the posterior mean of exp(b) exceeds exp(mode)
        groupings = groupings_of(fitted.layout, rows)
        loadings = groupings.designs["location"] @ groupings.root(fitted.theta.numpy())
        location = location - real(fitted.groups.factor.forms(loadings) / 2)
    partial, at = about_fit(fitted, design.family, rows)
    setup = design.setup.baseline(location, partial.value(at))

    # The effects are an offset, but for those that vary with time, which are held fixed.
    family, blocks = setup.family, design.blocks
    bare = design.bare | {"location": Predictor((), family.unit("location"), (), 0.0)}
    parts = family.likelihood(rows), family.designs(rows), bare, blocks, device
    whole = ModelDesign(rows, setup, *parts, within={"location": location})
    varying = tuple(block for block in blocks["location"] if block.term.varies)
    given = replace(whole, blocks=blocks | {"location": varying})
    own, penalties = given.layout.mask(FAMILY_PARAMS), given.penalties
    kept = penalties.diagonals[:, own].any(1)
    penalties = replace(
        penalties,
        diagonals=penalties.diagonals[kept],
        rates=penalties.rates[kept],
        max_smoothing=penalties.max_smoothing[kept],
    )
    start = Start(torch.cat([at, setup.start]), penalties.rates * torch.nan, own)
    found = maximise(given.objective, penalties.to(device), start.to(device), on_progress).cpu()

    theta = torch.nn.functional.pad(found.theta, (width - len(at), 0))
    expansion = whole.fixed_objective.expand(theta.to(device))
    shared = expansion.matrix(0 * expansion.theta, True).cpu()[width:, :width]
    slopes = -found.covariance[own][:, own] @ shared * fitted.active

    def joined(errors: Tensor) -> Tensor:
        return torch.cat([errors[:width], errors[width:] + slopes @ errors[:width]])

    covariance, tables = found.covariance, []
    if influences and covariance.isfinite().all():
        middle = robust.Sandwich.of(given, found, dependence, options, tabulate=True)
        covariance = robust.sandwich(found, middle.meat)
        tables = [scores @ found.covariance[:, own] for _, scores in middle.tables]
    if len(penalties) and covariance.isfinite().all():
        covariance = covariance + smoothing_correction(found, torch.zeros_like(own))
    covariance = covariance[own][:, own]
    covariance, both = torch.block_diag(fitted.covariance, covariance), []
    for (sign, first), second in zip(influences, tables, strict=False):
        covariance[:width, width:] += sign * first.T @ second
        both.append((sign, joined(torch.cat([first, second], 1).T).T))
    covariance[width:, :width] = covariance[:width, width:].T

    def extended(name: str) -> Tensor:
        return torch.cat([getattr(fitted, name), getattr(found, name)[own]])

    names, added = ("theta", "precision", "edf", "active", "separated"), (0, len(setup.start))
    groups = fitted.groups and replace(
        fitted.groups,
        slopes=np.pad(fitted.groups.slopes, ((0, 0), added)),
        gradient_correction=np.pad(fitted.groups.gradient_correction, added),
    )
    fitted = replace(
        fitted,
        **{name: extended(name) for name in names},  # type: ignore[arg-type]
        family=family,
        covariance=joined(joined(covariance).T),
        prior_sd=torch.cat([fitted.prior_sd, found.precision[own].rsqrt()]),
        df=fitted.df.mapped(lambda m: torch.cat([m, slopes @ m])),
        groups=groups,
        steps=fitted.steps + found.steps,
        failure=fitted.failure or found.failure,
    )
    return fitted, both
