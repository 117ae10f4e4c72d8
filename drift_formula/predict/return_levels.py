"""Confidence intervals for quantiles that grow nonlinearly with a shape, as those of ``gev`` do.

An interval on the latent scale cannot pass the estimated end of the support, and is far too short
on the side of the tail. These follow the quantile's curvature in the scale and the shape instead.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from drift_formula.data import Dataset
from drift_formula.engine.device import real
from drift_formula.families.distribution import PredictiveDistribution
from drift_formula.fitted.model import FittedModel
from drift_formula.inference.coefficients import critical_value
from drift_formula.predict.delta import RowGradients
from drift_formula.predict.quantities import quantile_link


def curved_interval(
    fit: FittedModel, rows: Dataset, distribution: PredictiveDistribution, p: Tensor, alpha: float
) -> Tensor:
    """Return the interval of each row's quantile at one probability, as (2, 1, rows)."""
    quantile = distribution.quantile(p)
    latent = partial(quantile_link, p=p, known=quantile)
    _, error, df = RowGradients.of(fit, rows, 1, latent).summary(fit, 1)
    critical, z = real(critical_value(alpha, df)), distribution.link.ppf(p)
    margin = critical * error * (distribution.link.logpdf(z) - distribution.logpdf(quantile)).exp()

    def variance(function: Callable[[PredictiveDistribution], Tensor]) -> Tensor:
        return RowGradients.of(fit, rows, 1, function).summary(fit, 1)[1].square()

    def regression(part: str) -> Tensor:
        """Return how far a predictor moves with the quantile, over one margin of error."""
        total = variance(lambda c: latent(c) + c.predictors[part][0])
        own = variance(lambda c: c.predictors[part][0])
        return (critical * (total - own - error.square()) / (2 * error)).nan_to_num(0, 0, 0)

    moves = {part: regression(part) for part in distribution.predictors if part != "location"}
    ends = (distribution.moved({k: s * v for k, v in moves.items()}).quantile(p) for s in (-1, 1))
    bend = ((sum(ends) - 2 * quantile) / margin).nan_to_num(0, 0, 0)
    # The standard error grows with the quantile too, which doubles the bend on the longer side.
    sides = real([-1.0, 1.0])[:, None, None]
    rates = bend * (1 + (sides * bend > 0))
    reach = ((sides * rates).expm1() / rates).where(rates.abs() > 1e-6, sides)
    return torch.where(margin.isfinite(), quantile + margin * reach, quantile)
