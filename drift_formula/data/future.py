"""The rows that follow the end of some series, for a forecast."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from drift_formula.data.columns import kind_held, level_name, to_factor, to_numbers
from drift_formula.data.dataset import Dataset
from drift_formula.data.encoder import Encoder
from drift_formula.data.history import History, SeriesEnd, lag_matrix, name_series
from drift_formula.data.model_frame import ModelFrame
from drift_formula.data.series import TIME_INDEXES, time_order
from drift_formula.data.table import as_frame, has_column, raw_column
from drift_formula.exceptions import DataError, FormulaError
from drift_formula.formula.spec import TermSpec
from drift_formula.formula.spelling import quoted

_SLACK = 0.05  # the share of a step by which a time may differ from the one that is due


def start_of(encoder: Encoder, history: Any = None) -> SeriesEnd:
    """Return the end of the series in ``history``, or by default of those in the training rows."""
    if encoder.tail is None:
        raise FormulaError("Only a model with a lags(...) term can forecast.")
    if history is None:
        return encoder.tail
    if not len(frame := as_frame(history)):
        raise DataError("history has no rows.")
    clock = encoder.tail.clock if encoder.time else None
    found = History.of(encoder, encoder.table(frame, encoder.states), [*encoder.tail.values], clock)
    return found.end(encoder.history_length, frame.index, scaling=encoder.scaling)


@dataclass(frozen=True)
class Future:
    """The next steps of some series.

    Attributes
    ----------
    start : SeriesEnd
    rows : Dataset
        The steps of each series in turn. They lack the lags that are ``simulated``.
    simulated : list of TermSpec
        The lags of the response, and of functions of it.
    """

    start: SeriesEnd
    rows: Dataset
    simulated: list[TermSpec]

    @classmethod
    def of(
        cls, encoder: Encoder, start: SeriesEnd, newdata: Any, steps: int, strict: bool = True
    ) -> "Future":
        """Encode the steps. Lags of other columns continue from the ``start`` into ``newdata``.

        One of several series that lacks a value is an error, or unless ``strict`` is left out.
        """
        outcome, lags = set(encoder.reads(*encoder.formula.response.outcomes)), encoder.lag_terms
        simulated = [spec for spec in lags if outcome & set(encoder.reads(*spec.arguments))]
        given = [spec for spec in lags if spec not in simulated]
        # The number of steps for which each column is read. A lag never reads the last ones.
        read = dict.fromkeys((*encoder.row_inputs, *encoder.trial_columns), steps)
        for spec in (spec for spec in given if spec.chosen_lags[0] < steps):
            for name in encoder.reads(*spec.arguments):
                read[name] = max(read.get(name, 0), steps - spec.chosen_lags[0])
        columns = [name for name in read if name not in (encoder.time, encoder.series)]
        frame = _future_frame(encoder, start, newdata, steps, columns)
        table, faults = encoder.table(frame, encoder.states), _short_histories(start, lags, steps)
        lagged = encoder.reads(*(spec.arguments[0] for spec in given))
        for name in (x for x in columns if x in lagged or x not in encoder.incomplete):
            message = f"The future values of {name!r} in newdata include missing ones{{}}."
            message += f" Give it a row with a value for each of the {steps} steps."
            faults[message] = _in_any_step(table.missing([name]), steps, read[name])
        if start.names is not None and not strict:
            faults[""] = _in_any_step(encoder.unseen(frame), steps)
            if 0 < (unusable := np.any([*faults.values()], 0)).sum() < start.count:
                return cls.of(encoder, start.take(~unusable), newdata, steps)
        for message, marked in faults.items():
            if message and marked.any():
                where = "" if start.names is None else f" for {name_series(start.names, marked)}"
                raise DataError(where.join(message.rsplit("{}", 1)))
        rows = encoder.encode_without_lags(frame)
        for spec in given:
            past, ahead = start.table(spec.arguments[0]), np.full(len(frame), np.nan)
            if spec.chosen_lags[0] < steps:
                data = ModelFrame.complete(table, spec.arguments[0])
                ahead = data.on_all_rows(data.numbers(spec.arguments[0]))
            values = np.column_stack([past, ahead.reshape(-1, steps)])
            places = np.arange(values.size).reshape(values.shape)[:, -steps:].ravel()
            rows.variables[spec.label] = lag_matrix(values.ravel(), places, spec.chosen_lags)
        return cls(start, rows, simulated)


def _in_any_step(marked: np.ndarray, steps: int, first: int | None = None) -> np.ndarray:
    """Return for each series whether any of its steps, or of the ``first`` ones, is marked."""
    return np.asarray(marked.reshape(-1, steps)[:, :first].any(1))


def _short_histories(start: SeriesEnd, lags: list[TermSpec], steps: int) -> dict[str, np.ndarray]:
    """Return for each term a message, and a mask of the series that lack a value for its lags."""
    faults, several = {}, start.names is not None
    for spec in lags:
        back = np.unique(np.subtract.outer(spec.chosen_lags, np.arange(min(steps, spec.lags or 0))))
        remedy = "pass history= without such series" if several else "end the series before a gap"
        message = (
            f"A forecast starts from the last {spec.lags} values of {spec.arguments[0]}, and some "
            f"are missing{{}}. Give a longer history, fill its gaps, or {remedy}."
        )
        faults[message] = np.isnan(start.table(spec.arguments[0])[:, -back[back > 0]]).any(1)
    return faults


def _future_frame(
    encoder: Encoder, start: SeriesEnd, newdata: Any, steps: int, needed: list[str]
) -> pd.DataFrame:
    """Return a row for each step of each series, with the columns that are needed of newdata."""
    index = start.future_index(steps)
    frame = pd.DataFrame(index=index) if newdata is None else as_frame(newdata)
    if absent := [name for name in needed if not has_column(frame, name)]:
        each = "" if start.names is None else f" of {name_series(start.names)}"
        raise DataError(
            f"The forecast needs future values of {quoted(absent)}: pass newdata with a row for "
            f"each of the {steps} steps{each}."
        )
    wanted = (*needed, str(encoder.weights)) if encoder.precision else needed
    if not (present := [name for name in wanted if has_column(frame, name)]) and start.count > 1:
        return pd.DataFrame(index=index)
    places = matched_rows(start, frame, steps)
    columns = {
        name: raw_column(frame, name).array.take(places, allow_fill=True) for name in present
    }
    return pd.DataFrame(columns, index=index)


def matched_rows(start: SeriesEnd, frame: pd.DataFrame, steps: int) -> np.ndarray:
    """Return the position of the row for each step of each series, or -1 if there is none."""
    return (_next_rows if start.names is None else _of_each_series)(start, frame, steps)


def _times(start: SeriesEnd, frame: pd.DataFrame) -> pd.Series | None:
    """Return the times of new rows, from the time column or the index, if they have any."""
    name, column, index = start.clock.name, start.clock.column, frame.index
    if name is not None and has_column(frame, name):
        return raw_column(frame, name)
    dated = isinstance(index, TIME_INDEXES) or kind_held(index.to_series()) == column.kind
    return index.to_series(name="index") if column.in_days and dated else None


def _next_rows(start: SeriesEnd, frame: pd.DataFrame, steps: int) -> np.ndarray:
    """Return the positions of the next rows of one series, matched by time or else in order."""
    column, wanted, index = start.clock.column, start.future_index(steps), frame.index
    if len(frame) < steps:
        raise DataError(f"newdata has {len(frame)} row(s), but the forecast has {steps} steps.")
    if (times := _times(start, frame)) is None:
        # Row numbers count as times only if they start where the series ends.
        numbered = index.dtype.kind in "iuf" and index.min() == wanted[0]
        ordered = numbered or isinstance(index, TIME_INDEXES)
        return index.argsort(kind="stable")[:steps] if ordered else np.arange(steps)
    order = time_order(times, column)[:steps]
    given, due = to_numbers(times, column)[order], to_numbers(pd.Series(wanted), column)
    slack = _SLACK * np.diff(due, prepend=start.clock.last).min()
    if len(given) < steps or (np.abs(given - due) > slack).any():
        raise DataError(
            f"The times in {times.name!r} of newdata must continue the fitted series, from "
            f"{wanted[0]} to {wanted[-1]}."
        )
    return order


def _of_each_series(start: SeriesEnd, frame: pd.DataFrame, steps: int) -> np.ndarray:
    """Match rows by series and time. Rows that name no series serve all of them."""
    assert start.names is not None and start.lasts is not None
    column, name = start.clock.column, str(start.names.name)
    codes, of_steps = np.zeros(len(frame), dtype=int), np.zeros(start.count, dtype=int)
    if has_column(frame, name):
        codes = to_factor(raw_column(frame, name)).positions([*map(level_name, start.names)])
        of_steps = np.arange(start.count)
    if (times := _times(start, frame)) is None:
        given, slack = pd.Series(codes).groupby(codes).cumcount().to_numpy(float), 0.0
        due = np.tile(np.arange(steps, dtype=float), start.count)
    else:
        given = to_numbers(times, column)
        due = to_numbers(pd.Series(start.future_index(steps).get_level_values(1)), column)
        slack = _SLACK * (due[0] - start.lasts[0])
    rows = pd.DataFrame({"series": codes, "time": given, "row": np.arange(len(frame))})
    rows = rows.dropna().query("series >= 0").sort_values("time")
    rows["repeated"] = rows.duplicated(["series", "time"], keep=False)
    asked = pd.DataFrame({"series": of_steps.repeat(steps), "time": due}).sort_values("time")
    found = pd.merge_asof(asked, rows, "time", by="series", tolerance=slack, direction="nearest")  # type: ignore[arg-type]
    found = found.set_axis(asked.index).sort_index()
    if (repeated := _in_any_step(found["repeated"].eq(True).to_numpy(), steps)).any():
        raise DataError(
            f"newdata has several rows for a time of {name_series(start.names, repeated)}. Give "
            f"one row for each time and {name}."
        )
    return found["row"].fillna(-1).to_numpy(int)
