"""What a smooth term is for the rows that lack one of its variables."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import compress
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from drift_formula.data.dataset import Dataset
from drift_formula.engine.design.matrix import Columns
from drift_formula.engine.device import REAL, real, whole
from drift_formula.exceptions import DataError
from drift_formula.formula.spec import TermSpec
from drift_formula.storage.forms import KNOWN, Derived, Fields, plain
from drift_formula.terms import spline
from drift_formula.terms.saved_terms import MISSING_KIND, SMOOTH
from drift_formula.terms.smooth import Smooth
from drift_formula.terms.term import Block, Setting, Term

_SIDE_K = 8  # that of a surface's own margins


@dataclass(frozen=True)
class MissingLevel(Term):
    """For the rows that lack just these of a term's ``numbers``: a level, and a ``curve`` along
    any argument that is left. A factor ``by`` has so many ``levels``, and a numeric one a ``size``.

    Like the rest of the term the level is shrunk, towards the term's mean. So it stays finite for
    one row, and where several columns are missing together their terms share the effect.
    """

    saved_as: ClassVar[str] = MISSING_KIND
    label: str
    numbers: tuple[str, ...]
    lacking: tuple[str, ...]
    by: str | None
    levels: int
    size: float | None
    spec: TermSpec
    curve: Smooth | None = None

    @property
    def penalties(self) -> Tensor:
        own = torch.ones(1, self.levels, dtype=REAL)
        return own if self.curve is None else torch.block_diag(own, self.curve.penalties)

    def inside(self, rows: Dataset) -> np.ndarray:
        return (_gaps(self.numbers, rows) == np.isin(self.numbers, self.lacking)).all(1)

    def columns(self, rows: Dataset) -> Columns:
        inside = self.inside(rows)
        codes = np.where(inside, 0, -1)
        if self.by is not None and self.size is None:
            codes = np.where(inside, rows.factor(self.by).codes, -1)
        if self.curve is None and self.size is None:
            return Columns.dummies(whole(codes), self.levels)
        some = rows.take(np.flatnonzero(inside))
        table = Columns.dummies(whole(codes[inside]), self.levels).dense()
        if self.curve is not None:
            table = torch.cat([table, self.curve.columns(some).dense()], 1)
        if self.size is not None:
            table *= real(some.numbers(str(self.by)) / self.size)[:, None]
        index = np.where(inside, np.cumsum(inside) - 1, len(some))
        return Columns.of(torch.cat([table, table.new_zeros(1, self.width)]), whole(index))


def _gaps(numbers: tuple[str, ...], rows: Dataset) -> np.ndarray:
    return np.column_stack([np.isnan(rows.numbers(name)) for name in numbers])


def _side(spec: TermSpec, lacking: tuple[str, ...]) -> TermSpec:
    """The term of the arguments that are left."""
    left = [name not in lacking for name in spec.arguments]
    period = spec.period and tuple(compress(spec.period, left))
    arguments = tuple(compress(spec.arguments, left))
    return TermSpec(spec.label, spec.kind, arguments, period=period, k=(_SIDE_K,))


def with_gaps(
    learn: Callable[[TermSpec, Setting], list[Block]], spec: TermSpec, setting: Setting
) -> list[Block]:
    """A smooth term, learnt from the rows that have its numbers, and levels for the others."""
    rows, numbers = setting.rows, tuple(x for x in spec.expressions if x not in spec.grouping)
    gaps = _gaps(numbers, rows)
    if (whole_rows := np.asarray(~gaps.any(1))).all():
        return learn(spec, setting)
    if not whole_rows.any():
        raise DataError(f"No row has all the variables of {spec.label}.")
    blocks = learn(spec, replace(setting, rows=rows.take(np.flatnonzero(whole_rows))))
    patterns = (tuple(compress(numbers, each)) for each in np.unique(gaps[~whole_rows], axis=0))
    levels = _levels(spec, setting, numbers, patterns)
    return [*(_on_all_rows(block, whole_rows) for block in blocks), *(t.on(rows) for t in levels)]


def _on_all_rows(block: Block, present: np.ndarray) -> Block:
    """The other rows point past the last bin, as those of another level of ``by`` do."""
    term, bins = block.term, block.bins
    assert isinstance(term, Smooth) and bins is not None
    index = torch.full((len(present),), len(bins.weights))
    own = torch.arange(len(bins.weights)) if bins.index is None else bins.index
    index[torch.from_numpy(present)] = own
    return term.on_bins(replace(bins, index=index))


def _levels(
    spec: TermSpec, setting: Setting, numbers: tuple[str, ...], patterns: Iterator[tuple[str, ...]]
) -> Iterator[MissingLevel]:
    for lacking in patterns:
        by, side = None if spec.by in lacking else spec.by, _side(spec, lacking)
        count = len(setting.rows.factor(by).levels) if by and by not in numbers else 1
        term = MissingLevel(spec.label, numbers, lacking, by, count, None, side)
        some = setting.rows.take(np.flatnonzero(term.inside(setting.rows)))
        if by in numbers:
            term = replace(term, size=float(np.abs(some.numbers(by)).mean()) or 1.0)
        if len(side.arguments) == 1 and len(np.unique(some.numbers(*side.arguments))) > 1:
            alone = replace(setting, rows=some, straight=frozenset(), curved=frozenset())
            curve = spline.learn(side, alone)[0].term
            assert isinstance(curve, Smooth)
            term = replace(term, curve=replace(curve, shrink_lines=True))
        yield term


SAVED = Fields(
    MissingLevel,
    label=KNOWN,
    **plain("numbers", "lacking", "by", "levels", "size"),
    spec=Derived(lambda known: _side(known["spec"], known["lacking"])),
    curve=SMOOTH,
)
