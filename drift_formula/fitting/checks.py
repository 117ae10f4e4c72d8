"""Warnings about a fit that ran but may mislead."""

import math
from dataclasses import replace

import numpy as np

from drift_formula.data import Sample
from drift_formula.engine.newton import Estimate
from drift_formula.engine.spacing import tally
from drift_formula.exceptions import ConvergenceWarning, DataWarning, warn
from drift_formula.fitting.fit import Fit
from drift_formula.fitting.model_design import ModelDesign
from drift_formula.flows.support import Levels


def warn_of_ties(sample: Sample) -> None:
    """A density fitted to repeated values rewards itself for spiking at them."""
    response = sample.rows.response
    assert response is not None
    exact = response.lower == response.upper
    if not exact.any():
        return
    values, counts = tally(response.lower[exact], np.ones(exact.sum()))
    shares = counts / counts.sum()
    effective = 1 / np.sum(shares**2)
    label = sample.encoder.formula.response.label
    if effective < 60 and counts.sum() > 12 * effective and shares.max() < 0.3:
        found = (
            f"{label} has heavy ties: {len(values)} distinct values in {counts.sum():,.0f} rows."
        )
    elif shares.max() > 0.1 and counts.max() >= 15:
        found = (
            f"{label} has ties that form a point mass: "
            f"{shares.max():.0%} of its values are {values[shares.argmax()]:g}."
        )
    else:
        return
    warn(
        f"{found} A continuous density describes this badly, and its log-score means little. "
        "Use polr for levels, count for counts, or Interval(lower, upper) for rounded or "
        "censored values.",
        DataWarning,
    )


def convergence_problem(fit: Fit) -> str:
    """Why the fit cannot be trusted, or nothing."""
    estimate = fit.estimate
    separated = [placed.label for placed in fit.placed() if estimate.separated[placed.span].any()]
    named = [
        label for label in dict.fromkeys(separated) if not label.endswith("Intercept")
    ] or separated
    if named:
        return (
            f"The likelihood keeps rising as the effect of {', '.join(named)} goes to infinity: "
            "the response is separated, or a level has no events. No standard error or p-value is "
            "given there. Merge sparse levels, or shrink them with re()."
        )
    if not estimate.failure:
        return ""
    advice = (
        "Raise epochs or learning_rate."
        if fit.method == "adam"
        else "The model may fit some rows exactly, or have too many terms for the data: try fewer, "
        "above all in the scale."
    )
    scale = [
        p.label
        for p in fit.placed()
        if p.part == "scale" and (estimate.theta[p.span].abs() > 15).any()
    ]
    if scale:
        advice = (
            f"Sigma collapses along {', '.join(scale)}, as it does where rows are fitted exactly."
        )
    return f"The fit did not converge: {estimate.failure}. {advice}"


def with_separation(assembly: ModelDesign, estimate: Estimate) -> Estimate:
    """Penalised terms never escape, yet they can classify every row, and then all effects do."""
    problem, location = assembly.problem, assembly.problem.span("location")
    if (
        not isinstance(assembly.laid.reference.flow.support, Levels)
        or not estimate.precision[location].any()
    ):
        return estimate
    theta = estimate.theta.to(assembly.device)
    if not all(batch.row_derivatives(theta)[0].min() > math.log(0.5) for batch in problem.batches):
        return estimate
    separated = estimate.separated.clone()
    separated[location] = estimate.active[location]
    return replace(estimate, separated=separated)


def warn_of_fit(fit: Fit) -> None:
    if problem := convergence_problem(fit):
        warn(problem, ConvergenceWarning)
    if any(alias.gap > 1e-8 for alias in fit.aliases.values()):
        dropped = [p.label for p in fit.placed() if not fit.estimate.active[p.span].all()]
        warn(
            f"Columns of {', '.join(dropped)} were dropped as collinear, though only nearly so. "
            "If they matter, centre their variables first, or use poly().",
            DataWarning,
        )
    if (
        fit.model.flow == "linear"
        and fit.model.sign > 0
        and fit.reference.flow_terms
        and not fit.reference.flow.support.discrete
    ):
        warn(
            f"With {fit.reference.flow_terms[0].label}, {fit.model.name} has no Intercept, and its "
            "effects and offsets are in units of sigma. To keep the response's units with a sigma "
            "for each level, write y | x + g | g.",
            DataWarning,
        )


def warn_of_early_stop(assembly: ModelDesign, estimate: Estimate) -> None:
    """Adam's standard errors are those of the optimum, which early stopping may leave far off."""
    gradient = assembly.problem.derivatives(estimate.theta)[1] - estimate.precision * estimate.theta
    distance = (
        (estimate.covariance @ gradient / estimate.covariance.diagonal().sqrt()).nan_to_num().abs()
    )
    short = [
        b.term.label
        for _, _, b, span in assembly.each()
        if b.term.test == "wald" and (distance[span] > 2).any()
    ]
    if short and not estimate.failure:
        warn(
            f"Adam stopped early with {', '.join(short)} over two standard errors from the "
            "optimum. For coefficients to report, use the default method.",
            DataWarning,
        )
