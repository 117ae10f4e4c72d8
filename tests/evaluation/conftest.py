import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest


@pytest.fixture(scope="module")
def rows():
    """One signal, ``sin(2x) + z + [g = b]``, behind a response of every kind."""
    rng = np.random.default_rng(0)
    n = 400
    frame = pd.DataFrame(
        {"x": rng.uniform(-2, 2, n), "z": rng.normal(0, 0.5, n), "g": rng.choice(list("abc"), n)},
        index=rng.permutation(n) // 2,
    )
    signal = (np.sin(2 * frame.x) + frame.z + (frame.g == "b")).to_numpy()
    failure, censoring = np.exp(signal / 2) * rng.weibull(2, n), rng.uniform(0, 5, n)
    return frame.assign(
        y=10 * signal + rng.normal(0, 5, n),
        grade=np.digitize(signal + rng.logistic(size=n), [-1, 0.3, 1.5]),
        yes=signal + rng.logistic(size=n) > 0,
        count=rng.poisson(np.exp(signal / 2)),
        time=np.minimum(failure, censoring),
        event=failure <= censoring,
        w=rng.integers(1, 4, n),
        fold=np.arange(n) % 3,
    )


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")
