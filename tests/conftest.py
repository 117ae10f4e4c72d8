import warnings

import numpy as np
import pandas as pd
import pytest


@pytest.fixture(scope="session")
def simulated():
    """Rows with a response of every kind, all rising with x and with the level of g."""
    rng, n = np.random.default_rng(0), 400
    x, z, g = rng.uniform(size=n), rng.normal(size=n), rng.integers(3, size=n)
    y = 2 * x + g / 2 + np.exp(z / 5) * rng.normal(size=n)
    time, censoring = np.exp(y / 2), rng.exponential(8, n)
    return pd.DataFrame(
        {
            "x": x,
            "z": z,
            "g": np.array(["a", "b", "c"])[g],
            "site": rng.integers(25, size=n),
            "w": rng.integers(1, 4, n),
            "y": y,
            "lower": np.where(y < 0, np.nan, np.floor(y)),
            "upper": np.where(y < 0, 0, np.floor(y) + 1),
            "entry": np.minimum(time, censoring) * rng.uniform(0, 0.2, n),
            "time": np.minimum(time, censoring),
            "event": time < censoring,
            "grade": pd.cut(y, [-np.inf, 0.5, 1.5, 2.5, np.inf], labels=list("dcba")),
            "visits": rng.poisson(time),
        }
    )


@pytest.fixture(
    scope="session",
    params=[
        "y | nb(x) + g | z ~ drift",
        "y | x + g ~ boxcox",
        "Interval(lower, upper) | x + g ~ colr",
        "y | x + g | z ~ normal",
        "y | x + joint(z) ~ drift(base='gumbel_max', units=(6, 6))",
        "Surv(entry, time, event) | s(x) + strata(g) ~ cox",
        "Surv(time, event) | x + g ~ weibull",
        "Surv(time, event) | x + re(g) ~ lognormal",
        "Surv(time, event) | x + offset(z / 9) ~ loglogistic",
        "grade | x + g | z ~ polr",
        "y > 1 | nb2(x, z) ~ logit",
        "y > 1 | x ~ probit",
        "visits | x + g ~ count",
        "visits | x + strata(g) ~ poisson",
        "visits | nb(x) + offset(z / 9) | g ~ negbin",
    ],
)
def any_fit(request, simulated):
    """One fit of each model, between them with most kinds of term."""
    from drift_formula import drift

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The counts are overdispersed")
        return drift(request.param, simulated).fit()
