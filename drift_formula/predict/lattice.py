"""Interpolation of integrals, such as means, between many rows.

A row's mean is a smooth function of its linear predictors. So it is computed only on a lattice of
their values, and interpolated by polynomials of degree five. The relative error is about 1e-6.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from drift_formula.data.dataset import distinct_rows
from drift_formula.distributions.support import Levels
from drift_formula.engine.device import real, whole
from drift_formula.families.distribution import PredictiveDistribution
from drift_formula.predict import CHUNK_VALUES

_STENCIL = np.arange(-2.0, 4.0)  # the six nodes around the cell from 0 to 1
# A distribution changes little while its location moves by much less than its sigma.
_LOCATION_STEP, _SCALE_STEP = 1 / 8, 1 / 20
_ZERO_STEP = 1 / 5  # an integral is linear in the probability of a zero, so this is for expit alone
_FEWEST_ROWS = 2_000  # below which it is quick enough to integrate each row
FEWEST_AVERAGED = 500  # the same for an average, which integrates each row several times
# The relative difference between degrees four and five up to which interpolation is trusted.
_DOUBT = 1e-5
_MOST_PREDICTORS = 3  # each of which multiplies a row's nodes by six

# The position of a cause, and the name of one of its predictors.
Predictor = tuple[int, str]


def _values(distribution: PredictiveDistribution, predictor: Predictor) -> Tensor:
    return distribution.by_cause[predictor[0]].predictors[predictor[1]][0, 0]


def _lagrange(fractions: Tensor, points: int = len(_STENCIL)) -> Tensor:
    """Return the Lagrange weights of the stencil's first points, for places in its middle cell."""
    inverse = real(np.linalg.inv(np.vander(_STENCIL[:points], increasing=True)))
    weights = torch.linalg.vander(fractions, N=points) @ inverse
    return torch.nn.functional.pad(weights, (0, len(_STENCIL) - points))


@dataclass(frozen=True)
class Lattice:
    """A regular grid over the linear predictors, with nodes only where there are rows.

    Attributes
    ----------
    steps : dict
        The spacing along each linear predictor that varies.
    corners : dict
        The lower corner of each row's cell, in steps.
    nodes : dict
        The linear predictors at each node.
    around : Tensor
        For each cell that holds a row, the nodes of its stencil.
    occupied : Tensor
        Each row's cell, as an index into ``around``.
    sources : ndarray
        For each node, a row that differs from it only in its linear predictors.
    """

    steps: dict[Predictor, float]
    corners: dict[Predictor, Tensor]
    nodes: dict[Predictor, Tensor]
    around: Tensor
    occupied: Tensor
    sources: np.ndarray

    @classmethod
    def of(cls, distribution: PredictiveDistribution, regardless: bool = False) -> "Lattice | None":
        """Return the lattice, or None if it saves little and is not wanted ``regardless``."""
        count, steps, causes = len(distribution), dict[Predictor, float](), distribution.by_cause
        if not all(cause.interpolates for cause in causes):
            return None
        for place, cause in enumerate(causes):
            steps[place, "location"] = _LOCATION_STEP * float(cause.resolution().detach().min())
            for name, eta in list(cause.predictors.items())[1:]:
                if eta.min() < eta.max():
                    steps[place, name] = _ZERO_STEP if name == "zero" else _SCALE_STEP
        if count < FEWEST_AVERAGED or len(steps) > _MOST_PREDICTORS:
            return None
        corners = {key: (_values(distribution, key) / step).floor() for key, step in steps.items()}
        shapes = [_codes(each.numpy()) for cause in causes for each in cause.shape_parameters()]
        shape = _codes(np.column_stack([np.broadcast_to(codes, count) for codes in shapes]))
        cells, rows, occupied = _distinct(np.column_stack([shape, *corners.values()]))
        if len(cells) > count / 2 and not regardless:
            return None
        offsets = np.stack(np.meshgrid([0.0], *[_STENCIL] * len(steps), indexing="ij"), axis=-1)
        near = cells[:, None] + offsets.reshape(-1, cells.shape[1])
        nodes, first, around = _distinct(near.reshape(-1, cells.shape[1]))
        if len(nodes) > count / 2 and not regardless:
            return None
        values = {key: real(nodes[:, j] * step) for j, (key, step) in enumerate(steps.items(), 1)}
        places = whole(around.reshape(len(cells), -1)), whole(occupied)
        return cls(steps, corners, values, *places, rows[first // near.shape[1]])

    def masses(self, distribution: PredictiveDistribution, shares: Tensor, some: slice) -> Tensor:
        """Spread some rows' shares over the nodes, differentiably in their linear predictors."""
        parts = shares[some, None]
        for key, step in self.steps.items():
            weights = _lagrange(_values(distribution, key) / step - self.corners[key][some])
            parts = (parts[:, :, None] * weights[:, None]).flatten(1)
        places = self.around[self.occupied[some]].ravel()
        return parts.new_zeros(len(self.sources)).index_add(0, places, parts.ravel())

    def at_rows(
        self, distribution: PredictiveDistribution, values: Tensor, some: slice, points: int
    ) -> Tensor:
        """Interpolate the nodes' values at some rows, with this many points along each axis."""
        found = values[self.around[self.occupied[some]]]
        for key, step in self.steps.items():
            fractions = _values(distribution, key)[some] / step - self.corners[key][some]
            weights = _lagrange(fractions, points)[:, :, None]
            found = (weights * found.view(len(found), len(_STENCIL), -1)).sum(1)
        return found

    def moved(self, sources: PredictiveDistribution, some: slice) -> PredictiveDistribution:
        """Return the distributions at some nodes, given those of their sources.

        The linear predictors stay in the autograd graph with a zero gradient, because the
        quadrature checks whether they require one.
        """
        causes = list(sources.by_cause)
        for (place, name), nodes in self.nodes.items():
            values = nodes[some] + 0 * causes[place].predictors[name]
            causes[place] = causes[place].with_predictors({name: values})
        return sources.with_causes(causes)


def by_lattice(
    distribution: PredictiveDistribution,
    integrate: Callable[[PredictiveDistribution], Tensor],
    fewest: int = _FEWEST_ROWS,
) -> Tensor:
    """Return ``integrate`` as (rows, points), by interpolation where that is accurate and faster.

    A row is integrated directly if there are under ``fewest`` rows, or if a polynomial of one
    degree less gives it a different answer.
    """
    many = len(distribution) >= fewest and len(distribution.location) == 1
    if not many or isinstance(distribution.support, Levels):
        return integrate(distribution)
    if (lattice := Lattice.of(distribution)) is None:
        return integrate(distribution)
    values = integrate(lattice.moved(distribution.take(whole(lattice.sources)), slice(None)))
    found = values.new_empty(len(distribution), values.shape[1])
    sure = torch.ones(len(found), dtype=torch.bool)
    size = CHUNK_VALUES // (lattice.around.shape[1] * values.shape[1]) + 1
    for some in (slice(start, start + size) for start in range(0, len(found), size)):
        found[some], rough = (lattice.at_rows(distribution, values, some, k) for k in (6, 5))
        sure[some] = ((found[some] - rough).abs() <= _DOUBT * found[some].abs()).all(1)
    # Rounding must not take a mean past its bound, or a restricted mean past its limit.
    found = found.fmax(values.amin(0)).fmin(values.amax(0))
    doubtful = (~sure).nonzero()[:, 0]
    found[doubtful] = integrate(distribution.take(doubtful))
    return found


def _codes(keys: np.ndarray) -> np.ndarray:
    """Return an integer for each row that is the same for equal rows."""
    return distinct_rows(keys.T, len(keys))[1]


def _distinct(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the distinct rows, the index of an occurrence of each, and each row's code."""
    examples, codes = distinct_rows(keys.T, len(keys))
    return keys[examples], examples, codes
