"""The observed rows whose residuals correct an average."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from drift_formula.data import Dataset
from drift_formula.distributions.support import Levels
from drift_formula.engine.device import real
from drift_formula.families.distribution import PredictiveDistribution
from drift_formula.families.new_groups import marginalised
from drift_formula.fitted.group_effects import groupings_of
from drift_formula.fitted.lazy import Lazy
from drift_formula.fitted.model import FittedModel
from drift_formula.fitting.covariance.dependence import Dependence
from drift_formula.predict.correction.residuals import CensoredResiduals, Residuals
from drift_formula.predict.quantities import Evaluate, mean_of
from drift_formula.predict.row_averages import row_values

# The observations that must lie on each side of a value for the distribution function to be
# corrected there. This is the usual rule for the normal approximation to a proportion.
_FEWEST_BEYOND = 5
_MOST_COUNTS = 100_000  # that a search for a quantile lists one by one


@dataclass(frozen=True)
class Donors:
    """The training rows at these ``positions``, given the distribution of all ``training`` rows."""

    fit: FittedModel
    dependence: Dependence
    training: Lazy[PredictiveDistribution]
    positions: Tensor

    @cached_property
    def rows(self) -> Dataset:
        return self.fit.sample.rows.take(self.positions.numpy())

    @cached_property
    def distribution(self) -> PredictiveDistribution:
        return self.training().take(self.positions)

    @property
    def all_frequencies(self) -> Tensor:
        return real(self.fit.sample.rows.weights)

    @property
    def frequencies(self) -> Tensor:
        return real(self.rows.weights)

    @cached_property
    def size(self) -> float:
        """The number of observations, which for sampling weights is Kish's effective one."""
        weights = self.rows.weights
        if self.fit.encoder.sampled and len(weights):
            return float(weights.sum() ** 2 / np.square(weights).sum())
        return float(weights.sum())

    @cached_property
    def clusters(self) -> Tensor | None:
        """Each row's cluster in the column that has the fewest, numbered from 0."""
        if not (columns := self.dependence.clusters.values()):
            return None
        return torch.tensor(min(columns, key=np.max))[self.positions].unique(return_inverse=True)[1]

    @property
    def units(self) -> float:
        """The number of independent units."""
        return self.size if self.clusters is None else float(len(self.clusters.unique()))

    @property
    def censored(self) -> bool:
        return not self.rows.outcomes.observed.all()

    @property
    def alike(self) -> bool:
        """Whether all have the same response, so that their residuals show no variance."""
        response, trials = self.rows.outcomes, self.rows.trials
        values = response.value / (1 if trials is None else np.maximum(trials, 1e-300))
        return not (self.censored or np.ptp(values))

    def baseline(self, fitted: Tensor, value: Evaluate, points: Tensor, integral: bool) -> Tensor:
        """Return what the residuals of a quantity are taken from, given its fitted values."""
        return fitted

    @property
    def inflation(self) -> float:
        """The factor by which fitting the model has shrunk the residuals, beyond their mean."""
        fit, count = self.fit, float(self.fit.sample.rows.weights.sum())
        if self.dependence.survey is not None or not fit.options.get("use_correction", True):
            return 1.0
        spent = float(fit.edf[fit.layout.span("location")].sum())
        left = max(1 - (spent + fit.family.absorbs_intercept) / count, 0.25)
        return max((1 - 1 / self.size) / left, 1.0) ** 0.5

    @cached_property
    def ends(self) -> tuple[float, float]:
        """The range of values with enough observations on both sides. It is empty if reversed."""
        response, weights = self.rows.outcomes, self.rows.weights
        values, places = np.unique(response.value, return_inverse=True)
        weights = weights * self.size / weights.sum()
        events = np.bincount(places, weights * response.observed).cumsum()
        beyond = self.size - np.bincount(places, weights).cumsum()
        # Levels have no tail to extrapolate into, and are left to the model only if unobserved.
        fewest = 1e-6 if isinstance(self.distribution.support, Levels) else _FEWEST_BEYOND - 1e-6
        inside = values[(events >= fewest) & (beyond >= fewest)]
        return float(inside.min(initial=np.inf)), float(inside.max(initial=-np.inf))

    @cached_property
    def jumps(self) -> np.ndarray:
        """The values within the `ends` at which the corrected distribution function may jump."""
        (low, high), support = self.ends, self.distribution.support
        if support.discrete and high - low < _MOST_COUNTS:
            return np.arange(low, high + 1)
        response = (self.fit.sample.rows if support.steps else self.rows).outcomes
        return np.unique(np.append(response.value[response.observed].clip(low, high), self.ends))

    @cached_property
    def means(self) -> Tensor:
        integral = not self.distribution.closed_moments
        return row_values(self.distribution, mean_of(None).value, real([[0.0]]), integral)[0]

    @cached_property
    def residuals(self) -> Residuals:
        rows = self.rows
        if not self.censored:
            return Residuals(real(rows.outcomes.value))
        return CensoredResiduals.of(rows.outcomes, rows.weights, self.distribution, self.ends[1])


@dataclass(frozen=True)
class GroupDonors(Donors):
    """Donors that are whole groups of the factor ``subjects``, one of the ``random`` ones.

    The predicted effects absorb any misfit between groups, so the residuals are taken from the
    marginal predictions. But each group's predicted effect counts equally, whatever its size. Their
    mean is then 0 if the model is right, even where dropout depends on earlier responses.
    """

    random: tuple[str, ...]
    subjects: str

    @cached_property
    def rows(self) -> Dataset:
        rows = self.fit.sample.rows.take(self.positions.numpy())
        for name in self.random:
            rows.variables[name] = replace(rows.factor(name), codes=np.full(len(rows), -1))
        return rows

    @cached_property
    def distribution(self) -> PredictiveDistribution:
        return self.fit.distribution(self.rows, quiet=True)

    @cached_property
    def _relative_weights(self) -> Tensor:
        codes = self.fit.sample.rows.factor(self.subjects).codes[self.positions.numpy()]
        sizes = np.bincount(codes, self.rows.weights)
        return real(sizes[sizes > 0].mean() / sizes[codes])

    def baseline(self, fitted: Tensor, value: Evaluate, points: Tensor, integral: bool) -> Tensor:
        if (self._relative_weights == 1).all():
            return fitted
        own = row_values(self.training().take(self.positions), value, points, integral)
        return own + self._relative_weights * (fitted - own)


def training_distribution(fit: FittedModel) -> PredictiveDistribution:
    """Return the training rows' distributions, averaged over the posterior of any random effects.

    Residuals from those have mean 0 if the model is right, even where dropout depends on earlier
    responses. Residuals from the posterior mode do not, as the posterior is skewed. Its mean is
    found to second order, from the third derivative of the log-likelihood.
    """
    rows = fit.sample.rows
    found = fit.distribution(rows, quiet=True)
    if fit.groups is None:
        return found
    groupings, factor = groupings_of(fit.layout, rows), fit.groups.factor
    design = groupings.designs["location"] @ groupings.root(fit.theta.numpy())
    variances = real(factor.forms(design))
    with torch.enable_grad():
        location = found.location.clone().requires_grad_()
        derivative = found.with_predictors({"location": location}).loglik(rows.outcomes)
        for _ in range(3):
            total = derivative.sum() + 0 * location.pow(4).sum()  # which a normal's would not need
            (derivative,) = torch.autograd.grad(total, location, create_graph=True)
    pulls = derivative.detach().flatten().nan_to_num() * variances * real(rows.weights) / 2
    shifts = real(design @ factor.solve(design.T @ pulls.numpy()))
    moved = found.moved({"location": shifts[None, None]})
    return marginalised(moved, {"location": variances.sqrt()[None, None]})
