"""A sample and the options of ``fit`` into the state that results hold."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch

from drift_formula.data import Sample
from drift_formula.data.columns import name_rows
from drift_formula.data.weights import weight_cautions
from drift_formula.engine.device import resolve_device
from drift_formula.exceptions import ConvergenceWarning, DataError, DataWarning, warn
from drift_formula.fitting import checks, robust
from drift_formula.fitting.baseline_check import baseline_cautions
from drift_formula.fitting.minibatch import Schedule, fit_by_adam
from drift_formula.fitting.model_design import build_design
from drift_formula.fitting.runaway import hold_runaway_thresholds
from drift_formula.fitting.stages import fit_by_newton
from drift_formula.inference.cautions import autocorrelation, latent_offset, trends_with_fixed_lags
from drift_formula.inference.nested import fingerprints
from drift_formula.inference.significance import ScoreSpreads, examine_terms
from drift_formula.inference.state import CausesState, State, cluster_columns, of_cause
from drift_formula.inference.views import describe_terms
from drift_formula.progress import progress_bar

_COVARIANCES = {"nonrobust": "model-based", "HC0": "robust (HC0)", "cluster": "", "HAC": "HAC"}
_FEW_CLUSTERS = 10
_FEW_TIMES = 30  # an autocorrelation then has a standard error of 0.2


@dataclass(frozen=True)
class Options:
    method: str
    seed: int
    cov_type: str
    groups: str | Sequence[str] | None
    maxlags: int | None
    device: str
    adam: dict[str, Any]

    def __post_init__(self) -> None:
        for name, known in ("method", ("newton", "adam")), ("cov_type", tuple(_COVARIANCES)):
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
        groups = tuple(self.groups) if isinstance(self.groups, list) else self.groups
        return plain | self.adam | {"seed": int(self.seed), "groups": groups}


def estimate(sample: Sample, options: Options, progress: bool | None) -> State:
    if not sample.encoder.by_cause:
        state = _estimate(sample, options, progress)[0]
    else:
        state = _estimate_causes(sample, options, progress)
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
    counts = _count_rows(sample) | {
        f"Events of cause {cause}": state.counts["Events"] for cause, state in states.items()
    }
    return CausesState.of(sample.encoder, states, covariance, counts)


def _estimate(
    sample: Sample, options: Options, progress: bool | None
) -> tuple[State, list[tuple[int, torch.Tensor]]]:
    """Also, for one of several causes, each unit's effect on the parameters under a sandwich."""
    device, schedule = resolve_device(options.device), Schedule(**options.adam)
    columns, serial = cluster_columns(options.groups), options.cov_type == "HAC"
    clusters, periods = [_clusters(sample, name) for name in columns], _periods(sample, serial)
    generator, history = torch.Generator().manual_seed(int(options.seed)), None
    total, model = schedule.epochs if options.method == "adam" else None, sample.encoder.model
    with torch.no_grad(), progress_bar("Fitting", total, progress) as bar:
        design = build_design(sample, generator, device)
        if options.method == "adam":
            design, found, history = fit_by_adam(design, schedule, generator, bar.update)
            checks.warn_of_early_stop(design, found)
        else:
            design, found = fit_by_newton(design, generator, bar.update)
            found = checks.with_separation(design, found)
        found, runaway = hold_runaway_thresholds(design, found, sample.encoder.response_levels)
        meat, notes = None, [*_too_few(options, clusters, periods if serial else None)]
        influences, wanted = [], options.cov_type != "nonrobust" or design.family.needs_sandwich
        if wanted and found.covariance.isfinite().all():
            if serial and periods is not None:
                meat = robust.serial(design, found, periods, options.maxlags)
            else:
                meat = robust.clustered(design, found, clusters)
            if model.cause is not None and not model.subdistribution:
                ways = robust.unit_scores(design, found, clusters)
                influences = [(sign, scores @ found.covariance) for sign, scores in ways]
        if periods is not None and not (serial or clusters):
            residuals = robust.location_totals(design.independent(found.theta), found, periods)[1]
            notes += autocorrelation(residuals, sample.encoder.time or "the index")
        covariance = found.covariance if meat is None else robust.sandwich(found, meat)
        fit = replace(design.fitted(found, covariance, options.method), runaway=runaway)
        spreads = ScoreSpreads(found, robust.expected_information(design, found), meat)
        notes += baseline_cautions(fit, design, found)
        del design
        tests = examine_terms(fit, spreads)
        notes += [*checks.cautions(fit, sample), *latent_offset(fit)]
    if options.maxlags is not None and periods is not None:
        notes += trends_with_fixed_lags(fit, sample.rows, periods)
    notes += weight_cautions(sample.rows.weights, sample.encoder.weights, bool(clusters))
    views = describe_terms(sample)
    offsets = [name for predictor in fit.predictors.values() for name in predictor.offsets]
    state = State(
        fit=fit,
        encoder=sample.encoder,
        views=views,
        tests={label: tests[label] for label in (*views, *tests) if label in tests},
        counts=_count_rows(sample),
        fingerprints=fingerprints(sample.rows, offsets),
        options=options.keywords(),
        errors=_describe_errors(options, clusters, wanted),
        history=history,
        cautions=tuple(notes),
    )
    return state, influences


def _clusters(sample: Sample, column: str) -> np.ndarray:
    if (clusters := sample.labels(column)).max() == 0:
        raise DataError(f"Clustered errors need several clusters, and {column!r} has one.")
    return clusters


def _periods(sample: Sample, needed: bool) -> np.ndarray | None:
    """Each row's rank in time: by ``time=``, by an index of times, or if needed by position."""
    encoder, index, kept = sample.encoder, sample.frame.index, sample.rows.kept
    times: Any = kept
    if encoder.time is not None:
        times = encoder.column_values(sample.frame, encoder.time)[kept]
    elif isinstance(index, pd.DatetimeIndex | pd.PeriodIndex | pd.TimedeltaIndex):
        times = index[kept]
    elif not needed:
        return None
    periods = pd.factorize(times, sort=True)[0]
    if needed and (periods.min() < 0 or periods.max() < 2):
        fault = f"{name_rows(index, kept[periods < 0])} have none" if periods.min() < 0 else ""
        raise DataError(
            f"HAC errors need a time for each row, and in {encoder.time or 'the index'} "
            f"{fault or 'there are fewer than three times'}."
        )
    return periods if periods.min() == 0 else None


def _too_few(
    options: Options, clusters: list[np.ndarray], periods: np.ndarray | None
) -> Iterator[str]:
    for column, codes in zip(cluster_columns(options.groups), clusters, strict=True):
        if (count := codes.max() + 1) < _FEW_CLUSTERS:
            yield f"With only {count} clusters in {column!r}, clustered errors are too small."
    if periods is None:
        return
    if (count := periods.max() + 1) < _FEW_TIMES:
        yield f"With only {count} distinct times, HAC errors are too small."
    elif 1.5 * count < _FEW_CLUSTERS * (options.maxlags or 0):  # the df of Bartlett's window
        yield f"With {options.maxlags} lags of {count} times, HAC errors are too small. Use fewer."


def _describe_errors(options: Options, clusters: list[np.ndarray], sandwich: bool) -> str:
    if sandwich and options.cov_type == "nonrobust":
        return "sandwich"
    if options.maxlags is not None:
        return f"HAC, {options.maxlags} lags"
    ways = zip(cluster_columns(options.groups), clusters, strict=True)
    described = [f"{codes.max() + 1:,} clusters of {column}" for column, codes in ways]
    return ", ".join(described) or _COVARIANCES[options.cov_type]


def _count_rows(sample: Sample) -> dict[str, float]:
    response, weights = sample.rows.response, sample.rows.weights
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
    return {"Observations": float(weights.sum())} | counts
