"""A sample and the options of ``fit`` into the state that results hold."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from drift_formula.data import Sample
from drift_formula.data.weights import weight_cautions, weight_sums
from drift_formula.engine.device import resolve_device
from drift_formula.engine.optimiser import Estimate
from drift_formula.exceptions import ConvergenceWarning, DataWarning, warn
from drift_formula.fitting import checks, robust
from drift_formula.fitting.baseline_check import baseline_cautions
from drift_formula.fitting.dependence import Dependence
from drift_formula.fitting.fit import Fit
from drift_formula.fitting.group_checks import (
    likelihood_ratios,
    refuse_unidentified,
    with_exact_zeros,
)
from drift_formula.fitting.minibatch import Schedule, fit_by_adam
from drift_formula.fitting.model_design import ModelDesign, build_design
from drift_formula.fitting.runaway import hold_runaway_thresholds
from drift_formula.fitting.stages import Tick, complete, fit_by_newton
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
    encoder, model = sample.encoder, sample.encoder.model
    groups, serial = cluster_columns(options.groups), options.cov_type == "HAC"
    for spec in (s for s in encoder.special if s.traits.finds and options.method == "adam"):
        raise ValueError(f'method="adam" has no evidence by which {spec.label} could choose.')
    dependence = Dependence.of(sample, groups, options.strata, serial, options.maxlags)
    epochs = Schedule(**options.adam).epochs if options.method == "adam" else None
    with torch.no_grad(), progress_bar("Fitting", epochs, progress) as bar:
        design, found, added, history, notes = _optimum(sample, options, dependence, bar.update)
        found, runaway = hold_runaway_thresholds(design, found, encoder.response_levels)
        errors = dependence.description or COVARIANCES[options.cov_type]
        if design.family.needs_sandwich and not dependence.description:
            errors = "sandwich"
        meat, influences = None, []
        if errors != COVARIANCES["nonrobust"] and found.covariance.isfinite().all():
            meat = robust.score_covariance(design, found, dependence)
            if model.cause is not None and not model.subdistribution:
                ways = robust.unit_scores(design, found, dependence)
                influences = [(sign, scores @ found.covariance) for sign, scores in ways]
        covariance = found.covariance if meat is None else robust.sandwich(found, meat)
        covariance = covariance if added is None else covariance + added
        fit = replace(design.fitted(found, covariance, options.method), runaway=runaway)
        spreads = _score_spreads(design, found, dependence, meat)
        spreads = spreads if added is None else spreads.widened(added)
        ratios = {} if design.family.needs_sandwich else likelihood_ratios(design, found)
        notes += _design_cautions(sample, dependence, design, found, covariance, fit)
        totals = checks.Totals.of(fit, sample.rows, design)
        del design  # what follows has its memory
        notes += _cautions(sample, dependence, fit, totals)
        tests = within_shapes(examine_terms(fit, spreads, ratios), fit, found, covariance)
    views = describe_terms(sample, fit)
    offsets = [name for predictor in fit.predictors.values() for name in predictor.offsets]
    state = State(
        fit=fit,
        encoder=encoder,
        views=views,
        tests={label: tests[label] for label in (*views, *tests) if label in tests},
        counts=count_kinds(sample),
        fingerprints=fingerprints(sample.rows, offsets),
        options=options.keywords(),
        errors=errors,
        history=history,
        cautions=tuple(notes),
        design_df=spreads.df,
        clusters=dependence.fewest_clusters,
        limit_cautions=tuple(clustered_baseline(sample, dependence)),
    )
    return state, influences


def _optimum(
    sample: Sample, options: Options, dependence: Dependence, tick: Tick
) -> tuple[ModelDesign, Estimate, torch.Tensor | None, np.ndarray | None, list[str]]:
    """Also the covariance that networks add, Adam's losses, and the faults of random terms."""
    generator, adam = torch.Generator().manual_seed(int(options.seed)), options.method == "adam"
    design = build_design(sample, generator, resolve_device(options.device), not adam)
    design, faults = refuse_unidentified(design, sample.encoder.sampled)
    if adam:
        design, found, history = fit_by_adam(design, Schedule(**options.adam), generator, tick)
        checks.warn_of_early_stop(design, found)
        return design, found, None, history, faults
    design, found = fit_by_newton(design, generator, tick)
    design, found, added = complete(design, found, sample.encoder, dependence, generator, tick)
    found = with_exact_zeros(design, checks.with_separation(design, found))
    return design, found, added, None, faults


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


def _design_cautions(
    sample: Sample,
    dependence: Dependence,
    design: ModelDesign,
    found: Estimate,
    covariance: torch.Tensor,
    fit: Fit,
) -> Iterator[str]:
    periods = dependence.periods
    yield from dependence.cautions()
    if periods is not None and not (dependence.serial or dependence.clusters):
        residuals = robust.location_totals(design.independent(found.theta), found, periods)[1]
        yield from autocorrelation(residuals, sample.encoder.time or "the index")
    yield from baseline_cautions(fit, design, found)
    yield from contradicted_shapes(design, found, covariance)


def _cautions(
    sample: Sample, dependence: Dependence, fit: Fit, totals: checks.Totals
) -> Iterator[str]:
    encoder, rows, periods = sample.encoder, sample.rows, dependence.periods
    yield from unshaped_sums(encoder)
    yield from checks.cautions(fit, sample, totals)
    yield from latent_offset(fit)
    if dependence.maxlags is not None and periods is not None:
        yield from trends_with_fixed_lags(fit, rows, periods)
    if not encoder.sampled:
        clustered = bool(dependence.clusters)
        yield from weight_cautions(weight_sums(rows.weights), encoder.weights, clustered)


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
