"""The type I error rate, coverage and bias of default fits to small samples, beside R's.

OMP_NUM_THREADS=1 python benchmarks/small_samples.py [DESIGN ...] [--models ...] [--runs 1000]

The samples are those of tests/inference/small_studies.py. The treatment has no effect, and gives
the type I error rate at 5%. A covariate that is correlated with it has one, and gives the coverage
of 95% intervals and the median bias in standard deviations of the estimate. R analyses the same
samples where it has the method. That needs Rscript, with the packages that small_samples.R loads.
"""

import argparse
import runpy
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
from common import report, resume, run_r

STUDIES = Path(__file__).parents[1] / "tests" / "inference" / "small_studies.py"
studies = SimpleNamespace(**runpy.run_path(str(STUDIES)))

COMMON = ["normal", "drift", "logit", "poisson", "polr", "coxph"]
# The models and sizes of each design. A size counts rows, groups or sampling units.
CELLS = {
    "independent": (list(studies.MODELS), [15, 30, 100]),
    "random": (COMMON, [6, 20]),
    "cluster": ([*COMMON, "cox"], [6, 20]),
    "survey": (["normal", "logit", "poisson", "coxph"], [8, 30]),
}


def cell(design: str, model: str, size: int, runs: int, peer: str) -> dict[str, float]:
    samples = [studies.simulate(design, model, size, seed) for seed in range(runs)]
    if peer == "ours":
        return studies.rates([studies.analyse(design, model, rows) for rows in samples])
    stacked = pd.concat(samples, keys=range(runs), names=["run"]).reset_index("run")
    found = run_r("small_samples.R", stacked, design, model)
    return studies.rates(np.array(found, dtype=float)) if found else {}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("designs", nargs="*", metavar="DESIGN", default=list(CELLS))
    parser.add_argument("--models", nargs="*")
    parser.add_argument("--peers", nargs="*", default=["ours", "R"])
    parser.add_argument("--runs", type=int, default=1000)
    given = parser.parse_args()
    keys = [
        (design, model, size, given.runs, peer)
        for design in given.designs
        for model in given.models or CELLS[design][0]
        for size in CELLS[design][1]
        for peer in given.peers
    ]
    names = ["design", "model", "size", "runs", "peer"]
    table = resume("small_samples", {key: partial(cell, *key) for key in keys}, names)
    shown = ["rejected", "covered", "bias", "failed", "cpu_seconds"]
    report(table.pivot_table(shown, names[:3], "peer", sort=False).round(3), "small_samples")


if __name__ == "__main__":
    main()
