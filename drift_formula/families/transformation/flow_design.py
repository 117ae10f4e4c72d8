"""Choosing a flow's basis from the training response, and building its design matrices."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import reduce
from itertools import product

import numpy as np
import pandas as pd
import torch
from scipy import special
from torch import Tensor

from drift_formula.data import Sample
from drift_formula.data.dataset import Dataset
from drift_formula.data.rounding import rounding_variances
from drift_formula.distributions.standard import BASES
from drift_formula.distributions.support import Bounded, Counts, Levels, Positive, Support
from drift_formula.engine.design.by_stratum import ByStratum
from drift_formula.engine.design.matrix import Columns, DesignMatrix
from drift_formula.engine.design.quantile_scale import (
    EXACT_ROWS,
    Bins,
    QuantileScale,
    bin_codes,
    tally,
)
from drift_formula.engine.device import REAL, real, whole
from drift_formula.engine.optimise.constraints import WeightTransform
from drift_formula.families.transformation.likelihood import ABOVE, BETWEEN, EXACT, UNKNOWN, Bounds
from drift_formula.flows.flow import Bernstein, Flow, Line, MonotoneNetwork, Shape, Thresholds
from drift_formula.limits import check_coefficients
from drift_formula.terms.term import FlowTerm, mean_and_sd

FEW_STRATA = 3  # up to this many, a dense design is faster than one that skips its zeros
# Binning entry and exit times adds variance to the score: relative to the information, about a
# sixth of the hazard in one bin. This much hazard moves an estimate by 0.03 standard errors.
_HAZARD_IN_A_BIN = 0.005


def row_products(left: Tensor, right: Tensor) -> Tensor:
    """Return the row-wise Kronecker product of two matrices."""
    return (left[:, :, None] * right[:, None, :]).flatten(1)


def flow_shares(terms: tuple[FlowTerm, ...], rows: Dataset) -> Tensor:
    """Return each row's weight on each flow, or a single 1 if there is only one flow."""
    return reduce(row_products, (term(rows) for term in terms), torch.ones(1, 1, dtype=REAL))


def flow_designs(
    flow: Flow, terms: tuple[FlowTerm, ...], fixed: bool, rows: Dataset, exact: bool = False
) -> dict[str, DesignMatrix]:
    """Return the design matrix of each of the flow's predictors.

    A ``fixed`` flow has only offsets. Unless ``exact``, the response of a large data set may be
    binned.
    """
    bounds, zero = Bounds.of(rows.outcomes), torch.zeros((), dtype=REAL).expand(len(rows))
    if fixed:
        found = bounds.predictors(lambda y: (flow.standardise(y), zero + 1))
        designs = {name: DesignMatrix((), values) for name, values in found.items()}
    else:
        designs, rounded = {}, not exact and may_round(flow, terms, bounds, rows)
        for name, columns in _flow_columns(flow, terms, bounds, rows, rounded):
            designs.setdefault(name, DesignMatrix((columns,), zero))
    if not (bounds.kind == EXACT).any():
        del designs["slope"]
    return designs


def _flow_columns(
    flow: Flow, terms: tuple[FlowTerm, ...], bounds: Bounds, rows: Dataset, rounded: bool
) -> Iterator[tuple[str, Columns]]:
    """Yield each predictor's columns. An interval's ends are binned together, and entries apart."""
    for names in ("first", "second"), ("entry",):
        if u := {n: flow.standardise(bounds.points[n]) for n in names if n in bounds.points}:
            points, shares, index = _binned([*u.values()], terms, rows, rounded)
            some = replace(bounds, points=dict(zip(u, points, strict=True)))
            for name, table in some.predictors(flow.shape.basis).items():
                yield name, _columns(terms, shares, table, index)


def _by_stratum(terms: tuple[FlowTerm, ...]) -> bool:
    return len(terms) == 1 and not terms[0].smooth and terms[0].count > FEW_STRATA


def _columns(
    terms: tuple[FlowTerm, ...], shares: Tensor, table: Tensor, index: Tensor | None
) -> Columns:
    if _by_stratum(terms):
        return ByStratum(table, index, terms[0].count * table.shape[1], shares[:, 0].round().long())
    return Columns.of(row_products(shares, table), index)


def flow_bins(terms: tuple[FlowTerm, ...]) -> int:
    """Return the number of bins for the response of a large data set."""
    return min(max(512, 8192 // math.prod(term.count for term in terms)), 4096)


def may_round(flow: Flow, terms: tuple[FlowTerm, ...], bounds: Bounds, rows: Dataset) -> bool:
    """Return whether the response can be binned without harm.

    The two ends of an interval must never share a bin, and times at risk must span many bins.
    """
    if "second" in bounds.points or flow.support.discrete:
        return False
    if "entry" not in bounds.points:
        return True
    end, start = (
        flow.quantile_scale.position(flow.standardise(bounds.points[name]))
        for name in ("first", "entry")
    )
    at_risk = flow_bins(terms) * rows.weights @ (end - start * bounds.truncated).numpy()
    return bool(rows.weights @ np.isfinite(rows.outcomes.upper) <= _HAZARD_IN_A_BIN * at_risk)


def _binned(
    ends: list[Tensor], terms: tuple[FlowTerm, ...], rows: Dataset, rounded: bool
) -> tuple[Sequence[Tensor], Tensor, Tensor | None]:
    """Return each bin's bounds, its weights on the flows or its stratum, and each row's bin."""
    shares = (
        terms[0].codes(rows)[:, None].to(REAL) if _by_stratum(terms) else flow_shares(terms, rows)
    )
    if len(rows) <= EXACT_ROWS:
        return ends, shares, None
    if rounded:
        distinct, counts = tally(ends[0].numpy(), rows.weights)
        quantile_scale = QuantileScale.of(distinct, counts)
        u, known = quantile_scale.standardise(ends[0]), quantile_scale.standardise(real(distinct))
        codes = bin_codes(u, quantile_scale, flow_bins(terms), known)
    else:
        codes = whole(pd.factorize(torch.complex(ends[0], ends[-1]).numpy())[0])
    values = [*ends, *shares.unbind(1)] if terms else ends
    bins = Bins.of(values, real(rows.weights), [codes, *(term.codes(rows) for term in terms)])
    points, means = bins.points[:, : len(ends)], bins.points[:, len(ends) :]
    return points.unbind(1), means if terms else shares, bins.index


def rounding_variance(flow: Flow, bounds: Bounds, rows: Dataset) -> Tensor | None:
    """Return the `rounding_variances` of the standardised response."""
    u = flow.standardise(bounds.points["first"]).numpy()
    found = rounding_variances(u, (bounds.kind == EXACT).numpy(), rows.weights)
    return None if found is None else real(found)


_ROUGHNESS = 1.5  # the power of the first-difference penalty on the flow's log slopes
# An asinh is used only if it raises the normal Q-Q correlation by this much. That is the gain for a
# log-normal with a log sd of 0.6, which a plain polynomial can still follow.
_WARP_GAIN = 0.04
# An outlier is this many widths of the middle 90% from its centre: eight sd of a normal.
_FENCE = 2.5

_SUPPORTS: dict[str, Callable[[int, float], Support]] = {
    "real": lambda levels, largest: Support(),
    "positive": lambda levels, largest: Positive(),
    "count": lambda levels, largest: Counts(largest),
    "ordinal": lambda levels, largest: Levels(levels),
    "binary": lambda levels, largest: Levels(2),
}


def choose_flow(
    sample: Sample, flow_terms: tuple[FlowTerm, ...], support: Support | None = None
) -> tuple[Flow, Tensor]:
    """Return the flow, and starting weights that roughly match the marginal distribution.

    The ``support`` is by default that of the model's kind of response.
    """
    encoder, model, rows = sample.encoder, sample.encoder.model, sample.rows
    bounds = Bounds.of(rows.outcomes)
    y, weights, total = _finite_bounds(bounds, real(rows.weights))
    support = support or _SUPPORTS[model.outcome](len(encoder.response_levels), float(y.max()))
    if model.support:
        support = _bounded_support(
            *model.support, *tally(bounds.points["first"].numpy(), rows.weights)
        )
    distinct, counts = tally(support.forward(y).numpy(), weights.numpy())
    ranks = (np.cumsum(counts) - counts / 2) / counts.sum()
    count = math.prod(term.count for term in flow_terms)

    if isinstance(support, Levels):
        quantile_scale = QuantileScale.linear(0.0, 1.0, 0, support.count - 2)
    elif model.flow == "linear" or len(distinct) < 2:
        centred = encoder.formula.location.intercept or bool(flow_terms)
        quantile_scale = _even_scale(distinct, counts, centred)
    else:
        quantile_scale = QuantileScale.of(distinct, counts)
    u = quantile_scale.standardise(real(distinct))

    shape: Shape = Line()
    if isinstance(support, Levels) and (flow_terms or not model.has_intercept):
        shape = Thresholds(support.count - 1, quantile_scale.ends)
    elif not isinstance(support, Levels) and model.flow != "linear":
        budget = 200 if len(rows) <= EXACT_ROWS else 400
        size = min(max(8, budget // count), 24 if total > 150 else 12, max(len(u), 3))
        if model.flow == "nn":
            shape = MonotoneNetwork.along(quantile_scale, model.units or (size,))
        else:
            shape = _bernstein(model.order or size + size // 4, u.numpy(), ranks)
    check_coefficients(count * shape.size, " and ".join(t.label for t in flow_terms) or "the flow")
    flow = Flow(support, quantile_scale, shape)
    # At a discrete value the flow gives P(Y <= y), and not the mid-rank.
    shares = (
        _empirical_cdf(u, bounds, flow, real(rows.weights)) if support.discrete else real(ranks)
    )
    return flow, _starting_weights(flow, u, BASES[model.base].ppf(shares)).repeat(count)


def _bernstein(order: int, u: np.ndarray, ranks: np.ndarray) -> Bernstein:
    """Return a Bernstein basis in u, or in an asinh of u if that is much closer to normal.

    Outliers are left to the linear tails, so that they do not stretch the polynomial's interval.
    """
    if len(u) < 4:
        return Bernstein(order, (float(u[0]), float(u[-1])))
    levels = ranks[1] + (ranks[-2] - ranks[1]) * np.linspace(0.05, 0.95, 65)
    bulk = np.interp(levels, ranks, u)
    centres = np.interp([0, 0.1, 0.5, 0.9, 1], ranks, u)
    warps = list(product(centres.tolist(), np.geomspace(4, 1e-6, 23).tolist()))
    fits = _normality(np.stack([bulk, *(np.arcsinh((bulk - c) / s) for c, s in warps)]), levels)
    best = int(fits[1:].argmax())
    warp = warps[best] if order > 2 and fits[1 + best] - fits[0] > _WARP_GAIN else None
    v = u if warp is None else np.arcsinh((u - warp[0]) / warp[1])
    low, high = np.interp(levels[[0, -1]], ranks, v)
    near = np.abs(v - (low + high) / 2) <= _FENCE * (high - low)
    ends = np.interp([0.002, 0.998], ranks[near], u[near])
    return Bernstein(order, (float(ends[0]), float(ends[1])), warp)


def _finite_bounds(bounds: Bounds, weights: Tensor) -> tuple[Tensor, Tensor, float]:
    """Return all finite bounds, their weights in placing the basis, and their total weight.

    Censoring times extend the basis' range, but get little weight, so that the observed values
    decide where its resolution is finest.
    """
    used, between = bounds.kind != UNKNOWN, bounds.kind == BETWEEN
    influence = weights * (0.1 + 0.9 * ((bounds.kind == EXACT) | between).to(REAL))
    first, rows = bounds.points["first"], between.nonzero()[:, 0]
    kept = slice(None) if used.all() else used
    y = torch.cat([first[kept], bounds.points.get("second", first).index_select(0, rows)])
    total = float(weights[kept].sum() + weights.index_select(0, rows).sum())
    influence = torch.cat([influence[kept], influence.index_select(0, rows)])
    # Before the first event, the likelihood only pushes the flow towards minus infinity.
    events = first[used & (bounds.kind != ABOVE)]
    if len(events) and (placed := y >= events.min()).logical_not().any():
        y, influence = y[placed], influence[placed]
    return y, influence, total


def _bounded_support(low: float, high: float, distinct: np.ndarray, counts: np.ndarray) -> Bounded:
    """Return the support from ``low`` to ``high``, with a margin beyond each bound.

    A bound on which no row lies gets a narrow margin, which leaves it a probability well under 1 /
    n. Any other gets the margin that makes the interior values most nearly normal: wide for a
    censored normal variable, and narrow for skewed costs.
    """
    reached = distinct[0] <= low, distinct[-1] >= math.nextafter(high, low)
    inside = slice(int(reached[0]), max(len(distinct) - int(reached[1]), 1 + int(reached[0])))
    ranks, values = ((np.cumsum(counts) - counts / 2) / counts.sum())[inside], distinct[inside]
    levels = np.linspace(ranks[0], ranks[-1], 67)[1:-1]
    y = real(np.interp(levels, ranks, values))
    span = min(values[-1] - low, high - values[0])
    margins = [
        np.geomspace(gap, 100 * span, 16) if on else [min(gap, span) / 10]
        for on, gap in zip(reached, (values[0] - low, high - values[-1]), strict=True)
    ]
    candidates = [
        Bounded(low, high, (float(a), float(b)), float(4 * (span + max(a, b))))
        for a, b in product(*margins)
    ]
    return candidates[_normality(np.stack([c.forward(y) for c in candidates]), levels).argmax()]


def _normality(quantiles: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """Return the correlation of the normal Q-Q plot of each row of quantiles."""
    rows = real(np.vstack([special.ndtri(levels), quantiles]))
    return torch.corrcoef(rows)[0, 1:].nan_to_num().numpy()


def _even_scale(distinct: np.ndarray, counts: np.ndarray, centred: bool) -> QuantileScale:
    """Return the linear scale that standardises the response."""
    mean, sd = (float(value) for value in mean_and_sd(real(distinct), counts))
    centre = mean if centred else 0.0
    low, high = (distinct[[0, -1]] - centre) / sd if len(distinct) > 1 else (-1, 1)
    return QuantileScale.linear(centre, sd, low, high)


def _empirical_cdf(u: Tensor, bounds: Bounds, flow: Flow, weights: Tensor) -> Tensor:
    """Return the proportion of rows that are known to lie at or below each of the values u."""
    upper = flow.standardise(bounds.points.get("second", bounds.points["first"]))
    position = torch.bucketize(upper, u) + (bounds.kind == ABOVE)
    shares = torch.bincount(position, weights, len(u) + 1).cumsum(0)[: len(u)] / weights.sum()
    margin = 0.5 / max(float(weights.sum()), 2.0)
    return shares.clamp(margin, 1 - margin)


def _starting_weights(flow: Flow, u: Tensor, latent: Tensor) -> Tensor:
    """Return weights for which the flow at u roughly equals the ``latent`` quantiles."""
    grid = flow.quantile_scale.at(torch.linspace(0, 1, 65, dtype=REAL))
    nodes = flow.support.cuts if isinstance(flow.support, Levels) else grid
    target = real(np.interp(nodes.numpy(), u.numpy(), latent.numpy()))
    table = flow.shape.basis(nodes)[0][:, 1:]
    rises = table.diff(dim=0).clamp(min=0)
    # The increase that is wanted in each interval is shared among the functions that rise there.
    shares = rises / rises.sum(1, keepdim=True).clamp(min=1e-300)
    slopes = (target.diff().clamp(min=1e-2) @ shares) / rises.sum(0).clamp(min=1e-300)
    slopes = slopes.masked_fill(slopes <= 0, 1.0)
    middle = len(nodes) // 2
    return torch.cat([(target[middle] - table[middle] @ slopes)[None], slopes])


def reparametrise(shape: Shape, flow_terms: tuple[FlowTerm, ...]) -> tuple[WeightTransform, Tensor]:
    """Return the parametrisation in which the flows' penalties are diagonal, and the diagonals.

    The penalties are on each flow's roughness, and on the differences between flows.
    """
    rising, spectra = shape.size - 1, [torch.linalg.eigh(g.roughness()) for g in flow_terms]
    modes = torch.arange(rising, dtype=REAL)
    # The cosines are the eigenvectors of the first-difference penalty.
    cosines = torch.cos((modes[:, None] + 0.5) * modes * math.pi / max(rising, 1))
    within = torch.block_diag(torch.ones(1, 1, dtype=REAL), cosines / cosines.norm(dim=0))
    rotation = reduce(torch.kron, [*(vectors.contiguous() for _, vectors in spectra), within])
    is_rising = (torch.arange(shape.size) > 0).to(REAL)

    def diagonal(along: int | None, weights: Tensor) -> Tensor:
        parts = [
            v.where(v > 1e-9 * v.max(), 0.0) if j == along else v * 0 + 1
            for j, (v, _) in enumerate(spectra)
        ]
        return reduce(torch.kron, [*parts, weights])

    roughness = torch.cat([modes.new_zeros(1), modes ** (2 * _ROUGHNESS)])
    shapes = [diagonal(None, roughness * shape.smooth)]
    for j, group in enumerate(flow_terms):
        shapes.append(diagonal(j, is_rising * (group.smooth or (shape.smooth and rising > 1))))
        shapes.append(diagonal(j, (1 - is_rising) * group.smooth))
    penalties = torch.stack(shapes)
    return WeightTransform(rotation, diagonal(None, is_rising) > 0), penalties[penalties.any(1)]
