"""Functions of one standardised variable, each with a Gaussian prior on their weights."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.interpolate import BSpline
from torch import Tensor

from drift_formula.engine.design.quantile_scale import Bins, QuantileScale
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


# The weight that a shaped curve's columns give to the whole range, beside the rows'. It keeps the
# directions that no row sees, without which a curve could not level off between two values.
_EVERYWHERE = 1e-3


@dataclass(frozen=True)
class Margin:
    """Orthonormal columns: a constant, a line unless cyclic, then ever rougher curves.

    The curves are the leading singular vectors of the Jacobian with respect to the output weights,
    scaled by their prior. ``roughness`` is each column's prior precision, 0 for the first two.
    Past each end of the training range the columns continue at ``slopes``.
    """

    spacing: QuantileScale
    features: Features
    projection: Tensor
    roughness: Tensor
    slopes: Tensor

    @classmethod
    def learn(
        cls,
        spacing: QuantileScale,
        features: Features,
        bins: Bins,
        curves: int,
        continued: bool,
        held: int = 0,
    ) -> "Margin":
        """``held`` is the derivative whose sign a shape fixes, if any."""
        u, shares = bins.points[:, 0], bins.weights / bins.weights.sum()
        if held and len(u) > 2:
            grid = spacing.at(torch.linspace(0, 1, 4 * curves, dtype=REAL))
            spread = torch.full_like(grid, _EVERYWHERE / len(grid))
            u, shares = torch.cat([u, grid]), torch.cat([shares * (1 - _EVERYWHERE), spread])
        mean = shares @ u
        sd = (shares @ (u - mean).square()).sqrt()
        plain = torch.tensor([[1.0, -mean / sd], [0.0, 1 / sd]], dtype=REAL)
        plain = plain[:, : 1 if spacing.period is not None or len(u) < 2 else 2]
        straight = torch.stack([torch.ones_like(u), u], 1) @ plain

        prior = features.prior()
        jacobian = features(u) @ prior
        fitted = (straight * shares[:, None]).T @ jacobian
        residual = shares.sqrt()[:, None] * (jacobian - straight @ fitted)
        _, sizes, directions = torch.linalg.svd(residual, full_matrices=False)
        floor = 1e-7 * (shares @ jacobian.square()).sum().sqrt()
        count = min(curves, int((sizes > floor).sum()))
        leading = directions[:count].T / sizes[:count]

        projection = torch.block_diag(plain, prior @ leading)
        projection[:2, plain.shape[1] :] = -plain @ fitted @ leading
        variances = sizes[:count].square()
        roughness = torch.cat([plain.new_zeros(plain.shape[1]), variances.sum() / variances])
        margin = cls(spacing, features, projection, roughness, plain.new_zeros(2, len(roughness)))
        if held == 2 and len(u) > 1:  # any line but the tangent could bend the wrong way
            return replace(margin, slopes=margin.derivative(1)[[0, -1]])
        if not continued or len(u) < 2:
            return margin
        # A secant over the outer stretch is steadier than the slope at the very end.
        outer, inner = (spacing.at(torch.tensor(at, dtype=REAL)) for at in ([0, 1], [0.03, 0.97]))
        return replace(margin, slopes=(margin(outer) - margin(inner)) / (outer - inner)[:, None])

    def derivative(self, order: int) -> Tensor:
        """Of splines' columns: its value at each end, and between them its B-spline coefficients.

        Within the range, the first or second derivative is everywhere a mean of these rows.
        """
        splines = self.features
        assert isinstance(splines, Splines)
        curves = BSpline(splines.knots.copy(), self.projection[2:].numpy(), splines.degree)
        slopes = curves.derivative(order)
        inner = slopes.c[1 : len(slopes.t) - slopes.k - 2]
        rows = np.insert(slopes(self.spacing.ends), 1, inner, axis=0)
        return real(rows) + self.projection[1] * (order == 1)

    def __call__(self, u: Tensor, combination: Tensor | None = None) -> Tensor:
        """The columns at u, or, more cheaply, their product with ``combination``."""
        projection, slopes = self.projection, self.slopes
        if combination is not None:
            projection, slopes = projection @ combination, slopes @ combination
        inside = u.clamp(*self.spacing.ends)
        beyond = u - inside
        plain = torch.stack(
            [torch.ones_like(u), inside, beyond.clamp(max=0), beyond.clamp(min=0)], 1
        )
        return torch.addmm(
            plain @ torch.cat([projection[:2], slopes]), self.features(inside), projection[2:]
        )
