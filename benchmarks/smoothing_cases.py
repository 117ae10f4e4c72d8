"""Difficult cases for smoothing parameter selection, compared with R on the same samples.

python benchmarks/smoothing_cases.py [--cases rats frailty ring] [--tag NAME]

rats     The frailty sd of litters in R's ``survival::rats``, beside ``coxph``'s Gaussian frailty.
frailty  The same for 100 groups of 3 with a true sd of 1 and 15% events, in 20 runs.
ring     The RMSE of ``nb2(x, z)`` for a ring of radius 0.3 and width 0.1 on the unit square, from
         2,000 rows with noise 0.5, beside that of mgcv's ``s(x, z, k=100)`` by REML, in 10 runs.
"""

import argparse
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from common import report, result_path, run_r
from held_out import attempt, print_messages

FRAILTY, SURFACE = "Surv(time, event) | x + re(group) ~ cox", "y | nb2(x, z) ~ normal"
RUNS = {"rats": 1, "frailty": 20, "ring": 10}


def rats(_: int = 0) -> pd.DataFrame:
    """With ``rx`` as ``x`` and ``litter`` as ``group``."""
    return pd.DataFrame(run_r("smoothing_cases.R", pd.DataFrame(), "rats"))


def frailty(seed: int) -> pd.DataFrame:
    """The study ends when 15% of the rows have had their event."""
    rng = np.random.default_rng([seed, 1])
    group, x = np.repeat(np.arange(100), 3), rng.normal(size=300)
    time = rng.exponential(size=300) / np.exp(0.5 * x + rng.normal(size=100)[group])
    end = np.quantile(time, 0.15)
    return pd.DataFrame(
        {"time": np.minimum(time, end), "event": 1 * (time <= end), "x": x, "group": group}
    )


def ring(seed: int) -> pd.DataFrame:
    rng = np.random.default_rng([seed, 2])
    x, z = rng.uniform(size=(2, 2000))
    truth = np.exp(-(((np.hypot(x - 0.5, z - 0.5) - 0.3) / 0.1) ** 2))
    return pd.DataFrame({"x": x, "z": z, "truth": truth, "y": rng.normal(truth, 0.5)})


def frailty_sd(_: pd.DataFrame, results: Any) -> dict[str, float]:
    return {"ours": float(results.random_sd.iloc[0])}


def ring_rmse(rows: pd.DataFrame, results: Any) -> dict[str, float]:
    return {"ours": float(np.sqrt(np.mean((results.predict(rows) - rows["truth"]) ** 2)))}


def run(case: str) -> pd.DataFrame:
    """Return a row for each run, with our result and R's."""
    sample = {"rats": rats, "frailty": frailty, "ring": ring}[case]
    formula, measure = (SURFACE, ring_rmse) if case == "ring" else (FRAILTY, frailty_sd)
    samples = [sample(seed).assign(run=seed) for seed in range(RUNS[case])]
    fits = [{"ours": np.nan} | attempt(formula, rows, partial(measure, rows)) for rows in samples]
    theirs = run_r("smoothing_cases.R", pd.concat(samples), measure.__name__)
    return pd.DataFrame(fits).assign(R=theirs)


def summarise(runs: pd.DataFrame) -> dict[str, float]:
    return {
        "runs": len(runs),
        "median": runs["ours"].median(skipna=False),
        "lowest": runs["ours"].min(),
        "highest": runs["ours"].max(),
        "R's median": runs["R"].median(),
        "mean over R's": runs["ours"].mean(skipna=False) / runs["R"].mean(),
        "converged": runs["converged"].mean(),
        "warned": (runs["warnings"] > 0).mean(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--cases", nargs="+", choices=RUNS, default=list(RUNS))
    parser.add_argument("--tag", help="added to the name of the results")
    given = parser.parse_args()
    label = "_".join(filter(None, ["smoothing_cases", given.tag]))
    found = {case: run(case) for case in given.cases}
    runs = pd.concat(found, names=["case", "run"])
    runs.to_csv(result_path(f"{label}_runs.csv"))
    print_messages(runs)
    report(pd.DataFrame({case: summarise(found[case]) for case in found}).T, label)


if __name__ == "__main__":
    main()
