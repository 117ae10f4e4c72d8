"""Many frailties in Cox's partial likelihood, without a dense matrix of their information.

That information is Z' diag(expected events) Z, which is sparse, less the sum over the risk sets of
m m', where m is the mean of Z in a set. The mean changes slowly with time, so neighbouring sets are
pooled into spans, and the second part has the rank of their number. The spans affect only the
determinant and the factorisation. The likelihood, the score and products with the information are
exact.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from drift_formula.engine.design.matrix import Columns, DesignMatrix
from drift_formula.engine.device import plain, real
from drift_formula.engine.mixed.given_effects import GivenRows
from drift_formula.engine.mixed.groupings import Groupings
from drift_formula.engine.mixed.sparse_cholesky import LessLowRank
from drift_formula.engine.objective import Expansion
from drift_formula.engine.row_sum import RowDerivatives, RowSum
from drift_formula.engine.survival.partial_likelihood import PartialLikelihood, RiskSetSums

# What pooling may drop from the log-likelihood, per root of the number of effects. That is about
# the error of their variance, in its standard errors.
_DROPPED = 1e-3
_PROBES = 16  # random directions, which measure that to within about a tenth
_FEWEST_SPANS = 64  # under twice as many effects, the dense matrix is quick


def spans_of(objective: PartialLikelihood, groupings: Groupings) -> Tensor | None:
    """Return each term's span of risk sets, or None if a dense matrix would cost no more.

    The spans are the fewest that keep what is dropped small, for frailties of variance 1. They are
    short where the risk sets change quickly, and none crosses from one stratum to the next.
    """
    design, device = groupings.designs["location"], objective.weights.device
    at = objective.at(objective.weights.new_zeros(objective.design.width))
    precisions = 1 + design.power(2).T @ plain(at.expected)
    signs = np.random.default_rng(0).choice([-1.0, 1.0], (groupings.total, _PROBES))
    probes = real(design @ (signs / np.sqrt(_PROBES * precisions)[:, None])).to(device)
    means, weights = at.with_columns(probes).means, at.sets.weights
    strata = at.sets.set_strata[at.sets.sets]
    changes = means.diff(dim=0, prepend=means[:1]).norm(dim=1) * weights.sqrt()
    clock, count = (changes * strata.diff(prepend=strata[:1]).eq(0)).cumsum(0), _FEWEST_SPANS
    while 2 * count < groupings.total and clock[-1] > 0:
        steps = (clock / clock[-1] * count).long() + strata * (count + 1)
        spans = steps.unique_consecutive(return_inverse=True)[1]
        dummies = Columns.dummies(spans, int(spans[-1]) + 1)
        sums = dummies.cross(Columns.of(means), weights).square().sum(1)
        dropped = weights @ means.square().sum(1) - (sums / torch.bincount(spans, weights)).sum()
        if dropped / 2 < _DROPPED * groupings.total**0.5:
            return spans if 2 * dummies.width < groupings.total else None
        count += count // 2
    return None


@dataclass(frozen=True)
class GivenRiskSets(GivenRows):
    """The partial likelihood given the frailties, which are an offset of its location."""

    objective: PartialLikelihood
    spans: Tensor

    @cached_property
    def _shifted(self) -> PartialLikelihood:
        return replace(self.objective, rows=super().independent())

    @cached_property
    def _sums(self) -> RiskSetSums:
        return self._shifted.at(self.theta)

    @cached_property
    def _derivatives(self) -> RowDerivatives:
        return self.independent().by_row(self.theta)

    @cached_property
    def value(self) -> float:
        return self._sums.value

    @cached_property
    def score(self) -> np.ndarray:
        return self.groupings.transposed["location"] @ plain(
            self._sums.expected - self._sums.events
        )

    def curvature(self, observed: bool = True) -> Any:
        at, transposed = self._sums, self.groupings.transposed["location"]
        sizes = torch.bincount(self.spans, at.sets.weights).rsqrt()
        jumps = at.jumps.new_zeros(len(sizes), len(self.spans)).T
        jumps.scatter_(1, self.spans[:, None], (at.jumps * sizes[self.spans])[:, None])
        loadings = np.zeros((self.groupings.total, len(sizes)))
        for sums, share in at.sets.exposure_factors(jumps):
            assert sums.index is not None and sums.table is not None
            places = plain(at.risks * share), plain(sums.index), np.arange(len(at.risks) + 1)
            rows = sparse.csr_array(places, shape=(len(at.risks), sums.bins))
            loadings += transposed @ rows @ plain(sums.table)
        return LessLowRank(super().curvature(), loadings, self._times)

    def _times(self, effects: np.ndarray) -> np.ndarray:
        columns = self.groupings.designs["location"] @ effects.reshape(len(effects), -1)
        at = self._sums.with_columns(real(columns).to(self.theta.device))
        return self._crossed(at).reshape(effects.shape)

    def _crossed(self, at: RiskSetSums) -> np.ndarray:
        return self.groupings.transposed["location"] @ plain(at.centred * at.expected[:, None])

    def independent(self) -> RowSum:
        return self._shifted.independent(self.theta)

    def expand(self) -> Expansion:
        return self._shifted.expand(self.theta)

    def cross(self) -> np.ndarray:
        return self._crossed(self._sums)

    def trace_gradient(self, covariance: sparse.csr_array) -> tuple[np.ndarray, np.ndarray]:
        """Leave out the part of low rank, whose trace hardly depends on the relative risks."""
        ((*_, leverages),), at = self._leverages(covariance), self._sums
        by_row = at.with_columns(leverages[:, None]).centred[:, 0] * at.expected / -2
        by_effect = self.groupings.transposed["location"] @ plain(by_row)
        return plain(at.design.transposed_times(by_row)), by_effect

    def projected_trace_gradient(self, sensitivity: np.ndarray, covariance: Tensor) -> Tensor:
        return torch.zeros_like(self.theta)

    def projected(self, sensitivity: np.ndarray) -> PartialLikelihood:
        """Return the likelihood in which a step from theta moves b by ``-sensitivity @ step``."""
        moves = real(self.groupings.designs["location"] @ sensitivity).to(self.theta.device)
        table = self.objective.design.dense() - moves
        design = DesignMatrix((Columns.of(table),), self._sums.location - table @ self.theta)
        return replace(self.objective, rows=replace(self.rows, designs={"location": design}))

    def score_totals(self, groups: Columns, sensitivity: np.ndarray) -> Tensor:
        return self.projected(sensitivity).score_totals(self.theta, groups)
