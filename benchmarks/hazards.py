"""Bias and coverage of cox with small strata, heavy ties and a hazard that jumps.

OMP_NUM_THREADS=1 python benchmarks/hazards.py [STUDY ...] [--runs 200]

The samples are those of tests/families/hazard_studies.py. The bias is in standard deviations of the
estimate, and the coverage of the survival curve is the mean over four times.
"""

import argparse
import runpy
from functools import partial
from pathlib import Path

import pandas as pd
from common import report, resume

SOURCE = runpy.run_path(str(Path(__file__).parents[1] / "tests" / "families" / "hazard_studies.py"))


def cell(study: str, runs: int) -> dict[str, float]:
    found = pd.DataFrame([SOURCE["STUDIES"][study].analyse(seed) for seed in range(runs)])
    estimates = found["estimate"]
    return {
        "estimate": estimates.mean(),
        "bias": (estimates.mean() - SOURCE["EFFECT"]) / estimates.std(),
        **found[["covered", "rejected", "converged"]].mean(),
        "curve covered": found.filter(like="covered at").mean(axis=None),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("studies", nargs="*", metavar="STUDY", default=list(SOURCE["STUDIES"]))
    parser.add_argument("--runs", type=int, default=200)
    given = parser.parse_args()
    cells = {(study, given.runs): partial(cell, study, given.runs) for study in given.studies}
    report(resume("hazards", cells, ["study", "runs"]).round(3), "hazards")


if __name__ == "__main__":
    main()
