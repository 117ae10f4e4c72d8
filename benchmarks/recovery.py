"""How well ``y | nb(x) ~ normal`` recovers a known effect: n = 1,000, noise sd 0.5.

python benchmarks/recovery.py [--runs 100]
"""

import argparse

import numpy as np
import pandas as pd
from common import report

from drift_formula import drift

# Each true function, and the target for the RMSE of its centred estimate.
TRUTHS = {
    "sine": (lambda x: np.sin(2 * np.pi * x), 0.043),
    "steps": (lambda x: 2.0 * (x > 0.4) - 1.5 * (x > 0.75), 0.140),
    "spike": (lambda x: x + 3 * np.exp(-(((x - 0.6) / 0.02) ** 2)), 0.110),
    "line": (lambda x: x, np.nan),
}


def run(truth, seed: int) -> dict[str, float]:
    """Measure the error on a fine grid, so that the gaps between observations count too."""
    rng = np.random.default_rng(seed)
    x, grid = rng.uniform(size=1000), (np.arange(2000) + 0.5) / 2000
    results = drift("y | nb(x) ~ normal", {"x": x, "y": truth(x) + rng.normal(0, 0.5, 1000)}).fit()
    found = results.partial_effect("nb(x)", grid)
    errors = found["effect"] - (truth(grid) - truth(x).mean())
    return {
        "rmse": np.sqrt(np.mean(errors**2)),
        "coverage": np.mean(errors.abs() < 1.96 * found["se"]),
        "edf": results.term_tests()["edf"].iloc[0],
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=100)
    runs = range(parser.parse_args().runs)
    rows = {
        name: {**pd.DataFrame(run(truth, seed) for seed in runs).mean(), "target": target}
        for name, (truth, target) in TRUTHS.items()
    }
    report(pd.DataFrame(rows).T, "recovery")
