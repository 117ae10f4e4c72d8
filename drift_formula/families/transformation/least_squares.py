"""The exact predictive distribution of least squares, which allows for its estimation error."""

from dataclasses import dataclass, fields
from typing import ClassVar

import torch
from scipy import special
from torch import Tensor

from drift_formula.data.dataset import Response
from drift_formula.engine.design.matrix import Rows
from drift_formula.engine.device import real
from drift_formula.engine.row_sum import Predictors
from drift_formula.families.distribution import PredictiveDistribution
from drift_formula.families.transformation.distribution import TransformationDistribution


@dataclass(frozen=True, kw_only=True)
class StudentPrediction(TransformationDistribution):
    """Student's t for the standardised response, with this ``centre``, ``spread`` and ``df``.

    Probabilities, densities and quantiles are exact. Everything else comes from the draws, since
    the exponential of a t variable has no moments.
    """

    interpolates: ClassVar[bool] = False  # which would mix the draws
    centre: Tensor
    spread: Tensor
    df: float

    @classmethod
    def of(
        cls, draws: PredictiveDistribution, centre: Tensor, spread: Tensor, df: float
    ) -> "StudentPrediction":
        shared = {f.name: getattr(draws, f.name) for f in fields(TransformationDistribution)}
        return cls(**shared, centre=centre, spread=spread, df=df)

    def take(self, rows: Rows) -> "StudentPrediction":
        taken = super().take(rows)
        return self.of(taken, self.centre[rows], self.spread[rows], self.df)

    def with_predictors(self, predictors: Predictors) -> TransformationDistribution:  # type: ignore[override]
        """Other predictors, such as those of a single draw, have the model's normal errors."""
        changed = self.predictors | predictors
        return TransformationDistribution(self.support, changed, self.base, self.flow, self.weights)

    def _t(self, y: Tensor) -> Tensor:
        return (self.flow.standardise(y) - self.centre) / self.spread

    def _log_below(self, t: Tensor) -> Tensor:
        smaller = real(special.stdtr(self.df, -t.abs().numpy()))
        return torch.where(t < 0, smaller.log(), (-smaller).log1p())

    def logcdf(self, y: Tensor) -> Tensor:
        return self._log_below(self._t(y))

    def logsf(self, y: Tensor) -> Tensor:
        return self._log_below(-self._t(y))

    def logpdf(self, y: Tensor) -> Tensor:
        t = self._t(y)
        logs = torch.distributions.StudentT(real(self.df), validate_args=False).log_prob(t)
        logs = logs - self.spread.log() + self.flow.log_jacobian(y)
        return logs.masked_fill(t.isinf(), -torch.inf)

    def log_hazard(self, y: Tensor) -> Tensor:
        return self.logpdf(y) - self.logsf(y)

    def loglik(self, response: Response) -> Tensor:
        return self.logpdf(real(response.value)[None])[0]

    def at_latent(self, z: Tensor) -> Tensor:
        tail = self.base.logsf(z.abs()).exp()
        size = real(special.stdtrit(self.df, tail.numpy())).abs().where(tail > 0, torch.inf)
        return self.flow.restore(self.centre + self.spread * z.sign() * size)
