"""The smooth terms of the baselines: thin plate regression splines, which are mgcv's default.

See Wood, "Thin plate regression splines" (2003).
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from scipy import linalg
from scipy.interpolate import CubicSpline
from scipy.sparse.linalg import eigsh
from torch import Tensor

from drift_formula.engine.design.quantile_scale import QuantileScale
from drift_formula.engine.device import REAL, real
from drift_formula.formula.spec import TermSpec
from drift_formula.terms.basis import Basis, Splines
from drift_formula.terms.smooth_construction import learn_smooth
from drift_formula.terms.term import Block, TermContext

BASIS_SIZE = 10  # mgcv's default
MOST_KNOTS = 300  # more would cost time and hardly change the leading eigenvectors


@dataclass(frozen=True)
class ThinPlate(Basis):
    """The smoothest natural cubic splines on some knots, each scaled to have unit roughness."""

    curves: CubicSpline

    @classmethod
    def on(cls, knots: np.ndarray, size: int) -> "ThinPlate":
        """Return the ``size - 2`` curves that, with a constant and a line, make a basis."""
        line = np.column_stack([np.ones(len(knots)), knots])
        kernel = np.abs(knots[:, None] - knots) ** 3
        if size < len(knots):
            start = np.random.default_rng(0).normal(size=len(knots))
            eigenvalues, leading = eigsh(kernel, size, v0=start)
        else:
            eigenvalues, leading = np.linalg.eigh(kernel)
        natural = leading @ linalg.null_space(line.T @ leading)
        roughness, rotation = np.linalg.eigh(natural.T @ kernel @ natural)
        usable = roughness > 1e-12 * np.abs(eigenvalues).max()  # and not rounding error
        curves = kernel @ natural @ rotation[:, usable] / np.sqrt(roughness[usable])
        return cls(CubicSpline(knots, curves, bc_type="natural"))

    def __call__(self, u: Tensor) -> Tensor:
        return real(self.curves(u.numpy()))

    def prior(self) -> Tensor:
        return torch.eye(self.curves.c.shape[-1], dtype=REAL)


def learn(spec: TermSpec, setting: TermContext) -> list[Block]:
    """Return the blocks of a spline or a tensor product. A periodic margin is a cyclic spline."""
    sizes = spec.k or (BASIS_SIZE,) * len(spec.arguments)

    def features(scale: QuantileScale, margin: int) -> Basis:
        if scale.period is not None:
            return Splines.along(scale, sizes[margin])
        values = real(setting.rows.numbers(spec.arguments[margin]))
        distinct = np.unique(scale.standardise(values).numpy())
        chosen = np.linspace(0, len(distinct) - 1, min(len(distinct), MOST_KNOTS)).astype(int)
        return ThinPlate.on(distinct[chosen], sizes[margin])

    return learn_smooth(spec, setting, features, sizes, math.prod(sizes))
