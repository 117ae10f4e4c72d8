"""Adjusting a likelihood so that its dispersion is Pearson's estimate.

A quasi family fits its dispersion to the Pearson residuals of the previous fit. A family with a
distribution keeps its maximum likelihood estimates, and its likelihood is raised to a power.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from drift_formula.engine.row_sum import Likelihood, Pairs, Predictors, RowDerivatives, RowSum
from drift_formula.families.parametric.quasi import QuasiLikelihood
from drift_formula.families.zeros.likelihood import HurdleLikelihood

# Adjusts the likelihood of some rows, given a function that returns their linear predictors.
Adjustment = Callable[[Likelihood, Callable[[], Predictors]], Likelihood]


class PearsonSums(NamedTuple):
    """The sums of 1, r^2 and r^4 for the Pearson residuals r, and of the scale's score."""

    rows: float
    squares: float
    fourths: float
    score: float


def pearson_sums(least: float, rows: RowSum, theta: Tensor) -> Tensor:
    """Return the `PearsonSums` of the rows with more than ``least`` information about the mean."""
    _, scores, information, _ = rows.by_row(theta)
    variance = information["location", "location"]
    squares = (scores["location"].square() / variance).nan_to_num(0.0)
    each = (variance > least).to(squares), squares, squares.square(), scores["scale"]
    return torch.stack([rows.weights @ values for values in each]).cpu()


def adjustment(
    likelihood: Likelihood, sums: PearsonSums, df: float, flexible: bool, least: float
) -> tuple[Adjustment, float]:
    """Return the adjustment, and the variance of the scale's score over its new information.

    ``df`` is the residual degrees of freedom, ``flexible`` is as in `Family.likelihood`, and
    ``least`` as in `pearson_sums`.
    """
    if not isinstance(likelihood, QuasiLikelihood):
        likelihood = likelihood.positive if isinstance(likelihood, HurdleLikelihood) else likelihood
        power = (likelihood.power if isinstance(likelihood, Tempered) else 1.0) * df / sums.squares
        return partial(_tempered, power), power
    # Half the variance of r^2, which is 1 for a normal response. A small sample tends to miss the
    # tails, so a lower estimate is not believed.
    kurtosis = max((sums.rows * sums.fourths / sums.squares**2 - 1) / 2, 1.0)
    # Only smoothing needs it during the fit, and it slows the rounds.
    used = kurtosis if flexible else 1.0
    # The score balances the degrees of freedom for which the marginal likelihood already allows.
    share = (df / used - 2 * sums.score) / sums.rows
    return partial(_anchored, share, used, least), kurtosis / used


@dataclass(frozen=True)
class Tempered(Likelihood):
    """A likelihood that is raised to a power, which divides its dispersion by that power."""

    expected = True
    inner: Likelihood
    power: float

    def map(self, function: Callable[[Tensor], Tensor]) -> "Tempered":
        return Tempered(self.inner.map(function), self.power)

    def log(self, eta: Predictors) -> Tensor:
        return self.power * self.inner.log(eta)

    def information(self, eta: Predictors) -> Pairs:
        return {pair: self.power * each for pair, each in self.inner.information(eta).items()}

    def derivatives(self, eta: Predictors) -> RowDerivatives:
        others: list[Any]
        values, *others = self.inner.derivatives(eta)
        scaled = ({key: self.power * each for key, each in part.items()} for part in others)
        return RowDerivatives(self.power * values, *scaled)


def _tempered(power: float, likelihood: Likelihood, eta: Callable[[], Predictors]) -> Likelihood:
    if isinstance(likelihood, HurdleLikelihood):  # whose zeros have no dispersion
        return replace(likelihood, positive=_tempered(power, likelihood.positive, eta))
    return Tempered(likelihood.inner if isinstance(likelihood, Tempered) else likelihood, power)


def _anchored(
    share: float,
    kurtosis: float,
    least: float,
    likelihood: Likelihood,
    eta: Callable[[], Predictors],
) -> Likelihood:
    assert isinstance(likelihood, QuasiLikelihood)
    return likelihood.anchored(eta(), share, kurtosis, least)
