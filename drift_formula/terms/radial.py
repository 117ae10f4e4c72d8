"""``nb2(x, z)`` as an isotropic surface: a low-rank basis of radial functions."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from drift_formula.engine.design.matrix import CACHE_CELLS
from drift_formula.engine.design.quantile_scale import Bins, QuantileScale, bin_codes, tally
from drift_formula.engine.device import REAL, real
from drift_formula.terms.smooth import Smooth

_MIN_CELL_SIZE = 3  # the mean of two observations would disclose one to anyone who knows the other
CENTRES = 16  # along each axis, which gives over two radial functions per column
# The kernel's eigenvalues decay as rank^-1.5. Raised to this power they decay as rank^-2.25,
# between the spectra of a thin-plate spline and of a Matérn 3/2 process.
DECAY = 1.5
FAR = 4.0  # standard deviations from the centre, beyond which an observation is an outlier
# The length of the secant that extrapolates a surface: the whole range of a uniform covariate. The
# data are sparse along an edge, so a shorter secant would extrapolate noise.
SECANT = 2.5


def _plane(u: Tensor, origin: Tensor, whitening: Tensor) -> Tensor:
    """Return the whitened points, with large distances from the origin compressed by asinh."""
    v = (u - origin) @ whitening
    r = (v.norm(dim=1, keepdim=True) / FAR).clamp(min=1e-12)
    return v * (r.asinh() / r)


def _kernel(v: Tensor, centres: Tensor) -> Tensor:
    """Return the exponential kernel exp(-r / 2), smoothed near r = 0 over half a grid step."""
    # One matrix product gives every squared distance, scaled so that the kernel is a power of 2.
    left = torch.column_stack([v, v.square().sum(1), v.new_ones(len(v))])
    right = torch.column_stack(
        [-2 * centres, v.new_ones(len(centres)), centres.square().sum(1) + 0.1**2]
    )
    return (left @ (right.T / math.log(4) ** 2)).sqrt_().neg_().exp2_()


@dataclass(frozen=True, kw_only=True)
class Radial(Smooth):
    """A surface whose curved tensor products are replaced by radial basis functions.

    Its columns are the two linear effects, the radial columns, the tensor products ``axial`` if
    ``aligned``, and any learnt units.

    Attributes
    ----------
    origin, whitening
        The map to a plane where the covariates are uncorrelated and have unit variance, so that
        neither their units nor a rotation of them matters.
    centres
        The centres of the radial functions in that plane.
    projection, precision
        The matrix that reduces the radial functions to their leading eigenvectors, and the prior
        precision of each.
    """

    origin: Tensor
    whitening: Tensor
    centres: Tensor
    projection: Tensor
    precision: Tensor
    axial: Tensor
    aligned: bool = False

    @classmethod
    def of(cls, tensor: Smooth, bins: Bins) -> Smooth:
        """Return the radial form of a tensor product, unless a covariate has too few values."""
        if not tensor.continuous:
            return tensor
        straight, (origin, whitening) = tensor.kept.sum(1) <= 1, _whitening(bins)
        plane = Bins(_plane(bins.points, origin, whitening), bins.weights)
        scales = [QuantileScale.of(*tally(v.numpy(), bins.weights.numpy())) for v in plane.points.T]
        centres, cells = _centres(plane, scales), plane.coarser(scales, 2 * CENTRES)

        # The Nyström approximation to the kernel's eigenfunctions, with the other columns regressed
        # out.
        u = torch.stack([cells.total(bins.weights * c) / cells.weights for c in bins.points.T], 1)
        shares = (cells.weights / cells.weights.sum()).sqrt()[:, None]
        covered = shares * tensor.products(u, torch.cat([tensor.lower, tensor.kept[straight]]))
        values = shares * _kernel(_plane(u, origin, whitening), centres)
        values -= covered @ (torch.linalg.pinv(covered, rtol=1e-6) @ values)
        root = torch.linalg.cholesky(
            _kernel(centres, centres) + 1e-9 * torch.eye(len(centres), dtype=REAL)
        )
        jacobian = torch.linalg.solve_triangular(root, values.T, upper=False)
        sizes, directions = torch.linalg.eigh(jacobian @ jacobian.T)
        kept = (sizes > 1e-9).nonzero()[:, 0].flip(0)[: int((~straight).sum())]
        if not len(kept):
            return tensor
        leading, variances = directions[:, kept] / sizes[kept].sqrt(), sizes[kept] ** DECAY
        return cls(
            **vars(replace(tensor, kept=tensor.kept[straight])),
            origin=origin,
            whitening=whitening,
            centres=centres,
            projection=torch.linalg.solve_triangular(root.T, leading, upper=True),
            precision=variances.sum() / variances,
            axial=tensor.kept[~straight],
        )

    @property
    def _added(self) -> Tensor:
        return self.axial if self.aligned else self.axial[:0]

    def fixed_penalties(self) -> Tensor:
        added = self.roughness(self._added)
        return torch.block_diag(super().fixed_penalties(), self.precision[None], added)

    @property
    def searched(self) -> tuple[int, int]:
        width, units = super().searched
        return len(self._added) + width, 0 if self.aligned else units

    def extra_columns(self, u: Tensor, combination: Tensor | None = None) -> Tensor:
        """Return the columns, extrapolated along a secant if the margins are extrapolated."""
        inside = self.within_range(u)
        clipped = self._inside(inside, combination)
        values = clipped.clone()
        for j, margin in enumerate(self.margins):
            beyond, along = (u - inside)[:, j], torch.arange(2) == j
            if (out := beyond != 0).any() and margin.slopes.any():
                low, high = margin.quantile_scale.ends
                edge = inside[out]
                inner = (edge[:, j] - SECANT * beyond[out].sign()).clamp(low, high)
                rise = clipped[out] - self._inside(inner[:, None].where(along, edge), combination)
                values[out] += rise * (beyond[out] / (edge[:, j] - inner))[:, None]
        return values

    def _inside(self, u: Tensor, combination: Tensor | None) -> Tensor:
        learnt = super().extra_columns(u)
        if combination is None:
            radial = self._radial(u, self.projection)
            return torch.cat([radial, self.products(u, self._added), learnt], 1)
        sizes = len(self.precision), len(self._added), learnt.shape[1]
        of_units, of_products, of_learnt = combination.split(sizes)
        rest = self.combined(u, self._added, of_products) + learnt @ of_learnt
        return self._radial(u, self.projection @ of_units) + rest

    def _radial(self, u: Tensor, weights: Tensor) -> Tensor:
        """Return kernel @ weights, without holding the kernel matrix of all rows in memory."""
        chunks = _plane(u, self.origin, self.whitening).split(CACHE_CELLS // CENTRES**2)
        return torch.cat([_kernel(v, self.centres) @ weights for v in chunks])


def _centres(plane: Bins, scales: list[QuantileScale]) -> Tensor:
    """Return the mean of the points in each cell of a grid.

    Centres are saved, so a cell with very few distinct points gets its midpoint instead.
    """
    cells = plane.coarser(scales, CENTRES)
    middles = (torch.arange(CENTRES, dtype=REAL) + 0.5) / CENTRES
    sides = zip(scales, cells.points.T, strict=True)
    rounded = torch.stack(
        [scale.at(middles)[bin_codes(v, scale, CENTRES)] for scale, v in sides], 1
    )
    assert cells.index is not None
    distinct = torch.column_stack([cells.index, plane.points]).unique(dim=0)[:, 0].long().bincount()
    return cells.points.where(distinct[:, None] >= _MIN_CELL_SIZE, rounded).unique(dim=0)


def _whitening(bins: Bins) -> tuple[Tensor, Tensor]:
    """Return the mean and an inverse square root of the covariance, with Huber's weights."""
    v = bins.points  # standardised by quantiles, which is a robust start
    for _ in range(4):
        weights = bins.weights / (v.square().sum(1) / FAR**2).clamp(min=1)
        origin = weights @ bins.points / weights.sum()
        covariance = torch.cov(bins.points.T, correction=0, aweights=weights)
        sd = covariance.diagonal().sqrt()
        sizes, axes = torch.linalg.eigh(covariance / sd / sd[:, None])
        # The floor stops rounding error between two nearly equal covariates becoming a direction.
        whitening = axes / sizes.clamp(min=0.01).sqrt() @ axes.T / sd[:, None]
        v = (bins.points - origin) @ whitening
    # The fourth moment rotates with the points, so the grid of centres is equivariant.
    moment = (weights * torch.complex(*_plane(bins.points, origin, whitening).T) ** 4).sum()
    angle = float((-moment).angle()) / 4
    cos, sin = math.cos(angle), math.sin(angle)
    return origin, whitening @ real([[cos, -sin], [sin, cos]])
