"""The design matrices of a flow: its basis at the bounds of each training row's response."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from drift_formula.data.dataset import Dataset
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
from drift_formula.families.transformation.likelihood import EXACT, Bounds
from drift_formula.flows.flow import Flow
from drift_formula.terms.term import FlowTerm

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
    """Return the variance of each tied value's rounding error, in standardised units.

    The error is taken to be uniform over the gap to the nearest distinct value. Returns None if no
    value occurs more than twice.
    """
    exact = (bounds.kind == EXACT).numpy()
    u = flow.standardise(bounds.points["first"]).numpy()[exact]
    distinct, index = np.unique(u, return_inverse=True)
    counts = np.bincount(index, rows.weights[exact])
    if len(distinct) < 2 or counts.max() <= 2:
        return None
    gaps = np.diff(distinct)
    nearest = np.minimum(np.append(gaps, np.inf), np.append(np.inf, gaps))
    variances = np.zeros(len(rows))
    # Two equal values may be chance, and a lone value in a tail is far from others unrounded.
    variances[exact] = (nearest**2 / 12 * np.clip(1 - 2 / counts, 0, 1))[index]
    return real(variances)
