"""Where the training rows lay, term by term: enough to draw an effect once the rows are gone.

Of a numeric column only the two ends of its range are kept exactly. All else is binned.
"""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import pandas as pd

from drift_formula.data import Encoder, Factor, Sample
from drift_formula.engine.design.layout import full_label
from drift_formula.formula.expressions import combined, display, factor_source
from drift_formula.formula.spec import TermSpec
from drift_formula.formula.term_kinds import LINEAR, TermKind, kind_named
from drift_formula.limits import MAX_COEFFICIENTS
from drift_formula.terms.predictor import Predictor

CURVE_POINTS = 200
# Every second bin of a rug is centred on a cell of a mask.
MASK_CELLS = 64
_RUG_BINS = 2 * MASK_CELLS - 1
_LARGEST_GRID = 300_000
_MOST_COMBINATIONS = MAX_COEFFICIENTS**2 // 4  # of levels alone: those of any re(a/b)
_LOG = "log(2|10)?"


@dataclass(frozen=True)
class ColumnView:
    """One raw column, with the share of the training weight at each of its ``nodes``.

    The ``values`` of a factor are positions in the encoder's levels. A number that is used as a
    factor, or is one of only two, has its distinct ``values``. Any other is ``continuous``: its
    ``values`` are the ends of its range, and its nodes are evenly spaced between them, on the log
    scale if the term takes its log. Dates and durations are in days.
    """

    name: str
    values: np.ndarray
    shares: np.ndarray
    continuous: bool = False
    logarithmic: bool = False

    def nodes(self, count: int = _RUG_BINS) -> np.ndarray:
        """The distinct values, or this many points across the range."""
        if not self.continuous:
            return self.values
        low, high = self.values
        return (np.geomspace if self.logarithmic else np.linspace)(low, high, count)

    def tally(self, values: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The weight at each node, and the cell of a mask in which each of these values lies."""
        if self.continuous:
            start, end = np.log(self.values) if self.logarithmic else self.values
            fraction = ((np.log(values) if self.logarithmic else values) - start) / (end - start)
            bins = (fraction * (_RUG_BINS - 1) + 0.5).astype(np.int32)
        else:
            bins = pd.Index(self.values).get_indexer(pd.Index(values))  # type: ignore[assignment]
        totals = np.bincount(bins, weights, len(self.nodes()))
        return totals, (bins + 1) // 2 if self.continuous else bins

    def typical(self) -> np.ndarray:
        """The median node, or the commonest value, in an array of one."""
        middle = np.searchsorted(np.cumsum(self.shares), 0.5)
        return self.nodes()[[middle if self.continuous else self.shares.argmax()]]

    def restore(self, encoder: Encoder, values: np.ndarray) -> pd.Series:
        """These values as the user would give them."""
        return encoder.restore(self.name, values)


@dataclass(frozen=True)
class TermView:
    """A term's raw columns, continuous ones first.

    ``label`` is the term's name in results, and ``kind`` names its row in the table of terms.
    ``mask`` has an axis per column and says which cells held a row. It is None where the columns
    are too many to cross or the view is no grid; a profile then varies each in turn, with the
    others held at a typical value. A term with a numeric ``by=`` has a view of its ``coefficient``,
    whose ``by`` is that number and which lacks its columns.
    """

    label: str
    part: str
    kind: str
    columns: tuple[ColumnView, ...]
    by: str | None
    mask: np.ndarray | None
    coefficient: "TermView | None" = None

    @property
    def traits(self) -> TermKind:
        return kind_named(self.kind)

    @property
    def stepwise(self) -> bool:
        """Whether the effect is a coefficient for each lag, and no function of the columns."""
        return self.traits.view == "steps"

    @property
    def continuous(self) -> tuple[ColumnView, ...]:
        return tuple(column for column in self.columns if column.continuous)

    def measured_in(self, scale: str) -> str:
        """What the plot of a term shows, where its part is measured in this scale."""
        by = self.coefficient.by if self.coefficient else None
        return f"{scale}, per unit of {display(by)}" if by else scale

    def wants_reference(self, effect: pd.DataFrame) -> bool:
        """Whether this is a centred effect of two values, which reads better as their contrast."""
        two = (
            len(self.columns) == 1
            and len(effect) == 2
            and not (self.traits.random or self.stepwise)
        )
        return two and bool((effect["lower"] < effect["upper"]).all())

    def masks(self) -> list[np.ndarray]:
        """The cells that held rows, for each combination of levels in the order of `grid`."""
        assert self.mask is not None
        sheets = self.mask.T.reshape(-1, *self.mask.shape[: len(self.continuous)])
        return [sheet.T for sheet in sheets if sheet.any()]

    def grid(self, encoder: Encoder) -> pd.DataFrame:
        """Points across the training range, for each combination of levels that occurred.

        The first column varies fastest, and the levels slowest.
        """
        if self.mask is None:
            profiles = [self.profile(encoder, column) for column in self.columns]
            return pd.concat(profiles, ignore_index=True)
        dimensions = len(self.continuous)
        count = CURVE_POINTS if dimensions == 1 else MASK_CELLS
        occurred = self.mask.any(axis=tuple(range(dimensions)), keepdims=True)
        shape = (count,) * dimensions + self.mask.shape[dimensions:]
        positions = np.nonzero(np.broadcast_to(occurred, shape).T)[::-1]
        return pd.DataFrame(
            {
                column.name: column.restore(encoder, column.nodes(count)[position])
                for column, position in zip(self.columns, positions, strict=True)
            }
        )

    def profile(self, encoder: Encoder, along: ColumnView) -> pd.DataFrame:
        """One column across its range, and the others at a typical value."""
        nodes = along.nodes(CURVE_POINTS)
        return pd.DataFrame(
            {
                column.name: column.restore(
                    encoder, nodes if column is along else column.typical().repeat(len(nodes))
                )
                for column in self.columns
            }
        )


def marginal_to(views: Mapping[str, TermView], view: TermView) -> list[TermView]:
    """The other terms of a term's part that read no columns but its own."""
    names = {column.name for column in view.columns}
    return [
        other
        for other in views.values()
        if other is not view and other.part == view.part and not other.stepwise
        if other.columns and names.issuperset(column.name for column in other.columns)
    ]


def within_rows(mask: np.ndarray) -> np.ndarray:
    """Which points of a curve lie between the first and the last cell that held a row."""
    cell, held = np.rint(np.linspace(0, MASK_CELLS - 1, CURVE_POINTS)), np.flatnonzero(mask)
    return (held[0] <= cell) & (cell <= held[-1])


def viewed_terms(
    encoder: Encoder, predictors: Mapping[str, Predictor] | None = None
) -> dict[str, tuple[str, TermSpec]]:
    """Return the part and specification of each term that has an effect to show, by its label.

    The terms are in the formula's order. The fitted ``predictors`` add those that a search found.
    """
    found = {}
    for part in encoder.parts:
        fitted = () if predictors is None else predictors[part].terms
        written = encoder.parts[part].with_found(term.label for term in fitted)
        terms = {spec.label: spec for spec in written.terms}
        for spec in (terms[label] for label in written.labels):
            # No grid of points could run through the values of an array.
            arrays = any(map(encoder.array_column, spec.arguments))
            if spec.traits.view is not None and not spec.slopes and not arrays:
                found[full_label(part, spec.label)] = part, spec
    return found


def describe_terms(
    sample: Sample, predictors: Mapping[str, Predictor] | None = None
) -> dict[str, TermView]:
    """Return a view of each of the `viewed_terms`."""
    encoder = sample.encoder

    @cache
    def binned(name: str, as_factor: bool, logged: bool) -> tuple[ColumnView, np.ndarray]:
        return describe_column(sample, name, as_factor, logged)

    views = {}
    for label, (part, spec) in viewed_terms(encoder, predictors).items():
        factors = {
            name.strip("`")
            for expression in spec.expressions
            for name in combined(expression)
            if spec.traits is not LINEAR
            and isinstance(sample.rows.variables.get(expression), Factor)
        }
        described = [
            binned(name, name in factors or _calls("C", name, label), _calls(_LOG, name, label))
            for name in encoder.columns(part, spec.label)
        ]
        described.sort(key=lambda pair: not pair[0].continuous)
        view = _view(label, part, spec, described)
        if spec.numeric_by:
            own = [pair for pair in described if pair[0].name in encoder.reads(*spec.arguments)]
            view = replace(view, by=None, coefficient=_view(label, part, spec, own))
        views[label] = view
    return views


def _view(
    label: str, part: str, spec: TermSpec, described: list[tuple[ColumnView, np.ndarray]]
) -> TermView:
    mask = occupied_cells(described) if spec.traits.view == "grid" else None
    return TermView(label, part, spec.kind, tuple(column for column, _ in described), spec.by, mask)


def _calls(function: str, name: str, label: str) -> bool:
    """Whether the term applies the function to the bare column."""
    return bool(re.search(rf"\b{function}\(`?{re.escape(name)}`?[,)]", label))


def describe_column(
    sample: Sample, name: str, as_factor: bool = False, logged: bool = False
) -> tuple[ColumnView, np.ndarray]:
    """A raw column's view, and the cell of a mask in which each kept row lies: -1 if missing."""
    values, _, _ = found = _present(sample, name)
    low, high = (values.min(), values.max()) if len(values) else (0, 0)
    coded = sample.encoder.column_kind(name) == "factor"
    continuous = not (coded or as_factor) and bool(((low < values) & (values < high)).any())
    logged = continuous and logged and bool(0 < 10 * low < high)
    distinct = np.array([low, high], dtype=float) if continuous else np.sort(pd.unique(values))
    if coded:
        distinct = distinct[_listed_order(sample.encoder, name, distinct)]
    view = ColumnView(name, distinct, np.zeros(0), continuous, logged)
    totals, cells = _placed(view, *found)
    return replace(view, shares=(totals / totals.sum()).astype(np.float32)), cells


def _listed_order(encoder: Encoder, name: str, codes: np.ndarray) -> np.ndarray:
    """The order that ``C(name, levels=)`` gives to these levels, or else their own."""
    levels = tuple(encoder.schema[name].levels[code] for code in codes)
    for expression, coding in encoder.factors.items():
        reordered = coding.levels != levels and {*coding.levels} >= {*levels}
        if reordered and factor_source(expression).strip("`") == name:
            return np.argsort(pd.Index(coding.levels).get_indexer(pd.Index(levels)))
    return np.arange(len(codes))


def tally_column(sample: Sample, view: ColumnView) -> tuple[np.ndarray, np.ndarray]:
    """`ColumnView.tally` of some of the rows that the view describes."""
    return _placed(view, *_present(sample, view.name))


def _present(sample: Sample, name: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A column's values and weights on the kept rows that have it, and which those are."""
    column = sample.encoder.column_values(sample.frame, name)
    values, weights = column.codes if isinstance(column, Factor) else column, sample.rows.weights
    if len(sample.rows) < len(values):
        values = values[sample.rows.kept]
    # A term such as I(np.isnan(x)) keeps rows in which its raw column is missing.
    present = values >= 0 if isinstance(column, Factor) else np.isfinite(values)
    if not present.all():
        values, weights = values[present], weights[present]
    return values, weights, present


def _placed(
    view: ColumnView, values: np.ndarray, weights: np.ndarray, present: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    cells = np.full(len(present), -1, dtype=np.int32)
    totals, cells[present] = view.tally(values, weights)
    return totals, cells


def occupied_cells(described: list[tuple[ColumnView, np.ndarray]]) -> np.ndarray | None:
    """A term's mask, from each column's view and cells."""
    columns = [column for column, _ in described]
    shape = [MASK_CELLS if column.continuous else len(column.values) for column in columns]
    continuous = sum(column.continuous for column in columns)
    most = _LARGEST_GRID if continuous else _MOST_COMBINATIONS
    if not columns or continuous > 2 or (len(columns) > 1 and math.prod(shape) > most):
        return None
    # One spare cell on each axis takes the -1 of a missing value.
    mask = np.zeros([size + 1 for size in shape], dtype=bool)
    mask[tuple(cells for _, cells in described)] = True
    return mask[tuple(slice(size) for size in shape)].copy()


def gap_grids(view: TermView, encoder: Encoder) -> Iterator[tuple[TermView, pd.DataFrame]]:
    """For each column that training rows lacked: the view of the others, and its points."""
    for axis, column in enumerate(view.columns if view.mask is not None else ()):
        if column.name in encoder.incomplete and view.mask is not None:
            others = tuple(other for other in view.columns if other is not column)
            label = f"{view.label}: {column.name} missing"
            rest = replace(view, label=label, columns=others, mask=np.asarray(view.mask.any(axis)))
            grid = rest.grid(encoder) if others else pd.DataFrame(index=range(1))
            typical = column.restore(encoder, column.typical().repeat(len(grid)))
            yield rest, grid.assign(**{column.name: typical.mask(typical.notna())})


def grid_with_gaps(view: TermView, encoder: Encoder) -> pd.DataFrame:
    """The view's grid, and after it the points at which a value is missing."""
    gaps = (grid for _, grid in gap_grids(view, encoder))
    return pd.concat([view.grid(encoder), *gaps], ignore_index=True)


_BLOCK = 4  # cells along each side, about the least margin that a plot leaves around a row


def in_blocks(mask: np.ndarray) -> np.ndarray:
    """A mask that marks the middle cell of each block in which this one marks any.

    The first two axes are those of the surface.
    """
    count, middle = len(mask) // _BLOCK, slice(_BLOCK // 2, None, _BLOCK)
    found = np.zeros_like(mask)
    found[middle, middle] = mask.reshape(count, _BLOCK, count, _BLOCK, *mask.shape[2:]).any((1, 3))
    return found
