"""Smooth terms of one or two covariates, with their identifiability constraints and ``by=``."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from drift_formula.data.dataset import Dataset
from drift_formula.engine.design.matrix import Columns
from drift_formula.engine.design.quantile_scale import (
    Bins,
    QuantileScale,
)
from drift_formula.engine.device import REAL, real
from drift_formula.formula.spec import SHAPES
from drift_formula.terms.basis import MarginalBasis
from drift_formula.terms.term import Block, Term

RESOLUTION = {1: 512, 2: 128}  # bins per axis in large samples, by the number of covariates
POOLED_RESOLUTION = {1: 512, 2: 48}  # the same for the bins over which by= curves are centred


@dataclass(frozen=True, kw_only=True)
class ScaledBins(Bins):
    """Bins with a numeric ``by``, whose mean in each bin is in ``factors``."""

    factors: Tensor


@dataclass(frozen=True, kw_only=True)
class LevelBins(Bins):
    """The bins of one level of ``by``, and the ``pooled`` bins of all levels.

    As in mgcv, each level's curve is centred over all observations. The factor's coefficients then
    compare the levels at the same values of x, and so are adjusted for it.
    """

    pooled: Bins


def with_pooled(
    levels: Sequence[Bins], quantile_scales: Sequence[QuantileScale]
) -> list[LevelBins]:
    """Return each level's bins together with coarse bins of all the levels."""
    every = Bins(torch.cat([b.points for b in levels]), torch.cat([b.weights for b in levels]))
    pooled = every.coarser(quantile_scales, POOLED_RESOLUTION[len(quantile_scales)])
    return [LevelBins(each.points, each.weights, each.index, pooled=pooled) for each in levels]


def centring_bins(bins: Bins) -> Bins:
    """Return the bins over which a term on these bins has mean 0."""
    return bins.pooled if isinstance(bins, LevelBins) else bins


class LearntColumns:
    """Columns whose hidden weights were trained on the response."""

    width: int

    @property
    def units(self) -> int:
        """The number of leading columns that were selected by a search of known size."""
        return 0

    def __call__(self, u: Tensor) -> Tensor:
        raise NotImplementedError


@dataclass(frozen=True)
class Smooth(Term):
    """A tensor product of marginal bases, followed by any ``learnt`` columns.

    Attributes
    ----------
    kept
        The products that are the term's columns. Each row has a column number in every margin.
    lower, overlap
        The lower-order products that the intercept or other terms already span, and the
        coefficients with which they are regressed out.
    shrink_lines
        Whether the linear part is penalised too.
    by, level, by_size
        With a factor ``by``, the term is zero outside ``level``. With a numeric one, it is
        multiplied by ``by / by_size``.
    shape
        A shape constraint, such as monotonicity.
    """

    curved: ClassVar[bool] = True
    label: str
    arguments: tuple[str, ...]
    margins: tuple[MarginalBasis, ...]
    kept: Tensor
    lower: Tensor
    overlap: Tensor
    shrink_lines: bool
    by: str | None = None
    level: int = 0
    learnt: LearntColumns | None = None
    by_size: float | None = None
    shape: str | None = None

    def roughness(self, index: Tensor) -> Tensor:
        """Return the penalties of these products, with a row for each covariate."""
        return torch.stack([m.roughness[i] for m, i in zip(self.margins, index.T, strict=True)])

    def fixed_penalties(self) -> Tensor:
        """Return a roughness penalty for each covariate, and any penalty on the linear part."""
        shapes = self.roughness(self.kept)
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
        # The lower-order columns are a constant, and a line only if the constraint ignores it.
        order, sign = SHAPES[self.shape]
        rows = margin.derivative(order)[:, self.kept[:, 0]]
        return sign * torch.nn.functional.normalize(rows[rows.any(1)])

    @property
    def searched(self) -> tuple[int, int]:
        return (self.learnt.width, self.learnt.units) if self.learnt else (0, 0)

    @property
    def dimensions(self) -> int:
        return len(self.arguments)

    @property
    def continuous(self) -> bool:
        """Whether each covariate has the five distinct values that placing a hidden unit needs."""
        return min(len(margin.roughness) for margin in self.margins) >= 5

    def trained_as(self, network: LearntColumns) -> "Smooth":
        """Return the term with this network as its only column."""
        shared = {field.name: getattr(self, field.name) for field in fields(Smooth)}
        return replace(Smooth(**shared), kept=self.kept[:0], learnt=network)

    def points(self, rows: Dataset) -> Tensor:
        """Return the standardised covariates, with 0 for a missing value (see `in_level`)."""
        pairs = zip(self.margins, self.arguments, strict=True)
        u = torch.stack([m.quantile_scale.standardise(real(rows.numbers(a))) for m, a in pairs], 1)
        return u.masked_fill_(u.isnan(), 0.0)

    def within_range(self, u: Tensor) -> Tensor:
        return u.clamp(*real([margin.quantile_scale.ends for margin in self.margins]).T)

    def products(self, u: Tensor, index: Tensor) -> Tensor:
        if not len(index):
            return u.new_zeros(len(u), 0)
        parts = zip(self.margins, u.T, index.T, strict=True)
        first, *rest = (margin(column).T.index_select(0, i) for margin, column, i in parts)
        return math.prod(rest, start=first).T

    def extra_columns(self, u: Tensor, combination: Tensor | None = None) -> Tensor:
        """Return the columns after the tensor products, or their product with ``combination``."""
        values = self.learnt(self.within_range(u)) if self.learnt else u.new_zeros(len(u), 0)
        return values if combination is None else values @ combination

    def raw(self, u: Tensor) -> tuple[Tensor, Tensor]:
        """Return the term's columns before centring, and the lower-order columns."""
        products = self.products(u, torch.cat([self.kept, self.lower]))
        columns, lower = products.tensor_split([len(self.kept)], 1)
        return torch.cat([columns, self.extra_columns(u)], 1), lower

    def columns(self, rows: Dataset) -> Columns:
        u, count = self.points(rows), len(self.kept)
        if len(self.margins) > 1:
            columns, lower = self.raw(u)
            return Columns.of(
                self.in_level(rows, torch.addmm(columns, lower, self.overlap, alpha=-1))
            )
        # A curve's columns are combinations of its margin's, which one product gives.
        mixing = u.new_zeros(len(self.margins[0].roughness), self.overlap.shape[1])
        mixing[self.kept[:, 0], torch.arange(count)], mixing[self.lower[:, 0]] = 1.0, -self.overlap
        values = self.margins[0](u[:, 0], mixing)
        values[:, count:] += self.extra_columns(u)
        return Columns.of(self.in_level(rows, values))

    def effect(self, rows: Dataset, coefficients: Tensor) -> Tensor:
        if coefficients.shape[1] > 1:
            return super().effect(rows, coefficients)
        u, count = self.points(rows), len(self.kept)
        weights = torch.cat([coefficients[:count], -self.overlap @ coefficients])
        values = self.combined(u, torch.cat([self.kept, self.lower]), weights)
        return self.in_level(rows, values + self.extra_columns(u, coefficients[count:]))

    def combined(self, u: Tensor, index: Tensor, weights: Tensor) -> Tensor:
        """Return ``products @ weights`` for one column of weights, without forming the products."""
        if not len(index):
            return u.new_zeros(len(u), 1)
        grid = u.new_zeros([len(margin.roughness) for margin in self.margins])
        grid[tuple(index.T)] = weights[:, 0]
        values = self.margins[0](u[:, 0], grid.view(len(grid), -1))
        if len(self.margins) == 2:
            values = (values * self.margins[1](u[:, 1])).sum(1, keepdim=True)
        return values

    def in_level(self, rows: Dataset, values: Tensor) -> Tensor:
        """Return the values multiplied by ``by``, and set to 0 where a covariate is missing."""
        for missing in (np.isnan(rows.numbers(argument)) for argument in self.arguments):
            values = values * real(~missing)[:, None] if missing.any() else values
        if self.by is None:
            return values
        if self.by_size is not None:
            return values * real(rows.numbers(self.by) / self.by_size).nan_to_num()[:, None]
        return values * real(rows.factor(self.by).codes == self.level)[:, None]

    def on_bins(self, bins: Bins) -> Block:
        """Return the term made orthogonal to its lower-order columns over `centring_bins`."""
        over = centring_bins(bins)
        columns, lower = self.raw(over.points)
        weighted = lower.T * (over.weights / over.weights.sum())
        overlap = torch.linalg.pinv(weighted @ lower, rtol=1e-12, hermitian=True) @ (
            weighted @ columns
        )
        if over is not bins:
            columns, lower = self.raw(bins.points)
        table = torch.addmm(columns, lower, overlap, alpha=-1)
        if isinstance(bins, ScaledBins):
            table *= bins.factors[:, None]
        # Observations of other levels, or with a missing value, have a last bin of zeros.
        beyond = bins.index is not None and int(bins.index.max()) == len(table)
        if beyond or (self.by is not None and self.by_size is None):
            table = torch.cat([table, table.new_zeros(1, table.shape[1])])
        return Block(replace(self, overlap=overlap), Columns.of(table, bins.index), bins)
