"""Bases of functions of one standardised covariate: B-splines and layers of hidden units."""

import math
from dataclasses import dataclass, replace

import numpy as np
import scipy
import torch
from torch import Tensor

from drift_formula.engine.design.quantile_scale import Bins, QuantileScale
from drift_formula.engine.device import REAL, real
from drift_formula.engine.neural_network import Perceptron

# A unit's prior standard deviation is its width to this power, which gives the spectrum of a cubic
# smoothing spline.
AMPLITUDE = 1.5


class Basis:
    """Basis functions, with a Gaussian prior on their coefficients."""

    def __call__(self, u: Tensor) -> Tensor:
        raise NotImplementedError

    def prior(self) -> Tensor:
        """Return a matrix R such that R R' is the prior covariance of the coefficients."""
        raise NotImplementedError


def distance(u: Tensor, centres: Tensor, cyclic: bool) -> Tensor:
    """Return the signed distance from each value to each centre.

    For a cyclic covariate it is the chord of the circle, which is smooth and periodic.
    """
    gap = u[:, None] - centres
    return torch.sin(math.pi * gap) / math.pi if cyclic else gap


@dataclass(frozen=True)
class HiddenLayer(Basis):
    """The default basis of ``nb``: tanh units at several resolutions, few wide and many narrow."""

    centres: Tensor
    widths: Tensor
    amplitudes: Tensor
    cyclic: bool

    @classmethod
    def along(cls, quantile_scale: QuantileScale, counts: tuple[int, ...]) -> "HiddenLayer":
        placed = [quantile_scale.place(count) for count in counts]
        centres, widths = (torch.cat(parts) for parts in zip(*placed, strict=True))
        amplitudes = torch.cat([torch.full((c,), c**-AMPLITUDE, dtype=REAL) for c in counts])
        return cls(centres, widths, amplitudes, quantile_scale.period is not None)

    def __call__(self, u: Tensor) -> Tensor:
        slopes = 2 / self.widths
        if self.cyclic:
            # A bump (tanh(x + 1) - tanh(x - 1)) / 2 is sinh 2 / (cosh 2x + cosh 2), where x is the
            # `distance` in widths. The sine of a difference is a product of two matrices.
            angles, centres = math.pi * u, math.pi * self.centres
            turned = torch.stack([centres.cos(), -centres.sin()]) * (slopes / math.pi)
            doubled = torch.stack([angles.sin(), angles.cos()], 1) @ turned
            return math.sinh(2) / doubled.cosh().add_(math.cosh(2))
        # tanh(x) + 1 is twice the logistic function of 2x, and constants do not matter here.
        return torch.addcmul(-self.centres * slopes, u[:, None], slopes).sigmoid_()

    def prior(self) -> Tensor:
        return torch.diag(self.amplitudes)


@dataclass(frozen=True)
class NetworkFeatures(Basis):
    """The last hidden layer of a perceptron with the user's ``units`` and ``activation``."""

    network: Perceptron
    cyclic: bool

    @classmethod
    def along(
        cls,
        quantile_scale: QuantileScale,
        units: tuple[int, ...],
        activation: str,
        generator: torch.Generator,
    ) -> "NetworkFeatures":
        cyclic = quantile_scale.period is not None
        network = Perceptron.random((1 + cyclic, *units), activation, generator, gain=1.4)
        network = network.map(Tensor.double)
        if not cyclic:  # spread the first layer's units over the quantile scale
            network.biases[0][:] = -network.weights[0] * quantile_scale.place(units[0])[0]
        return cls(network, cyclic)

    def __call__(self, u: Tensor) -> Tensor:
        if self.cyclic:
            return self.network(torch.stack([(math.tau * u).cos(), (math.tau * u).sin()], 1))
        return self.network(u[:, None])

    def prior(self) -> Tensor:
        return torch.eye(self.network.biases[-1].shape[-1], dtype=REAL)


@dataclass(frozen=True)
class Splines(Basis):
    """P-splines: B-splines with knots on the quantile scale, and a second-difference penalty."""

    knots: np.ndarray
    degree: int
    cyclic: bool

    @classmethod
    def along(cls, quantile_scale: QuantileScale, count: int) -> "Splines":
        cyclic, degree = quantile_scale.period is not None, min(3, count - 1)
        spans = count if cyclic else count - degree
        knots = quantile_scale.at(torch.arange(-degree, spans + degree + 1, dtype=REAL) / spans)
        return cls(knots.numpy(), degree, cyclic)

    def __call__(self, u: Tensor) -> Tensor:
        # scipy refuses an array that is not aligned, as one may be that Dask has moved.
        values = scipy.interpolate.BSpline.design_matrix(
            u.numpy(), self.knots.copy(), self.degree, True
        ).toarray()
        if self.cyclic:
            values[:, : self.degree] += values[:, -self.degree :]
            values = values[:, : -self.degree]
        return real(values)

    def prior(self) -> Tensor:
        count = len(self.knots) - self.degree - 1
        if self.cyclic:
            identity = np.eye(count - self.degree)
            differences = np.roll(identity, 1, 1) - 2 * identity + np.roll(identity, -1, 1)
        else:
            # Differences divided at the Greville abscissae leave a straight line unpenalised.
            sites = np.convolve(self.knots[1:-1], np.ones(self.degree) / self.degree, "valid")
            differences = np.diff(np.diff(np.eye(count), axis=0) / np.diff(sites)[:, None], axis=0)
            differences /= np.abs(differences).max(1, keepdims=True, initial=0)
        return real(np.linalg.pinv(differences, rcond=1e-10))


# The weight of an even grid, beside the observations, in the basis of a shape-constrained curve. It
# keeps the directions that no observation sees, which let a curve level off between two values.
_GRID_WEIGHT = 1e-3


@dataclass(frozen=True)
class MarginalBasis:
    """The marginal basis of a smooth term in one covariate, in Demmler-Reinsch form.

    Its columns are orthonormal on the training data: a constant, a line unless the covariate is
    cyclic, and then curves of increasing roughness. The curves are the leading singular vectors of
    the basis functions scaled by their prior, so the penalty is diagonal.

    Attributes
    ----------
    projection
        The matrix that takes (1, u, basis functions) to the columns.
    roughness
        Each column's prior precision, which is 0 for the constant and the line.
    slopes
        The slopes with which the columns are extrapolated below and above the training range.
    """

    quantile_scale: QuantileScale
    features: Basis
    projection: Tensor
    roughness: Tensor
    slopes: Tensor

    @classmethod
    def learn(
        cls,
        quantile_scale: QuantileScale,
        features: Basis,
        bins: Bins,
        curves: int,
        extrapolate: bool,
        constrained_order: int = 0,
    ) -> "MarginalBasis":
        """Return a basis of at most ``curves`` curves, constant outside the data or extrapolated.

        ``constrained_order`` is the order of the derivative whose sign is constrained, or 0.
        """
        u, shares = bins.points[:, 0], bins.weights / bins.weights.sum()
        if constrained_order and len(u) > 2:
            grid = quantile_scale.at(torch.linspace(0, 1, 4 * curves, dtype=REAL))
            grid_weights = torch.full_like(grid, _GRID_WEIGHT / len(grid))
            u, shares = torch.cat([u, grid]), torch.cat([shares * (1 - _GRID_WEIGHT), grid_weights])
        mean = shares @ u
        sd = (shares @ (u - mean).square()).sqrt()
        linear = real([[1.0, float(-mean / sd)], [0.0, float(1 / sd)]])
        linear = linear[:, : 1 if quantile_scale.period is not None or len(u) < 2 else 2]
        straight = torch.stack([torch.ones_like(u), u], 1) @ linear

        prior = features.prior()
        jacobian = features(u) @ prior
        fitted = (straight * shares[:, None]).T @ jacobian
        residual = shares.sqrt()[:, None] * (jacobian - straight @ fitted)
        _, sizes, directions = torch.linalg.svd(residual, full_matrices=False)
        floor = 1e-7 * (shares @ jacobian.square()).sum().sqrt()
        count = min(curves, int((sizes > floor).sum()))
        leading = directions[:count].T / sizes[:count]

        projection = torch.block_diag(linear, prior @ leading)
        projection[:2, linear.shape[1] :] = -linear @ fitted @ leading
        variances = sizes[:count].square()
        roughness = torch.cat([linear.new_zeros(linear.shape[1]), variances.sum() / variances])
        margin = cls(
            quantile_scale, features, projection, roughness, linear.new_zeros(2, len(roughness))
        )
        if constrained_order == 2 and len(u) > 1:  # only the tangent keeps the curvature's sign
            return replace(margin, slopes=margin.derivative(1)[[0, -1]])
        if not extrapolate or len(u) < 2:
            return margin
        # A secant over the outer 3% varies less than the tangent at the end.
        ends = quantile_scale.at(real([0, 1, 0.03, 0.97]))
        (outer, inner), runs = margin(ends).split(2), ends[:2] - ends[2:]
        return replace(margin, slopes=(outer - inner) / runs[:, None])

    def derivative(self, order: int) -> Tensor:
        """Return a spline's derivative at each end, with its B-spline coefficients in between.

        Within the range, the first or second derivative is everywhere a convex combination of these
        rows, so their signs fix its sign.
        """
        splines = self.features
        assert isinstance(splines, Splines)
        curves = scipy.interpolate.BSpline(
            splines.knots.copy(), self.projection[2:].numpy(), splines.degree
        )
        slopes = curves.derivative(order)
        inner = slopes.c[1 : len(slopes.t) - slopes.k - 2]
        rows = np.insert(slopes(self.quantile_scale.ends), 1, inner, axis=0)
        return real(rows) + self.projection[1] * (order == 1)

    def __call__(self, u: Tensor, combination: Tensor | None = None) -> Tensor:
        """Return the columns at u, or, more cheaply, their product with ``combination``."""
        projection, slopes = self.projection, self.slopes
        if combination is not None:
            projection, slopes = projection @ combination, slopes @ combination
        inside = u.clamp(*self.quantile_scale.ends)
        beyond = u - inside
        linear = torch.stack(
            [torch.ones_like(u), inside, beyond.clamp(max=0), beyond.clamp(min=0)], 1
        )
        return torch.addmm(
            linear @ torch.cat([projection[:2], slopes]), self.features(inside), projection[2:]
        )
