"""The predictive distribution of each row, with the same interface for every family."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar, TypeVar

import numpy as np
import torch
from torch import Tensor

from drift_formula.data.dataset import Response
from drift_formula.distributions.standard import Base
from drift_formula.distributions.support import Support
from drift_formula.engine.design.matrix import Rows
from drift_formula.engine.device import REAL, real
from drift_formula.engine.row_sum import Predictors

Piece = Callable[[Tensor, Tensor], Tensor]
C = TypeVar("C", bound="PredictiveDistribution")

# Cumulative hazards from 1e-8 to 330, closest about the median, at whose quantiles knots lie.
_KNOTS = torch.linspace(-3.6, 6.5, 56, dtype=REAL, device="cpu").sinh().exp().log1p()[:, None]
_COUNTS = 400  # knots between whole numbers, beyond which their sums are thinned


def mix(logs: Tensor) -> Tensor:
    """The log of the mean over draws."""
    return logs[0] if len(logs) == 1 else logs.logsumexp(0) - math.log(len(logs))


@dataclass(frozen=True)
class PredictiveDistribution:
    """An equal mixture over draws of the coefficients: one draw, unless uncertainty is included.

    ``predictors`` has the linear predictor of each parameter, as (draws, 1, rows). Arguments and
    results are (points, rows), and an argument that all rows share may have one column. Autograd
    can follow every method but `at_latent`.

    A class has ``closed_moments`` if its mean needs no numerical integration. One that
    ``interpolates`` changes smoothly with the location, on the scale of its sigma, so that
    integrals can be interpolated between rows.
    """

    closed_moments: ClassVar[bool] = False
    interpolates: ClassVar[bool] = False
    support: Support
    predictors: Predictors

    @property
    def link(self) -> Base:
        """P(Y <= y) is its cdf at the `latent` value, on whose scale intervals are computed."""
        raise NotImplementedError

    @property
    def location(self) -> Tensor:
        return self.predictors["location"]

    def __len__(self) -> int:
        return self.location.shape[-1]

    def take(self: C, rows: Rows) -> C:
        return replace(self, predictors={k: v[..., rows] for k, v in self.predictors.items()})

    def with_predictors(self: C, predictors: Predictors) -> C:
        """The distribution with some of its linear predictors replaced."""
        return replace(self, predictors=self.predictors | predictors)

    def moved(self: C, shifts: Predictors) -> C:
        """The distribution with these values added to its linear predictors."""
        return self.with_predictors({k: self.predictors[k] + v for k, v in shifts.items()})

    def at_mean_draw(self: C) -> C:
        return self.with_predictors({k: v.mean(0, True) for k, v in self.predictors.items()})

    def at_draws(self: C, draws: Tensor) -> C:
        """The distribution in which each row keeps only the draw at the given position."""
        rows = torch.arange(len(self))
        chosen = {name: values[draws, 0, rows] for name, values in self.predictors.items()}
        return self.with_predictors({name: values[None, None] for name, values in chosen.items()})

    def shape_parameters(self) -> list[Tensor]:
        """Whatever else differs between rows in the first draw, each as (rows or 1, any)."""
        return []

    @property
    def largest(self) -> Tensor:
        """The largest possible value, for each row or for all."""
        return real(self.support.limits[1])

    @property
    def seen(self) -> Tensor | None:
        """The two values beyond which the distribution is extrapolated, if there are such."""
        return None

    @property
    def follow_up(self) -> Tensor | None:
        """The greatest value that was seen, for each row or for all."""
        return None if self.seen is None else self.seen[1:]

    @property
    def width(self) -> int:
        """About how many numbers are held for each point of a row."""
        return 4

    @property
    def inversion_effort(self) -> int:
        """How many further numbers a row holds while its quantiles are computed."""
        return 0

    @property
    def effort(self) -> int:
        """How many evaluations of a basis one call costs a row, beyond its points."""
        return 0

    @property
    def copies(self) -> int:
        """How many times it evaluates each point of a row."""
        return 1

    def resolution(self) -> Tensor:
        """About how far the location must move to move the response by its own spread."""
        return self.predictors["scale"].exp()

    def latent(self, y: Tensor) -> Tensor:
        """The `link` of P(Y <= y), for each draw."""
        raise NotImplementedError

    def at_latent(self, z: Tensor) -> Tensor:
        """The quantile whose `latent` value is z. Unlike a probability, z resolves both tails."""
        raise NotImplementedError

    def quantile(self, p: Tensor) -> Tensor:
        return self.at_latent(self.link.ppf(p))

    def logcdf(self, y: Tensor) -> Tensor:
        return mix(self.link.logcdf(self.latent(y)))

    def logsf(self, y: Tensor) -> Tensor:
        return mix(self.link.logsf(self.latent(y)))

    def hazards(self, y: Tensor) -> Tensor:
        """The cumulative hazard, for each draw."""
        return -self.link.logsf(self.latent(y))

    def log_rates(self, y: Tensor) -> Tensor:
        """The log hazard of a continuous response, for each draw."""
        raise NotImplementedError

    def mixed_rate(self, y: Tensor) -> Tensor:
        """That of the mixture, in which a draw weighs as its survival does."""
        logs = self.log_rates(y)
        return (
            logs[0] if len(logs) == 1 else (logs + (-self.hazards(y)).log_softmax(0)).logsumexp(0)
        )

    def log_densities(self, y: Tensor) -> Tensor:
        """The log density, or the log probability of a discrete value, for each draw."""
        raise NotImplementedError

    def logpdf(self, y: Tensor) -> Tensor:
        return mix(self.log_densities(y))

    def log_hazard(self, y: Tensor) -> Tensor:
        if not self.support.discrete:
            return self.mixed_rate(y)
        return (self.logpdf(y) - self.logsf(y - 1)).clamp(max=0)

    def loglik(self, response: Response) -> Tensor:
        """The log-likelihood of each row's response. A class that takes censoring overrides it."""
        return self.logpdf(real(response.value)[None])[0]

    def snapped(self, y: Tensor) -> Tensor:
        """The values, with any that differs from the time of a jump by rounding set to it."""
        return y

    def tie(self, y: Tensor) -> tuple[Tensor, Tensor]:
        """A value with the hazard of just before any jump at y, and the share of that jump which
        an event there is spared."""
        return y, torch.zeros_like(y)

    def accrued(self, response: Response) -> tuple[Tensor, Tensor]:
        """The cumulative hazards since entry, between which each row's response lies."""
        lower, upper = real(response.lower)[None], real(response.upper)[None]
        entered = real([-math.inf] if response.entry is None else response.entry)[None]
        points = entered, self.tie(lower)[0].where(lower == upper, lower), upper
        entry, start, end = (-self.logsf(y)[0] for y in points)
        return (start - entry).clamp(min=0), (end - entry).masked_fill(upper[0].isinf(), math.inf)

    def martingale(self, response: Response) -> Tensor:
        """One less the expected cumulative hazard at the response, given its bounds."""
        lower, upper = self.accrued(response)
        gap = (upper - lower).nan_to_num(0.0, 700.0).clamp(1e-300, 700)
        if not self.support.steps:
            return gap / gap.expm1() - lower
        met = gap * (1 - self.tie(real(response.lower)[None])[1][0])
        return real(response.observed) * (1 - met) - lower

    def score(self, response: Response) -> Tensor:
        """The derivative of each row's log-likelihood by its location."""
        with torch.enable_grad():
            location = self.location.clone().requires_grad_()
            total = self.with_predictors({"location": location}).loglik(response).sum()
            return torch.autograd.grad(total, location)[0][0, 0]

    def shortfall(self, response: Response) -> Tensor:
        """How much each row's log-likelihood would gain at the location that suits it best."""
        raise NotImplementedError

    def moments(self, order: int, about: Tensor | float = 0.0) -> Tensor:
        """E (Y - about)^order for order 1 or 2, as (draws, rows)."""
        raise NotImplementedError

    def moment(self, order: int, about: Tensor | float = 0.0) -> Tensor:
        """That moment of the mixture over draws."""
        return self.moments(order, about).mean(0)

    @torch.no_grad()
    def knots(self) -> Tensor:
        """Rising values from where survival leaves 1, between which it is smooth or constant."""
        middle = self.at_mean_draw()
        base, low = self.link, -(-_KNOTS).expm1()
        if self.support.discrete:
            last = float(middle.at_latent(base.isf(real([[1e-14]]))).clamp(max=1e15).max()) + 2
            spread = torch.logspace(0, math.log10(last), int(_COUNTS * math.log(last)), dtype=REAL)
            return torch.cat([real([0.0]), spread.round().unique()])[:, None]
        knots = middle.at_latent(torch.where(low < 0.5, base.ppf(low), base.isf((-_KNOTS).exp())))
        return knots.clamp(1e-300 if self.support.exponential else -1e300, 1e300)

    def restricted_moment(
        self, limit: Tensor, order: int = 1, about: Tensor | float = 0.0
    ) -> Tensor:
        """E (min(Y, limit) - about)^order."""
        knots, flat = self.knots(), self.support.steps or self.support.discrete

        def integrand(y: Tensor) -> Tensor:
            return order * (y - about) ** (order - 1) * self.logsf(y).exp()

        piece = gauss(integrand, 1 if flat else 4, self.support.exponential and not flat)
        return (limit.minimum(knots[:1]) - about) ** order + accumulate(knots, limit, piece)

    def incidence(self, y: Tensor, cause: int) -> Tensor:
        """P(Y <= y, and the event is that of this position among the causes)."""
        return -self.logsf(y).expm1()

    def proportion(self) -> Tensor:
        """The probability of success in one trial."""
        raise ValueError("Only a Binomial(successes, trials) response has a proportion.")


def search_columns(knots: Tensor, y: Tensor, right: bool = False) -> Tensor:
    """``searchsorted`` down each column, as an index for ``gather``."""
    places = torch.searchsorted(knots.T.contiguous(), y.T.contiguous(), right=right).T
    # torch 2.4 gathers the wrong entries by a single row that has the strides of a column.
    return places.clone(memory_format=torch.contiguous_format)


def accumulate(knots: Tensor, y: Tensor, piece: Piece) -> Tensor:
    """The sum of ``piece(a, b)`` over the stretches from the first knot to y.

    Knots rise along their first axis. They and y are (any, rows or 1), and pieces (any, rows).
    """
    y = y.maximum(knots[:1])
    knots = knots[: max(int((knots <= y.nan_to_num(-np.inf).amax(0)).any(1).sum()), 2)]
    wholes = torch.nn.functional.pad(piece(knots[:-1], knots[1:]).cumsum(0), (0, 0, 1, 0))
    knots, y = (each.expand(-1, wholes.shape[1]) for each in (knots, y))
    last = search_columns(knots, y, right=True) - 1
    start = knots.gather(0, last)
    # The last knot leaves no probability, or none that is known.
    return wholes.gather(0, last) + piece(start, y.where(~y.isinf(), start))


def gauss(function: Callable[[Tensor], Tensor], order: int, logarithmic: bool) -> Piece:
    """Gauss and Legendre's rule, of which the first order is the value in the middle."""
    nodes, weights = (real(v)[:, None, None] for v in np.polynomial.legendre.leggauss(order))

    def piece(start: Tensor, end: Tensor) -> Tensor:
        low, high = (start.log(), end.log()) if logarithmic else (start, end)
        points, shares = low + (high - low) * (nodes + 1) / 2, (high - low) * weights / 2
        if logarithmic:
            points, shares = points.exp(), shares * points.exp()
        values = function(points.flatten(0, 1)).unflatten(0, points.shape[:2])
        return (values * shares).sum(0)

    return piece
