"""A bounded, weighted sample that depends on which rows there are, and not on where they lie.

Rows are drawn by a hash of their content over their weight: the lowest overall, and the lowest of
each level. So a row's chance is in proportion to its weight, as in priority sampling. Added to
those are each number's most extreme rows and values, and rows that are much repeated.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np
import pandas as pd

from drift_formula import limits
from drift_formula.data import Factor, Specification
from drift_formula.data.model_frame import ModelFrame
from drift_formula.data.response import ResponseReader
from drift_formula.data.selection import Selection, select_rows
from drift_formula.formula.expressions import display
from drift_formula.partitioned.chunks import Chunk, joined
from drift_formula.terms.smooth import RESOLUTION

SKETCH_ROWS = 50_000  # quantiles, and so knots, are then within half a percent
LEVEL_ROWS = 20  # at least: a level of fewer is rare, which the sample must be able to tell
TAIL = (
    max(RESOLUTION.values()) // 2
)  # values at each end, so that any which get a bin each are seen
_WEIGHT = " weight"  # among the numbers, where no column has such a name
_MIXER = np.uint64(0x9E3779B97F4A7C15)

Keys = dict[str, np.ndarray]


def usable(spec: Specification, chunk: Chunk) -> tuple[ModelFrame, Selection]:
    """The rows of a chunk that the fit keeps."""
    table = spec.table(chunk.frame, spec.coding.states)
    columns = spec.reads(*(x for term in spec.formula.terms for x in term.inputs))
    selection = select_rows(spec, table, columns, [], response=True)
    return ModelFrame(table, selection.kept), selection


def hashed(values: np.ndarray | Factor) -> np.ndarray:
    """Of numbers or of the names of levels, however a partition stores or numbers them."""
    if isinstance(values, Factor):
        return pd.util.hash_array(np.array([*values.levels, ""], dtype=object))[values.codes]
    return pd.util.hash_array(np.where(np.isnan(values), np.nan, values + 0.0))


def _combined(hashes: list[np.ndarray]) -> np.ndarray:
    return pd.util.hash_array(reduce(lambda a, b: a * _MIXER + b, hashes, np.array([_MIXER])))


def contents(data: ModelFrame) -> np.ndarray:
    """A hash of each kept row."""
    return _combined([hashed(data.select(data.table.column(n))) for n in data.table.schema])


def keys_of(spec: Specification, data: ModelFrame, selection: Selection) -> tuple[Keys, Keys]:
    """The groupings whose every level the sample must hold, and the numbers whose extremes."""
    values = {name: data.select(data.table.column(name)) for name in spec.schema}
    for term in spec.formula.terms:
        for x in term.inputs:
            value = data.factor(x) if x in term.grouping else data.value(x)
            if isinstance(value, Factor | np.ndarray):
                values[display(x)] = value
    groups = {name: hashed(v) for name, v in values.items() if isinstance(v, Factor)}
    numbers = {name: v.astype(float) for name, v in values.items() if not isinstance(v, Factor)}
    numbers |= {} if spec.weights is None else {_WEIGHT: selection.weights}
    outcome, label = selection.outcome, spec.formula.response.label
    assert outcome is not None
    if outcome.levels is not None:
        kinds = hashed(data.select(outcome.levels))
    else:
        reader = ResponseReader(spec.formula.response, data.table)
        found = reader.bounds(outcome, data, spec.model, spec.coding)
        entry = np.full(len(data.kept), -np.inf) if found.entry is None else found.entry
        marks = found.exact, np.isinf(found.lower), np.isinf(found.upper), np.isinf(entry)
        kinds = hashed(np.dot([1.0, 2.0, 4.0, 8.0], marks))
        numbers |= {" lower": data.select(outcome.lower), " upper": data.select(outcome.upper)}
        numbers |= {} if outcome.entry is None else {" entry": entry}
        numbers |= (
            {} if outcome.trials is None else {" rest": data.select(outcome.trials) - found.value}
        )
    strata = [groups[display(x)] for s in spec.special if s.traits.stratifies for x in s.arguments]
    return groups | {f"the kinds of {label}": _combined([kinds, *strata])}, numbers


def _low_tail(values: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The positions of the lowest rows, of those that none outside them ties with, and of the
    first row with each of the lowest distinct values."""
    values = np.where(np.isfinite(values), values, np.inf)
    some = np.argpartition(values, min(4 * TAIL, len(values) - 1))[: 4 * TAIL + 1]
    some = some[np.argsort(values[some])]
    sure = some[values[some] < (values[some[TAIL]] if len(some) > TAIL else np.inf)]
    if len(distinct := np.unique(values[some])) < TAIL:
        distinct = np.sort(pd.unique(values))
    low = np.flatnonzero(values <= distinct[:TAIL][-1])
    return some[: TAIL + 1], sure, low[~pd.Series(values[low]).duplicated().to_numpy()]


@dataclass(frozen=True)
class Sketch:
    """Distinct rows in the order in which they are drawn, with how often each occurs.

    A row that belongs in the sample of all partitions belongs in that of each, so its count is
    exact. Rows whose hash is ``wanted`` are kept too.
    """

    rows: pd.DataFrame
    hashes: np.ndarray
    counts: np.ndarray
    groups: Keys
    numbers: Keys
    wanted: np.ndarray

    @classmethod
    def of(
        cls,
        chunk: Chunk,
        kept: np.ndarray,
        hashes: np.ndarray,
        keys: tuple[Keys, Keys],
        wanted: np.ndarray,
    ) -> tuple["Sketch", "Sketch"]:
        """The chunk's sample, and all its distinct rows by their position alone."""
        every = cls(pd.DataFrame({0: kept}), hashes, np.ones(len(kept)), *keys, wanted)._distinct()
        some = every._thinned()
        return replace(some, rows=chunk.rows(some.rows[0].to_numpy())), every

    def __add__(self, other: "Sketch") -> "Sketch":
        def both(a: Keys, b: Keys) -> Keys:
            return {name: np.append(a[name], b[name]) for name in a}

        own = np.append(self.hashes, other.hashes), np.append(self.counts, other.counts)
        keys = both(self.groups, other.groups), both(self.numbers, other.numbers)
        return (
            Sketch(joined(self.rows, other.rows), *own, *keys, self.wanted)._distinct()._thinned()
        )

    @property
    def weights(self) -> np.ndarray:
        """Of all the copies of each row."""
        return self.counts * self.numbers.get(_WEIGHT, 1.0)

    @property
    def _priorities(self) -> np.ndarray:
        return self.hashes / 2.0**64 / self.numbers.get(_WEIGHT, 1.0)

    def take(self, chosen: np.ndarray) -> "Sketch":
        keys = ({k: v[chosen] for k, v in each.items()} for each in (self.groups, self.numbers))
        rows = self.rows.iloc[chosen].reset_index(drop=True)
        return Sketch(rows, self.hashes[chosen], self.counts[chosen], *keys, self.wanted)  # type: ignore[call-arg, arg-type]

    def _distinct(self) -> "Sketch":
        hashes = self.hashes[order := np.argsort(self.hashes)]
        starts = np.flatnonzero(np.append(True, hashes[1:] != hashes[:-1]))
        first, counts = order[starts], np.add.reduceat(self.counts[order], starts)
        ranked = np.argsort(self._priorities[first], kind="stable")
        return replace(self.take(first[ranked]), counts=counts[ranked])

    def _ranks(self) -> Iterator[tuple[np.ndarray, np.ndarray, int]]:
        """Each row's level and its rank there, and how many are drawn of a level."""
        if self.groups:
            yield np.zeros(len(self.hashes), dtype=int), np.arange(len(self.hashes)), SKETCH_ROWS
        for name, labels in self.groups.items():
            codes, levels = pd.factorize(labels)
            if len(levels) > 2 * limits.MAX_COEFFICIENTS:
                limits.check_coefficients(len(levels), f"{name} (at least {len(levels):,} levels)")
            ranks = pd.Series(codes).groupby(codes, sort=False).cumcount().to_numpy()
            yield codes, ranks, max(SKETCH_ROWS // (2 * len(levels)), LEVEL_ROWS)

    def _tails(self) -> np.ndarray:
        """Three masks, as `_low_tail` has them, for both ends of every number."""
        found = np.zeros((3, len(self.hashes)), dtype=bool)
        for values in (sign * each for each in self.numbers.values() for sign in (1, -1)):
            for mask, positions in zip(found, _low_tail(values), strict=True):
                mask[positions] = True
        return found

    def _thinned(self) -> "Sketch":
        """The first row that is not drawn of a level stays too, as it tells the rate."""
        kept = self._tails().any(0) | np.isin(self.hashes, self.wanted)
        for _, ranks, drawn in self._ranks():
            kept |= ranks <= drawn
        return self.take(np.flatnonzero(kept))

    def expansions(self, heavy: float) -> np.ndarray:
        """How many rows each stands for. Copies that weigh over ``heavy`` stand for no others."""
        _, taken, telling = self._tails()
        chance, sizes = taken.astype(float), self.numbers.get(_WEIGHT, 1.0)
        for codes, ranks, drawn in self._ranks():
            rates = np.full(codes.max() + 1, np.inf)
            rates[codes[ranks == drawn]] = self._priorities[ranks == drawn]
            chance = np.maximum(chance, np.minimum(rates[codes] * sizes, 1))
            taken |= ranks < drawn
        each = np.where(taken, 1 / chance, telling * (1 - chance))
        return self.counts * np.where(self.weights > heavy, 1.0, each)
