"""One variable's share of a smooth term: its features, cut to their leading directions."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.interpolate import BSpline
from torch import Tensor

from drift_formula.engine.design.binning import Bins
from drift_formula.engine.design.quantile_scale import QuantileScale
from drift_formula.engine.device import REAL, real
from drift_formula.terms.features import Features, Splines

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
