"""Smooth terms of one or two variables. Centring, overlap and ``by=`` are done here for all."""

import math
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass, fields, replace
from functools import cached_property
from itertools import product
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from drift_formula.data.dataset import Dataset
from drift_formula.engine.design.matrix import Columns
from drift_formula.engine.design.quantile_scale import (
    EXACT_ROWS,
    Bins,
    QuantileScale,
    bin_codes,
    tally,
)
from drift_formula.engine.device import REAL, real, whole
from drift_formula.exceptions import FormulaError
from drift_formula.formula.spec import SHAPES, TermSpec, term_label
from drift_formula.limits import check_coefficients
from drift_formula.terms.basis import Features, HiddenLayer, Margin
from drift_formula.terms.term import Block, Setting, Term

# By the number of variables: bins along each axis for many rows.
RESOLUTION = {1: 512, 2: 128}
POOLED_RESOLUTION = {1: 512, 2: 48}  # those over which the curve of each level is centred
BY_RESOLUTION = 64  # those of a numeric by=, in which the term is linear


@dataclass(frozen=True, kw_only=True)
class ScaledBins(Bins):
    """Bins in each of which a term is multiplied by one of the ``factors``."""

    factors: Tensor


@dataclass(frozen=True, kw_only=True)
class LevelBins(Bins):
    """The bins of one level of ``by``, and the ``pooled`` ones of all levels.

    As in mgcv, each level's curve is centred over all rows. The levels' own coefficients then
    compare them at the same values of x, and so are adjusted for it.
    """

    pooled: Bins


def with_pooled(levels: Sequence[Bins], spacings: Sequence[QuantileScale]) -> list[LevelBins]:
    """The bins of each level, beside a coarse summary of them all."""
    every = Bins(torch.cat([b.points for b in levels]), torch.cat([b.weights for b in levels]))
    pooled = every.coarser(spacings, POOLED_RESOLUTION[len(spacings)])
    return [LevelBins(each.points, each.weights, each.index, pooled=pooled) for each in levels]


def centring_bins(bins: Bins) -> Bins:
    """Those over which a term on these bins has the mean 0."""
    return bins.pooled if isinstance(bins, LevelBins) else bins


class Learnt:
    """Columns from hidden weights that were learnt from the outcome."""

    width: int

    @property
    def units(self) -> int:
        """How many of the leading columns were picked by a search whose size is known."""
        return 0

    def __call__(self, u: Tensor) -> Tensor:
        raise NotImplementedError


@dataclass(frozen=True)
class Smooth(Term):
    """Products of the margins' columns, then any learnt columns.

    ``own`` and ``lower`` have a row per product, holding its column in each margin. The ``lower``
    ones, which are the constant and what other terms cover, are regressed out with coefficients
    ``overlap``. With ``by``, the term is zero outside its ``level``, or with a ``by_size`` it is
    multiplied by that number over this size. A curve may be held to a ``shape``.
    """

    curved: ClassVar[bool] = True
    label: str
    arguments: tuple[str, ...]
    margins: tuple[Margin, ...]
    own: Tensor
    lower: Tensor
    overlap: Tensor
    shrink_lines: bool
    by: str | None = None
    level: int = 0
    learnt: Learnt | None = None
    by_size: float | None = None
    shape: str | None = None

    def roughness(self, index: Tensor) -> Tensor:
        """Of these products, a row along each variable."""
        return torch.stack([m.roughness[i] for m, i in zip(self.margins, index.T, strict=True)])

    def fixed_penalties(self) -> Tensor:
        """One for the roughness along each variable, and one for the lines."""
        shapes = self.roughness(self.own)
        lines = (shapes.sum(0, keepdim=True) == 0).to(REAL)
        return torch.cat([shapes, lines]) if self.shrink_lines else shapes

    @cached_property
    def penalties(self) -> Tensor:
        learnt = torch.ones(1, self.learnt.width if self.learnt else 0, dtype=REAL)
        stacked = torch.block_diag(self.fixed_penalties(), learnt)
        return stacked[stacked.any(1)]

    @cached_property
    def constraints(self) -> Tensor:
        margin = self.margins[0]
        if self.shape is None or len(margin.roughness) < 2:
            return super().constraints
        # The lower columns are a constant, and a line only where the shape leaves that free.
        order, sign = SHAPES[self.shape]
        rows = margin.derivative(order)[:, self.own[:, 0]]
        return sign * torch.nn.functional.normalize(rows[rows.any(1)])

    @property
    def searched(self) -> tuple[int, int]:
        return (self.learnt.width, self.learnt.units) if self.learnt else (0, 0)

    @property
    def dimensions(self) -> int:
        return len(self.arguments)

    @property
    def continuous(self) -> bool:
        """Whether each variable has the five values that it takes to place a unit among them."""
        return min(len(margin.roughness) for margin in self.margins) >= 5

    def trained_as(self, network: Learnt) -> "Smooth":
        """The term with this network for its only column."""
        shared = {field.name: getattr(self, field.name) for field in fields(Smooth)}
        return replace(Smooth(**shared), own=self.own[:0], learnt=network)

    def points(self, rows: Dataset) -> Tensor:
        """A missing value is at the centre, and `in_level` then takes its row out."""
        pairs = zip(self.margins, self.arguments, strict=True)
        u = torch.stack([m.spacing.standardise(real(rows.numbers(a))) for m, a in pairs], 1)
        return u.masked_fill_(u.isnan(), 0.0)

    def within_range(self, u: Tensor) -> Tensor:
        return u.clamp(*real([margin.spacing.ends for margin in self.margins]).T)

    def products(self, u: Tensor, index: Tensor) -> Tensor:
        if not len(index):
            return u.new_zeros(len(u), 0)
        parts = zip(self.margins, u.T, index.T, strict=True)
        first, *rest = (margin(column).T.index_select(0, i) for margin, column, i in parts)
        return math.prod(rest, start=first).T

    def further(self, u: Tensor, combination: Tensor | None = None) -> Tensor:
        """The columns after the ``own`` products, or their product with ``combination``."""
        values = self.learnt(self.within_range(u)) if self.learnt else u.new_zeros(len(u), 0)
        return values if combination is None else values @ combination

    def raw(self, u: Tensor) -> tuple[Tensor, Tensor]:
        """The term's columns before centring, and the lower ones."""
        products = self.products(u, torch.cat([self.own, self.lower]))
        own, lower = products.tensor_split([len(self.own)], 1)
        return torch.cat([own, self.further(u)], 1), lower

    def columns(self, rows: Dataset) -> Columns:
        u, count = self.points(rows), len(self.own)
        if len(self.margins) > 1:
            own, lower = self.raw(u)
            return Columns.of(self.in_level(rows, torch.addmm(own, lower, self.overlap, alpha=-1)))
        # A curve's columns are combinations of its margin's, which one product gives.
        mixing = u.new_zeros(len(self.margins[0].roughness), self.overlap.shape[1])
        mixing[self.own[:, 0], torch.arange(count)], mixing[self.lower[:, 0]] = 1.0, -self.overlap
        values = self.margins[0](u[:, 0], mixing)
        values[:, count:] += self.further(u)
        return Columns.of(self.in_level(rows, values))

    def effect(self, rows: Dataset, coefficients: Tensor) -> Tensor:
        if coefficients.shape[1] > 1:
            return super().effect(rows, coefficients)
        u, count = self.points(rows), len(self.own)
        weights = torch.cat([coefficients[:count], -self.overlap @ coefficients])
        values = self.combined(u, torch.cat([self.own, self.lower]), weights)
        return self.in_level(rows, values + self.further(u, coefficients[count:]))

    def combined(self, u: Tensor, index: Tensor, weights: Tensor) -> Tensor:
        """``products @ weights`` for one column of weights, without forming the products."""
        if not len(index):
            return u.new_zeros(len(u), 1)
        grid = u.new_zeros([len(margin.roughness) for margin in self.margins])
        grid[tuple(index.T)] = weights[:, 0]
        values = self.margins[0](u[:, 0], grid.view(len(grid), -1))
        if len(self.margins) == 2:
            values = (values * self.margins[1](u[:, 1])).sum(1, keepdim=True)
        return values

    def in_level(self, rows: Dataset, values: Tensor) -> Tensor:
        for lacking in (np.isnan(rows.numbers(argument)) for argument in self.arguments):
            values = values * real(~lacking)[:, None] if lacking.any() else values
        if self.by is None:
            return values
        if self.by_size is not None:
            return values * real(rows.numbers(self.by) / self.by_size).nan_to_num()[:, None]
        return values * real(rows.factor(self.by).codes == self.level)[:, None]

    def on_bins(self, bins: Bins) -> Block:
        """The term made orthogonal to its lower columns over the `centring_bins`."""
        over = centring_bins(bins)
        own, lower = self.raw(over.points)
        weighted = lower.T * (over.weights / over.weights.sum())
        overlap = torch.linalg.pinv(weighted @ lower, rtol=1e-12, hermitian=True) @ (weighted @ own)
        if over is not bins:
            own, lower = self.raw(bins.points)
        table = torch.addmm(own, lower, overlap, alpha=-1)
        if isinstance(bins, ScaledBins):
            table *= bins.factors[:, None]
        # The rows of other levels, and those that lack a value, have a last bin of zeros.
        beyond = bins.index is not None and int(bins.index.max()) == len(table)
        if beyond or (self.by is not None and self.by_size is None):
            table = torch.cat([table, table.new_zeros(1, table.shape[1])])
        return Block(replace(self, overlap=overlap), Columns.of(table, bins.index), bins)


def learn_smooth(
    spec: TermSpec,
    setting: Setting,
    features: Callable[[QuantileScale, int], Features],
    curves: Sequence[int],
    most: int,
    recast: Callable[[Smooth, Bins], Smooth] | None = None,
) -> list[Block]:
    rows = setting.rows
    values = [rows.numbers(argument) for argument in spec.arguments]
    tallies = [tally(column, rows.weights) for column in values]
    periods = spec.period or (None,) * len(values)
    spacings = [
        QuantileScale.of(*seen)
        if period is None
        else QuantileScale.cyclic(float(seen[0][0]), period)
        for seen, period in zip(tallies, periods, strict=True)
    ]
    if any(spacing.ends[0] == spacing.ends[1] for spacing in spacings):
        networks: list[Features] = [HiddenLayer.along(spacing, (1,)) for spacing in spacings]
    else:
        networks = [features(spacing, j) for j, spacing in enumerate(spacings)]
    points = [
        spacing.standardise(real(column)) for spacing, column in zip(spacings, values, strict=True)
    ]
    codes = []
    if len(rows) > EXACT_ROWS:
        for u, spacing, (distinct, _) in zip(points, spacings, tallies, strict=True):
            codes.append(_codes(u, spacing, distinct, RESOLUTION[len(spacings)]))

    groups = rows.factor(spec.by) if spec.by and not spec.numeric_by else None
    check_coefficients(most * (len(groups.levels) if groups else 1), spec.label)
    size, by_level = None, dict[int, Bins]()
    if spec.numeric_by:
        by_level[0], size = _scaled_bins(points, rows.numbers(str(spec.by)), rows.weights, codes)
    elif groups is None:
        by_level[0] = _bins(points, real(rows.weights), codes, None)
    else:
        levels = np.unique(groups.codes[groups.codes >= 0]).tolist()
        insides = (whole(np.flatnonzero(groups.codes == level)) for level in levels)
        each = [_bins(points, real(rows.weights), codes, inside) for inside in insides]
        by_level.update(zip(levels, with_pooled(each, spacings), strict=True))
    blocks = []
    for level, bins in by_level.items():
        margins = tuple(
            Margin.learn(
                spacing,
                networks[j],
                Bins(bins.points[:, j : j + 1], bins.weights).coarser(
                    [spacing], max(256, 4 * curves[j])
                ),
                curves[j],
                continued=not setting.prior.strong,
                held=SHAPES[spec.shape][0] if spec.shape else 0,
            )
            for j, spacing in enumerate(spacings)
        )
        own, lower = _products(spec, setting, margins, most)
        shrunk = setting.prior.strong
        smooth = Smooth(
            spec.label, spec.arguments, margins, own, lower, own[:0], shrunk, spec.by, level
        )
        smooth = replace(smooth, by_size=size, shape=spec.shape)
        blocks.append((recast(smooth, bins) if recast else smooth).on_bins(bins))
    return blocks


def _codes(u: Tensor, spacing: QuantileScale, distinct: np.ndarray, count: int) -> Tensor:
    few = spacing.standardise(real(distinct)).unique() if len(distinct) <= count else None
    return bin_codes(u, spacing, count, few)


def _scaled_bins(
    points: list[Tensor], by: np.ndarray, weights: np.ndarray, codes: list[Tensor]
) -> tuple[Bins, float | None]:
    """The bins of the variables and a numeric ``by``, and the size that takes off its units."""
    largest = float(np.abs(by).max()) or 1.0
    size = largest * math.sqrt(np.average((by / largest) ** 2, weights=weights)) or 1.0
    if codes:
        distinct, totals = tally(by, weights)
        spacing = QuantileScale.of(distinct, totals)
        codes = [*codes, _codes(spacing.standardise(real(by)), spacing, distinct, BY_RESOLUTION)]
    bins = _bins([*points, real(by / size)], real(weights), codes, None)
    inner, factors = bins.points[:, :-1], bins.points[:, -1]
    return ScaledBins(inner, bins.weights, bins.index, factors=factors), size


def _bins(
    points: list[Tensor], weights: Tensor, codes: list[Tensor], inside: Tensor | None
) -> Bins:
    """The bins of the rows ``inside``, or of all."""
    if inside is None:
        return Bins.of(points, weights, codes) if codes else Bins(torch.stack(points, 1), weights)
    bins = _bins([u[inside] for u in points], weights[inside], [c[inside] for c in codes], None)
    index = torch.full((len(weights),), len(bins.weights))
    index[inside] = torch.arange(len(inside)) if bins.index is None else bins.index
    return replace(bins, index=index)


def _products(
    spec: TermSpec, setting: Setting, margins: tuple[Margin, ...], most: int
) -> tuple[Tensor, Tensor]:
    """The smoothest products that are the term's own, and those that other terms cover."""
    roughness = [margin.roughness.tolist() for margin in margins]
    lines, curves = _held_beside(spec, setting)

    def covered(index: tuple[int, ...]) -> bool:
        used = [j for j, column in enumerate(index) if column]
        names = frozenset(spec.arguments[j] for j in used)
        straight = all(roughness[j][index[j]] == 0 for j in used)
        if not (used or spec.numeric_by) or (straight and names in lines):
            return True
        return len(margins) > len(used) == 1 and names <= curves

    every = sorted(product(*(range(len(r)) for r in roughness)), key=lambda i: math.hypot(*i))
    own = [index for index in every if not covered(index)]
    # Ties at the cut go together, so that neither variable is favoured.
    reach = math.hypot(*own[most]) if len(own) > most else math.inf
    kept = [index for index in own if math.hypot(*index) < reach]
    lower = [index for index in every if covered(index)]
    if spec.shape and SHAPES[spec.shape][0] == 1 and (1,) in lower:
        line = term_label(spec.expressions)
        raise FormulaError(
            f"{spec.label} holds its own straight line, and the linear term {line} beside it could "
            f"undo its shape. Remove that term, as with `- {line}`, or the varying() that adds it."
        )
    return whole(kept).view(-1, len(margins)), whole(lower).view(-1, len(margins))


def _held_beside(spec: TermSpec, setting: Setting) -> tuple[Set[Set[str]], Set[str]]:
    """The lines and the curves that other terms hold. A curve per level differs from them all.

    For a numeric ``by`` they are those of its coefficient, whose constant is the line in no
    variable. Of several terms by one number, the first curve takes that constant.
    """
    if not spec.numeric_by:
        return (setting.straight, setting.curved) if spec.by is None else (set(), set())
    alike = [s for s in setting.special if s.numeric_by and s.by == spec.by]
    lines = {term - {spec.by} for term in setting.straight if spec.by in term}
    if spec.by in setting.curved or spec != min(alike, key=lambda s: len(s.arguments)):
        lines.add(frozenset())
    return lines, {s.arguments[0] for s in alike if s.traits.curve}
