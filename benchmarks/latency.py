"""The time of the import, and of the prediction of one row.

python benchmarks/latency.py

Each import runs in a new process, with the bytecode already compiled.
"""

import os
import statistics
import subprocess
import sys
import tempfile
from functools import partial

import common
import pandas as pd
from peers import LINEAR, table
from timing import fitted, timed

SURVIVAL = {"which": "survival", "at": 1.0}
MODELS = {
    "curved | x0 + x1 + a ~ normal": {},
    f"binary | {LINEAR} ~ logit": {},
    "count | s(x0) + x1 + a ~ negbin": {},
    "grouped | x0 + (1 + x0 | g) ~ normal": {},
    "curved | x0 + deep(x1, x2) ~ normal": {},
    "curved | nb(x0) + nb(x1) + a ~ drift": {},
    "Surv(time, event) | x0 + a ~ coxph": SURVIVAL,
    "Surv(time, event) | nb(x0) + nb2(x1, x2) + a ~ cox": SURVIVAL,
}
IMPORTS = ("import torch, pandas", "import torch, pandas, formulaic", "import drift_formula")


def import_seconds(repeats: int = 9) -> pd.Series:
    with tempfile.TemporaryDirectory() as cache:
        settings = os.environ | {"PYTHONPYCACHEPREFIX": cache, "PYTHONDONTWRITEBYTECODE": ""}

        def seconds(line: str) -> float:
            code = f"from time import perf_counter as now; t = now(); {line}; print(now() - t)"
            return float(subprocess.check_output([sys.executable, "-c", code], env=settings))

        turns = [[seconds(line) for line in IMPORTS] for _ in range(1 + repeats)][1:]
    return pd.Series(map(statistics.median, zip(*turns, strict=True)), IMPORTS)


def row_milliseconds() -> pd.DataFrame:
    frame, found = table(2000).astype({"a": str}).drop(columns="b"), {}
    rows = {"frame": frame.iloc[[0]], "dict": frame.iloc[0].to_dict()}
    for formula, options in MODELS.items():
        predict = partial(fitted(formula, frame).predict, **options)
        found[formula] = {
            kind: 1e3 * timed(partial(predict, row), 500, "wall")[0] for kind, row in rows.items()
        }
    return pd.DataFrame(found).T


if __name__ == "__main__":
    seconds = import_seconds()
    common.report(pd.DataFrame({"seconds": seconds, "ratio": seconds / seconds.iloc[0]}), "import")
    common.report(row_milliseconds(), "one_row")
