"""Profile-likelihood intervals of the coefficients, and the likelihood ratio tests that match."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from drift_formula.engine.design.layout import FAMILY_PARAMS, full_label
from drift_formula.engine.device import real
from drift_formula.engine.optimise.optimiser import Start
from drift_formula.engine.optimise.profile import Function, Profile, Profiler
from drift_formula.exceptions import DataWarning, warn
from drift_formula.families.family import Setup
from drift_formula.fitted.bias_reduction import BiasReduction
from drift_formula.fitted.lazy import Lazy
from drift_formula.fitted.model import FittedModel, TermTest
from drift_formula.fitted.partial_likelihood import without_baseline
from drift_formula.fitting.build_design import design_of
from drift_formula.fitting.model_design import ModelDesign
from drift_formula.formula.spelling import listing
from drift_formula.inference import coefficients as linear
from drift_formula.inference.marginality import Interactions, interactions_by_term
from drift_formula.inference.term_tests import f_test

# Profiles that nobody asked for get about three CPU seconds. One takes about 25 evaluations, each
# of about this many operations: rows times coefficients, plus the cube of the coefficients over
# 100, plus an overhead.
_WORK, _OVERHEAD = 4e6, 1e5
_FEWEST = 3  # coefficients that are profiled whatever that costs, if they need it
# A coefficient that Firth's penalty moves by fewer standard errors than this has a nearly quadratic
# profile. For a count of events, that takes 100 events, and the two intervals differ by 3%.
_NEARLY_QUADRATIC = 0.05
_LEVELS = (0.05, 0.001)  # at which a kept profile has points. It is interpolated between them.


@dataclass(frozen=True)
class Profiling:
    """The profile likelihoods of one fit, on the design of its training rows."""

    fit: FittedModel
    design: ModelDesign

    @cached_property
    def estimates(self) -> linear.Estimates:
        return linear.coefficients(self.fit)

    @cached_property
    def _jacobian(self) -> Tensor:
        return linear.jacobian(self.fit).to(self.design.device)

    @cached_property
    def _nuisance(self) -> Tensor:
        """A mask of the coefficients of variances, and of any spread or shape."""
        return self.design.penalties.outer.to(self.design.device)

    @cached_property
    def _all_free(self) -> Profiler:
        fit, design, device = self.fit, self.design, self.design.device
        objective = design.with_firth(design.objective, Start(fit.theta, fit.theta[:0], fit.active))
        free = fit.active.to(device) & ~(fit.separated.to(device) & self._nuisance)
        given = design.penalties.to(device), fit.precision.to(device), fit.theta.to(device)
        return Profiler(objective, *given, free)

    @cached_property
    def _given_nuisance(self) -> Profiler:
        return replace(self._all_free, free=self._all_free.free & ~self._nuisance)

    def _profiler(self, involved: Tensor, df: float) -> Profiler:
        """Hold the scale and variances if a t distribution allows for their being estimated."""
        held = df < math.inf and not (involved & self._nuisance).any()
        return self._given_nuisance if held else self._all_free

    def _coefficient(self, row: int, theta: Tensor) -> tuple[float, Tensor]:
        slopes = self._jacobian[row]
        return self.estimates.values[row] + float(slopes @ (theta - self._all_free.theta)), slopes

    def _over_sigma(self, row: int, log_sigma: int, theta: Tensor) -> tuple[float, Tensor]:
        (value, slopes), (log, of_log) = (self._coefficient(j, theta) for j in (row, log_sigma))
        precision = float(np.exp(-log))
        return value * precision, (slopes - value * of_log) * precision

    def _profile(self, function: Function, row: int, levels: tuple[float, ...]) -> Profile | None:
        slopes, df = function(self._all_free.theta)[1], self.estimates.df_resid[row]
        variance = float(slopes.cpu() @ self.fit.covariance @ slopes.cpu())
        variance = variance if self.estimates.standard_errors[row] > 0 else math.nan
        goals = [linear.critical_value(alpha, df) for alpha in levels]
        return self._profiler(slopes != 0, df).profile(function, variance, goals)

    def bounds(self, alpha: float) -> Iterator[tuple[float, float]]:
        """Yield the interval of each coefficient, with NaN where there is none."""
        for row, value in enumerate(self.estimates.values):
            function = partial(self._coefficient, row)
            found = None if math.isnan(value) else self._profile(function, row, (alpha,))
            root = linear.critical_value(alpha, self.estimates.df_resid[row])
            yield (found.value_at(-root), found.value_at(root)) if found else (math.nan, math.nan)

    def _affordable(self) -> list[int]:
        """Return the coefficients to profile: all, or those that Firth's penalty moves most."""
        fit, rows = self.fit, np.flatnonzero(self.estimates.standard_errors > 0)
        size, profiler = len(fit.theta), self._all_free
        most = int(_WORK / (self.design.count * size / 4 + size**3 / 100 + _OVERHEAD))
        if len(rows) <= most:
            return rows.tolist()
        score = self.design.objective.gradient(profiler.theta) - profiler.precision * profiler.theta
        loadings = self._jacobian[rows] @ profiler.covariance
        errors = (loadings * self._jacobian[rows]).sum(1).sqrt()
        shifts = (loadings @ (score * ~self._nuisance) / errors).abs().cpu().numpy()
        order = np.argsort(-shifts.round(6), kind="stable")[: max(most, _FEWEST)]
        return rows[order[shifts[order] > _NEARLY_QUADRATIC]].tolist()

    def kept(self) -> dict[str, Profile]:
        """Return the profiles of the coefficients, and of those over sigma that are log ratios."""
        fit, names, found = self.fit, list(self.estimates.names), {}
        ratios = (ratio for ratio in fit.family.ratios(fit.encoder).values() if ratio.divisor)
        divisors = {row: ratio.divisor for ratio in ratios for row in linear.ratio_rows(fit, ratio)}
        for row in self._affordable():
            found[names[row]] = self._profile(partial(self._coefficient, row), row, _LEVELS)
            if part := divisors.get(row):
                function = partial(
                    self._over_sigma, row, names.index(full_label(part, "Intercept"))
                )
                found[linear.divided(names[row], part)] = self._profile(function, row, _LEVELS)
        return {name: profile for name, profile in found.items() if profile is not None}

    def term_tests(
        self, wald: Lazy[dict[str, TermTest]], profiles: Lazy[dict[str, Profile]]
    ) -> dict[str, TermTest]:
        """Return the tests, with likelihood ratios in place of linear terms' Wald statistics."""
        fit, tests, containing = self.fit, dict(wald()), interactions_by_term(self.fit)
        for label, placed in fit.by_label().items():
            if not placed[0].term.parametric or math.isnan((test := tests[label]).pvalue):
                continue
            index = torch.cat([torch.arange(p.span.start, p.span.stop) for p in placed])
            index = index[fit.active[index]]
            if test.effects is not None:
                tests[label] = self._type_two(test, index, containing[label])
                continue
            if len(index) > 1:
                statistic = self._joint(index, test.df_denom)
            else:
                row = int(self._jacobian[:, index[0]].nonzero()[-1])  # an intercept comes first
                profile = profiles().get(self.estimates.names[row])
                statistic = profile.root_at(0.0) ** 2 if profile else math.nan
            if not math.isnan(statistic):
                of_term = fit.df.mapped(lambda matrix: matrix[index])  # noqa: B023
                denominator = of_term.of_test(real(np.eye(len(index))))
                tests[label] = f_test(test.edf, max(statistic, 0.0), test.df, *denominator)
        return tests

    def separating_tests(
        self, others: Lazy[dict[str, TermTest]], separated: tuple[str, ...]
    ) -> dict[str, TermTest]:
        """Return the tests, with likelihood ratios for the curves that separate the data.

        The steeper such a curve is, the smaller its Wald statistic becomes.
        """
        fit, tests = self.fit, dict(others())
        for label, placed in fit.by_label().items():
            if label in separated and placed[0].term.curved and (test := tests[label]).df > 0:
                index = torch.cat([torch.arange(p.span.start, p.span.stop) for p in placed])
                index = index[fit.active[index]].to(self.design.device)
                if (ratio := self._given_nuisance.likelihood_ratio(index)) > 0:
                    tests[label] = f_test(test.edf, ratio, test.df, test.df_denom, 1.0)
        return tests

    def _type_two(self, test: TermTest, index: Tensor, interactions: Interactions) -> TermTest:
        """Return the test by the likelihood ratio of two models that lack the interactions."""
        both, device = torch.cat([index, interactions.index]), self.design.device
        involved = torch.zeros_like(self._nuisance).index_fill(0, both.to(device), True)
        profiler = self._profiler(involved, test.df_denom)
        hypothesis = interactions.hypothesis(index, covariance := profiler.covariance.cpu())
        effects = hypothesis(self.fit.theta)
        modelled = float(effects @ torch.linalg.solve(hypothesis.covariance(covariance), effects))
        if len(interactions.rows) < len(interactions.index) or not modelled:
            return test
        without = (
            profiler.likelihood_ratio(each.to(device)) for each in (both, interactions.index)
        )
        if math.isnan(ratio := next(without) - next(without)):
            return test
        # As in `_joint`, the statistic keeps the factor by which the covariance changes Wald's.
        wald = max(ratio, 0.0) * test.statistic / modelled
        wald *= test.df if test.df_denom < math.inf else 1
        found = f_test(test.edf, wald, test.df, test.df_denom, 1.0)
        return replace(test, statistic=found.statistic, pvalue=found.pvalue)

    def _joint(self, index: Tensor, df: float) -> float:
        """Return a likelihood ratio, rescaled as the reported covariance rescales Wald's."""
        theta, on_device = self.fit.theta[index], index.to(self.design.device)
        involved = torch.zeros_like(self._nuisance).index_fill(0, on_device, True)
        profiler = self._profiler(involved, df)
        reported, modelled = (
            float(theta @ torch.linalg.solve(each.cpu()[index][:, index], theta))
            for each in (self.fit.covariance, profiler.covariance)
        )
        return profiler.likelihood_ratio(on_device) * reported / modelled if modelled else 0.0


def with_profiles(
    fit: FittedModel, design: ModelDesign, separated: tuple[str, ...], shortfall: float
) -> FittedModel:
    """Return a fit by Firth's method with its profiles and tests, which are computed on demand."""
    profiling = Profiling(fit, design)
    profiles = Lazy(profiling.kept)
    tests = Lazy(profiling.term_tests, fit.tests, profiles)
    if fit.covariance_label == "model-based":
        tests = Lazy(profiling.separating_tests, tests, separated)
    if not design.in_memory:  # the workers do not keep the rows
        profiles(), tests()
    record = BiasReduction(design.firth, separated, shortfall, profiles)
    return replace(fit, firth=record, tests=tests)


def firth_note(fit: FittedModel) -> str:
    """Return the summary's note on a fit by Firth's method."""
    assert fit.firth is not None
    note = "The estimates maximise Firth's penalised likelihood."
    if separated := listing(list(fit.firth.separated), 5):
        note = f"The data are separated by {separated}, so the likelihood has no maximum. {note}"
    estimates = linear.coefficients(fit)
    names = estimates.names[estimates.standard_errors > 0]
    profiled = [name for name in names if name in fit.firth.profiles()]
    if not profiled:
        return note
    if len(profiled) == len(names):
        return f"{note} The coefficients have profile-likelihood intervals and tests."
    return (
        f"{note} The intervals and tests of {listing(profiled, 10)} are by profile likelihood, and "
        'the others by Wald\'s method. conf_int(method="profile") profiles all.'
    )


@torch.no_grad()
def profile_intervals(fitted: FittedModel, alpha: float) -> np.ndarray:
    """Return the profile-likelihood interval of each coefficient, in a row."""
    estimates, found = linear.coefficients(fitted), list[tuple[float, float]]()
    for fit in fitted.parts.values():
        known = linear.coefficients(fit)
        if fit.firth and set(known.names[known.standard_errors > 0]) <= fit.firth.profiles().keys():
            found += map(tuple, known.table(alpha).to_numpy()[:, -2:])
        else:
            effects = without_baseline(fit)
            found += Profiling(effects, _design_of(effects)).bounds(alpha)
    bounds = np.array(found).reshape(-1, 2)
    if (failed := np.isnan(bounds[:, 0]) & (estimates.standard_errors > 0)).any():
        warn(
            f"The profile likelihood of {listing(list(estimates.names[failed]))} has no maximum "
            'at some values, so its interval is NaN. Use method="wald".',
            DataWarning,
        )
    return bounds


def _design_of(fit: FittedModel) -> ModelDesign:
    """Return the design of a fitted model on its training rows."""
    rows, span = fit.sample.rows.as_modelled(), fit.layout.span(FAMILY_PARAMS)
    penalties = fit.precision[None, span]
    setup = Setup(fit.family, fit.theta[span], penalties[penalties.any(1)])
    blocks = {
        part: tuple(term.on(rows) for term in predictor.terms)
        for part, predictor in fit.predictors.items()
    }
    design = design_of(rows, setup, fit.predictors, blocks, torch.device("cpu"))
    return design.for_firth(fit.firth.parts) if fit.firth else design
