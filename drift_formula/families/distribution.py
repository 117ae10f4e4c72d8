"""The predictive distribution of each row, with the same interface for every family."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar, TypeVar

import numpy as np
import torch
from torch import Tensor

from drift_formula.data.dataset import Response
from drift_formula.data.rounding import snap_to
from drift_formula.distributions.standard import BaseDistribution
from drift_formula.distributions.support import Levels, Support
from drift_formula.engine.design.matrix import Rows
from drift_formula.engine.device import REAL, real
from drift_formula.engine.row_sum import Predictors
from drift_formula.families.quadrature import Rule, gauss_legendre, piecewise_integral

OfDraws = Callable[[Tensor], Tensor]
C = TypeVar("C", bound="PredictiveDistribution")

# Integration knots lie at the quantiles with these cumulative hazards, which run from 1e-8 to 330
# and are densest near the median.
_KNOTS = torch.linspace(-3.6, 6.5, 56, dtype=REAL, device="cpu").sinh().exp().log1p()[:, None]
# For counts, every whole number up to about this one is a knot. Larger ones are thinned out.
_COUNTS = 400


def mix(logs: Tensor) -> Tensor:
    """Return the log of the mean over draws, given the log of each draw's value."""
    return logs[0] if len(logs) == 1 else logs.logsumexp(0) - math.log(len(logs))


@dataclass(frozen=True)
class PredictiveDistribution:
    """The distribution of the response in each of some rows.

    It is an equally weighted mixture over draws of the coefficients. There is one draw unless
    parameter uncertainty is included. Arguments and results have the shape (points, rows), and an
    argument that all rows share may have one column. Results "for each draw" have a further first
    axis. Autograd can differentiate every method but `at_latent`.

    A subclass defines `link`, `latent`, `at_latent`, `log_densities`, `log_hazards`, `moments` and
    `half_deviance`, or overrides the methods that call them.

    Attributes
    ----------
    support : Support
    predictors : dict
        The linear predictor of each parameter, with the shape (draws, 1, rows).
    closed_moments : bool
        Whether the mean and variance need no numerical integration.
    interpolates : bool
        Whether it changes smoothly enough with its predictors for integrals to be
        interpolated between rows.
    """

    closed_moments: ClassVar[bool] = False
    interpolates: ClassVar[bool] = False
    support: Support
    predictors: Predictors

    @property
    def link(self) -> BaseDistribution:
        """The distribution F with P(Y <= y) = F(`latent`). Confidence intervals use its scale."""
        raise NotImplementedError

    @property
    def location(self) -> Tensor:
        return self.predictors["location"]

    # Selecting rows and draws.

    def __len__(self) -> int:
        return self.location.shape[-1]

    def take(self: C, rows: Rows) -> C:
        """Return the distribution of the chosen rows."""
        return replace(self, predictors={k: v[..., rows] for k, v in self.predictors.items()})

    def with_predictors(self: C, predictors: Predictors) -> C:
        """Return the distribution with some of its linear predictors replaced."""
        return replace(self, predictors=self.predictors | predictors)

    @property
    def curved_quantiles(self) -> bool:
        """Whether the intervals of its quantiles must follow their curvature in a shape."""
        return False

    @property
    def clustered_baseline(self) -> bool:
        """Whether it has a step baseline whose variance allows for clusters or a survey design."""
        return False

    def moved(self: C, shifts: Predictors) -> C:
        """Return the distribution with these values added to its linear predictors."""
        return self.with_predictors({k: self.predictors[k] + v for k, v in shifts.items()})

    def map_draws(self: C, function: OfDraws) -> C:
        """Return the distribution with a function applied to each tensor that has draws."""
        return self.with_predictors({k: function(v) for k, v in self.predictors.items()})

    def at_mean_draw(self: C) -> C:
        """Return the single distribution at the mean of the draws."""
        return self.map_draws(lambda draws: draws.mean(0, True))

    def at_draws(self: C, draws: Tensor) -> C:
        """Return the distribution in which row i keeps only the draw ``draws[i]``."""
        rows = torch.arange(len(self))
        chosen = {name: values[draws, 0, rows] for name, values in self.predictors.items()}
        return self.with_predictors({name: values[None, None] for name, values in chosen.items()})

    # How it was built.

    @property
    def by_cause(self) -> tuple["PredictiveDistribution", ...]:
        """The distribution of each competing cause, or else this distribution alone."""
        return (self,)

    def with_causes(self, causes: list["PredictiveDistribution"]) -> "PredictiveDistribution":
        """Return the distribution with those in `by_cause` replaced."""
        return causes[0]

    @property
    def models_hazard(self) -> bool:
        """Whether the model is defined by its hazard, so that it has survival residuals."""
        return False

    @property
    def cdf_correction(self) -> Tensor | None:
        """The largest change that kept each row's cdf increasing, if it has varying effects."""
        return None

    # The range of the response, and what callers need in order to interpolate.

    def shape_parameters(self) -> list[Tensor]:
        """Return all that differs between rows apart from the predictors, in the first draw.

        Each tensor has a row for each row of data, or one row for all.
        """
        return []

    @property
    def largest(self) -> Tensor:
        """The largest possible value, for each row or for all."""
        return real(self.support.limits[1])

    @property
    def seen(self) -> Tensor | None:
        """The range of the training responses, if the distribution is extrapolated beyond it."""
        return None

    @property
    def follow_up(self) -> Tensor | None:
        """The end of follow-up, or largest training response, for each row or for all."""
        return None if self.seen is None else self.seen[1:]

    def resolution(self) -> Tensor:
        """Return roughly the change in location that moves the response by its own spread."""
        return self.predictors["scale"].exp()

    # The memory that an evaluation needs, from which callers choose a chunk size.

    @property
    def width(self) -> int:
        """Roughly how many numbers are held for each point of each row."""
        return 4

    @property
    def inversion_effort(self) -> int:
        """How many further numbers are held for each row while its quantiles are computed."""
        return 0

    @property
    def effort(self) -> int:
        """How many points each call evaluates for a row, in addition to those asked for."""
        return 0

    @property
    def copies(self) -> int:
        """How many times each point of a row is evaluated, as at the nodes of a quadrature."""
        return 1

    # Probabilities, quantiles and hazards.

    def latent(self, y: Tensor) -> Tensor:
        """Return the quantile of `link` at P(Y <= y), for each draw."""
        raise NotImplementedError

    def at_latent(self, z: Tensor) -> Tensor:
        """Return the quantile whose `latent` value is z, which is accurate in both tails."""
        raise NotImplementedError

    def near_latent(self, z: Tensor) -> Tensor:
        """Return `at_latent` to a few digits, which is enough for the knots of an integral."""
        return self.at_latent(z)

    def quantile(self, p: Tensor) -> Tensor:
        return self.at_latent(self.link.ppf(p))

    def logcdf(self, y: Tensor) -> Tensor:
        return mix(self.link.logcdf(self.latent(y)))

    def logsf(self, y: Tensor) -> Tensor:
        return mix(self.link.logsf(self.latent(y)))

    def hazards(self, y: Tensor) -> Tensor:
        """Return the cumulative hazard, for each draw."""
        return -self.link.logsf(self.latent(y))

    def log_hazards(self, y: Tensor) -> Tensor:
        """Return the log hazard of a continuous response, for each draw."""
        raise NotImplementedError

    def log_densities(self, y: Tensor) -> Tensor:
        """Return the log density, or the log probability of a discrete value, for each draw."""
        raise NotImplementedError

    def logpdf(self, y: Tensor) -> Tensor:
        return mix(self.log_densities(y))

    def log_hazard(self, y: Tensor) -> Tensor:
        """Return the log hazard of the mixture, in which draws are weighted by their survival."""
        if self.support.discrete:
            return (self.logpdf(y) - self.logsf(y - 1)).clamp(max=0)
        logs = self.log_hazards(y)
        if len(logs) == 1:
            return logs[0]
        return (logs + (-self.hazards(y)).log_softmax(0)).logsumexp(0)

    # Likelihood and residuals.

    def loglik(self, response: Response) -> Tensor:
        """Return each row's log-likelihood. A subclass that allows censoring overrides this."""
        return self.logpdf(real(response.value)[None])[0]

    @property
    def jump_times(self) -> np.ndarray:
        """The sorted times at which a step baseline jumps, in any stratum."""
        return np.empty(0)

    @property
    def atoms(self) -> Tensor | None:
        """All values that a quantile can take, in order, if they are finitely many."""
        least, most = self.support.limits
        if self.support.steps:
            return real(np.concatenate([[least], self.jump_times, [most]]))
        return torch.arange(most + 1, dtype=REAL) if isinstance(self.support, Levels) else None

    def tied_to_observed(self, y: Tensor) -> Tensor:
        """Return the values, with any within rounding error of a jump in the cdf set to it."""
        times = self.jump_times
        return real(snap_to(y.detach().numpy(), times)) if len(times) else y

    def before_jump(self, y: Tensor) -> tuple[Tensor, Tensor]:
        """Return a time just before any jump in the hazard at y, and Efron's correction there.

        The correction is the fraction of the jump to which a tied event at y is not exposed.
        """
        return y, torch.zeros_like(y)

    def accrued(self, response: Response) -> tuple[Tensor, Tensor]:
        """Return the cumulative hazard from each row's entry to the two bounds of its response."""
        lower, upper = real(response.lower)[None], real(response.upper)[None]
        entered = real([-math.inf] if response.entry is None else response.entry)[None]
        points = entered, self.before_jump(lower)[0].where(lower == upper, lower), upper
        entry, start, end = (-self.logsf(y)[0] for y in points)
        return (start - entry).clamp(min=0), (end - entry).masked_fill(upper[0].isinf(), math.inf)

    def martingale(self, response: Response) -> Tensor:
        """Return the martingale residuals: 1 less the expected cumulative hazard at the event."""
        lower, upper = self.accrued(response)
        gap = (upper - lower).nan_to_num(0.0, 700.0).clamp(1e-300, 700)
        if not self.support.steps:
            return gap / gap.expm1() - lower
        accrued_in_jump = gap * (1 - self.before_jump(real(response.lower)[None])[1][0])
        return real(response.observed) * (1 - accrued_in_jump) - lower

    def score(self, response: Response) -> Tensor:
        """Return the derivative of each row's log-likelihood with respect to its location."""
        with torch.enable_grad():
            location = self.location.clone().requires_grad_()
            total = self.with_predictors({"location": location}).loglik(response).sum()
            return torch.autograd.grad(total, location)[0][0, 0]

    def half_deviance(self, response: Response) -> Tensor:
        """Return half of each row's deviance: what its best location would add to `loglik`."""
        raise NotImplementedError

    # Integrals.

    def moments(self, order: int, about: Tensor | float = 0.0) -> Tensor:
        """Return E (Y - about)^order for order 1 or 2, with the shape (draws, rows)."""
        raise NotImplementedError

    def moment(self, order: int, about: Tensor | float = 0.0) -> Tensor:
        """Return E (Y - about)^order under the mixture over draws."""
        return self.moments(order, about).mean(0)

    def rough_moments(self) -> tuple[Tensor, Tensor]:
        """Return the mean and the variance, or finite stand-ins, to start a search from."""
        return (mean := self.moment(1)), self.moment(2, mean)

    @torch.no_grad()
    def knots(self) -> Tensor:
        """Return increasing values between which the survival function is smooth or constant.

        Survival is still 1 at the first of them.
        """
        middle = self.at_mean_draw()
        base, low = self.link, -(-_KNOTS).expm1()
        if self.support.discrete:
            last = float(middle.at_latent(base.isf(real([[1e-14]]))).clamp(max=1e15).max()) + 2
            spread = torch.logspace(0, math.log10(last), int(_COUNTS * math.log(last)), dtype=REAL)
            return torch.cat([real([0.0]), spread.round().unique()])[:, None]
        z = torch.where(low < 0.5, base.ppf(low), base.isf((-_KNOTS).exp()))
        return middle.near_latent(z).clamp(1e-300 if self.support.exponential else -1e300, 1e300)

    def moment_rule(self, order: int = 1, about: Tensor | float = 0.0) -> Rule:
        """Return the rule by which `restricted_moment` rises from the first knot."""
        flat = self.support.steps or self.support.discrete

        def integrand(y: Tensor) -> Tensor:
            survival = self.logsf(y).exp()
            return survival if order == 1 else order * (y - about) ** (order - 1) * survival

        logarithmic = self.support.exponential and not flat
        return self.knots(), gauss_legendre(integrand, 1 if flat else 4, logarithmic)

    def restricted_moment(
        self, limit: Tensor, order: int = 1, about: Tensor | float = 0.0
    ) -> Tensor:
        """Return E (min(Y, limit) - about)^order, of which the restricted mean is one case."""
        knots, piece = self.moment_rule(order, about)
        return (limit.minimum(knots[:1]) - about) ** order + piecewise_integral(knots, limit, piece)

    def incidence_rule(self, cause: int) -> Rule:
        """Return the rule by which `incidence` rises, where there are competing causes."""
        raise NotImplementedError

    def incidence(self, y: Tensor, cause: int) -> Tensor:
        """Return the cumulative incidence at y of the cause with this index."""
        return -self.logsf(y).expm1()

    def share(self, part: str) -> Tensor:
        """Return the probability of the class of rows, such as zeros, that a parameter models."""
        return self.predictors[part].sigmoid().mean(0)

    def proportion(self) -> Tensor:
        """Return the probability of success in one trial of a binomial response."""
        raise ValueError("Only a Binomial(successes, trials) response has a proportion.")
