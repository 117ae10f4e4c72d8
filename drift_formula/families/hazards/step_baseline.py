"""The Breslow or Efron baseline hazard, and its coarsening for files saved without data.

An exact jump is the number of events over the total risk score of the risk set, and its slopes are
the risk set's mean covariates. Differences between neighbouring jumps therefore reveal the row that
left the risk set. In a coarsened baseline, consecutive jumps share one hazard per event, and many
share their slopes. Both are then rounded, so that a sum over a few rows cannot be matched by trying
values either.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
import torch
from scipy import sparse
from torch import Tensor
from torch.nn.functional import embedding_bag, pad

from drift_formula.engine.device import REAL, real, whole
from drift_formula.engine.survival.partial_likelihood import RiskSetSums
from drift_formula.families.hazards.shared_errors import SAVED_ERRORS, SharedErrors
from drift_formula.storage.forms import PLAIN, Fields, tensors
from drift_formula.storage.rounding import to_bits, to_multiple

_MOST_KNOTS = 2048  # bounds the cost of integrating one stratum's survival curve
_MEANS = 1_000_000  # bounds memory: past this many slopes in a stratum, its jumps share them


@dataclass(frozen=True)
class StepBaseline:
    """The jumps of the cumulative baseline hazard, sorted by stratum and then by time.

    Cumulative values are looked up by "place": 1 plus the index of the stratum's latest jump so
    far, or 0 before its first jump.

    Attributes
    ----------
    strata, times, jumps : Tensor
        The stratum, the time and the size of each jump.
    variances : Tensor
        The variance of each jump, given the coefficients.
    spared : Tensor
        Under Efron's method, the fraction of each jump to which its tied events are not exposed.
    runs, slopes : Tensor
        ``slopes[runs[k]]`` is the gradient of the log of jump k with respect to the coefficients.
        Consecutive jumps may share a gradient, and are then called a run.
    estimate : Tensor
        The coefficients at which all this was computed.
    ends : Tensor
        The end of follow-up in each stratum.
    origins : Tensor
        The location in each stratum at which the hazard equals the baseline.
    coarse : bool
        Whether it has been rounded by `coarsened`, for a file without the training data.
    shared : SharedErrors, optional
    """

    strata: Tensor
    times: Tensor
    jumps: Tensor
    variances: Tensor
    spared: Tensor
    runs: Tensor
    slopes: Tensor
    estimate: Tensor
    ends: Tensor
    origins: Tensor
    coarse: bool = False
    shared: SharedErrors | None = None

    @classmethod
    def of(cls, at: RiskSetSums, theta: Tensor, ends: Tensor, sampled: bool) -> "StepBaseline":
        """Estimate the baseline from the risk sets at the coefficients ``theta``.

        If ``sampled``, the weights are sampling weights and not frequencies, which changes the
        variances.
        """
        sets = at.sets
        # The baseline is taken at the events' mean location. An outlying row can put location 0
        # so far from the events that exp overflows.
        origins = torch.bincount(sets.strata, at.events * at.location, len(ends))
        origins /= torch.bincount(sets.strata, at.events, len(ends)).clamp(min=1e-300)
        jumps = sets.by_set(at.jumps)
        level = (at.least[sets.set_strata] - origins[sets.set_strata]).exp()
        spared = sets.by_set(at.jumps * sets.efron_fractions) / jumps
        variances = sets.by_set(at.jumps / at.sizes) * level.square()
        if sampled:
            codes, events = sets.event_set.clamp(min=0), at.events
            variances *= torch.bincount(codes, events.square()) / torch.bincount(codes, events)
        slopes = (sets.by_set(at.means * at.jumps[:, None]) * level[:, None]).cpu()
        strata, jumps = sets.set_strata.cpu(), (jumps * level).cpu()
        # After `exact` jumps, each run is 1 / exact as long as all before it. The slopes barely
        # change within such a run.
        exact = max(1000, _MEANS // max(len(theta), 1))
        rank = (torch.arange(len(strata)) - torch.searchsorted(strata, strata)).to(REAL)
        steps = rank.where(rank < exact, (exact * (1 + (rank / exact).log())).floor())
        runs = ((steps.diff(prepend=steps[:1] - 1) != 0) | (rank == 0)).cumsum(0) - 1
        slopes = slopes.new_zeros(int(runs[-1]) + 1, len(theta)).index_add_(0, runs, slopes)
        slopes /= torch.bincount(runs, jumps)[:, None]
        known = sets.times.cpu(), jumps, variances.cpu(), spared.cpu()
        return cls(strata, *known, runs, slopes, theta.cpu(), ends, origins.cpu())

    @cached_property
    def _distinct(self) -> Tensor:
        return self.times.unique()

    def _keys(self, strata: Tensor, y: Tensor) -> Tensor:
        """Return integers that sort by stratum and then by time."""
        ranks = torch.bucketize(y.contiguous(), self._distinct, right=True)
        return strata * (len(self._distinct) + 1) + ranks

    @cached_property
    def _jump_keys(self) -> Tensor:
        return self._keys(self.strata, self.times)

    @cached_property
    def _starts(self) -> Tensor:
        """The index of each stratum's first jump, followed by the number of jumps."""
        return torch.searchsorted(self.strata, torch.arange(len(self.ends) + 1))

    def places(self, strata: Tensor, y: Tensor) -> Tensor:
        """Return the place of each time in its stratum."""
        passed = torch.bucketize(self._keys(strata, y), self._jump_keys, right=True)
        return passed * (passed > self._starts[strata])

    def reaching(self, strata: Tensor, goal: Tensor) -> Tensor:
        """Return the first time at which the cumulative hazard reaches the goal, or infinity."""
        low, end = (self._starts[strata + j].expand(goal.shape) for j in (0, 1))
        high, hazards = end, pad(self._sums[0, 1:], (0, 1), value=np.inf)
        for _ in range(int(self._starts.diff().max()).bit_length()):
            middle = (low + high) // 2
            reached = hazards[middle] >= goal
            low, high = low.where(reached, (middle + 1).minimum(high)), middle.where(reached, high)
        return pad(self.times, (0, 1))[high].masked_fill(high == end, np.inf)

    def before_jump(self, strata: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """Return the time just before any jump at y, and the fraction of it that is ``spared``."""
        places = self.places(strata, y)
        last = pad(self.times, (1, 0), value=-np.inf)[places]
        on = (y == last) & y.isfinite()
        return last.nextafter(real(-np.inf)).where(on, y), pad(self.spared, (1, 0))[places] * on

    def knots(self, strata: Tensor) -> Tensor:
        """Return, for each row, a time just before 0 and its stratum's event times.

        The event times are thinned if there are very many.
        """
        first, counts = self._starts[strata], self._starts.diff()[strata]
        most = min(int(counts.max()), _MOST_KNOTS) if len(counts) else 0
        steps = -(-torch.arange(most + 1)[:, None] * counts // max(most, 1))
        return pad(self.times, (1, 0), value=-1e-300)[(first + steps) * (steps > 0)]

    def _stratum_cumsum(self, values: Tensor, strata: Tensor) -> Tensor:
        """Return the cumulative sums down the rows within each stratum, after a row of zeros."""
        if len(self.ends) == 1 or not values.numel():
            return pad(values.cumsum(0), (0, 0, 1, 0))
        sums = pd.DataFrame(values.numpy()).groupby(strata.numpy(), sort=False).cumsum()
        return pad(real(sums.to_numpy()), (0, 0, 1, 0))

    @cached_property
    def _sums(self) -> Tensor:
        """The cumulative hazard and its variance at each place."""
        return self._stratum_cumsum(torch.stack([self.jumps, self.variances], 1), self.strata).T

    def cumulative(self, theta: Tensor) -> tuple[Tensor, Tensor]:
        """Return the cumulative hazard by draw and place, and its ``origins`` by draw and stratum.

        If ``theta`` has several draws of the coefficients, each gets a log-normal draw of the
        jumps. The origins then absorb the change in each stratum's first jump.
        """
        origins = self.origins[None]
        if len(theta) == 1:
            return self._sums[:1], origins
        spread = (self.variances / self.jumps.square()).log1p()[:, None]
        generator = torch.Generator().manual_seed(len(self.jumps))
        noise = torch.randn(len(spread), len(theta), generator=generator, dtype=REAL)
        changes = (self.slopes @ (theta - self.estimate).T)[self.runs]
        first = pad(changes, (0, 0, 0, 1))[self._starts[:-1]]
        logs = changes - first[self.strata] + noise * spread.sqrt() - spread / 2
        return self._stratum_cumsum(
            self.jumps[:, None] * logs.exp(), self.strata
        ).T, origins + first.T

    @cached_property
    def _log_slopes(self) -> tuple[Tensor, Tensor]:
        """The gradient of the log cumulative hazard at each run's end, and each place's run."""
        sizes = torch.bincount(self.runs, self.jumps)[:, None]
        strata = self.strata[torch.searchsorted(self.runs, torch.arange(len(sizes)))]
        totals = self._stratum_cumsum(sizes, strata).clamp(min=1e-300)
        return self._stratum_cumsum(self.slopes * sizes, strata) / totals, pad(
            self.runs + 1, (1, 0)
        )

    def by_row(self, places: Tensor, gradients: Tensor) -> tuple[Tensor, Tensor]:
        """Apply the delta method to each row, given its gradients by the hazards at ``places``.

        Returns each row's gradient with respect to the coefficients, and the variance that the
        jumps add given the coefficients.
        """
        (table, runs), (hazards, variances) = self._log_slopes, self._sums
        by_coefficient = gradients.new_zeros(places.shape[1], 0)
        if table.shape[1]:
            shares = (gradients * hazards[places]).T.contiguous()
            by_coefficient = embedding_bag(
                runs[places].T, table, mode="sum", per_sample_weights=shares
            )
        # A jump contributes to every look-up at or after its position.
        # The look-ups of an integral come in sorted runs, which numpy merges in linear time.
        order = whole(np.argsort(places.T.contiguous().numpy(), kind="stable")).flip(1)
        later = gradients.T.gather(1, order).cumsum(1)
        increments = pad(variances[places.T.gather(1, order)], (0, 1)).diff(dim=1)
        return by_coefficient, -(later.square() * increments).sum(1)

    def in_total(self, places: Tensor, gradients: Tensor) -> tuple[Tensor, Tensor]:
        """Apply the delta method to the sum over the rows.

        Returns its gradient with respect to the coefficients, and with respect to each jump in
        units of that jump's standard error.
        """
        table, runs = self._log_slopes
        by_place = torch.bincount(places.flatten(), gradients.flatten(), len(runs))
        by_coefficient = torch.bincount(runs, by_place * self._sums[0], len(table)) @ table
        later = self._stratum_cumsum(by_place[1:, None].flip(0), self.strata.flip(0))[1:, 0].flip(0)
        return by_coefficient, later * self.variances.sqrt()


def last_times(strata: np.ndarray, times: np.ndarray) -> Tensor:
    """Return the end of follow-up in each stratum."""
    start = torch.zeros(int(strata.max()) + 1, dtype=REAL)
    return start.scatter_reduce_(0, whole(strata), real(times), "amax", include_self=False)


SAVED_BASELINE = Fields(
    StepBaseline,
    **tensors("strata", "times", "jumps", "variances", "spared"),
    **tensors("runs", "slopes", "estimate", "ends", "origins"),
    coarse=PLAIN,
    shared=SAVED_ERRORS,
)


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
    logs = logs + baseline.origins.numpy()[strata]
    logs = _rounded(logs, events, strata, _pooled_runs(logs, events, strata))
    # The exact origins would disclose the mean risk score of the rows with an event.
    origins, first = np.zeros(len(baseline.ends)), _is_first(strata)
    origins[strata[first]] = logs[first]
    jumps = real(logs - origins[strata]).exp() * real(events)
    pieces = _slope_pieces(events, strata)
    is_start = _is_first(pieces) | _is_first(baseline.runs.numpy())
    slopes = _pooled_slopes(baseline, events, pieces, covariance.numpy())[pieces[is_start]]
    shared = baseline.shared and baseline.shared.merged(pieces, baseline.variances, covariance)
    return replace(
        baseline,
        jumps=jumps,
        variances=jumps.square() / real(events),
        spared=real(to_multiple(baseline.spared.numpy(), _TOLERANCE / np.sqrt(events))),
        runs=whole(np.cumsum(is_start) - 1),
        slopes=real(slopes),
        origins=real(origins),
        coarse=True,
        shared=shared and shared.rescaled((baseline.origins - real(origins)).exp()[strata]),
    )


def change_of_standard_errors(
    exact: StepBaseline, coarse: StepBaseline, covariance: Tensor
) -> float:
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
