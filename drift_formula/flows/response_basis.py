"""Basis functions of the response, for effects that vary with it, as time-varying ones do."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from drift_formula.distributions.support import Levels
from drift_formula.engine.design.quantile_scale import QuantileScale, tally
from drift_formula.engine.device import REAL, real
from drift_formula.flows.flow import Flow

SHOWN = 0.98  # the fraction of events that plots cover: the last few can take half the time axis
FUNCTIONS = 8  # the penalty seldom leaves an effect more than four degrees of freedom


@dataclass(frozen=True)
class ResponseBasis:
    """Basis functions that have mean 0 in the training data.

    ``table`` has a column for each function, and ``roughness`` has each one's prior precision.
    """

    table: Tensor
    roughness: Tensor

    @property
    def points(self) -> Tensor:
        """The values of the response at which an effect is reported."""
        raise NotImplementedError

    def functions(self, y: Tensor) -> Tensor:
        raise NotImplementedError


@dataclass(frozen=True)
class Periods(ResponseBasis):
    """Step functions of time, constant on each interval (a, b] between ``cuts``.

    They are reported as curves through the periods' ``middles``. The first ``shown`` periods
    contain nearly all the events.
    """

    cuts: Tensor
    middles: Tensor
    shown: int

    @classmethod
    def of(cls, times: np.ndarray, weights: np.ndarray, count: int) -> "Periods":
        """Return the smoothest eigenvectors of a second-difference penalty on ``count`` periods.

        The periods are equal steps on the quantile scale of the event times.
        """
        distinct, events = tally(times, weights)
        quantile_scale = QuantileScale.of(distinct, events)
        edges = quantile_scale.centre + quantile_scale.spread * quantile_scale.at(
            torch.linspace(0, 1, 2 * count + 1, dtype=REAL)
        )
        cuts, middles = edges[2:-1:2].contiguous(), edges[1::2].contiguous()
        shares = torch.bincount(torch.bucketize(real(distinct), cuts), real(events), count)
        differences = torch.eye(count, dtype=REAL).diff(n=2, dim=0)
        roughness, table = torch.linalg.eigh(differences.T @ differences)
        table[:, 1], roughness[1] = torch.linspace(-1, 1, count) * (3 / count) ** 0.5, 0.0
        kept = slice(1, min(1 + FUNCTIONS, int(shares.count_nonzero())))
        # The sign of an eigenvector is arbitrary, so it is fixed here.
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
    """Combinations of a flow's basis functions, so that each row's flow stays in that basis."""

    flow: Flow

    @classmethod
    def of(cls, flow: Flow, weights: Tensor, y: Tensor, counts: Tensor) -> "FlowModes":
        """Return cosine perturbations of the slopes of the flow that has these ``weights``.

        The first rescales the flow, and the others bend it. For an ordinal response, every
        threshold is free and they have equal weights in the mean.
        """
        rising = flow.shape.size - 1
        if isinstance(flow.support, Levels):
            y, counts = flow.support.cuts, torch.ones(rising + 1, dtype=REAL)
        modes = torch.arange(min(rising, FUNCTIONS) if flow.shape.smooth else rising, dtype=REAL)
        places = (torch.arange(rising, dtype=REAL)[:, None] + 0.5) / max(rising, 1)
        slopes = weights[1:, None] * torch.cos(places * modes * math.pi)
        # The scaling is arbitrary. This one makes all the functions about equally large.
        slopes *= modes + 1
        mean = counts @ flow.shape.basis(flow.standardise(y))[0] / counts.sum()
        roughness = modes**3 * (modes + 1) ** 2 * flow.shape.smooth / 4
        return cls(torch.cat([-(mean[1:] @ slopes)[None], slopes]), roughness, flow)

    @property
    def points(self) -> Tensor:
        flow = self.flow
        if isinstance(flow.support, Levels):
            return flow.support.cuts
        u = flow.quantile_scale.at(torch.linspace(0.01, 0.99, 100, dtype=REAL))
        return flow.restore(u).unique()

    def functions(self, y: Tensor) -> Tensor:
        return self.flow.shape.basis(self.flow.standardise(y))[0] @ self.table
