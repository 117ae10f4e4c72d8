"""The time axis of a series: the order and spacing of its rows, and the times that follow."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import numpy as np
import pandas as pd
from pandas.tseries.frequencies import to_offset

from drift_formula.data.columns import (
    Column,
    describe,
    from_numbers,
    level_name,
    name_rows,
    refuse_rows,
    to_dates,
    to_numbers,
)
from drift_formula.exceptions import DataError, DataWarning, warn

_DAY = 86_400
_MILLISECOND = 1e-3
_TOLERANCE = 0.02  # of a step, which admits times such as 1949.083, 1949.167, 1949.25
# For each calendar unit, a function from a number of units to a pandas offset.
_CALENDAR: dict[str, Callable[[int], Any]] = {
    "day": lambda count: pd.DateOffset(days=count),
    "business day": pd.offsets.BDay,
    "month": lambda count: pd.DateOffset(months=count),
    "month end": pd.offsets.MonthEnd,
    "business month start": pd.offsets.BMonthBegin,
    "business month end": pd.offsets.BMonthEnd,
}
# Frequencies that cannot be inferred from the dates alone.

_CUSTOM_CALENDARS = (
    pd.offsets.CustomBusinessDay,
    pd.offsets.CustomBusinessMonthBegin,
    pd.offsets.CustomBusinessMonthEnd,
    pd.offsets.BusinessHour,
    pd.offsets.SemiMonthBegin,
    pd.offsets.SemiMonthEnd,
    pd.offsets.WeekOfMonth,
    pd.offsets.LastWeekOfMonth,
    pd.offsets.FY5253,
    pd.offsets.FY5253Quarter,
)
TIME_INDEXES = (pd.DatetimeIndex, pd.PeriodIndex, pd.TimedeltaIndex)


@dataclass(frozen=True)
class TimeAxis:
    """A regular time axis, on which consecutive rows are ``step`` units apart.

    Attributes
    ----------
    name : str or None
        The time column, or the name of the index.
    column : Column
    unit : str
        ``number``, ``second`` or a calendar unit. Calendar units follow local time, so that a
        change to daylight saving time is not a gap.
    step : float
    last : float
        The last training time, in days for dates.
    period : str, optional
        The frequency, if the times are pandas periods.
    calendar : dict, optional
        For the unit ``calendar step``, the name and options (such as holidays) of the index's
        frequency.
    """

    name: str | None
    column: Column
    unit: str
    step: float
    last: float
    period: str | None = None
    calendar: dict[str, Any] | None = None

    def times(self, steps: np.ndarray) -> pd.Index:
        """Return the times that lie these numbers of steps after the last training time."""
        ahead = self.step * steps
        if not self.column.in_days:
            times = self.last + ahead
            whole = (times == np.round(times)).all()
            return pd.Index(times.astype(np.int64) if whole else times, name=self.name)
        last = from_numbers(np.array([self.last]), self.column).iloc[0]
        if self.unit == "second":
            index = pd.Index(last + pd.to_timedelta(ahead, unit="s").round("ms"))
        else:
            local = self._local_times(last.tz_localize(None), ahead.astype(int))
            index = local.tz_localize(last.tz, np.ones(len(steps), dtype=bool), "shift_forward")
        return (pd.DatetimeIndex(index).to_period(self.period) if self.period else index).rename(
            self.name
        )

    def _local_times(self, last: pd.Timestamp, ahead: np.ndarray) -> pd.DatetimeIndex:
        if self.calendar is None:
            return pd.DatetimeIndex([last + _CALENDAR[self.unit](int(n)) for n in ahead])
        offset, back = _offset(self.calendar), -int(ahead.min(initial=0))
        count = back + ahead.max(initial=0) + 1
        # Only a step forward turns a closing time into the next opening time.
        first = last - (back + 1) * offset + offset
        return pd.date_range(first, periods=count, freq=offset)[back + ahead]


def _calendar(index: pd.Index) -> dict[str, Any] | None:
    """Return the name and options of an index's frequency, if it is a custom calendar."""
    offset: Any = getattr(index, "freq", None)
    if not isinstance(offset, _CUSTOM_CALENDARS):
        return None
    options: dict[str, Any] = {"name": offset.freqstr}
    if (days := getattr(offset, "calendar", None)) is not None:
        options["weekmask"] = tuple(days.weekmask.tolist())
        options["holidays"] = tuple(map(str, days.holidays))
    for name in sorted({"start", "end"}.intersection(offset.kwds)):
        options[name] = tuple(f"{time:%H:%M}" for time in offset.kwds[name])
    return options


def _offset(calendar: dict[str, Any]) -> Any:
    """Rebuild the pandas offset that `_calendar` described."""
    options = dict(calendar)
    plain = to_offset(options.pop("name"))
    return type(plain)(plain.n, **options) if options else plain


def time_order(series: pd.Series, column: Column) -> np.ndarray:
    """Return the positions of the rows that have a time, earliest first."""
    times = to_numbers(series, column)
    refuse_rows(series.index, np.isinf(times), f"The time column {series.name!r} is infinite")
    return np.argsort(times, kind="stable")[: np.count_nonzero(~np.isnan(times))]


def _in_each_unit(
    series: pd.Series, column: Column, calendar: dict[str, Any] | None
) -> dict[str, np.ndarray]:
    """Express sorted times in every unit that can represent them, coarsest first."""
    numbers = to_numbers(series, column)
    if not column.in_days:
        return {"number": numbers}
    ticks = {}
    if column.kind == "date":
        local = pd.DatetimeIndex(to_dates(series, column)).tz_localize(None)
        if calendar:
            places = pd.date_range(local[0], local[-1], freq=_offset(calendar)).get_indexer(local)
            if (places >= 0).all():
                ticks["calendar step"] = places.astype(float)
        if (local - local.normalize()).nunique() == 1:
            days = local.to_numpy().astype("datetime64[D]")
            months = days.astype("datetime64[M]").astype(float)
            if local.is_month_end.all():
                ticks["month end"] = months
            if local.day.nunique() == 1:
                ticks["month"] = months
            ticks["day"] = days.astype(float)
            if np.is_busday(days).all():
                ticks["business day"] = np.busday_count("1970-01-01", days).astype(float)
                for unit, side in (("business month start", -1), ("business month end", 1)):
                    beside = np.busday_offset(days, side).astype("datetime64[M]").astype(float)
                    if (beside != months).all():
                        ticks[unit] = months
    return {**ticks, "second": np.round(numbers * _DAY, 5)}


def _irregular(ticks: np.ndarray, step: float) -> np.ndarray:
    return np.flatnonzero(np.abs(np.diff(ticks) - step) > _TOLERANCE * step)


def _usual_step(ticks: np.ndarray) -> float:
    gaps = np.diff(ticks)
    step = np.quantile(gaps, 0.5, method="lower")
    return float(step if len(_irregular(ticks, step)) else (ticks[-1] - ticks[0]) / len(gaps))


def read_time_axis(
    series: pd.Series, column: Column, fitted: TimeAxis | None = None
) -> tuple[np.ndarray, TimeAxis]:
    """Return the time order of the rows and their axis. Raise if the steps are not equal."""
    order, name = time_order(series, column), str(series.name)
    ordered = series.iloc[order]
    last = float(to_numbers(ordered, column)[-1]) if len(order) else 0.0
    if len(order) < 2:
        return order, replace(
            fitted or TimeAxis(name, Column("number"), "number", 1.0, 0), last=last
        )
    calendar = fitted.calendar if fitted else _calendar(series.index)
    ticks = _in_each_unit(ordered, column, calendar)
    gaps = np.diff(list(ticks.values())[-1])
    if len(repeats := np.flatnonzero(gaps <= (0.9 * _MILLISECOND if "second" in ticks else 0))):
        at = repeats[0]
        if gaps[at] or ("second" in ticks and ordered.iloc[at] != ordered.iloc[at + 1]):
            raise DataError(
                f"The time column {name!r} has steps below a millisecond, as at "
                f"{ordered.iloc[at]}. Give such times as numbers."
            )
        raise DataError(
            f"The time column {name!r} has a duplicate: {ordered.iloc[at]} is in "
            f"{name_rows(series.index, order[at : at + 2])}. lags needs one row per time. If "
            "the rows are of several series, name their column with series=."
        )
    if fitted:
        unit, step = fitted.unit, fitted.step
    else:
        steps = {unit: _usual_step(values) for unit, values in ticks.items()}
        unit = min(steps, key=lambda unit: len(_irregular(ticks[unit], steps[unit])))
        step = steps[unit]
    wrong = _irregular(ticks[unit], step) if unit in ticks else np.zeros(1, dtype=int)
    if len(wrong):
        usual = f"{step:g}" if unit == "number" else f"{step:g} {unit}(s)"
        raise DataError(
            f"The time column {name!r} has a gap or an irregular step between "
            f"{ordered.iloc[wrong[0]]} and {ordered.iloc[wrong[0] + 1]}, where its step "
            f"{'in the fit ' if fitted else ''}is {usual}. lags needs equal steps: add any absent "
            f"times as rows of missing values, give local times their time zone, or give months "
            f"as periods."
        )
    calendar = calendar if unit == "calendar step" else None
    return order, TimeAxis(name, column, unit, step, last, _period(series), calendar)


def _period(series: pd.Series) -> str | None:
    is_period = isinstance(series.dtype, pd.PeriodDtype)
    return str(series.dtype)[len("period[") : -1] if is_period else None


def read_shared_axis(
    series: pd.Series, column: Column, codes: np.ndarray, names: pd.Index, fitted: TimeAxis | None
) -> tuple[np.ndarray, np.ndarray, TimeAxis]:
    """Return the rows of several series in order, the steps before each, and their common axis.

    A series may skip times. Its first row comes infinitely many steps after the row before.
    """
    order, name = time_order(series, column), str(series.name)
    order = order[codes[order] >= 0]
    _, first, ranks = np.unique(to_numbers(series, column)[order], True, True)
    ticks = _in_each_unit(series.iloc[order[first]], column, None) if len(order) else {}
    by_series = np.argsort(codes[order], kind="stable")
    order, ranks = order[by_series], ranks[by_series]
    pairs = np.flatnonzero(np.diff(codes[order]) == 0)

    def refuse(at: int, problem: str) -> NoReturn:
        rows, label = order[pairs[at] : pairs[at] + 2], level_name(names[codes[order[pairs[at]]]])
        times = " and ".join(dict.fromkeys(map(str, series.iloc[rows])))
        where = f"{names.name} {label} has {times} in {name_rows(series.index, rows)}"
        raise DataError(f"The time column {name!r} {problem.replace('{}', where)}")

    for at in np.flatnonzero(np.diff(ranks)[pairs] == 0)[:1]:
        refuse(at, "has a duplicate: {}. Keep one row for each series and time.")
    unit, step = (fitted.unit, fitted.step) if fitted else ("number", 1.0)
    gaps = np.full(len(order), np.inf)
    if len(pairs):
        between = {each: np.diff(values[ranks])[pairs] for each, values in ticks.items()}
        if not fitted:
            steps = {each: _commonest_step(values) for each, values in between.items()}
            # Of the units that fit, the best leaves the fewest times absent.
            counts = {each: _whole_steps(between[each], steps[each]) for each in steps}
            unit = min(counts, key=lambda x: ((counts[x] == 0).sum(), counts[x].sum()))
            step = steps[unit]
        gaps[pairs + 1] = _whole_steps(between[unit], step) if unit in between else 0
        usual = f"{step:g}" if unit == "number" else f"{step:g} {unit}(s)"
        for at in np.flatnonzero(gaps[pairs + 1] == 0)[:1]:
            refuse(at, f"has steps of {usual}, but {{}}. lags needs whole steps: round the times.")
    return order, gaps, fitted or TimeAxis(name, column, unit, step, 0.0, _period(series))


def _commonest_step(gaps: np.ndarray) -> float:
    sizes, counts = np.unique(np.round(np.log(gaps), 1), return_counts=True)
    return float(gaps[np.abs(np.log(gaps) - sizes[counts.argmax()]) < 0.1].mean())


def _whole_steps(gaps: np.ndarray, step: float) -> np.ndarray:
    """Return the number of steps in each gap, or 0 if that is not a whole number."""
    counts = np.round(gaps / step)
    return counts * (np.abs(gaps / step - counts) <= _TOLERANCE + 1e-4 * counts)


def warn_if_unsorted(index: pd.Index) -> None:
    """Warn if rows that are taken in their given order have a time index that is not sorted."""
    if isinstance(index, TIME_INDEXES) and not index.dropna().is_monotonic_increasing:
        warn(
            "lags takes the rows in order, but the times in the index are not increasing, so a "
            "lag may hold a future value. Sort the rows, or name the time column with time=.",
            DataWarning,
        )


def row_time_axis(index: pd.Index) -> TimeAxis:
    """Return the time axis without ``time=``: the index if it is regular, or else row numbers."""
    is_time = isinstance(index, TIME_INDEXES) or index.dtype.kind in "iu"
    if is_time and index.is_monotonic_increasing:
        times = index.to_series()
        with contextlib.suppress(DataError):
            clock = read_time_axis(times, describe(times, as_factor=False)[0])[1]
            return replace(clock, name=index.name if isinstance(index.name, str) else None)
    return TimeAxis(None, Column("number"), "number", 1.0, len(index) - 1.0)
