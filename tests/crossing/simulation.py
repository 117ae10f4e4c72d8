"""Simulated observations, which the chosen hardships make difficult to fit."""

import numpy as np
import pandas as pd

HARDSHIPS = [
    "tied response",
    "tied covariates",
    "rare level",
    "heavy censoring",
    "heavy tails",
    "outlier",
    "covariate outlier",
    "strong effect",
    "constant column",
    "huge response",
    "tiny response",
    "gaps",
]


def simulate(seed, n, hardships):
    """Return n observations of every covariate and of every kind of response.

    The cases of `regressions.py` depend on the order of the draws, so add new ones at the end.
    """
    rng = np.random.default_rng([seed, 1])
    has = hardships.__contains__
    x, z, u = rng.normal(size=(3, n))
    if has("tied covariates"):
        x, z = x.round(), (2 * z).round()
    g, h, k = (rng.permutation(n) % levels for levels in (3, max(2, n // 6), 2))
    if has("rare level"):
        g, k = np.where(np.arange(n) == 0, 2, g % 2), 1 * (np.arange(n) == n - 1)
    noise = rng.standard_cauchy(n) if has("heavy tails") else rng.normal(size=n)
    y = (20 if has("strong effect") else 0.8) * np.sin(x) + 0.4 * (g == 1) + noise
    y += 0.5 * rng.normal(size=n + 2)[h] + 0.8 * x * z * (n > 50)
    y = y.round() if has("tied response") else y
    y[0] = 1e6 if has("outlier") else y[0]
    x[-1] = 1e6 if has("covariate outlier") else x[-1]
    unit = 1e9 if has("huge response") else 1e-9 if has("tiny response") else 1.0
    time = np.exp(np.arcsinh(y / 2))
    event = rng.random(n) < (0.12 if has("heavy censoring") else 0.8)
    centre, trials = 1.5 * has("heavy censoring"), rng.integers(1, 6, n)
    table = pd.DataFrame(
        {
            "x": x,
            "z": 0 * z + 2 if has("constant column") else z,
            "u": u,
            "b": rng.random(n) < 0.4,
            "hour": rng.uniform(0, 24, n),
            "shift": rng.uniform(-0.3, 0.3, n),
            "g": np.array(list("abc"))[g],
            "rare": np.array(list("pqrst"))[rng.geometric(0.6, n).clip(max=5) - 1],
            "h": h,
            "k": k,
            "matched": np.arange(n) // 5,
            "unit": rng.permutation(n) % max(2, n // 3),
            "wave": rng.permutation(n) % max(2, n // 4),
            "day": np.arange(n),
            "w": rng.integers(1, 4, n),
            "p": rng.uniform(0.5, 3, n),
            "y": unit * y,
            "cost": unit * y.clip(0),
            "lower": unit * np.where(y < -1.5, np.nan, np.floor(y)),
            "upper": unit * np.where(event, np.floor(y) + 1, np.where(y < -1.5, 0, np.nan)),
            "time": unit * time,
            "entry": unit * time * rng.uniform(-0.5, 0.6, n).clip(0),
            "early": unit * np.floor(2 * time) / 2,
            "late": unit * np.where(event | (time < 0.5), np.floor(2 * time + 1) / 2, np.inf),
            "event": event,
            "status": event * rng.integers(1, 3, n),
            "grade": np.digitize(y - centre, [-1, 0, 1]),
            "sick": y > centre,
            "trials": trials,
            "successes": rng.binomial(trials, (1 + np.tanh(y / 2 - centre)) / 2),
            "visits": rng.poisson(time * (0.15 if centre else 1e4 if unit > 1 else 2)),
        }
    )
    if has("gaps"):
        for name in ("x", "z", "g"):
            table[name] = table[name].mask(rng.random(n) < 0.12)
    extra_zero = rng.random(n) < 0.3 * (1 + np.tanh(z / 2))
    table["claims"] = np.where(extra_zero, 0, rng.poisson(2 * table["visits"] + 1))
    table["amount"] = np.where(extra_zero, 0, table["time"])
    table["share"] = time / (1 + time)
    return table
