"""Whether a smooth baseline hazard has moved the effects from those of Cox's partial likelihood."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from drift_formula.engine.design.layout import FAMILY_PARAMS, Layout
from drift_formula.engine.optimise.constraints import WeightTransform
from drift_formula.engine.optimise.linear_algebra import (
    cholesky,
    inverse,
    restrict,
    solve,
    step_in_standard_errors,
)
from drift_formula.engine.optimise.optimiser import Estimate
from drift_formula.families.family import Family
from drift_formula.families.varying_effects import objective_of
from drift_formula.fitted.model import FittedModel
from drift_formula.fitted.partial_likelihood import partial_family
from drift_formula.fitting.model_design import ModelDesign
from drift_formula.formula.spelling import quoted

FEWEST_EVENTS = 5  # in the average stratum, whose baseline takes a parameter or more
MATERIAL = 0.5  # standard errors: a bias of that size lowers the coverage of 95% intervals to 92%
_MOST_MEANS = (
    50_000_000  # events times coefficients, above which the smooth fit's covariance is used
)


def baseline_warnings(fit: FittedModel, design: ModelDesign, estimate: Estimate) -> Iterator[str]:
    """Yield the reasons why a smooth baseline hazard may have biased the effects.

    The comparison with the partial likelihood needs all rows, so it is made only in memory.
    """
    rows, terms = design.rows, fit.family.flow_terms
    if not fit.family.smooth_baseline or any(term.smooth for term in terms):
        return
    ended = np.isfinite(rows.outcomes.upper)
    for term in terms:
        empty = np.flatnonzero(np.bincount(term.codes(rows).numpy(), ended) == 0)
        if len(empty):
            yield (
                f"{term.label} has no event in {quoted([term.names[j] for j in empty], 5)}, so "
                "the data say nothing of a baseline there. Merge strata, or use coxph."
            )
    if not fit.predictors["location"].width:
        return
    events = rows.weights @ ended / math.prod(term.count for term in terms)
    unsound = fit.method == "adam" or fit.failure or fit.separated.any()
    if terms and events < FEWEST_EVENTS:
        yield (
            f"{terms[0].label} has {events:.2g} events per stratum, too few to estimate a baseline "
            "for each, so effects and standard errors come out too large. Use coxph, or re()."
        )
    elif design.in_memory and not unsound and (family := partial_family(fit, rows)):
        steps = _steps(family, design, estimate)
        moved = {
            p.label: float(steps[p.span].max())
            for p in fit.layout
            if p.term.test == "wald" and p.term.width
        }
        if named := [label for label, step in moved.items() if step > MATERIAL]:
            cause = f"{terms[0].label} has small strata, " if terms else ""
            yield (
                f"The effect of {', '.join(named)} is up to {max(moved.values()):.1f} standard "
                f"errors from that of Cox's partial likelihood. A smooth baseline misleads where "
                f"{cause}times are heavily tied, or the hazard jumps, as between periods of split "
                "follow-up. Use coxph, whose baseline is a step function."
            )


def _balanced(design: ModelDesign, estimate: Estimate) -> Tensor:
    """Return the gradient of the smooth fit, which its penalties and random effects balance.

    Given the random effects the baseline is not at its maximum, so it is profiled out, as it is in
    a partial likelihood.
    """
    rows, theta = design.independent(estimate.theta), estimate.theta.to(design.device)
    if not any(placed.term.integrated for placed in design.layout):
        return rows.gradient_in_theta(theta, rows.by_row(theta).gradient).cpu()
    at, family_span, precision = (
        rows.expand(theta),
        design.layout.span(FAMILY_PARAMS),
        estimate.precision.to(theta),
    )
    matrix, penalised_score = at.matrix(precision, False), at.gradient - precision * theta
    return (
        at.gradient
        - matrix[:, family_span]
        @ solve(cholesky(matrix[family_span, family_span])[0], penalised_score[family_span])
    ).cpu()


def _steps(family: Family, design: ModelDesign, estimate: Estimate) -> Tensor:
    """Return one Newton step of the penalised partial likelihood, in standard errors."""
    rows, span, predictor = (
        design.rows,
        design.layout.span("location"),
        design.predictor("location"),
    )
    theta, precision, active = estimate.theta[span], estimate.precision[span], estimate.active[span]
    if not any(term.test == "wald" for term in predictor.terms):
        return torch.zeros_like(theta)
    family = replace(family, model=replace(family.model, ties="copies"))
    given = design.given_modes(estimate.theta)
    independent = replace(
        given,
        designs={"location": given.designs["location"]},
        layout=Layout({"location": predictor.terms}, 0),
        monotone=WeightTransform.free(0),
    )
    objective = objective_of(family, rows, independent, predictor.varying)
    here, covariance = theta.to(design.device), estimate.covariance[span, span]
    gradient = objective.gradient(here).cpu() - _balanced(design, estimate)[span]
    steps = step_in_standard_errors(covariance, gradient)
    # With one baseline from the start, the two likelihoods have nearly the same information.
    alike = rows.outcomes.entry is None and not family.flow_terms
    if (alike and steps.max() < MATERIAL / 2) or len(rows) * len(theta) > _MOST_MEANS:
        return steps
    information = objective.aliasing_matrix(here)
    assert information is not None
    # A column that follows time alone, such as the period, is part of the baseline.
    active = active & (information.cpu().diagonal() + precision > 0)
    factor = cholesky(restrict(information.cpu() + torch.diag(precision * (1 + 1e-9)), active))[0]
    return step_in_standard_errors(inverse(factor, active), gradient)
