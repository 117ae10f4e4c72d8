"""``pair(a, b)``: what two numbers or factors do together, beyond the sum of their own effects."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from drift_formula.data.dataset import Dataset, Factor
from drift_formula.engine.design.matrix import Columns, scatter
from drift_formula.engine.design.quantile_scale import EXACT_ROWS, QuantileScale, occupied
from drift_formula.engine.device import REAL, real, whole
from drift_formula.flows.flow import SPACING
from drift_formula.formula.spec import TermSpec
from drift_formula.storage.forms import KNOWN, PLAIN, Each, Fields, tensors
from drift_formula.terms.inputs import coarse_spacing, positions
from drift_formula.terms.term import Block, Setting, Term

MOST_COLUMNS = 64
WAVES = 10  # half cycles of the roughest cosine along a number
DECAY = 1.5  # the power of its frequency by which a cosine's prior sd falls
BINS = 128  # along a number, for many rows
_GRID = 1024  # bins on which a number's columns are made orthonormal
_CHUNK = 65_536
# On the regression of the products on the two sides. It matters only where the sides all but
# determine each other, and keeps what is taken off from exploding away from those rows.
_RIDGE = 1e-3
_CHANCE = 4.0  # a slope of that regression within two standard errors of 0 counts as 0


@dataclass(frozen=True)
class Side:
    """A variable as centred, orthonormal columns, in the order of their prior ``variances``.

    They combine a factor's dummies, or cosines along a number's ruler, which stay level beyond
    its range. A missing number is a level of its own, and a new level has zeros.
    """

    argument: str
    spacing: QuantileScale | None
    projection: Tensor
    variances: Tensor

    @classmethod
    def learn(cls, argument: str, rows: Dataset) -> "Side":
        values, weights = rows.variables[argument], real(rows.weights / rows.weights.sum())
        if isinstance(values, Factor):
            spacing, features = None, torch.eye(len(values.levels), dtype=REAL)
            shares = torch.bincount(whole(values.codes), weights, len(features))
        else:
            spacing = coarse_spacing(values := rows.numbers(argument), rows.weights)
            index = occupied([_bins(at := positions(spacing, values), _GRID)])
            shares = torch.bincount(index, weights)
            features = _waves(torch.bincount(index, weights * at) / shares)
        mean = shares @ features
        root = (features - mean) * shares.sqrt()[:, None]
        sizes, directions = (each.flip(-1) for each in torch.linalg.eigh(root.T @ root))
        count = min(int((sizes > 1e-9).sum()), MOST_COLUMNS)
        leading = directions[:, :count] / sizes[:count].sqrt()
        if spacing is not None and not mean[-1]:
            leading[-1] = mean @ leading  # a gap, where training had none, is at the centre
        # A factor's is a table of its levels, and a number's starts with the constant.
        offset = -(mean @ leading)[None]
        projection = leading + offset if spacing is None else torch.cat([offset, leading])
        return cls(argument, spacing, projection, sizes[:count] / sizes[:count].sum())

    def __call__(self, rows: Dataset, count: int = MOST_COLUMNS) -> Tensor:
        projection = self.projection[:, :count]
        if self.spacing is None:
            codes = whole(rows.factor(self.argument).codes)
            return Columns.dummies(codes, len(projection)).times(projection)
        waves = _waves(positions(self.spacing, rows.numbers(self.argument)))
        return torch.addmm(projection[0], waves, projection[1:])

    def bins(self, rows: Dataset) -> Tensor:
        if self.spacing is None:
            return whole(rows.factor(self.argument).codes)
        return _bins(positions(self.spacing, rows.numbers(self.argument)), BINS)


def _bins(at: Tensor, count: int) -> Tensor:
    # The odd fraction keeps edges off regularly spaced values, where rounding would decide.
    return (at * count + 0.0137).nan_to_num(count + 1).long()


def _waves(at: Tensor) -> Tensor:
    frequencies = torch.arange(1, WAVES + 1, dtype=REAL)
    waves = (math.pi * at).outer(frequencies).cos_().mul_(frequencies**-DECAY)
    return torch.column_stack([waves.nan_to_num_(0.0), at.isnan()])


@dataclass(frozen=True)
class Pair(Term):
    """The likeliest ``products`` of the sides' columns, less their regression on both sides.

    A search chose it ``among`` so many pairs.
    """

    label: str
    sides: tuple[Side, ...]
    products: Tensor
    overlap: Tensor
    among: int = 1

    @property
    def penalties(self) -> Tensor:
        left, right = (s.variances[j] for s, j in zip(self.sides, self.products.T, strict=True))
        return 1 / (left * right)[None]

    def raw(self, rows: Dataset) -> Tensor:
        """The products, then a constant and the sides."""
        (left, right), (i, j) = (side(rows) for side in self.sides), self.products.T
        return torch.column_stack([left[:, i] * right[:, j], left.new_ones(len(rows)), left, right])

    def columns(self, rows: Dataset) -> Columns:
        own, lower = self.raw(rows).tensor_split([self.width], 1)
        return Columns.of(torch.addmm(own, lower, self.overlap, alpha=-1))


def pair_of(label: str, left: Side, right: Side, rows: Dataset) -> Block:
    """The term on its training rows. Many of them are averaged within the cells of a grid."""
    variances = left.variances.outer(right.variances)
    most = min(MOST_COLUMNS, max(16, int(math.sqrt(rows.weights.sum()))))
    # Ties at the cut go by position, and not by rounding.
    order = variances.flatten().log().round(decimals=6).argsort(descending=True, stable=True)[:most]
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
    own, lower = table.tensor_split([len(products)], 1)
    overlap = _overlap(own, lower, shares, 1 / term.penalties[0], float(rows.weights.sum()))
    columns = Columns.of(torch.addmm(own, lower, overlap, alpha=-1), index)
    return Block(replace(term, overlap=overlap), columns)


def _overlap(own: Tensor, lower: Tensor, shares: Tensor, prior: Tensor, count: float) -> Tensor:
    """The regression of the products on the constant and the sides, as far as it is not chance.

    Unrelated sides explain some of their products in any sample. To take that off would put its
    mirror image into the main effects, or, where those cannot follow it, into the predictions.
    """
    ridge = lower.new_full([lower.shape[1]], _RIDGE)
    ridge[0] = 0.0
    factor = torch.linalg.cholesky((lower.T * shares) @ lower + torch.diag(ridge))
    axes = torch.linalg.solve_triangular(factor, lower.T, upper=False)
    slopes = (axes * shares) @ own
    chance = axes.square() @ (shares * ((own - axes.T @ slopes).square() @ prior)) / count
    doubt = _CHANCE * chance / (slopes.square() @ prior).clamp(min=1e-300)
    doubt[0] = 0.0
    slopes *= (1 - doubt.clamp(max=1).square())[:, None]
    return torch.linalg.solve_triangular(factor.T, slopes, upper=True)


def learn(spec: TermSpec, setting: Setting) -> list[Block]:
    left, right = (Side.learn(argument, setting.rows) for argument in spec.arguments)
    return [pair_of(spec.label, left, right, setting.rows)]


_SIDE = Fields(Side, argument=PLAIN, spacing=SPACING, **tensors("projection", "variances"))
SAVED = Fields(Pair, label=KNOWN, sides=Each(_SIDE), **tensors("products", "overlap"), among=PLAIN)
