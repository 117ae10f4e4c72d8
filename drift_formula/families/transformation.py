"""A model's reference flow, and its designs on rows with a response."""

from dataclasses import dataclass
from functools import reduce

import numpy as np
import torch
from torch import Tensor

from drift_formula.data.dataset import Dataset
from drift_formula.engine.binning import EXACT_ROWS, Bins, bin_codes
from drift_formula.engine.design import Columns, DesignMatrix
from drift_formula.engine.device import REAL, real
from drift_formula.engine.spacing import Spacing, tally
from drift_formula.families.censored_likelihood import EXACT, Bounds
from drift_formula.flows.flow import Flow
from drift_formula.flows.monotone import Monotone
from drift_formula.records import record
from drift_formula.terms.flow_term import FlowTerm


@record("reference")
@dataclass(frozen=True)
class Reference:
    """The flow, with a set of weights for each gate.

    A ``fixed`` flow is the standardised response itself and has no parameters: the location and
    the scale have intercepts instead.
    """

    flow: Flow
    flow_terms: tuple[FlowTerm, ...]
    monotone: Monotone
    fixed: bool

    def mixing(self, rows: Dataset) -> Tensor:
        """Each row's weight on each gate: one row for all if there are none."""
        return reduce(
            row_products,
            (flow_terms(rows) for flow_terms in self.flow_terms),
            torch.ones(1, 1, dtype=REAL),
        )

    def constants(self, rows: Dataset) -> list[Columns]:
        """The columns that a learnt flow implies: a constant, and one for each stratum."""
        dummies = [Columns.dummies(g.codes(rows), g.count) for g in self.flow_terms if not g.smooth]
        return [] if self.fixed else [Columns.of(torch.ones(len(rows), 1, dtype=REAL)), *dummies]

    def weights(self, theta: Tensor, rows: Dataset) -> Tensor:
        """(draws, rows, basis functions), for ``theta`` with a row per draw."""
        if self.fixed:
            return theta.new_tensor([0.0, 1.0]).expand(len(theta), 1, 2)
        weights = self.monotone.weights(theta).view(len(theta), -1, self.flow.shape.size)
        return self.mixing(rows) @ weights

    def perturbed(self, theta: Tensor, steps: Tensor) -> Tensor:
        """Parameters whose flows follow these steps to first order, and still increase.

        A weight that the data barely fix is kept within 90% of its estimate on either side. The
        constants make up for that at the middle of the response.
        """
        if self.fixed:
            return steps
        monotone, middle = self.monotone, self.flow.shape.basis(theta.new_zeros(()))[0]
        weights, wanted = monotone.weights(theta), steps @ monotone.jacobian(theta).T
        reach = (0.9 * weights).abs().clamp(min=1e-300)
        change = torch.where(monotone.positive, reach * (wanted / reach).tanh(), wanted)
        missed = (wanted - change).view(len(steps), -1, len(middle)) @ middle
        change[:, :: len(middle)] += missed
        return monotone.parameters(weights + change)

    def designs(self, bounds: Bounds, rows: Dataset) -> dict[str, DesignMatrix]:
        """The design of each of the flow's channels on the training rows."""
        designs = {}
        zero = torch.zeros((), dtype=REAL).expand(len(rows))
        exact = bool((bounds.kind == EXACT).any())
        for name, y in bounds.points.items():
            u = self.flow.standardise(y)
            if self.fixed:
                values, slopes = DesignMatrix((), u), DesignMatrix((), zero + 1)
            else:
                # The two ends of an interval must never share a bin.
                tables, index = self._tables(u, rows, rounded="second" not in bounds.points)
                values, slopes = (
                    DesignMatrix((Columns.of(table, index),), zero) for table in tables
                )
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
            count = min(max(512, 8192 // mixing.shape[1]), 4096) if rounded else len(distinct)
            spacing = Spacing.of(distinct, counts)
            codes = bin_codes(
                spacing.standardise(u), spacing, count, spacing.standardise(real(distinct))
            )
            values = [u, *mixing.unbind(1)] if self.flow_terms else [u]
            bins = Bins.of(
                values, real(rows.weights), [codes, *(g.codes(rows) for g in self.flow_terms)]
            )
            u, index = bins.points[:, 0], bins.index
            mixing = bins.points[:, 1:] if self.flow_terms else mixing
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
