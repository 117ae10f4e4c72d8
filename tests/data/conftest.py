import numpy as np
import pandas as pd
import pytest

from drift_formula.data import prepare


@pytest.fixture
def frame():
    """Made-up rows with every combination of the factors."""
    rng, n = np.random.default_rng(0), 60
    frame = pd.DataFrame(
        {
            "x": rng.integers(1, 100, n).astype(float),
            "z": rng.normal(size=n).round(2),
            "g": np.resize(["b", "a", "c"], n),
            "h": np.resize(["no", "yes"], n),
            "k": np.resize([10, 2, 2, 7, 10], n),
        }
    )
    frame["y"] = (frame["x"] / 50 + frame["z"] + rng.normal(size=n)).round(2)
    return frame.assign(t=rng.integers(1, 90, n), e=np.resize([1, 1, 0, 1], n))


@pytest.fixture
def design():
    """The linear location columns of a formula, on its training rows or on new ones."""

    def design(formula, data, newdata=None, **options):
        sample = prepare(formula, data, **options)
        rows = sample.rows if newdata is None else sample.encoder.encode(newdata)
        blocks = rows.linear["location"]
        values = np.hstack([block.dense() for block in blocks])
        names = [name for block in blocks for name in block.names]
        return pd.DataFrame(values, rows.index[rows.kept], names)

    return design
