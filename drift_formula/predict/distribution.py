"""The predictive distributions that users get, with the interface of scipy's."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from drift_formula.data import Encoder
from drift_formula.data.rounding import to_whole
from drift_formula.engine.design.matrix import CHUNK
from drift_formula.engine.device import real, torch_defaults
from drift_formula.families.distribution import PredictiveDistribution
from drift_formula.fitted.lazy import Lazy
from drift_formula.limits import check_predictions
from drift_formula.predict import CHUNK_VALUES
from drift_formula.predict.extrapolation import Extrapolation
from drift_formula.predict.lattice import by_lattice

# The points at which an integral evaluates a smooth distribution, for the sake of sizing chunks.
INTEGRAL_POINTS = 330


def level_numbers(encoder: Encoder) -> np.ndarray | None:
    """Return an ordinal response's levels if they are increasing numbers, else 0, 1, 2, ..."""
    levels = encoder.response_levels
    if not levels:
        return None
    if encoder.model.outcome == "ordinal":
        with suppress(ValueError):
            numbers = pd.to_numeric(np.array(levels, dtype=object)).astype(float)
            if np.isfinite(numbers).all() and (np.diff(numbers) > 0).all():
                return numbers
    return np.arange(len(levels), dtype=float)


def row_chunks(
    distribution: PredictiveDistribution, points: int, inverts: bool = False
) -> Iterator[slice]:
    """Split the rows into chunks that can be evaluated at this many points in bounded memory.

    ``inverts`` says that quantiles will be computed, which takes more.
    """
    held = (max(points, 1) + distribution.effort) * distribution.copies * distribution.width
    cost = len(distribution.location) * (held + distribution.inversion_effort * inverts)
    step = max(1, CHUNK_VALUES // cost)
    return (slice(start, start + step) for start in range(0, len(distribution), step))


def integral_points(distribution: PredictiveDistribution) -> int:
    """Return roughly how many points an integral over one row's distribution takes."""
    if not len(distribution) or not distribution.support.steps:
        causes = len(distribution.by_cause)
        return INTEGRAL_POINTS * (1 if causes == 1 else 1 + 2 * causes)
    return 2 * len(distribution.take(slice(1000)).knots())


def expectation(
    distribution: PredictiveDistribution,
    levels: np.ndarray | None,
    order: int = 1,
    about: Any = 0.0,
) -> Tensor:
    """Return E (Y - about)^order, where an ordinal response takes the values ``levels``."""
    if levels is None:
        return distribution.moment(order, about)
    places = real(np.arange(len(levels)))[:, None]
    if order == 1:  # tail probabilities cost less than their differences
        return levels[0] - about + real(np.diff(levels)) @ distribution.logsf(places[:-1]).exp()
    probabilities = distribution.logpdf(places).exp()
    return (probabilities * (real(levels)[:, None] - about) ** order).sum(0)


def means_of(
    distribution: PredictiveDistribution, integrate: Callable[[PredictiveDistribution], Tensor]
) -> Tensor:
    """Return the rows' means, by interpolation if ``integrate`` is a numerical integral."""
    if distribution.closed_moments:
        return integrate(distribution)
    # Any exact t distribution becomes the mixture of its draws, from which its moments come.
    return by_lattice(distribution.with_predictors({}), integrate)


@dataclass(frozen=True, eq=False, repr=False)
class Distribution:
    """The predictive distribution of each observation, as returned by ``results.distribution``.

    The observations lie along the last axis, and arguments broadcast against them as in scipy. To
    evaluate every observation at every value, pass a column such as ``y[:, None]``. An observation
    with a missing covariate gives NaN. An ordinal response takes the values in `levels`.

    Examples
    --------
    >>> from drift_formula import drift
    >>> data = {"x": [0, 0, 1, 1], "y": [-1.0, 1.0, 4.0, 6.0]}
    >>> predicted = drift("y | x ~ normal", data).fit().distribution({"x": [0, 1]})
    >>> predicted.cdf([0, 6]).round(3).tolist(), predicted.std().round(3).tolist()
    ([0.5, 0.76], [1.414, 1.414])
    """

    _distribution: PredictiveDistribution
    _kept: np.ndarray
    _rows: int
    _levels: np.ndarray | None
    _open_ends: tuple[bool, bool]
    _for_intervals: Lazy[PredictiveDistribution] | None = None

    def __len__(self) -> int:
        return self._rows

    def __repr__(self) -> str:
        return (
            f"<{'Discrete' if self.discrete else 'Continuous'} distribution of {self._rows:,} rows>"
        )

    @property
    @torch_defaults
    def discrete(self) -> bool:
        """Whether the response is a count or ordinal."""
        return self._distribution.support.discrete

    @property
    @torch_defaults
    def levels(self) -> np.ndarray | None:
        """The numeric value of each level of an ordinal response, or None for other responses.

        They are the levels themselves if those are increasing numbers, and otherwise 0, 1, 2, ...
        """
        return None if self._levels is None else self._levels.copy()

    @property
    def _extrapolation(self) -> Extrapolation:
        return Extrapolation(self._distribution, self._open_ends)

    def _map(self, method: str, x: ArrayLike, inverts: bool = False) -> np.ndarray:
        values = np.asarray(x, dtype=float)
        shape = np.broadcast_shapes(values.shape, (self._rows,))
        check_predictions(self._rows, math.prod(shape) // max(self._rows, 1))
        shared = self._rows == 1 or values.shape[-1:] in ((), (1,))
        points = (
            values.reshape(-1, 1) if shared else values.reshape(math.prod(shape[:-1]), self._rows)
        )
        result = np.full((len(points), self._rows), np.nan)
        for start in range(0, len(points), CHUNK):
            some = slice(start, start + CHUNK)
            for rows in row_chunks(self._distribution, len(points[some]), inverts):
                at = real(points[some] if shared else points[some, self._kept[rows]])
                result[some, self._kept[rows]] = getattr(self._distribution.take(rows), method)(at)
        return result.reshape(shape)

    def _positions(self, y: ArrayLike) -> np.ndarray:
        """Return values on the model's scale, with one between two levels put halfway."""
        values = np.asarray(y, dtype=float)
        if self._levels is None:
            return to_whole(values) if self.discrete else values
        below = np.searchsorted(self._levels, values, "right") - 1.0
        return np.where(np.isnan(values), np.nan, below + 0.5 * ~np.isin(values, self._levels))

    def _quantile(self, z: Tensor) -> np.ndarray:
        found = self._map("at_latent", z.numpy(), inverts=True)
        found = np.where(np.isnan(z.numpy()), np.nan, found)
        return (
            found
            if self._levels is None
            else np.interp(found, np.arange(len(self._levels)), self._levels)
        )

    @torch_defaults
    def logcdf(self, y: ArrayLike) -> np.ndarray:
        """Return the log of the cumulative distribution function, log P(Y <= y)."""
        return self._map("logcdf", self._positions(y))

    @torch_defaults
    def logsf(self, y: ArrayLike) -> np.ndarray:
        """Return the log of the survival function, log P(Y > y)."""
        return self._map("logsf", self._positions(y))

    @torch_defaults
    def logpdf(self, y: ArrayLike) -> np.ndarray:
        """Return the log density, or the log probability of a discrete value or of a bound."""
        return self._map("logpdf", self._positions(y))

    @torch_defaults
    def cdf(self, y: ArrayLike) -> np.ndarray:
        """Return the cumulative distribution function, P(Y <= y)."""
        return np.exp(self.logcdf(y))

    @torch_defaults
    def sf(self, y: ArrayLike) -> np.ndarray:
        """Return the survival function, P(Y > y)."""
        return np.exp(self.logsf(y))

    @torch_defaults
    def pdf(self, y: ArrayLike) -> np.ndarray:
        """Return the density, or the probability of a discrete value or of a bound."""
        return np.exp(self.logpdf(y))

    logpmf, pmf = logpdf, pdf

    @torch_defaults
    def ppf(self, q: ArrayLike) -> np.ndarray:
        """Return the quantile function: the smallest y with P(Y <= y) >= q."""
        return self._quantile(self._distribution.link.ppf(torch.tensor(np.asarray(q, dtype=float))))

    @torch_defaults
    def isf(self, q: ArrayLike) -> np.ndarray:
        """Return the inverse survival function: the smallest y with P(Y > y) <= q."""
        return self._quantile(self._distribution.link.isf(torch.tensor(np.asarray(q, dtype=float))))

    @torch_defaults
    def median(self) -> np.ndarray:
        """Return the median, with a warning if it lies beyond follow-up."""
        medians = self.ppf(0.5)
        self._extrapolation.warn_of_quantiles("median", medians[self._kept, None])
        return medians

    @torch_defaults
    def interval(self, confidence: float) -> tuple[np.ndarray, np.ndarray]:
        """Return the two ends of the central prediction interval with this probability.

        For a least-squares fit it is the exact t interval, which allows for the estimation error.
        """
        if not 0 <= confidence <= 1:
            raise ValueError(f"confidence must lie between 0 and 1, not {confidence!r}.")
        exact = self._for_intervals
        law = self if exact is None else replace(self, _distribution=exact())
        return law.ppf((1 - confidence) / 2), law.isf((1 - confidence) / 2)

    @torch_defaults
    def support(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the smallest and the largest possible value."""
        return self.interval(1.0)

    def _moments(
        self, distribution: PredictiveDistribution, order: int, about: np.ndarray
    ) -> Tensor:
        found, levels = real(np.empty(len(distribution))), self._levels
        for rows in row_chunks(
            distribution, INTEGRAL_POINTS if levels is None else len(levels), True
        ):
            found[rows] = expectation(distribution.take(rows), levels, order, real(about[rows]))
        return found

    @torch_defaults
    def mean(self) -> np.ndarray:
        """Return the mean, with a warning if it depends on an extrapolated tail."""

        def integrate(distribution: PredictiveDistribution) -> Tensor:
            return self._moments(distribution, 1, np.zeros(len(distribution)))[:, None]

        means = np.full(self._rows, np.nan)
        means[self._kept] = means_of(self._distribution, integrate)[:, 0]
        self._extrapolation.warn_of_means(means[self._kept])
        return means

    @torch_defaults
    def var(self) -> np.ndarray:
        """Return the variance."""
        mean = self.mean()
        variances, about = mean.copy(), np.nan_to_num(mean[self._kept], posinf=0)
        variances[self._kept] = self._moments(self._distribution, 2, about)
        return np.where(np.isinf(mean), np.inf, variances)

    @torch_defaults
    def std(self) -> np.ndarray:
        """Return the standard deviation."""
        return np.sqrt(self.var())

    @torch_defaults
    def rvs(
        self, size: int | tuple[int, ...] | None = None, random_state: Any = None
    ) -> np.ndarray:
        """Draw a random value for each observation, or an array of the shape ``size``.

        The last axis of ``size`` is the observations. ``random_state`` is a seed or a numpy
        ``Generator``.
        """
        shape = (self._rows,) if size is None else tuple(np.atleast_1d(size))
        if self._rows != 1 and shape[-1:] != (self._rows,):
            raise ValueError(f"size must end in the number of rows, as in (100, {self._rows}).")
        check_predictions(self._rows, math.prod(map(int, shape)) // max(self._rows, 1))
        return self.ppf(np.random.default_rng(random_state).uniform(1e-300, 1, shape))
