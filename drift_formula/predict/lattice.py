"""Interpolation of integrals, such as means, between many rows.

A row's mean is a smooth function of its linear predictors. So it is computed only on a lattice of
their values, and interpolated by polynomials of degree five. The relative error is about 1e-6.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from drift_formula.data.dataset import distinct_rows
from drift_formula.distributions.support import Levels
from drift_formula.engine.design.matrix import Rows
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


def values_of(distribution: PredictiveDistribution, predictor: Predictor) -> Tensor:
    return distribution.by_cause[predictor[0]].predictors[predictor[1]][0, 0]


@cache
def _lagrange() -> np.ndarray:
    """Return the coefficients of the stencil's weights, as (kinds, powers, nodes).

    They are polynomials of the place in the middle cell. The first kind interpolates, the second
    gives the slope of that, and the third interpolates with one degree less.
    """
    full, rough = (np.linalg.inv(np.vander(x, increasing=True)) for x in (_STENCIL, _STENCIL[:-1]))
    slopes = np.pad(np.polynomial.polynomial.polyder(full), ((0, 1), (0, 0)))
    return np.stack([full, slopes, np.pad(rough, (0, 1))])


@dataclass(frozen=True)
class Lattice:
    """A regular grid over the linear predictors, with nodes only where there are rows.

    Attributes
    ----------
    steps : dict
        The spacing along each linear predictor that varies.
    fractions : dict
        Each row's place in its cell, from 0 to 1.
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
    fractions: dict[Predictor, Tensor]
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
        places = {key: values_of(distribution, key) / step for key, step in steps.items()}
        corners = [each.floor().numpy() for each in places.values()]
        shapes = (x for cause in causes for each in cause.shape_parameters() for x in each.T)
        shape = distinct_rows((x.numpy() for x in shapes if len(x) > 1), count, sort=False)[1]
        cells, rows, occupied = _distinct(np.column_stack([shape, *corners]))
        if len(cells) > count / 2 and not regardless:
            return None
        offsets = np.stack(np.meshgrid([0.0], *[_STENCIL] * len(steps), indexing="ij"), axis=-1)
        near = cells[:, None] + offsets.reshape(-1, cells.shape[1])
        nodes, first, around = _distinct(near.reshape(-1, cells.shape[1]))
        if len(nodes) > count / 2 and not regardless:
            return None
        values = {key: real(nodes[:, j] * step) for j, (key, step) in enumerate(steps.items(), 1)}
        fractions = {key: each - each.floor() for key, each in places.items()}
        indices = whole(around.reshape(len(cells), -1)), whole(occupied)
        return cls(steps, fractions, values, *indices, rows[first // near.shape[1]])

    def _weights(self, some: slice, along: Predictor | None, rough: bool) -> tuple[Tensor, Tensor]:
        """Return the nodes around some rows, and their weights or the slopes of those."""
        weights = None
        for key, fractions in self.fractions.items():
            table = _lagrange()[1] / self.steps[key] if key == along else _lagrange()[2 * rough]
            own = torch.linalg.vander(fractions[some], N=len(_STENCIL)) @ real(table)
            weights = own if weights is None else (weights[:, :, None] * own[:, None]).flatten(1)
        assert weights is not None
        return self.around.index_select(0, self.occupied[some]), weights

    def chunks(self) -> list[slice]:
        """Split the rows into chunks whose weights take bounded memory."""
        size = CHUNK_VALUES // self.around.shape[1]
        return [slice(start, start + size) for start in range(0, len(self.occupied), size)]

    def masses(self, shares: Tensor, rough: bool = False) -> Tensor:
        """Spread the rows' shares over the nodes."""
        found = shares.new_zeros(len(self.sources))
        for some in self.chunks():
            places, weights = self._weights(some, None, rough)
            found += torch.bincount(
                places.ravel(), (shares[some, None] * weights).ravel(), len(found)
            )
        return found

    def at_rows(
        self, values: Tensor, some: slice, along: Predictor | None = None, rough: bool = False
    ) -> Tensor:
        """Interpolate a table of the nodes' values at some rows, or its slopes ``along`` an axis.

        A ``rough`` interpolation has one degree less.
        """
        places, weights = self._weights(some, along, rough)
        if values.shape[1] == 1:
            return (values.take(places) * weights).sum(1, True)
        return embedding_bag(places, values, mode="sum", per_sample_weights=weights)

    def slopes(self, values: Tensor, some: slice) -> dict[Predictor, Tensor]:
        """Return the slopes of the interpolated values along each axis, as (rows, points)."""
        return {key: self.at_rows(values, some, along=key) for key in self.steps}

    def checked(self, values: Tensor, some: slice) -> tuple[Tensor, Tensor]:
        """Return the interpolated values at some rows, and which rows' can be trusted."""
        found = self.at_rows(values, some)
        return found, agree(found, self.at_rows(values, some, rough=True), values).all(1)

    def moved(self, sources: PredictiveDistribution, some: Rows) -> PredictiveDistribution:
        """Return the distributions at some nodes, given those of their sources.

        The linear predictors stay in the autograd graph with a zero gradient, because the
        quadrature checks whether they require one.
        """
        causes = list(sources.by_cause)
        for (place, name), nodes in self.nodes.items():
            values = nodes[some] + 0 * causes[place].predictors[name]
            causes[place] = causes[place].with_predictors({name: values})
        return sources.with_causes(causes)


def agree(found: Tensor, rough: Tensor, values: Tensor) -> Tensor:
    """Return where interpolations of the nodes' values are confirmed by those of one degree less.

    Values of both signs have no relative accuracy near 0, so their median size is the least unit.
    """
    least = values.abs().median(0).values.where((values < 0).any(0) & (values > 0).any(0), 0.0)
    return (found - rough).abs() <= _DOUBT * found.abs().maximum(least.nan_to_num(0.0, 0.0))


def lattice_of_rows(
    distribution: PredictiveDistribution, fewest: int = _FEWEST_ROWS
) -> Lattice | None:
    """Return the lattice for the rows' own integrals, if it is faster than integrating each."""
    if len(distribution) < fewest or isinstance(distribution.support, Levels):
        return None
    return Lattice.of(distribution) if distribution.interpolates else None


def by_lattice(
    distribution: PredictiveDistribution,
    integrate: Callable[[PredictiveDistribution], Tensor],
    fewest: int = _FEWEST_ROWS,
) -> Tensor:
    """Return ``integrate`` as (rows, points), by interpolation where that is accurate and faster.

    A row is integrated directly if there are under ``fewest`` rows, or if a polynomial of one
    degree less gives it a different answer. The integral of a mixture must be the mean of those of
    its draws, each of which has its own lattice.
    """

    def draw(j: int) -> PredictiveDistribution:
        return distribution.map_draws(lambda draws: draws[j : j + 1])

    count = len(distribution.location)
    one = draw(0) if count > 1 and distribution.interpolates else distribution
    if (lattice := lattice_of_rows(one, fewest)) is None:
        return integrate(distribution)
    values = integrate(lattice.moved(one.take(whole(lattice.sources)), slice(None)))
    each = (lattice.checked(values.contiguous(), some) for some in lattice.chunks())
    found, sure = map(torch.cat, zip(*each, strict=True))
    # Rounding must not take a mean past its bound, or a restricted mean past its limit.
    found = found.fmax(values.amin(0)).fmin(values.amax(0))
    if len(doubtful := (~sure).nonzero()[:, 0]):
        found[doubtful] = integrate(one.take(doubtful))
    for j in range(1, count):
        found += by_lattice(draw(j), integrate, fewest)
    return found / count


def _distinct(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the distinct rows, the index of an occurrence of each, and each row's code."""
    examples, codes = distinct_rows(keys.T, len(keys))
    return keys[examples], examples, codes
