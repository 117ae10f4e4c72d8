"""Growth charts and reference ranges, beside gamlss with the BCT family and pb() throughout.

python benchmarks/centiles.py [--splits 3]

The tables are those of the R package gamlss.data, and ``Rscript`` must find gamlss and jsonlite.
A third of each table is held out. ``tail_error`` is the mean absolute difference, in percentage
points, between 3% and the share of held-out rows beyond the 3rd or the 97th centile, over both
tails and the thirds of the covariate. The script resumes if interrupted.
"""

import argparse
import time
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from common import report, resume, run_r

from drift_formula import drift

TABLES = {  # each table's measurement, and the covariate along which it is charted
    "abdom": ("y", "x"),
    "CD4": ("cd4", "age"),
    "db": ("head", "age"),
    "dbbmi": ("bmi", "age"),
    "dbhh": ("ht", "age"),
    "grip": ("grip", "age"),
    "lungFunction": ("slf", "height"),
    "triceps": ("tricep", "Age"),
}
FORMULAS = {
    "plain": "y | nb(x) | nb(x) ~ drift",
    "joint": "y | nb(x) + joint(x) | nb(x) ~ drift",
}
TAIL = 0.03


def split(name: str, seed: int) -> pd.DataFrame:
    """Return a table's positive measurements, which BCT needs, with a third marked as held out."""
    rows = pd.DataFrame(run_r("centiles.R", pd.DataFrame(), "table", name, *TABLES[name]))
    rows = rows.dropna().query("y > 0")
    return rows.assign(held_out=1 * (np.random.RandomState(seed).permutation(len(rows)) % 3 == 0))


def ours(formula: str, rows: pd.DataFrame) -> dict[str, Any]:
    train, test = (rows[rows["held_out"] == k] for k in (0, 1))
    start = time.perf_counter()
    results = drift(formula, train).fit()
    seconds, predicted = time.perf_counter() - start, results.distribution(test)
    y = test["y"].to_numpy()
    found = {"log_density": predicted.logpdf(y), "cdf": predicted.cdf(y)}
    return found | {"seconds": seconds, "converged": results.converged}


def run(name: str, seed: int, method: str) -> dict[str, float]:
    rows = split(name, seed)
    found = ours(FORMULAS[method], rows) if method in FORMULAS else run_r("centiles.R", rows, "fit")
    cdf, x = np.ravel(found["cdf"]), rows.query("held_out == 1")["x"]
    beyond = pd.DataFrame({"below": cdf < TAIL, "above": cdf > 1 - TAIL}, x.index)
    by_third = beyond.groupby(pd.qcut(x.rank(method="first"), 3), observed=True).mean()
    return {
        "rows": len(rows),
        "log_score": np.mean(found["log_density"]),
        **(100 * beyond.mean()),
        "tail_error": 100 * (by_third - TAIL).abs().to_numpy().mean(),
        "seconds": found["seconds"],
        "converged": float(found["converged"]),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--splits", type=int, default=3)
    splits, methods = range(parser.parse_args().splits), ("gamlss", *FORMULAS)
    for formula in FORMULAS.values():  # the first fit of a process loads modules
        ours(formula, split("abdom", 0))
    keys = [(name, seed, method) for name in TABLES for seed in splits for method in methods]
    rows = resume(
        "centiles", {key: partial(run, *key) for key in keys}, ["table", "seed", "method"]
    )
    means = rows.groupby(["table", "method"], sort=False).mean()
    report(means.drop(columns=["seed", "cpu_seconds"]), "centiles")


if __name__ == "__main__":
    main()
