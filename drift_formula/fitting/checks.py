"""Warnings about a fit that ran but may mislead."""

import numpy as np

from drift_formula.data import Sample
from drift_formula.engine.axis import tally
from drift_formula.exceptions import ConvergenceWarning, DataWarning, warn
from drift_formula.fitting.fit import Fit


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
    escaped = [placed.label for placed in fit.placed() if estimate.escaping[placed.span].any()]
    named = [
        label for label in dict.fromkeys(escaped) if not label.endswith("Intercept")
    ] or escaped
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
    return f"The fit did not converge: {estimate.failure}. {advice}"


def warn_of_convergence(fit: Fit) -> None:
    if problem := convergence_problem(fit):
        warn(problem, ConvergenceWarning)
