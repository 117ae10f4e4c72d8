"""The proportional odds baseline: statsmodels' ``OrderedModel``, given case weights."""

import numpy as np
from scipy.special import expit
from statsmodels.miscmodels.ordinal_model import OrderedModel
from statsmodels.tools.numdiff import approx_fprime

from drift_formula.data import Sample
from drift_formula.data.dataset import Dataset
from drift_formula.evaluation.baselines.counterparts import Design, Effects, FittedBaseline
from drift_formula.evaluation.scoring.categorical import Categorical
from drift_formula.exceptions import ConvergenceWarning, warn


class _WeightedOrderedModel(OrderedModel):
    """``OrderedModel`` accepts weights and ignores them, and differentiates numerically."""

    case_weights: np.ndarray

    def loglikeobs(self, params: np.ndarray) -> np.ndarray:
        return self.case_weights * super().loglikeobs(params)

    def score(self, params: np.ndarray) -> np.ndarray:
        cuts = self.transform_threshold_params(params)
        predictor = self.predict(params, which="linpred")
        lower, upper = cuts[self.endog] - predictor, cuts[self.endog + 1] - predictor
        scaled = self.case_weights / (self.prob(lower, upper) + 1e-20)
        at_lower, at_upper = scaled * self.pdf(lower), scaled * self.pdf(upper)
        by_cut = np.bincount(self.endog, at_upper)[:-1] - np.bincount(self.endog, at_lower)[1:]
        # The parameters are the first cut and then the logs of the gaps.
        by_gap = np.cumsum(by_cut[::-1])[::-1] * np.append(1.0, np.diff(cuts[1:-1]))
        return np.append((at_lower - at_upper) @ self.exog if self.k_vars else [], by_gap)

    def hessian(self, params: np.ndarray) -> np.ndarray:
        return np.atleast_2d(approx_fprime(params, self.score, centered=True))


def fit_polr(sample: Sample, design: Design) -> FittedBaseline:
    rows, matrix = sample.rows, design.matrix(sample.rows)
    y, width = rows.outcomes.value.astype(int), matrix.shape[1]
    model = _WeightedOrderedModel(
        y, matrix if width else None, design.offset(rows), distr="logit", hasconst=False
    )
    model.case_weights = rows.weights / rows.weights.mean()
    with np.errstate(over="ignore", invalid="ignore"):
        params = model.fit(
            method="bfgs",
            maxiter=2000,
            gtol=1e-7,
            disp=False,
            warn_convergence=False,
            skip_hessian=True,
        ).params
    if not np.abs(model.score(params)).max() < 1e-4 * len(y):
        warn(
            "The POLR baseline did not converge, so it may score worse than it could.",
            ConvergenceWarning,
        )
    covariance = np.linalg.pinv(-model.hessian(params) * rows.weights.mean())
    effects = Effects(design, params[:width], covariance[:width, :width])
    cuts = model.transform_threshold_params(params)

    def predict(new: Dataset) -> Categorical:
        latent = cuts - effects.predictor(new)[:, None]
        # expit(b) - expit(a), in a form that keeps its digits in both tails
        return Categorical(
            expit(latent[:, 1:]) * expit(-latent[:, :-1]) * -np.expm1(-np.diff(cuts))
        )

    return FittedBaseline(predict, effects)
