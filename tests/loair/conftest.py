import numpy as np
import pandas as pd
import pytest

from drift_formula.exceptions import ConvergenceWarning
from drift_formula.loair import loair


def simulate(count, seed):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "x": rng.uniform(10, 14, count),
            "z": rng.uniform(1, 9, count),
            "g": rng.choice(["a", "b", "c"], count),
            "w": rng.integers(1, 4, count),
        }
    )
    frame["mean"] = (frame["x"] - 12) ** 2 / 2 + np.log(frame["z"]) + (frame["g"] == "b")
    return frame.assign(y=frame["mean"] + rng.normal(0, 0.2, count))


@pytest.fixture(scope="session")
def curved():
    """A parabola in x, which least squares cannot follow, with noise of deviation 0.2."""
    return simulate(800, 0)


@pytest.fixture(scope="session")
def unseen_rows():
    return simulate(2000, 1)


@pytest.fixture(scope="session")
def adapted(curved):
    return loair("y ~ x + log(z) + g", curved).fit()


@pytest.fixture(scope="session")
def fit_briefly():
    """A fit of a few epochs, for tests that do not need a settled network."""

    def fit(model, epochs=8, **options):
        with pytest.warns(ConvergenceWarning, match=f"reached epochs={epochs}"):
            return model.fit(epochs=epochs, **options)

    return fit
