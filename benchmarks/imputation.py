"""Coverage of confidence intervals and type I error rate of tests after multiple imputation.

python benchmarks/imputation.py [repeats]

Each table has 200 rows, of which x is missing in about 39%, more often where y is high. It is
imputed ten times from the correct model, whose parameters are drawn from their posterior each time.
"""

import sys

import numpy as np
import pandas as pd

from drift_formula import drift, pool

ROWS, IMPUTATIONS = 200, 10


def simulate(rng, slope):
    z = rng.normal(size=ROWS)
    x = z / 2 + rng.normal(size=ROWS)
    y = z + slope * x + rng.normal(size=ROWS)
    missing = rng.random(ROWS) < 1 / (1 + np.exp((1 - y) / 2))
    return pd.DataFrame({"x": np.where(missing, np.nan, x), "y": y, "z": z})


def impute(rows, rng):
    design, seen = np.c_[np.ones(ROWS), rows.y, rows.z], rows.x.notna().to_numpy()
    inverse = np.linalg.inv(design[seen].T @ design[seen])
    mean = inverse @ design[seen].T @ rows.x[seen]
    squares = ((rows.x[seen] - design[seen] @ mean) ** 2).sum()
    variance = squares / rng.chisquare(seen.sum() - 3)
    drawn = rng.normal(design @ rng.multivariate_normal(mean, variance * inverse), variance**0.5)
    return rows.assign(x=np.where(seen, rows.x, drawn))


def fits(formula, rng, slope):
    rows = simulate(rng, slope)
    return [drift(formula, impute(rows, rng)).fit() for _ in range(IMPUTATIONS)]


def once(seed):
    rng = np.random.default_rng(seed)
    linear, smooth = fits("y | x + z ~ normal", rng, 0.5), fits("y | s(x) + z ~ normal", rng, 0)
    curve = pool(smooth).partial_effect("s(x)", [1.0], reference=-1.0).iloc[0]
    pvalues = [each.term_tests().loc["s(x)", "pvalue"] for each in smooth]
    return {
        "pooled limits cover the slope": (pool(linear).conf_int().loc["x"] - 0.5).prod() < 0,
        "one fit's limits cover it": (linear[0].conf_int().loc["x"] - 0.5).prod() < 0,
        "pooled limits cover a flat curve": curve["lower"] < 0 < curve["upper"],
        "the pooled test rejects it": pool(smooth).term_tests().loc["s(x)", "pvalue"] < 0.05,
        "the median p-value rejects it": np.median(pvalues) < 0.05,
        "one fit's test rejects it": pvalues[0] < 0.05,
    }


if __name__ == "__main__":
    repeats = int(sys.argv[1]) if sys.argv[1:] else 400
    print(pd.DataFrame(map(once, range(repeats))).mean().map("{:.1%}".format).to_string())
