"""Start-stop rows, of which one subject has several: how to recognise them, and whose they are."""

from collections.abc import Iterable

import numpy as np
from scipy import special

from drift_formula.data.columns import to_factor
from drift_formula.data.dataset import Response
from drift_formula.data.rounding import snap_to, tied_together
from drift_formula.data.sample import Sample
from drift_formula.data.table import has_column, raw_column

_LEVEL = 1e-4  # of the tests against chance, which is small because a false alarm is a refusal
_FEW = 10  # a Poisson count with a mean above this is 0 with a chance below that level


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


def repeats_subjects(sample: Sample, columns: Iterable[str]) -> bool:
    """Whether a subject has several rows, by a column of subjects or else by the times."""
    if (codes := subject_codes(sample, columns)) is None:
        return has_split_follow_up(sample.rows.outcomes)
    return bool(np.bincount(codes).max() > 1)


def has_split_follow_up(seen: Response) -> bool:
    """Whether rows start where others stop, more often than delayed entry alone would explain.

    A row may also start one step of the clock later, as on the next day in a registry.
    """
    if seen.entry is None:
        return False
    entry, end = _periods(seen)
    late = np.flatnonzero(entry > entry.min())
    clock = np.unique(np.append(entry[late], end))
    if not len(late) or len(clock) < 2:
        return False
    step = np.diff(clock).min()
    starts, stops, censored = (np.sort(x) for x in (entry[late], end, end[~seen.observed]))
    times, starting = np.unique(starts, return_counts=True)
    before = {lag: snap_to(times - lag * step, clock) for lag in (-1, 0, 1, 2)}
    stopping = {lag: _occurrences(stops, at) for lag, at in before.items()}
    unmatched = {lag: (starting - each).clip(min=0).sum() for lag, each in stopping.items()}
    # By the Cauchy-Schwarz inequality, unrelated starts and stops tie with each other no more often
    # than among themselves. One tie is added to each, as none may have been seen.
    ties = [(_occurrences(each, each) - 1.0).sum() + 1 for each in (starts, stops)]
    for lag in 0, 1:
        pairs = float(starting @ stopping[lag])
        adjacent = before[lag][np.searchsorted(times, entry[late])] == end[late - 1]
        if _exceeds(adjacent.sum(), pairs / len(end)) or _exceeds(pairs, np.sqrt(np.prod(ties))):
            return True
        # On a coarse clock ties are common, so each start must have a stop of its own. That is no
        # chance if it fails a step to either side, or if nearly all who are censored then go on.
        if not unmatched[lag] and len(late) > _FEW:
            paused = _occurrences(censored, before[lag])
            cut = (starting <= paused).all() and len(late) > 0.9 * paused.sum()
            if cut or min(unmatched[lag - 1], unmatched[lag + 1]) > _FEW:
                return True
    return False


def _occurrences(ordered: np.ndarray, values: np.ndarray) -> np.ndarray:
    return np.searchsorted(ordered, values, "right") - np.searchsorted(ordered, values)


def _exceeds(count: float, expected: float) -> bool:
    """Whether a Poisson count is clearly above twice its expected value."""
    return bool(count > 0 and special.pdtrc(count - 1, 2 * expected) < _LEVEL)


def _periods(seen: Response) -> tuple[np.ndarray, np.ndarray]:
    """The start and the end of each row's time at risk."""
    assert seen.entry is not None
    end = np.where(np.isfinite(seen.upper), seen.upper, seen.lower)
    entry, end = tied_together(np.stack([seen.entry, end]))
    return entry, end
