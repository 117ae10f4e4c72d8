"""The families that `drift_formula.family` makes, by what their torch class can compute."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product
from typing import ClassVar

import numpy as np
import scipy
import torch
from torch import Tensor

from drift_formula.data import Dataset, Sample
from drift_formula.distributions.from_torch import TorchDistribution, gives
from drift_formula.distributions.parameters import IDENTITY
from drift_formula.engine.design.quantile_scale import QuantileScale, tally
from drift_formula.engine.device import real
from drift_formula.engine.row_sum import Predictors
from drift_formula.exceptions import FormulaError
from drift_formula.families.distribution import PredictiveDistribution
from drift_formula.families.family import Setup
from drift_formula.families.parametric.distribution import ParametricPredictive
from drift_formula.families.parametric.family import Parametric
from drift_formula.families.reporting import spaced_rows
from drift_formula.storage.forms import Form, plain
from drift_formula.terms.term import FlowTerm

_OF_DENSITY = ("density", "probabilities")
_OF_CDF = (*_OF_DENSITY, "cdf", "survival", "quantile", "median", "hazard", "cumhazard", "rmst")
# A ridge on the mean log-likelihood of the fit without terms. That fit may lie on a boundary, such
# as infinite df, from which the real fit could not return.
_RIDGE = 1e-3
_MOST_GUESSES = 400


@dataclass(frozen=True)
class TorchPredictive(ParametricPredictive):
    formulas: TorchDistribution

    @property
    def closed_moments(self) -> bool:  # type: ignore[override]
        return gives(lambda: self.formulas.at(self.take(slice(1)).predictors).variance)

    def moments(self, order: int, about: Tensor | float = 0.0) -> Tensor:
        mean = self._of_class("mean")
        return (mean - about) ** order + (self._of_class("variance") if order == 2 else 0)

    def _of_class(self, name: str) -> Tensor:
        try:
            return getattr(self.formulas.at(self.predictors), name)[:, 0]
        except NotImplementedError:
            raise ValueError(f"{self.formulas.kind.__name__} has no {name}.") from None


@dataclass(frozen=True)
class TorchFamily(Parametric):
    """A torch distribution that has a cdf and a mean.

    ``standards`` and ``typical`` are the ``units`` and ``typical`` of its `TorchDistribution`.
    """

    saved: ClassVar[dict[str, Form]] = Parametric.saved | plain("standards", "typical")
    standards: dict[str, tuple[float, float]] = field(default_factory=dict)
    typical: tuple[float, float] = (0.0, 1.0)

    @cached_property
    def formulas(self) -> TorchDistribution:
        assert isinstance(self.model.distribution, TorchDistribution)
        return replace(self.model.distribution, units=self.standards, typical=self.typical)

    @classmethod
    def learn(cls, sample: Sample, flow_terms: tuple[FlowTerm, ...]) -> Setup:
        """Start from the fit without terms.

        An argument with the identity link is measured from there, in units of one row's standard
        error, so that neither the priors nor the tolerances depend on the unit of the response.
        """
        model, rows = sample.encoder.model, spaced_rows(sample.rows)
        family = cls(model, float(sample.rows.outcomes.value.max()) * (model.outcome == "count"))
        y = real(rows.outcomes.value)
        typical = _centre_and_spread(family.formulas.unbounded.forward(y), rows)
        family = replace(family, typical=typical)
        start = _constant_fit(family.formulas, rows, typical)
        eta = {name: torch.full_like(y, value) for name, value in start.items()}
        _, _, expected, correction = family.likelihood(rows).derivatives(eta)
        standards = {}
        for parameter in family.parameters:
            pair = (name := parameter.name), parameter.name
            information = float(expected[pair][0])
            if name == "location" and abs(1 + float(correction[pair].mean()) / information) < 0.01:
                raise FormulaError(
                    f"The log density of {model.name} has no curvature in its location, as where "
                    "it has a kink, so Newton's method cannot fit it. For heavy tails use student."
                )
            if parameter.link is IDENTITY:
                centred = name != "location" or sample.encoder.formula.location.intercept
                standards[name] = start[name] * centred, information**-0.5
                start[name] = 0.0
        return Setup(replace(family, standards=standards), intercepts=start)

    def unit(self, part: str) -> float:
        return self.standards.get(part, (0.0, 1.0))[1]

    def origin(self, part: str) -> float:
        return self.standards.get(part, (0.0, 1.0))[0]

    def distribution(
        self, rows: Dataset, predictors: Predictors, family_params: Tensor
    ) -> PredictiveDistribution:
        return TorchPredictive(self.support, predictors, self.formulas, None)

    def refusal(self, quantity: str) -> str:
        name = self.formulas.kind.__name__
        if quantity == "proportion":
            return super().refusal(quantity)
        of_mean = quantity.startswith(("mean", "pearson", "response"))
        lacking = "finite mean" if of_mean else "cdf"
        so = "" if quantity in lacking else f", so {self.model.name} has no {quantity}"
        return f"{name} has no {lacking}{so}." + " A subclass can define its cdf." * (not of_mean)


class WithoutMean(TorchFamily):
    quantities = _OF_CDF
    default_quantity = "median"


class WithoutCdf(TorchFamily):
    quantities = (*_OF_DENSITY, "mean")

    @property
    def row_residuals(self) -> tuple[str, ...]:  # type: ignore[override]
        """The deviance residuals of counts have no mean of 0, and a heavy tail has no variance."""
        first = ("pearson", "deviance") if self.support.discrete else ("deviance", "pearson")
        return *first, "response", "score"


class DensityOnly(TorchFamily):
    quantities = _OF_DENSITY
    default_quantity = "location"
    row_residuals = ("deviance", "score")


def _centre_and_spread(values: Tensor, rows: Dataset) -> tuple[float, float]:
    if values.min() == values.max():
        return float(values[0]), 1.0
    scale = QuantileScale.of(*tally(values.numpy(), rows.weights))
    return float(scale.centre), float(scale.spread)


def _constant_fit(
    formulas: TorchDistribution, rows: Dataset, typical: tuple[float, float]
) -> dict[str, float]:
    """Return rough estimates of the linear predictors in a model without terms.

    An argument usually measures the centre or the spread of the response or of its log, or is an
    inverse of one, or has no unit. The best combination of those starts a simplex search.
    """
    y, shares = real(rows.outcomes.value), real(rows.weights / rows.weights.sum())
    centre, spread = _centre_and_spread(y, rows)
    names, guesses = [each.name for each in formulas.parameters], []
    for parameter in formulas.parameters:
        if parameter.link is IDENTITY:  # each guess comes with the size of a step from it
            guesses.append([(0.0, 1.0), (centre, spread), typical])
        else:
            sizes = real([abs(centre), spread, typical[1]]).log()
            logs = sizes[sizes.isfinite()].tolist()
            guesses.append([(0.0, 1.0), *((sign * x, 1.0) for x in logs for sign in (1, -1))])

    def loss(values: np.ndarray) -> float:
        eta = {name: real([value]) for name, value in zip(names, values, strict=True)}
        mean = float(shares @ formulas.log_density(y, eta))
        return -mean if math.isfinite(mean) else 1e300

    combinations = np.array([*product(*guesses)])
    combinations = combinations[:: math.ceil(len(combinations) / _MOST_GUESSES)]
    guess, steps = min(combinations, key=lambda each: loss(each[:, 0])).T
    simplex = np.vstack([np.zeros(len(names)), np.eye(len(names))])
    found = scipy.optimize.minimize(
        lambda moves: loss(guess + steps * moves) + _RIDGE * moves @ moves,
        simplex[0],
        method="Nelder-Mead",
        options={"initial_simplex": simplex, "xatol": 0.01, "fatol": 1e-3},
    )
    return dict(zip(names, (guess + steps * found.x).tolist(), strict=True))
