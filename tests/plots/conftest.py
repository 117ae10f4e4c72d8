import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

from drift_formula import drift
from drift_formula.datasets import simulate_fire_calls

matplotlib.use("agg")


@pytest.fixture(autouse=True)
def close_figures():
    plt.close("all")  # a test elsewhere may have left one
    yield
    plt.close("all")


@pytest.fixture(scope="session")
def fires():
    return simulate_fire_calls(1200)


@pytest.fixture(scope="session")
def fire_fit(fires):
    return drift("Surv(time, event) | nb(hour) + nb2(lat, lon) + district ~ cox", fires).fit()


@pytest.fixture(scope="session")
def data():
    random, n = np.random.default_rng(0), 500
    x, z = random.uniform(size=(2, n))
    y = 2 * x + np.exp(z - 1) * random.normal(size=n)
    return pd.DataFrame(
        {
            "y": y,
            "x": x,
            "z": z,
            "g": np.where(x + random.uniform(0, 0.2, n) < 0.6, "early", "late"),
            "site": np.arange(n) % 100,
            "day": pd.Timestamp("2020-01-01") + pd.to_timedelta(np.arange(n), "D"),
            "grade": pd.cut(y, [-np.inf, 0.5, 1.5, np.inf], labels=["low", "mid", "high"]),
            "visits": random.poisson(np.exp(1 + x)),
        }
    )


@pytest.fixture(scope="session")
def curves():
    """A function that gives the solid parts of a panel's curves, leaving out guide lines."""
    return lambda ax: [line for line in ax.lines if len(line.get_xdata()) > 2]
