"""A step baseline that is only as precise as predictions need, for files without training rows.

An exact jump is the number of events over the total risk score of the rows at risk, and its slopes
are those rows' mean covariates. Differences between neighbours therefore give back the row that
left. Here consecutive jumps share one hazard per event, and many share their slopes. Both are then
rounded, so that a sum over a few rows cannot be matched by trying values either.
"""

import math
from dataclasses import replace

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from drift_formula.engine.device import REAL, real, whole
from drift_formula.families.hazards.step_baseline import StepBaseline
from drift_formula.storage.coarse_numbers import to_bits, to_multiple

# Sharing and rounding may each move a cumulative hazard by this many of its standard errors.
_TOLERANCE = 0.05
# The slopes drift by a standard deviation or two over follow-up, which eight pieces follow closely.
_PIECES, _EVENTS_PER_PIECE = 8, 10
# Slopes are rounded to this many times what one typical row adds to them.
_ROWS_PER_STEP = 4
_PLACES = 101  # at which the change is measured: every percentile of the events


def coarsened(baseline: StepBaseline, covariance: Tensor) -> StepBaseline:
    """The baseline with the same times, and a cumulative hazard within 0.1 standard errors.

    ``covariance`` is that of the fit's parameters, of which the slopes follow the first.
    """
    if baseline.coarse:
        return baseline
    strata = baseline.strata.numpy()
    # Under Efron's ties or sampling weights this is an effective number, which depends on the
    # rows in its later digits. Five bits keep the standard errors within 2%.
    exact = (baseline.jumps / baseline.variances.sqrt()).square().numpy()
    events = to_bits(np.where(np.isfinite(exact) & (exact > 0), exact, 1.0), 5)
    logs = baseline.jumps.clamp(1e-300, 1e300).log().numpy() - np.log(events)
    if baseline.origins is not None:
        logs = logs + baseline.origins.numpy()[strata]
    logs = _rounded(logs, events, strata, _runs(logs, events, strata))
    # The exact origins are the mean risk scores of the rows with an event.
    origins, first = np.zeros(len(baseline.ends)), _is_first(strata)
    origins[strata[first]] = logs[first]
    jumps = real(logs - origins[strata]).exp() * real(events)
    pieces = _pieces(events, strata)
    opens = _is_first(pieces) | _is_first(baseline.runs.numpy())
    slopes = _pooled_slopes(baseline, events, pieces, covariance.numpy())[pieces[opens]]
    return replace(
        baseline,
        jumps=jumps,
        variances=jumps.square() / real(events),
        spared=real(to_multiple(baseline.spared.numpy(), _TOLERANCE / np.sqrt(events))),
        runs=whole(np.cumsum(opens) - 1),
        slopes=real(slopes),
        origins=real(origins),
        coarse=True,
    )


def change_of_errors(exact: StepBaseline, coarse: StepBaseline, covariance: Tensor) -> float:
    """The share by which the coarse slopes can move a standard error, at the median event.

    It bounds that of any row's cumulative hazard, by the triangle inequality.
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


def _runs(logs: np.ndarray, events: np.ndarray, strata: np.ndarray) -> np.ndarray:
    """Number the runs of jumps that can share their hazard per event, whose ``logs`` these are.

    Each stratum starts as one run. A run is halved until sharing is within the tolerance for each
    of its jumps, and for the sums from either end, whose standard errors are sqrt(events) jumps.
    """
    first = _is_first(strata)
    while True:
        starts, runs = np.flatnonzero(first), np.cumsum(first) - 1
        rates = np.exp((logs - logs[starts][runs]).clip(-1, 1))
        totals = np.bincount(runs, events)
        errors = events * ((np.bincount(runs, events * rates) / totals)[runs] / rates - 1)
        before, drift = (_running(each, starts, runs) for each in (events, errors * rates))
        shorter = np.minimum(before, totals[runs] - before + events)
        wrong = np.abs(errors) > _TOLERANCE * np.sqrt(events)
        wrong |= np.abs(drift) > _TOLERANCE * np.sqrt(shorter) * rates
        lengths = np.bincount(runs)
        halved = (np.bincount(runs, wrong) > 0) & (lengths > 1)
        if not halved.any():
            return runs
        first[starts[halved] + lengths[halved] // 2] = True


def _running(values: np.ndarray, starts: np.ndarray, runs: np.ndarray) -> np.ndarray:
    """Cumulative sums within each run."""
    sums = np.cumsum(values)
    return sums - (sums - values)[starts][runs]


def _rounded(
    logs: np.ndarray, events: np.ndarray, strata: np.ndarray, runs: np.ndarray
) -> np.ndarray:
    """Each run's log hazard per event, on a grid whose step is twice the tolerance.

    Of the two nearest points, the one is taken that leaves the smaller error in the cumulative
    hazard. So the errors of successive runs do not add up.
    """
    starts, totals = np.flatnonzero(_is_first(runs)), np.bincount(runs, events)
    rates = np.exp(logs - logs[starts][runs])
    means = logs[starts] + np.log(np.bincount(runs, events * rates) / totals)
    steps = np.log1p(2 * _TOLERANCE / np.sqrt(totals))
    sizes, found = means + np.log(totals), np.floor(means / steps) * steps
    # The error so far is held in units of the largest run so far, as exp would overflow.
    error, unit = 0.0, 0.0
    for run, opens in enumerate(_is_first(strata[starts])):
        error, unit = (0.0, sizes[run]) if opens else (error, unit)
        error, unit = error * math.exp(min(unit - sizes[run], 0)), max(unit, sizes[run])
        share, gap = math.exp(sizes[run] - unit), found[run] - means[run]
        down, up = (error + share * math.expm1(gap + step) for step in (0, steps[run]))
        found[run] += steps[run] * (abs(up) < abs(down))
        error = min(down, up, key=abs)
    return found[runs]


def _pieces(events: np.ndarray, strata: np.ndarray) -> np.ndarray:
    """Number the stretches of about equally many events that share their slopes.

    The last is halved again and again, as the mean of a shrinking risk set moves ever faster.
    """
    first = _is_first(strata)
    totals = np.bincount(strata, events)[strata]
    middles = _running(events, np.flatnonzero(first), np.cumsum(first) - 1) - events / 2
    count = (totals // _EVENTS_PER_PIECE).clip(1, _PIECES)
    length = totals / count
    halvings = np.floor(np.log2(length / (totals - middles).clip(_EVENTS_PER_PIECE + 1)))
    within = np.floor(middles / length) + halvings.clip(0)
    return np.cumsum(first | _is_first(within)) - 1


def _pooled_slopes(
    baseline: StepBaseline, events: np.ndarray, pieces: np.ndarray, covariance: np.ndarray
) -> np.ndarray:
    """The mean slopes over each piece's events, rounded along the axes of the covariance.

    Along an axis on which the coefficients have the variance v, the rows' covariates have a
    variance of about 1 / (v * events), as the information is their variance times the events.
    """
    totals, width = np.bincount(pieces, events), baseline.slopes.shape[1]
    shares = sparse.csr_array((events / totals[pieces], (pieces, baseline.runs.numpy())))
    means = np.nan_to_num(shares @ baseline.slopes.numpy())
    variances, axes = np.linalg.eigh(np.nan_to_num(covariance[:width, :width], posinf=0, neginf=0))
    spreads = (variances.clip(1e-200) * events.sum()) ** -0.5
    return to_multiple(means @ axes, np.outer(_ROWS_PER_STEP / totals, spreads)) @ axes.T
