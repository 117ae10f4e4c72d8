"""The likelihood of a binary response, with Fisher's expected information."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from drift_formula.engine.row_sum import Pairs, Predictors
from drift_formula.families.transformation.likelihood import Censored


@dataclass(frozen=True)
class Binary(Censored):
    """Each row lies above or below one threshold. Jeffreys' prior needs this information."""

    expected: ClassVar[bool] = True

    def _by_predictor(
        self, eta: Predictors, z: Predictors, precision: Tensor | float, mass: Tensor
    ) -> tuple[Predictors, Pairs, Pairs]:
        gradient, observed, correction = super()._by_predictor(eta, z, precision, mass)
        base, latent = self.base, z["first"]
        weight = (2 * base.logpdf(latent) - base.logcdf(latent) - base.logsf(latent)).exp()
        slopes = {"first": precision, "location": -precision, "scale": -latent}
        information = {(a, b): weight * slopes[a] * slopes[b] for a, b in observed}
        for pair, values in observed.items():
            correction[pair] = correction.get(pair, 0.0) + values - information[pair]
        return gradient, information, correction
