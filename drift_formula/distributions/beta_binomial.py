"""The beta-binomial distribution: successes in trials, with a beta probability for each row."""

import math
from typing import ClassVar

import numpy as np
import torch
from scipy import special
from torch import Tensor
from torch.nn.functional import logsigmoid, pad

from drift_formula.distributions.beta import ODDS, shapes
from drift_formula.distributions.binomial import Successes
from drift_formula.distributions.parameters import LOG, STRONG, Parameter
from drift_formula.distributions.special_functions import log_rising_ratio
from drift_formula.engine.row_sum import Pairs, Predictors

_NO_OVERDISPERSION = 0.01  # the variance exceeds the binomial's by less than this share
_MOST_SUMMED = 300  # trials, beyond which an integral is cheaper than summing the probabilities
_NOTE = (
    "Coefficients named scale: are effects on the log odds of rho, the correlation between a row's "
    "trials. The variance is n mu (1 - mu) (1 + (n - 1) rho)."
)


class BetaBinomial(Successes):
    description = "beta-binomial, logit link"
    parameters = ODDS, Parameter("scale", LOG, "log dispersion", STRONG, note=_NOTE)
    limiting_cases: ClassVar = {"logit": "scale"}
    width = _MOST_SUMMED // 3

    def log_density(self, y: Tensor, eta: Predictors) -> Tensor:
        """The binomial's, plus terms that vanish with the overdispersion."""
        (a, b, precision), trials = shapes(eta), eta["trials"]
        binomial = y * logsigmoid(eta["location"]) + (trials - y) * logsigmoid(-eta["location"])
        extra = log_rising_ratio(a, y) + log_rising_ratio(b, trials - y)
        return binomial + extra - log_rising_ratio(precision, trials)

    def tails(self, y: Tensor, eta: Predictors) -> tuple[np.ndarray, np.ndarray]:
        tails = _summed if eta["trials"].max() <= _MOST_SUMMED else _integrated
        return tails(y, *torch.broadcast_tensors(eta["trials"], *shapes(eta)[:2]))

    def moments(self, eta: Predictors) -> tuple[Tensor, Tensor]:
        mean = eta["trials"] * eta["location"].sigmoid()
        return mean, mean * (-eta["location"]).sigmoid() * _inflation(eta)

    def information(self, eta: Predictors) -> Pairs:
        """It has no closed form, so that of the first two moments is used."""
        trials, location = eta["trials"], eta["location"]
        binomial = trials * location.sigmoid() * (-location).sigmoid()
        between_rows = trials * eta["scale"].sigmoid() / _inflation(eta)  # a share of the variance
        return {
            ("location", "location"): binomial / _inflation(eta),
            ("scale", "scale"): (1 - 1 / trials.clamp(min=1)) * between_rows.square() / 2,
        }

    def best_location(self, y: Tensor, eta: Predictors) -> Tensor:
        return (y / eta["trials"]).logit(1e-16)

    def start(self, mean: float, variance: float) -> dict[str, float]:
        return {"scale": math.log(0.1)}

    def boundaries(self, eta: Predictors) -> dict[str, str]:
        if _inflation(eta).max() > 1 + _NO_OVERDISPERSION:
            return {}
        note = "The counts show no overdispersion, so rho is 0 and this is the fit of logit."
        return {"scale": note}

    def proportion(self, eta: Predictors) -> Tensor:
        return eta["location"].sigmoid()


def _inflation(eta: Predictors) -> Tensor:
    """The ratio of the variance to the binomial's."""
    return 1 + (eta["trials"] - 1) * eta["scale"].sigmoid()


def _summed(y: Tensor, trials: Tensor, a: Tensor, b: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """Both tails, from each probability's ratio to the one before it."""
    k = torch.arange(int(trials.max()), dtype=a.dtype)
    left = (trials[..., None] - k).clamp(min=0)
    ratios = left * (a[..., None] + k) / ((k + 1) * (b[..., None] + (left - 1).clamp(min=0)))
    masses = pad(ratios.log().cumsum(-1), (1, 0)).softmax(-1)
    shape = np.broadcast_shapes(y.shape, a.shape)
    index = y.long().expand(shape)[..., None]
    sums = masses.cumsum(-1), pad(masses.flip(-1).cumsum(-1).flip(-1)[..., 1:], (0, 1))
    lower, upper = (each.expand(*shape, -1).gather(-1, index)[..., 0].numpy() for each in sums)
    return lower, upper


def _integrated(y: Tensor, trials: Tensor, a: Tensor, b: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """Both tails, from P(Y <= y) = P(p < u), where u is order statistic y + 1 of the trials.

    Both p and u have beta distributions. The cdf of the wider is averaged over the narrower.
    """
    y, trials, a, b = (each[..., None] for each in torch.broadcast_tensors(y, trials, a, b))
    c, d = y + 1, (trials - y).clamp(min=1)
    over_p = 1 / a + 1 / b < 1 / c + 1 / d
    # Swapping their roles is the same as comparing 1 - u with 1 - p.
    a, b, c, d = d.where(over_p, a), c.where(over_p, b), b.where(over_p, c), a.where(over_p, d)
    nodes = torch.linspace(-3.6, 3.6, 41, dtype=a.dtype)  # which reach 18 standard deviations
    logits = (c / d).log() + (1 / c + 1 / d).sqrt() * nodes.sinh()
    weights = (c * logsigmoid(logits) + d * logsigmoid(-logits) + nodes.cosh().log()).softmax(-1)
    lower, upper = (
        (weights.numpy() * special.betainc(first.numpy(), second.numpy(), x.numpy())).sum(-1)
        for first, second, x in ((a, b, logits.sigmoid()), (b, a, (-logits).sigmoid()))
    )
    return lower, upper
