"""The survival baselines: the Kaplan-Meier curve, and the piecewise exponential additive model.

The second (PAM) is a Poisson regression of the events in each interval in which a row is at risk,
with the log of the time at risk as an offset and a spline in log time as the log baseline hazard.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from drift_formula.data import Sample
from drift_formula.data.dataset import Dataset, Factor, Response
from drift_formula.data.rounding import snap_to, with_tied_times
from drift_formula.engine.design.matrix import Columns, DesignMatrix
from drift_formula.engine.device import real, whole
from drift_formula.engine.optimise.optimiser import Start, warm_start
from drift_formula.engine.row_sum import RowSum
from drift_formula.engine.survival.kaplan_meier import episode_indices
from drift_formula.evaluation.baselines import thin_plate
from drift_formula.evaluation.baselines.counterparts import Counterparts
from drift_formula.evaluation.baselines.regression import (
    Effects,
    FittedBaseline,
    classical_design,
    linear_predictors,
    optimum,
    with_blocks,
)
from drift_formula.evaluation.scoring.survival import FollowUp
from drift_formula.fitting.model_design import ModelDesign
from drift_formula.formula.models import ModelSpec
from drift_formula.formula.spec import TermSpec
from drift_formula.terms.strata import combinations
from drift_formula.terms.term import Block, TermContext

# Enough intervals for a step function to follow a spline with `BASELINE_SIZE` basis functions.
CUTS_AT_QUANTILES, EVEN_CUTS = 40, 20
BASELINE_SIZE = 20
# From so many rows on, it is faster to take the first steps of a fit on this fraction of them.
LARGE, PILOT_FRACTION = 5_000, 1 / 8


@dataclass(frozen=True)
class SurvivalSteps:
    """One step function for all rows, whose log is ``logs[i]`` after i of the ``times``."""

    times: np.ndarray
    logs: np.ndarray
    rows: int

    def logsf(self, time: Any) -> np.ndarray:
        passed = np.searchsorted(self.times, snap_to(time, self.times), side="right")
        return self.logs[passed] + np.zeros(self.rows)


def fit_kaplan_meier(sample: Sample) -> FittedBaseline:
    """Fit the baseline that gives every row the same survival curve. It has no density."""
    curve = FollowUp.of(with_tied_times(sample.rows.outcomes), sample.rows.weights).kaplan_meier()
    logs = curve.log_survival(if_exhausted=float(np.finfo(float).eps))
    return FittedBaseline(
        lambda rows: SurvivalSteps(curve.times, logs, len(rows)), None, ("all covariates",)
    )


@dataclass(frozen=True)
class PiecewiseExponential:
    """The distributions of rows whose hazards are constant between cuts, and beyond the last.

    ``log_hazards`` is the baseline, with a row per stratum and a column per interval.
    """

    cuts: np.ndarray
    log_hazards: np.ndarray
    stratum: np.ndarray
    predictor: np.ndarray

    def _interval(self, time: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.cuts[1:-1], time)

    def logsf(self, time: Any) -> np.ndarray:
        time = np.maximum(time, 0)
        at, hazards = self._interval(time), np.exp(self.log_hazards)
        pieces = hazards * np.diff(self.cuts)
        earlier = np.cumsum(pieces, axis=1) - pieces
        total = earlier[self.stratum, at] + hazards[self.stratum, at] * (time - self.cuts[at])
        return -total * np.exp(self.predictor)

    def logcdf(self, time: Any) -> np.ndarray:
        return np.log(-np.expm1(self.logsf(time)))

    def logpdf(self, time: Any) -> np.ndarray:
        log_hazard = self.log_hazards[self.stratum, self._interval(time)] + self.predictor
        return log_hazard + self.logsf(time)


def _cuts(rows: FollowUp) -> np.ndarray:
    """Return cuts at quantiles of the event times, and evenly spaced in time and in log time."""
    levels = np.arange(1, CUTS_AT_QUANTILES) / CUTS_AT_QUANTILES
    dense = rows.take(rows.event).quantiles(levels)
    even = np.linspace(rows.start, rows.time.max(), EVEN_CUTS + 1)[1:]
    early = np.geomspace(rows.time[rows.event].min(), even[-1], EVEN_CUTS + 1)[1:-1]
    return np.unique(np.concatenate([[0.0], dense, even, early]))


def split(rows: FollowUp, cuts: np.ndarray) -> tuple[np.ndarray, np.ndarray, FollowUp]:
    """Split follow-up at the cuts. Return each piece's row, its interval, and the pieces."""
    entry = np.maximum(rows.entry, 0)
    first = np.searchsorted(cuts, entry, side="right") - 1
    row, interval = episode_indices(first, np.searchsorted(cuts, rows.time) - 1)
    start = np.maximum(cuts[interval], entry[row])
    stop = np.minimum(cuts[interval + 1], rows.time[row])
    event = rows.event[row] & (stop == rows.time[row])
    return row, interval, FollowUp(start, stop, event, rows.weights[row])


def _baseline_splines(log_time: np.ndarray, strata: int) -> list[Block]:
    """Return each stratum's spline, evaluated on the intervals of one stratum after another."""
    count = strata * len(log_time)
    stratum = Factor(np.arange(strata).repeat(len(log_time)), tuple(map(str, range(strata))))
    variables: dict[str, Any] = {"log time": np.tile(log_time, strata), "stratum": stratum}
    rows = Dataset(pd.RangeIndex(count), np.arange(count), np.ones(count), variables, {}, None)
    spec = TermSpec("the baseline hazard", "s", ("log time",), "stratum", k=(BASELINE_SIZE,))
    setting = TermContext(rows, "location", frozenset(), frozenset(), None, torch.Generator())
    return thin_plate.learn(spec, setting)


def _poisson_objective(
    design: ModelDesign,
    by_row: DesignMatrix,
    by_interval: Tensor,
    times: FollowUp,
    stratum: np.ndarray,
    cuts: np.ndarray,
) -> RowSum:
    """Return the Poisson likelihood of the pieces of follow-up.

    Their design matrix is never expanded: each piece points to its row and to its interval.
    """
    row, interval, pieces = split(times, cuts)
    blocks = (
        Columns.of(by_row.dense(), whole(row)),
        Columns.of(by_interval, whole(stratum[row] * (len(cuts) - 1) + interval)),
    )
    matrix = DesignMatrix(blocks, by_row.offset[row] + real(np.log(pieces.time - pieces.entry)))
    events = Response.uncensored(pieces.event.astype(float))
    likelihood = design.family.likelihood(
        Dataset(design.rows.index, row, pieces.weights, {}, {}, events)
    )
    weights = real(pieces.weights)
    return RowSum(likelihood, {"location": matrix}, weights, design.layout, design.family.transform)


def _start(covariates: ModelDesign, design: ModelDesign, times: FollowUp) -> Start:
    """Return a constant hazard at the overall event rate, with aliased covariates inactive."""
    start = covariates.start()
    padding = (0, design.layout.size - len(start.theta))
    theta = torch.nn.functional.pad(start.theta, padding)
    theta[0] -= np.log(np.average(times.time - times.entry.clip(0), weights=times.weights))
    active = torch.nn.functional.pad(start.active, padding, value=True)
    return Start(theta, real(np.full(len(design.penalties), np.nan)), active)


def fit_pam(terms: Counterparts, poisson: ModelSpec) -> FittedBaseline:
    """Fit a piecewise exponential additive model, with a baseline hazard for each stratum."""
    rows, strata = terms.sample.rows, terms.part.strata
    times = FollowUp.of(with_tied_times(rows.outcomes), rows.weights)
    cuts = _cuts(times)
    seen, stratum = np.unique(combinations(strata, rows), return_inverse=True)
    log_time = np.log((np.maximum(cuts[:-1], times.start) + cuts[1:]) / 2)
    splines = _baseline_splines(log_time, len(seen))
    covariates = classical_design(
        terms, poisson, Response.uncensored(times.event.astype(float)), dense=True
    )
    design, by_row = with_blocks(covariates, splines), covariates.row_sum.designs["location"]
    by_interval = torch.cat([block.columns.dense() for block in splines], 1)

    objective = _poisson_objective(design, by_row, by_interval, times, stratum, cuts)
    start = _start(covariates, design, times)
    if len(rows) >= LARGE:
        some = np.random.default_rng(0).permutation(len(rows))[: int(PILOT_FRACTION * len(rows))]
        given = by_row.take(whole(some)), by_interval, times.take(some), stratum[some], cuts
        pilot = _poisson_objective(design, *given)
        # The ridge keeps the coefficient of a level finite if the subsample has no event in it.
        found = warm_start(pilot, design.penalties, start, lambda: None, gain=1.0, ridge=0.05)
        start = max(start, found, key=lambda each: objective.value(each.theta))
    estimate = optimum(design, objective, start)
    of_row, of_time = estimate.theta.tensor_split([by_row.width])
    log_hazards = (by_interval @ of_time).view(len(seen), -1).numpy()

    def predict(new: Dataset) -> PiecewiseExponential:
        values = linear_predictors(covariates, of_row, new)["location"].numpy()
        stratum = np.searchsorted(seen, combinations(strata, new))
        return PiecewiseExponential(cuts, log_hazards, stratum, values)

    omits = ("precision weights",) if terms.sample.encoder.precision else ()
    return FittedBaseline(predict, Effects.of(design, estimate), omits)
