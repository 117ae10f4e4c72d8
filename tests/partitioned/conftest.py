import dask
import numpy as np
import pandas as pd
import pytest

from drift_formula.partitioned import subsample


@pytest.fixture
def small_sample(monkeypatch):
    """One process, and a sample that is a small part of the tests' rows."""
    monkeypatch.setattr(subsample, "SUBSAMPLE_ROWS", 3000)
    with dask.config.set(scheduler="synchronous"):
        yield


@pytest.fixture(scope="session")
def data():
    """Just more rows than are fitted without bins, with a response of each kind."""
    rng, n = np.random.default_rng(1), 24_000
    d = pd.DataFrame({"x": rng.normal(size=n), "z": rng.lognormal(size=n), "v": rng.random(n)})
    d["g"] = rng.choice(list("abcd"), n, p=[0.6, 0.3, 0.097, 0.003])
    d["w"], d["firm"] = rng.integers(1, 4, n), rng.integers(0, 200, n)
    mu = np.sin(2 * d.x) + 0.3 * np.log(d.z) + 0.5 * (d.g == "b") + 0.5 * d.v
    d["y"] = mu + rng.normal(size=n) * np.exp(0.3 * d.v)
    time, end = np.exp(d.y / 2), rng.exponential(4, n)
    d["time"], d["event"] = np.minimum(time, end), (time < end).astype(int)
    d["entry"] = d.time * rng.random(n) * (rng.random(n) < 0.3)
    d["grade"], d["high"] = np.digitize(d.y, [-1, 0, 1, 2]), d.y > 1
    d["k"] = rng.poisson(d.w * np.exp(mu / 2) * rng.gamma(3, 1 / 3, n))
    d["wins"] = rng.binomial(d.w, 1 / (1 + np.exp(-mu)))
    d["low"], d["rounded"] = np.floor(d.y), (2 * d.y).round() / 2
    dispersion = np.exp(-1 + 0.5 * np.sin(5 * d.v))
    d["cost"] = rng.gamma(1 / dispersion, dispersion * np.exp(mu / 2))
    extra_zero = rng.random(n) < 1 / (1 + np.exp(1 - np.cos(2 * np.log(d.z))))
    d["visits"] = np.where(extra_zero, 0, rng.poisson(5 * d.cost))
    return d
