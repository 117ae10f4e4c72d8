"""Successes in known trials, each a binary row with P = 1 - F(-location / sigma)."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from scipy import special
from torch import Tensor

from drift_formula.data import Encoder
from drift_formula.distributions.standard import BASES
from drift_formula.engine.row_sum import Pairs, Predictors
from drift_formula.exceptions import DataError
from drift_formula.families.family import Ratio
from drift_formula.families.parametric.family import CountFamily


@dataclass(frozen=True)
class Binomial(CountFamily):
    remedy: ClassVar[str] = 'Add re() of a column that numbers the rows, or use cov_type="HC0".'

    def _cut(self, eta: Predictors) -> Tensor:
        return -eta["location"] * (-eta["scale"]).exp() if "scale" in eta else -eta["location"]

    def _logs(self, eta: Predictors) -> tuple[Tensor, Tensor]:
        """Of the probabilities of success and of failure."""
        base, cut = BASES[self.model.base], self._cut(eta).clamp(-700, 700)
        return base.logsf(cut), base.logcdf(cut)

    def kernel(self, k: Tensor, eta: Predictors) -> Tensor:
        success, failure = self._logs(eta)
        return k * success + (eta["trials"] - k) * failure

    def log_coefficient(self, k: Tensor, trials: Tensor) -> Tensor:
        return (trials + 1).lgamma() - (k + 1).lgamma() - (trials - k + 1).lgamma()

    def fisher(self, eta: Predictors) -> Pairs:
        cut, (success, failure) = self._cut(eta), self._logs(eta)
        latent = eta["trials"] * (2 * BASES[self.model.base].logpdf(cut) - success - failure).exp()
        precision = (-eta["scale"]).exp() if "scale" in eta else 1.0
        return {
            ("location", "location"): latent * precision**2,
            ("location", "scale"): latent * precision * cut,
            ("scale", "scale"): latent * cut**2,
        }

    def tails(self, k: Tensor, eta: Predictors) -> tuple[np.ndarray, np.ndarray]:
        success, failure = (logs.exp().numpy() for logs in self._logs(eta))
        above, rest = k.numpy() + 1, (eta["trials"] - k).numpy()
        return special.betainc(rest, above, failure), special.betainc(above, rest, success)

    def moments(self, eta: Predictors) -> tuple[Tensor, Tensor]:
        success, failure = self._logs(eta)
        return eta["trials"] * success.exp(), eta["trials"] * (success + failure).exp()

    def best_location(self, k: Tensor, eta: Predictors) -> Tensor:
        cut = BASES[self.model.base].isf((k / eta["trials"]).clamp(1e-300, 1 - 1e-16))
        return -cut * eta["scale"].exp() if "scale" in eta else -cut

    def most(self, trials: Tensor | None) -> Tensor:
        if trials is None:
            raise DataError(
                "The distribution of the successes needs the trials, and newdata lacks their "
                'column. Add it, or ask for which="proportion".'
            )
        return trials

    def proportion(self, eta: Predictors) -> Tensor:
        return self._logs(eta)[0].exp()

    @property
    def description(self) -> str:
        return f"binomial, {self.model.base} base"

    def effect_scale(self, encoder: Encoder, part: str) -> str:
        if part == "scale":
            return "log scale"
        return "log odds ratio" if self.ratios(encoder) else "latent location"

    def ratios(self, encoder: Encoder) -> dict[str, Ratio]:
        constant = self.model.base == "logistic" and not encoder.formula.scale.labels
        return {"odds ratio": Ratio()} if constant else {}

    def notes(self, encoder: Encoder) -> Iterator[str]:
        if encoder.formula.scale.labels:
            point = encoder.reference("scale") or "the mean offset"
            yield f"Location effects are in units of sigma at the scale's reference point: {point}."
            yield "Coefficients named scale: are effects on log sigma."


FAMILY = Binomial
