"""The piecewise exponential additive model: a Poisson GAM of events per interval at risk."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import linalg, sparse
from statsmodels.genmod.families import Poisson

from drift_formula.data import Sample
from drift_formula.data.dataset import Dataset
from drift_formula.data.rounding import with_tied_times
from drift_formula.evaluation.baselines.counterparts import Design, Effects, FittedBaseline
from drift_formula.evaluation.baselines.penalised_glm import fit_penalised
from drift_formula.evaluation.baselines.splines import thin_plate
from drift_formula.evaluation.scoring.follow_up import FollowUp
from drift_formula.exceptions import DataError
from drift_formula.terms.strata import combinations

CUTS_AT_QUANTILES = 40
EVEN_CUTS = 20
BASELINE_SIZE = 20


@dataclass(frozen=True)
class PiecewiseData:
    """One Poisson observation for each interval in which a row is at risk.

    The design of these is a row of ``baseline`` beside a row of ``covariates``. It is never formed:
    its cross-products are sums by interval and by row.
    """

    baseline: np.ndarray
    covariates: np.ndarray
    interval: np.ndarray
    row: np.ndarray
    event: np.ndarray
    log_exposure: np.ndarray
    weights: np.ndarray

    @classmethod
    def split(
        cls,
        rows: FollowUp,
        cuts: np.ndarray,
        stratum: np.ndarray,
        baseline: np.ndarray,
        covariates: np.ndarray,
    ) -> "PiecewiseData":
        """``baseline`` has a row for each interval of each stratum in turn."""
        entry = np.maximum(rows.entry, 0)
        first = np.searchsorted(cuts, entry, side="right") - 1
        counts = np.searchsorted(cuts, rows.time) - first
        row = np.repeat(np.arange(len(entry)), counts)
        at = np.arange(len(row)) - (np.cumsum(counts) - counts - first)[row]
        exposure = np.minimum(cuts[at + 1], rows.time[row]) - np.maximum(cuts[at], entry[row])
        event = (rows.event[row] & (rows.time[row] <= cuts[at + 1])).astype(float)
        interval = stratum[row] * (len(cuts) - 1) + at
        return cls(baseline, covariates, interval, row, event, np.log(exposure), rows.weights[row])

    def _mean(self, params: np.ndarray) -> np.ndarray:
        of_time, of_row = np.split(params, [self.baseline.shape[1]])
        predictor = (self.baseline @ of_time)[self.interval] + (self.covariates @ of_row)[self.row]
        return Poisson().fitted(predictor + self.log_exposure)

    def _table(self, values: np.ndarray) -> Any:
        shape = len(self.covariates), len(self.baseline)
        return sparse.csr_array((self.weights * values, (self.row, self.interval)), shape=shape)

    def deviance(self, params: np.ndarray) -> float:
        return Poisson().deviance(self.event, self._mean(params), freq_weights=self.weights)

    def derivatives(self, params: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        mean, b, x = self._mean(params), self.baseline, self.covariates
        residual, variance = self._table(self.event - mean), self._table(Poisson().variance(mean))
        cross = b.T @ (variance.T @ x)
        information = [
            [b.T * variance.sum(axis=0) @ b, cross],
            [cross.T, x.T * variance.sum(axis=1) @ x],
        ]
        return np.append(residual.sum(axis=0) @ b, residual.sum(axis=1) @ x), np.block(information)


@dataclass(frozen=True)
class PiecewiseExponential:
    """A hazard that is constant between cuts, and beyond the last. It has a row per stratum."""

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
    """At quantiles of the events, and evenly in time and in log time so that none is long."""
    levels = np.arange(1, CUTS_AT_QUANTILES) / CUTS_AT_QUANTILES
    dense = rows.take(rows.event).quantiles(levels)
    even = np.linspace(rows.start, rows.time.max(), EVEN_CUTS + 1)[1:]
    early = np.geomspace(rows.time[rows.event].min(), even[-1], EVEN_CUTS + 1)[1:-1]
    return np.unique(np.concatenate([[0.0], dense, even, early]))


def fit_pam(sample: Sample, design: Design) -> FittedBaseline:
    """Each stratum's log baseline hazard is a penalised spline in log time."""
    rows, strata = sample.rows, sample.encoder.formula.location.strata
    times = FollowUp.of(with_tied_times(rows.outcomes), rows.weights)
    cuts = _cuts(times)
    log_time = np.log((np.maximum(cuts[:-1], times.start) + cuts[1:]) / 2)
    spline = thin_plate(log_time, BASELINE_SIZE)
    present, stratum = np.unique(combinations(strata, rows), return_inverse=True)
    each = np.eye(len(present))
    baseline = np.kron(each, spline.evaluate(log_time))
    data = PiecewiseData.split(times, cuts, stratum, baseline, design.matrix(rows))
    data = replace(data, log_exposure=data.log_exposure + design.offset(rows)[data.row])

    penalties = linalg.block_diag(np.kron(each, spline.penalty), design.penalties)
    width = baseline.shape[1]
    start = np.zeros(penalties.shape[1])
    rate = (data.weights @ data.event) / (data.weights @ np.exp(data.log_exposure))
    start[: width : len(spline.penalty)] = np.log(rate)
    fit = fit_penalised(data, penalties[penalties.any(axis=1)], start)
    log_hazards = (baseline @ fit.params[:width]).reshape(len(present), -1)
    effects = Effects(design, fit.params[width:], fit.covariance[width:, width:])

    def predict(new: Dataset) -> PiecewiseExponential:
        codes = combinations(strata, new)
        if not np.isin(codes, present).all():
            raise DataError(
                f"A combination of the strata {', '.join(strata)} has no training rows."
            )
        stratum = np.searchsorted(present, codes)
        return PiecewiseExponential(cuts, log_hazards, stratum, effects.predictor(new))

    return FittedBaseline(predict, effects, ("precision weights",) * bool(sample.encoder.precision))
