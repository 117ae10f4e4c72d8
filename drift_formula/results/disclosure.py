"""Disclosure control for results that are saved without their training rows.

docs/saving.md lists what a file still reveals. Each step changes nothing if it is applied again.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from drift_formula.data.notes import without_row_labels
from drift_formula.fitted.cluster_df import ClusterDegreesOfFreedom
from drift_formula.fitted.competing_risks import CompetingRisksModel
from drift_formula.fitted.degrees_of_freedom import DegreesOfFreedom
from drift_formula.fitted.lazy import evaluated
from drift_formula.fitted.model import FittedModel
from drift_formula.fitted.views import TermView, in_blocks
from drift_formula.inference.coefficients import origin
from drift_formula.results import small_groups
from drift_formula.terms.linear import Intercept

# The grid for the range of a linear predictor. It is small beside that range's margin of log 2.
_SCALE_STEP = 1 / 32


def without_rows(fitted: FittedModel) -> FittedModel:
    """Return the model without its training rows, or anything that would give back single ones."""
    encoder = without_row_labels(fitted.encoder)
    if isinstance(fitted, CompetingRisksModel):
        causes = {cause: without_rows(each) for cause, each in fitted.causes.items()}
        return CompetingRisksModel.of(encoder, causes, fitted.covariance, fitted.counts)
    groups, messages = fitted.groups, fitted.interval_warnings
    if groups is not None:
        groups = small_groups.coarsened(fitted, fitted.training.rows if fitted.training else None)
    family, change = fitted.family.coarsened(fitted.covariance)
    if change > small_groups.NOTICEABLE:
        messages += (
            "This model was saved without its rows, so the standard errors of its curves may "
            f"be off by about {change:.0%}. A file saved with data=True gives them exactly.",
        )
    return replace(
        fitted.with_training(None),
        encoder=encoder,
        family=family,
        groups=groups,
        df=_without_clusters(fitted),
        # Each end of the range is the linear predictor of one row.
        ranges={part: _widened(*ends) for part, ends in fitted.ranges.items()},
        views=evaluated({label: _coarse_view(view) for label, view in fitted.views().items()}),
        interval_warnings=messages,
    )


def _without_clusters(fitted: FittedModel) -> DegreesOfFreedom:
    """Return degrees of freedom that hold no single cluster's cross-products of covariates."""
    if not isinstance(fitted.df, ClusterDegreesOfFreedom):
        return fitted.df
    estimates = torch.eye(len(fitted.theta), dtype=fitted.theta.dtype)
    for placed in fitted.layout:
        if isinstance(placed.term, Intercept):  # which is reported without the centring
            unit = fitted.predictors[placed.part].unit
            estimates[placed.span] -= origin(fitted, placed.part)[1] / unit
    return fitted.df.without_clusters(estimates)


def _widened(low: float, high: float) -> tuple[float, float]:
    """Round a range outwards."""
    ends = np.floor(low / _SCALE_STEP), np.ceil(high / _SCALE_STEP)
    return float(ends[0] * _SCALE_STEP), float(ends[1] * _SCALE_STEP)


def _coarse_view(view: TermView) -> TermView:
    """Return the view with only the outline of its mask, which is a scatter plot of the rows."""
    coefficient, mask = view.coefficient and _coarse_view(view.coefficient), view.mask
    if mask is not None and len(view.continuous) == 1:
        # A curve is drawn from the first to the last cell that held a row.
        mask = np.logical_or.accumulate(mask) & np.logical_or.accumulate(mask[::-1])[::-1]
    elif mask is not None and len(view.continuous) == 2:
        mask = in_blocks(mask)
    return replace(view, mask=mask, coefficient=coefficient)


def without_quantiles(description: Any) -> Any:
    """Return a description in which each smooth term keeps only the range of its covariate.

    The quantiles in between served only to place its basis. With few rows they would give away
    every value of the column.
    """
    if isinstance(description, tuple):
        return tuple(map(without_quantiles, description))
    if not isinstance(description, dict):
        return description
    found = {key: without_quantiles(value) for key, value in description.items()}
    if {"spacing", "features", "projection"} <= found.keys():
        found["spacing"] |= {"marks": found["spacing"]["marks"][[0, -1]]}
    return found
