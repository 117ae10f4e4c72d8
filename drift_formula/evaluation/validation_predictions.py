"""What a model predicts for rows that it was not fitted to, gathered over any folds."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from drift_formula.data import Dataset, Encoder, Sample
from drift_formula.data.dataset import Response
from drift_formula.data.rounding import with_tied_times
from drift_formula.evaluation.folds import Fold
from drift_formula.evaluation.held_out import as_history, run_folds, tested_rows
from drift_formula.evaluation.outcomes import ALPHA, SURVIVAL, Outcome, outcome_of
from drift_formula.evaluation.scoring.rules import Categorical, log_survival
from drift_formula.evaluation.scoring.survival import FollowUp, weighted_quantiles
from drift_formula.exceptions import DataError, DataWarning, warn
from drift_formula.fitted.base import Results

# Of follow-up, within each of which the predicted hazard ratios are taken as constant. The steps of
# several strata's baselines are noise unless each period holds many of them.
_PERIODS, _STRATIFIED_PERIODS = 25, 4
# Of the events. The last steps rest on few rows and are the largest, so they would set the last
# period's ratios. Those from before this point are carried on instead.
_STRATIFIED_END = 0.9

_OF_ERRORS = ("cov_type", "groups", "strata", "maxlags")
_ENTRY = "entry, as validate reads it"

Columns = dict[str, np.ndarray]
Ask = Callable[[Dataset], "Questions"]


def _tied(rows: Dataset, outcome: Outcome, times: np.ndarray) -> Dataset:
    """Censored rows, whose times are tied with each other and with these as a fit ties them."""
    return (
        replace(rows, response=with_tied_times(rows.outcomes, times)) if outcome.censored else rows
    )


@dataclass(frozen=True)
class Questions:
    """What every fold is asked, which is fixed once from all the held-out rows.

    Risks are those of a response of at most each of ``points``. Censored rows are ranked at
    ``middle``, as `Scorer` ranks them. ``periods`` are the ends of stretches of follow-up.
    With competing risks, the risks are the incidence of one ``cause``.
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
    ) -> "Questions":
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
        """The rows, with times that equal those asked about where only rounding parts them."""
        return _tied(rows, self.outcome, np.append(self.periods, self.points))

    def put_to(
        self, results: Any, encoder: Encoder, frame: pd.DataFrame, seen: Response
    ) -> Columns:
        """Arrays whose last axis is the frame's rows, which have the responses ``seen``."""
        if self.cause is not None:
            return {"risk": self._risks(results, frame, seen, "incidence")}
        law = results.distribution(frame, uncertainty=self.uncertainty)
        if self.levels:
            # A fold may lack a level, so positions are those among all the levels.
            table = np.zeros((len(frame), len(self.levels)))
            places = [self.levels.index(level) for level in encoder.response_levels]
            table[:, places] = Categorical.of(law).probabilities
            law = Categorical(table)
        with np.errstate(divide="ignore", invalid="ignore"):
            at_entry = log_survival(law, seen.entry)

            def given_entry(y: np.ndarray) -> np.ndarray:
                return np.minimum(log_survival(law, y) - at_entry, 0)

            found = {"lower": given_entry(seen.lower), "upper": given_entry(seen.upper)}
            found["risk"] = np.zeros((0, len(frame)))
            if self.outcome == SURVIVAL:
                found["risk"] = self._risks(results, frame, seen, "cdf")
            elif len(self.points):
                found["risk"] = -np.expm1(given_entry(self.points[:, None]))
            found["order"] = law.logsf(self.middle)
            if self.outcome == SURVIVAL:
                found["cumhazard"] = -law.logsf(self.periods[:, None])
        if self.outcome.censored:
            return found
        if self.levels:
            below = np.cumsum(law.probabilities, axis=1).T[:-1]
            return found | {"mean": law.mean(), "below": below}
        low, high = law.interval(1 - ALPHA)
        return found | {
            "mean": law.mean(),
            "covered": (low <= seen.value) & (seen.value <= high),
            "nominal": law.cdf(high) - law.cdf(np.nextafter(low, -np.inf)),
        }

    def _risks(self, results: Any, frame: pd.DataFrame, seen: Response, which: str) -> np.ndarray:
        """Given each row's entry. ``predict`` warns of a time past the fit's own follow-up."""
        options: dict[str, Any] = {"cause": self.cause, "uncertainty": self.uncertainty}
        if seen.entry is not None:
            before = min(seen.entry[np.isfinite(seen.entry)].min(initial=0), 0)
            frame, options["given"] = frame.assign(**{_ENTRY: seen.entry.clip(before)}), _ENTRY
        return results.predict(frame, which, self.points, **options).to_numpy().T


@dataclass(frozen=True)
class HeldOut:
    """The scored rows, fold after fold, with the answers to the ``questions`` in ``columns``.

    ``lower``, ``upper`` and ``order`` are logs of the probability of exceeding the row's bounds,
    given its entry, and the middle. ``unseen`` rows were left out for a level new to their fold.
    """

    questions: Questions
    rows: Dataset
    columns: Columns
    parts: list[slice]
    unseen: int = 0

    def centiles(self, bound: str) -> np.ndarray:
        return -np.expm1(self.columns[bound])

    def normal_scores(self, name: str) -> np.ndarray:
        return -special.ndtri_exp(self.columns[name])


def _answers(
    results: Any,
    encoder: Encoder,
    frame: pd.DataFrame,
    places: np.ndarray,
    rows: Dataset,
    asked: Questions,
) -> Columns:
    """For the ``rows``, which lie at these places. The frame's other rows may be their history."""
    source = np.zeros(len(frame), dtype=int)
    source[places] = np.arange(len(places))
    found = asked.put_to(results, encoder, frame, rows.outcomes.take(source))
    return {name: values[..., places] for name, values in found.items()}


def on_new_rows(results: Results, frame: pd.DataFrame, ask: Ask) -> HeldOut:
    fitted = results.fitted_model
    rows = fitted.encoder.encode(frame, response=True)
    if len(rows) < 2:
        raise DataError(
            f"newdata has {len(rows)} usable row(s), too few to validate on. A row needs its "
            "response, every covariate, and the history for any lags."
        )
    if lost := fitted.encoder.count_lost(frame, len(rows)):
        wanted = lost + len(rows) + fitted.encoder.longest_lag
        warn(
            f"The validation leaves out {lost:,} of {wanted:,} rows, which lack a value that the "
            "model needs.",
            DataWarning,
        )
    asked = ask(rows)
    rows = asked.tied(rows)
    columns = _answers(results, fitted.encoder, frame, rows.kept, rows, asked)
    return HeldOut(asked, rows, columns, [slice(0, len(rows))])


def _on_fold(
    model_of: Any, sample: Sample, options: dict[str, Any], fold: Fold, asked: Questions
) -> tuple[np.ndarray, Columns]:
    """The places among the sample's rows of the test rows that can be predicted, and answers."""
    training = sample.on(sample.frame.iloc[fold.train])
    results, encoder = model_of(training).fit(**options), training.encoder
    frame = sample.frame.iloc[fold.shown]
    unseen = encoder.unseen(frame)
    frame = as_history(encoder, frame, unseen) if unseen.any() else frame
    places = np.flatnonzero(np.isin(fold.shown, fold.test) & ~unseen)
    if not len(places):
        raise DataError("Every test row has a level that the training rows lack.")
    chosen = np.searchsorted(sample.rows.kept, fold.shown[places])
    return chosen, _answers(results, encoder, frame, places, sample.rows.take(chosen), asked)


def across_folds(
    results: Results,
    folds: dict[Any, Fold],
    ask: Ask,
    n_jobs: int | None,
    progress: bool | None,
) -> HeldOut:
    fitted = results.fitted_model
    sample, options = fitted.sample, fitted.options | {"progress": False}
    asked = ask(tested_rows(sample, folds))
    if not asked.uncertainty:
        # The estimates do not depend on the kind of errors, which a fold's clusters may not allow.
        options = {name: value for name, value in options.items() if name not in _OF_ERRORS}
    model_of = type(results.model)
    tasks = {k: partial(_on_fold, model_of, sample, options, f, asked) for k, f in folds.items()}
    done = run_folds(tasks, "The validation leaves out", n_jobs, progress)
    chosen, answers = zip(*done.values(), strict=True)
    columns = {name: np.concatenate([a[name] for a in answers], axis=-1) for name in answers[0]}
    ends = np.cumsum([0, *map(len, chosen)]).tolist()
    unseen = sum(len(folds[label].test) for label in done) - ends[-1]
    if unseen:
        warn(
            f"{unseen:,} held-out row(s) had a level that their training rows lack, and were left "
            "out of the validation.",
            DataWarning,
        )
    rows = asked.tied(sample.rows.take(np.concatenate(chosen)))
    return HeldOut(asked, rows, columns, list(map(slice, ends[:-1], ends[1:])), unseen)
