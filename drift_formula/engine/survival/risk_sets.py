"""Sums over risk sets in O(n log n) time, for any strata and entry times.

The risk sets are numbered by stratum and then by time, so each observation belongs to a range of
consecutive sets. Without delayed entry the sums are cumulative sums, and with it they go through a
segment tree.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from drift_formula.engine.design.matrix import Columns, Rows, scatter
from drift_formula.engine.device import real, whole


@dataclass(frozen=True)
class CumulativeSums:
    """Cumulative sums over ranges of risk sets that each start where a run of sets starts.

    A run is usually a stratum. No sum passes from one run to the next, so nothing is subtracted.

    Attributes
    ----------
    rows
        The dummies of each observation's last risk set, among ``count``.
    grids
        Matrices with a row of sets for each run, padded with ``count``. Runs of similar length
        share a matrix. None if all sets form one run.
    """

    rows: Columns
    count: int
    grids: tuple[Tensor, ...] | None

    @classmethod
    def of(cls, first: np.ndarray, after: np.ndarray, count: int) -> "CumulativeSums | None":
        """Return the sums for the ranges [first, after), or None if one starts inside another."""
        used, ends = first < after, np.zeros(count + 1, dtype=np.int64)
        np.maximum.at(ends, first[used], after[used])
        starts = np.flatnonzero(ends)
        if (ends[starts[:-1]] > starts[1:]).any():
            return None
        rows = Columns.dummies(whole(np.where(used, after - 1, -1)), count)
        lengths, grids = ends[starts] - starts, []
        if lengths.tolist() == [count]:
            return cls(rows, count, None)
        sizes = np.frexp(lengths - 1)[1]
        for similar in (sizes == size for size in np.unique(sizes[lengths > 1])):
            steps = np.arange(lengths[similar].max())
            sets = np.where(steps < lengths[similar, None], starts[similar, None] + steps, count)
            grids.append(whole(sets))
        return cls(rows, count, tuple(grids))

    def to(self, device: torch.device) -> "CumulativeSums":
        grids = None if self.grids is None else tuple(grid.to(device) for grid in self.grids)
        return CumulativeSums(self.rows.to(device), self.count, grids)

    def _within_runs(self, by_set: Tensor, backwards: bool) -> Tensor:
        """Return the cumulative sums within each run, followed by a row of zeros."""

        def running(values: Tensor) -> Tensor:
            return values.flip(-1).cumsum_(-1).flip(-1) if backwards else values.cumsum_(-1)

        totals = pad(by_set.T, (0, 1)).contiguous()
        totals = running(totals) if self.grids is None else totals
        for grid in self.grids or ():
            places = grid.flatten().expand(len(totals), -1)
            sums = running(totals.gather(1, places).unflatten(1, grid.shape))
            totals.scatter_(1, places, sums.flatten(1))[:, -1] = 0
        totals[:, -1] = 0
        return totals.T

    def to_sets(self, by_range: Tensor) -> Tensor:
        """Return, for each risk set, the sum of the values of the ranges that contain it."""
        if self.grids is not None and not self.grids:
            return by_range
        return self._within_runs(by_range, True)[:-1]

    def to_rows(self, by_set: Tensor) -> Columns:
        """Return, for each observation, the sum of the values of its risk sets."""
        return Columns.of(self._within_runs(by_set, False).contiguous(), self.rows.index)


def _take_rows(table: Tensor, rows: Tensor) -> Tensor:
    """Return ``table[rows]`` by the method that is fastest for the table's memory layout."""
    if table.stride(0) == 1:
        return table.T.gather(1, rows.expand(table.shape[1], -1)).T
    return table.index_select(0, rows)


_MAX_TIED_TERMS = 100  # terms per tied time: more change its contribution by under 1%
_COLUMNS = 32  # summed through the tree at once, which bounds its memory


@dataclass(frozen=True)
class SegmentTree:
    """A segment tree over ``count`` risk sets, for sums over arbitrary ranges of them.

    ``rows`` has the dummies of each observation's range among the distinct ranges. A range is the
    union of a few nodes of the tree, and ``owner`` and ``node`` list those pairs. Unlike
    differences of cumulative sums, these sums never subtract, so they stay accurate however much
    the risks differ.
    """

    rows: Columns
    owner: Tensor
    node: Tensor
    count: int

    @classmethod
    def of(cls, first: np.ndarray, after: np.ndarray, count: int) -> "SegmentTree | CumulativeSums":
        """Return a tree for the ranges [first, after), or cumulative sums if those will do."""
        used = first < after
        if runs := CumulativeSums.of(first, after, count):
            return runs
        keys, place = np.unique((first * (count + 1) + after)[used], return_inverse=True)
        codes = np.full(len(first), -1)
        codes[used] = place
        low, high = (end + _leaves(count) for end in np.divmod(keys, count + 1))
        owners, nodes, open_ = [keys[:0]], [keys[:0]], np.arange(len(keys))
        while len(open_):
            left, right = low % 2 == 1, high % 2 == 1
            owners += [open_[left], open_[right]]
            nodes += [low[left], high[right] - 1]
            low, high = (low + 1) // 2, high // 2
            open_, low, high = (values[low < high] for values in (open_, low, high))
        owner, node = (whole(np.concatenate(each)) for each in (owners, nodes))
        return cls(Columns.dummies(whole(codes), len(keys)), owner, node, count)

    def to(self, device: torch.device) -> "SegmentTree":
        return SegmentTree(
            self.rows.to(device), self.owner.to(device), self.node.to(device), self.count
        )

    def _levels(self, tree: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield each level's nodes and their pairs of children, from the root down."""
        for size in (2**depth for depth in range((self.count - 1).bit_length())):
            yield tree[size : 2 * size], tree[2 * size : 4 * size].unflatten(0, (size, 2))

    def to_sets(self, by_range: Tensor) -> Tensor:
        """Return, for each risk set, the sum of the values of the ranges that contain it."""
        leaves, found = _leaves(self.count), []
        for some in by_range.split(_COLUMNS, 1):
            tree = scatter(self.node, self.owner, None, 2 * leaves, some.contiguous())
            for parents, children in self._levels(tree):
                children += parents[:, None]
            found.append(tree[leaves : leaves + self.count].clone())
        return torch.cat(found, 1)

    def to_rows(self, by_set: Tensor) -> Columns:
        """Return, for each observation, the sum of the values of its risk sets."""
        leaves, found = _leaves(self.count), []
        for some in by_set.split(_COLUMNS, 1):
            tree = torch.nn.functional.pad(some, (0, 0, leaves, leaves - self.count))
            for parents, children in reversed(list(self._levels(tree))):
                torch.add(children[:, 0], children[:, 1], out=parents)
            found.append(scatter(self.owner, self.node, None, self.rows.bins, tree))
        return Columns.of(torch.cat(found, 1), self.rows.index)


def _leaves(count: int) -> int:
    return 1 << (count - 1).bit_length()


@dataclass(frozen=True)
class Membership:
    """An observation is in each term of its range with the weight ``by_row * by_term``."""

    ranges: SegmentTree | CumulativeSums
    by_row: Tensor | float = 1.0
    by_term: Tensor | float = 1.0

    def to(self, device: torch.device) -> "Membership":
        shares = (s.to(device) if isinstance(s, Tensor) else s for s in (self.by_row, self.by_term))
        return Membership(self.ranges.to(device), *shares)

    @cached_property
    def _rows(self) -> Rows:
        """The observations with a nonempty range if they are few, as tied events may be."""
        assert self.ranges.rows.index is not None
        used = self.ranges.rows.index < self.ranges.rows.width
        return used.nonzero()[:, 0] if 4 * used.sum() < len(used) else slice(None)

    def totals(self, columns: Columns, risks: Tensor) -> Tensor:
        """Return, for each risk set, the sum of risk times the columns over its observations."""
        rows, weights = self._rows, risks * self.by_row
        return self.ranges.to_sets(
            self.ranges.rows.take(rows).cross(columns.take(rows), weights[rows])
        )


@dataclass(frozen=True)
class RiskSets:
    """The risk sets of a Cox model: one for each distinct event time in each stratum.

    The partial likelihood has a term for each risk set, or with Efron's method for each event.

    Attributes
    ----------
    strata, event_set
        Each observation's stratum, and the risk set of its event (-1 if it has none).
    set_strata, times
        Each risk set's stratum and time.
    sets, weights, efron_fractions
        Each term's risk set, its weight, and the fraction of the tied events that Efron's method
        removes from it.
    members
        Memberships that add up to each observation's weight in each term.
    """

    strata: Tensor
    event_set: Tensor
    set_strata: Tensor
    times: Tensor
    sets: Tensor
    weights: Tensor
    efron_fractions: Tensor
    members: tuple[Membership, ...]

    @classmethod
    def of(
        cls,
        times: np.ndarray,
        entered: np.ndarray | None,
        left: np.ndarray,
        event: np.ndarray,
        strata: np.ndarray,
        weights: np.ndarray,
        ties: str,
    ) -> "RiskSets":
        """Return the risk sets of observations that are at risk in (``entered``, ``left``].

        Both are positions in ``times``. ``ties`` is ``breslow``, ``efron``, or ``copies``, which is
        Efron's method with frequency weights.
        """
        origins = np.arange(strata.max() + 1) * len(times)
        cells, cell = np.arange(len(times)), left
        if len(origins) > 1:
            cells, cell = np.unique(origins[strata] + cell, return_inverse=True)
        has_event = np.bincount(cell, event, len(cells)) > 0
        keys, after = cells[has_event], np.cumsum(has_event)[cell]
        first = np.searchsorted(keys, origins)[strata]
        if entered is not None:
            first = np.searchsorted(keys, origins[strata] + entered + 1)
        event_set = np.where(event, after - 1, -1)
        members = [Membership(SegmentTree.of(np.minimum(first, after - event), after, len(keys)))]

        events, tied = np.bincount(event_set[event], weights[event]), np.ones(len(keys), dtype=int)
        if ties != "breslow":
            tied = np.bincount(event_set[event])
        if ties == "copies":
            tied = np.maximum(tied, events.round().clip(1, _MAX_TIED_TERMS).astype(int))
        sets = np.repeat(np.arange(len(keys)), tied)
        efron_fractions = real((np.arange(len(sets)) - (np.cumsum(tied) - tied)[sets]) / tied[sets])
        if len(sets) > len(keys):
            ranges = SegmentTree.of(
                event_set, event_set + (event & (tied[event_set] > 1)), len(keys)
            )
            members.append(Membership(ranges, by_term=-efron_fractions))
        shares = (events / tied)[sets]
        places = whole(keys // len(times)), real(times[keys % len(times)]), whole(sets)
        return cls(
            whole(strata), whole(event_set), *places, real(shares), efron_fractions, tuple(members)
        )

    def to(self, device: torch.device) -> "RiskSets":
        moved = {name: v.to(device) for name, v in vars(self).items() if isinstance(v, Tensor)}
        return replace(self, **moved, members=tuple(m.to(device) for m in self.members))

    def totals(self, columns: Columns, risks: Tensor) -> Tensor:
        """Return, for each term, the sum of risk times the columns over its risk set."""
        first, *others = self.members
        total = _scaled(self._by_term(first.totals(columns, risks)), first.by_term)
        for member in others:
            found, factors = member.totals(columns, risks), member.by_term
            assert isinstance(factors, Tensor)
            if len(terms := factors.nonzero()[:, 0]) < len(factors) / 4:
                total[terms] += found[self.sets[terms]] * factors[terms, None]
            else:
                total.addcmul_(self._by_term(found), factors[:, None])
        return total

    def total(self, risks: Tensor) -> Tensor:
        """Return, for each term, the total risk in its risk set."""
        return self.totals(Columns.of(risks[:, None]), torch.ones_like(risks))[:, 0]

    def exposure_factors(self, by_term: Tensor) -> Iterator[tuple[Columns, Tensor | float]]:
        """Yield columns and row factors whose products add up to `exposure` of a matrix."""
        for member in self.members:
            by_set = self.by_set(_scaled(by_term, member.by_term))
            yield member.ranges.to_rows(by_set), member.by_row

    def exposure(self, by_term: Tensor) -> Tensor:
        """Return, for each observation, the sum of these values over the terms it is at risk in."""
        parts = [
            sums.dense()[:, 0] * share for sums, share in self.exposure_factors(by_term[:, None])
        ]
        return torch.stack(parts).sum(0)

    def by_set(self, by_term: Tensor) -> Tensor:
        """Return the sum over the terms of each risk set."""
        if len(self.sets) == len(self.times):
            return by_term
        total = by_term.new_zeros(*by_term.shape[1:], len(self.times))
        return total.scatter_add_(-1, self.sets.expand(by_term.t().shape), by_term.t()).t()

    def _by_term(self, by_set: Tensor) -> Tensor:
        return by_set if len(self.sets) == len(self.times) else _take_rows(by_set, self.sets)


def _scaled(table: Tensor, factors: Tensor | float) -> Tensor:
    return table * factors[:, None] if isinstance(factors, Tensor) else table
