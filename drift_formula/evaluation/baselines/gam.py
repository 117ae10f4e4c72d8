"""The generalised additive baselines, and least squares as the one with no smooth terms."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from scipy import optimize, stats
from scipy.special import expit
from statsmodels.genmod import families
from statsmodels.genmod.generalized_linear_model import GLM

from drift_formula.data import Sample
from drift_formula.data.dataset import Dataset
from drift_formula.evaluation.baselines.counterparts import (
    Design,
    Effects,
    FittedBaseline,
    variances,
)
from drift_formula.evaluation.baselines.penalised_glm import MOST_STEPS, PenalisedFit, fit_penalised
from drift_formula.evaluation.scoring.categorical import Categorical
from drift_formula.exceptions import ConvergenceWarning, warn

# Below this range statsmodels' log-likelihood loses its digits, and above it all counts are 0.
ALPHA_RANGE = (1e-7, 1e5)


@dataclass(frozen=True)
class _Likelihood:
    model: GLM

    def deviance(self, params: np.ndarray) -> float:
        model = self.model
        mean = model.predict(params)
        return model.family.deviance(model.endog, mean, freq_weights=model.freq_weights)

    def derivatives(self, params: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        score = self.model.score(params, scale=1.0)
        return score, -self.model.hessian(params, scale=1.0, observed=False)


def fit_gaussian(sample: Sample, design: Design) -> FittedBaseline:
    rows, offset = sample.rows, sample.encoder.precision

    def precisions(of: Dataset) -> np.ndarray:
        """Any precision weights, with a geometric mean of 1 over the training rows."""
        if offset is None:
            return np.ones(len(of))
        (name,) = offset.arguments
        return np.exp(2 * (rows.numbers(name).mean() - of.numbers(name)))

    y = rows.outcomes.value - design.offset(rows)
    centre, unit = y.mean(), y.std() or 1.0
    weighted, nobs = replace(rows, weights=rows.weights * precisions(rows)), rows.weights.sum()
    fit = _fit(families.Gaussian(), design, weighted, (y - centre) / unit, 0 * y, nobs)
    effects = Effects(design, unit * fit.params[1:], unit**2 * fit.covariance[1:, 1:])

    def predict(new: Dataset, uncertain: bool = False) -> Any:
        added = variances(_matrix(design, new), fit.covariance) if uncertain else 0
        mean = centre + unit * fit.params[0] + effects.predictor(new)
        return stats.norm(mean, unit * np.sqrt(fit.dispersion / precisions(new) + added))

    return FittedBaseline(predict, effects, predict_uncertain=partial(predict, uncertain=True))


def fit_binomial(sample: Sample, design: Design) -> FittedBaseline:
    def outcomes(predictor: np.ndarray, new: Dataset) -> Any:
        if sample.rows.trials is None:
            return Categorical(expit(np.column_stack([-predictor, predictor])))
        return stats.binom(new.trials, expit(predictor))

    return _baseline(_fit_discrete(families.Binomial(), design, sample.rows), design, outcomes)


def fit_poisson(sample: Sample, design: Design) -> FittedBaseline:
    fit = _fit_discrete(families.Poisson(), design, sample.rows)
    fitted = _baseline(fit, design, lambda predictor, _: stats.poisson(np.exp(predictor)))
    return replace(fitted, omits=("overdispersion",) * sample.encoder.model.penalised)


def fit_negative_binomial(sample: Sample, design: Design) -> FittedBaseline:
    """The variance is ``mean + alpha * mean**2``. Fits alternate with updates of alpha."""
    rows, alpha = sample.rows, 1.0
    for _ in range(MOST_STEPS):
        fit = _fit_discrete(families.NegativeBinomial(alpha=alpha), design, rows)
        last, alpha = alpha, _dispersion(fit, design, rows, alpha)
        # Judged by the variance of the largest count, as log alpha may be heading for -inf.
        if abs(alpha - last) < 1e-3 * (alpha + 1 / rows.outcomes.value.max()):
            break
    else:
        warn("The baseline's dispersion had not settled.", ConvergenceWarning)
    return _baseline(
        fit, design, lambda eta, _: stats.nbinom(1 / alpha, expit(-eta - np.log(alpha)))
    )


def _dispersion(fit: PenalisedFit, design: Design, rows: Dataset, alpha: float) -> float:
    """The REML estimate given the means: the log-likelihood less half of ``log det(X'WX + S)``.

    Near the current ``alpha`` that determinant changes as ``sum(leverage * log(W))`` does.
    """
    matrix = _matrix(design, rows)
    mean = np.exp(matrix @ fit.params + design.offset(rows))
    leverage = rows.weights * mean / (1 + alpha * mean) * variances(matrix, fit.covariance)

    def loss(log_alpha: float) -> float:
        family = families.NegativeBinomial(alpha=np.exp(log_alpha))
        likelihood = family.loglike(rows.outcomes.value, mean, freq_weights=rows.weights)
        return -likelihood - leverage @ np.log1p(family.alpha * mean) / 2

    return float(np.exp(optimize.minimize_scalar(loss, bounds=np.log(ALPHA_RANGE)).x))


def _matrix(design: Design, rows: Dataset) -> np.ndarray:
    """The design after a column for the intercept."""
    return np.insert(design.matrix(rows), 0, 1.0, axis=1)


def _fit(
    family: families.Family,
    design: Design,
    rows: Dataset,
    y: np.ndarray,
    offset: np.ndarray,
    nobs: float | None = None,
) -> PenalisedFit:
    model = GLM(y, _matrix(design, rows), family, offset, freq_weights=rows.weights, hasconst=True)
    start = np.zeros(model.exog.shape[1])
    start[0] = family.link(np.average(y, weights=rows.weights)) - offset.mean()
    return fit_penalised(_Likelihood(model), np.insert(design.penalties, 0, 0, axis=1), start, nobs)


def _fit_discrete(family: families.Family, design: Design, rows: Dataset) -> PenalisedFit:
    trials = 1 if rows.trials is None else rows.trials
    each = replace(rows, weights=rows.weights * trials)
    return _fit(family, design, each, rows.outcomes.value / trials, design.offset(rows))


def _baseline(
    fit: PenalisedFit, design: Design, law: Callable[[np.ndarray, Dataset], Any]
) -> FittedBaseline:
    effects = Effects(design, fit.params[1:], fit.covariance[1:, 1:])
    return FittedBaseline(lambda new: law(fit.params[0] + effects.predictor(new), new), effects)
