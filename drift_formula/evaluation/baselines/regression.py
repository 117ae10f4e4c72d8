"""The regression baselines: one of our parametric models, fitted with classical terms."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from scipy import stats
from torch import Tensor

from drift_formula.data import Sample
from drift_formula.data.dataset import Dataset, Response
from drift_formula.engine.device import real
from drift_formula.engine.mixed.marginal import MarginalLikelihood
from drift_formula.engine.objective import Objective
from drift_formula.engine.optimise.optimiser import Estimate, Start, maximise, warm_start
from drift_formula.evaluation.baselines.counterparts import Counterparts, with_linear_variables
from drift_formula.evaluation.scoring.rules import Categorical
from drift_formula.exceptions import ConvergenceWarning, warn
from drift_formula.families.rescaled import rescaled
from drift_formula.fitted.group_effects import groupings_of
from drift_formula.fitting.build_design import build_design, by_class
from drift_formula.fitting.dispersion import with_pearson_dispersion
from drift_formula.fitting.model_design import ModelDesign
from drift_formula.fitting.stages.newton import with_guessed_variances
from drift_formula.formula.models import ModelSpec
from drift_formula.limits import check_coefficients
from drift_formula.predict.distribution import Distribution
from drift_formula.terms.predictor import Predictor
from drift_formula.terms.term import Block

ROUGH_GAIN = 0.5  # in log-likelihood, below which cheap unchecked steps give way to exact ones
# With more groups, their dense ridge coefficients would take longer than integrating them out.
_MANY_GROUPS = 400


@dataclass(frozen=True)
class Effects:
    """A baseline's location terms, with their coefficients and the covariance of those."""

    predictor: Predictor
    coefficients: Tensor
    covariance: Tensor

    @classmethod
    def of(cls, design: ModelDesign, estimate: Estimate, inflation: float = 1.0) -> "Effects":
        """``inflation`` multiplies the covariance."""
        span = design.layout.span("location")
        covariance = inflation * estimate.covariance[span, span]
        return cls(design.predictor("location"), estimate.theta[span], covariance)

    def has_term(self, label: str) -> bool:
        return any(term.label == label and not term.integrated for term in self.predictor.terms)

    def of_term(self, label: str, rows: Dataset, contrast: bool) -> tuple[np.ndarray, np.ndarray]:
        """Return a term's effect and standard error, with ``contrast`` against the first row."""
        matrix = self.coefficients.new_zeros(len(rows), len(self.coefficients))
        for term, span in self.predictor.spans():
            if term.label == label:
                matrix[:, span] = term.columns(rows).dense() * self.predictor.unit
        matrix = matrix - matrix[0] if contrast else matrix
        variances = (matrix @ self.covariance * matrix).sum(1)
        return (matrix @ self.coefficients).numpy(), variances.clamp(min=0).sqrt().numpy()

    def variances(self, rows: Dataset) -> np.ndarray:
        """Return the sampling variance of each row's location."""
        design = self.predictor.design(rows)
        return self.predictor.unit**2 * design.row_forms(design, self.covariance).numpy()


@dataclass(frozen=True)
class FittedBaseline:
    """A fitted classical model.

    Attributes
    ----------
    predict : callable
        Returns the predictive distribution of some rows, with the methods of a scipy distribution.
    effects : Effects or None
        None for a baseline without covariates.
    omits : tuple of str
        What the baseline leaves out of the model.
    predict_uncertain : callable, optional
        As ``predict``, but including the uncertainty of the estimates.
    """

    predict: Callable[[Dataset], Any]
    effects: Effects | None
    omits: tuple[str, ...] = ()
    predict_uncertain: Callable[[Dataset], Any] | None = None


def classical_design(
    terms: Counterparts, model: ModelSpec, response: Response, dense: bool = False
) -> ModelDesign:
    """Return the design of a model that has these location terms and is otherwise constant.

    As in mgcv, random intercepts are coefficients with a ridge penalty. Unless the design is to be
    ``dense``, many of them are integrated out, which is the same model.
    """
    encoder, rows = terms.sample.encoder, terms.sample.rows
    location = replace(terms.part, special=tuple(terms.kept), intercept=True)
    formula = replace(encoder.formula, parts={"location": location}, model=model)
    encoder = replace(encoder, formula=formula, model=model)
    if encoder.weight_type not in model.accepts.weight_types:
        encoder = replace(encoder, weight_type="frequency")
    linear = dict.fromkeys(encoder.parts, ()) | {"location": rows.linear["location"]}
    sample = Sample(terms.sample.frame, encoder, replace(rows, linear=linear, response=response))
    groups = (rows.factor(spec.arguments[0]) for spec in terms.kept if spec.traits.random)
    integrates = not dense and sum(len(factor.levels) for factor in groups) > _MANY_GROUPS
    design = build_design(sample.as_modelled(), torch.Generator(), torch.device("cpu"), integrates)
    return with_blocks(design, terms.blocks())


def with_blocks(design: ModelDesign, blocks: list[Block]) -> ModelDesign:
    """Return the design with more terms at the end of its location."""
    added = by_class(tuple(blocks), design.layout.classes)
    joined = {part: (*design.blocks[part], *added[part]) for part in added}
    check_coefficients(sum(b.term.width for each in joined.values() for b in each), "the baseline")
    return replace(design, blocks=design.blocks | joined)


def optimum(design: ModelDesign, objective: Objective, start: Start) -> Estimate:
    """Return the penalised estimate, with smoothing parameters selected by REML."""
    if not isinstance(objective, MarginalLikelihood):
        start = warm_start(objective, design.penalties, start, lambda: None, gain=ROUGH_GAIN)
    elif not start.theta[objective.groupings.positions].any():
        start = with_guessed_variances(design, start, lambda: None)
    estimate = maximise(objective, design.penalties, start, lambda: None)
    if estimate.failure:
        warn(
            f"A baseline may score badly, because its fit did not converge: {estimate.failure}.",
            ConvergenceWarning,
        )
    return estimate


def linear_predictors(design: ModelDesign, theta: Tensor, rows: Dataset) -> dict[str, Tensor]:
    """Return each parameter's linear predictor for new rows, on the engine's scale."""
    rows, span = with_linear_variables(rows), design.layout.span
    found = {
        part: design.predictor(part).evaluate(rows, theta[span(part), None])[:, 0]
        for part in design.blocks
    }
    if isinstance(design.objective, MarginalLikelihood):
        effects = design.objective.final_modes(theta).given.effects
        for part, groups in groupings_of(design.layout, rows).designs.items():
            found[part] += real(groups @ effects)
    return found


def fit_regression(terms: Counterparts, model: ModelSpec) -> FittedBaseline:
    """Fit a generalised additive model or a proportional odds model."""
    encoder = terms.sample.encoder
    design = classical_design(terms, model, terms.sample.rows.outcomes)
    estimate = optimum(design, design.objective, design.start())
    design, estimate, _ = with_pearson_dispersion(
        design, estimate, lambda new, _, start: optimum(new, new.objective, start)
    )
    family_params = estimate.theta[None, design.layout.span(design.family.baseline_block)]
    levels = np.arange(len(encoder.response_levels), dtype=float)

    def predict(rows: Dataset) -> Any:
        predictors = linear_predictors(design, estimate.theta, rows)
        predictors = {part: values[None, None] for part, values in predictors.items()}
        predictive = rescaled(design.family.distribution(rows, predictors, family_params), rows)
        every, censored_ends = np.arange(len(rows)), (False, False)
        distribution = Distribution(predictive, every, len(rows), None, censored_ends)
        return Categorical(distribution.pmf(levels[:, None]).T) if len(levels) else distribution

    return FittedBaseline(predict, Effects.of(design, estimate))


def fit_least_squares(terms: Counterparts, model: ModelSpec) -> FittedBaseline:
    """Fit a normal model, whose variance is estimated on the residual degrees of freedom."""
    training = terms.sample.rows
    design = classical_design(terms, model, Response.uncensored(training.outcomes.value))
    estimate = optimum(design, design.objective, design.start())
    # With penalties the variance is estimated by REML already, and otherwise by maximum likelihood.
    inflation, nobs = 1.0, training.weights.sum()
    if not len(design.penalties):
        inflation = nobs / max(nobs - int(estimate.active[design.layout.span("location")].sum()), 1)
    effects = Effects.of(design, estimate, inflation)

    def predict(rows: Dataset, uncertain: bool = False) -> Any:
        mean, log_sigma = (
            design.family.origin(part) + design.family.unit(part) * values.numpy()
            for part, values in linear_predictors(design, estimate.theta, rows).items()
        )
        variance = inflation * np.exp(2 * log_sigma)
        if uncertain:
            variance += effects.variances(with_linear_variables(rows))
        if uncertain and isinstance(design.objective, MarginalLikelihood):
            modes = design.objective.final_modes(estimate.theta)
            groups = groupings_of(design.layout, rows).designs["location"] @ modes.root
            variance += design.family.unit("location") ** 2 * modes.factor.forms(groups)
        return stats.norm(mean, np.sqrt(variance))

    return FittedBaseline(predict, effects, predict_uncertain=lambda rows: predict(rows, True))
