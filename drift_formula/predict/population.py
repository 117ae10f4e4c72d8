"""The rows that an average is taken over, their groups, and the covariates that are set."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from drift_formula.data import Dataset, Encoder, Factor, as_frame
from drift_formula.data.columns import level_name, to_numbers, typed_days
from drift_formula.data.subjects import has_split_follow_up, subject_codes
from drift_formula.data.table import has_column, raw_column, single_values
from drift_formula.exceptions import DataError, DataWarning, warn
from drift_formula.fitted.model import FittedModel
from drift_formula.fitted.views import ColumnView, describe_column
from drift_formula.formula.spelling import listing, quoted, suggest

# The most combinations of a setting and a group. Each takes its own pass over the rows.
MOST_AVERAGES = 2_000

Setting = dict[str, Any]


def listed(values: Any) -> list[Any]:
    """Return a list-like argument as a list, and any other as a list of one."""
    return list(values) if pd.api.types.is_list_like(values) else [values]


def column_view(fitted: FittedModel, name: object) -> ColumnView | None:
    """Return a covariate's training distribution, if it is known. Other names are refused."""
    encoder = fitted.encoder
    read = encoder.reads(*(x for term in encoder.formula.terms for x in term.inputs))
    outcomes = encoder.reads(*encoder.formula.response.outcomes)
    known = [n for n in dict.fromkeys((*read, *encoder.trial_columns)) if n not in outcomes]
    if name not in known:
        choice = f"Its covariates are {quoted(known, 20)}." if known else "It has none."
        raise DataError(
            f"{name!r} is not a covariate of this model.{suggest(str(name), known)} {choice}"
        )
    if encoder.schema[str(name)].kind == "array":
        raise DataError(f"{name!r} holds an array in each row, so it has no values to set or plot.")
    views = [c for view in fitted.views().values() for c in view.columns if c.name == name]
    grouping = name in encoder.reads(*(x for spec in encoder.special for x in spec.grouping))
    if not views and fitted.training is not None:
        views = [describe_column(fitted.sample, str(name), grouping)[0]]
    elif not views and encoder.column_kind(str(name)) == "factor":
        count = len(encoder.schema[str(name)].levels)
        views = [ColumnView(str(name), np.arange(count), np.full(count, 1 / count))]
    # A column that any term takes as a factor has only its training values.
    return min(views, key=lambda view: view.continuous, default=None)


def training_values(fitted: FittedModel, view: ColumnView) -> list[Any]:
    """Return a column's levels, or the ends of its range, with the type of the user's data."""
    encoder, name = fitted.encoder, view.name
    values = view.restore(encoder, view.values).tolist()
    if fitted.training is not None and not view.continuous:
        by_name = {
            level_name(v): v for v in raw_column(fitted.sample.frame, name).dropna().unique()
        }
        values = [by_name.get(level_name(value), value) for value in values]
    return [bool(v) for v in values] if encoder.schema[name].kind == "bool" else values


def checked_values(fitted: FittedModel, name: str, values: list[Any]) -> list[Any]:
    """Return the values to set, after refusing new levels and warning of extrapolation."""
    view, encoder = column_view(fitted, name), fitted.encoder
    if not values or any(pd.api.types.is_list_like(v) or pd.isna(v) for v in values):
        raise DataError(f"{name} must be set to one or more values, none missing, not {values!r}.")
    if (column := encoder.schema[name]).kind == "factor":
        assert view is not None
        levels = [column.levels[int(code)] for code in view.values]
        if new := [level_name(value) for value in values if level_name(value) not in levels]:
            raise DataError(
                f"{name} has no level {quoted(new)} in the fit.{suggest(new[0], levels)} "
                f"Its levels are {quoted(levels)}."
            )
        return values
    typed = pd.Series(values, name=name)
    numbers = typed_days(typed, column) if column.kind == "date" else to_numbers(typed, column)
    if not np.isfinite(numbers).all():
        raise DataError(f"{name} must be set to finite values, not {values!r}.")
    # An offset and the number of trials have no estimated effect that could be extrapolated.
    estimated = (term for term in encoder.formula.terms if term.traits.enters != "offset")
    if view is not None and name in encoder.reads(*(x for term in estimated for x in term.inputs)):
        ends = view.values[[0, -1]]
        # The slack is for an end that went through a date or a grid.
        outside = np.abs(numbers - numbers.clip(*ends)) > 1e-9 * np.abs(ends).max()
        if outside.any():
            low, high = (_shown(value) for value in view.restore(encoder, ends))
            beyond = listing([_shown(value) for value in typed[outside]])
            warn(
                f"{name} = {beyond} is outside its training range, {low} to {high}. The result "
                "there is extrapolated, and its confidence interval does not allow for that.",
                DataWarning,
            )
    return encoder.restore(name, numbers).tolist() if column.kind == "date" else values


def _shown(value: Any) -> str:
    return f"{value:.6g}" if isinstance(value, float) else level_name(value)


def settings_of(fitted: FittedModel, chosen: Mapping[str, Any] | None) -> list[Setting]:
    """Return each combination of the values in ``set``, with the last column varying fastest."""
    if not (chosen is None or isinstance(chosen, Mapping)):
        raise TypeError(f'set must be a dict such as {{"arm": ["a", "b"]}}, not {chosen!r}.')
    values = {n: checked_values(fitted, n, listed(each)) for n, each in (chosen or {}).items()}
    check_count(math.prod(map(len, values.values())))
    return [dict(zip(values, each, strict=True)) for each in itertools.product(*values.values())]


def check_count(count: int) -> None:
    """Refuse more than `MOST_AVERAGES`."""
    if count > MOST_AVERAGES:
        raise DataError(
            f"That would be {count:,} averages, and the limit is {MOST_AVERAGES:,}. Set fewer "
            "values, or cut a number in by= into bands with pd.cut."
        )


@dataclass(frozen=True)
class Population:
    """The rows to average over.

    Attributes
    ----------
    kept : ndarray
        The positions in ``frame`` of the rows that count.
    weights, codes : ndarray
        Each kept row's weight, and the index of its group in ``groups``.
    groups : DataFrame
        The distinct values of the columns in ``by``.
    integrated : tuple of str
        The grouping factors whose random effects are integrated over, unless they are set.
    split : bool
        Whether the rows are start-stop rows whose subjects are not known.
    """

    encoder: Encoder
    frame: pd.DataFrame
    kept: np.ndarray
    weights: np.ndarray
    codes: np.ndarray
    groups: pd.DataFrame
    integrated: tuple[str, ...]
    split: bool
    is_training: bool

    @classmethod
    def of(
        cls, fitted: FittedModel, newdata: Any, by: Any, setting: Setting, along: str | None = None
    ) -> "Population":
        """Select and group the rows of ``newdata``, or else of the training data.

        ``setting`` is any one of the settings to come, since a column that is set need not be
        given. For a slope ``along`` a covariate, rows in which it is missing are left out.
        """
        encoder = fitted.encoder
        random = [spec.arguments[0] for spec in encoder.special if spec.traits.random]
        names = [] if by is None else list(dict.fromkeys(listed(by)))
        if newdata is None:
            given = frame = fitted.sample.frame
            kept, weights = fitted.sample.rows.kept, fitted.sample.rows.weights
            # Predicted random effects are shrunk, so an average conditional on them is not that of
            # the population of groups.
            integrated = [
                x for x in random if fitted.groups and not {*names} >= {*encoder.reads(x)}
            ]
        else:
            given = as_frame(newdata)
            absent = _absent_groups(encoder, given, setting)
            integrated = [x for x in random if absent.keys() & {*encoder.reads(x)}]
            frame = _with(given, absent)
            kept, weights = encoder.encode(_with(frame, setting)).kept, encoder.row_weights(frame)
            kept = kept[weights[kept] > 0]
            weights = weights[kept]
            if len(kept) and (lost := encoder.count_lost(frame, len(kept))):
                _warn_of_missing(lost, "a value that the model needs")
        if (
            along is not None
            and (gaps := np.isnan(np.asarray(encoder.column_values(frame, along))[kept])).any()
        ):
            _warn_of_missing(np.count_nonzero(gaps), along)
            kept, weights = kept[~gaps], weights[~gaps]
        if not all(isinstance(name, str) for name in names):
            raise TypeError("by takes the name of a column, or a list of names.")
        keys = pd.DataFrame(
            {name: _labels(single_values(given, name).iloc[kept]) for name in names},
            range(len(kept)),
        )
        known = keys.notna().all(axis="columns").to_numpy()
        if not known.any():
            raise DataError(
                "There is no row to average over: each has a missing value or weight 0."
            )
        if not known.all():
            _warn_of_missing(np.count_nonzero(~known), listing(names))
        keys, codes = keys[known], np.zeros(known.sum(), dtype=int)
        if names:
            codes = keys.groupby(names, observed=True).ngroup().to_numpy()
        groups = keys.iloc[np.unique(codes, return_index=True)[1]].reset_index(drop=True)
        kept, weights, split = kept[known], weights[known], False
        if newdata is None:
            columns = (*fitted.cluster_columns, *encoder.reads(*random))
            if (subjects := subject_codes(fitted.sample, columns)) is None:
                split = has_split_follow_up(fitted.sample.rows.outcomes)
            else:
                first = _first_rows(fitted.sample.rows, subjects, kept, codes)
                kept, weights, codes = kept[first], weights[first], codes[first]
        rows = frame, kept, weights, codes
        return cls(encoder, *rows, groups, tuple(integrated), split, newdata is None)

    def require_one_row_per_subject(self) -> None:
        """Refuse an average in which a subject would count once for each of its rows."""
        if self.split:
            raise DataError(
                "These look like start-stop rows, and an average must count each subject once. "
                'Name the subjects\' column with fit(cov_type="cluster", groups="id"), or pass '
                "newdata with one row for each subject, such as its first."
            )

    def values(self, name: str) -> np.ndarray:
        """Return a numeric column, for all rows of the frame."""
        values = self.encoder.column_values(self.frame, name)
        assert not isinstance(values, Factor)
        return values

    def rows(self, setting: Setting) -> Dataset:
        """Return the encoded rows with the setting applied, in every term that uses its columns."""
        rows = self.encoder.encode(_with(self.frame, setting))
        if lost := np.count_nonzero(~np.isin(self.kept, rows.kept)):
            raise DataError(f"Setting {listing(list(setting))} leaves {lost:,} row(s) undefined.")
        for name in (x for x in self.integrated if not setting.keys() >= {*self.encoder.reads(x)}):
            rows.variables[name] = replace(rows.factor(name), codes=np.full(len(rows), -1))
        return rows.take(np.searchsorted(rows.kept, self.kept))

    @cached_property
    def members(self) -> list[np.ndarray]:
        """The positions among the kept rows of each group's."""
        order = np.argsort(self.codes, kind="stable")
        return np.split(order, np.cumsum(np.bincount(self.codes))[:-1])


def _absent_groups(encoder: Encoder, frame: pd.DataFrame, setting: Setting) -> Setting:
    """Return a placeholder for each absent column that serves only as a grouping factor."""
    grouping, others = list[str](), list[str]()
    for term in encoder.formula.terms:
        group_argument = term.arguments[:1] if term.traits.random else ()
        grouping += encoder.reads(*group_argument)
        others += encoder.reads(*term.inputs[len(group_argument) :])
    return {
        name: encoder.restore(name, np.zeros(1)).iloc[0]
        for name in grouping
        if not (has_column(frame, name) or name in setting or name in others)
    }


def _first_rows(
    rows: Dataset, subjects: np.ndarray, kept: np.ndarray, codes: np.ndarray
) -> np.ndarray:
    """Return the indices into ``kept`` of each subject's earliest row within each group."""
    assert rows.outcomes.entry is not None
    places = np.searchsorted(rows.kept, kept)
    table = pd.DataFrame({"subject": subjects[places], "group": codes})
    in_time = table.iloc[np.argsort(rows.outcomes.entry[places], kind="stable")]
    return np.sort(in_time.drop_duplicates().index)


def _with(frame: pd.DataFrame, setting: Setting) -> pd.DataFrame:
    changed = frame.copy(deep=False)
    for name, value in setting.items():
        changed[name] = value
    return changed


def _labels(column: pd.Series) -> pd.Series:
    """Return a column to group by. As for factors, text is trimmed and blank text is missing."""
    column = column.reset_index(drop=True)
    if isinstance(column.dtype, pd.CategoricalDtype) or column.dtype.kind not in "OU":
        return column
    names = {
        v: level_name(v) or None if isinstance(v, str) else v for v in column.dropna().unique()
    }
    return column.map(names)


def _warn_of_missing(count: Any, what: str) -> None:
    warn(f"The average leaves out {count:,} row(s) that lack {what}.", DataWarning)
