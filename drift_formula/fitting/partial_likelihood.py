"""Whether a smooth baseline hazard has moved the effects from those of Cox's partial likelihood."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from drift_formula.data.dataset import Dataset
from drift_formula.engine.binning import EXACT_ROWS
from drift_formula.engine.device import real
from drift_formula.fitting.fit import Fit

FEWEST_EVENTS = 5  # in the average stratum, whose baseline takes a parameter or more
_ADVICE = "R's coxph or statsmodels' PHReg, whose baseline is a step function"


def baseline_cautions(fit: Fit, rows: Dataset, covariance: Tensor) -> Iterator[str]:
    terms = fit.family.varies_with
    if any(term.smooth for term in terms) or not fit.predictors["location"].width:
        return
    events = rows.weights @ np.isfinite(rows.outcomes.upper) / math.prod(t.count for t in terms)
    if terms and events < FEWEST_EVENTS:
        yield (
            f"{terms[0].label} has {events:.2g} events a stratum, too few to learn a baseline for "
            f"each, so effects and their errors come out too large. Use re(), or {_ADVICE}."
        )
    elif _comparable(fit, rows) and (named := ", ".join(_astray(fit, rows, covariance))):
        cause = f"{terms[0].label} has small strata, or " if terms else ""
        yield (
            f"The effect of {named} is about a standard error or more from that of Cox's partial "
            f"likelihood. A smooth baseline misleads where {cause}the hazard jumps, as between "
            f"periods of split follow-up, unless the period is a term. Check it with {_ADVICE}."
        )


def _comparable(fit: Fit, rows: Dataset) -> bool:
    """Whether a partial likelihood has the same model, and the fit is at its own optimum."""
    response, scale = rows.outcomes, fit.predictors["scale"]
    # Many rows that share one baseline from the start leave it no room to mislead.
    if len(rows) > EXACT_ROWS and response.entry is None and not fit.family.varies_with:
        return False
    timed = (response.lower == response.upper) | np.isposinf(response.upper)
    trained = fit.method == "adam" or any(p.term.trained for p in fit.layout)
    if scale.width or scale.offsets or trained or fit.failure or fit.separated.any():
        return False
    return bool((timed & np.isfinite(response.lower)).all())


def _astray(fit: Fit, rows: Dataset, covariance: Tensor) -> Iterator[str]:
    """The linear terms that one Newton step of the partial likelihood would move far."""
    strata = np.zeros(len(rows), dtype=int)
    for term in fit.family.varies_with:
        strata = strata * term.count + term.codes(rows).numpy()
    theta = fit.theta[fit.layout.span("location"), None]
    location = fit.predictors["location"].evaluate(rows, theta)[:, 0]
    residuals = real(rows.weights * martingale_residuals(-location.numpy(), strata, rows))
    linear, score = [p for p in fit.layout if p.term.test == "wald"], torch.zeros_like(fit.theta)
    for placed in linear:
        columns = placed.term.columns(rows)
        score[placed.span] = columns.contract(columns.by_bin(residuals))
    steps = (covariance @ score).abs() / covariance.diagonal().sqrt()
    # Where covariates change in time, the smooth baseline's covariance is too small for that step.
    limit = 1.0 if rows.outcomes.entry is None else 0.5
    yield from (placed.label for placed in linear if (steps[placed.span] > limit).any())


def martingale_residuals(log_hazard: np.ndarray, strata: np.ndarray, rows: Dataset) -> np.ndarray:
    """Under a step baseline with Efron's ties. Their weighted sum with a column is its score."""
    died = rows.outcomes.lower == rows.outcomes.upper
    first, after, count = _risk_sets(rows, died, strata)
    risk = np.exp(log_hazard - log_hazard.max())
    dead = np.flatnonzero(died)[np.argsort(after[died])]
    at, events = after[dead] - 1, rows.weights[dead]

    def total(sets: np.ndarray, values: np.ndarray) -> np.ndarray:
        return np.bincount(sets, values, count + 1)

    leaving = total(after, rows.weights * risk) - total(first, rows.weights * risk)
    at_risk = leaving[::-1].cumsum()[::-1][1:]
    # Each of a time's deaths faces the risk set less a growing share of those who die with it.
    deaths = total(at, events)
    before = events.cumsum() - (events + events.clip(max=1)) / 2 - (deaths.cumsum() - deaths)[at]
    shares = before / deaths[at]
    jumps = events / (at_risk[at] - shares * total(at, events * risk[dead])[at])
    cumulative = total(at + 1, jumps).cumsum()
    spared = died * total(at + 1, shares * jumps)[after]
    return died - risk * (cumulative[after] - cumulative[first] - spared)


def _risk_sets(
    rows: Dataset, died: np.ndarray, strata: np.ndarray
) -> tuple[np.ndarray, np.ndarray, int]:
    """Each row's first risk set, the one after its last, and the number of sets.

    There is one for each time of death in each stratum, numbered by stratum and then by time.
    """
    response = rows.outcomes
    times, ranks = np.unique(response.lower, return_inverse=True)
    origin = strata * (len(times) + 1)
    begun = 0 if response.entry is None else np.searchsorted(times, response.entry, "right")
    exits, position = np.unique(origin + ranks, return_inverse=True)
    passed = np.append(0, np.cumsum(np.bincount(position, died) > 0))
    return passed[np.searchsorted(exits, origin + begun)], passed[position + 1], int(passed[-1])
