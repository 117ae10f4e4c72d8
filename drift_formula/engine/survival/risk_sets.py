"""Sums over the rows at risk at each event, in O(n log n) for any strata and entry times."""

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
class Runs:
    """Ranges of sets, each from the start of a run of sets to a place within it.

    ``rows`` gives each row's last set. ``grids`` has the sets of each run in a row, padded with
    ``count``, and runs of like length together. A total never passes from one run to the next, so
    none has to be subtracted. Without ``grids``, one run has every set.
    """

    rows: Columns
    count: int
    grids: tuple[Tensor, ...] | None

    @classmethod
    def of(cls, first: np.ndarray, after: np.ndarray, count: int) -> "Runs | None":
        """None if a range begins inside another that began earlier."""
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
        for like in (sizes == size for size in np.unique(sizes[lengths > 1])):
            steps = np.arange(lengths[like].max())
            sets = np.where(steps < lengths[like, None], starts[like, None] + steps, count)
            grids.append(whole(sets))
        return cls(rows, count, tuple(grids))

    def to(self, device: torch.device) -> "Runs":
        grids = None if self.grids is None else tuple(grid.to(device) for grid in self.grids)
        return Runs(self.rows.to(device), self.count, grids)

    def _within_runs(self, by_set: Tensor, backwards: bool) -> Tensor:
        """Running totals, with a last row of zeros."""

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
        """For each set, the sum of these rows over the ranges that hold it."""
        if self.grids is not None and not self.grids:
            return by_range
        return self._within_runs(by_range, True)[:-1]

    def to_rows(self, by_set: Tensor) -> Columns:
        """For each row, the sum of these rows over its sets."""
        return Columns.of(self._within_runs(by_set, False).contiguous(), self.rows.index)


def picked(table: Tensor, rows: Tensor) -> Tensor:
    """``table[rows]``, by the way that is quick for how the table lies."""
    if table.stride(0) == 1:
        return table.T.gather(1, rows.expand(table.shape[1], -1)).T
    return table.index_select(0, rows)


_MOST_COPIES = 100  # terms for the tied events of one time: more change its sum by under 1%
_COLUMNS = 32  # that pass through the tree at once, which bounds its memory


@dataclass(frozen=True)
class Ranges:
    """Each row's range of consecutive sets, of which there are ``count``.

    ``rows`` gives the row's place among the distinct ranges. A range is the union of a few nodes
    of a binary tree over the sets, listed in ``owner`` and ``node``. Sums through the tree never
    subtract, as running totals would, so they keep their digits however the rows' risks differ.
    """

    rows: Columns
    owner: Tensor
    node: Tensor
    count: int

    @classmethod
    def of(cls, first: np.ndarray, after: np.ndarray, count: int) -> "Ranges | Runs":
        used = first < after
        if runs := Runs.of(first, after, count):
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

    def to(self, device: torch.device) -> "Ranges":
        return Ranges(self.rows.to(device), self.owner.to(device), self.node.to(device), self.count)

    def _levels(self, tree: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Each level's nodes and their pairs of children, from the root down."""
        for size in (2**depth for depth in range((self.count - 1).bit_length())):
            yield tree[size : 2 * size], tree[2 * size : 4 * size].unflatten(0, (size, 2))

    def to_sets(self, by_range: Tensor) -> Tensor:
        """For each set, the sum of these rows over the ranges that hold it."""
        leaves, found = _leaves(self.count), []
        for some in by_range.split(_COLUMNS, 1):
            tree = scatter(self.node, self.owner, None, 2 * leaves, some.contiguous())
            for parents, children in self._levels(tree):
                children += parents[:, None]
            found.append(tree[leaves : leaves + self.count].clone())
        return torch.cat(found, 1)

    def to_rows(self, by_set: Tensor) -> Columns:
        """For each row, the sum of these rows over its sets."""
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
    """A row counts in each term within its ``ranges`` by ``by_row`` times ``by_term``."""

    ranges: Ranges | Runs
    by_row: Tensor | float = 1.0
    by_term: Tensor | float = 1.0

    def to(self, device: torch.device) -> "Membership":
        shares = (s.to(device) if isinstance(s, Tensor) else s for s in (self.by_row, self.by_term))
        return Membership(self.ranges.to(device), *shares)

    @cached_property
    def _rows(self) -> Rows:
        """Those that have a range, if they are few, as tied events may be."""
        assert self.ranges.rows.index is not None
        used = self.ranges.rows.index < self.ranges.rows.width
        return used.nonzero()[:, 0] if 4 * used.sum() < len(used) else slice(None)

    def totals(self, columns: Columns, risks: Tensor) -> Tensor:
        """For each set, the sum of risk times the columns over its rows."""
        rows, weights = self._rows, risks * self.by_row
        return self.ranges.to_sets(
            self.ranges.rows.take(rows).cross(columns.take(rows), weights[rows])
        )


@dataclass(frozen=True)
class RiskSets:
    """A set for each time of an event in each stratum, numbered by stratum and then by time.

    The partial likelihood has a term for each set, or with Efron's ties for each event, and
    ``sets`` and ``weights`` are those terms'. ``spared`` is the share of its tied events that a
    term leaves out. ``own`` is the set of each row's event, or -1.
    """

    strata: Tensor
    own: Tensor
    set_strata: Tensor
    times: Tensor
    sets: Tensor
    weights: Tensor
    spared: Tensor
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
        """A row is at risk after it ``entered``, up to and at the time it ``left``.

        Both are positions in ``times``.

        ``ties`` is ``breslow``, ``efron``, or ``copies``: Efron's for rows repeated by weight.
        """
        origins = np.arange(strata.max() + 1) * len(times)
        cells, cell = np.arange(len(times)), left
        if len(origins) > 1:
            cells, cell = np.unique(origins[strata] + cell, return_inverse=True)
        eventful = np.bincount(cell, event, len(cells)) > 0
        keys, after = cells[eventful], np.cumsum(eventful)[cell]
        first = np.searchsorted(keys, origins)[strata]
        if entered is not None:
            first = np.searchsorted(keys, origins[strata] + entered + 1)
        own = np.where(event, after - 1, -1)
        members = [Membership(Ranges.of(np.minimum(first, after - event), after, len(keys)))]

        events, tied = np.bincount(own[event], weights[event]), np.ones(len(keys), dtype=int)
        if ties != "breslow":
            tied = np.bincount(own[event])
        if ties == "copies":
            tied = np.maximum(tied, events.round().clip(1, _MOST_COPIES).astype(int))
        sets = np.repeat(np.arange(len(keys)), tied)
        spared = real((np.arange(len(sets)) - (np.cumsum(tied) - tied)[sets]) / tied[sets])
        if len(sets) > len(keys):
            ranges = Ranges.of(own, own + (event & (tied[own] > 1)), len(keys))
            members.append(Membership(ranges, by_term=-spared))
        shares = (events / tied)[sets]
        places = whole(keys // len(times)), real(times[keys % len(times)]), whole(sets)
        return cls(whole(strata), whole(own), *places, real(shares), spared, tuple(members))

    def to(self, device: torch.device) -> "RiskSets":
        moved = {name: v.to(device) for name, v in vars(self).items() if isinstance(v, Tensor)}
        return replace(self, **moved, members=tuple(m.to(device) for m in self.members))

    def totals(self, columns: Columns, risks: Tensor) -> Tensor:
        """For each term, the sum of risk times the columns over its rows."""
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
        """For each term, the sum of its rows' risks."""
        return self.totals(Columns.of(risks[:, None]), torch.ones_like(risks))[:, 0]

    def met(self, by_term: Tensor) -> Iterator[tuple[Columns, Tensor | float]]:
        """Columns and factors by row, whose products add up to each row's sum over its terms."""
        for member in self.members:
            by_set = self.by_set(_scaled(by_term, member.by_term))
            yield member.ranges.to_rows(by_set), member.by_row

    def exposure(self, by_term: Tensor) -> Tensor:
        """For each row, the sum of these values over its terms."""
        parts = [sums.dense()[:, 0] * share for sums, share in self.met(by_term[:, None])]
        return torch.stack(parts).sum(0)

    def by_set(self, by_term: Tensor) -> Tensor:
        if len(self.sets) == len(self.times):
            return by_term
        total = by_term.new_zeros(*by_term.shape[1:], len(self.times))
        return total.scatter_add_(-1, self.sets.expand(by_term.t().shape), by_term.t()).t()

    def _by_term(self, by_set: Tensor) -> Tensor:
        return by_set if len(self.sets) == len(self.times) else picked(by_set, self.sets)


def _scaled(table: Tensor, factors: Tensor | float) -> Tensor:
    return table * factors[:, None] if isinstance(factors, Tensor) else table
