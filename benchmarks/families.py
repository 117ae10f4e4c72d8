"""Parametric families with smooth terms: held-out accuracy and time, compared with mgcv.

OMP_NUM_THREADS=1 python benchmarks/families.py [FAMILY ...] [--rows 20000] [--seeds 1]

Each model has a linear term, a factor and three curves. The error is the root mean squared distance
of the location from its true value, or of the class probabilities for multinomial, on as many new
rows. Times are CPU seconds on one thread. It needs Rscript with mgcv and jsonlite.
"""

import argparse
import time
from functools import partial

import numpy as np
import pandas as pd
from common import report, resume, run_r
from scipy import special, stats

from drift_formula import drift

TERMS = "x + g + s(a) + s(b) + s(c)"


def tweedie(mean, rng, power=1.6, dispersion=2.0):
    amounts = rng.poisson(mean ** (2 - power) / dispersion / (2 - power))
    size = dispersion * (power - 1) * mean ** (power - 1)
    return rng.gamma(amounts * (2 - power) / (power - 1), size)


def share(eta, rng, precision=8):
    return rng.beta(precision * special.expit(eta), precision * special.expit(-eta))


def positive_poisson(mean, rng):
    return stats.poisson.ppf(rng.uniform(np.exp(-mean), 1), mean).clip(1)


def class_probabilities(rows):
    return special.softmax(np.column_stack([0 * rows.eta, rows.eta, rows.other]), 1)


def classes(rows, rng):
    return (rng.random((len(rows), 1)) > class_probabilities(rows).cumsum(1)).sum(1)


def some(rows, rng):
    return rng.random(len(rows)) > special.expit(rows.other)


# Each model's response, given the rows' true linear predictors.
RESPONSES = {
    "tweedie": lambda d, rng: tweedie(np.exp(d.eta), rng),
    "beta": lambda d, rng: share(d.eta, rng).clip(1e-9, 1 - 1e-9),
    "student": lambda d, rng: d.eta + rng.standard_t(4, len(d)),
    "gev": lambda d, rng: d.eta + stats.genextreme(-0.15).rvs(len(d), random_state=rng),
    "betabinomial": lambda d, rng: rng.binomial(d.n, share(d.eta, rng)),
    "quasipoisson": lambda d, rng: 3 * rng.poisson(np.exp(d.eta) / 3),
    "quasibinomial": lambda d, rng: rng.binomial(4, special.expit(d.eta)) / 4,
    "multinomial": classes,
    "poisson(zero='inflated')": lambda d, rng: some(d, rng) * rng.poisson(np.exp(d.eta)),
    "poisson(zero='hurdle')": lambda d, rng: some(d, rng) * positive_poisson(np.exp(d.eta), rng),
    "gamma(zero='hurdle')": lambda d, rng: some(d, rng) * rng.gamma(2, np.exp(d.eta) / 2),
}


def simulate(model: str, count: int, seed: int) -> pd.DataFrame:
    rng = np.random.default_rng(seed)
    a, b, c = rng.uniform(size=(3, count))
    rows = pd.DataFrame({"a": a, "b": b, "c": c, "x": rng.normal(size=count) + a})
    rows["g"], rows["n"] = rng.choice(list("pqr"), count), rng.integers(5, 40, count)
    curves = 0.7 * np.sin(2 * np.pi * a) + 1.2 * np.exp(-((b - 0.3) ** 2) / 0.02) - c**2
    rows["eta"] = 0.3 * rows.x + 0.4 * (rows.g == "q") + curves
    rows["other"] = np.cos(5 * c) - 0.3 * rows.x - 0.3
    return rows.assign(y=RESPONSES[model](rows, rng))


def compared(model: str, count: int, seed: int) -> dict[str, float]:
    rows = simulate(model, 2 * count, seed)
    train, test = rows[:count], rows[count:]
    response = "Binomial(y, n)" if model == "betabinomial" else "y"
    formula = f"{response} | {TERMS}{f' | zero = {TERMS}' * ('zero' in model)} ~ {model}"
    drift(formula, train[:500]).fit(progress=False)  # a warm-up
    start = time.process_time()
    results = drift(formula, train).fit(progress=False)
    assert results.converged and results.bse.notna().all()
    seconds = time.process_time() - start
    theirs = run_r("families.R", rows, model, TERMS)
    which, truth = "location", test.eta.to_numpy()
    if model == "multinomial":
        which, truth = "probabilities", class_probabilities(test)
    ours = results.predict(test, which).to_numpy()
    return {
        "error": np.sqrt(np.mean((ours - truth) ** 2)),
        "mgcv error": np.sqrt(np.mean((np.array(theirs["fitted"]) - truth) ** 2)),
        "log-score": np.nan if "quasi" in model else results.loglikeobs(test).mean(),
        "mgcv log-score": theirs.get("score", np.nan),
        "seconds": seconds,
        "mgcv seconds": theirs["seconds"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="FAMILY", default=list(RESPONSES))
    parser.add_argument("--rows", type=int, default=20_000)
    parser.add_argument("--seeds", type=int, default=1)
    given = parser.parse_args()
    keys = [(model, given.rows, seed) for model in given.models for seed in range(given.seeds)]
    tasks = {key: partial(compared, *key) for key in keys}
    table = resume("families", tasks, ["model", "rows", "seed"]).groupby("model", sort=False).mean()
    table["time ratio"] = table["seconds"] / table["mgcv seconds"]
    report(table.drop(columns=["rows", "seed", "cpu_seconds"]), "families")


if __name__ == "__main__":
    main()
