"""The held-out loop: refit a model on each fold, and evaluate it on the fold's test rows.

``compare``, ``cross_validate`` and ``validate`` differ only in the function that evaluates.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Generic, TypeVar

import numpy as np
import pandas as pd

from drift_formula.data import Dataset, Encoder, Sample
from drift_formula.evaluation.folds import Fold
from drift_formula.exceptions import DataError, DataWarning, warn
from drift_formula.parallel import listed, run_all

T = TypeVar("T")

# Returns the model, ready to fit, of some training rows.
ModelOf = Callable[[Sample], Any]


@dataclass(frozen=True)
class HeldOutRows:
    """The test rows that a fitted model can predict.

    Attributes
    ----------
    frame : DataFrame
        What the model is given to predict. It may have other rows, such as the history for lags.
    rows : Dataset
        The test rows, encoded by that model. Their positions in ``frame`` are ``rows.kept``.
    positions : ndarray
        Their positions in the caller's table.
    unseen : int
        The number of test rows that were left out for a level that the training rows lack.
    """

    frame: pd.DataFrame
    rows: Dataset
    positions: np.ndarray
    unseen: int = 0

    @classmethod
    def of(cls, encoder: Encoder, frame: pd.DataFrame, tested: np.ndarray) -> "HeldOutRows":
        """Return those of the ``tested`` rows that have all their values and no new level."""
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
        return cls(frame, rows.take(np.flatnonzero(wanted)), source[rows.kept[wanted]], count)


def as_history(encoder: Encoder, frame: pd.DataFrame, unseen: np.ndarray) -> pd.DataFrame:
    """Return the frame with the ``unseen`` rows blanked, except for what later rows lag."""
    series = encoder.reads(*(spec.arguments[0] for spec in encoder.special if spec.lags))
    others = set(encoder.inputs) & set(frame) - {*series, encoder.time, *encoder.trial_columns}
    # Integers become nullable ones, as float64 would merge large identifiers.
    whole = {
        name: frame[name].convert_dtypes() for name in others if frame[name].dtype.kind in "iu"
    }
    return frame.assign(**{name: whole.get(name, frame[name]).where(~unseen) for name in others})


@dataclass(frozen=True)
class Evaluated(Generic[T]):
    """The ``value`` of an evaluation, with ``positions`` and ``unseen`` as in `HeldOutRows`."""

    value: T
    positions: np.ndarray
    unseen: int


def evaluate_fit(
    results: Any, test: HeldOutRows, evaluate: Callable[[Any, HeldOutRows], T]
) -> Evaluated[T]:
    """Evaluate fitted results on test rows."""
    return Evaluated(evaluate(results, test), test.positions, test.unseen)


def evaluate_folds(
    model_of: ModelOf,
    sample: Sample,
    options: dict[str, Any],
    folds: dict[Any, Fold],
    evaluate: Callable[[Any, HeldOutRows], T],
    n_jobs: int | None,
    progress: bool | None,
) -> dict[Any, Evaluated[T]]:
    """Fit and evaluate each fold. A fold that fails is left out, with a warning."""
    run = partial(_evaluate_fold, model_of, sample, options | {"progress": False}, evaluate)
    tasks = {label: partial(run, fold) for label, fold in folds.items()}
    done, errors = run_all(tasks, "fold", n_jobs, progress)
    if errors:
        warn(
            f"The scores leave out {listed('fold', list(errors))}, which failed. "
            f"The first error was: {next(iter(errors.values()))}",
            DataWarning,
        )
    warn_of_unseen(done.values())
    return done


def _evaluate_fold(
    model_of: ModelOf,
    sample: Sample,
    options: dict[str, Any],
    evaluate: Callable[[Any, HeldOutRows], T],
    fold: Fold,
) -> Evaluated[T]:
    training = sample.on(sample.frame.iloc[fold.train])
    results = model_of(training).fit(**options)
    frame, tested = sample.frame.iloc[fold.shown], np.isin(fold.shown, fold.test)
    test = HeldOutRows.of(training.encoder, frame, tested)
    return evaluate_fit(results, replace(test, positions=fold.shown[test.positions]), evaluate)


def all_test_rows(sample: Sample, folds: dict[Any, Fold]) -> Dataset:
    """Return the sample's rows that any fold tests."""
    tested = np.concatenate([fold.test for fold in folds.values()])
    return sample.rows.take(np.flatnonzero(np.isin(sample.rows.kept, tested)))


def warn_of_unseen(folds: Iterable[Evaluated[Any]]) -> None:
    """Warn of the test rows that were left out for a new level."""
    if count := sum(fold.unseen for fold in folds):
        rows, were = ("rows", "were") if count > 1 else ("row", "was")
        warn(
            f"{count:,} held-out {rows} had a level that the training rows lack, and {were} left "
            "out of every score. The result counts the rows that were left out.",
            DataWarning,
        )
