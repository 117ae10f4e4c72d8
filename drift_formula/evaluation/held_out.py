"""Fitting on some rows, and scoring the model and its baselines on the same other rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from drift_formula.data import Dataset, Encoder, Sample
from drift_formula.evaluation.folds import Fold
from drift_formula.evaluation.outcomes import Outcome, Scorer, Scores
from drift_formula.evaluation.scoring.rules import Categorical, log_likelihood
from drift_formula.exceptions import DataError, DataWarning, warn
from drift_formula.families.catalogue import family_of
from drift_formula.parallel import listed, run_all

if TYPE_CHECKING:
    from drift_formula.evaluation.baselines.catalogue import Baseline


@dataclass(frozen=True)
class FoldScores:
    """Each model's scores on the rows at ``positions``, the fitted model's first.

    ``unseen`` counts the test rows left out for a level that the training rows lack.
    """

    positions: np.ndarray
    unseen: int
    models: dict[str, Scores]
    omits: dict[str, tuple[str, ...]]


@dataclass(frozen=True)
class Plan:
    """What every fold does. ``at`` are the times of the Brier scores, if the caller gave any."""

    baselines: Sequence["Baseline"]
    outcome: Outcome
    uncertainty: bool
    at: Any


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


def as_history(encoder: Encoder, frame: pd.DataFrame, unseen: np.ndarray) -> pd.DataFrame:
    """An ``unseen`` row may be history for those after it, so it stays and loses the rest."""
    series = encoder.reads(*(spec.arguments[0] for spec in encoder.special if spec.lags))
    others = set(encoder.inputs) & set(frame) - {*series, encoder.time, *encoder.trial_columns}
    # Integers become nullable ones, as float64 would merge large identifiers.
    whole = {
        name: frame[name].convert_dtypes() for name in others if frame[name].dtype.kind in "iu"
    }
    return frame.assign(**{name: whole.get(name, frame[name]).where(~unseen) for name in others})


def _scorable(
    encoder: Encoder, frame: pd.DataFrame, tested: np.ndarray
) -> tuple[pd.DataFrame, Dataset, np.ndarray, int]:
    """The frame to predict, its rows to score, their positions, and how many are unseen."""
    unseen = np.asarray(encoder.unseen(frame))
    if encoder.longest_lag:
        frame, source = as_history(encoder, frame, unseen), np.arange(len(frame))
    else:
        source = np.flatnonzero(~unseen)
        frame = frame.iloc[source]
    count = int(np.count_nonzero(unseen & tested))
    if count == tested.sum():
        raise DataError("Every test row has a level that the training rows lack.")
    rows = encoder.encode(frame, response=True)
    wanted = (tested & ~unseen)[source[rows.kept]]
    if not wanted.any():
        raise DataError("No test row can be scored: each has a missing value or a new level.")
    return frame, rows.take(np.flatnonzero(wanted)), source[rows.kept[wanted]], count


def score_rows(
    results: Any,
    training: Sample,
    frame: pd.DataFrame,
    tested: np.ndarray,
    plan: Plan,
    scorer: Scorer | None = None,
) -> FoldScores:
    """Score fitted results, and baselines fitted on the same rows, on the rows marked as tested."""
    encoder = training.encoder
    frame, rows, positions, unseen = _scorable(encoder, frame, tested)
    scorer = scorer or Scorer.of(encoder, plan.outcome, rows, plan.at)
    law = results.distribution(frame, uncertainty=plan.uncertainty)
    law = _SomeRows(Categorical.of(law) if encoder.response_levels else law, rows.kept, len(frame))
    log_score = np.full(len(rows), np.nan)
    if family_of(encoder.model).predicts("density"):
        log_score = results.loglikeobs(frame, uncertainty=plan.uncertainty).to_numpy()[rows.kept]
    models = {encoder.model.method: scorer.score(law, log_score, rows)}
    omits = {}
    for baseline in plan.baselines:
        fitted = baseline.fit(training, plan.uncertainty)
        law, log_score = fitted.predict(rows), np.full(len(rows), np.nan)
        if hasattr(law, "logcdf"):
            log_score = log_likelihood(law, rows.outcomes, plan.outcome.discrete)
        models[baseline.name] = scorer.score(law, log_score, rows)
        omits[baseline.name] = fitted.omits
    return FoldScores(positions, unseen, models, omits)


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
    scores = score_rows(results, training, shown, tested, plan, scorer)
    return replace(scores, positions=fold.shown[scores.positions])


def score_folds(
    model_of: Callable[[Sample], Any],
    sample: Sample,
    options: dict[str, Any],
    folds: dict[Any, Fold],
    plan: Plan,
    n_jobs: int | None,
    progress: bool | None,
) -> dict[Any, FoldScores]:
    """Refit and score each fold. One that fails is reported, and left out for every model."""
    scorer = Scorer.of(sample.encoder, plan.outcome, tested_rows(sample, folds), plan.at)
    options = options | {"progress": False}
    tasks = {
        label: partial(_score_fold, model_of, sample, options, fold, plan, scorer)
        for label, fold in folds.items()
    }
    return run_folds(tasks, "The scores leave out", n_jobs, progress)


def tested_rows(sample: Sample, folds: dict[Any, Fold]) -> Dataset:
    tested = np.concatenate([fold.test for fold in folds.values()])
    return sample.rows.take(np.flatnonzero(np.isin(sample.rows.kept, tested)))


def run_folds(
    tasks: dict[Any, Any], loss: str, n_jobs: int | None, progress: bool | None
) -> dict[Any, Any]:
    """The results of the folds that ran. ``loss`` opens the warning that names any others."""
    done, errors = run_all(tasks, "fold", n_jobs, progress)
    if errors:
        warn(
            f"{loss} {listed('fold', list(errors))}, which failed. "
            f"The first error was: {next(iter(errors.values()))}",
            DataWarning,
        )
    return done


def warn_of_unseen(scored: dict[Any, FoldScores]) -> None:
    if count := sum(fold.unseen for fold in scored.values()):
        warn(
            f"{count} held-out row{'s' * (count > 1)} had a level that the training rows lack, and "
            f"{'were' if count > 1 else 'was'} left out of every score. See the column 'left_out'.",
            DataWarning,
        )


def by_fold(scored: dict[Any, FoldScores], outcome: Outcome) -> pd.DataFrame:
    """A row for each fold and model."""
    rows = {
        (label, model): {name: scores[name].value for name in outcome.scores}
        | {"rows": len(fold.positions), "left_out": fold.unseen}
        for label, fold in scored.items()
        for model, scores in fold.models.items()
    }
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis(["fold", "model"])
