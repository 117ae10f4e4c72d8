"""What is taken out of results, or made coarser, when they are saved without their training rows.

docs/file-format.md lists what remains. Each step changes nothing if it is applied again.
"""

from dataclasses import replace
from typing import Any, cast

import numpy as np

from drift_formula.data import Sample
from drift_formula.data.row_labels import without_row_labels
from drift_formula.families.hazards import coarse_baseline
from drift_formula.fitting import small_groups
from drift_formula.inference.mask_blocks import in_blocks
from drift_formula.inference.state import CausesState, State
from drift_formula.inference.views import TermView

_SCALE_STEP = 1 / 32  # of the range of log sigma, which has a margin of log 2 already


def without_rows(state: State, sample: Sample | None) -> State:
    """The state without what would give back single rows. ``sample`` has them, if it is at hand."""
    encoder = without_row_labels(state.encoder)
    if isinstance(state, CausesState):
        causes = {
            cause: without_rows(each, sample and sample.of_cause(cause))
            for cause, each in state.causes.items()
        }
        return CausesState.of(encoder, causes, state.covariance, state.counts)
    fit, cautions = state.fit, state.limit_cautions
    if fit.groups is not None:
        fit = replace(fit, groups=small_groups.coarsened(fit, sample.rows if sample else None))
    if (baseline := getattr(fit.family, "baseline", None)) is not None:
        coarse = coarse_baseline.coarsened(baseline, fit.covariance)
        fit = replace(fit, family=replace(cast(Any, fit.family), baseline=coarse))
        change = coarse_baseline.change_of_errors(baseline, coarse, fit.covariance)
        if change > small_groups.NOTICEABLE:
            cautions += (
                "This model was saved without its rows, so the standard errors of its curves may "
                f"be off by about {change:.0%}. A file saved with data=True gives them exactly.",
            )
    # Each end of the range is the linear predictor of one row.
    ranges = {part: _widened(*ends) for part, ends in fit.ranges.items()}
    return replace(
        state,
        fit=replace(fit, ranges=ranges),
        encoder=encoder,
        views={label: _coarse_view(view) for label, view in state.views.items()},
        limit_cautions=cautions,
    )


def _widened(low: float, high: float) -> tuple[float, float]:
    ends = np.floor(low / _SCALE_STEP), np.ceil(high / _SCALE_STEP)
    return float(ends[0] * _SCALE_STEP), float(ends[1] * _SCALE_STEP)


def _coarse_view(view: TermView) -> TermView:
    """A mask is a scatter plot of the rows. A plot needs only the outline of it."""
    coefficient, mask = view.coefficient and _coarse_view(view.coefficient), view.mask
    if mask is not None and len(view.continuous) == 1:
        # A curve is drawn from the first to the last cell that held a row.
        mask = np.logical_or.accumulate(mask) & np.logical_or.accumulate(mask[::-1])[::-1]
    elif mask is not None and len(view.continuous) == 2:
        mask = in_blocks(mask)
    return replace(view, mask=mask, coefficient=coefficient)


def without_quantiles(description: Any) -> Any:
    """A description in which each smooth term keeps only the range of its variable.

    The quantiles between placed its basis. With few rows they give every value of the column.
    """
    if isinstance(description, tuple):
        return tuple(map(without_quantiles, description))
    if not isinstance(description, dict):
        return description
    found = {key: without_quantiles(value) for key, value in description.items()}
    if {"spacing", "features", "projection"} <= found.keys():
        found["spacing"] |= {"marks": found["spacing"]["marks"][[0, -1]]}
    return found
