"""Rows in time order: their lags, their step, and the times that follow."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from drift_formula import DataError, DataWarning
from drift_formula.data import prepare
from drift_formula.data.future import Future

FORMULA = "y | lags(y, 2) ~ normal"


def future_rows(encoder, newdata, steps):
    return Future.of(encoder, encoder.tail, newdata, steps).rows


DAILY = pd.date_range("2021-03-01", periods=33)
REGULAR = {
    **{
        step: pd.date_range("2021-01-01", periods=33, freq=step)
        for step in ("ms", "15min", "h", "D", "B", "W", "MS", "ME", "BMS", "BME", "QE", "YS")
    },
    **{
        f"period {step}": pd.period_range("2021-01-01", periods=33, freq=step)
        for step in ("h", "W", "M", "2M", "Q-MAR")
    },
    "mid-month": pd.date_range("2021-01-01", periods=33, freq="MS") + pd.Timedelta(days=14),
    "days over summer time": DAILY.tz_localize("Europe/London"),
    "days into summer time": pd.date_range(end="2021-03-29", periods=33, tz="Europe/London"),
    "hours out of summer time": pd.date_range("2021-10-29 19:00", None, 33, "h", "Europe/London"),
    "durations": pd.to_timedelta(np.arange(33), unit="h"),
    "years": pd.Index(np.arange(1990, 2023)),
}


def series(times):
    return pd.DataFrame({"when": times, "y": np.arange(len(times), dtype=float)})


@pytest.mark.parametrize("times", REGULAR.values(), ids=REGULAR)
def test_shuffled_rows_get_their_own_past_and_the_forecast_continues_the_times(times):
    data = series(times[:30])
    shuffled = prepare(FORMULA, data.sample(frac=1, random_state=0), time="when")
    for sample in (shuffled, prepare(FORMULA, data.set_index("when"))):
        y = sample.rows.response.value
        assert sorted(y) == list(range(2, 30))
        assert_array_equal(sample.rows.variables["lags(y, 2)"], np.c_[y - 1, y - 2])
        assert list(map(str, sample.encoder.tail.future_index(3))) == list(map(str, times[30:]))
    assert_array_equal(shuffled.encoder.encode(series(times)[-4:]).kept, [2, 3])


@pytest.mark.skipif(pd.__version__ < "3", reason="pandas 2 itself can fail on dateutil's zones")
def test_a_zone_from_dateutil_keeps_its_summer_time():
    data = series(DAILY.tz_localize("dateutil/Europe/London"))
    tail = prepare(FORMULA, data, time="when").encoder.tail
    assert str(tail.future_index(1)[0]) == "2021-04-03 00:00:00+01:00"


def test_rounded_fractions_of_a_year_are_regular():
    tail = prepare(FORMULA, series((1949 + np.arange(24) / 12).round(3)), time="when").encoder.tail
    assert tail.future_index(1)[0] == pytest.approx(1951, abs=1e-3)


def test_without_a_regular_index_the_forecast_counts_rows():
    tail = prepare(FORMULA, series(DAILY.delete(5)).set_index("when")).encoder.tail
    assert tail.future_index(2).tolist() == [32, 33]


def test_an_index_that_runs_backwards_warns():
    with pytest.warns(DataWarning, match="hold a future value"):
        prepare(FORMULA, series(DAILY[::-1]).set_index("when"))


@pytest.mark.parametrize(
    ("times", "message"),
    [
        (DAILY.delete(9), "gap.*2021-03-09.*2021-03-11"),
        (DAILY.insert(9, DAILY[9]), "duplicate: 2021-03-10.*rows 10, 11"),
        (REGULAR["MS"].delete(2), r"gap.*2021-02-01.*2021-04-01.*1 month"),
        (REGULAR["years"].delete(1), "gap.*1990 and 1992"),
        (REGULAR["hours out of summer time"].tz_localize(None), "duplicate: 2021-10-31 01:00"),
        (pd.date_range("2021-01-01", periods=9, freq="us"), "below a millisecond"),
        (list("abcdef"), "must hold numbers, dates or periods"),
    ],
)
def test_irregular_times_are_named(times, message):
    with pytest.raises(DataError, match=f"'when'.*{message}"):
        prepare(FORMULA, series(times), time="when")


def test_new_data_keeps_the_fitted_step():
    encoder = prepare(FORMULA, series(DAILY), time="when").encoder
    with pytest.raises(DataError, match="step in the fit is 1 day"):
        encoder.encode(series(REGULAR["W"]))


def test_a_missing_value_drops_the_rows_that_look_back_on_it():
    data = series(DAILY[:9])
    data.loc[4, "y"] = np.nan
    assert_array_equal(prepare(FORMULA, data, time="when").rows.kept, [2, 3, 7, 8])


@pytest.fixture
def with_covariate():
    data = series(DAILY).assign(x=lambda d: 10 * d.y)
    return prepare("y | x + lags(x, 2) ~ normal", data[:30], time="when").encoder, data[30:]


def test_future_covariates_continue_their_lags_in_time_order(with_covariate):
    encoder, future = with_covariate
    rows = future_rows(encoder, future[::-1], 3)
    assert_array_equal(rows.variables["lags(x, 2)"], [[290, 280], [300, 290], [310, 300]])
    assert list(rows.index) == list(DAILY[30:])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda d: None, "needs future values of 'x'"),
        (lambda d: d[:2], "has 2 row"),
        (lambda d: d.assign(x=np.nan), "'x' in newdata include missing"),
        (lambda d: d.assign(when=DAILY[:3]), "must continue the fitted series"),
    ],
)
def test_future_rows_must_be_complete_and_next_in_time(with_covariate, change, message):
    encoder, future = with_covariate
    with pytest.raises(DataError, match=message):
        future_rows(encoder, change(future), 3)


HOLIDAYS = ["2021-01-06", "2021-02-16"]
CALENDARS = [
    pd.offsets.CustomBusinessDay(holidays=HOLIDAYS),
    pd.offsets.CustomBusinessDay(holidays=HOLIDAYS[1:]),
    pd.offsets.CustomBusinessDay(2, weekmask="Sun Mon Tue Wed Thu"),
    pd.offsets.CustomBusinessDay(weekmask="1111110"),
    pd.offsets.CustomBusinessDay(weekmask=[1, 1, 1, 1, 1, 1, 0]),
    pd.offsets.CustomBusinessDay(calendar=np.busdaycalendar("1111110", HOLIDAYS)),
    pd.offsets.CustomBusinessMonthBegin(holidays=["2023-08-01"]),
    pd.offsets.BusinessHour(start=["08:00", "14:00"], end=["12:00", "18:00"]),
    pd.offsets.CustomBusinessHour(holidays=HOLIDAYS),
    pd.offsets.SemiMonthEnd(),
    pd.offsets.WeekOfMonth(week=2, weekday=4),
]


@pytest.mark.parametrize("time", [None, "when"])
@pytest.mark.parametrize("calendar", CALENDARS, ids=str)
def test_a_forecast_continues_the_calendar_of_the_index(calendar, time):
    times = pd.date_range("2021-01-01", periods=45, freq=calendar, name="when", tz="Asia/Tokyo")
    for count in range(26, 35):
        data = pd.DataFrame({"y": np.arange(count)}, times[:count])
        clock = prepare(FORMULA, data, time=time).encoder.tail.clock
        assert list(clock.times(np.arange(1 - count, 46 - count))) == list(times)


@pytest.mark.parametrize("kind", ["D", "period M", "durations", "years"])
@pytest.mark.parametrize("name", [None, "when"])
def test_future_rows_are_matched_by_their_index(kind, name):
    data = pd.DataFrame({"y": np.arange(33.0), "x": np.arange(33) % 7}, REGULAR[kind].rename(name))
    encoder = prepare("y | x + lags(y, 2) ~ normal", data[:29], time=name).encoder
    for future in (data[29:][::-1], data[29:].reset_index(drop=True)):
        rows = future_rows(encoder, future, 3)
        assert rows.linear["location"][0].dense()[:, 0].tolist() == [1, 2, 3]
    if name or kind != "years":
        with pytest.raises(DataError, match="must continue the fitted series"):
            future_rows(encoder, data[30:], 3)


def test_future_dates_in_the_index_stand_for_the_time_column(with_covariate):
    encoder, future = with_covariate
    dated = future.set_index("when").rename_axis(None)
    assert future_rows(encoder, dated[::-1], 3).variables["lags(x, 2)"][2, 0] == 310
    with pytest.raises(DataError, match="must continue the fitted series"):
        future_rows(encoder, dated.shift(1, "D"), 3)


def test_new_rows_whose_index_runs_backwards_warn():
    data = series(DAILY).set_index("when")
    encoder = prepare(FORMULA, data).encoder
    with pytest.warns(DataWarning, match="hold a future value"):
        encoder.encode(data[::-1])
