"""Tests that a whole term is zero.

A penalised term is tested by its score at zero, with the other terms profiled out. That score
depends neither on how much the term itself was smoothed nor on any hidden weights that it learnt,
so neither can make the test anti-conservative.
"""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pandas as pd
import torch
from scipy import special
from torch import Tensor

from drift_formula.engine.design.layout import IndexedTerm
from drift_formula.engine.optimise.linear_algebra import (
    cholesky,
    cholesky_in_place,
    inverse,
    profiled,
    restrict,
    with_ridge,
)
from drift_formula.engine.optimise.optimiser import Estimate
from drift_formula.fitted.degrees_of_freedom import DegreesOfFreedom
from drift_formula.fitted.model import FittedModel, TermTest
from drift_formula.inference.marginality import Hypothesis, interactions_by_term
from drift_formula.terms.term import Term

# The Bonferroni factor for a learnt unit. Its search can reach about 3000 distinct positions and
# widths, and the factor 20 limits this test to a twentieth of the significance level.
_SEARCHED = 20 * 3000
_GRID = 1000  # points on which the distribution of a running sum is convolved
# The relative rounding error of an information that is a difference of larger ones.
_ROUNDING = 1e-11

# A score vector and its covariance.
Score = tuple[Tensor, Tensor]


def chi_squared(edf: float, statistic: float, df: float) -> TermTest:
    """Return the test of a chi-squared statistic."""
    return TermTest(edf, statistic, df, float(special.chdtrc(df, statistic)) if df else math.nan)


def f_test(edf: float, wald: float, rank: float, denominator: float, factor: float) -> TermTest:
    """Return the test of a Wald statistic, given what `DegreesOfFreedom.of_test` returns."""
    if denominator == math.inf:
        return chi_squared(edf, wald, rank)
    if math.isnan(denominator):
        return TermTest(edf)
    f = wald * factor / rank
    return TermTest(edf, f, rank, float(special.fdtrc(rank, denominator, f)), denominator)


def tests_table(tests: dict[str, TermTest]) -> pd.DataFrame:
    """Return the table of ``results.term_tests``."""
    columns = ["edf", "statistic", "df", "df_denom", "pvalue"]
    index = pd.Index(list(tests), name="term")
    table = pd.DataFrame(map(vars, tests.values()), index, columns, dtype=float)
    if np.isinf(table["df_denom"]).all():
        return table.drop(columns="df_denom")
    return table.assign(df_denom=table["df_denom"].where(table["df"].notna()))


@dataclass(frozen=True)
class Profiles:
    """An information matrix of the leading coefficients, for profiling one term at a time."""

    estimate: Estimate
    information: Tensor

    @cached_property
    def _ridge(self) -> Tensor:
        return self.estimate.precision[: len(self.information)]

    @cached_property
    def _inverse(self) -> Tensor | None:
        """The inverse of the penalised information, if any. It saves a factorisation per term."""
        active = self.estimate.active[: len(self.information)]
        factor, definite = cholesky_in_place(
            lambda: restrict(with_ridge(self.information, self._ridge), active)
        )
        return inverse(factor, active) if definite else None

    def _profile(self, index: Tensor) -> tuple[Tensor, Tensor]:
        """Return a term's efficient information, and the map from all scores to its own."""
        information, ridge, identity = self.information, self._ridge, torch.eye(len(index))
        if self._inverse is not None:
            factor, definite = cholesky((columns := self._inverse[index])[:, index])
            if definite:
                profile = torch.cholesky_solve(columns, factor)
                profile[:, index] = identity.to(profile)
                # This quadratic form is smallest at the exact profile, so the profile's rounding
                # error enters only squared.
                pulled = torch.addmm(profile * ridge.index_fill(0, index, 0), profile, information)
                return pulled @ profile.T, profile
        others = self.estimate.active[: len(information)].index_fill(0, index, False)
        covariance, regression = profiled(information, index, others, ridge)
        profile = information.new_zeros(len(index), len(information))
        profile[:, others], profile[:, index] = -regression.T, identity.to(profile)
        return covariance, profile

    def score(self, index: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return a term's efficient score at zero, its covariance, and the map from all scores."""
        theta, (covariance, profile) = self.estimate.theta[index], self._profile(index)
        score = covariance @ theta + self._ridge[index] * theta
        # The residual of a column that the others span is rounding error, which must not pass for a
        # score.
        informative = covariance.diagonal() > _ROUNDING * self.information.diagonal()[index].clamp(
            min=1e-9
        )
        return (
            score * informative,
            covariance * informative.outer(informative),
            profile * informative[:, None],
        )


@dataclass(frozen=True)
class ScoreSpreads:
    """Estimates of the covariance matrix of the scores.

    Attributes
    ----------
    estimate : Estimate
        The optimum, which has the observed information.
    expected : Tensor, optional
        The expected information, for the location alone.
    robust : Tensor, optional
        The empirical covariance of the scores, for a sandwich.
    null : dict
        For some terms, a robust estimate under the null hypothesis that the term is zero.
    pooled : Tensor, optional
        A second robust estimate for some parameters, with one variance for all rows' scores.
    inflation : float
        The factor by which the scores vary more than the information says.
    """

    estimate: Estimate
    expected: Tensor | None
    robust: Tensor | None
    null: dict[str, Tensor] = field(default_factory=dict)
    pooled: Tensor | None = None
    inflation: float = 1.0

    @cached_property
    def observed(self) -> Profiles:
        return Profiles(self.estimate, self.estimate.information)

    @cached_property
    def _expected(self) -> Profiles:
        assert self.expected is not None
        return Profiles(self.estimate, self.expected)

    def widened(self, covariance: Tensor) -> "ScoreSpreads":
        """Return the covariances for estimates that have this additional covariance."""
        estimate = self.estimate
        matrix = estimate.information + torch.diag(estimate.precision)
        added = matrix @ covariance @ matrix
        robust = added + (estimate.information if self.robust is None else self.robust)
        return replace(self, robust=robust, null={k: v + added for k, v in self.null.items()})

    def of_term(self, label: str, index: Tensor) -> list[Score]:
        """Return a term's score and its covariance, under each estimate that applies."""
        score, covariance, profile = self.observed.score(index)
        covariance = covariance * self.inflation
        if self.robust is not None:
            others = self.estimate.precision.index_fill(0, index, 0.0)
            prior = (profile * others) @ profile.T
            covariance = profile @ self.null.get(label, self.robust) @ profile.T + prior
            if self.pooled is not None and self.pooled[index[0], index[0]]:
                return [(score, covariance), (score, profile @ self.pooled @ profile.T + prior)]
        # The expected information covers the location, in which varying terms have no column.
        if self.expected is None or not self.expected.diagonal()[index[0] :][:1].any():
            return [(score, covariance)]
        smoothed, spread, _ = self._expected.score(index)
        return [(score, covariance), (smoothed, spread * self.inflation)]


def chi_bar_pvalue(statistic: float, df: float, variances: int) -> float:
    """Return the p-value of a likelihood ratio in which some ``variances`` are 0 under the null.

    Each is estimated at its bound half of the time, and then costs no degree of freedom. So the
    null distribution is a binomial mixture of chi-squared distributions.
    """
    lost = np.arange(variances + 1)
    tails = np.where(df > lost, special.chdtrc(np.maximum(df - lost, 1e-9), statistic), 0.0)
    return 1.0 if statistic <= 0 else float(special.binom(variances, lost) @ tails / 2**variances)


def examine_terms(
    fit: FittedModel, spreads: ScoreSpreads, ratios: dict[str, float]
) -> dict[str, TermTest]:
    """Test every term. ``ratios`` has the likelihood ratio statistics of random terms."""
    tests, containing = {}, interactions_by_term(fit)
    modelled = fit.covariance if spreads.robust is None else spreads.estimate.covariance
    for label, placed in fit.by_label().items():
        index, term = _smoothest_first(placed), placed[0].term
        index = index[fit.active[index]]
        edf = float(fit.edf[index].sum())
        if fit.is_trained(term):
            network = sum(float(fit.edf[p.span.start]) for p in placed)  # of its output, by class
            tests[label] = TermTest(edf + (term.optimism - 1) * network)
        elif not (term.test and len(index) and fit.covariance.diagonal().isfinite().all()):
            tests[label] = TermTest(edf)
        elif term.test == "ratio":
            statistic = float(np.maximum(ratios.get(label, math.nan), 0))
            width, variances = len(placed) * term.width, len(placed) * len(term.names)  # type: ignore[attr-defined]
            pvalue = chi_bar_pvalue(statistic, width, variances)
            tests[label] = TermTest(edf, statistic, float(width), pvalue)
        elif term.test in ("wald", "whole"):
            index = index[~fit.separated[index]]
            if len(index) < max(round(edf), 1):
                tests[label] = TermTest(edf)
            elif label in containing:
                hypothesis = containing[label].hypothesis(index, modelled)
                tests[label] = _type_two(fit, placed, hypothesis, edf)
            else:
                tests[label] = _wald(fit.theta, fit.covariance, index, fit.df, edf)
        elif fit.separated[index].any():
            tests[label] = TermTest(edf)
        elif term.test == "variance":
            tests[label] = _variance_component(spreads, label, index, edf, fit.df)
        else:
            # Of the curves of all classes, one is determined by the others.
            parts = len({p.part for p in placed})
            curves = len(placed) - len(placed) // parts * (parts == len(fit.layout.classes))
            given = spreads
            if label in containing:
                given = replace(spreads, estimate=containing[label].left_out_of(spreads.estimate))
            aliased = sum(
                int((~fit.active[p.span]).sum()) for p in placed if p.part != fit.layout.reference
            )
            test = _smooth(placed, curves, aliased, index, given.of_term(label, index), edf, fit.df)
            tests[label] = replace(test, pvalue=float(np.minimum(test.pvalue * term.among, 1)))
    return tests


def _smoothest_first(placed: list[IndexedTerm[Term]]) -> Tensor:
    """Return the positions of a term's coefficients, with levels interleaved and learnt last."""
    keyed = [
        (j >= p.term.width - p.term.searched[0], j, p.span.start + j)
        for p in placed
        for j in range(p.term.width)
    ]
    return torch.tensor([position for *_, position in sorted(keyed)], dtype=torch.int64)


def as_known(sums: np.ndarray, df: int | None) -> np.ndarray:
    """Convert Hotelling's statistics of ranks 1, 2, ... to chi-squared ones of equal p-value.

    Ranks beyond the ``df`` of the estimated covariance have no test, and are dropped.
    """
    if df is None:
        return sums
    sums = sums[:df]
    ranks = np.arange(1, len(sums) + 1)
    pvalues = special.fdtrc(ranks, df - ranks + 1, sums * (df - ranks + 1) / (df * ranks))
    return np.minimum(special.chdtri(ranks, pvalues), sums)


def _of_coefficients(df: DegreesOfFreedom, index: Tensor) -> tuple[float, float]:
    """Return the denominator degrees of freedom and the factor for a test of these coefficients."""
    identity = torch.eye(len(index), dtype=torch.float64)
    return df.mapped(lambda matrix: matrix[index]).of_test(identity)


def _wald(
    values: Tensor, covariance: Tensor, index: Tensor, df: DegreesOfFreedom, edf: float
) -> TermTest:
    """Return the Wald test that these of the values are 0."""
    # The rank of a clustered covariance is at most the number of clusters. Beyond it there is no
    # test.
    wald = float(_whitened(values, covariance, index).square().sum())
    if math.isnan(wald):
        return TermTest(edf)
    return f_test(edf, wald, float(len(index)), *_of_coefficients(df, index))


def _type_two(
    fit: FittedModel, placed: list[IndexedTerm[Term]], hypothesis: Hypothesis, edf: float
) -> TermTest:
    """Return the test of a linear term that interactions contain, with the effects it tests."""
    values, covariance = hypothesis(fit.theta), hypothesis.covariance(fit.covariance)
    test = _wald(values, covariance, torch.arange(len(values)), fit.df.mapped(hypothesis), edf)
    units = torch.ones_like(fit.theta)
    for each in placed:
        units[each.span] = fit.predictors[each.part].unit / each.term.spread  # type: ignore[attr-defined]
    units = units[hypothesis.index]
    effects, covariance = values * units, covariance * units.outer(units)
    return replace(test, effects=effects.numpy(), covariance=covariance.numpy())


def _whitened(values: Tensor, covariance: Tensor, chosen: Tensor) -> Tensor:
    """Return the chosen values as independent standard normals, by Cholesky's decomposition.

    A value that the earlier ones determine gives NaN.
    """
    sizes = covariance.diagonal()[chosen].clamp(min=1e-300).sqrt()

    def correlation() -> Tensor:
        matrix = covariance[chosen[:, None], chosen].div_(sizes).div_(sizes[:, None])
        matrix.diagonal().add_(1e-10)
        return matrix

    factor, scaled = cholesky_in_place(correlation)[0], values[chosen] / sizes
    parts = torch.linalg.solve_triangular(factor, scaled[:, None], upper=False)[:, 0]
    return parts.masked_fill(factor.diagonal().square() < 1e-7, math.nan)


def _running_sums(scores: list[Score], chosen: Tensor, df: DegreesOfFreedom) -> np.ndarray:
    """Return Wald statistics of ranks 1, 2, ...: for each, the smallest of any score's."""
    parts = torch.stack([_whitened(u, c, chosen) for u, c in scores])
    sums = parts[:, ~parts.isnan().any(0)].square().cumsum(1).amin(0).numpy()
    return sums[[not math.isnan(df.of_rank(j + 1)[0]) for j in range(len(sums))]]


def _smooth(
    placed: list[IndexedTerm[Term]],
    curves: int,
    aliased: int,
    index: Tensor,
    scores: list[Score],
    edf: float,
    df: DegreesOfFreedom,
) -> TermTest:
    """Return Neyman's smooth test on the first 1, 2, 4, ... columns, adjusted for the choice.

    Simple shapes are more likely, so a rank's share of the significance level is inversely
    proportional to its square root.
    """
    learnt = sum(p.term.searched[0] for p in placed)
    sums = _running_sums(scores, torch.arange(len(index) - learnt), df)
    if not len(sums):
        return TermTest(edf)
    first = curves * placed[0].term.dimensions
    # If another term holds one level's slope, each rank still takes all levels alike.
    doubled = first * 2 ** np.arange(12) - aliased % curves
    ranks = np.array([*(r for r in doubled if 1.5 * r < len(sums)), len(sums)])

    def test(wald: float, tested: Tensor) -> TermTest:
        return f_test(edf, float(wald), float(len(tested)), *_of_coefficients(df, tested))

    tests, shares = [test(sums[r - 1], index[:r]) for r in ranks], (ranks[0] / ranks) ** 0.5
    weighted = np.array([each.pvalue for each in tests]) / shares
    j = np.lexsort((-sums[ranks - 1], weighted))[0]
    best = replace(tests[j], pvalue=any_of_nested(weighted[j] * shares, ranks))

    for p in placed:
        start, count = p.span.stop - p.term.searched[0], p.term.searched[1]
        if count:
            in_block = ((index >= start) & (index < start + count)).nonzero()[:, 0]
            wald = _running_sums(scores, in_block, df).max(initial=0)
            found = test(wald, torch.arange(start, start + count))
            if (pvalue := found.pvalue * len(placed) * _SEARCHED**count) < best.pvalue:
                best = replace(found, pvalue=pvalue)
    return best


def any_of_nested(levels: np.ndarray, ranks: np.ndarray) -> float:
    """Return the probability that any of some nested chi-squared sums is significant.

    The sums have these ``ranks``, and each is tested at its own one of the ``levels``.
    """
    if len(ranks) == 1 or not 1e-9 < levels[0] < 0.999:
        return float(min(levels.sum(), max(levels[0], 0.999)))
    limits = special.chdtri(ranks, levels)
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


def _variance_component(
    spreads: ScoreSpreads, label: str, index: Tensor, edf: float, df: DegreesOfFreedom
) -> TermTest:
    """Return the score test of a zero variance, by Satterthwaite's approximation."""
    information = spreads.estimate.information
    score, covariance, _ = spreads.observed.score(index)
    if spreads.robust is not None:
        covariance = spreads.of_term(label, index)[0][1]
    mean, spread = float(covariance.trace()), float(covariance.square().sum())
    if not spread or mean < 1e-8 * float(information.diagonal()[index].sum()):
        return TermTest(edf)
    denominator = df.most if spreads.robust is None else math.inf
    return f_test(edf, float(score @ score) * mean / spread, mean**2 / spread, denominator, 1.0)
