"""Regression on the parameters of a distribution."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

import numpy as np
from scipy import special
from torch import Tensor

from drift_formula.data import Dataset, Encoder, Sample
from drift_formula.distributions.location_scale import LocationScale
from drift_formula.distributions.parametric import ParametricDistribution
from drift_formula.distributions.support import Counts, Support
from drift_formula.engine.design.quantile_scale import QuantileScale, tally
from drift_formula.engine.device import real
from drift_formula.engine.row_sum import Likelihood, Predictors
from drift_formula.exceptions import DataError
from drift_formula.families.distribution import PredictiveDistribution
from drift_formula.families.family import Family, Setup
from drift_formula.families.parametric.distribution import ParametricPredictive
from drift_formula.families.parametric.likelihood import ParametricLikelihood
from drift_formula.families.reporting import FitState, Ratio, spaced_rows
from drift_formula.formula.models import MODELS, ModelSpec
from drift_formula.storage.forms import Form, plain
from drift_formula.terms.term import FlowTerm


@dataclass(frozen=True)
class Parametric(Family):
    """A distribution with its parameters given by the linear predictors.

    Attributes
    ----------
    largest : float
        The largest count in the training data, and 0 for a continuous response.
    units : pair of float, optional
        The centre and spread by which the response of a `LocationScale` is standardised.
    pearson_ratio : float, optional
        Pearson's dispersion over the estimated one, if standard errors use the former.
    """

    saved: ClassVar[dict[str, Form]] = plain("largest", "units", "pearson_ratio")
    largest: float
    units: tuple[float, float] | None = None
    pearson_ratio: float | None = None

    @cached_property
    def formulas(self) -> ParametricDistribution:
        formulas = self.model.distribution
        assert formulas is not None
        return formulas.in_units(*self.units) if self.units else formulas

    @classmethod
    def learn(cls, sample: Sample, flow_terms: tuple[FlowTerm, ...]) -> Setup:
        model, rows, y = sample.encoder.model, sample.rows, sample.rows.outcomes.value
        family = cls(model, float(y.max()) if model.outcome == "count" else 0.0)
        if isinstance(model.distribution, LocationScale):
            scale = QuantileScale.of(*tally(y, rows.weights))
            centre = scale.centre if sample.encoder.formula.location.intercept else 0.0
            family = replace(family, units=(centre, scale.spread))
        if _needs_repeats(model) and rows.trials is not None and rows.trials.max() == 1:
            raise DataError(
                f"Every row has one trial, so {model.name} cannot estimate its dispersion. Use "
                "logit, or add up the successes and trials of the rows that share a probability."
            )
        mean, trials = (float(np.average(v, weights=rows.weights)) for v in (y, _trials(rows)))
        variance = float(np.average((y - mean) ** 2, weights=rows.weights))
        intercepts = family.formulas.start(mean, variance)
        location = family.formulas.best_location(real([mean]), {"trials": real([trials])})
        return Setup(family, intercepts={"location": float(location)} | intercepts)

    def unit(self, part: str) -> float:
        return self.units[1] if self.units and part == "location" else 1.0

    def origin(self, part: str) -> float:
        centre, spread = self.units or (0.0, 1.0)
        return {"location": centre, "scale": math.log(spread)}.get(part, 0.0)

    def likelihood(self, rows: Dataset, flexible: bool = False, share: float = 1.0) -> Likelihood:
        y, trials = real(rows.outcomes.value), real(_trials(rows))
        constant = self.formulas.log_constant(y, trials)
        return ParametricLikelihood(self.formulas, self.support, y, trials, constant)

    @property
    def pearson_dispersion(self) -> bool:
        return self.formulas.pearson_dispersion

    def replacements(self, eta: Predictors) -> dict[str, float]:
        return self.formulas.replacements(eta)

    def boundaries(self, eta: Predictors) -> dict[str, str]:
        return self.formulas.boundaries(eta | {"trials": real(self.largest + 1)})

    def parameters_at_boundary(self, restricted: Family) -> list[str] | None:
        other = restricted.model
        if other.zero != self.model.zero:
            return None
        if other.distribution == self.model.distribution:
            return []
        name, row = self.formulas.limiting_cases.get(other.name), MODELS.get(other.name, other)
        plain = (other.base, other.flow) == (row.base, row.flow) and not restricted.flow_terms
        return [name] if name and plain else None

    @property
    def support(self) -> Support:
        return Counts(self.largest) if self.model.outcome == "count" else self.formulas.support

    def distribution(
        self, rows: Dataset, predictors: Predictors, family_params: Tensor
    ) -> PredictiveDistribution:
        trials = None if rows.trials is None else real(rows.trials)
        return ParametricPredictive(self.support, predictors, self.formulas, trials)

    @property
    def description(self) -> str:
        return self.formulas.description

    def location_effect(self, encoder: Encoder) -> str:
        return "latent location" if self._rescaled(encoder) else self.parameters[0].effect

    def ratios(self, encoder: Encoder) -> dict[str, Ratio]:
        name = self.parameters[0].ratio
        return {name: Ratio()} if name and not self._rescaled(encoder) else {}

    def notes(self, encoder: Encoder) -> Iterator[str]:
        if self._rescaled(encoder):
            yield self.unit_note(encoder)
        for parameter in self.parameters:
            if parameter.note and (parameter.intercept or encoder.parts[parameter.name].labels):
                yield parameter.note
        if self.pearson_ratio:
            yield (
                "As in R's glm, inference on the mean uses Pearson's dispersion, which is "
                f"{self.pearson_ratio:.3g} times the estimate of phi by maximum likelihood."
            )

    def _rescaled(self, encoder: Encoder) -> bool:
        """Whether a scale without an intercept has terms, by which it divides the location."""
        return any(encoder.parts[p.name].labels for p in self.parameters if not p.intercept)

    def warnings(self, fit: FitState) -> Iterator[str]:
        return self.formulas.warnings(lambda: fit.predict(spaced_rows(fit.sample.rows)).predictors)

    def lack_of_fit_sums(
        self, fitted: Callable[[], PredictiveDistribution], rows: Dataset
    ) -> np.ndarray:
        if not self.formulas.overdispersion_remedy:
            return np.zeros(3)
        mean = (distribution := fitted()).moment(1)
        variance = distribution.moment(2, mean).numpy().clip(1e-300, 1e300)
        squares = (rows.outcomes.value - mean.numpy()).clip(-1e150) ** 2
        # A squared Pearson residual has about the variance 2 + 1 / variance, and is weighted by its
        # inverse. The residuals themselves would overflow where a variance is almost 0.
        shares = rows.weights / (2 * variance + 1)
        return np.array([rows.weights.sum(), shares @ variance, shares @ squares])

    def lack_of_fit_warnings(self, sums: np.ndarray, edf: float) -> Iterator[str]:
        """Overdispersion with p < 0.001 that makes the standard errors a tenth too small."""
        total, precision, squares = sums
        if total < edf + 1:
            return
        dispersion = squares / precision * total / (total - edf)
        df = 2 * precision * (1 - edf / total)
        if dispersion > 1.2 and special.chdtrc(df, dispersion * df) < 0.001:
            yield (
                "The counts are overdispersed: "
                f"their variance is {dispersion:.3g} times what {self.model.name} allows, so its "
                "prediction intervals and model-based standard errors are too small. "
                + self.overdispersion_remedy
            )

    @property
    def overdispersion_remedy(self) -> str:
        return self.formulas.overdispersion_remedy


def _trials(rows: Dataset) -> np.ndarray:
    return np.ones(len(rows)) if rows.trials is None else rows.trials


def _needs_repeats(model: ModelSpec) -> bool:
    """Whether it has a dispersion that only the variation among a row's trials identifies."""
    return any(each.intercept and not each.variance_power for each in model.parameters[1:])
