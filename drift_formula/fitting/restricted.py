"""A mixed model's REML estimate, and Satterthwaite's degrees of freedom."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from drift_formula.engine.design.layout import FAMILY_PARAMS
from drift_formula.engine.mixed.fixed_information import FixedInformation
from drift_formula.engine.mixed.marginal import MANY_ROWS, MarginalLikelihood
from drift_formula.engine.mixed.quadrature import Quadrature
from drift_formula.engine.mixed.restricted import Adjustment, Restricted
from drift_formula.engine.objective import Expansion
from drift_formula.engine.optimise.linear_algebra import cholesky, with_absolute_eigenvalues
from drift_formula.engine.optimise.newton import Newton
from drift_formula.engine.optimise.optimiser import Estimate
from drift_formula.fitted.degrees_of_freedom import DegreesOfFreedom
from drift_formula.fitted.model import FittedModel
from drift_formula.fitting.checks.random_effects import with_exact_zeros
from drift_formula.fitting.model_design import ModelDesign

_MANY_EFFECTS = 500  # beyond which a model counts as large, like one of many rows
# The squared length of the last step in standard errors, in a small and in a large model. The step
# is still taken, and leaves an error of about its square.
_TOLERANCES = 1e-7, 1e-2
# How many coefficients of parameters such as the scale count as variances for the degrees of
# freedom, in a small and in a large model. Each costs a pass over the rows.
_VARIED = 20, 3
_DIFFERENCE = 1e-4  # the step of a finite difference, in standard errors
_FEW_LEVELS = 100  # with more, the degrees of freedom that the fixed effects take are negligible


@dataclass(frozen=True, kw_only=True)
class RestrictedEstimate(Estimate):
    """An estimate whose variances are by REML, with the covariance of the restricted likelihood.

    Attributes
    ----------
    unrestricted
        The estimate from which it started, for likelihood ratio tests.
    maximum
        The marginal log-likelihood with the variances by maximum likelihood, or NaN after Firth's
        reduction.
    variation
        As in `DegreesOfFreedom`.
    spreads
        As in `GroupEffects`.
    """

    unrestricted: Estimate
    maximum: float
    variation: Tensor
    spreads: np.ndarray


def with_variances(design: ModelDesign, found: Estimate, reml: bool) -> Estimate:
    """Return a mixed model's estimate with its variances by REML, or else by maximum likelihood.

    The optimiser has ``found`` the first if the model has penalties, through the criterion that
    selects the smoothing, and otherwise the second. After Firth's reduction only the covariance
    changes. Any other model is returned as it is.
    """
    objective = design.objective
    if not isinstance(objective, MarginalLikelihood) or found.failure:
        return found
    if found.separated[objective.groupings.positions].any():
        return found
    if not reml and (design.firth or not len(found.penalties)):
        return found
    large = design.count > MANY_ROWS or objective.groupings.total > _MANY_EFFECTS
    restricted, tolerance = _restricted(design, found, _VARIED[large]), _TOLERANCES[large]
    at = objective.expand_near(theta := found.theta.to(design.device), tolerance)
    if not reml:
        theta, at, _ = _ml_variances(objective, found, at, tolerance)
        found = _with_hessian(objective, replace(found, theta=theta.cpu()), at, 0 * at.information)
        return with_exact_zeros(design, found)
    estimate, maximum, last = found, math.nan, None
    if not (len(found.penalties) or design.firth):
        value = at.value + float(at.gradient @ (theta - at.theta)) / 2
        if (reached := restricted.maximise(at, tolerance)) is None:
            objective.expand(theta)  # so that the modes start from here again
            return found
        (theta, last), maximum = reached, value
        at = objective.expand_near(last.information.theta, tolerance)
        estimate = replace(found, theta=theta.cpu())
        estimate = with_exact_zeros(
            design, _with_hessian(objective, estimate, at, 0 * at.information)
        )

    adjustment = restricted.adjustment(estimate.theta.to(design.device))
    added, slopes = adjustment.derivatives(at)
    if last is not None:
        added += adjustment.information.matrix - last.information.matrix
    modes = objective.final_modes(adjustment.information.theta)
    linear = not design.layout.mask(FAMILY_PARAMS).any() and objective.is_quadratic(modes)
    positions = [*objective.groupings.positions.tolist(), *restricted.varied]
    if linear and not large and not (isinstance(objective, Quadrature) and objective.rank):
        added += _hessian_error(objective, at, positions)
    estimate = _with_hessian(objective, estimate, at, added)
    if linear:
        estimate = _with_known_variances(estimate, adjustment)
    fixed, root = adjustment.covariance, cholesky(estimate.covariance[positions][:, positions])[0]
    root *= restricted.free.cpu()[positions, None]
    variation = torch.tensordot(root.T, (fixed @ slopes @ fixed).cpu(), 1)
    if not (estimate.covariance.isfinite().all() and variation.isfinite().all()):
        return found
    if len(found.penalties) and not design.firth:
        maximum = _ml_variances(objective, found, at, _TOLERANCES[True])[2]
    return RestrictedEstimate(
        **vars(estimate),
        unrestricted=found,
        maximum=maximum,
        variation=variation,
        spreads=_spreads(adjustment.information, fixed),
    )


def _restricted(design: ModelDesign, found: Estimate, most_varied: int) -> Restricted:
    objective, penalties, layout = design.objective, found.penalties, design.layout
    assert isinstance(objective, MarginalLikelihood)
    free, with_groups = found.active & ~found.separated, torch.zeros_like(found.active)
    for part in objective.groupings.designs:
        with_groups |= layout.mask(part)
    fixed = free.clone()
    fixed[objective.groupings.positions] = False
    dispersions, integrated = fixed & penalties.outer, fixed & (~penalties.outer | with_groups)
    precision, device = penalties.add_fixed(torch.diag(found.precision)), design.device
    masks = free.to(device), dispersions.to(device), integrated.to(device)
    varied = dispersions.nonzero()[:most_varied, 0].tolist()
    return Restricted(objective, precision.to(device), *masks, varied)


def _ml_variances(
    objective: MarginalLikelihood, found: Estimate, at: Expansion, tolerance: float
) -> tuple[Tensor, Expansion, float]:
    """Return a penalised model's theta with its variances by maximum likelihood.

    An expansion nearby and the log-likelihood come with it. The smoothing and the dispersions stay
    as they are, since a model without random terms estimates them in the same way.
    """
    device, constrained = at.theta.device, found.unconstrained_step is not None
    penalties = replace(found.penalties, fixed=0 * found.penalties.fixed).to(device)
    held = penalties.outer.clone()
    held[objective.groupings.positions] = False
    free = (found.active & ~found.separated).to(device) & ~held
    newton = Newton(objective, penalties, lambda: None, at.theta, constrained=constrained)
    mode = newton.find_mode(at, found.precision.to(device), free, tolerance)
    if mode.failure:
        return at.theta, at, at.value
    gain = float(mode.at.gradient @ mode.step) - mode.decrement / 2
    return objective.move(mode.at.theta, mode.step), mode.at, mode.at.value + gain


def _hessian_error(objective: MarginalLikelihood, at: Expansion, positions: list[int]) -> Tensor:
    """Return what these rows and columns of an approximate Hessian lack, by finite differences."""
    found, hessian = torch.zeros_like(at.information), at.matrix(0 * at.theta, True)
    for j in positions:
        moved = at.theta.clone()
        moved[j] += (step := _DIFFERENCE / max(float(at.information[j, j]), 1.0) ** 0.5)
        found[:, j] = (at.gradient - objective.gradient(moved)) / step - hessian[:, j]
    found[positions] /= 2
    return found + found.T


def _with_hessian(
    objective: MarginalLikelihood, estimate: Estimate, at: Expansion, added: Tensor
) -> Estimate:
    """Return the estimate with the covariance that follows from this addition to the Hessian."""
    penalties, device = estimate.penalties.to(added.device), added.device
    information = with_absolute_eigenvalues(objective.linear_hessian(at) + added)
    correction = at.matrix(0 * at.theta, True) + added - information
    # Where a constraint is active, the observed information need not be positive.
    correction = correction if estimate.unconstrained_step is None else at.damping
    at = replace(at, information=penalties.add_fixed(information), hessian_correction=correction)
    new = Estimate.at(at, estimate.to(device), penalties).cpu()
    return replace(
        estimate,
        information=new.information,
        covariance=new.covariance,
        damped_covariance=new.damped_covariance,
    )


def _with_known_variances(estimate: Estimate, adjustment: Adjustment) -> Estimate:
    """Return the estimate with the fixed effects' covariance of generalised least squares.

    In a linear mixed model the expected information between them and the variances is 0, and the
    observed one is only noise.
    """
    restricted = adjustment.restricted
    fixed = (restricted.integrated & ~restricted.dispersions).cpu()
    both, apart = fixed & fixed[:, None], fixed != fixed[:, None]
    covariance = adjustment.covariance.cpu().where(both, estimate.covariance * ~apart)
    information = adjustment.information.matrix.cpu().where(both, estimate.information * ~apart)
    return replace(
        estimate, information=information, covariance=covariance, damped_covariance=covariance
    )


def unrestricted(found: Estimate) -> Estimate:
    """Return the estimate on which likelihood ratio tests are based."""
    return found.unrestricted if isinstance(found, RestrictedEstimate) else found


def with_mixed_inference(fitted: FittedModel, design: ModelDesign, found: Estimate) -> FittedModel:
    """Return a mixed model with its degrees of freedom, and what the variances' intervals need."""
    objective, groups = design.objective, fitted.groups
    if groups is None or not isinstance(objective, MarginalLikelihood) or found.failure:
        return fitted
    theta = found.theta.to(design.device)
    if not isinstance(found, RestrictedEstimate):
        if theta[objective.groupings.diagonal].all():
            return fitted
        information = FixedInformation.at(objective, theta)
        spreads = _spreads(information, torch.diag(0 * theta))
        return replace(fitted, groups=replace(groups, spreads=spreads))
    groups = replace(groups, spreads=found.spreads)
    if not math.isnan(found.maximum):
        difference = found.maximum - objective.final_modes(theta).given.value
        groups = replace(groups, marginal_minus_conditional=difference, restricted=True)
    if fitted.df.wishart:  # those of clusters take precedence
        return replace(fitted, groups=groups)
    df = DegreesOfFreedom(fitted.df.most, found.covariance, found.variation)
    return replace(fitted, groups=groups, df=df)


def _spreads(information: FixedInformation, covariance: Tensor) -> np.ndarray:
    """Return `GroupEffects.spreads`, by matching two moments of each variance's score."""
    groupings, theta = information.objective.groupings, information.theta
    found, variances = np.full((len(theta), 2), math.nan), information.root.power(2).sum(1)
    singular = not theta[groupings.diagonal].all()
    for position, row, column in groupings.entries():
        levels = np.arange(groupings.total)[row]
        if row == column and (singular or len(levels) <= _FEW_LEVELS):
            some = levels[:: -(-len(levels) // _FEW_LEVELS)]
            between = information.between_groups(some, covariance)
            if (trace := between.trace()) > 0:
                total = trace / np.square(between).sum()
                df = trace * total * len(levels) / len(some)
                found[position] = max(df, 1), max(total - variances[row.start], 0)
    return found
