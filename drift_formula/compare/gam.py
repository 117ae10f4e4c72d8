"""The generalised additive baselines, and least squares as the one with no smooth terms."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import stats
from scipy.special import expit
from statsmodels.genmod import families
from statsmodels.genmod.generalized_linear_model import GLM

from drift_formula.compare.counterparts import Counterpart, Design
from drift_formula.compare.fitted import Effects, FittedBaseline, variances, with_intercept
from drift_formula.compare.penalised_glm import fit_penalised
from drift_formula.data import Sample
from drift_formula.data.dataset import Dataset
from drift_formula.scoring.categorical import Categorical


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


def _likelihood(
    family: families.Family, y: np.ndarray, design: Design, rows: Dataset, offset: np.ndarray
) -> _Likelihood:
    matrix = with_intercept(design.matrix(rows))
    return _Likelihood(GLM(y, matrix, family, offset, freq_weights=rows.weights, hasconst=True))


def fit_gaussian(sample: Sample, counterpart: Counterpart) -> FittedBaseline:
    """With ``uncertainty`` the variance of the estimated mean is added to the residual variance."""
    design, rows = Design.learn(sample, counterpart), sample.rows
    y = rows.outcomes.value - design.offset(rows)
    centre, unit = y.mean(), y.std() or 1.0
    likelihood = _likelihood(
        families.Gaussian(), (y - centre) / unit, design, rows, np.zeros(len(y))
    )
    penalties = with_intercept(design.penalties, 0.0)
    fit = fit_penalised(likelihood, penalties, np.zeros(penalties.shape[1]), rows.weights.sum())
    effects = Effects(design, unit * fit.params[1:], unit**2 * fit.covariance[1:, 1:])

    def predict(new: Dataset) -> Any:
        matrix = with_intercept(design.matrix(new))
        variance = fit.dispersion + counterpart.uncertainty * variances(matrix, fit.covariance)
        mean = centre + unit * (matrix @ fit.params) + design.offset(new)
        return stats.norm(mean, unit * np.sqrt(variance))

    return FittedBaseline(predict, effects, design.omits)


def fit_binomial(sample: Sample, counterpart: Counterpart) -> FittedBaseline:
    def classes(predictor: np.ndarray) -> Categorical:
        return Categorical(expit(np.column_stack([-predictor, predictor])))

    return _fit_discrete(families.Binomial(), classes, sample, counterpart, ())


def fit_poisson(sample: Sample, counterpart: Counterpart) -> FittedBaseline:
    def counts(predictor: np.ndarray) -> Any:
        return stats.poisson(np.exp(predictor))

    return _fit_discrete(families.Poisson(), counts, sample, counterpart, ("overdispersion",))


def _fit_discrete(
    family: families.Family,
    distribution: Callable[[np.ndarray], Any],
    sample: Sample,
    counterpart: Counterpart,
    omits: tuple[str, ...],
) -> FittedBaseline:
    design, rows = Design.learn(sample, counterpart), sample.rows
    y, offset = rows.outcomes.value, design.offset(rows)
    penalties = with_intercept(design.penalties, 0.0)
    start = np.zeros(penalties.shape[1])
    start[0] = family.link(np.average(y, weights=rows.weights)) - offset.mean()
    fit = fit_penalised(_likelihood(family, y, design, rows, offset), penalties, start)
    effects = Effects(design, fit.params[1:], fit.covariance[1:, 1:])
    return FittedBaseline(
        lambda new: distribution(fit.params[0] + effects.predictor(new)),
        effects,
        design.omits + omits,
    )
