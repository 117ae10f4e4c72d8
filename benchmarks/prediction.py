"""The time and the memory of predictions for many simulated rows.

python benchmarks/prediction.py [CASE ...] [--clock cpu] [--formula FORMULA]

The model is fitted to 5,000 rows. Each case runs in a process of its own.
"""

import argparse

import common
import numpy as np
import pandas as pd
from timing import add_arguments, alone, fitted, peak_gb, timed

CASES = {
    "mean": (100_000, lambda results, rows: results.predict(rows, "mean")),
    "limits": (1_000_000, lambda r, rows: r.get_prediction(rows, "median").summary_frame()),
    "uncertainty": (1_000, lambda r, rows: r.predict(rows, "quantile", 0.9, uncertainty=True)),
}


def simulated(count: int, seed: int) -> pd.DataFrame:
    rng = np.random.default_rng(seed)
    (x, z), g = rng.uniform(size=(2, count)), rng.integers(5, size=count)
    y = np.exp((np.sin(6 * x) + z + g / 4 + rng.normal(size=count) * (1 + z) / 2) / 2)
    return pd.DataFrame({"x": x, "z": z, "g": pd.Categorical.from_codes(g, [*"abcde"]), "y": y})


def measure(case: str, formula: str, repeats: int, clock: str) -> dict[str, float]:
    (count, work), results = CASES[case], fitted(formula, simulated(5_000, 0))
    rows, before = simulated(count, 1), peak_gb()
    seconds = timed(lambda: work(results, rows), repeats, clock)[0]
    return {"rows": count, "seconds": seconds, "peak_gb": peak_gb(), "peak_gb_before": before}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_arguments(parser, CASES)
    parser.add_argument("--formula", default="y | nb(x) + nb(z) + g ~ drift")
    given = parser.parse_args()
    found = {c: alone(measure, c, given.formula, given.repeats, given.clock) for c in given.cases}
    common.report(pd.DataFrame(found).T, "prediction")


if __name__ == "__main__":
    main()
