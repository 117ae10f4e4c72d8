"""``nb2(x, z)`` as a layer of radial units, which prefers no direction."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from drift_formula.engine.design.quantile_scale import Bins, QuantileScale, bin_codes, tally
from drift_formula.engine.device import REAL, real
from drift_formula.terms.smooth import Smooth

_FEWEST_ROWS = 3  # from the mean of two rows, one who knows either has the other
CENTRES = 16  # along each side of the plane, which gives over two units for each column
ROWS = 2048  # whose units stay in cache
# The units' eigenvalues fall as rank^-1.5. To this power they fall as rank^-2.25, between the
# spectra of a thin-plate spline and of a Matérn 3/2 process.
DECAY = 1.5
FAR = 4.0  # standard deviations from the middle, beyond which a row is an outlier
# The length of the secant that continues a surface: the whole range of a uniform variable. An edge
# has few rows at each height, so a shorter one would carry its ripples far out.
SECANT = 2.5


def _plane(u: Tensor, origin: Tensor, whitening: Tensor) -> Tensor:
    """The whitened points, whose distance from the origin turns logarithmic far out."""
    v = (u - origin) @ whitening
    r = (v.norm(dim=1, keepdim=True) / FAR).clamp(min=1e-12)
    return v * (r.asinh() / r)


def _units(v: Tensor, centres: Tensor) -> Tensor:
    """exp(-r / 2) at a distance r, with its tip rounded over half the gap between centres."""
    # One product gives every squared distance, in the units that make the rest a power of 2.
    left = torch.column_stack([v, v.square().sum(1), v.new_ones(len(v))])
    right = torch.column_stack(
        [-2 * centres, v.new_ones(len(centres)), centres.square().sum(1) + 0.1**2]
    )
    return (left @ (right.T / math.log(4) ** 2)).sqrt_().neg_().exp2_()


@dataclass(frozen=True, kw_only=True)
class Radial(Smooth):
    """The two lines, the radial columns, the ``axial`` products if ``aligned``, any learnt units.

    ``whitening`` takes the variables to a plane where they are uncorrelated and of unit variance,
    so that neither their units nor their axes matter. A unit stands at each of the ``centres``
    there. ``projection`` cuts the units to their leading directions, each of prior ``precision``.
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
        """Radial units in place of the curved products, unless a variable has too few values."""
        if not tensor.continuous:
            return tensor
        straight, (origin, whitening) = tensor.own.sum(1) <= 1, _whitening(bins)
        plane = Bins(_plane(bins.points, origin, whitening), bins.weights)
        rulers = [QuantileScale.of(*tally(v.numpy(), bins.weights.numpy())) for v in plane.points.T]
        centres, cells = _centres(plane, rulers), plane.coarser(rulers, 2 * CENTRES)

        # The Nyström approximation to the kernel's eigenfunctions, less what other columns cover.
        u = torch.stack([cells.total(bins.weights * c) / cells.weights for c in bins.points.T], 1)
        shares = (cells.weights / cells.weights.sum()).sqrt()[:, None]
        covered = shares * tensor.products(u, torch.cat([tensor.lower, tensor.own[straight]]))
        values = shares * _units(_plane(u, origin, whitening), centres)
        values -= covered @ (torch.linalg.pinv(covered, rtol=1e-6) @ values)
        root = torch.linalg.cholesky(
            _units(centres, centres) + 1e-9 * torch.eye(len(centres), dtype=REAL)
        )
        jacobian = torch.linalg.solve_triangular(root, values.T, upper=False)
        sizes, directions = torch.linalg.eigh(jacobian @ jacobian.T)
        kept = (sizes > 1e-9).nonzero()[:, 0].flip(0)[: int((~straight).sum())]
        if not len(kept):
            return tensor
        leading, variances = directions[:, kept] / sizes[kept].sqrt(), sizes[kept] ** DECAY
        return cls(
            **vars(replace(tensor, own=tensor.own[straight])),
            origin=origin,
            whitening=whitening,
            centres=centres,
            projection=torch.linalg.solve_triangular(root.T, leading, upper=True),
            precision=variances.sum() / variances,
            axial=tensor.own[~straight],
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

    def further(self, u: Tensor, combination: Tensor | None = None) -> Tensor:
        """Beyond the data the columns go on along a secant, if the margins' columns do."""
        inside = self.within_range(u)
        held = self._inside(inside, combination)
        values = held.clone()
        for j, margin in enumerate(self.margins):
            beyond, along = (u - inside)[:, j], torch.arange(2) == j
            if (out := beyond != 0).any() and margin.slopes.any():
                low, high = margin.spacing.ends
                edge = inside[out]
                inner = (edge[:, j] - SECANT * beyond[out].sign()).clamp(low, high)
                rise = held[out] - self._inside(inner[:, None].where(along, edge), combination)
                values[out] += rise * (beyond[out] / (edge[:, j] - inner))[:, None]
        return values

    def _inside(self, u: Tensor, combination: Tensor | None) -> Tensor:
        learnt = super().further(u)
        if combination is None:
            radial = self._radial(u, self.projection)
            return torch.cat([radial, self.products(u, self._added), learnt], 1)
        sizes = len(self.precision), len(self._added), learnt.shape[1]
        of_units, of_products, of_learnt = combination.split(sizes)
        rest = self.combined(u, self._added, of_products) + learnt @ of_learnt
        return self._radial(u, self.projection @ of_units) + rest

    def _radial(self, u: Tensor, weights: Tensor) -> Tensor:
        """``units @ weights``, without holding the units of all rows."""
        chunks = _plane(u, self.origin, self.whitening).split(ROWS)
        return torch.cat([_units(v, self.centres) @ weights for v in chunks])


def _centres(plane: Bins, rulers: list[QuantileScale]) -> Tensor:
    """The mean of each cell's rows. Centres are saved, so that of a few is the cell's middle."""
    cells = plane.coarser(rulers, CENTRES)
    middles = (torch.arange(CENTRES, dtype=REAL) + 0.5) / CENTRES
    sides = zip(rulers, cells.points.T, strict=True)
    rounded = torch.stack(
        [ruler.at(middles)[bin_codes(v, ruler, CENTRES)] for ruler, v in sides], 1
    )
    assert cells.index is not None
    distinct = torch.column_stack([cells.index, plane.points]).unique(dim=0)[:, 0].long().bincount()
    return cells.points.where(distinct[:, None] >= _FEWEST_ROWS, rounded).unique(dim=0)


def _whitening(bins: Bins) -> tuple[Tensor, Tensor]:
    """The mean and an inverse root of the covariance, with Huber's weights on outliers."""
    v = bins.points  # standardised by quantiles, which is a robust start
    for _ in range(4):
        weights = bins.weights / (v.square().sum(1) / FAR**2).clamp(min=1)
        origin = weights @ bins.points / weights.sum()
        covariance = torch.cov(bins.points.T, correction=0, aweights=weights)
        sd = covariance.diagonal().sqrt()
        sizes, axes = torch.linalg.eigh(covariance / sd / sd[:, None])
        # The floor keeps the rounding of two all but equal variables from becoming a direction.
        whitening = axes / sizes.clamp(min=0.01).sqrt() @ axes.T / sd[:, None]
        v = (bins.points - origin) @ whitening
    # The fourth moment turns with the points, so the grid of centres follows them and not the axes.
    moment = (weights * torch.complex(*_plane(bins.points, origin, whitening).T) ** 4).sum()
    angle = float((-moment).angle()) / 4
    cos, sin = math.cos(angle), math.sin(angle)
    return origin, whitening @ real([[cos, -sin], [sin, cos]])
