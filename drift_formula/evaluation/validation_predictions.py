"""The held-out predictions that ``validate`` judges, for new data or pooled over folds."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from drift_formula.data import Dataset, Encoder
from drift_formula.data.dataset import Response
from drift_formula.data.rounding import with_tied_times
from drift_formula.evaluation.held_out import Fold, HeldOutRows, all_test_rows, evaluate_folds
from drift_formula.evaluation.outcomes import ALPHA, NOMINAL, SURVIVAL, Outcome, outcome_of
from drift_formula.evaluation.scoring.rules import Categorical, log_survival
from drift_formula.evaluation.scoring.survival import FollowUp, weighted_quantiles
from drift_formula.exceptions import DataError, DataWarning, warn
from drift_formula.fitted.base import Results

# The number of periods of follow-up within which predicted hazard ratios are taken as constant.
# Ratios between the step baselines of several strata are noise unless a period has many steps.
_PERIODS, _STRATIFIED_PERIODS = 25, 4
# The quantile of the event times at which stratified periods end. The last steps are the largest
# and depend on few rows, so they would dominate. The earlier hazard ratios are carried on instead.
_STRATIFIED_END = 0.9

_COVARIANCE_OPTIONS = ("cov_type", "groups", "strata", "maxlags", "use_correction")
_ENTRY = "entry, as validate reads it"

Columns = dict[str, np.ndarray]
TargetsOf = Callable[[Dataset], "Targets"]


def _tied(rows: Dataset, outcome: Outcome, times: np.ndarray) -> Dataset:
    """Return the rows with any survival times tied, as in a fit, with each other and these."""
    return (
        replace(rows, response=with_tied_times(rows.outcomes, times)) if outcome.censored else rows
    )


@dataclass(frozen=True)
class Targets:
    """What to predict in every fold, which is fixed once from all the held-out rows.

    Attributes
    ----------
    outcome : Outcome
    levels : tuple of str
        The levels of an ordinal or binary response.
    points : ndarray
        The values y at which to predict the risk P(Y <= y).
    middle : float
        The median response or follow-up time. Censored rows are ranked by their survival there.
    periods : ndarray
        The ends of the periods of follow-up, for the calibration slope of survival times.
    uncertainty : bool
        Whether predictions include the uncertainty of the estimates.
    cause : str or None
        With competing risks, the cause whose cumulative incidence is the risk.
    """

    outcome: Outcome
    levels: tuple[str, ...]
    points: np.ndarray
    middle: float
    periods: np.ndarray
    uncertainty: bool
    cause: str | None

    @classmethod
    def of(
        cls, encoder: Encoder, rows: Dataset, at: Any, uncertainty: bool, cause: str | None
    ) -> "Targets":
        outcome = outcome_of(encoder)
        points = np.empty(0) if at is None else encoder.response_values(at)
        if at is not None and not (len(points) and np.isfinite(points).all()):
            raise DataError(f"at must hold one or more finite values, not {at!r}.")
        followed = FollowUp.of(_tied(rows, outcome, points).outcomes, rows.weights)
        middle, periods = float(followed.quantiles(0.5)), np.empty(0)
        if outcome == SURVIVAL:
            if not followed.event.any():
                raise DataError("The held-out rows have no event, so there is nothing to validate.")
            points = followed.horizons(np.array([middle]) if at is None else points)
            events = followed.take(followed.event)
            stepped = encoder.model.accepts.any_times and encoder.formula.location.strata
            count, last = (_STRATIFIED_PERIODS, _STRATIFIED_END) if stepped else (_PERIODS, 1)
            ends = np.linspace(0, last, 1 + count)[1:]
            periods = np.unique(weighted_quantiles(events.time, events.weights, ends))
        return cls(outcome, encoder.response_levels, points, middle, periods, uncertainty, cause)

    def tied(self, rows: Dataset) -> Dataset:
        """Return the rows with times that differ from a target only by rounding set to it."""
        return _tied(rows, self.outcome, np.append(self.periods, self.points))

    def predict(self, results: Any, test: HeldOutRows, responses: Response) -> Columns:
        """Return the columns of `Predictions` for the test rows, which have these responses."""
        # The frame's other rows are only history. They get the first response, which is valid.
        source = np.zeros(len(test.frame), dtype=int)
        source[test.rows.kept] = np.arange(len(test.rows))
        columns = self._columns(results, test.frame, responses.take(source))
        return {name: values[..., test.rows.kept] for name, values in columns.items()}

    def _columns(self, results: Any, frame: pd.DataFrame, seen: Response) -> Columns:
        if self.cause is not None:
            return {"risk": self._risks(results, frame, seen, "incidence")}
        if not self.outcome.has_cdf:
            return {"mean": results.predict(frame, "mean", uncertainty=self.uncertainty).to_numpy()}
        if self.levels:
            # A fold may lack a level, so positions are those among all the levels.
            table = np.zeros((len(frame), len(self.levels)))
            fold_levels = results.fitted_model.encoder.response_levels
            places = [self.levels.index(level) for level in fold_levels]
            table[:, places] = Categorical.predicted(results, frame, self.uncertainty).probabilities
            if self.outcome == NOMINAL:
                return {"classes": table.T}
            distribution: Any = Categorical(table)
        else:
            distribution = results.distribution(frame, uncertainty=self.uncertainty)
        with np.errstate(divide="ignore", invalid="ignore"):
            at_entry = log_survival(distribution, seen.entry)

            def given_entry(y: np.ndarray) -> np.ndarray:
                return np.minimum(log_survival(distribution, y) - at_entry, 0)

            found = {"lower": given_entry(seen.lower), "upper": given_entry(seen.upper)}
            found["risk"] = np.zeros((0, len(frame)))
            if self.outcome == SURVIVAL:
                found["risk"] = self._risks(results, frame, seen, "cdf")
            elif len(self.points):
                found["risk"] = -np.expm1(given_entry(self.points[:, None]))
            found["order"] = distribution.logsf(self.middle)
            if self.outcome == SURVIVAL:
                found["cumhazard"] = -distribution.logsf(self.periods[:, None])
        if self.outcome.censored:
            return found
        if self.levels:
            below = np.cumsum(distribution.probabilities, axis=1).T[:-1]
            return found | {"mean": distribution.mean(), "below": below}
        low, high = distribution.ppf(ALPHA / 2), distribution.isf(ALPHA / 2)
        return found | {
            "mean": distribution.mean(),
            "covered": (low <= seen.value) & (seen.value <= high),
            "nominal": distribution.cdf(high) - distribution.cdf(np.nextafter(low, -np.inf)),
        }

    def _risks(self, results: Any, frame: pd.DataFrame, seen: Response, which: str) -> np.ndarray:
        """Return the risks given entry. ``predict`` warns of times past the fit's follow-up."""
        options: dict[str, Any] = {"cause": self.cause, "uncertainty": self.uncertainty}
        if seen.entry is not None:
            before = min(seen.entry[np.isfinite(seen.entry)].min(initial=0), 0)
            frame, options["given"] = frame.assign(**{_ENTRY: seen.entry.clip(before)}), _ENTRY
        return results.predict(frame, which, self.points, **options).to_numpy().T


@dataclass(frozen=True)
class Predictions:
    """The held-out rows, fold after fold, with their predictions.

    Attributes
    ----------
    targets : Targets
    rows : Dataset
    columns : dict of ndarray
        The predictions, with the rows on the last axis. ``lower`` and ``upper`` are the log
        probabilities of exceeding the bounds of a row's response, given its entry, and ``order``
        is that of exceeding the median of all responses. ``risk`` has the risks at the targets'
        points, and ``cumhazard`` the cumulative hazards at the ends of their periods. An unordered
        response has only ``classes``, their probabilities.
    folds : list of slice
        The rows of each fold.
    left_out : int
        The number of held-out rows that could not be predicted.
    """

    targets: Targets
    rows: Dataset
    columns: Columns
    folds: list[slice]
    left_out: int

    def centiles(self, bound: str) -> np.ndarray:
        """Return the predicted cdf at the ``lower`` or ``upper`` bound of each response."""
        return -np.expm1(self.columns[bound])

    def normal_scores(self, name: str) -> np.ndarray:
        """Return the normal quantiles that correspond to a column of log survival probabilities."""
        return -special.ndtri_exp(self.columns[name])


def on_new_rows(results: Results, frame: pd.DataFrame, targets_of: TargetsOf) -> Predictions:
    """Return the predictions of fitted results for new data."""
    encoder = results.fitted_model.encoder
    rows = encoder.encode(frame, response=True)
    if len(rows) < 2:
        raise DataError(
            f"newdata has {len(rows)} usable row(s), too few to validate on. A row needs its "
            "response, every covariate, and the history for any lags."
        )
    if lost := encoder.count_lost(frame, len(rows)):
        wanted = lost + len(rows) + encoder.longest_lag
        warn(
            f"The validation leaves out {lost:,} of {wanted:,} rows, which lack a value that the "
            "model needs.",
            DataWarning,
        )
    targets = targets_of(rows)
    rows = targets.tied(rows)
    columns = targets.predict(results, HeldOutRows(frame, rows, rows.kept), rows.outcomes)
    return Predictions(targets, rows, columns, [slice(0, len(rows))], len(frame) - len(rows))


def across_folds(
    results: Results,
    folds: dict[Any, Fold],
    targets_of: TargetsOf,
    n_jobs: int | None,
    progress: bool | None,
) -> Predictions:
    """Return the predictions for each fold's test rows, from a refit to its training rows."""
    sample, options = results.fitted_model.sample, results.fitted_model.options
    targets = targets_of(all_test_rows(sample, folds))
    if not targets.uncertainty:
        # The estimates do not depend on the covariance, for which a fold may have too few clusters.
        options = {name: v for name, v in options.items() if name not in _COVARIANCE_OPTIONS}
    predict, model_of = partial(_predict_fold, targets, sample.rows), type(results.model)
    done = evaluate_folds(model_of, sample, options, folds, predict, n_jobs, progress)
    values, positions = [f.value for f in done.values()], [f.positions for f in done.values()]
    columns = {name: np.concatenate([each[name] for each in values], axis=-1) for name in values[0]}
    rows = sample.rows.take(np.searchsorted(sample.rows.kept, np.concatenate(positions)))
    ends = np.cumsum([0, *map(len, positions)]).tolist()
    left_out = sum(len(folds[label].test) for label in done) - len(rows)
    spans = list(map(slice, ends[:-1], ends[1:]))
    return Predictions(targets, targets.tied(rows), columns, spans, left_out)


def _predict_fold(targets: Targets, every: Dataset, results: Any, test: HeldOutRows) -> Columns:
    """The responses are coded as in ``every`` row, because a fold may lack an ordinal level."""
    responses = every.outcomes.take(np.searchsorted(every.kept, test.positions))
    return targets.predict(results, test, responses)
