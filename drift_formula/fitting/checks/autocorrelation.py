"""The check for residuals that are correlated in time, in one series or within groups."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from scipy import special

from drift_formula.data import Encoder, Sample
from drift_formula.data.columns import to_factor
from drift_formula.data.table import has_column, raw_column

_LEVEL = 0.001
_NOTICEABLE = 0.1  # an autocorrelation that makes standard errors a tenth too small
_FEWEST_GROUPS = 6  # with which clustered standard errors are known to hold their level


class Grouped(NamedTuple):
    """Weighted residuals or sums of them, with their periods and their codes in a named column."""

    name: str
    residuals: np.ndarray
    periods: np.ndarray
    codes: np.ndarray


def autocorrelation(
    residuals: np.ndarray, periods: np.ndarray, groups: Iterable[Grouped], encoder: Encoder
) -> Iterator[str]:
    """Warn if the weighted residuals are clearly autocorrelated.

    Clustered standard errors are advised if only the rows of a group are correlated, and otherwise
    HAC. A pure autoregression is not checked: it is for forecasts, and has no other effect whose
    test could mislead.
    """
    outcomes, terms = {*encoder.reads(*encoder.formula.response.outcomes)}, encoder.formula.terms
    lagged = [x for x in encoder.lag_terms if outcomes & {*encoder.reads(*x.arguments)}]
    if lagged and all(term in lagged or not term.arguments for term in terms):
        return
    found = [] if encoder.series else [*filter(None, map(_within_groups, groups))]
    start = f"The residuals are autocorrelated along {encoder.time or 'the index'}"
    start += f" within each {encoder.series}" if encoder.series else ""
    if found:
        _, rho, name = max(found)
        yield (
            f"{start} within each {name}, by {rho:.2f} at lag 1, so the standard errors of effects "
            f'that change over time are too small. Use fit(cov_type="cluster", groups="{name}").'
        )
    elif rho := _correlation(*_lagged_products(residuals, periods)):
        other = "" if lagged else ", or add lags() of the response"
        yield (
            f"{start}, by {rho:.2f} at lag 1, so standard errors are too small and trends look "
            f'significant. Use fit(cov_type="HAC"){other}.'
        )


def _lagged_products(residuals: np.ndarray, periods: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the products of the totals of consecutive periods, and the sum of their squares."""
    totals = np.bincount(periods, residuals)
    return totals[1:] * totals[:-1], float(totals @ totals)


def _within_groups(rows: Grouped) -> tuple[float, float, str] | None:
    """Return the test statistic, the autocorrelation and the name, if it is only within groups."""
    name, residuals, periods, codes = rows
    if codes.min() < 0 or np.count_nonzero(np.bincount(codes)) < _FEWEST_GROUPS:
        return None
    (products, squares), count = _lagged_products(residuals, periods), periods.max() + 1
    # The total of each group at each of its times, in order.
    cells, places = np.unique(codes.astype(np.int64) * count + periods, return_inverse=True)
    sums, (group, period) = np.bincount(places, residuals), np.divmod(cells, count)
    earlier, later = (part * (np.diff(group) == 0) for part in (sums[:-1], sums[1:]))
    within, size = earlier * later, np.linalg.norm(earlier) * np.linalg.norm(later)
    own = np.bincount(period[:-1], within * (np.diff(period) == 1), count)[:-1]
    if (rho := _correlation(within, size)) and not _correlation(products - own, squares):
        return within.sum() / np.linalg.norm(within), rho, name
    return None


def _correlation(products: np.ndarray, squares: float | np.floating) -> float:
    """Return the autocorrelation if it is significant and noticeable, and otherwise 0.

    The test uses the empirical variance of the lagged products, so an outlier or two cannot make it
    significant.
    """
    least = max(-special.ndtri(_LEVEL) * np.linalg.norm(products), _NOTICEABLE * squares)
    return float(products.sum() / squares) if products.sum() > least else 0.0


def grouping_columns(sample: Sample) -> list[str]:
    """Return the columns by which the formula groups the rows."""
    encoder, blocks = sample.encoder, sample.rows.linear["location"]
    factors = {block.label for block in blocks if block.codes is not None}
    expressions = (
        expression
        for term in encoder.formula.terms
        for expression in (term.arguments if term.label in factors else term.grouping)
    )
    return [name for name in encoder.reads(*expressions) if has_column(sample.frame, name)]


def grouped(residuals: np.ndarray, periods: np.ndarray, sample: Sample) -> Iterator[Grouped]:
    """Yield the residuals of the sample's rows with each of the `grouping_columns`."""
    for name in grouping_columns(sample):
        codes = to_factor(raw_column(sample.frame, name)).codes[sample.rows.kept]
        yield Grouped(name, residuals, periods, codes)
