"""Fine and Gray's partial likelihood for the subdistribution hazard of competing risks.

An observation stays in the risk set after a competing event at time s, with the inverse probability
of censoring weight G(t-) / G(s-). G is the Kaplan-Meier estimate of the censoring distribution in
its stratum.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from drift_formula.engine.design.matrix import Columns, DesignMatrix
from drift_formula.engine.device import real, whole
from drift_formula.engine.row_sum import RowSum
from drift_formula.engine.survival.kaplan_meier import AtRisk, ProductLimit
from drift_formula.engine.survival.partial_likelihood import PartialLikelihood
from drift_formula.engine.survival.risk_sets import Membership, RiskSets, SegmentTree

FEWEST_ROWS = 20  # per stratum on average, below which all strata share one estimate of G


@dataclass(frozen=True)
class Subdistribution(PartialLikelihood):
    """The log partial likelihood of the Fine-Gray model.

    Attributes
    ----------
    ranks, set_ranks
        The position of each observation and of each risk set among the distinct times of all the
        censoring curves.
    followed, censoring_hazard
        At each of those times, the total weight at risk and the fraction of it that is censored.
    starts
        For each of those times, the position of the first time of its curve.
    """

    ranks: Tensor
    set_ranks: Tensor
    censored: Tensor
    followed: Tensor
    censoring_hazard: Tensor
    starts: Tensor

    @classmethod
    def of(
        cls, rows: RowSum, sets: RiskSets, time: np.ndarray, censored: np.ndarray
    ) -> "Subdistribution":
        """Return the likelihood, from risk sets in which competing events count as censored.

        ``sets`` must use Breslow's method, and have the same tied times as ``time``.
        """
        times, ranks = np.unique(time, return_inverse=True)
        weights, strata = rows.weights.cpu().numpy(), sets.strata.numpy()
        keys = sets.set_strata.numpy() * len(times) + np.searchsorted(times, sets.times.numpy())
        first = np.searchsorted(keys, strata * len(times) + ranks, "right")
        after = np.searchsorted(keys, (strata + 1) * len(times))
        stratified = round(weights.sum()) >= FEWEST_ROWS * (strata.max() + 1)
        cells, ranks = np.unique(strata * len(times) * stratified + ranks, return_inverse=True)
        set_ranks = np.searchsorted(cells, keys if stratified else keys % len(times))
        curves = cells // len(times)
        starts = np.searchsorted(curves, curves)
        censoring = ProductLimit.on(AtRisk(cells, starts[ranks], ranks + 1), censored, weights)
        logs = censoring.log_survival(if_exhausted=1.0)
        survival = np.exp(logs[:-1] - logs[starts])  # G just before each time, within its curve
        competing = ~censored & (sets.event_set.numpy() < 0)
        ranges = SegmentTree.of(first, after * competing, len(keys))
        staying = Membership(ranges, real(1 / survival[ranks]), real(survival[set_ranks]))
        device = rows.weights.device
        sets = replace(sets, members=(*sets.members, staying)).to(device)
        by_row = whole(ranks), whole(set_ranks), real(censored)
        by_time = real(censoring.at_risk), real(censoring.hazards), whole(starts)
        return cls(rows, sets, *(values.to(device) for values in (*by_row, *by_time)))

    def score_totals(self, theta: Tensor, groups: Columns) -> Tensor:
        """Return the groups' scores, including the term for having estimated G."""
        at, count = self.at(theta), len(self.followed)
        staying = replace(self.sets, members=self.sets.members[-1:])
        # The score of each pair of a competing event and a later risk set, summed first at the time
        # of the event and then at the time of the set.
        times = DesignMatrix((Columns.dummies(self.ranks, count),), self.weights)
        begun = times.cross(self.design, at.risks * staying.exposure(at.jumps))
        for sums, share in staying.exposure_factors(at.means * at.jumps[:, None]):
            begun -= times.blocks[0].cross(sums, at.risks * share)
        totals = [staying.totals(block, at.risks) for block in self.design.blocks]
        ended = torch.cat([at.means[:, :0], *totals], 1)
        ended -= staying.total(at.risks)[:, None] * at.means
        net = begun.index_add_(0, self.set_ranks, ended * at.jumps[:, None], alpha=-1)
        # A censoring at time u lowers the weight of every pair that spans u.
        influence = (net.cumsum(0) - net) / self.followed[:, None]
        expected = torch.nn.functional.pad(
            (influence * self.censoring_hazard[:, None]).cumsum(0), (0, 0, 1, 0)
        )
        expected = expected[1:] - expected[self.starts]
        total = super().score_totals(theta, groups)
        total += groups.cross(Columns.of(expected, self.ranks), self.weights)
        return total - groups.cross(Columns.of(influence, self.ranks), self.weights * self.censored)
