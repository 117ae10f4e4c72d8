"""The fitted distribution of each row, whatever its family."""

import math
from dataclasses import dataclass, replace
from typing import TypeVar

import torch
from torch import Tensor

from drift_formula.data.dataset import Response
from drift_formula.distributions.standard import Base
from drift_formula.distributions.support import Support
from drift_formula.engine.design.matrix import Rows
from drift_formula.engine.device import REAL, real
from drift_formula.families.integrals import accumulate, gauss

C = TypeVar("C", bound="PredictiveDistribution")

# Cumulative hazards from 1e-8 to 330, closest about the median, at whose quantiles knots lie.
_KNOTS = torch.linspace(-3.6, 6.5, 56, dtype=REAL, device="cpu").sinh().exp().log1p()[:, None]
_COUNTS = 400  # knots between whole numbers, beyond which their sums are thinned


def mix(logs: Tensor) -> Tensor:
    """The log of the mean over draws."""
    return logs[0] if len(logs) == 1 else logs.logsumexp(0) - math.log(len(logs))


@dataclass(frozen=True)
class PredictiveDistribution:
    """An equal mixture over draws of the parameters: one draw, unless uncertainty is included.

    ``location`` and ``log_scale`` are (draws, 1, rows), and ``weights``, which the family's own
    parameters give, (draws, rows or 1, any). Arguments and results are (points, rows), and an
    argument that all rows share may have one row. P(Y <= y) is ``base``'s at the `latent` value,
    on whose scale confidence limits are set. Autograd can follow all but `at_latent`.
    """

    base: Base
    support: Support
    location: Tensor
    log_scale: Tensor
    weights: Tensor

    def __len__(self) -> int:
        return self.location.shape[-1]

    def take(self: C, rows: Rows) -> C:
        weights = self.weights if self.weights.shape[1] == 1 else self.weights[:, rows]
        location, log_scale = self.location[..., rows], self.log_scale[..., rows]
        return replace(self, location=location, log_scale=log_scale, weights=weights)

    @property
    def seen(self) -> Tensor | None:
        """The two values beyond which the distribution is extrapolated, if there are such."""
        return None

    @property
    def follow_up(self) -> Tensor | None:
        """The greatest value that was seen, for each row or for all."""
        return None if self.seen is None else self.seen[1:]

    @property
    def stepwise(self) -> bool:
        """Whether a continuous response's probability lies in jumps, at its `knots`."""
        return False

    @property
    def effort(self) -> int:
        """How many evaluations of a basis one call costs a row, beyond its points."""
        return 0

    @property
    def copies(self) -> int:
        """How many times it evaluates each point of a row."""
        return 1

    def moved(self: C, location: Tensor, log_scale: Tensor) -> C:
        """With these added to its predictors."""
        return replace(
            self, location=self.location + location, log_scale=self.log_scale + log_scale
        )

    def resolution(self) -> Tensor:
        """About how far the location must move to move the response by its own spread."""
        return self.log_scale.exp()

    def latent(self, y: Tensor) -> Tensor:
        """For each draw."""
        raise NotImplementedError

    def at_latent(self, z: Tensor) -> Tensor:
        """The quantile of order F(z)."""
        raise NotImplementedError

    def logcdf(self, y: Tensor) -> Tensor:
        return mix(self.base.logcdf(self.latent(y)))

    def logsf(self, y: Tensor) -> Tensor:
        return mix(self.base.logsf(self.latent(y)))

    def hazards(self, y: Tensor) -> Tensor:
        """The cumulative hazard, for each draw."""
        return -self.base.logsf(self.latent(y))

    def log_rates(self, y: Tensor) -> Tensor:
        """The log hazard of a continuous response, for each draw."""
        raise NotImplementedError

    def mixed_rate(self, y: Tensor) -> Tensor:
        """That of the mixture, in which a draw weighs as its survival does."""
        logs = self.log_rates(y)
        return (
            logs[0] if len(logs) == 1 else (logs + (-self.hazards(y)).log_softmax(0)).logsumexp(0)
        )

    def logpdf(self, y: Tensor) -> Tensor:
        """The log density, or the log probability of a discrete value."""
        raise NotImplementedError

    def log_hazard(self, y: Tensor) -> Tensor:
        return (self.logpdf(y) - self.logsf(y - 1)).clamp(max=0)

    def loglik(self, response: Response) -> Tensor:
        """The log-likelihood of each row's response."""
        raise NotImplementedError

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
        if not self.stepwise:
            return gap / gap.expm1() - lower
        met = gap * (1 - self.tie(real(response.lower)[None])[1][0])
        return real(response.observed) * (1 - met) - lower

    def score(self, response: Response) -> Tensor:
        """The derivative of each row's log-likelihood by its location."""
        with torch.enable_grad():
            location = self.location.clone().requires_grad_()
            total = replace(self, location=location).loglik(response).sum()
            return torch.autograd.grad(total, location)[0][0, 0]

    def shortfall(self, response: Response) -> Tensor:
        """How much each row's log-likelihood would gain at the location that suits it best."""
        raise NotImplementedError

    def moment(self, order: int, about: Tensor | float = 0.0) -> Tensor:
        """E (Y - about)^order, for order 1 or 2."""
        raise NotImplementedError

    @torch.no_grad()
    def knots(self) -> Tensor:
        """Rising values from where survival leaves 1, between which it is smooth or constant."""
        names = ("location", "log_scale", "weights")
        middle = replace(self, **{name: getattr(self, name).mean(0, True) for name in names})
        base, low = self.base, -(-_KNOTS).expm1()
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
        knots, flat = self.knots(), self.stepwise or self.support.discrete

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
