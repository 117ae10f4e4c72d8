"""Fine and Gray's partial likelihood, in which a row stays at risk after a competing event.

It then counts by the chance that it would still have been followed, G(t-) / G(its own time-),
where G is the Kaplan-Meier curve of censoring in the row's stratum.
"""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from drift_formula.engine.design.matrix import Columns, DesignMatrix
from drift_formula.engine.device import real, whole
from drift_formula.engine.row_sum import RowSum
from drift_formula.engine.survival.partial_likelihood import PartialLikelihood
from drift_formula.engine.survival.risk_sets import Membership, Ranges, RiskSets

FEWEST_ROWS = 20  # in the average stratum, below which all strata share one curve of censoring


@dataclass(frozen=True)
class Subdistribution(PartialLikelihood):
    """``ranks`` and ``set_ranks`` place the rows and the sets among the distinct times of each
    curve, whose first is at ``starts``. At each time, ``followed`` is the weight at risk, and
    ``lost`` the share of it that is censored."""

    ranks: Tensor
    set_ranks: Tensor
    censored: Tensor
    followed: Tensor
    lost: Tensor
    starts: Tensor

    @classmethod
    def of(
        cls, rows: RowSum, sets: RiskSets, time: np.ndarray, censored: np.ndarray
    ) -> "Subdistribution":
        """``sets`` are Breslow's, with competing events as censored, and tie the same times."""
        times, ranks = np.unique(time, return_inverse=True)
        weights, strata = rows.weights.cpu().numpy(), sets.strata.numpy()
        keys = sets.set_strata.numpy() * len(times) + np.searchsorted(times, sets.times.numpy())
        first = np.searchsorted(keys, strata * len(times) + ranks, "right")
        after = np.searchsorted(keys, (strata + 1) * len(times))
        apart = round(weights.sum()) >= FEWEST_ROWS * (strata.max() + 1)
        cells, ranks = np.unique(strata * len(times) * apart + ranks, return_inverse=True)
        set_ranks, curves = (
            np.searchsorted(cells, keys if apart else keys % len(times)),
            cells // len(times),
        )
        leaving = pd.Series(np.bincount(ranks, weights)[::-1])
        followed = leaving.groupby(curves[::-1]).cumsum().to_numpy()[::-1].copy()
        lost = np.bincount(ranks, weights * censored) / followed
        kept = (
            pd.Series(1 - lost)
            .groupby(curves)
            .cumprod()
            .groupby(curves)
            .shift(fill_value=1)
            .to_numpy()
        )
        competing = ~censored & (sets.own.numpy() < 0)
        ranges = Ranges.of(first, after * competing, len(keys))
        staying = Membership(ranges, real(1 / kept[ranks]), real(kept[set_ranks]))
        device = rows.weights.device
        sets = replace(sets, members=(*sets.members, staying)).to(device)
        known = whole(ranks), whole(set_ranks), real(censored), real(followed), real(lost)
        starts = whole(np.searchsorted(curves, curves))
        return cls(rows, sets, *(values.to(device) for values in (*known, starts)))

    def score_totals(self, theta: Tensor, groups: Columns) -> Tensor:
        """With each row's effect on the others' scores through its part in G."""
        at, count = self.at(theta), len(self.followed)
        staying = replace(self.sets, members=self.sets.members[-1:])
        # The score of the pairs of a competing event and a later set: by row, and then by set.
        times = DesignMatrix((Columns.dummies(self.ranks, count),), self.weights)
        begun = times.cross(self.design, at.risks * staying.exposure(at.jumps))
        for sums, share in staying.met(at.means * at.jumps[:, None]):
            begun -= times.blocks[0].cross(sums, at.risks * share)
        totals = [staying.totals(block, at.risks) for block in self.design.blocks]
        ended = torch.cat([at.means[:, :0], *totals], 1)
        ended -= staying.total(at.risks)[:, None] * at.means
        net = begun.index_add_(0, self.set_ranks, ended * at.jumps[:, None], alpha=-1)
        # A censoring at u lowers the weight of every pair that spans u.
        pull = (net.cumsum(0) - net) / self.followed[:, None]
        expected = torch.nn.functional.pad((pull * self.lost[:, None]).cumsum(0), (0, 0, 1, 0))
        expected = expected[1:] - expected[self.starts]
        total = super().score_totals(theta, groups)
        total += groups.cross(Columns.of(expected, self.ranks), self.weights)
        return total - groups.cross(Columns.of(pull, self.ranks), self.weights * self.censored)
