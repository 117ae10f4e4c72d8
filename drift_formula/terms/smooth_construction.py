"""Building a smooth term from the training data: its bins, its margins and their products."""

import math
from collections.abc import Callable, Sequence, Set
from dataclasses import replace
from itertools import product

import numpy as np
import torch
from torch import Tensor

from drift_formula.data.dataset import distinct_rows
from drift_formula.engine.design.quantile_scale import (
    EXACT_ROWS,
    Bins,
    QuantileScale,
    bin_codes,
    occupied,
    tally,
)
from drift_formula.engine.device import real, whole
from drift_formula.exceptions import FormulaError
from drift_formula.formula.spec import SHAPES, TermSpec, term_label
from drift_formula.limits import check_coefficients
from drift_formula.terms.basis import Basis, HiddenLayer, MarginalBasis
from drift_formula.terms.smooth import RESOLUTION, ScaledBins, Smooth, with_pooled
from drift_formula.terms.term import Block, TermContext

BY_RESOLUTION = 64  # bins of a numeric by=: few suffice, as the term is linear in it


def learn_smooth(
    spec: TermSpec,
    setting: TermContext,
    features: Callable[[QuantileScale, int], Basis],
    curves: Sequence[int],
    max_columns: int,
    recast: Callable[[Smooth, Bins], Smooth] | None = None,
) -> list[Block]:
    """Return the blocks of a smooth term: one, or one for each level of a factor ``by``.

    ``features(scale, j)`` returns the basis of covariate j, of which ``curves[j]`` curves are kept.
    ``recast`` may replace the tensor product by another basis.
    """
    rows = setting.rows
    values = [rows.numbers(argument) for argument in spec.arguments]
    tallies = [tally(column, rows.weights) for column in values]
    periods = spec.period or (None,) * len(values)
    quantile_scales = [
        QuantileScale.of(*seen)
        if period is None
        else QuantileScale.cyclic(float(seen[0][0]), period)
        for seen, period in zip(tallies, periods, strict=True)
    ]
    if any(quantile_scale.ends[0] == quantile_scale.ends[1] for quantile_scale in quantile_scales):
        bases: list[Basis] = [
            HiddenLayer.along(quantile_scale, (1,)) for quantile_scale in quantile_scales
        ]
    else:
        bases = [features(quantile_scale, j) for j, quantile_scale in enumerate(quantile_scales)]
    points = [
        quantile_scale.standardise(real(column))
        for quantile_scale, column in zip(quantile_scales, values, strict=True)
    ]
    codes = []
    if len(rows) > EXACT_ROWS:
        for u, quantile_scale, (distinct, _) in zip(points, quantile_scales, tallies, strict=True):
            codes.append(_codes(u, quantile_scale, distinct, RESOLUTION[len(quantile_scales)]))
        if len(values) > 1:
            codes = _sites_or_cells(values, [len(distinct) for distinct, _ in tallies], codes)

    groups = rows.factor(spec.by) if spec.by and not spec.numeric_by else None
    check_coefficients(max_columns * (len(groups.levels) if groups else 1), spec.label)
    size, by_level = None, dict[int, Bins]()
    if spec.numeric_by:
        by_level[0], size = _scaled_bins(points, rows.numbers(str(spec.by)), rows.weights, codes)
    elif groups is None:
        by_level[0] = _bins(points, real(rows.weights), codes, None)
    else:
        levels = np.unique(groups.codes[groups.codes >= 0]).tolist()
        insides = (whole(np.flatnonzero(groups.codes == level)) for level in levels)
        each = [_bins(points, real(rows.weights), codes, inside) for inside in insides]
        by_level.update(zip(levels, with_pooled(each, quantile_scales), strict=True))
    blocks = []
    for level, bins in by_level.items():
        margins = tuple(
            MarginalBasis.learn(
                quantile_scale,
                bases[j],
                Bins(bins.points[:, j : j + 1], bins.weights).coarser(
                    [quantile_scale], max(256, 4 * curves[j])
                ),
                curves[j],
                extrapolate=not setting.prior.strong,
                constrained_order=SHAPES[spec.shape][0] if spec.shape else 0,
            )
            for j, quantile_scale in enumerate(quantile_scales)
        )
        products, lower = _products(spec, setting, margins, max_columns)
        shrunk = setting.prior.strong
        smooth = Smooth(
            spec.label,
            spec.arguments,
            margins,
            products,
            lower,
            products[:0],
            shrunk,
            spec.by,
            level,
        )
        smooth = replace(smooth, by_size=size, shape=spec.shape)
        blocks.append((recast(smooth, bins) if recast else smooth).on_bins(bins))
    return blocks


def _codes(u: Tensor, quantile_scale: QuantileScale, distinct: np.ndarray, count: int) -> Tensor:
    few = quantile_scale.standardise(real(distinct)).unique() if len(distinct) <= count else None
    return bin_codes(u, quantile_scale, count, few)


def _sites_or_cells(
    values: list[np.ndarray], distinct: list[int], cells: list[Tensor]
) -> list[Tensor]:
    """Return a bin for each distinct point of a surface, if that at most doubles the grid's bins.

    Many rows often share few sites, as counties or stations do. Their bins then have no error,
    where neighbouring sites in one cell could differ by so much that the fit has to be repeated.
    """
    most = 2 * (int(occupied(cells).max()) + 1)
    if max(distinct) > most:
        return cells
    examples, sites = distinct_rows(values, len(values[0]))
    return cells if len(examples) > most else [whole(sites)]


def _scaled_bins(
    points: list[Tensor], by: np.ndarray, weights: np.ndarray, codes: list[Tensor]
) -> tuple[Bins, float | None]:
    """Return the bins of the covariates and a numeric ``by``, and its root mean square."""
    largest = float(np.abs(by).max()) or 1.0
    size = largest * math.sqrt(np.average((by / largest) ** 2, weights=weights)) or 1.0
    if codes:
        distinct, totals = tally(by, weights)
        quantile_scale = QuantileScale.of(distinct, totals)
        codes = [
            *codes,
            _codes(quantile_scale.standardise(real(by)), quantile_scale, distinct, BY_RESOLUTION),
        ]
    bins = _bins([*points, real(by / size)], real(weights), codes, None)
    inner, factors = bins.points[:, :-1], bins.points[:, -1]
    return ScaledBins(inner, bins.weights, bins.index, factors=factors), size


def _bins(
    points: list[Tensor], weights: Tensor, codes: list[Tensor], inside: Tensor | None
) -> Bins:
    """Return the bins of the observations ``inside``, or of all if that is None."""
    if inside is None:
        return Bins.of(points, weights, codes) if codes else Bins(torch.stack(points, 1), weights)
    bins = _bins([u[inside] for u in points], weights[inside], [c[inside] for c in codes], None)
    index = torch.full((len(weights),), len(bins.weights))
    index[inside] = torch.arange(len(inside)) if bins.index is None else bins.index
    return replace(bins, index=index)


def _products(
    spec: TermSpec, setting: TermContext, margins: tuple[MarginalBasis, ...], max_columns: int
) -> tuple[Tensor, Tensor]:
    """Return the smoothest products that belong to the term, and those that other terms span."""
    roughness = [margin.roughness.tolist() for margin in margins]
    lines, curves = _spanned_by_others(spec, setting)

    def covered(index: tuple[int, ...]) -> bool:
        used = [j for j, column in enumerate(index) if column]
        names = frozenset(spec.arguments[j] for j in used)
        straight = all(roughness[j][index[j]] == 0 for j in used)
        if not (used or spec.numeric_by) or (straight and names in lines):
            return True
        return len(margins) > len(used) == 1 and names <= curves

    every = sorted(product(*(range(len(r)) for r in roughness)), key=lambda i: math.hypot(*i))
    candidates = [index for index in every if not covered(index)]
    # Ties at the cut-off are dropped together, so that neither covariate is favoured.
    cutoff = math.hypot(*candidates[max_columns]) if len(candidates) > max_columns else math.inf
    kept = [index for index in candidates if math.hypot(*index) < cutoff]
    lower = [index for index in every if covered(index)]
    if spec.shape and SHAPES[spec.shape][0] == 1 and (1,) in lower:
        line = term_label(spec.expressions)
        raise FormulaError(
            f"{spec.label} includes a linear effect, and the separate linear term {line} could "
            f"undo its shape. Remove that term, as with `- {line}`, or the varying() that adds it."
        )
    return whole(kept).view(-1, len(margins)), whole(lower).view(-1, len(margins))


def _spanned_by_others(spec: TermSpec, setting: TermContext) -> tuple[Set[Set[str]], Set[str]]:
    """Return the linear terms and the curves that the part's other terms already span.

    A curve per level of a factor overlaps none of them. For a numeric ``by``, they are those of its
    varying coefficient, whose constant is the linear term of no covariates. Of several terms with
    the same numeric ``by``, the first curve keeps that constant.
    """
    if not spec.numeric_by:
        return (setting.straight, setting.curved) if spec.by is None else (set(), set())
    alike = [s for s in setting.special if s.numeric_by and s.by == spec.by]
    lines = {term - {spec.by} for term in setting.straight if spec.by in term}
    if spec.by in setting.curved or spec != min(alike, key=lambda s: len(s.arguments)):
        lines.add(frozenset())
    return lines, {s.arguments[0] for s in alike if s.traits.curve}
