"""`joint` on simulated distributions: its held-out score, its time, and the coverage of its bands.

python benchmarks/modes.py scores|bands|rows [--runs 10]

Five covariates are uniform on (-2, 2), and y comes from one of two normal modes. ``gap`` is the
true mean log density of 10,000 new rows less the fitted one. ``bands`` gives the share of 95%
confidence intervals that cover the truth, over a grid of x1. The script resumes if interrupted.
"""

import argparse
import time
from functools import partial

import numpy as np
import pandas as pd
from common import report, resume
from scipy import optimize, stats

from drift_formula import drift

# The centres and standard deviations of the modes, and the probability of the first.
CASES = {
    "crossing": lambda d: (d.x1, -d.x1, 0.15, 0.15, 0.5),
    "steep": lambda d: (3 * d.x1, 3.4 * d.x1 + 1, 0.1, 0.1, 0.5),
    "two inputs": lambda d: (d.x1, d.x2, 0.2, 0.2, 0.5),
    "curves": lambda d: (np.sin(2 * d.x1), np.cos(d.x1) + 1, 0.15, 0.15, 0.5),
    "changing skew": lambda d: (d.x1, 1.6 * d.x1, 0.5, 1.0, 0.75),
    "normal": lambda d: (np.sin(d.x1), 0.0, np.exp(d.x1 / 4), 1.0, 1.0),
}
BESIDE = "nb(x1) + joint(x1) | nb(x1)"
SCORED = [
    *((case, "joint(x1)", 3000) for case in ("crossing", "steep", "curves")),
    ("two inputs", "joint(.)", 3000),
    ("crossing", BESIDE, 3000),
    ("steep", "x1 + joint(x1)", 3000),
    ("steep", "joint(.)", 3000),
    *((case, terms, 3000) for case in ["changing skew"] for terms in ("nb(x1) | nb(x1)", BESIDE)),
    *(
        ("normal", terms, rows)
        for rows in (100, 500, 3000)
        for terms in ("nb(x1) | nb(x1)", BESIDE, "nb(.) | nb(.)", "nb(.) + joint(.) | nb(.)")
    ),
]
GRID = pd.DataFrame({"x1": np.linspace(-1.8, 1.8, 10)})
LEVELS = (0.03, 0.25, 0.97)


def truth(case: str, method: str, rows: pd.DataFrame, y: object) -> np.ndarray:
    first, second, first_sd, second_sd, share = CASES[case](rows)
    function = getattr(stats.norm, method)
    return share * function(y, first, first_sd) + (1 - share) * function(y, second, second_sd)


def simulate(case: str, count: int, seed: int) -> pd.DataFrame:
    rng = np.random.default_rng([seed, count])
    rows = pd.DataFrame(rng.uniform(-2, 2, (count, 5)), columns=[f"x{j}" for j in range(1, 6)])
    first, second, first_sd, second_sd, share = CASES[case](rows)
    chosen, noise = rng.random(count) < share, rng.normal(size=count)
    return rows.assign(y=np.where(chosen, first + first_sd * noise, second + second_sd * noise))


def score(case: str, terms: str, count: int, seed: int) -> dict[str, float]:
    train, test, start = (
        simulate(case, count, seed),
        simulate(case, 10_000, 999),
        time.perf_counter(),
    )
    results = drift(f"y | {terms} ~ drift", train).fit(progress=False)
    seconds, best = time.perf_counter() - start, np.log(truth(case, "pdf", test, test["y"])).mean()
    return {"gap": best - results.log_score(test), "seconds": seconds}


def bands(case: str, terms: str, count: int, seed: int) -> dict[str, float]:
    results, found = drift(f"y | {terms} ~ drift", simulate(case, count, seed)).fit(), {}
    for level in LEVELS:
        excess = lambda y, row, level=level: truth(case, "cdf", row, y) - level  # noqa: E731
        true = [optimize.brentq(excess, -20, 20, (row,)) for row in GRID.itertuples()]
        limits = results.get_prediction(GRID, "quantile", [level]).summary_frame()
        found[f"quantile {level}"] = (
            pd.Series(true).between(limits["lower"], limits["upper"]).mean()
        )
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=("scores", "bands", "rows"))
    parser.add_argument("--runs", type=int, default=10)
    given = parser.parse_args()
    study, cells = {
        "scores": (score, SCORED),
        "bands": (bands, [("crossing", "joint(x1)", 3000), ("changing skew", BESIDE, 3000)]),
        "rows": (score, [("two inputs", "joint(.)", count) for count in (3000, 30_000, 300_000)]),
    }[given.study]
    keys = [(*cell, seed) for cell in cells for seed in range(given.runs)]
    names = ["case", "terms", "rows", "seed"]
    rows = resume(f"modes_{given.study}", {key: partial(study, *key) for key in keys}, names)
    means = rows.groupby(names[:3], sort=False).mean().drop(columns=["seed", "cpu_seconds"])
    report(means, f"modes_{given.study}")


if __name__ == "__main__":
    main()
