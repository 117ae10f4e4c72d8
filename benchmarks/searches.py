"""Error rate and power of the search for interactions, and type I error rate beside a network.

python benchmarks/searches.py [--runs 200]

Each table has 500 rows and six correlated normal covariates, so 15 pairs. The network's table has a
strong interaction and four covariates without an effect, and gets a fifth of the runs.
"""

import argparse
import warnings

import numpy as np
import pandas as pd
from common import report

from drift_formula import drift

ROWS = 500
CASES = ("normal", "heavy tails", "binary", "censored", "a weak pair")


def table(seed: int) -> tuple[pd.DataFrame, np.random.Generator]:
    rng = np.random.default_rng(seed)
    values = 0.8 * rng.normal(size=(ROWS, 6)) + 0.6 * rng.normal(size=(ROWS, 1))
    return pd.DataFrame(values, columns=[*"abcdef"]), rng


def keeps_a_pair(case: str, seed: int) -> bool:
    rows, rng = table(seed)
    mean, formula = np.sin(2 * rows.a) + rows.b**2 / 2, "y | s(.) + interactions(5) ~ normal"
    if case == "binary":
        rows["y"], formula = mean + rng.logistic(size=ROWS) > 0, formula.replace("normal", "logit")
    elif case == "censored":
        time = rng.exponential(np.exp(-mean))
        rows["y"], rows["event"] = np.minimum(time, 1), time < 1
        formula = "Surv(y, event) | s(.) + interactions(5) ~ coxph"
    else:
        noise = rng.standard_t(2.5, ROWS) if case == "heavy tails" else rng.normal(size=ROWS)
        rows["y"] = mean + noise + (case == "a weak pair") * 0.35 * rows.c * rows.d
    return drift(formula, rows).fit(progress=False).term_tests().index.str.contains(",").any()


def rejects_beside_a_network(seed: int) -> float:
    rows, rng = table(seed)
    rows[[*"cdef"]] = rng.normal(size=(ROWS, 4))
    rows["y"] = rows.a * rows.b + rng.normal(0, 0.3, ROWS)
    tests = drift("y | nb(.) + deep(.) ~ normal", rows).fit(progress=False).term_tests()
    return (tests.pvalue[[f"nb({name})" for name in "cdef"]] < 0.05).mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=200)
    runs = parser.parse_args().runs
    warnings.simplefilter("ignore")
    shares = {case: np.mean([keeps_a_pair(case, seed) for seed in range(runs)]) for case in CASES}
    shares["tests beside a network"] = np.mean([*map(rejects_beside_a_network, range(runs // 5))])
    report(pd.Series(shares).to_frame("share"), "searches")


if __name__ == "__main__":
    main()
