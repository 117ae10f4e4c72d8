"""Why a fit did not converge, including separation that the optimiser does not detect."""

from dataclasses import replace

import numpy as np
import pandas as pd
import torch

from drift_formula.distributions.parameters import SCALE
from drift_formula.engine.design.layout import FAMILY_PARAMS, IndexedTerm, written_part
from drift_formula.engine.optimise.linear_algebra import step_in_standard_errors
from drift_formula.engine.optimise.optimiser import Estimate
from drift_formula.exceptions import DataWarning, warn
from drift_formula.fitted.model import FittedModel
from drift_formula.fitting.model_design import ModelDesign
from drift_formula.terms.linear import Intercept
from drift_formula.terms.term import Term

_DIVERGING = 15  # a standardised coefficient on a log or logit scale, so a factor of 3 million
_NO_RESIDUALS = (
    " A dispersion cannot be estimated without residuals. logit and poisson fix it at 1, and give "
    "finite estimates for separated data."
)


def convergence_problem(fit: FittedModel) -> str:
    """Return a message that says why the fit did not converge, or "" if it did."""
    doubtful = (p for p in fit.layout if p.part not in fit.boundaries)
    separated = [p for p in doubtful if fit.separated[p.span].any()]
    effects = [p for p in separated if not isinstance(p.term, Intercept)] or separated
    if random := [placed.name for placed in effects if placed.term.integrated]:
        return (
            f"The likelihood keeps rising as the variance of {', '.join(random)} goes to infinity: "
            "the response hardly varies within any group. Analyse one row for each group."
        )
    if named := ", ".join(dict.fromkeys(placed.label for placed in effects)):
        cause = _cause_of_separation(list(dict.fromkeys(written_part(p.part) for p in effects)))
        return (
            f"The likelihood keeps rising as the effect of {named} goes to infinity: {cause}. No "
            f"standard error or p-value is given there. {_remedy_for_separation(fit, effects)}"
        )
    if fit.infinite_thresholds:
        return (
            f"The response is separated at the thresholds {', '.join(fit.infinite_thresholds)}: "
            "their stratum has no row on one side, so they go to infinity and have no standard "
            "error. Merge those levels, or write the stratum as an ordinary term."
        )
    return f"The fit did not converge: {fit.failure}. {_advice(fit)}" if fit.failure else ""


def _cause_of_separation(parts: list[str]) -> str:
    """Return the likely reason why effects on these parameters are infinite."""
    if "location" in parts:
        return "the response is separated, or a level has no events"
    # In every family that has a scale, it measures the spread. Other parameters may mean anything.
    if parts == [SCALE.name]:
        return "some rows have no spread beyond the least that the model allows, or no events"
    return f"in some rows the parameter {' or '.join(parts)} is at an end of its range"


def _remedy_for_separation(fit: FittedModel, effects: list[IndexedTerm[Term]]) -> str:
    """Return the advice for terms with infinite effects, which depends on their covariates."""
    encoder, labels = fit.encoder, {(written_part(p.part), p.term.label) for p in effects}
    specs = ((part, spec) for part, terms in encoder.parts.items() for spec in terms.terms)
    inputs = {x for part, spec in specs if (part, spec.label) in labels for x in spec.inputs}
    if inputs and inputs.isdisjoint(encoder.factors):
        return "Leave out the term, or simplify the model."
    return "Merge sparse levels, or shrink them with re()."


def _advice(fit: FittedModel) -> str:
    """Return what to try after a fit that did not converge."""
    others = (p for p in fit.layout if written_part(p.part) != "location")
    if diverging := [p.label for p in others if fit.theta[p.span].abs().gt(_DIVERGING).any()]:
        return (
            f"The effect of {', '.join(diverging)} drives its parameter to an end of its range, as "
            "happens where some rows are fitted exactly."
        ) + ("" if fit.family.has_likelihood else _NO_RESIDUALS)
    if fit.method == "adam":
        return "Raise epochs or learning_rate."
    return (
        "The model may fit some rows exactly, or have too many terms for the data: try fewer, "
        "above all for the parameters other than the location."
    )


def warn_of_early_stop(design: ModelDesign, estimate: Estimate) -> None:
    """Warn if Adam stopped far from the optimum, at which its standard errors would be valid."""
    gradient = (
        design.objective.expand(estimate.theta).gradient - estimate.precision * estimate.theta
    )
    distance = step_in_standard_errors(estimate.covariance, gradient)
    short = [
        p.term.label
        for p in design.layout
        if p.term.test == "wald" and distance[p.span].gt(2).any()
    ]
    if short and not estimate.failure:
        warn(
            f"Adam stopped early with {', '.join(short)} over two standard errors from the "
            "optimum. For coefficients to report, use the default method.",
            DataWarning,
        )


def separates_every_row(design: ModelDesign, estimate: Estimate) -> bool:
    """Return whether a location with penalised terms classifies every row correctly.

    A penalty keeps its term finite, so the optimiser cannot detect separation by such a term.
    """
    has_densities = design.rows.outcomes.exact.any()
    # Given their random effects, groups can be fitted exactly by a sound model.
    mixed = any(placed.term.integrated for placed in design.layout)
    penalised = estimate.precision[design.layout.span("location")].any()
    return not (has_densities or mixed or not penalised) and design.classifies_every_row(
        estimate.theta
    )


def infinite_thresholds(design: ModelDesign, levels: tuple[str, ...]) -> list[int]:
    """Return the positions of the thresholds whose stratum has no row on one side of them."""
    family, rows = design.family, design.rows
    if not family.flow_terms or family.cut_points(levels) is None:
        return []
    strata, positions = family.flow_terms[0].codes(rows).numpy(), np.arange(len(levels) - 1)
    least = pd.Series(rows.outcomes.upper).groupby(strata).min().to_numpy()[:, None]
    most = pd.Series(rows.outcomes.lower).groupby(strata).max().to_numpy()[:, None]
    return np.flatnonzero((positions < least) | (positions > most)).tolist()


def hold_infinite_thresholds(
    design: ModelDesign, estimate: Estimate, levels: tuple[str, ...]
) -> tuple[Estimate, tuple[str, ...]]:
    """Return the estimate conditional on any infinite thresholds, and their names.

    Their variance would swamp the others.
    """
    family, family_span = design.family, design.layout.span(FAMILY_PARAMS)
    held = [] if design.firth else infinite_thresholds(design, levels)
    if not held or not estimate.covariance.isfinite().all():
        return estimate, ()
    names, table = family.cut_points(levels)  # type: ignore[misc]
    # The last step along them is still long, so the curvature is taken anew at its end.
    start = estimate.to(design.device)
    at = design.objective.expand(start.theta)
    covariance = Estimate.at(at, start, estimate.penalties.to(design.device)).covariance.cpu()
    jacobian = table[held] @ family.transform.jacobian(estimate.theta[family_span])
    shared = jacobian @ covariance[family_span]
    covariance -= shared.T @ torch.linalg.solve(shared[:, family_span] @ jacobian.T, shared)
    return replace(estimate, covariance=covariance), tuple(names[j] for j in held)
