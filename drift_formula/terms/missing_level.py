"""The effect of a smooth term for observations in which some of its covariates are missing."""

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
from drift_formula.terms.term import Block, Term, TermContext

_REDUCED_K = 8  # the default basis size of a margin of te()


@dataclass(frozen=True)
class MissingLevel(Term):
    """A constant, and possibly a curve, for one pattern of missing covariates.

    Like the rest of the term, the constant is shrunk towards the term's mean. So it is finite even
    for one observation, and terms whose covariates are missing together share the effect.

    Attributes
    ----------
    numbers, lacking
        The term's numeric covariates, and those that are missing in this pattern.
    levels, size
        The number of levels of a factor ``by``, and the scale of a numeric one.
    spec, curve
        The term of the remaining covariate, and its curve, if one remains.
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
        ridge = torch.ones(1, self.levels, dtype=REAL)
        return ridge if self.curve is None else torch.block_diag(ridge, self.curve.penalties)

    def inside(self, rows: Dataset) -> np.ndarray:
        """Return a mask of the observations that have this pattern."""
        return (_missing(self.numbers, rows) == np.isin(self.numbers, self.lacking)).all(1)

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


def _missing(numbers: tuple[str, ...], rows: Dataset) -> np.ndarray:
    return np.column_stack([np.isnan(rows.numbers(name)) for name in numbers])


def _reduced_spec(spec: TermSpec, lacking: tuple[str, ...]) -> TermSpec:
    """Return the specification of the term without its missing arguments."""
    left = [name not in lacking for name in spec.arguments]
    period = spec.period and tuple(compress(spec.period, left))
    arguments = tuple(compress(spec.arguments, left))
    return TermSpec(spec.label, spec.kind, arguments, period=period, k=(_REDUCED_K,))


def learn_with_missing(
    learn: Callable[[TermSpec, TermContext], list[Block]], spec: TermSpec, setting: TermContext
) -> list[Block]:
    """Return a smooth term learnt from the complete cases, and a `MissingLevel` per pattern."""
    rows, numbers = setting.rows, tuple(x for x in spec.expressions if x not in spec.grouping)
    missing = _missing(numbers, rows)
    if (complete := np.asarray(~missing.any(1))).all():
        return learn(spec, setting)
    if not complete.any():
        raise DataError(f"No row has all the variables of {spec.label}.")
    blocks = learn(spec, replace(setting, rows=rows.take(np.flatnonzero(complete))))
    patterns = (tuple(compress(numbers, each)) for each in np.unique(missing[~complete], axis=0))
    levels = _levels(spec, setting, numbers, patterns)
    return [*(_on_all_rows(block, complete) for block in blocks), *(t.on(rows) for t in levels)]


def _on_all_rows(block: Block, present: np.ndarray) -> Block:
    """Extend a block to all observations, by pointing incomplete ones at a last bin of zeros."""
    term, bins = block.term, block.bins
    assert isinstance(term, Smooth) and bins is not None
    index = torch.full((len(present),), len(bins.weights))
    bin_index = torch.arange(len(bins.weights)) if bins.index is None else bins.index
    index[torch.from_numpy(present)] = bin_index
    return term.on_bins(replace(bins, index=index))


def _levels(
    spec: TermSpec,
    setting: TermContext,
    numbers: tuple[str, ...],
    patterns: Iterator[tuple[str, ...]],
) -> Iterator[MissingLevel]:
    for lacking in patterns:
        by, reduced = None if spec.by in lacking else spec.by, _reduced_spec(spec, lacking)
        count = len(setting.rows.factor(by).levels) if by and by not in numbers else 1
        term = MissingLevel(spec.label, numbers, lacking, by, count, None, reduced)
        some = setting.rows.take(np.flatnonzero(term.inside(setting.rows)))
        if by in numbers:
            term = replace(term, size=float(np.abs(some.numbers(by)).mean()) or 1.0)
        if len(reduced.arguments) == 1 and len(np.unique(some.numbers(*reduced.arguments))) > 1:
            alone = replace(setting, rows=some, straight=frozenset(), curved=frozenset())
            curve = spline.learn(reduced, alone)[0].term
            assert isinstance(curve, Smooth)
            term = replace(term, curve=replace(curve, shrink_lines=True))
        yield term


SAVED = Fields(
    MissingLevel,
    label=KNOWN,
    **plain("numbers", "lacking", "by", "levels", "size"),
    spec=Derived(lambda known: _reduced_spec(known["spec"], known["lacking"])),
    curve=SMOOTH,
)
