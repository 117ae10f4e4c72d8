"""The binomial distribution, with success probability 1 - F(-location / sigma) for a standard F."""

from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from drift_formula.distributions.parameters import LOCATION, SCALE, Parameter
from drift_formula.distributions.parametric import ParametricDistribution
from drift_formula.distributions.special_functions import beta_tails
from drift_formula.distributions.standard import BASES
from drift_formula.engine.row_sum import Pairs, Predictors
from drift_formula.exceptions import DataError


class Successes(ParametricDistribution):
    """The base class of distributions of the successes in a known number of trials."""

    outcome = "count"
    takes_trials = True

    def log_constant(self, y: Tensor, trials: Tensor) -> Tensor:
        return (trials + 1).lgamma() - (y + 1).lgamma() - (trials - y + 1).lgamma()

    def largest(self, trials: Tensor | None) -> Tensor:
        if trials is None:
            raise DataError(
                "The distribution of the successes needs the trials, and newdata lacks their "
                'column. Add it, or ask for which="proportion".'
            )
        return trials


@dataclass(frozen=True)
class Binomial(Successes):
    """``base`` names F: ``logistic`` gives the logit link, and ``normal`` the probit link."""

    overdispersion_remedy = (
        "For tests of the mean use quasibinomial, or betabinomial for a whole distribution."
    )
    base: str

    @property
    def description(self) -> str:  # type: ignore[override]
        return f"binomial, {self.base} base"

    @property
    def parameters(self) -> tuple[Parameter, ...]:  # type: ignore[override]
        odds = replace(LOCATION, effect="log odds ratio", ratio="odds ratio")
        return odds if self.base == "logistic" else LOCATION, replace(
            SCALE, intercept=False, variance_power=0
        )

    def _threshold(self, eta: Predictors) -> Tensor:
        return -eta["location"] * (-eta["scale"]).exp() if "scale" in eta else -eta["location"]

    def _log_probabilities(self, eta: Predictors) -> tuple[Tensor, Tensor]:
        """Those of success and of failure in one trial."""
        base, threshold = BASES[self.base], self._threshold(eta).clamp(-700, 700)
        return base.logsf(threshold), base.logcdf(threshold)

    def log_density(self, y: Tensor, eta: Predictors) -> Tensor:
        success, failure = self._log_probabilities(eta)
        return y * success + (eta["trials"] - y) * failure

    def tails(self, y: Tensor, eta: Predictors) -> tuple[np.ndarray, np.ndarray]:
        success, failure = (logs.exp().numpy() for logs in self._log_probabilities(eta))
        above, rest = y.numpy() + 1, (eta["trials"] - y).numpy()
        return beta_tails(rest, above, failure, success)

    def moments(self, eta: Predictors) -> tuple[Tensor, Tensor]:
        success, failure = self._log_probabilities(eta)
        return eta["trials"] * success.exp(), eta["trials"] * (success + failure).exp()

    def information(self, eta: Predictors) -> Pairs:
        threshold, (success, failure) = self._threshold(eta), self._log_probabilities(eta)
        log_density = BASES[self.base].logpdf(threshold)
        latent = eta["trials"] * (2 * log_density - success - failure).exp()
        precision = (-eta["scale"]).exp() if "scale" in eta else 1.0
        return {
            ("location", "location"): latent * precision**2,
            ("location", "scale"): latent * precision * threshold,
            ("scale", "scale"): latent * threshold**2,
        }

    def best_location(self, y: Tensor, eta: Predictors) -> Tensor:
        threshold = BASES[self.base].isf((y / eta["trials"]).clamp(1e-300, 1 - 1e-16))
        return -threshold * eta["scale"].exp() if "scale" in eta else -threshold

    def proportion(self, eta: Predictors) -> Tensor:
        return self._log_probabilities(eta)[0].exp()
