"""Functions of one standardised variable, each with a Gaussian prior on their weights."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from scipy.interpolate import BSpline
from torch import Tensor

from drift_formula.engine.design.quantile_scale import QuantileScale
from drift_formula.engine.device import REAL, real
from drift_formula.engine.perceptron import Perceptron
from drift_formula.flows.shapes import tanh

# A unit's prior sd is its width to this power, which gives a cubic smoothing spline's spectrum.
AMPLITUDE = 1.5


class Features:
    def __call__(self, u: Tensor) -> Tensor:
        raise NotImplementedError

    def prior(self) -> Tensor:
        """A root of the weights' prior covariance."""
        raise NotImplementedError


def distance(u: Tensor, centres: Tensor, cyclic: bool) -> Tensor:
    """From each value to each centre. Round a cycle it is the chord, which is smooth."""
    gap = u[:, None] - centres
    return torch.sin(math.pi * gap) / math.pi if cyclic else gap


def bump(gap: Tensor, widths: Tensor, reach: Tensor) -> Tensor:
    """The difference of two tanh units, ``reach`` to either side."""
    return (tanh((gap + reach) / widths) - tanh((gap - reach) / widths)) / 2


@dataclass(frozen=True)
class HiddenLayer(Features):
    """The default network's tanh units: a few wide ones, and ever more narrow ones."""

    centres: Tensor
    widths: Tensor
    amplitudes: Tensor
    cyclic: bool

    @classmethod
    def along(cls, spacing: QuantileScale, counts: tuple[int, ...]) -> "HiddenLayer":
        placed = [spacing.place(count) for count in counts]
        centres, widths = (torch.cat(parts) for parts in zip(*placed, strict=True))
        amplitudes = torch.cat([torch.full((c,), c**-AMPLITUDE, dtype=REAL) for c in counts])
        return cls(centres, widths, amplitudes, spacing.period is not None)

    def __call__(self, u: Tensor) -> Tensor:
        if self.cyclic:
            return bump(distance(u, self.centres, True), self.widths, self.widths)
        # tanh(x) + 1 is twice the logistic function of 2x, and constants do not matter here.
        slopes = 2 / self.widths
        return torch.addcmul(-self.centres * slopes, u[:, None], slopes).sigmoid_()

    def prior(self) -> Tensor:
        return torch.diag(self.amplitudes)


@dataclass(frozen=True)
class NetworkFeatures(Features):
    """The last hidden layer of a perceptron of the user's choice."""

    network: Perceptron
    cyclic: bool

    @classmethod
    def along(
        cls,
        spacing: QuantileScale,
        units: tuple[int, ...],
        activation: str,
        generator: torch.Generator,
    ) -> "NetworkFeatures":
        cyclic = spacing.period is not None
        network = Perceptron.random((1 + cyclic, *units), activation, generator, gain=1.4)
        network = network.map(Tensor.double)
        if not cyclic:  # the first layer bends at points spread along the ruler
            network.biases[0][:] = -network.weights[0] * spacing.place(units[0])[0]
        return cls(network, cyclic)

    def __call__(self, u: Tensor) -> Tensor:
        if self.cyclic:
            return self.network(torch.stack([(math.tau * u).cos(), (math.tau * u).sin()], 1))
        return self.network(u[:, None])

    def prior(self) -> Tensor:
        return torch.eye(self.network.biases[-1].shape[-1], dtype=REAL)


@dataclass(frozen=True)
class Splines(Features):
    """B-splines with knots along the ruler, under a penalty on second differences."""

    knots: np.ndarray
    degree: int
    cyclic: bool

    @classmethod
    def along(cls, spacing: QuantileScale, count: int) -> "Splines":
        cyclic, degree = spacing.period is not None, min(3, count - 1)
        spans = count if cyclic else count - degree
        knots = spacing.at(torch.arange(-degree, spans + degree + 1, dtype=REAL) / spans)
        return cls(knots.numpy(), degree, cyclic)

    def __call__(self, u: Tensor) -> Tensor:
        # scipy refuses an array that is not aligned, as one may be that Dask has moved.
        values = BSpline.design_matrix(u.numpy(), self.knots.copy(), self.degree, True).toarray()
        if self.cyclic:
            values[:, : self.degree] += values[:, -self.degree :]
            values = values[:, : -self.degree]
        return real(values)

    def prior(self) -> Tensor:
        count = len(self.knots) - self.degree - 1
        if self.cyclic:
            identity = np.eye(count - self.degree)
            bends = np.roll(identity, 1, 1) - 2 * identity + np.roll(identity, -1, 1)
        else:
            # Differences divided at the Greville abscissae leave a straight line unpenalised.
            sites = np.convolve(self.knots[1:-1], np.ones(self.degree) / self.degree, "valid")
            bends = np.diff(np.diff(np.eye(count), axis=0) / np.diff(sites)[:, None], axis=0)
            bends /= np.abs(bends).max(1, keepdims=True, initial=0)
        return real(np.linalg.pinv(bends, rcond=1e-10))
