"""Functions of the response along which an effect may vary, each with mean 0 in training."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from drift_formula.distributions.support import Levels
from drift_formula.engine.design.quantile_scale import QuantileScale, tally
from drift_formula.engine.device import REAL, real
from drift_formula.flows.flow import Flow

SHOWN = 0.98  # of the events: the last few can take half the time axis, and say little of it
FUNCTIONS = 8  # the penalty seldom leaves an effect more than four degrees of freedom


@dataclass(frozen=True)
class ResponseBasis:
    """``table`` has a column for each function, and ``roughness`` its prior precision."""

    table: Tensor
    roughness: Tensor

    @property
    def points(self) -> Tensor:
        """The values at which an effect is shown."""
        raise NotImplementedError

    def functions(self, y: Tensor) -> Tensor:
        raise NotImplementedError


@dataclass(frozen=True)
class Periods(ResponseBasis):
    """Functions that are constant from one of the ``cuts`` up to and at the next.

    They are shown as curves through the periods' ``middles``, of which the first ``shown`` hold
    nearly all events.
    """

    cuts: Tensor
    middles: Tensor
    shown: int

    @classmethod
    def of(cls, times: np.ndarray, weights: np.ndarray, count: int) -> "Periods":
        """Equal steps of the events' ruler, and the smoothest modes of a second difference."""
        distinct, events = tally(times, weights)
        spacing = QuantileScale.of(distinct, events)
        marks = spacing.centre + spacing.spread * spacing.at(
            torch.linspace(0, 1, 2 * count + 1, dtype=REAL)
        )
        cuts, middles = marks[2:-1:2].contiguous(), marks[1::2].contiguous()
        shares = torch.bincount(torch.bucketize(real(distinct), cuts), real(events), count)
        bends = torch.eye(count, dtype=REAL).diff(n=2, dim=0)
        roughness, table = torch.linalg.eigh(bends.T @ bends)
        table[:, 1], roughness[1] = torch.linspace(-1, 1, count) * (3 / count) ** 0.5, 0.0
        kept = slice(1, min(1 + FUNCTIONS, int(shares.count_nonzero())))
        # The sign of an eigenvector is chance.
        table = table[:, kept] * table[-1, kept].sign() * count**0.5
        table -= shares @ table / shares.sum()
        shown = int((shares.cumsum(0) < SHOWN * shares.sum()).sum()) + 1
        return cls(table, roughness[kept] / roughness[2], cuts, middles, max(shown, 2))

    @property
    def points(self) -> Tensor:
        return self.middles[: self.shown]

    def functions(self, y: Tensor) -> Tensor:
        columns = [np.interp(y, self.middles, column) for column in self.table.T]
        return real(np.reshape(columns, (-1, len(y))).T)


@dataclass(frozen=True)
class FlowModes(ResponseBasis):
    """Combinations of a flow's own basis, so that each row's flow is still one of that basis."""

    flow: Flow

    @classmethod
    def of(cls, flow: Flow, weights: Tensor, y: Tensor, counts: Tensor) -> "FlowModes":
        """The first mode stretches the flow of these ``weights``, and the others bend it.

        Thresholds are all free, and weigh equally in the mean.
        """
        rising = flow.shape.size - 1
        if isinstance(flow.support, Levels):
            y, counts = flow.support.cuts, torch.ones(rising + 1, dtype=REAL)
        modes = torch.arange(min(rising, FUNCTIONS) if flow.shape.smooth else rising, dtype=REAL)
        places = (torch.arange(rising, dtype=REAL)[:, None] + 0.5) / max(rising, 1)
        slopes = weights[1:, None] * torch.cos(places * modes * math.pi)
        # Any common factor would do. This one makes the bends as large as the stretch.
        slopes *= modes + 1
        mean = counts @ flow.shape.basis(flow.standardise(y))[0] / counts.sum()
        roughness = modes**3 * (modes + 1) ** 2 * flow.shape.smooth / 4
        return cls(torch.cat([-(mean[1:] @ slopes)[None], slopes]), roughness, flow)

    @property
    def points(self) -> Tensor:
        flow = self.flow
        if isinstance(flow.support, Levels):
            return flow.support.cuts
        u = flow.spacing.at(torch.linspace(0.01, 0.99, 100, dtype=REAL))
        return flow.restore(u).unique()

    def functions(self, y: Tensor) -> Tensor:
        return self.flow.shape.basis(self.flow.standardise(y))[0] @ self.table
