"""A sample and the options of ``fit`` into the state that results hold."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from drift_formula.data import Sample
from drift_formula.data.weights import weight_cautions, weight_sums
from drift_formula.engine.device import resolve_device
from drift_formula.exceptions import ConvergenceWarning, DataWarning, warn
from drift_formula.fitting import checks, robust
from drift_formula.fitting.baseline_check import baseline_cautions
from drift_formula.fitting.dependence import Dependence
from drift_formula.fitting.group_checks import (
    likelihood_ratios,
    refuse_unidentified,
    with_exact_zeros,
)
from drift_formula.fitting.minibatch import Schedule, fit_by_adam
from drift_formula.fitting.model_design import build_design
from drift_formula.fitting.runaway import hold_runaway_thresholds
from drift_formula.fitting.stages import complete, fit_by_newton
from drift_formula.inference.cautions import (
    autocorrelation,
    clustered_baseline,
    latent_offset,
    trends_with_fixed_lags,
)
from drift_formula.inference.nested import fingerprints
from drift_formula.inference.shape_checks import contradicted_shapes, unshaped_sums, within_shapes
from drift_formula.inference.significance import ScoreSpreads, examine_terms
from drift_formula.inference.state import CausesState, State, cluster_columns, of_cause
from drift_formula.inference.views import describe_terms
from drift_formula.progress import progress_bar

COVARIANCES = {"nonrobust": "model-based", "HC0": "robust (HC0)", "cluster": "", "HAC": "HAC"}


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


def estimate(sample: Sample, options: Options, progress: bool | None) -> State:
    if not sample.encoder.by_cause:
        state = _estimate(sample, options, progress)[0]
    else:
        state = _estimate_causes(sample, options, progress)
    return warned(state)


def warned(state: State) -> State:
    """The state, once the caller has been told of its faults."""
    for prefix, each in state.parts.items():
        if problem := checks.convergence_problem(each.fit):
            warn(of_cause(prefix, problem), ConvergenceWarning)
    for note in state.cautions:
        warn(note, DataWarning)
    return state


def _estimate_causes(sample: Sample, options: Options, progress: bool | None) -> State:
    """The likelihood is a product over causes. Only a sandwich sees that they share their rows."""
    if options.cov_type == "HAC":
        raise ValueError(
            'Causes takes no HAC errors. Use cov_type="cluster" with periods as groups.'
        )
    found = {c: _estimate(sample.of_cause(c), options, progress) for c in sample.encoder.causes}
    states = {cause: state for cause, (state, _) in found.items()}
    own = [state.fit.covariance for state in states.values()]
    covariance, apart = torch.block_diag(*own), torch.block_diag(*map(torch.ones_like, own)) == 0
    for ways in zip(*(influences for _, influences in found.values()), strict=False):
        table = torch.cat([influence for _, influence in ways], 1)
        covariance += ways[0][0] * table.T @ table * apart
    counts = count_kinds(sample) | {
        f"Events of cause {cause}": state.counts["Events"] for cause, state in states.items()
    }
    return CausesState.of(sample.encoder, states, covariance, counts)


def _estimate(
    sample: Sample, options: Options, progress: bool | None
) -> tuple[State, list[tuple[int, torch.Tensor]]]:
    """Also, for one of several causes, each unit's effect on the parameters under a sandwich."""
    device, schedule = resolve_device(options.device), Schedule(**options.adam)
    groups, serial = cluster_columns(options.groups), options.cov_type == "HAC"
    for spec in (s for s in sample.encoder.special if s.traits.finds and options.method == "adam"):
        raise ValueError(f'method="adam" has no evidence by which {spec.label} could choose.')
    dependence = Dependence.of(sample, groups, options.strata, serial, options.maxlags)
    periods, survey = dependence.periods, dependence.survey
    generator, history = torch.Generator().manual_seed(int(options.seed)), None
    added = None
    total, model = schedule.epochs if options.method == "adam" else None, sample.encoder.model
    with torch.no_grad(), progress_bar("Fitting", total, progress) as bar:
        design = build_design(sample, generator, device, options.method != "adam")
        design, faults = refuse_unidentified(design, sample.encoder.sampled)
        if options.method == "adam":
            design, found, history = fit_by_adam(design, schedule, generator, bar.update)
            checks.warn_of_early_stop(design, found)
        else:
            given = generator, bar.update
            design, found = fit_by_newton(design, *given)
            design, found, added = complete(design, found, sample.encoder, dependence, *given)
            found = with_exact_zeros(design, checks.with_separation(design, found))
        found, runaway = hold_runaway_thresholds(design, found, sample.encoder.response_levels)
        meat, notes, influences = None, [*faults, *dependence.cautions()], []
        errors = dependence.description or COVARIANCES[options.cov_type]
        if design.family.needs_sandwich and not dependence.description:
            errors = "sandwich"
        if errors != COVARIANCES["nonrobust"] and found.covariance.isfinite().all():
            meat = robust.score_covariance(design, found, dependence)
            if model.cause is not None and not model.subdistribution:
                ways = robust.unit_scores(design, found, dependence)
                influences = [(sign, scores @ found.covariance) for sign, scores in ways]
        if periods is not None and not (serial or groups):
            residuals = robust.location_totals(design.independent(found.theta), found, periods)[1]
            notes += autocorrelation(residuals, sample.encoder.time or "the index")
        covariance = found.covariance if meat is None else robust.sandwich(found, meat)
        covariance = covariance if added is None else covariance + added
        fit = replace(design.fitted(found, covariance, options.method), runaway=runaway)
        expected = robust.expected_information(design, found)
        design_df = None if survey is None else survey.df
        null = {} if meat is None else robust.null_covariances(design, found, dependence)
        alone = meat is not None and not (dependence.grouped or serial)
        pooled = robust.pooled_in_scale(design, found) if alone else None
        spreads = ScoreSpreads(found.released(), expected, meat, design_df, null, pooled)
        spreads = spreads if added is None else spreads.widened(added)
        notes += baseline_cautions(fit, design, found)
        ratios = {} if design.family.needs_sandwich else likelihood_ratios(design, found)
        notes += [*contradicted_shapes(design, found, covariance), *unshaped_sums(sample.encoder)]
        totals = checks.Totals.of(fit, sample.rows, design)
        del design
        tests = within_shapes(examine_terms(fit, spreads, ratios), fit, found, covariance)
        notes += [*checks.cautions(fit, sample, totals), *latent_offset(fit)]
    if options.maxlags is not None and periods is not None:
        notes += trends_with_fixed_lags(fit, sample.rows, periods)
    if not sample.encoder.sampled:
        notes += weight_cautions(
            weight_sums(sample.rows.weights), sample.encoder.weights, bool(groups)
        )
    views = describe_terms(sample, fit)
    offsets = [name for predictor in fit.predictors.values() for name in predictor.offsets]
    state = State(
        fit=fit,
        encoder=sample.encoder,
        views=views,
        tests={label: tests[label] for label in (*views, *tests) if label in tests},
        counts=count_kinds(sample),
        fingerprints=fingerprints(sample.rows, offsets),
        options=options.keywords(),
        errors=errors,
        history=history,
        cautions=tuple(notes),
        design_df=design_df,
        limit_cautions=tuple(clustered_baseline(sample, dependence)),
    )
    return state, influences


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
