"""Breslow's or Efron's baseline hazard: a jump at each time of an event in each stratum."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, pad

from drift_formula.engine.device import REAL, real, whole
from drift_formula.engine.survival.partial_likelihood import AtRisk
from drift_formula.storage.forms import PLAIN, Fields, tensors

KNOTS = 2048  # the most times at which an integral over one stratum's curve is evaluated
_MEANS = 1_000_000  # numbers that a stratum keeps before later jumps share their slopes


@dataclass(frozen=True)
class StepBaseline:
    """The jumps in order of ``strata`` and ``times``, at the locations ``origins``, or else at 0.

    Each has a variance given the coefficients, and the share that Efron's method ``spared`` the
    rows which had an event there. Row ``runs[k]`` of ``slopes`` is the gradient of jump k's
    logarithm by the coefficients, which are ``estimate``. Each stratum is followed to its ``ends``.

    A place is 1 more than the position of a row's last jump so far, and 0 before its first.
    A ``coarse`` baseline was saved without the training rows: see coarse_baseline.py.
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
    origins: Tensor | None = None
    coarse: bool = False

    @classmethod
    def of(cls, at: AtRisk, theta: Tensor, ends: Tensor, sampled: bool) -> "StepBaseline":
        """A ``sampled`` event is one event that counts by its weight, and not so many."""
        sets = at.sets
        # Where the events are. One outlying row can put 0 so far from them that exp overflows.
        origins = torch.bincount(sets.strata, at.events * at.location, len(ends))
        origins /= torch.bincount(sets.strata, at.events, len(ends)).clamp(min=1e-300)
        jumps = sets.by_set(at.jumps)
        level = (at.least[sets.set_strata] - origins[sets.set_strata]).exp()
        spared = sets.by_set(at.jumps * sets.spared) / jumps
        variances = sets.by_set(at.jumps / at.sizes) * level.square()
        if sampled:
            own = sets.own.clamp(min=0)
            variances *= torch.bincount(own, at.events.square()) / torch.bincount(own, at.events)
        slopes = (sets.by_set(at.means * at.jumps[:, None]) * level[:, None]).cpu()
        strata, jumps = sets.set_strata.cpu(), (jumps * level).cpu()
        # Past `exact` jumps, a run is 1 / exact of those before it, over which slopes barely move.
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
        ranks = torch.bucketize(y.contiguous(), self._distinct, right=True)
        return strata * (len(self._distinct) + 1) + ranks

    @cached_property
    def _own_keys(self) -> Tensor:
        return self._keys(self.strata, self.times)

    @cached_property
    def _starts(self) -> Tensor:
        """The position of each stratum's first jump, and then the number of jumps."""
        return torch.searchsorted(self.strata, torch.arange(len(self.ends) + 1))

    def places(self, strata: Tensor, y: Tensor) -> Tensor:
        passed = torch.bucketize(self._keys(strata, y), self._own_keys, right=True)
        return passed * (passed > self._starts[strata])

    def reaching(self, strata: Tensor, goal: Tensor) -> Tensor:
        """The first time at which the cumulative hazard reaches the goal, which may be infinite."""
        low, end = (self._starts[strata + j].expand(goal.shape) for j in (0, 1))
        high, hazards = end, pad(self._sums[0, 1:], (0, 1), value=np.inf)
        for _ in range(int(self._starts.diff().max()).bit_length()):
            middle = (low + high) // 2
            reached = hazards[middle] >= goal
            low, high = low.where(reached, (middle + 1).minimum(high)), middle.where(reached, high)
        return (
            pad(self.times, (0, 1))[high]
            .masked_fill(high == end, np.inf)
            .masked_fill(goal <= 0, 0.0)
        )

    def tie(self, strata: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        places = self.places(strata, y)
        last = pad(self.times, (1, 0), value=-np.inf)[places]
        on = (y == last) & y.isfinite()
        return last.nextafter(real(-np.inf)).where(on, y), pad(self.spared, (1, 0))[places] * on

    def knots(self, strata: Tensor) -> Tensor:
        """For each row, a time before 0 and its stratum's times, thinned if they are many."""
        first, counts = self._starts[strata], self._starts.diff()[strata]
        most = min(int(counts.max()), KNOTS) if len(counts) else 0
        steps = -(-torch.arange(most + 1)[:, None] * counts // max(most, 1))
        return pad(self.times, (1, 0), value=-1e-300)[(first + steps) * (steps > 0)]

    def _running(self, values: Tensor, strata: Tensor) -> Tensor:
        """Sums down the rows within each stratum, after a row of zeros."""
        if len(self.ends) == 1 or not values.numel():
            return pad(values.cumsum(0), (0, 0, 1, 0))
        sums = pd.DataFrame(values.numpy()).groupby(strata.numpy(), sort=False).cumsum()
        return pad(real(sums.to_numpy()), (0, 0, 1, 0))

    @cached_property
    def _sums(self) -> Tensor:
        """The cumulative hazard and its variance, by place."""
        return self._running(torch.stack([self.jumps, self.variances], 1), self.strata).T

    def cumulative(self, theta: Tensor) -> tuple[Tensor, Tensor]:
        """(draws, places), and the (draws, strata) locations at which that is the hazard.

        Any draws of the coefficients each get a draw of the jumps, and move those locations with
        the stratum's first jump.
        """
        origins = (0 * self.ends if self.origins is None else self.origins)[None]
        if len(theta) == 1:
            return self._sums[:1], origins
        spread = (self.variances / self.jumps.square()).log1p()[:, None]
        generator = torch.Generator().manual_seed(len(self.jumps))
        noise = torch.randn(len(spread), len(theta), generator=generator, dtype=REAL)
        moves = (self.slopes @ (theta - self.estimate).T)[self.runs]
        first = pad(moves, (0, 0, 0, 1))[self._starts[:-1]]
        logs = moves - first[self.strata] + noise * spread.sqrt() - spread / 2
        return self._running(self.jumps[:, None] * logs.exp(), self.strata).T, origins + first.T

    @cached_property
    def _log_slopes(self) -> tuple[Tensor, Tensor]:
        """The gradient of the log cumulative hazard at each run's end, and each place's run."""
        sizes = torch.bincount(self.runs, self.jumps)[:, None]
        strata = self.strata[torch.searchsorted(self.runs, torch.arange(len(sizes)))]
        totals = self._running(sizes, strata).clamp(min=1e-300)
        return self._running(self.slopes * sizes, strata) / totals, pad(self.runs + 1, (1, 0))

    def by_row(self, places: Tensor, gradients: Tensor) -> tuple[Tensor, Tensor]:
        (table, runs), (hazards, variances) = self._log_slopes, self._sums
        following = gradients.new_zeros(places.shape[1], 0)
        if table.shape[1]:
            shares = (gradients * hazards[places]).T.contiguous()
            following = embedding_bag(runs[places].T, table, mode="sum", per_sample_weights=shares)
        # A jump counts for every lookup from its place on.
        places, order = places.sort(0, descending=True)
        later = gradients.gather(0, order).cumsum(0)
        return following, (later.square() * -pad(variances[places], (0, 0, 0, 1)).diff(dim=0)).sum(
            0
        )

    def in_total(self, places: Tensor, gradients: Tensor) -> tuple[Tensor, Tensor]:
        table, runs = self._log_slopes
        by_place = torch.bincount(places.flatten(), gradients.flatten(), len(runs))
        following = torch.bincount(runs, by_place * self._sums[0], len(table)) @ table
        later = self._running(by_place[1:, None].flip(0), self.strata.flip(0))[1:, 0].flip(0)
        return following, later * self.variances.sqrt()


def last_times(strata: np.ndarray, times: np.ndarray) -> Tensor:
    """The end of follow-up in each stratum."""
    start = torch.zeros(int(strata.max()) + 1, dtype=REAL)
    return start.scatter_reduce_(0, whole(strata), real(times), "amax", include_self=False)


SAVED_BASELINE = Fields(
    StepBaseline,
    **tensors("strata", "times", "jumps", "variances", "spared"),
    **tensors("runs", "slopes", "estimate", "ends", "origins"),
    coarse=PLAIN,
)
