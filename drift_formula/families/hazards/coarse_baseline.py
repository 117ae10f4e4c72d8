"""Disclosure control for a step-function baseline that is saved without the training data.

An exact jump is the number of events over the total risk score of the risk set, and its slopes are
the risk set's mean covariates. Differences between neighbouring jumps therefore reveal the row that
left the risk set. Here consecutive jumps share one hazard per event, and many share their slopes.
Both are then rounded, so that a sum over a few rows cannot be matched by trying values either.
"""

import math
from dataclasses import replace

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from drift_formula.engine.device import REAL, real, whole
from drift_formula.families.hazards.step_baseline import StepBaseline
from drift_formula.storage.rounding import to_bits, to_multiple

# Pooling and rounding may each change a cumulative hazard by this many standard errors.
_TOLERANCE = 0.05
# The slopes drift by a standard deviation or two over follow-up, which eight pieces follow closely.
_PIECES, _EVENTS_PER_PIECE = 8, 10
# Slopes are rounded to this many times the contribution of one typical row.
_ROWS_PER_STEP = 4
_PLACES = 101  # at which the change is measured: every percentile of the events


def coarsened(baseline: StepBaseline, covariance: Tensor) -> StepBaseline:
    """Return a baseline with the same times, and a cumulative hazard within 0.1 standard errors.

    ``covariance`` is that of all the coefficients. The slopes refer to the leading ones.
    """
    if baseline.coarse:
        return baseline
    strata = baseline.strata.numpy()
    # With Efron's method or sampling weights this is an effective number of events, whose later
    # digits depend on individual rows. Five bits keep the standard errors within 2%.
    exact = (baseline.jumps / baseline.variances.sqrt()).square().numpy()
    events = to_bits(np.where(np.isfinite(exact) & (exact > 0), exact, 1.0), 5)
    logs = baseline.jumps.clamp(1e-300, 1e300).log().numpy() - np.log(events)
    if baseline.origins is not None:
        logs = logs + baseline.origins.numpy()[strata]
    logs = _rounded(logs, events, strata, _pooled_runs(logs, events, strata))
    # The exact origins would disclose the mean risk score of the rows with an event.
    origins, first = np.zeros(len(baseline.ends)), _is_first(strata)
    origins[strata[first]] = logs[first]
    jumps = real(logs - origins[strata]).exp() * real(events)
    pieces = _slope_pieces(events, strata)
    is_start = _is_first(pieces) | _is_first(baseline.runs.numpy())
    slopes = _pooled_slopes(baseline, events, pieces, covariance.numpy())[pieces[is_start]]
    return replace(
        baseline,
        jumps=jumps,
        variances=jumps.square() / real(events),
        spared=real(to_multiple(baseline.spared.numpy(), _TOLERANCE / np.sqrt(events))),
        runs=whole(np.cumsum(is_start) - 1),
        slopes=real(slopes),
        origins=real(origins),
        coarse=True,
    )


def change_of_errors(exact: StepBaseline, coarse: StepBaseline, covariance: Tensor) -> float:
    """Return the relative change that coarse slopes can cause in a standard error.

    By the triangle inequality it is a bound for the cumulative hazard of any row. The median of
    this bound over the event times is returned.
    """
    places = torch.linspace(1, len(exact.jumps), _PLACES, dtype=REAL).long()[None]
    logs = []
    for baseline in exact, coarse:
        hazards = baseline.cumulative(baseline.estimate[None])[0][0, places]
        logs.append(baseline.by_row(places, 1 / hazards))
    (before, noise), (after, _) = logs
    lost, width = after - before, before.shape[1]
    return float(((lost @ covariance[:width, :width] * lost).sum(1) / noise).sqrt().nanmedian())


def _is_first(codes: np.ndarray) -> np.ndarray:
    return np.diff(codes, prepend=-1) != 0


def _pooled_runs(logs: np.ndarray, events: np.ndarray, strata: np.ndarray) -> np.ndarray:
    """Number the runs of jumps that can share a hazard per event, given its ``logs``.

    Each stratum starts as one run. A run is halved until the pooling error is within the tolerance
    for each of its jumps, and for the partial sums from either end, whose standard errors are
    sqrt(events) jumps.
    """
    first = _is_first(strata)
    while True:
        starts, runs = np.flatnonzero(first), np.cumsum(first) - 1
        rates = np.exp((logs - logs[starts][runs]).clip(-1, 1))
        totals = np.bincount(runs, events)
        errors = events * ((np.bincount(runs, events * rates) / totals)[runs] / rates - 1)
        before, drift = (_cumsum_within(each, starts, runs) for each in (events, errors * rates))
        shorter = np.minimum(before, totals[runs] - before + events)
        too_far = np.abs(errors) > _TOLERANCE * np.sqrt(events)
        too_far |= np.abs(drift) > _TOLERANCE * np.sqrt(shorter) * rates
        lengths = np.bincount(runs)
        halved = (np.bincount(runs, too_far) > 0) & (lengths > 1)
        if not halved.any():
            return runs
        first[starts[halved] + lengths[halved] // 2] = True


def _cumsum_within(values: np.ndarray, starts: np.ndarray, runs: np.ndarray) -> np.ndarray:
    """Return the cumulative sums within each run."""
    sums = np.cumsum(values)
    return sums - (sums - values)[starts][runs]


def _rounded(
    logs: np.ndarray, events: np.ndarray, strata: np.ndarray, runs: np.ndarray
) -> np.ndarray:
    """Return each run's log hazard per event, on a grid whose step is twice the tolerance.

    Each is rounded up or down, whichever leaves the smaller error in the cumulative hazard. So the
    errors of successive runs do not accumulate.
    """
    starts, totals = np.flatnonzero(_is_first(runs)), np.bincount(runs, events)
    rates = np.exp(logs - logs[starts][runs])
    means = logs[starts] + np.log(np.bincount(runs, events * rates) / totals)
    steps = np.log1p(2 * _TOLERANCE / np.sqrt(totals))
    sizes, found = means + np.log(totals), np.floor(means / steps) * steps
    # The accumulated error is relative to the largest run so far, so that exp cannot overflow.
    error, unit = 0.0, 0.0
    for run, is_start in enumerate(_is_first(strata[starts])):
        error, unit = (0.0, sizes[run]) if is_start else (error, unit)
        error, unit = error * math.exp(min(unit - sizes[run], 0)), max(unit, sizes[run])
        share, gap = math.exp(sizes[run] - unit), found[run] - means[run]
        down, up = (error + share * math.expm1(gap + step) for step in (0, steps[run]))
        found[run] += steps[run] * (abs(up) < abs(down))
        error = min(down, up, key=abs)
    return found[runs]


def _slope_pieces(events: np.ndarray, strata: np.ndarray) -> np.ndarray:
    """Number the intervals, of about equally many events, within which jumps share their slopes.

    The last interval is halved repeatedly, because the mean of a shrinking risk set changes faster
    and faster.
    """
    first = _is_first(strata)
    totals = np.bincount(strata, events)[strata]
    middles = _cumsum_within(events, np.flatnonzero(first), np.cumsum(first) - 1) - events / 2
    count = (totals // _EVENTS_PER_PIECE).clip(1, _PIECES)
    length = totals / count
    halvings = np.floor(np.log2(length / (totals - middles).clip(_EVENTS_PER_PIECE + 1)))
    within = np.floor(middles / length) + halvings.clip(0)
    return np.cumsum(first | _is_first(within)) - 1


def _pooled_slopes(
    baseline: StepBaseline, events: np.ndarray, pieces: np.ndarray, covariance: np.ndarray
) -> np.ndarray:
    """Return the mean slopes over each piece's events, rounded along the covariance's axes.

    Along an axis on which the coefficients have the variance v, the covariates have a variance of
    about 1 / (v * events), because the information is their variance times the number of events.
    """
    totals, width = np.bincount(pieces, events), baseline.slopes.shape[1]
    shares = sparse.csr_array((events / totals[pieces], (pieces, baseline.runs.numpy())))
    means = np.nan_to_num(shares @ baseline.slopes.numpy())
    variances, axes = np.linalg.eigh(np.nan_to_num(covariance[:width, :width], posinf=0, neginf=0))
    spreads = (variances.clip(1e-200) * events.sum()) ** -0.5
    return to_multiple(means @ axes, np.outer(_ROWS_PER_STEP / totals, spreads)) @ axes.T
