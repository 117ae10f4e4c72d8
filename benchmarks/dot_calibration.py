"""Type I error rates of the tests of penalised factors, and of curves with missing values.

Run: python benchmarks/dot_calibration.py [runs]
"""

import sys
import warnings

import numpy as np
import pandas as pd

from drift_formula import drift

ROWS = 400


def run(seed: int) -> pd.DataFrame:
    rng = np.random.default_rng(seed)
    data = pd.DataFrame(
        {
            "town": [f"t{each}" for each in rng.zipf(1.5, ROWS) % 60],
            "x": np.where(rng.random(ROWS) < 0.2, np.nan, rng.normal(size=ROWS)),
            "few": rng.integers(4, size=ROWS),
            "y": rng.normal(size=ROWS),
        }
    )
    model = drift("y | nb(.) | nb(.) ~ normal", data, missing="keep")
    fits = {kind: model.fit(cov_type=kind, progress=False) for kind in ("nonrobust", "HC0")}
    return pd.DataFrame({kind: fit.term_tests()["pvalue"] < 0.05 for kind, fit in fits.items()})


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    runs = int(sys.argv[1]) if sys.argv[1:] else 300
    print(pd.concat(map(run, range(runs))).groupby("term").mean().round(3))
