"""The log-likelihood and the residuals of each row.

Every kind of residual is a function of the bounds on the response, so it is defined for exact,
censored and discrete responses alike. Under the model, the cumulative hazard from a row's entry to
its response has a standard exponential distribution.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from scipy import special
from torch import Tensor

from drift_formula.data import Dataset
from drift_formula.data.dataset import Response
from drift_formula.engine.device import real
from drift_formula.families.distribution import PredictiveDistribution
from drift_formula.families.family import Family
from drift_formula.families.transformation.likelihood import Bounds
from drift_formula.fitted.model import FittedModel
from drift_formula.fitted.partial_likelihood import about_fit
from drift_formula.predict.distribution import (
    INTEGRAL_POINTS,
    expectation,
    level_numbers,
    row_chunks,
)


def log_likelihoods(
    family: Family, distribution: PredictiveDistribution, rows: Dataset
) -> np.ndarray:
    """Return each row's unweighted log-likelihood. A time read as an interval has its mean one."""
    (rows, widths), values = family.as_fitted(rows), np.empty(len(rows))
    for chunk in row_chunks(distribution, 1):
        values[chunk] = distribution.take(chunk).loglik(rows.outcomes.take(chunk))
    return values - np.log(widths)


@dataclass(frozen=True)
class _Rows:
    """Some rows' distributions and responses. ``chance`` is a uniform random value for each."""

    fit: FittedModel
    distribution: PredictiveDistribution
    response: Response
    chance: Tensor

    @property
    def bounds(self) -> tuple[Tensor, Tensor]:
        return real(self.response.lower), real(self.response.upper)

    @property
    def ended(self) -> Tensor:
        """The event indicator: 0 for a right-censored row, and otherwise 1."""
        return real(self.response.observed | np.isfinite(self.response.upper))


def _martingale(rows: _Rows) -> Tensor:
    return rows.distribution.martingale(rows.response)


def _cox_snell(rows: _Rows) -> Tensor:
    return rows.ended - _martingale(rows)


def _quantile(rows: _Rows) -> Tensor:
    lower, upper = rows.distribution.accrued(rows.response)
    drawn = lower - torch.log1p(
        rows.chance * (lower - upper).nan_to_num(0.0, neginf=-math.inf).expm1()
    )
    return -real(special.ndtri_exp(-drawn.numpy()))


def _score(rows: _Rows) -> Tensor:
    return rows.distribution.score(rows.response) / rows.fit.predictors["location"].unit


def _deviance(rows: _Rows) -> Tensor:
    """Return Therneau's deviance residuals for survival times, and otherwise the usual ones."""
    if rows.fit.encoder.formula.response.kind == "surv" or rows.distribution.models_hazard:
        martingale = _martingale(rows)
        gain = -martingale - torch.xlogy(rows.ended, rows.ended - martingale)
        return martingale.sign() * (2 * gain.clamp(min=0)).sqrt()
    if rows.fit.encoder.classes:  # which have no direction
        return (2 * rows.distribution.half_deviance(rows.response)).sqrt()
    side = _score(rows) * rows.fit.predictors["location"].unit
    side = side.masked_fill((side == 0) & rows.bounds[0].isinf(), -1.0)  # a zero of a hurdle
    return side.sign() * (2 * rows.distribution.half_deviance(rows.response).clamp(min=0)).sqrt()


def _observed(rows: _Rows, levels: np.ndarray | None) -> Tensor:
    """Return the responses. A censored one is put at its bound, or midway between its two."""
    if rows.distribution.support.discrete:
        lower, upper = rows.bounds
        value = upper.where(upper.isfinite(), lower + 1)
        return value if levels is None else real(levels)[value.long()]
    points = Bounds.of(rows.response).points
    return (points["first"] + points.get("second", points["first"])) / 2


def _response(rows: _Rows) -> Tensor:
    """Return the response minus its mean, or minus its median in a model with censoring."""
    distribution, levels = rows.distribution, level_numbers(rows.fit.encoder)
    value = _observed(rows, levels)
    if rows.fit.encoder.censored or distribution.support.steps:
        median = distribution.quantile(real([[0.5]]))[0]
        return value - median.masked_fill(median.isinf(), math.nan)
    return value - expectation(distribution, levels)


def _pearson(rows: _Rows) -> Tensor:
    if rows.fit.encoder.censored or rows.distribution.support.steps:
        raise ValueError(
            "Pearson residuals need each row's response and variance, which censoring hides. Ask "
            'for "deviance" or "quantile".'
        )
    distribution, levels = rows.distribution, level_numbers(rows.fit.encoder)
    mean = expectation(distribution, levels)
    return (_observed(rows, levels) - mean) / expectation(distribution, levels, 2, mean).sqrt()


KINDS: dict[str, Callable[[_Rows], Tensor]] = {
    "martingale": _martingale,
    "deviance": _deviance,
    "cox_snell": _cox_snell,
    "quantile": _quantile,
    "score": _score,
    "response": _response,
    "pearson": _pearson,
}


def by_class(fit: FittedModel, rows: Dataset, kind: str) -> np.ndarray:
    """Return the response or Pearson residuals of each class's indicator, as (rows, classes)."""
    distribution, classes = fit.distribution(rows), np.arange(len(fit.encoder.classes))
    shares = np.empty((len(rows), len(classes)))
    for chunk in row_chunks(distribution, len(classes)):
        shares[chunk] = distribution.take(chunk).logpdf(real(classes)[:, None]).exp().T
    errors = np.equal.outer(rows.outcomes.value, classes) - shares
    return errors if kind == "response" else errors / np.sqrt(shares * (1 - shares)).clip(1e-150)


def compared_residuals(fit: FittedModel, rows: Dataset, kind: str) -> np.ndarray:
    """Return the observed minus the expected events, within risk sets or matched sets."""
    if kind not in ("martingale", "score"):
        raise ValueError(
            f"{fit.family.model.name} does not model a row's whole response, so it has no {kind} "
            'residuals. Ask for "martingale", which are the observed less the expected events.'
        )
    objective, theta = about_fit(fit, fit.family, rows)
    gradient = objective.independent(theta).by_row(theta).gradient["location"]
    return (gradient / fit.predictors["location"].unit).numpy()


def residuals(fit: FittedModel, rows: Dataset, kind: str, seed: int) -> np.ndarray:
    """Return one of the `KINDS` of residual, for a family with a cdf or `row_residuals`."""
    distribution, values = fit.distribution(rows), np.empty(len(rows))
    # The stream differs from that of default_rng(seed), which may have simulated these very rows.
    chance = real(np.random.default_rng([seed, 1]).uniform(1e-300, 1, len(rows)))
    integral = kind in ("response", "pearson")
    # Times are found among the jumps of a step baseline several times as fast when they are sorted.
    order = np.argsort(rows.outcomes.lower) if distribution.support.steps else None
    for span in row_chunks(distribution, INTEGRAL_POINTS if integral else 1, integral):
        places = span if order is None else order[span]
        chunk = places if isinstance(places, slice) else torch.from_numpy(places)
        known = distribution.take(chunk), rows.outcomes.take(places), chance[chunk]
        values[places] = KINDS[kind](_Rows(fit, *known))
    return values
