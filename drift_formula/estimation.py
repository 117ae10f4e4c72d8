"""A sample and the options of ``fit`` into the state that results hold."""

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
from drift_formula.fitting.fit import Fit
from drift_formula.fitting.model_design import ModelDesign, build_design
from drift_formula.fitting.stages.adam import Schedule, fit_by_adam
from drift_formula.fitting.stages.newton import Tick, complete, fit_by_newton
from drift_formula.inference.adjustment import adjustment_notes
from drift_formula.inference.nested import fingerprints
from drift_formula.inference.shape_checks import contradicted_shapes, unshaped_sums, within_shapes
from drift_formula.inference.significance import ScoreSpreads, examine_terms
from drift_formula.inference.state import CausesState, State, cluster_columns, of_cause
from drift_formula.inference.views import TermView, describe_terms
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
        state = replace(state, encoder=_with_network_notes(state.encoder, state.parts))
    else:
        state = _estimate_causes(sample, options, progress)
    return warned(state)


def warned(state: State) -> State:
    """The state, once the caller has been told of its faults."""
    for prefix, each in state.parts.items():
        if problem := fit_quality.convergence_problem(each.fit):
            warn(of_cause(prefix, problem), ConvergenceWarning)
    for note in state.cautions:
        warn(note, DataWarning)
    return state


def _with_network_notes(encoder: Encoder, fits: dict[str, State]) -> Encoder:
    """The encoder's notes are saved with the model, so they stay true of the fit that it holds."""
    notes = (
        of_cause(prefix, note)
        for prefix, state in fits.items()
        for note in adjustment_notes(state.fit, encoder)
    )
    return replace(encoder, notes=tuple(dict.fromkeys((*encoder.notes, *notes))))


def _estimate_causes(sample: Sample, options: Options, progress: bool | None) -> State:
    """The likelihood is a product over causes. Only a sandwich sees that they share their rows."""
    if options.cov_type == "HAC" and options.maxlags is None:
        raise ValueError(
            "HAC errors fit each cause's noise as an autoregression of its own, which does not "
            "give the covariance between causes. Give maxlags, for Newey and West's."
        )
    found = {c: _estimate(sample.of_cause(c), options, progress) for c in sample.encoder.causes}
    encoder = _with_network_notes(sample.encoder, {f"{c}:": each for c, (each, _) in found.items()})
    states = {c: replace(each, encoder=encoder.of_cause(c)) for c, (each, _) in found.items()}
    own = [state.fit.covariance for state in states.values()]
    covariance, apart = torch.block_diag(*own), torch.block_diag(*map(torch.ones_like, own)) == 0
    for ways in zip(*(influences for _, influences in found.values()), strict=False):
        table = torch.cat([influence for _, influence in ways], 1)
        covariance += ways[0][0] * table.T @ table * apart
    counts = count_kinds(sample) | {
        f"Events of cause {cause}": state.counts["Events"] for cause, state in states.items()
    }
    return CausesState.of(encoder, states, covariance, counts)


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
        design, found, added, history, faults = _optimum(sample, options, dependence, bar.update)
        ending = Conclusion.of(design, found, encoder, dependence, options, added)
        fit, found, influences = ending.fit, ending.found, []
        if ending.sandwich and model.cause is not None and not model.accepts.one_cause:
            ways = robust.unit_scores(design, found, dependence)
            influences = [(sign, scores @ found.covariance) for sign, scores in ways]
        faults += lonely_levels(sample.rows, dependence) if ending.sandwich else ()
        totals = fit_quality.Totals.of(fit, sample.rows, design)
        del design  # what follows has its memory
        offsets = [name for predictor in fit.predictors.values() for name in predictor.offsets]
        described = count_kinds(sample), fingerprints(sample.rows, offsets)
        views, weights = describe_terms(sample, fit), weight_sums(sample.rows.weights)
        state = ending.state(sample, views, *described, totals, weights)
    return replace(state, history=history, cautions=(*faults, *state.cautions)), influences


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


@dataclass(frozen=True)
class Conclusion:
    """All that needs the objective once its optimum is ``found``, wherever the rows lie.

    ``covariance`` takes the smoothing as given, and may be a ``sandwich``.
    """

    fit: Fit
    found: Estimate
    covariance: torch.Tensor
    sandwich: bool
    spreads: ScoreSpreads
    ratios: dict[str, float]
    errors: str
    cautions: tuple[str, ...]
    dependence: Dependence
    options: Options

    @classmethod
    def of(
        cls,
        design: ModelDesign,
        found: Estimate,
        encoder: Encoder,
        dependence: Dependence,
        options: Options,
        added: torch.Tensor | None = None,
        in_memory: bool = True,
    ) -> "Conclusion":
        """``added`` is the covariance that networks add."""
        found, runaway = hold_runaway_thresholds(design, found, encoder.response_levels)
        errors, meat = dependence.description or COVARIANCES[options.cov_type], None
        if design.family.needs_sandwich and not dependence.description:
            errors = "sandwich"
        if errors != COVARIANCES["nonrobust"] and found.covariance.isfinite().all():
            meat = robust.score_covariance(design, found, dependence)
        covariance = found.covariance if meat is None else robust.sandwich(found, meat)
        covariance = covariance if added is None else covariance + added
        fit = replace(design.fitted(found, covariance, options.method), runaway=runaway)
        spreads = _score_spreads(design, found, dependence, meat)
        spreads = spreads if added is None else spreads.widened(added)
        ratios = {} if design.family.needs_sandwich else likelihood_ratios(design, found)
        notes, periods = [*dependence.cautions()], dependence.periods
        if periods is not None and not (dependence.serial or dependence.clusters):
            residuals = robust.location_totals(design.independent(found.theta), found, periods)[1]
            notes += autocorrelation(residuals, encoder)
        notes += () if meat is None else without_residuals(fit)
        notes += baseline_cautions(fit, design, found if in_memory else None)
        notes += rounded_errors(design, found)
        notes += contradicted_shapes(design, found, covariance)
        estimates = fit, found, covariance, meat is not None, spreads, ratios
        return cls(*estimates, errors, tuple(notes), dependence, options)

    def state(
        self,
        sample: Sample,
        views: dict[str, TermView],
        counts: dict[str, float],
        marks: dict[str, float],
        totals: fit_quality.Totals,
        weights: np.ndarray,
    ) -> State:
        """The ``sample`` may stand for more rows, of which ``marks`` are the `fingerprints` and
        ``weights`` the `weight_sums`."""
        fit, dependence, encoder = self.fit, self.dependence, sample.encoder
        notes = [*self.cautions, *unshaped_sums(encoder)]
        notes += fit_quality.cautions(fit, sample, totals, self.sandwich)
        notes += [*unlogged_offset(fit), *stray_values(sample.rows)]
        if dependence.maxlags is not None and dependence.periods is not None:
            notes += trends_with_fixed_lags(fit, sample.rows, dependence.periods)
        if not encoder.sampled:
            notes += weight_cautions(weights, encoder.weights, bool(dependence.clusters))
        tests = examine_terms(fit, self.spreads, self.ratios)
        tests = within_shapes(tests, fit, self.found, self.covariance)
        return State(
            fit=fit,
            encoder=encoder,
            views=views,
            tests={label: tests[label] for label in (*views, *tests) if label in tests},
            counts=counts,
            fingerprints=marks,
            options=self.options.keywords(),
            errors=self.errors,
            history=None,
            cautions=tuple(notes),
            design_df=self.spreads.df,
            clusters=dependence.fewest_clusters,
            limit_cautions=tuple(clustered_baseline(fit.family, sample, dependence)),
        )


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
