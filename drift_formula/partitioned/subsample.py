"""A weighted subsample of bounded size, which does not depend on the order or partitioning.

It is a priority sample. A row's priority is a hash of its content divided by its weight, and the
rows with the lowest priorities are drawn, both overall and within each factor level. So a row's
inclusion probability is proportional to its weight. The extreme rows and values of each numeric
variable are added, and so are rows that are repeated many times.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np
import pandas as pd

from drift_formula import limits
from drift_formula.data import Factor, Specification
from drift_formula.data.missing_codes import REPEATED
from drift_formula.data.model_frame import ModelFrame, Value
from drift_formula.data.response import ResponseReader
from drift_formula.data.selection import Selection, select_rows
from drift_formula.formula.expressions import display
from drift_formula.formula.spec import TermSpec
from drift_formula.partitioned.chunks import Chunk, joined
from drift_formula.terms.smooth import RESOLUTION

SUBSAMPLE_ROWS = 50_000  # quantiles, and so knots, are then within half a percent
LEVEL_ROWS = 20  # at least: a level of fewer is rare, which the sample must be able to tell
# The values kept at each end, so that a variable with a bin for each value has them all.
TAIL = max(RESOLUTION.values()) // 2
_WEIGHT = " weight"  # among the numbers, where no column has such a name
_MIXER = np.uint64(0x9E3779B97F4A7C15)

Keys = dict[str, np.ndarray]


def usable(spec: Specification, chunk: Chunk) -> tuple[ModelFrame, Selection]:
    """Return the rows of a chunk that the fit uses."""
    table = spec.table(chunk.frame, spec.coding.states)
    columns = spec.reads(*(x for term in spec.formula.terms for x in term.inputs))
    selection = select_rows(spec, table, () if spec.keeps_missing else columns, [], response=True)
    return ModelFrame(table, selection.kept, keeps_missing=spec.keeps_missing), selection


def inputs_of(spec: Specification, data: ModelFrame) -> dict[str, Value]:
    """Return the value of each expression that a term reads."""
    return {
        x: data.factor(x) if x in term.grouping else data.value(x)
        for term in spec.formula.terms
        for x in term.inputs
    }


def hashed(values: np.ndarray | Factor) -> np.ndarray:
    """Return a hash of each number or level name, however a partition stores or codes them."""
    if isinstance(values, Factor):
        return pd.util.hash_array(np.array([*values.levels, ""], dtype=object))[values.codes]
    return pd.util.hash_array(np.where(np.isnan(values), np.nan, values + 0.0))


def _combined(hashes: list[np.ndarray]) -> np.ndarray:
    return pd.util.hash_array(reduce(lambda a, b: a * _MIXER + b, hashes, np.array([_MIXER])))


def contents(data: ModelFrame) -> np.ndarray:
    """Return a hash of the content of each row that is used."""
    return _combined([hashed(data.select(data.table.column(n))) for n in data.table.schema])


def keys_of(spec: Specification, data: ModelFrame, selection: Selection) -> tuple[Keys, Keys]:
    """Return the factors whose every level the subsample needs, and the numeric variables.

    The subsample includes the extremes of those variables.
    """
    values = {name: data.select(data.table.column(name)) for name in spec.schema}
    for x, value in inputs_of(spec, data).items():
        values |= {display(x): value} if isinstance(value, Factor | np.ndarray) else {}
    groups = {name: hashed(v) for name, v in values.items() if isinstance(v, Factor)}
    numbers = {name: v.astype(float) for name, v in values.items() if not isinstance(v, Factor)}
    for term in spec.formula.terms if spec.keeps_missing else ():
        _add_patterns(term, data, groups, numbers)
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


def _add_patterns(term: TermSpec, data: ModelFrame, groups: Keys, numbers: Keys) -> None:
    """Add the keys by which the subsample has each pattern of missing values in a term's columns.

    A few rows give a pattern its coefficient. A smooth term of several variables also learns a
    basis from each pattern, and so needs a sample of it with its extremes.
    """
    if not (names := data.table.reads(*term.inputs)):
        return
    missing = [data.select(data.table.missing([name])) for name in names]
    numbers[f" gaps in {names}"] = pattern = 2.0 ** np.arange(len(names)) @ np.array(missing)
    if term.traits.reads == "indicators" and len(term.inputs) > 1:
        levels = [groups[display(x)] for x in term.grouping]
        groups[f"the missing values of {term.label}"] = _combined([hashed(pattern), *levels])
        for x in (display(x) for x in term.arguments if display(x) in numbers):
            for complete in True, False:
                inside = (pattern == 0) == complete
                numbers[f" {x} {complete} {names}"] = np.where(inside, numbers[x], np.nan)


def _extremes(values: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return three sets of positions at the two ends of the finite values.

    They are the outermost rows, those of them that tie with no row outside that set, and the first
    rows with each of the outermost distinct values: enough to show a code for missing values.
    """
    ordered = np.sort(values[finite := np.isfinite(values)])
    if len(ordered) <= TAIL:
        return (np.flatnonzero(finite),) * 3
    distinct = ordered[np.append(True, ordered[1:] != ordered[:-1])]
    low, high = ordered[[TAIL, -TAIL - 1]]
    below, above = max(low, distinct[:TAIL][-1]), min(high, distinct[-TAIL:][0])
    outer = np.flatnonzero(finite & ((values <= below) | (values >= above)))
    ranks = _ranks_within(pd.factorize(values := values[outer])[0])
    sure, bounding = (values < low) | (values > high), (values == low) | (values == high)
    return outer[sure | bounding & (ranks <= TAIL)], outer[sure], outer[ranks < REPEATED]


def _ranks_within(codes: np.ndarray) -> np.ndarray:
    """Return how many earlier rows have each row's code."""
    # Short integers are sorted by radix, in linear time.
    order = np.argsort(codes.astype(np.min_scalar_type(codes.max(initial=0))), kind="stable")
    counts, ranks = np.bincount(codes), np.empty(len(codes), dtype=int)
    ranks[order] = np.arange(len(codes)) - np.repeat(counts.cumsum() - counts, counts)
    return ranks


@dataclass(frozen=True)
class Subsample:
    """The subsample of some partitions: distinct rows in order of priority, with their counts.

    A row that belongs in the subsample of all partitions belongs in that of each partition, so its
    count is exact. Rows whose hash is ``wanted`` are kept too.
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
    ) -> tuple["Subsample", "Subsample"]:
        """Return the chunk's subsample, and all its distinct rows, the latter as positions only."""
        every = cls(pd.DataFrame({0: kept}), hashes, np.ones(len(kept)), *keys, wanted)._distinct()
        some = every._thinned()
        return replace(some, rows=chunk.rows(some.rows[0].to_numpy())), every

    def __add__(self, other: "Subsample") -> "Subsample":
        def both(a: Keys, b: Keys) -> Keys:
            return {name: np.append(a[name], b[name]) for name in a}

        by_row = np.append(self.hashes, other.hashes), np.append(self.counts, other.counts)
        keys = both(self.groups, other.groups), both(self.numbers, other.numbers)
        return (
            Subsample(joined(self.rows, other.rows), *by_row, *keys, self.wanted)
            ._distinct()
            ._thinned()
        )

    @property
    def weights(self) -> np.ndarray:
        """The total weight of the copies of each row."""
        return self.counts * self.numbers.get(_WEIGHT, 1.0)

    @property
    def _priorities(self) -> np.ndarray:
        return self.hashes / 2.0**64 / self.numbers.get(_WEIGHT, 1.0)

    def take(self, chosen: np.ndarray) -> "Subsample":
        keys = ({k: v[chosen] for k, v in each.items()} for each in (self.groups, self.numbers))
        rows = self.rows.iloc[chosen].reset_index(drop=True)
        return Subsample(rows, self.hashes[chosen], self.counts[chosen], *keys, self.wanted)  # type: ignore[call-arg, arg-type]

    def _distinct(self) -> "Subsample":
        hashes = self.hashes[order := np.argsort(self.hashes)]
        starts = np.flatnonzero(np.append(True, hashes[1:] != hashes[:-1]))
        first, counts = order[starts], np.add.reduceat(self.counts[order], starts)
        ranked = np.argsort(self._priorities[first], kind="stable")
        return replace(self.take(first[ranked]), counts=counts[ranked])

    def _ranks(self) -> Iterator[tuple[np.ndarray, np.ndarray, int]]:
        """Yield for each factor the rows' levels, their ranks, and the number drawn per level."""
        if self.groups:
            yield np.zeros(len(self.hashes), dtype=int), np.arange(len(self.hashes)), SUBSAMPLE_ROWS
        for name, labels in self.groups.items():
            codes, levels = pd.factorize(labels)
            if len(levels) > 2 * limits.MAX_COEFFICIENTS:
                limits.check_coefficients(len(levels), f"{name} (at least {len(levels):,} levels)")
            yield codes, _ranks_within(codes), max(SUBSAMPLE_ROWS // (2 * len(levels)), LEVEL_ROWS)

    def _tails(self) -> np.ndarray:
        """Return the three sets of `_extremes` as masks, over all variables."""
        found = np.zeros((3, len(self.hashes)), dtype=bool)
        for values in self.numbers.values():
            for mask, positions in zip(found, _extremes(values), strict=True):
                mask[positions] = True
        return found

    def _thinned(self) -> "Subsample":
        """Return the drawn rows, and each level's next row, which gives its sampling rate."""
        kept = self._tails().any(0) | np.isin(self.hashes, self.wanted)
        for _, ranks, drawn in self._ranks():
            kept |= ranks <= drawn
        return self.take(np.flatnonzero(kept))

    def expansions(self, heavy: float) -> np.ndarray:
        """Return how many rows each one represents, which is 0 if it is not drawn.

        A row whose copies weigh more than ``heavy`` represents only those copies.
        """
        _, taken, telling = self._tails()
        chance, sizes = taken.astype(float), self.numbers.get(_WEIGHT, 1.0)
        for codes, ranks, drawn in self._ranks():
            rates = np.full(codes.max() + 1, np.inf)
            rates[codes[ranks == drawn]] = self._priorities[ranks == drawn]
            chance = np.maximum(chance, np.minimum(rates[codes] * sizes, 1))
            taken |= ranks < drawn
        each = np.where(taken, 1 / chance, telling * (1 - chance))
        return self.counts * np.where(self.weights > heavy, 1.0, each)
