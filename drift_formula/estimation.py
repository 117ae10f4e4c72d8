"""A sample and the options of ``fit`` into the state that results hold."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from drift_formula.data import Sample
from drift_formula.data.weights import weight_cautions
from drift_formula.engine.device import resolve_device
from drift_formula.exceptions import ConvergenceWarning, DataError, DataWarning, warn
from drift_formula.fitting.checks import (
    cautions,
    convergence_problem,
    warn_of_early_stop,
    with_separation,
)
from drift_formula.fitting.minibatch import Schedule, fit_by_adam
from drift_formula.fitting.model_design import build_design
from drift_formula.fitting.robust import (
    expected_information,
    sandwich,
    score_covariance,
)
from drift_formula.fitting.stages import fit_by_newton
from drift_formula.inference.significance import ScoreSpreads, examine_terms
from drift_formula.inference.state import State
from drift_formula.inference.views import describe_terms
from drift_formula.progress import progress_bar

_FEW_CLUSTERS = 10


@dataclass(frozen=True)
class Options:
    method: str
    seed: int
    cov_type: str
    groups: str | None
    device: str
    adam: dict[str, Any]

    def __post_init__(self) -> None:
        for name, known in (
            ("method", ("newton", "adam")),
            ("cov_type", ("nonrobust", "HC0", "cluster")),
        ):
            if getattr(self, name) not in known:
                raise ValueError(f"{name} must be one of {known}, not {getattr(self, name)!r}.")
        if not (isinstance(self.seed, int | np.integer) and 0 <= self.seed < 2**63):
            raise ValueError(f"seed must be a whole number from 0 up, not {self.seed!r}.")
        if (self.cov_type == "cluster") != (self.groups is not None):
            raise ValueError('cov_type="cluster" and groups="column" go together.')
        if self.adam and self.method != "adam":
            raise ValueError(f'{", ".join(self.adam)} can only be given with method="adam".')
        if self.method == "adam" and self.device != "cpu":
            raise ValueError('method="adam" runs on the CPU only. The default method takes a GPU.')

    def keywords(self) -> dict[str, Any]:
        """The arguments of ``fit`` that give these options again."""
        plain = {name: value for name, value in vars(self).items() if name != "adam"}
        return plain | self.adam | {"seed": int(self.seed)}


def estimate(sample: Sample, options: Options, progress: bool | None) -> State:
    device, schedule = resolve_device(options.device), Schedule(**options.adam)
    clusters = None if options.groups is None else _clusters(sample, options.groups)
    generator, history = torch.Generator().manual_seed(int(options.seed)), None
    total = schedule.epochs if options.method == "adam" else None
    with torch.no_grad(), progress_bar("Fitting", total, progress) as bar:
        design = build_design(sample, generator, device)
        if options.method == "adam":
            design, found, history = fit_by_adam(design, schedule, generator, bar.update)
            warn_of_early_stop(design, found)
        else:
            design, found = fit_by_newton(design, generator, bar.update)
            found = with_separation(design, found)
        covariance, meat = found.covariance, None
        if options.cov_type != "nonrobust":
            meat = score_covariance(design.objective, found, clusters)
            covariance = sandwich(found, meat)
        fit = design.fitted(found, covariance, options.method)
        spreads = ScoreSpreads(found, expected_information(design, found), meat)
        del design
        tests = examine_terms(fit, spreads)
        notes = tuple(cautions(fit, sample, found.covariance))
    notes += tuple(
        weight_cautions(sample.rows.weights, sample.encoder.weights, clusters is not None)
    )
    if problem := convergence_problem(fit):
        warn(problem, ConvergenceWarning)
    for note in notes:
        warn(note, DataWarning)
    views = describe_terms(sample)
    tests = {label: tests[label] for label in (*views, *tests) if label in tests}
    counts = _count_rows(sample) | {"Clusters": 0.0 if clusters is None else clusters.max() + 1.0}
    known = views, tests, counts, _fingerprint(sample), options.keywords()
    return State(fit, sample.encoder, *known, history, notes)


def _clusters(sample: Sample, column: str) -> np.ndarray:
    clusters = sample.labels(column)
    if (count := clusters.max() + 1) < 2:
        raise DataError(f"Clustered errors need several clusters, and {column!r} has one.")
    if count < _FEW_CLUSTERS:
        warn(
            f"With only {count} clusters in {column!r}, clustered errors are too small.",
            DataWarning,
        )
    return clusters


def _fingerprint(sample: Sample) -> float:
    """A number that two fits share if they have the same responses, in any order."""
    response = sample.rows.response
    assert response is not None
    bounds = np.nan_to_num([response.lower, response.upper], posinf=1.0, neginf=2.0)
    return float(np.cos(bounds).sum(0) @ sample.rows.weights)


def _count_rows(sample: Sample) -> dict[str, float]:
    response, weights = sample.rows.response, sample.rows.weights
    assert response is not None
    below, above = np.isinf(response.lower), np.isinf(response.upper)
    kinds = {
        "Events": response.observed & sample.encoder.censored,
        "On a bound": response.observed & (below | above) & bool(sample.encoder.model.support),
        "Right-censored": ~response.observed & above,
        "Left-censored": ~response.observed & below,
        "Interval-censored": ~(response.observed | above | below),
        "Delayed entry": np.isfinite(-np.inf if response.entry is None else response.entry),
    }
    counts = {name: float(weights.sum(where=marked)) for name, marked in kinds.items()}
    return {"Observations": float(weights.sum())} | counts
