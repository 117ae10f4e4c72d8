"""Curves with ``shape=`` and varying coefficients, in simulations with a known effect.

python benchmarks/shapes.py [--runs 200] [--rows 400]

Each model has the curve in x and a linear term w that is correlated with x. ``free`` is the same
term without its shape, and ``isotonic`` is isotonic regression of y minus w's true effect.
"""

import argparse
import warnings
from typing import Any

import numpy as np
import pandas as pd
from common import report
from scipy import special
from sklearn.isotonic import IsotonicRegression

from drift_formula import drift

TRUTHS = {
    "flat": lambda x: 0 * x,
    "weak line": lambda x: 0.6 * x,
    "hinge": lambda x: 4 * np.maximum(x - 0.5, 0),
    "sigmoid": lambda x: 2 * special.expit(20 * (x - 0.5)),
    "slight dip": lambda x: 3 * (x - 0.2) ** 2,
    "valley": lambda x: 8 * (x - 0.4) ** 2,
    "wave": lambda x: 0.5 + 0.7 * np.sin(5 * x),
}
RESPONSES = {"normal": "y", "coxph": "Surv(time, event)", "logit": "binary"}
RISING = ("flat", "weak line", "hinge", "sigmoid", "slight dip", "valley")
CASES = [
    *(("normal", "shape='increasing'", truth) for truth in RISING),
    *(("normal", "shape='convex'", truth) for truth in ("flat", "hinge")),
    *((m, "shape='increasing'", truth) for m in ("coxph", "logit") for truth in ("flat", "hinge")),
    *((m, "by=z", truth) for m in ("normal", "coxph") for truth in ("flat", "wave")),
]


def one_run(model: str, option: str, truth: str, n: int, seed: int) -> dict[str, Any]:
    rng, shaped = np.random.default_rng(seed), option.startswith("shape")
    x, z = rng.uniform(size=n), rng.normal(0.5, 1, n)
    f, w = TRUTHS[truth](x), 2 * x - 1 + rng.normal(size=n)
    f -= f.mean() * shaped
    eta = 0.5 * w + (f if shaped else z * f)
    time, censoring = rng.exponential(np.exp(-eta)), rng.exponential(3, n)
    rows = pd.DataFrame({"x": x, "z": z, "w": w, "y": eta + rng.normal(size=n)})
    rows = rows.assign(time=np.minimum(time, censoring), event=time < censoring)
    rows["binary"] = eta > rng.logistic(size=n)

    def fit(term: str) -> Any:
        return drift(f"{RESPONSES[model]} | w + {term} ~ {model}", rows).fit()

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = fit(term := f"nb(x, {option})")
    band, test = results.partial_effect(term, x), results.term_tests().loc[term]
    low, high = results.conf_int().loc["w"]
    found = {
        "converged": results.converged,
        "rejects": test.pvalue < 0.05,
        "contradicted": any("contradict" in str(each.message) for each in caught),
        "edf": test.edf,
        "band covers": np.mean((band.lower <= f) & (f <= band.upper)),
        "w covered": low < 0.5 < high,
        "rmse": np.sqrt(np.mean((band.effect - f) ** 2)),
    }
    if shaped:
        found["rmse, free"] = np.std(fit("nb(x)").partial_effect("nb(x)", x).effect - f)
    if model == "normal" and "increasing" in option:
        steps = IsotonicRegression().fit_transform(x, rows.y - 0.5 * w)
        found["rmse, isotonic"] = np.std(steps - f)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--rows", type=int, default=400)
    given, table = parser.parse_args(), {}
    for case in CASES:
        runs = pd.DataFrame(one_run(*case, given.rows, seed) for seed in range(given.runs))
        table[case] = runs.mean()
        print(*case, table[case].round(3).to_dict(), flush=True)
    report(pd.DataFrame(table).T, "shapes")


if __name__ == "__main__":
    main()
