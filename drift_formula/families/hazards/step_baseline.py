"""The Breslow or Efron estimate of the baseline hazard, which jumps at each event time."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, pad

from drift_formula.engine.device import REAL, real, whole
from drift_formula.engine.survival.partial_likelihood import RiskSetSums
from drift_formula.storage.forms import PLAIN, Fields, tensors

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
    origins : Tensor, optional
        The location in each stratum at which the hazard equals the baseline. The default is 0.
    coarse : bool
        Whether it has been rounded by `coarsened`, for a file without the training data.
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
        origins = (0 * self.ends if self.origins is None else self.origins)[None]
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
        places, order = places.sort(0, descending=True)
        later = gradients.gather(0, order).cumsum(0)
        increments = -pad(variances[places], (0, 0, 0, 1)).diff(dim=0)
        return by_coefficient, (later.square() * increments).sum(0)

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
)
