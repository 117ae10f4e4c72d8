"""The folds of cross-validation, and the loop that refits and evaluates a model on each.

``compare``, ``cross_validate`` and ``validate`` differ only in the function that evaluates.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from numbers import Integral
from typing import Any, Generic, TypeVar

import numpy as np
import pandas as pd

from drift_formula.data import Dataset, Encoder, Sample
from drift_formula.data.subjects import repeats_subjects, subject_codes
from drift_formula.data.table import has_column, raw_column
from drift_formula.exceptions import DataError, DataWarning, warn
from drift_formula.parallel import listed, run_all


@dataclass(frozen=True)
class Fold:
    """The rows of one fold, as positions in the sample's frame. With lags they are in time order.

    ``shown`` has the rows that the fitted model is given to predict: the test rows and any history.
    """

    train: np.ndarray
    test: np.ndarray
    shown: np.ndarray


def unit_column(sample: Sample, groups: Sequence[str]) -> str | None:
    """Return the column whose rows must stay in one fold, if any.

    For start-stop rows it is the one among ``groups``, or else among the random terms' grouping
    factors, that identifies the subjects. Otherwise it is the first of ``groups``.
    """
    return _subject_column(sample, groups or _random_columns(sample)) or next(iter(groups), None)


def _random_columns(sample: Sample) -> Sequence[str]:
    encoder = sample.encoder
    return encoder.reads(*(spec.arguments[0] for spec in encoder.special if spec.traits.random))


def _subject_column(sample: Sample, columns: Sequence[str]) -> str | None:
    return next((name for name in columns if subject_codes(sample, [name]) is not None), None)


def make_folds(
    sample: Sample, cv: Any, seed: int, groups: str | None, strata: str | None = None
) -> dict[Any, Fold]:
    """Return the folds by label. Only rows that the model can use are tested.

    In a survey, the same label of ``groups`` means different clusters in different ``strata``.
    """
    usable = np.zeros(len(sample.frame), dtype=bool)
    usable[sample.rows.kept] = True
    history = sample.encoder.longest_lag
    order = sample.encoder.time_order(sample.frame, False) if history else np.arange(len(usable))
    usable, times = (
        usable[order],
        sample.encoder.time_ranks(sample.frame)[order] if history else order,
    )
    columns = [*filter(None, [groups]), *_random_columns(sample)]
    split = repeats_subjects(sample, columns)
    # Folds that the caller lists may keep subjects together, but random folds of rows do not.
    if split and groups is None and (isinstance(cv, Integral) or _is_splitter(cv)):
        raise DataError(
            "These look like start-stop rows, so folds of rows would train and test on the same "
            'subject. Name the subjects\' column: groups="id" in cross_validate, or '
            'fit(cov_type="cluster", groups="id") before validate and compare. Or give cv= a '
            "column of folds that keeps each subject's rows together."
        )
    subject = (_subject_column(sample, columns) or groups) if split else None
    subjects = cluster_codes(sample.frame, subject, strata)[order] if subject else None

    # The splits index the rows in time order, and become positions in the frame at the end.
    if isinstance(cv, Integral) and history:
        splits = _forward_splits(usable, times, int(cv))
    elif isinstance(cv, Integral):
        splits = _splits_by_label(_random_labels(sample, int(cv), seed, groups, strata))
    elif isinstance(cv, str):
        splits = _splits_by_label(raw_column(sample.frame, cv).iloc[order], forward=bool(history))
    elif _is_splitter(cv):
        frame = sample.frame.iloc[order]
        y = sample.rows.spread(_target(sample))[order]
        units = None if groups is None else cluster_codes(frame, groups, strata)
        splits = dict(enumerate(cv.split(frame, np.nan_to_num(y, nan=y[usable][0]), units)))
    else:
        splits = _given_splits(cv, order, len(sample.frame))

    folds = {}
    for label, (train, test) in splits.items():
        train, test = np.sort(train), np.unique(test[usable[test]])
        if np.intersect1d(train, test).size:
            raise DataError(f"Fold {label!r} of `cv` has rows that it both trains and tests on.")
        if subjects is not None and np.isin(subjects[test], subjects[train[usable[train]]]).any():
            remedy = f"Pass groups={subject!r}, and give `cv` a number."
            if subject == groups:
                remedy = "Give `cv` a number, or use GroupKFold."
            raise DataError(
                f"Fold {label!r} of `cv` trains and tests on start-stop rows of the same "
                f"{subject}. {remedy}"
            )
        if not len(test) or not usable[train].any():
            continue
        if history and times[train[-1]] > times[test[0]]:
            raise DataError(
                f"Fold {label!r} of `cv` trains on rows that come after its test rows, so a model "
                "with lags would see its future. Give `cv` a number, or use TimeSeriesSplit."
            )
        first = times.searchsorted(times[test[0]] - sample.encoder.longest_window)
        shown = np.arange(first, test[-1] + 1) if history else test
        folds[label] = Fold(order[train], order[test], order[shown])
    if not folds:
        raise DataError("`cv` gives no fold that has both training rows and test rows.")
    return folds


def _is_splitter(cv: Any) -> bool:
    return hasattr(cv, "split") and not isinstance(cv, str)


def count_folds(count: int, sample: Sample) -> str:
    """Return the number of folds in words, for a summary."""
    kind = "forward split" if sample.encoder.longest_lag else "fold"
    return f"{count} {kind}s" if count > 1 else f"{count} {kind}"


def cluster_codes(frame: pd.DataFrame, groups: str, strata: str | None = None) -> np.ndarray:
    """Return a code for each row's cluster, nested in any strata, or -1 if it is missing."""
    codes = pd.factorize(raw_column(frame, groups))[0]
    if strata is None or not has_column(frame, strata):
        return codes
    layers = pd.factorize(raw_column(frame, strata))[0]
    return np.where((codes < 0) | (layers < 0), -1, layers * len(frame) + codes)


def _checked(count: int, most: int, units: str) -> int:
    if not 2 <= count <= most:
        raise DataError(f"cv={count} must be from 2 to {most} folds, given the usable {units}.")
    return count


def _forward_splits(usable: np.ndarray, times: np.ndarray, count: int) -> dict[Any, Any]:
    """Split the second half of the times into blocks, each predicted from all earlier rows."""
    distinct = np.unique(times[usable])
    _checked(count, len(distinct) - 1, "times")
    blocks = enumerate(np.array_split(distinct[-max(len(distinct) // 2, count) :], count))
    return {j: (np.flatnonzero(times < x[0]), np.flatnonzero(np.isin(times, x))) for j, x in blocks}


def _target(sample: Sample) -> np.ndarray:
    """Return what folds may be stratified by: the response, or the event indicator."""
    response = sample.rows.outcomes
    return response.observed.astype(float) if sample.encoder.censored else response.value


def _random_labels(
    sample: Sample, count: int, seed: int, groups: str | None, strata: str | None
) -> pd.Series:
    """Return random fold labels, stratified by class, or the same for all rows of a group."""
    rng, rows = np.random.default_rng(seed), len(sample.rows)
    if groups is None:
        _checked(count, rows, "rows")
        stratified = sample.encoder.censored or sample.encoder.response_levels
        classes = _target(sample) if stratified else np.zeros(rows)
        turn = np.argsort(np.lexsort((rng.random(rows), classes)))
    else:
        units = sample.labels(groups)
        if strata is not None:
            units = np.unique(sample.labels(strata) * rows + units, return_inverse=True)[1]
        _checked(count, units.max() + 1, "groups")
        turn = rng.permutation(units.max() + 1)[units]
    return pd.Series(sample.rows.spread(turn % count)).astype("Int64")


def _splits_by_label(labels: pd.Series, forward: bool = False) -> dict[Any, Any]:
    """Return a split for each label. A row without a label is never tested."""
    codes, names = pd.factorize(labels, sort=True)
    splits = {}
    for code, name in enumerate(names.tolist()):
        test = np.flatnonzero(codes == code)
        if forward and test[-1] - test[0] >= len(test):
            raise DataError(
                f"With lags, each fold of the column {labels.name!r} must be one stretch of time, "
                f"and fold {name!r} is not. Give `cv` a number for forward splits."
            )
        splits[name] = np.arange(test[0]) if forward else np.flatnonzero(codes != code), test
    return splits


def _given_splits(cv: Any, order: np.ndarray, rows: int) -> dict[Any, Any]:
    try:
        pairs = [(np.arange(rows)[train], np.arange(rows)[test]) for train, test in cv]
    except (TypeError, ValueError, IndexError) as error:
        raise TypeError(
            "`cv` must be a number of folds, the name of a fold column, a scikit-learn splitter, "
            "or pairs of training and test positions within the data."
        ) from error
    return {
        label: tuple(np.flatnonzero(np.isin(order, positions)) for positions in pair)
        for label, pair in enumerate(pairs)
    }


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
    series = encoder.reads(*(spec.arguments[0] for spec in encoder.lag_terms))
    others = set(encoder.inputs) & set(frame) - {
        *series,
        encoder.time,
        encoder.series,
        *encoder.trial_columns,
    }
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
    done = score_all(tasks, "fold", n_jobs, progress)
    warn_of_unseen(done.values())
    return done


def score_all(
    tasks: Mapping[Any, Callable[[], T]], unit: str, n_jobs: int | None, progress: bool | None
) -> dict[Any, T]:
    """Return the scores of the tasks that succeed, and warn of any others."""
    done, errors = run_all(tasks, unit, n_jobs, progress)
    if errors:
        warn(
            f"The scores leave out {listed(unit, list(errors))}, which failed. "
            f"The first error was: {next(iter(errors.values()))}",
            DataWarning,
        )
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
