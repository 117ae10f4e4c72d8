"""A table of predictions that would not fit in memory is refused before it is built."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

from drift_formula import DataError, drift, limits


@pytest.fixture(scope="module")
def results(simulated):
    return drift("Surv(time, event) | x ~ coxph", simulated).fit()


def test_40_000_rows_at_as_many_times_are_refused(results):
    new, times = pd.DataFrame({"x": np.linspace(0, 1, 40_000)}), np.linspace(0.1, 2, 40_000)
    calls = [
        lambda: results.predict(new, "survival", times),
        lambda: results.get_prediction(new, "cumhazard", times),
        lambda: results.distribution(new).sf(times[:, None]),
        lambda: results.distribution(new).rvs((40_000, 40_000)),
    ]
    for call in calls:
        with pytest.raises(DataError, match=r"12\.8 GB, and the limit is 500,000,000"):
            call()


def test_intervals_averages_and_partitions_count_what_they_hold(results, simulated, monkeypatch):
    monkeypatch.setattr(limits, "MAX_PREDICTED", 2_000)
    times = np.linspace(0.5, 2, 20)
    prediction = results.get_prediction(simulated[:100], "survival", times)
    assert prediction.predicted.shape == (100, 20)
    assert len(results.average("survival", times[:3])) == 3
    lazy = results.predict(dd.from_pandas(simulated, 2), "survival", times)
    for call in prediction.summary_frame, lambda: results.average("survival", times), lazy.compute:
        with pytest.raises(DataError, match="the limit is 2,000 numbers"):
            call()
