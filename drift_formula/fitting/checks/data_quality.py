"""Checks of the data, for reasons why a converged fit or its predictions may mislead."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from drift_formula.data import Dataset, Sample
from drift_formula.data.dataset import LinearBlock
from drift_formula.data.missing_codes import codes_in
from drift_formula.distributions.parameters import LOG
from drift_formula.exceptions import DataWarning, warn
from drift_formula.fitted.model import FittedModel
from drift_formula.formula.expressions import display
from drift_formula.formula.spelling import listing
from drift_formula.terms.smooth import Smooth

# In widths of the training range. Held-out rows of a skewed column often pass its end by less.
_FAR = 0.5
_NO_LOG = 30.0  # the log of 1e13, which is more than any exposure in people, days or metres
_STRAY = 1000  # a gap in widths of the other values, which then have a millionth of the variance

TermKey = tuple[str, str]  # a linear term's part and label


def count_observations(sample: Sample) -> dict[str, float]:
    """Return the total weight of each kind of observation, such as events or censored ones."""
    response, weights = sample.rows.response, sample.rows.weights
    weights = np.ones_like(weights) if sample.encoder.sampled else weights
    assert response is not None
    below, above = np.isinf(response.lower), np.isinf(response.upper)
    competing = ~response.observed & above & (response.cause is not None and response.cause > 0)
    model, on_bound = sample.encoder.model, response.observed & (below | above)
    kinds = {
        "Events": response.observed & sample.encoder.censored,
        "On a bound": on_bound & bool(model.support),
        "Competing events": competing,
        "Right-censored": ~response.observed & above & ~competing,
        "Left-censored": ~response.observed & below,
        "Interval-censored": ~(response.observed | above | below),
        "Delayed entry": np.isfinite(-np.inf if response.entry is None else response.entry),
    }
    counts = {name: float(weights.sum(where=marked)) for name, marked in kinds.items()}
    amounts = model.outcome == "positive" and not (model.support or model.accepts.censoring)
    if amounts or model.accepts.zeros_apart:
        counts["Zeros"] = float(weights.sum(where=on_bound))
    if response.cause is None:
        del counts["Competing events"]
    if (trials := sample.rows.trials) is not None or sample.encoder.model.outcome == "binary":
        counts["Successes"] = float(weights @ response.value)
        counts |= {} if trials is None else {"Trials": float(weights @ trials)}
    return {"Observations": float(weights.sum())} | counts


def unlogged_offset(fit: FittedModel) -> Iterator[str]:
    """Warn of an exposure that was probably given as an offset without its log."""
    offsets, mean = fit.predictors["location"].offsets, fit.predictors["location"].offset_centre
    if mean > _NO_LOG and fit.family.parameters[0].link == LOG:
        yield (
            f"The offset is added to the log of the mean, and at an average of {mean:.4g} it is "
            f"hardly a log. For an exposure write offset(log({display(offsets[0])}))."
        )


def _blocks(rows: Dataset) -> dict[TermKey, LinearBlock]:
    return {(part, block.label): block for part in rows.linear for block in rows.linear[part]}


def level_terms(rows: Dataset) -> dict[TermKey, float | None]:
    """Return the linear terms that have levels, each with its higher value if it has two."""
    found = dict[TermKey, float | None]()
    for key, block in _blocks(rows).items():
        if block.codes is not None:
            found[key] = None
        elif len(block.names) == 1:
            column = block.dense()[:, 0]
            if ((column == column.max()) | (column == column.min())).all():
                found[key] = column.max()
    return found


def units_by_level(
    terms: dict[TermKey, float | None], rows: Dataset, clusters: np.ndarray | None
) -> dict[TermKey, pd.DataFrame]:
    """Return for each level of the `level_terms` its number of rows and its range of clusters."""
    blocks = _blocks(rows)
    units, found = pd.Series(np.zeros(len(rows)) if clusters is None else clusters), {}
    for key, high in terms.items():
        levels = blocks[key].codes if high is None else blocks[key].dense()[:, 0] == high
        found[key] = units.groupby(np.asarray(levels)).agg(["size", "min", "max"])
    return found


def lonely_levels(column: str | None, units: dict[TermKey, pd.DataFrame]) -> Iterator[str]:
    """Warn of a factor level with one row or cluster, whose noise a sandwich cannot see.

    ``units`` are the `units_by_level` for this ``column`` of clusters, if there is one. Such a
    level fits its unit exactly. A factor with a level for every cluster is passed over, because
    those coefficients are nuisance parameters.
    """
    found: dict[str, None] = {}
    for (_, label), levels in units.items():
        alone = levels["size"] == 1 if column is None else levels["min"] == levels["max"]
        if alone.any() and not alone.all():
            found[label] = None
    if found:
        unit = "row" if column is None else f"cluster of {column!r}"
        yield (
            f"Robust standard errors are far too small for a level that has only one {unit}, as "
            f"in {listing(list(found))}. Merge or drop such levels, or use their model-based "
            "standard errors."
        )


def stray_values(rows: Dataset) -> Iterator[str]:
    """Warn of the first linear column with an extreme outlier, as its interactions have it too.

    Conventional codes for missing values have a warning of their own.
    """
    for block in (block for part in rows.linear.values() for block in part if block.numeric):
        values = block.dense()
        for name, column, *ends in zip(
            block.names, values.T, values.min(0), values.max(0), strict=True
        ):
            for stray, other in ends, ends[::-1]:
                if _strays(column[:100], stray, other) and _strays(column, stray, other, 3):
                    if stray not in codes_in(column):
                        yield (
                            f"The value {stray:.7g} of {name} lies over {_STRAY:,} times as far "
                            "from its others as they do from each other, so the effect rests on "
                            "it. If it is a typo or a code for a missing value, replace it with "
                            "NaN."
                        )
                    return


def _strays(values: np.ndarray, stray: float, other: float, fewest: int = 0) -> bool:
    """Return whether all but two distinct values, and at least ``fewest``, lie near ``other``.

    The two exceptions are the outlier, and the mean that it has pulled away, which may have been
    filled in for missing values.
    """
    near = abs(values - other) < abs(stray - other) / _STRAY
    if len({*values[~near][:10].tolist()}) > 2:  # which settles it for almost every column
        return False
    return len(np.unique(values[~near])) <= 2 and len(np.unique(values[near])) >= fewest


def without_residuals(fit: FittedModel) -> Iterator[str]:
    """Warn of the terms whose sandwich variance is exactly 0."""
    variances, known = fit.covariance.diagonal(), fit.active & ~fit.separated
    linear = ((p.label, variances[p.span][known[p.span]]) for p in fit.layout if p.term.parametric)
    if found := [label for label, mask in linear if len(mask) and not mask.any()]:
        yield (
            f"There are no robust standard errors for {listing(found)}, as the residuals do not "
            "vary between the units that would give them. Confidence intervals that rest on them "
            "have no width. Use fewer terms or more units, or model-based standard errors."
        )


def trends_with_fixed_lags(fit: FittedModel, rows: Dataset, periods: np.ndarray) -> Iterator[str]:
    """Warn of a smooth trend in time when the Newey-West estimator is used.

    The trend absorbs the slowly varying noise, which no sum of products of residuals can recover.
    """
    order = np.argsort(periods)
    trends = {
        placed.label: None
        for placed in fit.layout
        if isinstance(placed.term, Smooth)
        for steps in np.diff(placed.term.points(rows).numpy()[order].T)
        if (steps >= 0).all() or (steps <= 0).all()
    }
    if trends:
        yield (
            f"{', '.join(trends)} follows the noise along time, so with maxlags= its confidence "
            "band is too narrow and its p-value too small. Leave maxlags out."
        )


def warn_of_distant_rows(fit: FittedModel, rows: Dataset) -> None:
    """Warn of new rows that lie far outside the training range of a smooth term.

    The curve is extrapolated there, and its confidence band does not allow for any change in shape.
    """
    found: dict[str, str] = {}
    distant = np.zeros(len(rows), dtype=bool)
    for placed in fit.layout:
        if not isinstance(term := placed.term, Smooth):
            continue
        for argument, margin, u in zip(
            term.arguments, term.margins, term.points(rows).numpy().T, strict=True
        ):
            low, high = margin.quantile_scale.ends
            beyond = np.maximum(low - u, u - high) > _FAR * (high - low)
            if margin.quantile_scale.period is None and beyond.any():
                found.setdefault(argument, f"{display(argument)} in {placed.label}")
                distant |= beyond
    if found:
        warn(
            f"{distant.sum():,} of {len(rows):,} rows lie far outside the training range of "
            f"{', '.join(found.values())}. The data say nothing of the curve there, and its "
            "confidence band does not allow for that. Check the units, or predict within the "
            "range.",
            DataWarning,
        )
