"""Start-stop rows, of which one subject has several: how to recognise them, and whose they are."""

from collections.abc import Iterable

import numpy as np
from scipy import special

from drift_formula.data.columns import to_factor
from drift_formula.data.dataset import Response
from drift_formula.data.rounding import tied_together
from drift_formula.data.sample import Sample
from drift_formula.data.table import has_column, raw_column

_LEVEL = 1e-4  # of the tests against chance, which is small because a false alarm is a refusal


def subject_codes(sample: Sample, columns: Iterable[str]) -> np.ndarray | None:
    """Each row's subject, from the first of these columns whose groups can be subjects.

    A subject is never at risk twice at once, as the members of a family or a clinic would be.
    """
    seen = sample.rows.outcomes
    if seen.entry is None:
        return None
    entry, end = _periods(seen)
    for name in (name for name in columns if has_column(sample.frame, name)):
        codes = to_factor(raw_column(sample.frame, name)).codes[sample.rows.kept]
        order = np.lexsort((entry, codes))
        overlap = (np.diff(codes[order]) == 0) & (entry[order][1:] < end[order][:-1])
        if codes.min() >= 0 and not overlap.any():
            return codes
    return None


def has_split_follow_up(seen: Response) -> bool:
    """Whether rows start where others stop, more often than delayed entry alone would explain."""
    if seen.entry is None:
        return False
    entry, end = _periods(seen)
    times, codes = np.unique(np.append(entry, end), return_inverse=True)
    late, count = entry > entry.min(), len(entry)
    starts, stops, censored = (
        np.bincount(each, minlength=len(times)).astype(float)
        for each in (codes[:count][late], codes[count:], codes[count:][~seen.observed])
    )
    pairs = starts @ stops
    # In the table's order: a row starts as the one before it stops.
    adjacent = _exceeds(np.sum(entry[1:] == end[:-1]), pairs / count)
    # In any order. By the Cauchy-Schwarz inequality, unrelated starts and stops tie with each other
    # no more often than among themselves. One tie is added to each, as none may have been seen.
    tied = _exceeds(pairs, np.sqrt((starts @ (starts - 1) + 1) * (stops @ (stops - 1) + 1)))
    # Follow-up is cut at common times, or at recurrent events.
    return adjacent or tied or _continue(starts, censored) or _continue(starts, stops - censored)


def _continue(starts: np.ndarray, stops: np.ndarray) -> bool:
    """Whether each start has a stop of its own, and nearly all stops at those times have a start.

    Both are counts at each time. Ten starts or fewer could match by chance.
    """
    return bool((starts <= stops).all() and starts.sum() > max(0.9 * stops[starts > 0].sum(), 10))


def _exceeds(count: float, expected: float) -> bool:
    """Whether a Poisson count is clearly above twice its expected value."""
    return bool(count > 0 and special.pdtrc(count - 1, 2 * expected) < _LEVEL)


def _periods(seen: Response) -> tuple[np.ndarray, np.ndarray]:
    """The start and the end of each row's time at risk."""
    assert seen.entry is not None
    end = np.where(np.isfinite(seen.upper), seen.upper, seen.lower)
    entry, end = tied_together(np.stack([seen.entry, end]))
    return entry, end
