"""The fitted distribution of each row, whatever its family."""

import math
from dataclasses import dataclass, replace
from typing import TypeVar

from torch import Tensor

from drift_formula.data.dataset import Response
from drift_formula.engine.design import Rows
from drift_formula.flows.bases import Base
from drift_formula.flows.support import Support

C = TypeVar("C", bound="Conditional")


def mix(logs: Tensor) -> Tensor:
    """The log of the mean over draws."""
    return logs[0] if len(logs) == 1 else logs.logsumexp(0) - math.log(len(logs))


@dataclass(frozen=True)
class Conditional:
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

    def logpdf(self, y: Tensor) -> Tensor:
        """The log density, or the log probability of a discrete value."""
        raise NotImplementedError

    def log_hazard(self, y: Tensor) -> Tensor:
        return (self.logpdf(y) - self.logsf(y - 1)).clamp(max=0)

    def loglik(self, response: Response) -> Tensor:
        """The log-likelihood of each row's response."""
        raise NotImplementedError

    def shortfall(self, response: Response) -> Tensor:
        """How much each row's log-likelihood would gain at the location that suits it best."""
        raise NotImplementedError

    def moment(self, order: int, about: Tensor | float = 0.0) -> Tensor:
        """E (Y - about)^order, for order 1 or 2."""
        raise NotImplementedError

    def proportion(self) -> Tensor:
        """The probability of success in one trial."""
        raise ValueError("Only a Binomial(successes, trials) response has a proportion.")
