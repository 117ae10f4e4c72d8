"""Fitting on some rows, and scoring the model and its baselines on the same other rows."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from drift_formula.compare.baselines import Baseline
from drift_formula.compare.folds import Fold
from drift_formula.compare.outcomes import ModelScores, Outcome, Scorer
from drift_formula.data import Sample
from drift_formula.data.dataset import Dataset
from drift_formula.exceptions import DataError, DataWarning, warn
from drift_formula.parallel import listed, run_all
from drift_formula.scoring.categorical import Categorical
from drift_formula.scoring.rules import log_likelihood


@dataclass(frozen=True)
class FoldScores:
    """Each model's scores on the rows at ``positions``, the fitted model's first.

    ``unseen`` counts the test rows left out for a level that the training rows lack.
    """

    positions: np.ndarray
    weights: np.ndarray
    unseen: int
    models: dict[str, ModelScores]
    omits: dict[str, tuple[str, ...]]


@dataclass(frozen=True)
class Plan:
    """What every fold does. ``at`` are the times of the Brier scores, if the caller gave any."""

    baselines: tuple[Baseline, ...]
    outcome: Outcome
    uncertainty: bool
    at: np.ndarray | None

    @classmethod
    def of(
        cls,
        sample: Sample,
        baselines: tuple[Baseline, ...],
        outcome: Outcome,
        uncertainty: bool,
        at: Any,
    ) -> "Plan":
        times = None if at is None else np.atleast_1d(sample.encoder.response_values(at))
        return cls(baselines, outcome, uncertainty, times)

    def scorer(self, rows: Dataset, chosen: np.ndarray) -> Scorer:
        response = rows.outcomes.take(chosen)
        return Scorer.of(self.outcome, response, rows.weights[chosen], self.at)


class _SomeRows:
    """A distribution of many rows, of which only some are scored."""

    def __init__(self, distribution: Any, chosen: np.ndarray, rows: int) -> None:
        self._distribution, self._chosen, self._rows = distribution, chosen, rows

    def __getattr__(self, name: str) -> Callable[..., np.ndarray]:
        return partial(self._call, getattr(self._distribution, name))

    def _call(self, method: Callable[..., np.ndarray], *values: Any) -> np.ndarray:
        if values and np.shape(values[0])[-1:] == (len(self._chosen),):
            # The other rows are asked about the first chosen row's value, which is a valid one.
            source = np.zeros(self._rows, dtype=int)
            source[self._chosen] = np.arange(len(self._chosen))
            values = (values[0][..., source],)
        return np.asarray(method(*values))[..., self._chosen]


def _scorable(
    training: Sample, frame: pd.DataFrame, tested: np.ndarray
) -> tuple[pd.DataFrame, Dataset, np.ndarray, np.ndarray, int]:
    """The frame to predict, its rows, those scored, their positions, and how many are unseen."""
    encoder = training.encoder
    unseen = np.asarray(encoder.unseen(frame))
    if lagged := [spec.arguments[0] for spec in encoder.special if spec.lags]:
        # The row is still history for those after it, so it stays and loses its other values.
        series = {*encoder.reads(*lagged), encoder.time}
        others = [name for name in encoder.inputs if name in frame and name not in series]
        source = np.arange(len(frame))
        frame = frame.assign(**{name: frame[name].where(~unseen) for name in others})
    else:
        source = np.flatnonzero(~unseen)
        frame = frame.iloc[source]
    count = int(np.count_nonzero(unseen & tested))
    if count == tested.sum():
        raise DataError("Every test row has a level that the training rows lack.")
    rows = encoder.encode(frame, response=True)
    wanted = tested[source[rows.kept]]
    if not wanted.any():
        raise DataError("No test row can be scored: each has a missing value or a new level.")
    return frame, rows, np.flatnonzero(wanted), source[rows.kept[wanted]], count


def score_rows(
    results: Any,
    training: Sample,
    frame: pd.DataFrame,
    tested: np.ndarray,
    plan: Plan,
    scorer: Scorer | None = None,
) -> tuple[FoldScores, Scorer]:
    """Score fitted results, and baselines fitted on the same rows, on the rows marked as tested."""
    frame, rows, chosen, positions, unseen = _scorable(training, frame, tested)
    scorer = scorer or plan.scorer(rows, chosen)
    scored = rows.take(chosen)

    own = results.distribution(frame, uncertainty=plan.uncertainty)
    if training.encoder.response_levels:
        own = Categorical.of(own)
    log_score = results.loglikeobs(frame, uncertainty=plan.uncertainty).to_numpy()
    own, log_score = _SomeRows(own, rows.kept[chosen], len(frame)), log_score[rows.kept[chosen]]
    name = "loair" if training.encoder.model.local else "drift"
    models, omits = {name: scorer.score(own, log_score, scored)}, {}
    for baseline in plan.baselines:
        fitted = baseline.fit(training, plan.uncertainty)
        distribution = _SomeRows(fitted.predict(rows), chosen, len(rows))
        log_score = (
            log_likelihood(distribution, scored.outcomes, plan.outcome.discrete)
            if hasattr(distribution, "logcdf")
            else np.full(len(chosen), np.nan)
        )
        models[baseline.name] = scorer.score(distribution, log_score, scored)
        omits[baseline.name] = fitted.omits
    return FoldScores(positions, scored.weights, unseen, models, omits), scorer


def _score_fold(
    model_of: Callable[[Sample], Any],
    sample: Sample,
    options: dict[str, Any],
    fold: Fold,
    plan: Plan,
    scorer: Scorer,
) -> FoldScores:
    training = sample.on(sample.frame.iloc[fold.train])
    results = model_of(training).fit(**options)
    shown, tested = sample.frame.iloc[fold.shown], np.isin(fold.shown, fold.test)
    scores, _ = score_rows(results, training, shown, tested, plan, scorer)
    return replace(scores, positions=fold.shown[scores.positions])


def score_folds(
    model_of: Callable[[Sample], Any],
    sample: Sample,
    options: dict[str, Any],
    folds: dict[Any, Fold],
    plan: Plan,
    n_jobs: int | None,
    progress: bool | None,
) -> tuple[dict[Any, FoldScores], Scorer]:
    """Refit and score each fold. One that fails is reported, and left out for every model."""
    rows = sample.rows
    tested = np.concatenate([fold.test for fold in folds.values()])
    scorer = plan.scorer(rows, np.flatnonzero(np.isin(rows.kept, tested)))
    options = options | {"progress": False}
    tasks = {
        label: partial(_score_fold, model_of, sample, options, fold, plan, scorer)
        for label, fold in folds.items()
    }
    scored, errors = run_all(tasks, "fold", n_jobs, progress)
    if errors:
        warn(
            f"The scores leave out {listed('fold', list(errors))}, which failed. "
            f"The first error was: {next(iter(errors.values()))}",
            DataWarning,
        )
    return scored, scorer


def warn_of_unseen(scored: dict[Any, FoldScores]) -> None:
    if count := sum(fold.unseen for fold in scored.values()):
        warn(
            f"{count} held-out row{'s' * (count > 1)} had a level that the training rows lack, and "
            f"{'were' if count > 1 else 'was'} left out of every score. See the column 'left_out'.",
            DataWarning,
        )
