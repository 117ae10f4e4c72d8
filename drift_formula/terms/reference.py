"""The reference flow of a model: chosen from its row of the table, and laid over the response."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np
import torch
from torch import Tensor

from drift_formula.data.dataset import Dataset
from drift_formula.engine.axis import Axis, tally
from drift_formula.engine.bases import BASES
from drift_formula.engine.design import Columns, Design
from drift_formula.engine.device import REAL, real
from drift_formula.engine.flow import Flow
from drift_formula.engine.likelihood import BETWEEN, EXACT, UNKNOWN, Bounds
from drift_formula.engine.monotone import Monotone
from drift_formula.engine.shapes import Bernstein, Line, MonotoneNetwork, Shape, Thresholds
from drift_formula.engine.support import Counts, Levels, Positive, Support
from drift_formula.formula.models import ModelSpec
from drift_formula.limits import check_coefficients
from drift_formula.records import record
from drift_formula.terms.cells import EXACT_ROWS, Cells, cell_codes
from drift_formula.terms.gates import Gates
from drift_formula.terms.term import mean_and_sd

ROUGHNESS = 1.5  # power of the first-difference penalty on the flow's log slopes


@record("reference")
@dataclass(frozen=True)
class Reference:
    """The flow, with a set of weights for each gate.

    A ``fixed`` flow is the standardised response itself and has no parameters: the location and
    the scale have intercepts instead.
    """

    flow: Flow
    gates: tuple[Gates, ...]
    monotone: Monotone
    fixed: bool

    def mixing(self, rows: Dataset) -> Tensor:
        """Each row's weight on each gate: one row for all if there are none."""
        return reduce(
            row_products, (gates(rows) for gates in self.gates), torch.ones(1, 1, dtype=REAL)
        )

    def weights(self, theta: Tensor, rows: Dataset) -> Tensor:
        """(draws, rows, basis functions), for ``theta`` with a row per draw."""
        if self.fixed:
            return theta.new_tensor([0.0, 1.0]).expand(len(theta), 1, 2)
        weights = self.monotone.weights(theta).view(len(theta), -1, self.flow.shape.size)
        return self.mixing(rows) @ weights

    def designs(self, bounds: Bounds, rows: Dataset) -> dict[str, Design]:
        """The design of each of the flow's channels on the training rows."""
        designs = {}
        zero = torch.zeros((), dtype=REAL).expand(len(rows))
        exact = bool((bounds.kind == EXACT).any())
        for name, y in bounds.points.items():
            u = self.flow.standardise(y)
            if self.fixed:
                values, slopes = Design((), u), Design((), zero + 1)
            else:
                # The two ends of an interval must never share a cell.
                tables, index = self._tables(u, rows, rounded="second" not in bounds.points)
                values, slopes = (Design((Columns.of(table, index),), zero) for table in tables)
            designs[name] = values
            if exact and name == "first":
                designs["slope"] = slopes
        return designs

    def _tables(
        self, u: Tensor, rows: Dataset, rounded: bool
    ) -> tuple[list[Tensor], Tensor | None]:
        mixing, index = self.mixing(rows), None
        if len(rows) > EXACT_ROWS:
            distinct, counts = tally(u.numpy(), rows.weights)
            rounded = rounded and not self.flow.support.discrete
            count = (512 if self.gates else 4096) if rounded else len(distinct)
            axis = Axis.of(distinct, counts)
            codes = cell_codes(axis.standardise(u), axis, count, axis.standardise(real(distinct)))
            values = [u, *mixing.unbind(1)] if self.gates else [u]
            cells = Cells.of(
                values, real(rows.weights), [codes, *(g.codes(rows) for g in self.gates)]
            )
            u, index = cells.points[:, 0], cells.index
            mixing = cells.points[:, 1:] if self.gates else mixing
        return [row_products(mixing, table) for table in self.flow.shape.basis(u)], index


def row_products(left: Tensor, right: Tensor) -> Tensor:
    return (left[:, :, None] * right[:, None, :]).flatten(1)


def response_bounds(rows: Dataset) -> Bounds:
    response = rows.response
    assert response is not None
    entry = None if response.entry is None else real(response.entry)
    return Bounds.of(real(response.lower), real(response.upper), entry)


def rounding_variance(flow: Flow, bounds: Bounds, rows: Dataset) -> Tensor | None:
    """Each repeated exact value as uniform over the gap to its nearest neighbour, in units of u."""
    exact = (bounds.kind == EXACT).numpy()
    u = flow.standardise(bounds.points["first"]).numpy()[exact]
    distinct, index = np.unique(u, return_inverse=True)
    counts = np.bincount(index, rows.weights[exact])
    if len(distinct) < 2 or counts.max() <= 2:
        return None
    gaps = np.diff(distinct)
    nearest = np.minimum(np.append(gaps, np.inf), np.append(np.inf, gaps))
    variances = np.zeros(len(rows))
    # A pair may be chance, and a lone value in a thin tail has a wide gap that is no rounding.
    variances[exact] = (nearest**2 / 12 * np.clip(1 - 2 / counts, 0, 1))[index]
    return real(variances)


def _bernstein(model: ModelSpec, axis: Axis, ends: tuple[float, float], size: int) -> Shape:
    return Bernstein(model.order or size + size // 4, ends)


def _network(model: ModelSpec, axis: Axis, ends: tuple[float, float], size: int) -> Shape:
    return MonotoneNetwork.along(axis, model.units or (size,))


def _thresholds(model: ModelSpec, axis: Axis, ends: tuple[float, float], size: int) -> Shape:
    return Thresholds(round(axis.ends[1]) + 1, axis.ends)


SHAPES: dict[str, Callable[[ModelSpec, Axis, tuple[float, float], int], Shape]] = {
    "linear": lambda *_: Line(),
    "bernstein": _bernstein,
    "nn": _network,
    "thresholds": _thresholds,
}
SUPPORTS: dict[str, Callable[[int, float], Support]] = {
    "real": lambda levels, largest: Support(),
    "positive": lambda levels, largest: Positive(),
    "count": lambda levels, largest: Counts(largest),
    "ordinal": lambda levels, largest: Levels(levels),
    "binary": lambda levels, largest: Levels(2),
}


@dataclass(frozen=True)
class LaidReference:
    """A reference with its penalties, and a start that matches the response's distribution."""

    reference: Reference
    penalties: Tensor
    start: Tensor


def learn_reference(
    model: ModelSpec,
    rows: Dataset,
    bounds: Bounds,
    levels: int,
    gates: tuple[Gates, ...],
    fixed: bool,
    centred: bool,
) -> LaidReference:
    # Censoring bounds stretch the axis, but the observed values decide where it is fine.
    known = (bounds.kind == EXACT) | (bounds.kind == BETWEEN)
    used = bounds.kind != UNKNOWN
    y, weights = bounds.points["first"][used], real(rows.weights)[used]
    if "second" in bounds.points:
        between = bounds.kind == BETWEEN
        y = torch.cat([y, bounds.points["second"][between]])
        weights = torch.cat([weights, real(rows.weights)[between]])
    known = torch.nn.functional.pad(known[used], (0, len(y) - int(used.sum())), value=True)
    support = SUPPORTS[model.outcome](levels, float(y.max()))
    t = support.forward(y)
    distinct, counts = tally(t.numpy(), weights.where(known, 0.1 * weights).numpy())
    ranks = (np.cumsum(counts) - counts / 2) / counts.sum()

    count = math.prod(g.count for g in gates)
    if isinstance(support, Levels):
        axis = Axis(0.0, 1.0, torch.linspace(0, support.count - 2, 129, dtype=REAL))
    elif model.flow == "linear" or len(distinct) < 2:
        mean, sd = (float(value) for value in mean_and_sd(t, weights.numpy()))
        axis = Axis(mean * centred, sd, torch.linspace(-1, 1, 129, dtype=REAL))
        ends = axis.standardise(real(distinct[[0, -1]]))
        axis = (
            replace(axis, marks=torch.linspace(*ends, 129, dtype=REAL))
            if len(distinct) > 1
            else axis
        )
    else:
        axis = Axis.of(distinct, counts)
    u = axis.standardise(real(distinct))
    low, high = np.interp([0.002, 0.998], ranks, u.numpy()) if len(distinct) > 1 else axis.ends
    size = min(
        max(8, (200 if len(rows) <= EXACT_ROWS else 400) // count),
        24 if weights.sum() > 150 else 12,
        max(len(distinct), 3),
    )
    shape = SHAPES[model.flow](model, axis, (float(low), float(high)), size)
    if isinstance(support, Levels) and not fixed:
        shape = Thresholds(support.count - 1, axis.ends)
    flow = Flow(support, axis, shape)
    if fixed:
        empty = torch.zeros(0, 0, dtype=REAL)
        return LaidReference(
            Reference(flow, (), Monotone(empty, empty.sum(0).bool()), True), empty, empty.sum(0)
        )

    check_coefficients(count * shape.size, " and ".join(g.label for g in gates) or "the flow")
    monotone, penalties = parametrise(shape, gates)
    latent = BASES[model.base].ppf(real(ranks))
    if support.discrete:  # a discrete value's flow is at the top of its step
        latent = BASES[model.base].ppf(_cumulative(u, bounds, flow, real(rows.weights)))
    start = _matching_weights(flow, u, latent, real(counts)).repeat(count)
    return LaidReference(
        Reference(flow, gates, monotone, False), penalties, monotone.parameters(start)
    )


def _cumulative(u: Tensor, bounds: Bounds, flow: Flow, weights: Tensor) -> Tensor:
    """The share of rows known to lie at or below each of the values u."""
    upper = flow.standardise(bounds.points.get("second", bounds.points["first"]))
    position = torch.bucketize(upper, u) + (bounds.kind == 1)
    shares = torch.bincount(position, weights, len(u) + 1).cumsum(0)[: len(u)] / weights.sum()
    margin = 0.5 / max(float(weights.sum()), 2.0)
    return shares.clamp(margin, 1 - margin)


def _matching_weights(flow: Flow, u: Tensor, latent: Tensor, counts: Tensor) -> Tensor:
    """Weights at which h roughly follows the latent quantiles of the response."""
    nodes = (
        flow.axis.at(torch.linspace(0, 1, 65, dtype=REAL))
        if flow.shape.smooth
        else flow.support.cuts
    )  # type: ignore[attr-defined]
    target = real(np.interp(nodes.numpy(), u.numpy(), latent.numpy()))
    table = flow.shape.basis(nodes)[0][:, 1:]
    rises = table.diff(dim=0).clamp(min=0)
    # Each function takes its share of the rise that is wanted wherever it rises.
    shares = rises / rises.sum(1, keepdim=True).clamp(min=1e-300)
    slopes = (target.diff().clamp(min=1e-2) @ shares) / rises.sum(0).clamp(min=1e-300)
    slopes = slopes.masked_fill(slopes <= 0, 1.0)
    middle = len(nodes) // 2
    return torch.cat([(target[middle] - table[middle] @ slopes)[None], slopes])


def parametrise(shape: Shape, gates: tuple[Gates, ...]) -> tuple[Monotone, Tensor]:
    """The rotation in which the penalties on the flows' roughness and differences are diagonal."""
    rising, spectra = shape.size - 1, [torch.linalg.eigh(g.roughness()) for g in gates]
    modes = torch.arange(rising, dtype=REAL)
    # The cosines are the eigenvectors of the first-difference penalty.
    cosines = torch.cos((modes[:, None] + 0.5) * modes * math.pi / max(rising, 1))
    within = torch.block_diag(torch.ones(1, 1, dtype=REAL), cosines / cosines.norm(dim=0))
    rotation = reduce(torch.kron, [*(vectors.contiguous() for _, vectors in spectra), within])
    is_rising = (torch.arange(shape.size) > 0).to(REAL)

    def spread(along: int | None, weights: Tensor) -> Tensor:
        parts = [
            v.where(v > 1e-9 * v.max(), 0.0) if j == along else v * 0 + 1
            for j, (v, _) in enumerate(spectra)
        ]
        return reduce(torch.kron, [*parts, weights])

    bends = torch.cat([modes.new_zeros(1), modes ** (2 * ROUGHNESS)])
    shapes = [spread(None, bends * shape.smooth)]
    for j, group in enumerate(gates):
        shapes.append(spread(j, is_rising * (group.smooth or (shape.smooth and rising > 1))))
        shapes.append(spread(j, (1 - is_rising) * group.smooth))
    penalties = torch.stack(shapes)
    return Monotone(rotation, spread(None, is_rising) > 0), penalties[penalties.any(1)]
