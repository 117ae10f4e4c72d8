"""The generalised additive baselines, and least squares as the one with no smooth terms."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import optimize, stats
from scipy.special import expit
from statsmodels.genmod import families
from statsmodels.genmod.generalized_linear_model import GLM

from drift_formula.compare.counterparts import Counterpart, Design
from drift_formula.compare.fitted import Effects, FittedBaseline, variances, with_intercept
from drift_formula.compare.penalised_glm import MOST_STEPS, PenalisedFit, fit_penalised
from drift_formula.data import Sample
from drift_formula.data.dataset import Dataset
from drift_formula.exceptions import ConvergenceWarning, warn
from drift_formula.scoring.categorical import Categorical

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
    def outcomes(predictor: np.ndarray, new: Dataset) -> Any:
        if sample.rows.trials is None:
            return Categorical(expit(np.column_stack([-predictor, predictor])))
        return stats.binom(new.trials, expit(predictor))

    design = Design.learn(sample, counterpart)
    return _baseline(_fit_discrete(families.Binomial(), design, sample.rows), design, outcomes)


def fit_poisson(sample: Sample, counterpart: Counterpart) -> FittedBaseline:
    design = Design.learn(sample, counterpart)
    fit = _fit_discrete(families.Poisson(), design, sample.rows)
    omits = ("overdispersion",) * sample.encoder.model.transforms
    return _baseline(fit, design, lambda predictor, _: stats.poisson(np.exp(predictor)), omits)


def fit_negative_binomial(sample: Sample, counterpart: Counterpart) -> FittedBaseline:
    """The variance is ``mean + alpha * mean**2``. Fits alternate with updates of alpha."""
    design, rows, alpha = Design.learn(sample, counterpart), sample.rows, 1.0
    for _ in range(MOST_STEPS):
        fit = _fit_discrete(families.NegativeBinomial(alpha=alpha), design, rows)
        last, alpha = alpha, _dispersion(fit, design, rows, alpha)
        # Judged by the variance of the largest count, as log alpha may be heading for -inf.
        if abs(alpha - last) < 1e-3 * (alpha + 1 / rows.outcomes.value.max()):
            break
    else:
        warn("The baseline's dispersion had not settled.", ConvergenceWarning)

    def counts(predictor: np.ndarray, new: Dataset) -> Any:
        return stats.nbinom(1 / alpha, expit(-predictor - np.log(alpha)))

    return _baseline(fit, design, counts)


def _dispersion(fit: PenalisedFit, design: Design, rows: Dataset, alpha: float) -> float:
    """The REML estimate given the means: the log-likelihood less half of ``log det(X'WX + S)``.

    Near the current ``alpha`` that determinant changes as ``sum(leverage * log(W))`` does.
    """
    matrix = with_intercept(design.matrix(rows))
    mean = np.exp(matrix @ fit.params + design.offset(rows))
    leverage = rows.weights * mean / (1 + alpha * mean) * variances(matrix, fit.covariance)

    def loss(log_alpha: float) -> float:
        family = families.NegativeBinomial(alpha=np.exp(log_alpha))
        likelihood = family.loglike(rows.outcomes.value, mean, freq_weights=rows.weights)
        return -likelihood - leverage @ np.log1p(family.alpha * mean) / 2

    return float(np.exp(optimize.minimize_scalar(loss, bounds=np.log(ALPHA_RANGE)).x))


def _fit_discrete(family: families.Family, design: Design, rows: Dataset) -> PenalisedFit:
    y, offset = rows.outcomes.value, design.offset(rows)
    if rows.trials is not None:
        y, rows = y / rows.trials, replace(rows, weights=rows.weights * rows.trials)
    penalties = with_intercept(design.penalties, 0.0)
    start = np.zeros(penalties.shape[1])
    start[0] = family.link(np.average(y, weights=rows.weights)) - offset.mean()
    return fit_penalised(_likelihood(family, y, design, rows, offset), penalties, start)


def _baseline(
    fit: PenalisedFit,
    design: Design,
    distribution: Callable[[np.ndarray, Dataset], Any],
    omits: tuple[str, ...] = (),
) -> FittedBaseline:
    effects = Effects(design, fit.params[1:], fit.covariance[1:, 1:])
    return FittedBaseline(
        lambda new: distribution(fit.params[0] + effects.predictor(new), new),
        effects,
        design.omits + omits,
    )
