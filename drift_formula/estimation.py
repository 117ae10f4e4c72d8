"""The steps of a fit, from the training rows and the options of ``fit`` to a `FittedModel`.

`fit_rows` runs them all. It reads the data through `TrainingRows`, so the same steps serve a table
in memory and the partitions of a Dask frame.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Protocol

import torch

from drift_formula.data import Encoder, Sample
from drift_formula.data.weights import weight_warnings
from drift_formula.engine.device import resolve_device
from drift_formula.engine.optimise.optimiser import Estimate
from drift_formula.exceptions import ConvergenceWarning, DataWarning, warn
from drift_formula.fitted.base import cluster_columns
from drift_formula.fitted.competing_risks import CompetingRisksModel
from drift_formula.fitted.lazy import Lazy
from drift_formula.fitted.model import FittedModel, of_cause
from drift_formula.fitted.views import describe_terms
from drift_formula.fitting.build_design import build_design
from drift_formula.fitting.checks.autocorrelation import autocorrelation, grouped
from drift_formula.fitting.checks.boundaries import fix_degenerate, hold_boundaries
from drift_formula.fitting.checks.convergence import (
    convergence_problem,
    hold_infinite_thresholds,
    warn_of_early_stop,
)
from drift_formula.fitting.checks.data_quality import (
    count_observations,
    level_terms,
    lonely_levels,
    stray_values,
    trends_with_fixed_lags,
    units_by_level,
    unlogged_offset,
    without_residuals,
)
from drift_formula.fitting.checks.fit_quality import Totals, fit_warnings
from drift_formula.fitting.checks.random_effects import (
    refuse_unidentified,
    rounded_standard_errors,
    with_exact_zeros,
)
from drift_formula.fitting.covariance import robust
from drift_formula.fitting.covariance.clustered_baseline import (
    Influences,
    joint_covariance,
    with_clustered_baseline,
    with_joint_baselines,
)
from drift_formula.fitting.covariance.dependence import Dependence
from drift_formula.fitting.covariance.serial import location_totals
from drift_formula.fitting.dispersion import Pearson, with_pearson_dispersion
from drift_formula.fitting.estimated_scale import with_estimated_scale
from drift_formula.fitting.model_design import ModelDesign
from drift_formula.fitting.networks.joint_fit import fit_joint
from drift_formula.fitting.options import Options, Schedule
from drift_formula.fitting.restricted import with_mixed_inference, with_variances
from drift_formula.fitting.stages.adam import fit_by_adam
from drift_formula.fitting.stages.baseline import with_baseline
from drift_formula.fitting.stages.firth import reduce_bias, without_penalty
from drift_formula.fitting.stages.newton import (
    ProgressCallback,
    add_pairs_and_networks,
    fit_by_newton,
    refit_design,
)
from drift_formula.inference.adjustment import adjustment_notes
from drift_formula.inference.coefficients import survey_df
from drift_formula.inference.contributions import describe_contributions
from drift_formula.inference.likelihood_ratio import fingerprints
from drift_formula.inference.profiles import with_profiles
from drift_formula.inference.shape_checks import contradicted_shapes, unshaped_sums
from drift_formula.inference.term_evidence import lazy_term_tests
from drift_formula.progress import progress_bar

# The units' influences on the coefficients and on a step baseline, which competing causes share.
Shared = tuple[Influences, Influences]


class TrainingRows(Protocol):
    """The training rows as a fit sees them, wherever they are stored."""

    @property
    def sample(self) -> Sample:
        """The rows that are in memory: all of them, or a weighted subsample that represents all."""

    @property
    def dependence(self) -> Dependence:
        """Which rows may be correlated."""

    def design(self) -> tuple[ModelDesign, torch.Generator]:
        """Return a design whose objective sums over all rows, and the generator to go on with."""

    def autocorrelated(self, design: ModelDesign, found: Estimate) -> Iterator[str]:
        """Yield any warning of `autocorrelation`, if the rows have times."""

    def lonely(self, design: ModelDesign) -> Iterator[str]:
        """Yield the warnings of `lonely_levels`."""

    def totals(self, fitted: FittedModel, design: ModelDesign) -> Totals:
        """Return the sums over all rows that the checks need. The design is not used after this."""

    def described(self, fitted: FittedModel) -> FittedModel:
        """Return the model with the counts, term views and checksums of all rows."""


class RowsInMemory:
    """The `TrainingRows` of a table in memory."""

    def __init__(self, sample: Sample, options: Options) -> None:
        groups, serial = cluster_columns(options.groups), options.cov_type == "HAC"
        self.sample, self.options, self._unscaled = sample.as_modelled(), options, sample.rows
        self.dependence = Dependence.of(sample, groups, options.strata, serial, options.maxlags)

    def design(self) -> tuple[ModelDesign, torch.Generator]:
        generator, device = self.options.generator(), resolve_device(self.options.device)
        integrates = self.options.method != "adam"
        reml = integrates and self.options.reml is not False
        design = build_design(self.sample, generator, device, integrates, reml, integrates)
        return design, generator

    def autocorrelated(self, design: ModelDesign, found: Estimate) -> Iterator[str]:
        if (periods := self.dependence.periods) is not None:
            timed = location_totals(design.independent(found.theta), found, None)[1], periods
            yield from autocorrelation(*timed, grouped(*timed, self.sample), self.sample.encoder)

    def lonely(self, design: ModelDesign) -> Iterator[str]:
        rows, clusters = self.sample.rows, self.dependence.clusters
        for name in clusters or [""]:
            units = units_by_level(level_terms(rows), rows, clusters.get(name))
            yield from lonely_levels(name if clusters else None, units)

    def totals(self, fitted: FittedModel, design: ModelDesign) -> Totals:
        return Totals.of(fitted, design)

    def described(self, fitted: FittedModel) -> FittedModel:
        offsets = [name for predictor in fitted.predictors.values() for name in predictor.offsets]
        return replace(
            fitted,
            counts=count_observations(self.sample),
            views=Lazy(describe_terms, self.sample, fitted.predictors),
            fingerprints=Lazy(fingerprints, self._unscaled, offsets),
        )


def estimate(sample: Sample, options: Options, progress: bool | None) -> FittedModel:
    """Fit the model to rows in memory, issue its warnings, and return it."""
    if sample.encoder.by_cause:
        fitted = _estimate_causes(sample, options, progress)
    else:
        fitted = _estimate(sample, options, progress)[0]
        fitted = replace(fitted, encoder=_with_network_notes(fitted.encoder, fitted.parts))
    return warned(fitted.with_training(sample))


def _estimate(
    sample: Sample, options: Options, progress: bool | None
) -> tuple[FittedModel, Shared]:
    searches = [spec.label for spec in sample.encoder.special if spec.traits.finds]
    if searches and options.method == "adam":
        raise ValueError(
            f'method="adam" has no marginal likelihood by which {searches[0]} could choose.'
        )
    if sample.encoder.classes and options.cov_type == "HAC" and options.maxlags is None:
        raise ValueError(
            "HAC standard errors fit an autoregression to one series of residuals, and each class "
            "has its own. Give maxlags, for the Newey-West estimator."
        )
    rows = RowsInMemory(sample, options)
    epochs = Schedule(**options.adam).epochs if options.method == "adam" else None
    with progress_bar("Fitting", epochs, progress) as bar:
        return fit_rows(rows, options, bar.update)


@torch.no_grad()
def fit_rows(
    rows: TrainingRows, options: Options, on_progress: ProgressCallback
) -> tuple[FittedModel, Shared]:
    """Run every step of a fit, and return the model with its warnings not yet issued.

    The influences are empty unless it has a sandwich covariance.
    """
    sample, dependence, encoder = rows.sample, rows.dependence, rows.sample.encoder
    design, generator = rows.design()
    design, warnings = refuse_unidentified(design, encoder.sampled)

    history, added, separated = None, None, tuple[str, ...]()
    if options.method == "adam":
        schedule = Schedule(**options.adam)
        design, found, history = fit_by_adam(
            design, encoder, dependence, schedule, generator, on_progress
        )
        warn_of_early_stop(design, found)
        design, found, pearson = with_pearson_dispersion(design, found, None)
    else:
        design, found = fit_by_newton(design, generator, on_progress)
        design, found, added, of_networks = add_pairs_and_networks(
            design, found, encoder, dependence, generator, on_progress
        )
        warnings += of_networks
        refit = partial(refit_design, on_progress)
        design, found, pearson = with_pearson_dispersion(design, found, refit)
        found = hold_boundaries(design, fix_degenerate(design, found, refit))
        design, found, separated = reduce_bias(
            design, found, options.firth, encoder.response_levels, on_progress
        )
        found = with_exact_zeros(design, found)
        found = with_variances(design, found, options.reml is not False)
    found, infinite = hold_infinite_thresholds(design, found, encoder.response_levels)

    joint = None
    for spec in (spec for spec in encoder.special if spec.traits.enters == "residuals"):
        given = found, encoder, options, dependence, generator, on_progress
        joint = fit_joint(spec, design, *given)

    kind = _robust_kind(design, dependence, options, joint is not None)
    if design.firth:
        shortfall, unseen = without_penalty(design, found)
        if kind:
            added = unseen if added is None else added + unseen

    fitted, middle = _with_covariance(design, found, added, pearson, infinite, rows, options, kind)
    fitted = fitted if joint is None else replace(fitted, joint=joint)
    if design.firth:
        fitted = with_profiles(fitted, design, separated, shortfall)
    influences = [(s, scores @ found.covariance) for s, scores in middle.tables] if middle else []
    steps, sandwich = Influences(), middle is not None
    if design.setup.baseline is not None:
        fitted, influences = with_baseline(
            fitted, design, influences, dependence, options, on_progress
        )
    elif middle and fitted.family.support.steps:
        fitted, steps = with_clustered_baseline(fitted, design, dependence, middle, influences)

    if sandwich:
        warnings += rows.lonely(design)
    warnings += fitted.warnings
    totals = rows.totals(fitted, design)
    del design  # to free its memory for the remaining checks
    warnings += _warnings_from_rows(fitted, rows, totals, sandwich)
    fitted = replace(
        fitted,
        warnings=tuple(warnings),
        contributions=Lazy(describe_contributions, fitted, sample.rows),
        history=history,
        llf=totals.llf,
    )
    return rows.described(fitted), (influences, steps)


def _with_covariance(
    design: ModelDesign,
    found: Estimate,
    added: torch.Tensor | None,
    pearson: Pearson | None,
    infinite: tuple[str, ...],
    rows: TrainingRows,
    options: Options,
    kind: str,
) -> tuple[FittedModel, robust.Sandwich | None]:
    """Return the fitted model with its term tests, and the middle of any sandwich covariance.

    ``added`` is the covariance that networks add, and ``infinite`` names the infinite thresholds.
    ``kind`` is the `_robust_kind`. The model has the warnings of the checks that need the design.
    """
    dependence, encoder = rows.dependence, rows.sample.encoder
    middle, survey = None, dependence.survey
    # Means of domains, and rows that are their own units, need no correction for leverage.
    domains = survey is not None and robust.has_only_domains(design, found, survey)
    corrected = options.use_correction and bool(dependence.clusters) and not domains
    if kind and found.covariance.isfinite().all():
        one_of_causes = encoder.model.cause is not None and not encoder.model.accepts.one_cause
        joined = one_of_causes or design.setup.baseline is not None  # to another fit, later
        middle = robust.Sandwich.of(
            design, found, dependence, replace(options, use_correction=corrected), tabulate=joined
        )
    meat = None if middle is None else middle.meat
    if pearson and meat is None:
        added = pearson.covariance if added is None else added + pearson.covariance
    covariance = found.covariance if meat is None else robust.sandwich(found, meat)
    covariance = covariance if added is None else covariance + added
    fitted = replace(
        design.fitted(found, covariance, encoder, options.keywords()),
        infinite_thresholds=infinite,
        covariance_label=kind or "model-based",
        clusters=dependence.fewest_clusters,
    )
    if pearson:
        fitted = pearson.noted_in(fitted, options.reml is False) if meat is None else fitted
    elif options.reml is not False and options.method != "adam":
        fitted = with_estimated_scale(design, found, fitted, meat is not None)
    if survey is not None and not corrected:
        fitted = replace(fitted, df=survey_df(fitted, survey.df, domains))
    elif middle:
        fitted = replace(fitted, df=middle.df)
    fitted = with_mixed_inference(fitted, design, found)

    tests = lazy_term_tests(fitted, design, found, dependence, covariance, meat, added)

    warnings = [*dependence.warnings(options.use_correction)]
    if not (dependence.serial or dependence.clusters):
        warnings += rows.autocorrelated(design, found)
    if meat is not None:
        warnings += without_residuals(fitted)
    warnings += rounded_standard_errors(design, found)
    warnings += contradicted_shapes(design, found, covariance)
    return replace(fitted, tests=tests, warnings=tuple(warnings)), middle


def _robust_kind(
    design: ModelDesign, dependence: Dependence, options: Options, reshaped: bool
) -> str:
    """Return the summary's name for the robust covariance, or "" for a model-based one.

    If a ``joint`` term has ``reshaped`` the distribution, the likelihood of the other terms is
    known to be wrong.
    """
    if dependence.description:
        return dependence.description
    if (design.family.needs_sandwich or reshaped) and options.cov_type != "HC3":
        return "sandwich"
    return "" if options.cov_type == "nonrobust" else f"robust ({options.cov_type})"


def _warnings_from_rows(
    fitted: FittedModel, rows: TrainingRows, totals: Totals, sandwich: bool
) -> Iterator[str]:
    """Yield the warnings of the checks that need the rows but not the design."""
    sample, dependence, encoder = rows.sample, rows.dependence, rows.sample.encoder
    yield from unshaped_sums(encoder)
    yield from fit_warnings(fitted, sample, totals, sandwich)
    yield from unlogged_offset(fitted)
    yield from stray_values(sample.rows)
    if dependence.maxlags is not None and dependence.periods is not None:
        yield from trends_with_fixed_lags(fitted, sample.rows, dependence.periods)
    if not encoder.sampled:
        yield from weight_warnings(totals.weights, encoder.weights, bool(dependence.clusters))


def warned(fitted: FittedModel) -> FittedModel:
    """Issue the model's warnings, and return it."""
    for prefix, each in fitted.parts.items():
        if problem := convergence_problem(each):
            warn(of_cause(prefix, problem), ConvergenceWarning)
    for note in fitted.warnings:
        warn(note, DataWarning)
    return fitted


def _with_network_notes(encoder: Encoder, fits: dict[str, FittedModel]) -> Encoder:
    """Return the encoder with the notes on how each network adjusts the other terms.

    The encoder's notes are saved with the model, so they stay true of the fit that it holds.
    """
    notes = (
        of_cause(prefix, note)
        for prefix, fitted in fits.items()
        for note in adjustment_notes(fitted, encoder)
    )
    return replace(encoder, notes=tuple(dict.fromkeys((*encoder.notes, *notes))))


def _estimate_causes(sample: Sample, options: Options, progress: bool | None) -> FittedModel:
    """Fit each competing cause separately, as the likelihood is a product over causes.

    Only a sandwich covariance allows for the causes' estimates being correlated by their shared
    rows.
    """
    if options.cov_type == "HAC" and options.maxlags is None:
        raise ValueError(
            "HAC standard errors fit a separate autoregression for each cause, which does not "
            "give the covariance between causes. Give maxlags, for the Newey-West estimator."
        )
    found = {c: _estimate(sample.of_cause(c), options, progress) for c in sample.encoder.causes}
    encoder = _with_network_notes(sample.encoder, {f"{c}:": each for c, (each, _) in found.items()})
    causes = {c: replace(each, encoder=encoder.of_cause(c)) for c, (each, _) in found.items()}
    causes = with_joint_baselines(causes, {c: shared[1] for c, (_, shared) in found.items()})
    covariance = joint_covariance(causes, (shared[0] for _, shared in found.values()))
    counts = count_observations(sample) | {
        f"Events of cause {cause}": fitted.counts["Events"] for cause, fitted in causes.items()
    }
    return CompetingRisksModel.of(encoder, causes, covariance, counts)
