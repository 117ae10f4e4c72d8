"""Checks of a converged fit, for reasons why its results may mislead."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from drift_formula.data import Dataset, Sample
from drift_formula.data.missing_codes import missing_codes
from drift_formula.data.weights import weight_sums
from drift_formula.engine.device import real
from drift_formula.engine.optimise.linear_algebra import step_in_standard_errors
from drift_formula.families.distribution import PredictiveDistribution
from drift_formula.families.reporting import FitState, natural_range, spaced_rows
from drift_formula.fitted.group_effects import by_factor
from drift_formula.fitted.model import FittedModel
from drift_formula.fitted.predictive import crossings
from drift_formula.fitting.model_design import ModelDesign

# The probability of the values that round to a row's own. A predicted cdf is then off by up to five
# points. Below it, fitting rounded values as exact moves effects little.
COARSE = 0.1
SATURATED = 0.75  # degrees of freedom per row, at which residuals are half the size of the noise


class Totals(NamedTuple):
    """What the checks need to know of all the rows.

    Attributes
    ----------
    values, counts : ndarray
        The distinct uncensored values of the response, and how often each occurs.
    lack_of_fit : ndarray
        The sums from which the family tests its fit, such as for overdispersion.
    weights : ndarray
        The `weight_sums`.
    llf : float, optional
        The log-likelihood, if it cannot be computed later because the rows are not in memory.
    """

    values: np.ndarray
    counts: np.ndarray
    lack_of_fit: np.ndarray
    weights: np.ndarray
    llf: float | None = None

    @classmethod
    def of(cls, fit: FittedModel, design: ModelDesign) -> "Totals":
        """Return the totals of rows in memory. The design spares evaluating their terms again."""
        rows = design.rows

        def fitted() -> PredictiveDistribution:
            # The standard errors rest on the distribution without the shape of any joint term.
            if fit.groups or any(fit.is_trained(p.term) for p in fit.layout):
                return replace(fit, joint=None).distribution(rows, quiet=True)
            eta = design.row_sum.eta(fit.theta.to(design.device))
            absent = 0 * eta["location"]
            predictors = {part: eta.get(part, absent).cpu()[None, None] for part in fit.predictors}
            family_params = fit.theta[None, fit.layout.span(fit.family.baseline_block)]
            return fit.family.distribution(rows, predictors, family_params)

        values, counts = np.unique(rows.outcomes.lower[rows.outcomes.exact], return_counts=True)
        return cls(
            values, counts, fit.family.lack_of_fit_sums(fitted, rows), weight_sums(rows.weights)
        )


def fit_warnings(fit: FittedModel, sample: Sample, totals: Totals, sandwich: bool) -> Iterator[str]:
    """Yield the reasons why a converged fit may mislead.

    Overdispersion is not among them under a ``sandwich`` covariance, which allows for it.
    """
    rows, family, edf = sample.rows, fit.family, float(fit.edf.sum())
    yield from missing_codes(sample)
    if ties := _ties(fit, sample, totals.values, totals.counts):
        yield ties
    # A saturated table of counts or shares has no noise to learn.
    if (not family.support.discrete or family.model.penalised) and (found := _saturated(fit, rows)):
        yield found
    if found := _rough_integral(fit):
        yield found
    aliased = (p for p in fit.layout if p.part in fit.aliases and not fit.active[p.span].all())
    dropped = dict.fromkeys(placed.label for placed in aliased)
    if dropped and family.collinearity:
        yield f"Columns of {', '.join(dropped)} were dropped: {family.collinearity}."
    elif any(alias.gap > 1e-8 for alias in fit.aliases.values()):
        yield (
            f"Columns of {', '.join(dropped)} were dropped as collinear, though only nearly so. "
            "If they matter, centre their variables first, or use poly()."
        )
    predict = partial(fit.distribution, quiet=True)
    if fit.predictors["location"].varying and not fit.failure:
        yield from crossings(predict(rows))
    separated = bool(fit.separated.any())
    yield from family.warnings(FitState(sample, predict, not fit.failure, separated, bool(ties)))
    if not sandwich:
        yield from fit.family.lack_of_fit_warnings(totals.lack_of_fit, edf)


def _saturated(fit: FittedModel, rows: Dataset) -> str:
    """Return a warning if the model has nearly as many degrees of freedom as rows, or else "".

    Random effects that are integrated out do not count. A flow counts as the two intercepts that it
    absorbs.
    """
    edf = sum(float(fit.edf[p.span].sum()) for p in fit.layout if not p.term.integrated)
    edf, count = edf + 2 * fit.family.absorbs_intercept, max(len(rows), rows.weights.sum())
    if not edf > SATURATED * count:
        return ""
    return (
        f"The fit spends {edf:,.1f} effective degrees of freedom on {count:,.0f} rows, so it all "
        "but passes through them. Its intervals are far too narrow, and its p-values and AIC mean "
        "little. Use fewer terms, and judge them with cross_validate."
    )


def _rough_integral(fit: FittedModel) -> str:
    """Return a warning if finer integration would move an estimate by half a standard error."""
    if fit.groups is None:
        return ""
    distance = float(
        step_in_standard_errors(fit.covariance, real(fit.groups.gradient_correction)).max()
    )
    label = by_factor(fit.layout)[0][0].label
    if fit.groups.nodes > 1 and (distance > 0.5 or (distance and fit.failure)):
        return (
            f"The integral over {label} is not accurate even with {fit.groups.nodes} nodes: the "
            "response hardly varies within its groups, so no estimate can be trusted."
        )
    if distance < 0.5 or fit.failure:
        return ""
    return (
        f"Laplace's approximation is poor for {label}, whose groups hold little information each. "
        f"Estimates may be off by {distance:.1f} standard errors, mostly towards 0. With that "
        "grouping factor alone, the fit uses quadrature."
    )


def _ties(fit: FittedModel, sample: Sample, values: np.ndarray, counts: np.ndarray) -> str:
    """Return a warning if a density is fitted to tied values, at which it can gain by spiking."""
    response = sample.rows.outcomes
    if not len(values) or not fit.family.predicts("density") or fit.family.allows_ties:
        return ""
    shares = counts / counts.sum()
    effective = 1 / np.sum(shares**2)
    # Where the values inside are not tied, the fault lies with the least or the greatest alone.
    heaped = shares[[0, -1]] > max(0.02, 3 * shares[1:-1].max(initial=0))
    heavy = effective < 60 and counts.sum() > 12 * effective
    if heavy and shares.max() < 0.3 and not heaped.any():
        if max(shares.max(), _rounding_probability(fit, sample.rows, values)) <= COARSE:
            return ""
        found = f"heavy ties: {len(values)} distinct values in {counts.sum():,.0f} rows"
    elif heavy or (shares.max() > 0.1 and counts.max() >= 15):
        mode = values[shares.argmax()]
        found = f"ties that form a point mass: {shares.max():.0%} of its exact values are {mode:g}"
    else:
        return ""
    heaped |= shares[[0, -1]] == shares.max()
    low, high = np.where(heaped, values[[0, -1]], natural_range(response))
    advice = fit.family.advice_on_ties((low, high) if heaped.any() and len(values) > 2 else None)
    return (
        f"{sample.encoder.formula.response.label} has {found}. A continuous density describes "
        f"this badly, and its log-score is unreliable. {advice}Use polr for levels, count for "
        "counts, or Interval(lower, upper) for rounded or censored values."
    )


def _rounding_probability(fit: FittedModel, rows: Dataset, values: np.ndarray) -> float:
    """Return the mean fitted probability of the interval that rounds to a row's own value."""
    some = spaced_rows(rows.take(np.flatnonzero(rows.outcomes.exact)))
    edges = np.concatenate([values[:1], (values[1:] + values[:-1]) / 2, values[-1:]])
    cells = np.searchsorted(edges[1:-1], some.outcomes.lower)
    below = fit.distribution(some, quiet=True).logcdf(real(edges[[cells, cells + 1]])).exp()
    return float(np.average(below.diff(dim=0)[0].numpy(), weights=some.weights))
