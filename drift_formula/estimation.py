"""Fitting in memory: from a sample and the options of ``fit`` to a `FittedModel`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from drift_formula.data import Encoder, Sample
from drift_formula.data.weights import weight_cautions, weight_sums
from drift_formula.engine.device import resolve_device
from drift_formula.engine.optimise.optimiser import Estimate
from drift_formula.exceptions import ConvergenceWarning, DataWarning, warn
from drift_formula.fitted.base import cluster_columns
from drift_formula.fitted.lazy import Lazy
from drift_formula.fitted.model import CompetingRisksModel, FittedModel, of_cause
from drift_formula.fitted.term_statistics import TermTest
from drift_formula.fitted.views import describe_terms, viewed_terms
from drift_formula.fitting.checks import fit_quality
from drift_formula.fitting.checks.data_quality import (
    autocorrelation,
    clustered_baseline,
    lonely_levels,
    stray_values,
    trends_with_fixed_lags,
    unlogged_offset,
    without_residuals,
)
from drift_formula.fitting.checks.random_effects import (
    likelihood_ratios,
    refuse_unidentified,
    rounded_errors,
    with_exact_zeros,
)
from drift_formula.fitting.checks.separation import hold_runaway_thresholds
from drift_formula.fitting.checks.smooth_baseline import baseline_cautions
from drift_formula.fitting.covariance import robust
from drift_formula.fitting.covariance.dependence import Dependence
from drift_formula.fitting.model_design import ModelDesign, build_design
from drift_formula.fitting.stages.adam import Schedule, fit_by_adam
from drift_formula.fitting.stages.newton import Tick, complete, fit_by_newton
from drift_formula.inference.adjustment import adjustment_notes
from drift_formula.inference.contributions import describe_contributions
from drift_formula.inference.likelihood_ratio import fingerprints
from drift_formula.inference.shape_checks import contradicted_shapes, unshaped_sums, within_shapes
from drift_formula.inference.term_tests import ScoreSpreads, examine_terms
from drift_formula.progress import progress_bar

COVARIANCES = {"nonrobust": "model-based", "HC0": "robust (HC0)", "cluster": "", "HAC": "HAC"}
# Term tests that wait until they are asked for keep their inputs alive: the design, and several
# square matrices over the coefficients. Beyond this many numbers (16 MB) they are not left to wait.
_MOST_KEPT = 2_000_000


@dataclass(frozen=True)
class Options:
    method: str
    seed: int
    cov_type: str
    groups: str | Sequence[str] | None
    maxlags: int | None
    device: str
    adam: dict[str, Any]
    strata: str | None = None

    def __post_init__(self) -> None:
        for name, known in ("method", ("newton", "adam")), ("cov_type", tuple(COVARIANCES)):
            if getattr(self, name) not in known:
                raise ValueError(f"{name} must be one of {known}, not {getattr(self, name)!r}.")
        for name, value in ("seed", self.seed), ("maxlags", self.maxlags or 0):
            if not (isinstance(value, int | np.integer) and 0 <= value < 2**63):
                raise ValueError(f"{name} must be a whole number from 0 up, not {value!r}.")
        if (self.cov_type == "cluster") != bool(cluster_columns(self.groups)):
            raise ValueError('cov_type="cluster" and groups="column" go together.')
        if self.maxlags is not None and self.cov_type != "HAC":
            raise ValueError('maxlags can only be given with cov_type="HAC".')
        if self.adam and self.method != "adam":
            raise ValueError(f'{", ".join(self.adam)} can only be given with method="adam".')
        if self.method == "adam" and self.device != "cpu":
            raise ValueError('method="adam" runs on the CPU only. The default method takes a GPU.')

    def keywords(self) -> dict[str, Any]:
        """The arguments of ``fit`` that give these options again."""
        plain = {name: value for name, value in vars(self).items() if name != "adam"}
        if self.strata is None:
            del plain["strata"]
        groups = tuple(self.groups) if isinstance(self.groups, list) else self.groups
        return plain | self.adam | {"seed": int(self.seed), "groups": groups}


def estimate(sample: Sample, options: Options, progress: bool | None) -> FittedModel:
    """Fit the model, and issue its warnings."""
    if sample.encoder.by_cause:
        fitted = _estimate_causes(sample, options, progress)
    else:
        fitted = _estimate(sample, options, progress)[0]
        fitted = replace(fitted, encoder=_with_network_notes(fitted.encoder, fitted.parts))
    return warned(fitted.with_training(sample))


def warned(fitted: FittedModel) -> FittedModel:
    """Issue the model's warnings, and return it."""
    for prefix, each in fitted.parts.items():
        if problem := fit_quality.convergence_problem(each):
            warn(of_cause(prefix, problem), ConvergenceWarning)
    for note in fitted.cautions:
        warn(note, DataWarning)
    return fitted


def _with_network_notes(encoder: Encoder, fits: dict[str, FittedModel]) -> Encoder:
    """The encoder's notes are saved with the model, so they stay true of the fit that it holds."""
    notes = (
        of_cause(prefix, note)
        for prefix, fitted in fits.items()
        for note in adjustment_notes(fitted, encoder)
    )
    return replace(encoder, notes=tuple(dict.fromkeys((*encoder.notes, *notes))))


def _estimate_causes(sample: Sample, options: Options, progress: bool | None) -> FittedModel:
    """The likelihood is a product over causes. Only a sandwich sees that they share their rows."""
    if options.cov_type == "HAC" and options.maxlags is None:
        raise ValueError(
            "HAC errors fit each cause's noise as an autoregression of its own, which does not "
            "give the covariance between causes. Give maxlags, for Newey and West's."
        )
    found = {c: _estimate(sample.of_cause(c), options, progress) for c in sample.encoder.causes}
    encoder = _with_network_notes(sample.encoder, {f"{c}:": each for c, (each, _) in found.items()})
    causes = {c: replace(each, encoder=encoder.of_cause(c)) for c, (each, _) in found.items()}
    own = [fitted.covariance for fitted in causes.values()]
    covariance, apart = torch.block_diag(*own), torch.block_diag(*map(torch.ones_like, own)) == 0
    for ways in zip(*(influences for _, influences in found.values()), strict=False):
        table = torch.cat([influence for _, influence in ways], 1)
        covariance += ways[0][0] * table.T @ table * apart
    counts = count_kinds(sample) | {
        f"Events of cause {cause}": fitted.counts["Events"] for cause, fitted in causes.items()
    }
    return CompetingRisksModel.of(encoder, causes, covariance, counts)


def _estimate(
    sample: Sample, options: Options, progress: bool | None
) -> tuple[FittedModel, list[tuple[int, torch.Tensor]]]:
    """Also, for one of several causes, each unit's effect on the parameters under a sandwich."""
    encoder, model = sample.encoder, sample.encoder.model
    groups, serial = cluster_columns(options.groups), options.cov_type == "HAC"
    for spec in (s for s in encoder.special if s.traits.finds and options.method == "adam"):
        raise ValueError(f'method="adam" has no evidence by which {spec.label} could choose.')
    dependence = Dependence.of(sample, groups, options.strata, serial, options.maxlags)
    epochs = Schedule(**options.adam).epochs if options.method == "adam" else None
    with torch.no_grad(), progress_bar("Fitting", epochs, progress) as bar:
        design, found, added, history, faults = _optimum(sample, options, dependence, bar.update)
        fitted, found, robustly = conclude(design, found, encoder, dependence, options, added)
        influences = []
        if robustly and model.cause is not None and not model.accepts.one_cause:
            ways = robust.unit_scores(design, found, dependence)
            influences = [(sign, scores @ found.covariance) for sign, scores in ways]
        faults += lonely_levels(sample.rows, dependence) if robustly else ()
        totals = fit_quality.Totals.of(fitted, sample.rows, design)
        del design  # to free its memory for the checks
        weights = weight_sums(sample.rows.weights)
        fitted = with_checks(fitted, sample, dependence, robustly, totals, weights)
    offsets = [name for predictor in fitted.predictors.values() for name in predictor.offsets]
    fitted = replace(
        fitted,
        history=history,
        cautions=(*faults, *fitted.cautions),
        counts=count_kinds(sample),
        views=Lazy(describe_terms, sample, fitted.predictors),
        fingerprints=Lazy(fingerprints, sample.rows, offsets),
        contributions=Lazy(describe_contributions, fitted, sample.rows),
    )
    return fitted, influences


def _optimum(
    sample: Sample, options: Options, dependence: Dependence, tick: Tick
) -> tuple[ModelDesign, Estimate, torch.Tensor | None, np.ndarray | None, list[str]]:
    """Also the covariance that networks add, Adam's losses, and the faults of the terms."""
    generator, adam = torch.Generator().manual_seed(int(options.seed)), options.method == "adam"
    design = build_design(sample, generator, resolve_device(options.device), not adam)
    design, faults = refuse_unidentified(design, sample.encoder.sampled)
    if adam:
        given = sample.encoder, dependence, Schedule(**options.adam), generator, tick
        design, found, history = fit_by_adam(design, *given)
        fit_quality.warn_of_early_stop(design, found)
        return design, found, None, history, faults
    design, found = fit_by_newton(design, generator, tick)
    whole = complete(design, found, sample.encoder, dependence, generator, tick)
    found = with_exact_zeros(
        whole.design, fit_quality.with_separation(whole.design, whole.estimate)
    )
    return whole.design, found, whole.covariance, None, [*faults, *whole.cautions]


def conclude(
    design: ModelDesign,
    found: Estimate,
    encoder: Encoder,
    dependence: Dependence,
    options: Options,
    added: torch.Tensor | None = None,
    in_memory: bool = True,
) -> tuple[FittedModel, Estimate, bool]:
    """Compute all that needs the objective once its optimum is ``found``, wherever the rows lie.

    ``added`` is the covariance that networks add. The result is the fitted model, the estimate with
    any infinite thresholds held fixed, and whether the covariance is a sandwich.
    """
    found, runaway = hold_runaway_thresholds(design, found, encoder.response_levels)
    errors, meat = dependence.description or COVARIANCES[options.cov_type], None
    if design.family.needs_sandwich and not dependence.description:
        errors = "sandwich"
    if errors != COVARIANCES["nonrobust"] and found.covariance.isfinite().all():
        meat = robust.score_covariance(design, found, dependence)
    covariance = found.covariance if meat is None else robust.sandwich(found, meat)
    covariance = covariance if added is None else covariance + added
    fitted = replace(
        design.fitted(found, covariance, encoder, options.keywords()),
        runaway=runaway,
        errors=errors,
        design_df=None if dependence.survey is None else dependence.survey.df,
        clusters=dependence.fewest_clusters,
    )
    evidence = Lazy(_test_evidence, design, found, dependence, meat, added)
    tests = Lazy(_term_tests, fitted, found, covariance, evidence)
    # Without penalised or random terms the evidence is free, and the design need not be kept.
    width, costly = len(found.theta), len(design.penalties) or fitted.groups is not None
    on_cpu = in_memory and design.device.type == "cpu"
    if not (costly and on_cpu and design.count * width <= _MOST_KEPT):
        evidence()
    if 4 * width**2 > _MOST_KEPT:
        tests()
    notes, periods = [*dependence.cautions()], dependence.periods
    if periods is not None and not (dependence.serial or dependence.clusters):
        residuals = robust.location_totals(design.independent(found.theta), found, periods)[1]
        notes += autocorrelation(residuals, encoder)
    notes += () if meat is None else without_residuals(fitted)
    notes += baseline_cautions(fitted, design, found if in_memory else None)
    notes += rounded_errors(design, found)
    notes += contradicted_shapes(design, found, covariance)
    return replace(fitted, tests=tests, cautions=tuple(notes)), found, meat is not None


def with_checks(
    fitted: FittedModel,
    sample: Sample,
    dependence: Dependence,
    sandwich: bool,
    totals: fit_quality.Totals,
    weights: np.ndarray,
) -> FittedModel:
    """Return the model with the warnings of the checks that need the rows but not the objective.

    The ``sample`` may stand for more rows, of which ``weights`` are the `weight_sums`.
    """
    encoder = sample.encoder
    notes = [*fitted.cautions, *unshaped_sums(encoder)]
    notes += fit_quality.cautions(fitted, sample, totals, sandwich)
    notes += [*unlogged_offset(fitted), *stray_values(sample.rows)]
    if dependence.maxlags is not None and dependence.periods is not None:
        notes += trends_with_fixed_lags(fitted, sample.rows, dependence.periods)
    if not encoder.sampled:
        notes += weight_cautions(weights, encoder.weights, bool(dependence.clusters))
    of_intervals = tuple(clustered_baseline(fitted.family, sample, dependence))
    return replace(fitted, cautions=tuple(notes), limit_cautions=of_intervals)


def _test_evidence(
    design: ModelDesign,
    found: Estimate,
    dependence: Dependence,
    meat: torch.Tensor | None,
    added: torch.Tensor | None,
) -> tuple[ScoreSpreads, dict[str, float]]:
    """Return what the term tests need of the design: score covariances and likelihood ratios."""
    spreads = _score_spreads(design, found, dependence, meat)
    spreads = spreads if added is None else spreads.widened(added)
    return spreads, {} if design.family.needs_sandwich else likelihood_ratios(design, found)


def _term_tests(
    fitted: FittedModel,
    found: Estimate,
    covariance: torch.Tensor,
    evidence: Lazy[tuple[ScoreSpreads, dict[str, float]]],
) -> dict[str, TermTest]:
    """Return the tests in the formula's order. ``covariance`` takes the smoothing as given."""
    tests = within_shapes(examine_terms(fitted, *evidence()), fitted, found, covariance)
    written = viewed_terms(fitted.encoder, fitted.predictors)
    return {label: tests[label] for label in (*written, *tests) if label in tests}


def _score_spreads(
    design: ModelDesign, found: Estimate, dependence: Dependence, meat: torch.Tensor | None
) -> ScoreSpreads:
    expected = robust.expected_information(design, found)
    df = None if dependence.survey is None else dependence.survey.df
    if meat is None:
        return ScoreSpreads(found.released(), expected, None, df)
    null = robust.null_covariances(design, found, dependence)
    alone = not (dependence.grouped or dependence.serial)
    pooled = robust.pooled_in_scale(design, found) if alone else None
    return ScoreSpreads(found.released(), expected, meat, df, null, pooled)


def count_kinds(sample: Sample) -> dict[str, float]:
    """The weight of each kind of row."""
    response, weights = sample.rows.response, sample.rows.weights
    weights = np.ones_like(weights) if sample.encoder.sampled else weights
    assert response is not None
    below, above = np.isinf(response.lower), np.isinf(response.upper)
    competing = ~response.observed & above & (response.cause is not None and response.cause > 0)
    kinds = {
        "Events": response.observed & sample.encoder.censored,
        "On a bound": response.observed & (below | above) & bool(sample.encoder.model.support),
        "Competing events": competing,
        "Right-censored": ~response.observed & above & ~competing,
        "Left-censored": ~response.observed & below,
        "Interval-censored": ~(response.observed | above | below),
        "Delayed entry": np.isfinite(-np.inf if response.entry is None else response.entry),
    }
    counts = {name: float(weights.sum(where=marked)) for name, marked in kinds.items()}
    if response.cause is None:
        del counts["Competing events"]
    if (trials := sample.rows.trials) is not None or sample.encoder.model.outcome == "binary":
        counts["Successes"] = float(weights @ response.value)
        counts |= {} if trials is None else {"Trials": float(weights @ trials)}
    return {"Observations": float(weights.sum())} | counts
