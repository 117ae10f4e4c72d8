"""Many rows as a few weighted nodes, for an average whose every term is an integral.

A row's mean is a smooth function of its predictors. So it is computed only on a lattice of those,
and interpolated by polynomials of degree five. The error is about a millionth.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from drift_formula.distributions.support import Levels
from drift_formula.engine.device import real, whole
from drift_formula.families.distribution import PredictiveDistribution
from drift_formula.families.hazards.distribution import Competing
from drift_formula.predict import CHUNK_VALUES

_STENCIL = np.arange(-2.0, 4.0)
# A distribution changes little while its location moves by much less than its sigma.
_LOCATION_STEP, _SCALE_STEP = 1 / 8, 1 / 20
_FEWEST_ROWS = 2_000  # below which it is quick enough to integrate each row
_DOUBT = 1e-5  # the share of a value by which the last degree may change it
_MOST_PREDICTORS = 3  # each of which multiplies a row's nodes by six

# The position of a cause, and the name of one of its predictors.
Predictor = tuple[int, str]


def causes_of(conditional: PredictiveDistribution) -> tuple[PredictiveDistribution, ...]:
    return conditional.causes if isinstance(conditional, Competing) else (conditional,)


def with_causes(
    conditional: PredictiveDistribution, causes: list[PredictiveDistribution]
) -> PredictiveDistribution:
    return (
        Competing.of(causes[0], tuple(causes)) if isinstance(conditional, Competing) else causes[0]
    )


def _values(conditional: PredictiveDistribution, predictor: Predictor) -> Tensor:
    return causes_of(conditional)[predictor[0]].predictors[predictor[1]][0, 0]


def _lagrange(fractions: Tensor, points: int = len(_STENCIL)) -> Tensor:
    """The weight of each of the stencil's first points, at these places in its middle cell."""
    inverse = real(np.linalg.inv(np.vander(_STENCIL[:points], increasing=True)))
    weights = torch.linalg.vander(fractions, N=points) @ inverse
    return torch.nn.functional.pad(weights, (0, len(_STENCIL) - points))


@dataclass(frozen=True)
class Lattice:
    """Each row lies in a cell, which ``corners`` has for each predictor that varies.

    ``around`` has the nodes about each occupied cell, and ``occupied`` is each row's among those.
    ``sources`` has for each node a row that differs from it only in its predictors.
    """

    steps: dict[Predictor, float]
    corners: dict[Predictor, Tensor]
    nodes: dict[Predictor, Tensor]
    around: Tensor
    occupied: Tensor
    sources: np.ndarray

    @classmethod
    def of(cls, conditional: PredictiveDistribution, regardless: bool = False) -> "Lattice | None":
        """None where it would save little, unless it is wanted ``regardless``."""
        count, steps, causes = len(conditional), dict[Predictor, float](), causes_of(conditional)
        if not all(cause.interpolates for cause in causes):
            return None
        for place, cause in enumerate(causes):
            steps[place, "location"] = _LOCATION_STEP * float(cause.resolution().detach().min())
            for name, eta in list(cause.predictors.items())[1:]:
                if eta.min() < eta.max():
                    steps[place, name] = _SCALE_STEP
        if count < _FEWEST_ROWS or len(steps) > _MOST_PREDICTORS:
            return None
        corners = {key: (_values(conditional, key) / step).floor() for key, step in steps.items()}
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

    def masses(self, conditional: PredictiveDistribution, shares: Tensor, some: slice) -> Tensor:
        """Each node's part of some rows' shares, which autograd can follow to their predictors."""
        parts = shares[some, None]
        for key, step in self.steps.items():
            weights = _lagrange(_values(conditional, key) / step - self.corners[key][some])
            parts = (parts[:, :, None] * weights[:, None]).flatten(1)
        places = self.around[self.occupied[some]].ravel()
        return parts.new_zeros(len(self.sources)).index_add(0, places, parts.ravel())

    def at_rows(
        self, conditional: PredictiveDistribution, values: Tensor, some: slice, points: int
    ) -> Tensor:
        """Some rows' values from those of the nodes, by so many points along each predictor."""
        found = values[self.around[self.occupied[some]]]
        for key, step in self.steps.items():
            fractions = _values(conditional, key)[some] / step - self.corners[key][some]
            weights = _lagrange(fractions, points)[:, :, None]
            found = (weights * found.view(len(found), len(_STENCIL), -1)).sum(1)
        return found

    def moved(self, sources: PredictiveDistribution, some: slice) -> PredictiveDistribution:
        """The distributions at some nodes, from those of their sources.

        The predictors stay in autograd's graph, with no slope, since quadrature asks if they are.
        """
        causes = list(causes_of(sources))
        for (place, name), nodes in self.nodes.items():
            values = nodes[some] + 0 * causes[place].predictors[name]
            causes[place] = causes[place].with_predictors({name: values})
        return with_causes(sources, causes)


def by_lattice(
    conditional: PredictiveDistribution, integrate: Callable[[PredictiveDistribution], Tensor]
) -> Tensor:
    """What ``integrate`` gives, as (rows, points), but interpolated where that is safe and quick.

    A row is integrated itself if a polynomial of one degree less gives another answer.
    """
    many = len(conditional) >= _FEWEST_ROWS and len(conditional.location) == 1
    if not many or isinstance(conditional.support, Levels):
        return integrate(conditional)
    if (lattice := Lattice.of(conditional)) is None:
        return integrate(conditional)
    values = integrate(lattice.moved(conditional.take(whole(lattice.sources)), slice(None)))
    found = values.new_empty(len(conditional), values.shape[1])
    sure = torch.ones(len(found), dtype=torch.bool)
    size = CHUNK_VALUES // (lattice.around.shape[1] * values.shape[1]) + 1
    for some in (slice(start, start + size) for start in range(0, len(found), size)):
        found[some], rough = (lattice.at_rows(conditional, values, some, k) for k in (6, 5))
        sure[some] = ((found[some] - rough).abs() <= _DOUBT * found[some].abs()).all(1)
    # Rounding must not take a mean past its bound, or a restricted mean past its limit.
    found = found.fmax(values.amin(0)).fmin(values.amax(0))
    doubtful = (~sure).nonzero()[:, 0]
    found[doubtful] = integrate(conditional.take(doubtful))
    return found


def _codes(keys: np.ndarray) -> np.ndarray:
    """The same number for equal rows."""
    return pd.DataFrame(keys).groupby(list(range(keys.shape[1]))).ngroup().to_numpy()


def _distinct(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The distinct rows, the position of each one's first, and each row's place among them."""
    first = np.unique(codes := _codes(keys), return_index=True)[1]
    return keys[first], first, codes
