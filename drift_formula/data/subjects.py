"""Detect start-stop (counting process) data, in which a subject has several rows."""

from collections.abc import Iterable

import numpy as np
from scipy import special

from drift_formula.data.columns import to_factor
from drift_formula.data.dataset import Response
from drift_formula.data.rounding import snap_to, tied_together
from drift_formula.data.sample import Sample
from drift_formula.data.table import has_column, raw_column

# The significance level is small, because a false positive makes a valid call raise an error.
_SIGNIFICANCE = 1e-4
# A Poisson count with a mean above this is 0 with a probability below that level.
_FEW = 10


def subject_codes(sample: Sample, columns: Iterable[str]) -> np.ndarray | None:
    """Return each row's subject, from the first column that can identify subjects, or None.

    A subject's intervals never overlap, whereas those of a family or a clinic do.
    """
    response = sample.rows.outcomes
    if response.entry is None:
        return None
    entry, end = _periods(response)
    for name in (name for name in columns if has_column(sample.frame, name)):
        codes = to_factor(raw_column(sample.frame, name)).codes[sample.rows.kept]
        order = np.lexsort((entry, codes))
        overlap = (np.diff(codes[order]) == 0) & (entry[order][1:] < end[order][:-1])
        if codes.min() >= 0 and not overlap.any():
            return codes
    return None


def repeats_subjects(sample: Sample, columns: Iterable[str]) -> bool:
    """Return whether a subject has several rows, from a subject column or else from the times."""
    if (codes := subject_codes(sample, columns)) is None:
        return has_split_follow_up(sample.rows.outcomes)
    return bool(np.bincount(codes).max() > 1)


def has_split_follow_up(response: Response) -> bool:
    """Return whether rows start where others stop, more often than delayed entry explains.

    A row may also start one time step later, such as on the next day in a registry.
    """
    if response.entry is None:
        return False
    entry, end = _periods(response)
    late = np.flatnonzero(entry > entry.min())
    grid = np.unique(np.append(entry[late], end))
    if not len(late) or len(grid) < 2:
        return False
    step = np.diff(grid).min()
    starts, stops, censored = (np.sort(x) for x in (entry[late], end, end[~response.observed]))
    times, starting = np.unique(starts, return_counts=True)
    before = {lag: snap_to(times - lag * step, grid) for lag in (-1, 0, 1, 2)}
    stopping = {lag: _occurrences(stops, at) for lag, at in before.items()}
    unmatched = {lag: (starting - each).clip(min=0).sum() for lag, each in stopping.items()}
    # By the Cauchy-Schwarz inequality, independent starts and stops tie with each other no more
    # often than among themselves. One is added to each count of ties, which may be 0.
    ties = [(_occurrences(each, each) - 1.0).sum() + 1 for each in (starts, stops)]
    for lag in 0, 1:
        pairs = float(starting @ stopping[lag])
        adjacent = before[lag][np.searchsorted(times, entry[late])] == end[late - 1]
        if _exceeds(adjacent.sum(), pairs / len(end)) or _exceeds(pairs, np.sqrt(np.prod(ties))):
            return True
        # On a coarse time grid ties are common, so each start must match a different stop. That is
        # not chance if it fails one step to either side, or if nearly all censored rows are
        # continued.
        if not unmatched[lag] and len(late) > _FEW:
            paused = _occurrences(censored, before[lag])
            cut = (starting <= paused).all() and len(late) > 0.9 * paused.sum()
            if cut or min(unmatched[lag - 1], unmatched[lag + 1]) > _FEW:
                return True
    return False


def _occurrences(ordered: np.ndarray, values: np.ndarray) -> np.ndarray:
    return np.searchsorted(ordered, values, "right") - np.searchsorted(ordered, values)


def _exceeds(count: float, expected: float) -> bool:
    """Return whether a Poisson count is significantly above twice its expected value."""
    return bool(count > 0 and special.pdtrc(count - 1, 2 * expected) < _SIGNIFICANCE)


def _periods(response: Response) -> tuple[np.ndarray, np.ndarray]:
    """Return the start and the end of each row's time at risk."""
    assert response.entry is not None
    end = np.where(np.isfinite(response.upper), response.upper, response.lower)
    entry, end = tied_together(np.stack([response.entry, end]))
    return entry, end
