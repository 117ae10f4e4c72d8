"""The training distribution of each term's covariates, from which its effect can be plotted.

Of a numeric column only the minimum and the maximum are kept exactly. The rest is binned.
"""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import pandas as pd

from drift_formula.data import Encoder, Factor, Sample
from drift_formula.engine.design.layout import full_label, written_part
from drift_formula.formula.expressions import combined, display, factor_source
from drift_formula.formula.spec import TermSpec
from drift_formula.formula.term_kinds import LINEAR, TermKind, kind_named
from drift_formula.limits import MAX_COEFFICIENTS
from drift_formula.terms.predictor import Predictor

CURVE_POINTS = 200
# Every second bin of a rug is centred on a cell of a mask.
MASK_CELLS = 64
_RUG_BINS = 2 * MASK_CELLS - 1
_LARGEST_GRID = 300_000  # cells in a mask that has a continuous column, which bounds a file's size
# The most combinations of levels in a mask, which is enough for any re(a/b).
_MOST_COMBINATIONS = MAX_COEFFICIENTS**2 // 4
_LOG = "log(2|10)?"


@dataclass(frozen=True)
class ColumnView:
    """The training distribution of one column. Dates and durations are in days.

    Attributes
    ----------
    values : ndarray
        For a factor, the indices of its levels in the encoder. For a number that is used as a
        factor or has only two values, its distinct values. Otherwise its minimum and maximum.
    shares : ndarray
        The share of the training weight at each of the `nodes`.
    continuous : bool
        Whether the nodes are evenly spaced between the minimum and the maximum.
    logarithmic : bool
        Whether that spacing is on the log scale, because the term takes the column's log.
    """

    name: str
    values: np.ndarray
    shares: np.ndarray
    continuous: bool = False
    logarithmic: bool = False

    def nodes(self, count: int = _RUG_BINS) -> np.ndarray:
        """Return the distinct values, or this many points over the range."""
        if not self.continuous:
            return self.values
        low, high = self.values
        return (np.geomspace if self.logarithmic else np.linspace)(low, high, count)

    def tally(self, values: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the total weight at each node, and the cell of a mask for each value."""
        if self.continuous:
            start, end = np.log(self.values) if self.logarithmic else self.values
            fraction = ((np.log(values) if self.logarithmic else values) - start) / (end - start)
            bins = (fraction * (_RUG_BINS - 1) + 0.5).astype(np.int32)
        else:
            bins = pd.Index(self.values).get_indexer(pd.Index(values))  # type: ignore[assignment]
        totals = np.bincount(bins, weights, len(self.nodes()))
        return totals, (bins + 1) // 2 if self.continuous else bins

    def typical(self) -> np.ndarray:
        """Return the median node, or the most common value, in an array of length one."""
        middle = np.searchsorted(np.cumsum(self.shares), 0.5)
        return self.nodes()[[middle if self.continuous else self.shares.argmax()]]

    def restore(self, encoder: Encoder, values: np.ndarray) -> pd.Series:
        """Return these values with the type in which a user would give them."""
        return encoder.restore(self.name, values)


@dataclass(frozen=True)
class TermView:
    """The training distribution of a term's columns.

    Attributes
    ----------
    label, part, kind : str
        The term's name in results, its parameter, and its row in the table of terms.
    columns : tuple of ColumnView
        Its columns, with the continuous ones first.
    mask : ndarray, optional
        Marks the cells that held a training row, with an axis for each column. It is None if there
        are too many columns to cross or the term is not drawn on a grid. Each column is then varied
        in turn, with the others at a typical value.
    coefficient : TermView, optional
        For a term with a numeric ``by=``, the view of that number's varying coefficient. Its ``by``
        is the number, and its columns leave the number out.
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
    def by_lag(self) -> bool:
        """Whether the effect is a coefficient for each lag, and not a function of the columns."""
        return self.traits.view == "steps"

    @property
    def continuous(self) -> tuple[ColumnView, ...]:
        return tuple(column for column in self.columns if column.continuous)

    def measured_in(self, scale: str) -> str:
        """Return the units of the term's plot, given those of its linear predictor."""
        by = self.coefficient.by if self.coefficient else None
        return f"{scale}, per unit of {display(by)}" if by else scale

    def wants_reference(self, effect: pd.DataFrame) -> bool:
        """Return whether this is a centred effect of two values, best shown as a contrast."""
        two = (
            len(self.columns) == 1 and len(effect) == 2 and not (self.traits.random or self.by_lag)
        )
        return two and bool((effect["lower"] < effect["upper"]).all())

    def masks(self) -> list[np.ndarray]:
        """Return the mask of each combination of levels that occurred, in the order of `grid`."""
        assert self.mask is not None
        sheets = self.mask.T.reshape(-1, *self.mask.shape[: len(self.continuous)])
        return [sheet.T for sheet in sheets if sheet.any()]

    def grid(self, encoder: Encoder) -> pd.DataFrame:
        """Return points over the training range, for each combination of levels that occurred.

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
        """Return points along one column's range, with the others at a typical value."""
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
    """Return the other terms of the same parameter that use no columns but this term's."""
    names = {column.name for column in view.columns}
    return [
        other
        for other in views.values()
        if other is not view and other.part == view.part and not other.by_lag
        if other.columns and names.issuperset(column.name for column in other.columns)
    ]


def within_rows(mask: np.ndarray) -> np.ndarray:
    """Mark the points of a curve that lie between the first and the last occupied cell."""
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
        fitted = (
            t for p, x in (predictors or {}).items() if written_part(p) == part for t in x.terms
        )
        written = encoder.parts[part].with_selected(term.label for term in fitted)
        terms = {spec.label: spec for spec in written.terms}
        for spec in (terms[label] for label in written.labels):
            # No grid of points could run through the values of an array, or of several lags.
            arrays = spec.lag_inputs or any(map(encoder.array_column, spec.arguments))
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
            of_arguments = [
                pair for pair in described if pair[0].name in encoder.reads(*spec.arguments)
            ]
            view = replace(view, by=None, coefficient=_view(label, part, spec, of_arguments))
        views[label] = view
    return views


def _view(
    label: str, part: str, spec: TermSpec, described: list[tuple[ColumnView, np.ndarray]]
) -> TermView:
    mask = occupied_cells(described) if spec.traits.view == "grid" else None
    return TermView(label, part, spec.kind, tuple(column for column, _ in described), spec.by, mask)


def _calls(function: str, name: str, label: str) -> bool:
    """Return whether the term applies the function directly to the column."""
    return bool(re.search(rf"\b{function}\(`?{re.escape(name)}`?[,)]", label))


def describe_column(
    sample: Sample, name: str, as_factor: bool = False, logged: bool = False
) -> tuple[ColumnView, np.ndarray]:
    """Return a column's view, and each row's cell in a mask, or -1 if its value is missing."""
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
    """Return the order that ``C(name, levels=)`` gives these levels, or else their own."""
    levels = tuple(encoder.schema[name].levels[code] for code in codes)
    for expression, coding in encoder.factors.items():
        reordered = coding.levels != levels and {*coding.levels} >= {*levels}
        if reordered and factor_source(expression).strip("`") == name:
            return np.argsort(pd.Index(coding.levels).get_indexer(pd.Index(levels)))
    return np.arange(len(codes))


def tally_column(sample: Sample, view: ColumnView) -> tuple[np.ndarray, np.ndarray]:
    """Return `ColumnView.tally` for some of the rows that the view describes."""
    return _placed(view, *_present(sample, view.name))


def _present(sample: Sample, name: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return a column's values and weights in the rows that have a value, and a mask of those."""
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
    """Return a term's mask from each column's view and cells, or None if it would be too large."""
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


def missing_value_grids(
    view: TermView, encoder: Encoder
) -> Iterator[tuple[TermView, pd.DataFrame]]:
    """Yield for each column with missing values the view of the others, and points that lack it."""
    for axis, column in enumerate(view.columns if view.mask is not None else ()):
        if column.name in encoder.incomplete and view.mask is not None:
            others = tuple(other for other in view.columns if other is not column)
            label = f"{view.label}: {column.name} missing"
            rest = replace(view, label=label, columns=others, mask=np.asarray(view.mask.any(axis)))
            grid = rest.grid(encoder) if others else pd.DataFrame(index=range(1))
            typical = column.restore(encoder, column.typical().repeat(len(grid)))
            yield rest, grid.assign(**{column.name: typical.mask(typical.notna())})


def grid_with_gaps(view: TermView, encoder: Encoder) -> pd.DataFrame:
    """Return the view's grid, followed by the points at which a value is missing."""
    gaps = (grid for _, grid in missing_value_grids(view, encoder))
    return pd.concat([view.grid(encoder), *gaps], ignore_index=True)


# The side of a block in cells, which is about the smallest margin that a plot leaves around a row.
_BLOCK = 4


def in_blocks(mask: np.ndarray) -> np.ndarray:
    """Return a surface's mask with only the middle cell of each occupied block marked.

    That is what its plot shows, and all that a file without the rows keeps. The first two axes are
    those of the surface.
    """
    count, middle = len(mask) // _BLOCK, slice(_BLOCK // 2, None, _BLOCK)
    found = np.zeros_like(mask)
    found[middle, middle] = mask.reshape(count, _BLOCK, count, _BLOCK, *mask.shape[2:]).any((1, 3))
    return found
