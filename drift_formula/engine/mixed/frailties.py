"""Many frailties in Cox's partial likelihood, without a dense matrix of their information.

That information is Z' diag(expected events) Z, which is sparse, less the sum over the risk sets of
m m', where m is the mean of Z in a set. The mean changes slowly with time, so neighbouring sets are
pooled into spans, and the second part has the rank of their number. The spans enter the determinant
and the effects' posterior covariance. The likelihood, the score and products with the information
are exact.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from drift_formula.engine.design.matrix import CACHE_CELLS, Columns, DesignMatrix
from drift_formula.engine.device import plain, real
from drift_formula.engine.mixed.given_effects import GivenRows
from drift_formula.engine.mixed.groupings import Groupings
from drift_formula.engine.mixed.marginal import Given, MarginalLikelihood
from drift_formula.engine.mixed.sparse_cholesky import LessLowRank
from drift_formula.engine.objective import Expansion
from drift_formula.engine.row_sum import RowDerivatives, RowSum
from drift_formula.engine.survival.partial_likelihood import PartialLikelihood, RiskSetSums

# What pooling may drop from the log-likelihood, per root of the number of effects. The estimate of
# their variance then moves by under a hundredth of its standard error.
_DROPPED = 1e-3
_PROBES = 16  # random directions, which measure that to within about a tenth
_FEWEST_SPANS = 64  # under twice as many effects, the dense matrix is quick
_MOST_SPANS = 1000  # each is a column with a row for every event


@dataclass
class Spans:
    """A division of the risk sets into spans of neighbouring event times, which are pooled.

    ``codes`` has the span of each term of the partial likelihood. It is None if nothing is pooled,
    and the frailties' information is then a dense matrix.
    """

    groupings: Groupings
    codes: Tensor | None = None

    def refine(self, at: RiskSetSums, colour: Callable[[np.ndarray], np.ndarray]) -> bool:
        """Make the spans fine enough at these risks, and return whether they have changed.

        ``colour`` gives noise the posterior covariance of the effects. New spans are short where
        the risk sets change quickly, and none crosses from one stratum to the next.
        """
        total, weights = self.groupings.total, at.sets.weights
        signs = np.random.default_rng(0).choice([-1.0, 1.0], (total, _PROBES)) / _PROBES**0.5
        probes = real(self.groupings.designs["location"] @ colour(signs)).to(weights.device)
        means, count = at.with_columns(probes).means, _FEWEST_SPANS

        def excess(codes: Tensor) -> float:
            sums = Columns.dummies(codes, int(codes[-1]) + 1).cross(Columns.of(means), weights)
            kept = (sums.square().sum(1) / torch.bincount(codes, weights)).sum()
            return float(weights @ means.square().sum(1) - kept) / (2 * _DROPPED * total**0.5)

        if self.codes is not None:
            if excess(self.codes) < 1:
                return False
            count = max(count, int(self.codes[-1]))
        strata, most = at.sets.set_strata[at.sets.sets], min(total // 2, _MOST_SPANS)
        changes = means.diff(dim=0, prepend=means[:1]).norm(dim=1) * weights.sqrt()
        clock = (changes * strata.diff(prepend=strata[:1]).eq(0)).cumsum(0)
        self.codes = None
        while count < most and clock[-1] > 0:
            steps = (clock / clock[-1] * count).long() + strata * (count + 1)
            codes = steps.unique_consecutive(return_inverse=True)[1]
            if excess(codes) < 0.7:  # with room to spare, so that the next step keeps them
                self.codes = codes if codes[-1] < most else None
                break
            count += count // 2
        return True


@dataclass(frozen=True)
class Frailties(MarginalLikelihood):
    """The marginal likelihood, whose spans become finer wherever an expansion needs that."""

    spans: Spans = field(kw_only=True)

    @classmethod
    def of(
        cls, objective: PartialLikelihood, groupings: Groupings, dense: Callable[[], Given]
    ) -> "Frailties":
        """Start from the spans for frailties of variance 1. ``dense`` is called if none will do."""
        at, spans = (
            objective.at(objective.weights.new_zeros(objective.design.width)),
            Spans(groupings),
        )
        if groupings.total > 2 * _FEWEST_SPANS:
            precisions = 1 + groupings.designs["location"].power(2).T @ plain(at.expected)
            spans.refine(at, lambda noise: noise / np.sqrt(precisions)[:, None])
        pooled, unpooled = partial(GivenRiskSets.at, objective.rows, groupings), cache(dense)

        def given(theta: Tensor) -> Any:
            if spans.codes is None:
                return unpooled()(theta)
            return pooled(theta, objective=objective, spans=spans.codes)

        return cls(objective.rows, groupings, given, spans=spans)

    def expand(self, theta: Tensor) -> Expansion:
        modes = self.modes(theta)
        if modes is not None and isinstance(modes.given, GivenRiskSets):
            root, factor = modes.root, modes.factor
            if self.spans.refine(modes.given.sums, lambda noise: root @ factor.colour(noise)):
                # The modes are still the best start, but their factorisation is out of date.
                self.cache.last = self.cache.anchor = replace(modes, theta=theta * np.nan)
                self.cache.anchor = self.modes(theta)
        return super().expand(theta)


@dataclass(frozen=True)
class GivenRiskSets(GivenRows):
    """The partial likelihood given the frailties, which are an offset of its location."""

    objective: PartialLikelihood
    spans: Tensor

    @cached_property
    def _shifted(self) -> PartialLikelihood:
        return replace(self.objective, rows=super().independent())

    @cached_property
    def sums(self) -> RiskSetSums:
        return self._shifted.at(self.theta)

    @cached_property
    def _derivatives(self) -> RowDerivatives:
        return self.independent().by_row(self.theta)

    @cached_property
    def value(self) -> float:
        return self.sums.value

    @cached_property
    def score(self) -> np.ndarray:
        return self.groupings.transposed["location"] @ plain(self.sums.expected - self.sums.events)

    @cached_property
    def _scaled_jumps(self) -> Tensor:
        """Each term's jump, over the root of its span's number of events."""
        return (
            self.sums.jumps * torch.bincount(self.spans, self.sums.sets.weights).rsqrt()[self.spans]
        )

    def _some_spans(self) -> Iterator[tuple[slice, Tensor]]:
        """Yield a few spans at a time, with a column for each that has its terms' scaled jumps."""
        count, step = int(self.spans[-1]) + 1, max(CACHE_CELLS // len(self.rows), 4)
        for start in range(0, count, step):
            codes = torch.arange(start, min(start + step, count), device=self.spans.device)
            yield (
                slice(start, start + step),
                ((codes[:, None] == self.spans) * self._scaled_jumps).T,
            )

    def curvature(self, observed: bool = True) -> Any:
        at, links, count = self.sums, list[sparse.csr_array](), len(self.rows)
        for member in at.sets.members:
            sets = member.ranges.rows
            assert sets.index is not None
            places = plain(at.risks * member.by_row), plain(sets.index), np.arange(count + 1)
            rows = sparse.csr_array(places, shape=(count, sets.bins))
            links.append(sparse.csr_array(self.groupings.transposed["location"] @ rows))
        loadings = np.zeros((self.groupings.total, int(self.spans[-1]) + 1))
        for some, jumps in self._some_spans():
            for link, (sums, _) in zip(links, at.sets.exposure_factors(jumps), strict=True):
                assert sums.table is not None
                loadings[:, some] += link @ plain(sums.table)
        return LessLowRank(super().curvature(), loadings, self._times)

    def _times(self, effects: np.ndarray) -> np.ndarray:
        columns = self.groupings.designs["location"] @ effects.reshape(len(effects), -1)
        at = self.sums.with_columns(real(columns).to(self.theta.device))
        return self._crossed(at).reshape(effects.shape)

    def _crossed(self, at: RiskSetSums) -> np.ndarray:
        return self.groupings.transposed["location"] @ plain(at.centred * at.expected[:, None])

    def independent(self) -> RowSum:
        return self._shifted.independent(self.theta)

    def expand(self) -> Expansion:
        return self._shifted.expand(self.theta)

    def cross(self) -> np.ndarray:
        return self._crossed(self.sums)

    def trace_gradient(
        self, covariance: sparse.csr_array, loaded: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        ((*_, leverages),), at = self._leverages(covariance), self.sums
        by_row = at.with_columns(leverages[:, None]).centred[:, 0] * at.expected / -2
        # Each span's loading is a sum of means over its risk sets, which move with the risks.
        by_term = torch.zeros_like(at.jumps)
        for some, jumps in self._some_spans():
            columns = real(self.groupings.designs["location"] @ loaded[:, some]).to(jumps.device)
            for sums, share in at.sets.exposure_factors(jumps):
                by_row += torch.linalg.vecdot(sums.dense(), columns) * at.risks * share
            by_term += (at.sets.totals(Columns.of(columns), at.risks) * jumps).sum(1)
        by_row -= at.risks * at.sets.exposure(by_term / at.sizes)
        by_effect = self.groupings.transposed["location"] @ plain(by_row)
        return plain(at.design.transposed_times(by_row)), by_effect

    def projected_trace_gradient(self, sensitivity: np.ndarray, covariance: Tensor) -> Tensor:
        return torch.zeros_like(self.theta)

    def projected(self, sensitivity: np.ndarray) -> PartialLikelihood:
        """Return the likelihood in which a step from theta moves b by ``-sensitivity @ step``."""
        moves = real(self.groupings.designs["location"] @ sensitivity).to(self.theta.device)
        table = self.objective.design.dense() - moves
        design = DesignMatrix((Columns.of(table),), self.sums.location - table @ self.theta)
        return replace(self.objective, rows=replace(self.rows, designs={"location": design}))

    def score_totals(self, groups: Columns, sensitivity: np.ndarray) -> Tensor:
        return self.projected(sensitivity).score_totals(self.theta, groups)
