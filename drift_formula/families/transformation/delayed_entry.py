"""Rows that enter late: an information that is never negative, and what no such row can show.

Their Hessian need not be definite. A row's Fisher information is the integral of g g' over its
cumulative hazard H, for the gradient g of the log hazard. With m the gradient of log H,
that has the expectation of

    H m m' + event (g - m) (g - m)'.
"""

from collections.abc import Callable, Iterator
from itertools import combinations_with_replacement

import numpy as np
import torch
from torch import Tensor

from drift_formula.data.dataset import Dataset
from drift_formula.distributions.standard import Base
from drift_formula.engine.device import real
from drift_formula.engine.row_sum import Pairs, Predictors
from drift_formula.families.distribution import PredictiveDistribution

_SHORTEST = 1e-6  # latent time at risk: below it rounding swamps m, and both terms vanish anyway
_UNSEEN = 0.1  # of the probability: every survival probability is lower by this share


def information_at_risk(
    base: Base, eta: Predictors, z: Predictors, precision: Tensor | float, event: Tensor
) -> Pairs:
    """For rows at risk from the latent ``entry`` to ``first``, by every pair of predictors."""
    ends = z["first"], z["entry"]
    logs = [base.logsf(end) for end in ends]
    late, early = ((base.logpdf(end) - log).exp() for end, log in zip(ends, logs, strict=True))
    exposed = (ends[0] - ends[1] > _SHORTEST) & (logs[1] - logs[0] > 1e-100)
    exposure = (logs[1] - logs[0]).where(exposed, 1.0)

    def by_predictor(first: Tensor, entry: Tensor) -> Predictors:
        """A gradient, given that by the two latent values."""
        return {
            "location": -precision * (first + entry),
            "scale": -first * ends[0] - entry * ends[1],
            "first": precision * first,
            "entry": precision * entry,
            "slope": torch.zeros_like(first),
        }

    mean = by_predictor(late / exposure, -early / exposure)
    gap = by_predictor(base.score(ends[0]) + late - late / exposure, early / exposure)
    gap["scale"] = gap["scale"] - 1
    if "slope" in eta:
        gap["slope"] = 1 / eta["slope"].where(event, 1.0)
    return {
        (a, b): (exposure * mean[a] * mean[b] + event * gap[a] * gap[b]).where(exposed, 0.0)
        for a, b in combinations_with_replacement([name for name in mean if name in eta], 2)
    }


def before_first_entry(
    predict: Callable[[Dataset], PredictiveDistribution], rows: Dataset
) -> Iterator[str]:
    """A caution, if much of the fitted probability lies where no row is at risk."""
    entry = rows.outcomes.entry
    if entry is None or np.isinf(first := entry.min()):
        return
    unseen = np.average(
        predict(rows).logcdf(real([[first]]))[0].exp().numpy(), weights=rows.weights
    )
    if unseen > _UNSEEN:
        yield (
            f"No row is at risk before {first:.6g}, so the data cannot tell the {unseen:.0%} of "
            "the probability that the fit puts there. Medians, means and survival probabilities "
            f"rest on it: predict with given={first:.6g}, or count time from there."
        )
