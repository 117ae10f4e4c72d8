"""Turning ``cv`` into training and test rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd

from drift_formula.data import Sample
from drift_formula.data.subjects import repeats_subjects, subject_codes
from drift_formula.data.table import has_column, raw_column
from drift_formula.exceptions import DataError


@dataclass(frozen=True)
class Fold:
    """Positions in the sample's frame, in time order for a model with lags.

    ``shown`` is what the fitted model is given to predict: the test rows and their history.
    """

    train: np.ndarray
    test: np.ndarray
    shown: np.ndarray


def unit_column(sample: Sample, groups: Sequence[str]) -> str | None:
    """The column whose rows stay together: the first of ``groups``, or for start-stop rows
    whichever of those or of the random terms' groups tells the subjects."""
    return _subject_column(sample, groups or _random_columns(sample)) or next(iter(groups), None)


def _random_columns(sample: Sample) -> Sequence[str]:
    encoder = sample.encoder
    return encoder.reads(*(spec.arguments[0] for spec in encoder.special if spec.traits.random))


def _subject_column(sample: Sample, columns: Sequence[str]) -> str | None:
    return next((name for name in columns if subject_codes(sample, [name]) is not None), None)


def make_folds(
    sample: Sample, cv: Any, seed: int, groups: str | None, strata: str | None = None
) -> dict[Any, Fold]:
    """The folds under their labels. Only rows that the model can use are tested.

    A survey's ``strata`` may each number their ``groups`` alike.
    """
    usable = np.zeros(len(sample.frame), dtype=bool)
    usable[sample.rows.kept] = True
    history = sample.encoder.longest_lag
    order = sample.encoder.time_order(sample.frame) if history else np.arange(len(usable))
    usable = usable[order]
    columns = [*filter(None, [groups]), *_random_columns(sample)]
    split = repeats_subjects(sample, columns)
    # Folds that the caller lists may keep subjects together. Those drawn from rows cannot.
    if split and groups is None and (isinstance(cv, Integral) or _is_splitter(cv)):
        raise DataError(
            "These look like start-stop rows, so folds of rows would train and test on the same "
            'subject. Name the subjects\' column: groups="id" in cross_validate, or '
            'fit(cov_type="cluster", groups="id") before validate and compare. Or give cv= a '
            "column of folds that keeps each subject's rows together."
        )
    subject = (_subject_column(sample, columns) or groups) if split else None
    subjects = cluster_codes(sample.frame, subject, strata)[order] if subject else None

    # Splits are made of places in this order, and turned back into positions at the end.
    if isinstance(cv, Integral) and history:
        splits = _forward_splits(usable, _checked(int(cv), usable.sum() - 1, "rows"))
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
            raise DataError(
                f"Fold {label!r} of `cv` trains and tests on start-stop rows of the same "
                f"{subject}. "
                + ("Give `cv` a number, or use GroupKFold." if subject == groups else remedy)
            )
        if not len(test) or not usable[train].any():
            continue
        if history and train[-1] > test[0]:
            raise DataError(
                f"Fold {label!r} of `cv` trains on rows that come after its test rows, so a model "
                "with lags would see its future. Give `cv` a number, or use TimeSeriesSplit."
            )
        shown = np.arange(max(test[0] - history, 0), test[-1] + 1) if history else test
        folds[label] = Fold(order[train], order[test], order[shown])
    if not folds:
        raise DataError("`cv` gives no fold that has both training rows and test rows.")
    return folds


def _is_splitter(cv: Any) -> bool:
    return hasattr(cv, "split") and not isinstance(cv, str)


def count_folds(count: int, sample: Sample) -> str:
    kind = "forward split" if sample.encoder.longest_lag else "fold"
    return f"{count} {kind}{'s' * (count > 1)}"


def cluster_codes(frame: pd.DataFrame, groups: str, strata: str | None = None) -> np.ndarray:
    """Each row's cluster, within its stratum if the frame has those, or -1 if it has none."""
    codes = pd.factorize(raw_column(frame, groups))[0]
    if strata is None or not has_column(frame, strata):
        return codes
    layers = pd.factorize(raw_column(frame, strata))[0]
    return np.where((codes < 0) | (layers < 0), -1, layers * len(frame) + codes)


def _checked(count: int, most: int, units: str) -> int:
    if not 2 <= count <= most:
        raise DataError(f"cv={count} must be from 2 to {most} folds, given the usable {units}.")
    return count


def _forward_splits(usable: np.ndarray, count: int) -> dict[Any, Any]:
    """The later half of the series in blocks, each predicted from all that came before it."""
    places = np.flatnonzero(usable)
    blocks = np.array_split(places[-max(len(places) // 2, count) :], count)
    return {label: (np.arange(block[0]), block) for label, block in enumerate(blocks)}


def _target(sample: Sample) -> np.ndarray:
    """What a splitter may stratify on: the response, or whether there was an event."""
    response = sample.rows.outcomes
    return response.observed.astype(float) if sample.encoder.censored else response.value


def _random_labels(
    sample: Sample, count: int, seed: int, groups: str | None, strata: str | None
) -> pd.Series:
    """Deal shuffled rows to the folds class by class, or deal whole groups."""
    rng, rows = np.random.default_rng(seed), len(sample.rows)
    if groups is None:
        _checked(count, rows, "rows")
        classes = _target(sample) * bool(sample.encoder.censored or sample.encoder.response_levels)
        turn = np.argsort(np.lexsort((rng.random(rows), classes)))
    else:
        units = sample.labels(groups)
        if strata is not None:
            units = np.unique(sample.labels(strata) * rows + units, return_inverse=True)[1]
        _checked(count, units.max() + 1, "groups")
        turn = rng.permutation(units.max() + 1)[units]
    return pd.Series(sample.rows.spread(turn % count)).astype("Int64")


def _splits_by_label(labels: pd.Series, forward: bool = False) -> dict[Any, Any]:
    """A row without a label is never tested."""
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
