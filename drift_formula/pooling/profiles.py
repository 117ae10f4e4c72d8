"""Pooling of estimates whose confidence intervals are not symmetric, as after Firth's reduction.

A fit's intervals at all levels define a distribution of the parameter, and the pooled distribution
is the mixture of those. See Heinze, Ploner and Beyea, "Confidence intervals after multiple
imputation: combining profile likelihood information from logistic regressions" (2013).
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import scipy
from scipy import special

from drift_formula.engine.optimise.profile import Profile
from drift_formula.pooling.rubin import Pooled, barnard_rubin

_ROOTS = np.array([0.5, 1, 1.5, 2, 2.5, 3, 4, 5, 6, 8])  # normal quantiles at which fits are read
_SYMMETRIC = 1e-6  # the rounding error of an interval's midpoint, relative to its width


def with_profiles(pooled: Pooled, values: np.ndarray, bounds: Callable[[float], Any]) -> Pooled:
    """Return the estimates with a profile for each whose interval is asymmetric in some fit.

    ``values`` has a row for each fit, and ``bounds(alpha)`` adds an axis for the two ends.
    """
    ends = np.array([bounds(2 * special.ndtr(-root)) for root in _ROOTS])
    points = np.concatenate([ends[::-1, ..., 0], values[None], ends[..., 1]])
    skewed = np.abs(points[0] + points[-1] - 2 * values) > _SYMMETRIC * (points[-1] - points[0])
    usable = np.isfinite(points).all((0, 1)) & (np.diff(points, axis=0) > 0).all((0, 1))
    # As in Rubin's rules, the variance between m imputations counts 1 + 1 / m times.
    points += (math.sqrt(1 + 1 / len(values)) - 1) * (values - values.mean(0))
    df = barnard_rubin(pooled.share, len(values), math.inf)  # the intervals have the fits' own
    chosen = np.flatnonzero(skewed.any(0) & usable).tolist()
    return replace(pooled, profiles={j: (_mixture(points[..., j].T), df[j]) for j in chosen})


def _through(values: np.ndarray, roots: np.ndarray) -> Profile:
    return Profile(values, roots, np.gradient(values, roots))


def _mixture(points: np.ndarray) -> Profile:
    """Return the profile of the mixture of distributions, each given by a row of quantiles."""
    roots = np.concatenate([-_ROOTS[::-1], [0], _ROOTS])
    each = [_through(values, roots) for values in points]

    def excess(value: float, root: float) -> float:
        side = math.copysign(1, -root)  # of the smaller tail, whose log is accurate
        tails = special.log_ndtr([side * profile.root_at(value) for profile in each])
        return side * (
            np.logaddexp.reduce(tails) - math.log(len(each)) - special.log_ndtr(-abs(root))
        )

    margin = np.diff(points).min()  # so that the bracket is not empty if all fits agree
    brackets = zip(points.min(0) - margin, points.max(0) + margin, roots, strict=True)
    found = [scipy.optimize.brentq(excess, a, b, (root,), 1e-9 * margin) for a, b, root in brackets]
    return _through(np.array(found), roots)
