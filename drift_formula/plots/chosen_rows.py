"""Choosing the rows of data whose predictive distributions are drawn."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from matplotlib.ticker import MaxNLocator

from drift_formula.data import as_frame
from drift_formula.data.table import has_column, raw_column
from drift_formula.exceptions import DataError
from drift_formula.fitted.base import Results
from drift_formula.fitted.model import FittedModel
from drift_formula.fitted.views import ColumnView
from drift_formula.formula.spelling import listing
from drift_formula.plots.covariates import covariates, unknown, without_view
from drift_formula.plots.marks import value_name

_MOST_ROWS = 50  # more curves cannot be told apart
_MOST_POINTS = 3_000  # training rows, which are enough to find typical ones or to draw the data


@dataclass(frozen=True)
class Rows:
    """The rows whose distributions are drawn.

    Attributes
    ----------
    frame : DataFrame
        The rows to predict, including any that only supply the history of ``lags``.
    shown, names
        The positions of the rows to draw, and the name of each.
    title, note : str
        The heading of the names, which along a covariate is its name, and the title of the plot.
    continuous, logarithmic : bool
        Whether the rows run along a continuous covariate, and whether its axis is logarithmic.
    observed : Series, optional
        Training responses indexed by that covariate, if the model has no other.
    marginal : bool
        Whether the random effects are integrated out.
    held : tuple of str
        The covariates that have the same value in all the rows.
    """

    frame: pd.DataFrame
    shown: np.ndarray
    names: list[str]
    title: str = ""
    note: str = ""
    continuous: bool = False
    logarithmic: bool = False
    observed: pd.Series | None = None
    marginal: bool = False
    held: tuple[str, ...] = ()

    @property
    def values(self) -> pd.Series:
        return self.frame[self.title]


def chosen_rows(results: Results, newdata: object) -> Rows:
    """Return the caller's rows, or else three training rows that span the predictions."""
    fitted = results.fitted_model
    if newdata is None and not fitted.views() and not fitted.encoder.special:
        frame, note = _with_trials(fitted, pd.DataFrame(index=[0]))
        return Rows(frame, np.array([0]), [""], note=note)
    frame = fitted.sample.frame if newdata is None else as_frame(newdata)
    if newdata is None:
        # Rows are compared at equal trials, unless a term uses their number.
        read = fitted.encoder.reads(
            *(x for t in fitted.encoder.formula.terms for x in t.expressions)
        )
        if set(read).isdisjoint(fitted.encoder.trial_columns):
            frame = frame.drop(columns=list(fitted.encoder.trial_columns), errors="ignore")
    frame, held = _with_trials(fitted, frame)
    total, note = len(frame), ""
    count = 3 if newdata is None else _MOST_ROWS
    if lag := fitted.encoder.longest_lag:
        frame = frame.iloc[
            fitted.encoder.time_order(frame)[-count - fitted.encoder.history_length :]
        ]
        note = "the last rows, each one step ahead" if lag + count < total else ""
    elif newdata is None:
        kept = fitted.sample.rows.kept
        frame = frame.iloc[kept[:: 1 + len(kept) // _MOST_POINTS]]
        order = np.argsort(_typical_outcomes(results, frame), kind="stable")
        frame = frame.iloc[order[(np.array([0.1, 0.5, 0.9]) * len(order)).astype(int)]]
        names = [
            f"{rank} (row {value_name(label)})"
            for rank, label in zip(("low", "middle", "high"), frame.index, strict=True)
        ]
        note = "training rows at the 10th, 50th and 90th centile of the predictions"
        return Rows(frame, np.arange(3), names, note=f"{note}, {held}".strip(", "))
    elif total > _MOST_ROWS:
        frame = frame.iloc[np.linspace(0, total - 1, _MOST_ROWS).astype(int)]
        note = f"{_MOST_ROWS} of {total:,} rows"
    shown = fitted.encoder.encode(frame).kept[-count:]
    if not len(shown):
        raise DataError("No row of newdata is complete, so there is no distribution to plot.")
    return Rows(frame, shown, *_names(fitted, frame.iloc[shown]), f"{note}, {held}".strip(", "))


def _typical_outcomes(results: Results, frame: pd.DataFrame) -> np.ndarray:
    """Return a prediction for each row, by which the rows can be sorted."""
    fitted = results.fitted_model
    family = fitted.family
    if fitted.encoder.classes:  # by the probability of the most common class
        return (table := results.predict(frame))[table.mean().idxmax()].to_numpy()
    if not family.has_full_distribution():
        return results.predict(frame, "location").to_numpy()
    distribution = results.distribution(frame)
    if not family.predicts("mean"):  # the medians may then all be infinite
        return distribution.logsf(np.median(fitted.sample.rows.outcomes.lower))
    by_mean = distribution.discrete and not fitted.encoder.censored  # most medians are then tied
    return distribution.mean() if by_mean else distribution.ppf(0.5)


def _typical_trials(fitted: FittedModel, given: pd.DataFrame) -> dict[str, pd.Series]:
    """Return any columns of trials that are not given, from the training row with the median."""
    absent = [name for name in fitted.encoder.trial_columns if not has_column(given, name)]
    if not absent:
        return {}
    if fitted.training is None:
        raise DataError(
            f"Typical trials are known only to a model saved with data=True. Give {absent[0]!r} "
            "in newdata."
        )
    rows = fitted.sample.rows
    middle = rows.kept[np.argsort(np.asarray(rows.trials))[len(rows) // 2]]
    return {name: raw_column(fitted.sample.frame, name).iloc[[middle]] for name in absent}


def _with_trials(fitted: FittedModel, frame: pd.DataFrame) -> tuple[pd.DataFrame, str]:
    """Return the rows, with a typical number of trials if they have none, and a note of that."""
    held = _typical_trials(fitted, frame)
    return frame.assign(**{name: one.iloc[0] for name, one in held.items()}), _note(held)


def _note(held: dict[str, pd.Series]) -> str:
    values = ", ".join(f"{name} = {value_name(one.iloc[0])}" for name, one in held.items())
    return values and f"at {values}"


def _names(fitted: FittedModel, frame: pd.DataFrame) -> tuple[list[str], str]:
    """Return the rows' names and their heading: the index, or the covariates that differ."""
    read = {column.name for view in fitted.views().values() for column in view.columns}
    formula = fitted.encoder.formula
    read |= {name.strip("`") for spec in formula.location.special for name in spec.arguments}
    read -= {name for name in read if fitted.encoder.array_column(name)}
    varying = [name for name in frame.columns if name in read and frame[name].nunique() > 1]
    if frame.index.dtype.kind in "iu" and 0 < len(varying) <= 3 and not fitted.encoder.longest_lag:
        values = frame[varying].itertuples(index=False)
        return [", ".join(map(value_name, row)) for row in values], ", ".join(varying)
    title = frame.index.name or ("row" if frame.index.dtype.kind in "iu" else "")
    return [value_name(label) for label in frame.index], str(title)


def rows_along(fitted: FittedModel, newdata: object, along: str, steps: int, counted: bool) -> Rows:
    """Return copies of one row, with this column running over its training range or its levels.

    If ``counted``, a ``Binomial`` response gets a typical number of trials. A plot of the
    proportion needs none.
    """
    if fitted.encoder.longest_lag:
        raise ValueError("along= cannot make up the history that lags need. Pass newdata alone.")
    encoder, columns = fitted.encoder, covariates(fitted)
    if along not in columns and along in without_view(fitted):
        raise DataError(f"The range of {along!r} is known only to a model saved with data=True.")
    if along not in columns:
        raise unknown("covariate", along, columns)
    given = pd.DataFrame(index=[0]) if newdata is None else as_frame(newdata)
    if len(given) != 1:
        raise DataError(
            f"With along=, newdata is one row of values to hold fixed, but it has {len(given)}."
        )
    column = columns.pop(along)
    nodes, trials = _nodes(fitted, column, steps), encoder.trial_columns
    values = column.restore(encoder, np.unique(nodes.round()) if along in trials else nodes)
    held = {name: other.restore(encoder, other.typical()) for name, other in columns.items()}
    held |= {name: one.round() for name, one in held.items() if name in trials}
    read = [*columns, *without_view(fitted), *(trials if counted else ())]
    if counted:
        held |= _typical_trials(fitted, given.assign(**dict.fromkeys([along, *held], 0)))
    held |= {name: given[name] for name in read if name in given and name != along}
    copies = np.zeros(len(values), dtype=int)
    fixed = {name: one.iloc[copies].reset_index(drop=True) for name, one in held.items()}
    alone = column.continuous and not (columns or encoder.censored or trials)
    # The most common group need not have a typical effect, so average over the groups.
    groups = _group_columns(fitted)
    marginal = bool(groups) and groups.isdisjoint([along, *given])
    held = {name: one for name, one in held.items() if not (marginal and name in groups)}
    note = _note(held)
    if marginal:
        note = f"{note}, over all {listing(sorted(groups))}".strip(", ")
    return Rows(
        pd.DataFrame({along: values, **fixed}),
        np.arange(len(values)),
        [value_name(value) for value in values],
        along,
        note,
        column.continuous,
        column.logarithmic,
        _observed(fitted, column) if alone and fitted.training is not None else None,
        marginal,
        tuple(held),
    )


def _group_columns(fitted: FittedModel) -> set[str]:
    """Return the grouping columns of integrated random terms that no other term uses."""
    encoder = fitted.encoder
    if fitted.groups is None:
        return set()
    groups = (spec.arguments[0] for spec in encoder.special if spec.traits.random)
    fixed = (x for spec in encoder.formula.terms if not spec.traits.random for x in spec.inputs)
    return {*encoder.reads(*groups)} - {*encoder.reads(*fixed)}


def _nodes(fitted: FittedModel, column: ColumnView, steps: int) -> np.ndarray:
    """Return about ``steps`` values of a covariate: round numbers, if each gets a label."""
    plain = fitted.encoder.column_kind(column.name) == "number" and not column.logarithmic
    if not (column.continuous and plain and steps < _MOST_ROWS):
        return column.nodes(steps)
    low, high = column.values
    ticks = MaxNLocator(steps, steps=[1, 2, 4, 5, 10]).tick_values(low, high)
    slack = 0.01 * (high - low)
    return ticks[(low - slack <= ticks) & (ticks <= high + slack)]


def _observed(fitted: FittedModel, column: ColumnView) -> pd.Series:
    """Return a sample of the training responses, indexed by the covariate."""
    rows, encoder = fitted.sample.rows, fitted.encoder
    some = np.random.default_rng(0).permutation(len(rows))[:_MOST_POINTS]
    x = encoder.column_values(fitted.sample.frame.iloc[rows.kept[some]], column.name)
    return pd.Series(rows.outcomes.value[some], index=encoder.restore(column.name, x))
