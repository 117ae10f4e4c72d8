"""Tests that a whole term is zero.

A penalised term is tested through its score at zero, with the other terms profiled out. That score
does not depend on how much the term itself was smoothed, nor on any hidden weights that it learnt,
so neither can make the p-value too small.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from scipy import special
from torch import Tensor

from drift_formula.engine.newton import Estimate
from drift_formula.engine.penalty import cholesky, solve
from drift_formula.fitting.fit import Fit, Placed
from drift_formula.records import record
from drift_formula.terms.deep import Deep
from drift_formula.terms.smooth import Smooth

# The Bonferroni factor of a learnt unit: the distinct places and widths that its search can reach,
# times 20, so that this route to a small p-value spends a twentieth of the level.
_SEARCHED = 20 * 3000
_GRID = 1000

# A score vector and its covariance.
Score = tuple[Tensor, Tensor]


@record("term_test")
@dataclass(frozen=True)
class TermTest:
    edf: float
    statistic: float = math.nan
    df: float = math.nan
    pvalue: float = math.nan


def chi_squared(edf: float, statistic: float, df: float) -> TermTest:
    return TermTest(edf, statistic, df, float(special.chdtrc(df, statistic)) if df else math.nan)


@dataclass(frozen=True)
class ScoreSpreads:
    """Estimates of the covariance of the scores. ``expected`` covers the location alone."""

    observed: Tensor
    expected: Tensor | None
    robust: Tensor | None
    inflation: float

    def of_term(self, estimate: Estimate, index: Tensor) -> list[Score]:
        """One term's score at zero, once the other terms have been fitted, by each estimate."""
        theta, precision = estimate.theta[index], estimate.precision[index]
        factor = cholesky(estimate.covariance[index][:, index])[0]
        if self.robust is None:
            covariance = _profiled(self.observed, estimate, index)
        else:
            profile = torch.cholesky_solve(estimate.covariance[index], factor)
            others = estimate.precision.index_fill(0, index, 0.0)
            covariance = profile @ self.robust @ profile.T + (profile * others) @ profile.T
        found = [(solve(factor, theta), covariance)]
        if self.expected is not None and index[0] < len(self.expected):
            covariance = _profiled(self.expected, estimate, index)
            found.append((covariance @ theta + precision * theta, covariance))
        return [(score, self.inflation * covariance) for score, covariance in found]


def _profiled(information: Tensor, estimate: Estimate, index: Tensor) -> Tensor:
    others = estimate.active[: len(information)].index_fill(0, index, False).nonzero()[:, 0]
    factor = cholesky(information[others][:, others] + torch.diag(estimate.precision[others]))[0]
    shared = torch.linalg.solve_triangular(factor, information[others][:, index], upper=False)
    return information[index][:, index].addmm_(shared.T, shared, alpha=-1)


def examine_terms(fit: Fit, spreads: ScoreSpreads) -> dict[str, TermTest]:
    estimate, tests = fit.estimate, {}
    for label, placed in fit.by_label().items():
        index, term = _smoothest_first(placed), placed[0].term
        index = index[estimate.active[index]]
        edf = float(estimate.edf[index].sum())
        if fit.is_trained(term):
            tests[label] = TermTest(edf * term.edf if isinstance(term, Deep) else math.nan)
        elif not len(index) or not estimate.covariance.diagonal().isfinite().all():
            tests[label] = TermTest(edf)
        elif term.test == "wald":
            tests[label] = _wald(fit, index, edf)
        elif estimate.separated[index].any():
            tests[label] = TermTest(edf)
        elif term.random:
            tests[label] = _variance_component(fit, index, spreads.observed, edf)
        else:
            tests[label] = _smooth(placed, index, spreads.of_term(estimate, index), edf)
    return tests


def _smoothest_first(placed: list[Placed]) -> Tensor:
    """The positions of a term's coefficients: levels in turn, and learnt columns last."""
    keyed = [
        (j >= p.term.width - p.term.searched[0], j, p.span.start + j)
        for p in placed
        for j in range(p.term.width)
    ]
    return torch.tensor([position for *_, position in sorted(keyed)], dtype=torch.int64)


def _wald(fit: Fit, index: Tensor, edf: float) -> TermTest:
    index = index[~fit.estimate.separated[index]]
    if len(index) < round(edf):
        return TermTest(edf)
    parts = _whitened(fit.estimate.theta[index], fit.covariance[index][:, index])
    # A clustered covariance has no more rank than clusters, and then there is no test.
    return (
        TermTest(edf)
        if parts.isnan().any()
        else chi_squared(edf, float(parts @ parts), float(len(parts)))
    )


def _whitened(values: Tensor, covariance: Tensor) -> Tensor:
    """Independent standard normal parts, in order. One that earlier ones determine is NaN."""
    sizes = covariance.diagonal().clamp(min=1e-300).sqrt()
    correlation = covariance / sizes / sizes[:, None]
    correlation.diagonal().add_(1e-10)
    factor = cholesky(correlation)[0]
    parts = torch.linalg.solve_triangular(factor, (values / sizes)[:, None], upper=False)[:, 0]
    return parts.masked_fill(factor.diagonal().square() < 1e-7, math.nan)


def _running_sums(scores: list[Score], chosen: Tensor) -> np.ndarray:
    """Chi-squared on 1, 2, ... df: at each, the smallest that any of the scores gives."""
    parts = torch.stack([_whitened(u[chosen], c[chosen][:, chosen]) for u, c in scores])
    return parts[:, ~parts.isnan().any(0)].square().cumsum(1).amin(0).numpy()


def _smooth(placed: list[Placed], index: Tensor, scores: list[Score], edf: float) -> TermTest:
    """Neyman's smooth test on the leading 1, 3, 7, ... columns, adjusted for taking the best."""
    smooths = [(p.term, p.span) for p in placed if isinstance(p.term, Smooth)]
    learnt = sum(term.searched[0] for term, _ in smooths)
    sums = _running_sums(scores, torch.arange(len(index) - learnt))
    if not len(sums):
        return TermTest(edf)
    first = len(placed) * max((len(term.margins) for term, _ in smooths), default=1)
    ranks = [first * (2**j - 1) for j in range(1, 12) if 1.5 * first * (2**j - 1) < len(sums)]
    ranks = [*ranks, len(sums)]
    tests = [chi_squared(edf, float(sums[rank - 1]), float(rank)) for rank in ranks]
    best = min(tests, key=lambda test: (test.pvalue, -test.statistic))
    best = TermTest(edf, best.statistic, best.df, smallest_of_nested(best.pvalue, ranks))

    for term, span in smooths:
        if count := term.searched[1]:
            start = span.stop - term.searched[0]
            own = ((index >= start) & (index < start + count)).nonzero()[:, 0]
            statistic = float(_running_sums(scores, own).max(initial=0))
            pvalue = float(special.chdtrc(count, statistic)) * len(placed) * _SEARCHED**count
            if pvalue < best.pvalue:
                best = TermTest(edf, statistic, float(count), pvalue)
    return best


def smallest_of_nested(pvalue: float, ranks: list[int]) -> float:
    """The chance that any of the nested chi-squared sums of these ranks has so small a p-value."""
    if len(ranks) == 1 or not 1e-9 < pvalue < 0.999:
        return min(pvalue * len(ranks), max(pvalue, 0.999)) if pvalue < 0.5 else pvalue
    limits = special.chdtri(ranks, pvalue)
    total, sums, mass = 0.0, np.zeros(1), np.ones(1)
    step = limits[-1] / _GRID
    for df, limit in zip(np.diff([0, *ranks]), limits, strict=True):
        total += mass @ special.chdtrc(df, np.maximum(limit - sums, 0))
        # The mass that has stayed under every limit so far, on a grid of the running sum.
        grid = np.arange(int(limit / step) + 2) * step
        added = -np.diff(
            special.chdtrc(df, np.maximum(np.append(grid, grid[-1] + step) - step / 2, 0))
        )
        inside = np.clip((limit - grid) / step + 0.5, 0, 1)
        sums, mass = grid, np.convolve(mass, added)[: len(grid)] * inside
    return float(min(total, 1.0))


def _variance_component(fit: Fit, index: Tensor, information: Tensor, edf: float) -> TermTest:
    """The score test that a random effect has no variance, by Satterthwaite's approximation."""
    estimate = fit.estimate
    covariance = _profiled(information, estimate, index)
    theta = estimate.theta[index]
    score = covariance @ theta + estimate.precision[index] * theta
    mean, spread = float(covariance.trace()), float(covariance.square().sum())
    if mean < 1e-8 * float(information.diagonal()[index].sum()):
        return TermTest(edf)
    return chi_squared(edf, float(score @ score) * mean / spread, mean**2 / spread)
