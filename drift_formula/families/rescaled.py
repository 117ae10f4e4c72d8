"""The predictive distribution of a response that is fitted with a centre and a unit by row."""

from dataclasses import dataclass, replace

from torch import Tensor

from drift_formula.data.dataset import Dataset, Response
from drift_formula.distributions.standard import BaseDistribution
from drift_formula.engine.design.matrix import Rows
from drift_formula.engine.device import real
from drift_formula.engine.row_sum import Predictors
from drift_formula.families.distribution import OfDraws, PredictiveDistribution


def rescaled(distribution: PredictiveDistribution, rows: Dataset) -> PredictiveDistribution:
    """Return the distribution of the rows' response, given that of its scaled values."""
    if rows.frame is None:
        return distribution
    return Rescaled(
        distribution.support, distribution.predictors, distribution, *real(rows.frame).T
    )


@dataclass(frozen=True)
class Rescaled(PredictiveDistribution):
    """The distribution of ``centre + unit * X`` on the real line, where X follows ``inner``."""

    inner: PredictiveDistribution
    centre: Tensor
    unit: Tensor

    def _around(self, inner: PredictiveDistribution) -> "Rescaled":
        return replace(self, predictors=inner.predictors, inner=inner)

    def _inner(self, y: Tensor | float) -> Tensor:
        return (y - self.centre) / self.unit

    def _response(self, response: Response) -> Response:
        return response.scaled(self.centre.numpy(), self.unit.numpy())

    def take(self, rows: Rows) -> "Rescaled":
        some = self._around(self.inner.take(rows))
        return replace(some, centre=self.centre[rows], unit=self.unit[rows])

    def with_predictors(self, predictors: Predictors) -> "Rescaled":
        return self._around(self.inner.with_predictors(predictors))

    def map_draws(self, function: OfDraws) -> "Rescaled":
        return self._around(self.inner.map_draws(function))

    def at_draws(self, draws: Tensor) -> "Rescaled":
        return self._around(self.inner.at_draws(draws))

    @property
    def link(self) -> BaseDistribution:
        return self.inner.link

    @property
    def width(self) -> int:
        return self.inner.width

    @property
    def inversion_effort(self) -> int:
        return self.inner.inversion_effort

    @property
    def effort(self) -> int:
        return self.inner.effort

    @property
    def copies(self) -> int:
        return self.inner.copies

    def latent(self, y: Tensor) -> Tensor:
        return self.inner.latent(self._inner(y))

    def at_latent(self, z: Tensor) -> Tensor:
        return self.centre + self.unit * self.inner.at_latent(z)

    def logpdf(self, y: Tensor) -> Tensor:
        return self.inner.logpdf(self._inner(y)) - self.unit.log()

    def log_hazard(self, y: Tensor) -> Tensor:
        return self.inner.log_hazard(self._inner(y)) - self.unit.log()

    def loglik(self, response: Response) -> Tensor:
        return self.inner.loglik(self._response(response)) - self.unit.log()

    def score(self, response: Response) -> Tensor:
        return self.inner.score(self._response(response))

    def half_deviance(self, response: Response) -> Tensor:
        return self.inner.half_deviance(self._response(response))

    def moment(self, order: int, about: Tensor | float = 0.0) -> Tensor:
        return self.unit**order * self.inner.moment(order, self._inner(about))

    def knots(self) -> Tensor:
        return self.centre + self.unit * self.inner.knots()
