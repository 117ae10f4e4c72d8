"""``pair(a, b)``: the interaction of two covariates or factors, without their main effects."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from drift_formula.data.dataset import Dataset, Factor
from drift_formula.engine.design.matrix import Columns, scatter
from drift_formula.engine.design.quantile_scale import (
    EDGE_OFFSET,
    EXACT_ROWS,
    QuantileScale,
    occupied,
)
from drift_formula.engine.device import REAL, real, whole
from drift_formula.engine.optimise.linear_algebra import TINY
from drift_formula.flows.flow import QUANTILE_SCALE
from drift_formula.formula.spec import TermSpec
from drift_formula.storage.forms import KNOWN, PLAIN, Each, Fields, tensors
from drift_formula.terms.inputs import coarse_quantile_scale, positions
from drift_formula.terms.term import Block, Term, TermContext

MAX_COLUMNS = 64  # per pair, so that a model with many pairs stays quick to fit
COSINES = 10  # per numeric covariate, the last with this many half cycles
DECAY = 1.5  # a cosine's prior standard deviation is its frequency to minus this power
BINS = 128  # per numeric covariate, in large samples
_GRID = 1024  # bins on which a numeric covariate's columns are made orthonormal
_CHUNK = 65_536  # rows whose products are formed at once, which bounds the memory
# The ridge in the regression of the products on the main effects. It matters only if the two
# covariates are nearly collinear, and then keeps the regression from exploding away from the data.
_RIDGE = 1e-3
_CRITICAL_F = 4.0  # a slope of that regression within two standard errors of 0 is set to 0


@dataclass(frozen=True)
class PairMargin:
    """The marginal basis of one covariate: centred orthonormal columns, by prior variance.

    The columns combine a factor's dummies, or cosines of a numeric covariate's quantile position,
    which are constant outside its range. A missing value is a level of its own, and an unseen level
    gets zeros.
    """

    argument: str
    quantile_scale: QuantileScale | None
    projection: Tensor
    variances: Tensor

    @classmethod
    def learn(cls, argument: str, rows: Dataset) -> "PairMargin":
        values, weights = rows.variables[argument], real(rows.weights / rows.weights.sum())
        if isinstance(values, Factor):
            quantile_scale, features = None, torch.eye(len(values.levels), dtype=REAL)
            shares = torch.bincount(whole(values.codes), weights, len(features))
        else:
            quantile_scale = coarse_quantile_scale(values := rows.numbers(argument), rows.weights)
            index = occupied([_bins(at := positions(quantile_scale, values), _GRID)])
            shares = torch.bincount(index, weights)
            features = _cosines(torch.bincount(index, weights * at) / shares)
        mean = shares @ features
        root = (features - mean) * shares.sqrt()[:, None]
        sizes, directions = (each.flip(-1) for each in torch.linalg.eigh(root.T @ root))
        count = min(int((sizes > 1e-9).sum()), MAX_COLUMNS)
        leading = directions[:, :count] / sizes[:count].sqrt()
        if quantile_scale is not None and not mean[-1]:
            leading[-1] = mean @ leading  # a missing value that training lacked gets zeros
        # A factor's projection has a row per level. A numeric covariate's starts with the constant.
        offset = -(mean @ leading)[None]
        projection = leading + offset if quantile_scale is None else torch.cat([offset, leading])
        return cls(argument, quantile_scale, projection, sizes[:count] / sizes[:count].sum())

    def __call__(self, rows: Dataset, count: int = MAX_COLUMNS) -> Tensor:
        projection = self.projection[:, :count]
        if self.quantile_scale is None:
            codes = whole(rows.factor(self.argument).codes)
            return Columns.dummies(codes, len(projection)).times(projection)
        cosines = _cosines(positions(self.quantile_scale, rows.numbers(self.argument)))
        return torch.addmm(projection[0], cosines, projection[1:])

    def bins(self, rows: Dataset) -> Tensor:
        if self.quantile_scale is None:
            return whole(rows.factor(self.argument).codes)
        return _bins(positions(self.quantile_scale, rows.numbers(self.argument)), BINS)


def _bins(at: Tensor, count: int) -> Tensor:
    return (at * count + EDGE_OFFSET).nan_to_num(count + 1).long()


def _cosines(at: Tensor) -> Tensor:
    frequencies = torch.arange(1, COSINES + 1, dtype=REAL)
    cosines = (math.pi * at).outer(frequencies).cos_().mul_(frequencies**-DECAY)
    return torch.column_stack([cosines.nan_to_num_(0.0), at.isnan()])


@dataclass(frozen=True)
class Pair(Term):
    """Products of the two marginal bases, with the main effects regressed out.

    ``products`` indexes the pairs of columns with the largest prior variance, and ``overlap`` has
    their regression coefficients. ``among`` is the number of candidates if a search selected the
    pair.
    """

    label: str
    sides: tuple[PairMargin, ...]
    products: Tensor
    overlap: Tensor
    among: int = 1

    @property
    def penalties(self) -> Tensor:
        left, right = (s.variances[j] for s, j in zip(self.sides, self.products.T, strict=True))
        return 1 / (left * right)[None]

    def raw(self, rows: Dataset) -> Tensor:
        """Return the products, then a constant, and then both marginal bases."""
        (left, right), (i, j) = (side(rows) for side in self.sides), self.products.T
        return torch.column_stack([left[:, i] * right[:, j], left.new_ones(len(rows)), left, right])

    def columns(self, rows: Dataset) -> Columns:
        interaction, main_effects = self.raw(rows).tensor_split([self.width], 1)
        return Columns.of(torch.addmm(interaction, main_effects, self.overlap, alpha=-1))


def pair_of(label: str, left: PairMargin, right: PairMargin, rows: Dataset) -> Block:
    """Return the term on its training data. A large sample is averaged in the cells of a grid."""
    variances = left.variances.outer(right.variances)
    max_columns = min(MAX_COLUMNS, max(16, int(math.sqrt(rows.weights.sum()))))
    # Ties at the cut-off are broken by position, and not by rounding error.
    order = (
        variances.flatten()
        .log()
        .round(decimals=6)
        .argsort(descending=True, stable=True)[:max_columns]
    )
    products = whole(np.column_stack(np.divmod(order.numpy(), max(variances.shape[1], 1))))
    term = Pair(label, (left, right), products, variances[:0])
    shares, index = real(rows.weights / rows.weights.sum()), None
    if len(rows) <= EXACT_ROWS:
        table = term.raw(rows)
    else:
        index = occupied([left.bins(rows), right.bins(rows)])
        totals, table = torch.bincount(index, shares), torch.zeros((), dtype=REAL)
        for span in (slice(at, at + _CHUNK) for at in range(0, len(rows), _CHUNK)):
            raw = term.raw(rows.take(span))
            table = table + scatter(
                index[span], torch.arange(len(raw)), shares[span], len(totals), raw
            )
        shares, table = totals, table / totals[:, None]
    interaction, main_effects = table.tensor_split([len(products)], 1)
    overlap = _overlap(
        interaction, main_effects, shares, 1 / term.penalties[0], float(rows.weights.sum())
    )
    columns = Columns.of(torch.addmm(interaction, main_effects, overlap, alpha=-1), index)
    return Block(replace(term, overlap=overlap), columns)


def _overlap(
    interaction: Tensor, main_effects: Tensor, shares: Tensor, prior: Tensor, count: float
) -> Tensor:
    """Return the regression of the products on the main effects, with noise shrunk to zero.

    In any sample, independent covariates explain part of their products by chance. Subtracting that
    part would put its negative into the main effects, or, if they cannot absorb it, into the
    predictions.
    """
    ridge = main_effects.new_full([main_effects.shape[1]], _RIDGE)
    ridge[0] = 0.0
    factor = torch.linalg.cholesky((main_effects.T * shares) @ main_effects + torch.diag(ridge))
    axes = torch.linalg.solve_triangular(factor, main_effects.T, upper=False)
    slopes = (axes * shares) @ interaction
    noise = axes.square() @ (shares * ((interaction - axes.T @ slopes).square() @ prior)) / count
    noise_ratio = _CRITICAL_F * noise / (slopes.square() @ prior).clamp(min=TINY)
    noise_ratio[0] = 0.0
    slopes *= (1 - noise_ratio.clamp(max=1).square())[:, None]
    return torch.linalg.solve_triangular(factor.T, slopes, upper=True)


def learn(spec: TermSpec, setting: TermContext) -> list[Block]:
    left, right = (PairMargin.learn(argument, setting.rows) for argument in spec.arguments)
    return [pair_of(spec.label, left, right, setting.rows)]


_SIDE = Fields(
    PairMargin,
    argument=PLAIN,
    spacing=QUANTILE_SCALE.at("quantile_scale"),
    **tensors("projection", "variances"),
)
SAVED = Fields(Pair, label=KNOWN, sides=Each(_SIDE), **tensors("products", "overlap"), among=PLAIN)
