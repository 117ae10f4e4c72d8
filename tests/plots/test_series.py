import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from drift_formula import drift
from drift_formula.plots import plot_history


@pytest.mark.parametrize("steps", [1, 10])
def test_the_fan_follows_the_history_and_holds_the_paths_quantiles(data, steps):
    forecast = drift("y | lags(y, 3) ~ normal", data, time="day").fit().forecast(steps)
    (ax,) = forecast.plot().axes
    past, median = ax.lines
    assert past.get_ydata()[-1] == data.y.iloc[-1]
    assert median.get_xdata()[0] == data.day.max() + pd.Timedelta(days=1)
    assert_allclose(np.ravel(median.get_ydata()), forecast.paths.median(axis=1), atol=0.02)
    widest = ax.collections[0].get_paths()[0].vertices[:, 1].max()
    assert widest == pytest.approx(forecast.paths.quantile(0.975, axis=1).max(), abs=0.05)


def test_the_history_marks_the_best_validation_epoch():
    history = pd.DataFrame(
        {"training": [3, 2, 1, 0], "validation": [3, 1, 2, 4]}, index=[1, 2, 3, 4]
    )
    assert plot_history(history).axes[0].lines[-1].get_xdata()[0] == 2
    assert len(plot_history(history.assign(validation=np.nan)).axes[0].lines) == 1
