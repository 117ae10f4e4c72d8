"""Pearson's estimate of the dispersion, for the families whose inference on the mean uses it.

The quasi-score of a GLM is valid whatever the response's distribution, and its variance follows
from Pearson's statistic on the residual degrees of freedom. The likelihood is adjusted until its
own dispersion is that one. Smoothing, standard errors and tests then all follow from the adjusted
likelihood in the usual way.
"""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from drift_formula.distributions.parameters import ZERO
from drift_formula.engine.mixed.marginal import MarginalLikelihood
from drift_formula.engine.objective import Expansion
from drift_formula.engine.optimise.optimiser import Estimate, Start
from drift_formula.families.parametric.pearson import PearsonSums, adjustment, pearson_sums
from drift_formula.fitted.group_effects import with_level_df
from drift_formula.fitted.model import FittedModel
from drift_formula.fitting.build_design import is_flexible
from drift_formula.fitting.estimated_scale import with_df
from drift_formula.fitting.model_design import ModelDesign, Refit
from drift_formula.terms.linear import Intercept

_ROUNDS = 30
# A relative change in the dispersion that is not worth choosing the smoothing again, and a move of
# the coefficients, in standard errors, that is not worth another round.
_SETTLED = 0.005
# The information about the mean, in events, that separated rows have at most between them.
_SEPARATED = 1e-3


class Adjusted(NamedTuple):
    """A design with an adjusted likelihood, and the earlier fit as a start for it.

    Attributes
    ----------
    ratio : float
        Pearson's dispersion over the one that the earlier fit had.
    inflation : float
        The variance of the other parameters' scores over their information.
    df : float
        The residual degrees of freedom.
    """

    design: ModelDesign
    start: Start
    ratio: float = 1.0
    inflation: float = 1.0
    df: float = math.inf


def _mean_edf(design: ModelDesign, estimate: Start) -> float:
    """Return the location's degrees of freedom, which a rough fit to many rows neglects."""
    if not isinstance(estimate, Estimate):
        return 0.0
    objective, edf = design.objective, estimate.edf
    edf = with_level_df(objective, estimate) if isinstance(objective, MarginalLikelihood) else edf
    return float(edf[design.layout.span("location")].sum())


def _adjusted(design: ModelDesign, estimate: Start) -> Adjusted:
    """Return one round's adjustment, or none if the fit leaves no residuals."""
    # Separated rows are fitted exactly whatever the dispersion is, so they would only dilute it.
    separated = isinstance(estimate, Estimate) and bool(estimate.separated.any())
    least = separated * _SEPARATED / design.count
    sums = PearsonSums(*design.total(partial(pearson_sums, least), estimate.theta).tolist())
    df, theta = sums.rows - _mean_edf(design, estimate), estimate.theta.clone()
    if not (df > 0.5 and sums.squares > 0 and sums.fourths < math.inf):
        return Adjusted(design, estimate)
    if not (isinstance(estimate, Estimate) and _is_marginal(design)):
        sums = PearsonSums(*sums[:-1], score=0.0)
    ratio = sums.squares / df
    change, inflation = adjustment(design.likelihood, sums, df, is_flexible(design.blocks), least)
    for placed in () if design.family.has_likelihood else design.layout:
        if placed.part == "scale" and isinstance(placed.term, Intercept):
            theta[placed.span] += math.log(ratio)
    of_mean = design.penalties.diagonals[:, design.layout.span("location")].any(1)
    start = Start(
        theta, (estimate.smoothing / ratio).where(of_mean, estimate.smoothing), estimate.active
    )
    return Adjusted(design.with_likelihood(change, estimate.theta), start, ratio, inflation, df)


def _is_mixed(design: ModelDesign) -> bool:
    return isinstance(design.objective, MarginalLikelihood)


def _is_marginal(design: ModelDesign) -> bool:
    """Whether the fit maximises a marginal likelihood, so that its means depend on phi."""
    return bool(len(design.penalties)) or _is_mixed(design)


def _keeps_likelihood(design: ModelDesign) -> bool:
    """Whether a power would change the estimates, as it does those of the random effects."""
    return design.family.has_likelihood and _is_mixed(design)


def roughly_adjusted(design: ModelDesign, start: Start) -> tuple[ModelDesign, Start]:
    """Return the design and the start after one round, so that no later stage learns the noise."""
    if not design.family.pearson_dispersion or _keeps_likelihood(design):
        return design, start
    return _adjusted(design, start)[:2]


@dataclass(frozen=True)
class Pearson:
    """What model-based inference needs beyond the estimate.

    Attributes
    ----------
    covariance : Tensor
        What to add to the estimate's covariance.
    df : float
        The residual degrees of freedom.
    spread : float
        The typical row's `ParametricDistribution.pearson_spread`.
    ratio : float, optional
        Pearson's dispersion over that of maximum likelihood, for a family that has one.
    """

    covariance: Tensor
    df: float
    spread: float
    ratio: float | None

    def noted_in(self, fitted: FittedModel, as_in_glm: bool) -> FittedModel:
        """Return the model with Satterthwaite's degrees of freedom, or with the residual ones."""
        family: Any = fitted.family
        family = replace(family, pearson_ratio=self.ratio)
        df = self.df if as_in_glm else max(self.df / self.spread, 1.0)
        return with_df(replace(fitted, family=family), df)


def with_pearson_dispersion(
    design: ModelDesign, estimate: Estimate, refit: Refit | None
) -> tuple[ModelDesign, Estimate, Pearson | None]:
    """Return the fit with Pearson's dispersion. Without ``refit``, the means stay as they are."""
    if not (design.family.pearson_dispersion and estimate.covariance.isfinite().all()):
        return design, estimate, None
    last, found = _settled(design, estimate, refit)
    widths = torch.ones_like(found.theta)
    for parameter in (each for each in design.family.parameters[1:] if each.name != ZERO.name):
        widths[design.layout.span(parameter.name)] = math.sqrt(last.inflation)
    added = found.covariance * (widths.outer(widths) - 1)
    ratio = 1 / last.inflation if design.family.has_likelihood else None
    spread = _typical_spread(design, found)
    if _keeps_likelihood(design):
        added += found.covariance - estimate.covariance
        return design, estimate, Pearson(added, last.df, spread, ratio)
    return last.design, found, Pearson(added, last.df, spread, ratio)


def _typical_spread(design: ModelDesign, estimate: Estimate) -> float:
    family: Any = design.family
    eta = design.row_sum.eta(estimate.theta.to(design.device))
    # The harmonic mean, on which rows with a mean of almost 0 have little effect.
    precisions = family.formulas.pearson_spread(eta).reciprocal()
    weights = design.row_sum.weights
    return float(weights.sum() / (weights @ precisions))


def _settled(
    design: ModelDesign, estimate: Estimate, refit: Refit | None
) -> tuple[Adjusted, Estimate]:
    """Adjust the likelihood and fit again in turn, until neither changes."""
    varies = design.layout.mask("scale").sum() > 1 and not design.family.has_likelihood
    moved, last = math.inf if varies else 0.0, _adjusted(design, estimate)
    for _ in range(_ROUNDS if refit and not estimate.failure else 0):
        if max(moved, abs(math.log(last.ratio)) * _is_marginal(design)) < _SETTLED:
            break
        assert refit is not None
        if (found := refit(last.design, design, last.start)).failure:
            break
        steps = (found.theta - last.start.theta) / found.covariance.diagonal().sqrt()
        moved = float(steps[found.active & ~found.separated].abs().max()) * bool(varies)
        design, estimate = last.design, replace(found, steps=estimate.steps + found.steps)
        last = _adjusted(design, estimate)
    if _is_mixed(design):  # whose information needs the corrections that the fit has gathered
        return Adjusted(design, *last[1:]), estimate
    at = last.design.objective.expand(last.start.theta.to(design.device))
    penalties = design.penalties.to(design.device)
    penalties.add_fixed(at.information)
    found = Estimate.at(_as_in_glm(design, at), last.start.to(design.device), penalties).cpu()
    kept = "edf", "separated", "steps", "failure", "gains", "unconstrained_step"
    return last, replace(found, **{name: getattr(estimate, name) for name in kept})


def _as_in_glm(design: ModelDesign, at: Expansion) -> Expansion:
    """Return the expansion with the expected information for the mean, which R's glm uses.

    The other parameters of a likelihood keep the observed one, as theirs may be approximate.
    """
    others = (~design.layout.mask("location") & design.family.has_likelihood).to(at.theta.device)
    others = others[len(others) - len(at.hessian_correction) :]
    return replace(at, hessian_correction=at.hessian_correction * others.outer(others))
