"""The families that have a mean and a variance, but no distribution."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from drift_formula.data import Dataset, Sample
from drift_formula.data.dataset import Response
from drift_formula.distributions.quasi import Quasi
from drift_formula.distributions.support import NonNegative, Support
from drift_formula.engine.device import real
from drift_formula.engine.row_sum import Likelihood, Pairs, Predictors, RowDerivatives
from drift_formula.families.distribution import PredictiveDistribution
from drift_formula.families.family import Setup
from drift_formula.families.parametric.distribution import ParametricPredictive
from drift_formula.families.parametric.family import Parametric
from drift_formula.terms.term import FlowTerm


@dataclass(frozen=True)
class QuasiLikelihood(Likelihood):
    """The extended quasi-likelihood, -(d + c) / (2 phi) - a log(phi) / 2, for the deviance d.

    Its score in the location is the quasi-score, whatever c and a are. With c = 0 the dispersion
    would be estimated from the deviance, which is biased for small counts. So `anchored` sets c
    such that d + c is the squared Pearson residual at the current fit.

    Attributes
    ----------
    saturated : Tensor
        The `Quasi.saturated` quasi-likelihood of each row.
    excess : Tensor
        c / 2.
    floor : Tensor
        Below this log dispersion, c / phi is continued along its tangent. A negative c could
        otherwise make the objective unbounded, at means far from those of the anchor.
    shares : Tensor
        a: the degrees of freedom that each row has for the dispersion.
    kurtosis : float
        The factor by which the information about the dispersion has been reduced.
    """

    expected: ClassVar[bool] = True
    formulas: Quasi
    y: Tensor
    trials: Tensor
    saturated: Tensor
    excess: Tensor
    floor: Tensor
    shares: Tensor
    kurtosis: float = 1.0

    def anchored(
        self, eta: Predictors, share: float, kurtosis: float, least: float
    ) -> "QuasiLikelihood":
        """Return the likelihood whose dispersion is fitted to the Pearson residuals at ``eta``.

        Each row with more than ``least`` information about the mean gets this ``share``.
        """
        mean, variance = self.formulas.unit_moments(eta | {"trials": self.trials})
        squares = ((self.y - mean).square() / variance).nan_to_num(0.0)
        excess = squares / (2 * kurtosis) - self._half_deviance(eta)
        shares = share * (variance * (-eta["scale"]).exp() > least).to(excess)
        floor = eta["scale"] - 1
        return replace(self, excess=excess, floor=floor, shares=shares, kurtosis=kurtosis)

    def _half_deviance(self, eta: Predictors) -> Tensor:
        return self.saturated - self.formulas.kernel(self.y, eta | {"trials": self.trials})

    def _terms(self, eta: Predictors) -> tuple[Tensor, Tensor, Tensor]:
        """Return the log-likelihood, d / (2 phi), and c / (2 phi) with phi kept above its floor."""
        scale, floored = eta["scale"], eta["scale"].maximum(self.floor)
        deviance = self._half_deviance(eta) * (-scale).exp()
        excess = self.excess * (-floored).exp()
        return (
            -deviance - excess * (1 + floored - scale) - self.shares * scale / 2,
            deviance,
            excess,
        )

    def log(self, eta: Predictors) -> Tensor:
        return self._terms(eta)[0]

    def information(self, eta: Predictors) -> Pairs:
        variance = self.formulas.unit_moments(eta | {"trials": self.trials})[1]
        return self._information(variance * (-eta["scale"]).exp())

    def _information(self, location: Tensor) -> Pairs:
        scale = torch.full_like(location, 0.5 / self.kurtosis)
        return {("location", "location"): location, ("scale", "scale"): scale}

    def derivatives(self, eta: Predictors) -> RowDerivatives:
        (values, deviance, excess), precision = self._terms(eta), (-eta["scale"]).exp()
        mean, variance = self.formulas.unit_moments(eta | {"trials": self.trials})
        score = (self.y - mean) * precision
        curvature = deviance + excess * (eta["scale"] > self.floor)
        return RowDerivatives(
            values,
            {"location": score, "scale": deviance + excess - self.shares / 2},
            self._information(variance * precision),
            {("location", "scale"): score, ("scale", "scale"): curvature - 0.5 / self.kurtosis},
        )


class QuasiPredictive(ParametricPredictive):
    """The means and variances of some rows."""

    def loglik(self, response: Response) -> Tensor:
        """Return each row's quasi-likelihood, which is minus half of its scaled deviance."""
        return self.formulas.log_density(real(response.value), self._eta)[0, 0]

    def half_deviance(self, response: Response) -> Tensor:
        return -self.loglik(response)


@dataclass(frozen=True)
class QuasiFamily(Parametric):
    """``quasipoisson`` and ``quasibinomial``."""

    quantities: ClassVar[tuple[str, ...] | None] = ("mean", "proportion")
    row_residuals: ClassVar[tuple[str, ...]] = ("pearson", "deviance", "response", "score")
    has_likelihood: ClassVar[bool] = False

    @cached_property
    def formulas(self) -> Quasi:
        assert isinstance(self.model.distribution, Quasi)
        return self.model.distribution

    @classmethod
    def learn(cls, sample: Sample, flow_terms: tuple[FlowTerm, ...]) -> Setup:
        """The start is the fit without terms, so that it follows the unit of the response."""
        family, rows = cls(sample.encoder.model, 0.0), sample.rows
        y, trials, weights = real(rows.outcomes.value), _trials(rows), real(rows.weights)
        shares = weights / weights.sum()
        location = family.formulas.best_location(shares @ y, {"trials": shares @ trials})
        mean, variance = family.formulas.unit_moments({"location": location, "trials": trials})
        dispersion = float(shares @ ((y - mean).square() / variance)) or 1.0
        start = {"location": float(location), "scale": math.log(dispersion)}
        return Setup(family, intercepts=start)

    def likelihood(self, rows: Dataset, flexible: bool = False, share: float = 1.0) -> Likelihood:
        y, trials = real(rows.outcomes.value), _trials(rows)
        saturated, zeros = self.formulas.saturated(y, trials), torch.zeros_like(y)
        return QuasiLikelihood(
            self.formulas, y, trials, saturated, zeros, zeros - math.inf, zeros + 1
        )

    @property
    def support(self) -> Support:
        return NonNegative() if self.model.outcome == "count" else self.formulas.support

    def distribution(
        self, rows: Dataset, predictors: Predictors, family_params: Tensor
    ) -> PredictiveDistribution:
        known = rows.trials is not None or self.model.outcome != "count"
        trials = _trials(rows) if known else None
        return QuasiPredictive(self.support, predictors, self.formulas, trials)

    def deviances(self, rows: Dataset, means: np.ndarray) -> np.ndarray:
        """Return each row's deviance from a predicted mean, at a dispersion of 1."""
        eta = {"trials": _trials(rows), "scale": real(0.0)}
        eta["location"] = self.formulas.best_location(real(means), eta)
        return -2 * self.formulas.log_density(real(rows.outcomes.value), eta).numpy()

    def refusal(self, quantity: str) -> str:
        return (
            f"{self.model.name} models only a mean and a variance, so it has no {quantity}. For a "
            f"model with a distribution, use {self.formulas.alternatives}."
        )


def _trials(rows: Dataset) -> Tensor:
    return real(np.ones(len(rows)) if rows.trials is None else rows.trials)
